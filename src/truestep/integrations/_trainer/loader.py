"""Trainer's loader without the rows that it repeats to fill an epoch's last batches."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from truestep._compat import assign, patch, wrap
from truestep._step.step import Step
from truestep.integrations._trainer.factors import names_in


class Filler(dict[str, torch.Tensor]):
    """For a rank that has a batch less, as the loop makes collectives for each. It has no rows, and never runs."""


class Loader:
    """The loop counts its steps by the filled-up epoch, and gets a `Filler` for each batch that was only repeats."""

    def __init__(self, loader: Any) -> None:
        shard = getattr(loader, "batch_sampler", None)
        self._shard: Any = shard if isinstance(shard, sys.modules["accelerate.data_loader"].BatchSamplerShard) else None
        if self._shard is not None:
            assign(self._shard, even_batches=True)
        self._keys: list[str] = []
        self._has_stepped = False

    def fetch(
        self,
        get_batches: Callable[[Iterator[Any]], list[Any]],
        iterator: Iterator[Any],
        due: int,
        trainer: Any,
        step: Step,
    ) -> list[Any]:
        if self._needs_full_batches(trainer, step):
            return get_batches(iterator)
        self._keys = self._keys or [getattr(trainer.model, "main_input_name", "input_ids")]
        with self._each_row_once():
            return get_batches(self._own_rows(iterator, due, step))

    def _own_rows(self, iterator: Iterator[Any], due: int, step: Step) -> Iterator[Any]:
        for batch in iterator:
            self._keys = list(batch) if isinstance(batch, Mapping) else self._keys
            own, _ = step._wrappers.repeats.left_out(batch, step._plan.layers)  # For loaders with no sampler.
            yield self._filler() if own is None else own
            due -= 1
        # Only the rebalancing sampler repeats more than one batch of a rank.
        if self._shard is not None and (due == 1 or self._rebalancing is not None):
            yield from (self._filler() for _ in range(due))

    def _filler(self) -> Filler:
        return Filler.fromkeys(self._keys, torch.zeros(0, dtype=torch.long))  # type: ignore[return-value]

    @property
    def _rebalancing(self) -> Any:
        sampler, kind = self._shard.batch_sampler, sys.modules["transformers.trainer_pt_utils"].BatchRebalanceSampler
        return sampler if isinstance(sampler, kind) else None

    def _each_row_once(self) -> contextlib.ExitStack:
        """Samplers run in this thread, also for workers, and decide on their last batches when they get there."""
        stack = contextlib.ExitStack()
        if self._shard is not None:
            stack.enter_context(patch(self._shard, even_batches=False))
            if (sampler := self._rebalancing) is not None:
                stack.enter_context(wrap(sampler, _yield_global_batch=functools.partial(_deal, sampler)))
        return stack

    def _needs_full_batches(self, trainer: Any, step: Step) -> bool:
        """A forward that gathers rows from all ranks needs as many on each, and BatchNorm needs two."""
        size, has_stepped, self._has_stepped = trainer._train_batch_size, self._has_stepped, True
        if trainer.args.world_size == 1 or size >= step._wrappers.repeats._gathers_from:
            return bool(trainer.args.world_size > 1)
        layers = step._plan.layers()
        if not has_stepped:  # The last batch may be drawn before any forward has shown that.
            losses = [trainer.compute_loss, type(trainer).training_step, trainer.compute_loss_func]
            names = names_in([*losses, *{type(layer).forward for layer in layers}], trainer)
            gathers = {name for name in names if "gather" in name}
            if any("all_gather" in name or "accelerator" in names for name in gathers):
                return True
        norms = [layer for layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        rows: Any = getattr(getattr(self._shard, "batch_sampler", None), "sampler", None)
        leaves_one_row = bool(norms) and hasattr(rows, "__len__") and len(rows) % size == 1
        return leaves_one_row or any(isinstance(layer, nn.SyncBatchNorm) for layer in norms)


def _deal(sampler: Any, deal: Callable[[list[int]], Iterator[list[int]]], indices: list[int]) -> Iterator[list[int]]:
    """It fills its last window up to one row for each batch, with the epoch's first rows."""
    groups, real = sampler.dp_size * sampler.grad_accum, sampler.remainder
    generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
    if len(indices) == groups and 0 < real < groups:
        count = len(sampler.lengths)
        last = torch.randperm(count, generator=generator)[-real:].tolist() if sampler.shuffle else range(count)[-real:]
        if indices[:real] == list(last):
            return ([index] for index in indices[sampler.rank : real : sampler.dp_size])
    return deal(indices)

"""One batch on its way through a step: how the ranks cut it, and what they put back before they try it again."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truestep._batch import tree
from truestep._batch.cutter import Cutter, ceil_div
from truestep._batch.sizer import Ladder
from truestep._comm import c10d
from truestep._errors import StepError, name_ranks
from truestep._layout.sync import Sync
from truestep._precision import divisor
from truestep._recovery import memory, stand_ins
from truestep._recovery.guard import Failure
from truestep._recovery.snapshot import Buffers, RandomState
from truestep._step import transport
from truestep._step.microbatches import Microbatches
from truestep._step.plan import PROPOSED, StepPlan
from truestep._step.results import LocalResults
from truestep._step.state import State
from truestep._step.totals import Flags, Totals
from truestep._torch import dtensor

logger = logging.getLogger("truestep")

_PROPOSED = ("count", "rows", "size", "tokens", "empty", "lender", "first_stage_shapes", "other_stages_shapes")


class Run:
    """All attempts at one batch. `propose` adds to what the ranks agree on before an attempt to train; without it
    the batch is evaluated.
    """

    # Of the attempt under way.
    results: LocalResults
    sync: Sync

    def __init__(
        self, batch: Any, plan: StepPlan, state: State, propose: Callable[[], Mapping[str, int]] | None
    ) -> None:
        self._batch, self._plan, self._state, self._propose_training = batch, plan, state, propose
        self._layout, self._control, self._options = plan.layout, plan.layout._control, plan.options
        self.training = propose is not None
        self.topic = "taking a step" if self.training else "evaluating"
        self.sizer = state.size if self.training else state.evaluation_size
        self._cutter: Cutter | None = None
        self._buffers: Buffers | None = None
        self._random: RandomState | None = None
        self._allocator_retries = self.retries = 0
        # Of the latest attempt: this rank's largest microbatch, and what the ranks agreed on.
        self.largest = self._count = self._tried = self._rows = self._tokens = 0
        self._borrowed: Any = None
        # The global count, once an attempt has shown that the guess at it was far off.
        self._known_count: float | None = None

    def agree(self) -> None:
        """Settle the number of microbatches, and prepare the engines. One CPU collective in the usual step."""
        plan = self._plan
        agreed = self._control.agree(self.topic, self._propose, _PROPOSED + PROPOSED * self.training)
        if agreed["other_stages_shapes"] not in (0, agreed["first_stage_shapes"]):
            raise ValueError("The stages of a pipeline were given batches of different shapes. Give each the same one.")
        if self.training:
            plan.accept(agreed)
        count = self._count = agreed["count"] and plan.allowed(agreed["count"])
        rows, self._tokens = agreed["rows"], agreed["tokens"] * len(self._layout._global.data)
        self._rows = rows
        self._tried = count and (ceil_div(rows, count) if self._options.split is None else min(agreed["size"], rows))
        self._borrowed = self._borrow(agreed["lender"]) if count and agreed["empty"] else None
        for engine in plan.engines:
            engine.prepare()
        if plan.pipeline is not None:
            plan.pipeline._prepare([self._layout._copies.device])

    def _propose(self) -> dict[str, int]:
        proposal = {} if self._propose_training is None else dict(self._propose_training())
        if self._cutter is None:
            self._cutter = Cutter(self._batch, self._options.split, self._options.rows)
        self._cutter.check_unchanged()
        rows = self._cutter.rows or 0
        size = self._options.microbatch or self.sizer.size or max(rows, 1)
        count = self._cutter.needs(size)
        proposal |= {"count": count, "rows": rows, "size": size, "tokens": self._cutter.tokens(), "empty": not count}
        if self._plan.pipeline is not None:
            shapes = [count, [tuple(leaf.shape) for leaf in self._dense_fields()]]
            stage = "other_stages" if self._layout._global.stage else "first_stage"
            proposal[f"{stage}_shapes"] = zlib.crc32(repr(shapes).encode()) + 1
        return proposal | {"lender": self._control.index + 1 if count else 0}

    def _borrow(self, lender: int) -> Any:
        """For a rank without rows, a microbatch to pad with. A collective."""
        assert self._cutter is not None
        with self._control.raise_on_all("cutting the batch"):
            real = self._cutter.cut(self._count)
        lending = lender == self._control.index + 1
        return transport.lend(self._control, real[-1] if real else None, lending=lending, borrowing=not real)

    def start_attempt(self) -> Microbatches:
        """Cut the batch. The first time, also copy what a retry must put back, which can run out of memory."""
        assert self._cutter is not None
        device, count = self._layout._copies.device, self._count
        self._allocator_retries = memory.allocator_retries(device)
        if self._random is None:
            # Offloaded parameters do not show where the model computes.
            computing = c10d.accelerator() if stand_ins.accelerator_in_use() else device
            devices = self._plan.devices if self.training else {param.device for param in self._plan.params}
            self._random = RandomState({device, computing, *devices})
        if self._buffers is None:
            self._buffers = Buffers(self._layout._modules)
        self.results = LocalResults(self._layout)
        real = self._cutter.cut(count) if count else []
        self.largest = self._cutter.largest(count) if count else 0
        # A whole real microbatch pads, so that padding is finite wherever the real batch is.
        padding = [tree.take_rows(real[-1] if real else self._borrowed) for _ in range(count - len(real))]
        return Microbatches(real + padding, len(real))

    def take(self, result: object, real: bool) -> torch.Tensor | None:
        """Note what the user's function returned for a microbatch, and give the loss to call backward on, if any."""
        if not self.training:
            self.results.add_metrics(result, real=real, joining=True)
            return None
        loss, is_mean = self.results.add_loss(result, real=real)
        if loss is None and self._plan.needs_every_backward:
            raise ValueError(
                "The loss has no gradient, but under FSDP or ZeRO every rank must run every backward. Where there is "
                "nothing to learn from, return 0 × the model's output."
            )
        return None if loss is None else divisor.scaled(loss, self.multiplier(is_mean) if real else 0.0)

    def multiplier(self, is_mean: bool) -> float:
        """What a loss is multiplied by before its backward."""
        return self._state.scale / (self._divisor() if is_mean else 1)

    def _divisor(self) -> float:
        guess = self._known_count or self._state.counters.count_per_token * self._tokens
        return divisor.near(guess) if self._plan.in_fp16 else 1.0

    def flags(self) -> Flags:
        memory_tight = memory.allocator_retries(self._layout._copies.device) > self._allocator_retries
        order = sum(engine.usage().order_checksum for engine in self._plan.engines)
        return Flags(memory_tight, self.training and self.sync.sent_too_soon, order)

    def fingerprint(self) -> torch.Tensor | float:
        """A number that tells this batch from most others, for pipeline stages to compare."""
        fields = [] if self._plan.pipeline is None else self._dense_fields()
        firsts = [dtensor.local(field.detach())[0] for field in fields if field.ndim and len(field)]
        device = self._layout._copies.device
        return sum(
            row.to(device, non_blocking=True).abs().nan_to_num(0, 0, 0).sum(dtype=torch.float64) for row in firsts
        )

    def _dense_fields(self) -> list[torch.Tensor]:
        tensors = (leaf for leaf in tree.leaves(self._batch).values() if isinstance(leaf, torch.Tensor))
        return [tensor for tensor in tensors if tensor.layout == torch.strided and tensor.dtype != torch.bool]

    def restore(self, *, random: bool = True) -> None:
        """Put the buffers and random state back to how they were before the first attempt. A collective."""
        with self._control.raise_on_all("undoing an attempt"):
            if self._random is not None and random:
                self._random.restore()
            if self._buffers is not None:
                self._buffers.restore()

    def shrink_or_raise(self, failure: Failure) -> None:
        """Only running out of memory under "auto" goes on."""
        if not failure.out_of_memory:
            raise failure.exception()
        if self._options.microbatch is not None:
            raise failure.exception(f'Lower microbatch={self._options.microbatch}, or pass "auto".')
        where = name_ranks([cause.rank for cause in failure.causes])
        if failure.reached_outside:
            raise StepError(
                f"Out of memory on {where}, and the batch cannot be run again: loss_fn communicates with ranks "
                "outside the layout's group. Do that before the step, or pass a group= that has them."
            ) from failure.error
        if not self.sizer.failed(self._tried):
            raise torch.OutOfMemoryError(
                f"The batch does not fit in memory on {where} even at one row per microbatch. Shorten the rows, "
                f"checkpoint activations or shard the model further. {failure.cause.message}"
            ) from failure.error
        self.retries += 1
        self._log(logging.WARNING, f"Out of memory on {where} at {self._tried} rows")

    def must_repeat(self, totals: Totals) -> bool:
        """Whether an attempt that fitted is of no use: a bucket was sent too soon, or the fp16 divisor was far off."""
        if totals.flags.sent_too_soon:
            self._plan.overlaps = False
            return True
        if self.training and self._plan.in_fp16 and self._known_count is None:
            overflowed = math.isfinite(totals.summed_loss) and not totals.is_finite
            if divisor.is_far_off(self._divisor(), totals.count or 0, overflowed=overflowed):
                self._known_count = totals.count
                return True
        return False

    def learn_from(self, totals: Totals) -> None:
        """Choose the size for the next batch, and the guess at its count."""
        if totals.count and totals.is_finite:
            self._state.counters.count_per_token = totals.count / max(self._tokens, 1)
        if self._options.microbatch is None and self._tried:
            before, tight = self.sizer.size, bool(totals.flags.memory_tight)
            self.sizer.succeeded(self._tried, Ladder(self._rows, self._plan.allowed), memory_tight=tight)
            if self.sizer.size != before and tight:
                self._log(logging.WARNING, "The allocator keeps emptying its cache")
            elif self.sizer.size != before:
                self._log(logging.INFO, "Memory has sufficed")

    def _log(self, level: int, why: str) -> None:
        if self._control.index == 0:
            logger.log(level, "%s while %s: microbatches now hold at most %d.", why, self.topic, self.sizer.size)

"""Lightning: a Step's state in its checkpoints, and the row that its `DistributedSampler` repeats."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from truestep._compat import extended_names
from truestep._compat.extending import extend
from truestep._frameworks import checkpoints, repeats
from truestep._frameworks.repeats import Share
from truestep._precision import loaded_moments

# Its loops take turns, so the last batch that any has fetched is the present one.
_LOOP = "lightning"


def _dump_checkpoint(dump: Callable[..., Any], connector: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint, trainer = dump(connector, *args, **kwargs), connector.trainer
    if "optimizer_states" in checkpoint and (
        saved := checkpoints.save(trainer.optimizers, writing=trainer.is_global_zero)
    ):
        checkpoint[checkpoints.KEY] = saved
    return checkpoint


def _resume_start(start: Callable[..., Any], connector: Any, *args: Any, **kwargs: Any) -> Any:
    """The strategies that shard load the optimizers here."""
    trainer = connector.trainer
    may_get_a_step = [] if trainer.lightning_module.automatic_optimization else trainer.optimizers
    with loaded_moments.with_room(checkpoints.without_steps(may_get_a_step)):
        return start(connector, *args, **kwargs)


def _restore_training_state(restore: Callable[..., Any], connector: Any) -> None:
    restore(connector)
    if connector._loaded_checkpoint and connector.trainer.state.fn == "fit":
        checkpoints.load(connector.trainer.optimizers, connector._loaded_checkpoint.get(checkpoints.KEY))


def _fetch(fetch: Callable[[Any], Any], fetcher: Any) -> Any:
    repeats.loops.pop(_LOOP, None)
    fetched = fetch(fetcher)
    repeats.loops[_LOOP] = _Loop(fetcher, fetched)
    return fetched


def _teardown(teardown: Callable[[Any], None], fetcher: Any) -> None:
    repeats.loops.pop(_LOOP, None)
    teardown(fetcher)


class _Loop(repeats.Loop):
    def __init__(self, fetcher: Any, fetched: Any) -> None:
        self._fetcher, self._fetched, self.batch = fetcher, fetched, fetched[0]

    def share(self) -> Share | None:
        """The sampler gives each rank that would have one row less a repeat, as its last."""
        combined, (_, index, which) = self._fetcher.combined_loader, self._fetched
        loader = combined.flattened[which] if len(combined.flattened) == 1 or combined._mode == "sequential" else None
        if not isinstance(loader, DataLoader) or not loader.in_order:
            return None
        batches: Any = loader.batch_sampler
        sampler: Any = batches.sampler if type(batches) is BatchSampler else loader.sampler if batches is None else None
        known = DistributedSampler, sys.modules["lightning.fabric.utilities.distributed"].DistributedSamplerWrapper
        if type(sampler) not in known or sampler.drop_last:
            return None
        self.collating, size = loader, 1 if batches is None else batches.batch_size
        rows = sampler.num_samples - index * size
        is_short = sampler.total_size - sampler.num_replicas + sampler.rank >= len(sampler.dataset)
        return Share(rows - 1, rows) if is_short and 0 < rows <= size else None


extend(
    extended_names.CHECKPOINT_CONNECTOR,
    dump_checkpoint=_dump_checkpoint,
    resume_start=_resume_start,
    restore_training_state=_restore_training_state,
)
extend(extended_names.FETCHER, __next__=_fetch, teardown=_teardown)

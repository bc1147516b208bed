"""Running one batch until it fits: agreeing on the microbatches, and starting again when memory runs out."""

from __future__ import annotations

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from truestep._batch import tree
from truestep._batch.cutter import Cutter, Rows, Split, ceil_div
from truestep._batch.sizer import Ladder, Sizer
from truestep._comm import c10d
from truestep._errors import StepError, name_ranks
from truestep._layout.layout import Layout
from truestep._recovery import memory, stand_ins
from truestep._recovery.guard import Done, Failure, Guard
from truestep._recovery.snapshot import Buffers, RandomState
from truestep._step import transport
from truestep._step.microbatches import Microbatches, Passes
from truestep._torch import dtensor

T = TypeVar("T")
logger = logging.getLogger("truestep")

_KEYS = ("count", "rows", "size", "tokens", "empty", "lender", "first_stage_shapes", "other_stages_shapes")


@dataclass(frozen=True)
class Splitting:
    """How a Step cuts its batches."""

    # None for "auto".
    fixed: int | None
    split: Split | None
    rows: Rows | None


class Preflight(Protocol):
    """What else the ranks settle in the collective that precedes an attempt."""

    keys: Sequence[str]

    def propose(self) -> Mapping[str, int]: ...

    def accept(self, agreed: Mapping[str, int]) -> None: ...


class Attempts:
    """All attempts at one batch."""

    def __init__(
        self, topic: str, batch: Any, splitting: Splitting, sizer: Sizer, layout: Layout, passes: Passes, guard: Guard
    ) -> None:
        self._topic, self._batch, self._splitting, self._sizer = topic, batch, splitting, sizer
        self._layout, self._control, self._passes, self._guard = layout, layout._control, passes, guard
        guard.device = layout._copies.device
        self._cutter: Cutter | None = None
        self._buffers: Buffers | None = None
        self._random: RandomState | None = None
        self._allocator_retries = 0
        self.retries = 0
        # Of the latest attempt: this rank's largest microbatch; the size, rows and tokens that the ranks agreed on.
        self.largest = self._tried = self._rows = self.tokens = 0

    def until_it_fits(
        self, work: Callable[[Microbatches], T], release: Callable[[], None], preflight: Preflight | None = None
    ) -> T:
        """Run `work` on every rank until it succeeds on all. Otherwise raise on all, with the model as it was."""
        before = dataclasses.replace(self._sizer)
        try:
            while True:
                count, borrowed = self._agree(preflight)
                self._passes.prepare()
                outcome = self._guard.run(functools.partial(self._attempt, work, count, borrowed), release)
                if isinstance(outcome, Done):
                    return outcome.value
                self.rewind()
                self._shrink_or_raise(outcome)
                self.retries += 1
                del outcome
        except BaseException:
            # A batch that was given up on says nothing about the next one.
            vars(self._sizer).update(vars(before))
            raise

    def _attempt(self, work: Callable[[Microbatches], T], count: int, borrowed: Any) -> T:
        device = self._layout._copies.device
        self._allocator_retries = memory.allocator_retries(device)
        if self._random is None:
            # Offloaded parameters do not show where the model computes.
            computing = c10d.accelerator() if stand_ins.accelerator_in_use() else device
            self._random = RandomState({device, computing, *(param.device for param in self._passes.params)})
        if self._buffers is None:
            self._buffers = Buffers(self._passes.modules)
        return work(self._share(count, borrowed))

    def _share(self, count: int, borrowed: Any) -> Microbatches:
        assert self._cutter is not None
        real = self._cutter.cut(count) if count else []
        self.largest = self._cutter.largest(count) if count else 0
        # A whole real microbatch pads, so that padding is finite wherever the real batch is.
        padding = [tree.take_rows(real[-1] if real else borrowed) for _ in range(count - len(real))]
        return Microbatches(real + padding, len(real))

    def is_strained(self) -> bool:
        """Whether this attempt has made the allocator empty its cache."""
        return memory.allocator_retries(self._layout._copies.device) > self._allocator_retries

    def rewind(self, *, random: bool = True) -> None:
        """Put the buffers and random state back to how they were before the first attempt."""
        with self._control.raise_on_all("undoing an attempt"):
            if self._random is not None and random:
                self._random.restore()
            if self._buffers is not None:
                self._buffers.restore()

    def succeeded(self, *, strained: bool) -> None:
        """Choose the size for the next batch."""
        if self._splitting.fixed is None and self._tried:
            before = self._sizer.size
            self._sizer.succeeded(self._tried, Ladder(self._rows, self._passes.allowed), strained=strained)
            if self._sizer.size != before and strained:
                self._log(logging.WARNING, "The allocator keeps emptying its cache")
            elif self._sizer.size != before:
                self._log(logging.INFO, "Memory has sufficed")

    def fingerprint(self) -> torch.Tensor | float:
        """A number that tells this batch from most others, for pipeline stages to compare."""
        if self._passes.pipeline is None:
            return 0.0
        device, leaves = self._layout._copies.device, tree.leaves(self._batch).values()
        firsts = [dtensor.local(t.detach())[0] for t in leaves if _is_dense(t) and t.ndim and len(t)]
        sums = [row.to(device, non_blocking=True).abs().nan_to_num(0, 0, 0).sum(dtype=torch.float64) for row in firsts]
        return torch.stack(sums).sum() if sums else 0.0

    def _agree(self, preflight: Preflight | None) -> tuple[int, Any]:
        """The number of microbatches, and for a rank without rows one to pad with."""

        def propose() -> dict[str, int]:
            return {**(preflight.propose() if preflight else {}), **self._propose()}

        agreed = self._control.agree(self._topic, propose, [*_KEYS, *(preflight.keys if preflight else ())])
        if agreed["other_stages_shapes"] not in (0, agreed["first_stage_shapes"]):
            raise ValueError("The stages of a pipeline were given batches of different shapes. Give each the same one.")
        if preflight is not None:
            preflight.accept(agreed)
        assert self._cutter is not None
        count = agreed["count"] and self._passes.allowed(agreed["count"])
        self._rows, self.tokens = agreed["rows"], agreed["tokens"] * len(self._layout._global.data)
        if not count:
            self._tried = 0
            return 0, None
        self._tried = ceil_div(self._rows, count) if self._splitting.split is None else min(agreed["size"], self._rows)
        if not agreed["empty"]:
            return count, None
        with self._control.raise_on_all("cutting the batch"):
            real = self._cutter.cut(count)
        lending = agreed["lender"] == self._control.index + 1
        return count, transport.lend(self._control, real[-1] if real else None, lending=lending, borrowing=not real)

    def _propose(self) -> dict[str, int]:
        if self._cutter is None:
            self._cutter = Cutter(self._batch, self._splitting.split, self._splitting.rows)
        self._cutter.check_unchanged()
        rows = self._cutter.rows or 0
        size = self._splitting.fixed or self._sizer.size or max(rows, 1)
        count = self._cutter.needs(size)
        proposal = {"count": count, "rows": rows, "size": size, "tokens": self._cutter.tokens(), "empty": not count}
        if self._passes.pipeline is not None:
            shapes = [count, [tuple(leaf.shape) for leaf in tree.leaves(self._batch).values() if _is_dense(leaf)]]
            stage = "other_stages" if self._layout._global.stage else "first_stage"
            proposal[f"{stage}_shapes"] = zlib.crc32(repr(shapes).encode()) + 1
        return proposal | {"lender": self._control.index + 1 if count else 0}

    def _shrink_or_raise(self, failure: Failure) -> None:
        if not failure.out_of_memory:
            raise failure.exception()
        if self._splitting.fixed is not None:
            raise failure.exception(f'Lower microbatch={self._splitting.fixed}, or pass "auto".')
        where = name_ranks([cause.rank for cause in failure.causes])
        if failure.reached_outside:
            raise StepError(
                f"Out of memory on {where}, and the batch cannot be run again: loss_fn communicates with ranks "
                "outside the layout's group. Do that before the step, or pass a group= that has them."
            ) from failure.error
        if not self._sizer.failed(self._tried):
            raise torch.OutOfMemoryError(
                f"The batch does not fit in memory on {where} even at one row per microbatch. Shorten the rows, "
                f"checkpoint activations or shard the model further. {failure.cause.message}"
            ) from failure.error
        self._log(logging.WARNING, f"Out of memory on {where} at {self._tried} rows")

    def _log(self, level: int, why: str) -> None:
        if self._control.index == 0:
            logger.log(level, "%s while %s: microbatches now hold at most %d.", why, self._topic, self._sizer.size)


def _is_dense(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.dtype != torch.bool

"""One batch on its way through a step: how the ranks cut it, and what they put back before they try it again."""

from __future__ import annotations

import functools
import logging
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from truestep._batch import tree
from truestep._batch.cutter import Cutter, ceil_div
from truestep._batch.sizer import Ladder
from truestep._comm import c10d
from truestep._errors import StepError, name_ranks
from truestep._layout.sync import Sync
from truestep._precision import divisor
from truestep._precision.long_sums import SHORT
from truestep._recovery import memory, stand_ins
from truestep._recovery.guard import Failure
from truestep._recovery.intercept import CallLog
from truestep._recovery.snapshot import RandomState, Snapshot
from truestep._step import agreement, transport
from truestep._step.observed import code_of
from truestep._step.passes import Passes, Watch
from truestep._step.plan import StepPlan
from truestep._step.results import LocalResults
from truestep._step.state import State
from truestep._step.totals import Flags, Totals
from truestep._torch import dtensor

logger = logging.getLogger("truestep")

_KEYS = ("count", "rows", "size", "tokens", "empty", "lender", "first_stage_shapes", "other_stages_shapes")
# Costly checks are made at steps 1, 2, 4, 8 and so on, and then at this interval.
_CHECK_EVERY = 512


class Run:
    """All attempts at one batch. `propose` adds to what the ranks agree on before an attempt to train; without it
    the batch is evaluated.
    """

    # Of the attempt under way.
    results: LocalResults
    sync: Sync

    def __init__(
        self,
        fn: Callable[..., object],
        batch: Any,
        plan: StepPlan,
        state: State,
        propose: Callable[[], Mapping[str, int]] | None,
    ) -> None:
        self._batch, self._plan, self._state, self._propose_training = batch, plan, state, propose
        self._layout, self._control, self._options = plan.layout, plan.layout._control, plan.options
        self.training = propose is not None
        self.topic = "taking a step" if self.training else "evaluating"
        self.sizer = state.size if self.training else state.evaluation_size
        self._cutter: Cutter | None = None
        self._function = code_of(fn), self.training
        step = state.counters.steps + 1
        self.is_checked = self.training and (step % _CHECK_EVERY == 0 or step.bit_count() == 1)
        # Of the model and of the batch, from before the first attempt.
        self._snapshots: list[Snapshot] = []
        self._watch = Watch.NOTHING
        self._random: RandomState | None = None
        self._allocator_retries = self.retries = 0
        # Of the latest attempt: this rank's largest microbatch, and what the ranks agreed on.
        self.largest = self._count = self._own_count = self._tried = self._rows = self._tokens = 0
        self._borrowed: Any = None
        # The global count, once an attempt has shown that the guess at it was far off.
        self._known_count: float | None = None

    def agree(self) -> None:
        """Settle the number of microbatches, and prepare the engines. One CPU collective in the usual step."""
        plan = self._plan
        agreed = self._control.agree(self.topic, self._propose, _KEYS + agreement.KEYS * self.training)
        if agreed["other_stages_shapes"] not in (0, agreed["first_stage_shapes"]):
            raise ValueError("The stages of a pipeline were given batches of different shapes. Give each the same one.")
        if self.training:
            agreement.accept(plan, agreed)
        count = self._count = agreed["count"] and plan.allowed(agreed["count"])
        rows, self._tokens = agreed["rows"], agreed["tokens"] * len(self._layout._global.data)
        self._rows = rows
        self._tried = count and (ceil_div(rows, count) if self._options.split is None else min(agreed["size"], rows))
        self._borrowed = self._borrow(agreed["lender"]) if count and agreed["empty"] else None
        plan.prepare_engines()

    def _propose(self) -> dict[str, int]:
        proposal = {} if self._propose_training is None else dict(self._propose_training())
        if self._cutter is None:
            self._cutter = Cutter(self._batch, self._options.split, self._options.rows)
        self._plan.require_kept(self._snapshots, "The batch must be run again, but cannot be")
        rows = self._cutter.rows or 0
        size = self._options.microbatch or self.sizer.size or max(rows, 1)
        count = self._own_count = self._cutter.needs(size)
        proposal |= {"count": count, "rows": rows, "size": size, "tokens": self._cutter.tokens(), "empty": not count}
        if self._plan.pipeline is not None:
            shapes = [count, [tuple(leaf.shape) for leaf in self._dense_fields()]]
            stage = "other_stages" if self._layout._global.stage else "first_stage"
            proposal[f"{stage}_shapes"] = zlib.crc32(repr(shapes).encode()) + 1
        return proposal | {"lender": self._control.index + 1 if count else 0}

    def _borrow(self, lender: int) -> Any:
        """For a rank without rows, a microbatch to pad with. A collective."""
        with self._control.raise_on_all("cutting the batch"):
            real = self._cut()
        return transport.lend(self._layout, real[-1] if real else None, lender=lender - 1)

    def _cut(self) -> list[Any]:
        assert self._cutter is not None
        # A fixed size is the user's choice of pieces, on which the other ranks' rows have no bearing.
        is_fixed = self._options.microbatch is not None
        count = self._own_count and self._plan.allowed(self._own_count) if is_fixed else self._count
        self.largest = self._cutter.largest(count) if count else 0
        return self._cutter.cut(count) if count else []

    def start_attempt(self, call_log: CallLog) -> tuple[list[Any], Passes]:
        """Cut the batch. The first time, also copy what a retry must put back, which can run out of memory."""
        plan, observed = self._plan, self._plan.observed
        self._allocator_retries = memory.allocator_retries(self._layout._copies.device)
        self._random = self._random or self.random_state()
        if not self._snapshots:
            layers = plan.layers()
            if (
                self.training and observed.note_hooks(plan.trained.params, layers)
            ) or self._function not in observed.functions:
                self._watch = Watch.OPERATORS
            self._watch = max(self._watch, Watch.GRAPH if self.is_checked else Watch.NOTHING)
            first = self._watch == Watch.OPERATORS
            self._snapshots = [
                self.snapshot(layers, first=first),
                Snapshot(observed.writes, [], [], batch=self._batch, first=first),
            ]
        self.results, real = LocalResults(self._layout), self._cut()
        # A whole real microbatch pads, so that padding is finite wherever the real batch is.
        padding = [tree.own_copy(real[-1] if real else self._borrowed) for _ in range(self._count - len(real))]
        take = functools.partial(self.take, self.results)
        return real + padding, Passes(plan, call_log, self._snapshots, take, len(real), self._watch)

    def snapshot(self, layers: list[nn.Module], *, first: bool = False) -> Snapshot:
        plan = self._plan
        all_buffers = any(engine.overwrites_buffers for engine in plan.engines)
        return Snapshot(plan.observed.writes, layers, plan.watched_params, first=first, all_buffers=all_buffers)

    def random_state(self) -> RandomState:
        device, plan = self._layout._copies.device, self._plan
        # Offloaded parameters do not show where the model computes.
        computing = c10d.accelerator() if stand_ins.accelerator_in_use() else device
        return RandomState({device, computing, *(plan.devices if self.training else (p.device for p in plan.params))})

    def sample(self) -> Any:
        """A copy of one microbatch as it was given, whatever `loss_fn` has done to it since. Each probe gets
        another.
        """
        now = Snapshot(self._plan.observed.writes, [], [], batch=self._batch, first=True)
        self._snapshots[1].restore()
        pieces = self._cut() or [self._borrowed]
        sample = tree.own_copy(pieces[self._state.counters.steps.bit_length() % len(pieces)])
        now.restore()
        return sample

    def take(
        self, results: LocalResults, result: object, real: bool, weight: float = 1.0
    ) -> tuple[torch.Tensor | None, float]:
        """Note what the user's function returned. Gives the loss to call backward on, and what it was multiplied by."""
        if not self.training:
            results.add_metrics(result, real=real)
            return None, 1.0
        loss, is_mean = results.add_loss(result, real=real)
        if loss is None and self._plan.needs_every_backward:
            raise ValueError(
                "The loss has no gradient, but under FSDP or ZeRO every rank must run every backward. Where there is "
                "nothing to learn from, return 0 × the model's output."
            )
        factor = self.multiplier(is_mean) * weight if real else 0.0
        return None if loss is None else divisor.scaled(loss, factor), factor

    def multiplier(self, is_mean: bool) -> float:
        """What a loss is multiplied by before its backward."""
        return self._state.scale / (self._divisor() if is_mean else 1)

    def _divisor(self) -> float:
        guess = self._known_count or self._state.counters.count_per_token * self._tokens
        return divisor.near(guess) if self._plan.in_fp16 or self._plan.observed.overflowed else 1.0

    def flags(self) -> Flags:
        memory_tight = memory.allocator_retries(self._layout._copies.device) > self._allocator_retries
        plan, observed, usages = self._plan, self._plan.observed, [engine.usage() for engine in self._plan.engines]
        flags = Flags(memory_tight=memory_tight, unit_order=sum(usage.order_checksum for usage in usages))
        for snapshot in self._snapshots:
            snapshot.notice_writes()
        if not self.training:
            return flags
        return flags._replace(
            sent_too_soon=self.sync.sent_too_soon,
            thawed=plan.note_thawed(),
            idle=any(usage.idle for usage in usages),
            probe_due=observed.probe_due and self._state.counters.steps >= observed.probe_from,
            lost=any(snapshot.tensors.lost for snapshot in self._snapshots),
            saw_fp16=observed.saw_fp16,
            settings=plan.updater.settings_checksum(),
        )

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
        """Put the model, the batch and the random state back as the first attempt found them. A collective."""
        with self._control.raise_on_all("undoing an attempt"):
            self.put_back(random=random)

    def put_back(self, *, random: bool = True) -> None:
        """`restore` on this rank alone."""
        if self._random is not None and random:
            self._random.restore()
        for snapshot in self._snapshots:
            snapshot.restore()

    def restore_buffers(self) -> None:
        self._snapshots[0].restore_buffers()

    def shrink_or_raise(self, failure: Failure) -> None:
        """Only running out of memory under "auto" goes on."""
        if not failure.out_of_memory:
            raise failure.exception()
        plan, is_finest = self._plan, self._options.microbatch is not None or self._tried <= 1
        has_wide_sums = self.training and self._count > SHORT and plan.any_in_16_bits and plan.wide_sums_fit
        if is_finest and has_wide_sums and not failure.reached_outside:
            plan.wide_sums_fit = False  # They are the last thing that can be given up.
            self.retries += 1
            return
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
        """Whether an attempt that fitted is of no use: a bucket was sent too soon, a parameter that the plan lacks was
        thawed, or the fp16 divisor was far off.
        """
        plan, flags = self._plan, totals.flags
        plan.overlaps &= not flags.sent_too_soon
        if flags.sent_too_soon or flags.thawed:
            return True
        if (plan.in_fp16 or flags.saw_fp16) and self.training and self._known_count is None:
            overflowed = math.isfinite(totals.summed_loss) and not totals.is_finite
            if divisor.is_far_off(self._divisor(), totals.count or 0, overflowed=overflowed):
                self._known_count, plan.observed.overflowed = totals.count, True
                return True
        return False

    def learn_from(self, totals: Totals) -> None:
        """Choose the size for the next batch, the guess at its count, and what to copy before it."""
        if self._count:
            self._plan.observed.functions.add(self._function)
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

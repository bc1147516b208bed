"""One batch on its way through a step: what the ranks agree on, and what they put back before they try it again."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from truestep._batch import tree
from truestep._batch.sequences import Sequences
from truestep._batch.sizer import TooLarge
from truestep._comm import c10d
from truestep._layout.reducer import Reducer
from truestep._layout.sync import Sync
from truestep._precision import divisor
from truestep._recovery import memory, stand_ins
from truestep._recovery.guard import Failure
from truestep._recovery.intercept import CallLog
from truestep._recovery.snapshot import RandomState, Snapshot
from truestep._step import agreement, microbatches, transport
from truestep._step.context import Context, require_usable
from truestep._step.cut import Cut
from truestep._step.objective import StandIn
from truestep._step.observed import code_of
from truestep._step.passes import Passes, Place, Watch
from truestep._step.plan import StepPlan
from truestep._step.remedies import Remedies
from truestep._step.results import LocalResults
from truestep._step.sequence_cut import SequenceCut
from truestep._step.spilling import Spilling
from truestep._step.state import State
from truestep._step.totals import Flags, Totals
from truestep._torch import dtensor
from truestep._torch.dynamo import allow_graphs_for
from truestep._torch.graph import Edges, kinds_of_edges

_KEYS = ("first_stage_shapes", "other_stages_shapes")
# Costly checks are made at steps 1, 2, 4, 8 and so on, and then at this interval.
_CHECK_EVERY = 512
Take = Callable[[LocalResults, object, bool], tuple[torch.Tensor | None, float]]


class Run:
    """All attempts at one batch. `propose` adds to what the ranks agree on before an attempt to train; without it
    the batch is evaluated.
    """

    # Of the attempt under way.
    results: LocalResults
    sync: Sync
    # The indices of the parameters that were given a gradient by other means than a backward of a microbatch.
    reached_too: Collection[int] = ()

    def __init__(
        self,
        fn: Callable[..., object],
        batch: Any,
        plan: StepPlan,
        state: State,
        propose: Callable[[], Mapping[str, int]] | None,
        context: Context | None = None,
    ) -> None:
        if plan.options.split is None or isinstance(plan.options.split, Sequences):
            batch = plan.media.by_row(batch)
        self._batch, self.plan, self._state, self._propose_training = batch, plan, state, propose
        self._layout, self._control, options = plan.layout, plan.layout._control, plan.options
        self.training = propose is not None
        self.topic = "taking a step" if self.training else "evaluating"
        # After a failed attempt. An evaluation leaves the gradients of the user's own loop alone.
        self.release = plan.release if self.training else plan.reset_engines
        self.fn, self.context = fn, context
        self._function = (code_of(fn), code_of(context)), self.training
        # What a trial has shown under one context says nothing of another.
        work = fn if context is None else functools.partial(fn, context=context)
        kind = SequenceCut if isinstance(options.split, Sequences) else Cut
        self.cut = kind(work, batch, plan, state.sizes if self.training else state.evaluation_sizes, self.training)
        spills = self.training and (self.cut.is_auto if options.spill is None else options.spill)
        self.spilling = Spilling(plan.observed.too_large.setdefault(self._function, TooLarge()), allowed=spills)
        self.remedies = Remedies(self.cut, self.spilling, plan, self.topic, self.training)
        step = state.counters.steps + 1
        self.is_checked = self.training and (step % _CHECK_EVERY == 0 or step.bit_count() == 1)
        # Of the model and of the batch, from before the first attempt.
        self._snapshots: list[Snapshot] = []
        self._watch = Watch.NOTHING
        self._random: RandomState | None = None
        self._allocator_retries = 0
        self._borrowed: Any = None
        # Of the latest attempt: how far it has got, the parameters that it has reached, and its losses' graphs.
        self.place = Place()
        self._reached: Sequence[int] = ()
        self._edges: list[Edges] = []
        # The global count, once an attempt has shown that the guess at it was far off.
        self._known_count: float | None = None

    @property
    def is_first_call(self) -> bool:
        return self._function not in self.plan.observed.functions

    def agree(self) -> None:
        """Settle the number of microbatches, and prepare the engines. One CPU collective in the usual step."""
        propose = functools.partial(self._propose, functools.cache(self._propose_training or dict))
        self.cut.start_agreeing()
        while not self.cut.accept(
            agreed := self._control.agree(self.topic, propose, self.cut.keys + _KEYS + agreement.KEYS * self.training)
        ):
            pass
        if agreed["other_stages_shapes"] not in (0, agreed["first_stage_shapes"]):
            raise ValueError("The stages of a pipeline were given batches of different shapes. Give each the same one.")
        if self.training:
            agreement.accept(self.plan, agreed)
        self._borrowed = self._borrow() if self.cut.has_empty else None
        self.plan.multipliers = {is_mean: self.multiplier(is_mean) for is_mean in (False, True)}
        self.plan.prepare_engines()

    def _propose(self, for_training: Callable[[], Mapping[str, int]]) -> dict[str, int]:
        require_usable(self.context, in_pipeline=self.plan.pipeline is not None)
        proposal = {**for_training(), **self.cut.propose()}
        self.plan.require_kept(self._snapshots, "The batch must be run again, but cannot be")
        if self.plan.pipeline is not None:
            shapes = [proposal.get("count"), [tuple(leaf.shape) for leaf in self._dense_fields()]]
            stage = "other_stages" if self._layout._global.stage else "first_stage"
            proposal[f"{stage}_shapes"] = zlib.crc32(repr(shapes).encode()) + 1
        return proposal

    def maximum(self, topic: str, *values: int) -> list[int]:
        return self._control.maximum(topic, values)

    def _borrow(self) -> Any:
        """For a rank without rows, a microbatch to pad with. A collective."""
        with self._control.raise_on_all("cutting the batch"):
            real = self.cut.pieces()
        return transport.lend(self._layout, real[-1] if real else None, lender=self.cut.lender)

    def _with_padding(self) -> tuple[list[Any], list[Any]]:
        """The real ones, and the padding. A whole real one pads, so that padding is finite wherever the batch is."""
        real = self.cut.pieces()
        return real, [real[-1] if real else self._borrowed] * (self.cut.count - len(real))

    def start_attempt(self, call_log: CallLog, take: Take | None = None) -> tuple[list[Any], Passes]:
        """Cut the batch. The first time, also copy what a retry must put back, which can run out of memory."""
        plan, observed, self.place, self._edges = self.plan, self.plan.observed, Place(), []
        self._allocator_retries = memory.allocator_retries(self._layout._copies.device)
        self._random = self._random or self.random_state()
        if not self._snapshots:
            layers = plan.layers()
            if (self.training and observed.note_hooks(plan.trained.params, layers)) or self.is_first_call:
                self._watch = Watch.OPERATORS
            self._watch = max(self._watch, Watch.GRAPH if self.is_checked else Watch.NOTHING)
            first = self._watch == Watch.OPERATORS
            self._snapshots = [
                self.snapshot(layers, first=first),
                Snapshot(observed.writes, [], [], batch=self._batch, first=first),
            ]
        self.results, (real, padding) = LocalResults(self._layout), self._with_padding()
        self.spilling.choose(real + padding, self.cut.cutter.reading, is_finest=not self.cut.can_shrink)
        if self.cut.forced_size or self.spilling.is_on:
            allow_graphs_for((self.cut.forced_size, self.spilling.is_on))
        taking = self._take_real if take is None else functools.partial(take, self.results)
        passes = Passes(
            plan, call_log, self._snapshots, taking, len(real), self._watch, self.spilling.around, self.context
        )
        self.place = passes.place
        return real + [tree.own_copy(each) for each in padding], passes

    def train(self, call_log: CallLog, early: Reducer | None) -> None:
        """One attempt's forwards and backwards."""
        cut, passes = self.start_attempt(call_log)
        microbatches.run(self.fn, cut, self.plan, passes, early)
        self.cut.put_in_order(self.results.joined)

    def evaluate(self, call_log: CallLog) -> None:
        cut, passes = self.start_attempt(call_log)
        with torch.no_grad():
            microbatches.run(self.fn, cut, self.plan, passes)
        self.cut.put_in_order(self.results.joined)

    def remedy(self, failure: Failure) -> None:
        """Returns only if another attempt may do better."""
        self.remedies.apply(failure, self._with_padding, self.place)

    def own_metrics(self) -> dict[str, Any]:
        """Those that need no combining."""
        return {}

    def snapshot(self, layers: list[nn.Module], *, first: bool = False) -> Snapshot:
        plan = self.plan
        all_buffers = any(engine.overwrites_buffers for engine in plan.engines)
        return Snapshot(plan.observed.writes, layers, plan.watched_params, first=first, all_buffers=all_buffers)

    def drop_snapshots(self) -> None:
        """While all is as it was before the first attempt. The next attempt takes new ones."""
        self._snapshots = []

    def devices(self) -> set[torch.device]:
        device, plan = self._layout._copies.device, self.plan
        # Offloaded parameters do not show where the model computes.
        computing = c10d.accelerator() if stand_ins.accelerator_in_use() else device
        return {device, computing, *(plan.devices if self.training else (param.device for param in plan.params))}

    def random_state(self) -> RandomState:
        return RandomState(self.devices())

    def samples(self, count: int) -> list[Any]:
        """One microbatch as it was given, whatever `loss_fn` has done to it since. Each probe gets another."""
        now = Snapshot(self.plan.observed.writes, [], [], batch=self._batch, first=True)
        self._snapshots[1].restore()
        pieces = self.cut.pieces() or [self._borrowed]
        sample = tree.own_copy(pieces[self._state.counters.steps.bit_length() % len(pieces)])
        now.restore()
        return [sample] * count

    def _take_real(self, result: object, real: bool) -> tuple[torch.Tensor | None, float]:
        loss, factor = self.take(self.results, result, real)
        self._note_edges(loss, real)
        return loss, factor

    def note_loss(self, loss: torch.Tensor | None, real: bool) -> torch.Tensor | None:
        """For a microbatch's loss that was made after its forward."""
        self._require_gradient(loss)
        self._note_edges(loss, real)
        if self._watch >= Watch.GRAPH:
            self.plan.observed.note_graph(loss)
        return loss

    def _note_edges(self, loss: torch.Tensor | None, real: bool) -> None:
        # Under watch, some operators take another path.
        is_wanted = self.cut.is_ours and real and len(self._edges) < self.cut.graphs_read
        if is_wanted and loss is not None and self._watch != Watch.OPERATORS:
            self._edges.append(kinds_of_edges(loss))

    def take(
        self, results: LocalResults, result: object, real: bool, weight: float = 1.0
    ) -> tuple[torch.Tensor | None, float]:
        """Note what the user's function returned. Gives the loss to call backward on, and what it was multiplied by."""
        if not self.training:
            results.add_metrics(result, real=real)
            return None, 1.0
        loss, is_mean = results.add_loss(result, real=real)
        self._require_gradient(loss)
        results.are_values |= isinstance(result, StandIn)
        factor = self.multiplier(is_mean) * weight if real else 0.0
        return None if loss is None else divisor.scaled(loss, factor), factor

    def _require_gradient(self, loss: torch.Tensor | None) -> None:
        if loss is None and self.plan.needs_every_backward and torch.is_grad_enabled():
            raise ValueError(
                "The loss has no gradient, but under FSDP or ZeRO every rank must run every backward. Where there is "
                "nothing to learn from, return 0 × the model's output."
            )

    def multiplier(self, is_mean: bool) -> float:
        """What a loss is multiplied by before its backward."""
        return self._state.scale / (self._divisor() if is_mean else 1)

    def _divisor(self) -> float:
        guess = self._known_count or self._state.counters.count_per_token * self.cut.tokens
        return divisor.near(guess) if self.plan.in_fp16 or self.plan.observed.overflowed else 1.0

    def flags(self, reached: Sequence[int] = ()) -> Flags:
        """`reached`: the indices of the parameters that this rank's backward has reached."""
        memory_tight = memory.allocator_retries(self._layout._copies.device) > self._allocator_retries
        plan, observed, usages = self.plan, self.plan.observed, [engine.usage() for engine in self.plan.engines]
        self._reached = reached
        flags = Flags(
            memory_tight=memory_tight,
            spilled=self.spilling.is_on,
            trial_due=self.cut.is_news(reached, self._edges, self.results.counts),
        )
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
        fields = [] if self.plan.pipeline is None else self._dense_fields()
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

    def put_back(self, *, random: bool = True) -> list[Snapshot]:
        """`restore` on this rank alone. Returns what it has put back."""
        if self._random is not None and random:
            self._random.restore()
        for snapshot in self._snapshots:
            snapshot.restore()
        return self._snapshots

    def restore_buffers(self) -> None:
        self._snapshots[0].restore_buffers()

    def give_up(self) -> None:
        """A batch that was given up on says nothing about the next one."""
        self.cut.put_sizes_back()
        self.spilling.put_back()
        self.put_back()

    def must_repeat(self, totals: Totals) -> bool:
        """Whether an attempt that fitted is of no use: a bucket was sent too soon, a parameter that the plan lacks was
        thawed, its cut needs a trial or may have caused a NaN, or the fp16 divisor was far off.
        """
        plan, flags = self.plan, totals.flags
        plan.overlaps &= not flags.sent_too_soon
        self.cut.is_doubted = bool(flags.trial_due)
        if flags.sent_too_soon or flags.thawed or flags.trial_due:
            return True
        if (plan.in_fp16 or flags.saw_fp16) and self.training and self._known_count is None:
            overflowed = math.isfinite(totals.summed_loss) and not totals.is_finite
            if divisor.is_far_off(self._divisor(), totals.count or 0, overflowed=overflowed):
                self._known_count, plan.observed.overflowed = totals.count, True
                return True
        return self.training and not totals.is_finite and self.cut.may_have_caused_nan()

    def learn_from(self, totals: Totals) -> None:
        """Choose the size for the next batch, the guess at its count, and what to copy before it."""
        if self.cut.count:
            self.plan.observed.functions.add(self._function)
        if totals.count and totals.is_finite:
            self._state.counters.count_per_token = totals.count / max(self.cut.tokens, 1)
        self.cut.note_reached(self._reached, self._edges)
        self.spilling.succeeded()
        if not totals.flags.spilled:
            self.remedies.after_fitting(memory_tight=bool(totals.flags.memory_tight))

"""A step on an objective of the whole batch, by gradient caching (Gao and others, arXiv 2101.06983).

A first pass collects each microbatch's values without a graph. The objective's gradient with respect to them is taken.
A second pass runs each microbatch again, with the same noise, and sends that gradient back.
"""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from truestep._batch import tree
from truestep._comm.checksums import zero_sum_weight
from truestep._compat import wrap
from truestep._layout.reducer import Reducer
from truestep._recovery.common_noise import common_noise
from truestep._recovery.guard import Failure
from truestep._recovery.intercept import CallLog
from truestep._recovery.snapshot import RandomState
from truestep._reducers import Cat, Max, Mean, Min, Sum
from truestep._step import microbatches
from truestep._step.context import Context
from truestep._step.objective import Objective, Slot, slots_of, stand_in
from truestep._step.objective_params import ObjectiveParams
from truestep._step.observed import code_of
from truestep._step.passes import IN_THE_OBJECTIVE, Passes
from truestep._step.plan import StepPlan
from truestep._step.results import LocalResults
from truestep._step.run import Run
from truestep._step.state import State
from truestep._step.totals import Flags, Totals
from truestep._step.verdicts import Finding, Outcome
from truestep._step.whole_values import Key, Replay, Values
from truestep._torch.autocast import without_autocast
from truestep._torch.graph import leaves_behind, nodes_behind
from truestep._torch.profiler import label

# Beyond this, the pass without gradients is taken to run other kernels, which may also draw other noise.
_SAME_KERNELS = 1e-4
# Code that differentiates in its forward, or an objective that cannot take a gradient for one of its values.
_NEEDS_GRAPH = re.compile("requires?[ _]grad|not differentiable|derivative for")
_NOT_REPLAYED = (
    "The function gave other values the second time, with the model, the batch and the global generators as they had "
    "been, so the objective's gradient does not belong to them. Draw its noise from torch's global generator, or "
    "before the step, and keep its state in the model."
)
_OWN_BACKWARD = (
    "The objective calls backward() itself, or from a hook, and that gradient would be lost or counted once for each "
    "rank. Return the whole loss, and checkpoint the part that needs the memory."
)
_DIFFERS = (
    "The objective has different values on different ranks. It must depend on nothing that is a rank's own: return "
    "such values from the first function."
)
_NOT_JOINED = (
    "Only the rows of data ranks are joined, and other ranks must be given the same batch. If each has its own rows, "
    "wrap the model in DDP or FSDP, or pass layout=Layout(model, data=group)."
)


class NotReplayed(ValueError):
    """The gradient cannot be had from the values. An adapter may still run the loss as it is."""


class TwoPasses(Run):
    """The attempts at one batch with an objective. One that has a single microbatch needs a single forward."""

    def __init__(
        self,
        objective: Objective,
        batch: Any,
        plan: StepPlan,
        state: State,
        propose: Callable[[], Mapping[str, int]] | None,
        context: Context | None,
    ) -> None:
        run, data = weakref.ref(self), plan.layout._global.data  # A cycle would keep the batch alive.

        def without_padding(name: str, value: torch.Tensor, microbatch: Any) -> torch.Tensor:
            return value if (own := run()) is None else own.cut.without_padding(name, value, microbatch)

        for_trials = stand_in(objective, data, state.scale, without_padding, training=propose is not None)
        super().__init__(for_trials, batch, plan, state, propose, context)
        self._objective, self._code = objective, code_of(objective.values)
        self._ranks = self._layout._groups.get(self._layout._global.data) if objective.across_ranks else None
        self._groups: list[int] = []
        self._are_two = False

    @property
    def _keeps_graph(self) -> bool:
        """Whether the first pass builds each microbatch's graph, and drops it, so as to run the second's kernels."""
        return self._code in self.plan.observed.need_graphs

    def agree(self) -> None:
        super().agree()
        cut, group = self.cut, self._objective.group
        # What a padding forward changes is undone, and with it what an objective that followed it has changed.
        has_several = cut.count > 1 or (cut.has_empty and self._objective.carrier is None)

        def propose() -> dict[str, int]:
            assert group is not None
            groups = self._groups = [group(piece) for piece in cut.pieces()]
            return {"two": groups != list(range(len(groups))) if self._ranks else len(set(groups)) < len(groups)}

        self._are_two = (
            has_several if group is None else bool(self._layout._control.agree(self.topic, propose, ["two"])["two"])
        )
        self.remedies.objective_runs_alone = self._are_two

    def _start(self) -> None:
        self._params = ObjectiveParams(self.plan, across_ranks=self._objective.across_ranks)
        self._gradients: dict[tuple[Key, int | None], torch.Tensor] = {}
        self._slots: dict[Slot, Any] = {}
        # The slots through which some objective sends a gradient, on any rank.
        self._used: set[str] = set()
        self._replay: Replay | None = None
        self._wants_graph = False
        # What the objectives returned.
        self._losses = LocalResults(self._layout)
        self._metrics: list[Mapping[str, Any]] = []

    def _group_of(self, index: int) -> int:
        return self._groups[index] if index < len(self._groups) else 0

    def train(self, call_log: CallLog, early: Reducer | None) -> None:
        """One attempt, up to the reduction."""
        self._start()
        noise, redo = self._first_pass(call_log) if self._are_two else ([], None)
        cut, passes = self.start_attempt(call_log, self._take_slots)
        self._passes, passes.before_backward = passes, self._loss_of

        def forward(microbatch: Any) -> object:
            for state in noise[passes.place.index :][:1]:
                state.restore()
            return self._objective.values(microbatch)

        try:
            microbatches.run(forward, cut, self.plan, passes, early)
        finally:
            del self._passes
            self._gradients, self._slots = {}, {}
        self._params.add_to_shards()
        self.reached_too = self._params.reached
        self.cut.put_in_order(self.results.joined)
        if redo is not None:
            redo()

    def _first_pass(self, call_log: CallLog) -> tuple[list[RandomState], Callable[[], None]]:
        """With the objective, which finds the model as the forwards leave it. Both are then undone.

        Returns the random state before each forward, and a function that leaves all as the objective did.
        """
        plan, attributes = self.plan, dict[nn.Module, dict[str, Any]]()

        def differentiate(values: Values, passes: Passes) -> None:
            for snapshot in self._snapshots:
                snapshot.notice_writes()
            plan.require_kept(self._snapshots, "The objective's second pass cannot be run")
            attributes.update({layer: vars(layer).copy() for layer in plan.layers()})
            with torch.enable_grad():
                self._differentiate(values, passes)
            self._replay = Replay(values)

        noise = self._collect(call_log, differentiate)
        self._snapshots[0].notice_writes()
        self._snapshots[0].tensors.detach()  # Every float was taken to have a gradient, also a key for a queue.
        state, random_state = self.snapshot(plan.layers()), self.random_state()
        # The objective may have read one, and missed its gradient.
        self._wants_graph = state.has_new_floats(self._snapshots[0])
        if self._keeps_graph:  # The wrappers expect the backwards.
            plan.clear_gradients()
            plan.reset_engines()
            plan.enforce_dtypes()
        self.put_back()

        def redo() -> None:
            state.redo(attributes)
            random_state.restore()

        return noise, redo

    def _collect(self, call_log: CallLog, then: Callable[[Values, Passes], None]) -> list[RandomState]:
        """Run the forwards alone. Returns the random state before each."""
        noise, keeps_graph = list[RandomState](), self.training and self._keeps_graph
        values = Values(may_have_gradients=not keeps_graph)

        def take(results: LocalResults, result: object, real: bool) -> tuple[None, float]:
            slots, metrics = slots_of(result, self._layout._global.data)
            results.add_metrics(metrics, real=real)
            if real:
                values.add(self._group_of(passes.place.index), passes.place.index, slots)
            return None, 1.0

        def forward(microbatch: Any) -> object:
            noise.append(self.random_state())
            with torch.set_grad_enabled(keeps_graph):
                # What a `split` has made is used again, and no snapshot has it.
                return self._objective.values(tree.own_copy(microbatch) if self.training else microbatch)

        cut, passes = self.start_attempt(call_log, take)
        with label("first_pass"), torch.no_grad():
            microbatches.run(forward, cut, self.plan, passes, after=lambda: then(values, passes))
        return noise

    def _take_slots(self, results: LocalResults, result: object, real: bool) -> tuple[torch.Tensor | None, float]:
        self._slots, metrics = slots_of(result, self._layout._global.data)
        results.add_metrics(metrics, real=real)
        return None, self.multiplier(is_mean=False) * real

    def _loss_of(self, index: int) -> torch.Tensor | None:
        """After a forward: a number whose gradient is the objective's, through this microbatch."""
        slots, self._slots, group, real = self._slots, {}, self._group_of(index), index < self._passes.real
        if self._replay is None:
            values, self._gradients = Values(), {}
            values.add(group, index, slots if real else {})
            self._differentiate(values, self._passes)
        elif real:
            self._replay.add(group, index, slots)
        terms = self._params.terms()
        for slot, value in slots.items():
            gradient = self._gradients.get(((group, slot), index if slot.kind == "Cat" else None)) if real else None
            if isinstance(value, torch.Tensor) and value.requires_grad:
                if gradient is not None and gradient.shape == value.shape:
                    terms.append((value.conj() * gradient.to(value.device)).real.sum())
                elif not real and (slot.name in self._used or self._ranks is None):
                    terms.append((value * 0).real.sum())
        return self.note_loss(sum(terms[1:], terms[0]) if terms else None, real)

    def _differentiate(self, values: Values, passes: Passes) -> None:
        """Run the objectives, one at a time, and keep their gradients, at the loss scale."""
        with self._in_objective(passes):
            for group, whole in values.whole(self._ranks, self._layout._copies.device, self._in_order).items():
                self._differentiate_one(
                    group, whole, {at: leaf for at, leaf in values.leaves.items() if at[0][0] == group}
                )
        while values.leaves:  # What the objective has kept of them is a constant from now on.
            values.leaves.popitem()[1].requires_grad_(False)

    def _differentiate_one(
        self, group: int, whole: dict[str, Any], leaves: Mapping[tuple[Key, int | None], torch.Tensor]
    ) -> None:
        def guarded(backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
            reached = leaves_behind(tensors) if kwargs.get("inputs") is None else tree_leaves(kwargs["inputs"])
            if any(self._params.has(leaf) or any(leaf is own for own in leaves.values()) for leaf in reached):
                raise NotReplayed(_OWN_BACKWARD)
            backward(tensors, *args, **kwargs)

        with wrap(torch.autograd, backward=guarded):
            if (loss := self.take(self._losses, self._call(group, whole), True)[0]) is None:
                return
            params, own = self._params.behind(loss), set(map(id, leaves.values()))
            self._used |= _names_behind(loss, whole)
            # So that all hooks run: a gradient cache of the user's own starts its second pass from one.
            others = [leaf for leaf in leaves_behind(loss) if id(leaf) not in own and not self._params.has(leaf)]
            inputs = [*leaves.values(), *(leaf for _, leaf in params), *others]
            with without_autocast(), self._params.without_hooks(params):
                gradients = torch.autograd.grad(loss, inputs, allow_unused=True) if inputs else ()
        self._gradients |= {at: each for at, each in zip(leaves, gradients, strict=False) if each is not None}
        for (index, _), gradient in zip(params, gradients[len(leaves) :], strict=False):
            if gradient is not None:
                self._params.add(index, gradient)

    def _in_order(self, name: str, pieces: list[Any]) -> list[Any]:
        return self.cut.in_order(name, pieces) if self._objective.group is None else pieces

    @contextlib.contextmanager
    def _in_objective(self, passes: Passes) -> Iterator[None]:
        copies = self._layout._copies
        passes.place.phase, group = IN_THE_OBJECTIVE, copies.group if self._objective.across_ranks else None
        turn = self.plan.steps if self.training else self._layout._control.attempts
        with label("objective"), common_noise(group, copies.device, self.devices(), turn), passes.watched():
            yield

    def _call(self, group: int, whole: dict[str, Any]) -> Mean | Sum:
        with self._params.readable():
            result = self._objective.of_whole(dict(whole), *([] if self._objective.group is None else [group]))
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, torch.Tensor | Mean) or not isinstance(metrics, Mapping):
            raise TypeError(f"objective must return a scalar tensor, or that and a dict, not {type(loss).__name__}.")
        self._metrics.append({name: _detached(value) for name, value in metrics.items()})
        return loss if isinstance(loss, Mean) else Sum(loss)

    def evaluate(self, call_log: CallLog) -> None:
        self._start()
        self._collect(call_log, self._evaluate)
        self.cut.put_in_order(self.results.joined)

    def _evaluate(self, values: Values, passes: Passes) -> None:
        results = self._losses
        with self._in_objective(passes):
            for group, whole in values.whole(self._ranks, self._layout._copies.device, self._in_order).items():
                self._metrics.append({name: _detached(value) for name, value in whole.items()})
                results.add_loss(self._call(group, whole), real=True)
                self._metrics.append({"loss": results.losses[-1] / (results.counts[-1] if results.counts else 1)})

    def flags(self, reached: Sequence[int] = ()) -> Flags:
        """An objective that all data ranks have computed is reported by the first."""
        flags = super().flags([index for index in reached if index not in self.reached_too])
        results, control, own = self.results, self._control, self._losses
        loss: Any = own.add_up(own.losses)[0]
        if self.training:
            results.kinds, results.differentiable = own.kinds, own.differentiable
            results.losses, results.counts = own.losses, own.counts
        if self._objective.across_ranks:
            weight = zero_sum_weight(control.index, control.size)
            flags = flags._replace(objective_drift=loss * weight, objective_size=abs(loss * weight))
            if self._ranks is not None and self._ranks.rank():
                results.losses, results.counts = [], []
        if self._replay is not None:
            shares: list[Any] = [results.kept(share, "A distance") for share in self._replay.worst()]
            self._replay = None
            flags = flags._replace(
                replay_off=sum(share > _SAME_KERNELS for share in shares) + self._wants_graph,
                replay_far_off=sum(share > self._layout._copies.rounding for share in shares),
            )
        return flags

    def own_metrics(self) -> dict[str, Any]:
        found = {name: value for metrics in self._metrics for name, value in metrics.items()}
        return {name: _plain(value) for name, value in found.items()}

    def remedy(self, failure: Failure) -> None:
        self._start()
        is_new = self.training and self._are_two and not self._keeps_graph and not failure.interrupted
        if is_new and not failure.out_of_memory and _NEEDS_GRAPH.search(failure.cause.message):
            self.plan.observed.need_graphs.add(self._code)
        else:
            super().remedy(failure)

    def must_repeat(self, totals: Totals) -> bool:
        """Raises on every rank if the attempt's gradient is not the objective's, and no other way is left."""
        cut, flags = self.cut, totals.flags
        if abs(flags.objective_drift) > self._layout._copies.rounding * flags.objective_size:
            are_all_data_ranks = len(self._layout._global.data) == self._control.size
            raise ValueError(_DIFFERS if are_all_data_ranks else f"{_DIFFERS} {_NOT_JOINED}")
        if flags.replay_off and not self._keeps_graph:
            self.plan.observed.need_graphs.add(self._code)
        elif flags.replay_far_off and cut.is_ours:
            cut.verdict.forbidden = Finding(Outcome.DIFFERS, _NOT_REPLAYED)
            self.remedies.forbid_cut(cut.verdict.forbidden)
        elif flags.replay_far_off:
            raise NotReplayed(_NOT_REPLAYED)
        else:
            return super().must_repeat(totals)
        return True


def _names_behind(loss: torch.Tensor, whole: Mapping[str, Any]) -> set[str]:
    """Those that padding must send zeros through, so that it runs the backward that other ranks run."""
    nodes = nodes_behind(loss)
    return {name for name, value in whole.items() if isinstance(value, torch.Tensor) and value.grad_fn in nodes}


def _detached(value: Any) -> Any:
    if isinstance(value, Mean):
        return _detached(value.total / value.count)
    if isinstance(value, Max | Min) and isinstance(value.value, torch.Tensor):
        return _detached(value.value.max() if isinstance(value, Max) else value.value.min())
    value = value.value if isinstance(value, Sum | Max | Min | Cat) else value
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu() if value.ndim or value.is_complex() else float(value)
    return float(value) if isinstance(value, int) else value

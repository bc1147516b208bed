"""Keeping a Step's promises in a loop that calls backward itself, between `scale` and `apply`."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch

from truestep._engines.base import optimizer_engines
from truestep._errors import LayoutError
from truestep._precision import divisor
from truestep._recovery.last_buffers import LastBuffers
from truestep._step import agreement
from truestep._step.plan import StepPlan
from truestep._step.results import LocalResults
from truestep._step.state import State
from truestep._torch import dtensor

_Gradients: TypeAlias = "list[tuple[torch.Tensor, torch.Tensor | None]]"
_open_loops: weakref.WeakSet[OwnLoop] = weakref.WeakSet()


class _Left(NamedTuple):
    """Gradients that another Step's loss has given this one's parameters."""

    multiplier: float
    # That Step's, whose loss scale an overflow here must lower.
    state: State
    shareable: bool
    # Set aside when that Step was applied, so that a later backward does not add to them. Until then None.
    grads: _Gradients | None = None


class OwnLoop:
    """One Step's side of such a loop. Several Steps may train parts of one model from one backward."""

    def __init__(self, plan: StepPlan, state: State) -> None:
        self._plan, self._state = plan, state
        # The losses that `scale` was given since the last step, or None if it was not called.
        self.scaled: LocalResults | None = None
        self._left: _Left | None = None
        # This Step's gradients, by id and version, when another scaled a loss by another factor in the midst of them.
        self._before_other: list[tuple[int, int]] | None = None
        # Other Steps' unfinished gradients, while this one runs its own backwards.
        self._set_aside: _Gradients = []
        # None while the Step runs its own backwards.
        self._last_buffers: LastBuffers | None = LastBuffers(plan.layers())
        _open_loops.add(self)

    @property
    def multiplier(self) -> float:
        return self._state.scale / divisor.near(self._state.counters.count)

    def note(self, loss: torch.Tensor) -> None:
        """Before each backward."""
        plan = self._plan
        if self.scaled is None:
            plan.renew()
            self._discard_what_was_left()
            _check_dtypes(plan)
            plan.enforce_dtypes()
            for engine in plan.engines:
                plan.during_step.enter_context(engine.in_own_loop(plan.trained.dtypes))
            self.scaled = LocalResults(plan.layout)
            plan.during_step.callback(setattr, self, "scaled", None)
            self.leave_to_others(self.multiplier)
        for engine in plan.engines:
            engine.before_own_backward(plan.trained.dtypes)
        if plan.layout._global.stages == 1:  # torch's schedules also call the loss on made-up inputs, to learn shapes.
            self.scaled.losses.append(self.scaled.kept(loss, "The loss"))

    def agree(
        self, count: torch.Tensor | float | None, propose: Callable[[], Mapping[str, int]]
    ) -> tuple[LocalResults, float | None]:
        """Raise on every rank unless all can apply their gradients.

        Returns this rank's results, and what another Step has multiplied the gradients by, if they are its loss's.
        """
        plan, left, results = self._plan, self._left, self.scaled or LocalResults(self._plan.layout)

        def propose_to_apply() -> Mapping[str, int]:
            plan.keep_refrozen()
            proposal = propose()
            _check_backwards(plan, scaled=self.scaled is not None)
            if self._before_other is not None and self._before_other != self._marks():
                raise ValueError(
                    "Another Step's loss, with another loss scale, has added to this one's gradients. Call apply() on "
                    "one Step before scale() on the other, or give one Step both optimizers."
                )
            results.kinds.add("Sum" if count is None else "Mean")
            results.counts += [] if count is None else [results.kept(count, "count")]
            ran_since = left is not None and left.grads is not None and bool(self._gradients())
            return {
                **proposal,
                "counts": count is not None,
                "omits": count is None,
                "has_own": self.scaled is not None or ran_since,
                "left": struct.unpack("q", struct.pack("d", left.multiplier if left else 0))[0],
                "unshareable": left is not None and not left.shareable,
            }

        keys = [*agreement.KEYS, "counts", "omits", "has_own", "left", "unshareable"]
        agreed = plan.layout._control.agree("applying gradients", propose_to_apply, keys)
        if agreed["counts"] and agreed["omits"]:
            raise ValueError("Some ranks passed apply() a count and others none. Pass count=0 where there is none.")
        agreement.accept(plan, agreed)
        if agreed["has_own"] or not agreed["left"]:
            self._discard_what_was_left()
            return results, None
        if agreed["unshareable"]:
            raise ValueError(
                "Two Steps cannot share one backward under FSDP1, in a pipeline, or with a grad_dtype or reduce_dtype. "
                "Give one Step both optimizers, or call scale(loss).backward() for each."
            )
        if left is not None and left.grads:
            _assign(left.grads)
        return results, struct.unpack("d", struct.pack("q", agreed["left"]))[0]

    def undo_skipped_step(self) -> None:
        if self._last_buffers is not None:
            self._last_buffers.undo_skipped_step()
        if self._left is not None:
            self._left.state.overflowed_elsewhere = True

    def leave_to_others(self, multiplier: float) -> None:
        """Tell the Steps that train other parameters of this model what the coming gradients are multiplied by."""
        for other in self._others():
            if other.scaled is None:
                other._left = _Left(multiplier, self._state, self._can_share() and other._can_share())
            elif other.multiplier != multiplier and other._before_other is None:
                other._before_other = other._marks()

    def start_driven_step(self) -> None:
        """Clear the gradients. Those that another Step is adding up come back at the end."""
        unfinished = (other for other in self._others() if other.scaled and other._plan.has_plain_gradients)
        self._set_aside = [pair for other in unfinished for pair in other._gradients()]
        self._plan.clear_gradients()

    def end_step(self, *, own: bool) -> None:
        """Clear the gradients. After `apply`, the other Steps keep theirs."""
        self._left = self._before_other = None
        self._last_buffers = LastBuffers(self._plan.layers()) if own else None
        others = self._others()
        for other in others:
            if (left := other._left) is not None and left.state is self._state and left.grads is None:
                other._left = left._replace(grads=other._gradients() if own and left.shareable else [])
        waiting = [
            other._plan.trained_ids for other in others if other.scaled or (other._left and other._left.grads is None)
        ]
        self._plan.clear_gradients(but=set[int]().union(*waiting) if own else ())
        _assign(self._set_aside)
        self._set_aside = []

    def close(self) -> None:
        self._left = None
        _open_loops.discard(self)

    def _others(self) -> list[OwnLoop]:
        own, model = self._plan.trained_ids, self._plan.layout._index.keys()
        others = (other for other in _open_loops if other is not self)
        return [o for o in others if own.isdisjoint(o._plan.trained_ids) and not model.isdisjoint(o._plan.trained_ids)]

    def _can_share(self) -> bool:
        plan = self._plan
        return plan.trained.dtypes.are_default and plan.has_plain_gradients and plan.layout._global.stages == 1

    def _gradients(self) -> _Gradients:
        return [(param, param.grad) for param in self._plan.trained.params if param.grad is not None]

    def _marks(self) -> list[tuple[int, int]]:
        return [(id(grad), grad._version) for _, grad in self._gradients() if grad is not None]

    def _discard_what_was_left(self) -> None:
        """As a generator's loss leaves gradients on the critic."""
        left, self._left = self._left, None
        if left is not None and left.grads is None and left.shareable:
            _assign([(param, None) for param in self._plan.trained.params])


def _assign(grads: _Gradients) -> None:
    for param, grad in grads:
        param.grad = grad


def _check_backwards(plan: StepPlan, *, scaled: bool) -> None:
    _, params, dtypes, *_ = plan.trained
    for engine in optimizer_engines(plan.engines):
        engine.before_own_backward(dtypes)  # It refuses.
    _check_dtypes(plan)
    if any(engine.holds_unreduced() for engine in plan.engines):
        raise ValueError(
            "FSDP has not reduced these gradients: the last backward ran with gradient sync or its all-reduce "
            "turned off. Turn them on for the last backward before apply()."
        )
    if plan.layout._already_synced():
        raise LayoutError("sync_grads() has summed these gradients, and apply() would again. Leave it to apply().")
    if scaled:
        return
    if plan.engines and (dtypes.grads or dtypes.wire) and any(param.grad is not None for param in params):
        raise ValueError(
            "Under DDP or FSDP, grad_dtype and reduce_dtype take hold in step.scale(loss), which this rank has "
            "not called. Call step.scale(loss).backward(), or let the step run the backward."
        )
    plan.enforce_dtypes()  # A rank that ran no backward still receives the others' gradients.


def _check_dtypes(plan: StepPlan) -> None:
    """Raise if a backward has left a gradient in another dtype than was asked for."""
    indices, params, dtypes, *_ = plan.trained
    # Otherwise torch holds each gradient to its parameter's dtype.
    for index, param in zip(indices, params, strict=True) if dtypes.grads or dtypes.asked or plan.engines else ():
        expected = dtypes.grads.get(id(param), param.dtype)
        if expected is not None and (grad := param.grad) is not None and dtensor.local(grad).dtype != expected:
            raise ValueError(
                f"The gradient of '{plan.name(index)}' was accumulated in {grad.dtype}, not {expected}. Call "
                "step.scale(loss).backward(), or let the step run the backward. On a stage that has no loss to scale, "
                "set grad_dtype on the parameters themselves."
            )

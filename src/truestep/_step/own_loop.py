"""Keeping a Step's promises in a loop that calls backward itself, between `scale` and `apply`."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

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

_open_loops: weakref.WeakSet[OwnLoop] = weakref.WeakSet()


class _Left(NamedTuple):
    """Gradients that another Step's loss has left on this one's parameters."""

    multiplier: float
    # That Step's, whose loss scale an overflow here must lower.
    state: State
    # Drops them: when this Step is collected, or sooner.
    discard: weakref.finalize[..., OwnLoop]
    # Whether that Step has cleared them, as this one could not keep them.
    cleared: bool = False


class OwnLoop:
    """One Step's side of such a loop. Several Steps may train parts of one model from one backward."""

    def __init__(self, plan: StepPlan, state: State) -> None:
        self._plan, self._state = plan, state
        # The losses that `scale` was given since the last step, or None if it was not called.
        self.scaled: LocalResults | None = None
        self._left: _Left | None = None
        # The ids of the other Steps that were told of this step's gradients. One may have used them already.
        self._served: set[int] = set()
        # None while the Step runs its own backwards.
        self._last_buffers: LastBuffers | None = LastBuffers(plan.layers())
        self._discard_what_was_left()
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
            for other in self._others():
                other._drop_left()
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
        plan, results = self._plan, self.scaled or LocalResults(self._plan.layout)

        def propose_to_apply() -> Mapping[str, int]:
            plan.keep_refrozen()
            proposal = propose()
            _check_backwards(plan, scaled=self.scaled is not None)
            results.kinds.add("Sum" if count is None else "Mean")
            results.counts += [] if count is None else [results.kept(count, "count")]
            (left,) = struct.unpack(
                "q", struct.pack("d", self._left.multiplier if self._left and not self._left.cleared else 0)
            )
            own = {"counts": count is not None, "omits": count is None, "scaled": self.scaled is not None, "left": left}
            cleared = self._left is not None and self._left.cleared
            has_own = cleared and any(param.grad is not None for param in plan.trained.params)
            return {**proposal, **own, "cleared": cleared, "has_own": has_own}

        keys = [*agreement.KEYS, "counts", "omits", "scaled", "left", "cleared", "has_own"]
        agreed = plan.layout._control.agree("applying gradients", propose_to_apply, keys)
        if agreed["counts"] and agreed["omits"]:
            raise ValueError("Some ranks passed apply() a count and others none. Pass count=0 where there is none.")
        agreement.accept(plan, agreed)
        if agreed["scaled"] or agreed["has_own"] or not (agreed["left"] or agreed["cleared"]):
            self._drop_left()  # The ranks that called scale() have dropped theirs.
            return results, None
        if not self._can_keep():
            raise ValueError(
                "Two Steps cannot share one backward under FSDP1, in a pipeline, or with a grad_dtype or reduce_dtype. "
                "Give one Step both optimizers, or call scale(loss).backward() for each."
            )
        return results, struct.unpack("d", struct.pack("q", agreed["left"]))[0]

    def undo_skipped_step(self) -> None:
        if self._last_buffers is not None:
            self._last_buffers.undo_skipped_step()
        if self._left is not None:
            self._left.state.overflowed_elsewhere = True

    def _others(self) -> list[OwnLoop]:
        """The Steps that train other parameters of this one's model, and have not started a step of their own."""
        own, model = self._plan.trained_ids, self._plan.layout._index.keys()
        others = (other for other in _open_loops if other is not self and other.scaled is None)
        return [o for o in others if own.isdisjoint(o._plan.trained_ids) and not model.isdisjoint(o._plan.trained_ids)]

    def leave_to_others(self, multiplier: float) -> None:
        for other in self._others():
            if other._left is None and id(other) not in self._served:
                params = other._plan.trained.params if other._can_keep() else []
                other._left = _Left(multiplier, self._state, weakref.finalize(other, _drop_gradients, params))
            self._served.add(id(other))

    def _can_keep(self) -> bool:
        plan = self._plan
        return plan.trained.dtypes.are_default and plan.has_plain_gradients and plan.layout._global.stages == 1

    def end_step(self, *, own: bool) -> None:
        """Clear the gradients. After `apply`, those that other Steps have yet to use stay."""
        self._forget_left()
        self._served.clear()
        self._last_buffers = LastBuffers(self._plan.layers()) if own else None
        others = [other for other in _open_loops if other is not self] if own else []
        for other in others:
            if other._left is not None and not other._can_keep():
                other._left = other._left._replace(cleared=True)
        waiting = [
            other._plan.trained_ids for other in others if other.scaled or (other._left and not other._left.cleared)
        ]
        self._plan.clear_gradients(but=set[int]().union(*waiting) - self._plan.trained_ids if waiting else ())

    def _discard_what_was_left(self) -> None:
        """On this Step's parameters, as a generator's loss leaves some on the critic."""
        for each in [self, *_open_loops]:
            if each._left is not None and not each._plan.trained_ids.isdisjoint(self._plan.trained_ids):
                each._drop_left()

    def _drop_left(self) -> None:
        if self._left is not None:
            self._left.discard()
        self._left = None

    def _forget_left(self) -> None:
        if self._left is not None:
            self._left.discard.detach()
        self._left = None

    def close(self) -> None:
        self._drop_left()
        _open_loops.discard(self)


def _drop_gradients(params: Sequence[torch.Tensor]) -> None:
    for param in params:
        param.grad = None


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

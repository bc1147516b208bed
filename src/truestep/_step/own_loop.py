"""Keeping a Step's promises in a loop that calls backward itself, between `scale` and `apply`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from truestep._engines.base import optimizer_engines
from truestep._errors import LayoutError
from truestep._step.plan import PROPOSED, StepPlan
from truestep._step.results import LocalResults
from truestep._torch import dtensor


def start(plan: StepPlan) -> None:
    """Before the step's first backward. It holds until the gradients are cleared."""
    plan.renew()
    _check_dtypes(plan)
    plan.enforce_dtypes()
    for engine in plan.engines:
        plan.during_step.enter_context(engine.in_own_loop(plan.trained.dtypes))


def agree(
    plan: StepPlan,
    scaled: LocalResults | None,
    count: torch.Tensor | float | None,
    propose: Callable[[], Mapping[str, int]],
) -> LocalResults:
    """Raise on every rank unless all can apply their gradients. `scaled` has the losses that `scale` was given."""
    results = scaled or LocalResults(plan.layout)

    def propose_to_apply() -> Mapping[str, int]:
        proposal = propose()
        _check_backwards(plan, scaled=scaled is not None)
        results.kinds.add("Sum" if count is None else "Mean")
        results.counts += [] if count is None else [results.kept(count, "count")]
        return {**proposal, "counts": count is not None, "omits": count is None}

    agreed = plan.layout._control.agree("applying gradients", propose_to_apply, [*PROPOSED, "counts", "omits"])
    if agreed["counts"] and agreed["omits"]:
        raise ValueError("Some ranks passed apply() a count and others none. Pass count=0 where there is none.")
    plan.accept(agreed)
    return results


def _check_backwards(plan: StepPlan, *, scaled: bool) -> None:
    _, params, dtypes, _ = plan.trained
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
    indices, params, dtypes, _ = plan.trained
    # Otherwise torch holds each gradient to its parameter's dtype.
    for index, param in zip(indices, params, strict=True) if dtypes.grads or dtypes.asked or plan.engines else ():
        expected = dtypes.grads.get(id(param), param.dtype)
        if expected is not None and (grad := param.grad) is not None and dtensor.local(grad).dtype != expected:
            raise ValueError(
                f"The gradient of '{plan.name(index)}' was accumulated in {grad.dtype}, not {expected}. Call "
                "step.scale(loss).backward(), or let the step run the backward. On a stage that has no loss to scale, "
                "set grad_dtype on the parameters themselves."
            )

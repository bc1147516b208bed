"""What the ranks settle before they compute or apply gradients, in the collective that a step starts with."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from truestep._errors import StepError
from truestep._layout.declarations import check_untied
from truestep._step.plan import StepPlan
from truestep._step.state import State
from truestep._torch import dtensor

_CHECKSUMS = ("highest_state", "lowest_state", "highest_loaded", "lowest_loaded")
KEYS = ("changed", "in_fp16", "in_16_bits", "reduces_late", "writes_trained", *_CHECKSUMS)


def propose(plan: StepPlan, state: State) -> dict[str, int]:
    """Renew the plan, and give this rank's value for each of `KEYS`. The largest wins."""
    plan.renew()
    plan.steps = state.counters.steps
    if plan.lacks_optimizer:
        raise ValueError("This Step has no optimizer, so it can only evaluate. Pass one: Step(model, optimizer).")
    checksum, loaded, writes = state.checksum(plan.options), state.loaded_checksum(), plan.observed.writes
    in_fp16 = state.loss_scale is not None or plan.has_fp16 or any(engine.computes_in_fp16() for engine in plan.engines)
    return {
        "changed": not plan.verified,
        "in_fp16": in_fp16,
        "in_16_bits": bool(plan.in_16_bits),
        "reduces_late": any(engine.reduces_late for engine in plan.engines),
        "writes_trained": not plan.trained_ids.isdisjoint(writes.in_place | writes.replaced),
        "highest_state": checksum,
        "lowest_state": -checksum,
        # A rank that has loaded nothing gives no vote.
        "highest_loaded": 0 if loaded is None else 2**32 + loaded,
        "lowest_loaded": 0 if loaded is None else 2**32 - loaded,
    }


def accept(plan: StepPlan, agreed: Mapping[str, int]) -> None:
    """A collective if any rank has a new plan."""
    if agreed["highest_state"] != -agreed["lowest_state"]:
        raise StepError(
            "The ranks' Steps differ in their clip, other settings or history, so they would move the weights "
            "differently. Pass the same arguments, and call load_state_dict(), on every rank."
        )
    if agreed["highest_loaded"] + agreed["lowest_loaded"] not in (0, 2**33):
        raise StepError(
            "The ranks' Steps have loaded different histories of their policies, so they would clip or skip "
            "differently. Call load_state_dict() on every rank, with the state of one checkpoint."
        )
    plan.in_fp16, plan.any_in_16_bits = bool(agreed["in_fp16"]), bool(agreed["in_16_bits"])
    plan.reduces_late = bool(agreed["reduces_late"])
    plan.compares_weights = bool(agreed["writes_trained"] or agreed["changed"])
    if agreed["changed"]:
        plan.forget_shapes()
        _verify(plan)


def _verify(plan: StepPlan) -> None:
    """Copies are trained on all their ranks or on none, and start from the same values."""
    layout, (indices, params, dtypes, *_) = plan.layout, plan.trained
    layout._copies.check_same_choice({i: (dtypes.kept(p), dtypes.wire) for i, p in zip(indices, params, strict=True)})
    # The step makes the gradients of copies equal, so only the weights can show that they are no copies.
    fresh = [index for index in indices if index not in (plan.weights_checked or ())]
    layout._copies.check_weights(fresh, [dtensor.local(plan.params[index]) for index in fresh])
    if plan.weights_checked is None:  # No forward has had a chance to change a frozen weight.
        left_out = layout._copies.undeclared.keys() | indices
        frozen = {i: dtensor.local(param) for i, param in enumerate(plan.params) if i not in left_out}
        frozen = {index: values for index, values in frozen.items() if _is_comparable(values)}
        layout._copies.check_frozen(list(frozen), list(frozen.values()))
        if layout._global.stages > 1:
            check_untied(layout._local, layout._modules, layout._control)
    plan.verified, plan.weights_checked = True, {*fresh, *(plan.weights_checked or ())}


def _is_comparable(values: torch.Tensor) -> bool:
    return (
        dtensor.has_memory(values) and not values.is_meta and values.is_floating_point() and values.element_size() > 1
    )

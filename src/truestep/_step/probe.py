"""Trying whether the backward is linear in the loss, as cutting, padding, loss scaling and the count all take it to be.

A hook that clamps sees a microbatch's sum, where plain torch shows it the batch's mean. A layer that adds a gradient of
its own has that divided by the count. So a few passes are run on one microbatch at other weights, and then undone.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from truestep import _kernels
from truestep._comm.c10d import CPU
from truestep._recovery.guard import Failure, Guard
from truestep._recovery.snapshot import Snapshot
from truestep._recovery.spill import Spill
from truestep._step import microbatches
from truestep._step.passes import Passes, Watch
from truestep._step.plan import StepPlan
from truestep._step.rehearsal import rehearse, with_gradients
from truestep._step.results import LocalResults
from truestep._step.run import Run
from truestep._step.totals import Totals

# Powers of two round nothing, but a GPU's sums come in any order, and fp16 underflows.
_TOLERANCE = 0.05
_TOPIC = "probing the backward"


class _Pass(NamedTuple):
    """What one pass showed on this rank."""

    loss: float
    # Whether the user's function left gradients that the weight did not reach.
    unweighed: bool
    # Of each trained parameter's gradient, divided by the weight unless that is zero.
    norms: list[float]


def if_due(fn: Callable[..., object], run: Run, totals: Totals, plan: StepPlan, guard: Guard) -> bool:
    """After an attempt that has met new code in its backward, raise on every rank unless that code is linear.

    The passes start from where the attempt left the model, so that whatever it did once stays done. Returns False if
    the attempt's gradients could not be set aside meanwhile, so that it must be run again.
    """
    control, observed = plan.layout._control, plan.observed
    if not totals.flags.probe_due or not totals.is_finite or not (totals.count or totals.flags.sums):
        return True
    agreed = control.maximum(
        _TOPIC, [observed.has_hooks, plan.in_fp16 or observed.saw_fp16, not plan.has_plain_gradients]
    )
    has_hooks, in_fp16, runs_again = map(bool, agreed)
    if runs_again and totals.flags.lost:
        return True  # The next step will have the copies that this one lacks.
    grads = [] if runs_again else [(param, param.grad) for param in plan.trained.params]
    plan.clear_gradients()
    # A clamp shows only where it binds, so hooks get a wide range. fp16, and the fp8 in some Functions, have none.
    low, high = (2.0**-12, 2.0**12) if has_hooks and not in_fp16 else (2.0**-3, 1.0)
    found = _run_passes(fn, run, guard, low, high)
    observed.note_probe(plan.steps, settled=found is not None and _judge(plan, *found, has_hooks=has_hooks))
    plan.enforce_dtypes()
    for param, grad in grads:
        param.grad = grad
    return not runs_again


def _run_passes(fn: Callable[..., object], run: Run, guard: Guard, low: float, high: float) -> list[_Pass] | None:
    """At zero, low, high and low again. None if they do not fit in memory."""
    plan = run.plan

    def one_pass(weight: float, copies: list[Any], snapshots: list[Snapshot]) -> _Pass:
        results = LocalResults(plan.layout)

        def take(result: object, _: bool) -> tuple[torch.Tensor | None, float]:
            return run.take(results, result, True, 0.0 if results.losses else weight)

        def around(_: int) -> contextlib.AbstractContextManager[None]:
            return Spill().saving() if run.spilling.is_on else contextlib.nullcontext()

        passes = Passes(plan, guard.call_log, snapshots, take, len(copies), Watch.PROBING, around, run.context)
        with with_gradients(True):
            microbatches.run(fn, copies, plan, passes)
        values = [torch.zeros(0, device=CPU) if grad is None else grad for grad in plan.unreduced_gradients()]
        norms = [norm / (weight or 1) for norm in _kernels.squares(values, CPU).sqrt().tolist()]
        return _Pass(float(sum(results.losses[:1])), passes.unweighed, norms)

    # A second microbatch, at weight zero, shows a hook that rescales what has been added up so far. In a pipeline it
    # would also change the order in which a rank's stages draw their noise.
    found, few = [], 1 if plan.pipeline is None else 2
    for weight, count in ((0.0, few), (low, few), (high, 2), (low, few)):
        samples = functools.partial(run.samples, plan.allowed(count))
        outcome = rehearse(run, guard, _TOPIC, samples, functools.partial(one_pass, weight))
        if isinstance(outcome, Failure):
            if outcome.out_of_memory:
                return None
            raise outcome.exception()
        found.append(outcome.value)
    return found


def _judge(plan: StepPlan, zero: _Pass, low: _Pass, high: _Pass, again: _Pass, *, has_hooks: bool) -> bool:
    """Raises on every rank if a gradient is not linear. Returns whether the passes have left nothing open."""
    # A gradient that should be zero is all rounding, so it is measured against the whole model's.
    floor = 1e-3 * math.hypot(*low.norms)
    # Noise or state outside the model is not replayed, and then only the pass at zero tells.
    noisy = not math.isclose(low.loss, high.loss, rel_tol=1e-6 if plan.layout._copies.device.type == "cpu" else 1e-3)
    noisy |= any(_differ(*pair, floor, _TOLERANCE / 5) for pair in zip(low.norms, again.norms, strict=True))
    # A hook may sit on a parameter that this microbatch gave nothing.
    idle = has_hooks and any(
        param.numel() and not norm for param, norm in zip(plan.trained.params, low.norms, strict=True)
    )
    facts = [noisy, low.unweighed, idle, 0 < sum(high.norms) < math.inf]
    noisy, unweighed, idle, shown = map(bool, plan.layout._control.maximum(_TOPIC, facts))
    with plan.layout._control.raise_on_all(_TOPIC):
        for index, at_zero, at_low, at_high in (
            () if unweighed else zip(plan.trained.indices, zero.norms, low.norms, high.norms, strict=True)
        ):
            # A hook that divides by the norm makes NaN of a zero.
            is_normalised = has_hooks and math.isnan(at_zero) and math.isfinite(at_low)
            _require_linear(
                plan.name(index), at_zero, is_normalised or (not noisy and _differ(at_low, at_high, floor, _TOLERANCE))
            )
    return shown and not (noisy or idle)


def _differ(first: float, second: float, floor: float, tolerance: float) -> bool:
    return math.isfinite(first + second) and abs(first - second) > tolerance * max(first, second, floor)


def _require_linear(name: str, at_zero: float, out_of_proportion: bool) -> None:
    if 0 < at_zero < math.inf:
        raise ValueError(
            f"'{name}' gets a gradient even from 0 × the loss, so a hook or a layer's backward adds one of its "
            "own, as some routers' losses and gradient noise do. It would be divided by the count and the loss "
            "scale. Return that term as part of the loss, or add it to the gradients in an optimizer's step "
            "pre-hook."
        )
    if out_of_proportion:
        raise ValueError(
            f"The gradient of '{name}' is not in proportion to the loss, so a hook or a layer's backward clamps or "
            "rescales it. That code sees each microbatch's sum, not the batch's mean. Move it to an optimizer's "
            "step pre-hook, which sees the final gradients, or pass clip=policies.Value(limit)."
        )

"""From the totals to the weights: skip or clip, multiply once, step the optimizer, and report."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from truestep._norm.gradients import Gradients
from truestep._norm.stats import stats_of
from truestep._recovery.guard import Guard
from truestep._report import Report
from truestep._step.plan import StepPlan
from truestep._step.state import State
from truestep._step.totals import Totals
from truestep._torch.autocast import without_autocast
from truestep._torch.optimizers import Span
from truestep._torch.profiler import label


class Objective(NamedTuple):
    """The totals as one process would have had them."""

    loss: float | None
    norm: float
    # What takes the loss scale and the count out of the summed gradients.
    unscale: float


def objective(totals: Totals, loss: float | None, multiplier: float) -> Objective:
    """`multiplier` is what the losses were multiplied by before their backward."""
    count = totals.count
    unscale = 1 / (multiplier * (count if count and math.isfinite(count) else 1))
    return Objective(loss, math.sqrt(totals.sums.total) * unscale, unscale)


def reason_to_skip(totals: Totals, objective: Objective, plan: StepPlan, state: State) -> str | None:
    """In words that are the same on every rank. A collective if the loss is not finite."""
    if not totals.flags.sums and not totals.count:
        return "empty batch (nothing was counted on any rank)"
    if totals.is_finite and not any(totals.sums.reached):
        return "no gradient (the loss reached none of the optimizer's parameters)"
    if totals.is_finite:
        return None if state.skip is None else state.skip._reason(objective.loss, objective.norm)
    names = totals.sums.nonfinite()
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    if math.isfinite(totals.summed_loss + (totals.count or 0)):
        return f"non-finite gradient in {listed or 'the sum of squares'}"
    control, results = plan.layout._control, totals.results
    bad = (~results.stacked(results.losses).isfinite()).nonzero().flatten().tolist()
    firsts = control.gather("explaining a skipped step", bad[0] if bad else None)
    found = [(index, rank) for rank, index in zip(control.ranks, firsts, strict=True) if index is not None]
    where = ", first in microbatch {} on rank {}".format(*min(found)) if found else ""
    return f"non-finite loss{where}" + (f"; non-finite gradient in {listed}" if names else "")


def clip_and_step(
    totals: Totals, objective: Objective, plan: StepPlan, state: State, guard: Guard, idle: list[Span]
) -> float:
    """Returns the norm after clipping."""
    reached = list(map(totals.sums.reached.__getitem__, plan.wholes))
    with without_autocast(), plan.updater.hand_over(totals.gradients, reached) as local:
        gradients = Gradients(plan.layout, totals.sums, local, objective.unscale)
        with label("clip"):
            state.clip._clip(gradients)
        # A policy's collective may have been answered by the stand-in of a rank that failed.
        guard.call_log.check()
        with label("optimizer"):
            plan.updater.step(local, idle)
    return gradients.clipped_norm


def finish(
    totals: Totals,
    objective: Objective,
    reason: str | None,
    clipped: float,
    metrics: dict[str, Any],
    plan: StepPlan,
    state: State,
) -> Report:
    """Move the loss scale and the counters on. Raises if too many steps in a row were skipped."""
    scale = state.scale
    plan.updater.record(applied=reason is None, norm=objective.norm, loss=objective.loss)
    if state.loss_scale is not None and (reason is None or not totals.is_finite):
        state.loss_scale._update(overflow=not totals.is_finite or bool(totals.flags.overflowed_elsewhere))
        state.overflowed_elsewhere = False
    state.counters.count_step(reason, plan.options.max_skips, logs=plan.layout._control.index == 0)
    return Report(
        loss=objective.loss,
        count=totals.count,
        grad_norm=objective.norm,
        clipped_norm=clipped,
        applied=reason is None,
        skip_reason=reason,
        loss_scale=scale,
        microbatch=None,
        retries=0,
        metrics=metrics,
        stats=None if totals.sums.zeros is None else stats_of(totals.sums, objective.unscale),
    )

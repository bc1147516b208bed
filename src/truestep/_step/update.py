"""From the totals to the weights: skip or clip, multiply once, step the optimizer, and report."""

from __future__ import annotations

import logging
import math

from truestep._errors import StepError
from truestep._layout.layout import Layout
from truestep._norm.gradients import Gradients
from truestep._norm.stats import stats_of
from truestep._norm.sums import NormOptions
from truestep._report import Report
from truestep._step.runner import Runner
from truestep._step.skips import reason_to_skip
from truestep._step.state import State
from truestep._step.totals import Totals
from truestep._step.trained import Trained
from truestep._torch.autocast import without_autocast

logger = logging.getLogger("truestep")


class Update:
    def __init__(
        self, layout: Layout, trained: Trained, runner: Runner, state: State, max_skips: int, stats_every: int | None
    ) -> None:
        self._layout, self._trained, self._runner, self._state = layout, trained, runner, state
        self._max_skips, self._stats_every = max_skips, stats_every

    def wanted(self) -> NormOptions:
        """What the coming step must read from the gradients."""
        with_stats = self._stats_every is not None and self._state.counters.steps % self._stats_every == 0
        return NormOptions(zeros=with_stats, norm_type=self._state.clip._norm_type)

    def __call__(
        self, totals: Totals, multiplier: float, loss: float | None, microbatch: int | None = None, retries: int = 0
    ) -> Report:
        """`multiplier` is what the losses were multiplied by before their backward."""
        return self._runner.hosts.around(lambda: self._update(totals, multiplier, loss, microbatch, retries))

    def _update(
        self, totals: Totals, multiplier: float, loss: float | None, microbatch: int | None, retries: int
    ) -> Report:
        state, count, scale = self._state, totals.count, self._state.scale
        unscale = 1 / (multiplier * (count if count and math.isfinite(count) else 1))
        norm = clipped = math.sqrt(totals.sums.total) * unscale
        metrics, reason = totals.metrics(), reason_to_skip(totals, self._layout._control)
        if reason is None and state.skip is not None:
            reason = state.skip._reason(loss, norm)
        if reason is None:
            note = "Some weights may have been updated and others not: restart from a checkpoint."
            clipped = self._runner.once(lambda: self._clip_and_step(totals, unscale), note)
        self._trained.record(applied=reason is None, norm=norm, loss=loss)
        if state.loss_scale is not None and (reason is None or not totals.is_finite):
            state.loss_scale._update(overflow=not totals.is_finite)
        self._count(reason)
        return Report(
            loss=loss,
            count=count,
            grad_norm=norm,
            clipped_norm=clipped,
            applied=reason is None,
            skip_reason=reason,
            loss_scale=scale,
            microbatch=microbatch,
            retries=retries,
            metrics=metrics,
            stats=None if totals.sums.zeros is None else stats_of(totals.sums, unscale),
        )

    def _clip_and_step(self, totals: Totals, unscale: float) -> float:
        with without_autocast(), self._trained.as_in_one_process(totals) as local:
            gradients = Gradients(self._layout, totals.sums, local, unscale)
            self._state.clip._clip(gradients)
            # A policy's collective may have been answered by the stand-in of a rank that failed.
            self._runner.guard.call_log.check()
            self._trained.step(local)
        return gradients.clipped_norm

    def _count(self, reason: str | None) -> None:
        counters = self._state.counters
        counters.steps += 1
        if reason is None:
            counters.skips_in_a_row = 0
            return
        counters.skips += 1
        counters.skips_in_a_row += 1
        if self._layout._control.index == 0:
            logger.warning("Skipped step %d: %s.", counters.steps - 1, reason)
        if counters.skips_in_a_row > self._max_skips:
            raise StepError(
                f"{counters.skips_in_a_row} steps in a row were skipped, the last for: {reason}. The weights are those "
                "of the last applied step. Check the data and the learning rate, or raise max_skips."
            )

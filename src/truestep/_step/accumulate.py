"""From a batch to its reduced gradients and totals."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from truestep._norm.sums import NormOptions
from truestep._precision import divisor
from truestep._step.microbatches import Microbatches
from truestep._step.preflight import Preflight
from truestep._step.results import Metric
from truestep._step.run import Attempts
from truestep._step.runner import Runner
from truestep._step.state import State
from truestep._step.totals import Totals

# Comparing copies reads all their weights, so it is done at steps 2, 4, 8 and so on, and then at this interval.
_COMPARE_EVERY = 512


def scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    return loss if factor == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


class Accumulate:
    def __init__(self, runner: Runner, preflight: Preflight, state: State) -> None:
        self._runner, self._trained, self._preflight, self._state = runner, runner.trained, preflight, state
        self._metrics: list[Metric] = []
        self._overlap = True

    def __call__(self, loss_fn: Callable[..., object], attempts: Attempts, wanted: NormOptions) -> tuple[Totals, float]:
        """Leaves the gradients of the summed loss, times the multiplier that is returned with the totals."""
        runner, counters = self._runner, self._state.counters
        known_count: float | None = None

        def provisional() -> float:
            count = known_count or counters.count_per_token * attempts.tokens
            return divisor.near(count) if self._preflight.in_fp16 else 1.0

        def work(share: Microbatches) -> Totals | Callable[[], Totals]:
            reduce = self._backward(loss_fn, share, attempts, provisional(), wanted)
            return reduce if self._preflight.after_vote else reduce()

        while True:
            outcome = attempts.until_it_fits(work, runner.release, self._preflight)
            totals = outcome if isinstance(outcome, Totals) else runner.once(outcome)
            if totals["sent_too_soon"]:
                self._overlap = False
            elif known_count is None and self._guessed_badly(totals, provisional()):
                known_count = totals.count
            else:
                break
            runner.discard_gradients()
            attempts.rewind()
        totals = runner.checked(totals, self._metrics)
        if not totals["differentiable"] and (totals.count or totals["sums"]):
            raise ValueError("The loss has no gradient on any rank. Is it detached, or the whole model frozen?")
        multiplier = self._state.scale / (provisional() if totals["means"] else 1)
        if totals.count and totals.is_finite:
            counters.count_per_token = totals.count / max(attempts.tokens, 1)
        return totals, multiplier

    def _guessed_badly(self, totals: Totals, provisional: float) -> bool:
        overflowed = math.isfinite(totals["loss"]) and not totals.is_finite
        return self._preflight.in_fp16 and divisor.is_far_off(provisional, totals.count or 0, overflowed=overflowed)

    def _backward(
        self,
        loss_fn: Callable[..., object],
        share: Microbatches,
        attempts: Attempts,
        provisional: float,
        wanted: NormOptions,
    ) -> Callable[[], Totals]:
        """Run the microbatches, and return the function that completes the reduction."""
        runner, trained, passes = self._runner, self._trained, self._runner.passes
        trained.enforce_dtypes()
        tally, sync = runner.tally(), trained.sync("driven")

        def take(result: object, real: bool) -> torch.Tensor | None:
            loss, is_mean = tally.add_loss(result, real=real)
            if loss is None and passes.needs_every_backward:
                raise ValueError(
                    "The loss has no gradient, but under FSDP or ZeRO every rank must run every backward. Where "
                    "there is nothing to learn from, return 0 × the model's output."
                )
            factor = self._state.scale / (provisional if is_mean else 1) if real else 0.0
            return None if loss is None else scaled(loss, factor)

        def reduce() -> Totals:
            for engine in passes.engines:
                engine.reduce_late()
            sync.finish()
            gradients = trained.local_gradients(sync, driven=True)
            signals = runner.signals(attempts, sent_too_soon=sync.sent_too_soon)
            steps = self._state.counters.steps + 1
            if steps % _COMPARE_EVERY == 0 or (steps > 1 and steps.bit_count() == 1):
                signals.weights = runner.layout._copied_weights()
            return Totals(runner.layout._copies, tally, self._metrics, gradients, signals, wanted)

        reserved = trained.reserve_state() if runner.splitting.fixed is None else []
        try:
            early = sync.early if self._overlap and not self._preflight.after_vote else None
            passes.train(loss_fn, share, take, trained.dtypes, early)
        finally:
            reserved.clear()
        return reduce

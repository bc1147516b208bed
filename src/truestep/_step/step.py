"""The public `Step`: the order of operations, from a batch to the optimizer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import nn

from truestep._batch.cutter import Rows, Split
from truestep._batch.sequences import Sequences
from truestep._engines import Pipeline
from truestep._engines.base import optimizer_engines
from truestep._layout.layout import Layout
from truestep._norm.gradients import Weights
from truestep._norm.scope import require_layout
from truestep._norm.sums import LocalGradients, NormOptions
from truestep._optimizers.engine import EngineUpdater
from truestep._optimizers.plain import PlainUpdater
from truestep._optimizers.updater import Updater
from truestep._optimizers.wrappers import Wrappers
from truestep._precision import divisor
from truestep._recovery import intercept, memory, watch
from truestep._recovery.calls import on_all_ranks
from truestep._recovery.guard import Failure, guard_of
from truestep._report import Report
from truestep._step import agreement, cut_check, options, probe, update
from truestep._step.clock import Clock
from truestep._step.context import Context
from truestep._step.objective import Objective, carried_by
from truestep._step.observed import code_of
from truestep._step.own_loop import OwnLoop
from truestep._step.plan import StepPlan
from truestep._step.rehearsal import with_gradients
from truestep._step.results import Metric
from truestep._step.run import Run
from truestep._step.state import Resumable, State
from truestep._step.totals import Flags, Totals
from truestep._step.two_passes import NotReplayed, TwoPasses
from truestep._torch import aliases
from truestep._torch.dynamo import as_in_caller, eager
from truestep._torch.profiler import label
from truestep.policies import LossScale, Spikes
from truestep.policies._base import Clip

_on_all_ranks = on_all_ranks(lambda step: step.layout._control)


class Step:
    """Everything between a batch and `optimizer.step()`, with the result of one process on the whole batch.

    Every rank of the layout's group constructs it, and makes the same calls on it in the same order.

    Args:
        model: A module, a `Pipeline`, or a list of every wrapped module that `loss_fn` runs.
        optimizer: A torch optimizer or a list of them. Only its parameters are normed, clipped and stepped.
        layout: Needed where the model does not show who holds copies and who sees which tokens.
        microbatch: The most rows in a microbatch, or "auto" for the most that fit in memory.
        split: `split(batch, size)` returns the microbatches of a batch that cannot be cut along dimension 0.
            `Sequences()` sorts and trims rows of uneven length, and makes `microbatch` a number of tokens.
        rows: `rows(batch)` gives such a batch's length in the unit of `size`.
        check_cuts: Run some rows whole and in parts before a cut is trusted.
        spill: Move autograd's saved tensors out of the way where no cut helps. By default only under "auto".
        clip: A limit on the global L2 norm, `{pattern: limit}` for groups that are clipped apart, or a policy.
            By default the `gradient_clipping` in DeepSpeed's config, if it states one. 0 is no limit.
        skip: A policy that skips finite steps too, such as `policies.Spikes()`.
        max_skips: More skipped steps than this in a row raise `StepError`.
        loss_scale: A number, "dynamic", or a `LossScale`.
        grad_dtype: What gradients are accumulated and kept in. By default each parameter's own `grad_dtype`.
        reduce_dtype: What crosses the wire. By default the gradients' dtype.
        stats_every: Put `GradStats` in the report of the first step and of every so many after it.

    >>> step = Step(model, optimizer, microbatch=3, clip=1.0)
    >>> def loss_fn(microbatch):
    ...     errors = (model(microbatch["x"]) - microbatch["y"]).square()
    ...     return Mean(errors.sum(), count=len(errors))
    >>> report = step(loss_fn, {"x": torch.randn(8, 3), "y": torch.randn(8, 1)})
    >>> report.applied, report.count, report.microbatch
    (True, 8, 3)
    """

    @eager
    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Pipeline,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        layout: Layout | None = None,
        microbatch: int | Literal["auto"] = "auto",
        split: Split | Sequences | None = None,
        rows: Rows | None = None,
        check_cuts: bool = True,
        spill: bool | None = None,
        clip: float | Mapping[str, float] | Clip | None = None,
        skip: Spikes | None = None,
        max_skips: int = 50,
        loss_scale: float | Literal["dynamic"] | LossScale | None = None,
        grad_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        stats_every: int | None = None,
    ) -> None:
        self.layout = layout if isinstance(layout, Layout) else Layout(model)
        with contextlib.ExitStack() as opened:
            with self.layout._control.raise_on_all("building a Step"):
                require_layout(layout)
                self.layout._require_model(model)
                intercept.require_names()
                watch.require_names()
                checked = options.Options(
                    options.microbatch(microbatch),
                    *(split, rows, max_skips, grad_dtype, reduce_dtype, stats_every, check_cuts, spill),
                )
                wrappers = self._wrappers = Wrappers(options.optimizers(optimizer), options.loss_scale(loss_scale))
                state = self._state = State(options.clip(clip), options.skip(skip), wrappers.loss_scale)
                updater: Updater
                if engines := optimizer_engines(self.layout._local.engines):
                    updater = EngineUpdater(engines, wrappers.optimizers)
                    state.clip = options.clip(updater.clip()) if clip is None else state.clip
                    state.loss_scale = state.loss_scale or updater.loss_scale()
                else:
                    updater = PlainUpdater(wrappers.optimizers, grad_dtype, self.layout._index)
                for masters in updater.masters:
                    opened.callback(masters.release)
                self._plan = StepPlan(model, self.layout, updater, checked)
                self._own_loop = OwnLoop(self._plan, state)
                self._truestep_state = Resumable(state, self._plan)
                wrappers.attach(self._truestep_state, engines)
            self.layout._make_groups(self.layout._routes.data)
            state.clip._bind(Weights(self.layout))
            self.layout._warm_up(self._plan.trained.dtypes)
            self._guard = guard_of(self.layout._control).acquire()
            for close in (self._guard.release, self._plan.close, self._own_loop.close, wrappers.stop):
                opened.callback(close)
            self._opened: contextlib.ExitStack | None = opened.pop_all()
        self._metrics: list[Metric] = []
        self._evaluation_metrics: list[Metric] = []

    @eager
    @_on_all_ranks
    def __call__(
        self,
        loss_fn: Callable[..., object],
        batch: Any,
        *,
        objective: Callable[[dict[str, Any]], object] | None = None,
        context: Context | None = None,
    ) -> Report:
        """Take one step on this data rank's share of the batch.

        `loss_fn(microbatch)` returns a `Mean` or a `Sum`, or one of them and a dict of metrics. It may run extra
        times, for padding and retries. Gradients found on entry are discarded, and none are left behind.

        With `objective`, `loss_fn` returns a dict of `Cat`, `Sum` and `Mean` instead, which carry gradients.
        `objective(whole)` gets each combined over all microbatches and data ranks, and returns the loss as a scalar.

        `context(microbatch)` makes a context manager that goes around that microbatch's forward and backward. It and
        `loss_fn` then share a copy of the microbatch, which it may change.
        """
        batch = self._wrappers.own_rows(batch, self._plan.layers, training=True)
        try:
            return self._step(self._run_of(loss_fn, batch, objective, context, self._propose))
        except NotReplayed:
            if objective is not None or not (carried := carried_by(loss_fn)) or carried.carrier is None:
                raise
            self._plan.observed.not_replayed.add(code_of(loss_fn))
        return self._step(self._run_of(loss_fn, batch, None, context, self._propose))

    def _run_of(
        self,
        fn: Callable[..., object],
        batch: Any,
        of_whole: Callable[[dict[str, Any]], object] | None,
        context: Context | None,
        propose: Callable[[], Mapping[str, int]] | None,
    ) -> Run:
        plan, watched = self._plan, self._wrappers.repeats.watched
        if of_whole is not None and (plan.pipeline is not None or not callable(of_whole)):
            raise ValueError(
                "objective= takes a function of the whole batch's values, and cannot run under a Pipeline."
            )
        may_carry = propose is not None and plan.pipeline is None and code_of(fn) not in plan.observed.not_replayed
        objective = Objective(fn, of_whole) if of_whole is not None else carried_by(fn) if may_carry else None
        if objective is not None and objective.is_needed is not None:
            (is_needed,) = self.layout._control.maximum("taking a step", [objective.is_needed(batch)])
            objective = objective if is_needed else None
        if objective is None:
            return Run(watched(as_in_caller(fn)), batch, plan, self._state, propose, context)
        objective = dataclasses.replace(objective, values=watched(as_in_caller(objective.values)))
        return TwoPasses(objective, batch, plan, self._state, propose, context)

    def _step(self, run: Run) -> Report:
        with self._one_step(run.topic):
            self._own_loop.start_driven_step()
            totals, metrics = self._until_it_fits(self._train, run)
            multiplier = run.multiplier(is_mean=bool(totals.flags.means))
            run.learn_from(totals)
            if not totals.is_finite:
                run.restore(random=False)  # Running statistics would keep the NaN.
            loss = totals.summed_loss / (1 if totals.flags.sums else totals.count or math.nan)
            report = self._update(totals, metrics, loss, multiplier)
            own = {"microbatch": run.cut.largest, "retries": run.remedies.retries, "spilled": run.spilling.moved}
            return self._timed(report, **own)

    def _until_it_fits(self, work: Callable[[Run], Totals | None], run: Run) -> tuple[Totals, dict[str, Any]]:
        """The only retry loop. All ranks leave it with totals and metrics, or raise with the model as it was."""
        plan = self._plan
        try:
            while True:
                run.agree()
                if run.cut.is_due:
                    cut_check.try_cut(run.fn, run, self._guard)
                    continue
                if not run.remedies.after_agreeing():
                    continue
                with label("attempt"):
                    # A call and not a `with` block: a running frame cannot be cleared, and keeps its activations.
                    outcome = self._guard.run(functools.partial(work, run), run.release)
                if isinstance(outcome, Failure):
                    with label("wasted_attempt"):
                        run.restore()
                        run.remedy(outcome)
                else:
                    totals = outcome.value or self._guard.once(functools.partial(self._reduce, run), run.release)
                    if not run.must_repeat(totals):
                        metrics = self._check(totals, needs_gradient=run.training)
                        if probe.if_due(run.fn, run, totals, plan, self._guard):
                            return totals, metrics | run.own_metrics()
                    del totals
                    with label("wasted_attempt"):
                        plan.clear_gradients()
                        run.restore()
                del outcome
        except BaseException:
            run.give_up()
            raise

    @_on_all_ranks
    def _adds_up(self, loss_fn: Callable[..., object], batch: Any) -> bool | None:
        """The trial of a cut, on the spot. A collective, which keeps nothing. None if it could not tell."""
        run = Run(loss_fn, batch, self._plan, self._state, self._propose)
        with self._one_step(run.topic):
            self._own_loop.start_driven_step()
            run.agree()
            return cut_check.adds_up(loss_fn, run, self._guard)

    def _forget_trials(self) -> None:
        """For when a function computes another loss than it did."""
        self._plan.observed.verdicts.clear()

    def _train(self, run: Run) -> Totals | None:
        """One attempt. None if the reduction cannot be run twice, and so waits until all ranks have got this far."""
        plan = self._plan
        plan.enforce_dtypes()
        run.sync = plan.sync("driven")
        early = run.sync.early if plan.overlaps and not plan.reduces_late else None
        reserved = plan.updater.reserve_state() if plan.options.microbatch is None else []
        try:
            with with_gradients(True):
                run.train(self._guard.call_log, early)
        finally:
            reserved.clear()
        return None if plan.reduces_late else self._reduce(run)

    def _reduce(self, run: Run) -> Totals:
        with label("reduction"), self._clock.reducing():
            for engine in self._plan.engines:
                engine.reduce_late()
            gradients = self._plan.finish_sums(run.sync, run.reached_too)
            weights = self.layout._copied_weights() if run.is_checked or self._plan.compares_weights else None
            return Totals(
                self.layout,
                run.results,
                self._metrics,
                run.flags(gradients.reached),
                gradients,
                self._norm_options(),
                run.fingerprint(),
                weights,
            ).all_reduce()

    def _check(self, totals: Totals, *, needs_gradient: bool = False) -> dict[str, Any]:
        """Raise if the totals show that the result would be wrong. Returns the metrics."""
        if totals.flags.new_metrics:
            totals.name_new_metrics()
            self._guard.once(totals.all_reduce, self._plan.release)
        try:
            totals.check()
        except Exception:
            self._plan.release()  # Wrappers that ran out of order may have kept weights that they gathered wrongly.
            raise
        if needs_gradient and not totals.flags.differentiable and (totals.count or totals.flags.sums):
            raise ValueError("The loss has no gradient on any rank. Is it detached, or the whole model frozen?")
        return totals.metrics()

    def _update(self, totals: Totals, metrics: dict[str, Any], loss: float | None, multiplier: float) -> Report:
        """Skip, or multiply once and step the optimizer. That is never retried."""
        plan, state = self._plan, self._state
        objective = update.objective(totals, loss, multiplier)
        reason, clipped = update.reason_to_skip(totals, objective, plan, state), objective.norm
        if reason is None:
            idle = plan.idle_everywhere() if totals.flags.idle else []
            step = functools.partial(update.clip_and_step, totals, objective, plan, state, self._guard, idle)
            note = "Some weights may have been updated and others not: restart from a checkpoint."
            with self._wrappers.stepping():
                clipped = self._guard.once(step, plan.release, note)
        report = update.finish(totals, objective, reason, clipped, metrics, plan, state)
        self._wrappers.finished(applied=report.applied)
        return report

    def _timed(self, report: Report, **own: Any) -> Report:
        """With what is this rank's alone."""
        peak = memory.peak_memory(self.layout._copies.device)
        return dataclasses.replace(
            report, waited=self._clock.waited, seconds=self._clock.seconds, peak_memory=peak, **own
        )

    @eager
    @_on_all_ranks
    def evaluate(
        self,
        fn: Callable[..., Mapping[str, object]],
        batch: Any,
        *,
        objective: Callable[[dict[str, Any]], object] | None = None,
        context: Context | None = None,
    ) -> dict[str, Any]:
        """Run `fn` over the microbatches without gradients, and combine the dicts of reducers that it returns.

        It splits and recovers as a step does, with a size of its own. It does not call `model.eval()`, and leaves
        the buffers as they were. An `objective` adds its value as "loss".

        >>> step = Step(model, microbatch=3)
        >>> step.evaluate(lambda microbatch: {"rows": Sum(len(microbatch["x"]))}, batch)
        {'rows': 4.0}
        """
        batch = self._wrappers.own_rows(batch, self._plan.layers, training=False)
        run = self._run_of(fn, batch, objective, context, None)
        self._require_ready(run.topic)
        totals, metrics = self._until_it_fits(self._forward, run)
        run.learn_from(totals)
        run.restore_buffers()
        return metrics

    def _forward(self, run: Run) -> Totals:
        run.evaluate(self._guard.call_log)
        return Totals(
            self.layout,
            run.results,
            self._evaluation_metrics,
            run.flags(),
            LocalGradients(),
            NormOptions(),
            run.fingerprint(),
        ).all_reduce()

    @eager
    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to call `backward()` on, in a loop that ends in `apply`. Not a collective."""
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"scale() takes a tensor, not {type(loss).__name__}. The count goes to apply(count=).")
        self._require_ready("scaling a loss")
        self._wrappers.start()
        self._own_loop.note(loss)
        return divisor.scaled(loss, self._own_loop.multiplier)

    @eager
    @_on_all_ranks
    def apply(self, count: torch.Tensor | float | None = None) -> Report:
        """Finish a step whose backwards the caller ran: reduce, check, clip, step, and clear the gradients.

        With `count`, the losses were sums and `count` is this rank's (0 on stages without the loss). Without it,
        the gradients stand as the wrappers reduced them, which is the mean over the data ranks.

        >>> step = Step(model, optimizer)
        >>> step.scale(model(batch["x"]).sum()).backward()
        >>> step.apply(count=4).applied
        True
        """
        plan, loop, layout = self._plan, self._own_loop, self.layout._global
        with self._one_step("applying gradients", own=True):
            results, of_other = loop.agree(count, lambda: self._propose(counted=count is not None))

            def reduce() -> Totals:
                aliases.separate_if_needed(plan.trained.params)
                gradients = plan.finish_sums(plan.sync("mean" if count is None else "sum"))
                flags = Flags(scaled=loop.scaled is not None, settings=plan.updater.settings_checksum())
                flags = flags._replace(overflowed_elsewhere=self._state.overflowed_elsewhere)
                return Totals(self.layout, results, [], flags, gradients, self._norm_options()).all_reduce()

            with label("reduction"), self._clock.reducing():
                totals = self._guard.once(reduce, plan.release)
            metrics, scaled = self._check(totals), bool(totals.flags.scaled)
            if not scaled and of_other is None and self._state.scale != 1:
                raise ValueError(
                    "This Step has a loss_scale, but no loss was scaled. Call step.scale(loss).backward()."
                )
            multiplier = loop.multiplier if scaled else of_other or 1.0
            if not scaled and of_other is None:
                loop.leave_to_others(multiplier)
            if totals.count and math.isfinite(totals.count) and plan.in_fp16:
                self._state.counters.count = totals.count
            if not totals.is_finite:
                loop.undo_skipped_step()
            loss = totals.summed_loss / (len(layout.data) if count is None else totals.count or math.nan)
            known = loss if scaled and layout.stages == 1 else None
            return self._timed(self._update(totals, metrics, known, multiplier))

    def _propose(self, *, counted: bool = False) -> Mapping[str, int]:
        """`counted`: the user's own backwards were of sums, and `apply` has their count."""
        self._wrappers.check(counted=counted)
        self._wrappers.start()
        return agreement.propose(self._plan, self._state)

    def _norm_options(self) -> NormOptions:
        every = self._plan.options.stats_every
        return NormOptions(every is not None and self._state.counters.steps % every == 0, self._state.clip._norm_type)

    def _require_ready(self, topic: str) -> None:
        if self._opened is None:
            raise RuntimeError("This Step has been closed. Build a new one.")
        self.layout._control.require_idle(topic)
        self._guard.device = self.layout._copies.device

    @contextlib.contextmanager
    def _one_step(self, topic: str, *, own: bool = False) -> Iterator[None]:
        """However a step ends, it leaves no gradients behind. `own`: the user ran the backward."""
        self._require_ready(topic)
        self._clock = Clock(self.layout._copies.device, self.layout._control.size)
        try:
            with self._clock.running():
                yield
        finally:
            self._wrappers.stop()
            self._own_loop.end_step(own=own)

    @eager
    def state_dict(self) -> dict[str, Any]:
        """The policies, loss scale, master weights, counters and microbatch sizes. Not a collective.

        It loads with `weights_only=True`, and a Step can be given to `torch.distributed.checkpoint` as it is.

        >>> Step(model, optimizer).state_dict()["version"]
        1
        """
        return self._state.save(self._plan)

    @eager
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`, on every rank. A state that does not fit is refused, and changes nothing."""
        self._state.load(state, self._plan)

    @eager
    def close(self) -> None:
        """Give back the side thread and the optimizer's hooks. Not a collective, and not needed before exit."""
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Step cannot be pickled or copied, as it is tied to its model and its process groups. Save "
            "step.state_dict(), and build the Step in the process that uses it."
        )

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

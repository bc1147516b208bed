"""The public `Step`: the order of operations, from a batch to the optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from truestep._batch.cutter import Rows, Split
from truestep._engines import Pipeline
from truestep._layout import aliases
from truestep._layout.layout import Layout
from truestep._norm.gradients import Weights
from truestep._norm.scope import require_layout
from truestep._norm.sums import LocalGradients, NormOptions
from truestep._optimizers.wrappers import Hosts
from truestep._precision import divisor
from truestep._report import Report
from truestep._step import options, transport
from truestep._step.accumulate import Accumulate, scaled
from truestep._step.engine_trained import trained_by
from truestep._step.microbatches import Microbatches
from truestep._step.preflight import Preflight
from truestep._step.results import Metric
from truestep._step.runner import Runner
from truestep._step.state import State
from truestep._step.totals import Flags, Totals
from truestep._step.update import Update
from truestep.policies import LossScale, Spikes
from truestep.policies._base import Clip, whole_number


class Step:
    """Everything between a batch and `optimizer.step()`, with the result of one process on the whole batch.

    Every rank of the layout's group constructs it, and makes the same calls on it in the same order.

    Args:
        model: A module, a `Pipeline`, or a list of every wrapped module that `loss_fn` runs.
        optimizer: A torch optimizer or a list of them. Only its parameters are normed, clipped and stepped.
        layout: Needed where the model does not show who holds copies and who sees which tokens.
        microbatch: The most rows in a microbatch, or "auto" for the most that fit in memory.
        split: `split(batch, size)` returns the microbatches of a batch that cannot be cut along dimension 0.
        rows: `rows(batch)` gives such a batch's length in the unit of `size`.
        clip: A limit on the global L2 norm, `{pattern: limit}` for groups that are clipped apart, or a policy.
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

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Pipeline,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        layout: Layout | None = None,
        microbatch: int | Literal["auto"] = "auto",
        split: Split | None = None,
        rows: Rows | None = None,
        clip: float | Mapping[str, float] | Clip | None = None,
        skip: Spikes | None = None,
        max_skips: int = 50,
        loss_scale: float | Literal["dynamic"] | LossScale | None = None,
        grad_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        stats_every: int | None = None,
    ) -> None:
        self.layout = layout if isinstance(layout, Layout) else Layout(model)
        with self.layout._control.raise_on_all("building a Step"):
            require_layout(layout)
            self.layout._require_model(model)
            splitting = options.splitting(microbatch, split, rows)
            max_skips = whole_number(max_skips, "max_skips", 0)
            stats_every = None if stats_every is None else whole_number(stats_every, "stats_every", 1)
            hosts = Hosts(optimizer, options.loss_scale(loss_scale))
            optimizer, loss_scale = hosts.optimizers, hosts.loss_scale
            state = self._state = State(options.clip(clip), options.skip(skip), loss_scale)
            trained = trained_by(self.layout, optimizer, grad_dtype, reduce_dtype)
            state.loss_scale = trained.configured(clip, state.loss_scale)
        self.layout._make_groups(self.layout._routes.data)
        state.clip._bind(Weights(self.layout))
        runner = self._runner = Runner(model, self.layout, trained, splitting, hosts)
        self._preflight = Preflight(runner, state, repr((state.clip, state.skip, max_skips, stats_every)))
        self._accumulate = Accumulate(runner, self._preflight, state)
        self._update = Update(self.layout, trained, runner, state, max_skips, stats_every)
        self._evaluation_metrics: list[Metric] = []

    def __call__(self, loss_fn: Callable[..., object], batch: Any) -> Report:
        """Take one step on this data rank's share of the batch.

        `loss_fn(microbatch)` returns a `Mean` or a `Sum`, or one of them and a dict of metrics. It may run extra
        times, for padding and retries. Gradients found on entry are discarded, and none are left behind.
        """
        attempts = self._runner.attempts("taking a step", batch, self._state.size)
        self._runner.discard_gradients()
        try:
            totals, multiplier = self._accumulate(loss_fn, attempts, self._update.wanted())
            attempts.succeeded(strained=totals["strained"] > 0)
            if not totals.is_finite:
                attempts.rewind(random=False)  # Running statistics would keep the NaN.
            loss = totals.summed_loss / (1 if totals["sums"] else totals.count or math.nan)
            return self._update(totals, multiplier, loss, attempts.largest, attempts.retries)
        finally:
            self._runner.end_step()

    def evaluate(self, fn: Callable[..., Mapping[str, object]], batch: Any) -> dict[str, Any]:
        """Run `fn` over the microbatches without gradients, and combine the dicts of reducers that it returns.

        It splits and recovers as a step does, with a size of its own. It does not call `model.eval()`.

        >>> step = Step(model, microbatch=3)
        >>> step.evaluate(lambda microbatch: {"rows": Sum(len(microbatch["x"]))}, batch)
        {'rows': 4.0}
        """
        runner, metrics = self._runner, self._evaluation_metrics
        attempts = runner.attempts("evaluating", batch, self._state.evaluation_size)

        def work(share: Microbatches) -> Totals:
            tally = runner.tally()
            runner.passes.evaluate(fn, share, lambda result, real: tally.add_metrics(result, real=real, joining=True))
            return Totals(
                self.layout._copies, tally, metrics, LocalGradients(), runner.signals(attempts), NormOptions()
            )

        totals = runner.checked(attempts.until_it_fits(work, runner.passes.reset), metrics)
        attempts.succeeded(strained=totals["strained"] > 0)
        results: dict[str, Any] = totals.metrics()
        if any(kind == "Cat" and name in results for name, kind in metrics):
            results |= transport.join(self.layout._control, self.layout._global.reporting_ranks, totals.tally.joined)
        return results

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to call `backward()` on, in a loop that ends in `apply`. Not a collective."""
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"scale() takes a tensor, not {type(loss).__name__}. The count goes to apply(count=).")
        self._runner.require_ready("scaling a loss")
        self._runner.hosts.start()
        self._runner.own_loop.note(loss)
        return scaled(loss, self._own_multiplier)

    def apply(self, count: torch.Tensor | float | None = None) -> Report:
        """Finish a step whose backwards the caller ran: reduce, check, clip, step, and clear the gradients.

        With `count`, the losses were sums and `count` is this rank's (0 on stages without the loss). Without it,
        the gradients stand as the wrappers reduced them, which is the mean over the data ranks.

        >>> step = Step(model, optimizer)
        >>> step.scale(model(batch["x"]).sum()).backward()
        >>> step.apply(count=4).applied
        True
        """
        runner, global_layout = self._runner, self.layout._global
        runner.require_ready("applying gradients")

        def reduce() -> Totals:
            aliases.separate_if_needed(runner.trained.params)
            sync = runner.trained.sync("mean" if count is None else "sum")
            sync.finish()
            gradients, loop = runner.trained.local_gradients(sync, driven=False), runner.own_loop
            signals = Flags(scaled=loop.scaled)
            return Totals(self.layout._copies, loop.tally, [], gradients, signals, self._update.wanted())

        try:
            self._agree_to_apply(count)
            totals = runner.checked(runner.once(reduce), [])
            if not totals["scaled"] and self._state.scale != 1:
                raise ValueError(
                    "This Step has a loss_scale, but no loss was scaled. Call step.scale(loss).backward()."
                )
            multiplier = self._own_multiplier if totals["scaled"] else 1.0
            if totals.count and math.isfinite(totals.count) and self._preflight.in_fp16:
                self._state.counters.count = totals.count
            loss = totals.summed_loss / (len(global_layout.data) if count is None else totals.count or math.nan)
            known = loss if totals["scaled"] and global_layout.stages == 1 else None
            return self._update(totals, multiplier, known)
        finally:
            runner.end_step()

    def _agree_to_apply(self, count: torch.Tensor | float | None) -> None:
        loop, preflight = self._runner.own_loop, self._preflight

        def propose() -> Mapping[str, int]:
            proposal = preflight.propose(counted=count is not None)
            loop.check()
            loop.tally.kinds.add("Sum" if count is None else "Mean")
            loop.tally.counts += [] if count is None else [loop.tally.kept(count, "count")]
            return {**proposal, "counts": count is not None, "omits": count is None}

        agreed = self.layout._control.agree("applying gradients", propose, [*preflight.keys, "counts", "omits"])
        if agreed["counts"] and agreed["omits"]:
            raise ValueError("Some ranks passed apply() a count and others none. Pass count=0 where there is none.")
        preflight.accept(agreed)

    @property
    def _own_multiplier(self) -> float:
        return self._state.scale / divisor.near(self._state.counters.count)

    def state_dict(self) -> dict[str, Any]:
        """The policies, loss scale, master weights, counters and microbatch sizes. Not a collective.

        It loads with `weights_only=True`, and a Step can be given to `torch.distributed.checkpoint` as it is.

        >>> Step(model, optimizer).state_dict()["version"]
        1
        """
        return self._state.save(self.layout, self._runner.trained)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`, on every rank. A state that does not fit is refused, and changes nothing."""
        self._state.load(state, self.layout, self._runner.trained)

    def close(self) -> None:
        """Give back the side thread and the optimizer's hooks. Not a collective, and not needed before exit."""
        self._runner.close()

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

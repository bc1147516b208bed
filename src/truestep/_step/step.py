"""The public `Step`: the order of operations, from a batch to the optimizer."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from truestep import _kernels
from truestep._batch.cutter import Rows, Split
from truestep._batch.sizer import Sizer
from truestep._engines.pipeline import Pipeline
from truestep._errors import StepError
from truestep._layout import aliases
from truestep._layout.layout import Layout
from truestep._layout.sync import Sync
from truestep._norm.clip import checked_limit, clip_factor
from truestep._precision import divisor
from truestep._recovery.guard import Done, guard_of
from truestep._report import Report
from truestep._step import settings, transport
from truestep._step.attempts import Attempts
from truestep._step.own_loop import OwnLoop
from truestep._step.passes import Passes, Share
from truestep._step.preflight import Preflight
from truestep._step.state import State
from truestep._step.tally import Metric, Tally
from truestep._step.totals import LocalGradients, Signals, Totals
from truestep._step.trained import Trained
from truestep.policies import LossScale

T = TypeVar("T")
logger = logging.getLogger("truestep")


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
        clip: A limit on the global L2 norm.
        max_skips: More skipped steps than this in a row raise `StepError`.
        loss_scale: A number, "dynamic", or a `LossScale`.
        grad_dtype: What gradients are accumulated and kept in. By default each parameter's own `grad_dtype`.
        reduce_dtype: What crosses the wire. By default the gradients' dtype.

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
        clip: float | None = None,
        max_skips: int = 50,
        loss_scale: float | Literal["dynamic"] | LossScale | None = None,
        grad_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        self.layout = layout if isinstance(layout, Layout) else Layout(model)
        self._control, self._copies = self.layout._control, self.layout._copies
        with self._control.together("building a Step"):
            if layout is not None and layout is not self.layout:
                raise TypeError(f"layout= takes a truestep.Layout, not {type(layout).__name__}.")
            self.layout._require_model(model)
            self._splitting = settings.splitting(microbatch, split, rows)
            self._clip = math.inf if clip is None else checked_limit(clip, "clip")
            self._max_skips = settings.whole_number(max_skips, "max_skips", 0)
            self._state = State(settings.loss_scale(loss_scale))
            self._trained = Trained(self.layout, optimizer, grad_dtype, reduce_dtype)
        self.layout._make_groups(self.layout._routes.data)
        self._guard = guard_of(self._control).acquire()
        self._passes = Passes(model, self.layout, self._guard)
        self._preflight = Preflight(self._trained, self._passes, self._state, repr((self._clip, self._max_skips)))
        self._own_loop = OwnLoop(self.layout, self._trained)
        self._metrics: list[Metric] = []
        self._evaluation_metrics: list[Metric] = []
        self._overlap = True
        self._closed = False

    def __call__(self, loss_fn: Callable[..., object], batch: Any) -> Report:
        """Take one step on this data rank's share of the batch.

        `loss_fn(microbatch)` returns a `Mean` or a `Sum`, or one of them and a dict of metrics. It may run extra
        times, for padding and retries. Gradients found on entry are discarded, and none are left behind.
        """
        attempts = self._attempts("taking a step", batch, self._state.size)
        self._discard_gradients()
        try:
            totals, provisional = self._accumulate(loss_fn, attempts)
            if not totals["differentiable"] and (totals.count or totals["sums"]):
                raise ValueError("The loss has no gradient on any rank. Is it detached, or the whole model frozen?")
            attempts.succeeded(strained=totals["strained"] > 0)
            if not totals.is_finite:
                attempts.rewind(random=False)  # Running statistics would keep the NaN.
            if totals.count and totals.is_finite:
                self._state.counters.count_per_token = totals.count / max(attempts.tokens, 1)
            multiplier = self._loss_scale / (provisional if totals["means"] else 1)
            loss = totals.summed_loss / (totals.count or math.nan) if not totals["sums"] else totals.summed_loss
            return self._update(totals, multiplier, loss, attempts.largest, attempts.retries)
        finally:
            self._discard_gradients()

    def _accumulate(self, loss_fn: Callable[..., object], attempts: Attempts) -> tuple[Totals, float]:
        """The reduced gradients of the summed loss, times the loss scale and over the provisional divisor returned."""
        count: float | None = None

        def provisional() -> float:
            guess = self._state.counters.count_per_token * attempts.tokens
            return divisor.near(count or guess) if self._preflight.in_fp16 else 1.0

        def work(share: Share) -> Callable[[], Totals] | Totals:
            self._trained.enforce_dtypes()
            reduce = self._backward(loss_fn, share, attempts, provisional())
            return reduce if self._preflight.after_vote else reduce()

        while True:
            outcome = attempts.until_it_fits(work, self._release, self._preflight)
            totals = outcome if isinstance(outcome, Totals) else self._guarded(outcome)
            overflowed = math.isfinite(totals["loss"]) and not totals.is_finite
            if totals["left_early"]:
                self._overlap = False
            elif self._preflight.in_fp16 and divisor.is_far_off(
                provisional(), totals.count or 0, overflowed=overflowed
            ):
                if count is not None:
                    return self._checked(totals, self._metrics), provisional()
                count = totals.count
            else:
                return self._checked(totals, self._metrics), provisional()
            self._discard_gradients()
            attempts.rewind()

    def _backward(
        self, loss_fn: Callable[..., object], share: Share, attempts: Attempts, provisional: float
    ) -> Callable[[], Totals]:
        """Run the microbatches, and return the function that completes the reduction."""
        tally, sync = self._tally(), self._trained.sync("driven")

        def take(result: object, real: bool) -> torch.Tensor | None:
            loss, is_mean = tally.add_loss(result, real=real)
            if loss is None and self._passes.needs_every_backward:
                raise ValueError(
                    "The loss has no gradient, but under FSDP every rank must run every backward. Where there is "
                    "nothing to learn from, return 0 × the model's output."
                )
            factor = self._loss_scale / (provisional if is_mean else 1) if real else 0.0
            return loss if loss is None or factor == 1 else _scaled(loss, factor)

        def reduce() -> Totals:
            for engine in self._passes.engines:
                engine.reduce_after_vote()
            sync.finish()
            order = sum(engine.order_checksum() for engine in self._passes.engines)
            signals = Signals(attempts.is_strained(), sync.left_early, order, batch=attempts.fingerprint())
            return Totals(self._copies, tally, self._metrics, self._trained.local_gradients(sync, driven=True), signals)

        reserved = self._trained.reserve_state() if self._splitting.fixed is None else []
        early = sync.early if self._overlap and not self._preflight.after_vote else None
        self._passes.train(loss_fn, share, take, self._trained.dtypes, early)
        del reserved
        return reduce

    def _update(
        self, totals: Totals, multiplier: float, loss: float | None, largest: int | None, retries: int
    ) -> Report:
        """Decide, multiply once, and step. `multiplier` is what the losses were multiplied by before their backward."""
        counters, scale, count = self._state.counters, self._loss_scale, totals.count
        unscale = 1 / (multiplier * (count if count and totals.is_finite else 1))
        norm = clipped = math.sqrt(totals["squares"]) * unscale
        metrics, reason = totals.metrics(), _reason_to_skip(totals)
        if reason is None:
            factor = clip_factor(norm, self._clip)
            clipped = norm * factor
            self._guarded(
                functools.partial(self._multiply_and_step, totals, unscale * factor),
                "Some weights may have been updated and others not: restart from a checkpoint.",
            )
        if self._state.loss_scale is not None and (reason is None or not totals.is_finite):
            self._state.loss_scale._update(overflow=not totals.is_finite)
        counters.steps += 1
        counters.skips += reason is not None
        counters.skips_in_a_row = 0 if reason is None else counters.skips_in_a_row + 1
        if reason is not None and self._control.index == 0:
            logger.warning("Skipped step %d: %s.", counters.steps - 1, reason)
        if counters.skips_in_a_row > self._max_skips:
            raise StepError(
                f"{counters.skips_in_a_row} steps in a row were skipped, the last for: {reason}. The weights are those "
                "of the last applied step. Check the data and the learning rate, or raise max_skips."
            )
        return Report(
            loss=loss,
            count=count,
            grad_norm=norm,
            clipped_norm=clipped,
            applied=reason is None,
            skip_reason=reason,
            loss_scale=scale,
            microbatch=largest,
            retries=retries,
            metrics=metrics,
        )

    def _multiply_and_step(self, totals: Totals, factor: float) -> None:
        with self._trained.as_in_one_process(totals) as gradients:
            _kernels.scale_(gradients.tensors, [own * factor for own in gradients.factors])
            self._trained.step()

    def evaluate(self, fn: Callable[..., Mapping[str, object]], batch: Any) -> dict[str, Any]:
        """Run `fn` over the microbatches without gradients, and combine the dicts of reducers that it returns.

        It splits and recovers as a step does, with a size of its own. It does not call `model.eval()`.

        >>> step = Step(model, microbatch=3)
        >>> step.evaluate(lambda microbatch: {"rows": Sum(len(microbatch["x"]))}, batch)
        {'rows': 4.0}
        """
        attempts = self._attempts("evaluating", batch, self._state.evaluation_size)

        def work(share: Share) -> Totals:
            tally = self._tally()
            self._passes.evaluate(fn, share, lambda result, real: tally.add_metrics(result, real=real, joining=True))
            order = sum(engine.order_checksum() for engine in self._passes.engines)
            signals = Signals(attempts.is_strained(), unit_order=order, batch=attempts.fingerprint())
            return Totals(self._copies, tally, self._evaluation_metrics, LocalGradients(), signals)

        totals = self._checked(attempts.until_it_fits(work, self._passes.reset), self._evaluation_metrics)
        attempts.succeeded(strained=totals["strained"] > 0)
        results: dict[str, Any] = totals.metrics()
        if any(kind == "Cat" and name in results for name, kind in self._evaluation_metrics):
            results |= transport.join(self._control, self.layout._census.speakers, totals.tally.joined)
        return results

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to call `backward()` on, in a loop that ends in `apply`. Not a collective."""
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"scale() takes a tensor, not {type(loss).__name__}. The count goes to apply(count=).")
        self._require_open()
        self._own_loop.note(loss)
        return loss if self._own_multiplier == 1 else _scaled(loss, self._own_multiplier)

    def apply(self, count: torch.Tensor | float | None = None) -> Report:
        """Finish a step whose backwards the caller ran: reduce, check, clip, step, and clear the gradients.

        With `count`, the losses were sums and `count` is this rank's (0 on stages without the loss). Without it,
        the gradients stand as the wrappers reduced them, which is the mean over the data ranks.

        >>> step = Step(model, optimizer)
        >>> step.scale(model(batch["x"]).sum()).backward()
        >>> step.apply(count=4).applied
        True
        """
        self._require_open()
        loop, preflight = self._own_loop, self._preflight

        def propose() -> Mapping[str, int]:
            proposal = preflight.propose()
            loop.check()
            loop.tally.kinds.add("Sum" if count is None else "Mean")
            loop.tally.counts += [] if count is None else [loop.tally.kept(count, "count")]
            return {**proposal, "counts": count is not None, "omits": count is None}

        def reduce(sync: Sync) -> Totals:
            aliases.separate_if_needed(self._trained.params)
            sync.finish()
            gradients = self._trained.local_gradients(sync, driven=False)
            return Totals(self._copies, loop.tally, [], gradients, Signals(scaled=loop.scaled))

        try:
            agreed = self._control.agree("applying gradients", propose, [*preflight.keys, "counts", "omits"])
            if agreed["counts"] and agreed["omits"]:
                raise ValueError("Some ranks passed apply() a count and others none. Pass count=0 where there is none.")
            multiplier = self._own_multiplier
            preflight.accept(agreed)
            sync = self._trained.sync("mean" if count is None else "sum")
            totals = self._checked(self._guarded(functools.partial(reduce, sync)), [])
            if not totals["scaled"] and self._loss_scale != 1:
                raise ValueError(
                    "This Step has a loss_scale, but no loss was scaled. Call step.scale(loss).backward()."
                )
            known = totals["scaled"] and self.layout._census.stages == 1
            divisor_of_loss = len(self.layout._census.data) if count is None else totals.count or math.nan
            loss = totals.summed_loss / divisor_of_loss if known else None
            if totals.count and math.isfinite(totals.count) and preflight.in_fp16:
                self._state.counters.count = totals.count
            return self._update(totals, multiplier if totals["scaled"] else 1.0, loss, None, 0)
        finally:
            self._discard_gradients()

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, master weights, counters and microbatch sizes. Not a collective.

        It loads with `weights_only=True`, and a Step can be given to `torch.distributed.checkpoint` as it is.

        >>> Step(model, optimizer).state_dict()["version"]
        1
        """
        return self._state.save(self.layout, self._trained)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict()`, on every rank. A state that does not fit is refused, and changes nothing."""
        self._state.load(state, self.layout, self._trained)

    def close(self) -> None:
        """Give back the side thread and the optimizer's hooks. Not a collective, and not needed before exit."""
        if not self._closed:
            self._closed = True
            self._own_loop.close()
            self._trained.close()
            self._guard.release()

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _loss_scale(self) -> float:
        return 1.0 if self._state.loss_scale is None else self._state.loss_scale.scale

    @property
    def _own_multiplier(self) -> float:
        return self._loss_scale / divisor.near(self._state.counters.count)

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This Step has been closed. Build a new one.")

    def _attempts(self, topic: str, batch: Any, sizer: Sizer) -> Attempts:
        self._require_open()
        self._control.require_idle(topic)
        return Attempts(topic, batch, self._splitting, sizer, self.layout, self._passes, self._guard)

    def _tally(self) -> Tally:
        return Tally(self._copies.device, self.layout._census.data)

    def _guarded(self, work: Callable[[], T], note: str = "") -> T:
        """Run work that is never tried again."""
        outcome = self._guard.run(work, self._release)
        if isinstance(outcome, Done):
            return outcome.value
        raise outcome.exception(note)

    def _checked(self, totals: Totals, metrics: list[Metric]) -> Totals:
        """The totals with every metric in them, unless they show that the layout is not as declared."""
        if totals["new_metrics"]:
            named = self._control.gather("naming metrics", list(totals.tally.values.keys() - set(metrics)) or None)
            metrics += sorted({(name, kind) for found in named for name, kind in found or ()})
            again = functools.partial(Totals, self._copies, totals.tally, metrics, totals.gradients, totals.signals)
            totals = self._guarded(again)
        if not totals["unit_order"] and self._copies.in_doubt(totals["squares"], totals["drift"], totals["unchecked"]):
            self._copies.check_gradients(totals.gradients.indices, totals.gradients.tensors)
        totals.check()
        return totals

    def _release(self) -> None:
        self._discard_gradients()
        self._passes.reset()

    def _discard_gradients(self) -> None:
        self._passes.clear_gradients()
        self._own_loop.close()
        self._trained.release()


def _scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _reason_to_skip(totals: Totals) -> str | None:
    if not totals["sums"] and totals.count in (None, 0):
        return "empty batch (nothing was counted on any rank)"
    if not math.isfinite(totals["loss"] + totals["count"]):
        return "non-finite loss"
    return None if totals.is_finite else "non-finite gradient"

"""A Trainer's `training_step` as a Step's `loss_fn`, and a window's way through that Step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from truestep._batch.sequences import Refused
from truestep._comm import c10d
from truestep._compat import patch
from truestep._errors import StepError
from truestep._recovery import absence
from truestep._recovery.calls import on_all_ranks
from truestep._reducers import Mean, Sum
from truestep._report import Report
from truestep.integrations import _counting
from truestep.integrations._trainer import backwards, whole_gradients
from truestep.integrations._trainer import window as windows
from truestep.integrations._trainer.factors import LossCode
from truestep.integrations._trainer.regrouping import Regrouping
from truestep.integrations._trainer.stepping import Stepping
from truestep.integrations._trainer.weighing import Form, Weighing
from truestep.integrations._trainer.weights import Count, Counts, Likeness, Reading, Result, Weight
from truestep.integrations._trainer.window import Batch, Window, rows_of

_TOPIC = "weighing a Trainer's window"
# What the user's code may turn out to do.
_RANKS, _STEPS, _GRADIENTS, _SEVERAL = "multiplies by ranks", "divides by steps", "needs gradients", "several backwards"
_ITEMS = "needs a count that stock would not pass"


class _StartAgain(Exception):
    """The loss has shown something that changes how the window must be run."""


@dataclass
class _News:
    """What this rank has seen since the ranks last compared."""

    habits: list[str] = field(default_factory=list)
    # See `Stepping.reached`.
    outside: list[int] = field(default_factory=list)
    form: Form | None = None

    def __bool__(self) -> bool:
        return bool(self.habits or self.outside or self.form)


class WindowLoss:
    """Each microbatch runs as if it were the whole window in one process. What its loss shows is acted on by all ranks:
    the window is undone, and starts again. That happens in the first window, or when the loss changes its form.
    """

    def __init__(
        self, trainer: Any, stepping: Stepping, regrouping: Regrouping, *, shifted: bool, generates: bool
    ) -> None:
        self._trainer, self.stepping, self._shifted, self._generates = trainer, stepping, shifted, generates
        self.regrouping = regrouping
        self.code = LossCode(trainer)
        self.weighing = Weighing()
        self._habits: set[str] = set()
        # From the real passes, and from those of a trial, where compiled code has another graph.
        self._news, self._glimpsed = _News(), _News()
        # The count under trial, and the window's items for each of its batches.
        self._trying: Count | None = None
        self._mean_items = 1.0
        self._likeness = Likeness()
        self._knows_its_turn = "sync_gradients" in self.code.names
        self._whole: whole_gradients.WholeGradients | None = None

    @on_all_ranks(lambda loss: loss.stepping.current().layout._control)
    def take_step(self, training_step: Callable[..., object], is_stock: bool, batches: list[Any]) -> Report:
        self._training_step, self._is_stock = training_step, is_stock
        self.stepping.start_training()
        count, control = self.weighing.count, self.stepping.current().layout._control
        window = windows.of(batches, self.stepping.current()._plan.media)
        while True:
            self.weighing.try_again_if_due(window, control, self._adds_up)
            step = self.stepping.current()
            if count != (count := self.weighing.count):
                step._forget_trials()
            if count == "each":
                own = [sum(float(self._items(each)) for each in batches), len(batches)]
                total, number = control.sum_of(_TOPIC, torch.tensor(own, dtype=torch.float64, device=c10d.CPU)).tolist()
                self._mean_items = max(total, 1) / max(number, 1)
            self._news, self._glimpsed = _News(), _News()
            to_run = tuple(batch._replace(whole=self.weighing.forbids_cuts) for batch in window)
            sequences = self.regrouping.choose(batches, self.weighing, step._plan, is_stock=is_stock)
            try:
                if sequences is None:
                    report = step(self._loss_fn, to_run)
                else:
                    to_run = ()
                    with patch(step._plan.options, **self.regrouping.options(sequences, step._plan)):
                        report = step(self._regrouped_loss_fn, batches)
                break
            except Refused as refusal:
                if not self._learn_from(refusal, window):
                    self.regrouping.give_up(refusal, self.weighing, logs=control.index == 0)
            except BaseException as error:
                if self._learn_from(error, window):
                    continue
                if isinstance(error, torch.OutOfMemoryError):
                    raise torch.OutOfMemoryError(f"{self._why_nothing_fits(to_run)} {error}") from error
                raise
        self.weighing.end_window()
        whole = [_counting.count_rows(batch.inputs) for batch in to_run if batch.rows_to_cut == 1]
        return dataclasses.replace(report, microbatch=max([report.microbatch or 0, *whole]))

    def _why_nothing_fits(self, window: Window) -> str:
        """`auto_find_batch_size` goes by the first words, on every rank."""
        why = ""
        if self.weighing.forbids_cuts:
            why = "Its loss does not add up over rows, so its batches are not cut. "
        elif not all(rows_of(batch.inputs) for batch in window):
            why = "A batch is not cut if it is packed, or if there is no telling which row a field's items belong to. "
        return f"Trainer has run out of memory. {why}A lower per_device_train_batch_size, if it is above 1, may fit."

    def _learn_from(self, error: BaseException, window: Window) -> bool:
        """Whether the window may start again. A collective, as a Step raises on all ranks."""
        control = self.stepping.current().layout._control
        is_of_cut = isinstance(error, torch.OutOfMemoryError | Refused)
        if not absence.have_met(control):
            return False
        # A cut may have been forbidden only because its parts were weighed wrongly.
        news = self._news or (self._glimpsed if is_of_cut else _News())
        is_fatal = not (is_of_cut or isinstance(error, _StartAgain | StepError))
        try:
            told = control.gather(_TOPIC, [is_fatal, dataclasses.astuple(news), self.weighing.met])
        except StepError:
            return False
        heard = [_News(*each) for _, each, _ in told]
        if isinstance(error, _StartAgain | Refused) and any(fatal for fatal, _, _ in told):
            raise StepError("The step failed on another rank, which has raised the cause.") from None
        if any(fatal for fatal, _, _ in told) or not any(heard):
            return False
        error.__traceback__ = error.__cause__ = None  # Their frames hold the attempt's tensors.
        habits, outside = {h for each in heard for h in each.habits}, {at for each in heard for at in each.outside}
        self._habits |= habits
        self._likeness = Likeness()
        self.stepping.claim(outside)
        if not habits and not outside:
            met = {name: has_targets for _, _, own in told for name, has_targets in own.items()}
            self.weighing.learn([each.form and Form(*each.form) for each in heard], met, window, control, self._adds_up)
        self.stepping.current()._forget_trials()
        return True

    def _adds_up(self, count: Count, sample: Window) -> bool | None:
        with patch(self, _trying=count):
            return self.stepping.current()._adds_up(self._loss_fn, sample)

    def _regrouped_loss_fn(self, inputs: Any) -> Result:
        return self._loss_fn((Batch(inputs),))

    def _loss_fn(self, piece: Window) -> Result:
        (batch,) = piece
        trainer, step = self._trainer, self.stepping.current()
        news, count = self._glimpsed if step._plan.in_trial else self._news, self._trying or self.weighing.count
        counts = self._counts(batch, count)
        run = functools.partial(self._training_step, batch.inputs, counts.offered)
        weigh = functools.partial(self._weigh, news, batch, counts, count)
        whole = self._whole_gradients()
        with self._as_if_alone(), self._noting_a_missed_count(news, counts):
            if _GRADIENTS in self._habits:
                result, number = backwards.apart(trainer.accelerator, run, weigh, step._plan, step._state.scale, whole)
                self._note(news, _SEVERAL, lambda: number > 1)
            else:  # Stock's does nothing after its backward, which can then overlap with the reduction.
                by_step = backwards.ByStep(step._plan, weigh, later=self._is_stock)
                result = by_step.run(trainer.accelerator, run)
                self._note(news, _GRADIENTS, lambda: by_step.needs_gradients)
        if self._news and not step._plan.in_trial:
            raise _StartAgain
        return result or (Sum(0.0) if count == "sum" else Mean(0.0, 0))

    def _whole_gradients(self) -> whole_gradients.WholeGradients | None:
        """For code that means the window's: it asks whether its batch is the last, or a window has one batch."""
        step = self.stepping.current()
        plan, means_all = step._plan, self._knows_its_turn or self._trainer.args.gradient_accumulation_steps == 1
        if plan.turn.first:
            self._whole = None
            if _GRADIENTS in self._habits and means_all and whole_gradients.can_be_shown(plan):
                self._whole = whole_gradients.WholeGradients(plan, step._state.scale, keeps=self._knows_its_turn)
        plan.needs_last_turn = self._knows_its_turn or self._whole is not None
        return self._whole

    @contextlib.contextmanager
    def _noting_a_missed_count(self, news: _News, counts: Counts) -> Iterator[None]:
        try:
            yield
        except (AttributeError, TypeError) as error:
            if counts.offered is not None or "NoneType" not in str(error):
                raise
            news.habits.append(_ITEMS)
            raise _StartAgain from error

    def _as_if_alone(self) -> contextlib.ExitStack:
        trainer, stack = self._trainer, contextlib.ExitStack()
        stack.enter_context(patch(trainer, current_gradient_accumulation_steps=1, loss_is_scaled_for_ga=True))
        stack.enter_context(patch(trainer.args, average_tokens_across_devices=False))
        plan = self.stepping.current()._plan
        # Code that needs the gradients and cannot be shown them all is right only if it treats each microbatch alike.
        if self._knows_its_turn and (self._whole is not None or _GRADIENTS not in self._habits):
            stack.enter_context(patch(trainer.accelerator.gradient_state, sync_gradients=plan.turn.last))
        if _STEPS in self._habits:  # Otherwise it may serve a schedule.
            stack.enter_context(patch(trainer.args, gradient_accumulation_steps=1))
        return stack

    def _items(self, inputs: Any) -> torch.Tensor:
        labels = _counting.labels_of(inputs)
        if labels is not None and labels.is_floating_point() and self._stock_counts(inputs):
            return (labels != _counting.IGNORED).sum()
        return _counting.count_labels(inputs, shifted=self._shifted)

    def _stock_counts(self, inputs: Any) -> bool:
        is_taken = self._trainer.model_accepts_loss_kwargs or self._trainer.compute_loss_func is not None
        return is_taken and _counting.labels_of(inputs) is not None

    def _counts(self, batch: Batch, count: Count) -> Counts:
        """Where batches weigh the same, each is offered their mean: what it divides by that still counts exactly."""
        inputs, args = batch.inputs, self._trainer.args
        items = torch.tensor(self._mean_items * batch.share) if count == "each" else self._items(inputs).clamp(min=1)
        items, labels = items.to(args.device), _counting.labels_of(inputs)
        has_sequences = labels is not None and not labels.is_floating_point() and labels[0].numel() > 1
        offered = items * args.world_size if _RANKS in self._habits else items
        return Counts(
            rows=_counting.count_rows(inputs),
            labels=_counting.count_labels(inputs, shifted=self._shifted),
            other_labels=_counting.count_labels(inputs, shifted=not self._shifted),
            items=items,
            offered=offered if _ITEMS in self._habits or self._stock_counts(inputs) else None,
            generates=self._generates and has_sequences,
        )

    def _weigh(self, news: _News, batch: Batch, counts: Counts, count: Count, loss: torch.Tensor) -> Weight:
        args, plan, reading = self._trainer.args, self.stepping.current()._plan, Reading(loss, counts)
        terms, size, is_apart = reading.terms, self._trainer._train_batch_size, _GRADIENTS in self._habits
        self._note(news, _RANKS, lambda: self.code.multiplies_by_ranks(terms, counts.offered, args.world_size))
        self._note(
            news,
            _STEPS,
            lambda: self.code.divides_by_steps(None if is_apart else terms, args.gradient_accumulation_steps),
        )
        news.outside += self.stepping.reached(loss)
        # Sharded gradients are weighed before the user's code sees them.
        in_shards = is_apart and plan.needs_every_backward
        # A fixed size is cut without a trial, but a collator may have made several rows of each example.
        could_be_pairs = plan.options.microbatch and batch.share < 1 and round(counts.rows / batch.share) > size

        def certain() -> Count | None:
            return None if in_shards or could_be_pairs or _SEVERAL in self._habits else reading.certain()

        is_new = self._trying is None and news.form is None and bool(terms)
        weighing = dataclasses.replace(self.weighing, met=dict(self.weighing.met)) if plan.in_trial else self.weighing
        # A loss may take another way for a batch with nothing to learn.
        if is_new and not weighing.knows(reading.form, certain, has_targets=reading.has_targets) and counts.labels:
            news.form = Form(
                reading.form,
                batch.position,
                certain(),
                reading.has_targets,
                has_count=reading.count is not None,
                is_shared=reading.is_shared() and not in_shards and _SEVERAL not in self._habits,
                is_sized=self.code.divides_by_batch_size(terms, size),
            )
        if count == "read" and plan.in_trial and not torch.is_grad_enabled():
            count = self._likeness.best()
        elif count == "read" and plan.in_trial and reading.count is not None:
            self._likeness.note(reading.count, counts)
        return reading.weight(count, batch.share, 1 / args.world_size if in_shards and count == "each" else size)

    def _note(self, news: _News, habit: str, shows: Callable[[], bool]) -> None:
        if habit not in self._habits and shows():
            news.habits.append(habit)

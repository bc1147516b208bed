"""A Trainer's window through the two passes of an objective, for a loss that couples the rows of a collated batch."""

from __future__ import annotations

import abc
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from truestep._batch.sequences import Refused, Sequences
from truestep._compat import patch
from truestep._errors import StepError
from truestep._reducers import Mean
from truestep._report import Report
from truestep._step.objective import Objective
from truestep._step.step import Step
from truestep._step.two_passes import NotReplayed
from truestep.integrations._trainer import window as windows
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.weighing import Weighing
from truestep.integrations._trainer.window import Window

logger = logging.getLogger("truestep")
TOPIC = "taking a Trainer's window in two passes"
_POSITION = "_truestep_position"


class Objectives(abc.ABC):
    """A Trainer's loss in two parts: the values of some rows, and the loss of a collated batch from those of all.

    If either part raises, or the passes differ, this window and all later ones go through `training_step` instead,
    which raises again if the error is the user's.
    """

    # Whether the batches of the window on all ranks are one objective. Otherwise each is its own.
    are_joined = False
    # Whether an overriding `training_step` is taken to couple the rows too. Otherwise a trial decides.
    keeps_any_batch_whole = False
    # What the user is told if the batches stay as they were given.
    consequence = "Each batch runs whole."

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._is_off = False
        # The latest error of the two parts. Its frames would hold the attempt's tensors.
        self._raised: str | None = None

    @abc.abstractmethod
    def window(self, batches: list[Any], step: Step) -> Window | None:
        """What to cut, or None on all ranks to leave these batches to `training_step`. A collective."""

    @abc.abstractmethod
    def values(self, model: nn.Module, inputs: Any) -> Mapping[str, object]:
        """For a piece of the window, which may be another rank's: a dict of `Cat`, `Sum` and `Mean`."""

    @abc.abstractmethod
    def loss(self, whole: dict[str, Any], position: int = 0) -> Mean:
        """Of this rank's batch at `position`. The totals and the counts are added up over the window and the ranks."""

    rows: Callable[[Window], int] = staticmethod(windows.rows)
    split: Callable[[Window, int], list[Window]] = staticmethod(windows.split)

    def sequences(self, batches: list[Any], loss: WindowLoss) -> Sequences | None:
        """What cuts these batches in place of `split`, on all ranks or on none."""
        return None

    def take_step(self, loss: WindowLoss, model: nn.Module, batches: list[Any], *, is_stock: bool) -> Report | None:
        """None, with nothing moved, where the two passes cannot run."""
        step = loss.stepping.current()
        if self._is_off or (window := self.window(batches, step)) is None:
            return None
        if not is_stock:
            self._give_up("training_step is overridden.", step)
            if self.keeps_any_batch_whole:
                _keep_whole(loss.weighing)
            return None
        model.train()
        loss.stepping.start_training()
        try:
            return self._in_two_passes(loss, model, batches, window)
        except torch.OutOfMemoryError as error:
            advice = "A lower per_device_train_batch_size, if it is above 1, may fit."
            raise torch.OutOfMemoryError(f"Trainer has run out of memory. {advice} {error}") from error
        except Exception as error:
            if (reason := self._why_not(error, step)) is None:
                raise
        self._give_up(reason, step)
        _keep_whole(loss.weighing)
        return None

    def _in_two_passes(self, loss: WindowLoss, model: nn.Module, batches: list[Any], window: Window) -> Report:
        step = loss.stepping.current()

        def values(inputs: Any) -> object:
            return self._noting(self.values, model, self.trainer._prepare_inputs(inputs))

        def of_tokens(piece: Any) -> object:
            return values({name: field for name, field in piece.items() if name != _POSITION})

        if (sequences := self.sequences(batches, loss)) is not None:
            # `Sequences` does not join batches that differ in such a field.
            marked = batches if self.are_joined else [{**each, _POSITION: at + 1} for at, each in enumerate(batches)]
            try:
                with patch(step._plan.options, **loss.regrouping.options(sequences, step._plan)):
                    return step(self._carrier(of_tokens, lambda piece: piece[_POSITION] - 1), marked)
            except Refused as refusal:
                loss.regrouping.give_up(refusal, loss.weighing, logs=step.layout._control.index == 0)
        with patch(step._plan.options, split=self.split, rows=self.rows):
            return step(self._carrier(lambda piece: values(piece[0].inputs), lambda piece: piece[0].position), window)

    def _carrier(self, values: Callable[[Any], object], position: Callable[[Any], int]) -> Callable[[Any], object]:
        of_whole = functools.partial(self._noting, self.loss)
        objective = Objective(values, of_whole, None if self.are_joined else position, across_ranks=self.are_joined)
        carrier = functools.partial(values)
        carrier._truestep_objective = lambda: objective  # type: ignore[attr-defined]
        return carrier

    def _noting(self, part: Callable[..., object], *arguments: Any) -> object:
        try:
            with self.trainer.compute_loss_context_manager():
                return part(*arguments)
        except Exception as error:
            self._raised = _described(error)
            raise

    def _why_not(self, error: Exception, step: Step) -> str | None:
        """A collective, as a Step raises on all ranks."""
        is_of_a_part = isinstance(error, NotReplayed) or _described(error) == self._raised
        try:
            told = step.layout._control.gather(TOPIC, _described(error) if is_of_a_part else None)
        except StepError:
            return None
        return next(filter(None, told), None)

    def _give_up(self, reason: str, step: Step) -> None:
        self._is_off = True
        if step.layout._control.index == 0:
            logger.warning("The loss cannot be taken in two passes. %s %s", self.consequence, reason)


def _keep_whole(weighing: Weighing) -> None:
    """The batches weigh the same, and not even a fixed size cuts one."""
    weighing.candidates, weighing.meanwhile = [], None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

"""Evaluation under TRL's trainers: a batch is cut by example, and logs once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from truestep.integrations._trainer.evaluation import Evaluation
from truestep.integrations._trl import logs


class TrlEvaluation(Evaluation):
    def predict(self, prediction_step: Callable[[Any], Any], inputs: Any) -> Any:
        if self._control.in_attempt:
            return prediction_step(inputs)
        task = self._trainer._truestep_task

        def run(piece: Any) -> Any:
            with task.running(piece, self._entries[self._latest]) as given:
                return prediction_step(given)

        result = super().predict(run, task.start_evaluating(inputs))
        logs.record(self._trainer, "eval", list(itertools.chain(*self._entries.values())), self._control)
        return result

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        self._entries: dict[int, list[logs.Entry]] = {}
        return super()._attempt(work, *args)

    def _whole(self, inputs: Any) -> Any:
        """A part that runs again, to keep up with other ranks, logs once."""
        self._latest = id(inputs)
        self._entries[self._latest] = []
        return super()._whole(inputs)

    def _in_parts(self, inputs: Any, parts: int) -> Any:
        if settings := self._trainer._truestep_task.whole_in_evaluation():
            raise torch.OutOfMemoryError(
                f"A batch does not fit in memory for evaluation, and with {settings[0]} the loss needs all of its "
                "examples at once. Lower per_device_eval_batch_size."
            )
        return super()._in_parts(inputs, parts)

"""A window of one of TRL's trainers, as pieces that the Step may cut."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from truestep._batch.sequences import traits_of
from truestep._report import Report
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.weighing import Weighing
from truestep.integrations._trl import logs
from truestep.integrations._trl.coupled import Coupled
from truestep.integrations._trl.task import Task

# Their layers treat each row by itself, but for BatchNorm.
_LIBRARIES = ("torch.", "transformers.", "peft.", "deepspeed.", "bitsandbytes.")


class TrlLoss(WindowLoss):
    @property
    def _task(self) -> Task:
        task: Task = self._trainer._truestep_task
        return task

    @functools.cached_property
    def _coupled(self) -> Coupled:
        return Coupled(self._task)

    def take_step(self, training_step: Any, is_stock: bool, batches: list[Any]) -> Report:
        """`training_step` has the model as its first argument."""
        task, step, (model,) = self._task, self.stepping.current(), training_step.args
        # TRL's own only wrap stock's.
        is_stock = not task.offloads and not _is_overridden(self._trainer, "training_step", training_step.func)
        is_trls = is_stock and self._has_trls_loss()
        step._plan.goes_by_row = is_trls and self._has_known_layers(step._plan.layers())
        self.stepping.start_training()
        pieces, report = task.start_window(batches, step, model), None
        if task.goes_by_example:
            self.weighing = (_Uncut if task.couplings() else _Known)(candidates=["rows"])
        elif task.couplings() and not is_trls:  # In 16 bits, a trial could miss the routers' small term.
            self.weighing = Weighing(candidates=[])
        self._entries: list[logs.Entry] = []
        in_two_passes = True
        try:
            if task.couplings() and is_trls:
                report = self._coupled.take_step(self, model, pieces, is_stock=True)
                self._entries = self._coupled.entries() if report else []
            in_two_passes = False
            report = report or super().take_step(functools.partial(self._microbatch, training_step), is_stock, pieces)
        except torch.OutOfMemoryError as error:  # Its cause is the Step's own.
            cause = error.__cause__ or error
            raise task.out_of_memory(cause, is_whole=self.weighing.forbids_cuts and not in_two_passes) from cause
        task.end_window(logs.record(self._trainer, "train", self._entries, self.stepping.current().layout._control))
        return report

    def _has_trls_loss(self) -> bool:
        own = vars(self._trainer)
        return not any(_is_overridden(self._trainer, name, own.get(name)) for name in self._task.methods)

    def _has_known_layers(self, layers: list[nn.Module]) -> bool:
        """In the model and its reference. A rotary embedding that goes by the width may go by the longest row."""
        layers = [*layers, *self._task.layers_of_reference()]
        is_known = self._trainer.compute_loss_func is None and not traits_of(layers).goes_by_width
        return is_known and all(
            str(kind.forward.__module__).startswith(_LIBRARIES)
            and not issubclass(kind, nn.modules.batchnorm._BatchNorm)
            for kind in {type(layer) for layer in layers}
        )

    def _microbatch(self, training_step: Callable[..., object], piece: Any, num_items_in_batch: Any) -> object:
        plan = self.stepping.current()._plan
        is_kept = not plan.in_trial and not plan.turn.probing
        if is_kept and plan.turn.first:
            self._entries = []
        with self._task.running(piece, self._entries if is_kept and plan.turn.real else []) as inputs:
            return training_step(inputs, num_items_in_batch)


def _is_overridden(trainer: Any, name: str, on_instance: object) -> bool:
    found = [on_instance, *(vars(kind).get(name) for kind in type(trainer).__mro__)]
    modules = (str(getattr(each, "__module__", "")) for each in found if each is not None)
    return not all(module.startswith(("trl.trainer.", "transformers.", "truestep.")) for module in modules)


class _Known(Weighing):
    def knows(self, *_: object, **__: object) -> bool:
        return True


class _Uncut(_Known):
    @property
    def forbids_cuts(self) -> bool:
        return True

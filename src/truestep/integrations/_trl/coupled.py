"""A loss of TRL's that couples a batch's examples, in two passes: the model runs in parts, and the loss whole."""

from __future__ import annotations

import itertools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.models.mixtral import modeling_mixtral

from truestep._batch.sequences import Sequences
from truestep._compat import patch, wrap
from truestep._reducers import Cat, Mean
from truestep._report import Report
from truestep._step.step import Step
from truestep.integrations import _routers
from truestep.integrations._trainer import window as windows
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.objectives import Objectives
from truestep.integrations._trl import logs
from truestep.integrations._trl.task import Task

# What TRL's fused head returns for each token.
_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")


class Coupled(Objectives):
    """Each collated batch is an objective: TRL's own loss, with the model's outputs looked up and not computed."""

    def __init__(self, task: Task) -> None:
        super().__init__(task.trainer)
        self._task = task
        self._pieces: list[Any] = []
        self._entries: dict[int, list[logs.Entry]] = {}

    def entries(self) -> list[logs.Entry]:
        """What the latest attempt has logged."""
        self._pieces = []
        return list(itertools.chain(*self._entries.values()))

    def window(self, batches: list[Any], step: Step) -> windows.Window:
        self._pieces, self._entries = batches, {}
        return windows.of(batches, step._plan.media)

    def sequences(self, batches: list[Any], loss: WindowLoss) -> Sequences | None:
        """Sorting would cost a second pass, so this only cuts batches that come packed."""
        return loss.regrouping.choose(batches, loss.weighing, loss.stepping.current()._plan, is_stock=False)

    def take_step(self, *args: Any, **kwargs: Any) -> Report | None:
        with self._task.prepared_once():
            return super().take_step(*args, **kwargs)

    def values(self, model: nn.Module, inputs: Any) -> Mapping[str, object]:
        task, values = self._task, dict[str, object]()

        def note_routing(balance: Any, logits: Any, experts: int, top_k: int, mask: torch.Tensor | None) -> Any:
            values.update(_routers.routing_of(logits, top_k, mask))
            return balance(logits, experts, top_k, mask)

        with task.running(inputs, []) as given, wrap(modeling_mixtral, load_balancing_loss_func=note_routing):
            reference = task.reference(given)
            with task.given(reference, given) as complete:
                outputs = task.model_outputs(model, complete)
        fields = {name: field for name in _PER_TOKEN if (field := getattr(outputs, name)) is not None}
        return values | task.to_join(fields) | {name: Cat(field) for name, field in reference.items()}

    def loss(self, whole: dict[str, Any], position: int = 0) -> Mean:
        task, self._entries[position] = self._task, []
        fields = {name: task.joined(whole.pop(name)) for name in _PER_TOKEN if name in whole}
        has_routers, none = "chosen" in whole, fields["log_probs"].new_zeros(())
        balance = _routers.balance_from(whole.pop("chosen"), whole.pop("probability")) if has_routers else none
        outputs = types.SimpleNamespace(**fields, aux_loss=balance.to(none.device))
        with (
            task.running(self._pieces[position], self._entries[position]) as inputs,
            task.given(whole, self.trainer._prepare_inputs(inputs)) as complete,
            patch(self.trainer.args, average_tokens_across_devices=False),
        ):
            return task.loss_of_batch(lambda **_: outputs, complete)

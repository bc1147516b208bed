"""The balance loss of a mixture of experts under Trainer, over each collated batch or over the whole window."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from truestep._batch.sequences import Sequences
from truestep._comm import c10d
from truestep._compat import patch
from truestep._reducers import Mean
from truestep._step.step import Step
from truestep.integrations import _counting, _routers
from truestep.integrations._trainer import window as windows
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.objectives import TOPIC, Objectives
from truestep.integrations._trainer.window import Window

SCOPES = ("batch", "window")


def for_trainer(trainer: Any, causal_model: Any, scope: str) -> Balancing | None:
    """None unless the loss is the model's own, and has a balance in it."""
    has_own_loss = getattr(trainer.compute_loss, "__func__", None) is not transformers.Trainer.compute_loss
    has_own_loss |= trainer.compute_loss_func is not None or trainer.label_smoother is not None
    if causal_model is not None and not has_own_loss and _routers.balance_of(causal_model) is not None:
        return Balancing(trainer, causal_model, are_joined=scope == "window")
    if scope == "window":
        raise ValueError(
            'router_balance="window" needs a causal language model that adds a balance loss as Mixtral does, and no '
            "compute_loss, compute_loss_func or label smoothing in place of its loss."
        )
    return None


class Balancing(Objectives):
    """Every label of the window weighs the same, and so does every batch's balance."""

    consequence = "The routers are balanced over each batch as it was given."

    def __init__(self, trainer: Any, causal_model: Any, *, are_joined: bool) -> None:
        super().__init__(trainer)
        self._causal_model, self.are_joined = causal_model, are_joined

    def window(self, batches: list[Any], step: Step) -> Window | None:
        balance = _routers.balance_of(self._causal_model)  # A callback may change its weight.
        assert balance is not None
        labels = sum(float(_counting.count_labels(inputs, shifted=True)) for inputs in batches)
        own = torch.tensor([labels, len(batches), balance.is_added(batches)], dtype=torch.float64, device=c10d.CPU)
        labels, number, is_added = step.layout._control.sum_of(TOPIC, own).tolist()
        self._balance, self._mean_labels = balance, labels / max(number, 1)
        return windows.of(batches, step._plan.media) if is_added else None

    def sequences(self, batches: list[Any], loss: WindowLoss) -> Sequences | None:
        """A batch's own balance would pay for sorting with a second pass, so it is only cut where it comes packed."""
        return loss.regrouping.choose(batches, loss.weighing, loss.stepping.current()._plan, is_stock=self.are_joined)

    def values(self, model: nn.Module, inputs: Any) -> Mapping[str, object]:
        def forward(given: Mapping[str, Any]) -> tuple[Any, torch.Tensor, torch.Tensor]:
            count = _counting.count_labels(given, shifted=True).to(self.trainer.args.device)
            with patch(self.trainer.args, average_tokens_across_devices=False):
                loss, output = self.trainer.compute_loss(model, given, True, count.clamp(min=1))
            return output, loss, count

        return self._balance.values(forward, inputs)

    def loss(self, whole: dict[str, Any], position: int = 0) -> Mean:
        return self._balance.loss(whole, None if self.are_joined else self._mean_labels)

"""Supervised fine-tuning, whose batches go by row and whose count Trainer finds out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from truestep._batch.sequences import traits_of
from truestep._batch.token_rows import IGNORED, OF_A_PACK
from truestep._compat import patch
from truestep._reducers import Cat, Mean, Sum
from truestep._step.step import Step
from truestep.integrations import _counting
from truestep.integrations._trainer.factors import names_in
from truestep.integrations._trl.logs import TOKENS
from truestep.integrations._trl.task import Task, summed


class Sft(Task):
    goes_by_example = False

    def _is_packed(self, inputs: Any) -> bool:
        collator, stock = self.trainer.data_collator, DataCollatorForLanguageModeling
        is_stock = isinstance(collator, stock) and type(collator).torch_call is stock.torch_call
        return is_stock and "attention_mask" not in inputs

    def by_example(self, inputs: Any) -> Any:
        """The bounds of packed sequences run through all rows, and follow from the positions."""
        if not self._is_packed(inputs):
            return inputs
        return {name: field for name, field in inputs.items() if name not in (*OF_A_PACK, "seq_idx")}

    def for_trl(self, piece: Any) -> Any:
        return {**piece, **_bounds(piece["position_ids"])} if self._is_packed(piece) else piece

    def counts(self, inputs: Any) -> Mapping[str, float]:
        labels = float(_counting.count_labels(inputs, shifted=True))
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        tokens = float(mask.sum()) if mask is not None else 0 if positions is None else positions.numel()
        return {"": labels, "aux_loss": 1, TOKENS: tokens}

    def couplings(self) -> list[str]:
        """TRL adds no balance to a loss that it takes from the logits, nor to a subclass's that never calls its own."""
        trainer = self.trainer
        is_smoothed = trainer.label_smoother is not None and trainer.args.loss_type == "nll"
        if is_smoothed or trainer.compute_loss_func is not None or not (found := super().couplings()):
            return []
        names = names_in([trainer.compute_loss], trainer)
        return found if not names or "compute_loss" in names else []

    def start_window(self, batches: list[Any], step: Step, model: nn.Module) -> list[Any]:
        if self.couplings():
            self._labels, self._batches = summed(step, sum(self.counts(each)[""] for each in batches), len(batches))
        pieces = super().start_window(batches, step, model)
        if self.couplings() or not any(map(self._is_packed, pieces)) or traits_of(step._plan.layers()).goes_by_width:
            return pieces
        return [self._with_short_padding(piece) if self._is_packed(piece) else piece for piece in pieces]

    def _with_short_padding(self, piece: Any) -> Any:
        """A row's padding is one sequence to TRL, and so could be the only one that does not fit."""
        positions = piece["position_ids"]
        is_blank = (piece["input_ids"] == self.trainer.data_collator.pad_token_id) & (piece["labels"] == IGNORED)
        is_padding = is_blank.flip(1).cummin(1).values.flip(1)
        return piece | {"position_ids": positions % (positions.masked_fill(is_padding, 0).max() + 1)}

    def to_join(self, fields: Mapping[str, torch.Tensor]) -> dict[str, Cat | Sum]:
        """The loss only adds them up, so a piece may be any part of a packed row."""
        log_probs = fields["log_probs"]
        terms = log_probs * log_probs.exp().detach() if self.trainer.args.loss_type == "dft" else log_probs
        return {name: Sum(field.sum()) for name, field in {**fields, "log_probs": terms}.items()}

    def joined(self, field: torch.Tensor) -> torch.Tensor:
        return field

    def loss_of_batch(self, model: Callable[..., object], inputs: Any) -> Mean:
        """Every label of the window weighs the same, and so does every batch's balance."""
        trainer = self.trainer
        adding_up = patch(trainer, current_gradient_accumulation_steps=self._batches, label_smoother=None)
        with adding_up, patch(trainer.args, loss_type="nll"):
            loss = trainer.compute_loss(model, inputs, num_items_in_batch=int(self._labels))
        return Mean(_counting.widened(loss) * self._labels, self.counts(inputs)[""])


def _bounds(positions: torch.Tensor) -> dict[str, Any]:
    """As TRL's collator gives them, filled up to a multiple of 16 with empty sequences."""
    is_start = positions.flatten() == 0
    starts = is_start.nonzero().flatten()
    ends = nn.functional.pad(starts, (0, 16 - len(starts) % 16), value=positions.numel()).int()
    numbers = (is_start.cumsum(0) - 1).int().view_as(positions)
    return dict(zip(OF_A_PACK, [ends, ends, *[int(ends.diff().max())] * 2], strict=True)) | {"seq_idx": numbers}

"""Supervised fine-tuning, whose batches go by row and whose count Trainer finds out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from truestep.integrations import _counting
from truestep.integrations._trl.loss import TOKENS, TrlLoss


class SftLoss(TrlLoss):
    def counts(self, inputs: Any) -> Mapping[str, float]:
        labels = float(_counting.count_labels(inputs, shifted=True))
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        tokens = float(mask.sum()) if mask is not None else 0 if positions is None else positions.numel()
        return {"": labels, "aux_loss": 1, TOKENS: tokens}

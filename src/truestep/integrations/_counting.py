"""What the loss of a Transformers model should count, going by its batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from truestep._batch import tree
from truestep._reducers import Mean
from truestep.integrations import _loss_graph

IGNORED = -100


def labels_of(inputs: Any) -> torch.Tensor | None:
    fields = inputs if isinstance(inputs, Mapping) else {}
    labels = fields.get("labels") if fields.get("shift_labels") is None else fields["shift_labels"]
    return labels if isinstance(labels, torch.Tensor) and labels.ndim else None


def labels_by_row(inputs: Any, *, shifted: bool) -> torch.Tensor | None:
    """None without integer labels. A row's only label is never shifted away."""
    labels = labels_of(inputs)
    if labels is None or labels.is_floating_point():
        return None
    if shifted and labels.ndim > 1 and labels.size(-1) > 1 and inputs.get("shift_labels") is None:
        labels = labels[..., 1:]
    return (labels != IGNORED).unsqueeze(-1).flatten(1).sum(1)


def count_rows(inputs: Any) -> int:
    """Also of a batch whose fields differ in length."""
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    fields = [labels_of(inputs), tokens, *tree.leaves(inputs).values()]
    return next((len(field) for field in fields if isinstance(field, torch.Tensor) and field.ndim), 1)


def count_labels(inputs: Any, *, shifted: bool) -> torch.Tensor:
    """Its integer labels, or else its rows."""
    by_row = labels_by_row(inputs, shifted=shifted)
    return torch.tensor(count_rows(inputs)) if by_row is None else by_row.sum()


def as_mean(loss: torch.Tensor, expected: torch.Tensor) -> Mean:
    """A language model's loss is a mean over what its cross-entropy counted. `expected` serves if its graph is mute."""
    counted = _loss_graph.targets(_loss_graph.terms_of(loss))
    count = (counted[0] if len(counted) == 1 else expected).to(loss.device)
    # A mean over nothing is NaN, though its gradient is zero.
    return Mean(torch.where(count > 0, widened(loss) * count, 0), count)


def widened(loss: torch.Tensor) -> torch.Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))

"""From the mean loss that a Transformers model returns to a `Mean`, which needs its count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from truestep._batch import tree
from truestep._engines import transformers_graph
from truestep._reducers import Mean

_IGNORED = -100


def count_labels(inputs: Any, *, shifted: bool) -> torch.Tensor:
    """What the loss should count, going by the batch alone: its integer labels, or else its rows."""
    fields = inputs if isinstance(inputs, Mapping) else {}
    ready = fields.get("shift_labels")
    labels = fields.get("labels") if ready is None else ready
    if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
        return ((labels[..., 1:] if shifted and ready is None and labels.ndim > 1 else labels) != _IGNORED).sum()
    per_row = [labels, fields.get("input_ids"), *tree.leaves(inputs).values()]
    return torch.tensor(next((len(leaf) for leaf in per_row if isinstance(leaf, torch.Tensor) and leaf.ndim), 1))


def as_mean(loss: torch.Tensor, expected: torch.Tensor, offered: torch.Tensor | None = None) -> Mean:
    """`loss` is a mean over what it counted, or a sum divided by `offered`. `expected` serves if its graph is mute."""
    reading = transformers_graph.read(loss, offered)
    if reading.bare_sum:
        raise ValueError(
            "The loss is a summed cross-entropy, which would be taken for a mean. Divide it by num_items_in_batch."
        )
    count = (expected if reading.counted is None else reading.counted.detach()).to(loss.device)
    factor = offered if reading.divided and offered is not None else count
    total = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
    # A mean over nothing is NaN, though its gradient is zero.
    return Mean(torch.where(count > 0, total, 0), count)

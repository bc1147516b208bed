"""From the mean loss that a Transformers model returns to a `Mean`, which needs its count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from truestep._batch import tree
from truestep._reducers import Mean
from truestep.integrations import _loss_graph

_IGNORED = -100


def count_labels(inputs: Any, *, shifted: bool) -> torch.Tensor:
    """What the loss should count, going by the batch alone: its integer labels, or else its rows."""
    fields = inputs if isinstance(inputs, Mapping) else {}
    ready, labels = fields.get("shift_labels"), _labels(fields)
    if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
        return ((labels[..., 1:] if shifted and ready is None and labels.ndim > 1 else labels) != _IGNORED).sum()
    per_row = [labels, fields.get("input_ids"), *tree.leaves(inputs).values()]
    return torch.tensor(next((len(leaf) for leaf in per_row if isinstance(leaf, torch.Tensor) and leaf.ndim), 1))


def has_label_sequences(inputs: Mapping[str, Any]) -> bool:
    """Whether counting the labels differs from counting the rows."""
    labels = _labels(inputs)
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.ndim > 1


def _labels(fields: Mapping[str, Any]) -> Any:
    ready = fields.get("shift_labels")
    return fields.get("labels") if ready is None else ready


def require_known_count(loss: torch.Tensor, offered: torch.Tensor, *, generates: bool) -> None:
    """For a piece of a batch with label sequences, where a wrong guess at the count would change the batch's loss."""
    reading = _loss_graph.read(loss, offered)
    fused_language_loss = generates and not reading.reduced_by_hand
    # `divided` comes last, as it waits for the device.
    if reading.counted is None and not fused_language_loss and not reading.divided:
        raise ValueError(
            "A batch was cut, to fit in memory or by microbatch=, but truestep cannot tell what its loss is a mean "
            "over, so the pieces would not add up to it. Lower per_device_train_batch_size until a batch needs no "
            "cutting, and raise gradient_accumulation_steps. Or return a sum divided by num_items_in_batch."
        )


def as_mean(loss: torch.Tensor, expected: torch.Tensor, offered: torch.Tensor | None = None) -> Mean:
    """`loss` is a mean over what it counted, or a sum divided by `offered`. `expected` serves if its graph is mute."""
    reading = _loss_graph.read(loss, offered)
    if reading.bare_sum:
        raise ValueError(
            "The loss is a summed cross-entropy, which would be taken for a mean. Divide it by num_items_in_batch."
        )
    count = (expected if reading.counted is None else reading.counted.detach()).to(loss.device)
    factor = count if offered is None else torch.where(reading.divided, offered.to(loss.device), count)
    total = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
    # A mean over nothing is NaN, though its gradient is zero.
    return Mean(torch.where(count > 0, total, 0), count)

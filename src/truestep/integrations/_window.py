"""A Trainer's accumulation window as a Step's batch: a tuple of collated batches, each padded to its own length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from truestep._batch import tree
from truestep._batch.cutter import ceil_div, even_bounds

Window: TypeAlias = tuple[Any, ...]


def rows(window: Window) -> int:
    return max(map(_rows_to_cut, window), default=0)


def split(window: Window, size: int) -> list[Window]:
    """Windows of one microbatch each. Batches are cut and never joined, so none outgrows the configured size."""
    pieces = []
    for batch in window:
        length = _rows_to_cut(batch)
        if length <= size:
            pieces.append((batch,))
        else:
            pieces += [(tree.take_rows(batch, *bounds),) for bounds in even_bounds(length, ceil_div(length, size))]
    return pieces


def _rows_to_cut(batch: Any) -> int:
    """1 for a batch that must stay whole."""
    if not isinstance(batch, Mapping) or _has_fields_across_rows(batch):
        return 1
    try:
        return tree.count_rows(batch)
    except (TypeError, ValueError):
        return 1


def _has_fields_across_rows(batch: Mapping[str, Any]) -> bool:
    """Packed sequences, and the images or sounds of a multimodal model, even if their number matches the rows'."""
    media = "input_ids" in batch and any(name.startswith(("pixel_values", "input_features")) for name in batch)
    return media or any(name.startswith("cu_seq") or name.endswith("grid_thw") for name in batch)

"""A Trainer's accumulation window as a Step's batch: a tuple of collated batches, each padded to its own length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from truestep._batch import tree
from truestep._batch.cutter import ceil_div, even_bounds


class Batch(NamedTuple):
    inputs: Any
    # Whether these are only some rows of what the collator made.
    cut: bool = False


Window: TypeAlias = tuple[Batch, ...]


class Splitter:
    """The `rows` and `split` for windows whose batches were collated from at most `examples` examples each."""

    def __init__(self, examples: int) -> None:
        self._examples = examples
        self._rows_are_examples = True

    def rows(self, window: Window) -> int:
        return max(self._lengths(window), default=0)

    def split(self, window: Window, size: int) -> list[Window]:
        """Windows of one microbatch each. Batches are cut and never joined, so none outgrows the configured size."""
        pieces: list[Window] = []
        for batch, length in zip(window, self._lengths(window), strict=True):
            if length <= size:
                pieces.append((batch,))
            else:
                ranges = even_bounds(length, ceil_div(length, size))
                pieces += [(Batch(tree.take_rows(batch.inputs, *bounds), cut=True),) for bounds in ranges]
        return pieces

    def _lengths(self, window: Window) -> list[int]:
        lengths = [_rows_to_cut(batch.inputs) for batch in window]
        # More rows than examples belong together, as pairs do. It is remembered, as a short last batch hides it.
        self._rows_are_examples &= all(length <= self._examples for length in lengths)
        return lengths if self._rows_are_examples else [1] * len(lengths)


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

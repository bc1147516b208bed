"""A Trainer's accumulation window as a Step's batch: a tuple of collated batches, each padded to its own length."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from truestep._batch import tree
from truestep._batch.cutter import ceil_div, even_bounds
from truestep._batch.media import Media, marked
from truestep.integrations import _counting


class Batch(NamedTuple):
    inputs: Any
    # Where in its window it stands, and what part it is of all that the collator made.
    position: int = 0
    share: float = 1.0
    whole: bool = False

    @property
    def rows_to_cut(self) -> int:
        return 1 if self.whole else max(rows_of(self.inputs), 1)


Window: TypeAlias = tuple[Batch, ...]


def of(batches: list[Any], media: Media) -> Window:
    """Images go with their rows. The Step gives each microbatch the processor's form again."""
    return tuple(Batch(media.by_row(inputs), position) for position, inputs in enumerate(batches))


def rows(window: Window) -> int:
    return max((batch.rows_to_cut for batch in window), default=0)


def split(window: Window, size: int) -> list[Window]:
    """Windows of one microbatch each. Batches are cut and never joined, so none outgrows the configured size."""
    pieces: list[Window] = []
    for batch in window:
        length = batch.rows_to_cut
        for start, stop in even_bounds(length, ceil_div(length, size)):
            inputs = batch.inputs if length <= size else tree.take_rows(batch.inputs, start, stop)
            pieces.append((batch._replace(inputs=inputs, share=batch.share * (stop - start) / length),))
    return pieces


def rows_of(inputs: Any) -> int:
    """0 for a batch that does not go by rows."""
    if not isinstance(inputs, Mapping) or _has_fields_across_rows(inputs):
        return 0
    try:
        return tree.count_rows(inputs)
    except (TypeError, ValueError):
        return 0


def _has_fields_across_rows(inputs: Mapping[str, Any]) -> bool:
    """Packed sequences, and images or sounds whose rows are not known. One batch's may match its rows by chance."""
    names = inputs.keys() - marked(inputs)
    media = "input_ids" in inputs and any(name.startswith(("pixel_values", "input_features")) for name in names)
    return media or any(name.startswith("cu_seq") or name.endswith("grid_thw") for name in names)


def unevenness(inputs: Any) -> float:
    """How far its rows differ in their numbers of labels, from 0 to 1: that is what tells labels from rows."""
    counts = [count for count in _labels_by_row(inputs) if count]
    return 1 - min(counts) / max(counts) if counts else 0.0


def by_labels(inputs: Any) -> Any:
    """As many rows, and two at least, with the fewest labels first, so that its parts differ most.

    Beside a row with no label any count fits, so others take its place.
    """
    counts = _labels_by_row(inputs) or [1] * rows_of(inputs)
    useful = [row for row, count in enumerate(counts) if count or not any(counts)]
    picked = itertools.islice(itertools.cycle(useful), max(len(counts), 2))
    return tree.pick_rows(inputs, sorted(picked, key=counts.__getitem__))


def _labels_by_row(inputs: Any) -> list[int]:
    counts = _counting.labels_by_row(inputs, shifted=True)
    return [] if counts is None else counts.tolist()


def for_trial(window: Window, position: int) -> Any:
    """None unless that batch goes by rows. A single row is joined by another of its shape, if there is one."""
    inputs = window[position].inputs
    if (length := rows_of(inputs)) == 1:
        alike = (batch.inputs for batch in window if _can_join(inputs, batch.inputs))
        joined = ({name: torch.cat([field, other[name]]) for name, field in inputs.items()} for other in alike)
        inputs = max(joined, key=unevenness, default=inputs)
    return by_labels(inputs) if length else None


def _can_join(first: Mapping[str, Any], second: Any) -> bool:
    def shapes(inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: isinstance(field, torch.Tensor) and tuple(field.shape) for name, field in inputs.items()}

    return isinstance(second, Mapping) and all(shapes(first).values()) and shapes(first) == shapes(second)

"""The features of one column of texts or images: counting their rows, and taking some."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sentence_transformers.base.losses.gradcache import _create_minibatch, _get_batch_size

from truestep._batch.cutter import ceil_div, even_bounds

Columns = tuple[dict[str, Any], ...]


def rows_of(column: Mapping[str, Any]) -> int:
    return len(column["offsets"]) if "offsets" in column else int(_get_batch_size(column))


def rows_to_cut(columns: Sequence[Mapping[str, Any]]) -> int:
    """1 unless a row is one example in every column."""
    rows = set(map(rows_of, columns))
    return rows.pop() if len(rows) == 1 else 1


def cut(columns: Columns, size: int) -> list[Columns]:
    """Into even parts of at most `size` rows, each without the padding that its rows share."""
    if (rows := rows_to_cut(columns)) <= size:
        return [columns]
    return [tuple(_part(column, *bounds) for column in columns) for bounds in even_bounds(rows, ceil_div(rows, size))]


def _part(column: dict[str, Any], start: int, stop: int) -> Any:
    if "offsets" not in column:
        return _create_minibatch(column, start, stop)
    # A static embedding has all rows' tokens in one list.
    tokens, offsets = column["input_ids"], column["offsets"]
    end = offsets[stop] if stop < len(offsets) else None
    return column | {"input_ids": tokens[offsets[start] : end], "offsets": offsets[start:stop] - offsets[start]}

"""Cutting one rank's share of a batch into microbatches."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from truestep._batch import tree

Split: TypeAlias = Callable[[Any, int], Iterable[Any]]
Rows: TypeAlias = Callable[[Any], int]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def even_bounds(rows: int, count: int) -> list[tuple[int, int]]:
    """At most `count` non-empty ranges that cover the rows, differ by at most one, and have the largest first."""
    size, larger = divmod(rows, count)
    return list(itertools.pairwise(index * size + min(index, larger) for index in range(min(count, rows) + 1)))


class Cutter:
    """One batch, cut by rows or by the user's `split`."""

    def __init__(self, batch: Any, split: Split | None, rows: Rows | None) -> None:
        split = None if batch is None else split  # The user's function need not know of a rank without rows.
        self._batch, self._split, self._rows = batch, split, rows
        self._pieces: list[Any] = []
        self._size = 0
        # None with a `split` that came without `rows`.
        self.rows = tree.count_rows(batch) if split is None else rows and operator.index(rows(batch))
        self._tensors: dict[str, torch.Tensor] = {}
        tree.map_tensors(batch, lambda tensor, path: self._tensors.setdefault(path, tensor))

    def needs(self, size: int) -> int:
        """How many microbatches of at most `size` the share makes."""
        if self._split is None:
            return ceil_div(self.rows or 0, size)
        pieces = self._split(self._batch, size)
        if isinstance(pieces, torch.Tensor | dict) or not isinstance(pieces, Iterable):
            raise TypeError(f"split must return a list of microbatches, not a {type(pieces).__name__}.")
        self._pieces, self._size = list(pieces), size
        if self.rows and not self._pieces:
            raise ValueError(f"split returned no microbatch for a batch of {self.rows} rows at size {size}.")
        return len(self._pieces)

    def cut(self, count: int) -> list[Any]:
        """At most `count` microbatches, where `count` is at least what `needs` last returned."""
        if self._split is not None:
            return [tree.take_rows(piece) for piece in self._pieces]
        return [tree.take_rows(self._batch, *bounds) for bounds in even_bounds(self.rows or 0, count)]

    def largest(self, count: int) -> int:
        """The most rows that one of those microbatches holds."""
        if self._split is None:
            return ceil_div(self.rows or 0, count)
        sizes = (self._size if self._rows is None else operator.index(self._rows(piece)) for piece in self._pieces)
        return max(sizes, default=0)

    def tokens(self) -> int:
        """A guess at what the loss will count: the size of the largest tensor of ids, or else the rows."""
        ids = (t.numel() for t in self._tensors.values() if t.dtype in (torch.int32, torch.int64) and not t.is_nested)
        return max(self.rows or len(self._pieces), *ids, 0)

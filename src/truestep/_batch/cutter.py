"""Cutting one rank's share of a batch into microbatches."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from truestep._batch import forms, tree
from truestep._batch.tree import AS_STRUCTURE, Reading

Split: TypeAlias = Callable[[Any, int], Iterable[Any]]
Rows: TypeAlias = Callable[[Any], int]
_CUTTABLE = (torch.strided, torch.sparse_coo)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def even_bounds(rows: int, count: int) -> list[tuple[int, int]]:
    """At most `count` non-empty ranges that cover the rows, differ by at most one, and have the largest first."""
    size, larger = divmod(rows, count)
    return list(itertools.pairwise(index * size + min(index, larger) for index in range(min(count, rows) + 1)))


def largest_of(rows: int, count: int, unit: int = 1) -> int:
    """The most rows in one of `count` even pieces."""
    return min(ceil_div(ceil_div(rows, unit), count) * unit, rows)


class Pair(NamedTuple):
    """The same rows as larger microbatches and as smaller ones."""

    whole: list[Any]
    parts: list[Any]


class Cutter:
    """One batch, cut by rows under one `reading`, or by the user's `split`. Rows stay together in groups of `unit`."""

    def __init__(
        self, batch: Any, split: Split | None, rows: Rows | None, reading: Reading = AS_STRUCTURE, unit: int = 1
    ) -> None:
        split = None if batch is None else split  # The user's function need not know of a rank without rows.
        self._batch, self._split, self.reading, self.unit = batch, split, reading, unit
        self._pieces: list[Any] = []
        self._size = 0
        # None with a `split` that came without `rows`.
        self.rows = tree.count_rows(batch, reading) if split is None else rows and operator.index(rows(batch))

    def needs(self, size: int) -> int:
        """How many microbatches of at most `size`, or else of one group, the share makes."""
        size = self._in_groups(size)
        if self._split is None:
            return ceil_div(self.rows or 0, size)
        self._pieces, self._size = self._split_at(size), size
        return len(self._pieces)

    def _in_groups(self, size: int) -> int:
        return max(size // self.unit, 1) * self.unit if size < (self.rows or math.inf) else size

    def _split_at(self, size: int) -> list[Any]:
        assert self._split is not None
        pieces = self._split(self._batch, size)
        if isinstance(pieces, torch.Tensor | dict) or not isinstance(pieces, Iterable):
            raise TypeError(f"split must return a list of microbatches, not a {type(pieces).__name__}.")
        if not (pieces := list(pieces)) and self.rows:
            raise ValueError(f"split returned no microbatch for a batch of {self.rows} rows at size {size}.")
        return pieces

    def cut(self, count: int) -> list[Any]:
        """At most `count` microbatches, where `count` is at least what `needs` last returned."""
        if self._split is not None:
            return [tree.take_rows(piece) for piece in self._pieces]
        if min(count, self.rows or 0) > 1 and (obstacle := self.without_rows()):
            raise TypeError(obstacle)
        groups = even_bounds(ceil_div(self.rows or 0, self.unit), count)
        return [self._take(start * self.unit, stop * self.unit) for start, stop in groups]

    def uncut(self, count: int) -> list[Any]:
        """The user's own pieces, of which the layout needs `count`."""
        return self.cut(count) if self._split is None else self._split_at(max(self.rows or 0, 1))

    def _take(self, start: int, stop: int) -> Any:
        return tree.take_rows(self._batch, start, stop, self.reading)

    def largest(self, count: int) -> int:
        """The most rows that one of those microbatches holds, or under a `split` was allowed to hold."""
        if self._split is None:
            return largest_of(self.rows or 0, count, self.unit)
        return min(self._size, self.rows or self._size) if self._pieces else 0

    def pair(self, size: int, *, turn: int | None) -> Pair:
        """For a trial: one piece of about `size` rows, or with no `turn` all of them, and their parts.

        The parts are the single groups, or two whose sizes have no common factor, so that they part any group. What
        a `split` returns cannot be split again, so there it is always the whole batch, at two sizes.
        """
        rows, unit = self.rows or 0, self.unit
        if (size := min(max(size // unit, 2), rows // unit) * unit) < 2 * unit:
            return Pair(self.uncut(1), self.uncut(1))
        first = next(each for each in range(size // 2, 0, -1) if math.gcd(each, size) == 1)
        if self._split is not None:
            return Pair(*self._split_twice(size, first if unit == 1 else unit))
        # Groups are a guess that followed a difference, so pieces overlap until each two neighbours have met.
        starts = [*range(0, rows - size, size if unit == 1 else size - unit), rows - size]
        starts = starts if turn is None else [starts[turn % len(starts)]]
        ends = (0, first, size) if unit == 1 else range(0, size + 1, unit)
        parts = [self._take(at + start, at + stop) for at in starts for start, stop in itertools.pairwise(ends)]
        return Pair([self._take(at, at + size) for at in starts], parts)

    def _split_twice(self, larger: int, smaller: int) -> tuple[list[Any], list[Any]]:
        whole, parts = self._split_at(larger), self._split_at(smaller)
        while len(whole) == len(parts) and smaller > self.unit:
            parts = self._split_at(smaller := smaller // 2)
        while len(whole) == len(parts) and larger < (self.rows or 0):
            whole = self._split_at(larger := 2 * larger)
        return whole, parts

    def exchanged(self, piece: Any) -> Pair:
        """For the halves A and B of a piece: AB and BA, against AA and BB. Only a `split` knows its pieces' rows."""
        if self._split is not None:
            return Pair([], [])
        try:
            half = tree.count_rows(piece, self.reading) // (2 * self.unit) * self.unit
        except (TypeError, ValueError):  # Packed sequences do not go by rows.
            half = 0
        a, b = list(range(half)), list(range(half, 2 * half))
        pieces = [tree.pick_rows(piece, rows, self.reading) if half else piece for rows in (a + b, b + a, a + a, b + b)]
        return Pair(pieces[:2], pieces[2:])

    def row_size(self) -> int:
        is_list_of_rows = isinstance(self._batch, list) and self._split is not None and len(self._batch) == self.rows
        return forms.row_size(self._batch, {"batch"} if is_list_of_rows else self.reading)

    def tokens(self) -> int:
        """A guess at what the loss will count: the size of the largest tensor of ids, or else the rows."""
        tensors = tree.tensors(self._batch).values()
        ids = (t.numel() for t in tensors if t.dtype in (torch.int32, torch.int64) and not t.is_nested)
        return max(self.rows or len(self._pieces), *ids, 0)

    def without_rows(self) -> str | None:
        """Why torch cannot take some rows of a field."""
        for path, field in tree.leaves(self._batch, self.reading).items() if self._split is None else ():
            if isinstance(field, torch.Tensor) and (field.is_nested or field.layout not in _CUTTABLE):
                kind = "nested" if field.is_nested else str(field.layout).removeprefix("torch.")
                return (
                    f"{path} is a {kind} tensor, which cannot be cut into rows. Pass a list of its rows, or a dense "
                    "or COO tensor, and build it in loss_fn. Or pass split= to Step."
                )
        return None

"""Cutting a share by a budget of tokens, and the few rows on which each way of doing so is tried."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from truestep._batch import grouping, tree
from truestep._batch.cutter import Cutter, Pair, ceil_div, even_bounds
from truestep._batch.sequences import Sequences
from truestep._batch.token_rows import Piece, TokenRows

# At this width, attention that keeps its scores needs about as much memory as the rest of a layer.
_SQUARE = 512
# A row, and the columns at which a part of it starts and stops.
_Span = tuple[int, int, int]


class Change(enum.IntEnum):
    """What a plan may do to a batch, in the order in which that is tried."""

    TRAILING = 0
    LEADING = 1
    GROUPS = 2
    PACKING = 3
    # A row that came packed is cut.
    PARTING = 4

    @property
    def trims(self) -> bool:
        return self in (Change.TRAILING, Change.LEADING)


class Stakes(NamedTuple):
    """The ways in which a change may matter more than where it was tried. It is tried again when one has doubled."""

    width: float
    # Of a row, which gains or loses that much padding.
    share: float = 1.0
    # It halves with each column of padding that stays, since a model may read only the next few.
    closeness: float = 1.0
    # These are 2 for a row with holes or a pack of several, and for a label that needs the padding or is dropped.
    structure: float = 1.0
    labels: float = 1.0

    def raised_by(self, other: Stakes) -> Stakes:
        return Stakes(*(new if new >= 2 * old else old for old, new in zip(self, other, strict=True)))


class Costs(NamedTuple):
    """In tokens. They are constants and never timed, so that a run repeats bit for bit."""

    # What one more microbatch costs.
    overhead: int
    # The length beyond which a pack's attention costs more than one more microbatch; 0 if there is none.
    longest_pack: int


def costs_of(*, on_cpu: bool, gathers_weights: bool, skips_other_sequences: bool) -> Costs:
    overhead = ((64, 256) if on_cpu else (384, 640))[gathers_weights]
    return Costs(overhead, 0 if skips_other_sequences else 512 if on_cpu else 4096)


class SequenceCutter(Cutter):
    """With `sorts` it regroups and trims. Otherwise it only cuts: between rows, and with `parts` between sequences."""

    def __init__(self, table: TokenRows, options: Sequences, costs: Costs, *, sorts: bool, parts: bool) -> None:
        super().__init__(None, None, None, table.readings[0] if table.rows else tree.AS_STRUCTURE)
        self.table, self.rows, self._costs, self._parts = table, len(table.rows), costs, parts
        self.sorts = sorts and bool(table.rows) and table.is_padded and table.joined is not None
        self._packs = self.sorts and options.pack and table.can_pack
        self._multiple = multiple = options.multiple_of
        self._lengths = [row.stop - row.start for row in table.rows]
        self._widths = [min(ceil_div(row.stop - row.start, multiple) * multiple, row.width) for row in table.rows]
        self.width = max((row.width for row in table.rows), default=0)
        # The microbatches to be run, and the most tokens in one; 0 for no limit.
        self.pieces: list[Piece] = []
        self._budget = 0
        # The user's or an adapter's limit, which holds for a trial too, unlike one that memory has set.
        self.cap = 0
        # What `pair` is to show, and by their ids the microbatches that it has made.
        self.trying = Change.GROUPS
        self.tried: dict[int, tuple[Any, Piece]] = {}

    def needs(self, size: int) -> int:
        self._budget = size
        if self._packs:
            groups = grouping.into_packs(self._lengths, min(filter(None, [size, self._costs.longest_pack]), default=0))
            self.pieces = list(map(self._packed, groups))
        elif self.sorts:
            self.pieces = list(map(self._trimmed, grouping.by_width(self._widths, size, self._costs.overhead)))
        else:
            self.pieces = [part for piece in self.table.as_given() for part in self._within(piece, size)]
        return len(self.pieces)

    def refine(self, count: int) -> None:
        """Up to so many. The costliest goes first, so that a failure comes early."""
        self.pieces = grouping.finer(self.pieces, count, lambda piece: piece.tokens, self.halves)
        if self.sorts:
            self.pieces.sort(key=lambda piece: -piece.tokens * (_SQUARE + piece.width))

    def cut(self, count: int) -> list[Any]:
        return list(map(self.table.take, self.pieces))

    def largest(self, count: int) -> int:
        return max((piece.tokens for piece in self.pieces), default=0)

    def tokens(self) -> int:
        return sum(self._lengths)

    def _trimmed(self, rows: Sequence[int], width: int = 0) -> Piece:
        """Padding stays on the side where it was."""
        rows, width = sorted(rows), width or max(self._widths[row] for row in rows)
        starts = [max(min(self.table.rows[row].start, self.table.rows[row].width - width), 0) for row in rows]
        return Piece(rows, starts, [width] * len(rows))

    def _packed(self, rows: Sequence[int]) -> Piece:
        rows = sorted(rows)
        return Piece(rows, [self.table.rows[row].start for row in rows], [self._lengths[row] for row in rows], True)

    def _ends(self, row: int) -> list[int]:
        return self.table.ends[row] if self._parts else [0, self.table.rows[row].width]

    def _within(self, piece: Piece, budget: int) -> list[Piece]:
        if not budget or piece.tokens <= budget:
            return [piece]
        if piece.width <= budget:
            bounds = even_bounds(len(piece.rows), ceil_div(len(piece.rows), budget // piece.width))
            return [self.table.whole(piece.rows[start:stop]) for start, stop in bounds]
        return [_span(row, *bounds) for row in piece.rows for bounds in grouping.between(self._ends(row), budget)]

    def halves(self, piece: Piece) -> list[Piece]:
        """Or the piece alone, if it is one sequence."""
        rows, start, stop = piece.rows, piece.starts[0], piece.starts[0] + piece.width
        if len(rows) == 1:
            inner = [] if self.sorts else [end for end in self._ends(rows[0]) if start < end < stop]
            middle = min(inner, key=lambda end: abs(start + stop - 2 * end), default=None)
            return [piece] if middle is None else [_span(rows[0], start, middle), _span(rows[0], middle, stop)]
        if not self.sorts:
            return [self.table.whole(rows[first:last]) for first, last in even_bounds(len(rows), 2)]
        rows = sorted(rows, key=lambda row: -self._widths[row])
        if piece.packed:
            return [self._packed(rows[::2]), self._packed(rows[1::2])]
        at = grouping.best_parting([self._widths[row] for row in rows])
        return [self._trimmed(rows[:at]), self._trimmed(rows[at:])]

    def changes(self, *, finest: bool = False) -> dict[Change, Stakes]:
        """What the plan does, or what a finer one might, each with the most that is at stake in any row."""
        found = dict[Change, Stakes]()
        if not self.sorts:
            is_packed = finest and any(len(self._ends(row)) > 2 for row in range(len(self.table.rows)))
            if is_packed or any(piece.width < self.table.rows[piece.rows[0]].width for piece in self.pieces):
                found[Change.PARTING] = Stakes(self.width)
        for change in (Change.TRAILING, Change.LEADING) if self.sorts else ():
            if moved := self._telling(self._moved(change, finest=finest)):
                found[change] = Stakes(*map(max, zip(*moved.values(), strict=True)))
        groups = {tuple(piece.rows) for piece in self.pieces}
        if groups != {tuple(piece.rows) for piece in self.table.as_given()} or (finest and len(self.table.rows) > 1):
            found[Change.GROUPS] = Stakes(self.width)
        if self._packs:  # It drops a row's first label, which only a causal model has no use for.
            drops = any(row.labels > row.later_labels for row in self.table.rows)
            found[Change.PACKING] = Stakes(self.width, structure=min(max(map(len, groups)), 2), labels=1 + drops)
        return found

    def _moved(self, change: Change, *, finest: bool = False) -> dict[_Span, Stakes]:
        """Each row that gains or loses padding on that side. One that loses some is trimmed as far as it can be."""
        found, is_leading = dict[_Span, Stakes](), change == Change.LEADING
        for piece in self.pieces:
            for index, start, width in zip(piece.rows, piece.starts, piece.lengths, strict=True):
                row = self.table.rows[index]
                if not piece.packed and (finest or (start > 0 if is_leading else start + width < row.width)):
                    start, width = min(row.start, row.width - self._widths[index]), self._widths[index]
                if columns := start if is_leading else abs(row.width - start - width):
                    stays = row.start - start if is_leading else min(start + width, row.width) - row.stop
                    share, closeness = columns / max(row.width, width), 0.5 ** min(stays, 64)
                    stakes = Stakes(row.width, share, closeness, 2 - row.is_solid, 1 + row.reads_padding)
                    found[index, start, start + width] = stakes
        return found

    def _telling(self, moved: dict[_Span, Stakes]) -> dict[_Span, Stakes]:
        return {span: stakes for span, stakes in moved.items() if not self.is_mute[span[0]]} or moved

    def pair(self, size: int, *, turn: int | None) -> Pair:
        """At a `size` of 3, or of 2 where narrow rows must do. With no `turn`, all rows take part."""
        if self.trying.trims:
            sides = self._paddings(self.trying, narrow=size < 3, every=turn is None)
        elif self.trying == Change.PARTING:
            sides = self._partings(every=turn is None)
        else:
            sides = self._groupings(size, every=turn is None) if self.trying == Change.GROUPS or self._packs else []
        whole, parts = ([piece for each in sides for piece in each[side]] for side in (0, 1))
        self.tried.clear()
        return Pair(list(map(self._for_trial, whole)), list(map(self._for_trial, parts)))

    def small(self) -> list[Any]:
        """A microbatch to pad with, in a trial of what only other ranks do."""
        if not self.rows:
            return []
        shortest = min(range(self.rows), key=self._widths.__getitem__)
        return [self.table.take(self._trimmed([shortest]) if self.sorts else _span(0, *self._ends(0)[:2]))]

    def _for_trial(self, piece: Piece) -> Any:
        microbatch = self.table.take(piece)
        self.tried[id(microbatch)] = microbatch, piece
        return microbatch

    @functools.cached_property
    def is_mute(self) -> list[bool]:
        """A row with no label shows nothing. Ranks that hold parts of the same rows must choose alike."""
        is_told = self._parts and any(row.later_labels for row in self.table.rows)
        return [is_told and not row.later_labels for row in self.table.rows]

    def _paddings(self, change: Change, *, narrow: bool, every: bool) -> list[tuple[list[Piece], list[Piece]]]:
        """Rows with their padding and without: the widest, or where they are `narrow` the first in each stake."""
        moved, sides = self._moved(change), []
        if not every and (moved := self._telling(moved)):
            stakes = range(len(Stakes._fields) if narrow else 1)
            moved = dict(max(moved.items(), key=lambda each: (each[1][at], each[1].share)) for at in stakes)
        for row, start, stop in moved:
            given, more = self.table.rows[row].width, ceil_div(stop - start, self._multiple) * self._multiple
            width = min(given, stop - start + more) if narrow else given
            first = max(stop - width, 0) if change == Change.LEADING else min(start, given - width)
            sides.append(([_span(row, first, first + width)], [_span(row, start, stop)]))
        return sides

    def _groupings(self, size: int, *, every: bool) -> list[tuple[list[Piece], list[Piece]]]:
        """Some neighbours together, padded or packed, and each of them alone."""
        chosen = self._neighbours(size, every=every)
        if self.trying == Change.PACKING:
            chosen = chosen or [[min(range(len(self._widths)), key=lambda row: (self.is_mute[row], self._widths[row]))]]
            return [([self._trimmed([row]) for row in rows], [self._packed(rows)]) for rows in chosen]
        if not self.sorts:
            return [([self.table.whole(rows)], [self.table.whole([row]) for row in rows]) for rows in chosen]
        wholes = map(self._trimmed, chosen)
        return [([whole], [self._trimmed([row], whole.width) for row in whole.rows[::-1]]) for whole in wholes]

    def _neighbours(self, size: int, *, every: bool) -> list[list[int]]:
        """Rows that belong together lie together, or share a field's value. The narrowest cost least."""
        packs = self.trying == Change.PACKING
        widths = self._lengths if packs else self._widths if self.sorts else [row.width for row in self.table.rows]
        spans = [(0, len(widths))] if self.sorts else list(itertools.pairwise(self.table.firsts))

        def price(rows: Sequence[int]) -> tuple[int, ...]:
            own, facts = [widths[row] for row in rows], [self.table.rows[row] for row in rows]
            tokens = sum(own) if packs else len(own) * max(own)
            dropped = min(sum(row.labels > row.later_labels for row in facts), 2) * packs
            mute = sum(self.is_mute[row] for row in rows)
            return 0 < self.cap < tokens, 0 < self._budget < tokens, -dropped, mute, -len(rows), tokens

        runs = [
            list(range(at, min(at + count, stop)))
            for count in {size, 2}
            for start, stop in spans
            for at in range(start, stop - 1)
        ]
        if self.sorts and runs:
            runs.append(sorted(sorted(range(len(widths)), key=widths.__getitem__)[:2]))
        chosen: list[list[int]] = []
        taken: set[int] = set()
        for rows in sorted(runs, key=price):
            if taken.isdisjoint(rows) and (not chosen or (every and not any(price(rows)[:2]))):
                chosen.append(rows)
                taken.update(rows)
        if self.sorts and self.trying == Change.GROUPS and runs:
            rest = sorted(set(range(len(widths))) - taken, key=lambda row: (self.is_mute[row], widths[row]))
            for rows in self.table.kin(rest):
                if taken.isdisjoint(rows) and not price(rows)[0]:
                    chosen.append(rows)
                    taken.update(rows)
        return [] if chosen and price(chosen[0])[0] else sorted(chosen)

    def _partings(self, *, every: bool) -> list[tuple[list[Piece], list[Piece]]]:
        """The shortest two sequences that lie side by side, together and apart."""
        pairs = []
        for row in range(len(self.table.rows)):
            ends = self._ends(row)
            pairs += [(row, *ends[at : at + 3]) for at in range(0, len(ends) - 2, 2 if every else 1)]

        def price(pair: tuple[int, ...]) -> tuple[bool, bool, int]:
            """Only what the second sequence predicts can show the first, and padding predicts nothing."""
            row, start, middle, stop = pair
            return self.table.lacks_labels(row, middle, stop), min(middle - start, stop - middle) < 2, stop - start

        pairs.sort(key=price)
        return [
            ([_span(row, start, stop)], [_span(row, start, middle), _span(row, middle, stop)])
            for row, start, middle, stop in (sorted(pairs) if every else pairs[:1])
        ]

    def copies(self, count: int, *, narrow: bool) -> list[Any]:
        """The first row so many times, in a shape that depends on nothing but the batch's and grows both ways."""
        if not self.rows:
            return []
        width, most = self.table.rows[0].width, max(self.cap // 2, 1) if self.cap else 2**62
        width = min(width, most, (count + 1) * self._multiple) if narrow else width
        return [self.table.take(Piece([0] * count, [0] * count, [width] * count))]


def _span(row: int, start: int, stop: int) -> Piece:
    return Piece([row], [start], [stop - start])

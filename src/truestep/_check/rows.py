"""The rows that entered the two models in one step."""

from __future__ import annotations

from typing import NamedTuple

from truestep._check.differences import Comparison, norm
from truestep._check.recording import Recording
from truestep._check.wording import counted

# More than float32's rounding. Below it, rows that one run lacks had no weight in the other.
_NOTICEABLE = 1e-4


class Rows(NamedTuple):
    """Of the reference's `total` the candidate lacks `absent`, and has `extra` others."""

    total: int
    absent: int
    extra: int
    # False if the checksums have different keys, so that the rows were only counted.
    compared: bool

    def words(self) -> str:
        if not self.compared:
            theirs = counted(self.total - self.absent + self.extra, "row")
            return f"the candidate saw {theirs} and the reference {self.total}"
        others = f", and {counted(self.extra, 'other')}" if self.extra else ""
        return f"the candidate saw {self.total - self.absent} of the reference's {self.total} rows{others}"


def rows_of(now: Comparison, reference: Recording, candidate: Recording) -> Rows | None:
    """None where they were not seen."""
    sides = []
    for run in (reference, candidate):
        lists = [seen.rows for seen in run.seen[now.step].values()]
        if run.key is None or None in lists or not any(lists):
            return None
        sides.append([tuple(row) for rows in lists for row in rows or ()])
    ours, theirs = map(set, sides)
    # Later stages of a pipeline take activations for rows.
    staged = any(sum(len(copy.ranks) for copy in pair.copies) < candidate.world for pair in now.pairs)
    our_stages = reference.world > 1 and any(seen.is_later_stage for seen in reference.seen[now.step].values())
    if reference.key != candidate.key:
        more = len(theirs) - len(ours)
        # Equal rows that are padded differently count as two, so the totals must say the same.
        more *= not (staged or our_stages) and more * (len(sides[1]) - len(sides[0])) > 0
        return Rows(len(ours), max(-more, 0), max(more, 0), False)
    our_hashes, their_hashes = ({value for row in side for value in row} for side in sides)
    absent = 0 if our_stages and reference.version > 1 else sum(their_hashes.isdisjoint(row) for row in ours)
    return Rows(len(ours), absent, 0 if staged else sum(our_hashes.isdisjoint(row) for row in theirs), True)


def lost(now: Comparison, rows: Rows | None) -> bool:
    """Whether one run lacks a few of the other's rows, in a step whose gradients agree within a coarse tolerance.

    Where many differ, or as many on each side, the same data was only cut, padded or cast in another way.
    """
    if rows is None or rows.absent == rows.extra:
        return False
    apart = sum(norm(each.theirs - each.ours) ** 2 for each in now.gradients)
    is_noticeable = apart > _NOTICEABLE**2 * sum(norm(each.ours) ** 2 for each in now.gradients)
    return is_noticeable and max(rows.absent, rows.extra) <= rows.total / (3 if rows.compared else 10)

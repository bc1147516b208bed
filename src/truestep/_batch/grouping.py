"""Which sequences share a microbatch. Pure functions of their lengths, in which a budget of 0 is no limit."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from truestep._batch.cutter import ceil_div

T = TypeVar("T")
# Widths that lie closer than this are not told apart, which bounds the time that planning takes.
_CLOSE = 0.98


def by_width(widths: Sequence[int], budget: int, overhead: int) -> list[list[int]]:
    """The groups of rows that cost least, where each costs its rows × its widest, and `overhead` more.

    Each has its widest row first. A row beyond the budget goes alone.
    """
    order = sorted(range(len(widths)), key=lambda row: -widths[row])
    falling, rows = [widths[row] for row in order], len(order)
    steps = [0]
    for at, width in enumerate(falling):
        if width < _CLOSE * falling[steps[-1]]:
            steps.append(at)
    # The shortest path from the first row to the last. A group ends where the width steps down, or when it is full.
    costs, starts = [0, *[math.inf] * rows], [0] * (rows + 1)
    for start, width in enumerate(falling):
        if (cost := costs[start] + overhead) == math.inf:
            continue
        full = reach = min(start + max(budget // width, 1), rows) if budget else rows
        for index in range(bisect.bisect(steps, start), len(steps) + 1):
            stop = steps[index] if index < len(steps) and steps[index] < full else full
            if stop > reach:
                break
            if (total := cost + (stop - start) * width) < costs[stop]:
                costs[stop], starts[stop] = total, start
            if stop == full:
                break
            # Any further, and the rows from here on would be better off in a group of their own.
            reach = min(reach, stop + overhead // (width - falling[stop]))
    groups = []
    while rows:
        groups.append(order[starts[rows] : rows])
        rows = starts[rows]
    return groups[::-1]


def into_packs(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Few groups of even totals, each within the budget unless it is one row."""
    budget = budget or sum(lengths)
    packs = [[row] for row, length in enumerate(lengths) if length >= budget]
    rest = sorted((row for row, length in enumerate(lengths) if length < budget), key=lambda row: -lengths[row])
    count = ceil_div(sum(lengths[row] for row in rest), budget) if rest else 0
    while True:
        heap: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
        for row in rest:
            total, rows = heap[0]
            rows.append(row)
            heapq.heapreplace(heap, (total + lengths[row], rows))
        if all(total <= budget for total, _ in heap):
            return packs + [rows for _, rows in sorted(heap, reverse=True)]
        count = min(count + 1 + count // 16, len(rest))


def between(ends: Sequence[int], budget: int) -> list[tuple[int, int]]:
    """Ranges from the first of `ends` to the last, which part only at those. A longer sequence goes alone."""
    ranges, at = [], 0
    while at < len(ends) - 1:
        stop = max(bisect.bisect(ends, ends[at] + budget) - 1, at + 1)
        ranges.append((ends[at], ends[stop]))
        at = stop
    return ranges


def best_parting(widths: Sequence[int]) -> int:
    """How many of these falling widths go into the first of two groups, so that the larger group is smallest."""
    return min(range(1, len(widths)), key=lambda at: max(at * widths[0], (len(widths) - at) * widths[at]))


def finer(groups: Sequence[T], count: int, size: Callable[[T], int], part: Callable[[T], Sequence[T]]) -> list[T]:
    """`count` groups if they can be had, by parting the largest again and again. The order stays."""
    heap: list[tuple[int, tuple[int, ...], T]] = [(-size(group), (at,), group) for at, group in enumerate(groups)]
    whole: list[tuple[int, tuple[int, ...], T]] = []
    heapq.heapify(heap)
    while heap and len(heap) + len(whole) < count:
        _, place, group = largest = heapq.heappop(heap)
        if len(parts := part(group)) < 2:
            whole.append(largest)
            continue
        for at, each in enumerate(parts):
            heapq.heappush(heap, (-size(each), (*place, at), each))
    return [group for _, _, group in sorted(itertools.chain(heap, whole), key=lambda entry: entry[1])]

"""Checks that ride in a sum over the ranks: it is zero if they all had the same."""

from __future__ import annotations

import zlib

from truestep._comm import c10d
from truestep._comm.c10d import Ranks

# Sums of remainders by it are exact in float64, on up to 2²² ranks.
PRIME = 2**31 - 1


class Order:
    """A checksum of what a wrapper ran, in turn. It sums to zero over ranks that ran the same."""

    def __init__(self) -> None:
        self.checksum = self._turns = 0

    def note(self, what: object, weight: int) -> None:
        """`weight` is this rank's `own_zero_sum_weight` among the ranks that must run `what` at this turn."""
        if weight:
            self._turns += 1
            self.checksum += weight * (zlib.crc32(f"{self._turns} {what}".encode()) % 1_000_003)


def own_zero_sum_weight(ranks: Ranks) -> int:
    return zero_sum_weight(ranks.index(c10d.own_rank()), len(ranks))


def zero_sum_weight(index: int, size: int) -> int:
    """Weights for the members of a group that sum to zero, so that a weighted sum of equal values vanishes."""
    weight = 2 * index + 1 - size
    if size % 2 and size > 1:  # The middle member needs a weight too.
        return weight + (weight == 0) - (index == 0)
    return weight

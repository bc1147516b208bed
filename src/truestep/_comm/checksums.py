"""Checks that ride in a sum over the ranks: it is zero if they all had the same."""

from __future__ import annotations

from truestep._comm import c10d
from truestep._comm.c10d import Ranks

# Sums of remainders by it are exact in float64, on up to 2²² ranks.
PRIME = 2**31 - 1


def own_zero_sum_weight(ranks: Ranks) -> int:
    return zero_sum_weight(ranks.index(c10d.own_rank()), len(ranks))


def zero_sum_weight(index: int, size: int) -> int:
    """Weights for the members of a group that sum to zero, so that a weighted sum of equal values vanishes."""
    weight = 2 * index + 1 - size
    if size % 2 and size > 1:  # The middle member needs a weight too.
        return weight + (weight == 0) - (index == 0)
    return weight

"""The terms of one update's loss, and the weight that each microbatch has in each."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from truestep._check.audit.updates import Update
from truestep._check.recording import Call

# Stands for a loss that shows no targets, so that a backward which is lost can still be found.
UNSEEN = Call(-1, "", "", "mean", True, 1, [], None, 0, 0, 0, 0, 1.0)


class Use(NamedTuple):
    """A loss call in one backward, or in none."""

    rank: int
    call: Call
    # Its backward's index among the update's, and coefficient.
    backward: int | None
    coefficient: float


class Share(NamedTuple):
    """One microbatch's part in a term."""

    rank: int
    # Counted from 1 on its rank.
    microbatch: int
    targets: float
    # What should weigh the same everywhere: its targets, or its sequences if each is averaged first.
    units: float
    rows: int
    # The sum of its targets' weights: as the backward handed them out, and in the optimizer's gradient.
    handed: float
    mass: float


class Term(NamedTuple):
    key: tuple[int, int]
    call: Call
    shares: list[Share]
    by_sequence: bool
    # The most on one rank.
    backwards: int
    calls_in_a_backward: int

    @property
    def is_bare(self) -> bool:
        """Whether it is added to other terms with no coefficient of its own."""
        return self.call.joined is not None and not self.call.scaled_by

    @property
    def factor(self) -> float:
        return sum(share.mass for share in self.shares)

    @property
    def targets(self) -> float:
        return sum(share.targets for share in self.shares)

    def weight(self, share: Share) -> float:
        """Of each of its targets, times the number of all."""
        return share.mass / share.targets * self.targets


def spread(values: Iterable[float]) -> float:
    listed = list(values)
    return 1 - min(listed) / max(listed) if listed and max(listed) > 0 else 0.0


def uses_in(update: Update, *, is_alone: bool) -> list[Use]:
    """Without the calls that are no part of this update: a metric, a term that is off, another optimizer's loss."""
    floor = update.error * max(map(abs, update.coefficients))
    uses = []
    for index, ((rank, backward), coefficient) in enumerate(zip(update.passes, update.coefficients, strict=True)):
        calls = backward.calls if backward.calls and not backward.fused else [UNSEEN._replace(forward=-1 - index)]
        uses += [Use(rank, call, index, abs(coefficient) * (abs(coefficient) > floor)) for call in calls]
    live = {use.call.site for use in uses if use.call.mass and (use.coefficient or is_alone)}
    uses += [Use(rank, call, None, 0.0) for rank, calls in update.unreached.items() for call in calls]
    uses.sort(key=lambda use: (use.rank, abs(use.call.forward), use.call.number))
    return [use for use in uses if use.call.site in live and use.call.targets]


def without_repeats(uses: list[Use], others: list[Use]) -> list[Use]:
    """Less what is thrown away and then run again on the same targets. Those that `others` have too show nothing."""
    again = {(use.rank, use.call.labels) for use in uses if _mass(use)}
    again -= {(use.rank, use.call.labels) for use in others}
    return [use for use in uses if use.coefficient or (use.rank, use.call.labels) not in again]


def _mass(use: Use) -> float:
    return use.coefficient and use.coefficient * use.call.mass


def weightless(uses: list[Use]) -> dict[int, list[bool]]:
    """By rank, for each microbatch whether it has no weight in any term."""
    found: dict[int, dict[int, bool]] = collections.defaultdict(dict)
    for use in uses:
        found[use.rank][use.call.forward] = found[use.rank].get(use.call.forward, True) and not _mass(use)
    return {rank: list(each.values()) for rank, each in found.items()}


def _numbers(uses: list[Use]) -> dict[tuple[int, int], int]:
    counts, numbers = collections.Counter[int](), {}
    for rank, forward in dict.fromkeys((use.rank, use.call.forward) for use in uses):
        counts[rank] += 1
        numbers[rank, forward] = counts[rank]
    return numbers


def without_first(uses: list[Use], count: int) -> list[Use]:
    """Less each rank's first microbatches."""
    numbers = _numbers(uses)
    return [use for use in uses if numbers[use.rank, use.call.forward] > count]


# By rank and microbatch, and then by call.
_Grouped = dict[tuple[int, int], dict[int, list[Use]]]


def terms_of(uses: list[Use], tolerance: float) -> list[Term]:
    numbers = _numbers(uses)
    sites: dict[int, _Grouped] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for use in uses:
        sites[use.call.site][use.rank, numbers[use.rank, use.call.forward]].setdefault(use.call.number, []).append(use)
    return [term for site, grouped in sites.items() for term in _of_site(site, grouped, tolerance)]


def _of_site(site: int, grouped: _Grouped, tolerance: float) -> list[Term]:
    """Several calls of one line on one microbatch are its sequences, its chunks, or else terms of their own."""
    firsts = [[uses[0].call for uses in calls.values()] for calls in grouped.values()]
    most = max(map(len, firsts))
    if most > 1 and all(len(calls) == calls[0].rows and calls[0].reduction == "mean" for calls in firsts):
        return [_term((site, 0), grouped, call_is_sequence=True)]
    if all(spread(call.mass / call.targets for call in calls if call.mass) <= tolerance for calls in firsts):
        return [_term((site, 0), grouped)]
    nth = ({place: dict([*calls.items()][n : n + 1]) for place, calls in grouped.items()} for n in range(most))
    return [_term((site, n), {place: calls for place, calls in each.items() if calls}) for n, each in enumerate(nth)]


def _term(key: tuple[int, int], grouped: _Grouped, *, call_is_sequence: bool = False) -> Term:
    shares, every = [], [use for calls in grouped.values() for uses in calls.values() for use in uses]
    by_sequence = call_is_sequence or any(use.call.sequences for use in every)
    for place, calls in grouped.items():
        own = [use for uses in calls.values() for use in uses]
        # Of several candidates, as in a minimum over permutations, only the chosen one counts.
        counted = [uses[0].call for uses in calls.values() if any(map(_mass, uses)) or not any(map(_mass, own))]
        targets = sum(call.targets for call in counted)
        units = sum(call.sequences or 1 for call in counted) if by_sequence else targets
        handed = math.fsum(use.call.mass for use in own)
        shares.append(Share(*place, targets, units, counted[0].rows, handed, math.fsum(map(_mass, own))))
    in_backward = collections.Counter((use.rank, use.backward) for use in every if use.backward is not None)
    backwards = collections.Counter(rank for rank, _ in in_backward)
    return Term(
        key,
        every[0].call,
        shares,
        by_sequence,
        max(backwards.values(), default=1),
        max(in_backward.values(), default=1),
    )

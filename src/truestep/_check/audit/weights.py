"""Judging the weights of one optimizer's steps. A right step gives each of its N targets 1/N."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

from truestep._check.audit.findings import Finding, Findings
from truestep._check.audit.terms import (
    UNSEEN,
    Share,
    Term,
    Use,
    spread,
    terms_of,
    uses_in,
    weightless,
    without_first,
    without_repeats,
)
from truestep._check.audit.updates import Update
from truestep._check.wording import counted, decimal, some

# No smaller power of two is taken for a loss scale unless a GradScaler has it.
_LEAST_SCALE = 128
_REMEDY = "Sum the losses, and divide by the count of targets over all microbatches and ranks."
_MEANS_OVER: dict[str, Callable[[Share], object]] = {
    "the count of its own loss call": lambda share: share[:2],
    "the count of its own rank": lambda share: share.rank,
    "the count of its own microbatch over all ranks": lambda share: share.microbatch,
}


class Weighed(NamedTuple):
    update: Update
    terms: list[Term]

    @property
    def judged(self) -> list[Term]:
        """Beside one of torch's losses, a mean that is written by hand is a regulariser, such as a router's."""
        seen = [term for term in self.terms if term.call.site != UNSEEN.site]
        return [term for term in seen if not term.call.by_hand] or seen


def weigh(updates: list[Update], found: Findings, *, is_alone: bool) -> list[Weighed]:
    """Finds microbatches that have no weight. `is_alone`: there is no other optimizer."""
    every = [uses_in(update, is_alone=is_alone) for update in updates]
    for index, uses in enumerate(every.copy()):
        others = [use for each in every if each is not uses for use in each]
        if others and len(kept := without_repeats(uses, others)) < len(uses):
            every[index] = kept
            found.notes.append("Some backwards are thrown away and their targets run again, as for SAM or an attack.")
    dropped = [_dropped_at_start(uses) for uses in every]
    weighed = []
    for update, uses, count in zip(updates, every, dropped, strict=True):
        if count and (update.overflowed or 2 * sum(map(bool, dropped)) <= len(updates)):
            uses = without_first(uses, count)
            why = "after an overflow" if update.overflowed else "as for a warm-up or a skipped step"
            found.notes.append(f"Before step {update.step} each rank threw away {counted(count, 'microbatch')}, {why}.")
        if words := _lost(uses):
            found.faults.append(Finding("weighting", update.step, words, uses[0].call))
        weighed.append(Weighed(update, terms_of(uses, update.error)))
    return weighed


def _dropped_at_start(uses: list[Use]) -> int:
    """How many microbatches have no weight, if they are the first on every rank and no others."""
    lists = list(weightless(uses).values())
    counts = {sum(each) for each in lists}
    return (
        counts.pop() if len(counts) == 1 and all(each == sorted(each)[::-1] and not all(each) for each in lists) else 0
    )


def _lost(uses: list[Use]) -> str | None:
    lists = weightless(uses)
    places = [f"{at} on rank {rank}" for rank, each in lists.items() for at, zero in enumerate(each, 1) if zero]
    if not places:
        return None
    if any(use.backward is None for use in uses):
        hint = "No backward reaches its loss: call backward() on every microbatch."
    elif any(map(all, lists.values())) and any(not use.coefficient for use in uses):
        hint = "That rank's gradient does not reach the optimizer: look at how the gradients are reduced."
    elif any(not use.coefficient for use in uses):
        hint = "Its gradient is lost before the step: look for a zero_grad() inside the accumulation loop."
    else:
        hint = "Its loss is multiplied by zero."
    return f"Targets with zero weight, in microbatch {some(places)}. {hint}"


def judge_evenness(steps: list[Weighed], world: int, found: Findings) -> None:
    # These are faults only if most steps show them.
    doubts: list[tuple[Finding, str]] = []
    for update, term in ((each.update, term) for each in steps for term in each.judged):
        shares = [share for share in term.shares if share.mass]
        if term.by_sequence:
            found.notes.append(
                f"The loss at {_at(term)} is a mean of each sequence's mean, so a target weighs more in a short "
                "sequence. That may be meant."
            )
        if (uneven := spread(share.mass / share.units for share in shares)) <= update.error:
            continue
        weights = [*map(term.weight, shares)]
        span = f"from {decimal(min(weights))} to {decimal(max(weights))}"
        if over := _mean_of_means(shares, uneven):
            words = f"A mean of means: a target's weight goes as one over {over}, {span} times what it should be."
            found.faults.append(Finding("weighting", update.step, f"{words} {_REMEDY}", term.call))
        elif spread(share.mass / share.handed for share in shares) > max(5 * update.error, uneven / 2):
            doubts.append((_uneven_after_backward(update, term, span), span))
        elif equals := _factor_on_some(term, shares, world, update.error):
            words = (
                f"A factor on some microbatches: their weights go {span}, which {equals} explains. Look for a branch "
                "or a rank that divides its loss in another way, or a running total that goes into every backward."
            )
            doubts.append((Finding("weighting", update.step, words, term.call), span))
        else:
            words = "weighs its microbatches unevenly, and not by their counts. That may be meant."
            found.notes.append(f"The loss at {_at(term)} {words}")
    if 2 * len({finding.step for finding, _ in doubts}) > len(steps):
        found.faults.append(doubts[0][0])
    else:
        found.notes += [f"In step {finding.step} alone the weights go {span}." for finding, span in doubts]


def _at(term: Term) -> str:
    return term.call.line.partition(": ")[0]


def _mean_of_means(shares: list[Share], uneven: float) -> str | None:
    """Which count the weights go by."""
    if over := next((name for name, key in _MEANS_OVER.items() if _is_mean_of_means(shares, key, uneven)), None):
        return over
    # Each call's mean may be weighed by its rows, or by the number of its rank's microbatches.
    on_rank = collections.Counter(share.rank for share in shares)
    by_rows = spread(share.mass / (share.rows or 1) for share in shares)
    by_rank = spread(share.mass * on_rank[share.rank] for share in shares)
    return next(iter(_MEANS_OVER)) if min(by_rows, by_rank) < uneven / 4 else None


def _factor_on_some(term: Term, shares: list[Share], world: int, tolerance: float) -> str | None:
    """What the others are off by, if some microbatches have their right share, by their counts or by their number."""
    units = sum(share.units for share in shares)
    sizes = {f"the accumulation ({term.backwards})": term.backwards, f"the world size ({world})": world}
    for weights in ([each.mass / each.units * units for each in shares], [each.mass * len(shares) for each in shares]):
        low, high = min(weights), max(weights)
        if any(math.isclose(each, 1, rel_tol=tolerance) for each in (low, high)):
            fitting = (name for name, size in sizes.items() if math.isclose(high / low, size, rel_tol=2 * tolerance))
            if equals := " or ".join(name for name in fitting if sizes[name] > 1):
                return equals
    return None


def _is_mean_of_means(shares: list[Share], key: Callable[[Share], object], uneven: float) -> bool:
    """Whether groups of unequal counts weigh the same, and each is even in itself."""
    groups = collections.defaultdict(list)
    for share in shares:
        groups[key(share)].append(share)
    inside = max(spread(share.mass / share.units for share in group) for group in groups.values())
    return max(inside, spread(sum(share.mass for share in group) for group in groups.values())) < uneven / 4


def _uneven_after_backward(update: Update, term: Term, span: str) -> Finding:
    if any(turn.clip.early for turn in update.turns.values()):
        words = (
            f"A clip that comes too soon: the gradient is clipped between microbatches, so their weights go {span}. "
            "Clip once, after the last backward."
        )
        return Finding("clip", update.step, words, term.call)
    words = (
        f"Microbatches are scaled unequally after their backwards, so their weights go {span}. Look for gradients "
        "that are clipped, divided or summed over the ranks before the last microbatch or the reduction."
    )
    return Finding("weighting", update.step, words, term.call)


def has_zeros(step: Weighed) -> bool:
    return any(not share.mass for share in step.judged[0].shares)


def factor_of(step: Weighed) -> float:
    return step.judged[0].factor


def is_right(step: Weighed) -> bool:
    """Of several terms, one has the weight 1, or all together have, or each has a coefficient in a sum that has."""
    main = step.judged[0]
    # Another term's coefficient may cancel a factor on them all by chance.
    factors = [term.factor for term in step.terms if term.is_bare or not main.is_bare]
    factors.append(sum(term.factor for term in step.terms))
    if len(step.terms) > 1 and (main.call.reduction, main.call.scaled_by) == ("mean", "Mul"):
        passes = zip(step.update.passes, step.update.coefficients, strict=True)
        factors.append(sum(abs(c) * (p.backward.calls[0].joined or 0) for p, c in passes if p.backward.calls))
    return any(math.isclose(each, 1, rel_tol=step.update.error) for each in factors)


def judge_factor(steps: list[Weighed], world: int, found: Findings) -> None:
    """A factor is a fault only if one thing explains it in every step, or in two that have it."""
    if not (wrong := [step for step in steps if not is_right(step)]):
        return
    readings: list[Callable[[Weighed], float]] = [
        factor_of,
        lambda step: max(term.factor for term in step.judged),
        lambda step: sum(term.factor for term in step.judged),
        lambda step: next((term.factor for term in step.judged if term.is_bare), factor_of(step)),
    ]
    longest = max(step.judged[0].backwards for step in steps)
    for read in readings:
        reasons = {step.update: _reasons(step, read(step), world, longest) for step in steps}
        for first in wrong:
            own = reasons[first.update]
            common = [name for name in own if all(name in each for each in reasons.values())]
            common = common or [name for name in own if sum(name in reasons[step.update] for step in wrong) > 1]
            # A half is a usual coefficient for one of several terms.
            is_half = len(first.terms) > 1 and math.isclose(read(first), 0.5, rel_tol=first.update.error)
            if not common or (is_half and not (first.judged[0].is_bare and read is factor_of)):
                continue
            simplest = [own[name] for name in common if " and " not in name] or [own[common[0]]]
            words = (
                f"One factor on every weight: {decimal(read(first))}, which is "
                f"{' and '.join(equals for equals, _ in simplest)}. {' '.join(hint for _, hint in simplest)}"
            )
            found.faults.append(Finding("factor", first.update.step, words, first.judged[0].call, read(first)))
            return
    if found.has("weighting"):
        return
    factors = some(f"{decimal(factor_of(step))} in step {step.update.step}" for step in wrong)
    found.notes.append(
        f"The loss at {_at(first.judged[0])} has a common factor of {factors}. That may be meant, as for a sum or a "
        "coefficient."
    )


def _reasons(step: Weighed, factor: float, world: int, longest: int) -> dict[str, tuple[str, str]]:
    """By name, whatever equals the factor, with where to look."""
    term, scale = step.judged[0], step.update.passes[-1].backward.scale
    count, is_meant = term.backwards, _is_a_sum(term, factor, world, step.update.error)
    if scale == 1 and not is_meant and factor > 0 and abs(power := round(math.log2(factor))) >= math.log2(_LEAST_SCALE):
        scale = 2.0 ** abs(power)
    ranks, microbatches = f"the world size ({world})", f"the accumulation ({count})"
    both = "Look at what the loss is divided by, and at whether the ranks' gradients are summed or averaged."
    sizes = {
        "scale": (scale, f"a loss scale ({scale:g})", "It is left in the gradient: unscale it before the step."),
        "1 / scale": (1 / scale, f"1 ÷ a loss scale ({scale:g})", "It is taken out twice, or was never put in."),
    }
    if not is_meant:
        sizes |= {
            "count": (count, microbatches, "Is the loss divided by the number of microbatches?"),
            "world": (world, ranks, "Are the ranks' gradients summed where a mean is meant?"),
            "1 / count": (1 / count, f"1 ÷ {microbatches}", "Is the loss divided by the number of microbatches twice?"),
            "1 / world": (1 / world, f"1 ÷ {ranks}", "Is the loss divided over the ranks, and then averaged as well?"),
            "short": (
                count / longest,
                f"{count} of {longest} microbatches",
                "A short window is divided as a full one.",
            ),
            "world and count": (world * count, f"{ranks} × {microbatches}", both),
            "1 / world and count": (1 / (world * count), f"1 ÷ ({ranks} × {microbatches})", both),
            "world and 1 / count": (world / count, f"{ranks} ÷ {microbatches}", both),
            "count and 1 / world": (count / world, f"{microbatches} ÷ {ranks}", both),
            "world and world": (world**2, f"{ranks} squared", both),
            "1 / world and world": (world**-2, f"1 ÷ {ranks} squared", both),
        }
    return {
        name: (equals, hint)
        for name, (size, equals, hint) in sizes.items()
        if math.isclose(1 if is_right(step) else factor, size, rel_tol=step.update.error)
    }


def _is_a_sum(term: Term, factor: float, world: int, tolerance: float) -> bool:
    """Whether the loss adds up its calls, a row's elements or all targets, which may equal anything by chance."""
    sizes: list[float] = [term.calls_in_a_backward]
    rows, parts = sum(share.rows for share in term.shares), (1, world, term.backwards, world * term.backwards)
    if term.call.reduction != "mean":
        sizes += [*term.call.sizes, term.targets / (rows or math.inf), *(term.targets / count for count in parts)]
    elif factor >= _LEAST_SCALE:
        # Not the count of tokens, which is as often a power of two as a loss scale is.
        sizes += [*term.call.sizes, *(rows / count for count in parts)]
    return any(size > 1 and math.isclose(factor, size, rel_tol=tolerance) for size in sizes)

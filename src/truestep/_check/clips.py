"""Recognising a clip by what it leaves behind, a gradient whose norm is a round number, whoever did the clipping."""

from __future__ import annotations

import math

import torch

from truestep._check.differences import Comparison
from truestep._check.recorder.sketch import HEAD, PEAK, SQUARES
from truestep._check.recording import Copy, Recording

_ROUND = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9, 10)


def _limit(sizes: list[float], step: int, tolerance: float) -> float | None:
    """The limit that the size at `step` sits on. `sizes` are those of all steps, none of which may exceed it."""
    size = sizes[step - 1]
    if not 0 < size < math.inf or any(other > size * (1 + 2 * tolerance) for other in sizes):
        return None
    unit = 10.0 ** math.floor(math.log10(size))
    nearest = min(_ROUND, key=lambda digits: abs(digits * unit - size))
    gap = abs(size / (nearest * unit) - 1)
    # A size may be near a round number by chance, but hardly twice, or to five figures.
    if gap <= 2e-5 or (gap <= tolerance and (nearest in (1, 10) or _times(sizes, size, tolerance) > 1)):
        return nearest * unit
    return size if _times(sizes, size, 2e-5) > 1 else None


def _times(sizes: list[float], size: float, tolerance: float) -> int:
    return sum(math.isclose(other, size, rel_tol=tolerance) for other in sizes)


def _sides(now: Comparison) -> tuple[list[Copy], list[Copy]]:
    return [pair.reference for pair in now.pairs], [pair.copies[0] for pair in now.pairs]


def _steps(copies: list[Copy], now: Comparison) -> range:
    return range(1, max(now.step, *(len(copy.steps) for copy in copies)) + 1)


def _norms(copies: list[Copy], now: Comparison) -> list[float]:
    return [math.sqrt(sum(float(copy.at(n).gradient[SQUARES]) for copy in copies)) for n in _steps(copies, now)]


def _peaks(copies: list[Copy], now: Comparison) -> list[float]:
    return [max(float(copy.at(n).gradient[PEAK]) for copy in copies) for n in _steps(copies, now)]


def _tolerance(now: Comparison) -> float:
    return min(now.precision.scale, 0.02) / 2


def is_constant(now: Comparison) -> bool:
    """Whether the reference's gradient is the same in every step, so that a steady norm is no sign of a clip."""
    params = _sides(now)[0]
    first, *later = (torch.cat([param.at(n).gradient[HEAD:] for param in params]) for n in _steps(params, now))
    return all(bool((other - first).norm() <= 1e-4 * first.norm()) for other in later)


def _told(what: str, ours: list[float], theirs: list[float], now: Comparison) -> str | None:
    tolerance, size, their_size = _tolerance(now), ours[now.step - 1], theirs[now.step - 1]
    limit, their_limit = _limit(ours, now.step, tolerance), _limit(theirs, now.step, tolerance)
    if (limit is None and their_limit is None) or math.isclose(size, their_size, rel_tol=tolerance):
        return None
    mine = f"is {size:.4g}" if limit is None else f"is held to {limit:.4g}"
    other = f"is {their_size:.4g}" if their_limit is None else f"is held to {their_limit:.4g}"
    return f"A clip that differs: the gradient's {what} {mine} in the reference and {other} in the candidate."


def by_norm(now: Comparison) -> str | None:
    ours, theirs = _sides(now)
    return _told("norm", _norms(ours, now), _norms(theirs, now), now)


def by_value(now: Comparison) -> str | None:
    ours, theirs = _sides(now)
    return _told("largest element", _peaks(ours, now), _peaks(theirs, now), now)


def in_parts(now: Comparison, candidate: Recording) -> str | None:
    """A rank's own gradients sit on the limit that the whole gradient should."""
    ours, theirs = (_norms(side, now) for side in _sides(now))
    tolerance = _tolerance(now)
    limit = _limit(ours, now.step, tolerance)
    if limit is None or theirs[now.step - 1] <= limit * (1 + tolerance) or is_constant(now):
        return None
    seen = candidate.seen[now.step]
    ranks = [rank for rank in seen if math.isclose(math.sqrt(seen[rank].squares), limit, rel_tol=tolerance)]
    if not ranks:
        return None
    return (
        f"A clip that differs: rank {ranks[0]} clips by the norm of its own stage or shard. Its part has norm "
        f"{limit:.4g}, which the whole gradient has in the reference; here the whole has {theirs[now.step - 1]:.4g}. "
        "Take the norm over all ranks, as truestep.clip_grad_norm_ does."
    )

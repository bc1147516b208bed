"""Telling how two runs clip: from what the recorder saw, or else from a gradient whose norm is a round number."""

from __future__ import annotations

import math

import torch

from truestep._check.differences import Comparison, factor_of
from truestep._check.matching import Pair
from truestep._check.recorder.precision import coarsest
from truestep._check.recorder.sketch import HEAD, PEAK, SQUARES
from truestep._check.recording import Clip, Copy, Recording
from truestep._check.wording import decimal, meanings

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


def _sides(pairs: list[Pair]) -> tuple[list[Copy], list[Copy]]:
    return [pair.reference for pair in pairs], [pair.copies[0] for pair in pairs]


def _steps(copies: list[Copy], step: int) -> range:
    return range(1, max(step, *(len(copy.steps) for copy in copies)) + 1)


def _norms(copies: list[Copy], step: int) -> list[float]:
    return [math.sqrt(sum(float(copy.at(n).gradient[SQUARES]) for copy in copies)) for n in _steps(copies, step)]


def _peaks(copies: list[Copy], step: int) -> list[float]:
    return [max(float(copy.at(n).gradient[PEAK]) for copy in copies) for n in _steps(copies, step)]


def seen_in(run: Recording, step: int) -> list[Clip]:
    return [clip for seen in run.seen[step].values() for clip in seen.clips]


def is_unknown(run: Recording, step: int) -> bool:
    """Whether the gradients may have been clipped without the recorder seeing it."""
    kinds = {clip.by for clip in seen_in(run, step)}
    return "unknown" in kinds and kinds.isdisjoint({"library", "policy", "hand"})


def sits_on_limit(run: Recording, copies: list[Copy], step: int) -> bool:
    tolerance = min(coarsest(copy.stored for copy in copies if copy.steps).scale, 0.02) / 2
    # In 16 bits the largest element has few values to choose from.
    by_peak = coarsest(run.dtypes).scale < 0.01 and _limit(_peaks(copies, step), step, 0) is not None
    return by_peak or _limit(_norms(copies, step), step, tolerance) is not None


def _was_clipped(run: Recording, step: int) -> bool:
    return any(seen.squares != seen.unclipped_squares for seen in run.seen[step].values())


def unseen(pairs: list[Pair], reference: Recording, candidate: Recording, step: int) -> str | None:
    """Why a run's gradient before its clip is not known, if it seems to have been clipped."""
    sides = _sides(pairs)
    is_as_large = math.isclose(*(_norms(side, step)[step - 1] for side in sides), rel_tol=0.01)
    for name, run, other, copies in zip(
        ("reference", "candidate"), (reference, candidate), (candidate, reference), sides, strict=True
    ):
        if not is_unknown(run, step) or (is_as_large and not (is_unknown(other, step) or _was_clipped(other, step))):
            continue
        if sits_on_limit(run, copies, step) or (is_as_large and _was_clipped(other, step)):
            if run.version == 1:
                return f"the {name} is of format 1, which holds the gradient after the clip only. Record it again"
            return f"the recorder did not see how the {name} clips. Raise the limit in both runs"
    return None


def in_doubt(now: Comparison, reference: Recording, candidate: Recording) -> str | None:
    """Why a difference before the clip may be none: a script that clips by hand may divide in the same product."""
    clips = seen_in(reference, now.step) + seen_in(candidate, now.step)
    if {each.what for each in now.differences if each.differs} != {"gradient"} or all(c.by != "hand" for c in clips):
        return None
    factor = factor_of(now.gradients)
    if not factor or not all(each.fits(factor) for each in now.gradients):
        return None
    most = max(reference.world, candidate.world) * max(clip.backwards for clip in clips) * (1 + now.least_factor)
    is_usual = meanings(factor, candidate.world, now.least_factor / 2) and 1 / most <= factor <= most
    if is_usual and sits_on_limit(candidate, _sides(now.pairs)[1], now.step):
        return None
    return (
        f"before the script's own multiplication, candidate ÷ reference = {decimal(factor)}. That is a fault unless "
        "the multiplication also divides by a count. Divide and clip in two statements, or raise the limit in both runs"
    )


def before_unscale(run: Recording, step: int) -> float | None:
    """The loss scale that was in a gradient when it was clipped."""
    return next((clip.scale for clip in seen_in(run, step) if clip.scale != 1), None)


def factors_by_rank(run: Recording, step: int) -> dict[int, float]:
    seen = run.seen[step].items()
    return {rank: math.sqrt(each.squares / each.unclipped_squares) for rank, each in seen if each.unclipped_squares}


def _tolerance(now: Comparison) -> float:
    return min(now.precision.scale, 0.02) / 2


def is_constant(now: Comparison) -> bool:
    """Whether the reference's gradient is the same in every step, so that a steady norm is no sign of a clip."""
    params = _sides(now.pairs)[0]
    first, *later = (torch.cat([param.at(n).gradient[HEAD:] for param in params]) for n in _steps(params, now.step))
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
    ours, theirs = _sides(now.pairs)
    return _told("norm", _norms(ours, now.step), _norms(theirs, now.step), now)


def may_be_shared(now: Comparison) -> bool:
    """Whether one run sits on a limit that the other stays under, and so may have too."""
    norms = sorted((_norms(side, now.step) for side in _sides(now.pairs)), key=lambda each: each[now.step - 1])
    lower, higher = (_limit(each, now.step, _tolerance(now)) for each in norms)
    return lower is None and higher is not None


def by_value(now: Comparison) -> str | None:
    ours, theirs = _sides(now.pairs)
    return _told("largest element", _peaks(ours, now.step), _peaks(theirs, now.step), now)


def in_parts(now: Comparison, candidate: Recording) -> str | None:
    """A rank's own gradients sit on the limit that the whole gradient should."""
    ours, theirs = (_norms(side, now.step) for side in _sides(now.pairs))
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

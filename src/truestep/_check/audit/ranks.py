"""What the ranks of one run show of each other: copies that drift, the same rows, and clips that differ."""

from __future__ import annotations

import collections
import math

from truestep._check import clips
from truestep._check.audit.findings import Finding, Findings
from truestep._check.audit.terms import spread
from truestep._check.audit.updates import Update
from truestep._check.causes import Case
from truestep._check.differences import Comparison
from truestep._check.matching import Pair
from truestep._check.recorder.precision import Precision
from truestep._check.recording import Recording
from truestep._check.wording import some


def obstacle(run: Recording, pairs: list[Pair], updates: list[Update]) -> str | None:
    """Why the ranks are not plain data ranks, each of which computes the whole model on rows of its own."""
    if found := next((each.backward.obstacle for u in updates for each in u.passes if each.backward.obstacle), None):
        return found
    for pair in pairs:
        holders = {rank for copy in (*pair.copies, *pair.followers) for rank in copy.ranks}
        if pair.reference.steps and len(holders) < run.world:
            return f"not every rank computes with the same {pair.name!r}, as in a pipeline or with experts"
    return None


def is_gathered(updates: list[Update]) -> bool:
    """Whether all ranks compute one loss, although they have different rows."""
    sites: dict[int, dict[int, list[float | None]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for rank, backward in (each for update in updates for each in update.passes):
        # A regulariser of the weights is the same on all ranks too.
        calls = [call for call in backward.calls if not call.by_hand] or backward.calls[-1:]
        for call in calls:
            sites[call.site][rank].append(call.value)
    by_rank = [list(values.values()) for values in sites.values() if len(values) > 1]
    return any(all(first) and all(other == first for other in others) for first, *others in by_rank)


def judge_finite(run: Recording, found: Findings) -> None:
    for step in range(1, run.steps + 1):
        if bad := [repr(copy.names[0]) for copy in run.copies if not copy.at(step).gradient.isfinite().all()]:
            words = f"The optimizer stepped with a NaN or inf in the gradient of {some(bad)}. Skip such a step."
            found.faults.append(Finding("non-finite", step, words))
            return


def judge_copies(run: Recording, pairs: list[Pair], precision: Precision, found: Findings) -> None:
    """The run is its own reference, in which each parameter's first copy stands for it."""
    now = None
    for step in range(1, run.steps + 1):
        now = Comparison(pairs, precision, now, known=True)
        if apart := [repr(each.pair.name) for each in now.weights if not each.fits() and each.copy.steps]:
            words = (
                f"Copies that disagree: the ranks come to this step with different weights in {some(apart)}. Set one "
                "seed on every rank before the model is built, or broadcast the weights."
            )
            found.faults.append(Finding("copies", step, words))
            return
        if now.differs("copies"):
            found.faults.append(Finding("copies", step, Case(now, run, run).of_copies()))
            return


def judge_rows(updates: list[Update], found: Findings) -> None:
    seen: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    for index, update in enumerate(updates):
        for rank, backward in update.passes:
            seen[rank] += [] if backward.inputs is None else [(index, backward.inputs)]
    twins = collections.defaultdict(list)
    for rank, inputs in seen.items():
        twins[tuple(sorted(inputs))].append(rank)
    if twins.pop((), None) and len(seen) > 1:
        found.not_checked.append("whether ranks see the same rows, as no module was called with plain tensors")
    if same := next((ranks for ranks in twins.values() if len(ranks) > 1), None):
        words = (
            f"Ranks {some(same, 8)} see all the same rows at every step, so the batch is smaller than it seems. Give "
            "each its own share, with a DistributedSampler or a seed that has the rank in it."
        )
        found.faults.append(Finding("data", 1, words))


def judge_clips(run: Recording, updates: list[Update], found: Findings) -> None:
    for update in updates:
        if scale := clips.before_unscale(run, update.step):
            words = (
                f"A clip before unscale_: the gradient is clipped while the loss scale of {scale:g} is still in it. "
                "Call scaler.unscale_(optimizer) first."
            )
            found.faults.append(Finding("clip", update.step, words))
        elif not found.has("copies") and (apart := _clips_apart(update)):
            words = (
                f"A clip by the norm of a shard or a stage: {apart}. Take the norm over all ranks, as "
                "truestep.clip_grad_norm_ does."
            )
            found.faults.append(Finding("clip", update.step, words))


def _clips_apart(update: Update) -> str | None:
    """The norms that the clips were told show it even in a step that stays under the limit."""
    turns = update.turns
    norms = {rank: turn.clip.norm for rank, turn in turns.items() if turn.clip.norm and math.isfinite(turn.clip.norm)}
    # A clip by value or by group has several factors on a rank, and truestep's step takes its norms over all ranks.
    is_plain = all(spread(turn.factors.values()) < 1e-3 and turn.clip.by != "policy" for turn in turns.values())
    factors = {rank: max(turn.factors.values()) for rank, turn in turns.items() if turn.factors and is_plain}
    for words, values in (("takes the norm to be", norms), ("multiplies by", factors)):
        if spread(values.values()) > 0.01:
            low, high = min(values, key=values.__getitem__), max(values, key=values.__getitem__)
            return f"rank {low} {words} {values[low]:.4g}, and rank {high} {words} {values[high]:.4g}"
    return None

"""Trying a cut before it is trusted: which trials are run, and what is concluded from them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from truestep._batch import forms
from truestep._batch.cutter import Cutter, Pair, ceil_div
from truestep._recovery.guard import Guard
from truestep._step import sequence_check
from truestep._step.run import Run
from truestep._step.sequence_cut import SequenceCut
from truestep._step.trial import TOPIC, Trial
from truestep._step.verdicts import Finding, Outcome
from truestep._torch.profiler import label

# Rows that belong together, such as pairs or the samples of one prompt, are looked for in groups of up to so many.
_LARGEST_GROUP = 16


def try_cut(fn: Callable[..., object], run: Run, guard: Guard) -> None:
    """A collective. Afterwards the ranks must agree again, as the reading, the groups or the verdict may be new."""
    cut, has_failed = run.cut, run.remedies.failed_whole is not None
    with _in_trial(run):
        run.drop_snapshots()
        if isinstance(cut, SequenceCut):
            sequence_check.try_changes(fn, run, cut, guard)
            return
        trial = Trial(fn, run, guard)
        in_full, is_first = run.maximum(TOPIC, cut.is_doubted, not cut.verdict.is_trusted and bool(cut.cutter.rows))
        turn = None if in_full and cut.is_ours else cut.verdict.cuts.bit_length()
        finding = _best_reading(trial, run, turn, thorough=bool(is_first))
        if finding.outcome == Outcome.UNTRIED and run.plan.goes_by_row:
            finding = Finding(Outcome.SAME)
        cut.was_tried, cut.is_doubted = True, False
        cut.verdict.is_read |= finding.outcome not in (Outcome.RAISES, Outcome.REPEATS_COUNT)
        cut.verdict.saw_one_row |= cut.has_one_row
        if cut.is_ours or has_failed:
            if finding.outcome.allows and (is_first or in_full):
                finding = _of_whole_batch(trial, run, cut.cutter) or finding
            elif finding.outcome > Outcome.UNTRIED:
                finding = _in_groups(trial, run, turn) or finding
            cut.was_tried_in_full |= turn is None or not trial.had_gradients
            _conclude(finding, trial, run)
        elif finding.outcome == Outcome.REPEATS_COUNT:
            raise ValueError(f"The batch cannot be cut into microbatches. {finding.reason}")


def adds_up(fn: Callable[..., object], run: Run, guard: Guard) -> bool | None:
    """Whether the parts of this batch give what it gives whole. None if that could not be told."""
    with _in_trial(run):
        trial = Trial(fn, run, guard)
        outcome = trial.of(run.cut.cutter, run.cut.size, turn=0, thorough=True).outcome
    if not outcome.allows and trial.failure is not None and trial.failure.parted:
        return None  # The parts run different units on different ranks, which says nothing about the loss.
    return outcome == Outcome.SAME or (False if outcome > Outcome.UNTRIED else None)


@contextlib.contextmanager
def _in_trial(run: Run) -> Iterator[None]:
    run.plan.in_trial = True
    try:
        with label("trial"):
            yield
    finally:
        run.plan.in_trial = False


def _best_reading(trial: Trial, run: Run, turn: int | None, *, thorough: bool) -> Finding:
    """The reading in use, unless it fails and another does better."""
    cut, fixed = run.cut, run.plan.options.microbatch
    best = trial.of(cut.cutter, cut.size, turn=turn, thorough=thorough)
    (readings,) = run.maximum(TOPIC, 0 if cut.verdict.is_trusted else len(cut.readings))
    # Of two that are as bad, the one that needs no trial is the likelier.
    usual = cut.readings.index(forms.readings(cut.batch, tried=False)[0]) if len(cut.readings) > 1 else 0
    chosen, likelier = run.maximum(TOPIC, cut.verdict.reading, usual)
    for reading in [each for each in range(readings) if each != chosen]:
        if best.outcome.allows:
            break
        cutter = cut.cutter_for(reading)
        (rows,) = run.maximum(TOPIC, cutter.rows or 0)
        finding = trial.of(cutter, fixed or ceil_div(rows, 2), turn=turn, thorough=thorough)
        rival = best.outcome.of_reading
        if finding.outcome == Outcome.UNTRIED:
            if not trial.runs_one_row(cutter):
                continue  # Read as two rows, (x, y) is the whole batch, which need not fit.
            rival = Outcome.RAISES if rival == Outcome.UNTRIED and not trial.runs_one_row(cut.cutter) else rival
        if (finding.outcome.of_reading, reading != likelier) < (rival, chosen != likelier):
            best, chosen = finding, reading
            cut.read_as(reading, rows=rows, has_failed=run.remedies.failed_whole is not None or cut.is_ours)
    return best


def _of_whole_batch(trial: Trial, run: Run, cutter: Cutter) -> Finding | None:
    """Rows that are coupled may lie in different pieces, which shows in the value."""
    if not run.training:
        return None  # Without gradients is how it has failed.
    allowed = run.plan.allowed

    def pair() -> Pair:
        parts = cutter.cut(max(count := cutter.needs(max(run.cut.size, 1)), allowed(count))) if cutter.rows else []
        return Pair(cutter.uncut(allowed(1)), parts)

    finding = trial.of_values(pair)
    return finding if finding.outcome.forbids_for_good else None


def _in_groups(trial: Trial, run: Run, turn: int | None) -> Finding | None:
    """The smallest groups of adjacent rows, if any, of which each gives alone what it gives among the others."""
    cut, rows = run.cut, run.cut.cutter.rows or 0
    units = range(2, min(max(cut.size, 2), _LARGEST_GROUP, cut.rows // 2) + 1)
    known, *unfit = run.maximum(TOPIC, cut.verdict.unit, *(math.gcd(rows, unit) != unit for unit in units))
    for unit in [unit for unit, is_unfit in zip(units, unfit, strict=True) if not is_unfit and known == 1]:
        cutter = cut.cutter_for(cut.verdict.reading, unit)
        if all(
            trial.of(cutter, cut.size, turn=each, quick=True, thorough=True).outcome == Outcome.SAME
            for each in (turn or 0, None)
        ) and not _of_whole_batch(trial, run, cutter):
            cut.verdict.unit = unit
            return Finding(Outcome.SAME)
    return None


def _conclude(finding: Finding, trial: Trial, run: Run) -> None:
    cut, verdict = run.cut, run.cut.verdict
    was_cut_here = (cut.cutter.rows or 0) > verdict.unit
    (is_new,) = run.maximum(TOPIC, was_cut_here and not verdict.is_trusted)
    if finding.outcome.allows:
        verdict.is_trusted |= was_cut_here and finding.outcome == Outcome.SAME
        verdict.params |= trial.reached
    elif finding.outcome != Outcome.UNTRIED or is_new or not cut.is_ours:  # Otherwise an earlier trial stands.
        verdict.is_trusted = False
        if finding.outcome.forbids_for_good and was_cut_here:
            verdict.forbidden = finding
        run.remedies.forbid_cut(finding)

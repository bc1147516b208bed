"""Trying what `Sequences` does to a batch before it is trusted: the padding, the order, and the packing."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truestep._batch.cutter import Pair
from truestep._batch.sequence_cutter import Change, Stakes
from truestep._batch.sequences import Refused
from truestep._recovery.guard import Guard
from truestep._step.run import Run
from truestep._step.sequence_cut import SequenceCut
from truestep._step.trial import COUPLES, TOPIC, PassFailed, Trial, Way
from truestep._step.verdicts import Finding, Outcome

logger = logging.getLogger("truestep")
_WITHOUT = "leave out split=Sequences()"
_TRIMMED = "Between a row with its padding and the same row trimmed"
_CROSSES = (
    "So an attention ignores position_ids, or a convolution or a state-space layer runs from one sequence into the "
    "next, or the labels or positions are not a causal model's. Transformers' attention needs use_cache=False."
)
# What is compared, what a difference means, what Sequences cannot do, and the remedy.
_WORDS = {
    Change.TRAILING: (
        _TRIMMED,
        "So the model or the loss reads the padding or goes by the width, or the wrong fields were trimmed.",
        "trim the padding",
        f"Mask the padding out, name the fields that run along the tokens in fields=, or {_WITHOUT}.",
    ),
    Change.LEADING: (
        _TRIMMED,
        "So the model ignores position_ids or reads the padding, or the wrong fields were trimmed.",
        "trim the leading padding",
        f"Pad on the right, pass position_ids to the model, check fields=, or {_WITHOUT}.",
    ),
    Change.GROUPS: (
        "Between some rows run together and the same rows apart",
        COUPLES,
        "change the order of the rows, nor which of them share a microbatch",
        f"Keep what belongs together in one row, pass a term that couples rows as objective=, or {_WITHOUT}.",
    ),
    Change.PACKING: (
        "Between some rows alone and the same rows packed",
        _CROSSES,
        "pack the rows",
        "Pass pack=False.",
    ),
    Change.PARTING: (
        "Between two sequences in one packed row and the same two apart",
        _CROSSES,
        "cut between packed sequences",
        f"Mend that, or {_WITHOUT}.",
    ),
}


class _Trial(Trial):
    change = Change.GROUPS
    # Whether no rank had rows to compare, as when a fixed budget has room for no two.
    was_moot = False

    def _is_moot(self, pair: Pair) -> bool:
        self.was_moot = not self._any(bool(pair.whole))
        return self.was_moot

    def _borrow(self, pieces: list[Any]) -> None:
        cut = self._run.cut
        assert isinstance(cut, SequenceCut)
        own = self._value(self._guard.run(lambda: pieces or cut.cutter.small(), self._run.release))
        super()._borrow(own)
        self._borrowed = own[-1] if own else self._borrowed

    def _warm_up(self, pair: Pair) -> None:
        """If it fails, the passes that follow show whether that was for the change or for the rows."""
        with contextlib.suppress(PassFailed):
            super()._warm_up(pair)

    def _explain(self, difference: str) -> str:
        return f"{_WORDS[self.change][0]}, {difference}. {_WORDS[self.change][1]}"

    def _keeps_shapes(self) -> bool:
        return self.change == Change.GROUPS

    def _exchange(self, pair: Pair, quantile: float) -> Finding:
        """That test keeps every shape, and so is blind to padding and packing."""
        if self.change == Change.GROUPS:
            return super()._exchange(pair, quantile)
        return Finding(
            Outcome.DIFFERS, "The model draws noise that goes by the shape, which hides any other difference."
        )

    def mixes_ranks(self, cut: SequenceCut) -> bool:
        """Whether data ranks send each other something that goes by shape, as under context parallelism.

        Their microbatches must then stay alike. So must these passes', since a mismatch would end the process.
        """
        for narrow, way in ((True, Way.NO_GRADIENTS), (False, self._way)):
            self._way = way
            try:
                one, two, again = (
                    self._traffic(functools.partial(cut.cutter.copies, n, narrow=narrow)) for n in (1, 2, 1)
                )
            except PassFailed:
                continue
            return self._any(bool(two - one - again) and bool(again - two))
        return False

    def _traffic(self, make: Callable[[], list[Any]]) -> set[str]:
        pieces = self._value(self._guard.run(make, self._run.release))
        self._borrow(pieces)
        self._pass(pieces, None)
        data, log = set(self._plan.layout._global.data), self._call_log
        return {
            repr((call.op, call.args)) for call in log.calls if len(data.intersection(log.members[call.channel])) > 1
        }


def try_changes(fn: Callable[..., object], run: Run, cut: SequenceCut, guard: Guard) -> None:
    """A collective. Afterwards the ranks must agree again."""
    verdict, changes = cut.verdict, cut.cutter.changes()
    if not cut.cutter.sorts and not (cut.is_auto and cut.is_ours):  # Those rows are the user's own pieces.
        changes.pop(Change.GROUPS, None)
    untried = list(changes) if cut.is_doubted else cut.untried(changes)
    reshapes = cut.cutter.sorts or Change.PARTING in changes
    may_mix = bool(untried) and reshapes and verdict.mixes_ranks is None and len(run.plan.layout._global.data) > 1
    is_first = any(change not in verdict.changes for change in untried)
    sizes = [_size(change, changes[change], verdict.changes) if change in untried else 0 for change in Change]
    may_mix_anywhere, in_full, thorough, *due = run.maximum(
        TOPIC, may_mix, cut.is_doubted and cut.has_new_params, is_first, *sizes
    )
    cut.was_doubted |= cut.is_doubted
    trial, cut.is_doubted = _Trial(fn, run, guard), False
    if may_mix_anywhere:
        verdict.mixes_ranks = trial.mixes_ranks(cut)
        if verdict.mixes_ranks:
            if run.plan.layout._control.index == 0:
                logger.warning("The ranks exchange their tokens, so Sequences keeps the rows' order and width.")
            return
    cut.was_tried = True
    cut.was_tried_in_full |= bool(in_full)
    for change in (change for change in Change if due[change]):
        finding = _of_change(trial, cut, change, due[change], None if in_full else 0, thorough=bool(thorough))
        if finding.outcome == Outcome.UNTRIED and change == Change.GROUPS and run.plan.goes_by_row:
            finding = Finding(Outcome.SAME)
        if finding.outcome == Outcome.SAME and change in changes and cut.cutter.tried:
            verdict.changes[change] = verdict.changes.get(change, changes[change]).raised_by(changes[change])
        elif (
            finding.outcome == Outcome.UNTRIED and not run.maximum(TOPIC, change in changes.keys() - verdict.changes)[0]
        ):
            cut.was_tried_in_full = True  # An earlier trial stands.
        elif not finding.outcome.allows:
            _refuse(finding, trial, run, cut)
            return
    verdict.params |= trial.reached
    cut.was_tried_in_full |= any(due) and not trial.had_gradients


def _size(change: Change, stakes: Stakes, tried: Mapping[Change, Stakes]) -> int:
    """Of its `pair`. A row at its full width is costly, and only a new width or share calls for one."""
    old = tried.get(change) if change.trims else None
    return 3 if old is None or stakes.width >= 2 * old.width or stakes.share >= 2 * old.share else 2


def _of_change(
    trial: _Trial, cut: SequenceCut, change: Change, size: int, turn: int | None, *, thorough: bool
) -> Finding:
    """If its passes were the first to show which results go by token, they have not been compared alike."""
    trial.change, trial.was_moot, cut.cutter.trying = change, False, change
    seen = copy.deepcopy(cut.verdict.results)
    finding = trial.of(cut.cutter, size, turn=turn, thorough=thorough)
    if finding.outcome.forbids_for_good and trial._any(seen != cut.verdict.results):
        finding = trial.of(cut.cutter, size, turn=turn, thorough=thorough)
    if change.trims and size > 2 and turn is not None and finding.outcome == Outcome.SAME:
        narrow = trial.of(cut.cutter, 2, turn=turn, thorough=False)
        return narrow if narrow.outcome > Outcome.UNTRIED else finding
    return Finding(Outcome.SAME_VALUES) if trial.was_moot else finding


def _refuse(finding: Finding, trial: _Trial, run: Run, cut: SequenceCut) -> None:
    """A cut that only memory asked for is dropped, as without `Sequences`."""
    if cut.is_auto and not cut.sorts:
        cut.verdict.forbidden = finding if finding.outcome.forbids_for_good else None
        run.remedies.forbid_cut(finding)
        return
    *_, what, remedy = _WORDS[trial.change]
    if finding.outcome == Outcome.RAISES and trial.failure is not None and not cut.sequences._ceiling:
        raise trial.failure.exception(f"Sequences ran a few rows by themselves, to see whether it may {what}.")
    if finding.outcome == Outcome.UNTRIED and not cut.sequences._ceiling:
        raise torch.OutOfMemoryError(
            f"Too few rows fit in memory to try whether Sequences may {what}. Pass check_cuts=False to trust it."
        )
    refusal = Refused(f"Sequences cannot {what}. {finding.reason} {remedy}")
    refusal.finding = f"truestep cannot {what}. {finding.reason}"
    raise refusal

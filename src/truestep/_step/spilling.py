"""Which of this rank's microbatches spill their saved tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from truestep._batch import forms
from truestep._batch.sizer import TooLarge
from truestep._batch.tree import Reading
from truestep._recovery import spill
from truestep._recovery.guard import Failure
from truestep._recovery.spill_room import CannotSpill

# After so many failures of one batch, all microbatches spill, so that its rows do not each waste an attempt.
_ROUNDS = 3
Mark = tuple[int, int]


def _marks_of(microbatches: Sequence[Any], reading: Reading) -> list[Mark]:
    return [(forms.row_size(each, reading), forms.size(each)) for each in microbatches]


class Spilling:
    """For one batch. It spills what is as large as something that has failed, and could not be cut."""

    def __init__(self, too_large: TooLarge, *, allowed: bool) -> None:
        self._too_large, self._before = too_large, list(too_large.failed)
        # Why this rank cannot spill.
        self.obstacle = None if allowed else ""
        self.rounds = 0
        self._has_failed = False
        self._chosen: list[bool] = []
        self.moved = 0

    @property
    def is_possible(self) -> bool:
        if self.obstacle is None and not spill.is_possible():
            self.obstacle = spill.NO_HOOKS
        return self.obstacle is None

    @property
    def is_on(self) -> bool:
        return any(self._chosen)

    def choose(self, microbatches: Sequence[Any], reading: Reading, *, is_finest: bool) -> None:
        """Before an attempt. Cutting is faster, so nothing spills while that is left."""
        self._chosen, self.moved = [], 0
        if is_finest and (self._too_large.failed or self.rounds) and self.is_possible:
            marks = _marks_of(microbatches, reading)
            self._chosen = [self.rounds > _ROUNDS or self._too_large.covers(*mark) for mark in marks]

    @contextlib.contextmanager
    def around(self, index: int) -> Iterator[None]:
        """A microbatch's forward, or its loss."""
        if not self._chosen or not self._chosen[index]:
            yield
            return
        saved = spill.Spill()
        with saved.saving():
            yield
        self.moved += saved.moved

    def not_spilled(self, microbatches: Sequence[Any], reading: Reading, among: slice) -> list[Mark]:
        """Of the latest attempt."""
        spilled = {index for index, is_chosen in enumerate(self._chosen) if is_chosen}
        return _marks_of([each for index, each in [*enumerate(microbatches)][among] if index not in spilled], reading)

    def add(self, failure: Failure, suspects: list[Mark]) -> bool:
        """After a failure that no cut can mend. Returns whether this rank has something left to try.

        `suspects` are the microbatches in which it may have failed, but for those that spilled.
        """
        self.rounds += 1
        if failure.error is None:
            return True
        if isinstance(failure.error, CannotSpill):
            self.obstacle = str(failure.error)
            return not self._has_failed  # It spilled as a precaution, and may fit as it is.
        self._has_failed = True
        if not self.is_possible or not suspects or self.rounds > _ROUNDS + 1:
            return False
        self._too_large.failed += [mark for mark in suspects if not self._too_large.covers(*mark)]
        return True

    def succeeded(self) -> None:
        if self.is_on:
            self._too_large.count_spilled_step()

    def put_back(self) -> None:
        self._too_large.failed = self._before

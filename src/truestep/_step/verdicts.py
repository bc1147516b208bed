"""What trials have shown about cutting one kind of batch for one function."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from truestep._batch.row_order import Seen
from truestep._batch.sequence_cutter import Change, Stakes


class Outcome(enum.IntEnum):
    """From the best to the worst."""

    SAME = 0
    # Nothing differed, but no gradient showed.
    SAME_VALUES = 1
    UNTRIED = 2
    DIFFERS = 3
    MISCOUNTS = 4
    # The count is a field that every microbatch gets whole.
    REPEATS_COUNT = 5
    RAISES_IN_PARTS = 6
    RAISES = 7

    @property
    def allows(self) -> bool:
        return self <= Outcome.SAME_VALUES

    @property
    def forbids_for_good(self) -> bool:
        """An exception, or too little memory, may be one batch's doing."""
        return Outcome.DIFFERS <= self <= Outcome.REPEATS_COUNT

    @property
    def of_reading(self) -> Outcome:
        """Parts of odd sizes may fail under the right reading too."""
        return Outcome.DIFFERS if self == Outcome.RAISES_IN_PARTS else self


class Finding(NamedTuple):
    """The same on every rank."""

    outcome: Outcome
    # What was measured and what is suspected, in whole sentences.
    reason: str = ""


@dataclass
class Verdict:
    """One rank's own, as ranks may hold different kinds of batch."""

    # Which of the batch's readings is taken, and whether a trial has judged that.
    reading: int = 0
    is_read: bool = False
    forbidden: Finding | None = None
    is_trusted: bool = False
    # Cuts fall at multiples of this, where a trial has shown that rows go in groups.
    unit: int = 1
    # Whether a trial was run for microbatches of one row, on which code such as `squeeze()` goes wrong.
    saw_one_row: bool = False
    # The steps that were cut. A trial is due as this reaches each power of two.
    cuts: int = 0
    # What tried steps have reached: the indices of parameters, and the kinds of edges in the loss's graph.
    params: set[int] = field(default_factory=set)
    edges: set[tuple[str, str]] = field(default_factory=set)
    # Under `Sequences`: what was at stake where each change was tried, whether the ranks exchange tokens,
    # and what each `Cat` has looked like.
    changes: dict[Change, Stakes] = field(default_factory=dict)
    mixes_ranks: bool | None = None
    results: dict[str, Seen] = field(default_factory=dict)
    logged: set[Outcome] = field(default_factory=set)

"""What an audit has to say: faults, things that may be meant, and what it could not look at."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from truestep._check.recording import Call

# In the order in which they are named, as the earlier ones disturb the later.
_CAUSES = ("non-finite", "copies", "leftover gradients", "clip", "factor on some", "weighting", "factor")


class Finding(NamedTuple):
    cause: str
    step: int
    explanation: str
    # The loss call that it is about.
    call: Call | None = None
    factor: float | None = None


@dataclasses.dataclass
class Findings:
    faults: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    not_checked: list[str] = dataclasses.field(default_factory=list)
    # Why the weights are not known.
    unweighed: list[str] = dataclasses.field(default_factory=list)

    def has(self, cause: str) -> bool:
        return any(each.cause == cause for each in self.faults)

    def in_order(self) -> list[Finding]:
        """The first of each cause."""
        first = {each.cause: each for each in sorted(self.faults, key=lambda each: each.step)[::-1]}
        return [first[cause] for cause in (*_CAUSES, "data") if cause in first]

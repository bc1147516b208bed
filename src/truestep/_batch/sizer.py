"""The search for the largest microbatch that fits. Every rank runs it on the same inputs, and so needs no exchange."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from truestep._batch.cutter import ceil_div

# Steps between two tries while the limit is known to lie between two sizes.
_BISECT_EVERY = 4
# Steps between two tries of a size that has failed. Under a steady limit, one attempt in 160 is wasted; after a
# spike, the steps left to 200 are enough to double and bisect back to the limit.
_FIRST_PATIENCE = 90
_LAST_PATIENCE = 160
# What is left of a budget of tokens that has failed, and how near to the limit its search ends.
_GIVING_WAY = 0.7
_CLOSE_ENOUGH = 1.5
# Rows whose sizes lie within a quarter of a doubling share one search.
_CLASSES_PER_DOUBLING = 4


@dataclass(frozen=True)
class Ladder:
    """The sizes that splitting `rows` evenly can give."""

    rows: int
    # The smallest number of microbatches that the layout allows, given the fewest needed.
    allowed: Callable[[int], int] = int

    def at_most(self, size: int) -> int:
        return ceil_div(self.rows, self.allowed(ceil_div(self.rows, size)))

    def above(self, size: int) -> int | None:
        """The smallest rung above `size`, if there is one."""
        low, high = size, self.rows
        if self.at_most(high) <= size:
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.at_most(middle) > size else (middle, high)
        return self.at_most(high)


@dataclass
class Sizer:
    # The most rows in a microbatch; 0 for no limit.
    size: int = 0
    # The largest size known to fit and the smallest known to fail; 0 where unknown.
    fits: int = 0
    fails: int = 0
    # Steps since the size last changed.
    calm: int = 0
    patience: int = _FIRST_PATIENCE
    # Consecutive steps in which the allocator had to free its cache and try again.
    memory_tight: int = 0

    def failed(self, tried: int) -> bool:
        """Choose a smaller size. False if there is none."""
        if tried <= 1:
            return False
        if 0 < self.fits < tried:
            if 0 < self.fails <= tried:
                self.patience = _LAST_PATIENCE
            # What has fitted may be only a short batch, far below the limit.
            self.size = max(self.fits, ceil_div(tried, 2))
        else:
            self.size, self.fits, self.patience = ceil_div(tried, 2), 0, _FIRST_PATIENCE
        self.fails, self.calm, self.memory_tight = tried, 0, 0
        return True

    def succeeded(self, tried: int, ladder: Ladder, *, memory_tight: bool = False) -> None:
        """Choose the next step's size."""
        self.memory_tight = self.memory_tight + 1 if memory_tight else 0
        if self.memory_tight >= 2 and tried > 1:
            self.fits = ladder.at_most(tried - 1)
            self.failed(tried)
        elif not memory_tight:
            self.fits = max(self.fits, tried)
            if tried >= self.fails:
                self.fails = 0
            if self.size:
                self.calm += 1
                self._grow(ladder)

    def _grow(self, ladder: Ladder) -> None:
        larger = ladder.above(max(self.size, self.fits))
        if larger is None:  # This batch is too small to test anything larger.
            return
        if not self.fails:
            size, wait = max(larger, ladder.at_most(2 * self.size)), 1
        elif larger < self.fails:
            size, wait = max(larger, ladder.at_most((self.size + self.fails) // 2)), _BISECT_EVERY
        else:
            size, wait = larger, self.patience
        if self.calm >= wait:
            self.size, self.calm = size, 0


@dataclass
class Budget:
    """The most tokens in a microbatch; 0 for no limit. The other fields are as in a `Sizer`.

    Equally many tokens need more memory in longer rows, so a size that has fitted may fail later. It then gives way
    by a wide margin, and does not creep back.
    """

    size: int = 0
    fits: int = 0
    fails: int = 0
    calm: int = 0
    patience: int = _FIRST_PATIENCE
    memory_tight: int = 0

    def failed(self, tried: int, *, again: bool = False) -> None:
        """`again`: this batch has failed before."""
        if 0 < self.fits < tried <= 4 * self.fits and not again:
            self.size, self.fails, self.patience = self.fits, min(self.size, self.fails or self.fits), _LAST_PATIENCE
        elif again or not self.fails or 2 * tried <= self.size:
            self.size, self.fails, self.patience = max(tried // 2, 1), tried, _FIRST_PATIENCE
        else:
            self.size = self.fails = max(int(_GIVING_WAY * min(tried, self.size)), 1)
        self.fits = self.calm = self.memory_tight = 0

    def succeeded(self, tried: int, *, memory_tight: bool = False) -> None:
        self.memory_tight = self.memory_tight + 1 if memory_tight else 0
        if self.memory_tight >= 2:
            self.fits, self.size = 0, self.size or tried
            self.failed(tried)
        # A batch that is far within the budget tests nothing.
        if memory_tight or not self.size or 2 * tried < self.size:
            return
        self.calm += 1
        if not self.fails:  # Memory may have come back. What has fitted for a few steps only is not remembered.
            self.size = math.ceil(self.size / _GIVING_WAY) if self.calm % 2 == 0 else self.size
        elif self.fails < _CLOSE_ENOUGH * self.size:
            if self.calm >= self.patience:
                self.fits, self.fails, self.calm = self.size, 0, 1
        elif self.calm >= _BISECT_EVERY:
            self.fits, self.size, self.calm = self.size, math.isqrt(self.size * self.fails), 0


def class_of(row_size: int) -> int:
    return math.ceil(_CLASSES_PER_DOUBLING * math.log2(max(row_size, 1)))


@dataclass
class Sizes:
    """A search for each class of row size, so that a batch of long rows does not slow those of short ones."""

    latest: Sizer = field(default_factory=Sizer)
    # None until a batch has been seen, which then takes the latest search for its own.
    latest_class: int | None = None
    others: dict[int, Sizer] = field(default_factory=dict)
    # Under `Sequences`. It is kept apart, so that rows are never read as tokens.
    tokens: Budget = field(default_factory=Budget)

    @property
    def smallest(self) -> float:
        """No class is given a lower limit than this, which is infinite until memory has run out."""
        return min((sizer.size for sizer in (self.latest, *self.others.values()) if sizer.size), default=math.inf)

    def of(self, row_class: int) -> Sizer:
        if self.latest_class is None or self.latest_class == row_class:
            return self.latest
        return self.others.get(row_class) or _guess(row_class, self.others | {self.latest_class: self.latest})

    def select(self, row_class: int) -> None:
        """Make that class's search the latest."""
        sizer = self.of(row_class)
        if self.latest_class is not None and self.latest_class != row_class:
            self.others[self.latest_class] = self.latest
            self.others.pop(row_class, None)
        self.latest, self.latest_class = sizer, row_class

    def succeeded(self, tried: int, ladder: Ladder, *, memory_tight: bool) -> None:
        if 0 < self.latest.fails <= tried and not memory_tight:  # Memory has come back, also for other rows.
            for sizer in self.others.values():
                sizer.calm = max(sizer.calm, sizer.patience)
        self.latest.succeeded(tried, ladder, memory_tight=memory_tight)

    def start_again(self, *, failed: int) -> None:
        """For when rows are counted in another way."""
        self.latest, self.latest_class, self.others = Sizer(), None, {}
        self.latest.failed(failed)


def _guess(row_class: int, known: dict[int, Sizer]) -> Sizer:
    """Generous, as too large a size costs one attempt, and too small a one costs every step."""
    shorter = max((each for each in known if each < row_class), default=None)
    longer = min((each for each in known if each > row_class), default=None)
    if shorter is not None and known[shorter].fails:
        return replace(known[shorter], fits=0, memory_tight=0)
    if longer is not None and known[longer].fails:
        ratio = 2 ** ((longer - row_class) / _CLASSES_PER_DOUBLING)
        return Sizer(min(math.ceil(known[longer].size * ratio**3), 2**40), known[longer].fits)
    return Sizer()


@dataclass
class TooLarge:
    """The microbatches that have failed on this rank and could not be cut: the size of a row, and of the whole."""

    failed: list[tuple[int, int]] = field(default_factory=list)
    spilled_steps: int = 0

    def covers(self, row: int, whole: int) -> bool:
        """Many short rows need less than a long one of as many values, so it must be as large in both."""
        return any(row >= failed_row and whole >= failed_whole for failed_row, failed_whole in self.failed)

    def count_spilled_step(self) -> None:
        """Now and then it is all forgotten, as memory may have come back."""
        self.spilled_steps += 1
        if self.spilled_steps % _LAST_PATIENCE == 0:
            self.failed = []

"""The search for the largest microbatch that fits. Every rank runs it on the same inputs, and so needs no exchange."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from truestep._batch.cutter import ceil_div

# Steps between two tries while the limit is known to lie between two sizes.
_BISECT_EVERY = 4
# Steps between two tries of a size that has failed. Under a steady limit, one attempt in 160 is wasted; after a
# spike, the steps left to 200 are enough to double and bisect back to the limit.
_FIRST_PATIENCE = 90
_LAST_PATIENCE = 160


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

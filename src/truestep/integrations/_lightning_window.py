"""Weighing the batches of Lightning's accumulation window by what their losses are a mean over."""

from __future__ import annotations

import math
import zlib

import torch

from truestep._comm import c10d
from truestep._comm.control import Control
from truestep.integrations._lightning_loss import Reading


class Window:
    """The batches of one optimizer step, on all ranks. Lightning takes their mean as if the window were full.

    They are weighed by their counts as long as each has one, and all are of one kind: a factor that differs is the
    user's own weighing. From then on they weigh alike. `factor` is the mean one of the last full window's losses.
    """

    def __init__(self, control: Control, length: int, factor: float) -> None:
        self._control, self._slots, self.factor = control, length * control.size, factor
        self._by_count = True
        # What a batch of weight 1 counts, and later what a batch weighs.
        self._unit = 0.0
        # Over the batches so far.
        self._batches = 0
        self._weights = self._parts = self._factors = 0.0
        # The moments of a hash of their kinds, which has no variance while they are of one.
        self._kinds = [0, 0, 0]

    def weigh(self, reading: Reading, part: float) -> float:
        """What to multiply this batch's loss by. `part` is how much of it is no repeat. A collective."""
        count, kind = (reading.counted or 0.0) if part else 0.0, zlib.crc32(reading.kind.encode()) % 2**16
        own = [count, part, reading.factor, reading.counted is None and part > 0]
        own += [kind**power * (count > 0) for power in range(3)]
        sums = self._control.sum_of("weighing a batch", torch.tensor(own, dtype=torch.float64, device=c10d.CPU))
        counts, parts, factors, unread, *moments = sums.tolist()
        self._kinds = [before + int(more) for before, more in zip(self._kinds, moments, strict=True)]
        if self._by_count and (unread or self._kinds[0] * self._kinds[2] != self._kinds[1] ** 2):
            self._by_count, self._unit = False, self._weights / self._parts if self._weights else 1.0
            self._weights = self._unit * self._parts
        self._batches += self._control.size
        self._parts, self._factors = self._parts + parts, self._factors + factors
        if not self._by_count:
            self._weights += self._unit * parts
            return self._unit * part
        self._unit = self._unit or counts / self._control.size
        self._weights += counts and counts / self._unit
        return count and count / self._unit

    def end(self) -> float:
        """What turns Lightning's mean of the weighted batches into their weighted mean."""
        if self._batches == self._slots:
            self.factor = self._factors / self._slots
        # A module may make up for a short window itself, by larger losses.
        made_up = math.isclose(self._factors / self._slots, self.factor, rel_tol=1e-4)
        correction = (self._batches if made_up else self._slots) / self._weights if self._weights else 1.0
        return 1.0 if math.isclose(correction, 1) else correction

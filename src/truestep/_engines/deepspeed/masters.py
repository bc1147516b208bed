"""DeepSpeed's master weights: where each parameter lies in them, and keeping those still that got no gradient."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Slot(NamedTuple):
    """`length` elements of a parameter, from `start`, lie at `offset` in a master. The length may be zero."""

    param: torch.Tensor
    start: int
    offset: int
    length: int

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach().narrow(0, self.offset, self.length)


class FlatMaster(NamedTuple):
    """One flat master, as the optimizer sees it."""

    master: torch.Tensor
    slots: list[Slot]


def slot_in(param: torch.Tensor, position: int, size: int, first: int, count: int) -> Slot:
    """For `size` elements at `position` in a long row, of which the master holds `count` from `first`."""
    low, high = max(position, first), min(position + size, first + count)
    return Slot(param, low - position, low - first, high - low) if low < high else Slot(param, 0, 0, 0)


def views(slots: Sequence[Slot], parts: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Each slot's gradient, from tensors that laid end to end are the master's. None spans two of them."""
    ends = list(itertools.accumulate(part.numel() for part in parts))
    found = {}
    for slot in filter(lambda slot: slot.length, slots):
        index = bisect.bisect_right(ends, slot.offset)
        flat = parts[index].detach().view(-1)
        found[id(slot.param)] = flat.narrow(0, slot.offset - ends[index] + len(flat), slot.length)
    return found


def has_seen_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its state holds more than weight decay alone can have left there in one step."""
    for group in optimizer.param_groups:
        decay = group.get("weight_decay", 0.0)
        for master in group["params"]:
            state = optimizer.state.get(master, {})
            if state.get("step", 0) > 1:
                return True
            bound = 2 * decay * (master.detach().abs() + group["lr"])
            moments = [value for value in state.values() if isinstance(value, torch.Tensor) and value.ndim]
            if any(moment.shape == master.shape and (moment.abs() > bound).any() for moment in moments):
                return True
    return False

"""What the CPU's, the GPU's and the plain path have in common."""

import array
import functools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

_TYPE_CODES = {torch.int64: "q", torch.float64: "d"}


class Fold(IntEnum):
    """A reduction of each tensor to two float64 numbers. The second is 0 unless zeros are counted."""

    SQUARES = 0
    SQUARES_AND_ZEROS = 1
    MAGNITUDES = 2
    LARGEST = 3


class Pinned(list[Tensor]):
    """A list of tensors whose addresses and sizes are looked up once for several operations.

    While it is in use, neither the list nor any tensor's memory, shape or dtype may be replaced.
    """

    # Once they have been made: a kernel's table of pointers, and the lists that each go to one GPU kernel.
    description: Any = None
    groups: Any = None

    @functools.cached_property
    def any_on_cpu(self) -> bool:
        return any(tensor.is_cpu for tensor in self)


def pinned(tensors: Sequence[Tensor]) -> Pinned:
    return tensors if isinstance(tensors, Pinned) else Pinned(tensors)


def upload(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return numbers as an int64 or float64 vector on a device."""
    if not numbers:
        return torch.empty(0, dtype=dtype, device=device)
    # Several times faster than torch.tensor, and deaf to the default device.
    return move(torch.frombuffer(array.array(_TYPE_CODES[dtype], numbers), dtype=dtype), device)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on a device. Only a copy to the host has to wait."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

"""Moving small tensors to an accelerator without making the host wait for it."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

_TYPE_CODES = {torch.int64: "q", torch.float64: "d"}


def upload(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a non-empty list of numbers as an int64 or float64 vector on a device."""
    # Several times faster than torch.tensor, and deaf to the default device.
    return move(torch.frombuffer(array.array(_TYPE_CODES[dtype], numbers), dtype=dtype), device)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on a device. Only a copy to the host has to wait."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

"""The provisional divisor that keeps a summed fp16 loss in range before its count is known."""

from __future__ import annotations

import math

import torch


def scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    return loss if factor == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def near(count: float) -> float:
    """The power of two at or just above `count`. Dividing by it rounds nothing."""
    return 2.0 ** math.ceil(math.log2(count)) if 0 < count < math.inf else 1.0


def is_far_off(divisor: float, count: float, *, overflowed: bool) -> bool:
    """Whether a backward divided by `divisor` says too little about one divided by `count`, and must be run again.

    Far too large a divisor lets gradients underflow. Too small a one costs nothing unless they overflow.
    """
    return 0 < count < math.inf and (divisor > 8 * near(count) or (overflowed and 2 * divisor <= count))

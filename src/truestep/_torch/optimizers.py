"""Optimizers that wrap another."""

from __future__ import annotations

import sys
from typing import Any

import torch


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that changes this rank's weights."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer):
        if optimizer._overlap_with_ddp:
            raise ValueError(
                "With overlap_with_ddp=True, ZeroRedundancyOptimizer steps during the backward, before the norm is "
                "known. Build it without that."
            )
        optimizer = optimizer.optim
    inner: torch.optim.Optimizer = optimizer
    return inner

"""Optimizers that wrap another."""

from __future__ import annotations

import sys
from typing import Any

import torch

from truestep._compat import torch_names


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that changes this rank's weights. Raises if truestep could not step it."""
    zero = sys.modules.get("torch.distributed.optim")
    if zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer):
        if optimizer._overlap_with_ddp:
            raise ValueError(
                "With overlap_with_ddp=True, ZeroRedundancyOptimizer steps during the backward, before the norm is "
                "known. Build it without that."
            )
        optimizer = optimizer.optim
    torch_names.OPTIMIZER.require()
    fused = torch_names.FUSED_OPTIMIZERS.get(type(optimizer).__name__)
    if fused is not None and any(group.get("fused") for group in optimizer.param_groups):
        fused.require()
    inner: torch.optim.Optimizer = optimizer
    return inner

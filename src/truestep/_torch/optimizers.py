"""Helpers over optimizers: those that wrap another, master weights, and spans that must not move."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from truestep._compat import torch_names

_CHUNK = 2**22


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


def follow_weight(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Take over the elements that were changed from outside: those where the master no longer rounds to the weight."""
    rows = max(1, _CHUNK * len(master) // master.numel()) if master.numel() > _CHUNK else 0
    for masters, weights in zip(master.split(rows), weight.split(rows), strict=True) if rows else [(master, weight)]:
        rounded = masters.to(weights.dtype)
        if not (masters.is_cpu and torch.equal(rounded, weights)):
            torch.where(rounded == weights, masters, weights, out=masters)


class Span(NamedTuple):
    """Some elements of a flat tensor that an optimizer holds."""

    flat: torch.Tensor
    offset: int
    length: int


@contextlib.contextmanager
def held_still(optimizer: torch.optim.Optimizer, idle: Sequence[Span]) -> Iterator[None]:
    """Undo the decay and momentum that an optimizer applies to spans whose gradient is only zeros."""

    def views(span: Span) -> dict[str, torch.Tensor]:
        state = {"": span.flat, **optimizer.state.get(span.flat, {})}
        return {
            name: value.detach().narrow(0, span.offset, span.length)
            for name, value in state.items()
            if isinstance(value, torch.Tensor) and value.shape == span.flat.shape and value.is_floating_point()
        }

    before = [{name: view.clone() for name, view in views(span).items()} for span in idle]

    def restore(*_: object) -> None:
        for span, saved in zip(idle, before, strict=True):
            for name, view in views(span).items():
                view.copy_(saved.get(name, view.new_zeros(())))

    # A hook, since DeepSpeed copies each master to the model straight after stepping it.
    with optimizer.register_step_post_hook(restore) if idle else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def without_broken_kernel(optimizer: torch.optim.Optimizer, with_masters: Container[int]) -> Iterator[None]:
    """torch's fused SGD on the CPU leaves most of a 16-bit weight unchanged, so such groups take its plain path."""
    fused = (
        [group for group in optimizer.param_groups if group.get("fused")]
        if isinstance(optimizer, torch.optim.SGD)
        else []
    )
    broken = [
        group
        for group in fused
        if any(p.dtype.itemsize == 2 and p.is_cpu and id(p) not in with_masters for p in group["params"])
    ]
    for group in broken:
        group["fused"] = False
    try:
        yield
    finally:
        for group in broken:
            group["fused"] = True

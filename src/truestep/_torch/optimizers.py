"""Helpers over optimizers: those that hold others, master weights, and spans that must not move."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from truestep._compat import torch_names

_CHUNK = 2**22


def _is_zero(optimizer: object) -> bool:
    zero = sys.modules.get("torch.distributed.optim")
    return zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer)


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that changes this rank's weights. Raises if truestep could not step it."""
    if _is_zero(optimizer):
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


def params_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


def held_by(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The other optimizers among its attributes, and in the lists and dicts among those."""
    found = {}
    for name, value in getattr(optimizer, "__dict__", {}).items():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for item in items if name != "state" else ():
            if isinstance(item, torch.optim.Optimizer) and item is not optimizer:
                found[id(item)] = item
    return list(found.values())


def members(optimizer: Any, of_model: Container[int], above: tuple[Any, ...] = ()) -> list[Any]:
    """The optimizers among which a container, such as torchtitan's, deals the parameters. Any other is its own member.

    `of_model` has the ids of the model's parameters: an inner optimizer of anything else steps copies.
    """
    held = [] if _is_zero(optimizer) else [each for each in held_by(optimizer) if each not in above]
    if not held:
        return [optimizer]
    inner = [member for each in held for member in members(each, of_model, (*above, optimizer))]
    dealt = [id(param) for member in inner for param in params_of(member)]
    own = set(map(id, params_of(optimizer)))
    # As Lookahead is, or a scheduler.
    is_wrapper = len(held) == 1 and any(value is held[0] for value in vars(optimizer).values())
    is_wrapper &= own == set(dealt) or not isinstance(optimizer, torch.optim.Optimizer)
    if is_wrapper or len(set(dealt)) < len(dealt) or not all(key in of_model for key in dealt):
        return [optimizer]
    return inner if own.issubset(dealt) else [*inner, optimizer]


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

"""The step's last multiply, which a fused optimizer can do in the pass that it makes anyway."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from truestep import _kernels

# Not their subclasses, whose step may read the gradients.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


class Pending(NamedTuple):
    """A local gradient that has yet to be multiplied by `factor`."""

    tensor: torch.Tensor
    factor: float
    # Whether other ranks hold the same values, and must end with the same bits.
    copied: bool


@contextlib.contextmanager
def multiplied(optimizer: Any, gradients: Sequence[Pending], *, watched: bool) -> Iterator[None]:
    """Around a step that is to use each gradient times its factor. `watched`: hooks read the gradients first."""
    fused = type(optimizer) in _FUSABLE and all(group.get("fused") for group in optimizer.param_groups)
    factor = gradients[0].factor if gradients else 1.0
    if fused and not watched and all(each.factor == factor and _can_fold(each) for each in gradients) and gradients:
        # No found_inf goes with it: a step that is not finite never gets here.
        optimizer.grad_scale = _divisor(factor, gradients[0].tensor.device)
        try:
            yield
        finally:
            del optimizer.grad_scale
        return
    # Another rank may have folded, so copies are divided as its kernel did. A product can differ in the last bit.
    rest = []
    for each in gradients:
        if fused and each.copied and _can_fold(each):
            each.tensor.div_(_divisor(each.factor, each.tensor.device))
        else:
            rest.append(each)
    _kernels.scale_([each.tensor for each in rest], [each.factor for each in rest])
    yield


def _can_fold(gradient: Pending) -> bool:
    """The kernels take a float32 divisor, and use a 16-bit gradient's quotient before it is rounded."""
    dtype = gradient.tensor.dtype
    exact = dtype == torch.float32 or (dtype in (torch.bfloat16, torch.float16) and not gradient.copied)
    return exact and gradient.factor != 1 and 2.0**-126 < gradient.factor < 2.0**126


def _divisor(factor: float, device: torch.device) -> torch.Tensor:
    return torch.full((), 1 / factor, dtype=torch.float32, device=device)

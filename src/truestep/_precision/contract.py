"""The gradient dtype contract: each gradient has its expected dtype before it is accumulated or sent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from truestep._engines.base import Dtypes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checked_dtype(dtype: object, keyword: str) -> torch.dtype | None:
    if dtype is not None and dtype not in _FLOATS:
        raise ValueError(f"{keyword} must be torch.float16, bfloat16, float32, float64 or None, not {dtype!r}.")
    return dtype


def dtypes_of(params: Sequence[torch.Tensor], grad_dtype: torch.dtype | None, wire: torch.dtype | None) -> Dtypes:
    """`grad_dtype` if given, else each parameter's own `grad_dtype`, which defaults to its dtype."""
    expected = ((p, grad_dtype if grad_dtype and p.is_floating_point() else p.grad_dtype) for p in params)
    return Dtypes({id(param): dtype for param, dtype in expected if dtype != param.dtype}, wire)


@contextlib.contextmanager
def enforced(params: Sequence[torch.Tensor], dtypes: Dtypes) -> Iterator[None]:
    """Have autograd cast what each backward produces, and drop those gradients afterwards.

    The setting lasts only this long because torch's checkpoint helpers assign gradients in the weights' own dtype.
    """
    changed = [(p, p.grad_dtype) for p in params if p.grad_dtype != dtypes.grads.get(id(p), p.dtype)]
    for param, _ in changed:
        param.grad = None
        param.grad_dtype = dtypes.grads.get(id(param), param.dtype)
    try:
        yield
    finally:
        for param, before in changed:
            param.grad = None
            param.grad_dtype = before

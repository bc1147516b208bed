"""The gradient dtype contract: each gradient has its expected dtype before it is accumulated or sent."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from truestep._engines import is_flattened
from truestep._engines.base import Dtypes

logger = logging.getLogger("truestep")

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A grad_dtype that was once set no longer follows the tensor's dtype, and cannot be unset. This marks one that we set
# back to its default, so that a later `model.float()` does not leave the gradients in bf16.
_RESTORED = "_truestep_default_grad_dtype"


def checked_dtype(dtype: object, keyword: str) -> torch.dtype | None:
    if dtype is not None and dtype not in _FLOATS:
        raise ValueError(f"{keyword} must be torch.float16, bfloat16, float32, float64 or None, not {dtype!r}.")
    return dtype


def expected(param: torch.Tensor, asked: torch.dtype | None) -> torch.dtype | None:
    """`asked` if given, else the parameter's own `grad_dtype`. None keeps what arrives."""
    own = param.grad_dtype
    if own != param.dtype and own == getattr(param, _RESTORED, False):
        param.grad = None
        own = param.grad_dtype = param.dtype
        setattr(param, _RESTORED, own)
    return asked if asked and param.is_floating_point() else own


def dtypes_of(params: Sequence[torch.Tensor], grad_dtype: torch.dtype | None, wire: torch.dtype | None) -> Dtypes:
    grads = {id(p): dtype for p in params if (dtype := expected(p, grad_dtype)) != p.dtype}
    return Dtypes(grads, wire, grad_dtype)


def warn_if_maybe_lost(params: Sequence[torch.Tensor], dtypes: Dtypes) -> None:
    """Sharding replaces a parameter and leaves no trace of its `grad_dtype`, so only the possibility can be seen."""
    replaced = [p for p in params if p.dtype.itemsize == 2 and (isinstance(p, DTensor) or is_flattened(p))]
    if replaced and dtypes.asked is None and dtypes.grads.keys().isdisjoint(map(id, replaced)):
        logger.warning(
            "The sharded %s parameters add up their gradients in that dtype. If you set a grad_dtype before sharding, "
            "torch has dropped it: set it afterwards. Step(grad_dtype=) also serves, and ends this warning.",
            replaced[0].dtype,
        )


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
            setattr(param, _RESTORED, before == param.dtype and before)

"""The gradient dtype contract: each gradient has its expected dtype before it is accumulated or sent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from truestep._engines import successors
from truestep._engines.base import Dtypes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A grad_dtype that was once set no longer follows the tensor's dtype, and cannot be unset. This marks one that we set
# back to its default, so that a later `model.float()` does not leave the gradients in bf16.
_RESTORED = "_truestep_default_grad_dtype"
# The grad_dtype of the parameter that this one replaced. It is in force only during a step, as Step(grad_dtype=) is.
_INHERITED = "_truestep_inherited_grad_dtype"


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
    if asked and param.is_floating_point():
        return asked
    return getattr(param, _INHERITED, own) if own == param.dtype else own


def inherit(models: Iterable[nn.Module], asked: torch.dtype | None) -> None:
    """Give a sharded parameter the `grad_dtype` that was set before it was sharded."""
    for param, dtypes in successors.inherited(models):
        if len(dtypes) == 1:
            setattr(param, _INHERITED, dtypes.pop())
        elif asked is None and param.requires_grad and param.grad_dtype == param.dtype:
            raise ValueError(
                f"FSDP1 has flattened parameters with the grad_dtypes {sorted(map(str, dtypes))} into one. Give them "
                "one, or wrap each apart."
            )


successors.watch(lambda param: expected(param, None))


def dtypes_of(params: Sequence[torch.Tensor], grad_dtype: torch.dtype | None, wire: torch.dtype | None) -> Dtypes:
    grads = {id(p): dtype for p in params if (dtype := expected(p, grad_dtype)) != p.dtype}
    return Dtypes(grads, wire, grad_dtype)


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

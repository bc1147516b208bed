"""Weights for an FSDP1 forward whose gradients are wider than they are.

A module computes with views of its unit's flat tensor. Only a leaf can have a `grad_dtype`, so autograd would round
what a backward returns for a view, and add up the uses of a tied weight, in the view's own dtype. It takes that dtype
from the tensor as it was made. So each view is made as an empty tensor of the wider dtype, and given its values later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.fsdp._common_utils import HandleTrainingState

from truestep._compat import assign

Cut = Callable[..., Iterable[torch.Tensor]]


class _Placeholders(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: torch.Tensor, cut: Cut, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.cut, ctx.size, ctx.like = cut, len(flat), flat.new_empty(0, dtype=dtype)
        return tuple(ctx.like.new_empty_strided(view.shape, [0] * view.ndim) for view in cut())

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor, None, None]:
        flat = ctx.like.new_zeros(ctx.size)
        for view, grad in zip(ctx.cut(flat), grads, strict=True):
            if grad is not None:
                view.copy_(grad)
        return flat, None, None


class WideViews:
    """Stands in for a handle's `_get_unflat_views`."""

    def __init__(self, handle: Any, dtype: torch.dtype) -> None:
        self._handle, self.dtype = handle, dtype
        self._cut: Cut = handle._get_unflat_views

    def __call__(self, tensor: torch.Tensor | None = None) -> Iterable[torch.Tensor]:
        if tensor is not None or self._handle._training_state != HandleTrainingState.FORWARD:
            return self._cut(tensor)
        views, flat = list(self._cut()), self._handle.flat_param
        if not all(view.requires_grad and type(view) is torch.Tensor for view in views):
            return views
        wide: tuple[torch.Tensor, ...] = _Placeholders.apply(flat, self._cut, self.dtype)  # type: ignore[no-untyped-call]
        for placeholder, view in zip(wide, views, strict=True):
            placeholder.data = view
        return wide


def widen(handle: Any, dtype: torch.dtype) -> None:
    """From the next forward on, to `dtype` at least."""
    if not isinstance(handle._get_unflat_views, WideViews):
        assign(handle, _get_unflat_views=WideViews(handle, dtype))
    handle._get_unflat_views.dtype = torch.promote_types(handle._get_unflat_views.dtype, dtype)

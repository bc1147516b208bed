"""Gradients that share memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from truestep._torch import dtensor


def separate(params: Sequence[torch.Tensor]) -> None:
    """Give each gradient memory of its own.

    Autograd can hand two parameters views of one tensor, as for `a.view(-1) + b.view(-1)`. Whatever is then added
    to or multiplied into one gradient in place also changes the other.
    """
    if _have_own_storages([grad for param in params if (grad := param.grad) is not None]):
        return
    seen = set()
    for param in params:
        if param.grad is not None and (values := dtensor.local(param.grad)).layout == torch.strided and values.numel():
            storage = values.untyped_storage()
            if storage in seen:
                param.grad = param.grad.clone()
            seen.add(storage)


def _have_own_storages(grads: list[torch.Tensor]) -> bool:
    """The usual case, told without making a Python object for each storage."""
    if set(map(type, grads)) != {torch.Tensor}:
        grads = list(map(dtensor.local, grads))
    try:
        return len(set(map(torch._C._storage_address, grads))) == len(grads)  # type: ignore[attr-defined]
    except RuntimeError:  # A sparse tensor has none.
        return False


def start_together(grads: Sequence[torch.Tensor]) -> bool:
    """A quick test for gradients that need `separate`. Those in one bucket share memory but do not overlap."""
    starts = [grad.data_ptr() for grad in grads if grad.layout == torch.strided]
    return len(set(starts) - {0}) < len(starts) - starts.count(0)


def separate_if_needed(params: Sequence[torch.Tensor]) -> None:
    if start_together([dtensor.local(param.grad) for param in params if param.grad is not None]):
        separate(params)

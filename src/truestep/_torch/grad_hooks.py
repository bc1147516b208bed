"""Hooking many parameters for the length of one backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


@contextlib.contextmanager
def after_accumulating(params: Sequence[torch.Tensor], hook: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """As `register_post_accumulate_grad_hook`, without a handle for each parameter, which costs more than the hook."""
    key, tables = object(), list[Any]()
    try:
        for param in params:
            if param._post_accumulate_grad_hooks is None:
                param.register_post_accumulate_grad_hook(hook).remove()  # This makes the table.
            tables.append(param._post_accumulate_grad_hooks)
            tables[-1][key] = hook
        yield
    finally:
        for table in tables:
            table.pop(key, None)

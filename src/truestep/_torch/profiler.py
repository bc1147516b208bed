"""Naming the parts of a step for `torch.profiler`."""

from __future__ import annotations

import contextlib

import torch

_NOTHING = contextlib.nullcontext()


def label(name: str, number: int | None = None) -> contextlib.AbstractContextManager[object]:
    """It costs nothing unless a profiler is running."""
    if not torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return _NOTHING
    return torch.profiler.record_function(f"truestep::{name}" if number is None else f"truestep::{name}#{number}")

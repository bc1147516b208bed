"""Launching the Triton kernels on dense tensors that share a device and a dtype, and checking them first."""

# Triton has no annotations, and exists only for Linux.
# mypy: disable-error-code="import-not-found, import-untyped"

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import triton.language as tl
from torch import Tensor

from truestep._kernels import _plain
from truestep._kernels._common import Fold, pinned, upload
from truestep._kernels._gpu import _triton

DTYPES = {torch.float64: tl.float64, torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def fold(tensors: Sequence[Tensor], fold: Fold) -> Tensor:
    """Return float64 `[2, n]` results, in two launches."""
    device, rows = tensors[0].device, len(tensors)
    with _current(device):
        table, blocks = _table(tensors)
        partials = torch.empty(max(1, blocks), 2, dtype=torch.float64, device=device)
        results = torch.empty(2, rows, dtype=torch.float64, device=device)
        if blocks:
            _triton.fold_blocks[(blocks,)](table, rows, partials, DTYPES[tensors[0].dtype], int(fold))
        _triton.fold_partials[(rows,)](table, rows, partials, results, int(fold))
    return results


def scale_(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """Multiply by float64 `[n]` factors on the same device, which may be one number expanded, in one launch."""
    with _current(factors.device):
        table, blocks = _table(tensors)
        if blocks:
            _triton.scale_blocks[(blocks,)](table, len(tensors), factors, factors.stride(0), DTYPES[tensors[0].dtype])
    torch.autograd.graph.increment_version(tensors)


def _table(tensors: Sequence[Tensor]) -> tuple[Tensor, int]:
    tensors, block = pinned(tensors), _triton.BLOCK.value
    if tensors.description is None:
        counts = list(map(Tensor.numel, tensors))
        first_blocks = list(itertools.accumulate([(count + block - 1) // block for count in counts], initial=0))
        columns = [*map(Tensor.data_ptr, tensors), *counts, *first_blocks]
        tensors.description = upload(columns, torch.int64, tensors[0].device), first_blocks[-1]
    table, blocks = tensors.description
    return table, blocks


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whatever its arguments. Its interpreter runs on the CPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def check(device: torch.device, dtype: torch.dtype, kind: Fold | None) -> None:
    """Raise unless a fold, or for None the scaling, agrees with the plain path."""
    storage, tensors = _samples(device, dtype)
    if kind is None:
        expected, copies = _samples(device, dtype)
        factors = [0.3, 0.5, 1e-39, -1.7, 1.0]
        scale_(tensors, torch.tensor(factors, dtype=torch.float64, device=device))
        for copy, factor in zip(copies, factors, strict=True):
            _plain.scale_(copy, factor)
        torch.testing.assert_close(storage, expected, rtol=0, atol=0, equal_nan=True)
    else:
        expected = torch.cat([_plain.fold([tensor], kind) for tensor in tensors], dim=1)
        torch.testing.assert_close(fold(tensors, kind), expected, rtol=1e-13, atol=0, equal_nan=True)


def _samples(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Return a buffer and views of it: several blocks, empty, unaligned, with a NaN, and a single element."""
    sizes = [_triton.BLOCK.value + _triton.TILE.value + 3, 0, _triton.TILE.value + 5, 7, 1]
    # Not random numbers, which would move the user's generator. The last few stay outside every view.
    steps = torch.arange(sum(sizes) + 8, dtype=torch.int32, device=device)
    storage = ((steps % 251 - 125).float() * 37.3).to(dtype)
    tensors = list(storage[: sum(sizes)].split(sizes))
    tensors[3][2] = torch.nan
    return storage, tensors

"""Trying the kernels against the plain path before they are trusted with gradients."""

import torch
from torch import Tensor

from truestep._kernels import _plain
from truestep._kernels._fold import Fold
from truestep._kernels._gpu import _driver, _triton


def check(device: torch.device, dtype: torch.dtype, fold: Fold | None) -> None:
    """Raise unless a fold, or the scaling if it is None, agrees with the plain path."""
    storage, tensors = _samples(device, dtype)
    if fold is None:
        expected, copies = _samples(device, dtype)
        factors = [0.3, 0.5, 1e-39, -1.7, 1.0]
        _driver.scale_(tensors, torch.tensor(factors, dtype=torch.float64, device=device))
        for copy, factor in zip(copies, factors, strict=True):
            _plain.scale_(copy, factor)
        torch.testing.assert_close(storage, expected, rtol=0, atol=0, equal_nan=True)
    else:
        expected = torch.cat([_plain.fold([tensor], fold) for tensor in tensors], dim=1)
        torch.testing.assert_close(_driver.fold(tensors, fold), expected, rtol=1e-13, atol=0, equal_nan=True)


def _samples(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Return a buffer and views of it: several blocks, empty, unaligned, with a NaN, and a single element."""
    sizes = [_triton.BLOCK.value + _triton.TILE.value + 3, 0, _triton.TILE.value + 5, 7, 1]
    # Not random numbers, which would move the user's generator. The last few stay outside every view.
    steps = torch.arange(sum(sizes) + 8, dtype=torch.int32, device=device)
    storage = ((steps % 251 - 125).float() * 37.3).to(dtype)
    tensors = list(storage[: sum(sizes)].split(sizes))
    tensors[3][2] = torch.nan
    return storage, tensors

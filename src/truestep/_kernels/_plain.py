"""Sums and scaling of one tensor in plain torch operations: any device, dtype and layout."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from truestep._kernels import _views
from truestep._kernels._fold import Fold

# Small enough to stay in a CPU's cache. Elsewhere a block has to be large enough to pay for its launches.
_CPU_BLOCK = 1 << 16
_DEVICE_BLOCK = 1 << 22
_NO_FLOAT64 = {"mps"}
_FLOAT32 = torch.finfo(torch.float32)


def fold(tensor: Tensor, fold: Fold) -> Tensor:
    """Return the two float64 numbers of a fold."""
    values = _views.values(tensor)
    total = zeros = _scalar(0.0, tensor)
    if fold is Fold.LARGEST:
        return torch.stack([_largest(values), zeros])
    if fold is Fold.MAGNITUDES:
        return torch.stack([sum((block.sum() for block in _magnitudes(values)), total), zeros])
    if fold is Fold.SQUARES_AND_ZEROS:
        zeros = zeros + tensor.numel()
    for block in _wide_blocks(values):
        if fold is Fold.SQUARES_AND_ZEROS:
            zeros = zeros - block.count_nonzero()
        total = total + (torch.view_as_real(block) if block.is_complex() else block).square().sum()
    return torch.stack([total, zeros])


def norm(tensor: Tensor, p: float) -> Tensor:
    """Return the p-norm as a float64 scalar."""
    values = _views.values(tensor)
    if p == 0:
        return sum((_nonzeros(block) for block in _magnitudes(values)), _scalar(0.0, tensor))
    unit = _largest(values) if p > 0 else _smallest(values, absent=values.numel() < tensor.numel())
    if math.isinf(p):
        return unit
    # In this unit the greatest term is 1, so the sum can neither overflow nor vanish.
    total = sum(((block / unit).pow(p).sum() for block in _magnitudes(values)), _scalar(0.0, tensor))
    return torch.where(unit.isfinite() & (unit > 0), unit * total.pow(1 / p), unit)


def scale_(tensor: Tensor, factor: float | Tensor) -> None:
    """Multiply in place by a number, or by a float64 scalar on an accelerator without reading it on the host."""
    if tensor._is_zerotensor():
        return
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return scale_(tensor, factor)
    target = _views.in_memory_order(_views.unexpanded(_views.stored(tensor)))
    if tensor.layout is not torch.strided:
        torch.autograd.graph.increment_version(tensor)
    if target.numel() and _views.may_overlap(target):
        # In place, a shared address would be multiplied once for each element that lies on it.
        copy = target.clone()
        scale_(copy, factor)
        target.copy_(copy)
        return
    if target.is_complex():
        # A complex product would turn inf + 0j into inf + nanj.
        target = torch.view_as_real(target.conj() if target.is_conj() else target)
    if isinstance(factor, Tensor):
        _scale_unread_(target, factor)
    elif target.dtype is torch.float64 or _fits_float32(factor):
        target.mul_(factor)
    else:
        for block in _views.blocks(target, _block_size(target)):
            block.copy_((_widen(block) * factor).to(block.dtype))


def _fits_float32(factor: float) -> bool:
    """Tell whether float32 holds a factor to its full 24 bits."""
    return _FLOAT32.tiny <= abs(factor) <= _FLOAT32.max


def _scale_unread_(target: Tensor, factor: Tensor) -> None:
    factor = factor.to(target.device)
    if target.dtype is not torch.float64:
        # Round as for a factor known on the host, so that every path gives the same bits.
        fits = (factor.abs() >= _FLOAT32.tiny) & (factor.abs() <= _FLOAT32.max)
        factor = torch.where(fits, factor.float(), factor)
    # Only a factor with a dimension promotes the product to float64.
    for block in _views.blocks(torch.atleast_1d(target), _block_size(target)):
        block.mul_(factor.reshape(1))


def _nonzeros(magnitudes: Tensor) -> Tensor:
    return torch.where(magnitudes > 0, 1.0, magnitudes).sum()


def _largest(values: Tensor) -> Tensor:
    largest = _scalar(0.0, values)
    for block in _magnitudes(values):
        largest = torch.maximum(largest, block.max())
    return largest


def _smallest(values: Tensor, absent: bool) -> Tensor:
    smallest = _scalar(0.0 if absent else math.inf, values)
    for block in _magnitudes(values):
        smallest = torch.minimum(smallest, block.min())
    return smallest


def _magnitudes(values: Tensor) -> Iterator[Tensor]:
    for block in _wide_blocks(values):
        # The modulus of inf + nanj is inf, which would hide the NaN.
        yield torch.where(block.isnan(), math.nan, block.abs()) if block.is_complex() else block.abs()


def _wide_blocks(values: Tensor) -> Iterator[Tensor]:
    return map(_widen, _views.blocks(_views.in_memory_order(values), _block_size(values)))


def _widen(block: Tensor) -> Tensor:
    # Two steps, since a device without float64 cannot convert on the way out either.
    block = block.resolve_conj().resolve_neg().to(_wide_device(block))
    return block.to(torch.complex128 if block.is_complex() else torch.float64)


def _scalar(value: float, beside: Tensor) -> Tensor:
    return torch.full((), value, dtype=torch.float64, device=_wide_device(beside))


def _wide_device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.device.type in _NO_FLOAT64 else tensor.device


def _block_size(tensor: Tensor) -> int:
    return _CPU_BLOCK if tensor.is_cpu else _DEVICE_BLOCK

"""Sums and scaling in plain torch operations: any device, dtype and layout.

Sums work on a batch: one tensor of any size, read block by block, or small alike tensors that fit one block together.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from truestep._kernels import _views
from truestep._kernels._common import Fold

# Small enough to stay in a CPU's cache. Elsewhere a block has to be large enough to pay for its launches.
_CPU_BLOCK = 1 << 16
_DEVICE_BLOCK = 1 << 22
_NO_FLOAT64 = {"mps"}
_FLOAT32 = torch.finfo(torch.float32)


def batches(tensors: Sequence[Tensor], indices: Iterable[int]) -> Iterator[list[int]]:
    """Group indices into batches, so that small tensors share the fixed cost of each operation."""
    alike = defaultdict(list)
    for index in indices:
        tensor = tensors[index]
        if _views.is_ordinary(tensor) and not tensor._is_zerotensor():
            alike[tensor.device, tensor.dtype, tensor.shape].append(index)
        else:
            yield [index]
    for group in alike.values():
        first = tensors[group[0]]
        size = max(1, _block_size(first) // max(1, first.numel()))
        yield from (group[start : start + size] for start in range(0, len(group), size))


def fold(batch: Sequence[Tensor], fold: Fold) -> Tensor:
    """Return float64 `[2, n]` results."""
    values = _values(batch)
    total = zeros = _full(0.0, batch)
    if fold is Fold.LARGEST:
        return torch.stack([_largest(values), zeros])
    if fold is Fold.MAGNITUDES:
        return torch.stack([sum((rows.sum(1) for rows in _magnitudes(values)), total), zeros])
    if fold is Fold.SQUARES_AND_ZEROS:
        zeros = zeros + batch[0].numel()
    for rows in _rows(values):
        if fold is Fold.SQUARES_AND_ZEROS:
            zeros = zeros - rows.count_nonzero(1)
        total = total + (torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows).square().sum(1)
    return torch.stack([total, zeros])


def norms(batch: Sequence[Tensor], p: float) -> Tensor:
    """Return float64 `[n]` p-norms."""
    values = _values(batch)
    unit = _largest(values) if p > 0 else _smallest(values, absent=values[0].numel() < batch[0].numel())
    if math.isinf(p):
        return unit
    # In this unit the greatest term is 1, so the sum can neither overflow nor vanish.
    total = sum(((rows / unit[:, None]).pow(p).sum(1) for rows in _magnitudes(values)), _full(0.0, batch))
    return torch.where(unit.isfinite() & (unit > 0), unit * total.pow(1 / p), unit)


def scale_(tensor: Tensor, factor: float | Tensor) -> None:
    """Multiply in place by a number, or by a float64 scalar on an accelerator without reading it on the host."""
    if tensor._is_zerotensor():
        return
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return scale_(tensor, factor)
    target = _views.stored(tensor)
    if not target.is_contiguous():
        target = _views.in_memory_order(_views.unexpanded(target))
    if tensor.layout is not torch.strided:
        torch.autograd.graph.increment_version(tensor)
    if not target.is_contiguous() and _views.may_overlap(target):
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


def _values(batch: Sequence[Tensor]) -> Sequence[Tensor]:
    return batch if len(batch) > 1 else [_views.in_memory_order(_views.values(batch[0]))]


def _largest(values: Sequence[Tensor]) -> Tensor:
    largest = _full(0.0, values)
    for rows in _magnitudes(values):
        largest = torch.maximum(largest, rows.amax(1))
    return largest


def _smallest(values: Sequence[Tensor], absent: bool) -> Tensor:
    smallest = _full(0.0 if absent else math.inf, values)
    for rows in _magnitudes(values):
        smallest = torch.minimum(smallest, rows.amin(1))
    return smallest


def _magnitudes(values: Sequence[Tensor]) -> Iterator[Tensor]:
    for rows in _rows(values):
        # The modulus of inf + nanj is inf, which would hide the NaN.
        yield torch.where(rows.isnan(), math.nan, rows.abs()) if rows.is_complex() else rows.abs()


def _rows(values: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield non-empty float64 or complex128 matrices with one row for each tensor."""
    if len(values) == 1:
        for block in _views.blocks(values[0], _block_size(values[0])):
            yield _widen(block).reshape(1, -1)
    elif values[0].numel():
        yield _widen(torch.stack(list(values)).detach()).reshape(len(values), -1)


def _widen(block: Tensor) -> Tensor:
    # Two steps, since a device without float64 cannot convert on the way out either.
    block = block.resolve_conj().resolve_neg().to(_wide_device(block))
    return block.to(torch.complex128 if block.is_complex() else torch.float64)


def _full(value: float, batch: Sequence[Tensor]) -> Tensor:
    return torch.full((len(batch),), value, dtype=torch.float64, device=_wide_device(batch[0]))


def _wide_device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.device.type in _NO_FLOAT64 else tensor.device


def _block_size(tensor: Tensor) -> int:
    return _CPU_BLOCK if tensor.is_cpu else _DEVICE_BLOCK

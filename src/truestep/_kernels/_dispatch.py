"""The operations on lists of tensors. Each tensor goes to the CPU kernel, a GPU kernel or the plain path."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from truestep._kernels import _cpu, _gpu, _plain
from truestep._kernels._common import Fold, Pinned, move, pinned, upload

# The indices of some tensors, and their results along the last dimension.
_Part = tuple[list[int], Tensor]

_NORM_FOLDS = {1.0: Fold.MAGNITUDES, 2.0: Fold.SQUARES, math.inf: Fold.LARGEST}
_WIDE_DTYPES = (torch.float64, torch.complex128)


def squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return each tensor's sum of |x|² as a float64 vector on `device`."""
    return _fold(tensors, Fold.SQUARES, device)[0]


def squares_and_zeros(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `squares` and each tensor's count of zero elements, from one read."""
    results = _fold(tensors, Fold.SQUARES_AND_ZEROS, device)
    return results[0], results[1]


def norms(tensors: Sequence[Tensor], p: float, device: torch.device) -> Tensor:
    """Return each tensor's p-norm (p ≠ 0) as a float64 vector on `device`. An empty one gives 0, or inf for p < 0."""
    if p not in _NORM_FOLDS:
        results = torch.empty(len(tensors), dtype=torch.float64, device=device)
        return _place(results, _run_plain(tensors, range(len(tensors)), lambda batch: _plain.norms(batch, p)))
    results = _fold(tensors, _NORM_FOLDS[p], device)[0]
    if p != 2:
        return results
    # Only the squares of float64 numbers can leave float64's range.
    wide = [index for index, tensor in enumerate(tensors) if tensor.dtype in _WIDE_DTYPES]
    return _place(results.sqrt(), _run_plain(tensors, wide, lambda batch: _plain.norms(batch, p)))


def scale_(tensors: Sequence[Tensor], factor: float | Sequence[float] | Tensor) -> None:
    """Multiply in place by one factor, or by one for each tensor. A factor on an accelerator is not read."""
    if isinstance(factor, Tensor) and factor.shape not in ((), (len(tensors),)):
        raise ValueError(f"expected one factor or {len(tensors)}, got shape {tuple(factor.shape)}")
    if isinstance(factor, Tensor) and not factor.is_cpu:
        return _scale_unread_(pinned(tensors), factor.detach().double().expand(len(tensors)))
    known = factor.tolist() if isinstance(factor, Tensor) else factor
    if not isinstance(known, Sequence):
        if known != 1:
            _scale_known_(pinned(tensors), float(known))
    elif len(known) != len(tensors):
        raise ValueError(f"expected one factor or {len(tensors)}, got {len(known)}")
    elif 1.0 in known:
        changing = [index for index, number in enumerate(known) if number != 1]
        _scale_known_(Pinned(tensors[index] for index in changing), [known[index] for index in changing])
    else:
        _scale_known_(pinned(tensors), known)


def any_wide(tensors: Sequence[Tensor]) -> bool:
    """Tell whether any tensor holds float64 numbers, real or complex."""
    cpu = _cpu_driver(tensors := pinned(tensors))
    found, left = cpu.has_float64(tensors) if cpu else (False, range(len(tensors)))
    return found or any(tensors[index].dtype in _WIDE_DTYPES for index in left)


def surely_apart(tensors: Sequence[Tensor]) -> bool:
    """Tell whether no two tensors overlap, where that is quick to find out. True is certain."""
    cpu = _cpu_driver(tensors := pinned(tensors))
    return bool(cpu and cpu.are_apart(tensors))


def _fold(tensors: Sequence[Tensor], fold: Fold, device: torch.device) -> Tensor:
    tensors = pinned(tensors)
    if cpu := _cpu_driver(tensors):
        on_host, left = cpu.fold(tensors, fold)
        results = move(on_host, device)
        if not left:
            return results
    else:
        results, left = torch.empty(2, len(tensors), dtype=torch.float64, device=device), range(len(tensors))
    launches, left = _gpu.assign(tensors, left, fold)
    parts = [(indices, gpu.fold(group, fold)) for gpu, indices, group in launches]
    return _place(results, parts + _run_plain(tensors, left, lambda batch: _plain.fold(batch, fold)))


def _scale_known_(tensors: Pinned, factor: float | Sequence[float]) -> None:
    cpu = _cpu_driver(tensors)
    left = cpu.scale_(tensors, factor) if cpu else range(len(tensors))
    if not left:
        return
    factors = factor if isinstance(factor, Sequence) else [factor] * len(tensors)
    launches, left = _gpu.assign(tensors, left, None)
    for gpu, indices, group in launches:
        gpu.scale_(group, upload([factors[index] for index in indices], torch.float64, group[0].device))
    # Not `_foreach_mul_`, whose 16-bit results on the CPU differ from those of `mul_` and of the kernels.
    for index in left:
        _plain.scale_(tensors[index], factors[index])


def _scale_unread_(tensors: Pinned, factors: Tensor) -> None:
    launches, left = _gpu.assign(tensors, range(len(tensors)), None)
    for gpu, indices, group in launches:
        gpu.scale_(group, _select(factors, indices).to(group[0].device))
    # Gradients that were offloaded to the host cannot be scaled without waiting, so wait once for all of them.
    on_host = [index for index in left if tensors[index].is_cpu]
    if on_host:
        scale_([tensors[index] for index in on_host], _select(factors, on_host).cpu())
    for index in left:
        if not tensors[index].is_cpu:
            _plain.scale_(tensors[index], factors[index])


def _cpu_driver(tensors: Pinned) -> ModuleType | None:
    """Load Numba only for a job that has a use for it."""
    return _cpu.load() if tensors.any_on_cpu else None


def _select(factors: Tensor, indices: list[int]) -> Tensor:
    if factors.stride(0) == 0 or len(indices) == len(factors):
        return factors[: len(indices)]
    return factors[upload(indices, torch.int64, factors.device)]


def _run_plain(
    tensors: Sequence[Tensor], indices: Iterable[int], reduce: Callable[[list[Tensor]], Tensor]
) -> list[_Part]:
    """Reduce batch by batch, and join the results by device so that each device's cross over in one copy."""
    groups: dict[torch.device, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
    for batch in _plain.batches(tensors, indices):
        result = reduce([tensors[index] for index in batch])
        order, results = groups[result.device]
        order.extend(batch)
        results.append(result)
    return [(order, torch.cat(results, dim=-1)) for order, results in groups.values()]


def _place(results: Tensor, parts: list[_Part]) -> Tensor:
    for indices, part in parts:
        if indices == list(range(results.size(-1))):
            return move(part, results.device)
        results.index_copy_(-1, upload(indices, torch.int64, results.device), move(part, results.device))
    return results

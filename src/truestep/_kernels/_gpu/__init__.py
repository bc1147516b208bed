"""The GPU kernels. Triton is optional, so nothing under this package is imported before `load`."""

import functools
import importlib
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from truestep._kernels import _views
from truestep._kernels._common import Fold, Pinned

_DEVICE_TYPE = "cuda"
_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16}


def assign(
    tensors: Pinned, indices: Sequence[int], fold: Fold | None
) -> tuple[list[tuple[ModuleType, list[int], list[Tensor]]], list[int]]:
    """Return a driver, indices and tensors for each launch, and those of `indices` left over. No fold means scaling.

    `indices` must include every tensor on a GPU.
    """
    if tensors.groups is None:
        tensors.groups = _groups(tensors)
    launches = []
    for (device, dtype), (taken, group) in tensors.groups.items():
        if not _is_capturing() and (driver := load(device, dtype, fold)):
            launches.append((driver, taken, group))
    if sum(len(taken) for _, taken, _ in launches) == len(indices):
        return launches, []
    return launches, sorted(set(indices).difference(*(taken for _, taken, _ in launches)))


def _groups(tensors: Pinned) -> dict[tuple[torch.device, torch.dtype], tuple[list[int], Pinned]]:
    """The tensors that a kernel can take, with their indices."""
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    groups = {}
    for (device, dtype), indices in alike.items():
        fits = device.type == _DEVICE_TYPE and dtype in _DTYPES
        if fits and (taken := [index for index in indices if _views.is_addressable(tensors[index])]):
            groups[device, dtype] = taken, Pinned(tensors[index] for index in taken)
    return groups


@functools.cache
def load(device: torch.device, dtype: torch.dtype, fold: Fold | None) -> ModuleType | None:
    """Return the `_driver` module once this kernel has passed its check, or None where the plain path has to serve."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        driver = importlib.import_module("truestep._kernels._gpu._driver")
        driver.check(device, dtype, fold)
    except torch.OutOfMemoryError:
        # This says nothing about the kernel, and must not be remembered.
        raise
    except Exception as error:
        warnings.warn(
            f"truestep's Triton kernel for {'scaling' if fold is None else 'sums'} of {dtype} failed its check on "
            f"{device}, so slower torch operations are used: {error!r}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return driver


def _is_capturing() -> bool:
    """A captured graph would upload the table again on replay, from a buffer that is long gone."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

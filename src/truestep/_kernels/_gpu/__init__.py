"""The GPU kernels. Triton is optional, so nothing under this package is imported before `load`."""

import functools
import importlib
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from truestep._kernels import _views
from truestep._kernels._fold import Fold

_DEVICE_TYPE = "cuda"
_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16}


def assign(
    tensors: Sequence[Tensor], indices: Iterable[int], fold: Fold | None
) -> tuple[list[tuple[ModuleType, list[int]]], list[int]]:
    """Group indices by device and dtype, each group with its driver, and list those left. No fold means scaling."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index in indices:
        tensor = tensors[index]
        groups[tensor.device, tensor.dtype].append(index)
    launches = []
    others: list[int] = []
    for (device, dtype), group in groups.items():
        driver = load(device, dtype, fold) if _can_launch(device, dtype) else None
        taken: list[int] = []
        for index in group:
            (taken if driver and _views.is_addressable(tensors[index]) else others).append(index)
        if driver and taken:
            launches.append((driver, taken))
    return launches, others


@functools.cache
def load(device: torch.device, dtype: torch.dtype, fold: Fold | None) -> ModuleType | None:
    """Return the `_driver` module once this kernel has passed its check, or None where the plain path has to serve."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        importlib.import_module("truestep._kernels._gpu._check").check(device, dtype, fold)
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
    return importlib.import_module("truestep._kernels._gpu._driver")


def _can_launch(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != _DEVICE_TYPE or dtype not in _DTYPES:
        return False
    # A captured graph would upload the table again on replay, from a buffer that is long gone.
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

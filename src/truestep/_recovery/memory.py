"""Telling that memory ran out or is about to, and getting it back."""

from __future__ import annotations

import gc
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truestep._torch import dtensor

_MESSAGES = re.compile(
    "|".join(
        (
            "can't allocate memory|DefaultCPUAllocator: not enough memory|bad_alloc|Cannot allocate memory",
            "(CUDA|HIP|XPU|MPS backend)( error:| driver error:)? out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
            r"(Cuda|HIP) failure (2 )?'out of memory'|Failed to CUDA (host )?c?alloc",
            r"Triton Error \[(CUDA|HIP)\]:.* out of memory",
            r"(CU|HIP)[A-Z]+_(STATUS_)?(ALLOC_FAILED|INTERNAL_ERROR_\w+_ALLOCATION_FAILED)",
            "miopenStatusAllocFailed|rocblas_status_memory_error",
            "(UR_RESULT|ZE_RESULT|PI)_ERROR_OUT_OF_(DEVICE_MEMORY|HOST_MEMORY|RESOURCES)",
            # These have other causes too. Such a one persists down to one row, and is then raised with its own words.
            # torch drops each of cuDNN's algorithms whose workspace does not fit, and reports only that none is left.
            "unable to find an engine to execute this computation|Unable to find a valid cuDNN algorithm",
            # A library allocates its handle, outside torch's cache, when each thread first uses it.
            "(CUBLAS|CUDNN|CUSPARSE|CUSOLVER|HIPBLAS)_STATUS_NOT_INITIALIZED",
            "INTERNAL_ERROR, when calling `cusolverDnCreate",
        )
    )
)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps."""
    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            inner = current.__cause__ or (None if current.__suppress_context__ else current.__context__)
            pending += filter(None, [inner, *getattr(current, "exceptions", ())])


def is_out_of_memory(error: BaseException, ignoring: BaseException | None = None) -> bool:
    """`ignoring` is the exception that the caller was handling when the attempt began, which Python chains on."""
    outer = set() if ignoring is None else set(map(id, _chain(ignoring)))
    return isinstance(error, Exception) and any(
        isinstance(link, torch.OutOfMemoryError | MemoryError)
        or (isinstance(link, RuntimeError | OSError) and _MESSAGES.search(str(link)) is not None)
        for link in _chain(error)
        if id(link) not in outer
    )


def let_go(error: BaseException) -> None:
    """Free the activations that the error's traceback refers to. Where it was raised can still be printed."""
    for link in _chain(error):
        traceback.clear_frames(link.__traceback__)
        if sys.version_info >= (3, 11) and link.__traceback__ is not None:
            # A cleared frame still has its function, and the closure of a module's call has the module's inputs.
            link.add_note("Raised at (most recent call last):\n" + "".join(traceback.format_tb(link.__traceback__)))
            link.__traceback__ = None


def collect() -> None:
    # A backward that failed on the CPU leaves its queued tasks, and their tensors, until another backward runs.
    with torch.inference_mode(False), torch.enable_grad():
        (torch.ones((), device="cpu", requires_grad=True) * 1).backward()
    gc.collect()


def allocator_retries(device: torch.device) -> int:
    """How often CUDA's allocator has had to empty its cache. That waits for the device, so it is slow but no error."""
    return int(_statistics(device).get("num_alloc_retries", 0))


def peak_memory(device: torch.device) -> int | None:
    """The most bytes that tensors have held on the device since the program last reset torch's peak, if it is known."""
    peak = _statistics(device).get("allocated_bytes", {}).get("all", {}).get("peak")
    return None if peak is None else int(peak)


def _statistics(device: torch.device) -> dict[str, Any]:
    """The allocator's own counters, which the host keeps. The CPU's has none."""
    if device.type not in ("cuda", "xpu"):
        return {}
    try:
        return dict(torch.get_device_module(device).memory_stats_as_nested_dict(device))
    except RuntimeError:  # Nor has a pluggable allocator, such as RMM's.
        return {}


def reserve_optimizer_state(optimizers: Sequence[torch.optim.Optimizer], wide: set[int]) -> list[torch.Tensor]:
    """Blocks as large as the state that the optimizers have yet to allocate. `wide` has those with fp32 masters.

    Held during the first attempts, they make the first size found one that still fits at the second step.
    """
    sizes: dict[torch.device, int] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups if not any(optimizer.state.values()) else ():
            tensors = _state_tensors(type(optimizer), group)
            for param in (param for param in group["params"] if param.requires_grad) if tensors else ():
                values = dtensor.local(param)
                size = tensors * values.numel() * (4 if id(param) in wide else values.element_size())
                sizes[values.device] = sizes.get(values.device, 0) + size
    return [torch.empty(size, dtype=torch.uint8, device=device) for device, size in sizes.items()]


def _state_tensors(kind: type, group: dict[str, object]) -> int:
    """How many tensors of a parameter's size it keeps. 0 where unknown: too high a guess would fail a run that fits."""
    optim = torch.optim
    if kind in (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop):
        return 2 + bool(group.get("amsgrad"))
    if kind is optim.RMSprop:
        return 1 + bool(group["momentum"]) + bool(group["centered"])
    return int(kind in (optim.ASGD, optim.Muon) or (kind is optim.SGD and bool(group["momentum"])))

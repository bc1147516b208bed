"""Recognising that memory ran out, failing for real, and not leaking."""

import ctypes
import gc
import platform
import re
import resource
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from recovery_trials import Strike, Trial
from torch import nn
from torch.distributed.fsdp import fully_shard

from harness import layouts
from harness.model import Block, Net
from harness.ranks import run
from truestep import Step, Sum
from truestep._comm import c10d
from truestep._recovery.memory import allocator_retries, is_out_of_memory, peak_memory, reserve_optimizer_state

NEEDS_GLIBC = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")
MIB = 2**20


def the_cpu_allocators_own():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


def wrapped(inner, outer, explicitly=True):
    setattr(outer, "__cause__" if explicitly else "__context__", inner)
    return outer


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("whatever it says"),
        MemoryError(),
        OSError(12, "Cannot allocate memory"),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("GET was unable to find an engine to execute this computation"),
        RuntimeError("FIND was unable to find an engine to execute this computation after trying 2 plans."),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory"),
        RuntimeError("Triton Error [HIP]: Code: 2, Message: out of memory"),
        RuntimeError("miopenStatusAllocFailed"),
        RuntimeError("Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
        RuntimeError("level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
        RuntimeError(
            "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 6 bytes"
        ),
        RuntimeError("std::bad_alloc"),
        the_cpu_allocators_own(),
    ],
    ids=lambda error: repr(error)[:50],
)
def test_it_is_recognised_also_when_wrapped(error):
    assert is_out_of_memory(error)
    assert is_out_of_memory(wrapped(wrapped(error, ValueError("in a layer")), RuntimeError("in stage 1")))
    assert is_out_of_memory(wrapped(error, KeyError("while cleaning up"), explicitly=False))
    assert not is_out_of_memory(wrapped(error, KeyboardInterrupt(), explicitly=False))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"),
        RuntimeError("Triton Error [HIP]: Code: 1, Message: invalid argument"),
        RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"),
        ValueError("no label for the row 'CUDA out of memory'"),
    ],
    ids=repr,
)
def test_other_errors_are_not(error):
    assert not is_out_of_memory(wrapped(wrapped(error, RuntimeError()), error))


def test_a_failure_that_the_caller_is_handling_is_not_the_steps():
    model, calls = nn.Linear(1, 1), []
    step = Step(model, torch.optim.SGD(model.parameters()))
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        with pytest.raises(ZeroDivisionError):
            step(lambda rows: calls.append(rows) or 1 / 0, torch.ones(4, 1))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "kind",
    [
        *(torch.optim.SGD, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam),
        *(torch.optim.Adadelta, torch.optim.Rprop, torch.optim.ASGD, torch.optim.Muon),
        partial(torch.optim.SGD, momentum=0.9),
        partial(torch.optim.Adam, amsgrad=True),
        partial(torch.optim.RMSprop, momentum=0.9, centered=True),
    ],
)
def test_the_room_left_is_the_state_that_the_first_step_allocates(kind):
    weight = nn.Parameter(torch.ones(4, 5))
    weight.grad, optimizer = torch.ones(4, 5), kind([weight])
    reserved = sum(block.nbytes for block in reserve_optimizer_state([optimizer], set()))
    optimizer.step()
    assert reserved == sum(t.nbytes for t in optimizer.state[weight].values() if torch.is_tensor(t) and t.ndim)
    assert not reserve_optimizer_state([optimizer], set())


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def limit_memory(more):
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD, so that a freed tensor goes back to the system.
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + more, resource.RLIM_INFINITY))


class Hungry(Block):
    """Holds 16 MiB for each row until its backward."""

    def forward(self, x):
        output = super().forward(x)
        ballast = torch.empty(len(x), 16 * MIB, dtype=torch.uint8)
        output.register_hook(lambda grad, ballast=ballast: None)
        return output


def under_a_limit():
    trial = Trial(layouts.fsdp, lambda: Net(block=Hungry).double())
    trial.oracle = type(trial.oracle)(Net(), clip=trial.oracle.clip)
    trial.follow(rows=1, size=None)
    if dist.get_rank() == 1:
        limit_memory(int(2.6 * 4 * 16 * MIB))
    report = trial.follow(rows=8, size=None)
    assert (report.retries, report.microbatch) == (2, 2)
    trial.check_weights()


@NEEDS_GLIBC
def test_a_real_allocation_failure():
    run(2, under_a_limit)


def leaving_room():
    """Two rows fit beside the weights and gradients, but not beside Adam's state as well."""
    warm, model = nn.Linear(1, 1), nn.Linear(2048, 2048, bias=False)
    Step(warm, torch.optim.Adam(warm.parameters(), fused=True))(lambda x: Sum(warm(x).sum()), torch.ones(1, 1))
    step = Step(model, torch.optim.Adam(model.parameters(), fused=True))
    model(torch.ones(2, 2048)).sum().backward()
    model.zero_grad()

    def loss_fn(rows):
        torch.empty(len(rows), 128 * MIB, dtype=torch.uint8)
        return Sum(model(rows).sum())

    limit_memory((2 * 128 + 20) * MIB)
    reports = [step(loss_fn, torch.ones(2, 2048)) for _ in range(2)]
    assert [(report.retries, report.microbatch) for report in reports] == [(1, 1), (0, 1)]


@NEEDS_GLIBC
def test_the_first_size_found_still_fits_with_the_optimizers_state():
    run(1, leaving_room)


def again_and_again():
    model = nn.Sequential(nn.Linear(256, 256))
    fully_shard(model, mesh=layouts.mesh_of(a=2))
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0))
    fresh, marks = step.state_dict(), []
    ctypes.CDLL(None).mallopt(-3, 2**16)
    for index in range(220):
        step.load_state_dict(fresh)
        with Strike(model[0], ("backward", "after forward")[index // 2 % 2], [index % 2]):
            assert step(lambda rows: Sum(model(rows).sum()), torch.ones(2, 64, 256)).retries == 1
        if index in (19, 219):
            dist.barrier()
            gc.collect()
            marks.append((status("VmRSS"), len(gc.get_objects()), c10d.world_store().num_keys()))
            dist.barrier()
    memory, objects, keys = (after - before for before, after in zip(*marks, strict=True))
    # One activation kept for each recovery would be 25 MiB, and one object 200.
    assert memory < 4 * MIB
    assert objects < 100
    assert keys == 0


@pytest.mark.slow
@NEEDS_GLIBC
def test_200_recoveries_leave_nothing_behind():
    run(2, again_and_again, timeout=600)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"num_alloc_retries": 3, "allocated_bytes": {"all": {"current": 5, "peak": 7}}}, (3, 7)),
        ({}, (0, None)),
        (RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats."), (0, None)),
    ],
)
def test_statistics_are_read_where_the_allocator_has_them(answer, expected):
    gpu = torch.device("cuda", 0)
    with mock.patch.object(torch.cuda, "memory_stats_as_nested_dict", side_effect=[answer] * 2):
        assert (allocator_retries(gpu), peak_memory(gpu)) == expected
    assert (allocator_retries(c10d.CPU), peak_memory(c10d.CPU)) == (0, None)

"""Under a real cap on memory, a row trains whose saved tensors are three times the room that is left."""

import ctypes
import platform
import resource

import psutil
import pytest
import torch
from torch import nn

from harness.device import DEVICE, ON_GPU
from harness.ranks import run
from truestep import Mean, Step

ROOM, WIDTH, LAYERS = 48 * 2**20, 16, 48
# Each layer saves one tensor of the row's size.
LENGTH = 3 * ROOM // (LAYERS * WIDTH * 4)


def leave_only(room):
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
    else:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY))


def train(capped, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).to(DEVICE)
    step, row = (
        Step(model, torch.optim.SGD(model.parameters(), lr=0.1), **options),
        torch.randn(1, LENGTH, WIDTH).to(DEVICE),
    )

    def loss_fn(x):
        return Mean(model(x).square().sum(), x.shape[1])

    step(loss_fn, row[:, :8])
    if capped:
        leave_only(ROOM)
    return [step(loss_fn, row) for _ in range(2)], model.state_dict()


def under_a_cap():
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD, so that a freed tensor goes back to the system.
    _, wanted = train(capped=False)
    reports, weights = train(capped=True)
    assert [report.retries for report in reports] == [1, 0]
    assert all(report.spilled > 2.8 * ROOM for report in reports)
    assert (reports[1].peak_memory is not None) == ON_GPU
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0)
    with pytest.raises(torch.OutOfMemoryError, match="even at one row"):
        train(capped=True, spill=False)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")
def test_a_row_three_times_as_large_as_the_room():
    run(1, under_a_cap)

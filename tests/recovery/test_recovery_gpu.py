"""Recovery from the CUDA allocator's own failures, and more of the sweep than the CPU has time for."""

import copy

import pytest
import torch
import torch.distributed as dist
from recovery_sweep import SWEPT, cases
from recovery_trials import Strike, Trial

from harness import layouts
from harness.device import BACKEND, ON_GPU
from harness.model import Block, Net
from harness.ranks import run
from truestep import Step, Sum

MIB = 2**20
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and `make test-gpu`")


class Hungry(Block):
    """On a GPU, holds 64 MiB for each row until its backward."""

    def forward(self, x):
        output = super().forward(x)
        ballast = x.new_empty(len(x), 64 * MIB * x.is_cuda, dtype=torch.uint8)
        output.register_hook(lambda grad, ballast=ballast: None)
        return output


def under_a_cap(layout):
    trial = Trial(layouts.LAYOUTS[layout][1], lambda: Net(tied=True, block=Hungry).double())
    trial.follow(rows=1, size=None)
    torch.cuda.empty_cache()
    if dist.get_rank() == dist.get_world_size() - 1:
        allowed = torch.cuda.memory_reserved() + 2.6 * 4 * 64 * MIB
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    report = trial.follow(rows=8, size=None)
    assert (report.retries, report.microbatch) == (2, 2)
    trial.check_weights()


@needs_gpu
@pytest.mark.parametrize(
    ("layout", "backend"), [*((layout, None) for layout in ("one process", "ddp", "fsdp", "hsdp")), ("ddp", "gloo")]
)
def test_a_real_failure_of_the_allocator(layout, backend):
    run(layouts.LAYOUTS[layout][0], under_a_cap, layout, backend=backend or BACKEND)


def injected(key):
    chosen = cases(*key)[::7]
    trial = Trial(SWEPT[key])
    for part, phase, rank in chosen:
        with Strike(trial.part(part), phase, [rank]):
            assert trial.follow().retries == 1
    trial.check_weights()


@pytest.mark.parametrize("key", [pytest.param(key, marks=[] if ON_GPU else pytest.mark.slow) for key in SWEPT], ids=str)
def test_every_layout_recovers_again_and_again(key):
    run(key[0], injected, key, reuse=True)


@needs_gpu
def test_dropout_on_the_gpu_is_drawn_again_from_the_same_state():
    first = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 1)).cuda()
    second = copy.deepcopy(first)
    for model, microbatch, failing in ((first, "auto", [0]), (second, 2, [])):
        torch.manual_seed(0)
        step = Step(model, torch.optim.SGD(model.parameters()), microbatch=microbatch)
        with Strike(model, "backward", failing):
            step(lambda rows, model=model: Sum(model(rows).sum()), torch.ones(4, 64, device="cuda"))
    assert torch.equal(first[1].weight, second[1].weight)

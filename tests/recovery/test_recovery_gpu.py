"""Recovery from the CUDA allocator's own failures, on one GPU and over NCCL."""

import copy

import pytest
import torch
import torch.distributed as dist
from recovery_sweep import SWEPT, cases
from recovery_trials import Strike, Trial
from torch.distributed.device_mesh import init_device_mesh

from harness import layouts
from harness.model import Block, Net
from harness.ranks import run
from truestep import Step, Sum

MIB = 2**20


def needs(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")


class Hungry(Block):
    """On a GPU, holds 64 MiB for each row until its backward."""

    def forward(self, x):
        output = super().forward(x)
        ballast = x.new_empty(len(x), 64 * MIB * x.is_cuda, dtype=torch.uint8)
        output.register_hook(lambda grad, ballast=ballast: None)
        return output


def on_gpu(lay_out, block=Block):
    layouts.mesh_of = lambda **sizes: init_device_mesh("cuda", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    trial = Trial(lambda net: lay_out(net.cuda()), lambda: Net(tied=True, block=block).double())
    share = trial.setup.share
    trial.setup.share = lambda batch: {name: tensor.cuda() for name, tensor in share(batch).items()}
    return trial


def under_a_cap(layout):
    trial = on_gpu(layouts.LAYOUTS[layout][1], Hungry)
    trial.follow(rows=1, size=None)
    torch.cuda.empty_cache()
    if dist.get_rank() == dist.get_world_size() - 1:
        allowed = torch.cuda.memory_reserved() + 2.6 * 4 * 64 * MIB
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    report = trial.follow(rows=8, size=None)
    assert (report.retries, report.microbatch) == (2, 2)
    trial.check_weights()


@pytest.mark.parametrize(
    ("world", "backend", "layout"),
    [
        pytest.param(1, "nccl", "one process", marks=needs(1)),
        pytest.param(2, "gloo", "ddp", marks=needs(1)),
        pytest.param(2, "nccl", "ddp", marks=needs(2)),
        pytest.param(2, "nccl", "fsdp", marks=needs(2)),
        pytest.param(4, "nccl", "hsdp", marks=needs(4)),
    ],
)
def test_a_real_failure_of_the_allocator(world, backend, layout):
    run(world, under_a_cap, layout, backend=backend)


def injected(key):
    chosen = cases(*key)[::7]
    trial = on_gpu(SWEPT[key])
    for part, phase, rank in chosen:
        with Strike(trial.part(part), phase, [rank]):
            assert trial.follow().retries == 1
    trial.check_weights()


@pytest.mark.parametrize("key", [pytest.param(key, marks=needs(key[0])) for key in SWEPT], ids=str)
def test_every_layout_recovers_over_nccl(key):
    run(key[0], injected, key, backend="nccl")


@needs(1)
def test_dropout_on_the_gpu_is_drawn_again_from_the_same_state():
    first = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 1)).cuda()
    second = copy.deepcopy(first)
    for model, microbatch, failing in ((first, "auto", [0]), (second, 2, [])):
        torch.manual_seed(0)
        step = Step(model, torch.optim.SGD(model.parameters()), microbatch=microbatch)
        with Strike(model, "backward", failing):
            step(lambda rows, model=model: Sum(model(rows).sum()), torch.ones(4, 64, device="cuda"))
    assert torch.equal(first[1].weight, second[1].weight)

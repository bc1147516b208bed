"""How often the host waits for a real GPU."""

import contextlib
import warnings

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from harness.device import BACKEND, ON_GPU
from harness.model import Net, loss_of, make_batch
from harness.ranks import run
from truestep import Layout, Step, clip_grad_norm_, grad_norm

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and `make test-gpu`")


@contextlib.contextmanager
def syncs(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_clip(dtype, limit, sharded=False):
    model = Net().to(dtype)
    layout = Layout(fully_shard(model)) if sharded else None
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    # The first calls compile and check the kernels, and check the copies.
    for _ in range(2):
        clip_grad_norm_(model, 1e9, layout=layout)
    before = grad_norm(model, layout=layout).item()
    with syncs("error"):
        norm = clip_grad_norm_(model, limit, layout=layout)
    assert norm.item() == before
    assert grad_norm(model, layout=layout).item() == pytest.approx(min(before, limit), rel=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("limit", [1.0, 1e9])
def test_the_clip_never_waits(dtype, limit):
    check_clip(dtype, limit)


@pytest.mark.skipif(BACKEND != "nccl", reason="needs NCCL")
def test_the_clip_never_waits_under_fsdp():
    run(2, check_clip, torch.float32, 1.0, sharded=True)


def test_a_step_waits_once():
    model, batch = Net(), make_batch(8)
    step = Step(model, torch.optim.AdamW(model.parameters(), fused=True), microbatch=2, clip=0.1)

    def loss_fn(microbatch):
        return loss_of(model(microbatch["tokens"]), microbatch)

    for _ in range(4):
        step(loss_fn, batch)
    with syncs("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert step(loss_fn, batch).applied
    assert sum("synchronizing CUDA operation" in str(warning.message) for warning in caught) == 1

"""What crosses the wire, and what it is summed in."""

import itertools

import pytest
import torch
import torch.distributed as dist
from precision_cases import BF16, FP16, FP32, Dot, descent, error, exact_weights, on_the_wire, summed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE
from harness.layouts import mesh_of
from harness.ranks import run
from truestep import Layout, Step
from truestep._comm.wire import add_up

SIZE = 37
KINDS = ("unwrapped", "ddp", "fsdp", "hsdp")


def laid_out(kind, net, meshes, **options):
    if kind in meshes:
        fully_shard(net, mesh=meshes[kind])
    model = DistributedDataParallel(net) if kind == "ddp" else net
    layout = Layout(model, data=dist.group.WORLD) if kind == "unwrapped" else None
    return model, Step(model, descent(model), layout=layout, microbatch=1, **options)


def take(step, model, rows, own_loop):
    if not own_loop:
        return step(summed(model), rows)
    for row in rows.split(1):
        step.scale(model(row)).backward()
    return step.apply(count=0.25)


def with_each_wire():
    meshes = {"fsdp": mesh_of(a=4), "hsdp": mesh_of(a=2, b=2)}
    rows = torch.randn(4, 3, SIZE)
    # weights, grad_dtype, reduce_dtype, what is sent, the error allowed
    cases = [
        (BF16, FP32, None, FP32, 2e-7),
        (BF16, None, None, BF16, 1e-2),
        (BF16, None, FP32, FP32, 1e-2),
        (BF16, FP32, BF16, BF16, 4e-3),
        (FP32, None, BF16, BF16, 4e-3),
        (FP32, None, FP16, FP16, 5e-4),
    ]
    for kind, (dtype, grad_dtype, wire, sent, allowed), own_loop in itertools.product(KINDS, cases, (False, True)):
        print(kind, dtype, grad_dtype, wire, own_loop)
        net = Dot(SIZE, dtype)
        model, step = laid_out(kind, net, meshes, grad_dtype=grad_dtype, reduce_dtype=wire)
        with on_the_wire() as calls:
            take(step, model, rows[dist.get_rank()], own_loop)
        sums = {dtype for op, dtype in calls if "reduce" in op or "alltoall" in op}
        # DDP's own reducer, which serves where nothing else is asked for, runs out of sight.
        assert sums == {sent} or (kind == "ddp" and own_loop and not grad_dtype and not wire)
        assert kind in meshes or {dtype for op, dtype in calls if "gather" in op} <= {sent}
        assert error(exact_weights(step, net)["weight"], -rows.double().sum((0, 1))) < allowed
        step.close()

    for kind in KINDS:
        # Added in bf16, 256 + 1 is 256. The terms and both sums are exact in bf16.
        net = Dot(SIZE, FP32)
        model, step = laid_out(kind, net, meshes, reduce_dtype=BF16)
        step(summed(model), torch.full((1, SIZE), [256.0, 1.0, 1.0, 0.0][dist.get_rank()]))
        # Under HSDP the shards' sum of 257 crosses the wire again.
        assert exact_weights(step, net)["weight"].tolist() == [-256 if kind == "hsdp" else -258] * SIZE

    for kind, wire in itertools.product(meshes, (None, BF16)):
        net = Dot(SIZE, FP32)
        model, step = laid_out(kind, net, meshes, reduce_dtype=wire)
        model.set_gradient_divide_factor(8)
        model.set_force_sum_reduction_for_comms(True)
        step.scale(model(torch.ones(1, SIZE))).backward()
        step.apply()
        assert exact_weights(step, net)["weight"].tolist() == [-0.5] * SIZE


@pytest.mark.slow
def test_the_wire_has_the_dtype_asked_for():
    run(4, with_each_wire)


@pytest.mark.parametrize(("ranks", "length"), [(1, 5), (2, 0), (2, 1000), (3, 100_003), (5000, 70)])
@pytest.mark.parametrize(("sent", "kept"), [(BF16, BF16), (FP16, FP16), (BF16, FP32)])
def test_the_slices_are_added_with_one_rounding(ranks, length, sent, kept):
    # Whole numbers, whose sum is exact in fp32.
    slices = torch.randint(-256, 256, (ranks, length), generator=torch.Generator().manual_seed(0))
    total = add_up(slices.flatten().to(DEVICE, sent), ranks, torch.empty(length, dtype=kept, device=DEVICE))
    assert torch.equal(total.cpu(), slices.sum(0).to(kept))


def wide_backward_compiled():
    meshes = {"fsdp": mesh_of(a=2)}
    for kind, (grad_dtype, sent) in itertools.product(("ddp", "fsdp"), ((FP32, FP32), (None, BF16))):
        net = Dot(SIZE, BF16)
        net.forward = torch.compile(net.forward, backend="aot_eager", fullgraph=True)
        model, step = laid_out(kind, net, meshes, grad_dtype=grad_dtype)
        step(summed(model), torch.zeros(1, SIZE))
        # A dispatch mode would turn the compiler off, so here the spy is on the collectives themselves.
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            for name in {"all_reduce", "reduce_scatter_tensor", "reduce_scatter_single"} & set(dir(dist)):

                def spy(*args, call=getattr(dist, name), seen=seen, **kwargs):  # noqa: B008
                    seen.extend(arg.dtype for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
                    return call(*args, **kwargs)

                patch.setattr(dist, name, spy)
            step(summed(model), torch.tensor([[256.0], [1.0], [1.0]]).repeat(1, SIZE))
        assert {dtype for dtype in seen if dtype in (BF16, FP32)} == {sent}
        assert exact_weights(step, net)["weight"].tolist() == [-516 if grad_dtype else -512] * SIZE


@pytest.mark.slow
def test_a_compiled_backward_that_returns_fp32_for_a_bf16_weight():
    run(2, wide_backward_compiled, timeout=300)

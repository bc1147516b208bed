"""The norm and the clip over meshes, placements and plain copies."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from harness import spies
from harness.layouts import LAYOUTS, build, mesh_of
from harness.model import Net, make_batch, summed_loss
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Layout, LayoutError, StepError, clip_grad_norm_, grad_norm


def placed(values, mesh=None, *placements):
    """A parameter whose whole gradient is `values`."""
    grad = torch.as_tensor(values, dtype=torch.float32).clone()
    grad = grad if mesh is None else distribute_tensor(grad, mesh, placements, src_data_rank=None)
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    return param


def whole(param):
    return (param.grad.full_tensor() if isinstance(param.grad, DTensor) else param.grad).flatten().tolist()


def mixed_meshes():
    mesh = mesh_of(a=2, b=2)
    for p, expected in ((2, 13), (1, 19), (math.inf, 12), (3, (27 + 64 + 1728) ** (1 / 3))):
        params = [placed([3, 0, 0], mesh, Shard(0), Shard(0)), placed([0, -4], mesh["b"], Shard(0)), placed([12])]
        norm = clip_grad_norm_(params, expected / 2, p)
        assert (type(norm), norm.dtype) == (torch.Tensor, torch.float32)
        assert norm.item() == pytest.approx(expected, rel=2**-23)
        assert [value for param in params for value in whole(param)] == pytest.approx([1.5, 0, 0, 0, -2, 6])


def hybrid_copies_count_once():
    param = placed([3, 4], mesh_of(a=2, b=2), Replicate(), Shard(0))
    assert clip_grad_norm_(param, 1.0) == 5
    assert param.grad.to_local().item() == pytest.approx([0.6, 0.8][dist.get_rank() % 2])


def partial_gradients():
    mesh = mesh_of(a=2, b=2)
    for placements in ([Replicate(), Replicate()], [Shard(0), Replicate()]):
        param = placed([0, 0], mesh, *placements)
        part = torch.tensor([3.0, 4.0]) * [1.0, -2.0, 0.5, 1.5][dist.get_rank()]
        param.grad = DTensor.from_local(part, mesh, [Partial(), Partial()])
        assert clip_grad_norm_(param, 1.0) == 5
        assert whole(param) == pytest.approx([0.6, 0.8])


def a_mesh_that_leaves_ranks_out():
    mesh = DeviceMesh("cpu", [0, 2])
    assert grad_norm([placed([3, 4], mesh, Shard(0)), placed([12])]) == 13
    assert grad_norm([placed([3, 4], mesh, Replicate()), placed([12])]) == 13


def a_nan_on_one_copy_reaches_everyone():
    for p in (2, 1, math.inf):
        params = [placed([math.nan if dist.get_rank() == 3 else 3]), placed([4])]
        assert clip_grad_norm_(params, 1.0, p).isnan()
        assert params[1].grad == 4


@pytest.mark.parametrize(
    "case",
    [
        mixed_meshes,
        hybrid_copies_count_once,
        partial_gradients,
        a_mesh_that_leaves_ranks_out,
        a_nan_on_one_copy_reaches_everyone,
    ],
)
def test_on_four_ranks(case):
    run(4, case)


def a_rank_has_nothing():
    mesh, first = mesh_of(a=2), dist.get_rank() == 0
    empty_shard, no_gradient = placed([[3, 4]], mesh, Shard(0)), placed([3, 4, 0, 0], mesh, Shard(0))
    if not first:
        no_gradient.grad = None
    for params in ([empty_shard], [no_gradient], [no_gradient] * first):
        assert [grad_norm(params, p).item() for p in (2, 1, math.inf)] == [5, 7, 4]
    stage = nn.ParameterList([placed([3, 4]).double()] * first)
    for param in stage:
        param.grad = torch.tensor([3.0, 4.0], dtype=torch.float64)
    norm = grad_norm(stage, layout=Layout(stage, stages=dist.group.WORLD))
    assert (norm.item(), norm.dtype) == (5, torch.float64)


def one_collective_a_call():
    mesh = mesh_of(a=2)
    model = nn.ParameterList([placed([1, 2], mesh, Shard(0)) for _ in range(100)] + [placed([3])])
    other = [placed([4])]
    for layout in (None, Layout(model)):
        for p in (2, math.inf):
            clip_grad_norm_(model.parameters(), 1.0, p, layout=layout)
            grad_norm(other)
            with spies.collectives() as counts:
                clip_grad_norm_(model.parameters(), 0.5, p, layout=layout)
                grad_norm(other)
            assert counts == {"allreduce_": 2}


def copies_that_differ():
    rank = dist.get_rank()
    for values in ([[3, 4], [4, 3]], [[3], [-3]], [[1], [1.01]]):
        with pytest.raises(LayoutError, match=r"'parameter 0' has different gradients on ranks 0 and 1.*sharded="):
            grad_norm(placed(values[rank]))
    with pytest.raises(LayoutError, match=r"float32\[1\] on rank 0 but float32\[2\] on rank 1"):
        grad_norm(placed([1] * (rank + 1)))
    with pytest.raises(LayoutError, match="on rank 0 but not on rank 1"):
        grad_norm([placed([1])] * (1 - rank))
    assert grad_norm(placed([3, 4 + rank * 1e-6])).item() == pytest.approx(5)


def copies_that_differ_later():
    model = nn.ParameterDict({"steady": placed([3]), "late": placed([0, 0])})
    layout = Layout(model)
    for _ in range(3):
        assert grad_norm(model, layout=layout) == 3
    model["late"].grad = torch.tensor([1.0, 2.0]).roll(dist.get_rank())
    with pytest.raises(LayoutError, match="'late' has different gradients"):
        grad_norm(model, layout=layout)
    model["late"].grad = torch.tensor([0.0, 4.0])
    assert grad_norm(model, layout=layout) == 5
    model["steady"].grad += dist.get_rank()
    with pytest.raises(LayoutError, match="'steady' has different gradients"):
        grad_norm(model, layout=layout)


def bad_input_on_one_rank():
    model = nn.ParameterList([placed([3, 4])])
    bad = dist.get_rank() == 1
    for layout in (None, None, Layout(model)):
        for arguments in ({"max_norm": -1.0}, {"max_norm": 1.0, "norm_type": 0}):
            with pytest.raises(ValueError if bad else StepError, match="must be"):
                clip_grad_norm_(model, **(arguments if bad else {"max_norm": 1.0}), layout=layout)
        assert grad_norm(model, layout=layout) == 5
    with pytest.raises(LayoutError, match=r"'expert\*' in sharded= matches no parameter"):
        Layout(model, sharded={"expert*": dist.group.WORLD})


def sums_over_the_data_ranks():
    layout, rank = Layout(nn.Linear(1, 1), data=dist.group.WORLD), dist.get_rank()
    count = torch.tensor(3 + rank)
    assert (layout.sum(count).item(), layout.sum(count).dtype, count.item()) == (7, torch.int64, 3 + rank)
    assert layout.sum(torch.tensor([0.5, 256.0 if rank else 1.0], dtype=torch.bfloat16)).tolist() == [1, 257]
    assert layout.sum(0.25 if rank else 0).item() == 0.25
    assert Layout(nn.Linear(1, 1)).sum(3).item() == 3


@pytest.mark.parametrize(
    "case",
    [
        a_rank_has_nothing,
        one_collective_a_call,
        copies_that_differ,
        copies_that_differ_later,
        bad_input_on_one_rank,
        sums_over_the_data_ranks,
    ],
)
def test_on_two_ranks(case):
    run(2, case)


def a_loop_of_ones_own(layout):
    setup, oracle = build(layout), Oracle(Net(tied=True), clip=0.5)
    optimizer = sgd(setup.parameters())
    for seed in range(2):
        batch = make_batch(8, seed)
        share, count = setup.share(batch), (batch["labels"] != -100).sum()
        (summed_loss(setup.model(share["tokens"]), share["labels"]) * setup.data_ranks / count).backward()
        norm = clip_grad_norm_(setup.model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.item() == pytest.approx(oracle.step(batch)[1], rel=1e-5)
    oracle.assert_same_change(setup.weights())


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hsdp", "fsdp × tp"])
def test_the_weights_move_as_in_one_process(layout):
    run(LAYOUTS[layout][0], a_loop_of_ones_own, layout)


def the_same_bits_however_sharded():
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(rows, 37, generator=generator) * 10.0**rows for rows in (1, 5, 8, 13)]
    expected = torch.cat(grads).double().norm().float()
    mesh = mesh_of(a=2, b=2)
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Shard(1)]):
        assert torch.equal(grad_norm([placed(grad, mesh, *placements) for grad in grads]), expected)
    assert torch.equal(grad_norm([placed(grad) for grad in grads]), expected)


def test_the_same_bits_however_sharded():
    run(4, the_same_bits_however_sharded)

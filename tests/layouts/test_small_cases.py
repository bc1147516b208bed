"""Layouts so small that the right change in the weights can be worked out by hand."""

import math

import pytest
import torch
import torch.distributed as dist
from layout_tools import Vector, plain_sgd
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from harness.experts import AllToAll
from harness.faults import Fault
from harness.layouts import Setup, mesh_of, shard
from harness.model import Net, make_batch
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Layout, Mean, Pipeline, Step, Sum, clip_grad_norm_, grad_norm
from truestep._torch import dtensor
from truestep.policies import LossScale


def moved(model):
    return [-value for param in model.parameters() for value in dtensor.local(param.detach()).flatten().tolist()]


class Shift(Vector):
    def forward(self, x):
        return x + self.weight


class Routed(nn.Module):
    """Every token passes one dense weight, and the expert of each rank of `group`."""

    def __init__(self, group):
        super().__init__()
        self.dense, self.expert, self.group = Shift(), Shift(), group

    def forward(self, x):
        sizes = [len(x)] * self.group.size()
        arrived = AllToAll.apply(self.dense(x).repeat(len(sizes), 1), sizes, sizes, self.group)
        returned = AllToAll.apply(self.expert(arrived), sizes, sizes, self.group)
        return returned - self.dense(x).repeat(len(sizes), 1) * (1 - 1 / len(sizes))


def eight_tokens():
    mesh, world = mesh_of(a=2, b=2), dist.group.WORLD

    def mean(output, microbatch=None):
        return Mean(output.sum(), len(output))

    for model, keywords in (
        (DistributedDataParallel(Shift()), {}),
        (fully_shard(Shift(2), mesh=mesh), {}),
        (DistributedDataParallel(Shift(), process_group=mesh.get_group("a")), {"data": world}),
        (fully_shard(Shift(2), mesh=mesh["a"]), {"data": mesh}),
        (Routed(mesh.get_group("b")), {"data": world, "sharded": {"expert.*": mesh["b"]}}),
    ):
        step = Step(model, plain_sgd(model), layout=Layout(model, **keywords), microbatch=1)
        assert step(lambda x, model=model: Mean(model(x).sum(), len(x)), torch.zeros(2, 1)).count == 8
        assert set(moved(model)) == {1}
    stage = fully_shard(Shift(2), mesh=mesh["b"])
    pipe = Pipeline(stage, group=mesh["a"], inputs=lambda x: x)
    assert Step(pipe, plain_sgd(stage))(mean, torch.zeros(4, 1)).count == 8
    assert moved(stage) == [1]


def test_eight_tokens_of_gradient_one_give_one_in_every_layout():
    run(4, eight_tokens)


def one_rank_has_nothing():
    rank, world = dist.get_rank(), dist.group.WORLD
    three_four = torch.tensor([3.0, 4.0])
    placed = nn.Module()
    placed.weight = nn.Parameter(distribute_tensor(torch.zeros(1, 2), mesh_of(a=2), [Shard(0)]))
    placed.weight.grad = distribute_tensor(three_four[None], mesh_of(a=2), [Shard(0)])
    cases = [(placed, {})]
    for other in (nn.Module(), Vector(2), Vector(0)):
        for keywords in ({"stages": world}, {"sharded": {"weight": world}}):
            model = other if rank else Vector(2)
            if not rank:
                model(three_four).backward()
            cases.append((model, keywords))
    for model, keywords in cases:
        layout = Layout(model, **keywords)
        assert [grad_norm(model, p, layout=layout).item() for p in (2, 1, math.inf)] == [5, 7, 4]


def three_and_four():
    rank, world = dist.get_rank(), dist.group.WORLD
    for keywords in ({"stages": world}, {"sharded": {"weight": world}}):
        model = Vector()
        layout = Layout(model, **keywords)
        model(torch.tensor(3.0 + rank)).backward()
        assert clip_grad_norm_(model.parameters(), 1.0, layout=layout) == 5
        assert model.weight.grad.item() == pytest.approx(0.6 + 0.2 * rank)
        model.zero_grad()
        model(torch.tensor(3.0 + rank)).backward()
        report = Step(model, plain_sgd(model), layout=layout, clip=1.0).apply()
        assert (report.grad_norm, *moved(model)) == pytest.approx((5, 0.6 + 0.2 * rank))


def overflow_on_one_stage():
    stage = Shift()
    step = Step(
        Pipeline(stage, group=dist.group.WORLD, inputs=lambda x: x), plain_sgd(stage), loss_scale=LossScale(1024)
    )
    with stage.weight.register_hook(lambda grad: grad * (1 if dist.get_rank() else math.inf)):
        report = step(lambda output, _: Sum(output.sum()), torch.zeros(2, 1))
    assert (report.applied, report.loss_scale, moved(stage)) == (False, 1024, [0])
    report = step(lambda output, _: Sum(output.sum()), torch.zeros(2, 1))
    assert (report.applied, report.loss_scale, moved(stage)) == (True, 512, [2])


def tied_counts_once():
    rank = dist.get_rank()
    stage = nn.ModuleDict({"tied": Vector()} | ({"own": Vector()} if rank else {}))
    layout = Layout(stage, stages=dist.group.WORLD, tied=[("tied.weight",)])
    for part, gradient in zip(stage.values(), (1.0 + rank, 4.0), strict=False):
        part(torch.tensor(gradient)).backward()
    layout.sync_grads()
    assert clip_grad_norm_(stage, 1.0, layout=layout) == 5
    assert [param.grad.item() for param in stage.parameters()] == pytest.approx([0.6, 0.8][: 1 + rank])


@pytest.mark.parametrize("case", [one_rank_has_nothing, three_and_four, overflow_on_one_stage, tied_counts_once])
def test_on_two_ranks(case):
    run(2, case, reuse=True)


def hybrid_counts_once():
    model = fully_shard(Vector(2), mesh=mesh_of(a=2, b=2))
    report = Step(model, plain_sgd(model), clip=1.0)(lambda x: Mean(model(x), 1), torch.tensor([[3.0, 4.0]]))
    assert (report.grad_norm, *moved(model)) == pytest.approx((5, 0.6 + 0.2 * (dist.get_rank() % 2)))


def test_hybrid_copies_count_once_and_are_all_scaled():
    run(4, hybrid_counts_once)


def experts_as_modules():
    """Ranks hold experts under different names. Expert 1 is used by one replica, and expert 3 by none."""
    mesh, rank = mesh_of(a=2, b=2), dist.get_rank()
    model = nn.ModuleDict({f"expert{index}": Vector() for index in (2 * (rank % 2), 2 * (rank % 2) + 1)})
    for param in model.parameters():
        param.data += 1
    layout = Layout(model, data=mesh, sharded={"expert*": mesh["b"]})
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5), layout=layout)
    used = list(model.values())[: 1 + (rank == 2)]
    step(lambda rows: Mean(sum(expert(rows) for expert in used), 1), torch.ones(1))
    return [param.item() for param in model.parameters()]


def test_an_expert_that_no_token_reaches_is_left_alone():
    assert run(4, experts_as_modules) == [[0.0, 0.25], [0.0, 1.0]] * 2


def two_models():
    """They differ in layout and in their number of steps, and one of them runs out of memory."""
    mesh = mesh_of(a=2, b=2)
    critic, group = mesh["a"].get_local_rank(), mesh.get_group("b")
    net, oracle = Net(tied=bool(critic)), Oracle(Net(tied=bool(critic)), clip=0.5)
    model = shard(net, mesh["b"]) if critic else DistributedDataParallel(net, process_group=group)
    setup = Setup(model, [net], group.rank(), 2, {"group": group})
    step = Step(model, sgd(setup.parameters()), layout=setup.layout(), clip=0.5)
    Fault(net.blocks["1"], "backward", lambda rows: dist.get_rank() == 1 and rows > 1)
    retries = 0
    for seed in range(3 - critic):
        batch = make_batch(4, seed + 10 * critic)
        report = step(setup.loss_fn, setup.share(batch))
        oracle.follow(report, batch)
        oracle.assert_same_change(setup.weights())
        retries += report.retries
    dist.barrier()
    return retries


def test_two_models_train_each_on_its_own_group():
    assert run(4, two_models) == [1, 1, 0, 0]

"""A wrong or missing declaration raises LayoutError on every rank, with the remedy, and moves no weight."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from layout_tools import Staged, Vector, chain, plain_sgd, tokens_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from harness import cut_rows, layouts
from harness.experts import Mixture, experts, mixture_net
from harness.layouts import mesh_of
from harness.model import Block, Net, loss_of, make_batch
from harness.oracle import sgd
from harness.ranks import run
from truestep import Layout, LayoutError, Mean, Pipeline, Step, Sum, clip_grad_norm_
from truestep._torch import dtensor


@contextlib.contextmanager
def refused(remedy, *modules):
    def values():
        return [dtensor.local(param.detach()).tolist() for module in modules for param in module.parameters()]

    before = values()
    with pytest.raises(LayoutError, match=remedy):
        yield
    assert values() == before


def take_step(setup):
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout())
    return step(setup.loss_fn, setup.share(make_batch(4)))


def refused_step(remedy, setup, **keywords):
    setup.keywords = keywords
    with refused(remedy, *setup.modules):
        take_step(setup)


def missing_stages():
    rank = dist.get_rank()
    with refused("stages=group"):
        Layout(Net().as_stage(rank, 2))
    with refused("stages=group"):
        Layout(Vector(1 + rank))
    model = Vector()
    model(torch.tensor(3.0 + rank)).backward()
    for layout in (None, Layout(model)):
        with refused("stages=group"):
            clip_grad_norm_(model, 1.0, layout=layout)
    assert model.weight.grad == 3 + rank
    with refused("stages= on every rank"):
        Layout(model, stages=dist.group.WORLD if rank else None)


def missing_data():
    refused_step("data=group", layouts.unwrapped(Net()))


def missing_pieces():
    setup = cut_rows.sequence_by_hand(Net(tied=True))
    sharded, partial = setup.keywords["sharded"], setup.keywords["partial"]
    refused_step("sharded=", setup, partial=partial)
    refused_step("partial=", setup, sharded=sharded)
    refused_step("another piece", setup, sharded=sharded, partial={"*": dist.group.WORLD})


def undeclared_experts():
    for dense in ("ddp", "fsdp", "unwrapped"):
        for same_seed in (False, True):
            net = mixture_net()
            for mixture in (module for module in net.modules() if isinstance(module, Mixture) and same_seed):
                for param in mixture.experts.parameters():
                    param.data[2:] = param.data[:2]
            setup = experts(net, dense=dense)
            refused_step("sharded=", setup, **({"data": dist.group.WORLD} if dense == "unwrapped" else {}))


def contradictions():
    rank, world = dist.get_rank(), dist.group.WORLD
    with refused("Have it ignore"):
        Layout(DistributedDataParallel(Vector()), sharded={"weight": world})
    with refused("Have it ignore"):
        Layout(fully_shard(Vector(2), mesh=mesh_of(a=2)), sharded={"weight": world})
    with refused("another piece or weight"):
        Layout(Vector(), stages=world, partial={"weight": world})
    with refused("same stage"):
        Layout(Vector(), stages=world, data=world)
    with refused("Shard it alike"):
        Layout(Vector(), sharded={"weight": world} if rank else None)
    with refused("partial= on every rank"):
        Layout(Vector(), partial={"weight": world} if rank else None)
    for keywords in ({"sharded": {"module.*": world}}, {"partial": {"w": world}}, {"tied": [("weight", "w")]}):
        with refused("matches no parameter.*'weight'"):
            Layout(Vector(), **keywords)
    with refused("group= lacks"):
        Layout(DistributedDataParallel(Vector()), group=mesh_of(a=2, b=1)["b"])
    model = Vector()
    layout = Layout(model, data=world)
    with refused("before it was wrapped"):
        Step(DistributedDataParallel(model), plain_sgd(model), layout=layout)


def wrong_ties():
    rank, world, tied = dist.get_rank(), dist.group.WORLD, [("part0.weight", "part2.weight")]
    with refused("one shape and dtype"):
        Layout(Vector(1 + rank), stages=world, tied=[("weight",)])
    with refused("tied= on every rank"):
        Layout(Vector(), stages=world, tied=[("weight",)] if rank else ())
    staged = Staged(chain(Block()), [2, 1], tied=tied)
    with refused("one seed or one checkpoint", *staged.modules):
        staged.follow()
    whole = chain(Block())
    whole.part2.weight = whole.part0.weight
    staged = Staged(whole, [2, 1], tied=tied)
    staged.modules[0].requires_grad_(rank == 0)
    with refused("requires_grad alike", *staged.modules):
        staged.follow()


def drift():
    model = Vector()
    step = Step(DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=1.0))
    for _ in range(5):
        step(lambda rows: Sum(model(rows)), torch.ones(1))
    model.weight.data += 0.1 * dist.get_rank()
    with pytest.raises(LayoutError, match=r"'weight' has different values on ranks 0 and 1.*drifted"):
        [step(lambda rows: Sum(model(rows)), torch.ones(1)) for _ in range(5)]

    model = Vector()
    model(torch.ones(1)).backward()
    assert [clip_grad_norm_(model, 1.5) for _ in range(2)] == [1, 1]
    model.weight.grad += dist.get_rank()
    with refused("different gradients"):
        clip_grad_norm_(model, 1.5)


@pytest.mark.parametrize(
    "case", [missing_stages, missing_data, missing_pieces, undeclared_experts, contradictions, wrong_ties, drift]
)
def test_every_rank_is_told_the_remedy(case):
    run(2, case, reuse=True)


def on_one_stage_only():
    mesh = mesh_of(a=2, b=2)
    last, group = mesh["a"].get_local_rank(), mesh.get_group("b")
    stage = Net().as_stage(last, 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(stage, ["head.weight"])
    pipe = Pipeline(DistributedDataParallel(stage, process_group=group), group=mesh["a"], inputs=tokens_of)
    with refused("DDP ignores 'head.weight'", stage):
        Step(pipe, plain_sgd(stage))(loss_of, make_batch(2))

    model = Vector()
    model.weight = nn.Parameter(distribute_tensor(torch.zeros(2, 2), mesh["b"], [Shard(last)]))
    with refused("same dimensions"):
        Layout(model, stages=mesh["a"], tied=[("weight",)])

    net = layouts.split_blocks(Net(), mesh["b"])
    with pytest.raises(ValueError, match="data= without DDP"):
        Step(DistributedDataParallel(net, device_mesh=mesh["a"]), plain_sgd(net))


def test_a_fault_of_one_stage_is_raised_on_all():
    run(4, on_one_stage_only)


def remedies():
    """Rank r's row has the gradient 1 + 2r, so that the mean is 2."""
    world, mesh, rows = dist.group.WORLD, mesh_of(a=2), torch.tensor([1.0 + 2 * dist.get_rank()])

    def moved(model, use, wrapped=None, rows=rows, **keywords):
        layout = Layout(wrapped or model, **keywords)
        Step(wrapped or model, plain_sgd(model), layout=layout)(lambda rows: Mean(use(rows).sum(), 1), rows)
        return -dtensor.local(model.weight).item()

    model = nn.Linear(1, 1)
    model.weight.data.zero_()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["weight"])
    assert moved(model, model, DistributedDataParallel(model), partial={"weight": world}) == 2

    def exchanged(rows):
        received = torch.empty(2)
        dist.all_to_all_single(received, rows.expand(2).contiguous())
        return model(received / 2)

    model = Vector()
    with refused("sharded={}"):
        moved(model, exchanged, data=world)
    assert moved(model, exchanged, data=world, sharded={}) == 2

    def replicated(use, **options):
        model = Vector()
        model.weight = nn.Parameter(distribute_tensor(torch.zeros(1), mesh, [Replicate()]))
        return moved(model, lambda rows: use(model.weight) * rows, data=world, **options)

    assert replicated(lambda weight: weight.to_local()) == 2
    assert replicated(lambda weight: weight.to_local(), rows=torch.tensor([2.0])) == 2
    assert replicated(lambda weight: weight.to_local(grad_placements=[Partial()])) == 2
    assert replicated(lambda weight: 2 * weight.to_local(grad_placements=[Partial("avg")])) == 2
    assert replicated(lambda weight: weight.to_local(grad_placements=[Partial()]), partial={"weight": world}) == 2
    with refused("leave that to the step"):
        replicated(lambda weight: weight.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()]))
    refused_step("leave them out of data=", layouts.tp(Net()), data=world)


def test_copies_over_data_ranks_are_summed_once_or_refused():
    run(2, remedies)


def explained():
    setup = layouts.pipeline(Net(tied=True), data="fsdp")
    by_hand = cut_rows.sequence_by_hand(Net(tied=True))
    tables = [each.layout().explain() for each in (setup, by_hand, layouts.unwrapped_tp(Net()))]
    return [{line.split()[0]: " ".join(line.split()[1:]) for line in table.splitlines()} for table in tables]


def test_explain_says_what_was_concluded_and_from_what():
    staged, by_hand, placed = run(4, explained)[3]
    fsdp = "FSDP2 over ranks 2 and 3; DTensor [S(0)] on a mesh of 2"
    assert staged["Rank"] == "3 of 4, stage 1 of 2. Data: ranks 2 and 3."
    assert staged["head.weight"] == f"12 × 8 piece 1 of 2 2, on ranks 1 and 3 {fsdp}; tied="
    assert staged["blocks.3.up.bias"] == f"16 piece 1 of 2 none {fsdp}"
    assert by_hand["blocks.0.up.bias"] == (
        "8 piece 1 of 2 2, on ranks 1 and 3 DDP over ranks 1 and 3; sharded='*.up.bias' over ranks 2 and 3"
    )
    assert by_hand["blocks.0.norm.bias"].endswith("partial='*.norm.*', summed over ranks 2 and 3")
    assert placed["head.weight"].endswith("4, on ranks 0, 1, 2 and 3 copies assumed, and checked on the first steps")

"""An objective of the whole batch is one process's on two ranks, at any cut and after any failure."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from objective_cases import OBJECTIVES, Encoder, Whole, combined, contrast, take, views
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness import layouts
from harness.device import DEVICE
from harness.faults import Fault, out_of_memory
from harness.model import make_batch
from harness.oracle import sgd, whole_weights
from harness.ranks import run
from truestep import Cat, Sequences, Step, StepError


def exact(layout, names, microbatch, **options):
    for name in names:
        oracle, setup = Whole(Encoder(), name, clip=0.3), layouts.build(layout, Encoder())
        step = Step(
            setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=microbatch, clip=0.3, **options
        )
        for seed, rows in enumerate([[5, 2], [0, 4]] if setup.data_ranks == 2 else [[5]]):
            batch = make_batch(sum(rows), seed)
            oracle.follow(take(step, name, setup.model, setup.modules[0], setup.share(batch, rows)), batch)
        oracle.assert_same_change(setup.weights(), 1e-4)


@pytest.mark.parametrize("microbatch", ["auto", 2])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp", "unwrapped"])
def test_exact(layout, microbatch):
    names = list(OBJECTIVES) if layout == "fsdp" else ["negatives"]
    run(2, exact, layout, names, microbatch, loss_scale=2.0**8, reuse=True)


@pytest.mark.slow
@pytest.mark.parametrize("microbatch", ["auto", 2])
@pytest.mark.parametrize(("world", "layout"), [(2, "ddp"), (2, "tp"), (4, "fsdp × tp")])
def test_every_objective(world, layout, microbatch):
    run(world, exact, layout, list(OBJECTIVES), microbatch, timeout=400)


def hybrid():
    oracle, setup = Whole(Encoder(), "negatives"), layouts.build("hsdp", Encoder())
    step, batch = Step(setup.model, sgd(setup.parameters()), microbatch=1), make_batch(8)
    oracle.follow(take(step, "negatives", setup.model, setup.model, setup.share(batch)), batch)
    oracle.assert_same_change(setup.weights(), 1e-4)


@pytest.mark.slow
def test_a_temperature_under_hsdp():
    run(4, hybrid)


def under_fsdp1_or_a_pipeline():
    for microbatch in ("auto", 2):
        exact("fsdp1 original", ["dice"], microbatch)
    for layout, microbatch in itertools.product(("fsdp1 original", "fsdp1 flat", "fsdp1 no shard"), (2, 4)):
        setup = layouts.build(layout, Encoder())
        step = Step(setup.model, sgd(setup.parameters()), microbatch=microbatch)
        with pytest.raises(ValueError, match=r"uses 'log_scale', which is sharded|shape \[1\] that FSDP1 holds"):
            take(step, "negatives", setup.model, setup.modules[0], make_batch(4))
    setup = layouts.build("1f1b")
    with pytest.raises(ValueError, match="cannot run under a Pipeline"):
        take(Step(setup.model, sgd(setup.parameters()), layout=setup.layout()), "dice", None, None, make_batch(4))


def test_under_fsdp1_or_a_pipeline():
    run(2, under_fsdp1_or_a_pipeline, reuse=True)


def recovering(layout):
    oracle, setup = Whole(Encoder(), "negatives"), layouts.build(layout, Encoder())
    net, rank = setup.modules[0], dist.get_rank()
    step = Step(setup.model, sgd(setup.parameters()))
    places = [("forward", 1, True, 4), ("forward", 0, False, 2), ("backward", 1, True, 1)]
    for seed, (phase, failing, with_gradients, most) in enumerate(places):

        def armed(rows, wanted=(failing, with_gradients), most=most, phase=phase):
            return (rank, phase == "backward" or torch.is_grad_enabled()) == wanted and rows > most

        fault, batch = Fault(net.blocks["1"], phase, armed), make_batch(16, seed)
        report = take(step, "negatives", setup.model, net, setup.share(batch))
        fault.remove()
        oracle.follow(report, batch)
        assert (report.microbatch, report.retries) == (most, 1)

    def objective(whole):
        if rank == 1 and failures:
            raise failures.pop()
        return contrast(net, whole)

    failures = [out_of_memory()]
    oracle.follow(step(lambda rows: views(setup.model, rows), setup.share(batch), objective=objective), batch)
    failures = [out_of_memory() for _ in range(5)]
    with pytest.raises(torch.OutOfMemoryError, match="The objective itself does not fit in memory on rank 1"):
        step(lambda rows: views(setup.model, rows), setup.share(batch), objective=objective)
    oracle.assert_same_change(setup.weights(), 1e-4)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_memory_runs_out_in_either_pass_or_in_the_objective(layout):
    run(2, recovering, layout, reuse=True)


def uneven_rows(layout):
    def values(model, batch):
        pooled = (model(batch["tokens"]) * batch["mask"][..., None]).sum(1)
        return {"first": Cat(pooled[:, :6]), "second": Cat(pooled[:, 6:])}

    def by_place(net, whole):
        return contrast(net, whole) + (whole["first"][:, 0] * torch.arange(8, device=DEVICE).cos()).mean()

    oracle, setup = Whole(Encoder(), (values, by_place)), layouts.build(layout, Encoder())
    step, net = (
        Step(setup.model, sgd(setup.parameters()), split=Sequences("mask", ["tokens", "labels"])),
        setup.modules[0],
    )
    lengths = torch.tensor([[3], [64], [9], [40], [2], [60], [5], [1]], device=DEVICE)
    for seed, (rows, most) in enumerate([([5, 3], 8), ([0, 8], 3)]):
        batch = make_batch(8, seed, length=64) | {"mask": torch.arange(64, device=DEVICE) < lengths}
        fault = Fault(net.blocks["1"], "backward", lambda rows, most=most: rows > most and dist.get_rank() == 1)
        share = setup.share(batch, rows)
        report = step(lambda rows: values(setup.model, rows), share, objective=lambda whole: by_place(net, whole))
        fault.remove()
        oracle.follow(report, batch)
        assert bool(report.retries) == bool(seed)
    oracle.assert_same_change(setup.weights(), 1e-4)


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_rows_of_sequences_come_by_rank_and_in_the_order_given(layout):
    run(2, uneven_rows, layout, reuse=True)


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.ones(1, device=DEVICE))

    def forward(self):
        return self.log_scale.exp()


def a_module_of_the_objectives_own():
    oracle, net, temperature, batch = Whole(Encoder(), "negatives"), Encoder(), Temperature(), make_batch(8)
    del net.log_scale
    model, share = DistributedDataParallel(net), {name: each.chunk(2)[dist.get_rank()] for name, each in batch.items()}
    with pytest.raises(ValueError, match=r"shape \[1\] that is not the model's"):
        take(Step(model, sgd(model.parameters())), "negatives", model, temperature, share)
    step = Step([model, temperature], sgd([*model.parameters(), *temperature.parameters()]), microbatch=3)
    oracle.follow(take(step, "negatives", model, temperature, share), batch)
    oracle.assert_same_change(whole_weights(net, temperature), 1e-4)
    net = Encoder()
    net.temperature = fully_shard(Temperature(), mesh=layouts.mesh_of(a=2))
    step = Step(layouts.shard(net, layouts.mesh_of(a=2)), sgd(net.parameters()))
    with pytest.raises(ValueError, match=r"sharded module of 'temperature\.log_scale'"):
        step(
            lambda rows: views(net, rows), share, objective=lambda whole: whole["first"].sum() * net.temperature().sum()
        )


def test_a_module_of_the_objectives_own():
    run(2, a_module_of_the_objectives_own, reuse=True)


def one_random_state():
    rank, setup = dist.get_rank(), layouts.build("ddp", Encoder())
    step, drawn = Step(setup.model, sgd(setup.parameters()), microbatch=2), []
    torch.manual_seed(rank), random.seed(rank)

    def sampled(whole):
        drawn.append((torch.rand(()).item(), random.random()))
        return whole["first"][torch.randperm(8)[:3]].square().mean() * drawn[-1][1]

    for _ in range(2):
        assert step(lambda rows: views(setup.model, rows), make_batch(4, rank), objective=sampled).applied
    assert drawn[0] != drawn[1]
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(rank)))
    before = setup.weights()
    with pytest.raises(ValueError, match="different values on different ranks"):
        step(lambda rows: views(setup.model, rows), make_batch(4), objective=lambda w: w["first"].sum() * (1 + rank))
    with pytest.raises((ValueError, StepError), match="different shapes in one batch"):
        step(lambda rows: {"x": Cat(setup.model(rows["tokens"]))}, make_batch(4, length=2 + rank), objective=len)
    with pytest.raises(ValueError, match="If each has its own rows, wrap the model in DDP"):
        take(Step(net := Encoder(), sgd(net.parameters())), "negatives", net, net, make_batch(4, rank))
    torch.testing.assert_close(setup.weights(), before, rtol=0, atol=0)
    return drawn


def test_the_ranks_draw_alike_and_must_find_one_value():
    first, second = run(2, one_random_state, reuse=True)
    assert first == second


def evaluating():
    setup, plain, batch = layouts.build("fsdp", Encoder()), Encoder(), make_batch(7)
    share = setup.share(batch, [2, 5]) | {"names": list("abcdefg")[2:] if dist.get_rank() else list("ab")}
    found = Step(setup.model, microbatch=2).evaluate(
        lambda rows: views(setup.model, rows) | {"names": Cat(rows["names"])},
        share,
        objective=lambda whole: (contrast(setup.model, whole), {"rows": len(whole["names"])}),
    )
    whole = combined(views(plain, batch))
    assert found["loss"] == pytest.approx(contrast(plain, whole).item(), rel=1e-5)
    assert (found["names"], found["rows"]) == (list("abcdefg"), 7)
    torch.testing.assert_close(found["first"], whole["first"].cpu())


def test_evaluate():
    run(2, evaluating, reuse=True)


def state_on_a_rank_without_rows():
    setup = layouts.build("ddp", Encoder())
    net = setup.modules[0]
    net.centre = torch.zeros((), device=DEVICE)

    def objective(whole):
        net.centre += whole["first"].detach().mean()
        return contrast(net, whole)

    step = Step(setup.model, sgd(setup.parameters()))
    step(lambda rows: views(setup.model, rows), setup.share(make_batch(4), [0, 4]), objective=objective)
    return net.centre.item()


def test_a_rank_without_rows_keeps_what_the_objective_changes():
    first, second = run(2, state_on_a_rank_without_rows, reuse=True)
    assert first == second != 0

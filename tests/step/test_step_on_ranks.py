"""Step under DDP, FSDP2, HSDP and without a wrapper."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness import spies
from harness.layouts import LAYOUTS, build, mesh_of
from harness.model import WIDTH, Block, Net, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Cat, Layout, LayoutError, Mean, Min, Step, StepError, Sum

DATA_PARALLEL = ["unwrapped", "ddp", "fsdp", pytest.param("hsdp", marks=pytest.mark.slow)]


def uneven(setup):
    return {2: [5, 1], 4: [3, 0, 1, 2]}[setup.data_ranks]


class Routed(Block):
    """Has a layer that only some rows use, and one that none does."""

    wanted = True

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        chosen = Routed.wanted
        return super().forward(x + self.rare(x) * chosen[:, None, None] if chosen.any() else x)


def unused_and_frozen_parameters(layout):
    def routed_loss(model, batch):
        Routed.wanted = batch["rare"]
        return summed_loss(model(batch["tokens"]), batch["labels"]), (batch["labels"] != -100).sum()

    net = Net(tied=True, block=Routed)
    net.blocks["1"].up.requires_grad_(False)
    net.blocks["2"].requires_grad_(False)
    oracle, setup = Oracle(net, clip=0.5, loss=routed_loss), build(layout, net)
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=1, clip=0.5)
    # The rare layer is used by the first microbatch of one rank, by the last rank alone, and by nobody.
    for seed, rare in enumerate([0, 5, -1]):
        batch = make_batch(6, seed) | {"rare": torch.arange(6) == rare}
        oracle.follow(
            step(lambda part: Mean(*routed_loss(setup.model, part)), setup.share(batch, uneven(setup))), batch
        )
        oracle.assert_same_change(setup.weights())


def nothing_to_count(layout):
    setup, oracle = build(layout), Oracle(Net(tied=True))
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=2)
    batch = make_batch(6)
    for empty, rows in (
        (batch | {"labels": torch.full_like(batch["labels"], -100)}, uneven(setup)),
        (make_batch(0), None),
    ):
        report = step(setup.loss_fn, setup.share(empty, rows))
        assert (report.applied, report.skip_reason[:5]) == (False, "empty")
    batch["labels"][1:] = -100
    # A rank may also have no batch at all.
    oracle.follow(step(setup.loss_fn, batch if setup.data_rank == 1 else None), batch)
    oracle.assert_same_change(setup.weights())


def a_sum_of_terms(layout):
    setup, oracle = build(layout), Oracle(Net(tied=True))
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=2)
    batch = make_batch(6)
    share = setup.share(batch, uneven(setup))
    count = step.layout.sum((share["labels"] != -100).sum())
    report = step(lambda part: Sum(summed_loss(setup.model(part["tokens"]), part["labels"]) / count), share)
    assert (report.loss, report.grad_norm, count) == pytest.approx(oracle.step(batch), rel=1e-5)
    assert report.count is None
    oracle.assert_same_change(setup.weights())


def a_loop_of_ones_own(layout):
    setup, oracle = build(layout), Oracle(Net(tied=True), clip=0.5)
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), clip=0.5)
    for seed, mode in enumerate(["count", "driven", "mean", "driven", "count"]):
        batch = make_batch(8, seed)
        share, count = setup.share(batch), (batch["labels"] != -100).sum()
        if mode == "driven":
            oracle.follow(step(setup.loss_fn, share), batch)
            continue
        for tokens, labels in zip(share["tokens"].chunk(2), share["labels"].chunk(2), strict=True):
            total = summed_loss(setup.model(tokens), labels)
            step.scale(total if mode == "count" else total * setup.data_ranks / count).backward()
        report = step.apply((share["labels"] != -100).sum() if mode == "count" else None)
        assert (report.loss, report.grad_norm) == pytest.approx(oracle.step(batch)[:2], rel=1e-5)
    oracle.assert_same_change(setup.weights())


def evaluating_between_steps(layout):
    setup, oracle = build(layout), Oracle(Net(tied=True))
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=2)
    batch = make_batch(6) | {"row": torch.arange(6)}

    def fn(part):
        loss, _ = setup.loss_fn(part)
        rows = part["row"]
        return {"loss": loss, "rows": Cat(rows), "names": Cat([f"r{row}" for row in rows]), "least": Min(rows)}

    for _ in range(2):
        results = step.evaluate(fn, setup.share(batch, uneven(setup)))
        assert results["rows"].tolist() == list(range(6))
        assert (results["names"], results["least"]) == ([f"r{row}" for row in range(6)], 0)
        report = step(setup.loss_fn, setup.share(batch, uneven(setup)))
        oracle.follow(report, batch)
        assert results["loss"] == pytest.approx(report.loss)
    oracle.assert_same_change(setup.weights())


def two_models_in_one_loss(layout):
    """Each has a Step of its own, as a generator and a discriminator have."""
    setups = [build(layout, Net()), build(layout, Net(tied=True))]
    models = [setup.model for setup in setups]

    def loss(pair, batch):
        logits = pair[0](batch["tokens"]) + pair[1](batch["tokens"]).tanh()
        return summed_loss(logits, batch["labels"]), (batch["labels"] != -100).sum()

    oracle = Oracle(nn.ModuleList([Net(), Net(tied=True)]), loss=loss)
    optimizers = [sgd(model.parameters()) for model in oracle.model]
    steps = [Step(models, sgd(s.parameters()), layout=Layout(models, **s.keywords), microbatch=2) for s in setups]
    for seed in range(4):
        batch, turn = make_batch(6, seed), seed % 2
        steps[turn](lambda part: Mean(*loss(models, part)), setups[0].share(batch, uneven(setups[0])))
        oracle.optimizer = optimizers[turn]
        oracle.step(batch)
        oracle.model.zero_grad()
        assert all(param.grad is None for model in models for param in model.parameters())
    oracle.assert_same_change(whole_weights(nn.ModuleList(setup.modules[0] for setup in setups)))


def what_a_step_sends(layout):
    setup = build(layout)
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=1, clip=0.5)
    share = setup.share(make_batch(3 * setup.data_ranks))

    def loss_fn(part):
        loss, metrics = setup.loss_fn(part)
        return loss, {"counted": metrics["counted"]}

    step(loss_fn, share)
    with spies.collectives() as counts:
        step(loss_fn, share)
    units = 5
    reductions = {"unwrapped": 1, "ddp": 1, "fsdp": 0, "hsdp": units}[layout]
    assert counts.pop("control") == 3
    assert counts.pop("allreduce_") == reductions + 1
    # FSDP reduces after every microbatch, so it never holds an unsharded gradient longer than it would alone.
    assert counts.pop("_reduce_scatter_base_", 0) == (3 * units if "sdp" in layout else 0)
    assert set(counts) <= {"_allgather_base_"}


def bad_input_on_one_rank(layout):
    setup, oracle = build(layout), Oracle(Net(tied=True))
    bad, optimizer, batch = dist.get_rank() == 1, sgd(setup.parameters()), make_batch(8)
    for options in ({"microbatch": 0}, {"clip": -1.0}, {"optimizer": sgd(Net().parameters())}):
        with pytest.raises(ValueError if bad else StepError, match=r"must be|not the model's"):
            Step(setup.model, **{"optimizer": optimizer} | (options if bad else {}), layout=setup.layout())
    step, share = Step(setup.model, optimizer, layout=setup.layout()), setup.share(batch)
    with pytest.raises(ValueError if bad else StepError, match=r"batch\['extra'\] has 9 rows"):
        step(setup.loss_fn, share | {"extra": torch.ones(9)} if bad else share)
    with pytest.raises(TypeError if bad else StepError, match="bare tensor"):
        step(lambda part: setup.loss_fn(part)[0].total if bad else setup.loss_fn(part), share)
    with pytest.raises(TypeError, match="bare tensor"):
        step(lambda part: setup.loss_fn(part)[0].total, share)
    with pytest.raises(StepError, match="same truestep calls"):
        step.evaluate(lambda part: {}, share) if bad else step(setup.loss_fn, share)
    with pytest.raises(StepError, match="differ in their clip"):
        Step(setup.model, optimizer, layout=setup.layout(), clip=1.0 + bad)(setup.loss_fn, share)
    oracle.follow(step(setup.loss_fn, share), batch)
    oracle.assert_same_change(setup.weights())


@pytest.mark.parametrize(
    "case",
    [
        unused_and_frozen_parameters,
        nothing_to_count,
        a_sum_of_terms,
        a_loop_of_ones_own,
        evaluating_between_steps,
        two_models_in_one_loss,
        what_a_step_sends,
        bad_input_on_one_rank,
    ],
)
@pytest.mark.parametrize("layout", DATA_PARALLEL)
def test_under_data_parallel(case, layout):
    run(LAYOUTS[layout][0], case, layout, reuse=True)


def zero_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def no_microbatch_is_lost():
    model = DistributedDataParallel(zero_weight())
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0), microbatch=1)
    rows = torch.tensor([[1.0], [2.0], [4.0]]) * 8 ** dist.get_rank()
    for steps in (1, 2):
        step(lambda part: Sum(model(part).sum()), rows)
        assert model.module.weight.item() == -63 * steps


def padding_leaves_no_trace_in_buffers():
    model = nn.BatchNorm1d(1)
    alone = copy.deepcopy(model)
    step = Step(model, sgd(model.parameters()), layout=Layout(model, data=dist.group.WORLD), microbatch=2)
    rows = torch.tensor([[1.0], [3.0], [5.0], [9.0]])[: 4 * dist.get_rank()]
    step(lambda part: Sum(model(part).sum()), rows)
    for part in rows.split(2) if len(rows) else ():
        alone(part)
    torch.testing.assert_close(dict(model.named_buffers()), dict(alone.named_buffers()))


def a_forgotten_data_group():
    model = zero_weight()
    step = Step(model, sgd(model.parameters()))
    with pytest.raises(LayoutError, match="data=group"):
        step(lambda part: Mean(model(part).sum(), 1), torch.tensor([[1.0 + dist.get_rank()]]))
    with pytest.raises(LayoutError, match="data=group"):
        step.evaluate(lambda part: {"rows": Sum(len(part))}, torch.ones(1 + dist.get_rank()))
    assert model.weight.item() == 0


def copies_that_start_apart():
    model = zero_weight()
    nn.init.constant_(model.weight, dist.get_rank())
    step = Step(model, sgd(model.parameters()), layout=Layout(model, data=dist.group.WORLD))
    with pytest.raises(LayoutError, match=r"'weight' has different values on ranks 0 and 1.*one seed"):
        step(lambda part: Sum(model(part).sum()), torch.ones(1, 1))


def a_parameter_frozen_on_one_rank():
    model = nn.Linear(1, 1)
    step = Step(model, sgd(model.parameters()), layout=Layout(model, data=dist.group.WORLD))
    step(lambda part: Sum(model(part).sum()), torch.ones(1, 1))
    model.bias.requires_grad_(dist.get_rank() == 0)
    with pytest.raises(LayoutError, match="'bias' is trained on some"):
        step(lambda part: Sum(model(part).sum()), torch.ones(1, 1))


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    def forward(self, x, chosen, dummy=True):
        outputs = [
            branch(x) * (index == chosen) for index, branch in enumerate(self.branches) if dummy or index == chosen
        ]
        return sum(outputs).square().sum()


def whole_units_that_only_some_rows_use():
    model, mesh, rank = Either(), mesh_of(a=2), dist.get_rank()
    rows = torch.tensor([[1.0, 2.0], [-1.0, 0.5]])
    oracle = Oracle(model, loss=lambda net, x: (net(x[:1].double(), 0) + net(x[1:].double(), 1), 2))
    for module in (*model.branches, model):
        fully_shard(module, mesh=mesh)
    step = Step(model, sgd(model.parameters()))
    with pytest.raises(StepError, match="dummy input"):
        step(lambda x: Mean(model(x, rank, dummy=False), 1), rows[rank : rank + 1])
    oracle.follow(step(lambda x: Mean(model(x, rank), 1), rows[rank : rank + 1]), rows)
    oracle.assert_same_change(whole_weights(model))


@pytest.mark.parametrize(
    "case",
    [
        no_microbatch_is_lost,
        padding_leaves_no_trace_in_buffers,
        a_forgotten_data_group,
        copies_that_start_apart,
        a_parameter_frozen_on_one_rank,
        whole_units_that_only_some_rows_use,
    ],
)
def test_on_two_ranks(case):
    run(2, case, reuse=True)


def a_unit_that_the_last_microbatch_skips():
    model, mesh = Either(), mesh_of(a=2, b=2)
    rows = torch.randn(4, 2, 2)
    oracle = Oracle(model, loss=lambda net, x: (net(x[:, 0].double(), 0) + net(x[:, 1].double(), 1), 8))
    for module in (*model.branches, model):
        fully_shard(module, mesh=mesh)
    step = Step(model, sgd(model.parameters()), microbatch=1)
    share = {"x": rows[dist.get_rank()], "branch": [0, 1]}
    oracle.follow(step(lambda part: Mean(model(part["x"], part["branch"][0], dummy=False), 1), share), rows)
    oracle.assert_same_change(whole_weights(model))


def test_hsdp_reduces_a_unit_that_the_last_microbatch_skips():
    run(4, a_unit_that_the_last_microbatch_skips)

"""Uses that could give a wrong step without a word. Each gives the right one, or an error on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from harness.faults import out_of_memory
from harness.layouts import LAYOUTS, build, mesh_of
from harness.model import Net, make_batch
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Cat, Layout, Step, StepError, Sum
from truestep._comm.control import Control


def backwards_through_different_units():
    heads, mesh = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]), mesh_of(a=2)
    for head in heads:
        fully_shard(head, mesh=mesh)
    step = Step(heads, sgd(heads.parameters()))
    with pytest.raises(StepError, match="different FSDP units"):
        step(lambda x: Sum([head(x) for head in heads][dist.get_rank()].sum()), torch.ones(1, 2))


def backwards_through_different_fsdp1_units():
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x) for head in self]

    options = {"device_id": torch.device("cpu"), "backward_prefetch": None}
    heads = Heads(FullyShardedDataParallel(nn.Linear(2, 2), **options) for _ in range(2))
    model = FullyShardedDataParallel(heads, **options)
    step = Step(model, sgd(model.parameters()))
    with pytest.raises(StepError, match="different FSDP units"):
        step(lambda x: Sum(model(x)[dist.get_rank()].sum()), torch.ones(1, 2))


def a_forward_outside_the_step():
    setup, oracle, batch = build("ddp"), Oracle(Net(tied=True)), make_batch(4)
    step = Step(setup.model, sgd(setup.parameters()))
    if dist.get_rank() == 0:
        setup.model(batch["tokens"])
    oracle.follow(step(setup.loss_fn, setup.share(batch)), batch)
    oracle.assert_same_change(setup.weights())


def a_model_on_one_rank_that_talks_to_another():
    model, own = nn.Linear(1, 1), [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    step = Step(model, sgd(model.parameters()), layout=Layout(model, group=own))

    def loss_fn(rows):
        dist.all_reduce(torch.ones(1))
        raise out_of_memory()

    with pytest.raises(StepError, match="outside the layout's group"):
        step(loss_fn, torch.ones(2, 1))


def views_cross_without_what_they_view():
    model, corpus, sizes = nn.Linear(1, 1), torch.ones(10**6, 1), []
    step, gather = Step(model, layout=Layout(model, data=dist.group.WORLD)), Control.gather_bytes
    Control.gather_bytes = lambda self, topic, payload: sizes.append(len(payload)) or gather(self, topic, payload)
    assert step.evaluate(lambda rows: {"rows": Cat(list(rows))}, corpus[: 2 * dist.get_rank()]) == {"rows": [1, 1]}
    assert max(sizes) < 10**4


def another_default_device():
    setup, oracle, batch = build("ddp"), Oracle(Net(tied=True)), make_batch(4)
    step = Step(setup.model, sgd(setup.parameters()))
    with torch.device("meta"):
        report = step(setup.loss_fn, setup.share(batch))
    oracle.follow(report, batch)


@pytest.mark.parametrize(
    "case",
    [
        backwards_through_different_units,
        backwards_through_different_fsdp1_units,
        a_forward_outside_the_step,
        a_model_on_one_rank_that_talks_to_another,
        views_cross_without_what_they_view,
        another_default_device,
    ],
)
def test_on_two_ranks(case):
    run(2, case)


def a_last_backward_without_sync(layout):
    setup = build(layout)
    step, share = Step(setup.model, sgd(setup.parameters())), setup.share(make_batch(4))
    if layout == "fsdp1 flat":
        with setup.model.no_sync():
            setup.loss_fn(share)[0].total.backward()
    else:
        (setup.model.set_requires_all_reduce if layout == "hsdp" else setup.model.set_requires_gradient_sync)(False)
        setup.loss_fn(share)[0].total.backward()
    with pytest.raises(ValueError, match="has not reduced"):
        step.apply(count=1)


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "fsdp1 flat"])
def test_apply_after_a_last_backward_without_sync(layout):
    run(LAYOUTS[layout][0], a_last_backward_without_sync, layout)


def test_an_autocast_around_the_step_leaves_the_backward_alone():
    model, value = nn.Linear(1, 1, bias=False), 1 + 2**-12

    def loss_fn(rows):
        with torch.autocast("cpu", enabled=False):
            return Sum(model(rows).sum())

    with torch.autocast("cpu"):
        assert Step(model, sgd(model.parameters()))(loss_fn, torch.tensor([[value]])).grad_norm == value

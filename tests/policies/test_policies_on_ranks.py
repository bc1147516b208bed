"""Policies and statistics give the one-process result under sharding."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from policy_rules import RULES, by_unit, gradients, total
from torch import nn

from harness import spies
from harness.faults import Fault
from harness.layouts import LAYOUTS, build
from harness.model import Net, make_batch, summed_loss
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Layout, LayoutError, Step, Sum, grad_stats, policies


def gradient_of(oracle, batch):
    oracle.optimizer.zero_grad()
    loss, count = oracle.loss(oracle.model, batch)
    (loss / count).backward()
    return gradients(oracle.model)


def assert_same_stats(stats, grads):
    assert stats.norms == pytest.approx({name: grad.norm().item() for name, grad in grads.items()}, rel=1e-4)
    assert stats.norm == pytest.approx(total(grads.values()), rel=1e-5)
    assert stats.modules["blocks.1"] == pytest.approx(total(g for n, g in grads.items() if "blocks.1." in n), rel=1e-5)
    assert (stats.zeros, stats.nonfinite) == (sum(int((grad == 0).sum()) for grad in grads.values()), [])


def every_policy(layout):
    setup, oracle = build(layout, Net()), Oracle(Net())
    optimizer = sgd(setup.parameters())
    for name, make in RULES.items():
        print(name)
        policy, rule = make()
        step = Step(setup.model, optimizer, layout=setup.layout(), clip=policy, stats_every=2)
        for seed in range(2):
            batch = make_batch(2 * setup.data_ranks, seed + len(name))
            report, grads = step(setup.loss_fn, setup.share(batch)), gradient_of(oracle, batch)
            if seed == 0:
                assert_same_stats(report.stats, grads)
            else:
                assert report.stats is None
            assert report.grad_norm == pytest.approx(total(grads.values()), rel=1e-5)
            rule(oracle.model)
            assert report.clipped_norm == pytest.approx(total(grads.values()), rel=1e-5)
            oracle.optimizer.step()
        oracle.assert_same_change(setup.weights())


ON_FOUR = [pytest.param(name, marks=pytest.mark.slow) for name in ("hsdp", "fsdp × tp", "1f1b × fsdp")]


@pytest.mark.parametrize("layout", ["one process", "ddp", "fsdp1 original", "zbv", *ON_FOUR])
def test_every_policy(layout):
    run(LAYOUTS[layout][0], every_policy, layout, reuse=True)


def statistics_in_a_loop_of_ones_own(layout):
    setup, batch = build(layout, Net()), make_batch(8)
    share, count = setup.share(batch), (batch["labels"] != -100).sum()
    (summed_loss(setup.model(share["tokens"]), share["labels"]) * setup.data_ranks / count).backward()
    grad_stats(setup.model)
    with spies.collectives() as counts:
        stats = grad_stats(setup.model)
    assert counts == {"allreduce_": 1, "control": 1}
    assert_same_stats(stats, gradient_of(Oracle(Net()), batch))


@pytest.mark.parametrize("layout", ["ddp", "fsdp1 original", "fsdp × tp"])
def test_statistics_in_a_loop_of_ones_own(layout):
    run(LAYOUTS[layout][0], statistics_in_a_loop_of_ones_own, layout, reuse=True)


def stages_with_equal_names():
    stage = nn.Linear(2, 1, bias=False)
    stage.weight.grad = torch.tensor([[0.0, [3.0, math.nan][dist.get_rank()]]])
    stats = grad_stats(stage, layout=Layout(stage, stages=dist.group.WORLD))
    assert (list(stats.norms), stats.norms["0:weight"]) == (["0:weight", "1:weight"], 3)
    assert (stats.zeros, stats.nonfinite) == (2, ["1:weight"])


def a_skip_names_its_cause():
    setup, records = build("1f1b"), []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("truestep").addHandler(handler)
    step, seen = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=1), []

    def in_the_third(rows):
        seen.append(rows)
        return dist.get_rank() == 0 and len(seen) == 3

    batch = make_batch(4) | {"labels": torch.zeros(4, 4, dtype=torch.int64)}
    block = next(iter(setup.modules[0].blocks.values()))
    fault = Fault(block, "forward", in_the_third, error=None)
    assert step(setup.loss_fn, batch).skip_reason.startswith("non-finite loss, first in microbatch 2 on rank 1; ")
    fault.remove()
    if dist.get_rank() == 1:
        block.up.bias.register_hook(lambda grad: grad * math.inf)
    assert step(setup.loss_fn, batch).skip_reason == "non-finite gradient in blocks.2.up.bias"
    assert [record.getMessage()[:26] for record in records] == [
        f"Skipped step {index}: non-finite" for index in (0, 1) if dist.get_rank() == 0
    ]


def units_of_plain_pieces():
    whole = nn.ParameterDict({"rows": torch.randn(4, 3), "columns": torch.randn(3, 4), "bias": torch.randn(4)})
    grads, cuts = {name: torch.randn_like(param) for name, param in whole.items()}, {"rows": 0, "columns": 1, "bias": 0}

    def own(tensors):
        return {name: tensor.detach().chunk(2, cuts[name])[dist.get_rank()].clone() for name, tensor in tensors.items()}

    def loss_fn(_):
        linear = sum((model[name] * grad).sum() for name, grad in own(grads).items())
        return Sum(linear - linear.detach())

    model = nn.ParameterDict(own(whole))
    layout, optimizer = Layout(model, sharded={"*": dist.group.WORLD}), torch.optim.SGD(model.parameters(), lr=1.0)
    with pytest.raises(LayoutError, match="cut_along"):
        Step(model, optimizer, layout=layout, clip=policies.AGC())
    Step(model, optimizer, layout=layout, clip=policies.AGC(0.5, cut_along=cuts))(loss_fn, torch.ones(1))
    for name, param in whole.items():
        param.grad = grads[name]
    by_unit(0.5)(whole)
    torch.testing.assert_close(dict(model.items()), own({name: param - param.grad for name, param in whole.items()}))


def merged_parameters_are_refused():
    setup = build("fsdp1 flat")
    for policy in (policies.AGC(), policies.AdaGC(), {"*": 1.0}):
        with pytest.raises(LayoutError, match="use_orig_params=True"):
            Step(setup.model, sgd(setup.parameters()), clip=policy)


@pytest.mark.parametrize(
    "case", [stages_with_equal_names, a_skip_names_its_cause, units_of_plain_pieces, merged_parameters_are_refused]
)
def test_on_two_ranks(case):
    run(2, case)

"""Dtypes and master weights where ranks hold different parts of the model or of the optimizer."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import ZeroRedundancyOptimizer

from harness.layouts import build
from harness.model import Net, make_batch
from harness.oracle import sgd
from harness.ranks import run
from truestep import LayoutError, Step, policies


def with_masters(layout):
    setup = build(layout, Net(tied=True).bfloat16())
    return setup, Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), grad_dtype=torch.float32)


def another_stages_state_is_refused(folder):
    _, step = with_masters("1f1b")
    states = [None, None]
    dist.all_gather_object(states, step.state_dict())
    with pytest.raises(ValueError, match="has no master for 'blocks"):
        step.load_state_dict(states[1 - dist.get_rank()])


def tied_masters_load_onto_one_rank(folder):
    setup, step = with_masters("1f1b")
    step(setup.loss_fn, make_batch(4))
    dcp.save({"step": step}, checkpoint_id=folder)
    _, loaded = with_masters("zbv")
    dcp.load({"step": loaded}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        masters = loaded._plan.updater.masters[0].tensors.values()
        assert sum(torch.equal(master, step.state_dict()["masters"]["embed.weight"]) for master in masters) == 2


def tied_weights_with_different_grad_dtypes(folder):
    setup = build("1f1b", Net(tied=True).bfloat16())
    if dist.get_rank() == 0:
        setup.modules[0].embed.weight.grad_dtype = torch.float32
    with pytest.raises(LayoutError, match="different grad_dtype"):
        Step(setup.model, sgd(setup.parameters()), layout=setup.layout())(setup.loss_fn, make_batch(4))


def a_sharded_optimizer_reports_the_clipped_norm(folder):
    norms = []
    for make in (sgd, lambda params: ZeroRedundancyOptimizer(params, torch.optim.SGD, lr=0.5)):
        setup = build("ddp", Net().half())
        options = {"grad_dtype": torch.float32, "loss_scale": 2**15, "clip": policies.AGC(), "microbatch": 1}
        batch = {name: rows[:1].expand(64, -1) for name, rows in make_batch(1).items()}
        step = Step(setup.model, make(setup.parameters()), **options)
        norms.append(step(setup.loss_fn, batch).clipped_norm)
    assert norms[0] == norms[1]


@pytest.mark.parametrize(
    "case",
    [
        another_stages_state_is_refused,
        tied_masters_load_onto_one_rank,
        tied_weights_with_different_grad_dtypes,
        a_sharded_optimizer_reports_the_clipped_norm,
    ],
)
def test_on_two_ranks(case, tmp_path):
    run(2, case, tmp_path, reuse=True)

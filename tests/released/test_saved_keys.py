"""The keys of a Step's saved state, which never change.

`torch.distributed.checkpoint` refuses an old checkpoint over one missing key, before truestep's code runs. New state
goes inside the JSON text under "policies".
"""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from harness.ranks import run
from truestep import Layout, Step, Sum, policies

SIZE = {"size", "fits", "fails", "calm", "patience", "strained"}
SCALE = {"scale", "quiet", "overflows"}


def two_layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False)).bfloat16()


def state_of(model, wrap=lambda optimizer: optimizer, **options):
    """Before the first step, as a checkpoint is loaded into that. The keys must be the same after it."""
    step = Step(model, wrap(torch.optim.SGD(model.parameters(), lr=0.1)), grad_dtype=torch.float32, **options)
    before = step.state_dict()
    step(lambda rows: Sum(model(rows).sum()), torch.ones(2, 2, dtype=torch.bfloat16))
    assert keys_of(step.state_dict()) == keys_of(before)
    assert histories(step.state_dict()) == histories(before)
    return before


def keys_of(state):
    return {name: set(value) if isinstance(value, dict) else type(value) for name, value in state.items()}


def histories(state):
    saved = json.loads(state["policies"])
    return {keyword: (kind, None if history is None else set(history)) for keyword, (kind, history) in saved.items()}


def test_the_whole_set():
    state = state_of(two_layers())
    assert state["version"] == 1
    assert keys_of(state) == {
        "version": int,
        "counters": {"steps", "skips", "skips_in_a_row", "count", "count_per_token"},
        "microbatch": SIZE,
        "evaluation_microbatch": SIZE,
        "policies": str,
        "masters": {"0.weight", "0.bias", "1.weight"},
    }
    assert histories(state) == {"clip": ("Norm", set()), "skip": (None, None), "loss_scale": (None, None)}


@pytest.mark.parametrize(
    ("keyword", "make", "kind", "history"),
    [
        ("clip", lambda: 1.0, "Norm", set()),
        ("clip", lambda: policies.Norm(1.0, 1), "Norm", set()),
        ("clip", lambda: {"0.*": 1.0}, "Groups", set()),
        ("clip", lambda: policies.Value(1.0), "Value", set()),
        ("clip", policies.AGC, "AGC", set()),
        ("clip", policies.AutoClip, "AutoClip", {"norms"}),
        ("clip", policies.ZClip, "ZClip", {"first_norms", "moments"}),
        ("clip", policies.AdaGC, "AdaGC", {"steps", "references"}),
        ("skip", policies.Spikes, "Spikes", {"loss", "norm"}),
        ("loss_scale", policies.LossScale, "LossScale", SCALE),
        ("loss_scale", lambda: "dynamic", "LossScale", SCALE),
        ("loss_scale", lambda: 8.0, None, None),
    ],
)
def test_each_policy(keyword, make, kind, history):
    assert histories(state_of(two_layers(), **{keyword: make()}))[keyword] == (kind, history)


def under_accelerate():
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    return state_of(two_layers(), lambda optimizer: AcceleratedOptimizer(optimizer, scaler=scaler))


def test_a_frameworks_grad_scaler_is_saved_as_a_loss_scale():
    pytest.importorskip("accelerate")
    assert histories(run(1, under_accelerate)[0])["loss_scale"] == ("LossScale", SCALE)


def names_of_masters():
    model = two_layers()
    pieces = state_of(
        model, layout=Layout(model, sharded={"1.weight": dist.group.WORLD}, partial={"0.*": dist.group.WORLD})
    )
    flat = [
        state_of(FullyShardedDataParallel(two_layers(), use_orig_params=original, device_id=torch.device("cpu")))
        for original in (True, False)
    ]
    return [set(state["masters"]) for state in (pieces, *flat)]


def test_masters_that_are_not_saved_by_parameter():
    for rank, names in enumerate(run(2, names_of_masters)):
        assert names == [
            {"0.weight", "0.bias", f"1.weight[{rank} of 2]"},
            {"0:0.weight and its FSDP1 unit"},
            {"0:_flat_param and its FSDP1 unit"},
        ]

"""Saving a Step, and going on as if nothing had happened."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from harness.faults import Fault
from harness.layouts import build
from harness.model import Net, make_batch
from harness.ranks import run
from truestep import Step, Sum, policies

# Written by the first release, and never to be written again: every later one must open it.
FIXTURE = Path(__file__).with_name("step_state_v1.pt")
CLIPS = {
    "zclip": lambda: policies.ZClip(warmup=2),
    "adagc": lambda: policies.AdaGC(warmup=2),
    "auto": policies.AutoClip,
}


class Run:
    """bf16 weights with masters, a dynamic loss scale, two policies, and memory for two rows."""

    def __init__(self, layout="one process", clip="zclip"):
        self.setup = build(layout, Net(tied=True).bfloat16())
        self.optimizer = torch.optim.AdamW(self.setup.parameters(), lr=0.01)
        self.build(clip)
        Fault(self.setup.modules[0].head, "forward", lambda rows: rows > 2)

    def build(self, clip="zclip"):
        self.step = Step(
            self.setup.model,
            self.optimizer,
            layout=self.setup.layout(),
            clip=CLIPS[clip](),
            skip=policies.Spikes(4, sigmas=1),
            loss_scale=policies.LossScale(256, interval=2),
            grad_dtype=torch.float32,
        )

    def take(self, seeds):
        return [self.step(self.setup.loss_fn, self.setup.share(make_batch(8, seed))) for seed in seeds]

    def checkpoint(self):
        model, optimizer = get_state_dict(self.setup.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load(self, folder):
        state = self.checkpoint()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            self.setup.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        return self


def plain(state):
    return {name: value for name, value in state.items() if name != "masters"}


@pytest.mark.parametrize("clip", CLIPS)
def test_a_resumed_run_is_bit_equal(clip):
    unbroken, resumed, file = Run(clip=clip), Run(clip=clip), io.BytesIO()
    assert unbroken.take(range(5))[0].retries
    torch.save([part.state_dict() for part in (unbroken.step, unbroken.setup.model, unbroken.optimizer)], file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip((resumed.step, resumed.setup.model, resumed.optimizer), saved, strict=True):
        part.load_state_dict(state)
    assert resumed.take(range(5, 12)) == unbroken.take(range(5, 12))
    torch.testing.assert_close(
        resumed.step.state_dict()["masters"], unbroken.step.state_dict()["masters"], rtol=0, atol=0
    )


def test_an_optimizer_may_be_loaded_before_its_step_is_built():
    unbroken, resumed, stock = Run(), Run(), Run()
    unbroken.take(range(3))
    saved = copy.deepcopy(unbroken.optimizer.state_dict())
    for each in (resumed, stock):
        each.step.close()
        each.setup.model.load_state_dict(unbroken.setup.model.state_dict())
        each.optimizer.load_state_dict(saved)
        assert each.optimizer.state_dict()["state"][0]["exp_avg"].dtype == torch.bfloat16
    stock.optimizer.step()  # From here on the state is the optimizer's own.
    for each in (resumed, stock):
        each.build()
    assert not torch.equal(stock.optimizer.state_dict()["state"][0]["exp_avg"], saved["state"][0]["exp_avg"])
    resumed.step.load_state_dict(unbroken.step.state_dict())
    assert resumed.take(range(3, 6)) == unbroken.take(range(3, 6))
    torch.testing.assert_close(
        resumed.optimizer.state_dict()["state"], unbroken.optimizer.state_dict()["state"], rtol=0, atol=0
    )


def save_and_go_on(folder):
    unbroken = Run("fsdp", "adagc")
    unbroken.take(range(4))
    dcp.save(unbroken.checkpoint(), checkpoint_id=folder)
    state = unbroken.step.state_dict()
    saved = plain(state), {name: master.full_tensor() for name, master in state["masters"].items()}
    resumed = Run("fsdp", "adagc").load(folder)
    assert resumed.take(range(4, 7)) == unbroken.take(range(4, 7))
    torch.testing.assert_close(resumed.setup.weights(), unbroken.setup.weights(), rtol=0, atol=0)
    return saved


def load_elsewhere(folder):
    resumed = Run("ddp", "adagc").load(folder)
    state = copy.deepcopy(resumed.step.state_dict())
    assert resumed.take([4])[0].retries == 0
    return plain(state), state["masters"]


def test_through_a_distributed_checkpoint_and_onto_another_layout(tmp_path):
    state, masters = run(2, save_and_go_on, tmp_path)[0]
    for loaded, loaded_masters in run(4, load_elsewhere, tmp_path):
        assert loaded == state
        torch.testing.assert_close(loaded_masters, masters, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"version": 2}, "version 2"),
        (lambda state: {"state": {}, "param_groups": []}, "not a Step's state"),
        (lambda state: state | {"policies": state["policies"].replace('"quiet"', '"other"')}, "damaged"),
        (lambda state: state | {"policies": state["policies"][:-9]}, "damaged"),
        (lambda state: state | {"counters": {"steps": 1}}, "damaged"),
        (lambda state: state | {"microbatch": state["microbatch"] | {"size": "2"}}, "damaged"),
        (lambda state: state | {"masters": state["masters"] | {"embed.weight": torch.ones(1)}}, r"has shape \[1\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    other, fresh = Run(), Run()
    other.take(range(3))
    before = copy.deepcopy(fresh.step.state_dict())
    with pytest.raises(ValueError, match=message):
        fresh.step.load_state_dict(change(other.step.state_dict()))
    assert plain(fresh.step.state_dict()) == plain(before)
    torch.testing.assert_close(fresh.step.state_dict()["masters"], before["masters"], rtol=0, atol=0)


@pytest.mark.parametrize("keyword", ["clip", "skip", "loss_scale"])
@pytest.mark.parametrize("saved_with", [None, "Other"])
def test_a_new_policy_starts_afresh_and_the_rest_loads(keyword, saved_with):
    other, resumed = Run(), Run()
    other.take(range(3))
    state, fresh = other.step.state_dict(), json.loads(resumed.step.state_dict()["policies"])
    histories = json.loads(state["policies"])
    assert histories[keyword] != fresh[keyword]
    resumed.step.load_state_dict(state | {"policies": json.dumps(histories | {keyword: [saved_with, None]})})
    loaded = resumed.step.state_dict()
    assert json.loads(loaded["policies"]) == histories | {keyword: fresh[keyword]}
    assert loaded["counters"] == state["counters"]
    torch.testing.assert_close(loaded["masters"], state["masters"], rtol=0, atol=0)


def fixture_step():
    model = torch.nn.Linear(2, 1, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    options = {"clip": policies.ZClip(warmup=2), "skip": policies.Spikes(), "loss_scale": "dynamic"}
    step = Step(model, torch.optim.SGD(model.parameters(), lr=2**-12), grad_dtype=torch.float32, **options)
    return step, lambda rows: Sum(model(rows.bfloat16()).sum())


def test_version_1_opens_whole():
    step, loss_fn = fixture_step()
    step.load_state_dict(torch.load(FIXTURE, weights_only=True))
    state = step.state_dict()
    assert (state["counters"]["steps"], state["counters"]["skips"], state["microbatch"]["size"]) == (3, 1, 1)
    assert state["masters"]["weight"].tolist() == [[1 - 3 * 2**-14, 1.0]]
    assert json.loads(state["policies"])["clip"][1]["moments"] == [0.375, 0.125**2]
    assert json.loads(state["policies"])["skip"][1]["norm"] == [0.25, 0.5]
    report = step(loss_fn, torch.tensor([[0.25, 0.0], [0.0, 0.0]]))
    assert (report.loss_scale, report.microbatch) == (2**15, 1)

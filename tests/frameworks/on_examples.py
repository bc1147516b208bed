"""The examples, the page and the docstrings."""

import contextlib
import doctest
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from framework_setup import forget_accelerator

from harness.device import DEVICE, ON_GPU
from harness.oracle import Oracle, whole_weights
from truestep import Step
from truestep.integrations import lightning, transformers

ROOT = Path(__file__).parents[2]


def printed_losses(name):
    path = [str(ROOT / "examples"), *sys.path]
    with mock.patch.object(sys, "path", path), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / name))
    found = [[float(loss) for loss in re.findall(r"\bloss[': ]+([\d.]+)", output.getvalue())]]
    dist.broadcast_object_list(found)
    return found[0]


def learns(losses):
    return len(losses) == 8 and losses[-1] < 0.7 * losses[0]


def case_trainer():
    assert learns(printed_losses("with_trainer.py"))


def case_accelerate():
    assert learns(printed_losses("with_accelerate.py"))


def case_lightning():
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("the example takes a GPU for each rank")
    losses = printed_losses("with_lightning.py")
    assert learns(losses[:8])
    assert learns(losses[8:])


def case_flow_matching_equals_one_process():
    example = runpy.run_path(str(ROOT / "examples/flow_matching.py"))
    model, report = example["main"](DEVICE.type)
    weights, metrics = whole_weights(model), {}

    def loss(model, batch):
        wide = {name: rows.double() if rows.is_floating_point() else rows for name, rows in batch.items()}
        errors, policy, reward = example["terms"](model, wide)
        reward = reward[chosen := batch["explores"]]
        found = {"flow": errors.mean(), "reward": reward.mean(), "lowest_reward": reward.min()}
        found |= {"largest_error": errors.max(), "explorers": chosen.sum()}
        metrics.update({name: value.item() for name, value in found.items()})
        return errors.mean() + example["POLICY_WEIGHT"] * policy[chosen].mean(), 1

    oracle = Oracle(example["Velocity"](), lambda params: torch.optim.AdamW(params, lr=0.01), 1.0, loss)
    last = [oracle.step(example["make_batch"](index)) for index in range(example["STEPS"])][-1]
    oracle.assert_same_change(weights, 1e-4)
    assert (report.loss, report.grad_norm) == pytest.approx(last[:2], rel=1e-4)
    assert report.metrics == pytest.approx(metrics, rel=1e-4)


def written_for_the_cpu():
    if ON_GPU:
        pytest.skip("these examples are written for the CPU")


def case_page():
    written_for_the_cpu()
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {"__name__": __name__}
    for block in blocks:
        forget_accelerator()
        exec(block, names)
    assert names["report"].count == 2 * 4 * 3
    assert names["trainer"].callback_metrics["grad_norm"] > 0


def case_docstrings():
    written_for_the_cpu()
    public = [getattr(module, name) for module in (lightning, transformers) for name in module.__all__]
    for item in public:
        forget_accelerator()
        (example,) = (test for test in doctest.DocTestFinder().find(item) if test.examples)
        example.globs = {"torch": torch, "Step": Step}
        assert doctest.DocTestRunner().run(example).failed == 0

"""Under each stage of ZeRO, a step that spills is the one that fits, and a coupled loss is not cut."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from deepspeed_cases import Trial, share

from harness.faults import Fault
from harness.model import make_batch, summed_loss
from harness.ranks import run
from truestep import Mean

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")


def scarce(trial, most):
    def armed(rows):
        is_spilling = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        return dist.get_rank() == 1 and rows > most and torch.is_grad_enabled() and not is_spilling

    return Fault(trial.net.blocks["1"], "forward", armed)


def centred(model, batch):
    logits = model(batch["tokens"])
    return summed_loss(logits - logits.mean(0), batch["labels"]), (batch["labels"] != -100).sum()


def by_share(model, batch):
    shares = [{name: field.chunk(2)[rank] for name, field in batch.items()} for rank in range(2)]
    return map(sum, zip(*(centred(model, each) for each in shares), strict=True))


def spilling(stages):
    for stage in stages:
        trial = Trial(stage)
        scarce(trial, 0)
        report = trial.follow(make_batch(4))
        assert (report.microbatch, report.spilled > 0) == (1, dist.get_rank() == 1)
        trial.check_weights()
        trial = Trial(stage, loss=by_share)
        scarce(trial, 2)
        batch = make_batch(8)
        report = trial.step(lambda rows, engine=trial.engine: Mean(*centred(engine, rows)), share(batch))
        trial.oracle.follow(report, batch)
        assert report.microbatch == 4
        trial.check_weights()


@pytest.mark.parametrize("stages", [[3], pytest.param([0, 1, 2], marks=pytest.mark.slow)], ids=str)
def test_spilling(stages):
    run(2, spilling, stages, frameworks=True, timeout=300)

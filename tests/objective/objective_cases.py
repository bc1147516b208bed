"""Objectives of the whole batch, and the step that one float64 process takes on them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from harness.device import DEVICE
from harness.model import VOCABULARY, Block, Net, summed_loss
from harness.oracle import Oracle
from truestep import Cat, Mean, Sum


class Encoder(Net):
    """With a temperature that no forward uses."""

    def __init__(self, block=Block):
        super().__init__(block=block)
        del self.blocks["2"], self.blocks["3"]
        self.log_scale = nn.Parameter(torch.ones(1, device=DEVICE))


def views(model, batch):
    logits = model(batch["tokens"])
    return {"first": Cat(logits[:, 0]), "second": Cat(logits[:, 1:].mean(1))}


def contrast(net, whole):
    first, second = (normalize(whole[name].double()) for name in ("first", "second"))
    scores = first @ second.T * net.log_scale.exp()
    return cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def overlaps(model, batch):
    shares, wanted = model(batch["tokens"]).softmax(-1), one_hot(batch["tokens"], VOCABULARY)
    return {"both": Sum((shares * wanted).sum((0, 1))), "either": Sum((shares + wanted).sum((0, 1)))}


def two_means(model, batch):
    logits = model(batch["tokens"])
    sure = logits.amax(-1) > logits.amin(-1) + 1.5
    counted = (batch["labels"] != -100).sum()
    return {
        "labelled": Mean(summed_loss(logits, batch["labels"]), counted),
        "sure": Mean(logits[sure].square().sum(), sure.sum()),
    }


def routing(model, batch):
    shares = model(batch["tokens"]).flatten(0, 1).softmax(-1)
    chosen = one_hot(shares.argmax(-1), VOCABULARY)
    return {"probability": Mean(shares.sum(0), len(shares)), "chosen": Mean(chosen.sum(0), len(shares))}


# name: (the first function, the objective)
OBJECTIVES = {
    "negatives": (views, contrast),
    "dice": (overlaps, lambda _, whole: 1 - (2 * whole["both"] / whole["either"]).mean()),
    "two means": (two_means, lambda _, whole: whole["labelled"] + 0.1 * whole["sure"]),
    "balance": (routing, lambda _, whole: VOCABULARY * (whole["probability"] * whole["chosen"]).sum()),
}


def combined(values):
    return {name: each.total / each.count if isinstance(each, Mean) else each.value for name, each in values.items()}


class Whole(Oracle):
    def __init__(self, net, name, **options):
        values, objective = OBJECTIVES[name] if isinstance(name, str) else name
        super().__init__(
            copy.deepcopy(net), loss=lambda net, batch: (objective(net, combined(values(net, batch))), 1), **options
        )

    def follow(self, report, batch, tolerance=1e-5):
        loss, norm, _ = self.step(batch)
        assert report.applied, report.skip_reason
        assert (report.loss, report.grad_norm) == pytest.approx((loss, norm), rel=tolerance)
        assert report.count is None


def take(step, name, model, net, batch):
    values, objective = OBJECTIVES[name]
    return step(lambda microbatch: values(model, microbatch), batch, objective=lambda whole: objective(net, whole))

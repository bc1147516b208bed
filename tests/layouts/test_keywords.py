"""`Pipeline(keywords=)` gives every stage what goes with the microbatch that it runs."""

import copy

import pytest
import torch
import torch.distributed as dist
from layout_tools import tokens_of
from torch import nn

from harness.faults import Fault
from harness.model import Net, loss_of, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import LayoutError, Pipeline, Step


class Gated(Net):
    """Each block is gated by row. How wide a stage's output is depends on a field that is not among the inputs."""

    def forward(self, x, *, gate, width):
        x = x if self.embed is None else self.embed(x)[:, :width]
        for block in self.blocks.values():
            x = block(x) * gate
        return x if self.head is None else self.head(x)


def keywords_of(microbatch):
    return {"gate": microbatch["gate"][:, None, None], "width": microbatch["labels"].size(1)}


def whole_loss(model, batch):
    return summed_loss(model(batch["tokens"], **keywords_of(batch)), batch["labels"]), (batch["labels"] != -100).sum()


def with_keywords():
    rank, group = dist.get_rank(), dist.group.WORLD
    for schedule, indices in (("1F1B", [rank]), ("ZBVZeroBubble", [rank, 3 - rank])):
        oracle = Oracle(Gated(), clip=0.5, loss=whole_loss)
        stages = [copy.deepcopy(Gated().as_stage(index, 2 * len(indices))) for index in indices]
        pipe = Pipeline(stages, group=group, inputs=tokens_of, keywords=keywords_of, schedule=schedule)
        step = Step(pipe, sgd(nn.ModuleList(stages).parameters()), clip=0.5)
        fault = Fault(stages[0], "forward", lambda rows: rank == 1 and rows > 2)
        for rows, width in ((7, 4), (7, 3), (1, 3)):
            batch = make_batch(rows, width) | {"gate": torch.linspace(0.5, 1.2, rows)}
            batch["labels"] = batch["labels"][:, :width]
            evaluated = step.evaluate(lambda *args: {"loss": loss_of(*args)[0]}, batch)
            oracle.follow(report := step(loss_of, batch), batch)
            assert evaluated["loss"] == pytest.approx(report.loss)
        assert fault.fired or rank == 0
        oracle.assert_same_change(whole_weights(*stages))

    stage = Gated().as_stage(rank, 2)
    for inputs, keywords, error, match in (
        (tokens_of, keywords_of if rank else None, LayoutError, "keywords= on all or none"),
        (tokens_of, tokens_of, Exception, "must return a dict"),
        (lambda rows: {"x": rows["tokens"], "gate": rows["gate"]}, keywords_of, Exception, "both give .* 'gate'"),
    ):
        pipe = Pipeline(stage, group=group, inputs=inputs, keywords=keywords)
        with pytest.raises(error, match=match):
            Step(pipe, sgd(stage.parameters()))(loss_of, batch)


def test_every_stage_gets_its_microbatchs_keywords_through_cuts_and_padding():
    run(2, with_keywords)

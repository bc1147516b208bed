"""Batches of uneven rows, a small model that attends over them, and a step beside the padded batch's in float64."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from harness.device import on_device
from harness.faults import out_of_memory
from harness.model import VOCABULARY, WIDTH, Block, Net
from harness.oracle import Oracle, sgd
from truestep import Mean, Sequences, Step

LENGTHS = json.loads((Path(__file__).parents[2] / "benchmarks" / "data" / "lengths.json").read_text())
UNEVEN = [9, 150, 3, 41, 12, 140, 37, 5]


def padded(lengths=UNEVEN, *, width=0, left=False, positions=False, seed=0):
    """The first third of each row is a prompt, which does not count."""
    lengths = torch.tensor(lengths, dtype=torch.int64)[:, None]
    width = width or int(lengths.max())
    places = torch.arange(width) - (width - lengths) * left
    mask = (places >= 0) & (places < lengths)
    ids = torch.randint(1, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(seed)) * mask
    labels = ids.masked_fill(~mask | (places <= lengths // 3), -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return on_device(batch | ({"position_ids": places * mask} if positions else {}))


def packed(lengths=UNEVEN, seed=0):
    batch = padded(lengths, positions=True, seed=seed)
    mask = batch.pop("attention_mask").bool()
    return {name: field[mask][None] for name, field in batch.items()}


class Attending(Net):
    """Causal attention with absolute positions. It keeps packed sequences apart, unless it is `careless`."""

    def __init__(self, careless=False, block=Block):
        super().__init__(block=block)
        self.careless = careless
        del self.blocks["2"], self.blocks["3"]

    def forward(self, input_ids, attention_mask=None, position_ids=None, **_):
        columns = torch.arange(input_ids.size(1), device=input_ids.device)
        positions = columns.expand_as(input_ids) if position_ids is None or self.careless else position_ids
        x = self.embed(input_ids)
        x = self.blocks["0"](x + (positions[..., None] * torch.arange(WIDTH).to(x) / 8).sin())
        sequence = (positions == 0).cumsum(1) if attention_mask is None else attention_mask
        sees = (sequence[:, :, None] == sequence[:, None]) & (columns[:, None] >= columns)
        return self.head(self.blocks["1"](x + scaled_dot_product_attention(x, x, x, sees)))


def next_token(logits, batch):
    labels = batch["labels"][:, 1:]
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten(), reduction="sum"), (labels != -100).sum()


def language_loss(model, batch):
    return next_token(model(**batch), batch)


def summed_over(loss):
    """For the oracle, over one batch or a list of them."""

    def total(model, batches):
        batches = batches if isinstance(batches, list) else [batches]
        return map(sum, zip(*(loss(model, batch) for batch in batches), strict=True))

    return total


def is_spilling():
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Beside:
    """`shapes` has the microbatches of the latest step without its trials, and `fits(rows, width)` is the memory."""

    def __init__(self, model=None, loss=language_loss, split=None, fits=lambda rows, width: True, **options):
        self.model, self.loss, self.fits = model or Attending(), loss, fits
        self.oracle = Oracle(self.model, loss=summed_over(loss))
        self.step = Step(self.model, sgd(self.model.parameters()), split=split or Sequences(), **options)
        self.shapes, self.tried = [], []

    def loss_fn(self, microbatch):
        shape = tuple(microbatch["input_ids"].shape)
        (self.tried if self.step._plan.in_trial else self.shapes).append(shape)
        if not self.fits(*shape) and not is_spilling():
            raise out_of_memory()
        return Mean(*self.loss(self.model, microbatch))

    def follow(self, batch):
        self.shapes, self.tried = [], []
        report = self.step(self.loss_fn, batch)
        self.oracle.follow(report, batch)
        self.oracle.assert_same_change(dict(self.model.named_parameters()), tolerance=1e-4)
        return report

    def refuses(self, batch, match, error=ValueError):
        before = copy.deepcopy(self.model.state_dict())
        with pytest.raises(error, match=match):
            self.step(self.loss_fn, batch)
        torch.testing.assert_close(self.model.state_dict(), before, rtol=0, atol=0)


class Smearing(nn.Module):
    """A causal convolution, which runs from one packed sequence into the next."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=2)

    def forward(self, x):
        return x + self.conv(x.mT).mT[:, : x.size(1)]

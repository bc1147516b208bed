"""A small language model, and batches with uneven token counts."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu

from harness.device import DEVICE, on_device
from truestep import Max, Mean, Sum

VOCABULARY, WIDTH, LENGTH, BLOCKS = 12, 8, 4, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(gelu(self.up(self.norm(x))))


class Net(nn.Module):
    """Built with the same weights everywhere. A pipeline stage is a Net with some of its parts removed."""

    def __init__(self, tied=False, block=Block):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.embed = nn.Embedding(VOCABULARY, WIDTH)
            self.blocks = nn.ModuleDict({str(index): block() for index in range(BLOCKS)})
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.to(DEVICE)

    def forward(self, x):
        for part in (self.embed, *self.blocks.values(), self.head):
            x = x if part is None else part(x)
        return x

    def as_stage(self, index, count):
        for name in list(self.blocks):
            if int(name) * count // BLOCKS != index:
                del self.blocks[name]
        self.embed = self.embed if index == 0 else None
        self.head = self.head if index == count - 1 else None
        return self


def make_batch(rows, seed=0, length=LENGTH):
    """Row i has its own share of counted tokens; some rows have none."""
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(VOCABULARY, (2, rows, length), generator=generator)
    counted = torch.rand(rows, length, generator=generator) < torch.rand(rows, 1, generator=generator) * 1.3
    counted[:1, :1] = True
    return on_device({"tokens": tokens, "labels": labels.masked_fill(~counted, -100)})


def summed_loss(logits, labels):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(wide.flatten(0, 1), labels.flatten(), reduction="sum")


def loss_of(logits, microbatch):
    labels = microbatch["labels"]
    count = (labels != -100).sum()
    metrics = {
        "counted": Sum(count),
        "largest_label": Max(labels),
        "token": Mean(microbatch["tokens"].sum(), labels.numel()),
    }
    return Mean(summed_loss(logits, labels), count), metrics

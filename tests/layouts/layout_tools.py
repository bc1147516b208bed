"""What the layout tests share."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from harness.model import VOCABULARY, WIDTH, loss_of, make_batch
from harness.oracle import Oracle, sgd, whole_weights
from truestep import Layout, Pipeline, Step


class Vector(nn.Module):
    """Weights of zero. The gradient of the output is the sum of the rows given."""

    def __init__(self, size=1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, rows):
        return (rows * self.weight).sum()


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def tokens_of(microbatch):
    return microbatch["tokens"]


class Chain(nn.Module):
    """Parts that each take what the one before returned. A stage is a Chain of some of them."""

    def __init__(self, parts=()):
        super().__init__()
        for name, part in dict(parts).items():
            self.add_module(name, part)

    def forward(self, *values):
        for part in self.children():
            output = part(*values)
            values = output if isinstance(output, tuple) else (output,)
        return output


def chain(*middle):
    """An embedding, the given parts, and a head."""
    parts = [nn.Embedding(VOCABULARY, WIDTH), *middle, nn.Linear(WIDTH, VOCABULARY)]
    return Chain({f"part{index}": part for index, part in enumerate(parts)})


class Staged:
    """A Chain cut into stages of `sizes` parts, with its step and its oracle."""

    def __init__(self, whole, sizes, schedule="1F1B", group=None, wrap=None, tied=(), dynamic_shapes=False, **options):
        group = group or dist.group.WORLD
        self.oracle, parts = Oracle(whole, clip=0.5), whole.named_children()
        stages = [copy.deepcopy(Chain([next(parts) for _ in range(size)])) for size in sizes]
        rank = group.rank()
        v_shaped = schedule in ("ZBVZeroBubble", "DualPipeV")
        self.modules = [stages[rank], stages[-1 - rank]] if v_shaped else stages[rank :: group.size()]
        wrapped = [wrap(module) if wrap else module for module in self.modules]
        self.pipe = Pipeline(wrapped, group=group, inputs=tokens_of, schedule=schedule, dynamic_shapes=dynamic_shapes)
        trained = [param for module in self.modules for param in module.parameters() if param.requires_grad]
        self.optimizer = sgd(trained) if trained else None
        self.step = Step(self.pipe, self.optimizer, layout=Layout(self.pipe, tied=tied), clip=0.5, **options)

    def follow(self, batch=None, share=None, loss_fn=loss_of):
        batch = batch or make_batch(5)
        report = self.step(loss_fn, share or batch)
        self.oracle.follow(report, batch)
        if weights := whole_weights(*self.modules):
            self.oracle.assert_same_change(weights)
        return report


def half_of(batch, index):
    return {name: tensor.tensor_split(2)[index] for name, tensor in batch.items()}

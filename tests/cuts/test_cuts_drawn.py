"""Drawn forms of batch, losses, side effects and failures: the step is the whole batch's, or nothing has moved."""

import collections
import copy
import random

import pytest
import torch
import torch.distributed as dist
from scarcity import Memory, rows_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, logsigmoid

from harness import layouts
from harness.faults import out_of_memory
from harness.oracle import whole_weights
from harness.ranks import run
from truestep import Mean, Step

Sample = collections.namedtuple("Sample", "x y")
# name: (how to build it from x and y, how to get those back)
FORMS = {
    "dict": (lambda x, y: {"x": x, "y": y, "rows": len(x)}, lambda b: (b["x"], b["y"])),
    "tuple": (lambda x, y: (x, y), tuple),
    "named": (Sample, tuple),
    "collated": (lambda x, y: [x, tuple(map(repr, y[:, 0].tolist()))], lambda b: (b[0], column(map(float, b[1])))),
    "zipped": (lambda x, y: (tuple(x), tuple(y)), lambda b: (torch.stack(b[0]), torch.stack(b[1]))),
    "samples": (
        lambda x, y: [{"xy": row} for row in torch.cat([x, y], 1)],
        lambda b: torch.stack([sample["xy"] for sample in b]).split([6, 1], 1),
    ),
}
LOSSES = {
    "rows": lambda out, y, _: Mean((out - y).square().sum(), len(y)),
    "tokens": lambda out, y, _: Mean((out * (out > y)).square().sum(), int((out > y).sum())),
    "negatives": lambda out, y, _: Mean(
        cross_entropy(out @ out.flip(1).T, torch.arange(len(y)), reduction="sum"), len(y)
    ),
    "stacked": lambda out, y, _: Mean(-logsigmoid(out[: len(y) // 2] - out[len(y) // 2 :]).sum(), len(y) // 2),
    "adjacent": lambda out, y, _: Mean(-logsigmoid(out[::2] - out[1::2]).sum(), len(y) // 2),
    "by position": lambda out, y, _: Mean((out * y * torch.arange(len(y))[:, None]).sum(), len(y)),
    "whitened": lambda out, y, _: Mean((out * (y - y.mean())).sum(), len(y)),
    "mean of means": lambda out, y, _: Mean((out - y).square().mean(), 1),
    "given count": lambda out, y, b: Mean((out - y).square().sum(), b["rows"] if isinstance(b, dict) else len(y)),
}
EFFECTS = ("none", "none", "sums", "decays", "changes the batch", "batch norm")


def column(values):
    return torch.tensor(list(values), dtype=torch.float64)[:, None]


class Model(nn.Module):
    def __init__(self, effect):
        super().__init__()
        torch.manual_seed(0)
        self.effect, self.first, self.last = effect, nn.Linear(6, 8), nn.Linear(8, 4)
        self.norm = nn.BatchNorm1d(8) if effect == "batch norm" else nn.Identity()
        self.register_buffer("seen", torch.zeros(8))
        self.double()

    def forward(self, x):
        hidden = self.norm(self.first(x.mul_(2) if self.effect == "changes the batch" else x)).tanh()
        if self.effect in ("sums", "decays"):
            self.seen.mul_(0.9 if self.effect == "decays" else 1).add_(hidden.detach().sum(0))
        return self.last(hidden)


def check(seed):
    """Returns how each step ended."""
    draw, (rank, world) = random.Random(seed), (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)
    (build, read), loss = FORMS[draw.choice(list(FORMS))], LOSSES[draw.choice([*LOSSES, "rows", "tokens"])]
    model = Model(draw.choice(EFFECTS))
    plain, endings = copy.deepcopy(model), []
    if world > 1 and draw.random() < 0.5:
        fully_shard(model, mesh=layouts.mesh_of(a=world))
    data = {"layout": layouts.Layout(model, data=dist.group.WORLD)} if world > 1 else {}
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1), spill=draw.choice([None, None, False]), **data)

    def share(index, number):
        return build(*rows_of(sizes[index], 7, seed + index + 2 * number).double().split([6, 1], 1))

    def loss_fn(microbatch):
        calls[0] += 1
        x, y = read(microbatch)
        out = model(x)
        if rank == failing and calls[0] == once:
            out.register_hook(fail) if out.requires_grad and calls[0] % 2 else fail()
        memory.take(len(x) * (rank == failing))
        return loss(out, y, microbatch)

    for number in range(3):
        sizes, calls = [2 * draw.randint(1, 5) for _ in range(world)], [0]
        failing, once = draw.randrange(world), draw.randint(1, 12)
        memory = Memory(draw.choice([0, 1, 2, 3, 5, 10]), draw.choice([2, 4, 10, 10]))
        before, seen = whole_weights(model), model.seen.clone()
        try:
            report = step(loss_fn, share(rank, number))
        except torch.OutOfMemoryError:
            torch.testing.assert_close((whole_weights(model), model.seen), (before, seen), rtol=0, atol=0)
            endings.append("raised")
            continue
        plain.zero_grad()
        parts = []
        for index in sorted(range(world), key=lambda index: index == rank):
            plain.seen.copy_(seen)
            x, y = read(batch := share(index, number))
            parts.append(loss(plain(x), y, batch))
        if not (count := sum(part.count for part in parts)):
            assert not report.applied
            torch.testing.assert_close(whole_weights(model), before, rtol=0, atol=0)
            return endings
        (sum(part.total for part in parts) / count).backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        torch.testing.assert_close(whole_weights(model), whole_weights(plain), rtol=0, atol=1e-10, msg=f"seed {seed}")
        torch.testing.assert_close(model.seen, plain.seen, msg=f"seed {seed}")
        endings.append("cut" if report.microbatch < sizes[rank] else "spilled" if report.spilled else "whole")
    return endings


def fail(*_):
    raise out_of_memory()


def check_all(seeds):
    return [ending for seed in seeds for ending in check(seed)]


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)], ids=str)
def test_in_one_process(seeds):
    assert set(check_all(seeds)) == {"cut", "spilled", "whole", "raised"}


@pytest.mark.slow
def test_on_two_ranks():
    first, second = run(2, check_all, range(120), timeout=600)
    assert [ending == "raised" for ending in first] == [ending == "raised" for ending in second]
    assert {"cut", "spilled", "raised"} <= {*first, *second}

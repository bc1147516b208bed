"""Memory that runs out by the number of rows, and a step beside the whole batch's in plain torch."""

import copy

import pytest
import torch
from torch import nn

from harness.faults import out_of_memory
from truestep import Mean, Step


def is_spilling():
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Memory:
    """Holds `rows` rows, and `spilled` with the saved tensors out of the way or without gradients."""

    def __init__(self, rows, spilled=10**6):
        self.rows, self.spilled, self.failures, self.seen = rows, spilled, 0, []

    def take(self, rows):
        self.seen.append(rows)
        if rows > (self.rows if torch.is_grad_enabled() and not is_spilling() else self.spilled):
            self.failures += 1
            raise out_of_memory()


def mlp(*middle, inputs=6, outputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def rows_of(count, width=6, seed=1):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def squares(model, x):
    return Mean(model(x).square().sum(), len(x))


class Beside:
    """`loss(model, batch)` gives a `Mean`. The Step's copy runs in `memory`, and `size(batch)` is its rows."""

    def __init__(self, model, loss, memory, size=len, **options):
        self.model, self.plain, self.loss, self.memory, self.size = model, copy.deepcopy(model), loss, memory, size
        self.step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0), **options)

    def loss_fn(self, microbatch):
        self.memory.take(self.size(microbatch))
        return self.loss(self.model, microbatch)

    def follow(self, batch, tolerance=1e-5):
        """One step, which must be the whole batch's, also in the noise that it draws."""
        self.plain.load_state_dict(self.model.state_dict())
        self.plain.zero_grad()
        before = [param.detach().clone() for param in self.model.parameters()]
        with torch.random.fork_rng(devices=[]):
            whole = self.loss(self.plain, copy.deepcopy(batch))
        (whole.total / whole.count).backward()
        report = self.step(self.loss_fn, batch)
        assert report.applied
        assert (report.loss, report.count) == pytest.approx(
            (whole.total.item() / whole.count, whole.count), rel=tolerance
        )
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in self.plain.parameters()]
        floor = 1e-2 * torch.nn.utils.get_total_norm(grads)
        for start, param, grad in zip(before, self.model.parameters(), grads, strict=True):
            assert (start - param - grad).norm() <= tolerance * max(grad.norm(), floor) + 2e-7 * start.norm()
        for buffer, wanted in zip(self.model.buffers(), self.plain.buffers(), strict=True):
            torch.testing.assert_close(buffer, wanted)
        return report

    def refuses(self, batch, match, error=torch.OutOfMemoryError):
        before = copy.deepcopy(self.model.state_dict())
        with pytest.raises(error, match=match):
            self.step(self.loss_fn, batch)
        torch.testing.assert_close(self.model.state_dict(), before, rtol=0, atol=0)
        assert all(param.grad is None for param in self.model.parameters())

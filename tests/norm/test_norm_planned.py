"""What is planned once follows the gradients when they change, and batches change no result."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from harness import spies
from harness.layouts import mesh_of
from harness.ranks import run
from truestep import Layout, Step, Sum, policies
from truestep._norm import units
from truestep._norm.sums import LocalGradients, NormOptions, Sums, local_sums

SHAPES = [(3, 4), (5,), (3, 4), (), (2, 3, 2, 2), (1, 6), (3, 4), (0, 3), (9, 7), (2, 3, 2, 2), (3, 0), (3, 4), (2,)]


def test_the_sums_follow_new_factors_and_newly_reached_parameters():
    copies = Layout(nn.Linear(1, 1))._copies
    gradients = LocalGradients((0, 1), [torch.tensor([3.0]), torch.tensor([4.0])], [1.0, 1.0], [0, 1])

    def sums(**options):
        return Sums(local_sums(copies, gradients, NormOptions(**options)), copies, NormOptions(**options))

    assert (sums().norm, sums(norm_type=1.0).norm) == (5, 7)
    gradients.factors[0] = 2.5
    assert (sums().norm, sums(norm_type=1.0).norm) == (8.5, 11.5)
    gradients.reached.remove(0)
    assert (sums().norms(), sums().reached) == ({"bias": 4}, [0, 1])


def capped(grad, weight, ratio):
    dims = tuple(range(1, grad.ndim)) or None
    norms, weight_norms = (torch.linalg.vector_norm(each, dim=dims, keepdim=True) for each in (grad, weight))
    return grad * (ratio * weight_norms.clamp(min=1e-3) / norms).clamp(max=1)


def random(seed, shapes, dtype):
    generator = torch.Generator().manual_seed(seed)
    found = [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]
    return [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in found]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.complex64])
def test_agc_on_batches_of_every_shape(monkeypatch, dtype):
    monkeypatch.setattr(units, "SMALL", 24)
    monkeypatch.setattr(units, "_CHUNK", 48)
    model = nn.ParameterList(random(0, SHAPES, dtype))
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0), clip=policies.AGC(0.9))
    for seed, unused in enumerate([(), (), (0, 1), (2, 12)], 1):
        grads = {index: grad for index, grad in enumerate(random(seed, SHAPES, dtype)) if index not in unused}
        changes = {index: capped(grad, model[index].detach(), 0.9) for index, grad in grads.items()}
        expected = [param.detach() - changes.get(index, 0) for index, param in enumerate(model)]
        report = step(lambda _: Sum(sum((model[i] * g.conj()).real.sum() for i, g in grads.items())), torch.ones(1))  # noqa: B023
        torch.testing.assert_close(list(model), expected)
        assert report.clipped_norm == pytest.approx(math.hypot(*(each.norm() for each in changes.values())))
        assert report.clipped_norm < 0.99 * report.grad_norm


def ranks_that_batch_differently():
    # Three columns and four are two each on rank 0, which batches them together. Rank 1 does not.
    mesh, shapes = mesh_of(a=2), [(2, 3), (2, 4), (3,), (2, 3), (3, 1), (2, 4), (4,)]

    def cut(tensor):
        return distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 1)], src_data_rank=None)

    def loss_fn(_):
        total = sum((param.to_local() * cut(grad).to_local()).sum() for param, grad in zip(model, grads, strict=True))
        return Sum(total - total.detach())

    weights, grads = random(0, shapes, torch.float64), random(1, shapes, torch.float64)
    model = nn.ParameterList(cut(weight.clone()) for weight in weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = Step(model, optimizer, clip=policies.AGC(0.9))
    for _ in range(2):
        with spies.collectives() as counts:
            step(loss_fn, torch.ones(1))
        weights = [weight - capped(grad, weight, 0.9) for weight, grad in zip(weights, grads, strict=True)]
        torch.testing.assert_close([param.full_tensor() for param in model], weights)
    # The step's own, the units', and the one for the norm afterwards.
    assert counts["allreduce_"] == 3


def test_agc_where_ranks_batch_differently():
    run(2, ranks_that_batch_differently)

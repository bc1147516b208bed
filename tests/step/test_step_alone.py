"""Step in one process: small cases whose answers were worked out by hand."""

import copy
import math

import pytest
import torch
from torch import nn

from truestep import Cat, Layout, LayoutError, Max, Mean, Min, Step, StepError, Sum


class Probe(nn.Module):
    """A weight of zeros whose gradient is the sum of the rows. With SGD at rate 1 it moves by minus the gradient."""

    def __init__(self, width=1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, rows):
        return (rows.reshape(len(rows), -1) * self.weight).sum()

    def mean(self, rows):
        return Mean(self(rows), len(rows))

    def step(self, optimizer=None, **options):
        return Step(self, optimizer or torch.optim.SGD(self.parameters(), lr=1.0), **options)


@pytest.mark.parametrize("microbatch", [1, 2, 3, 4, "auto"])
def test_the_mean_is_over_the_whole_batch(microbatch):
    model = Probe()
    report = model.step(microbatch=microbatch)(model.mean, torch.tensor([10.0, 2, 2, 2]))
    assert (model.weight.item(), report.count, report.grad_norm, report.clipped_norm) == (-4, 4, 4, 4)


def test_a_sum_is_not_divided():
    model = Probe()
    report = model.step(microbatch=1)(lambda rows: Sum(model(rows) + 1), torch.tensor([1.0, 2, 4]))
    assert (model.weight.item(), report.loss, report.count) == (-7, 3, None)


def test_the_clip_moves_the_weights_by_its_limit():
    model = Probe(2)
    report = model.step(clip=1.0)(model.mean, torch.tensor([[3.0, 4.0]]))
    assert model.weight.tolist() == pytest.approx([-0.6, -0.8])
    assert (report.grad_norm, report.clipped_norm) == pytest.approx((5, 1))


def test_old_gradients_are_discarded_and_none_is_left():
    model, other = Probe(), Probe()
    model.weight.grad = torch.tensor([100.0])
    step = Step([model, other], torch.optim.SGD(model.parameters(), lr=1.0))
    with torch.no_grad():
        report = step(lambda rows: Sum(model(rows) + other(rows)), torch.tensor([3.0]))
    assert (model.weight.item(), other.weight.item(), report.grad_norm) == (-3, 0, 3)
    assert model.weight.grad is other.weight.grad is None


def test_several_optimizers_share_one_norm():
    model = nn.ModuleList([Probe(), Probe()])
    step = Step(model, [torch.optim.SGD(probe.parameters(), lr=1.0) for probe in model], clip=1.0)
    step(lambda rows: Sum(model[0](rows) * 3 + model[1](rows) * 4), torch.ones(1))
    assert [probe.weight.item() for probe in model] == pytest.approx([-0.6, -0.8])


def test_gradients_that_autograd_aliases_are_accumulated_apart():
    model = nn.ParameterList([torch.zeros(1, 2), torch.zeros(1, 2)])
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0), microbatch=1)
    step(
        lambda rows: Mean(((model[0].view(2) + model[1].view(2)) * rows[0]).sum(), 1), torch.tensor([[1.0, 2], [3, 4]])
    )
    assert model[0].tolist() == model[1].tolist() == [[-2, -3]]


def test_an_autocast_around_the_loop_sees_the_new_weights():
    model = nn.Linear(1, 1, bias=False)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0))
    nn.init.zeros_(model.weight)
    with torch.autocast("cpu"):
        assert [step(lambda rows: Sum(model(rows).sum()), torch.ones(1, 1)).loss for _ in range(3)] == [0, -1, -2]


def test_bad_steps_leave_everything_as_it_was():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    step = Step(model, optimizer, clip=1.0, max_skips=4)

    def loss_fn(batch):
        output = model(batch["x"]).square()
        output.register_hook(lambda grad: grad * batch["gradient"])
        return Mean(output.sum(), batch["count"])

    good = {"x": torch.tensor([[1.0], [2.0]]), "gradient": 1.0, "count": 2}
    assert step(loss_fn, good).applied
    weights, state = copy.deepcopy(model.state_dict()), copy.deepcopy(optimizer.state_dict()["state"])
    for change, reason in (
        ({"gradient": math.inf}, "non-finite gradient"),
        ({"gradient": math.nan}, "non-finite gradient"),
        ({"x": good["x"] * math.nan}, "non-finite loss"),
        ({"x": good["x"][:0]}, "empty batch"),
    ):
        report = step(loss_fn, good | change)
        assert not report.applied
        assert report.skip_reason.startswith(reason)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(StepError, match="5 steps in a row were skipped"):
        step(loss_fn, good | {"count": 0})
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    report = step(loss_fn, good | {"gradient": 0.0})
    assert (report.applied, report.grad_norm) == (True, 0)
    assert not step(loss_fn, good | {"count": 0}).applied


def test_the_report():
    model = Probe()

    def loss_fn(rows):
        metrics = {"mean": Mean(rows.sum(), len(rows)), "max": Max(rows), "min": Min(rows), "loss": Sum(1)}
        return model.mean(rows), metrics | ({"rare": Sum(rows[0])} if rows[0] == 6 else {})

    step = model.step(microbatch=2)
    report = step(loss_fn, torch.tensor([1.0, -1.0, 6.0]))
    assert report.metrics == {"mean": 2, "max": 6, "min": -1, "loss": 2, "rare": 6}
    assert report.as_dict() == {
        **{"loss": 0, "count": 3, "grad_norm": 2, "clipped_norm": 2, "applied": 1, "loss_scale": 1, "microbatch": 2},
        **{"retries": 0, "mean": 2, "max": 6, "min": -1, "metrics/loss": 2, "rare": 6},
        **{"spilled": 0, "seconds": report.seconds, "waited": 0},
    }
    assert {type(value) for value in report.as_dict().values()} <= {int, float}
    assert "rare" not in step(loss_fn, torch.ones(1)).metrics
    assert math.isnan(step(loss_fn, torch.tensor([1.0, 2.0, math.nan])).metrics["max"])
    with pytest.raises(TypeError):
        _loss, _norm = report


def test_evaluate_leaves_gradients_alone():
    model = Probe()
    model.weight.grad = torch.ones(1)

    def fn(rows):
        assert not torch.is_grad_enabled()
        return {"rows": Cat(rows), "mean": Mean(rows.sum(), len(rows))}

    results = Step(model, microbatch=2).evaluate(fn, torch.tensor([1.0, 2.0, 6.0]))
    assert (results["rows"].tolist(), results["mean"], model.weight.grad.item()) == ([1, 2, 6], 3, 1)


def test_a_loop_of_ones_own():
    model = Probe()
    step = model.step()
    for rows in (torch.tensor([10.0]), torch.tensor([2.0, 2, 2])):
        step.scale(model(rows) + 1).backward()
    report = step.apply(count=4)
    assert (model.weight.item(), report.loss, report.count, model.weight.grad) == (-4, 0.5, 4, None)
    model(torch.ones(1)).backward()
    report = step.apply()
    assert (model.weight.item(), report.loss, report.count) == (-5, None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": -1.0}, "clip must be zero or more"),
        ({"clip": math.nan}, "clip must be zero or more"),
        ({"clip": "1"}, "clip must be a number"),
        ({"microbatch": 0}, "microbatch must be a whole number"),
        ({"microbatch": 2.5}, "microbatch must be a whole number"),
        ({"microbatch": "all"}, 'or "auto"'),
        ({"max_skips": -1}, "max_skips"),
        ({"split": lambda batch, size: [batch]}, "needs rows="),
        ({"optimizer": torch.optim.SGD(Probe().parameters())}, "not the model's"),
        ({"optimizer": "adam"}, "must be a torch optimizer"),
        ({"layout": Layout(Probe())}, "built from another model"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError, LayoutError), match=message):
        Probe().step(**options)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda total: total, r"bare tensor.*Mean\(total, count\).*Sum\(value\)"),
        (lambda total: (total, {}), "bare tensor"),
        (lambda total: None, "must return a loss"),
        (lambda total: Mean(total.expand(2), 2), r"shape \[2\]"),
        (lambda total: Mean(total, total), "count requires a gradient"),
        (lambda total: Mean(total, -1), "cannot be negative"),
        (lambda total: Mean(total.detach(), 1), "has no gradient"),
        (lambda total: (Sum(total), {"accuracy": 0.5}), "The metric 'accuracy' is a float"),
        (lambda total: (Sum(total), {"rows": [1]}), "The metric 'rows' is a list"),
    ],
)
def test_a_bad_loss_changes_nothing(loss, message):
    model = Probe()
    step = model.step()
    with pytest.raises((TypeError, ValueError), match=message):
        step(lambda rows: loss(model(rows)), torch.ones(2))
    assert (model.weight.item(), model.weight.grad) == (0, None)
    assert step(model.mean, torch.ones(2)).applied


def test_misuse():
    model = Probe()
    step = model.step(microbatch=1)
    with pytest.raises(RuntimeError, match="inside loss_fn"):
        step(lambda rows: Sum(model(rows) / step.layout.sum(1)), torch.ones(1))
    with pytest.raises(ValueError, match="a Mean in some"):
        step(lambda rows: Sum(model(rows)) if rows.item() else model.mean(rows), torch.tensor([0.0, 1.0]))
    with pytest.raises(ValueError, match="no optimizer"):
        Step(model)(model.mean, torch.ones(1))
    with step:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        step(model.mean, torch.ones(1))
    assert model.weight.item() == 0

"""The policies' rules over many steps, and what they survive."""

import json
import math
import random

import pytest
import torch
from policy_rules import by_own_average, by_percentile, by_z_score
from torch import nn

from truestep import LayoutError, Step, Sum, policies

ADAPTIVE = {
    "autoclip": lambda: policies.AutoClip(50, window=8),
    "zclip": lambda: policies.ZClip(warmup=3),
    "adagc": lambda: policies.AdaGC(warmup=3),
}
ALL = ADAPTIVE | {"agc": policies.AGC, "value": lambda: policies.Value(1.0), "groups": lambda: {"a": 1.0, "b": 1.0}}


class Given:
    """A Step on gradients that are given outright. None leaves a parameter unused."""

    def __init__(self, **options):
        self.model = nn.ParameterDict({name: torch.ones(2, dtype=torch.float64) for name in "ab"})
        self.step = Step(self.model, torch.optim.SGD(self.model.parameters(), lr=1.0), **options)

    def __call__(self, a, b=None, loss=0.0):
        used = [
            (self.model[name] * torch.tensor(grad)).sum() for name, grad in (("a", a), ("b", b)) if grad is not None
        ]
        return self.step(lambda _: Sum(sum(used) - sum(used).detach() + loss), torch.ones(1))

    def history(self):
        return json.loads(self.step.state_dict()["policies"])


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (policies.ZClip(max_norm=5.0), by_z_score(25, 5.0)),
        lambda: (policies.AutoClip(), by_percentile(10)),
        lambda: (policies.AdaGC(warmup=20), by_own_average(20)),
    ],
    ids=["zclip against its authors' package", "autoclip", "adagc"],
)
def test_a_run_with_spikes(pair):
    (policy, rule), rng = pair(), random.Random(0)
    ours, theirs = Given(clip=policy), Given().model
    clipped = 0
    for index in range(120):
        grads = [[rng.gauss(1, 0.1) * (20 if index % 17 == 16 else 1) for _ in range(2)] for _ in range(2)]
        report = ours(*grads)
        for param, grad in zip(theirs.values(), grads, strict=True):
            param.grad = torch.tensor(grad).double()
        rule(theirs)
        for param in theirs.values():
            param.data -= param.grad
        clipped += report.clipped_norm < 0.5 * report.grad_norm
    assert clipped >= 7
    torch.testing.assert_close(dict(ours.model.items()), dict(theirs.items()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("make", ALL.values(), ids=ALL)
def test_a_nan_leaves_no_trace(make):
    disturbed, clean = (Given(clip=make(), skip=policies.Spikes(4)) for _ in range(2))
    for index in range(8):
        assert not disturbed([math.nan, 1.0], [1.0, 1.0]).applied
        assert disturbed([1.0, index % 3], [2.0, 1.0]) == clean([1.0, index % 3], [2.0, 1.0])
    assert disturbed.history() == clean.history()
    assert all(map(torch.equal, disturbed.model.values(), clean.model.values()))


@pytest.mark.parametrize("make", ALL.values(), ids=ALL)
@pytest.mark.parametrize("idle", [[0.0, 0.0], None])
def test_a_parameter_that_starts_late_still_moves(make, idle):
    given = Given(clip=make())
    for index in range(12):
        assert given([0.0, 0.0] if index < 6 else [0.3, 0.1 * index], idle).applied
    assert given.model["b"].tolist() == [1, 1]
    for _ in range(2):
        before = given.model["b"].detach().clone()
        given([0.3, 0.4], [0.3, 0.4])
        assert 0.01 < (before - given.model["b"]).norm() <= 0.5001


@pytest.mark.parametrize("make", ADAPTIVE.values(), ids=ADAPTIVE)
def test_the_history_is_bounded(make):
    given, sizes = Given(clip=make(), skip=policies.Spikes(8)), []
    for index in range(40):
        given([1.0, index % 3], [1.0, 1.0])
        sizes.append(json.dumps(given.history()).count(","))
    assert sizes[20] == sizes[-1]


def test_spikes():
    given = Given(skip=policies.Spikes(8, sigmas=3))
    # Not yet half a window.
    assert all(given([norm, 0.0], loss=1.0).applied for norm in (1.0, 1.2, 0.8, 3.0))
    assert all(given([norm, 0.0], loss=1.0).applied for norm in (1.0, 1.2, 0.8, 1.0) * 2)
    before = given.model["a"].detach().clone()
    assert given([1.0, 0.0], loss=2.0).skip_reason.startswith("spike (the loss is 2, against a mean of 1")
    assert given([9.0, 0.0], loss=1.0).skip_reason.startswith("spike (the norm is 9")
    assert torch.equal(given.model["a"], before)
    # The skipped value has widened the window, so a lasting rise gets through.
    assert given([9.0, 0.0], loss=1.0).applied


def test_one_policy_can_configure_two_steps():
    policy = policies.AutoClip(0)
    Given(clip=policy)([0.1, 0.0])
    assert Given(clip=policy)([3.0, 4.0]).clipped_norm == 5


@pytest.mark.parametrize("policy", [policies.Value(1.5), policies.AGC(1.5)], ids=repr)
def test_a_sparse_gradient_is_clipped_after_its_rows_are_added(policy):
    table = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    step = Step(table, torch.optim.SGD(table.parameters(), lr=1.0), clip=policy)
    step(lambda ids: Sum(table(ids).sum()), torch.tensor([0, 0, 2]))
    assert table.weight.flatten().tolist() == [-0.5, 1, 0]


def test_statistics_leave_out_unused_parameters_and_go_to_a_logger():
    report = Given(stats_every=1, loss_scale=128)([0.0, 3.0])
    assert (report.stats.norms, report.stats.zeros) == ({"a": 3}, 1)
    assert report.as_dict().items() >= {"grad_norms/a": 3, "grad_zeros": 1, "grad_nonfinite": 0}.items()
    assert Given(stats_every=1)([1.0, 1.0], [math.inf, 1.0]).stats.nonfinite == ["b"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Given(clip={"c*": 1.0}), r"'c\*' in clip= matches no parameter"),
        (lambda: Given(clip={"*": 1.0, "a": 2.0}), "belongs to earlier patterns"),
        (lambda: Given(clip={"a": -1.0}), "must be zero or more"),
        (lambda: Given(clip={}), "takes patterns and limits"),
        (lambda: Given(clip=policies.ZClip), "such as ZClip"),
        (lambda: Given(skip=policies.ZClip()), "skip= takes"),
        (lambda: Given(stats_every=0), "stats_every"),
        (lambda: policies.AutoClip(101), "percentile"),
        (lambda: policies.ZClip(math.nan), "alpha"),
        (lambda: policies.Value(-1), "limit"),
        (lambda: policies.Spikes(1), "window"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError, LayoutError), match=message):
        make()

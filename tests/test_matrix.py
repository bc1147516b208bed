"""Every layout, under each disturbance, moves the weights as one process does."""

import pytest
import torch
import torch.distributed as dist

from harness.faults import Fault
from harness.layouts import LAYOUTS, build
from harness.model import Net, make_batch
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Step

CLIP = 0.5
UNEVEN_ROWS = {1: [7], 2: [7, 2], 4: [5, 0, 1, 3]}


class Trial:
    """A step and the oracle, side by side."""

    def __init__(self, setup, oracle, **options):
        self.setup, self.oracle = setup, oracle
        self.step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), clip=CLIP, **options)
        self.reports = []

    def take(self, batch, rows=None):
        self.reports.append(self.step(self.setup.loss_fn, self.setup.share(batch, rows)))
        assert all(param.grad is None for param in self.setup.parameters())
        return self.reports[-1]

    def follow(self, batch, rows=None):
        report = self.take(batch, rows)
        self.oracle.follow(report, batch)
        self.oracle.assert_same_change(self.setup.weights())
        assert report.metrics == {
            "counted": report.count,
            "largest_label": batch["labels"].max().item(),
            "token": pytest.approx(batch["tokens"].double().mean().item()),
        }
        return report

    def fault(self, phase, armed, **options):
        """On the last rank alone, in its last block."""
        block = list(self.setup.modules[-1].blocks.values())[-1]
        return Fault(block, phase, lambda rows: dist.get_rank() == dist.get_world_size() - 1 and armed(rows), **options)


def clean(trial):
    for seed in range(2):
        assert trial.follow(make_batch(4 * trial.setup.data_ranks, seed)).retries == 0


def uneven(trial):
    rows = UNEVEN_ROWS[trial.setup.data_ranks]
    trial.follow(make_batch(sum(rows), 1), rows)
    # Another sequence length, and only the last data rank has rows.
    trial.follow(make_batch(3, 2, length=6), [0] * (len(rows) - 1) + [3])


def out_of_memory(trial):
    for phase, most in (("forward", 4), ("backward", 1)):
        fault = trial.fault(phase, lambda rows, most=most: rows > most)
        report = trial.follow(make_batch(20 * trial.setup.data_ranks, most))
        fault.remove()
        assert report.retries > 0
        assert report.microbatch <= most


def not_a_number(trial):
    batch = make_batch(4 * trial.setup.data_ranks)
    trial.follow(batch)
    before = trial.setup.weights()
    for phase in ("forward", "backward"):
        fault = trial.fault(phase, lambda rows: True, error=None)
        report = trial.take(batch)
        fault.remove()
        assert not report.applied
        assert "non-finite" in report.skip_reason
        assert all(torch.equal(before[name], weight) for name, weight in trial.setup.weights().items())
    trial.follow(batch)


DISTURBANCES = {clean: {"microbatch": 3}, uneven: {"microbatch": 2}, out_of_memory: {}, not_a_number: {}}


def under_every_disturbance(layout):
    reports = {}
    for disturb, options in DISTURBANCES.items():
        print(disturb.__name__)
        trial = Trial(build(layout), Oracle(Net(tied=True), clip=CLIP), **options)
        disturb(trial)
        reports[disturb.__name__] = [repr(report.as_dict() | {"microbatch": 0}) for report in trial.reports]
    return reports


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_move_as_in_one_process(layout):
    first, *others = run(LAYOUTS[layout][0], under_every_disturbance, layout)
    assert all(reports == first for reports in others)

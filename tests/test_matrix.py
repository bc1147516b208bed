"""Every layout, under each disturbance, moves the weights as one process does."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy

from harness import cut_rows, layouts
from harness.device import ON_GPU
from harness.experts import experts, mixture_net
from harness.faults import Fault
from harness.model import Net, make_batch
from harness.oracle import Oracle
from harness.ranks import run
from truestep import Pipeline, Step
from truestep._torch import dtensor

CLIP = 0.5
# What a report says of its rank alone.
ITS_OWN = dict.fromkeys(["microbatch", "spilled", "seconds", "waited", "peak_memory"])
UNEVEN_ROWS = {1: [3], 2: [3, 1], 4: [3, 0, 1, 2]}

DENSE = layouts.LAYOUTS | {
    "replicate": (2, layouts.composable_ddp),
    "replicate by fsdp": (2, layouts.fsdp_replicate),
    "zero": (2, layouts.zero),
    "fsdp offload": (2, partial(layouts.fsdp, offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "unwrapped × tp": (4, layouts.unwrapped_tp),
    "sequence": (2, cut_rows.sequence),
    "loss parallel": (2, cut_rows.vocabulary),
    "sequence by hand": (2, cut_rows.sequence_by_hand),
    "ddp × sequence by hand": (4, cut_rows.sequence_by_hand),
    "looped bfs": (2, partial(layouts.pipeline, schedule="LoopedBFS", per_rank=2)),
    "dualpipev": (2, partial(layouts.pipeline, schedule="DualPipeV", per_rank=2)),
    "1f1b × sequence": (4, cut_rows.sequence_stages),
}
CONTEXT = {"context": (2, cut_rows.context), "fsdp × context": (4, partial(cut_rows.context, wrapper="fsdp"))}
EXPERTS = {
    f"{held} experts, {dense}{', replicas' * (ranks > spread)}": (
        ranks,
        partial(experts, held=held, dense=dense, spread=spread),
    )
    for held, dense, ranks, spread in [
        ("plain", "ddp", 2, 2),
        ("plain", "ddp", 4, 2),
        ("plain", "fsdp", 2, 2),
        ("plain", "fsdp all", 4, 2),
        ("plain", "unwrapped", 4, 4),  # One rank's only expert gets no token.
        ("dtensor", "ddp", 2, 2),
        ("dtensor", "unwrapped", 2, 2),
        ("dtensor", "fsdp all", 4, 2),
        ("replicate", "fsdp", 4, 2),
        ("partial", "unwrapped", 4, 2),
    ]
}
# name: (ranks, how to lay out the model, how to build it)
ROWS = {
    name: (*row, make_net)
    for rows, make_net in ((DENSE, partial(Net, tied=True)), (CONTEXT, cut_rows.causal_net), (EXPERTS, mixture_net))
    for name, row in rows.items()
}


class Trial:
    """A step and the oracle, side by side."""

    def __init__(self, setup, oracle, **options):
        self.setup, self.oracle = setup, oracle
        optimizer = setup.make_optimizer(setup.parameters())
        self.step = Step(setup.model, optimizer, layout=setup.layout(), clip=CLIP, **options)
        self.reports = []

    def take(self, batch, rows=None):
        with self.setup.around_step():
            self.reports.append(self.step(self.setup.loss_fn, self.setup.share(batch, rows)))
        assert all(param.grad is None for param in self.setup.parameters())
        return self.reports[-1]

    def follow(self, batch, rows=None):
        report = self.take(batch, rows)
        self.oracle.follow(report, batch)
        assert report.metrics == {
            "counted": report.count,
            "largest_label": batch["labels"].max().item(),
            "token": pytest.approx(batch["tokens"].double().mean().item()),
        }
        return report

    def batch_of(self, rows, seed=0):
        """A batch that "auto" starts with `rows` in each microbatch. DTensor is slow on every shape that is new."""
        fewest = self.setup.model._allowed(1) if isinstance(self.setup.model, Pipeline) else 1
        return make_batch(rows * fewest * self.setup.data_ranks, seed)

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
    trial.follow(make_batch(1, 2, length=6), [0] * (len(rows) - 1) + [1])


def out_of_memory(trial):
    for phase, most in (("forward", 2), ("backward", 1)):
        fault = trial.fault(phase, lambda rows, most=most: rows > most)
        report = trial.follow(trial.batch_of(most + 1, seed=most))
        fault.remove()
        assert report.retries > 0
        assert report.microbatch <= most


def not_a_number(trial):
    batch = trial.batch_of(2)
    trial.follow(batch)
    before = [dtensor.local(param).clone() for param in trial.setup.parameters()]
    for phase in ("forward", "backward"):
        fault = trial.fault(phase, lambda rows: True, error=None)
        report = trial.take(batch)
        fault.remove()
        assert not report.applied
        assert "non-finite" in report.skip_reason
        assert all(map(torch.equal, before, map(dtensor.local, trial.setup.parameters())))
    trial.follow(batch)


DISTURBANCES = {clean: {"microbatch": 3}, uneven: {"microbatch": 2}, out_of_memory: {}, not_a_number: {}}


def shortened(net):
    """Half the time, and still a block of each kind, and one on each of two stages."""
    del net.blocks["1"], net.blocks["2"]
    return net


def under_every_disturbance(layout, short):
    reports, (_, lay_out, make_whole) = {}, ROWS[layout]
    make_net = (lambda: shortened(make_whole())) if short else make_whole
    for disturb, options in DISTURBANCES.items():
        print(disturb.__name__)
        trial = Trial(lay_out(make_net()), Oracle(make_net(), clip=CLIP), **options)
        disturb(trial)
        trial.oracle.assert_same_change(trial.setup.weights())
        reports[disturb.__name__] = [repr(report.as_dict() | ITS_OWN) for report in trial.reports]
    return reports


def check(layout, short):
    first, *others = run(ROWS[layout][0], under_every_disturbance, layout, short, reuse=True)
    assert all(reports == first for reports in others)


BY_RANKS = sorted(ROWS, key=lambda layout: ROWS[layout][0])
FOUR_STAGES = [name for name, row in ROWS.items() if getattr(row[1], "keywords", {}).get("per_rank") == 2]
# On two cores, each layout of more ranks takes several times as long.
QUICK = {name for name, row in ROWS.items() if ON_GPU or row[0] <= 2} | {"hsdp", "fsdp × tp", "1f1b × fsdp"}


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in BY_RANKS]
)
def test_the_weights_move_as_in_one_process(layout):
    check(layout, short=layout not in FOUR_STAGES)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [layout for layout in BY_RANKS if layout not in FOUR_STAGES])
def test_they_do_with_four_blocks_too(layout):
    check(layout, short=False)

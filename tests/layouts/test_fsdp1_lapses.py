"""Models on which FSDP1 alone loses part of a gradient, or its ranks lose step."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

from harness.faults import Fault
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Mean, Step

STRATEGIES = (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD)
# Computing in float64 lets the comparison stay tight.
WIDER = MixedPrecision(param_dtype=torch.float64)


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).tanh()


class Block(Layer):
    pass


class Chain(nn.Module):
    """A row that starts with 0 goes around the first layer."""

    def __init__(self, order=(0, 1, 2), recomputed=False):
        super().__init__()
        self.first, self.blocks = Layer(4, 4), nn.ModuleList(Block(4, 4) for _ in range(3))
        self.order, self.recomputed = order, recomputed

    def forward(self, x):
        x = self.first(x) if x[0, 0] else x.clone().requires_grad_()
        for block in (self.blocks[index] for index in self.order):
            x = checkpoint(block, x, use_reentrant=True) if self.recomputed else block(x)
        return x.sum()


def wrapped(net, strategy, original, nested=True, **options):
    options |= {"auto_wrap_policy": ModuleWrapPolicy([Block])} if nested else {}
    return FullyShardedDataParallel(
        net, sharding_strategy=strategy, use_orig_params=original, device_id=torch.device("cpu"), **options
    )


def follow(net, *arguments, around_first=(), own_loop=False, keywords=None, **options):
    print(arguments, around_first, own_loop, keywords, options)
    oracle = Oracle(net, loss=lambda model, rows: (sum(map(model, rows.double().split(1))), len(rows)))
    model, rows = wrapped(net, *arguments, **options), torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    rows[:, list(around_first), 0] = 0
    step = Step(model, sgd(model.parameters()), **{"microbatch": 1} | (keywords or {}))
    for _ in range(2):
        for index, row in enumerate(rows[dist.get_rank()].split(1) if own_loop else ()):
            with model.no_sync() if own_loop == "no_sync" and index < 2 else contextlib.nullcontext():
                step.scale(model(row)).backward()
        report = step.apply(3) if own_loop else step(lambda x: Mean(model(x), len(x)), rows[dist.get_rank()])
        oracle.follow(report, rows.flatten(0, 1))
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        oracle.assert_same_change(whole_weights(model))
    return report


def a_unit_whose_weights_sit_out_a_microbatch():
    for original, own_loop, around in itertools.product((False, True), (False, True), ([1], [2])):
        follow(Chain(), STRATEGIES[0], original, around_first=around, own_loop=own_loop)
    follow(Chain(), STRATEGIES[0], True, around_first=[1], keywords={"grad_dtype": torch.float64})


def a_unit_that_reentrant_checkpoints_run_twice():
    for strategy, original in itertools.product(STRATEGIES, (False, True)):
        follow(Chain((0, 1, 2, 1), recomputed=True), strategy, original, mixed_precision=WIDER)
    follow(Chain((0, 1, 2, 1), recomputed=True), STRATEGIES[1], True, keywords={"grad_dtype": torch.float64})


def a_unit_that_runs_twice_after_no_sync():
    for strategy, recomputed in itertools.product(STRATEGIES[:2], (False, True)):
        follow(Chain((0, 1, 2, 1), recomputed), strategy, False, mixed_precision=WIDER, own_loop="no_sync")


def reentrant_checkpoints_inside_an_unsharded_unit():
    follow(Chain(recomputed=True), ShardingStrategy.NO_SHARD, True, nested=False)


def out_of_memory_in_the_first_forward_with_prefetching():
    for strategy in STRATEGIES:
        net, failures = Chain(), iter([dist.get_rank() == 1])  # Once, which is before the oracle's first forward.
        Fault(net.blocks[1], "forward", lambda _, failures=failures: next(failures, False))
        follow(net, strategy, True, forward_prefetch=True, keywords={"microbatch": "auto"})


def what_cannot_be_mended_raises():
    # FSDP1 hooks the first forward's accumulator, which this loss never reaches.
    twice = wrapped(Chain(), STRATEGIES[0], False, nested=False, mixed_precision=WIDER)
    # The only reduction comes after the last block's backward, and before the others'.
    inside = wrapped(Chain(recomputed=True), ShardingStrategy.NO_SHARD, True, nested=False)
    for model, loss in ((twice, lambda x: (twice(x), twice(x))[1]), (inside, lambda x: inside(0 * x))):
        step = Step(model, sgd(model.parameters()))
        with pytest.raises(RuntimeError, match="did not reduce all"):
            step(lambda x, loss=loss: Mean(loss(x), len(x)), torch.ones(2, 4))


@pytest.mark.parametrize(
    "case",
    [
        a_unit_whose_weights_sit_out_a_microbatch,
        a_unit_that_reentrant_checkpoints_run_twice,
        a_unit_that_runs_twice_after_no_sync,
        reentrant_checkpoints_inside_an_unsharded_unit,
        out_of_memory_in_the_first_forward_with_prefetching,
        what_cannot_be_mended_raises,
    ],
)
def test_on_two_ranks(case):
    run(2, case, reuse=True, timeout=60)

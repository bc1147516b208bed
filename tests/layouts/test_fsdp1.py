"""FSDP1 beyond the matrix: mixed precision, unused and frozen parameters, irregular groups, and the norm."""

import pytest
import torch
import torch.distributed as dist
from layout_tools import tokens_of
from torch import nn
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy

from harness.layouts import Setup, fsdp1, mesh_of
from harness.model import Net, loss_of, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import LayoutError, Pipeline, Step, clip_grad_norm_

STRATEGIES = (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD)


def follow(setup, oracle, rows=(3, 1), tolerance=1e-5):
    step = Step(setup.model, sgd(setup.parameters()), clip=0.5, microbatch=2)
    for seed in range(2):
        batch = make_batch(sum(rows), seed)
        oracle.follow(step(setup.loss_fn, setup.share(batch, list(rows))), batch, tolerance)
        oracle.assert_same_change(setup.weights(), 2 * tolerance)


def mixed_precision():
    for original in (False, True):
        # Computing in float64 lets the comparison stay tight. bf16 keeps 8 bits.
        for dtype, tolerance in ((torch.float64, 1e-5), (torch.bfloat16, 8 * 2**-8)):
            policy = MixedPrecision(param_dtype=dtype, reduce_dtype=torch.float32)
            setup = fsdp1(Net(), mixed_precision=policy, use_orig_params=original)
            follow(setup, Oracle(Net(), clip=0.5), tolerance=tolerance)


def awkward_net():
    net = Net()
    net.blocks["1"].spare = nn.Linear(2, 2)
    nn.init.ones_(net.blocks["1"].spare.weight), nn.init.ones_(net.blocks["1"].spare.bias)
    for part in (net.embed, net.blocks["0"], net.blocks["2"].up):
        part.requires_grad_(False)
    return net


def unused_and_frozen():
    for strategy in STRATEGIES:
        print(strategy)
        follow(fsdp1(awkward_net(), strategy, use_orig_params=True), Oracle(awkward_net(), clip=0.5))
    net = Net()
    net.blocks["0"].requires_grad_(False)
    oracle = Oracle(net, clip=0.5)
    follow(fsdp1(net), oracle)


def own_loop():
    for strategy, original in zip((*STRATEGIES, STRATEGIES[0]), (False, True, True, True), strict=True):
        setup, oracle, batch = fsdp1(Net(), strategy, use_orig_params=original), Oracle(Net(), clip=0.5), make_batch(4)
        optimizer, share = sgd(setup.parameters()), setup.share(batch)
        (2 * summed_loss(setup.model(share["tokens"]), share["labels"]) / (batch["labels"] != -100).sum()).backward()
        with pytest.raises(LayoutError, match="wrapped module"):
            clip_grad_norm_(setup.model.parameters(), 0.5)
        assert clip_grad_norm_(setup.model, 0.5).item() == pytest.approx(oracle.step(batch)[1], rel=1e-5)
        optimizer.step()
        oracle.assert_same_change(setup.weights())


def refusals():
    for options, remedy in (
        ({"cpu_offload": CPUOffload(offload_params=True)}, "CPUOffloadPolicy"),
        ({"mixed_precision": MixedPrecision(torch.bfloat16, keep_low_precision_grads=True)}, "Unset"),
    ):
        setup = fsdp1(Net(), **options)
        with pytest.raises(ValueError, match=remedy):
            Step(setup.model, sgd(setup.parameters()))
    mesh = mesh_of(a=2, b=1)
    stage = FullyShardedDataParallel(
        Net().as_stage(dist.get_rank(), 2), mesh.get_group("b"), device_id=torch.device("cpu")
    )
    with pytest.raises((ValueError, RuntimeError), match="fully_shard"):
        Step(Pipeline(stage, group=mesh["a"], inputs=tokens_of), sgd(stage.parameters()))(loss_of, make_batch(2))


@pytest.mark.parametrize("case", [mixed_precision, unused_and_frozen, own_loop, refusals])
def test_on_two_ranks(case):
    run(2, case, reuse=True)


def irregular_hybrid():
    shards, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 5], [3, 4]])
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2, 3], [1, 4, 5]])
    net = Net()
    model = FullyShardedDataParallel(
        net, (shards, replicas), ShardingStrategy.HYBRID_SHARD, device_id=torch.device("cpu")
    )

    def read_weights():
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            return whole_weights(model)

    setup = Setup(model, [net], dist.get_rank(), 6, read_weights=read_weights)
    follow(setup, Oracle(Net(), clip=0.5), rows=(1, 2, 1, 1, 2, 1))


def test_hybrid_groups_need_not_form_a_regular_grid():
    run(6, irregular_hybrid)

"""torch's own stages and schedules, with `Layout(stages=)`."""

import pytest
import torch
from layout_tools import half_of
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from harness.layouts import mesh_of, shard
from harness.model import Net, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Layout, LayoutError, Step, clip_grad_norm_

TIED = [("embed.weight", "head.weight")]


def own_schedule(finish, per_rank, data_ranks):
    mesh, oracle = mesh_of(a=2, b=data_ranks), Oracle(Net(tied=True), clip=0.5)
    rank, count = mesh["a"].get_local_rank(), 2 * per_rank
    modules = {index: Net(tied=True).as_stage(index, count) for index in range(rank, count, 2)}
    models = [shard(module, mesh["b"]) if data_ranks > 1 else module for module in modules.values()]
    params = [param for model in models for param in model.parameters()]
    optimizer, layout = sgd(params), Layout(models, stages=mesh["a"], tied=TIED)
    step = Step(models, optimizer, layout=layout, clip=0.5, loss_scale=8.0) if finish == "apply" else None

    def loss_fn(logits, labels):
        total = summed_loss(logits, labels)
        # FSDP averages over the data ranks.
        return step.scale(total) if step else total * data_ranks / tokens

    stages = [PipelineStage(m, i, count, torch.device("cpu"), group=mesh.get_group("a")) for i, m in modules.items()]
    kind, given = (Schedule1F1B, stages[0]) if per_rank == 1 else (ScheduleInterleaved1F1B, stages)
    schedule = kind(given, 2, loss_fn=loss_fn, scale_grads=False)
    for seed in range(2):
        batch = make_batch(4, seed)
        share = half_of(batch, mesh["b"].get_local_rank()) if data_ranks > 1 else batch
        counted = (share["labels"] != -100).sum()
        tokens = layout.sum(counted)
        schedule.step(target=share["labels"]) if rank else schedule.step(share["tokens"])
        if step:
            report = step.apply(count=counted if rank else 0)
            norm = report.grad_norm
            assert report.count == tokens
        else:
            if not seed:
                with pytest.raises(LayoutError, match="sync_grads"):
                    clip_grad_norm_(params, 0.5, layout=layout)
            layout.sync_grads()
            with pytest.raises(LayoutError, match="once"):
                layout.sync_grads()
            norm = clip_grad_norm_(params, 0.5, layout=layout).item()
            optimizer.step()
            optimizer.zero_grad()
        assert norm == pytest.approx(oracle.step(batch)[1], rel=1e-5)
        oracle.assert_same_change(whole_weights(*modules.values()))


def both_ways(per_rank, data_ranks):
    for finish in ("clip", "apply"):
        print(finish)
        own_schedule(finish, per_rank, data_ranks)


@pytest.mark.parametrize(("per_rank", "data_ranks"), [(1, 1), (2, 1), (1, 2)])
def test_the_weights_move_as_in_one_process(per_rank, data_ranks):
    run(2 * data_ranks, both_ways, per_rank, data_ranks)

"""Dtypes and master weights under FSDP1, whose own reduction truestep replaces to keep them."""

import contextlib
import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from precision_cases import BF16, FP16, FP32, Dot, descent, error, fsdp1_weights, on_the_wire, summed
from torch import nn
from torch.distributed.algorithms._comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

from harness.device import DEVICE
from harness.layouts import mesh_of
from harness.ranks import run
from truestep import Step

SIZE = 37
STRATEGIES = [ShardingStrategy[name] for name in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")]


class Three(nn.Module):
    """The gradient of each weight is the sum of its columns. The smallest lies on one rank."""

    def __init__(self, dtype, start=0.0):
        super().__init__()
        self.parts = nn.ModuleList(Dot(size, dtype, start) for size in (4, 10, SIZE - 14))

    def forward(self, rows):
        return sum(part(columns) for part, columns in zip(self.parts, rows.split([4, 10, SIZE - 14], 1), strict=True))


def wrapped(net, original, strategy=ShardingStrategy.FULL_SHARD, **options):
    if strategy == ShardingStrategy.HYBRID_SHARD:
        mesh = mesh_of(a=2, b=2)
        options["process_group"] = mesh.get_group("b"), mesh.get_group("a")
    return FullyShardedDataParallel(
        net, sharding_strategy=strategy, use_orig_params=original, device_id=DEVICE, **options
    )


def weights_of(step, model):
    return torch.cat([weight.double() for weight in fsdp1_weights(step, model).values()])


def take(step, model, rows, how):
    if how == "step":
        return step(summed(model), rows)
    for index, row in enumerate(rows.split(1)):
        with model.no_sync() if how == "no_sync" and index < len(rows) - 1 else contextlib.nullcontext():
            step.scale(model(row)).backward()
    return step.apply(count=0.25)


def with_each_wire(strategy, part):
    rows = torch.randn(4, 3, SIZE)
    # weights, what FSDP computes in, grad_dtype, reduce_dtype, what is sent, the error allowed
    cases = [
        (BF16, None, FP32, None, FP32, 2e-7),
        (FP32, BF16, FP32, None, FP32, 2e-7),
        (BF16, None, None, FP32, FP32, 1e-2),
        (BF16, None, FP32, BF16, BF16, 4e-3),
        (FP32, None, None, FP16, FP16, 5e-4),
        (FP32, None, BF16, None, BF16, 1e-2),
    ]
    for original, case, how in list(itertools.product((False, True), cases, ("step", "own loop", "no_sync")))[part]:
        print(strategy, original, case, how)
        dtype, computed, grad_dtype, wire, sent, allowed = case
        policy = MixedPrecision(param_dtype=computed, cast_root_forward_inputs=False)
        model = wrapped(Three(dtype), original, strategy, mixed_precision=policy)
        with Step(model, descent(model), microbatch=1, grad_dtype=grad_dtype, reduce_dtype=wire) as step:
            with on_the_wire() as calls:
                take(step, model, rows[dist.get_rank()], how)
            take(step, model, rows[dist.get_rank()], how)
            assert {dtype for op, dtype in calls if "reduce" in op or "alltoall" in op} == {sent}
            assert error(weights_of(step, model), -2 * rows.double().sum((0, 1))) < allowed


def a_narrow_wire_is_summed_in_fp32(strategy):
    model = wrapped(Three(FP32), True, strategy)
    step = Step(model, descent(model), reduce_dtype=BF16)
    step(summed(model), torch.full((1, SIZE), [256.0, 1.0, 1.0, 0.0][dist.get_rank()]))
    # With replicas, the shards' sum of 257 crosses the wire again.
    assert weights_of(step, model).tolist() == [-256 if strategy == ShardingStrategy.HYBRID_SHARD else -258] * SIZE


def a_sample_under_each_strategy():
    for index, strategy in enumerate(STRATEGIES):
        with_each_wire(strategy, slice(index, None, 11))
        a_narrow_wire_is_summed_in_fp32(strategy)


@pytest.mark.slow
def test_the_wire_has_the_dtype_asked_for():
    run(4, a_sample_under_each_strategy)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.name)
def test_each_case_under_every_strategy(strategy):
    run(4, with_each_wire, strategy, slice(None))


def at_the_edges():
    # The first part is frozen and the second unused. Decay would move either if it were given a gradient.
    net = Three(BF16, start=1.0)
    net.parts[0].requires_grad_(False)
    net.forward = lambda rows: net.parts[0](rows[:, :4]) + net.parts[2](rows[:, 14:])
    model = wrapped(net, True)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5), grad_dtype=FP32)
    step(summed(model), torch.full((1, SIZE), 1.001))
    weights = fsdp1_weights(step, model)
    assert weights["parts.1.weight"].tolist() == [1] * 10
    assert weights["parts.2.weight"].tolist() == pytest.approx([0.5 - 2.002] * 23, rel=1e-6)
    with FullyShardedDataParallel.summon_full_params(model):
        assert net.parts[0].weight.tolist() == [1] * 4
        with pytest.raises(RuntimeError, match="outside"):
            step.state_dict()

    # Once its Step is closed, the model trains as FSDP1 alone would have it.
    step.close()
    model(torch.ones(1, SIZE)).backward()
    assert {param.grad.dtype for param in model.parameters() if param.grad is not None} == {BF16}

    # Under no_sync(), a frozen part that has a grad_dtype too takes nothing from the others' gradients.
    for strategy in STRATEGIES[:3]:
        net = Three(BF16)
        for param in net.parameters():
            param.grad_dtype = FP32
        net.parts[2].requires_grad_(False)
        model = wrapped(net, True, strategy)
        step = Step(model, descent(model))
        take(step, model, torch.full((3, SIZE), 1.001), "no_sync")
        assert weights_of(step, model).tolist() == pytest.approx([-12.012] * 14 + [0] * 23, rel=1e-6)

    # Another Step on the model leaves the first one's forward as wide as it was.
    model = wrapped(Three(BF16), False)
    step = Step(model, descent(model), grad_dtype=FP32)
    Step(model).close()
    step.scale(model(torch.full((1, SIZE), 257.0))).backward()
    step.apply()
    assert weights_of(step, model).tolist() == [-257] * SIZE

    # An unsharded weight's master is saved in the order of its memory, as the shards of one are.
    net = nn.Conv2d(3, 2, 2, bias=False, dtype=BF16).to(memory_format=torch.channels_last)
    steps = [
        Step(model, descent(model), grad_dtype=FP32)
        for model in (wrapped(copy.deepcopy(net), True, strategy) for strategy in STRATEGIES[::2])
    ]
    (sharded,), (unsharded,) = (step.state_dict()["masters"].values() for step in steps)
    assert torch.equal(sharded.full_tensor(), unsharded)
    steps[1].load_state_dict(steps[1].state_dict())
    assert torch.equal(*steps[1].state_dict()["masters"].values(), unsharded)

    model = wrapped(Three(FP32), False)
    model.register_comm_hook(default_hooks.DefaultState(dist.group.WORLD), default_hooks.reduce_scatter_hook)
    with pytest.raises(ValueError, match="Remove the hook"):
        Step(model, descent(model), reduce_dtype=BF16)

    net = Three(BF16)
    net.parts[0].weight.grad_dtype = FP32
    model = wrapped(net, True)
    with pytest.raises(ValueError, match="in one dtype"):
        Step(model, descent(model))


def test_edges():
    run(2, at_the_edges)


class Training:
    def __init__(self, original, start):
        self.model = wrapped(Three(BF16, start), original)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.step = Step(self.model, self.optimizer, grad_dtype=FP32)

    def take(self, *indices):
        for index in indices:
            # Sums of these are exact, so the gradient is the same on any number of ranks that is a power of two.
            rows = torch.randint(-999, 999, (4, SIZE), generator=torch.Generator().manual_seed(index)) / 64
            self.step(summed(self.model), rows.chunk(dist.get_world_size())[dist.get_rank()])
        return weights_of(self.step, self.model).tolist()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}


def save(folder):
    ends = []
    for original in (False, True):
        training, file = Training(original, 1.0), io.BytesIO()
        training.take(0, 1)
        dcp.save(training.state(), checkpoint_id=folder / str(original))
        torch.save(training.step.state_dict(), file)
        for master in training.step._plan.updater.masters[0].tensors.values():
            master.zero_()
        training.step.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        ends.append(training.take(2, 3))
    return ends


def resume(folder):
    ends = []
    for original in (False, True):
        training = Training(original, 5.0)
        state = training.state()
        dcp.load(state, checkpoint_id=folder / str(original))
        set_state_dict(
            training.model, training.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        ends.append(training.take(2, 3))
    return ends


def test_a_run_on_two_ranks_resumes_bit_for_bit_on_four_and_on_one(tmp_path):
    ends = run(2, save, tmp_path)[0]
    assert run(4, resume, tmp_path) == [ends] * 4
    assert run(1, resume, tmp_path) == [ends]

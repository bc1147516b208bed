"""Loss scaling, and sums that low precision would spoil."""

import math

import pytest
import torch
import torch.distributed as dist
from precision_cases import BF16, FP16, FP32, Dot, descent, exact_weights, summed
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE
from harness.faults import Fault
from harness.layouts import build, mesh_of
from harness.model import make_batch
from harness.oracle import whole
from harness.ranks import run
from truestep import Layout, Mean, Step, Sum
from truestep.policies import LossScale


def scales(loss_scale, events):
    """The scale of each step. In `events`, x is an overflow, . an applied step and 0 an empty batch."""
    model = Dot(1, FP32)
    step, found = Step(model, descent(model), loss_scale=loss_scale), []
    for event in events:
        hook = model.weight.register_hook(lambda grad, event=event: grad * math.inf if event == "x" else grad)
        report = step(lambda rows, event=event: Mean(model(rows), int(event != "0")), torch.ones(1, 1))
        hook.remove()
        assert report.applied == (event == ".")
        found.append(report.loss_scale)
    assert model.weight.item() == pytest.approx(-events.count("."))
    return found


@pytest.mark.parametrize(
    ("loss_scale", "events", "wanted"),
    [
        (128, ".x..", [128] * 4),
        ("dynamic", "xx..", [2**16, 2**15, 2**14, 2**14]),
        (LossScale(4, interval=2), ".....", [4, 4, 8, 8, 16]),
        (LossScale(4, interval=2), ".x...", [4, 4, 2, 2, 4]),
        (LossScale(4, interval=2), ".0..", [4, 4, 4, 8]),
        (LossScale(4, growth=3, backoff=0.25, interval=1), ".x.", [4, 12, 3]),
        (LossScale(16, hysteresis=2), "x.xx.", [16, 16, 16, 8, 4]),
        (LossScale(16, hysteresis=2, interval=1), "x.x.", [16, 16, 32, 32]),
        (LossScale(16, floor=6), "xxx.", [16, 8, 6, 6]),
        (LossScale(2), "xx.", [2, 1, 1]),
        (LossScale(2.0**126, interval=1), "..", [2.0**126] * 2),
    ],
)
def test_the_scale_moves_by_its_rule(loss_scale, events, wanted):
    assert scales(loss_scale, events) == wanted


@pytest.mark.parametrize(
    "options",
    [
        {"initial": 0},
        {"initial": math.nan},
        {"growth": 0.5},
        {"backoff": 2},
        {"interval": 0},
        {"hysteresis": 0},
        {"floor": 1e9},
    ],
)
def test_a_rule_that_cannot_work_is_refused(options):
    with pytest.raises(ValueError, match="must be"):
        LossScale(**options)


def test_a_saved_scale_that_cannot_work_is_refused():
    model = Dot(1, FP32)
    step = Step(model, descent(model), loss_scale=LossScale(12345))
    state = step.state_dict()
    with pytest.raises(ValueError, match="loss scale"):
        step.load_state_dict(state | {"policies": state["policies"].replace("12345.0", "0")})
    assert step.state_dict() == state


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize(("tokens", "microbatch"), [(1, 1), (64, 1), (64, 64), (3000, 1000), (2**17, 2**17)])
@pytest.mark.parametrize(("gradient", "scale"), [(3.0, 2**14), (3 * 2.0**-28, 2**20)])
def test_the_scale_needed_depends_on_neither_tokens_nor_microbatch(tokens, microbatch, own_loop, gradient, scale):
    # One mean gradient just fits under its scale. The other is far below fp16's range without it.
    model, rows = Dot(1, FP16), torch.full((tokens, 1), gradient)
    step = Step(model, descent(model), loss_scale=LossScale(scale), microbatch=microbatch, grad_dtype=FP16)
    skips = 0
    for index in range(3):
        for part in rows.split(microbatch) if own_loop else ():
            step.scale(model(part)).backward()
        report = step.apply(tokens) if own_loop else step(lambda part: Mean(model(part), len(part)), rows)
        # A loop of one's own learns the count at the end of its first step, which cannot be run again.
        assert report.loss_scale == scale / 2**skips
        skips += not report.applied
        if index or not own_loop:
            assert report.grad_norm == pytest.approx(gradient, rel=2e-3)


def test_the_count_may_change_a_thousandfold_between_steps():
    model = Dot(1, FP16)
    step = Step(model, descent(model), loss_scale=LossScale(2**14))
    for count, gradient in ((1, 3.0), (4096, 3.0), (1, 3 * 2.0**-26), (4096, 3.0)):
        report = step(lambda rows, count=count: Mean(model(rows) * count, count), torch.full((1, 1), gradient))
        assert (report.grad_norm, report.loss_scale) == (pytest.approx(gradient, rel=2e-3), 2**14)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("own_loop", [False, True])
def test_the_scale_is_not_left_in_the_norm_or_the_update(fused, own_loop):
    model = nn.ModuleList([Dot(1, FP32), Dot(1, FP32)])
    optimizers = [torch.optim.Adam(part.parameters(), lr=1.0, eps=1.0, fused=fused) for part in model]
    step = Step(model, optimizers, loss_scale=128)

    def loss(rows):
        return model[0](3 * rows) + model[1](4 * rows)

    if own_loop:
        step.scale(loss(torch.ones(1, 1))).backward()
    report = step.apply() if own_loop else step(lambda rows: Sum(loss(rows)), torch.ones(1, 1))
    assert report.grad_norm == 5
    assert [part.weight.item() for part in model] == pytest.approx([-3 / 4, -4 / 5])


def inf_on_one_stage():
    rank = dist.get_rank()
    for stage in range(2):
        setup = build("1f1b")
        params = setup.parameters()
        step = Step(setup.model, torch.optim.AdamW(params), layout=setup.layout(), loss_scale=LossScale(1024))
        before = setup.weights()
        block = next(iter(setup.modules[0].blocks.values()))
        hook = block.up.bias.register_hook(lambda grad, stage=stage: grad + math.inf if stage == rank else grad)
        report = step(setup.loss_fn, make_batch(4))
        hook.remove()
        assert (report.applied, report.loss_scale) == (False, 1024)
        assert all(torch.equal(before[name], weight) for name, weight in setup.weights().items())
        # Running out of memory is no overflow.
        Fault(block, "backward", lambda rows, stage=stage: stage == rank and rows > 1)
        reports = [step(setup.loss_fn, make_batch(4)) for _ in range(2)]
        assert [(report.applied, report.loss_scale) for report in reports] == [(True, 512)] * 2


def inf_on_one_stage_of_one_s_own():
    model = Dot(1, FP32)
    step = Step(model, descent(model), layout=Layout(model, stages=dist.group.WORLD), loss_scale=LossScale(1024))
    for value, wanted in ((math.inf if dist.get_rank() else 1.0, (False, 1024, 0)), (1.0, (True, 512, -1))):
        step.scale(model(torch.full((1, 1), value))).backward()
        report = step.apply(count=dist.get_rank())
        assert (report.applied, report.loss_scale, model.weight.item()) == wanted


@pytest.mark.parametrize("check", [inf_on_one_stage, inf_on_one_stage_of_one_s_own])
def test_the_stages_skip_and_back_off_together(check):
    run(2, check)


def beyond_256_on_two_ranks():
    for wrap in (DistributedDataParallel, lambda net: fully_shard(net, mesh=mesh_of(a=2))):
        net = Dot(2, BF16)
        model = wrap(net)
        step = Step(model, descent(model), microbatch=1, grad_dtype=FP32)
        # In bf16, rank 1 would count to 256 and stop.
        step(summed(model), torch.tensor([255.0] + [1.0] * 3 if dist.get_rank() else [254.0])[:, None].repeat(1, 2))
        assert exact_weights(step, net)["weight"].tolist() == [-512] * 2


def test_512_bf16_microbatches_of_1_add_up_to_512():
    model = Dot(1, BF16)
    assert (
        Step(model, descent(model), microbatch=1, grad_dtype=FP32)(summed(model), torch.ones(512, 1)).grad_norm == 512
    )
    assert model.weight.item() == -512
    run(2, beyond_256_on_two_ranks)


@pytest.mark.parametrize(("dtype", "unit"), [(FP16, 100.0), (FP32, 1e20)])
def test_squares_beyond_the_gradient_s_range(dtype, unit):
    model = Dot(2, dtype)
    report = Step(model, descent(model), clip=1.0)(summed(model), torch.tensor([[3.0, 4.0]]) * unit)
    assert report.grad_norm == pytest.approx(5 * unit)
    assert model.weight.tolist() == pytest.approx([-0.6, -0.8], rel=1e-3)


def mixed_meshes_and_dtypes():
    mesh = mesh_of(a=2, b=2)
    for dtypes in ((BF16, FP32, FP16), (FP32, BF16, BF16)):
        wanted = [torch.full((2, 2), value, device=DEVICE) for value in (1.5, 2.0, 6.0)]
        grads = [
            distribute_tensor(wanted[0].to(dtypes[0]), mesh, [Shard(0), Shard(1)]),
            distribute_tensor(wanted[1].to(dtypes[1]), mesh["b"], [Shard(0)]),
            wanted[2].to(dtypes[2]),
        ]
        model = nn.ParameterList(torch.zeros_like(grad) for grad in grads)
        step = Step(model, torch.optim.SGD(model.parameters(), lr=1.0, foreach=False), layout=Layout(model), clip=6.5)
        step.scale(sum(whole_sum(param * grad) for param, grad in zip(model, grads, strict=True))).backward()
        assert step.apply().grad_norm == 13
        for param, grad, dtype in zip(model, wanted, dtypes, strict=True):
            assert param.dtype == dtype
            torch.testing.assert_close(whole(param), -grad.to(dtype) / 2)


def whole_sum(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).sum().float()


def test_norms_of_3_4_and_12_on_mixed_meshes_and_dtypes_give_13():
    run(4, mixed_meshes_and_dtypes)

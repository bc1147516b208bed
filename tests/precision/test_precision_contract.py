"""The gradient dtype contract, in every layout."""

import contextlib
import functools
import logging

import pytest
import torch
import torch.distributed as dist
from precision_cases import BF16, FP16, FP32, Dot, descent, error, exact_weights, fsdp1_weights, summed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE
from harness.faults import Fault
from harness.layouts import LAYOUTS, build, mesh_of
from harness.model import Block, Net, make_batch, summed_loss
from harness.oracle import Oracle, whole_weights
from harness.ranks import run
from truestep import Pipeline, Step, Sum

SCALE = 1024


class CastingBlock(Block):
    def forward(self, x):
        return super().forward(x.to(self.norm.weight.dtype)).to(x.dtype)


def mixed_net():
    net = Net(tied=True, block=CastingBlock).to(BF16)
    net.blocks["1"].to(FP16)
    net.blocks["2"].to(FP32)
    return net


@functools.cache
def references(rows):
    """The float64 oracle, and the changes from the same low-precision backward for each row, summed in float64."""
    net, batch, changes = mixed_net(), make_batch(rows), {}
    oracle = Oracle(net, lambda params: torch.optim.SGD(params, lr=1.0))
    count = oracle.step(batch)[2]
    net.head.weight = torch.nn.Parameter(net.head.weight.detach())
    for tokens, labels in zip(batch["tokens"].split(1), batch["labels"].split(1), strict=True):
        net.zero_grad()
        (summed_loss(net(tokens), labels) * 64).backward()
        for name, param in net.named_parameters():
            changes[name] = changes.get(name, 0) - param.grad.double() / 64 / count
    changes["embed.weight"] = changes["head.weight"] = changes["embed.weight"] + changes["head.weight"]
    return oracle, changes


def check_change(setup, step, rows, tolerance):
    oracle, changes = references(rows)
    weights = fsdp1_weights(step, setup.model) if setup.read_weights else exact_weights(step, *setup.modules)
    oracle.assert_same_change(weights, tolerance=0.1)
    for name, weight in weights.items():
        assert weight.dtype == FP32
        assert error(weight.cpu().double() - oracle.start[name], changes[name]) < tolerance, name


def in_one_layout(layout, source, how="step", compiled=None):
    setup = build(layout, mixed_net())
    # A pipeline starts with a microbatch for each stage, which must still be too large.
    pipelined = isinstance(setup.model, Pipeline)
    batch = make_batch((8 if pipelined else 3) * setup.data_ranks)
    for param in setup.parameters() if source != "step" else ():
        param.grad_dtype = source
    before = [(param.dtype, param.grad_dtype) for param in setup.parameters()]
    blocks = [block for module in setup.modules for block in module.blocks.values()]
    for block in blocks[:1] if compiled else ():
        block.compile(backend=compiled)
    step = Step(
        setup.model,
        torch.optim.SGD(setup.parameters(), lr=1.0, foreach=False),
        layout=setup.layout(),
        microbatch="auto" if how == "retry" else 1,
        loss_scale=SCALE,
        grad_dtype=FP32 if source == "step" else None,
    )
    share = setup.share(batch)
    if how == "own loop":
        for tokens, labels in zip(share["tokens"].split(1), share["labels"].split(1), strict=True):
            step.scale(summed_loss(setup.model(tokens), labels)).backward()
        report = step.apply(count=(share["labels"] != -100).sum())
    else:
        last = dist.get_rank() == dist.get_world_size() - 1
        Fault(blocks[-1], "backward", lambda rows: last and rows > 1)
        report = step(setup.loss_fn, share)
    assert report.applied
    assert bool(report.retries) == (how == "retry")
    assert [(param.dtype, param.grad_dtype) for param in setup.parameters()] == before
    # Sums in bf16 are off by 2e-3 or more. Tensor parallel rounds the activations differently, and under None the
    # gradients arrive in bf16.
    exact = source is not None and not any(
        "Shard(dim=1)" in str(getattr(p, "placements", "")) for p in setup.parameters()
    )
    # Inductor's fused kernels leave out roundings of the activations.
    check_change(setup, step, len(batch["tokens"]), 2e-5 if exact and compiled != "inductor" else 0.05)
    return pipelined


def from_every_source(layout):
    pipelined = in_one_layout(layout, "step", "retry")
    in_one_layout(layout, FP32, "step" if pipelined else "own loop")
    if LAYOUTS[layout][0] <= 2:
        in_one_layout(layout, None)
        if not pipelined:
            in_one_layout(layout, "step", "own loop")


ONE_FOR_EACH_ENGINE = ("one process", "unwrapped", "ddp", "fsdp", "fsdp1 flat", "fsdp1 original", "tp", "1f1b", "zbv")


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(name, marks=[] if name in ONE_FOR_EACH_ENGINE else pytest.mark.slow)
        for name in sorted(LAYOUTS, key=lambda name: LAYOUTS[name][0])
    ],
)
def test_mixed_weights_get_fp32_sums(layout):
    run(LAYOUTS[layout][0], from_every_source, layout, reuse=True)


@pytest.mark.slow
def test_it_holds_under_torch_compile():
    run(2, in_one_layout, "fsdp", "step", "retry", "aot_eager", timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_holds_under_torch_compile_in_every_layout(layout, backend):
    run(LAYOUTS[layout][0], in_one_layout, layout, "step", "retry", backend, timeout=600)


def test_none_keeps_what_arrives():
    model = Dot(1, BF16)
    model.weight.grad_dtype = None
    step = Step(model, descent(model), microbatch=1)
    step(summed(model), torch.full((3, 1), 1.001))
    assert exact_weights(step, model)["weight"].item() == pytest.approx(-3.003, rel=1e-6)


def test_without_a_setting_the_gradient_takes_the_weight_s_dtype():
    model = Dot(1, BF16)
    step = Step(model, descent(model))
    assert step(summed(model), torch.full((1, 1), 1.001)).grad_norm == 1
    assert step.state_dict()["masters"] == {}


@pytest.mark.parametrize("own_loop", [False, True])
def test_the_step_s_setting_comes_before_the_parameter_s(own_loop):
    model = Dot(1, FP32)
    model.weight.grad_dtype = BF16
    step, rows = Step(model, descent(model), grad_dtype=FP32), torch.full((1, 1), 1.001)
    if own_loop:
        step.scale(model(rows)).backward()
    step.apply() if own_loop else step(summed(model), rows)
    assert (model.weight.item(), model.weight.grad_dtype) == (-rows.item(), BF16)


def test_gradients_may_be_narrower_than_the_weights():
    model = Dot(1, FP32)
    Step(model, torch.optim.AdamW(model.parameters(), lr=1.0, eps=1.0), grad_dtype=BF16)(
        summed(model), torch.full((1, 1), 1.001)
    )
    assert model.weight.item() == pytest.approx(-0.5, rel=1e-6)


def test_a_bf16_gradient_beyond_fp16_s_range_is_not_cast_to_its_fp16_weight():
    model = Dot(1, FP16)
    assert Step(model, descent(model), grad_dtype=BF16, loss_scale=2**20)(summed(model), torch.ones(1, 1)).applied
    assert model.weight.item() == -1


def test_the_gradient_follows_a_weight_that_is_widened_later():
    model = Dot(1, BF16)
    with Step(model, descent(model), grad_dtype=FP32) as step:
        step(summed(model), torch.zeros(1, 1))
    rows = torch.full((1, 1), 1.001)
    Step(model.float(), descent(model))(summed(model), rows)
    assert model.weight.item() == -rows.item()


def test_an_integer_dtype_is_refused():
    model = Dot(1, BF16)
    with pytest.raises(ValueError, match="grad_dtype must be"):
        Step(model, descent(model), grad_dtype=torch.int8)
    with pytest.raises(ValueError, match="reduce_dtype must be"):
        Step(model, descent(model), reduce_dtype="bf16")


def test_a_backward_that_went_around_scale_is_refused():
    model = Dot(1, BF16)
    step = Step(model, descent(model), grad_dtype=FP32)
    model(torch.ones(1, 1)).backward()
    with pytest.raises(ValueError, match=r"accumulated in torch\.bfloat16"):
        step.apply()
    assert model.weight.item() == 0


def at_the_edges():
    rank, mesh = dist.get_rank(), mesh_of(a=2)
    # Only one rank has rows, in a loop of one's own.
    model = DistributedDataParallel(Dot(2, BF16))
    step = Step(model, descent(model), grad_dtype=FP32)
    if rank == 0:
        step.scale(model(torch.full((1, 2), 1.001))).backward()
    step.apply(count=1 - rank)
    assert exact_weights(step, model.module)["weight"].tolist() == pytest.approx([-1.001] * 2, rel=1e-6)

    for options in ({"find_unused_parameters": True}, {"static_graph": True}, {"gradient_as_bucket_view": True}):
        model = DistributedDataParallel(Dot(1, BF16), **options)
        step = Step(model, descent(model), grad_dtype=FP32)
        for _ in range(3):
            with contextlib.nullcontext() if "static_graph" in options else model.no_sync():
                step.scale(model(torch.full((1, 1), 1.001))).backward()
            step.scale(model(torch.full((1, 1), 2.0 * rank))).backward()
            step.apply()
        assert exact_weights(step, model.module)["weight"].item() == pytest.approx(-6.003, rel=1e-6), options

    # The weights are fp32 already, but FSDP computes, and would reduce, in bf16.
    model = fully_shard(Dot(2, FP32), mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, cast_forward_inputs=False))
    step = Step(model, descent(model), grad_dtype=FP32)
    step(summed(model), torch.full((1, 2), [1.0, 2.0**-10][rank]))
    assert exact_weights(step, model)["weight"].tolist() == [-1 - 2.0**-10] * 2

    # FSDP holds the gradients back between the backwards of a loop of one's own.
    model = fully_shard(Dot(2, BF16), mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=FP16))
    step = Step(model, descent(model), grad_dtype=FP32)
    for index in range(3):
        model.set_requires_gradient_sync(index == 2)
        step.scale(model(torch.full((1, 2), 1.0001))).backward()
    step.apply()
    assert exact_weights(step, model)["weight"].tolist() == pytest.approx([-3.0003] * 2, rel=1e-6)

    model = fully_shard(torch.nn.Linear(2, 2).to(DEVICE, BF16), mesh=mesh)
    # The optimizer trains only part of the unit.
    start = whole_weights(model)
    with Step(model, torch.optim.SGD([model.bias], lr=1.0), grad_dtype=FP32) as step:
        step(lambda rows: Sum(model(rows).sum()), torch.ones(1, 2, dtype=BF16, device=DEVICE))
    end = exact_weights(step, model)
    assert torch.equal(end["weight"], start["weight"])
    assert torch.equal(end["bias"], start["bias"].float() - 2)

    model.bias.grad_dtype = FP32
    with pytest.raises(ValueError, match="in one dtype"):
        Step(model, descent(model))


def set_before_and_after_sharding():
    warned = []
    logging.getLogger("truestep").addFilter(lambda record: warned.append(record.getMessage()))
    for layout in ("fsdp", "tp", "fsdp1 flat", "fsdp1 original", "ddp"):
        net = Net().to(BF16)
        for param in net.parameters():
            param.grad_dtype = FP32
        setup = build(layout, net)
        lost = any(param.grad_dtype != FP32 for param in setup.parameters())
        assert lost == (layout not in ("fsdp1 original", "ddp"))
        Step(setup.model, descent(setup.model)).close()
        assert ["set it afterwards" in message for message in warned] == [True] * (lost and dist.get_rank() == 0)
        warned.clear()
        Step(setup.model, descent(setup.model), grad_dtype=BF16).close()
        for param in setup.parameters():
            param.grad_dtype = FP32
        Step(setup.model, descent(setup.model)).close()
        assert not warned


def test_a_grad_dtype_that_sharding_may_have_dropped_draws_a_warning():
    run(2, set_before_and_after_sharding)


def test_edges_of_ddp_and_fsdp():
    run(2, at_the_edges)

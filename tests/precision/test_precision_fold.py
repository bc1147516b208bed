"""The last multiply inside fused optimizers."""

import functools

import pytest
import torch
import torch.distributed as dist
from precision_cases import BF16, FP32, FP64, Dot, error, exact_weights, if_supported, summed
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from harness.device import ON_GPU
from harness.layouts import mesh_of
from harness.ranks import run
from truestep import Step, Sum

# With a large eps the update depends on the gradient's size.
FUSED = {
    "SGD": functools.partial(optim.SGD, lr=1.0, momentum=0.5),
    "Adam": functools.partial(optim.Adam, lr=1.0, eps=1.0),
    "AdamW": functools.partial(optim.AdamW, lr=1.0, eps=1.0),
    "Adagrad": functools.partial(optim.Adagrad, lr=1.0, eps=1.0),
}
ROWS = torch.tensor([[3.0, 4.0]])


class Scales(TorchDispatchMode):
    """The grad_scale of each fused call."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.startswith("_fused"):
            scale = kwargs.get("grad_scale")
            self.seen.append(scale if scale is None else scale.item())
        return op(*args, **kwargs or {})


def after_two_steps(name, dtype, fused, **options):
    model = Dot(2, dtype)
    optimizer = if_supported(FUSED[name](model.parameters(), fused=fused))
    optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    step = Step(model, optimizer, clip=1.0, loss_scale=128, **options)
    with Scales() as scales:
        step(summed(model), ROWS)
        step(summed(model), ROWS)
    assert not hasattr(optimizer, "grad_scale")
    return exact_weights(step, model)["weight"], scales.seen


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "tolerance"), [(FP32, None, 1e-6), (BF16, FP32, 1e-6), (BF16, None, 1e-2)]
)
def test_the_optimizer_unscales_and_clips(name, dtype, grad_dtype, tolerance):
    weights, scales = after_two_steps(name, dtype, True, grad_dtype=grad_dtype)
    kernel_is_broken = (name, dtype, grad_dtype) == ("SGD", BF16, None) and not ON_GPU
    assert scales == pytest.approx([] if kernel_is_broken else [640, 640])
    assert error(weights, after_two_steps(name, FP64, False)[0]) < tolerance


def test_float64_gradients_are_not_divided_by_a_float32():
    weights, scales = after_two_steps("AdamW", FP64, True)
    assert scales == [None, None]
    assert error(weights, after_two_steps("AdamW", FP64, False)[0]) < 1e-14


def test_a_factor_beyond_float32_is_not_folded():
    model = Dot(2, FP32)
    Step(model, optim.SGD(model.parameters(), lr=1e6, fused=True), clip=1e-6)(summed(model), ROWS * 1e35)
    assert model.weight.tolist() == pytest.approx([-0.6, -0.8], rel=1e-4)


@pytest.mark.parametrize("where", ["pre", "global", "post", "wrapper", "subclass", "other optimizer"])
def test_code_around_the_step_sees_the_final_gradients(where, request):
    model, seen = nn.ModuleList([Dot(2, FP32), Dot(2, FP32)]), []

    def look(*_):
        seen.append(model[0].weight.grad.tolist())

    class Looking(optim.SGD):
        def step(self):
            look()
            super().step()

    optimizer = (Looking if where == "subclass" else optim.SGD)(model[0].parameters(), lr=1.0, fused=True)
    other = optim.SGD(model[1].parameters(), lr=1.0, fused=True)
    optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    if where == "global":
        request.addfinalizer(register_optimizer_step_pre_hook(look).remove)
    elif where == "wrapper":
        optimizer.step = functools.wraps(optimizer.step)(lambda inner=optimizer.step: look() or inner())
    elif where == "post":
        optimizer.register_step_post_hook(look)
    elif where != "subclass":
        (optimizer if where == "pre" else other).register_step_pre_hook(look)
    Step(model, [other, optimizer], clip=1.0, loss_scale=128)(lambda rows: Sum(model[0](rows)), ROWS)
    assert seen
    assert seen == [pytest.approx([0.6, 0.8])] * len(seen)
    assert model[0].weight.tolist() == pytest.approx([-0.6, -0.8])


def on_two_ranks():
    rank, ends = dist.get_rank(), []
    rows = torch.randn(2, 1, 999)
    for dtype in (FP32, BF16):
        model = DistributedDataParallel(Dot(999, dtype))
        optimizer = FUSED["AdamW"](model.parameters(), fused=True)
        if rank == 0:  # As a logger's would be.
            optimizer.register_step_pre_hook(lambda *_: None)
        Step(model, optimizer, clip=1.0)(summed(model), rows[rank])
        ends.append(model.module.weight.tolist())
    model = fully_shard(Dot(2, BF16), mesh=mesh_of(a=2))
    step = Step(model, FUSED["AdamW"](model.parameters(), fused=True), clip=1.0, grad_dtype=FP32)
    with Scales() as scales:
        step(summed(model), ROWS / 2)
    assert scales.seen == pytest.approx([2.5])
    assert exact_weights(step, model)["weight"].tolist() == pytest.approx([-0.6 / 1.6, -0.8 / 1.8])
    return ends


def test_shards_fold_and_copies_stay_bit_equal_when_only_one_rank_can():
    first, second = run(2, on_two_ranks)
    assert first == second

"""Gradients that come or go by another way than the step's backward: each is counted rightly, or refused."""

import contextlib
import copy
import functools
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from harness import layouts
from harness.faults import out_of_memory
from harness.model import Net, make_batch
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import (
    Layout,
    LayoutError,
    Mean,
    Pipeline,
    Step,
    StepError,
    Sum,
    clip_grad_norm_,
    clip_grad_value_,
    get_total_norm,
    grad_norm,
    policies,
)
from truestep._precision import long_sums


def small(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)


def rows(count=8):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(1))


def squares(model, x):
    return model(x.to(next(model.parameters()).dtype)).square().sum(), len(x)


def loss_of(model):
    return lambda x: Mean(*squares(model, x))


def follows_one_process(model, loss_fn, oracle=None, share=slice(None), **options):
    oracle, step = oracle or Oracle(small(), loss=squares), Step(model, sgd(model.parameters()), **options)
    for _ in range(2):
        oracle.follow(report := step(loss_fn, rows()[share]), rows())
        assert report.retries == 0
    oracle.assert_same_change(whole_weights(getattr(model, "module", model)))


@contextlib.contextmanager
def refused(model, message, kind=(ValueError, StepError)):
    before = whole_weights(model)
    with pytest.raises(kind, match=message):
        yield
    torch.testing.assert_close(whole_weights(model), before, rtol=0, atol=0)


def ones(wrap=lambda model: model):
    model = nn.Linear(1, 4096, bias=False, dtype=torch.bfloat16)
    wrapped = wrap(model)
    return Step(wrapped, torch.optim.SGD(wrapped.parameters(), lr=0), microbatch=1), lambda x: Mean(
        wrapped(x).sum() / 64, 1
    )


def test_bf16_sums_do_not_stall():
    step, loss_fn = ones()
    assert step(loss_fn, torch.ones(512, 1, dtype=torch.bfloat16)).grad_norm == 1
    assert step.state_dict()["masters"] == {}


def test_bf16_sums_without_room_are_right_on_average():
    step, loss_fn = ones()

    def without_room(sums):
        if sums._params:
            raise out_of_memory()

    with mock.patch.object(long_sums.WideSums, "after_backward", without_room):
        report = step(loss_fn, torch.ones(512, 1, dtype=torch.bfloat16))
    assert (report.retries, report.grad_norm) == (1, pytest.approx(1, abs=0.005))


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, term):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.tensor(1e-4)


def on_activations(hook):
    return lambda model: model[1].register_forward_hook(
        lambda _, __, y: y.register_hook(hook) and None if y.requires_grad else None
    )


def step_from_hooks(model):
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            functools.partial(lambda own, _: own.step(), torch.optim.SGD([param], lr=1))
        )


NOT_LINEAR = {
    "clamp": ("proportion", lambda model: model[0].weight.register_hook(lambda grad: grad.clamp(-50, 50))),
    "normalise": ("proportion", lambda model: model[0].bias.register_hook(lambda grad: grad / (grad.norm() + 1e-12))),
    "normalise, with no epsilon": ("proportion", on_activations(lambda grad: grad / grad.norm())),
    "activation": ("proportion", on_activations(functools.partial(torch.clamp, min=-1, max=1))),
    "module": ("proportion", lambda model: model[2].register_full_backward_hook(lambda _, g, __: (g[0].clamp(-1, 1),))),
    "rescale the sum": (
        "proportion",
        lambda m: m[0].bias.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(0.5) is None or None),
    ),
    "decay": ("0 × the loss", lambda model: model[0].bias.register_hook(lambda grad: grad + 0.1 * model[0].bias)),
    "router": ("0 × the loss", lambda m: m[1].register_forward_hook(lambda _, __, x: Inject.apply(x, m[0].bias.sum()))),
    "optimizer": (r"SGD.step\(\) was called", step_from_hooks),
    "by hand": (
        "changes '0.bias' during",
        lambda m: m[0].bias.register_post_accumulate_grad_hook(lambda p: p.data.sub_(p.grad) is None or None),
    ),
}


@pytest.mark.parametrize("case", NOT_LINEAR)
def test_a_backward_that_is_not_linear_is_refused(case):
    model, (message, hook) = small(), NOT_LINEAR[case]
    hook(model)
    with refused(model, message):
        Step(model, sgd(model.parameters()))(loss_of(model), rows())


@pytest.mark.parametrize("case", ["clamp", "module", "by hand"])
def test_so_is_a_hook_that_comes_later(case):
    model, (message, hook) = small(), NOT_LINEAR[case]
    step = Step(model, sgd(model.parameters()))
    step(loss_of(model), rows())
    hook(model)
    with refused(model, message):
        step(loss_of(model), rows())


def test_linear_hooks_go_on_working():
    model, oracle, seen = small(), Oracle(small(), loss=squares), []
    for each in (model, oracle.model):
        each[0].weight.register_hook(lambda grad: grad * torch.tensor([1, 0, 1]))
        on_activations(lambda grad: -2 * grad)(each)
    model[2].bias.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.norm()))
    follows_one_process(
        model,
        lambda x: Mean(checkpoint(model, x.requires_grad_(), use_reentrant=True).square().sum(), len(x)),
        oracle,
        microbatch=3,
    )
    assert seen


def test_noise_that_is_not_replayed_is_not_taken_for_a_hook():
    model, generator = small(), torch.Generator().manual_seed(0)
    model[0].weight.register_hook(lambda grad: grad)
    step = Step(model, sgd(model.parameters()))
    assert step(lambda x: loss_of(model)(x + 3 * torch.randn(x.shape, generator=generator)), rows()).applied


def test_what_a_probed_step_did_once_stays_done():
    model, oracle, done = small(), Oracle(small(), loss=squares), []
    model[0].weight.register_hook(lambda grad: grad)

    def loss_fn(x):
        if not done:
            done.append(model[2].register_forward_hook(lambda layer, inputs, output: 2 * output))
        return loss_of(model)(x.div_(4))

    oracle.model[2].register_forward_hook(lambda layer, inputs, output: 2 * output)
    oracle.follow(Step(model, sgd(model.parameters()))(loss_fn, 4 * rows()), rows())
    oracle.assert_same_change(whole_weights(model))


def test_a_gradient_that_is_added_after_a_warm_up_is_refused():
    model = small()
    step = Step(model, sgd(model.parameters()))
    for _ in range(3):
        step(loss_of(model), rows())
    NOT_LINEAR["router"][1](model)
    with refused(model, "0 × the loss"):
        step(loss_of(model), rows())


def test_a_clamp_on_a_gradient_that_starts_at_zero_is_refused():
    model = small()
    nn.init.zeros_(model[2].weight)
    model[0].weight.register_hook(lambda grad: grad.clamp(-1, 1))
    step = Step(model, sgd(model.parameters()))
    step(loss_of(model), rows())
    with refused(model, "proportion"):
        step(loss_of(model), rows())


def test_a_watched_step_computes_what_any_other_does():
    model = nn.Linear(3, 3, dtype=torch.complex128)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0))
    first, second = (step(lambda x: Sum(torch.linalg.pinv(model(x)).real.sum()), rows().cdouble()) for _ in range(2))
    assert (first.loss, first.grad_norm) == pytest.approx((second.loss, second.grad_norm))


def test_a_probe_that_does_not_fit_is_put_off():
    model, calls = small(), []
    NOT_LINEAR["clamp"][1](model)

    def loss_fn(x):
        calls.append(None)
        if len(calls) == 2:
            raise out_of_memory()
        return loss_of(model)(x)

    step = Step(model, sgd(model.parameters()))
    assert step(loss_fn, rows()).retries == 0
    with refused(model, "proportion"):
        step(loss_fn, rows())


def own_backward(model):
    def loss_fn(x):
        hidden = model[:2](x)
        total = model[2](leaf := hidden.detach().requires_grad_()).square().sum()
        total.backward()
        surrogate = (hidden * leaf.grad).sum()
        return Mean(surrogate - surrogate.detach() + total.detach(), len(x))

    return loss_fn


def test_a_backward_inside_the_loss_is_scaled_with_it():
    follows_one_process(model := small(), own_backward(model), microbatch=3, loss_scale=8)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_inside_the_loss_does_no_harm(set_to_none):
    model = small()
    follows_one_process(model, lambda x: model.zero_grad(set_to_none) or loss_of(model)(x), microbatch=3)


def thawing(model):
    return lambda x: model.requires_grad_(True) and loss_of(model)(x)


def test_a_parameter_that_the_loss_thaws_is_trained_like_the_others():
    model = small()
    model[0].requires_grad_(False)
    follows_one_process(model, thawing(model), microbatch=3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("scale", [None, 64])
def test_two_steps_share_one_backward(scale, order):
    model, oracle = small(), Oracle(small(), loss=squares)
    first, second = (Step(model, sgd(model[index].parameters()), loss_scale=scale) for index in (0, 2))
    for _ in range(2):
        first.scale(squares(model, rows())[0]).backward()
        assert all(step.apply(8).applied for step in (first, second)[::order])
        oracle.step(rows())
    oracle.assert_same_change(whole_weights(model))
    assert all(param.grad is None for param in model.parameters())


def test_a_step_that_scales_a_loss_of_its_own_discards_what_the_other_left():
    model = small()
    generator, critic = (Step(model, torch.optim.SGD(model[index].parameters(), lr=0)) for index in (0, 2))
    norms = []
    for step in (critic, generator, critic, generator):
        step.scale(squares(model, rows())[0]).backward()
        norms.append(step.apply(8).grad_norm)
    assert norms[:2] == norms[2:]


@pytest.mark.parametrize("closed", [True, False])
def test_what_was_left_for_one_step_does_not_reach_another(closed):
    model = small()
    body, head = (Step(model, torch.optim.SGD(model[index].parameters(), lr=0)) for index in (0, 2))
    for _ in range(3):
        body.scale(squares(model, rows())[0]).backward()
        body.apply(8)
    if closed:
        head.close()
    whole = Step(model, sgd(model.parameters()))
    whole.scale(squares(model, rows())[0]).backward()
    Oracle(small(), loss=squares).follow(whole.apply(8), rows())


def halves(model, **options):
    return [
        Step(
            model,
            torch.optim.SGD(model[i].parameters(), lr=0),
            **options | {"loss_scale": options.get("loss_scale") if i == 0 else None},
        )
        for i in (0, 2)
    ]


def norm_of_the_second_half():
    model = small()
    squares(model, rows())[0].backward()
    return pytest.approx(grad_norm(model[2]).item() / 8)


@pytest.mark.parametrize("scale", [None, 1024])
def test_a_step_with_a_backward_of_its_own_takes_nothing_from_the_other(scale):
    first, second = halves(model := small(), loss_scale=scale)
    loss = -3 * squares(model, rows())[0]
    (first.scale(loss) if scale else loss).backward()
    first.apply(8)
    squares(model, rows())[0].backward()
    assert second.apply(8).grad_norm == norm_of_the_second_half()


def test_a_driven_step_leaves_what_another_is_adding_up():
    first, second = halves(model := small())
    for x in rows().split(4):
        second.scale(squares(model, x)[0]).backward()
        first(loss_of(model), x)
    assert second.apply(8).grad_norm == norm_of_the_second_half()


def test_losses_with_two_scales_are_not_added_up():
    first, second = halves(model := small(), loss_scale=1024)
    for step in (first, second):
        step.scale(squares(model, rows())[0]).backward()
    with refused(model, "another loss scale"):
        first.apply(8)


def test_two_steps_that_cannot_share_a_backward_say_so():
    model = small(torch.bfloat16)
    first, second = (Step(model, sgd(model[index].parameters()), grad_dtype=torch.float32) for index in (0, 2))
    first.scale(squares(model, rows())[0]).backward()
    first.apply(8)
    with refused(model, "cannot share one backward"):
        second.apply(8)


def test_a_parameter_that_is_thawed_for_ones_own_backward_alone_is_divided_too():
    model, oracle = small(), Oracle(small(), loss=squares)
    step = Step(model, sgd(model.parameters()))
    step.scale(squares(model, rows())[0]).backward()
    model[0].requires_grad_(False)
    oracle.follow(step.apply(8), rows())
    oracle.assert_same_change(whole_weights(model))


def test_a_mean_over_no_labels_adds_nothing():
    model = small()
    labels = torch.tensor([0, 1, -100, -100])

    def loss_fn(batch):
        count = (batch[1] != -100).sum()
        mean = Mean(cross_entropy(model(batch[0]), batch[1]) * count, count)
        return mean, {"again": mean}

    expected = cross_entropy(model(rows(4)), labels).item()
    report = Step(model, sgd(model.parameters()), microbatch=2)(loss_fn, (rows(4), labels))
    assert (report.applied, report.loss, report.metrics["again"]) == (
        True,
        pytest.approx(expected),
        pytest.approx(expected),
    )


def test_a_summed_loss_does_not_overflow_under_fp16_autocast():
    model = nn.Linear(1, 1, bias=False)

    def loss_fn(x):
        with torch.autocast("cpu", torch.float16):
            return Mean(model(x).float().sum(), len(x))

    report = Step(model, sgd(model.parameters()))(loss_fn, torch.full((1024, 1), 100.0))
    assert (report.applied, report.retries, report.grad_norm) == (True, 0, 100)


def test_a_step_that_reaches_no_trained_parameter_is_skipped():
    model = small()
    report = Step(model, sgd(model[2].parameters()))(loss_of(model[0]), rows())
    assert (report.applied, report.skip_reason[:11]) == (False, "no gradient")


def test_fused_sgd_moves_bf16_weights_on_the_cpu():
    model = nn.Linear(256, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    Step(model, torch.optim.SGD(model.parameters(), lr=0.5, fused=True))(
        lambda x: Sum(model(x).sum()), torch.ones(1, 256).bfloat16()
    )
    assert (model.weight == 0.5).all()


def test_a_clip_of_zero_is_off():
    follows_one_process(model := small(), loss_of(model), clip=0)


def test_gradients_and_used_generators_are_not_taken_for_parameters():
    model = small()
    squares(model, rows())[0].backward()
    grads = [param.grad for param in model.parameters()]
    with pytest.raises(ValueError, match="get_total_norm"):
        grad_norm(grads)
    assert get_total_norm(grads) == grad_norm(model)
    for params in (
        model.parameters(),
        filter(lambda param: True, model.parameters()),
        itertools.chain(model.parameters()),
    ):
        clip_grad_norm_(params, 1.0)
        with pytest.raises(ValueError, match="used up"):
            clip_grad_norm_(params, 1.0)


def test_one_loss_scale_configures_several_steps():
    scale, (first, second) = policies.LossScale(4, interval=1), (small(), small())
    steps = [Step(model, sgd(model.parameters()), loss_scale=scale) for model in (first, second)]
    for step, model in zip(steps, (first, second), strict=True):
        step.scale(squares(model, rows())[0]).backward()
    assert steps[0].apply(8) == steps[1].apply(8)


def test_a_constructor_that_raises_leaves_the_optimizer_alone():
    model = small(torch.bfloat16)
    optimizer = sgd(model.parameters())
    with pytest.raises(LayoutError):
        Step(model, optimizer, grad_dtype=torch.float32, clip={"nothing": 1.0})
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._truestep_masters.tensors


@pytest.mark.parametrize("moments", ["[-1.0, 1.0]", "[1.0]", '["a", 1]', "[NaN, 1]", "7"])
def test_a_damaged_history_is_refused(moments):
    model = small()
    step = Step(model, sgd(model.parameters()), clip=policies.ZClip())
    state = step.state_dict()
    with pytest.raises(ValueError, match="damaged"):
        step.load_state_dict(
            state | {"policies": state["policies"].replace('"moments": null', f'"moments": {moments}')}
        )
    assert step.state_dict() == state


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        pass


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params):
        self.inner = torch.optim.SGD(params)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("kind", [ScheduleFree, Lookahead])
def test_an_optimizer_that_cannot_have_masters_is_named(kind):
    model = small(torch.bfloat16)
    with pytest.raises(TypeError, match=f"{kind.__name__} keeps or changes the weights"):
        Step(model, kind(model.parameters()), grad_dtype=torch.float32)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_step_is_not_pickled(duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(Step(small()))


def sharded(model):
    for unit in (model[0], model[2], model):
        fully_shard(unit, mesh=layouts.mesh_of(a=2))
    return model


def half():
    return slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)


def bf16_sums():
    hybrid = functools.partial(fully_shard, mesh=layouts.mesh_of(a=2, b=1))
    fsdp1 = functools.partial(layouts.FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    for wrap in (DistributedDataParallel, functools.partial(fully_shard, mesh=layouts.mesh_of(a=2)), hybrid, fsdp1):
        step, loss_fn = ones(wrap)
        # 128 + 0.25 is 128 in bf16.
        batch = torch.tensor([128.0] + [0.25] * 63, dtype=torch.bfloat16)[:, None]
        assert step(loss_fn, batch).grad_norm == pytest.approx(143.75 / 64, rel=0.03), wrap


def a_clamp_on_one_rank():
    for wrap in (DistributedDataParallel, sharded):
        model = small()
        if dist.get_rank():
            NOT_LINEAR["activation"][1](model)
        model = wrap(model)
        with refused(model, "proportion"):
            Step(model, sgd(model.parameters()))(loss_of(model), rows())


def a_backward_inside_the_loss():
    for share in (half(), [slice(7), slice(7, 8)][dist.get_rank()], [slice(8), slice(0)][dist.get_rank()]):
        model = small()
        follows_one_process(DistributedDataParallel(model), own_backward(model), share=share, microbatch=2)
    model = sharded(small())
    with refused(model, r"calls backward\(\) itself"):
        Step(model, sgd(model.parameters()), loss_scale=8)(
            lambda x: model(x).sum().backward() or loss_of(model)(x), rows()
        )


def zero_grad_inside_the_loss():
    model = sharded(small())
    follows_one_process(model, lambda x: model.zero_grad() or loss_of(model)(x), share=half(), microbatch=2)
    setup = layouts.fsdp1(Net(), use_orig_params=True)
    with pytest.raises((ValueError, StepError), match="zero_grad"):
        Step(setup.model, sgd(setup.parameters()), microbatch=1)(
            lambda b: setup.model.zero_grad() or setup.loss_fn(b), make_batch(2)
        )


def a_rank_that_scales_nothing_drops_what_was_left():
    model = small()
    layout = Layout(model, data=dist.group.WORLD)
    first, second = (Step(model, torch.optim.SGD(model[i].parameters(), lr=0), layout=layout) for i in (0, 2))
    first.scale(100 * squares(model, rows())[0]).backward()
    first.apply(8)
    if dist.get_rank():
        second.scale(squares(model, rows())[0]).backward()
    alone = small()
    (squares(alone, rows())[0] / 8).backward()
    expected = torch.nn.utils.get_total_norm([param.grad for param in alone[2].parameters()])
    assert second.apply(8 * dist.get_rank()).grad_norm == pytest.approx(expected.item())


def a_trained_subclass():
    model = small()
    model[0].weight = nn.Parameter(TwoTensor(model[0].weight.detach(), model[0].weight.detach().clone()))
    step = Step(model, sgd(model.parameters()), layout=Layout(model, data=dist.group.WORLD))
    with pytest.raises((TypeError, StepError), match=r"'0\.weight' is a TwoTensor"):
        step(loss_of(model), rows())


def a_thaw_under_ddp():
    model = small()
    wrapped = DistributedDataParallel(model)
    model[0].requires_grad_(False)
    follows_one_process(wrapped, thawing(model), share=half(), microbatch=3)


def a_forward_without_gradients_under_one_autocast():
    norms = []
    for looks_first in (False, True):
        model = sharded(small())

        def loss_fn(x, model=model, looks_first=looks_first):
            with torch.autocast("cpu", torch.bfloat16):
                if looks_first:
                    with torch.no_grad():
                        model(x)
                return Mean(model(x).float().square().sum(), len(x))

        norms.append(Step(model, sgd(model.parameters()))(loss_fn, rows()).grad_norm)
    assert norms[0] == norms[1]


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def weights_that_a_forward_changes():
    mesh = layouts.mesh_of(a=2)
    model = fully_shard(nn.Embedding(4, 16, max_norm=1), mesh=mesh)
    with refused(model, "max_norm"):
        Step(model, sgd(model.parameters()))
    model = fully_shard(Clamping(3, 2), mesh=mesh)
    with refused(model, "gathered copy"):
        Step(model, sgd(model.parameters()))(loss_of(model), rows())
    model = DistributedDataParallel(nn.Embedding(4, 16, max_norm=1))
    with refused(model, "max_norm"):
        Step(model, sgd(model.parameters()))(lambda x: Mean(model(x).sum(), 1), torch.tensor([dist.get_rank()]))


def a_gradient_penalty_under_fsdp():
    model = sharded(small())

    def loss_fn(x):
        (grad,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
        return Mean(grad.square().sum(), len(x))

    with refused(model, "Wrap that model in DDP"):
        Step(model, sgd(model.parameters()))(loss_fn, rows())


def an_unused_layer_in_a_flat_parameter():
    def with_spare():
        net = Net()
        net.spare = nn.Linear(5, 5)
        nn.init.ones_(net.spare.weight)
        nn.init.ones_(net.spare.bias)
        return net

    setup, oracle = layouts.fsdp1(with_spare()), Oracle(with_spare())
    step = Step(setup.model, sgd(setup.parameters()), microbatch=1)
    for seed in range(2):
        oracle.follow(step(setup.loss_fn, setup.share(make_batch(4, seed))), make_batch(4, seed))
    oracle.assert_same_change(setup.weights())


def stages_that_were_tied():
    stage = Net(tied=True).as_stage(dist.get_rank(), 2)
    pipe = Pipeline(stage, group=dist.group.WORLD, inputs=lambda microbatch: microbatch["tokens"])
    with refused(stage, r"tied=\[\('embed.weight', 'head.weight'\)\]"):
        Step(pipe, sgd(stage.parameters()))(layouts.loss_of, make_batch(4))
    assert Step(pipe, sgd(stage.parameters()), layout=Layout(pipe, tied=()))(layouts.loss_of, make_batch(4)).applied


def a_learning_rate_changed_on_one_rank():
    for wrap in (DistributedDataParallel, sharded):
        model = wrap(small())
        step = Step(model, optimizer := sgd(model.parameters()))
        for _ in range(2):
            step(loss_of(model), rows())
        optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()
        with refused(model, "different learning rates"):
            step(loss_of(model), rows())


def a_frozen_weight_that_differs():
    model = small()
    model[0].requires_grad_(False).weight.add_(dist.get_rank())
    with refused(model, "'0.weight' has different values"):
        Step(model, sgd(model[2].parameters()), layout=Layout(model, data=dist.group.WORLD))(loss_of(model), rows())


def different_histories():
    model = DistributedDataParallel(small())
    step = Step(model, sgd(model.parameters()), clip=policies.AutoClip())
    state = step.state_dict()
    step.load_state_dict(state | {"policies": state["policies"].replace("[]", f"[{1.0 + dist.get_rank()}]")})
    with refused(model, "different histories"):
        step(loss_of(model), rows())


def an_embedding_that_grows():
    model = nn.Embedding(4, 2)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1), layout=Layout(model, data=dist.group.WORLD))
    for size in (4, 6):
        model.weight.data = torch.zeros(size, 2)
        step(lambda x: Sum(model(x).sum()), torch.tensor([size - 1]))
        assert model.weight[-1].tolist() == [-2, -2]
    assert step.layout.sum(torch.tensor(1 + 2j)) == 2 + 4j


def the_rest_of_torchs_clipping():
    mesh, whole = layouts.mesh_of(a=2), torch.tensor([3.0, -4.0])
    partial = DTensor.from_local(torch.tensor([6.0]), mesh, [Partial()])
    for _ in range(2):
        assert get_total_norm([distribute_tensor(whole, mesh, [Shard(0)]), partial]) == 13
    param = nn.Parameter(distribute_tensor(torch.zeros(1), mesh))
    param.grad = partial
    clip_grad_value_([param], 8)
    assert param.grad.full_tensor() == 8


@pytest.mark.parametrize(
    "case",
    [
        bf16_sums,
        a_clamp_on_one_rank,
        a_backward_inside_the_loss,
        zero_grad_inside_the_loss,
        a_thaw_under_ddp,
        a_rank_that_scales_nothing_drops_what_was_left,
        a_trained_subclass,
        a_forward_without_gradients_under_one_autocast,
        weights_that_a_forward_changes,
        a_gradient_penalty_under_fsdp,
        an_unused_layer_in_a_flat_parameter,
        stages_that_were_tied,
        a_learning_rate_changed_on_one_rank,
        a_frozen_weight_that_differs,
        different_histories,
        an_embedding_that_grows,
        the_rest_of_torchs_clipping,
    ],
)
def test_on_two_ranks(case):
    run(2, case, reuse=True, timeout=60)

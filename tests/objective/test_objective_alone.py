"""The two passes in one process: noise, state, precision, cost and misuse."""

import contextlib
import copy
import types
import weakref

import pytest
import torch
from objective_cases import Encoder, Whole, contrast, take, views
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from harness.faults import out_of_memory
from harness.model import make_batch
from harness.oracle import sgd, whole_weights
from truestep import Cat, Max, Mean, Sequences, Step, Sum

X = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 4))


def negatives(whole):
    scores = whole["rows"] @ whole["rows"].flip(1).T
    return cross_entropy(scores + torch.rand(()), torch.arange(len(scores)))


def with_graphs_kept(model, values, pieces):
    """Plain torch, with each microbatch run once."""
    optimizer = sgd(model.parameters())
    negatives({"rows": torch.cat([values(model, x).float() for x in X.chunk(pieces)])}).backward()
    optimizer.step()


def assert_as_with_graphs_kept(build, values, step_model=lambda model: model, tolerance=1e-6):
    model, plain = build(), build()
    plain.load_state_dict(model.state_dict())
    ours, theirs = step_model(model), step_model(plain)
    step = Step(model, sgd(model.parameters()), microbatch=2)
    torch.manual_seed(1)
    step(lambda x: {"rows": Cat(values(ours, x).float())}, X, objective=negatives)
    after = torch.get_rng_state()
    torch.manual_seed(1)
    with_graphs_kept(plain, lambda _, x: values(theirs, x), 4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    assert torch.equal(after, torch.get_rng_state())


def test_dropout_and_batch_norm_run_as_if_once():
    assert_as_with_graphs_kept(
        lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)), lambda model, x: model(x), tolerance=1e-5
    )


def test_noise_that_is_drawn_in_another_way_without_gradients():
    def values(model, x):
        noise = torch.rand(len(x), 6) if torch.is_grad_enabled() else torch.rand(6, len(x)).T
        return model(x * noise)

    assert_as_with_graphs_kept(mlp, values)


@pytest.mark.slow
def test_dropout_under_inductor():
    assert_as_with_graphs_kept(
        lambda: mlp(nn.Dropout(0.3), nn.Linear(16, 16), nn.Dropout(0.3)), lambda m, x: m(x), torch.compile
    )


def clamping(model, x):
    model.scale.data.clamp_(max=1)
    return model(x)


def averaging(model, x):
    model.centre.lerp_((output := model(x)).detach().mean(0), 0.3)
    model.calls += 1
    return output


def keeping_a_tensor(model, x):
    model.factor = model.scale.exp()
    return model(x)


def centring(model, rows):
    model.centre = model.centre.lerp(rows.detach().mean(0), 0.5)
    model.calls += 1
    return rows


@pytest.mark.parametrize(
    ("values", "of_rows"),
    [
        (clamping, lambda model, rows: rows * model.scale),
        (averaging, lambda model, rows: (rows - model.centre) / model.calls),
        (keeping_a_tensor, lambda model, rows: rows * model.factor),
        (lambda model, x: (model(x) - model.centre) / (1 + model.calls), centring),
        (averaging, centring),
    ],
    ids=["a clamped weight", "an average", "a tensor with a graph", "set by the objective", "set by both"],
)
def test_the_objective_comes_after_all_forwards(values, of_rows):
    model, plain = mlp(), mlp()
    for each in (model, plain):
        each.scale, each.calls = nn.Parameter(torch.tensor(1.5)), 0
        each.scale.register_hook(lambda gradient: gradient / 4)  # It runs once.
        each.register_buffer("centre", torch.zeros(4))
    step, optimizer = Step(model, sgd(model.parameters()), microbatch=2), sgd(plain.parameters())
    for _ in range(3):
        step(lambda x: {"rows": Cat(values(model, x))}, X, objective=lambda w: of_rows(model, w["rows"]).cos().mean())
        optimizer.zero_grad()
        of_rows(plain, torch.cat([values(plain, x) for x in X.chunk(4)])).cos().mean().backward()
        optimizer.step()
    torch.testing.assert_close((model.state_dict(), model.calls), (plain.state_dict(), plain.calls))


def test_a_queue_of_keys_takes_no_graph():
    def objective(whole):
        loss = (whole["rows"] @ model.queue.clone().T).logsumexp(1).mean()
        model.queue[:] = whole["keys"].tanh()
        return loss

    model = mlp()
    model.queue = torch.zeros(8, 4)
    step = Step(model, sgd(model.parameters()), microbatch=2)
    for _ in range(2):
        keys = model(X).detach()
        step(lambda x: {"rows": Cat(model(x)), "keys": Cat(model(x).detach())}, X, objective=objective)
        assert not model.queue.requires_grad
        torch.testing.assert_close(model.queue, keys.tanh())


def test_a_context_that_draws_noise():
    @contextlib.contextmanager
    def noisy(x):
        yield x.add_(torch.randn(x.shape))

    model, plain = mlp(), mlp()
    torch.manual_seed(1)
    step = Step(model, sgd(model.parameters()), microbatch=2)
    step(lambda x: {"rows": Cat(model(x))}, X, objective=negatives, context=noisy)
    torch.manual_seed(1)
    with_graphs_kept(plain, lambda model, x: model(x + torch.randn(x.shape)), 4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_weight_that_the_first_function_returns_allows_a_cut():
    def values(net, batch):
        rows = len(batch["tokens"])
        if rows > 2 and net is model:
            raise out_of_memory()
        return views(net, batch) | {"log_scale": Mean(net.log_scale * rows, rows)}

    def objective(_, whole):
        return contrast(types.SimpleNamespace(log_scale=whole["log_scale"]), whole)

    model, batch = Encoder(), make_batch(7)
    oracle, step = Whole(model, (values, objective)), Step(model, sgd(model.parameters()))
    oracle.follow(step(lambda rows: values(model, rows), batch, objective=lambda whole: objective(None, whole)), batch)
    oracle.assert_same_change(whole_weights(model), 1e-4)


def test_a_forward_that_retains_a_gradient():
    def values(model, x):
        (output := model(x)).retain_grad()
        return output

    assert_as_with_graphs_kept(mlp, values)


def test_a_forward_that_differentiates():
    def forces(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    assert_as_with_graphs_kept(mlp, forces)


def test_a_cache_of_parametrized_weights_around_the_step():
    model, plain = (mlp(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))) for _ in range(2))
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        theirs.data.copy_(ours)
    torch.manual_seed(1)
    with nn.utils.parametrize.cached():
        Step(model, sgd(model.parameters()), microbatch=2)(lambda x: {"rows": Cat(model(x))}, X, objective=negatives)
    torch.manual_seed(1)
    with_graphs_kept(plain, lambda model, x: model(x), 4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_autocast_around_the_step():
    model, plain = mlp(), mlp()
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(1)
        Step(model, sgd(model.parameters()), microbatch=2)(lambda x: {"rows": Cat(model(x))}, X, objective=negatives)
        torch.manual_seed(1)
        with_graphs_kept(plain, lambda model, x: model(x), 4)
    for ours, theirs, start in zip(model.parameters(), plain.parameters(), mlp().parameters(), strict=True):
        assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_and_a_loss_scale(dtype):
    net, batch = Encoder().to(dtype), make_batch(8)
    oracle = Whole(net, "negatives")
    step = Step(net, sgd(net.parameters()), microbatch=3, grad_dtype=torch.float32, loss_scale=2.0**8)
    oracle.follow(take(step, "negatives", net, net, batch), batch, tolerance=4 * torch.finfo(dtype).eps)
    oracle.assert_same_change(whole_weights(net), 8 * torch.finfo(dtype).eps)


def test_noise_that_cannot_be_replayed():
    def values(x):
        if len(x) > limit and torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
            raise out_of_memory()
        return {"rows": Cat(model(x + torch.randn(x.shape, generator=generator)))}

    model, generator, limit = mlp(), torch.Generator(), 8
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="other values the second time"):
        Step(model, sgd(model.parameters()), microbatch=2)(values, X, objective=negatives)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    limit = 4
    report = Step(model, sgd(model.parameters()))(values, X, objective=negatives)
    assert (report.microbatch, report.spilled > 0) == (8, True)


@pytest.mark.parametrize(
    ("middle", "values", "suspect"),
    [
        ([nn.BatchNorm1d(16)], lambda model, x: model(x), "BatchNorm"),
        ([], lambda model, x: model(torch.cat([x, x.flip(1)])), "'rows'"),
        ([], lambda model, x: model(x - x.mean(0)), "in parts"),
    ],
    ids=["BatchNorm", "stacked views", "centred"],
)
def test_a_cut_that_memory_forces_is_tried(middle, values, suspect):
    def limited(x):
        if len(x) > 4:
            raise out_of_memory()
        return {"rows": Cat(values(model, x))}

    model = mlp(*middle)
    with pytest.raises(torch.OutOfMemoryError, match=suspect):
        Step(model, sgd(model.parameters()))(limited, X, objective=negatives)


def test_one_microbatch_has_one_forward_and_the_first_pass_keeps_nothing():
    def values(x):
        assert not any(each() for each in hidden)
        hidden.append(weakref.ref((wide := model[:-1](x)).untyped_storage()))
        calls.append(torch.is_grad_enabled())
        return {"rows": Cat(model[-1](wide)), "first": Cat(wide[:, 0])}

    model = mlp()
    for size, expected in ((8, [True]), (4, [False, False, True, True])):
        hidden, calls = [], []
        Step(model, sgd(model.parameters()), microbatch=size)(values, X, objective=negatives)
        assert calls == expected


def test_rows_of_sequences_come_in_the_order_given():
    def values(net, batch):
        pooled = (net(batch["tokens"]) * batch["attention_mask"][..., None]).sum(1)
        return {"first": Cat(pooled[:, :6]), "second": Cat(pooled[:, 6:])}

    def by_place(net, whole):
        return contrast(net, whole) + whole["first"][0].square().sum()

    net, batch = Encoder(), make_batch(8, length=64)
    batch["attention_mask"] = (torch.arange(64) < torch.tensor([3, 64, 9, 40, 2, 60, 5, 1])[:, None]).long()
    oracle = Whole(net, (values, by_place))
    step = Step(net, sgd(net.parameters()), split=Sequences(fields=["tokens", "labels"]), microbatch=128)
    report = step(lambda rows: values(net, rows), batch, objective=lambda whole: by_place(net, whole))
    oracle.follow(report, batch)
    oracle.assert_same_change(whole_weights(net), 1e-4)


def test_metrics_and_values_that_take_no_gradient():
    def values(x):
        output = model(x)
        return {"rows": Cat(output), "weights": Cat(x[:, :4].abs()), "largest": Max(x), "own": Cat(output, local=True)}

    def objective(whole):
        targets = torch.ones(8, 4)
        return binary_cross_entropy_with_logits(whole["rows"], targets, whole["weights"]), {
            "spread": whole["rows"].std()
        }

    model = mlp()
    wanted = model(X).detach()
    report = Step(model, sgd(model.parameters()), microbatch=3)(values, X, objective=objective)
    torch.testing.assert_close(report.metrics.pop("own"), wanted)
    assert report.metrics == pytest.approx({"largest": X.max().item(), "spread": wanted.std().item()})


def test_what_the_objective_changes_is_changed_once():
    def objective(whole):
        model.centre.add_(whole["rows"].detach().mean(0))
        if failures:
            raise failures.pop()
        return negatives(whole)

    model, failures = mlp(), [out_of_memory()]
    model.register_buffer("centre", torch.zeros(4))
    wanted = model(X).mean(0).detach()
    Step(model, sgd(model.parameters()), microbatch=3)(lambda x: {"rows": Cat(model(x))}, X, objective=objective)
    torch.testing.assert_close(model.centre, wanted)


def test_nothing_to_step_on():
    model = mlp()
    step = Step(model, sgd(model.parameters()), microbatch=3)
    assert "empty batch" in step(lambda x: {"rows": Cat(model(x))}, None, objective=negatives).skip_reason
    report = step(lambda x: {"none": Mean(model(x)[:0].sum(), 0)}, X, objective=lambda whole: whole["none"])
    assert "non-finite loss" in report.skip_reason


@pytest.mark.parametrize(
    ("values", "objective", "message"),
    [
        (lambda out: Sum(out.sum()), negatives, "returns a dict of Cat"),
        (lambda out: {"rows": out}, negatives, "'rows' is a Tensor. Wrap it"),
        (lambda out: {"rows": Cat(list(out))}, negatives, "list of tensors"),
        (lambda out: {"rows": Cat(out)}, lambda whole: whole["rows"], "one real number"),
        (lambda out: {"rows": Cat(out)}, lambda whole: 1.0, "must return a scalar tensor"),
        (lambda out: {"rows": Cat(out)}, lambda whole: whole["rows"].detach().sum(), "has no gradient"),
        (lambda out: {"rows": Cat(out)}, lambda whole: whole["rows"].sum().backward(), "calls backward"),
        (lambda out: {"rows": Sum(out)}, negatives, "different shapes"),
        (lambda out: Mean(out.sum(), 1) + Mean(out.sum(), 2), None, "objective="),
        (lambda out: 0.5 * Mean(out.sum(), 1), None, "objective="),
    ],
)
def test_misuse(values, objective, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        Step(model, sgd(model.parameters()), microbatch=3)(lambda x: values(model(x)), X, objective=objective)

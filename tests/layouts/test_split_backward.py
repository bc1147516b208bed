"""A backward in two halves gives what a plain backward gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import layer_norm, linear
from torch.utils.checkpoint import checkpoint

from truestep._engines.pipeline import split_backward


class Fused(torch.autograd.Function):
    """Scales what it saved in place, as fused losses do."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.grads = w.sum(0).expand_as(x).clone(), x.sum(0).expand_as(w).clone()
        return linear(x, w).sum()

    @staticmethod
    def backward(ctx, grad):
        return tuple(saved.mul_(grad) for saved in ctx.grads)


def hooked(x, w):
    y = linear(x, w)
    y.register_hook(lambda grad: 3 * grad)
    return y


def in_place(x, w):
    y = linear(x, w)
    y[:, :2] *= w[0, :2]
    return y.relu_()


GRAPHS = {
    "plain": lambda x, y, a, b: [linear(linear(x, a).tanh(), b) + y],
    "weight used twice": lambda x, y, a, b: [linear(linear(x, a).tanh(), a)],
    "shared function of weights": lambda x, y, a, b: [(x @ (c := a * b)).tanh() @ c],
    "two weights in one operation": lambda x, y, a, b: [layer_norm(x, [3], a[0], b[0])],
    "operation with several outputs": lambda x, y, a, b: list(torch.cat([x, a]).chunk(2)),
    "output from weights alone": lambda x, y, a, b: [x @ a, b.square()],
    "output is a weight": lambda x, y, a, b: [x @ a, b],
    "output is an input": lambda x, y, a, b: [x @ a, y],
    "output feeds an output": lambda x, y, a, b: [h := x @ a, h @ b],
    "one output twice": lambda x, y, a, b: [x @ a] * 2,
    "no weights": lambda x, y, a, b: [x * y],
    "no input used": lambda x, y, a, b: [a @ b],
    "tensor hook": lambda x, y, a, b: [hooked(x, a) @ b],
    "in place": lambda x, y, a, b: [in_place(x, a) @ b],
    "checkpoint": lambda x, y, a, b: [checkpoint(lambda x: (x @ a).tanh() @ b, x, use_reentrant=False)],
    "reentrant checkpoint": lambda x, y, a, b: [checkpoint(lambda x: (x @ a).tanh(), x, use_reentrant=True) @ b],
    "custom function": lambda x, y, a, b: [Fused.apply(x @ a, b)],
}


def gradients(graph, split):
    """Of two inputs and two weights, and for a split backward also as they stood between the halves."""
    generator = torch.Generator().manual_seed(0)
    leaves = [torch.randn(3, 3, generator=generator, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    outputs = graph(*leaves)
    grads = [torch.randn(output.shape, generator=generator, dtype=torch.float64) for output in outputs]
    if not split:
        torch.autograd.backward(outputs, grads)
        return [leaf.grad for leaf in leaves]
    second_half = split_backward.to_inputs(outputs, grads, leaves[:2])
    between = [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
    del outputs
    second_half()
    return [leaf.grad for leaf in leaves], between


def assert_as_plain(graph):
    expected, (final, between) = gradients(graph, split=False), gradients(graph, split=True)
    torch.testing.assert_close(final, expected)
    torch.testing.assert_close(between[:2], expected[:2])


@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_graphs(name):
    assert_as_plain(GRAPHS[name])


@pytest.mark.parametrize("name", ["plain", "two weights in one operation", "output feeds an output"])
def test_the_weights_wait_for_the_second_half(name):
    assert gradients(GRAPHS[name], split=True)[1][2:] == [None, None]


OPERATIONS = [torch.add, torch.mul, torch.mm, lambda p, q: p.tanh(), lambda p, q: torch.cat([p, q]).chunk(2)[1]]
INDEX = st.integers(0, 11)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), INDEX, INDEX), min_size=1, max_size=6), st.lists(INDEX, max_size=2)
)
def test_random_graphs(program, further_outputs):
    def graph(*leaves):
        values = list(leaves)
        for operation, first, second in program:
            values.append(operation(values[-1 - first % len(values)], values[second % len(values)]))
        return [values[-1], *(values[index % len(values)] for index in further_outputs)]

    assert_as_plain(graph)


def test_a_checkpoint_is_computed_again_only_once():
    layers, calls = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3))), []
    layers.register_forward_pre_hook(lambda *_: calls.append(None))
    x = torch.ones(1, 2, requires_grad=True)
    expected = torch.autograd.grad(layers(x).sum(), [x, *layers.parameters()])
    calls.clear()
    output = checkpoint(layers, x, use_reentrant=False)
    split_backward.to_inputs([output.sum()], [None], [x])()
    assert len(calls) == 2
    torch.testing.assert_close([tensor.grad for tensor in (x, *layers.parameters())], list(expected))

"""The norm and the clip in one process."""

import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from truestep import Layout, clip_grad_norm_, grad_norm

FLOAT32_STEP = 2.0**-23


def with_grad(values, dtype=torch.float32):
    grad = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=dtype)
    param = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
    param.grad = grad
    return param


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    shapes=st.lists(st.lists(st.integers(1, 6), max_size=3), min_size=1, max_size=5),
    p=st.sampled_from([2.0, 1.0, 3.0, 0.5, 7.5, math.inf, -math.inf, -2.0]),
    limit=st.floats(0, 20),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.complex64]),
    transposed=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_it_does_what_torch_does_in_float64(shapes, p, limit, dtype, transposed, seed):
    generator = torch.Generator().manual_seed(seed)
    grads = [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]
    grads = [grad.transpose(0, -1) if transposed and grad.ndim else grad for grad in grads]
    ours = [with_grad(grad) for grad in grads]
    theirs = [with_grad(grad.to(torch.promote_types(dtype, torch.float64), copy=True)) for grad in grads]

    norm, expected = clip_grad_norm_(ours, limit, p), torch.nn.utils.clip_grad_norm_(theirs, limit, p)

    assert (type(norm), norm.shape, norm.dtype) == (torch.Tensor, (), dtype.to_real())
    assert norm.item() == pytest.approx(expected.item(), rel=1e-12 if dtype == torch.float64 else FLOAT32_STEP)
    for param, reference in zip(ours, theirs, strict=True):
        torch.testing.assert_close(param.grad, reference.grad.to(dtype), rtol=3e-7, atol=1e-37)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([300, 400], torch.float16, 500),
        ([3e20, 4e20], torch.float32, 5e20),
        ([3e-30, 4e-30], torch.float32, 5e-30),
        ([3 * 2.0**100, 4 * 2.0**100], torch.bfloat16, 5 * 2.0**100),
    ],
)
def test_squares_beyond_the_dtypes_range(values, dtype, expected):
    params = [with_grad([value], dtype) for value in values]
    assert clip_grad_norm_(params, 1.0).item() == pytest.approx(expected, rel=2 * FLOAT32_STEP, abs=0)
    if expected > 1:
        assert [param.grad.item() for param in params] == pytest.approx([0.6, 0.8], rel=torch.finfo(dtype).eps)


def test_a_large_order_does_not_overflow():
    assert grad_norm([with_grad([3e20]), with_grad([4e20])], 100).item() == pytest.approx(4e20)


def test_many_elements_lose_nothing():
    param = with_grad(torch.full((2**22,), 0.1))
    assert grad_norm(param).item() == pytest.approx(param.grad[0].item() * 2**11, rel=FLOAT32_STEP)


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_mixed_dtypes_keep_their_own(dtypes):
    params = [with_grad([3.0, 4.0], dtypes[0]), with_grad([12.0], dtypes[1])]
    assert clip_grad_norm_(params, 6.5) == 13
    assert tuple(param.grad.dtype for param in params) == dtypes
    assert torch.cat([param.grad.float() for param in params]).tolist() == pytest.approx([1.5, 2, 6])


def test_every_way_to_pass_parameters():
    model = nn.Linear(2, 1, bias=False)
    for given_as in (model.weight, [model.weight] * 2, model.parameters(), model, [model, model], nn.Sequential(model)):
        model.weight.grad = torch.tensor([[3.0, 4.0]])
        assert clip_grad_norm_(given_as, 1.0) == 5
        assert model.weight.grad[0].tolist() == pytest.approx([0.6, 0.8])


def test_missing_and_empty_gradients_count_as_nothing():
    params = [nn.Parameter(torch.ones(3)), with_grad(torch.empty(0, 2))]
    for p in (2, 1, math.inf):
        assert grad_norm(params, p) == grad_norm([], p) == 0
    assert grad_norm([*params, with_grad([3.0, -4.0])], math.inf) == 4


def test_a_sparse_gradient_with_a_repeated_row():
    table = nn.Embedding(5, 1, sparse=True)
    (table(torch.tensor([1, 1, 3])).flatten() * torch.tensor([1.0, 2.0, 4.0])).sum().backward()
    assert clip_grad_norm_(table, 1.0) == 5
    assert table.weight.grad.to_dense().flatten().tolist() == pytest.approx([0, 0.6, 0, 0.8, 0])


def test_gradients_that_share_memory_are_scaled_once():
    first, second = nn.Parameter(torch.zeros(1, 2)), nn.Parameter(torch.zeros(1, 2))
    ((first.view(2) + second.view(2)) * torch.tensor([3.0, 4.0])).sum().backward()
    clip_grad_norm_([first, second], math.sqrt(2))
    assert first.grad[0].tolist() == second.grad[0].tolist() == pytest.approx([0.6, 0.8])


def test_nothing_is_written_below_the_limit():
    param = with_grad([3.0, 4.0])
    version = param.grad._version
    assert clip_grad_norm_(param, 6.0) == 5
    assert param.grad._version == version


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("p", [2, 1, math.inf])
def test_a_non_finite_norm_leaves_the_gradients(bad, p):
    params = [with_grad([bad]), with_grad([4.0])]
    assert not clip_grad_norm_(params, 1.0, p).isfinite()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, p, error_if_nonfinite=True)
    assert params[1].grad.item() == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_norm": -1.0}, "max_norm must be zero or more"),
        ({"max_norm": math.nan}, "max_norm must be zero or more"),
        ({"max_norm": None}, "max_norm must be a number"),
        ({"max_norm": 1.0, "norm_type": 0}, "norm_type must be"),
        ({"max_norm": 1.0, "layout": "fsdp"}, "takes a truestep.Layout"),
        ({"max_norm": 1.0, "layout": Layout(nn.Linear(1, 1))}, "not in the layout's model"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    param = with_grad([3.0, 4.0])
    with pytest.raises((TypeError, ValueError), match=message):
        clip_grad_norm_(param, **arguments)
    assert param.grad.tolist() == [3, 4]


@pytest.mark.slow
def test_it_needs_neither_numba_nor_numpy():
    program = """
import sys
sys.modules["numba"] = sys.modules["numpy"] = None
import torch, truestep
model = torch.nn.Linear(2, 1, bias=False)
step = truestep.Step(model, torch.optim.SGD(model.parameters(), lr=1.0), clip=1.0)
print(step(lambda x: truestep.Sum(model(x).sum()), torch.tensor([[3.0, 4.0]])).grad_norm)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "5.0\n"

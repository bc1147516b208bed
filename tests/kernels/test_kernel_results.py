"""Every path gives the same answers. With TRITON_INTERPRET=1 these tests run the Triton kernels on the CPU."""

import math
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernel_cases import DTYPES, FLOATS, assert_same, dense, exact_squares, forms, random, scaled

from truestep._kernels import Pinned, _cpu, _dispatch, _gpu, _plain, norms, scale_, squares, squares_and_zeros

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PATHS = ["triton on cpu"] if INTERPRETED else ["plain", "numba", *(["cuda"] if torch.cuda.is_available() else [])]
# The interpreter takes milliseconds for each tensor, and other tests give it every dtype.
MIXED = [torch.bfloat16, torch.complex64] if INTERPRETED else DTYPES
# The other orders never reach a kernel.
ORDERS = [1, 2, math.inf] if INTERPRETED else [1, 2, math.inf, -math.inf, 0.5, 3, 100, -1.5]
# A kernel that falls back would pass every test without having run.
pytestmark = pytest.mark.filterwarnings("error:truestep's")


@pytest.fixture(params=PATHS)
def device(request, monkeypatch):
    if request.param == "numba":
        assert _cpu.load()
    elif request.param != "cuda":
        monkeypatch.setattr(_cpu, "load", lambda: None)
    if INTERPRETED:
        from truestep._kernels._gpu import _triton

        monkeypatch.setattr(_gpu, "_DEVICE_TYPE", "cpu")
        # Fewer turns of the slow inner loop, and more than one of the second pass on tensors this small.
        monkeypatch.setattr(_triton, "TILE", _triton.tl.constexpr(2**15))
        monkeypatch.setattr(_triton, "_PARTIALS_TILE", _triton.tl.constexpr(2))
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


def vector(numbers):
    return torch.tensor(list(numbers), dtype=torch.float64)


def every_form(device):
    return {f"{name}, {dtype}": tensor for dtype in MIXED for name, tensor in forms(dtype, device).items()}


def test_sums_of_every_form(device):
    cases = every_form(device)
    sums, zeros = squares_and_zeros(list(cases.values()), device)
    assert sums.device == zeros.device == device
    assert not sums.requires_grad
    assert_same(dict(zip(cases, sums.tolist(), strict=True)), {n: exact_squares(t) for n, t in cases.items()}, 1e-14)
    assert zeros.tolist() == [(dense(tensor) == 0).sum().item() for tensor in cases.values()]
    assert_same(squares(tuple(cases.values()), device), sums)


@pytest.mark.parametrize("p", ORDERS)
def test_norms_of_every_form(device, p):
    cases = every_form(device)
    expected = {
        name: torch.linalg.vector_norm(dense(tensor).abs(), p).item() if tensor.numel() else math.inf if p < 0 else 0.0
        for name, tensor in cases.items()
    }
    assert_same(dict(zip(cases, norms(list(cases.values()), p, device).tolist(), strict=True)), expected, 1e-13)


@pytest.mark.parametrize("factor", [0.3, 1e-40])
def test_scaling_every_form(device, factor):
    cases = every_form(device)
    # Repeated entries are rounded one by one, so their sum is compared in a test of its own.
    cases = {name: tensor for name, tensor in cases.items() if "uncoalesced" not in name}
    expected = {name: dense(scaled(tensor, factor)) for name, tensor in cases.items()}
    scale_(list(cases.values()), factor)
    assert_same({name: dense(tensor) for name, tensor in cases.items()}, expected)


def test_scaling_repeated_sparse_entries(device):
    tensor = forms(torch.float32, device)["uncoalesced"]
    expected = dense(tensor) / 4
    scale_([tensor], 0.25)
    assert_same(dense(tensor), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_sizes_around_vectors_and_blocks(device, dtype):
    sizes = [0, 31, 32, 33, 0, 0, 2**15, 2**16 + 2**15 + 37, 0]
    gaps = random(sum(sizes) + 8 * len(sizes), dtype=dtype, device=device)
    tensors = [piece[8:] for piece in gaps.split([size + 8 for size in sizes])]
    sums, zeros = squares_and_zeros(tensors, device)
    assert_same(sums, vector(map(exact_squares, tensors)), 1e-14)
    assert zeros.tolist() == [(tensor == 0).sum().item() for tensor in tensors]
    assert norms(tensors, math.inf, device).tolist() == [t.abs().max().item() if len(t) else 0 for t in tensors]

    expected = gaps.clone()
    for piece in expected.split([size + 8 for size in sizes]):
        piece[8:] = scaled(piece[8:], 0.7)
    scale_(tensors, 0.7)
    assert_same(gaps, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    finite = values[values.isfinite()]
    by_exponent = list(finite.split(2**15 if INTERPRETED else 1024))
    assert_same(squares(by_exponent, device), vector(map(exact_squares, by_exponent)), 1e-14)
    factors = [0.5, 1.5, 0.3337, 0.0, 1e-39, 1e39, math.nan]
    copies = [values.clone() for _ in factors]
    scale_(copies, factors)
    assert_same(copies, [scaled(values, factor) for factor in factors])


def test_a_nan_factor_with_every_bit_set(device):
    tensor = torch.ones(40, dtype=torch.bfloat16, device=device)
    scale_([tensor], torch.tensor(-1).view(torch.float64))
    assert tensor.isnan().all()


@pytest.mark.parametrize("p", ORDERS)
def test_nan_reaches_every_norm(device, p):
    tensors = []
    for dtype in MIXED:
        for position in (0, 31, 69):
            tensor = random(70, dtype=dtype, device=device)
            tensor[5], tensor[position] = math.inf, -math.nan
            tensors.append(tensor)
    tensors += [tensors[0].to_sparse(), torch.tensor([complex(math.inf, math.nan)], device=device)]
    assert norms(tensors, p, device).isnan().all()


def test_nan_and_inf_stay_with_their_tensor(device):
    tensors = [torch.ones(2**16 + 40, device=device) for _ in range(4)]
    tensors[0][3], tensors[1][-1], tensors[2][-1] = math.nan, math.nan, -math.inf
    assert_same(squares(tensors, device), vector([math.nan, math.nan, math.inf, 2**16 + 40]))
    assert_same(norms(tensors, math.inf, device), vector([math.nan, math.nan, math.inf, 1]))
    assert_same(norms(tensors, 3, device)[:3], vector([math.nan, math.nan, math.inf]))


@pytest.mark.parametrize("p", [2, 3, 100, -100])
def test_norms_neither_overflow_nor_underflow(device, p):
    values = [(1e38, torch.float32), (1e-44, torch.float32), (1e300, torch.float64), (1e-300, torch.float64)]
    tensors = [torch.full((64,), value, dtype=dtype, device=device) for value, dtype in values]
    assert_same(norms(tensors, p, device), vector(tensor[0].item() * 64 ** (1 / p) for tensor in tensors), 1e-14)


def test_long_sums_do_not_drift(device):
    tensor = torch.full((2**18 if INTERPRETED else 2**23,), 0.1, device=device)
    assert_same(squares([tensor], device), vector([tensor[0].item() ** 2 * len(tensor)]), 1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_factor_below_the_range_of_float32(device, dtype):
    tensor = torch.full((40,), 1e38, dtype=dtype, device=device)
    expected = (tensor.double() * 1e-45).to(dtype)
    scale_([tensor], 1e-45)
    assert_same(tensor, expected)


@pytest.mark.parametrize("wrap", [list, tuple, vector])
def test_one_factor_for_each_tensor(device, wrap):
    tensors = [random(40, dtype=dtype, device=device) for dtype in DTYPES]
    factors = [0.1, 1.0, -3.0, 0.7, 1.0, 2.0]
    expected = [scaled(tensor, factor) for tensor, factor in zip(tensors, factors, strict=True)]
    versions = [tensor._version for tensor in tensors]
    scale_(tensors, wrap(factors))
    assert_same(tensors, expected)
    written = [tensor._version > version for tensor, version in zip(tensors, versions, strict=True)]
    assert written == [factor != 1 for factor in factors]


@pytest.mark.parametrize("factor", [1, 1.0, torch.tensor(1.0, dtype=torch.float64)])
def test_a_factor_of_one_writes_nothing(device, factor):
    tensor = torch.ones(40, device=device)
    scale_([tensor], factor)
    assert tensor._version == 0


@pytest.mark.parametrize("factors", [[0.3], [1.0], [0.3, 1.0, 1e-40, -2.5] * 3])
def test_factors_that_stay_on_the_device(device, factors):
    tensors = [random(size, dtype=dtype, device=device)[::step] for dtype in DTYPES for size, step in [(50, 1), (9, 2)]]
    unread = vector(factors).to(device).expand(len(tensors))
    expected = [scaled(tensor, factor) for tensor, factor in zip(tensors, unread.tolist(), strict=True)]
    one_by_one = [tensor.clone() for tensor in tensors]
    _dispatch._scale_unread_(Pinned(tensors), unread)
    for tensor, factor in zip(one_by_one, unread, strict=True):
        _plain.scale_(tensor, factor)
    assert_same(tensors, expected)
    assert_same(one_by_one, expected)


def test_scaling_leaves_a_lazy_clone_alone(device):
    original = torch.ones(40, device=device)
    clone = original._lazy_clone()
    scale_([original], 2.0)
    assert (original.sum().item(), clone.sum().item()) == (80, 40)


def test_scaling_inference_tensors(device):
    with torch.inference_mode():
        tensors = [torch.ones(40, device=device), torch.ones(40, device=device)[::2]]
    scale_(tensors, 2.0)
    assert [tensor.sum().item() for tensor in tensors] == [80, 40]


def test_no_tensors(device):
    for result in [squares([], device), *squares_and_zeros([], device), norms([], 2, device), norms([], 3, device)]:
        assert_same(result, vector([]))
    for factor in (0.5, [], vector([])):
        scale_([], factor)


def test_the_default_device_and_dtype_do_not_matter(device):
    tensors = [torch.ones(4, device=device), torch.ones(8, device=device)[::2]]
    with torch.device("meta"), torch.autocast(device.type):
        scale_(tensors, [3.0, 0.5])
        assert squares(tensors, device).tolist() == [36, 1]


@pytest.mark.parametrize("factor", [[0.5], [0.5] * 3, vector([0.5] * 3), torch.ones(2, 1)])
def test_the_wrong_number_of_factors(device, factor):
    tensors = [torch.ones(1, device=device), torch.ones(1, device=device)]
    with pytest.raises(ValueError, match="one factor or 2"):
        scale_(tensors, factor)
    assert [tensor.item() for tensor in tensors] == [1, 1]


@settings(
    max_examples=15 if INTERPRETED else 60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    dims=st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 3, 4, 6, 12])), max_size=4),
    offset=st.integers(0, 9),
    dtype=st.sampled_from(FLOATS),
)
def test_any_strides(device, dims, offset, dtype):
    layout = [size for size, _ in dims], [stride for _, stride in dims], offset
    memory = random(160, dtype=dtype, device=device)
    tensor = memory.as_strided(*layout)
    assert_same(squares([tensor], device), vector([exact_squares(tensor)]), 1e-14)

    expected = memory.clone()
    covered = torch.arange(160).as_strided(*layout).unique()
    expected[covered] = scaled(memory[covered], 0.3).to(device)
    scale_([tensor], 0.3)
    assert_same(memory, expected)

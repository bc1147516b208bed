"""Walking a tensor in pieces, and what the plain path promises beyond its answers."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import DTYPES, assert_same, dense, forms, random
from torch.utils._python_dispatch import TorchDispatchMode

from truestep._kernels import _cpu, _plain, chunks, norms, scale_, squares_and_zeros

CPU = torch.device("cpu")


class Allocations(TorchDispatchMode):
    """Record the size of the largest storage that operations return, other than a given tensor's."""

    def __init__(self, known):
        super().__init__()
        self.known, self.largest = known.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != self.known:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def assert_chunked(tensor, size):
    pieces = list(chunks(tensor, size))
    assert all(piece.dim() == 1 and 0 < len(piece) <= size and not piece.is_complex() for piece in pieces)
    expected = torch.view_as_real(dense(tensor)) if tensor.is_complex() else dense(tensor)
    assert [number for piece in pieces for number in piece.tolist()] == expected.flatten().tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_chunks_of_every_dense_form(dtype, size):
    for tensor in forms(dtype, CPU).values():
        if tensor.layout is torch.strided:
            assert_chunked(tensor, size)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 12)), max_size=4), st.integers(1, 40))
def test_chunks_of_any_strides(dims, size):
    assert_chunked(torch.arange(200.0).as_strided([size for size, _ in dims], [stride for _, stride in dims]), size)


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: list(chunks(tensor)),
        lambda tensor: squares_and_zeros([tensor], CPU),
        lambda tensor: norms([tensor], 3, CPU),
        lambda tensor: scale_([tensor], 0.5),
        lambda tensor: scale_([tensor], 1e-40),
    ],
)
def test_no_full_size_copy(operation):
    tensor = torch.ones(2, 1000, 2000)[:, :, ::2].transpose(1, 2)
    with Allocations(tensor) as allocations:
        operation(tensor)
    assert allocations.largest <= tensor.nbytes / 10


def test_nothing_is_read_on_the_host():
    # A meta tensor raises when it is read.
    meta = torch.device("meta")
    tensors = [torch.empty(5, 3, dtype=dtype, device=meta).t() for dtype in DTYPES]
    scale_(tensors, norms(tensors, 3, meta))
    scale_(tensors, squares_and_zeros(tensors, meta)[0].sum())
    assert all(tensor._version >= 2 for tensor in tensors)


def test_a_device_without_float64_sums_on_the_host(monkeypatch):
    monkeypatch.setattr(_plain, "_NO_FLOAT64", {"meta"})
    with pytest.raises(NotImplementedError, match="copy out of meta"):
        squares_and_zeros([torch.empty(3, device="meta")], torch.device("meta"))


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_mps():
    tensor = random(1000)
    on_device = tensor.to("mps")
    scale_([tensor, on_device], 0.3)
    assert_same(squares_and_zeros([on_device], CPU), squares_and_zeros([tensor], CPU), 1e-14)


@pytest.mark.parametrize("p", [2, 1, math.inf, 3, -2])
def test_small_tensors_give_together_what_they_give_alone(monkeypatch, p):
    monkeypatch.setattr(_cpu, "load", lambda: None)
    monkeypatch.setattr(_plain, "_CPU_BLOCK", 100)
    tensors = [tensor for dtype in [torch.float16, torch.complex64] * 3 for tensor in forms(dtype, CPU).values()]
    scale_(tensors, [1 + index / 8 for index in range(len(tensors))])
    assert max(map(len, _plain.batches(tensors, range(len(tensors))))) >= 3
    for reduce in (lambda some: norms(some, p, CPU), lambda some: torch.stack(squares_and_zeros(some, CPU))):
        together = reduce(tensors)
        assert not together.requires_grad
        assert_same(together, torch.cat([reduce([tensor]) for tensor in tensors], dim=-1), 1e-14)

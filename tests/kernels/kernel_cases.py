"""Tensors in every form that the kernels accept, and exact answers for them."""

import math
import warnings

import torch
from torch.utils._pytree import tree_map_only

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.complex64, torch.complex128]


class Wrapper(torch.Tensor):
    """A subclass that has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func is torch.ops.aten.detach.default else result


def random(*shape, dtype=torch.float32, device="cpu"):
    """Return seeded normal numbers, about a fifth of them zero."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    numbers = torch.randn(shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    return (numbers * (torch.rand(shape, generator=generator) > 0.2)).to(dtype).to(device)


def forms(dtype, device):
    """Return new tensors of one dtype by name."""

    def new(*shape):
        return random(*shape, dtype=dtype, device=device)

    repeated = torch.tensor([[0, 2, 2, 5, 0]], device=device)
    cases = {
        "vector": new(100),
        "empty": new(0, 3),
        "scalar": new() + 1,
        "no zeros": new(45).abs().to(dtype) + 0.5,
        "transposed": new(7, 9).t(),
        "channels last": new(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "offset": new(80)[3:70],
        "strided": new(9, 12)[1::2, ::3],
        "rows with gaps": new(5, 8)[:, :6],
        "expanded": new(6, 1).expand(3, 6, 4),
        "overlapping": new(20).unfold(0, 5, 2),
        "negative view": new(40)._neg_view(),
        "conjugate view": new(6, 6).conj(),
        "parameter": torch.nn.Parameter(new(33)),
        "zero tensor": torch._efficientzerotensor(50, dtype=dtype, device=device),
        "slice of a zero tensor": torch._efficientzerotensor(50, dtype=dtype, device=device)[7:],
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        cases["coo"] = new(6, 7).to_sparse()
        cases["uncoalesced"] = torch.sparse_coo_tensor(repeated, new(5, 3), (8, 3), check_invariants=True)
        cases["nothing stored"] = (new(4, 4) * 0).to_sparse()
        cases["csr"] = new(6, 8).to_sparse_csr()
        cases["bsc"] = new(6, 8).to_sparse_bsc((2, 2))
    if torch.device(device).type == "cpu":
        cases["subclass"] = Wrapper(new(37))
        memory = bytearray(1 + 70 * dtype.itemsize)
        if not dtype.is_complex:
            cases["unaligned"] = torch.frombuffer(memory, dtype=dtype, offset=1).copy_(new(70))
    return cases


def dense(tensor):
    """Return a tensor's values as a new contiguous float64 or complex128 tensor on the CPU."""
    tensor = (tensor.inner if isinstance(tensor, Wrapper) else tensor).detach()
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=wide)
    return torch.empty(tensor.shape, dtype=wide).copy_(tensor.cpu().to_dense())


def exact_squares(tensor):
    return math.fsum(dense(tensor).abs().square().flatten().tolist())


def scaled(tensor, factor):
    """Return what scaling has to give: a float32 product, unless the tensor or the factor needs float64."""
    if tensor.is_complex():
        return torch.view_as_complex(scaled(torch.view_as_real(dense(tensor).to(tensor.dtype)), factor))
    if tensor.dtype is not torch.float64 and 2.0**-126 <= abs(factor) < 2.0**128:
        factor = torch.tensor(factor, dtype=torch.float32).item()
    product = dense(tensor) * factor
    return product if tensor.dtype is torch.float64 else product.float().to(tensor.dtype)


def assert_same(actual, expected, rtol=0.0):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True, check_device=False)

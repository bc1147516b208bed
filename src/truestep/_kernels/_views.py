"""Ways to walk the elements of a tensor of any layout without copying all of it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Parameter


def chunks(tensor: Tensor, size: int = 1 << 16) -> Iterator[Tensor]:
    """Yield a dense tensor as real 1-D pieces of at most `size` elements, in row-major order.

    A complex element gives its real part and then its imaginary part. A piece may share memory with the tensor.
    """
    for block in blocks(_readable(tensor.detach()), max(1, size // 2) if tensor.is_complex() else size):
        piece = block.resolve_conj().resolve_neg()
        if piece.is_complex():
            piece = torch.view_as_real(piece)
        yield from piece.contiguous().view(-1).split(size)


def blocks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Yield non-empty views of at most `size` elements that cover a dense tensor in row-major order."""
    count = tensor.numel()
    if count <= size:
        if count:
            yield tensor
        return
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    rows = size // (count // len(tensor))
    for start in range(0, len(tensor), max(1, rows)):
        yield from blocks(tensor[start : start + rows] if rows else tensor[start], size)


def values(tensor: Tensor) -> Tensor:
    """Return a dense tensor that holds each element once, leaving out those that a sparse tensor does not store."""
    # Entries under one index have to be added before anything is squared.
    return _readable(stored(tensor.detach().coalesce() if tensor.is_sparse else tensor))


def stored(tensor: Tensor) -> Tensor:
    """Return a dense view of the numbers that a tensor stores. Writing to it changes the tensor."""
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return tensor
    # `data` forgets the sparse base, whose strides a later view would ask for.
    return tensor._values() if tensor.is_sparse else tensor.values().data


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view with the dimensions sorted by stride, so that a transposed tensor becomes contiguous."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def unexpanded(tensor: Tensor) -> Tensor:
    """Return a view without the repeats that `expand` adds."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def may_overlap(tensor: Tensor) -> bool:
    """Tell whether two elements may share an address, as after `unfold`. False is certain."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor is strided and no subclass, which could give its operations any meaning."""
    return type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def is_addressable(tensor: Tensor) -> bool:
    """Tell whether the elements fill the memory from `data_ptr()` on, so that a kernel may take the pointer."""
    if not is_ordinary(tensor) or not (tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()):
        return False
    # A view of a tensor without memory reports its offset as its address.
    address, size = tensor.data_ptr(), tensor.element_size()
    return address != 0 and address % size == 0 and address != tensor.storage_offset() * size


def _readable(tensor: Tensor) -> Tensor:
    """Give one real element to a zero tensor, which has no memory and supports few operations."""
    if not tensor._is_zerotensor():
        return tensor
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

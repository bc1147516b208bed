"""The operations on lists of tensors, and the choice of a path for each tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truestep._kernels import _plain


def squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return each tensor's sum of |x|² as a float64 vector on `device`."""
    return _sums(tensors, device, count_zeros=False)[0]


def squares_and_zeros(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `squares` and each tensor's count of zero elements, from one read."""
    sums = _sums(tensors, device, count_zeros=True)
    return sums[0], sums[1]


def norms(tensors: Sequence[Tensor], p: float, device: torch.device) -> Tensor:
    """Return each tensor's p-norm as a float64 vector on `device`."""
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device=device)
    return torch.stack([_plain.norm(tensor, p).to(device) for tensor in tensors])


def scale_(tensors: Sequence[Tensor], factor: float | Sequence[float] | Tensor) -> None:
    """Multiply in place by one factor, or by one for each tensor."""
    if isinstance(factor, Tensor) and not factor.is_cpu:
        for tensor, unread in zip(tensors, factor.expand(len(tensors)), strict=True):
            _plain.scale_(tensor, unread)
        return
    factors = torch.as_tensor(factor, dtype=torch.float64).expand(len(tensors)).tolist()
    for tensor, number in zip(tensors, factors, strict=True):
        if number != 1:
            _plain.scale_(tensor, number)


def _sums(tensors: Sequence[Tensor], device: torch.device, count_zeros: bool) -> Tensor:
    if not tensors:
        return torch.zeros(2, 0, dtype=torch.float64, device=device)
    return torch.stack([_plain.sums(tensor, count_zeros).to(device) for tensor in tensors], dim=1)

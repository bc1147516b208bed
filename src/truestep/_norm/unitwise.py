"""Capping the gradient norm of each output unit, also where a unit lies across shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from truestep._comm import c10d
from truestep._norm.units import OutputUnits

_CHUNK = 2**20


def cap_units_(
    grads: Sequence[torch.Tensor],
    factors: Sequence[float],
    weights: Sequence[torch.Tensor],
    units: Sequence[OutputUnits],
    ratio: float,
    floor: float,
) -> None:
    """Multiply each gradient by its factor, and each unit by what caps it at `ratio * max(its weights' norm, floor)`.

    One all-reduce for each group across which units lie.
    """
    squares = [
        torch.stack([_squares(grad, own) * factor**2, _squares(weight, own)])
        for grad, factor, weight, own in zip(grads, factors, weights, units, strict=True)
    ]
    by_group: dict[dist.ProcessGroup, list[torch.Tensor]] = defaultdict(list)
    for pair, own in zip(squares, units, strict=True):
        for group in own.groups:
            by_group[group].append(pair)
    for group, pairs in by_group.items():
        joined = torch.cat(pairs, dim=1).to(c10d.carrier(group, pairs[0].device))
        dist.all_reduce(joined, group=group)
        for pair, summed in zip(pairs, joined.split([pair.shape[1] for pair in pairs], dim=1), strict=True):
            pair.copy_(summed)
    for grad, factor, pair, own in zip(grads, factors, squares, units, strict=True):
        grad_norms, weight_norms = pair.sqrt()
        caps = ratio * weight_norms.clamp(min=floor)
        _multiply_(grad, torch.where(grad_norms > caps, caps / grad_norms, 1) * factor, own)


def _rows(tensor: torch.Tensor, units: OutputUnits) -> list[tuple[int, torch.Tensor]]:
    """Views of a dense tensor whose dimension 0 counts units, each with the index of its first unit."""
    if not tensor.numel():
        return []
    if tensor.ndim >= 2 and tensor.shape[0] == units.number:
        return [(0, tensor)]
    flat, first = tensor.view(-1) if tensor.ndim != 1 else tensor, units.start // units.length
    head = min(-units.start % units.length, len(flat))
    whole = (len(flat) - head) // units.length
    parts = flat.split([head, whole * units.length, len(flat) - head - whole * units.length])
    starts = first, first + bool(head), first + bool(head) + whole
    counts = 1, whole, 1
    return [
        (start, part.view(count, -1)) for start, part, count in zip(starts, parts, counts, strict=True) if len(part)
    ]


def _squares(tensor: torch.Tensor, units: OutputUnits) -> torch.Tensor:
    device = c10d.CPU if tensor.device.type == "mps" else tensor.device
    squares = torch.zeros(units.number, dtype=torch.float64, device=device)
    for first, rows in _rows(tensor.detach().to_dense(), units):
        step = max(1, _CHUNK * len(rows) // rows.numel())
        for offset in range(0, len(rows), step):
            chunk = rows[offset : offset + step].to(device)
            wide = chunk.to(torch.promote_types(chunk.dtype, torch.float64)).abs().square_()
            squares[first + offset : first + offset + len(chunk)] = wide.flatten(1).sum(1)
    return squares


def _multiply_(grad: torch.Tensor, factors: torch.Tensor, units: OutputUnits) -> None:
    factors = factors.to(torch.promote_types(grad.dtype, torch.float32).to_real()).to(grad.device)
    if grad.layout != torch.strided:
        grad.copy_(grad * factors.view(-1, *[1] * (grad.ndim - 1)))
        return
    for first, rows in _rows(grad, units):
        rows.mul_(factors[first : first + len(rows)].view(-1, *[1] * (rows.ndim - 1)))

"""Capping the gradient norm of each output unit (a slice along dimension 0), also where it lies across shards."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from truestep import _kernels
from truestep._comm import c10d
from truestep._engines.base import Piece
from truestep._layout.local_layout import LocalParam
from truestep._norm.sums import LocalGradients
from truestep._torch import dtensor

# Up to this many elements, a call for each tensor costs more than one more pass over it.
SMALL = 2**15
# The most elements that are copied or widened at once.
_CHUNK = 2**20
_kind = operator.attrgetter("layout", "dtype", "device")


class OutputUnits(NamedTuple):
    """The local tensor, flattened, is elements `start` onward of `number` units of `length` elements each."""

    number: int
    length: int
    start: int
    # The groups whose ranks hold the other elements of these same units.
    groups: tuple[dist.ProcessGroup, ...]


def units_of(local_param: LocalParam) -> OutputUnits:
    """A tensor of fewer than two dimensions is one unit."""
    param, wrapping = local_param.param, local_param.wrapping
    if wrapping is not None and (piece := _piece(local_param)) is not None:
        return OutputUnits(*_grid(piece.shape), piece.start, wrapping.groups[:1])
    cuts = enumerate(param.placements) if isinstance(param, DTensor) else ()
    across = [dim for dim, cut in cuts if hasattr(cut, "dim") and (param.ndim < 2 or cut.dim % param.ndim)]
    groups = tuple(param.device_mesh.get_group(dim) for dim in across)  # type: ignore[attr-defined]
    return OutputUnits(*_grid(dtensor.local(param).shape), 0, groups)


def _grid(shape: torch.Size) -> tuple[int, int]:
    return (1, math.prod(shape)) if len(shape) < 2 else (shape[0], math.prod(shape[1:]))


def _piece(local_param: LocalParam) -> Piece | None:
    return None if local_param.wrapping is None else local_param.wrapping.engine.piece(local_param.param)


def _weight(local_param: LocalParam) -> Tensor:
    """The elements whose gradient this rank holds."""
    piece = _piece(local_param)
    return dtensor.local(local_param.param) if piece is None else piece.values


class _Batch(NamedTuple):
    """Parameters that are treated as one: a large one alone, small ones of one shape, or any that are one unit each."""

    # In the lists of gradients and weights.
    positions: list[int]
    # Of each of them.
    units: OutputUnits

    def squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Each unit's sum of squares, in float64."""
        own = [tensors[position] for position in self.positions]
        device = c10d.CPU if own[0].device.type == "mps" else own[0].device
        if self.units.number == 1:
            return _kernels.squares(own, device)
        norms = torch.zeros(len(own) * self.units.number, dtype=torch.float64, device=device)
        for first, rows in self._rows(own[0].to_dense() if len(own) == 1 else torch.stack(own).flatten()):
            wide, dims = torch.promote_types(rows.dtype, torch.float64), list(range(1, rows.ndim))
            for chunk in rows.split(max(1, _CHUNK * len(rows) // rows.numel())):
                norms[first : first + len(chunk)] = torch.linalg.vector_norm(chunk.to(device), dim=dims, dtype=wide)
                first += len(chunk)
        return norms.square_()

    def multiply_(self, grads: Sequence[Tensor], factors: Tensor) -> None:
        """By a float64 factor for each unit."""
        own = [grads[position] for position in self.positions]
        if self.units.number == 1:
            return _kernels.scale_(own, factors)
        factors = factors.to(torch.promote_types(own[0].dtype, torch.float32).to_real()).to(own[0].device)
        if own[0].layout != torch.strided:
            own[0].copy_(own[0] * factors.view(-1, *[1] * (own[0].ndim - 1)))
        elif own[0].numel():
            joined = own[0] if len(own) == 1 else torch.stack(own).flatten()
            for first, rows in self._rows(joined):
                rows.mul_(factors[first : first + len(rows)].view(-1, *[1] * (rows.ndim - 1)))
            if len(own) > 1:
                torch._foreach_copy_(own, joined.view(len(own), *own[0].shape).unbind())

    def _rows(self, tensor: Tensor) -> list[tuple[int, Tensor]]:
        """Views of a dense tensor whose dimension 0 counts units, each with the index of its first unit."""
        number, length, start, _ = self.units
        if not tensor.numel():
            return []
        if tensor.ndim >= 2 and len(tensor) == number:
            return [(0, tensor)]
        flat, first = tensor.view(-1) if tensor.ndim != 1 else tensor, start // length
        head = min(-start % length, len(flat))
        whole = (len(flat) - head) // length
        parts = flat.split([head, whole * length, len(flat) - head - whole * length])
        found = zip((first, first + bool(head), first + bool(head) + whole), parts, (1, whole, 1), strict=True)
        return [(first, part.view(count, -1)) for first, part, count in found if len(part)]


def _batches(units: Sequence[OutputUnits], grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Iterator[_Batch]:
    alike: dict[tuple[OutputUnits, int, object], list[int]] = defaultdict(list)
    for position, (own, grad, weight) in enumerate(zip(units, grads, weights, strict=True)):
        count, stackable = grad.numel(), _kernels.is_ordinary(grad) and _kernels.is_ordinary(weight)
        if own.number == 1:
            alike[OutputUnits(1, 0, 0, own.groups), len(units), (grad.device, weight.device)].append(position)
        elif count <= SMALL and count in (0, own.number * own.length) and stackable:
            kind = grad.shape, weight.shape, _kind(grad), _kind(weight)
            alike[own._replace(start=0), _CHUNK // max(1, count), kind].append(position)
        else:
            yield _Batch([position], own)
    for (own, size, _), positions in alike.items():
        yield from (_Batch(positions[start : start + size], own) for start in range(0, len(positions), size))


class UnitClipper:
    """Keeps its batches for as long as the same parameters have gradients of the same kinds."""

    def __init__(self, local_params: Sequence[LocalParam], units: Sequence[OutputUnits]) -> None:
        self._local_params, self._units = local_params, units
        self._key: object = None

    def cap_(self, local: LocalGradients, reached: list[int], ratio: float, floor: float) -> None:
        """Multiply each gradient by its factor, and each unit by what caps it at `ratio * max(‖its weights‖, floor)`.

        `reached` are the parameters with a gradient on any rank. One all-reduce for each group across which units lie.
        """
        key = local.indices, reached, list(map(_kind, local.tensors))
        if key != self._key:
            self._plan(local, reached)
            self._key = key
        grads, weights = local.tensors + self._absent, self._params.copy()
        for position, local_param in self._wrapped:
            weights[position] = _weight(local_param)
        given, factors, squares = local.factors + [1.0] * len(self._absent), [], []
        for batch in self._batches:
            of_grads = batch.squares(grads)
            own = _kernels.upload([given[position] for position in batch.positions], torch.float64, of_grads.device)
            factors.append(own[:, None].expand(-1, batch.units.number).flatten())
            squares.append(torch.stack([of_grads * factors[-1].square(), batch.squares(weights).to(of_grads.device)]))
        for group, members, order in self._across:
            _add_up_(group, [squares[member] for member in members], order)
        for batch, own, pair in zip(self._batches, factors, squares, strict=True):
            grad_norms, weight_norms = pair.sqrt()
            caps = ratio * weight_norms.clamp(min=floor)
            batch.multiply_(grads, torch.where(grad_norms > caps, caps / grad_norms, 1) * own)

    def _plan(self, local: LocalGradients, reached: list[int]) -> None:
        # A wrapper may give no gradient to the ranks that hold none of a parameter. They still join its sums.
        indices = [*local.indices, *sorted(set(reached).difference(local.indices))]
        local_params = [self._local_params[index] for index in indices]
        units, weights = [self._units[index] for index in indices], list(map(_weight, local_params))
        self._params = [each.param for each in local_params]
        # A wrapper may replace the tensors that it keeps, so those are looked up in every step.
        self._wrapped = [(at, each) for at, each in enumerate(local_params) if weights[at] is not each.param]
        self._absent = [weight.new_empty(0) for weight in weights[len(local.indices) :]]
        self._batches = list(_batches(units, local.tensors + self._absent, weights))
        # Ranks batch differently, so the groups and the units in each all-reduce go in the order of the parameters.
        self._across = []
        for group in dict.fromkeys(group for index in reached for group in self._units[index].groups):
            members = [member for member, batch in enumerate(self._batches) if group in batch.units.groups]
            positions = [position for member in members for position in self._batches[member].positions]
            owners, numbers = torch.tensor([(indices[p], units[p].number) for p in positions], device=c10d.CPU).T
            order = owners.repeat_interleave(numbers).argsort(stable=True)
            device = c10d.carrier(group, weights[min(positions, key=indices.__getitem__)].device)
            self._across.append((group, members, _kernels.move(order, device)))


def _add_up_(group: dist.ProcessGroup, pairs: list[Tensor], order: Tensor) -> None:
    joined = torch.cat([pair.to(order.device) for pair in pairs], dim=1)
    ordered = joined.index_select(1, order)
    dist.all_reduce(ordered, group=group)
    joined.index_copy_(1, order, ordered)
    for pair, summed in zip(pairs, joined.split([pair.shape[1] for pair in pairs], dim=1), strict=True):
        pair.copy_(summed)

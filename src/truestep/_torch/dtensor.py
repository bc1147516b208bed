"""DTensor: which piece a rank holds, and the local tensor behind a gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from truestep._comm.c10d import Ranks
from truestep._compat import torch_names

# The usual placements, which leave nothing to be summed.
_WHOLE_VALUES = frozenset({Shard, Replicate})


class Spread(NamedTuple):
    """How a mesh and placements spread a tensor, as seen from this rank."""

    text: str
    ranks: Ranks
    pieces: int
    # None on a rank outside the mesh.
    piece: int | None
    groups: list[dist.ProcessGroup]
    # The placements that cut it.
    along: str


def spread_key(tensor: DTensor) -> object:
    """Equal for tensors with the same `spread`."""
    return id(tensor.device_mesh), tensor.placements


def spread(tensor: DTensor) -> Spread:
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    cut = [dim for dim, placement in enumerate(tensor.placements) if _cuts(placement)]
    torch_names.STRIDED_SHARD.require(*(each for each in tensor.placements if isinstance(each, _StridedShard)))
    piece = 0
    for dim in cut if coordinate is not None else ():
        piece = piece * mesh.size(dim) + coordinate[dim]  # type: ignore[index]
    return Spread(
        text=f"[{', '.join(map(str, tensor.placements))}] on a mesh of {' × '.join(map(str, mesh.shape))}",
        ranks=tuple(sorted(mesh.mesh.flatten().tolist())),
        pieces=math.prod(mesh.size(dim) for dim in cut),
        piece=None if coordinate is None else piece,
        groups=[] if coordinate is None else mesh.get_all_groups(),
        along=", ".join(str(tensor.placements[dim]) for dim in cut if mesh.size(dim) > 1),
    )


def _cuts(placement: Placement) -> bool:
    # A strided shard is not a Shard in every version of torch.
    return not placement.is_replicate() and not placement.is_partial()


def _dimensions(tensor: torch.Tensor) -> list[tuple[Placement, dist.ProcessGroup]]:
    if not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate() is None:
        return []
    return list(zip(tensor.placements, tensor.device_mesh.get_all_groups(), strict=True))


def cutting_groups(tensor: torch.Tensor) -> list[dist.ProcessGroup]:
    return [group for placement, group in _dimensions(tensor) if _cuts(placement)]


def copying_groups(tensor: torch.Tensor) -> list[dist.ProcessGroup]:
    return [group for placement, group in _dimensions(tensor) if not _cuts(placement) and group.size() > 1]


def is_replicated_over(tensor: torch.Tensor, group: dist.ProcessGroup) -> bool:
    return any(placement.is_replicate() and own is group for placement, own in _dimensions(tensor))


def leave_to_sum(param: torch.Tensor, groups: Sequence[dist.ProcessGroup]) -> None:
    """Place a gradient as its parameter is, so that a sum of the local values over `groups` completes it.

    A gradient that is `Partial` over one of them would otherwise be summed twice.
    """
    grad, divisor = param.grad, 1
    if isinstance(grad, DTensor) and groups:
        placements = []
        for placement, group in _dimensions(grad):
            if group in groups and placement.is_partial("sum"):
                placement = Replicate()
            elif group in groups and not placement.is_replicate():
                divisor *= group.size()
            placements.append(placement)
        if tuple(placements) != grad.placements:
            spec = dataclasses.replace(grad._spec, placements=tuple(placements))
            param.grad = DTensor(local(grad), spec, requires_grad=False)
    if (values := local_grad(param)) is not None and divisor > 1:
        values.div_(divisor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's values. Writing to it changes `tensor`."""
    if type(tensor) is torch.Tensor:  # isinstance is slow on tensors.
        return tensor
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def local_grad(param: torch.Tensor) -> torch.Tensor | None:
    """This rank's values of a parameter's gradient, placed as the parameter is.

    A gradient with other placements is redistributed first and stored back. That is a collective over its mesh.
    """
    grad = param.grad
    if grad is None or type(grad) is torch.Tensor:
        return grad
    if not isinstance(grad, DTensor):
        return local(grad)
    assert isinstance(param, DTensor)
    placements = param._spec.placements
    if grad._spec.placements == placements and _WHOLE_VALUES.issuperset(map(type, placements)):
        return local(grad._local_tensor)
    if any(placement.is_partial() for placement in placements):
        placements = tuple(Replicate() if placement.is_partial() else placement for placement in placements)
    if grad._spec.placements != placements:
        with torch.no_grad():
            param.grad = grad = grad.redistribute(placements=placements)
    return local(grad)


def like(reference: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Local `values` of any dtype, placed as `reference` is."""
    if not isinstance(reference, DTensor):
        return values
    spec = reference._spec
    assert spec.tensor_meta is not None
    if spec.tensor_meta.dtype != values.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=values.dtype))
    # Unlike DTensor.from_local, this leaves offloaded values on the CPU.
    return DTensor(values, spec, requires_grad=False)


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether its class computes every operator itself, as DTensor and quantised tensors do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor: torch.Tensor) -> int:
    """The address of its memory, or 0 if it has none of its own."""
    values = local(tensor)
    return values.untyped_storage().data_ptr() if has_memory(values) else 0


def has_memory(tensor: torch.Tensor) -> bool:
    return not is_opaque(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def placed_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether their local values can be added as they are."""
    return len({each.placements if isinstance(each, DTensor) else () for each in (first, second)}) == 1


def whole(value: torch.Tensor) -> torch.Tensor:
    """A loss or metric as a plain tensor, still attached to its graph."""
    value = value.full_tensor() if isinstance(value, DTensor) else value
    return value.clone() if isinstance(value, AsyncCollectiveTensor) else value


def gathered(param: torch.Tensor) -> torch.Tensor:
    """A copy of all of a DTensor, without its graph, also where FSDP has offloaded it."""
    assert isinstance(param, DTensor)
    return whole(param.detach().to(param.device_mesh.device_type)).clone()


def mesh_ranks(value: object) -> Ranks:
    return tuple(value.device_mesh.mesh.flatten().tolist()) if isinstance(value, DTensor) else ()


def own_part(saved: torch.Tensor, reference: torch.Tensor, what: str) -> torch.Tensor:
    """The values of `saved` that this rank holds of `reference`. `saved` is whole, or placed as `reference` is."""
    if saved.shape != reference.shape:
        raise ValueError(f"{what} has shape {list(saved.shape)}, but the model has {list(reference.shape)}.")
    if isinstance(reference, DTensor) and not isinstance(saved, DTensor):
        return local(distribute_tensor(saved, reference.device_mesh, reference.placements, src_data_rank=None))
    if isinstance(saved, DTensor) and not (
        isinstance(reference, DTensor) and spread(saved)[:4] == spread(reference)[:4]
    ):
        raise ValueError(f"{what} was saved under another sharding. Load it through torch.distributed.checkpoint.")
    return local(saved)

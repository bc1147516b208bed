"""Where a parameter's output units (its slices along dimension 0) lie when it is sharded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from truestep._engines import dtensor
from truestep._engines.base import Wrapping
from truestep._engines.fsdp1 import Fsdp1
from truestep._engines.stepper import Piece, Stepper


class Units(NamedTuple):
    """The local tensor, flattened, is elements `start` onward of `number` units of `length` elements each."""

    number: int
    length: int
    start: int
    # The groups whose ranks hold the other elements of these same units.
    groups: tuple[dist.ProcessGroup, ...]


def is_flattened(param: torch.Tensor) -> bool:
    """Whether this is many of the model's parameters in one, as FSDP1 makes them."""
    return bool(getattr(param, "_is_flat_param", False))


def _piece(param: torch.Tensor, wrapping: Wrapping | None) -> Piece | None:
    return wrapping.engine.piece(param) if wrapping and isinstance(wrapping.engine, Stepper) else None


def local_weight(param: torch.Tensor, wrapping: Wrapping | None) -> torch.Tensor:
    """The elements whose gradient this rank holds."""
    piece = _piece(param, wrapping)
    return dtensor.local(param) if piece is None else piece.values


def units_of(param: torch.Tensor, local: torch.Tensor, wrapping: Wrapping | None) -> Units:
    """A tensor of fewer than two dimensions is one unit."""
    if wrapping is not None and (piece := _piece(param, wrapping)) is not None:
        return Units(*_grid(piece.shape), piece.start, wrapping.groups)
    if wrapping is not None and wrapping.shards and isinstance(wrapping.engine, Fsdp1):
        shape, start = _place_in_fsdp1(param, wrapping.engine)
        return Units(*_grid(shape), start, wrapping.groups[:1])
    cuts = enumerate(param.placements) if isinstance(param, DTensor) else ()
    across = [dim for dim, cut in cuts if hasattr(cut, "dim") and (param.ndim < 2 or cut.dim % param.ndim)]
    return Units(*_grid(local.shape), 0, tuple(param.device_mesh.get_group(dim) for dim in across))  # type: ignore[attr-defined]


def _grid(shape: torch.Size) -> tuple[int, int]:
    return (1, math.prod(shape)) if len(shape) < 2 else (shape[0], math.prod(shape[1:]))


def _place_in_fsdp1(param: torch.Tensor, engine: Any) -> tuple[torch.Size, int]:
    return next(
        (shape, info.intra_param_start_idx or 0)
        for flat in (unit.flat for unit in engine._units)
        for own, shape, info in zip(flat._params, flat._shapes, flat._shard_param_infos, strict=True)
        if own is param
    )

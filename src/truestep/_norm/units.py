"""Where a parameter's output units (its slices along dimension 0) lie when it is sharded."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from truestep._engines.base import Piece, Wrapping
from truestep._torch import dtensor


class OutputUnits(NamedTuple):
    """The local tensor, flattened, is elements `start` onward of `number` units of `length` elements each."""

    number: int
    length: int
    start: int
    # The groups whose ranks hold the other elements of these same units.
    groups: tuple[dist.ProcessGroup, ...]


def _piece(param: torch.Tensor, wrapping: Wrapping | None) -> Piece | None:
    return None if wrapping is None else wrapping.engine.piece(param)


def local_weight(param: torch.Tensor, wrapping: Wrapping | None) -> torch.Tensor:
    """The elements whose gradient this rank holds."""
    piece = _piece(param, wrapping)
    return dtensor.local(param) if piece is None else piece.values


def units_of(param: torch.Tensor, local: torch.Tensor, wrapping: Wrapping | None) -> OutputUnits:
    """A tensor of fewer than two dimensions is one unit."""
    if wrapping is not None and (piece := _piece(param, wrapping)) is not None:
        return OutputUnits(*_grid(piece.shape), piece.start, wrapping.groups[:1])
    cuts = enumerate(param.placements) if isinstance(param, DTensor) else ()
    across = [dim for dim, cut in cuts if hasattr(cut, "dim") and (param.ndim < 2 or cut.dim % param.ndim)]
    return OutputUnits(*_grid(local.shape), 0, tuple(param.device_mesh.get_group(dim) for dim in across))  # type: ignore[attr-defined]


def _grid(shape: torch.Size) -> tuple[int, int]:
    return (1, math.prod(shape)) if len(shape) < 2 else (shape[0], math.prod(shape[1:]))

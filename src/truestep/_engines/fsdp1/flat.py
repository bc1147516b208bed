"""Tensors that are cut as an FSDP1 unit's parameters are, in a form that a checkpoint can cut anew.

A parameter's piece is a plain tensor of any length, which `torch.distributed.checkpoint` would take for a copy. The
unit's flat tensor, though, is the same on any number of ranks, and is cut evenly, as a DTensor is.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._common_utils import HandleTrainingState
from torch.distributed.tensor import DTensor, Shard

from truestep._engines.fsdp1.unit import Unit
from truestep._torch import dtensor


class FlatTensor:
    def __init__(self, unit: Unit) -> None:
        self._unit, self.params = unit, unit.params
        flat, handle = unit.flat, unit.handle
        ends = itertools.accumulate(flat._numels_with_padding)
        # Without the padding at the end, which depends on the number of ranks.
        self._size = max(end for end, is_padding in zip(ends, flat._is_padding_mask, strict=True) if not is_padding)
        self._sharded, length = handle.uses_sharded_strategy, flat._sharded_size.numel()
        self._own = min(max(self._size - handle.rank * length, 0), length) if self._sharded else self._size
        starts = [info.offset_in_shard or 0 for info in flat._shard_param_infos] if handle._use_orig_params else [0]
        self._starts = dict(zip(map(id, self.params), starts, strict=True))

    def require_sharded(self) -> None:
        if self._unit.handle._training_state == HandleTrainingState.SUMMON_FULL_PARAMS:
            raise RuntimeError("Master weights cannot be saved or loaded inside summon_full_params(). Do it outside.")

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self._unit.state.process_group, self._unit.flat.device.type)

    def _placed(self, values: torch.Tensor) -> torch.Tensor:
        if not self._sharded:
            return values
        return DTensor.from_local(values, self._mesh, [Shard(0)], shape=torch.Size([self._size]), stride=(1,))

    def _span(self, values: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
        """It is shorter than a flat parameter that ends in padding."""
        return values[self._starts[id(param)] :][: param.numel()]

    def join(self, pieces: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """A copy of `pieces`, by their parameters' ids, each in the order of its memory. Other parameters get zeros."""
        dtype = functools.reduce(torch.promote_types, (piece.dtype for piece in pieces.values()))
        values = torch.zeros(self._own, dtype=dtype, device=self._unit.flat.device)
        for param in (param for param in self.params if id(param) in pieces):
            span = self._span(values, param)
            span.copy_(pieces[id(param)].as_strided((len(span),), (1,)))
        return self._placed(values)

    def split(self, saved: torch.Tensor, what: str) -> dict[int, torch.Tensor]:
        """The reverse of `join`."""
        values = dtensor.own_part(saved, self._placed(self._unit.flat.new_empty(1).expand(self._own)), what)
        pieces = {}
        for param in self.params:
            span = self._span(values, param)
            padded = (
                span if len(span) == param.numel() else torch.cat([span, span.new_zeros(param.numel() - len(span))])
            )
            pieces[id(param)] = padded.as_strided(param.shape, param.stride())
        return pieces

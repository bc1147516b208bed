"""What ZeRO 1, 2 and 3 share: each rank keeps one partition of the gradients and of the master weights."""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from truestep._comm import c10d
from truestep._compat import assign, patch
from truestep._engines.base import Dtypes, Piece, Reduction, Usage, Wrapping
from truestep._engines.deepspeed.elementwise import needs_whole_weights
from truestep._engines.deepspeed.masters import FlatMaster, Slot, views
from truestep._engines.deepspeed.zero0 import Zero0, nothing


class Partitioned(Zero0):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        # The parameters that this rank's backwards reached. DeepSpeed gives the others zeros.
        self._reached: set[int] = set()
        self._ids = frozenset(map(id, engine.parameters()))

    @abstractmethod
    def _read_flats(self) -> list[FlatMaster]: ...

    @abstractmethod
    def _parts(self, index: int) -> Sequence[torch.Tensor] | None:
        """The tensors that, end to end, are the gradient of one master. None before a reduction."""

    @functools.cached_property
    def _partitions(self) -> list[FlatMaster]:
        return self._read_flats() if self.has_optimizer else []

    @functools.cached_property
    def _slots(self) -> dict[int, tuple[torch.Tensor, Slot]]:
        return {id(slot.param): (master, slot) for master, slots in self._partitions for slot in slots}

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return []

    def _flats(self) -> list[FlatMaster]:
        return self._partitions

    def parameters(self) -> dict[int, Wrapping]:
        pieces = Wrapping(self, self._ranks, (self._group,), shards=c10d.ranks_of(self._group))
        return super().parameters() | dict.fromkeys(self._in_pieces(), pieces)

    def _in_pieces(self) -> list[int]:
        return list(self._slots)

    def piece(self, param: torch.Tensor) -> Piece | None:
        if id(param) not in self._slots:
            return None
        master, slot = self._slots[id(param)]
        return Piece(getattr(param, "ds_shape", param.shape), slot.start, slot.of(master))

    def reductions(self, dtypes: Dtypes, *, driven: bool) -> list[tuple[Collection[int], Reduction]]:
        return [(self._ids, Reduction(self._ranks, len(self._ranks) if self._engine.gradient_average else 1))]

    @functools.cached_property
    def _needs_whole_weights(self) -> bool:
        return self.has_optimizer and needs_whole_weights(self._inner, self._engine.device)

    def check(self, dtypes: Dtypes) -> None:
        if self._needs_whole_weights:
            raise ValueError(
                f"truestep cannot give the one-process step with {type(self._inner).__name__} at ZeRO "
                f"{int(self._engine.zero_optimization_stage())}. It treats a weight as a whole, and would be given "
                "flat slices of many. Use an elementwise optimizer or ZeRO 0."
            )
        if self._slots and (dtypes.wire or dtypes.asked or dtypes.grads.keys() & self._slots.keys()):
            raise ValueError(
                "From ZeRO 1 on, DeepSpeed accumulates and sends the gradients, so grad_dtype and reduce_dtype cannot "
                "hold. Set data_types.grad_accum_dtype and communication_data_type in its config."
            )

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        self._reached = set()
        with super().attempt(dtypes), contextlib.ExitStack() as stack:
            if self.has_optimizer:
                stack.enter_context(patch(self._wrapper, is_gradient_accumulation_boundary=lambda: self._last))
            yield

    def usage(self) -> Usage:
        return Usage(self._slots.keys() - self._reached, self._reached)

    def gradients(self) -> dict[int, torch.Tensor]:
        found: dict[int, torch.Tensor] = {}
        for index, flat in enumerate(self._partitions):
            if (parts := self._parts(index)) is not None:
                found |= views(flat.slots, parts)
        return found

    def reset(self) -> None:
        if self.has_optimizer:
            hooks = self._wrapper._backward_hook_state
            hooks.reset_for_new_step()
            assign(hooks, backward_active_depth=0, remaining_grad_acc_hooks=0)

    def _step_wrapper(self) -> None:
        """Run ZeRO's step on the final gradients. The caller turns off its own norm and its search for overflows."""
        wrapper = self._wrapper
        for index, flat in enumerate(self._partitions):
            wrapper.averaged_gradients[index] = [flat.master.grad]
        with patch(wrapper, torch_autocast_gradscaler=None, unscale_and_clip_grads=nothing, _update_scale=nothing):
            wrapper.step()

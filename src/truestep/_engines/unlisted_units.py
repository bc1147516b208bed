"""Making the gathers of a sharded model that the Step was not given into turns, as those of its own models are."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from truestep._comm import c10d, turns
from truestep._comm.c10d import Ranks
from truestep._engines import deepspeed

_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"
Gather = tuple[dist.ProcessGroup, str]


class UnlistedUnits:
    """The ranks that share such a model take turns from its first gather on, and in later attempts from their start."""

    def __init__(self) -> None:
        # From the attempts that succeeded, in which all of those ranks have met the model. And from the latest.
        self._known: set[Ranks] = set()
        self._notes: dict[Ranks, turns.Note] = {}
        self._ranks: weakref.WeakKeyDictionary[dist.ProcessGroup, Ranks] = weakref.WeakKeyDictionary()
        # Of FSDP1's handles and FSDP2's groups, and of ZeRO 3's parameters by their number.
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._numbered: dict[int, str] = {}

    def prepare(self) -> None:
        self._known.update(self._notes)

    def reset(self) -> None:
        self._notes = {}

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._stack:
            self._notes = {ranks: self._join(ranks) for ranks in sorted(self._known)}
            yield

    def _join(self, ranks: Ranks) -> turns.Note:
        return self._stack.enter_context(turns.among(ranks, []))

    def name_units_of(self, wrapper: Any) -> None:
        """For FSDP1 and ZeRO 3, whose units do not know where they are in the model."""
        if not isinstance(wrapper, FullyShardedDataParallel):
            self._numbered |= {param.ds_id: f"'{path}'" for path, param in wrapper.module.named_parameters()}
            return
        for path, state in wrapper.named_modules():
            if isinstance(state, FullyShardedDataParallel) and (handle := state._handle) is not None:
                name = turns.unit_name(path.replace(f"{FSDP_WRAPPED_MODULE}.", ""), state.module)
                self._names.setdefault(handle, _with_size(name, handle.flat_param._numels))

    def before_gather(self, owner: Any, *args: Any) -> None:
        is_fsdp1, is_fsdp2 = isinstance(owner, FlatParamHandle), isinstance(owner, FSDPParamGroup)
        gather = self._of_fsdp1(owner) if is_fsdp1 else self._of_fsdp2(owner) if is_fsdp2 else self._of_zero3(args[0])
        if gather is None:
            return
        group, name = gather
        ranks = self._ranks.get(group) or self._ranks.setdefault(group, tuple(sorted(c10d.ranks_of(group))))
        if ranks not in self._notes and turns.can_take(ranks):
            self._notes[ranks] = self._join(ranks)
        if ranks in self._notes:
            self._notes[ranks](f"the weights of {name}")

    def _of_fsdp1(self, handle: Any) -> Gather | None:
        return (handle.process_group, self._names.get(handle, "a unit")) if handle.needs_unshard() else None

    def _of_fsdp2(self, group: Any) -> Gather | None:
        if group.is_unsharded or group._all_gather_result is not None or group.mesh_info.shard_mesh_dim is None:
            return None
        if group not in self._names:
            name = turns.unit_name(group._module_fqn or "", group.modules[0])
            self._names[group] = _with_size(name, (param.sharded_param.numel() for param in group.fsdp_params))
        return group.mesh_info.shard_process_group, self._names[group]

    def _of_zero3(self, params: Iterable[Any]) -> Gather | None:
        missing = [param for param in params if param.ds_status.name == "NOT_AVAILABLE"]
        names = sorted(self._numbered.get(param.ds_id) or f"number {param.ds_id}" for param in missing)
        return (missing[0].ds_process_group or c10d.world(), ", ".join(names)) if missing else None


def gathering_methods() -> list[tuple[type, str]]:
    """A Step's own units do not come through these, as their engines have wrapped them already."""
    known: list[tuple[type, str]] = [(FlatParamHandle, "unshard"), (FSDPParamGroup, "unshard")]
    if deepspeed.is_loaded() and (module := sys.modules.get(_COORDINATOR)) is not None:
        known.append((module.PartitionedParameterCoordinator, "_PartitionedParameterCoordinator__all_gather_params"))
    return known


def _with_size(name: str, sizes: Iterable[int]) -> str:
    """Units that are roots of their own have no path to tell them apart."""
    return f"{name} ({sum(sizes):,} values)"

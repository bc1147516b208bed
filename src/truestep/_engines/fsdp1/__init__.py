"""FSDP1 (`FullyShardedDataParallel`), with flat or original parameters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState, _is_fsdp_flattened
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.utils import _free_storage

from truestep._comm import c10d, turns
from truestep._compat import assign, patch, torch_names, wrap
from truestep._engines.base import Dtypes, Engine, Piece, Reduction, Usage, Wrapping
from truestep._engines.fsdp1.flat import FlatTensor
from truestep._engines.fsdp1.lost_gradients import LostGradientFixes
from truestep._engines.fsdp1.unit import Unit
from truestep._torch.optimizers import Span


def find(paths: Mapping[nn.Module, str]) -> list[Engine]:
    states = {module: path for module, path in paths.items() if isinstance(module, FullyShardedDataParallel)}
    return [Fsdp1(states)] if states else []


def is_flattened(param: torch.Tensor) -> bool:
    """Whether this is many of the model's parameters in one."""
    return isinstance(param, FlatParameter)


def is_piece(param: torch.Tensor) -> bool:
    """Whether FSDP1 manages this tensor, which by itself does not say over which ranks."""
    return _is_fsdp_flattened(param) or is_flattened(param)


class Fsdp1(Engine):
    name = "FSDP1"
    communicates_in_backward = gathers_weights = True

    def __init__(self, paths: Mapping[Any, str]) -> None:
        states = list(paths)
        torch_names.FSDP1_MODULE.require(*states)
        torch_names.FSDP1_GROUPS.require()
        torch_names.FSDP1_BUFFERS.require()
        self._states = states
        self._units: list[Unit] = []
        self._reached: set[int] = set()
        self._reached_merged: set[tuple[int, int]] = set()
        by_groups: dict[object, Wrapping] = {}
        for state in (state for state in states if state._handle is not None):
            key = id(state.process_group), id(getattr(state, "_inter_node_pg", None)), state.sharding_strategy
            if key not in by_groups:
                by_groups[key] = self._wrapping(state)
            self._units.append(Unit(state, paths[state], by_groups[key]))
        self._wrappings = list(by_groups.values())
        self._by_handle = {unit.handle: unit for unit in self._units}
        self._unit_of = {id(param): unit for unit in self._units for param in unit.params}
        self._originals = frozenset(key for key, unit in self._unit_of.items() if unit.handle._use_orig_params)
        self._fixes = list(map(LostGradientFixes, self._units))
        self._names_checked = False
        # Before the attempt: each record of the units' order, with its count of backwards and its length.
        self.records: list[tuple[Any, int, int]] = []

    @functools.cached_property
    def _flats(self) -> list[FlatTensor]:
        return list(map(FlatTensor, self._units))

    def flat_units(self) -> list[FlatTensor]:
        return self._flats

    def _wrapping(self, state: Any) -> Wrapping:
        shards = c10d.ranks_of(state.process_group)
        wrapping = Wrapping(self, tuple(sorted(shards)), (state.process_group,))
        if state._handle.uses_sharded_strategy:
            wrapping.shards = shards
        if (replicas := getattr(state, "_inter_node_pg", None)) is not None:
            wrapping.groups += (replicas,)
            wrapping.column = c10d.ranks_of(replicas)
        return wrapping

    def parameters(self) -> dict[int, Wrapping]:
        return {param: unit.wrapping for param, unit in self._unit_of.items()}

    def reductions(self, dtypes: Dtypes, *, driven: bool) -> list[tuple[Collection[int], Reduction]]:
        return [(unit.positions, unit.reduction(dtypes)) for unit in self._units]

    def piece(self, param: torch.Tensor) -> Piece | None:
        unit = self._unit_of[id(param)]
        return unit.piece(param) if unit.wrapping.shards and unit.handle._use_orig_params else None

    def computes_in_fp16(self) -> bool:
        policies = (unit.state.mixed_precision for unit in self._units)
        return any(torch.float16 in (policy.param_dtype, policy.reduce_dtype) for policy in policies)

    def check(self, dtypes: Dtypes) -> None:
        if not self._names_checked:
            self._require_names()
        for unit, fixes in zip(self._units, self._fixes, strict=True):
            fixes.check()
            if unit.flat.grad is not None and unit.state._is_root is not None:  # After a backward of the user's.
                unit.require_lazy_names()
            if unit.state.cpu_offload.offload_params:
                raise ValueError(
                    "With CPU offload FSDP1 keeps only the last microbatch's gradient. Use fully_shard with "
                    "CPUOffloadPolicy."
                )
            if unit.state.mixed_precision.keep_low_precision_grads:
                raise ValueError(
                    "FSDP1 would round the gradients after every microbatch. Unset keep_low_precision_grads."
                )
            if unit.plan(dtypes) is not None and unit.has_users_hook():
                raise ValueError(
                    "FSDP1's communication hook chooses the dtypes itself, so grad_dtype and reduce_dtype cannot "
                    "hold. Remove the hook: Step(reduce_dtype=) compresses the traffic."
                )

    def _require_names(self) -> None:
        torch_names.FSDP1_STATE.require(*self._states)
        torch_names.FSDP1_ORDER.require(*(state._exec_order_data for state in self._states))
        torch_names.FSDP1_HANDLE.require(*(unit.handle for unit in self._units))
        torch_names.FSDP1_FLAT.require(*(unit.flat for unit in self._units))
        torch_names.FSDP1_RUNTIME.require()
        self._names_checked = True

    def set_dtypes(self, dtypes: Dtypes) -> None:
        for unit in self._units:
            unit.set_dtypes(dtypes)

    def prepare(self) -> None:
        # From the first forward on, all states under one root share its record.
        records = dict.fromkeys(state._exec_order_data for state in self._states)
        self.records = [(record, record._iter, len(record.handles_pre_forward_order)) for record in records]

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        self._reached, self._reached_merged = set(), set()
        with self.in_own_loop(dtypes), contextlib.ExitStack() as stack:
            for state in self._states:
                stack.enter_context(patch(state, _sync_gradients=True))
            for record, *_ in self.records:
                stack.enter_context(wrap(record, record_pre_forward=self._start_forward))
            notes = {
                each: [stack.enter_context(turns.among(r, each.groups)) for r in (each.ranks, each.column)]
                for each in self._wrappings
            }
            for unit in self._units:
                unit.note, unit.note_to_replicas = notes[unit.wrapping]
                views = functools.partial(self._use_views, unit)
                stack.enter_context(
                    wrap(unit.handle, _use_unsharded_views=views, unshard=unit.gather, reshard=unit.let_go)
                )
            yield

    @contextlib.contextmanager
    def in_own_loop(self, dtypes: Dtypes) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for unit, fixes in zip(self._units, self._fixes, strict=True):
                stack.enter_context(unit.keeping(dtypes))
                stack.enter_context(fixes.watched(reduced_by_fsdp=unit.plan(dtypes) is None))
            yield

    def before_microbatch(self, *, last: bool) -> None:
        turns.announce(self, last)

    def _start_forward(self, record: Callable[..., None], handle: Any, *args: Any) -> None:
        # FSDP1 compares the order of its first forward by collectives, and raises an error that nobody can act on.
        if (unit := self._by_handle.get(handle)) is not None:
            unit.note(f"the forward of {unit.name}")
        record(handle, *args)

    def _use_views(self, unit: Unit, use_views: Callable[..., None], as_params: bool) -> None:
        use_views(as_params=as_params)
        # Also in the backward, for which a reentrant checkpoint is given new views.
        for index, info in enumerate(() if unit.handle._use_orig_params or as_params else unit.flat._param_infos):
            if (view := getattr(info.module, info.param_name)).requires_grad:
                view.register_hook(functools.partial(self._note_merged, (id(unit), index)))
        if unit.handle._training_state != HandleTrainingState.FORWARD:
            return
        unit.require_lazy_names()
        # FSDP1 gives an unused parameter zeros, on which an optimizer would still apply decay and momentum.
        for param, view in zip(unit.params, unit.flat._tensors, strict=True) if unit.handle._use_orig_params else ():
            if view.requires_grad:
                view.register_hook(functools.partial(self._note, id(param)))

    def _note(self, param: int, grad: torch.Tensor | None) -> None:
        if grad is not None:
            self._reached.add(param)

    def _note_merged(self, key: tuple[int, int], grad: torch.Tensor | None) -> None:
        if grad is not None:
            self._reached_merged.add(key)

    def holds_unreduced(self) -> bool:
        return any(unit.holds_unreduced() for unit in self._units)

    def hold_gradients(self) -> None:
        raise ValueError(
            "FSDP1 cannot run a backward out of turn, as a pipeline does. Shard the stage with fully_shard."
        )

    def finish(self) -> None:
        for fixes in self._fixes:
            fixes.check()
        self._idle()

    def usage(self) -> Usage:
        reached = self._reached.union(*(fixes.reached for fixes in self._fixes))
        idle = {
            f"{number}:{unit.flat._fqns[index]}": Span(unit.flat, info.offset_in_shard or 0, info.numel_in_shard or 0)
            for number, unit in enumerate(self._units)
            if not unit.handle._use_orig_params and unit.flat.requires_grad
            for index, info in enumerate(unit.flat._shard_param_infos)
            if (id(unit), index) not in self._reached_merged
        }
        return Usage(self._originals - reached, reached, idle=idle)

    def clear_gradients(self) -> None:
        for unit, fixes in zip(self._units, self._fixes, strict=True):
            fixes.forget()
            unit.flat.grad = None
            vars(unit.flat).pop("_saved_grad_shard", None)

    def reshard(self) -> None:
        for unit in self._units:
            handle, flat = unit.handle, unit.flat
            gathered = hasattr(flat, "_local_shard") and flat.data_ptr() != flat._local_shard.data_ptr()
            if unit.state.training_state == TrainingState.IDLE and (gathered or handle._skipped_use_sharded_views):
                self._reshard(handle)

    def reset(self) -> None:
        # FSDP1 prefetches in the order of its first forward, of which the ranks may have recorded different parts.
        for record, backwards, length in self.records:
            for handle in record.handles_pre_forward_order[length:]:
                assign(handle, _pre_forward_order_index=None)
            del record.handles_pre_forward_order[length:]
            assign(record, _iter=backwards, current_order_index=0)
        self._idle()

    def _idle(self) -> None:
        for state in self._states:
            assign(state, training_state=TrainingState.IDLE, _post_backward_callback_queued=False)
            if state._is_root:
                state._exec_order_data.handles_post_forward_order.clear()
        for unit in self._units:
            handle, flat = unit.handle, unit.flat
            assign(handle, _training_state=HandleTrainingState.IDLE, _post_forward_index=None)
            assign(handle, _ran_pre_backward_hook=False, _needs_pre_backward_unshard=False, _prefetched=False)
            if hook := vars(flat).pop("_post_backward_hook_state", None):
                hook[-1].remove()
            if hasattr(flat, "_local_shard"):  # FSDP1 sets itself up in the first forward.
                assign(flat, _post_backward_called=False)
                self._reshard(handle)

    @staticmethod
    def _reshard(handle: Any) -> None:
        flat = handle.flat_param
        handle._use_sharded_flat_param()
        for name in ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard"):
            if (gathered := getattr(flat, name, None)) is not None:
                _free_storage(gathered)

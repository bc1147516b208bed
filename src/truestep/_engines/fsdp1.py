"""FSDP1 (`FullyShardedDataParallel`), with flat or original parameters."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from torch.distributed.utils import _free_storage

from truestep._engines import c10d, wire
from truestep._engines.base import Dtypes, Engine, Reduction, Wrapping, replaced, tilt
from truestep._engines.c10d import Ranks


def find(modules: Iterable[nn.Module]) -> list[Engine]:
    states = [module for module in modules if isinstance(module, FullyShardedDataParallel)]
    return [Fsdp1(states)] if states else []


def is_piece(param: torch.Tensor) -> bool:
    """Whether FSDP1 manages this tensor, which by itself does not say over which ranks."""
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def _params(handle: Any) -> list[torch.Tensor]:
    return list(handle.flat_param._params) if handle._use_orig_params else [handle.flat_param]


class Fsdp1(Engine):
    name = "FSDP1"
    communicates_in_backward = True

    def __init__(self, states: list[Any]) -> None:
        self._states = states
        self._units = [state for state in states if state._handle is not None]
        self._reached: set[int] = set()
        self._checksum = self._turns = 0
        by_groups: dict[object, Wrapping] = {}
        self._wrappings: dict[int, Wrapping] = {}
        for state in self._units:
            key = id(state.process_group), id(getattr(state, "_inter_node_pg", None)), state.sharding_strategy
            if key not in by_groups:
                by_groups[key] = self._wrapping(state)
            self._wrappings |= dict.fromkeys(map(id, _params(state._handle)), by_groups[key])

    def _wrapping(self, state: Any) -> Wrapping:
        shards = c10d.ranks_of(state.process_group)
        wrapping = Wrapping(self, tuple(sorted(shards)), (state.process_group,))
        if state._handle.uses_sharded_strategy:
            wrapping.shards = shards
        if (replicas := getattr(state, "_inter_node_pg", None)) is not None:
            wrapping.groups += (replicas,)
            wrapping.column = c10d.ranks_of(replicas)
        return wrapping

    def wrappings(self) -> dict[int, Wrapping]:
        return self._wrappings

    def reduction(self, param: torch.Tensor, dtypes: Dtypes, *, driven: bool) -> Reduction:
        ranks: Ranks = self._wrappings[id(param)].ranks
        return Reduction(ranks, len(ranks))

    def computes_in_fp16(self) -> bool:
        policies = (state.mixed_precision for state in self._units)
        return any(torch.float16 in (policy.param_dtype, policy.reduce_dtype) for policy in policies)

    def check(self, dtypes: Dtypes) -> None:
        if dtypes.wire is not None or dtypes.grads.keys() & self._wrappings.keys():
            raise ValueError(
                "FSDP1 keeps gradients in its weights' dtype, so grad_dtype and reduce_dtype cannot hold. Keep the "
                "weights in fp32 with MixedPrecision(param_dtype=, reduce_dtype=), or use fully_shard."
            )
        for state in self._units:
            if state.cpu_offload.offload_params:
                raise ValueError(
                    "With CPU offload FSDP1 keeps only the last microbatch's gradient. Use fully_shard with "
                    "CPUOffloadPolicy."
                )
            summed_in = state.mixed_precision.reduce_dtype or state.mixed_precision.param_dtype
            if dtypes.asked is not None and wire.is_narrower(summed_in, dtypes.asked):
                raise ValueError(
                    f"FSDP1 sums gradients in {summed_in}, so grad_dtype cannot hold. Set MixedPrecision's "
                    f"reduce_dtype to {dtypes.asked}, or use fully_shard."
                )
            if state.mixed_precision.keep_low_precision_grads:
                raise ValueError(
                    "FSDP1 would round the gradients after every microbatch. Unset keep_low_precision_grads."
                )

    @contextlib.contextmanager
    def driven(self, dtypes: Dtypes) -> Iterator[None]:
        self._reached = set()
        self._checksum = self._turns = 0
        with contextlib.ExitStack() as stack:
            for state in self._states:
                stack.enter_context(replaced(state, _sync_gradients=True))
            for index, state in enumerate(self._units):
                handle = state._handle
                views = functools.partial(self._use_views, index, handle, handle._use_unsharded_views)
                backward = functools.partial(self._start_backward, index, handle, handle.prepare_gradient_for_backward)
                stack.enter_context(
                    replaced(handle, _use_unsharded_views=views, prepare_gradient_for_backward=backward)
                )
            yield

    def _take_turn(self, index: int, handle: Any) -> None:
        ranks = self._wrappings[id(_params(handle)[0])].ranks
        self._turns += 1
        code = zlib.crc32(f"{self._turns} {index}".encode()) % 4093
        self._checksum += tilt(ranks.index(c10d.own_rank()), len(ranks)) * code

    def _start_backward(self, index: int, handle: Any, prepare: Callable[[], None]) -> None:
        # Ranks that ran the same forwards may still run different backwards, as with one head for each task.
        self._take_turn(index, handle)
        prepare()

    def _use_views(self, index: int, handle: Any, use_views: Callable[..., None], as_params: bool) -> None:
        use_views(as_params=as_params)
        if handle._training_state != HandleTrainingState.FORWARD:
            return
        self._take_turn(index, handle)
        params = _params(handle)
        # FSDP1 gives an unused parameter zeros, on which an optimizer would still apply decay and momentum.
        for param, view in zip(params, handle.flat_param._tensors, strict=True) if handle._use_orig_params else ():
            if view.requires_grad:
                view.register_hook(functools.partial(self._note, id(param)))

    def _note(self, param: int, grad: torch.Tensor | None) -> None:
        if grad is not None:
            self._reached.add(param)

    def holds_unreduced(self) -> bool:
        flats = (state._handle.flat_param for state in self._units if state._handle.uses_sharded_strategy)
        return any(flat.grad is not None and flat.grad.shape != flat._local_shard.shape for flat in flats)

    def hold_gradients(self) -> None:
        raise ValueError(
            "FSDP1 cannot run a backward out of turn, as a pipeline does. Shard the stage with fully_shard."
        )

    def finish(self) -> None:
        self.reset()

    def unused(self) -> set[int]:
        originals = [state._handle for state in self._units if state._handle._use_orig_params]
        return {id(param) for handle in originals for param in _params(handle)} - self._reached

    def reached(self) -> set[int]:
        return self._reached

    def order_checksum(self) -> int:
        return self._checksum

    def clear_gradients(self) -> None:
        for state in self._units:
            state._handle.flat_param.grad = None
            vars(state._handle.flat_param).pop("_saved_grad_shard", None)

    def rest(self) -> None:
        for state in self._units:
            handle, flat = state._handle, state._handle.flat_param
            gathered = hasattr(flat, "_local_shard") and flat.data_ptr() != flat._local_shard.data_ptr()
            if state.training_state == TrainingState.IDLE and (gathered or handle._skipped_use_sharded_views):
                self._reshard(handle)

    def reset(self) -> None:
        for state in self._states:
            state.training_state = TrainingState.IDLE
            state._post_backward_callback_queued = False
            if state._is_root:
                state._exec_order_data.handles_post_forward_order.clear()
        for state in self._units:
            handle, flat = state._handle, state._handle.flat_param
            handle._training_state = HandleTrainingState.IDLE
            handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
            handle._post_forward_index = None
            if hook := vars(flat).pop("_post_backward_hook_state", None):
                hook[-1].remove()
            if hasattr(flat, "_local_shard"):  # FSDP1 sets itself up in the first forward.
                flat._post_backward_called = False
                self._reshard(handle)

    @staticmethod
    def _reshard(handle: Any) -> None:
        flat = handle.flat_param
        handle._use_sharded_flat_param()
        for name in ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard"):
            if (gathered := getattr(flat, name, None)) is not None:
                _free_storage(gathered)

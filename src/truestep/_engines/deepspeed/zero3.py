"""ZeRO 3: each rank keeps one piece of every weight, and modules gather theirs as they run."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from truestep._comm import c10d, turns
from truestep._compat import assign, patch, wrap
from truestep._engines.base import Dtypes
from truestep._engines.deepspeed.masters import FlatMaster, slot_in
from truestep._engines.deepspeed.partitions import Partitioned
from truestep._engines.deepspeed.zero0 import nothing


class Zero3(Partitioned):
    communicates_in_backward = gathers_weights = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._gatherer = getattr(self._wrapper, "parameter_offload", self._wrapper)
        self._fetching = "the step"
        # The gathers that a failed attempt left running. They write to their buffers until the ranks have caught up.
        self._abandoned: list[object] = []

    def _read_flats(self) -> list[FlatMaster]:
        flats, rank = [], dist.get_rank(self._group)
        for params, master in zip(self._wrapper.fp16_groups, self._wrapper.fp32_partitioned_groups_flat, strict=True):
            slots, offset = [], 0
            for param in params:
                size = param.partition_numel()
                slots.append(slot_in(param, 0, param.ds_numel, rank * size, size)._replace(offset=offset))
                offset += size
            flats.append(FlatMaster(master, slots))
        return flats

    def _parts(self, index: int) -> Sequence[torch.Tensor] | None:
        parts: Sequence[torch.Tensor] | None = self._wrapper.averaged_gradients.get(index)
        return parts

    def _in_pieces(self) -> list[int]:
        return list(map(id, self._engine.parameters()))

    def master_optimizer(self) -> torch.optim.Optimizer:
        # Between steps the optimizer's own groups are empty.
        optimizer: torch.optim.Optimizer = copy.copy(self._inner)
        groups, group_of = self._inner.param_groups, self._wrapper.sub_group_to_group_id
        optimizer.param_groups = [
            groups[group_of[i]] | {"params": [flat.master]} for i, flat in enumerate(self._flats())
        ]
        return optimizer

    def prepare(self) -> None:
        self._abandoned.clear()

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        watched = wrap(
            self._gatherer.get_param_coordinator(),
            fetch_sub_module=self._fetch,
            _PartitionedParameterCoordinator__all_gather_params=self._gather,
        )
        with super().attempt(dtypes), watched, contextlib.ExitStack() as stack:
            self._note = stack.enter_context(turns.among(self._ranks, [self._group]))
            if self.has_optimizer:
                # If loss_fn calls it, the next gradients would replace the earlier microbatches'.
                stack.enter_context(patch(self._wrapper, zero_grad=nothing))
                stack.enter_context(wrap(self._wrapper, reduce_ready_partitions_and_remove_grads=self._send))
            yield

    def before_microbatch(self, *, last: bool) -> None:
        super().before_microbatch(last=last)
        turns.announce(self, last)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        """Of the modules and parameters, by id."""
        root = self._engine.module
        return {
            id(each): turns.unit_name(path, each) for path, each in [*root.named_modules(), *root.named_parameters()]
        }

    def _name(self, part: Any) -> str:
        """A module may also register another engine's parameter as one that it needs."""
        return self._names.get(id(part)) or f"number {part.ds_id}"

    def _fetch(self, fetch: Callable[..., None], module: Any, forward: bool) -> None:
        self._fetching = f"the {'forward' if forward else 'backward'} of {self._name(module)}"
        if module._parameters or getattr(module, "_z3_leaf", False):
            self._note(self._fetching)
        fetch(module, forward=forward)

    def _gather(self, gather: Callable[..., None], params: Iterable[Any], *args: Any) -> None:
        # What is fetched ahead goes by each rank's own trace.
        if missing := sorted(self._name(param) for param in params if param.ds_status.name == "NOT_AVAILABLE"):
            self._note(f"the weights {', '.join(missing)} in {self._fetching}")
        gather(params, *args)

    def _send(self, send: Callable[..., None], param: Any) -> None:
        if param.grad is not None:
            self._reached.add(id(param))
            self._note(f"the gradient of {self._name(param)}")
        send(param)

    def _step_and_publish(self) -> None:
        with patch(
            self._wrapper,
            check_overflow=nothing,
            _fill_missing_grad_partitions=nothing,
            _get_norm_groups=lambda: [torch.zeros((), device=c10d.CPU)],
        ):
            self._step_wrapper()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        if self.has_optimizer:
            self._wrapper.zero_grad()
            self._wrapper.averaged_gradients.clear()

    def reset(self) -> None:
        """Drop every gathered weight, since some may be a stand-in's zeros, and the trace of what to gather next."""
        super().reset()
        for bucket in self._wrapper.ipg_buckets.values() if self.has_optimizer else ():
            bucket.clear_params()
        root, coordinator = self._engine.module, self._gatherer.get_param_coordinator()
        self._abandoned += root.ds_inflight_param_registry.values()
        root.ds_inflight_param_registry.clear()
        coordinator._PartitionedParameterCoordinator__active_backward_submodules.clear()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        free = sys.modules["deepspeed.runtime.zero.partition_parameters"].free_param
        for param in root.parameters():
            param.ds_active_sub_modules.clear()
            free(param)
        # Those inside a leaf module have no hooks.
        modules = [module for module in root.modules() if "ds_recompute_parameters" in vars(module)]
        for module in modules:
            module.ds_recompute_parameters.clear()
            assign(module, ds_grads_remaining=0, applied_pre_backward_ref_cnt=0)
        for params in (module._parameters for module in root.modules() if hasattr(module._parameters, "_in_forward")):
            assign(params, _in_forward=False)
        # The stack holds each engine's root once, and then the modules whose forward is under way.
        stack, own = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK, set(map(id, modules))
        first = next((index for index, module in enumerate(stack) if module is root), -1)
        stack[:] = [module for index, module in enumerate(stack) if index == first or id(module) not in own]

"""FSDP2 (`fully_shard`), with HSDP and the `replicate` that is built on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed._composable_state import _get_module_state, _module_state_mapping
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from truestep._comm import turns
from truestep._comm.c10d import Ranks
from truestep._compat import assign, patch, torch_names, wrap
from truestep._engines.base import Dtypes, Engine, Reduction, Usage, Wrapping
from truestep._engines.fsdp2.reset import reset_group, reset_state
from truestep._engines.fsdp2.unit import Unit
from truestep._torch import dtensor


def find(paths: Mapping[nn.Module, str]) -> list[Engine]:
    """`paths` has the modules of one model, its root first."""
    states = _states(paths)
    return [Fsdp2(states, paths)] if states else []


def reset_others(known: Iterable[nn.Module]) -> None:
    """Reset FSDP modules that the step was not told of. One that loss_fn ran may hold a stand-in's zeros as weights."""
    listed = {id(state) for state in _states(known)}
    states = [state for state in _states(list(_module_state_mapping)) if id(state) not in listed]
    others = Fsdp2(states, {})
    others.require_names()
    for unit in others._units:
        if unit.group._post_forward_indices:  # Its forward has ended, and no backward has.
            unit.require_lazy_names()
    others.reset()


def _states(modules: Iterable[nn.Module]) -> list[Any]:
    states = map(_get_module_state, modules)
    return list({id(state): state for state in states if isinstance(state, FSDPState)}.values())


def _param_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _changed_when_gathered(unit: Unit) -> ValueError:
    return ValueError(
        f"The forward of {type(unit.group.modules[0]).__name__} changes a weight in place, but under FSDP2 that is a "
        "gathered copy, and the change would be lost. Change the weight after the step instead."
    )


class Fsdp2(Engine):
    name = "FSDP2"
    communicates_in_backward = gathers_weights = True

    def __init__(self, states: list[Any], paths: Mapping[nn.Module, str]) -> None:
        torch_names.FSDP2_GROUPS.require(*states)
        self._states, self._root = states, next(iter(paths), None)
        groups = [group for state in states for group in _param_groups(state)]
        torch_names.FSDP2_MESH.require(*groups)
        self._units = [Unit(group, paths.get(group.modules[0], "")) for group in groups]
        self._unit_of = {id(param.sharded_param): unit for unit in self._units for param in unit.group.fsdp_params}
        self._names_checked = False
        # The units whose forward is under way, with their gathered weights and the versions of those.
        self._in_forward: dict[Unit, list[tuple[torch.Tensor, int]]] = {}

    def require_names(self) -> None:
        if self._states and not self._names_checked:
            groups = [unit.group for unit in self._units]
            torch_names.FSDP2_STATE.require(*self._states)
            torch_names.FSDP2_STATE_CONTEXT.require(*(state._state_ctx for state in self._states))
            torch_names.FSDP2_COMM_CONTEXT.require()
            torch_names.FSDP2_GROUP.require(*groups)
            torch_names.FSDP2_PARAM.require(*(param for group in groups for param in group.fsdp_params))
            self._names_checked = True

    def parameters(self) -> dict[int, Wrapping]:
        by_mesh: dict[int, Wrapping] = {}
        for unit in self._units:
            mesh = unit.group.mesh_info.mesh
            by_mesh.setdefault(id(mesh), Wrapping(self, unit.ranks, tuple(mesh.get_all_groups())))
        return {param: by_mesh[id(unit.group.mesh_info.mesh)] for param, unit in self._unit_of.items()}

    def reductions(self, dtypes: Dtypes, *, driven: bool) -> list[tuple[Collection[int], Reduction]]:
        return [(unit.ids, unit.reduction(dtypes, driven)) for unit in self._units]

    def computes_in_fp16(self) -> bool:
        policies = (unit.group.mp_policy for unit in self._units)
        return any(torch.float16 in (policy.param_dtype, policy.reduce_dtype) for policy in policies)

    def check(self, dtypes: Dtypes) -> None:
        self.require_names()
        for unit in self._units:
            unit.check_names(dtypes)
            unit.grad_dtype(dtypes)  # Raises if the unit has several.
            if unit.group._all_reduce_hook is not None:
                raise ValueError(
                    "Step cannot tell what FSDP's all-reduce hook does to the gradients. Remove the hook, and give "
                    "fully_shard a 2-D mesh or name all data ranks in Layout(data=)."
                )
            if unit.narrows(dtypes) and unit.without_replicas is None:
                raise ValueError("replicate() cannot send a narrower dtype than it sums in. Use Layout(data=) alone.")

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    @functools.cached_property
    def _by_ranks(self) -> list[tuple[Ranks, list[Unit], set[Any]]]:
        """The units of each set of ranks, and the process groups that they send over."""
        shared: dict[Ranks, list[Unit]] = {}
        for unit in self._units:
            shared.setdefault(unit.ranks, []).append(unit)
        return [(ranks, units, {g for unit in units for g in unit.process_groups()}) for ranks, units in shared.items()]

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        self._differentiated, self._in_forward = False, {}
        with contextlib.ExitStack() as stack:
            for context in {id(state._state_ctx): state._state_ctx for state in self._states}.values():
                stack.enter_context(patch(context, is_last_backward=True))
            for ranks, units, groups in self._by_ranks:
                note = stack.enter_context(turns.among(ranks, groups))
                for unit in units:
                    unit.note = note
            for unit in self._units:
                unit.owes_reduction, unit.widens, unit.used, unit.filled = False, False, set(), set()
                settings = patch(
                    unit.group,
                    reduce_grads=True,
                    all_reduce_grads=True,
                    reshard_after_backward=unit.group.reshard_after_backward,
                    gradient_divide_factor=None,
                )
                stack.enter_context(settings)
                before, after = functools.partial(self._pre_forward, unit), functools.partial(self._post_forward, unit)
                stack.enter_context(wrap(unit.group, pre_forward=before, post_forward=after, unshard=unit.gather))
                stack.enter_context(unit.keeping(dtypes, functools.partial(self._reduce, unit)))
            try:
                yield
            except RuntimeError as error:
                if not self._differentiated or "storage" not in str(error).lower():
                    raise
                raise ValueError(
                    "loss_fn takes a gradient with create_graph=True, as a gradient penalty does, but FSDP2 frees the "
                    "weights after each backward, and so cannot differentiate it. Wrap that model in DDP instead."
                ) from error

    def _pre_forward(self, unit: Unit, pre_forward: Callable[..., Any], *args: Any) -> Any:
        unit.note(f"the forward of {unit.name}")
        self._in_forward.pop(unit, None)
        inputs = pre_forward(*args)
        unit.require_lazy_names()
        # Autocast keeps its casts by the tensor, which FSDP reuses. One made under no_grad would serve here, with no
        # graph.
        torch.clear_autocast_cache()
        if torch.is_grad_enabled():
            self._in_forward[unit] = [(weight, weight._version) for weight in unit.gathered()]
        return inputs

    def _post_forward(self, unit: Unit, post_forward: Callable[..., Any], *args: Any) -> Any:
        if any(weight._version != version for weight, version in self._in_forward.pop(unit, ())):
            raise _changed_when_gathered(unit)
        return post_forward(*args)

    def before_write(self, storage: int) -> None:
        for unit, weights in self._in_forward.items():
            if storage and any(dtensor.storage_of(weight) == storage for weight, _ in weights):
                raise _changed_when_gathered(unit)

    def widen_sums(self) -> None:
        for unit in self._units:
            unit.widens = True

    def _reduce(self, unit: Unit, reduce: Callable[[], None]) -> None:
        self._in_forward.pop(unit, None)  # A checkpoint stops its second forward early.
        self._differentiated |= unit.has_run() and torch.is_grad_enabled()
        # Ranks that ran the same forwards may still run different backwards, as with one head for each task.
        if unit.group.reduce_grads and (unit.owes_reduction or unit.has_run()):
            unit.note(f"the gradients of {unit.name}")
        unit.reduce_alike(reduce)

    def holds_unreduced(self) -> bool:
        return any(unit.holds_unreduced() for unit in self._units)

    @contextlib.contextmanager
    def in_own_loop(self, dtypes: Dtypes) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for unit in () if dtypes.are_default else self._units:
                stack.enter_context(unit.keeping(dtypes, lambda reduce: reduce()))
            yield

    def before_microbatch(self, *, last: bool) -> None:
        turns.announce(self, last)
        for unit in self._units:
            assign(unit.group, all_reduce_grads=last)

    def hold_gradients(self) -> None:
        for unit in self._units:
            assign(unit.group, reduce_grads=False, reshard_after_backward=False)

    @contextlib.contextmanager
    def resuming_backward(self, module: nn.Module) -> Iterator[None]:
        units = [unit for unit in self._units if unit.owes_reduction] if module is self._root else []
        for unit in units:
            unit.group.unshard()
            unit.group.wait_for_unshard()
        yield
        for unit in units:
            unit.accumulate_unsharded()

    def finish(self) -> None:
        # A unit that the last microbatch did not run still holds what the earlier ones gave it.
        late = [unit for unit in self._units if unit.owes_reduction or unit.group._partial_reduce_output is not None]
        for unit in reversed(late):
            unit.owes_reduction = True
            assign(unit.group, reduce_grads=True, all_reduce_grads=True)
            unit.group.post_backward()
        # This also waits for the reductions, and forgets forwards that no backward followed.
        for state in self._states:
            if state._is_root and (late or state._comm_ctx.post_forward_order):
                state._root_post_backward_final_callback()
        self.reshard()

    def usage(self) -> Usage:
        unused = {param for unit in self._units for param in unit.filled - unit.used}
        return Usage(unused)

    def clear_gradients(self) -> None:
        for unit in self._units:
            unit.clear_gradients()

    def reset(self) -> None:
        for state in self._states:
            reset_state(state)
        for unit in self._units:
            reset_group(unit.group)

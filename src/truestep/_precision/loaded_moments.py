"""The optimizer's moments as they were saved, for a Step that is built after they were loaded.

torch rounds a loaded state to the weights' dtype, in `load_state_dict` or as `torch.distributed.checkpoint` reads into
it. What it rounds is kept in host memory until the next step.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from truestep._compat import extended_names
from truestep._compat.extending import extend
from truestep._torch import dtensor, step_hooks
from truestep._torch.dynamo import eager

_ATTRIBUTE, _OWNERS = "_truestep_loaded_moments", "_truestep_owners"
# By their ids, the optimizers whose state has been asked for, as it is before a checkpoint is read into it.
_asked: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()


class _Kept:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # This rank's values, by the id of their parameter and their name in its state.
        self.values: dict[int, dict[str, torch.Tensor]] = {}
        self.hook = optimizer.register_step_pre_hook(lambda *_: self.values.clear())


@eager
def _load_state_dict(load: Callable[..., None], optimizer: torch.optim.Optimizer, state_dict: Any) -> None:
    load(optimizer, state_dict)
    if not step_hooks.has_hooks(optimizer):
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    keys = [key for group in state_dict.get("param_groups", ()) for key in group.get("params", ())]
    for key, param in zip(keys, params, strict=False):
        state = optimizer.state.get(param, {})
        for name, saved in _tensors(state_dict.get("state", {}).get(key)):
            loaded = state.get(name)
            if isinstance(loaded, torch.Tensor) and saved.is_floating_point() and saved.itemsize > loaded.itemsize:
                _kept_for(optimizer, param)[name] = dtensor.local(saved).detach().to("cpu", copy=True)


def _kept_for(optimizer: torch.optim.Optimizer, param: torch.Tensor) -> dict[str, torch.Tensor]:
    if _ATTRIBUTE not in vars(optimizer):
        vars(optimizer)[_ATTRIBUTE] = _Kept(optimizer)
    kept: _Kept = vars(optimizer)[_ATTRIBUTE]
    return kept.values.setdefault(id(param), {})


@eager
def _state_dict(state_dict: Callable[..., Any], optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    if step_hooks.has_hooks(optimizer):
        _asked[id(optimizer)] = optimizer
    return state_dict(optimizer, *args, **kwargs)


def _set_up_planner(set_up: Callable[..., None], planner: Any, *args: Any, **kwargs: Any) -> None:
    """Note whose state each narrow tensor is. A planner that resolves or commits in its own way is left alone."""
    set_up(planner, *args, **kwargs)
    default = sys.modules[extended_names.LOAD_PLANNER.module].DefaultLoadPlanner
    methods = (planner.resolve_tensor, default.resolve_tensor), (planner.commit_tensor, default.commit_tensor)
    is_default = all(getattr(own, "__func__", None) is theirs for own, theirs in methods)
    vars(planner)[_OWNERS] = {
        _place(dtensor.local(value)): (optimizer, param, name)
        for optimizer in (list(_asked.values()) if is_default and planner.metadata is not None else ())
        for param, state in optimizer.state.items()
        for name, value in _tensors(state)
        if _is_narrow(value) and dtensor.has_memory(dtensor.local(value))
    }


def _resolve_tensor(resolve: Callable[..., torch.Tensor], planner: Any, read_item: Any) -> torch.Tensor:
    kept = _kept_part(planner, read_item)
    return resolve(planner, read_item) if kept is None else kept


def _commit_tensor(commit: Callable[..., None], planner: Any, read_item: Any, tensor: torch.Tensor) -> None:
    if _kept_part(planner, read_item) is not None:
        planner.transform_tensor(read_item, planner.lookup_tensor(read_item.dest_index)).detach().copy_(tensor)
    commit(planner, read_item, tensor)


def _kept_part(planner: Any, read_item: Any) -> torch.Tensor | None:
    """Where to read a piece of an optimizer's state that was saved wider than it is now. None for any other."""
    if not (owners := vars(planner).get(_OWNERS)):
        return None
    target = planner.lookup_tensor(read_item.dest_index)
    if not dtensor.has_memory(target) or not target.numel() or _place(target) not in owners:
        return None
    dtype = planner.metadata.state_dict_metadata[read_item.storage_index.fqn].properties.dtype
    if not dtype.is_floating_point or dtype.itemsize <= target.itemsize:
        return None
    optimizer, param, name = owners[_place(target)]
    kept = _kept_for(optimizer, param)
    if name not in kept or (kept[name].shape, kept[name].dtype) != (target.shape, dtype):
        kept[name] = target.detach().to("cpu", dtype)
    part: torch.Tensor = planner.transform_tensor(read_item, kept[name])
    return part


def _place(tensor: torch.Tensor) -> object:
    return dtensor.storage_of(tensor), tensor.storage_offset(), tensor.shape


def put_back(optimizer: torch.optim.Optimizer, param: torch.Tensor) -> None:
    """Undo the rounding of a parameter's state, where that has not changed since."""
    kept, state = vars(optimizer).get(_ATTRIBUTE), optimizer.state.get(param, {})
    for name, saved in kept.values.pop(id(param), {}).items() if kept else ():
        if isinstance(loaded := state.get(name), torch.Tensor):
            values = dtensor.local(loaded)
            if torch.equal(saved.to(values), values):
                state[name] = dtensor.like(loaded, saved.to(values.device))


def forget(optimizer: torch.optim.Optimizer) -> None:
    if kept := vars(optimizer).pop(_ATTRIBUTE, None):
        kept.hook.remove()


@contextlib.contextmanager
def with_room(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    """Around a load by `torch.distributed.checkpoint`, which may read into copies of the state and would round."""

    def widened(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        state = {
            key: {**own, **{name: value.float() for name, value in _tensors(own) if _is_narrow(value)}}
            for key, own in state_dict["state"].items()
            if isinstance(own, Mapping)
        }
        return {**state_dict, "state": state_dict["state"] | state}

    with contextlib.ExitStack() as stack:
        for optimizer in filter(step_hooks.has_hooks, optimizers):
            stack.enter_context(optimizer.register_state_dict_post_hook(widened))
        yield


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16) and not dtensor.is_opaque(dtensor.local(tensor))


def _tensors(state: object) -> list[tuple[str, torch.Tensor]]:
    items = state.items() if isinstance(state, Mapping) else ()
    return [(name, value) for name, value in items if isinstance(value, torch.Tensor)]


extend(extended_names.OPTIMIZER, state_dict=_state_dict, load_state_dict=_load_state_dict)
extend(
    extended_names.LOAD_PLANNER,
    set_up_planner=_set_up_planner,
    resolve_tensor=_resolve_tensor,
    commit_tensor=_commit_tensor,
)

"""The optimizer's moments as they were saved, for a Step that is built after they were loaded.

torch rounds a loaded state to the weights' dtype. What it rounds is kept in host memory until the next step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from truestep._compat import extended_names
from truestep._compat.extending import extend
from truestep._torch import dtensor, step_hooks
from truestep._torch.dynamo import eager

_ATTRIBUTE = "_truestep_loaded_moments"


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
                if _ATTRIBUTE not in vars(optimizer):
                    vars(optimizer)[_ATTRIBUTE] = _Kept(optimizer)
                kept = vars(optimizer)[_ATTRIBUTE].values.setdefault(id(param), {})
                kept[name] = dtensor.local(saved).detach().to("cpu", copy=True)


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
    """Around a load by `torch.distributed.checkpoint`, which reads into the optimizer's own state and would round."""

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


extend(extended_names.OPTIMIZER, load_state_dict=_load_state_dict)

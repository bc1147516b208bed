"""fp32 master copies of weights whose gradients are wider than they are.

The optimizer is shown the masters for the length of its `step()` only, through its own hooks. Whoever calls that
`step()`, torch's checkpoint helpers included, therefore gets state in the masters' dtype.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from truestep._engines import dtensor, step_hooks, wire

_CHUNK = 2**22


class Masters:
    """The masters for one optimizer. `dtype_for` gives a parameter's gradient dtype."""

    def __init__(self, optimizer: torch.optim.Optimizer, dtype_for: Callable[[torch.Tensor], torch.dtype]) -> None:
        self._optimizer, self._dtype_for = optimizer, dtype_for
        self.tensors: dict[int, torch.Tensor] = {}
        self._shown: list[tuple[list[torch.Tensor], int, torch.Tensor]] = []
        self._depth = 0
        self._loading: dict[str, Any] = {}
        self._hooks: list[Any] = []

    def params(self) -> list[torch.Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def needs_master(self, param: torch.Tensor) -> bool:
        return param.is_floating_point() and self._dtype_for(param).itemsize > param.dtype.itemsize

    def allocate(self) -> None:
        """Make the masters that are missing, and drop those that are no longer called for."""
        wide = [p for p in self.params() if (p.requires_grad or id(p) in self.tensors) and self.needs_master(p)]
        self.tensors = {id(param): self.of(param) for param in wide}

    def of(self, param: torch.Tensor) -> torch.Tensor:
        if id(param) not in self.tensors:
            values = dtensor.local(param).detach().to(wire.at_least_fp32(self._dtype_for(param)))
            self.tensors[id(param)] = dtensor.like(param, values)
            self._attach()
        return self.tensors[id(param)]

    def _attach(self) -> None:
        optimizer = self._optimizer
        self._hooks = self._hooks or [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def is_watched(self) -> bool:
        """Whether code other than ours runs before the optimizer's step."""
        return step_hooks.is_watched(self._optimizer, self._hooks)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around the optimizer's step: it holds the model's parameters afterwards, also if it raises."""
        if self._hooks:  # Other hooks, such as a weight average's, are to see the model's parameters, up to date.
            step_hooks.run_innermost(self._optimizer, *self._hooks[:2])
        try:
            yield
        finally:
            self._depth = 0
            self._hide()

    @torch.no_grad()
    def _before_step(self, *_: object) -> None:
        self._depth += 1  # A subclass's step may call its parent's, which runs the hooks again.
        state = self._optimizer.state
        for params in (group["params"] for group in self._optimizer.param_groups) if self._depth == 1 else ():
            for position, param in enumerate(params):
                if (master := self.tensors.get(id(param))) is None or (grad := dtensor.local_grad(param)) is None:
                    continue
                _refresh(dtensor.local(master), dtensor.local(param).detach())
                master.requires_grad_().grad = dtensor.like(master, grad.to(master.dtype))
                self._shown.append((params, position, param))
                params[position] = master
                if param in state:
                    state[master] = _widened(state.pop(param), param.dtype, master.dtype)

    @torch.no_grad()
    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            for params, position, param in self._shown:
                dtensor.local(param).copy_(dtensor.local(params[position]))
            self._hide()

    def _hide(self) -> None:
        state = self._optimizer.state
        for params, position, param in self._shown:
            master, params[position] = params[position], param
            master.requires_grad_(False).grad = None
            if master in state:
                state[param] = state.pop(master)
        self._shown.clear()

    def _before_load(self, _: object, state_dict: dict[str, Any]) -> None:
        self._loading = state_dict

    def _after_load(self, _: object) -> None:
        # torch has cast the state to the weights' dtype, which would round the moments at every resume.
        saved, self._loading = self._loading, {}
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        for key, param in zip(keys, self.params(), strict=True):
            state = self._optimizer.state.get(param, {}) if self.needs_master(param) else {}
            for name, value in saved["state"].get(key, {}).items():
                if isinstance(loaded := state.get(name), torch.Tensor) and loaded.dtype == param.dtype:
                    state[name] = value.to(loaded.device, copy=True)


def _refresh(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Take over the elements that were changed from outside: those where the master no longer rounds to the weight."""
    rows = max(1, _CHUNK * len(master) // master.numel()) if master.ndim and master.numel() else 0
    for masters, weights in zip(master.split(rows), weight.split(rows), strict=True) if rows else [(master, weight)]:
        rounded = masters.to(weights.dtype)
        if not (masters.is_cpu and torch.equal(rounded, weights)):
            torch.where(rounded == weights, masters, weights, out=masters)


def _widened(state: Mapping[str, Any], narrow: torch.dtype, wide: torch.dtype) -> dict[str, Any]:
    """State that was made before the optimizer saw a master, as Adagrad's is."""
    return {
        name: value.to(wide) if isinstance(value, torch.Tensor) and value.dtype == narrow and name != "step" else value
        for name, value in state.items()
    }

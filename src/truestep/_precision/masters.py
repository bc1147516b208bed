"""fp32 master copies of weights whose gradients are wider than they are.

The optimizer is shown the masters for the length of its `step()` only, through its own hooks. Whoever calls that
`step()`, torch's checkpoint helpers included, therefore gets state in the masters' dtype.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from truestep._comm import wire
from truestep._precision import grad_dtypes, loaded_moments
from truestep._torch import dtensor, step_hooks
from truestep._torch.optimizers import follow_weight, held_by, params_of

logger = logging.getLogger("truestep")

_ATTRIBUTE = "_truestep_masters"


class Masters:
    """The masters of one optimizer. Steps that share the optimizer share them, or each would undo the other's work."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.tensors: dict[int, torch.Tensor] = {}
        # Whether the optimizer is this rank's part of one that deals its parameters to the ranks.
        self.is_one_ranks_part = False
        self._users = 0
        self._grad_dtypes: set[torch.dtype | None] = set()
        self._shown: list[tuple[list[torch.Tensor], int, torch.Tensor]] = []
        self._depth, self._in_use = 0, False
        self._loading: dict[str, Any] = {}
        self._hooks: list[RemovableHandle] = []

    @classmethod
    def acquire(cls, optimizer: torch.optim.Optimizer, grad_dtype: torch.dtype | None) -> Masters:
        """For a Step with this `grad_dtype`, which calls `release` when it is closed."""
        masters: Masters = vars(optimizer).setdefault(_ATTRIBUTE, cls(optimizer))
        masters._grad_dtypes = {grad_dtype, *(masters._grad_dtypes if masters._users else ())}
        masters._users += 1
        return masters

    def release(self) -> None:
        """The masters stay for the next Step, unless no step has set them apart from their weights."""
        self._users -= 1
        if not self._users and not self._in_use:
            self.tensors = {}
        while self._hooks and not self._users:
            self._hooks.pop().remove()

    def load(self, param: torch.Tensor, values: torch.Tensor) -> None:
        dtensor.local(self.of(param)).copy_(values)
        self._in_use = True

    def params(self) -> list[torch.Tensor]:
        return params_of(self._optimizer)

    def needs_master(self, param: torch.Tensor) -> bool:
        return self._dtype_for(param) is not None

    def _dtype_for(self, param: torch.Tensor) -> torch.dtype | None:
        """None if the weight's dtype holds every value of its gradient's. Neither of bf16 and fp16 holds the other."""
        widest = param.dtype
        for asked in self._grad_dtypes if param.is_floating_point() else ():
            widest = torch.promote_types(widest, grad_dtypes.expected(param, asked) or torch.float32)
        return None if widest == param.dtype else wire.at_least_fp32(widest)

    def allocate(self) -> None:
        """Make the masters that are missing, and drop those that are no longer called for."""
        before, kept, rounded = self.tensors.copy(), {}, False
        for param in self.params():
            if (param.requires_grad or id(param) in before) and self.needs_master(param):
                loaded_moments.put_back(self._optimizer, param)
                rounded |= _has_stepped_narrow(self._optimizer.state.get(param, {}), param.dtype)
                kept[id(param)] = self.of(param)
            elif id(param) in before:
                _cast_state(self._optimizer.state.get(param, {}), before[id(param)].dtype, param.dtype)
        self.tensors = kept
        # A group that is added later may need masters, and its state may be loaded before the next step.
        if self._users and not self._hooks and any(self._grad_dtypes) and step_hooks.has_hooks(self._optimizer):
            self._attach()
        if rounded:
            logger.warning(
                "The optimizer's state is in the weights' dtype, and goes on in the master weights' from here. If it "
                "was saved with master weights, torch.distributed.checkpoint has rounded it: build the Step first, and "
                "load after that."
            )

    def of(self, param: torch.Tensor) -> torch.Tensor:
        """Its master, which is made, or moved after the weight, if need be."""
        weight, dtype = dtensor.local(param).detach(), self._dtype_for(param)
        assert dtype is not None
        master = self.tensors.get(id(param))
        values = weight if master is None or master.shape != param.shape else dtensor.local(master)
        if master is None or (values.dtype, values.device, values.stride()) != (dtype, weight.device, weight.stride()):
            master = self.tensors[id(param)] = dtensor.like(param, torch.empty_like(weight, dtype=dtype).copy_(values))
        if self._users and not self._hooks:
            self._attach()
        # Adagrad makes its state when it is built, and a checkpoint is loaded into the state that it finds.
        _cast_state(self._optimizer.state.get(param, {}), param.dtype, dtype)
        return master

    def _attach(self) -> None:
        optimizer = self._optimizer
        if not step_hooks.has_hooks(optimizer):
            raise TypeError(
                f"{type(optimizer).__name__} has no step hooks, which master weights need. Pass Step the torch "
                "optimizer that it wraps."
            )
        holds_other_state = any(each.state is not optimizer.state for each in held_by(optimizer))
        if callable(getattr(type(optimizer), "eval", None)) or holds_other_state:
            raise TypeError(
                f"{type(optimizer).__name__} keeps or changes the weights outside its own step(), as schedule-free and "
                "Lookahead optimizers do, so it cannot be given master weights. Keep the weights in fp32, and run the "
                "forward under autocast."
            )
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def is_watched(self) -> bool:
        """Whether code other than ours runs before the optimizer's step."""
        return step_hooks.is_watched(self._optimizer, self._hooks)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around the optimizer's step: it holds the model's parameters afterwards, also if it raises."""
        loaded_moments.forget(self._optimizer)
        if self._hooks:  # Other hooks, such as a weight average's, are to see the model's parameters, up to date.
            step_hooks.run_innermost(self._optimizer, *self._hooks[:2])
        try:
            yield
        finally:
            self._depth = 0
            self._hide()

    @torch.no_grad()
    def _before_step(self, *_: object) -> None:
        self._depth, self._in_use = self._depth + 1, True
        if self._depth > 1:  # A subclass's step may call its parent's, which runs the hooks again.
            return
        for group in self._optimizer.param_groups:
            # torch's checkpoint helpers take a step at rate 0 to make the state, perhaps before the weights have been
            # loaded. Refreshing masters that were loaded first from those weights would spoil them.
            idle = not (isinstance(rate := group.get("lr"), torch.Tensor) and not rate.is_cpu) and rate == 0
            for position, param in enumerate(group["params"]):
                if param.grad is not None and (id(param) in self.tensors or self.needs_master(param)):
                    self._show(group["params"], position, idle=bool(idle))

    def _show(self, params: list[torch.Tensor], position: int, *, idle: bool) -> None:
        param, state = params[position], self._optimizer.state
        master = self.tensors[id(param)] if id(param) in self.tensors else self.of(param)
        weight, grad = dtensor.local(param).detach(), dtensor.local_grad(param)
        assert grad is not None
        if idle and not torch.equal(dtensor.local(master).to(weight.dtype), weight):
            master = dtensor.like(param, dtensor.local(master).clone())
        follow_weight(dtensor.local(master), weight)
        master.requires_grad_().grad = dtensor.like(master, grad.to(master.dtype))
        self._shown.append((params, position, param))
        params[position] = master
        if param in state:
            state[master] = state.pop(param)
            _cast_state(state[master], param.dtype, master.dtype)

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
        for key, param in zip(keys, self.params(), strict=False):
            if (dtype := self._dtype_for(param)) is None:
                continue
            state = self._optimizer.state.get(param, {})
            for name, value in saved["state"].get(key, {}).items():
                if _is_cast_of(loaded := state.get(name), value):
                    state[name] = value.to(loaded.device, copy=True)
            _cast_state(state, param.dtype, dtype)


def _cast_state(state: dict[str, Any], source: torch.dtype, target: torch.dtype) -> None:
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.dtype == source and name != "step":
            state[name] = value.to(target)


def _has_stepped_narrow(state: dict[str, Any], dtype: torch.dtype) -> bool:
    narrow = any(isinstance(value, torch.Tensor) and value.dtype == dtype for value in state.values())
    return narrow and bool(state.get("step", 1))


def _is_cast_of(loaded: Any, saved: Any) -> bool:
    """False also if a load hook of the user's has put something else in its place."""
    if not (isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor)) or loaded.dtype == saved.dtype:
        return False
    values = dtensor.local(loaded)
    return saved.is_floating_point() and torch.equal(dtensor.local(saved).to(values), values)

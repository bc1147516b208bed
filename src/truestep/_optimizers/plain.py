"""Stepping torch optimizers, with master weights where the gradients are wider than the weights."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from truestep._engines.base import Dtypes
from truestep._norm.sums import LocalGradients
from truestep._optimizers.updater import Trained, settings_checksum
from truestep._precision import fused_scale, grad_dtypes
from truestep._precision.masters import Masters
from truestep._recovery import memory
from truestep._torch import dtensor
from truestep._torch.optimizers import Span, held_still, innermost, members, params_of, without_broken_kernel


class PlainUpdater:
    """The `Updater` of torch optimizers. Whoever builds it releases its `masters`."""

    def __init__(self, optimizers: Sequence[Any], grad_dtype: torch.dtype | None, of_model: Container[int]) -> None:
        self._optimizers, self._of_model = optimizers, of_model
        # The user's own `step` is called, with its hooks. All else goes by the members, which have settings and state.
        self._members = [members(optimizer, of_model) for optimizer in optimizers]
        for optimizer, own in zip(optimizers, self._members, strict=True):
            for each in own:
                if not isinstance(each, torch.optim.Optimizer):
                    raise TypeError(
                        f"optimizer must be a torch optimizer or a list of them, not {type(each).__name__}."
                    )
            for each in (optimizer, *own):
                _require_plain_step(each)
        self._flat = [member for own in self._members for member in own]
        self._inner = list(map(innermost, self._flat))
        self.masters: Sequence[Masters] = [Masters.acquire(inner, grad_dtype) for inner in self._inner]
        for member, inner, masters in zip(self._flat, self._inner, self.masters, strict=True):
            masters.is_one_ranks_part = inner is not member

    def parameters(self) -> list[list[torch.Tensor]]:
        found = []
        for optimizer, own in zip(self._optimizers, self._members, strict=True):
            if own == [optimizer]:
                found.append(params_of(optimizer))
            elif members(optimizer, self._of_model) == own:
                found.append(list({id(param): param for each in own for param in params_of(each)}.values()))
            else:
                raise ValueError(f"{type(optimizer).__name__} holds other optimizers than it did. Build a new Step.")
        return found

    def plan(self, trained: Trained) -> None:
        self._trained, self._dtypes = trained, [param.dtype for param in trained.params]
        index_of = dict(zip(map(id, trained.params), trained.indices, strict=True))
        self._owned = [{index_of.get(id(param)) for param in params} for params in self.parameters()]
        for masters in self.masters:
            masters.allocate()
        weight_of = dict(zip(map(id, trained.params), trained.zero_sum_weights, strict=True))
        self._group_weights = [
            sum(weight_of.get(id(param), 0) for param in group["params"]) for group in self._groups()
        ]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for member in self._flat for group in member.param_groups]

    def settings_checksum(self) -> int:
        return settings_checksum(zip(self._groups(), self._group_weights, strict=False))

    def reserve_state(self) -> list[torch.Tensor]:
        return memory.reserve_optimizer_state(self._inner, {key for each in self.masters for key in each.tensors})

    def gradients(self) -> list[torch.Tensor | None]:
        plain = torch.Tensor
        return [grad if type(grad := p.grad) is plain else dtensor.local_grad(p) for p in self._trained.params]

    @contextlib.contextmanager
    def hand_over(self, gradients: LocalGradients, reached: Sequence[float]) -> Iterator[LocalGradients]:
        trained = self._trained
        dtypes = {key: master.dtype for masters in self.masters for key, master in masters.tensors.items()}
        if trained.dtypes.grads:
            # What another rank's part of a sharded optimizer steps stays wide: it is still scaled, and could overflow.
            held = {id(param) for masters in self.masters for param in masters.params()}
            dtypes |= {key: dtype for key, dtype in trained.dtypes.grads.items() if dtype and key not in held}
        if dtypes or trained.dtypes.grads:
            with grad_dtypes.enforced(trained.params, Dtypes(dtypes)):
                yield self._assign(gradients, reached, [dtypes.get(id(p), p.dtype) for p in trained.params])
        elif all(reached) and [grad.dtype for grad in gradients.tensors] == self._dtypes:
            yield LocalGradients(gradients.indices, gradients.tensors, gradients.factors)
        else:
            yield self._assign(gradients, reached, self._dtypes)

    def _assign(self, gradients: LocalGradients, reached: Sequence[float], dtypes: list[torch.dtype]) -> LocalGradients:
        found = dict(zip(gradients.indices, zip(gradients.tensors, gradients.factors, strict=True), strict=True))
        indices, tensors, factors = [], [], []
        for index, param, used, dtype in zip(self._trained.indices, self._trained.params, reached, dtypes, strict=True):
            grad, factor = found.get(index, (None, 1.0))
            if not used or (grad is None and not param.numel()):
                param.grad = None
                continue
            if grad is None or grad.dtype != dtype or param.grad is None:
                grad = torch.zeros_like(dtensor.local(param), dtype=dtype) if grad is None else grad.to(dtype)
                param.grad = dtensor.like(param, grad)
            indices.append(index)
            tensors.append(grad)
            factors.append(factor)
        return LocalGradients(tuple(indices), tensors, factors)

    def step(self, gradients: LocalGradients, idle: Sequence[Span]) -> None:
        with contextlib.ExitStack() as stack:
            for inner, masters in zip(self._inner, self.masters, strict=True):
                stack.enter_context(without_broken_kernel(inner, masters.tensors))
                stack.enter_context(held_still(inner, idle))
            # All are multiplied before any steps: a hook on one optimizer may read the gradients of another.
            watched = any(masters.is_watched() for masters in self.masters)
            # So may a container's `step`, so its members' kernels never get to divide.
            watched |= self._flat != list(self._optimizers)
            for optimizer, owned in zip(self._optimizers, self._owned, strict=True):
                own = gradients if len(self._owned) == 1 else _among(gradients, owned)
                copied = map(self._trained.copied.__contains__, own.indices)
                stack.enter_context(
                    fused_scale.multiplied(optimizer, own.tensors, own.factors, copied, watched=watched)
                )
            for masters in self.masters:
                stack.enter_context(masters.stepping())
            for optimizer in self._optimizers:
                optimizer.step()

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """A torch optimizer keeps no count of skipped steps."""


def _require_plain_step(optimizer: Any) -> None:
    name, step = type(optimizer).__name__, getattr(type(optimizer), "step", None)
    if not callable(step):
        raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {name}.")
    closure = inspect.signature(step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(f"{name} evaluates the loss itself, so it cannot be stepped by Step.")


def _among(gradients: LocalGradients, indices: set[int | None]) -> LocalGradients:
    kept = [at for at, index in enumerate(gradients.indices) if index in indices]
    tensors, factors = [gradients.tensors[at] for at in kept], [gradients.factors[at] for at in kept]
    return LocalGradients(tuple(gradients.indices[at] for at in kept), tensors, factors)

"""Stepping torch optimizers, with master weights where the gradients are wider than the weights."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truestep._engines.base import Dtypes
from truestep._norm.sums import LocalGradients
from truestep._optimizers.updater import Trained, settings_checksum
from truestep._precision import fused_scale, grad_dtypes
from truestep._precision.masters import Masters
from truestep._recovery import memory
from truestep._torch import dtensor
from truestep._torch.optimizers import Span, held_still, innermost, without_broken_kernel


class PlainUpdater:
    """The `Updater` of torch optimizers. Whoever builds it releases its `masters`."""

    def __init__(self, optimizers: Sequence[Any], grad_dtype: torch.dtype | None) -> None:
        for optimizer in optimizers:
            name = type(optimizer).__name__
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {name}.")
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise TypeError(f"{name} evaluates the loss itself, so it cannot be stepped by Step.")
        self._optimizers, self._inner = optimizers, list(map(innermost, optimizers))
        self.masters: Sequence[Masters] = [Masters.acquire(inner, grad_dtype) for inner in self._inner]
        for optimizer, inner, masters in zip(optimizers, self._inner, self.masters, strict=True):
            masters.is_one_ranks_part = inner is not optimizer

    def parameters(self) -> list[list[torch.Tensor]]:
        return [[param for group in each.param_groups for param in group["params"]] for each in self._optimizers]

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
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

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
            for optimizer, owned in zip(self._optimizers, self._owned, strict=True):
                own = gradients if len(self._owned) == 1 else _among(gradients, owned)
                copied = map(self._trained.copied.__contains__, own.indices)
                stack.enter_context(
                    fused_scale.multiplied(optimizer, own.tensors, own.factors, copied, watched=watched)
                )
            for optimizer, masters in zip(self._optimizers, self.masters, strict=True):
                with masters.stepping():
                    optimizer.step()

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """A torch optimizer keeps no count of skipped steps."""


def _among(gradients: LocalGradients, indices: set[int | None]) -> LocalGradients:
    kept = [at for at, index in enumerate(gradients.indices) if index in indices]
    tensors, factors = [gradients.tensors[at] for at in kept], [gradients.factors[at] for at in kept]
    return LocalGradients(tuple(gradients.indices[at] for at in kept), tensors, factors)

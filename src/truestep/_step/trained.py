"""The parameters that a step trains, with their optimizers, dtypes and reduction."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from truestep._engines.base import Dtypes
from truestep._layout.layout import Layout
from truestep._layout.sync import Mode, Sync, wrapper_reductions
from truestep._norm.sums import LocalGradients
from truestep._precision import fused_scale, grad_dtypes
from truestep._precision.masters import Masters
from truestep._recovery import memory
from truestep._step.totals import Totals
from truestep._torch import dtensor
from truestep._torch.optimizers import innermost
from truestep.policies import LossScale


def optimizers_of(optimizer: Any) -> list[torch.optim.Optimizer]:
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {type(each).__name__}.")
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise TypeError(f"{type(each).__name__} evaluates the loss itself, so it cannot be stepped by Step.")
    return optimizers


class Trained:
    """The optimizers' parameters that require a gradient. They are read anew at every step, as they may change."""

    def __init__(
        self, layout: Layout, optimizer: Any, grad_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None
    ) -> None:
        self._layout, self._local_params, self._engines = layout, layout._local.local_params, layout._local.engines
        self._grad_dtype = grad_dtypes.checked_dtype(grad_dtype, "grad_dtype")
        self._reduce_dtype = grad_dtypes.checked_dtype(reduce_dtype, "reduce_dtype")
        self.optimizers = optimizers_of(optimizer)
        self.masters = [Masters.acquire(inner, grad_dtype) for inner in list(map(innermost, self.optimizers))]
        self.indices: tuple[int, ...] = ()
        self.params: list[torch.Tensor] = []
        self._bound: list[torch.Tensor] = []
        self._in_units = [
            h.param for h in self._local_params if h.wrapping and h.wrapping.engine.communicates_in_backward
        ]
        self.dtypes = Dtypes()
        self._syncs: dict[object, Sync] = {}
        self._reductions: dict[object, object] = {}
        self._places: list[tuple[torch.dtype, torch.device, tuple[int, ...]]] = []
        self._contract = contextlib.ExitStack()
        self._unverified = True
        self._weights_checked: set[int] = set()
        try:
            self.refresh()
        except BaseException:
            self.close()
            raise
        if layout._control.index == 0:
            grad_dtypes.warn_if_maybe_lost(self.params, self.dtypes)

    def listed(self) -> list[torch.Tensor]:
        return [param for each in self.optimizers for group in each.param_groups for param in group["params"]]

    def configured(self, clip: object, loss_scale: LossScale | None) -> LossScale | None:
        """Given a Step's settings, the loss scale to use. An engine that steps its own optimizer may bring one."""
        return loss_scale

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """After every step, applied or skipped."""

    def refresh(self) -> bool:
        """Read the optimizers again. True if the ranks have yet to `verify` what was found."""
        listed = self.listed()
        index = self._layout._index
        if stranger := [param for param in listed if id(param) not in index]:
            raise ValueError(
                f"The optimizer holds a parameter of shape {list(stranger[0].shape)} that is not the model's. Build "
                "the optimizer and the Step after the model has been wrapped, sharded and moved to its device, and "
                "pass Step a list of all modules that the optimizer trains."
            )
        indices = tuple(sorted(index[id(param)] for param in listed if param.requires_grad))
        if len(set(indices)) < len(indices):
            twice = next(self._local_params[i].names[0] for i in indices if indices.count(i) > 1)
            raise ValueError(f"'{twice}' is in the optimizers twice, and would be stepped twice. List it once.")
        params = [self._local_params[i].param for i in indices]
        # FSDP reduces a unit in one dtype, with any parameters in it that this step does not train.
        self._bound = list({id(p): p for p in (*params, *self._in_units) if p.requires_grad}.values())
        dtypes = grad_dtypes.dtypes_of(self._bound, self._grad_dtype, self._reduce_dtype)
        for engine in self._engines:
            engine.check(dtypes)
        places = [(param.dtype, param.device, param.stride()) for param in params]
        if self._unverified or (indices, dtypes, places) != (self.indices, self.dtypes, self._places):
            self.indices, self.params, self.dtypes, self._syncs, self._unverified = indices, params, dtypes, {}, True
            self._places = places
            for engine in self._engines:
                engine.set_dtypes(dtypes)
            for masters in self.masters:
                masters.allocate()
        return self._unverified

    def require_optimizer(self) -> None:
        if not self.optimizers and any(local_param.param.requires_grad for local_param in self._local_params):
            raise ValueError("This Step has no optimizer, so it can only evaluate. Pass one: Step(model, optimizer).")

    def verify(self) -> None:
        """A collective: copies are trained on all their ranks or none, and start from the same values."""
        copies = self._layout._copies
        kept = map(self.dtypes.kept, self.params)
        copies.check_same_choice({i: (dtype, self.dtypes.wire) for i, dtype in zip(self.indices, kept, strict=True)})
        # The step makes the gradients of copies equal, so only the weights can show that they are no copies.
        fresh = [index for index in self.indices if index not in self._weights_checked]
        copies.check_weights(fresh, [dtensor.local(self._local_params[index].param) for index in fresh])
        self._weights_checked.update(fresh)
        self._unverified = False

    def computes_in_fp16(self) -> bool:
        dtypes = {
            self._reduce_dtype,
            self._grad_dtype,
            *(dtype for dtype, *_ in self._places),
            *self.dtypes.grads.values(),
        }
        return torch.float16 in dtypes or any(engine.computes_in_fp16() for engine in self._engines)

    def sync(self, mode: Mode) -> Sync:
        # In the user's own loop the wrappers' settings may change at any time, and with them the factors.
        key = mode, tuple(engine.reduces_late for engine in self._engines)
        reductions = wrapper_reductions(self._engines, self.dtypes, mode)
        if key not in self._syncs or reductions != self._reductions[key]:
            self._reductions[key] = reductions
            self._syncs[key] = self._layout._sync(self.indices, self.dtypes, mode)
        return self._syncs[key]

    def enforce_dtypes(self) -> None:
        """Until `release`."""
        if self.dtypes.grads or self._grad_dtype:
            self._contract.enter_context(grad_dtypes.enforced(self._bound, self.dtypes))

    def release(self) -> None:
        self._contract.close()
        for sync in self._syncs.values():
            sync.reset()

    def free(self) -> None:
        """Give back the memory that is kept from step to step."""
        for sync in self._syncs.values():
            sync.free()

    def reserve_state(self) -> list[torch.Tensor]:
        wide = {param for masters in self.masters for param in masters.tensors}
        return memory.reserve_optimizer_state([innermost(each) for each in self.optimizers], wide)

    def local_gradients(self, sync: Sync, *, driven: bool) -> LocalGradients:
        """Read after `sync` has finished."""
        engines = self._engines if driven else []
        unused = sync.unused().union(*(engine.usage().unused for engine in engines))
        elsewhere = set[int]().union(*(engine.usage().reached for engine in engines))
        found, indices, reached = LocalGradients(), [], []
        for index, param, factor in zip(self.indices, self.params, sync.factors, strict=True):
            grad = dtensor.local_grad(param)
            if grad is not None:
                indices.append(index)
                found.tensors.append(grad)
                found.factors.append(factor)
            if (grad is not None and id(param) not in unused) or id(param) in elsewhere:
                reached.append(index)
        found.indices, found.reached = tuple(indices), reached
        return found

    def check_dtypes(self) -> None:
        """Raise if a backward of the user's own left a gradient in another dtype than was asked for."""
        for index, param in zip(self.indices, self.params, strict=True):
            expected = self.dtypes.grads.get(id(param), param.dtype)
            if expected is not None and param.grad is not None and dtensor.local(param.grad).dtype != expected:
                raise ValueError(
                    f"The gradient of '{self._local_params[index].names[0]}' was accumulated in {param.grad.dtype}, "
                    f"not {expected}. Call step.scale(loss).backward(), or let the step run the backward. On a stage "
                    "that has no loss to scale, set grad_dtype on the parameters themselves."
                )

    @contextlib.contextmanager
    def as_in_one_process(self, totals: Totals) -> Iterator[LocalGradients]:
        """Give each parameter the gradient that its optimizer should see: None where no rank's backward reached it."""
        before, placements = totals.gradients, self._layout._global.placements
        found = dict(zip(before.indices, zip(before.tensors, before.factors, strict=True), strict=True))
        dtypes = {key: master.dtype for masters in self.masters for key, master in masters.tensors.items()}
        if self.dtypes.grads:
            # What another rank's part of a sharded optimizer steps stays wide: it is still scaled, and could overflow.
            held = {id(param) for masters in self.masters for param in masters.params()}
            dtypes |= {key: dtype for key, dtype in self.dtypes.grads.items() if dtype and key not in held}
        final, indices = LocalGradients(), []
        changes = dtypes or self.dtypes.grads
        with grad_dtypes.enforced(self.params, Dtypes(dtypes)) if changes else contextlib.nullcontext():
            for index, param in zip(self.indices, self.params, strict=True):
                grad, factor = found.get(index, (None, 1.0))
                dtype = dtypes.get(id(param), param.dtype)
                if not totals.reached[placements[index].whole] or (grad is None and not param.numel()):
                    param.grad = None
                    continue
                if grad is None or grad.dtype != dtype or param.grad is None:
                    grad = torch.zeros_like(dtensor.local(param), dtype=dtype) if grad is None else grad.to(dtype)
                    param.grad = dtensor.like(param, grad)
                indices.append(index)
                final.tensors.append(grad)
                final.factors.append(factor)
            final.indices = tuple(indices)
            yield final

    def step(self, gradients: LocalGradients) -> None:
        """Step every optimizer on the gradients times their factors. Call it inside `as_in_one_process`."""
        placements = self._layout._global.placements
        pending = {
            id(self._local_params[index].param): fused_scale.Pending(
                tensor, factor, placements[index].copied is not None
            )
            for index, tensor, factor in zip(gradients.indices, gradients.tensors, gradients.factors, strict=True)
        }
        with contextlib.ExitStack() as stack:
            # All are multiplied before any steps: a hook on one optimizer may read the gradients of another.
            watched = any(masters.is_watched() for masters in self.masters)
            for each in self.optimizers:
                own = [pending[id(p)] for group in each.param_groups for p in group["params"] if id(p) in pending]
                stack.enter_context(fused_scale.multiplied(each, own, watched=watched))
            for each, masters in zip(self.optimizers, self.masters, strict=True):
                with masters.stepping():
                    each.step()

    def close(self) -> None:
        self.release()
        self.free()
        for masters in self.masters:
            masters.release()

"""Running a `training_step` on one microbatch, so that the backwards that it calls become part of a step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from truestep._compat import patch, wrap
from truestep._step.plan import StepPlan
from truestep._torch.graph import reaches_parameters
from truestep.integrations._trainer.weights import Number, Result, Weight
from truestep.integrations._trainer.whole_gradients import WholeGradients

Weigh = Callable[[torch.Tensor], Weight]
_GRADIENT = torch.Tensor.grad


class ByStep(TorchFunctionMode):
    """The Step runs the one backward: where it is called, as an override may rely on that, or else `later`.

    The gradients are then the window's unfinished sums. If the code looks at them, asks for another backward or makes
    some by other means, its result is of no use, and it must run `apart`.
    """

    def __init__(self, plan: StepPlan, weigh: Weigh, *, later: bool) -> None:
        super().__init__()
        self._plan, self._weigh, self._later = plan, weigh, later
        self._patches = contextlib.ExitStack()
        self._result: Result | None = None
        self.needs_gradients = False

    def run(self, accelerator: Any, training_step: Callable[[], object]) -> Result | None:
        """None if it has asked for no backward."""
        with patch(accelerator, backward=self._for_accelerator), self._patches:
            self._patches.enter_context(wrap(torch.autograd, backward=self._for_torch))
            try:
                training_step()
            except (AttributeError, RuntimeError, TypeError):
                if not self.needs_gradients:  # Otherwise it has missed those of a backward that was left out.
                    raise
        result, self._result = self._result, None
        self.needs_gradients |= result is None and _has_gradients(self._plan)
        return result

    def _for_accelerator(self, loss: torch.Tensor, **options: Any) -> None:
        self._take(loss, is_plain=not _torch_options(options), later=self._later)

    def _for_torch(self, backward: Callable[..., None], loss: Any, *more: Any, **options: Any) -> None:
        if reaches_parameters(loss, options.get("inputs")):
            is_plain = all(each is None or each is False for each in (*more, *options.values()))
            self._take(_added(loss), is_plain=is_plain, later=False)
        else:
            backward(loss, *more, **options)

    def _take(self, loss: torch.Tensor, *, is_plain: bool, later: bool) -> None:
        if self._result is not None or not is_plain or _has_gradients(self._plan):
            self.needs_gradients = True
            return
        self._result = self._weigh(loss).of(loss)
        if not later:
            self._patches.close()  # The Step is about to take back its own patch, which lies under this one.
            assert self._plan.finish_microbatch is not None
            self._plan.finish_microbatch(self._result)
            self._patches.enter_context(wrap(torch.autograd, backward=self._for_torch))
            self._patches.enter_context(self)

    def __torch_function__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.needs_gradients |= getattr(function, "__self__", None) is _GRADIENT
        return function(*args, **(kwargs or {}))


def apart(
    accelerator: Any,
    training_step: Callable[[], object],
    weigh: Weigh,
    plan: StepPlan,
    scale: float,
    whole: WholeGradients | None,
) -> tuple[Result | None, int]:
    """It runs its own backwards, and finds this microbatch's gradients, or the `whole`. Also returns how many it ran.

    They are weighed afterwards, by the first loss's count. Shards hold the other ranks' too, so there it is before.
    Gradients that no loss's backward has made are taken to be those of the loss that it returns.
    """
    weights: list[Weight] = []
    losses: list[torch.Tensor] = []
    backward, in_shards = torch.autograd.backward, plan.needs_every_backward

    def to_sum() -> Number:
        return weights[0].factor / (scale if losses else 1) if weights and not in_shards else 1.0

    def scaled(loss: torch.Tensor, given: Any = None, *more: Any, **options: Any) -> None:
        weights[:] = weights or [weigh(loss)]
        losses.append(loss.detach())
        if in_shards:
            plan.weighed_by = plan.multipliers[weights[0].over is not None] * plan.turn.real
        around = contextlib.nullcontext() if whole is None else whole.around_backward(weights[0], to_sum())
        with around, patch(torch.autograd, backward=backward):  # A checkpoint's own is scaled already.
            backward(loss * (weights[0].factor * plan.weighed_by if in_shards else scale), given, *more, **options)

    def for_torch(loss: Any, given: Any = None, *more: Any, **options: Any) -> None:
        if given is None and reaches_parameters(loss, options.get("inputs")):
            scaled(_added(loss), given, *more, **options)
        elif in_shards and reaches_parameters(loss, options.get("inputs")):
            raise ValueError(
                "training_step calls backward() with a gradient of its own, which cannot be weighed under FSDP or "
                "ZeRO. Call it on the scalar (output * gradient).sum()."
            )
        else:
            backward(loss, given, *more, **options)

    def for_accelerator(loss: torch.Tensor, gradient: Any = None, **options: Any) -> None:
        scaled(loss, gradient, **_torch_options(options))

    with patch(accelerator, backward=for_accelerator), patch(torch.autograd, backward=for_torch):
        returned = training_step()
    is_loss = isinstance(returned, torch.Tensor) and returned.numel() == 1
    value = cast(torch.Tensor, returned).detach() if is_loss else _added(losses or torch.zeros(()))
    value = value.clone().requires_grad_()
    if not weights and _has_gradients(plan):
        weights.append(weigh(value.clone()))
    factor = to_sum()
    if whole is not None:
        whole.end_microbatch(weights[0] if weights else None, factor)
    if not weights:
        return None, 0
    for param in () if whole or in_shards else plan.hidden_from_loss:
        if param.grad is not None:
            param.grad = param.grad * (factor.to(param.device) if isinstance(factor, torch.Tensor) else factor)
    return weights[0].of(value), len(losses)


def _has_gradients(plan: StepPlan) -> bool:
    """Those of earlier microbatches are out of sight."""
    return any(param.grad is not None for param in plan.hidden_from_loss)


def _torch_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "scale_wrt_gas"}  # That one is DeepSpeed's.


def _added(losses: Any) -> torch.Tensor:
    return losses if isinstance(losses, torch.Tensor) else functools.reduce(torch.add, losses)

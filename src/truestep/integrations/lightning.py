"""Lightning: a precision plugin with truestep's norm, clip and skip."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("lightning")

import contextlib
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import FSDPPrecision
from lightning.pytorch.strategies.deepspeed import DeepSpeedStrategy
from lightning.pytorch.strategies.xla import XLAStrategy
from torch import nn

from truestep import _kernels
from truestep._compat import assign, framework_names
from truestep._layout.layout import Layout
from truestep._norm.clip import clip_grad_norm_, clip_grad_value_, grad_norm
from truestep._optimizers.lightning import before_optimizer_step, log_unless_taken
from truestep._optimizers.wrappers import GradScalerScale
from truestep._recovery.snapshot import Snapshot
from truestep._recovery.tensors import Writes
from truestep._step.state import Counters
from truestep._torch import aliases, dtensor
from truestep.policies._base import whole_number

__all__ = ["TruestepPrecision"]

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


# FSDPStrategy takes no other kind of plugin, and the other strategies take any.
class TruestepPrecision(FSDPPrecision):
    """Clips by the whole model's norm under any sharding, skips non-finite steps on all ranks, and logs `grad_norm`.

    It takes the place of the Trainer's `precision=`. The loss is weighted as Lightning weighs it; to weigh every
    token alike and to recover from running out of memory, use `Step` under manual optimization.

    Args:
        precision: As for the Trainer.
        scaler: For "16-mixed", a `GradScaler` with settings of your own.
        layout: `layout(model)` returns the `Layout`, where one needs keywords.
        max_skips: More skipped steps than this in a row raise `StepError`.

    >>> import lightning
    >>> from truestep.integrations.lightning import TruestepPrecision
    >>> trainer = lightning.Trainer(plugins=TruestepPrecision("bf16-mixed"), gradient_clip_val=1.0, logger=False)
    >>> trainer.precision
    'bf16-mixed'
    """

    def __init__(
        self,
        precision: Literal["32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"] = "32-true",
        *,
        scaler: torch.amp.GradScaler | None = None,
        layout: Callable[[nn.Module], Layout] = Layout,
        max_skips: int = 50,
    ) -> None:
        framework_names.PRECISION.require(self)
        framework_names.LIGHTNING.check_version()
        if scaler is not None and precision != "16-mixed":
            raise ValueError(f"Only '16-mixed' uses a scaler, not {precision!r}.")
        # For "16-mixed" it would make a scaler for CUDA. Nothing else that it sets tells the two mixed modes apart.
        super().__init__("bf16-mixed" if precision == "16-mixed" else precision)
        framework_names.FSDP_PRECISION.require(self)
        self.precision = precision
        if precision == "16-mixed" and scaler is None:
            scaler = torch.amp.GradScaler("cuda" if torch.cuda.is_available() else "cpu")
        assign(self, scaler=scaler if scaler and scaler.is_enabled() else None)
        self._make_layout, self._max_skips = layout, whole_number(max_skips, "max_skips", 0)
        self._device_type = "cpu"
        self._model: nn.Module | None = None
        self._layout: Layout | None = None
        self._scale, self._counters = 1.0, Counters()
        # From before the first forward of the step under way.
        self._buffers: Snapshot | None = None
        # Since the last backward: the optimizers whose gradients are unscaled, each with its norm once that is known.
        self._norms: dict[int, torch.Tensor | None] = {}

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        module = next(each for each in model.modules() if isinstance(each, LightningModule))
        framework_names.LIGHTNING_MODULE.require(module)
        strategy = module.trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy | XLAStrategy):
            raise ValueError(
                f"{type(strategy).__name__} needs its own precision plugin. Use TruestepPrecision with DDPStrategy, "
                "FSDPStrategy or ModelParallelStrategy."
            )
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise TypeError("LBFGS evaluates the loss itself, so its step cannot be skipped. Remove TruestepPrecision.")
        self._model, self._layout, self._device_type = model, None, strategy.root_device.type
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        self._model = self._layout = self._buffers = (
            None  # A Trainer that spawns its ranks is pickled, and process groups cannot be.
        )

    def convert_module(self, module: nn.Module) -> nn.Module:
        # The inherited cast to float32 would ruin complex, float64 and frozen 16-bit tensors.
        return module if self.precision == "32-true" else super().convert_module(module)

    def train_step_context(self) -> contextlib.AbstractContextManager[Any]:  # type: ignore[override]
        if self._buffers is None and self._model is not None:
            self._buffers = Snapshot(Writes(), [layer for layer in self._model.modules() if layer._buffers], [])
        return super().train_step_context()

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision in _AUTOCAST:
            return torch.autocast(self._device_type, _AUTOCAST[self.precision], cache_enabled=False)
        return super().forward_context()

    def convert_input(self, data: Any) -> Any:
        return super().convert_input(data) if self.precision in ("bf16-true", "16-true") else data

    def pre_backward(self, tensor: torch.Tensor, module: LightningModule) -> torch.Tensor:  # type: ignore[override]
        self._norms.clear()
        # One optimizer's step may change the scale before another has unscaled its gradients.
        self._scale = 1.0 if self.scaler is None else self.scaler.get_scale()
        return super().pre_backward(tensor, module)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        params, layout = self._unscaled(optimizer)
        self._norms[_key(optimizer)] = clip_grad_norm_(params, clip_val, layout=layout)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self._norm(optimizer)  # Clamping would hide an infinity.
        clip_grad_value_(self._unscaled(optimizer)[0], clip_val)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        result = closure()
        self._unscaled(optimizer)
        before_optimizer_step(self, model, optimizer)
        norm = self._norm(optimizer).item()
        self._norms[_key(optimizer)] = None
        optimizers = model.trainer.optimizers
        name = "grad_norm" if len(optimizers) == 1 else f"grad_norm/{optimizers.index(optimizer)}"
        log_unless_taken(model, name, norm)
        if self.scaler is not None:
            GradScalerScale(self.scaler)._update(overflow=not math.isfinite(norm))
        buffers, self._buffers = self._buffers, None
        if buffers is not None and not math.isfinite(norm):
            buffers.restore_buffers()
        self._counters.steps = model.global_step
        reason = None if math.isfinite(norm) else "non-finite gradient"
        self._counters.count_step(reason, self._max_skips, logs=model.trainer.is_global_zero)
        return result if reason else optimizer.step(closure=_only_once(result, optimizer), **kwargs)

    def _unscaled(self, optimizer: Any) -> tuple[list[torch.Tensor], Layout]:
        """The optimizer's parameters, their gradients complete and free of the loss scale. A collective."""
        if self._layout is None:
            assert self._model is not None
            self._layout = self._make_layout(self._model)
        params: list[torch.Tensor] = [param for param in self.main_params(optimizer) if param.requires_grad]
        if not self._norms and self._make_layout is not Layout:
            self._layout.sync_grads()
        if _key(optimizer) not in self._norms:
            self._norms[_key(optimizer)] = None
            if self._scale != 1:
                aliases.separate_if_needed(params)
                _kernels.scale_(_local_grads(params), 1 / self._scale)
        return params, self._layout

    def _norm(self, optimizer: Any) -> torch.Tensor:
        params, layout = self._unscaled(optimizer)
        if (norm := self._norms[_key(optimizer)]) is None:
            norm = self._norms[_key(optimizer)] = grad_norm(params, layout=layout)
        return norm


def _only_once(result: Any, optimizer: Any) -> Callable[[], Any]:
    """The closure for an optimizer, after the real one has run."""
    results = [result]

    def closure() -> Any:
        if not results:
            raise RuntimeError(
                f"{type(optimizer).__name__} evaluates the loss more than once in a step, but TruestepPrecision has "
                "checked and clipped the first gradient only. Remove TruestepPrecision."
            )
        return results.pop()

    return closure


def _key(optimizer: Any) -> int:
    """The same for an optimizer and Lightning's wrapper of it."""
    return id(optimizer.param_groups)


def _local_grads(params: list[torch.Tensor]) -> list[torch.Tensor]:
    return [grad for grad in map(dtensor.local_grad, params) if grad is not None]

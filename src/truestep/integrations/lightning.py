"""Lightning: a precision plugin with truestep's weighing, norm, clip and skip."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("lightning")

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import FSDPPrecision
from lightning.pytorch.strategies.deepspeed import DeepSpeedStrategy
from lightning.pytorch.strategies.xla import XLAStrategy
from torch import nn

from truestep._comm import c10d
from truestep._comm.control import control_of
from truestep._compat import assign, extended_names, extending, framework_names, wrap
from truestep._frameworks import repeats
from truestep._layout.layout import Layout
from truestep._norm.clip import clip_grad_norm_, clip_grad_value_, grad_norm
from truestep._optimizers.lightning import before_optimizer_step, log_unless_taken
from truestep._optimizers.lightning_gradients import Scales, Sums, multiply
from truestep._optimizers.wrappers import GradScalerScale
from truestep._recovery.snapshot import Snapshot
from truestep._recovery.tensors import Writes
from truestep._step.state import Counters
from truestep._torch.dynamo import as_in_caller, eager
from truestep.integrations import _lightning_compiled, _lightning_loss, _loss_graph
from truestep.integrations._lightning_window import Window
from truestep.policies._base import whole_number

__all__ = ["TruestepPrecision"]

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


# FSDPStrategy takes no other kind of plugin, and the other strategies take any.
class TruestepPrecision(FSDPPrecision):
    """Weighs batches by their counts, clips by the whole model's norm, and skips non-finite steps on all ranks.

    It takes the place of the Trainer's `precision=`, and logs `grad_norm`. The count is read from a loss that is made
    of means of cross-entropies or errors, and the batches of any other weigh alike. To recover from running out of
    memory, use `Step` under manual optimization.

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
        extending.require(extended_names.FETCHER)
        _loss_graph.require_names()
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
        self._module: Any = None
        self._sums: Sums | None = None
        self._scales, self._counters = Scales(), Counters()
        # Under automatic optimization: the step under way, and its present batch's reading and real part.
        self._window: Window | None = None
        self._batch = _lightning_loss.Reading(None, 1.0), 1.0
        self._usual_factor = 1.0
        self._repeats, self._watched_epoch = repeats.Repeats(), -1
        # From before the first forward of the step under way.
        self._buffers: Snapshot | None = None
        # Since the last backward: the optimizers whose gradients are complete, each with its norm once that is known.
        self._norms: dict[int, torch.Tensor | None] = {}

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        module = next(each for each in model.modules() if isinstance(each, LightningModule))
        framework_names.LIGHTNING_MODULE.require(module)
        extended_names.TRAINED_MODULE.require(module)
        strategy = module.trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy | XLAStrategy):
            raise ValueError(
                f"{type(strategy).__name__} needs its own precision plugin. Use TruestepPrecision with DDPStrategy, "
                "FSDPStrategy or ModelParallelStrategy."
            )
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise TypeError("LBFGS evaluates the loss itself, so its step cannot be skipped. Remove TruestepPrecision.")
        self._model, self._module, self._device_type = model, module, strategy.root_device.type
        self._sums = Sums(model, self._make_layout)
        self._usual_factor, self._repeats, self._watched_epoch = 1.0, repeats.Repeats(), -1
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        # A Trainer that spawns its ranks is pickled, and process groups cannot be.
        self._model = self._module = self._sums = self._buffers = self._window = None

    def convert_module(self, module: nn.Module) -> nn.Module:
        # The inherited cast to float32 would ruin complex, float64 and frozen 16-bit tensors.
        return module if self.precision == "32-true" else super().convert_module(module)

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        if self._buffers is None and self._model is not None:
            self._buffers = Snapshot(Writes(), [layer for layer in self._model.modules() if layer._buffers], [])
        module = self._module
        watched = wrap(module, training_step=self._training_step) if _weighs(module) else contextlib.nullcontext()
        with watched, super().train_step_context():
            yield

    @eager
    def _training_step(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Here the loss is still the user's own, which the wrappers and Lightning will add their operations to."""
        module = self._module
        rest, part = self._repeats.left_out(batch, module.modules)
        with contextlib.ExitStack() as stack:
            if module.trainer.world_size > 1 and self._watched_epoch != module.current_epoch:
                self._watched_epoch, training_step = module.current_epoch, self._repeats.watched(training_step)
                stack.enter_context(repeats.recording())
            known = stack.enter_context(_lightning_compiled.noting_counts(module))
            # A batch that is all repeats is run all the same, as the other ranks wait for it.
            output = training_step(rest if part else batch, *args)
        if isinstance(loss := output.get("loss") if isinstance(output, Mapping) else output, torch.Tensor):
            self._batch = _lightning_loss.read(loss, known), part
        return output

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision in _AUTOCAST:
            return torch.autocast(self._device_type, _AUTOCAST[self.precision], cache_enabled=False)
        return super().forward_context()

    def convert_input(self, data: Any) -> Any:
        return super().convert_input(data) if self.precision in ("bf16-true", "16-true") else data

    @eager
    def pre_backward(self, tensor: torch.Tensor, module: LightningModule) -> torch.Tensor:  # type: ignore[override]
        assert self._sums is not None
        params = self._all_params(module) if self.scaler is not None or self._sums.is_synced else []
        if self._sums.is_synced and any(param.grad is not None for param in params):
            raise RuntimeError(
                "The clip has summed the gradients that the layout declares partial or tied, and after another "
                "backward they would be summed again. Clip after the last backward."
            )
        self._norms.clear()
        self._scales.before_backward(1.0 if self.scaler is None else self.scaler.get_scale(), params)
        tensor = super().pre_backward(tensor, module)
        if not _weighs(module):
            return tensor
        length = module.trainer.accumulate_grad_batches
        # Lightning clears the gradients at a window's first batch, also after one that was left unfinished.
        if self._window is None or module.trainer.fit_loop.epoch_loop.batch_idx % length == 0:
            self._window = Window(control_of(c10d.world_ranks()), length, self._usual_factor)
        weight = self._window.weigh(*self._batch)
        return tensor if weight == 1 else tensor * weight

    @eager
    def post_backward(self, tensor: torch.Tensor, module: LightningModule) -> torch.Tensor:  # type: ignore[override]
        if not module.trainer.fit_loop._should_accumulate():
            self._end_window(module)
        return super().post_backward(tensor, module)

    def _end_window(self, module: LightningModule) -> None:
        window, self._window = self._window, None
        if window is not None:
            multiply(self._all_params(module), window.end())
            self._usual_factor = window.factor

    def _all_params(self, module: LightningModule) -> list[torch.Tensor]:
        listed = (param for optimizer in module.trainer.optimizers for param in self.main_params(optimizer))
        return list({id(param): param for param in listed}.values())

    @eager
    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        params, layout = self._unscaled(optimizer)
        self._norms[_key(optimizer)] = clip_grad_norm_(params, clip_val, layout=layout)

    @eager
    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self._norm(optimizer)  # Clamping would hide an infinity.
        clip_grad_value_(self._unscaled(optimizer)[0], clip_val)

    @eager
    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        assert self._sums is not None
        result = as_in_caller(closure)()
        self._end_window(model)  # Its last batch may have had no loss.
        self._unscaled(optimizer)
        before_optimizer_step(self, model, optimizer)
        norm = self._norm(optimizer).item()
        self._norms[_key(optimizer)], self._sums.is_synced = None, False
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
        assert self._sums is not None
        params: list[torch.Tensor] = [param for param in self.main_params(optimizer) if param.requires_grad]
        if not self._norms:
            self._sums.sync(params)
        if _key(optimizer) not in self._norms:
            self._norms[_key(optimizer)] = None
            self._sums.average_the_rest(params)
            self._scales.unscale(params)
        return params, self._sums.layout(params)

    def _norm(self, optimizer: Any) -> torch.Tensor:
        params, layout = self._unscaled(optimizer)
        if (norm := self._norms[_key(optimizer)]) is None:
            norm = self._norms[_key(optimizer)] = grad_norm(params, layout=layout)
        return norm


def _weighs(module: LightningModule | None) -> bool:
    """Under manual optimization the weights are the user's, and one batch in a step needs none."""
    if module is None or not module.automatic_optimization:
        return False
    return module.trainer.accumulate_grad_batches > 1 or module.trainer.world_size > 1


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

"""Lightning's optimizer wrapper, which `self.optimizers()` returns under manual optimization."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from truestep._compat import extended_names, extending, framework_names, patch, torch_names
from truestep._optimizers.frameworks import OptimizerWrapper, comes_from


def find(optimizer: object) -> OptimizerWrapper | None:
    if comes_from("pytorch_lightning", optimizer):
        # Taken for a plain optimizer, it would run the precision plugin's unscaling and step on finished gradients.
        raise TypeError(
            "Step does not know the optimizer wrapper of the pytorch_lightning package. Install lightning, and import "
            "lightning.pytorch in its place."
        )
    if not comes_from("lightning.pytorch", optimizer):
        return None
    from lightning.pytorch.core.optimizer import LightningOptimizer

    return Lightning(optimizer) if isinstance(optimizer, LightningOptimizer) else None


def before_optimizer_step(plugin: Any, module: Any, optimizer: Any) -> None:
    """Run the `on_before_optimizer_step` hooks and, under automatic optimization, the module's clipping."""
    plugin._after_closure(module, optimizer)


def log_unless_taken(module: Any, name: str, value: float) -> None:
    """Log a step's figure, unless the module logs one of that name itself."""
    # Lightning refuses a name that one hook logs in two ways, and a manual step runs inside `training_step`.
    hook = "optimizer_step"
    if not any(each.meta.name == name and each.meta.fx != hook for each in module.trainer._results.values()):
        with patch(module, _current_fx_name=hook):
            module.log(name, value, on_step=True, on_epoch=False, batch_size=1)


class Lightning(OptimizerWrapper):
    def __init__(self, wrapper: Any) -> None:
        from lightning.pytorch import plugins, strategies
        from lightning.pytorch.strategies.xla import XLAStrategy

        framework_names.LIGHTNING_OPTIMIZER.require(wrapper)
        self._wrapper, self._strategy = wrapper, wrapper._strategy
        plugin = self._strategy.precision_plugin
        framework_names.PRECISION.require(plugin)
        if isinstance(plugin, plugins.MixedPrecision):
            framework_names.MIXED_PRECISION.require(plugin)
        extending.require(extended_names.CHECKPOINT_CONNECTOR, extended_names.FETCHER)
        framework_names.LIGHTNING.check_version()
        self.optimizer, self.scaler = wrapper.optimizer, getattr(plugin, "scaler", None)
        if self.scaler is not None:
            torch_names.GRAD_SCALER.require(self.scaler)
        if self._strategy.lightning_module.automatic_optimization:
            raise ValueError("Step steps the optimizer, and Lightning would again. Set automatic_optimization = False.")
        if isinstance(self._strategy, strategies.FSDPStrategy | strategies.DeepSpeedStrategy | XLAStrategy):
            raise ValueError(
                f"Step cannot run its own backwards inside a training_step of {self._strategy.__class__.__name__}. Use "
                "DDPStrategy, or ModelParallelStrategy with fully_shard."
            )

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        plugin, module = self._strategy.precision_plugin, self._strategy.lightning_module
        assert self.optimizer is not None
        with self.optimizer.register_step_pre_hook(lambda inner, *_: before_optimizer_step(plugin, module, inner)):
            yield

    def finished(self, *, applied: bool) -> None:
        # These count trainer.global_step, on which max_steps and checkpoints depend. Lightning counts skips too.
        self._wrapper._on_before_step()
        self._wrapper._on_after_step()

"""Accelerate's optimizer wrapper. Its DDP, FSDP and autocast are torch's own, and need nothing."""

from __future__ import annotations

import sys
from typing import Any

from truestep._optimizers.frameworks import OptimizerWrapper, require_known


def find(optimizer: object) -> OptimizerWrapper | None:
    module = sys.modules.get("accelerate.optimizer")
    if module is None or not isinstance(optimizer, module.AcceleratedOptimizer):
        return None
    wrapper: Any = optimizer
    require_known("accelerate", wrapper, ["_is_overflow", "gradient_state", "scaler"])
    kind = wrapper.accelerator_state.distributed_type.value
    if kind in ("XLA", "MEGATRON_LM"):
        raise ValueError(f"Step cannot tell how Accelerate reduces gradients under {kind}. Use DDP or FSDP.")
    inner = wrapper.optimizer
    while isinstance(inner, module.AcceleratedOptimizer):
        inner = inner.optimizer
    return Accelerate(wrapper, None if kind == "DEEPSPEED" else inner)


class Accelerate(OptimizerWrapper):
    def __init__(self, wrapper: Any, optimizer: Any) -> None:
        self._wrapper, self.optimizer, self.scaler = wrapper, optimizer, wrapper.scaler

    def check(self, *, counted: bool) -> None:
        state = self._wrapper.gradient_state
        if not state.sync_gradients:
            raise ValueError(
                "Step was called in the middle of accelerator.accumulate(), but it updates the weights at every call. "
                "Give it the whole batch, which it splits itself, and remove accumulate()."
            )
        if counted and state.num_steps != 1:
            raise ValueError(
                f"accelerator.backward() divides by gradient_accumulation_steps={state.num_steps}, and apply(count) "
                "would divide again. Leave that setting at 1, and call apply() after the last backward."
            )

    def finished(self, *, applied: bool) -> None:
        # A prepared scheduler stands still after a skipped step, and any scheduler warns if it has seen no step.
        self._wrapper._is_overflow = not applied
        self._wrapper._opt_called = True
        if self.optimizer is None:  # DeepSpeed's wrapper asks what it wraps.
            self._wrapper.__has_overflow__, self._wrapper.optimizer.overflow = True, not applied

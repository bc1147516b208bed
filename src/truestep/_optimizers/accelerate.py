"""Accelerate's optimizer wrapper. Its DDP, FSDP and autocast are torch's own, and need nothing."""

from __future__ import annotations

from typing import Any

from truestep._compat import assign, extended_names, extending, framework_names, torch_names
from truestep._frameworks.accelerate import unwrapped
from truestep._optimizers.frameworks import OptimizerWrapper, comes_from


def find(wrapper: Any) -> OptimizerWrapper | None:
    if not comes_from("accelerate", wrapper):
        return None
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

    if not isinstance(wrapper, AcceleratedOptimizer):
        return None
    framework_names.ACCELERATED_OPTIMIZER.require(wrapper)
    extending.require(extended_names.ACCELERATOR, extended_names.SHARDED_LOADER, extended_names.DISPATCHING_LOADER)
    framework_names.ACCELERATE.check_version()
    if wrapper.scaler is not None:
        torch_names.GRAD_SCALER.require(wrapper.scaler)
    kind = wrapper.accelerator_state.distributed_type.value
    if kind in ("XLA", "MEGATRON_LM"):
        raise ValueError(f"Step cannot tell how Accelerate reduces gradients under {kind}. Use DDP or FSDP.")
    if kind == "DEEPSPEED":
        framework_names.ACCELERATED_DEEPSPEED.require(wrapper)
        return Accelerate(wrapper, None)
    return Accelerate(wrapper, unwrapped(wrapper))


class Accelerate(OptimizerWrapper):
    def __init__(self, wrapper: Any, optimizer: Any) -> None:
        self._wrapper, self.optimizer, self.scaler = wrapper, optimizer, wrapper.scaler

    def accumulation_steps(self) -> int:
        return int(self._wrapper.gradient_state.num_steps)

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
        assign(self._wrapper, _is_overflow=not applied, _opt_called=True)
        if self.optimizer is None:  # DeepSpeed's wrapper asks what it wraps.
            assign(self._wrapper, __has_overflow__=True)
            assign(self._wrapper.optimizer, overflow=not applied)

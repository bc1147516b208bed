"""Recognising DeepSpeed's engines and parameters, and refusing what cannot be exact. DeepSpeed is never imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from truestep._compat import deepspeed_names, extended_names, extending
from truestep._engines.base import Engine
from truestep._engines.deepspeed.zero0 import Zero0
from truestep._engines.deepspeed.zero3 import Zero3
from truestep._engines.deepspeed.zero12 import Zero1InBf16, Zero12
from truestep._errors import LayoutError

_KINDS: dict[str, type[Zero0]] = {
    "DeepSpeedZeroOptimizer": Zero12,
    "BF16_Optimizer": Zero1InBf16,
    "DeepSpeedZeroOptimizer_Stage3": Zero3,
    "DeepSpeedZeRoOffload": Zero3,
}


def is_loaded() -> bool:
    return hasattr(sys.modules.get("deepspeed"), "initialize")


def is_engine(module: nn.Module) -> bool:
    return is_loaded() and isinstance(module, sys.modules["deepspeed"].DeepSpeedEngine)


def whole_shape(param: torch.Tensor) -> torch.Size:
    """At ZeRO 3 the parameter itself is empty between uses."""
    shape: torch.Size = getattr(param, "ds_shape", param.shape)
    return shape


def refuse_kept_elsewhere(params: Iterable[torch.Tensor]) -> None:
    """For parameters that came without their engine. Where ZeRO keeps the gradient, `param.grad` says nothing."""
    if not is_loaded():
        return
    if sys.modules["deepspeed"].comm.is_initialized():  # Transformers imports DeepSpeed wherever it is installed.
        for owner in deepspeed_names.PARAMETER_MARKS:
            owner.require()
    if any(hasattr(param, "_hp_mapping") or hasattr(param, "ds_id") for param in params):
        raise LayoutError(
            "DeepSpeed keeps the gradients of these parameters in its own partitions. Pass the engine that "
            "deepspeed.initialize() returned, not its module or its parameters."
        )


def find(modules: Iterable[nn.Module]) -> list[Engine]:
    engines = [module for module in modules if is_engine(module)] if is_loaded() else []
    for engine in engines:
        _require_names(engine)
    return list(map(adapt, engines))


def _require_names(engine: Any) -> None:
    deepspeed_names.DEEPSPEED.check_version()
    deepspeed_names.ENGINE.require(engine)
    extending.require(extended_names.ENGINE)
    for owner in deepspeed_names.CLASSES:
        owner.require()
    wrapper = engine.optimizer
    for owner in (owner for owner in deepspeed_names.WRAPPERS if owner.label == type(wrapper).__name__):
        owner.require(wrapper)
        if owner.label in _KINDS:
            deepspeed_names.HOOK_STATE.require(wrapper._backward_hook_state)
    if _KINDS.get(type(wrapper).__name__) is Zero3:
        deepspeed_names.COORDINATOR.require(getattr(wrapper, "parameter_offload", wrapper).get_param_coordinator())
        deepspeed_names.HOOKED_MODULE.require(engine.module)
        for owner in (deepspeed_names.LEAF_MODULE, *deepspeed_names.PARAMETER_MARKS):
            owner.require()


def adapt(engine: Any) -> Zero0:
    if found := [what for what, present in _unsupported(engine).items() if present]:
        raise ValueError(f"truestep cannot give the one-process gradient under DeepSpeed with {found[0]}")
    stage, wrapper = engine.zero_optimization_stage(), type(engine.optimizer).__name__
    if stage == 0 or (stage < 3 and not Zero0(engine).has_optimizer):
        return Zero0(engine)
    if wrapper not in _KINDS:
        raise ValueError(f"truestep does not know where DeepSpeed's {wrapper} keeps its gradients. Use plain ZeRO.")
    return _KINDS[wrapper](engine)


def _unsupported(engine: Any) -> dict[str, object]:
    """Each with what to do instead."""
    if engine.pipeline_parallelism:
        return {"its PipelineEngine. Use truestep.Pipeline.": True}
    zero = engine._config.zero_config
    optimizer = type(engine.basic_optimizer).__name__
    offloads = [getattr(zero, f"offload_{what}") for what in ("optimizer", "param")]
    return {
        "MoE layers. Use Layout(sharded=) with DDP or FSDP2.": engine.has_moe_layers,
        "tensor or sequence parallelism (mpu, autotp, Ulysses). Use torch's, with FSDP2.": (
            engine.mp_world_size > 1 or engine.sequence_parallel_size > 1 or engine.autotp_size() > 1
        ),
        "its hybrid engine. Disable hybrid_engine.": type(engine).__name__ == "DeepSpeedHybridEngine",
        "DeepCompile. Disable compile.deepcompile.": engine.is_deepcompile_enabled(),
        "ZenFlow. Remove zenflow.": engine.zenflow,
        "offload_optimizer or offload_param. Remove them, or use FSDP2 with CPUOffloadPolicy.": any(
            offload is not None and offload.device != "none" for offload in offloads
        ),
        "ZeRO++. Remove zero_hpz_partition_size and the zero_quantized settings.": (
            zero.zero_hpz_partition_size > 1 or zero.zero_quantized_weights or zero.zero_quantized_gradients
        ),
        f"{optimizer}, which communicates by itself. Use AdamW.": re.match("Onebit|ZeroOne", optimizer),
        "its own Muon. Use torch.optim.Muon at ZeRO 0.": optimizer == "MuonWithAuxAdam",
        "the legacy fused LAMB or Adam. Pass a torch optimizer.": any(
            vars(engine.optimizer or engine).get(name) for name in ("fused_lamb_legacy", "fused_adam_legacy")
        ),
    }

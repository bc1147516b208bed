"""The private names of DeepSpeed."""

import functools

from truestep._compat.names import Library, Owner, names

DEEPSPEED = Library("deepspeed", "0.20.4", tested_from="0.20.3", oldest=(0, 20))
_owner = functools.partial(Owner, DEEPSPEED)
_RUNTIME = "deepspeed.runtime"

ENGINE = _owner(
    f"{_RUNTIME}.engine:DeepSpeedEngine",
    names("patch", "_running_engine_backward _manual_backward_expected enable_backward_allreduce inside_no_sync_ctxt"),
    names("patch", "gradient_accumulation_steps is_gradient_accumulation_boundary managed_gradient_accumulation"),
    names("patch", "optimizer gradient_clipping torch_autocast_z0_gradscaler _start_timers _stop_timers"),
    names("write", "losses micro_steps _take_model_step"),
    # The engine looks for these on its optimizer.
    names("create", "overflow", "sometimes"),
    names("override", "_global_grad_norm", "sometimes"),
)
# The classes that are told by their names, and whose renaming would not be refused as an unknown kind.
CLASSES = (
    _owner(f"{_RUNTIME}.utils", names("match", "DummyOptim", "sometimes")),
    _owner(f"{_RUNTIME}.hybrid_engine", names("match", "DeepSpeedHybridEngine", "sometimes")),
    _owner(f"{_RUNTIME}.zero.muon.muon_optimizer", names("match", "MuonWithAuxAdam", "sometimes")),
    _owner(f"{_RUNTIME}.fp16.fused_optimizer", names("match", "FP16_Optimizer", "sometimes")),
    _owner(f"{_RUNTIME}.fp16.unfused_optimizer", names("match", "FP16_UnfusedOptimizer", "sometimes")),
)
# By these, parameters that come without their engine are known to be ZeRO's.
PARAMETER_MARKS = (
    _owner("deepspeed.utils.mixed_precision_linkage", names("read", "_hp_mapping", "sometimes")),
    _owner(f"{_RUNTIME}.zero.partition_parameters", names("read", "ds_id ds_shape", "sometimes")),
)

_WRAPPER = names("read", "optimizer") + names("write", "overflow") + names("patch", "clip_grad")
_PARTITIONED = _WRAPPER + names("patch", "is_gradient_accumulation_boundary")
_ZERO = _PARTITIONED + names("patch", "torch_autocast_gradscaler unscale_and_clip_grads _update_scale")

# The optimizers that an engine wraps around the user's.
WRAPPERS = (
    _owner(
        f"{_RUNTIME}.fp16.fused_optimizer:FP16_Optimizer", _WRAPPER, names("read", "fp32_groups_flat fused_adam_legacy")
    ),
    _owner(
        f"{_RUNTIME}.fp16.unfused_optimizer:FP16_UnfusedOptimizer",
        _WRAPPER,
        names("read", "fp32_groups fused_lamb_legacy"),
    ),
    _owner(f"{_RUNTIME}.bf16_optimizer:BF16_Optimizer", _PARTITIONED),
    _owner(
        f"{_RUNTIME}.zero.stage_1_and_2:DeepSpeedZeroOptimizer",
        _ZERO,
        names("patch", "process_gradients check_grad_overflow compute_grad_norm"),
    ),
    _owner(
        f"{_RUNTIME}.zero.stage3:DeepSpeedZeroOptimizer_Stage3",
        _ZERO,
        names("patch", "reduce_ready_partitions_and_remove_grads check_overflow _fill_missing_grad_partitions"),
        names("patch", "_get_norm_groups zero_grad"),
        names("read", "parameter_offload"),
    ),
)
HOOK_STATE = _owner(
    f"{_RUNTIME}.base_optimizer:BackwardHookStateManager",
    names("write", "backward_active_depth remaining_grad_acc_hooks"),
)

# ZeRO 3

COORDINATOR = _owner(
    f"{_RUNTIME}.zero.partitioned_param_coordinator:PartitionedParameterCoordinator",
    names("patch", "fetch_sub_module _PartitionedParameterCoordinator__all_gather_params"),
)
HOOKED_MODULE = _owner(
    f"{_RUNTIME}.zero.parameter_offload",
    names("read", "ds_recompute_parameters"),
    names("create", "ds_grads_remaining applied_pre_backward_ref_cnt", "sometimes"),
    names("write", "_in_forward", "sometimes"),
)
LEAF_MODULE = _owner("deepspeed.utils.z3_leaf_module", names("read", "_z3_leaf", "sometimes"))

"""The private names of torch. A name that only some users need has an owner of its own, so that no other is refused."""

import functools

from truestep._compat.names import Library, Owner, names

TORCH = Library("torch", "2.13")
_owner = functools.partial(Owner, TORCH)

# c10d

# An operation that was not intercepted could not be answered after a failure.
C10D_OPS = _owner(
    "torch.ops.c10d",
    names("override", "send recv_ barrier broadcast_ gather_ scatter_ alltoall_ alltoall_base_"),
    names("override", "_allgather_base_ allgather_ allgather_coalesced_ allgather_into_tensor_coalesced_"),
    names("override", "allreduce_ allreduce_coalesced_ reduce_"),
    names("override", "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"),
    names("override", "gather_into_tensor_", since=(2, 14)),
)
GLOO_BACKEND = _owner("torch._C._distributed_c10d:ProcessGroupGloo", names("read", "options"))
GLOO_OPTIONS = _owner("torch._C._distributed_c10d:ProcessGroupGloo._Options", names("write", "_devices _threads"))
PROCESS_GROUP = _owner("torch._C._distributed_c10d:ProcessGroup", names("write", "_start_coalescing"))
BACKEND_OPTIONS = _owner("torch._C._distributed_c10d:Backend.Options", names("read", "_timeout"))
# Around every backend under TORCH_DISTRIBUTED_DEBUG=DETAIL.
DEBUG_BACKEND = _owner("torch._C._distributed_c10d:_ProcessGroupWrapper", names("read", "wrapped_pg"))

# DDP

DDP = _owner(
    "torch.nn.parallel.distributed:DistributedDataParallel",
    names("patch", "require_backward_grad_sync require_forward_param_sync"),
    names("write", "_has_rebuilt_buckets _active_ddp_module _pre_forward"),
    names("create", "_static_graph_delay_allreduce_enqueued", "sometimes"),
)
REPLICATE = _owner("torch.distributed._composable.replicate:_ReplicateState", names("patch", "_no_sync"))
DDP_HOOKS = _owner(
    "torch.distributed.algorithms.ddp_comm_hooks.default_hooks",
    names("match", "fp16_compress_hook fp16_compress_wrapper", "sometimes"),
)
DDP_MARKS = (
    _owner(
        "torch.distributed.optim.apply_optimizer_in_backward", names("read", "_in_backward_optimizers", "sometimes")
    ),
    _owner("torch.distributed.tensor.parallel.ddp", names("read", "_st_info", "sometimes")),
)

# FSDP1

_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"
_FLAT = "torch.distributed.fsdp._flat_param:FlatParameter"
_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"

# These three also serve a Layout without a Step.
FSDP1_MODULE = _owner(_FSDP1, names("write", "training_state"))
FSDP1_GROUPS = _owner("torch.distributed.fsdp._init_utils", names("read", "_inter_node_pg", "sometimes"))
FSDP1_BUFFERS = _owner(
    _FLAT,
    names("read", "_local_shard", "lazy"),
    names("read", "_full_param_padded _full_prec_full_param_padded _mp_shard", "sometimes"),
)
FSDP1_STATE = _owner(_FSDP1, names("patch", "_sync_gradients"))
FSDP1_HANDLE = _owner(
    _HANDLE,
    names("patch", "_use_unsharded_views _use_unsharded_flat_param _writeback_orig_params _reset_is_grad_none"),
    names("patch", "prepare_gradient_for_backward prepare_gradient_for_optim unshard reshard"),
    names("write", "_training_state _needs_pre_backward_unshard _prefetched"),
    names("write", "_pre_forward_order_index _post_forward_index"),
)
FSDP1_FLAT = _owner(_FLAT, names("write", "_post_backward_called"), names("read", "_saved_grad_shard", "sometimes"))
FSDP1_ORDER = _owner(
    "torch.distributed.fsdp._exec_order_utils:_ExecOrderData",
    names("write", "_iter current_order_index"),
    names("patch", "record_pre_forward"),
)
FSDP1_RUNTIME = _owner(
    _RUNTIME,
    names("create", "_post_backward_callback_queued _ran_pre_backward_hook", "sometimes"),
    names("read", "_post_backward_hook_state", "sometimes"),
)
FSDP1_STATE_DTYPES = _owner(_FSDP1, names("patch", "_comm_hook _comm_hook_state"))
FSDP1_HANDLE_DTYPES = _owner(
    _HANDLE, names("patch", "_use_sharded_grad_views _use_unsharded_grad_views"), names("write", "_get_unflat_views")
)

# FSDP2

_FSDP2 = "torch.distributed.fsdp._fully_shard"
_GROUP = f"{_FSDP2}._fsdp_param_group:FSDPParamGroup"

# These two also serve a Layout without a Step.
FSDP2_GROUPS = _owner(f"{_FSDP2}._fsdp_state:FSDPState", names("read", "_fsdp_param_groups", since=(2, 12)))
FSDP2_MESH = _owner(_GROUP, names("patch", "mesh_info"))
FSDP2_STATE = _owner(f"{_FSDP2}._fsdp_state:FSDPState", names("write", "_training_state"))
FSDP2_STATE_CONTEXT = _owner(
    f"{_FSDP2}._fsdp_state:FSDPStateContext",
    names("patch", "is_last_backward"),
    names("write", "iter_forward_root post_backward_final_callback_queued"),
)
FSDP2_COMM_CONTEXT = _owner(
    f"{_FSDP2}._fsdp_param_group:FSDPCommContext",
    names("match", "all_gather_copy_in_stream all_gather_stream reduce_scatter_stream all_reduce_stream", "lazy"),
    names("write", "all_gather_state", "lazy"),
    names("write", "reduce_scatter_state", "lazy", before=(2, 12)),
    names("read", "post_forward_order", "lazy"),
    names("read", "reduce_scatter_states", "lazy", since=(2, 12)),
    names("read", "_last_post_reduce_events", "lazy", since=(2, 13)),
)
FSDP2_GROUP = _owner(
    _GROUP,
    names("patch", "reduce_grads all_reduce_grads reshard_after_backward gradient_divide_factor"),
    names("patch", "pre_forward post_forward post_backward unshard"),
    names("write", "_training_state _partial_reduce_output _all_gather_result _all_reduce_state"),
    names("write", "_post_reduce_event _reshard_after_forward_event"),
)
FSDP2_PARAM = _owner(
    f"{_FSDP2}._fsdp_param:FSDPParam",
    names("write", "unsharded_accumulated_grad"),
    names("read", "_unsharded_param", "lazy"),
)
FSDP2_GROUP_DTYPES = _owner(
    _GROUP,
    names("patch", "wait_for_unshard _reduce_scatter_comm force_sum_reduction_for_comms"),
    names("patch", "_orig_dtype _reduce_dtype", "lazy"),
)

# DTensor and torch.compile

STRIDED_SHARD = _owner("torch.distributed.tensor.placement_types:_StridedShard", names("read", "dim"))
COMPILED_MODULE = _owner("torch._dynamo.eval_frame:OptimizedModule", names("match", "_orig_mod"))
COMPILED_IN_PLACE = _owner("torch.nn.modules.module:Module", names("read", "_compiled_call_impl", "hint"))
COMPILED_FUNCTION = _owner("torch._dynamo.eval_frame", names("read", "get_compiler_config", "hint"))
CONFIG_ENTRY = _owner("torch.utils._config_module:_ConfigEntry", names("write", "default", "hint"))

# Pipelining

_SCHEDULES = "torch.distributed.pipelining.schedules"

SINGLE_SCHEDULE = _owner(f"{_SCHEDULES}:PipelineScheduleSingle", names("write", "_initialize_stage"))
MULTI_SCHEDULE = _owner(
    f"{_SCHEDULES}:PipelineScheduleMulti",
    names("write", "_initialize_stages"),
    # The schedule sets it on each stage, which finds its neighbours by it.
    names("override", "stage_index_to_group_rank", "sometimes"),
)

# Optimizers

OPTIMIZER = _owner("torch.optim.optimizer:Optimizer", names("read", "_optimizer_step_pre_hooks", "sometimes"))
# The divisor of the gradients in a fused step. If it were ignored, so would be the clip and the count.
FUSED_OPTIMIZERS = {
    kind: _owner(f"torch.optim.{kind.lower()}:{kind}", names("create", "grad_scale", "sometimes"))
    for kind in ("Adam", "SGD", "Adagrad")
}
FUSED_OPTIMIZERS["AdamW"] = FUSED_OPTIMIZERS["Adam"]
SCHEDULER_MARKS = _owner(
    "torch.optim.lr_scheduler", names("read", "_wrapped_by_lr_sched", "hint"), names("create", "_opt_called", "hint")
)
GRAD_SCALER = _owner("torch.amp.grad_scaler:GradScaler", names("patch", "scale"))

# Autograd

# `Tensor.backward` looks it up at each call.
AUTOGRAD = _owner("torch.autograd", names("patch", "backward"))
# If either were ignored, a first step would not be compiled, or would refuse flex attention.
DISPATCH_MODE = _owner(
    "torch.utils._python_dispatch:TorchDispatchMode",
    names("override", "ignore_compile_internals supports_higher_order_operators"),
)
LEAF_NODE = _owner("torch._C._functions:AccumulateGrad", names("read", "variable"))
# It stands for all nodes, whose saved tensors are found by this prefix.
SAVING_NODE = _owner("torch._C._functions:SinBackward0", names("match", "_raw_saved_self"))
SAVED_TENSOR = _owner("torch._C._autograd:SavedTensor", names("read", "unpack_hook"))
# Their nodes are named after them.
INDIVISIBLE_FUNCTIONS = (
    _owner("torch.utils.checkpoint", names("match", "CheckpointFunction", "sometimes")),
    _owner("torch._functorch._aot_autograd.runtime_wrappers", names("match", "CompiledFunction", "sometimes")),
)
LOSS_NODES = _owner(
    "torch._C._functions", names("match", "NllLossBackward0 NllLoss2DBackward0 DivBackward0 MeanBackward0 SumBackward0")
)

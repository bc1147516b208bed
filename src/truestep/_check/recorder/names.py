"""Other libraries' names that the recorder reads with a default, compares as text or wraps.

A rename would pass for "does not apply" and give a wrong recording, so each is looked for before the first step.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from .errors import refuse

_DDP_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
# By module: the path of a class or function that must go by that name, and the names that its code must use.
DECLARED = {
    "torch.amp": {"GradScaler.step": "found_inf grad_scale"},
    "torch.nn": {"DataParallel.__init__": "module"},
    "torch.nn.parallel": {"DistributedDataParallel.__init__": "module _comm_hooks"},
    "torch.distributed.fsdp._fully_shard._fsdp_param": {"FSDPParam.init_unsharded_param": "_unsharded_param"},
    "torch.nn.utils.clip_grad": {"clip_grad_norm_": "", "_clip_grads_with_norm_": "max_norm total_norm"},
    "torch._dynamo": {"OptimizedModule": ""},
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": {"ActivationWrapper": ""},
    "torch.distributed.checkpoint.state_dict": {"_init_optim_state": ""},
    "torch.distributed.fsdp": {"FSDPModule": "", "FullyShardedDataParallel.clip_grad_norm_": "max_norm total_norm"},
    "torch.distributed.optim": {"ZeroRedundancyOptimizer._init_local_optimizer": "optim"},
    _DDP_HOOKS: {
        **{f"{dtype}_compress_hook": "" for dtype in ("fp16", "bf16")},
        **{f"{dtype}_compress_wrapper": f"{dtype}_compress_wrapper_hook" for dtype in ("fp16", "bf16")},
    },
    "deepspeed": {"DeepSpeedEngine": "", "DeepSpeedOptimizer": ""},
    "deepspeed.runtime.utils": {"clip_grad_norm_": "max_norm total_norm"},
    "deepspeed.runtime.zero.partition_parameters": {"Init._convert_to_deepspeed_param": "ds_tensor"},
    "lightning.fabric.wrappers": {"_FabricModule": ""},
    "lightning_fabric.wrappers": {"_FabricModule": ""},
    "truestep._step.step": {"Step._train": "", "Run.start_attempt": ""},
    "truestep._norm.clip": {"clip_grad_norm_": "max_norm _kernels scale_"},
}


def check() -> None:
    """Of the modules that the script has imported."""
    for module, paths in DECLARED.items():
        for path, used in paths.items() if sys.modules.get(module) else ():
            library, owner = module.partition(".")[0], sys.modules[module]
            for name in path.split("."):
                if getattr(found := getattr(owner, name, None), "__name__", None) != name:
                    refuse(owner, name, library)
                owner = found  # type: ignore[assignment]
            for name in used.split():
                if name not in _names_in(inspect.unwrap(owner)):  # type: ignore[arg-type]
                    refuse(owner, name, library)


def _names_in(function: Any) -> set[str]:
    blocks = list(_blocks(function.__code__))
    return {name for block in blocks for name in (*block.co_names, *block.co_varnames, *block.co_cellvars)}


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)

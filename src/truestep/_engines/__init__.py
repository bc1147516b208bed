"""The parallel wrappers, each in a file or folder. The rest of truestep uses this file and `base`, and names none."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import _CHECKPOINT_WRAPPED_MODULE
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.parallel import DistributedDataParallel

from truestep._comm import c10d
from truestep._compat import torch_names
from truestep._engines import ddp, deepspeed, fsdp1, fsdp2
from truestep._engines.base import Engine, OptimizerEngine, optimizer_engines
from truestep._engines.deepspeed import refuse_kept_elsewhere, whole_shape
from truestep._engines.fsdp1 import is_flattened
from truestep._engines.pipeline import Pipeline
from truestep._engines.pipeline.stage import Job
from truestep._engines.unlisted import Unlisted
from truestep._errors import LayoutError

__all__ = [
    "Job",
    "Pipeline",
    "Unlisted",
    "find_engines",
    "is_flattened",
    "is_wrapper",
    "optimizer_engines_in",
    "refuse_kept_elsewhere",
    "refuse_without_wrapper",
    "unwrapped_parameters",
    "whole_shape",
]

# The attributes under which FSDP1, activation checkpointing and torch.compile keep the module that they wrap.
_WRAPPED = (FSDP_WRAPPED_MODULE, _CHECKPOINT_WRAPPED_MODULE, "_orig_mod")


def find_engines(model: nn.Module) -> list[Engine]:
    """The wrappers in a module. Where two claim a parameter, the later one manages it."""
    paths = {module: path for path, module in model.named_modules()}
    modules = list(paths)
    if dynamo := sys.modules.get("torch._dynamo"):
        torch_names.COMPILED_MODULE.require(*(each for each in modules if isinstance(each, dynamo.OptimizedModule)))
    if not c10d.is_running():
        return []
    engines = [engine for module in modules for engine in ddp.find(module)]
    return engines + fsdp1.find(paths) + fsdp2.find(paths) + deepspeed.find(modules)


def optimizer_engines_in(given: Iterable[object]) -> list[OptimizerEngine] | None:
    """The engines in the modules among `given` that keep the gradients themselves. None if there are none."""
    if not deepspeed.is_loaded():
        return None
    modules = (inner for module in given if isinstance(module, nn.Module) for inner in module.modules())
    # This runs at every clip, on each rank alone. The names are checked as the layout is worked out.
    engines = [deepspeed.adapt(module) for module in modules if deepspeed.is_engine(module)]
    return optimizer_engines(engines) if engines else None


def refuse_without_wrapper(name: str, param: torch.Tensor) -> None:
    """For a parameter that no engine has claimed, and whose own tensor may not say what it is a piece of."""
    refuse_kept_elsewhere([param])
    if fsdp1.is_piece(param):
        raise LayoutError(
            f"'{name}' belongs to FSDP1, whose tensors do not say how they are sharded. Pass the wrapped module "
            "instead of its parameters, or layout=Layout(model)."
        )


def is_wrapper(module: nn.Module) -> bool:
    """Whether its attributes are an engine's, and not the model's."""
    return isinstance(module, DistributedDataParallel | FullyShardedDataParallel) or deepspeed.is_engine(module)


def unwrapped_parameters(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Parameter]]:
    """Every parameter under each name that it has in the model without its wrappers."""
    found = [(prefix + name, param) for name, param in module._parameters.items() if param is not None]
    for name, child in module._modules.items():
        if child is not None:
            wraps = name in _WRAPPED or (name == "module" and is_wrapper(module))
            found += unwrapped_parameters(child, prefix if wraps else f"{prefix}{name}.")
    return found

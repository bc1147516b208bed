"""One file for each parallel engine. Private attributes of other libraries are touched in this package alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from truestep._engines import c10d, ddp, deepspeed, fsdp1, fsdp2
from truestep._engines.base import Engine

# The attributes under which FSDP1, activation checkpointing and torch.compile keep the module that they wrap.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def find_engines(model: nn.Module) -> list[Engine]:
    """The wrappers in a module. Where two claim a parameter, the later one manages it."""
    if not c10d.is_running():
        return []
    modules = list(model.modules())
    engines = [engine for module in modules for engine in ddp.find(module)]
    return engines + fsdp1.find(modules) + fsdp2.find(modules) + deepspeed.find(modules)


def reset_unlisted(models: Sequence[nn.Module]) -> None:
    """After a failed attempt, reset the wrappers outside `models` that can be found."""
    fsdp2.reset_others(module for model in models for module in model.modules())


def unwrapped_parameters(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Parameter]]:
    """Every parameter under each name that it has in the model without its wrappers."""
    found = [(prefix + name, param) for name, param in module._parameters.items() if param is not None]
    for name, child in module._modules.items():
        if child is not None:
            is_wrapper = isinstance(module, DistributedDataParallel) or deepspeed.is_engine(module)
            wraps = name in _WRAPPED or (name == "module" and is_wrapper)
            found += unwrapped_parameters(child, prefix if wraps else f"{prefix}{name}.")
    return found


def module_buffers(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, dict[str, torch.Tensor | None]]]:
    """Each module with the live dict of its own buffers."""
    return [(module, module._buffers) for module in modules]

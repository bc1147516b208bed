"""The `grad_dtype` of a parameter that a wrapper has replaced with one of its own.

`fully_shard`, FSDP1 and tensor parallel drop the old parameter and its setting before any Step exists. So importing
truestep makes them leave a note on the module. Nothing but a Step reads it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

_NOTES = "_truestep_grad_dtypes"


def watch(grad_dtype_of: Callable[[torch.Tensor], torch.dtype | None]) -> None:
    def note(module: nn.Module, name: str) -> None:
        old = module._parameters.get(name)
        if old is not None and (dtype := grad_dtype_of(old)) != old.dtype:
            vars(module)[_NOTES] = vars(module).get(_NOTES, {}) | {name: dtype}

    def on_registration(module: nn.Module, name: str, param: torch.Tensor) -> None:
        # FSDP2 may swap its sharded and gathered parameters this way.
        if isinstance(param, DTensor) and "_is_fsdp_managed_module" not in vars(module):
            note(module, name)

    def on_fsdp2(_: object, param: torch.Tensor, module_info: Any, *args: object, **kwargs: object) -> None:
        note(module_info.module, module_info.param_name)

    def on_fsdp1(_: object, params: Iterable[torch.Tensor], root: nn.Module, *args: object, **kwargs: object) -> None:
        flattened = set(map(id, params))
        for module in root.modules():
            for name in [name for name, param in module._parameters.items() if id(param) in flattened]:
                note(module, name)

    register_module_parameter_registration_hook(on_registration)
    _call_before(FSDPParam, "__init__", on_fsdp2)
    _call_before(FlatParamHandle, "_init_flat_param_and_metadata", on_fsdp1)


def _call_before(owner: type, name: str, first: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: object, **kwargs: object) -> object:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, both)


def inherited(models: Iterable[nn.Module]) -> Iterator[tuple[torch.Tensor, set[torch.dtype | None]]]:
    """Each parameter that replaced one with a `grad_dtype`, and those of all that it replaced."""
    for module in (module for model in models for module in model.modules()):
        for name, dtype in vars(module).get(_NOTES, {}).items():
            if isinstance(param := module._parameters.get(name), DTensor):
                yield param, {dtype}
        handle = module._handle if isinstance(module, FullyShardedDataParallel) else None
        if handle is not None and not handle._use_orig_params:  # Original parameters keep theirs.
            flat = handle.flat_param
            dtypes = {vars(info.module).get(_NOTES, {}).get(info.param_name, flat.dtype) for info in flat._param_infos}
            if dtypes != {flat.dtype}:
                yield flat, dtypes

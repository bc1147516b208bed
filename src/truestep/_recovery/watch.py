"""Watching the operators of a first step, so that a tensor is copied just before it is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from truestep._compat import torch_names
from truestep._recovery import spill
from truestep._torch.dtensor import storage_of


def require_names() -> None:
    torch_names.DISPATCH_MODE.require(TorchDispatchMode)
    torch_names.AUTOGRAD.require(torch.autograd)


class OperatorWatch(TorchDispatchMode):
    """Calls `before_write` with the address of each storage that an operator is about to write, also through
    `.data`.
    """

    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[int], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_write = before_write
        self.saw_fp16 = self.saw_checkpoint = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled."""
        return True

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, name in _written_arguments(op):
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, torch.Tensor):
                    self._before_write(storage_of(tensor))
        result = call_from_mode(op, args, kwargs)
        self.saw_checkpoint |= spill.is_under_other_hooks()
        self.saw_fp16 |= isinstance(result, torch.Tensor) and result.dtype == torch.float16
        return result


def call_from_mode(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # A mode runs with these switched off, and an operator's own inner calls would then misread such views.
    with _enabled(DispatchKey.Conjugate), _enabled(DispatchKey.Negative), _enabled(DispatchKey.ZeroTensor):
        return op(*args, **kwargs)


def _enabled(key: DispatchKey) -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return []
    arguments = list(enumerate(op._schema.arguments))
    if op.namespace == "c10d":  # Their schemas do not say so, but all of them write their first argument.
        return [(0, arguments[0][1].name)] if op.__name__.partition(".")[0] != "send" else []
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]

"""What a Step has seen the user's code do. Each rank keeps its own, and the totals carry what all must know."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from truestep._batch.sizer import TooLarge
from truestep._recovery.tensors import Writes
from truestep._step.verdicts import Verdict
from truestep._torch.graph import nodes_behind

# The hooks and autograd Functions of these are linear, or are an engine's own.
_TRUSTED = ("torch.distributed", "torch.autograd", "torch.nn.parallel", "torch.nn.modules", "deepspeed", "truestep")
_PARAMETER_HOOKS = [operator.attrgetter(name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
_MODULE_HOOKS = [operator.attrgetter(name) for name in ("_backward_hooks", "_backward_pre_hooks")]


@dataclass
class Observed:
    writes: Writes = field(default_factory=Writes)
    # The functions, each for training or for evaluating, that have run to their end under watch.
    functions: set[tuple[object, bool]] = field(default_factory=set)
    # The code that runs in a backward: hooks, and autograd Functions. And whether a hook of the user's is among it.
    in_backward: set[object] = field(default_factory=set)
    has_hooks: bool = False
    # Whether some of the user's has yet to be probed, and the step from which to try.
    probe_due: bool = False
    probe_from: int = 0
    # Whether an operator gave fp16, as under autocast, and whether the backward of a summed loss has overflowed.
    saw_fp16: bool = False
    overflowed: bool = False
    # What trials have shown of cutting, for each kind of work, and what had to be spilled, for each function.
    verdicts: dict[object, Verdict] = field(default_factory=dict)
    too_large: dict[object, TooLarge] = field(default_factory=dict)
    # The values that each switch has had, of those that are words.
    words: dict[object, set[object]] = field(default_factory=dict)
    # The functions of objectives whose first pass needs gradients on, and those that two passes cannot run alike.
    need_graphs: set[object] = field(default_factory=set)
    not_replayed: set[object] = field(default_factory=set)
    has_logged_spill: bool = False

    def note_hooks(self, params: list[torch.Tensor], layers: list[nn.Module]) -> bool:
        """Returns whether any of them is new."""
        tables = [*(map(read, params) for read in _PARAMETER_HOOKS), *(map(read, layers) for read in _MODULE_HOOKS)]
        hooks = [hook for table in filter(None, itertools.chain(*tables)) for hook in table.values()]
        return sum(map(self._note_hook, hooks)) > 0

    def _note_hook(self, hook: Any) -> bool:
        function = _unwrapped(hook)
        return self._note(code_of(function), getattr(function, "__module__", None) or "", is_hook=True)

    def _note(self, code: object, module: str, *, is_hook: bool) -> bool:
        if code in self.in_backward:
            return False
        self.in_backward.add(code)
        is_users = not any(f"{module}.".startswith(f"{package}.") for package in _TRUSTED)
        self.probe_due |= is_users
        self.has_hooks |= is_users and is_hook
        return is_users

    def note_graph(self, output: object) -> None:
        """The autograd Functions behind `output`. One may add a gradient of its own, as a router's loss does."""
        for kind in {node._forward_cls for node in nodes_behind(output) if isinstance(node, BackwardCFunction)}:  # type: ignore[attr-defined]
            self._note((kind.__module__, kind.__qualname__), kind.__module__, is_hook=False)

    def note_probe(self, step: int, *, settled: bool) -> None:
        """One that left something open is run again once the job is twice as old."""
        self.probe_due, self.probe_from = not settled, 0 if settled else 2 * step + 1

    @contextlib.contextmanager
    def noting_tensor_hooks(self) -> Iterator[None]:
        """A hook on an activation cannot be read from the graph, so it is noted as it is registered."""
        register = torch.Tensor.register_hook

        @functools.wraps(register)
        def noting(tensor: torch.Tensor, hook: Callable[..., object]) -> Any:
            self._note_hook(hook)
            return register(tensor, hook)  # type: ignore[no-untyped-call]

        torch.Tensor.register_hook = noting  # type: ignore[method-assign]
        try:
            yield
        finally:
            torch.Tensor.register_hook = register  # type: ignore[method-assign]


def code_of(function: Any) -> object:
    """The same for all closures, bound methods, partials and decorations of one function."""
    function = _unwrapped(function)
    return function.__code__ if isinstance(function, types.FunctionType) else type(function)


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return _unwrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else function

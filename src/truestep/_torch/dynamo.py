"""Keeping Dynamo out of truestep's code, and in the user's, when compiled code calls a Step."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from truestep._compat import assign

P = ParamSpec("P")
R = TypeVar("R")

# torch.compiler.disable would import Dynamo, which takes a second, and would hide what the caller compiles with.
_frames: Any = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)


class _Caller(threading.local):
    # What Dynamo was doing with new frames when the innermost `eager` function was called.
    callback: object = None


_caller = _Caller()


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Dynamo breaks its graph at this function, and traces nothing below it."""

    def untraced(*args: P.args, **kwargs: P.kwargs) -> R:
        callback = _frames.set_eval_frame(None)
        outer, _caller.callback = _caller.callback, callback
        try:
            return function(*args, **kwargs)
        finally:
            _caller.callback = outer
            _frames.set_eval_frame(callback)

    _frames.set_code_exec_strategy(untraced.__code__, _SKIP)
    assign(untraced, _torchdynamo_disable=True)
    return functools.wraps(function)(untraced)


def as_in_caller(function: Callable[P, R]) -> Callable[P, R]:
    """For a user's function that an `eager` one was given: it is compiled if its caller is."""
    if not (callback := _caller.callback):
        return function

    @functools.wraps(function, updated=())
    def traced(*args: P.args, **kwargs: P.kwargs) -> R:
        outer = _frames.set_eval_frame(torch._dynamo.eval_frame._callback_from_stance(callback))  # type: ignore[arg-type]
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(outer)

    return traced


def expect_any_size(tensor: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """Compiled code that is given this tensor serves other sizes too, from its first graph on."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.maybe_mark_dynamic(tensor, [dim for dim in dims if tensor.size(dim) > 1])
    return tensor


class _Allowance:
    """Dynamo compiles a function a few times only, and then runs new shapes uncompiled, or raises under `fullgraph`."""

    def __init__(self) -> None:
        self._cuts: set[object] = set()
        # The user's limit, and what was last put in its place.
        self._given = self._raised = 0

    def extend_for(self, cut: object) -> None:
        """Each way of running a batch that memory forces on us may compile as often as the user's own way.

        The limit stays raised, as the graphs stay cached. `accumulated_recompile_limit` still bounds them all.
        """
        if "torch._dynamo" in sys.modules:
            config: Any = torch._dynamo.config
            if config.recompile_limit != self._raised:
                self._given = config.recompile_limit
            self._cuts.add(cut)
            config.recompile_limit = self._raised = self._given * (1 + len(self._cuts))


allow_graphs_for = _Allowance().extend_for


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """For passes whose shapes will not come again."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()

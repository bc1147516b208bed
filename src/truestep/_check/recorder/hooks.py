"""The places in torch where the recorder listens."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

# These step an optimizer only so that it makes its state.
_REHEARSALS = {"_init_optim_state", "initialize_optimizer_states"}
# Of the function that torch puts around every optimizer's step, and that calls the hooks.
_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_ACCUMULATES = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# Kept alive, or another function could get the address under which TorchScript has one of them.
_known_to_jit: list[object] = []


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # A script that forgot to join its ranks.
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_training_step() -> bool:
    """In a step hook: False for a rehearsal, and for a step that another optimizer's step has called."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    steps = sum((code.co_filename, code.co_name) == (_STEP.co_filename, _STEP.co_name) for code in codes)
    return steps <= 1 and not any(code.co_name in _REHEARSALS for code in codes)


def pending_factor(optimizer: Any, kwargs: dict[str, Any]) -> float | None:
    """What a fused kernel has yet to multiply the gradients by. None if it is going to skip the step."""
    if (overflow := getattr(optimizer, "found_inf", None)) is not None and bool(overflow):
        return None
    if (divisor := getattr(optimizer, "grad_scale", None)) is not None:
        return 1 / float(divisor)
    # DeepSpeed's CPU Adam.
    return 1.0 if kwargs.get("grad_scale") is None else float(kwargs["grad_scale"])


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of a function or a method go to `wrapper`, with the original before their arguments."""
    original, is_own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original)
    def heard(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if owner in (torch, torch._C._nn):  # TorchScript knows torch's functions by their identity.
        torch.jit._builtins._register_builtin(heard, f"aten::{name}")
        _known_to_jit.append(heard)
    setattr(owner, name, heard)
    try:
        yield
    finally:
        if getattr(owner, name) is heard:
            setattr(owner, name, original) if is_own else delattr(owner, name)


def after_each_call(owner: type, name: str, listener: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """`listener` gets the object whose method was called."""

    def heard(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            listener(args[0])
        return result

    return wrapped(owner, name, heard)


def around_each_backward(
    before: Callable[[Any], None], after: Callable[[Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Both get the graph's nodes that the backward starts from."""
    before, after = torch.compiler.disable(before), torch.compiler.disable(after)
    roots_of = torch.compiler.disable(_roots)

    def heard(backward: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        before(roots := roots_of(tensors))
        try:
            backward(tensors, *args, **kwargs)
        finally:
            after(roots)

    return wrapped(torch.autograd, "backward", heard)


def _roots(tensors: Any) -> list[tuple[Any, int]]:
    kinds = torch.Tensor | torch.autograd.graph.GradientEdge
    listed = [tensors] if isinstance(tensors, kinds) else tensors if isinstance(tensors, list | tuple) else []
    return [(each.grad_fn, each.output_nr) if isinstance(each, torch.Tensor) else each[:2] for each in listed]


def nodes_behind(edges: Iterable[tuple[Any, int]]) -> list[Any]:
    found: dict[Any, None] = {}
    waiting = list(edges)
    while waiting:
        if (node := waiting.pop()[0]) is not None and node not in found:
            found[node] = None
            waiting += node.next_functions
    return list(found)


def leaves(edges: Iterable[tuple[Any, int]]) -> list[Any]:
    return [*filter(is_leaf, nodes_behind(edges))]


def is_leaf(node: Any) -> bool:
    """Whether it adds to a tensor's gradient."""
    return isinstance(node, _ACCUMULATES)


def forget_hook(handle: Any) -> None:
    """Remove a global forward hook. Its handle leaves a mark behind, which makes torch.compile warn."""
    handle.remove()
    torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def uses_tf32(device: torch.device) -> set[str]:
    """Which of "matmul", "conv" and "rnn" round float32 to 10 bits on this device."""
    if device.type != "cuda":
        return set()
    backends: Any = torch.backends
    settings = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
    return {name for name, setting in settings.items() if setting.fp32_precision == "tf32"}

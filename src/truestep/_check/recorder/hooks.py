"""The places in torch where the recorder listens."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .errors import require

# These step an optimizer only so that it makes its state.
_REHEARSALS = {"_init_optim_state", "initialize_optimizer_states"}
# Of the function that torch puts around every optimizer's step, and that calls the hooks.
_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


def is_training_step() -> bool:
    """In a step hook: False for a rehearsal, and for a step that another optimizer's step has called."""
    if helpers := sys.modules.get("torch.distributed.checkpoint.state_dict"):
        require(helpers, "_init_optim_state", "torch")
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
def after_each_call(owner: type, name: str, listener: Callable[[], None]) -> Iterator[None]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def heard(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            listener()
        return result

    setattr(owner, name, heard)
    try:
        yield
    finally:
        if getattr(owner, name) is heard:
            setattr(owner, name, original)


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

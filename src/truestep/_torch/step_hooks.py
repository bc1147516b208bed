"""The code that other libraries run around an optimizer's step."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

# torch.optim deletes the name of this submodule.
_optimizer_module = importlib.import_module("torch.optim.optimizer")


def has_hooks(optimizer: Any) -> bool:
    """False for a wrapper that never ran `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def is_watched(optimizer: Any, own: Collection[RemovableHandle]) -> bool:
    """Whether anything but the hooks in `own` may read the gradients before the optimizer's kernel does."""
    if not has_hooks(optimizer):
        return True
    wrapper = vars(optimizer).get("step")
    # A learning-rate scheduler's wrapper only sets a flag. functools.wraps hands its mark on to those around it.
    if wrapper is not None and not (
        hasattr(wrapper, "_wrapped_by_lr_sched") and getattr(wrapper, "__wrapped__", None) is type(optimizer).step
    ):
        return True
    foreign = optimizer._optimizer_step_pre_hooks.keys() - {handle.id for handle in own}
    return bool(foreign or _optimizer_module._global_optimizer_pre_hooks)


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    """For steps that are no part of the training."""
    tables = _optimizer_module._global_optimizer_pre_hooks, _optimizer_module._global_optimizer_post_hooks
    before = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.update(hooks)


def run_innermost(optimizer: Any, before: RemovableHandle, after: RemovableHandle) -> None:
    """Order two step hooks so that no other runs between them and the step."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before.id)
    optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)

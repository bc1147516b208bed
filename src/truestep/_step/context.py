"""The user's `context=`, which goes around one microbatch's forward and backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from truestep._batch import tree
from truestep._recovery.watch import OperatorWatch

Context: TypeAlias = "Callable[[Any], contextlib.AbstractContextManager[object]]"
_EXAMPLE = "as in context=lambda microbatch: torch.autocast('cuda')"


def require_usable(context: object, *, in_pipeline: bool) -> None:
    if context is None:
        return
    # Many context managers can be called too, as decorators.
    if not callable(context) or isinstance(context, contextlib.AbstractContextManager):
        raise TypeError(f"context must be a function that makes a context manager for a microbatch, {_EXAMPLE}.")
    if in_pipeline:
        raise ValueError(
            "A Pipeline cannot take context=, as its schedule runs other microbatches between a forward and its "
            "backward. Put the context manager around the whole step, and give the stages what goes with each "
            "microbatch by Pipeline(keywords=)."
        )


@contextlib.contextmanager
def entered(context: Context, microbatch: Any, before_write: Callable[[int], object] | None) -> Iterator[Any]:
    """Yields the microbatch that the context was given. `before_write` hears of what it writes as it is entered.

    That is a copy: torch's context parallelism resizes and overwrites the fields, whose memory is the whole batch's.
    """
    own = tree.map_tensors(microbatch, lambda field, _: field if field.requires_grad else field.clone())
    is_entering = True

    def note(storage: int) -> None:
        if is_entering and before_write is not None:
            before_write(storage)

    # The watch stays open, since the context may open a dispatch mode of its own on top of it.
    with contextlib.nullcontext() if before_write is None else OperatorWatch(note):
        manager = context(own)
        if not isinstance(manager, contextlib.AbstractContextManager):
            raise TypeError(f"context must return a context manager, {_EXAMPLE}, not a {type(manager).__name__}.")
        manager.__enter__()
        is_entering = False
        try:
            yield own
        except BaseException as error:
            # Whatever it answers: a swallowed error would leave a microbatch out of the gradient.
            manager.__exit__(type(error), error, error.__traceback__)
            raise
        manager.__exit__(None, None, None)

"""What goes around a Step's calls, so that a signal to any rank ends the call alike on all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from torch import nn

from truestep._comm.control import Control
from truestep._compat import assign
from truestep._errors import StepError, summary
from truestep._recovery import absence, signals
from truestep._recovery.lookout import break_connections, lookout
from truestep._recovery.signals import Note
from truestep._torch import join

P = ParamSpec("P")
T = TypeVar("T")


def on_all_ranks(control_of: Callable[[Any], Control]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a method that starts and ends with an exchange on `control_of(self)`, and changes nothing if it fails."""

    def decorate(method: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(method)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            work = functools.partial(method, *args, **kwargs)
            if (hold := signals.current) is None:
                return _holding_signals(work, control_of(args[0]))
            hold.require_rest()
            # A handler that was held makes the calls that it makes on a rank where it ran at once.
            return work() if absence.is_in_call() else _alike(work, control_of(args[0]), hold)

        return call

    return decorate


def _holding_signals(work: Callable[[], T], control: Control) -> T:
    hold = signals.Hold(functools.partial(_tell, control), break_connections, _guarding_state)
    try:
        hold.start()
        with lookout.listening(hold) if control.size > 1 else contextlib.nullcontext():
            return _alike(work, control, hold)
    finally:
        try:
            hold.stop()
        finally:
            Control.note = 0
        if hold.forced is not None:  # In place of the errors of the connections that it broke.
            raise hold.forced from None


@contextlib.contextmanager
def _guarding_state(hold: signals.Hold) -> Iterator[None]:
    """In mid-attempt, buffers are half updated. FSDP1 refuses `state_dict`, and FSDP2 frees weights that are in use."""
    state_dict = nn.Module.state_dict

    def at_rest(*args: Any, **kwargs: Any) -> Any:
        hold.require_rest()
        return state_dict(*args, **kwargs)

    try:
        assign(nn.Module, state_dict=at_rest)
        yield
    finally:
        assign(nn.Module, state_dict=state_dict)


def _tell(control: Control, note: Note) -> None:
    Control.note = max(Control.note, note)
    if control.size == 1:
        control.heard = Control.note


def _alike(work: Callable[[], T], control: Control, hold: signals.Hold) -> T:
    if control.size > 1:
        join.refuse_inside()
    while True:
        try:
            with absence.present(control):
                result = work()
        except BaseException as error:
            if isinstance(error, StepError) and control.heard == Note.INTERRUPTED:
                hold.await_own()
            if control.heard != Note.UNDONE or control.fatal_reason is not None or hold.forced is not None:
                raise
        else:
            if control.heard:
                _run_handlers(control, hold)
            return result
        _run_handlers(control, hold)


def _run_handlers(control: Control, hold: signals.Hold) -> None:
    """All ranks have heard that one of them holds a signal. If a handler raises, they all do."""
    error = None
    while True:
        try:
            absence.run_handlers(hold)
            with absence.present(control):  # A signal that comes late is handled in here.
                told = control.gather("running signal handlers", error and summary(error))
            break
        except BaseException as caught:
            if caught is hold.forced:
                raise
            if error is not None or isinstance(caught, StepError):
                raise error or caught from None
            error = caught
    if error is not None:
        raise error
    for rank, text in zip(control.ranks, told, strict=True):
        if text:
            hold.await_own()
            raise StepError(
                f"A signal interrupted rank {rank} with {text.rstrip(': ')}. Every rank has the same weights, and the "
                "process groups can still be used."
            )

"""What goes around a Step's calls, so that a signal to any rank ends the call alike on all."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from truestep._comm.control import Control
from truestep._errors import StepError, summary
from truestep._recovery import absence, signals
from truestep._recovery.lookout import break_connections, lookout
from truestep._recovery.signals import Note
from truestep._torch import join

P = ParamSpec("P")
T = TypeVar("T")

# Seconds by which a signal that is sent to all ranks may reach one of them later.
_SKEW = 1.0


def on_all_ranks(control_of: Callable[[Any], Control]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a method that starts and ends with an exchange on `control_of(self)`, and changes nothing if it fails."""

    def decorate(method: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(method)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if signals.current is not None:
                signals.current.before_collective()
                return method(*args, **kwargs)
            return _holding_signals(functools.partial(method, *args, **kwargs), control_of(args[0]))

        return call

    return decorate


def _holding_signals(work: Callable[[], T], control: Control) -> T:
    hold = signals.Hold(functools.partial(_tell, control), break_connections)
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
            if isinstance(error, StepError) and control.heard in (Note.INTERRUPTED, Note.ABSENT):
                _await_own_signal(hold)
                if control.heard == Note.ABSENT:
                    raise absence.called_off(control) from None
            if control.heard != Note.UNDONE or control.fatal_reason is not None or hold.forced is not None:
                raise
        else:
            absence.returned(control)
            if control.heard:
                _run_handlers(control, hold)
            return result
        _run_handlers(control, hold)


def _run_handlers(control: Control, hold: signals.Hold) -> None:
    """All ranks have heard that one of them holds a signal. If a handler raises, they all do."""
    error = None
    while True:
        Control.note = 0
        try:
            hold.deliver()
        except BaseException as caught:
            if caught is hold.forced:
                raise
            error = caught
        try:
            with absence.present(control):
                told = control.gather("running signal handlers", error and summary(error))
            break
        except StepError as trouble:
            if control.heard != Note.ABSENT:
                raise error or trouble from None
            # Another rank's handler waits in a collective for this rank's, whose signal may have come too late.
            _await_own_signal(hold)
            if not hold.pending:
                raise error or absence.called_off(control) from None
    if error is not None:
        raise error
    for rank, text in zip(control.ranks, told, strict=True):
        if text:
            _await_own_signal(hold)
            raise StepError(
                f"A signal interrupted rank {rank} with {text.rstrip(': ')}. Every rank has the same weights, and the "
                "process groups can still be used."
            )


def _await_own_signal(hold: signals.Hold) -> None:
    """Before raising for another rank's. A moment later this rank's own would land in the code that saves."""
    deadline = time.monotonic() + _SKEW
    while not hold.count and time.monotonic() < deadline:
        time.sleep(0.005)

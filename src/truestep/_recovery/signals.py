"""Holding back Python's signal handlers, which would otherwise raise between any two lines of a call.

This file knows nothing of ranks. It does not import torch, so that torch.compile leaves its handler alone.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import enum
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Seconds after which a handler no longer waits for the end of the call, and runs in the user's code.
PATIENCE = 2.0
# Seconds by which a signal that is sent to all ranks may reach one of them later.
SKEW = 1.0
_NUDGE_EVERY = 0.02

# A profiler's timers are left alone, since it must sample wherever they fall.
_HELD = [int(each) for each in signal.valid_signals() if getattr(each, "name", "") not in ("SIGPROF", "SIGVTALRM")]
_ALARM, _CHILD = getattr(signal, "SIGALRM", None), getattr(signal, "SIGCHLD", None)
# It wakes the main thread to look again where it is. Nothing else uses it, and by default it is ignored.
NUDGE = getattr(signal, "SIGURG", None)
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None

current: Hold | None = None


class Note(enum.IntEnum):
    """What a rank tells the others in whichever exchange comes next. The gravest prevails."""

    SIGNALLED = 1
    # A handler that cannot run in mid-attempt has stopped it. The call starts again once the handler has run.
    UNDONE = 2
    # A handler has raised.
    INTERRUPTED = 3


class _Undo(BaseException):
    """Stops a handler that cannot run in mid-attempt, and the attempt with it."""


class Hold:
    """From `start` to `stop`, a signal is only noted, and `deliver` runs its handler.

    A second Ctrl-C is not held: if its handler raises, `on_forced` is called. `guarding` goes around a handler that
    runs in the user's code.
    """

    def __init__(
        self,
        tell: Callable[[Note], None],
        on_forced: Callable[[], None],
        guarding: Callable[[Hold], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.tell, self._on_forced, self._guarding = tell, on_forced, guarding
        self._handlers: dict[int, Any] = {}
        self._holding = False
        # When each signal may run in the user's code.
        self.pending: dict[int, float] = {}
        self.count = self.ctrl_cs = 0
        # What must leave the call at once.
        self.forced: BaseException | None = None
        # Whether the work under way can be undone, and what a handler has raised in it.
        self.undoable = False
        self.raised: BaseException | None = None
        # The signal whose handler is running in the user's code.
        self._in_place: int | None = None
        self._nudger: threading.Thread | None = None

    def start(self) -> None:
        global current
        if threading.current_thread() is threading.main_thread():  # Python runs handlers on no other.
            # signal.getsignal() would look each handler up in an enum, which takes thirty times as long.
            self._handlers = {n: h for n, h in zip(_HELD, map(_signal.getsignal, _HELD), strict=True) if callable(h)}
            self._holding = True
            for number in self._handlers:
                _install(number, self._note)
        current = self

    def stop(self) -> None:
        """Put the handlers back, and run those that are due."""
        global current
        current = None
        if self._nudger is not None:
            self._stopped.set()
            self._nudger.join()
            if _signal.getsignal(NUDGE) == self._look:
                signal.signal(signal.SIGURG, signal.SIG_DFL)
        try:
            self._put_back()
        except BaseException:  # A handler that is back has raised, and the others must come back too.
            self._put_back()
            raise
        finally:
            self._holding = False
            self.deliver()

    def _put_back(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._note:  # Or else the user's code has set another.
                _install(number, handler)

    def deliver(self) -> None:
        """Run the handlers of all signals that were held, even if one raises."""
        if self.pending:
            number = next(iter(self.pending))
            try:
                self._run(number, sys._getframe())
            finally:
                self.deliver()

    def await_own(self) -> None:
        """Before raising for another rank's signal. A moment later this rank's would land in the code that saves."""
        deadline = time.monotonic() + SKEW
        while not self.count and time.monotonic() < deadline:
            time.sleep(0.005)

    @property
    def ctrl_c_raises(self) -> bool:
        return self._handlers.get(signal.SIGINT) is signal.default_int_handler

    @property
    def handles_ctrl_c(self) -> bool:
        return signal.SIGINT in self._handlers

    def _run(self, number: int, frame: FrameType | None) -> None:
        self.pending.pop(number, None)
        self._handlers[number](number, frame)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.count += number != _CHILD
        self.ctrl_cs += number == signal.SIGINT
        if not self._holding:
            self._handlers[number](number, frame)
        elif self.forced is not None and number == signal.SIGINT:
            raise self.forced
        elif self.ctrl_cs > 1 and number == signal.SIGINT:
            self._force(frame)
        else:
            # Python's own handler only raises, and an alarm is meant for the code that it falls in. Any other may
            # read the weights, so it had better wait until they are whole.
            is_urgent = number == _ALARM or self._handlers[number] is signal.default_int_handler
            self.pending.setdefault(number, time.monotonic() + (0 if is_urgent else PATIENCE))
            self.tell(Note.SIGNALLED)
            if number == _ALARM:
                self._look(number, frame)
            self._start_nudging()

    def _force(self, frame: FrameType | None) -> None:
        try:
            for _ in range(1 + (signal.SIGINT in self.pending)):
                self._run(signal.SIGINT, frame)
        except BaseException as error:
            self.forced = error
            self._on_forced()
            raise

    def _due(self) -> int | None:
        now = time.monotonic() if self.undoable and self._in_place is None else -math.inf
        return next((number for number, due in self.pending.copy().items() if due <= now), None)

    def _look(self, _: int, frame: FrameType | None) -> None:
        """Run a handler that is due, if an exception here is one that an attempt recovers from."""
        if (number := self._due()) is None or not _is_in_users_code(frame):
            return
        self._in_place = number
        try:
            with self._guarding(self):
                self._run(number, frame)
            if self.pending.get(number) == math.inf:
                raise _Undo
        except BaseException as error:
            if self.pending.get(number) == math.inf:  # Whatever the handler has made of being stopped.
                self.raised = _Undo()
                raise self.raised from None
            self.raised = error
            raise
        finally:
            self._in_place = None

    def require_rest(self) -> None:
        """Before what a handler cannot do in mid-attempt, such as a collective. It is stopped, and runs again later."""
        if self._in_place is not None and threading.current_thread() is threading.main_thread():
            self.pending[self._in_place] = math.inf
            raise _Undo

    def _start_nudging(self) -> None:
        if self._nudger is None and self.pending and NUDGE and current is self and _signal.getsignal(NUDGE) == 0:
            self._stopped = threading.Event()
            self._nudger = threading.Thread(target=self._nudge, name="truestep-signals", daemon=True)
            signal.signal(NUDGE, self._look)
            self._nudger.start()

    def _nudge(self) -> None:
        while not self._stopped.wait(_NUDGE_EVERY):
            if self._due() is not None:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


@contextlib.contextmanager
def undoable(allowed: bool) -> Iterator[None]:
    """Around work in whose user code a handler may run, if `allowed`."""
    hold = current
    if hold is None:
        yield
        return
    hold.undoable, hold.raised = allowed, None
    try:
        yield
    except BaseException as error:
        if hold.raised is not None and interrupt_behind(error) is hold.raised:
            hold.tell(Note.UNDONE if isinstance(hold.raised, _Undo) else Note.INTERRUPTED)
        raise
    finally:
        hold.undoable = False


def interrupt_behind(error: BaseException) -> BaseException | None:
    """What a handler raised, if that is what ended the work. A pipeline's schedule wraps it."""
    link: BaseException | None = error
    seen = set()
    while current is not None and link is not None and id(link) not in seen:
        if link is current.raised:
            return link
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return None if isinstance(error, Exception) else error


def _install(number: int, handler: Any) -> None:
    """Change only what Python calls. `signal.signal` alone would also undo `faulthandler` and `siginterrupt`."""
    action = ctypes.create_string_buffer(512)
    is_saved = _sigaction is not None and _sigaction(number, None, action) == 0
    try:
        _signal.signal(number, handler)
    finally:
        if is_saved and _sigaction is not None:
            _sigaction(number, action, None)


# Code of these keeps state that an exception at just any line would corrupt, or it would swallow the exception.
_DELICATE = ("torch", "deepspeed", "contextlib", "weakref", "_weakrefset")
# These only pass a model's call on.
_PLAIN = ("torch.nn.modules.", "torch.nn.functional")
# These call other libraries, and never the user's code.
_MACHINERY = tuple(f"truestep.{name}" for name in ("_kernels", "_recovery", "_comm", "_compat"))


def _is_in_users_code(frame: FrameType | None) -> bool:
    # A debugger's function runs between any two lines of the code that it follows.
    found, tracers = False, [getattr(each, "__code__", None) for each in (sys.gettrace(), sys.getprofile())]
    while frame is not None:
        if frame.f_code in tracers or frame.f_code is getattr(frame.f_back and frame.f_back.f_trace, "__code__", None):
            return False
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == "truestep":
            return found and not module.startswith(_MACHINERY)
        if package == "importlib" or (not found and package in _DELICATE and not module.startswith(_PLAIN)):
            return False
        found = found or (package != "torch" and package not in sys.stdlib_module_names)
        frame = frame.f_back
    return False


def _forget_in_child() -> None:
    """A worker that is forked inside a call never reaches its end."""
    if current is not None:
        current.pending.clear()
        current._nudger = None
        current.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

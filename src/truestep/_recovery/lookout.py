"""The side thread that sees what a blocked main thread cannot: a second Ctrl-C, and ranks that wait for each other."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from truestep._comm import c10d
from truestep._comm.control import open_controls
from truestep._recovery import signals

_TICK = 0.25
# Seconds that the main thread has to see a second Ctrl-C by itself.
_ANSWER_WITHIN = 0.3
# Signals closer together than this are one Ctrl-C, sent by the terminal and passed on by a launcher.
_ECHO = 0.1
_END_AFTER = 5.0


class Lookout:
    """It runs while it has something to look at, and for a few seconds after a call."""

    def __init__(self) -> None:
        self._looks: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._hold: signals.Hold | None = None
        self._ctrl_cs: list[float] = []
        self._needed = -math.inf
        # Where Python wrote the numbers of signals before, as it does for asyncio.
        self._others_descriptor = -1

    def add(self, look: Callable[[], None]) -> None:
        """Call `look` a few times a second."""
        with self._lock:
            self._looks = [*self._looks, look]
            self._start()

    def remove(self, look: Callable[[], None]) -> None:
        with self._lock:
            self._looks = [other for other in self._looks if other != look]
            is_idle = not self._looks and self._hold is None
        if is_idle:
            self.stop()

    @contextlib.contextmanager
    def listening(self, hold: signals.Hold) -> Iterator[None]:
        """Python writes a signal's number to a descriptor at once, but runs its handler only between two lines."""
        if not hold.handles_ctrl_c:
            yield
            return
        with self._lock:
            self._hold, self._ctrl_cs, self._needed = hold, [], time.monotonic()
            writer = self._start()
        self._others_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            self._stop_listening()

    def _stop_listening(self) -> None:
        self._hold = None
        if self._sockets and (found := signal.set_wakeup_fd(self._others_descriptor)) != self._sockets[1].fileno():
            signal.set_wakeup_fd(found)  # The user's code has set its own meanwhile.

    def _start(self) -> socket.socket:
        if self._sockets is None:
            self._sockets = socket.socketpair()
            self._sockets[1].setblocking(False)
            atexit.register(self.stop)  # Or the interpreter would end the thread in the middle of a call to torch.
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, args=(self._sockets[0],), name="truestep-lookout", daemon=True
            )
            self._thread.start()
        return self._sockets[1]

    def stop(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None and self._sockets is not None and thread is not threading.current_thread():
            self._sockets[1].send(b"\0")
            thread.join(_END_AFTER)

    def _run(self, reader: socket.socket) -> None:
        looked = time.monotonic()
        while self._is_needed():
            if select.select([reader], [], [], _TICK)[0]:
                self._hear(reader.recv(4096))
            if time.monotonic() - looked >= _TICK:
                looked = time.monotonic()
                for look in self._looks:
                    with contextlib.suppress(MemoryError):
                        look()

    def _is_needed(self) -> bool:
        with self._lock:
            is_idle = not self._looks and self._hold is None and time.monotonic() - self._needed > _END_AFTER
            if is_idle and self._thread is threading.current_thread():
                self._thread = None
            return self._thread is threading.current_thread()

    def _hear(self, received: bytes) -> None:
        numbers = bytes(number for number in received if number not in (0, signals.NUDGE))
        if numbers and self._others_descriptor >= 0:
            with contextlib.suppress(OSError):
                os.write(self._others_descriptor, numbers)
        hold, times = self._hold, self._ctrl_cs
        times += [time.monotonic()] * numbers.count(signal.SIGINT)
        if hold is None or signal.SIGINT not in numbers or len(times) < 2:
            return
        if hold.ctrl_c_raises or times[-1] - times[0] > _ECHO:
            time.sleep(_ANSWER_WITHIN)
            if self._hold is hold and hold.ctrl_cs < 2 and hold.forced is None:
                hold.forced = KeyboardInterrupt()
                break_connections()

    def _forget_in_child(self) -> None:
        if self._hold is not None:
            self._stop_listening()
        vars(self).update(vars(Lookout()))


def break_connections() -> None:
    """Make every wait for another rank raise, on this rank and on those that wait for it."""
    for control in open_controls():
        control.give_up(f"Rank {control.rank} was interrupted a second time, and left at once.", control.store)
    for group in c10d.all_groups():
        for backend in c10d.backends(group).values():
            c10d.sever(backend)


lookout = Lookout()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lookout._forget_in_child)

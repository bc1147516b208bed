"""Run a shell command, and end everything that it started when it ends or when standard input is closed.

This is a process of its own, so it cleans up even after the checker has been killed. On Linux it adopts orphans,
which finds daemons too, and the workers of a launcher that has crashed. It exits with the command's status.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_HALT_SECONDS, _LIMIT_SECONDS = 5, 30


def _descendants(known: set[psutil.Process]) -> set[psutil.Process]:
    """With those of `known` that have lost their parent since, which only on Linux come back to this process.

    Zombies count until they are reaped: a process shows as one while its other threads are still running.
    """
    found = set(psutil.Process().children(recursive=True))
    for process in known - found:
        with contextlib.suppress(psutil.Error):
            found |= {process, *process.children(recursive=True)} if process.is_running() else set()
    return found


def _depth(process: psutil.Process) -> int:
    try:
        return len(process.parents())
    except psutil.Error:
        return 0


def _is_halted(process: psutil.Process) -> bool:
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return True


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _halt_all() -> set[psutil.Process]:
    """Parents first, as one that is running would hear of its child's halt. A child forked meanwhile is found too."""
    start, halted = time.monotonic(), set[psutil.Process]()
    while time.monotonic() - start < _HALT_SECONDS:
        is_still = all(map(_is_halted, halted))
        if not (fresh := _descendants(halted) - halted) and is_still:
            break
        _send(sorted(fresh, key=_depth), signal.SIGSTOP)
        halted |= fresh
        time.sleep(0.01)
    return halted


def _end_all() -> None:
    """With signals that cannot be handled: a handler that began to save would leave a stump for a good checkpoint.

    All are halted before any is killed, or a launcher or a peer would see the first death, and act on it.
    """
    start, alive = time.monotonic(), _halt_all()
    while (alive := _descendants(alive)) and time.monotonic() - start < _LIMIT_SECONDS:
        # Children first: the kernel wakes a halted process group that loses its parent, with a SIGHUP.
        _send(sorted(alive, key=_depth, reverse=True), signal.SIGKILL)
        time.sleep(0.05)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main(command: str) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A handler that raised could cut the cleaning up short.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        # In a group of its own, or a script that signals its group would end this process too.
        shell = subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL, start_new_session=True)
        while shell.poll() is None and not signals and not select.select([sys.stdin], [], [], 0.05)[0]:
            pass
        status = shell.returncode or 0
        return 128 - status if status < 0 else status
    finally:
        _end_all()

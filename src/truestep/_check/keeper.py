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
_GRACE_SECONDS, _LIMIT_SECONDS = 2, 20


def _descendants(known: set[psutil.Process]) -> set[psutil.Process]:
    """With those of `known` that have lost their parent since, which only on Linux come back to this process.

    Zombies count until they are reaped: a process shows as one while its other threads are still running.
    """
    found = set(psutil.Process().children(recursive=True))
    for process in known - found:
        with contextlib.suppress(psutil.Error):
            found |= {process, *process.children(recursive=True)} if process.is_running() else set()
    return found


def _end_all() -> None:
    # SIGTERM first, which srun and ssh pass on to what they started elsewhere.
    start, asked, alive = time.monotonic(), set[psutil.Process](), set[psutil.Process]()
    while (alive := _descendants(alive)) and (waited := time.monotonic() - start) < _LIMIT_SECONDS:
        for process in alive if waited > _GRACE_SECONDS else alive - asked:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL if waited > _GRACE_SECONDS else signal.SIGTERM)
        asked |= alive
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

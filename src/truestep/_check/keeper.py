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
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS, _LIMIT_SECONDS = 2, 20


def _parents() -> dict[int, int]:
    """The parent of each process.

    On Linux zombies count until they are reaped: a process shows as one while its other threads are still running.
    """
    if sys.platform != "linux":
        with subprocess.Popen(["ps", "-axo", "pid=,ppid=,stat="], stdout=subprocess.PIPE, text=True) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        return {int(pid): int(parent) for pid, parent, state in rows if state[0] != "Z" and int(pid) != ps.pid}
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            parents[int(pid)] = int(Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1])
    return parents


def _descendants(known: set[int]) -> set[int]:
    parents = _parents()
    found = {os.getpid(), *(known & parents.keys())}
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found - {os.getpid()}


def _end_all() -> None:
    # SIGTERM first, which srun and ssh pass on to what they started elsewhere.
    start, asked, alive = time.monotonic(), set[int](), set[int]()
    while (alive := _descendants(alive)) and (waited := time.monotonic() - start) < _LIMIT_SECONDS:
        for pid in alive if waited > _GRACE_SECONDS else alive - asked:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if waited > _GRACE_SECONDS else signal.SIGTERM)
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


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

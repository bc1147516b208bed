"""Helper threads for loops that release the GIL.

They are not OpenMP's or Numba's, since those pools hang or abort in a forked child.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# The pool starts a thread only when a call needs one more.
_MOST_HELPERS = 256


def share(work: Callable[[], None], threads: int) -> None:
    """Run `work` here and on up to `threads - 1` helpers. It must return only when nothing is left to claim."""
    helpers = []
    # At interpreter shutdown, or at the system's limit on threads, this thread does it all.
    with contextlib.suppress(RuntimeError):
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return a pool for each process, because a forked child inherits its parent's pool without the threads."""
    return ThreadPoolExecutor(_MOST_HELPERS, thread_name_prefix="truestep")

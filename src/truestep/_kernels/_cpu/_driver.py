"""Running the compiled loops on lists of tensors. Importing this module compiles them, or loads them from disk."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from truestep._kernels._common import Fold, Pinned
from truestep._kernels._cpu import _loops
from truestep._kernels._cpu._table import ADDRESS, COUNT, FIRST_BLOCK, FLOAT64, KIND, WIDTHS, Table, describe

# Less work than this is done before a helper has woken up.
_ELEMENTS_PER_THREAD = 1 << 20
# The pool starts a thread only when a call needs one more.
_MOST_HELPERS = 256


def fold(tensors: Pinned, fold: Fold) -> tuple[Tensor, list[int]]:
    """Return float64 `[2, n]` results, and the indices of the tensors that were left out."""
    table, others = _described(tensors)
    partials = np.empty((table[-1, FIRST_BLOCK], 2))
    _run(_loops.fold_blocks, tensors, table, int(fold), partials)
    results = np.zeros((2, len(tensors)))
    _loops.fold_partials(table, int(fold), partials, results)
    return torch.from_numpy(results), others


def scale_(tensors: Pinned, factors: float | Sequence[float]) -> list[int]:
    """Multiply in place, and return the indices of the tensors that were left out."""
    table, others = _described(tensors)
    _run(_loops.scale_blocks, tensors, table, np.full(len(tensors), factors, np.float64))
    left_out = set(others)
    written = [tensor for index, tensor in enumerate(tensors) if index not in left_out] if others else tensors
    torch.autograd.graph.increment_version(written)
    return others


def has_float64(tensors: Pinned) -> tuple[bool, list[int]]:
    """Tell whether any tensor is float64, and return the indices of those that were left out."""
    table, others = _described(tensors)
    return bool((table[:-1, KIND] == FLOAT64).any()), others


def are_apart(tensors: Pinned) -> bool:
    """Tell whether all tensors are in the table, and no two overlap."""
    table, others = _described(tensors)
    if others:
        return False
    filled = table[:-1, COUNT] > 0
    starts = table[:-1, ADDRESS][filled]
    ends = starts + (table[:-1, COUNT] * WIDTHS[table[:-1, KIND]])[filled]
    starts.sort()
    ends.sort()
    return bool((ends[:-1] <= starts[1:]).all())


def _described(tensors: Pinned) -> tuple[Table, list[int]]:
    if tensors.description is None:
        tensors.description = describe(tensors)
    table, others = tensors.description
    return table, others


def _run(loop: Callable[..., None], tensors: list[Tensor], table: Table, *arguments: object) -> None:
    """Run a loop on this thread and on helpers. It returns only when nothing is left to claim."""
    cursor, helpers = np.zeros(1, np.int64), []

    # A helper outlives a caller that is interrupted, so it has to keep the memory behind the pointers alive itself.
    def work(_held: list[Tensor] = tensors) -> None:
        loop(cursor, table, *arguments)

    for _ in range(min(torch.get_num_threads(), table[-1, COUNT] // _ELEMENTS_PER_THREAD) - 1):
        # At interpreter shutdown, or at the system's limit on threads, this thread does it all.
        with contextlib.suppress(RuntimeError):
            helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as a forked child inherits no threads. OpenMP's and Numba's pools hang or abort there."""
    return ThreadPoolExecutor(_MOST_HELPERS, thread_name_prefix="truestep")

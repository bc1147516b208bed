"""Running the compiled loops on lists of tensors. Importing this module compiles them, or loads them from disk."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from truestep._kernels._cpu import _loops, _threads
from truestep._kernels._cpu._table import ADDRESS, COUNT, FIRST_BLOCK, FLOAT64, KIND, WIDTHS, Table, describe
from truestep._kernels._fold import Fold
from truestep._kernels._pinned import Pinned

# Less work than this is done before a helper has woken up.
_ELEMENTS_PER_THREAD = 1 << 20


def fold(tensors: Sequence[Tensor], fold: Fold) -> tuple[Tensor, list[int]]:
    """Return float64 `[2, n]` results, and the indices of the tensors that were left out."""
    held, table, others = _described(tensors)
    partials = np.empty((table[-1, FIRST_BLOCK], 2))
    _run(_loops.fold_blocks, held, table, int(fold), partials)
    results = np.zeros((2, len(held)))
    _loops.fold_partials(table, int(fold), partials, results)
    return torch.from_numpy(results), others


def scale_(tensors: Sequence[Tensor], factors: float | Sequence[float]) -> list[int]:
    """Multiply in place, and return the indices of the tensors that were left out."""
    held, table, others = _described(tensors)
    _run(_loops.scale_blocks, held, table, np.full(len(held), factors, np.float64))
    left_out = set(others)
    written = [tensor for index, tensor in enumerate(held) if index not in left_out] if others else held
    torch.autograd.graph.increment_version(written)
    return others


def has_float64(tensors: Sequence[Tensor]) -> tuple[bool, list[int]]:
    """Tell whether any tensor is float64, and return the indices of those that were left out."""
    _, table, others = _described(tensors)
    return bool((table[:-1, KIND] == FLOAT64).any()), others


def are_apart(tensors: Sequence[Tensor]) -> bool:
    """Tell whether all tensors are in the table, and no two overlap."""
    _, table, others = _described(tensors)
    if others:
        return False
    filled = table[:-1, COUNT] > 0
    starts = table[:-1, ADDRESS][filled]
    ends = starts + (table[:-1, COUNT] * WIDTHS[table[:-1, KIND]])[filled]
    starts.sort()
    ends.sort()
    return bool((ends[:-1] <= starts[1:]).all())


def _described(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Table, list[int]]:
    held = tensors if isinstance(tensors, Pinned) else Pinned(tensors)
    if held.description is None:
        held.description = describe(held)
    table, others = held.description
    return held, table, others


def _run(loop: Callable[..., None], held: list[Tensor], table: Table, *arguments: object) -> None:
    cursor = np.zeros(1, np.int64)

    # A helper outlives a caller that is interrupted, so it has to keep the memory behind the pointers alive itself.
    def work(_held: list[Tensor] = held) -> None:
        loop(cursor, table, *arguments)

    _threads.share(work, min(torch.get_num_threads(), int(table[-1, COUNT]) // _ELEMENTS_PER_THREAD))

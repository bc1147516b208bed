"""Running the compiled loops on lists of tensors. Importing this module compiles them, or loads them from disk."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from truestep._kernels._cpu import _loops, _threads
from truestep._kernels._cpu._table import COUNT, FIRST_BLOCK, Table, describe
from truestep._kernels._fold import Fold

# Less work than this is done before a helper has woken up.
_ELEMENTS_PER_THREAD = 1 << 20


def fold(tensors: Sequence[Tensor], fold: Fold) -> tuple[Tensor, list[int]]:
    """Return float64 `[2, n]` results, and the indices of the tensors that were left out."""
    held = list(tensors)
    table, others = describe(held)
    partials = np.empty((table[-1, FIRST_BLOCK], 2))
    _run(_loops.fold_blocks, held, table, int(fold), partials)
    results = np.zeros((2, len(held)))
    _loops.fold_partials(table, int(fold), partials, results)
    return torch.from_numpy(results), others


def scale_(tensors: Sequence[Tensor], factors: Sequence[float]) -> list[int]:
    """Multiply in place, and return the indices of the tensors that were left out."""
    held = list(tensors)
    table, others = describe(held)
    _run(_loops.scale_blocks, held, table, np.array(factors, np.float64))
    left_out = set(others)
    written = [tensor for index, tensor in enumerate(held) if index not in left_out] if others else held
    torch.autograd.graph.increment_version(written)
    return others


def _run(loop: Callable[..., None], held: list[Tensor], table: Table, *arguments: object) -> None:
    cursor = np.zeros(1, np.int64)

    # A helper outlives a caller that is interrupted, so it has to keep the memory behind the pointers alive itself.
    def work(_held: list[Tensor] = held) -> None:
        loop(cursor, table, *arguments)

    _threads.share(work, min(torch.get_num_threads(), int(table[-1, COUNT]) // _ELEMENTS_PER_THREAD))

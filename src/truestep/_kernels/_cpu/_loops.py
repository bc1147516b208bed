"""Loops over the blocks of a table. Any number of threads may run one at once, sharing a cursor."""

# Numba's stubs do not describe calls to intrinsics.
# mypy: disable-error-code="call-arg, var-annotated"

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from truestep._kernels._common import Fold
from truestep._kernels._cpu._compile import kernel
from truestep._kernels._cpu._table import ADDRESS, BLOCK, COUNT, FIRST_BLOCK, KIND, Table
from truestep._kernels._cpu._vectors import fold_span, scale_span

Floats = NDArray[np.float64]
Cursor = NDArray[np.int64]

# Threads claim blocks as they go, so one that starts late or shares its core delays nobody.
_CLAIM = 16
_LARGEST = int(Fold.LARGEST)
_FLOAT32_TINY, _FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@intrinsic
def _claim(_: Any, cursor: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(cursor)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(types.int64, _CLAIM), "monotonic")

    return types.int64(cursor), generate


@numba.njit
def _owner(table: Table, block: int) -> int:
    """Return the row that holds a block."""
    low, high = 0, len(table) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if table[middle, FIRST_BLOCK] <= block:
            low = middle
        else:
            high = middle
    return low


@numba.njit
def _span(table: Table, row: int, block: int) -> tuple[int, int, int]:
    """Return a block's row, which is `row` or a later one, and its first and last element there."""
    while table[row + 1, FIRST_BLOCK] <= block:
        row += 1
    start = (block - table[row, FIRST_BLOCK]) * BLOCK
    return row, start, min(start + BLOCK, table[row, COUNT])


@kernel("void(int64[::1], int64[:, ::1], int64, float64[:, ::1])", nogil=True)
def fold_blocks(cursor: Cursor, table: Table, fold: int, partials: Floats) -> None:
    """Write each block's two numbers to its row of `partials`."""
    blocks = table[-1, FIRST_BLOCK]
    first = _claim(cursor)
    while first < blocks:
        row = _owner(table, first)
        for block in range(first, min(first + _CLAIM, blocks)):
            row, start, stop = _span(table, row, block)
            partials[block, 0], partials[block, 1] = fold_span(table[row, ADDRESS], start, stop, table[row, KIND], fold)
        first = _claim(cursor)


@kernel("void(int64[:, ::1], int64, float64[:, ::1], float64[:, ::1])", nogil=False)
def fold_partials(table: Table, fold: int, partials: Floats, results: Floats) -> None:
    """Combine each tensor's blocks into its column of `results`: in pairs, to keep the error of long sums small."""
    for row in range(len(table) - 1):
        first, last = table[row, FIRST_BLOCK], table[row + 1, FIRST_BLOCK]
        gap = 1
        while gap < last - first:
            for block in range(first, last - gap, 2 * gap):
                left, right = partials[block, 0], partials[block + gap, 0]
                partials[block, 0] = np.maximum(left, right) if fold == _LARGEST else left + right
                partials[block, 1] += partials[block + gap, 1]
            gap *= 2
        if first < last:
            results[0, row], results[1, row] = partials[first, 0], partials[first, 1]


@kernel("void(int64[::1], int64[:, ::1], float64[::1])", nogil=True)
def scale_blocks(cursor: Cursor, table: Table, factors: Floats) -> None:
    """Multiply each tensor by its factor. The last blocks go first: the sums have just left those in the cache."""
    blocks = table[-1, FIRST_BLOCK]
    first = _claim(cursor)
    while first < blocks:
        lowest = max(blocks - first - _CLAIM, 0)
        row = _owner(table, lowest)
        for block in range(lowest, blocks - first):
            row, start, stop = _span(table, row, block)
            factor = np.nan if np.isnan(factors[row]) else factors[row]
            wide = not _FLOAT32_TINY <= abs(factor) <= _FLOAT32_MAX
            scale_span(table[row, ADDRESS], start, stop, table[row, KIND], factor, int(wide))
        first = _claim(cursor)

"""The Triton kernels. Each program takes one block of one tensor, found in a table of pointers.

The table is three int64 columns, one after the other: addresses, element counts, and first blocks with the total last.
No atomics are used, so the order of additions is fixed.
"""

# Triton reads annotations as instructions, so its functions cannot carry ordinary ones.
# mypy: ignore-errors

import triton
import triton.language as tl

from truestep._kernels._common import Fold

TILE = tl.constexpr(2048)
BLOCK = tl.constexpr(32 * 2048)
_PARTIALS_TILE = tl.constexpr(256)
_SQUARES_AND_ZEROS = tl.constexpr(int(Fold.SQUARES_AND_ZEROS))
_MAGNITUDES = tl.constexpr(int(Fold.MAGNITUDES))
_LARGEST = tl.constexpr(int(Fold.LARGEST))
_FLOAT32_TINY = tl.constexpr(2.0**-126)
_FLOAT32_MAX = tl.constexpr((2 - 2.0**-23) * 2.0**127)


@triton.jit(do_not_specialize=["rows"])
def fold_blocks(table, rows, partials, dtype: tl.constexpr, fold: tl.constexpr):
    """Write each block's two numbers to `partials`."""
    _, address, count = _locate(table, rows, dtype)
    totals = tl.zeros([TILE], tl.float64)
    zeros = tl.zeros([TILE], tl.int32)
    whole = _aligned_count(address, count)
    for start in range(0, whole, TILE):
        numbers = _decode(tl.load(_aligned_tile(address, start, dtype)), dtype)
        totals = _accumulate(totals, numbers, fold)
        if fold == _SQUARES_AND_ZEROS:
            zeros += (numbers == 0).to(tl.int32)
    for start in range(whole, count, TILE):
        offsets = start + tl.arange(0, TILE)
        numbers = _decode(tl.load(_pointer(address, dtype) + offsets, offsets < count, other=0), dtype)
        totals = _accumulate(totals, numbers, fold)
        if fold == _SQUARES_AND_ZEROS:
            zeros += ((numbers == 0) & (offsets < count)).to(tl.int32)
    slot = partials + 2 * tl.program_id(0).to(tl.int64)
    tl.store(slot, _across_lanes(totals, fold))
    tl.store(slot + 1, tl.sum(zeros).to(tl.float64))


@triton.jit(do_not_specialize=["rows"])
def fold_partials(table, rows, partials, results, fold: tl.constexpr):
    """Combine one tensor's blocks into its column of `results`."""
    row = tl.program_id(0)
    first, last = tl.load(table + 2 * rows + row), tl.load(table + 2 * rows + row + 1)
    totals = tl.zeros([_PARTIALS_TILE], tl.float64)
    zeros = tl.zeros([_PARTIALS_TILE], tl.float64)
    for start in range(first, last, _PARTIALS_TILE):
        blocks = start + tl.arange(0, _PARTIALS_TILE).to(tl.int64)
        totals = _combine(totals, tl.load(partials + 2 * blocks, blocks < last, other=0), fold)
        zeros += tl.load(partials + 2 * blocks + 1, blocks < last, other=0)
    tl.store(results + row, _across_lanes(totals, fold))
    tl.store(results + rows + row, tl.sum(zeros))


@triton.jit(do_not_specialize=["rows", "factor_stride"], do_not_specialize_on_alignment=["factors"])
def scale_blocks(table, rows, factors, factor_stride, dtype: tl.constexpr):
    """Multiply each tensor by its float64 factor, and touch none whose factor is 1."""
    # A shared factor of 1 ends the program before it has searched the table.
    if (factor_stride != 0) | (tl.load(factors) != 1):
        row, address, count = _locate(table, rows, dtype)
        factor = tl.load(factors + row.to(tl.int64) * factor_stride)
        if factor != 1:
            if dtype == tl.float64:
                _scale(address, count, factor, dtype)
            elif (tl.abs(factor) >= _FLOAT32_TINY) & (tl.abs(factor) <= _FLOAT32_MAX):
                _scale(address, count, factor.to(tl.float32), dtype)
            else:
                _scale(address, count, factor, dtype)


@triton.jit
def _scale(address, count, factor, dtype: tl.constexpr):
    whole = _aligned_count(address, count)
    for start in range(0, whole, TILE):
        pointers = _aligned_tile(address, start, dtype)
        tl.store(pointers, _encode(_decode(tl.load(pointers), dtype) * factor, dtype))
    for start in range(whole, count, TILE):
        offsets = start + tl.arange(0, TILE)
        pointers = _pointer(address, dtype) + offsets
        numbers = _decode(tl.load(pointers, offsets < count, other=0), dtype)
        tl.store(pointers, _encode(numbers * factor, dtype), offsets < count)


@triton.jit
def _locate(table, rows, dtype: tl.constexpr):
    """Return the row of this program's block, the block's 64-bit address and its number of elements."""
    block = tl.program_id(0)
    first_blocks = table + 2 * rows
    low = 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(first_blocks + middle) <= block
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = (block - tl.load(first_blocks + low)) * BLOCK
    address = tl.load(table + low) + start * (dtype.primitive_bitwidth // 8)
    return low, address, tl.minimum(tl.load(table + rows + low) - start, BLOCK).to(tl.int32)


@triton.jit
def _aligned_count(address, count):
    """Return how many elements can go through 16-byte loads, which allow neither a mask nor an odd address."""
    return tl.where(address % 16 == 0, count // TILE * TILE, 0)


@triton.jit
def _aligned_tile(address, start, dtype: tl.constexpr):
    return tl.multiple_of(_pointer(address, dtype) + (start + tl.arange(0, TILE)), 16)


@triton.jit
def _pointer(address, dtype: tl.constexpr):
    # bfloat16 travels as bits, because Triton's interpreter does not round it as a GPU does.
    return address.to(tl.pointer_type(tl.uint16 if dtype == tl.bfloat16 else dtype))


@triton.jit
def _decode(stored, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        return (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif dtype == tl.float16:
        return stored.to(tl.float32)
    else:
        return stored


@triton.jit
def _encode(numbers, dtype: tl.constexpr):
    """Round to the nearest stored value, through float32 as torch does."""
    if dtype == tl.bfloat16:
        bits = numbers.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(numbers == numbers, rounded, 0x7FC0).to(tl.uint16)
    elif dtype == tl.float64:
        return numbers
    else:
        return numbers.to(tl.float32).to(dtype)


@triton.jit
def _accumulate(totals, numbers, fold: tl.constexpr):
    wide = numbers.to(tl.float64)
    if (fold == _MAGNITUDES) | (fold == _LARGEST):
        return _combine(totals, tl.abs(wide), fold)
    else:
        return totals + wide * wide


@triton.jit
def _combine(left, right, fold: tl.constexpr):
    if fold == _LARGEST:
        return tl.maximum(_magnitude_bits(left), _magnitude_bits(right)).to(tl.float64, bitcast=True)
    else:
        return left + right


@triton.jit
def _across_lanes(totals, fold: tl.constexpr):
    if fold == _LARGEST:
        return tl.max(_magnitude_bits(totals)).to(tl.float64, bitcast=True)
    else:
        return tl.sum(totals)


@triton.jit
def _magnitude_bits(numbers):
    """Return integers that sort like the magnitudes, with NaN above inf. A maximum of floats would drop NaN."""
    return numbers.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF

"""The innermost loops, written as LLVM vector code.

LLVM splits these vectors to fit the registers of any CPU. The number of lanes is fixed, so the order of additions
depends neither on the CPU nor on alignment, and no fast-math flag has to put NaN and inf at risk.
"""

# llvmlite and Numba's helpers for it have no annotations.
# mypy: disable-error-code="import-untyped, no-untyped-call"

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from truestep._kernels._common import Fold
from truestep._kernels._cpu._table import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HAS_FLOAT16

# Enough independent sums to hide the latency of a multiply-add, and few enough to stay in 16 registers.
_LANES = 32
# A vector is gathered in pieces of this size from distant parts of a block: one core draws a quarter more from memory
# through several streams than through one.
_PIECE_BITS = 256
_PREFETCH_BYTES = 512
_BITS = {FLOAT64: 64, FLOAT32: 32, BFLOAT16: 16} | ({FLOAT16: 16} if HAS_FLOAT16 else {})
_I32, _I64, _F32, _F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()


@intrinsic
def fold_span(_: Any, address: Any, start: Any, stop: Any, kind: Any, fold: Any) -> Any:
    """Return the two numbers of a `Fold` over the elements from `start` to `stop`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *span, kind, fold = arguments
        value, zeros = cgutils.alloca_once_value(builder, _F64(0)), cgutils.alloca_once_value(builder, _I64(0))
        for known_kind in _cases(builder, kind, list(_BITS)):
            for known_fold in _cases(builder, fold, list(Fold)):
                if known_fold == Fold.LARGEST:
                    builder.store(_largest(builder, span, known_kind), value)
                else:
                    builder.store(_sum(builder, span, known_kind, Fold(known_fold), zeros), value)
        results = [builder.load(value), builder.sitofp(builder.load(zeros), _F64)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.float64, 2)(*[types.int64] * 5), generate


@intrinsic
def scale_span(_: Any, address: Any, start: Any, stop: Any, kind: Any, factor: Any, wide: Any) -> Any:
    """Multiply the elements from `start` to `stop`, in float64 if `wide` and otherwise in float32.

    A factor that is NaN has to be the canonical one.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *span, kind, factor, wide = arguments
        for known_kind in _cases(builder, kind, list(_BITS)):
            for known_wide in _cases(builder, wide, [0, 1]):
                narrow = not known_wide and known_kind != FLOAT64
                _scale(builder, span, known_kind, builder.fptrunc(factor, _F32) if narrow else factor)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4, types.float64, types.int64), generate


def _sum(builder: Any, span: list[Any], kind: int, fold: Fold, zeros: Any) -> Any:
    sums = []
    for lanes in (_LANES, 1):
        totals = cgutils.alloca_once_value(builder, _splat(_F64, 0.0, lanes))
        with _loop(builder, span, kind, lanes) as pieces:
            bits = _load(builder, pieces)
            numbers = _cast(builder, _decode(builder, bits, kind), _F64)
            builder.store(_accumulate(builder, fold, builder.load(totals), numbers), totals)
            if fold is Fold.SQUARES_AND_ZEROS:
                builder.store(builder.add(builder.load(zeros), _count_zeros(builder, bits)), zeros)
        sums.append(_across_lanes(builder, builder.fadd, builder.load(totals)))
    return builder.extract_element(builder.fadd(*sums), _I32(0))


def _largest(builder: Any, span: list[Any], kind: int) -> Any:
    """Compare as integers: without their sign, floats sort like their bits, with NaN above inf."""

    def larger(left: Any, right: Any) -> Any:
        return builder.select(builder.icmp_signed(">", left, right), left, right)

    maxima = []
    for lanes in (_LANES, 1):
        largest = cgutils.alloca_once_value(builder, _splat(ir.IntType(_BITS[kind]), 0, lanes))
        with _loop(builder, span, kind, lanes) as pieces:
            bits = _unsigned(builder, _load(builder, pieces))
            builder.store(larger(builder.load(largest), bits), largest)
        maxima.append(_across_lanes(builder, larger, builder.load(largest)))
    return builder.extract_element(_cast(builder, _decode(builder, larger(*maxima), kind), _F64), _I32(0))


def _scale(builder: Any, span: list[Any], kind: int, factor: Any) -> None:
    for lanes in (_LANES, 1):
        single = builder.insert_element(_splat(factor.type, 0.0, 1), factor, _I32(0))
        factors = _pick(builder, single, [0] * lanes)
        with _loop(builder, span, kind, lanes) as pieces:
            numbers = _cast(builder, _decode(builder, _load(builder, pieces), kind), factor.type)
            _store(builder, pieces, _encode(builder, builder.fmul(numbers, factors), kind))


@contextmanager
def _loop(builder: Any, span: list[Any], kind: int, lanes: int) -> Iterator[list[Any]]:
    """Loop over the span's whole vectors or, with one lane, the elements left over. Yield pointers to the pieces."""
    address, start, stop = span
    element = ir.IntType(_BITS[kind])
    piece = ir.VectorType(element, min(lanes, _PIECE_BITS // element.width))
    streams = lanes // piece.count
    left_over = builder.and_(builder.sub(stop, start), _I64(_LANES - 1))
    tail = builder.sub(stop, left_over)
    first, length = (tail, left_over) if lanes == 1 else (start, builder.udiv(builder.sub(tail, start), _I64(streams)))
    base = builder.gep(builder.inttoptr(address, element.as_pointer()), [first])
    bases = [builder.gep(base, [builder.mul(length, _I64(stream))]) for stream in range(streams)]
    with cgutils.for_range_slice(builder, _I64(0), length, _I64(piece.count), intp=_I64) as (index, _):
        pieces = [builder.bitcast(builder.gep(base, [index]), piece.as_pointer()) for base in bases]
        for pointer in pieces if lanes > 1 else ():
            _prefetch(builder, pointer)
        yield pieces


def _prefetch(builder: Any, pointer: Any) -> None:
    """Ask for the memory some way ahead. A prefetch never faults, so it may reach past the tensor's end."""
    ahead = builder.gep(builder.bitcast(pointer, ir.IntType(8).as_pointer()), [_I64(_PREFETCH_BYTES)])
    prototype = ir.FunctionType(ir.VoidType(), [ahead.type, _I32, _I32, _I32])
    for_reading, every_cache, data = _I32(0), _I32(3), _I32(1)
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    builder.call(function, [ahead, for_reading, every_cache, data])


def _load(builder: Any, pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return builder.load(pieces[0], align=1)
    half = len(pieces) // 2
    return _join(builder, _load(builder, pieces[:half]), _load(builder, pieces[half:]))


def _store(builder: Any, pieces: list[Any], bits: Any) -> None:
    lanes = bits.type.count // len(pieces)
    for index, piece in enumerate(pieces):
        builder.store(_pick(builder, bits, list(range(index * lanes, (index + 1) * lanes))), piece, align=1)


def _cases(builder: Any, value: Any, cases: list[int]) -> Iterator[int]:
    """Yield each case with the builder inside the branch that runs when `value` equals it."""
    for case in cases:
        with builder.if_then(builder.icmp_signed("==", value, _I64(int(case)))):
            yield case


def _accumulate(builder: Any, fold: Fold, totals: Any, numbers: Any) -> Any:
    if fold in (Fold.SQUARES, Fold.SQUARES_AND_ZEROS):
        # The square of a float32 is exact in float64, so it makes no difference whether the CPU fuses this.
        return _llvm(builder, "fmuladd", numbers, numbers, totals)
    return builder.fadd(totals, _llvm(builder, "fabs", numbers))


def _across_lanes(builder: Any, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    while vector.type.count > 1:
        vector = combine(*_halves(builder, vector))
    return vector


def _count_zeros(builder: Any, bits: Any) -> Any:
    is_zero = builder.icmp_unsigned("==", _unsigned(builder, bits), _like(bits, 0))
    return builder.ctpop(builder.zext(builder.bitcast(is_zero, ir.IntType(bits.type.count)), _I64))


def _unsigned(builder: Any, bits: Any) -> Any:
    return builder.and_(bits, _like(bits, (1 << bits.type.element.width - 1) - 1))


def _decode(builder: Any, bits: Any, kind: int) -> Any:
    """Turn stored bits into float32, or float64 for that kind, in an order that `_encode` undoes."""
    lanes = bits.type.count
    if kind == FLOAT16:
        return _cast(builder, builder.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), _F32)
    if kind == BFLOAT16:
        bits = _to_upper_halves(builder, bits)
    return builder.bitcast(bits, ir.VectorType(_F64 if kind == FLOAT64 else _F32, lanes))


def _encode(builder: Any, numbers: Any, kind: int) -> Any:
    """Round to the nearest stored value, through float32 as torch does."""
    lanes = numbers.type.count
    if kind != FLOAT64:
        numbers = _cast(builder, numbers, _F32)
    if kind == FLOAT16:
        numbers = builder.fptrunc(numbers, ir.VectorType(ir.HalfType(), lanes))
    if kind == BFLOAT16:
        # A NaN survives only if its lower half is zero. That holds for bfloat16's own, and is asked of the factor.
        words = builder.bitcast(numbers, ir.VectorType(_I32, lanes))
        odd = builder.and_(builder.lshr(words, _like(words, 16)), _like(words, 1))
        return _from_upper_halves(builder, builder.add(words, builder.add(odd, _like(words, 0x7FFF))))
    return builder.bitcast(numbers, ir.VectorType(ir.IntType(_BITS[kind]), lanes))


def _to_upper_halves(builder: Any, bits: Any) -> Any:
    """Widen 16 bits to 32. Taking every other element first spares the CPU all moves between lanes."""
    lanes = bits.type.count
    if lanes == 1:
        return builder.shl(builder.zext(bits, ir.VectorType(_I32, 1)), _splat(_I32, 16, 1))
    pairs = builder.bitcast(bits, ir.VectorType(_I32, lanes // 2))
    return _join(builder, builder.shl(pairs, _like(pairs, 16)), builder.and_(pairs, _like(pairs, -1 << 16)))


def _from_upper_halves(builder: Any, words: Any) -> Any:
    stored = ir.VectorType(ir.IntType(16), words.type.count)
    if stored.count == 1:
        return builder.trunc(builder.lshr(words, _like(words, 16)), stored)
    low, high = _halves(builder, words)
    pairs = builder.or_(builder.lshr(low, _like(low, 16)), builder.and_(high, _like(high, -1 << 16)))
    return builder.bitcast(pairs, stored)


def _cast(builder: Any, numbers: Any, element: Any) -> Any:
    if numbers.type.element == element:
        return numbers
    convert = builder.fptrunc if numbers.type.element == _F64 else builder.fpext
    return convert(numbers, ir.VectorType(element, numbers.type.count))


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _join(builder: Any, low: Any, high: Any) -> Any:
    lanes = 2 * low.type.count
    return builder.shuffle_vector(low, high, ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes))))


def _halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    lanes = list(range(vector.type.count))
    return _pick(builder, vector, lanes[: len(lanes) // 2]), _pick(builder, vector, lanes[len(lanes) // 2 :])


def _like(vector: Any, value: int) -> Any:
    return _splat(vector.type.element, value, vector.type.count)


def _splat(element: Any, value: float, lanes: int) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def _llvm(builder: Any, name: str, *vectors: Any) -> Any:
    vector = vectors[0].type
    prototype = ir.FunctionType(vector, [vector] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}.v{vector.count}f64")
    return builder.call(function, vectors)

"""The table of pointers that the loops run over.

Asking a tensor for its address, size, dtype, device and strides costs half a microsecond in Python, far more than
reading a small gradient. DLPack's exchange API gives all five in one C call, through a versioned public interface.
"""

# Numba's stubs do not describe calls to intrinsics and C functions, and llvmlite has none.
# mypy: disable-error-code="call-arg, call-overload, import-untyped"

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter

from truestep._kernels._cpu._compile import converts_float16, kernel

Table = NDArray[np.int64]

# Columns. A last row holds the totals of COUNT and of blocks.
ADDRESS, COUNT, KIND, FIRST_BLOCK = range(4)
# Kinds. A row of kind OTHER has no blocks and is left to another path.
OTHER, FLOAT64, FLOAT32, BFLOAT16, FLOAT16 = range(5)
# The bytes in an element of each kind.
WIDTHS = np.array([0, 8, 4, 2, 2])
# Blocks are the same for any number of threads, and so is the order of every addition.
BLOCK = 1 << 15
HAS_FLOAT16 = converts_float16()

# A view of a tensor without memory reports its offset as its address. Most systems put no memory this low.
_LOW_ADDRESS = 1 << 40
_DL_CPU, _DL_FLOAT, _DL_BFLOAT = 1, 2, 4
_DL_TENSOR = np.dtype(
    [
        ("data", np.intp),
        ("device_type", np.int32),
        ("device_id", np.int32),
        ("ndim", np.int32),
        ("code", np.uint8),
        ("bits", np.uint8),
        ("lanes", np.uint16),
        ("shape", np.intp),
        ("strides", np.intp),
        ("byte_offset", np.int64),
    ],
    align=True,
)


class _ExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("previous", ctypes.c_void_p),
        ("owning_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object", ctypes.c_void_p),
    )


def describe(tensors: list[Tensor]) -> tuple[Table, list[int]]:
    """Return the table and the indices of the tensors that it leaves out. Keep `tensors` alive while using it."""
    table = np.zeros((len(tensors) + 1, 4), np.int64)
    others, low = _fill(id(tensors), id(Tensor), id(Parameter), _EXPORT, table)
    if low:
        for index in np.flatnonzero((table[:, ADDRESS] < _LOW_ADDRESS) & (table[:, KIND] != OTHER)).tolist():
            tensor = tensors[index]
            if table[index, COUNT] and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
                table[index] = 0
                others += 1
    _number_blocks(table)
    return table, np.flatnonzero(table[:-1, KIND] == OTHER).tolist() if others else []


def _find_export() -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    open_capsule = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    api = _ExchangeAPI.from_address(open_capsule(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
    if api.major != 1 or not api.dltensor_from_py_object:
        raise ImportError(f"torch offers version {api.major}.{api.minor} of DLPack's exchange API, and 1.x is needed")
    return int(api.dltensor_from_py_object)


_EXPORT = _find_export()
_list_item = types.ExternalFunction("PyList_GetItem", types.intp(types.intp, types.intp))
_type_of = types.ExternalFunction("PyObject_Type", types.intp(types.intp))
_release = types.ExternalFunction("Py_DecRef", types.void(types.intp))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())


@intrinsic
def _call(_: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the C function `int (*)(void *, void *)` at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, *pointers = arguments
        prototype = ir.FunctionType(ir.IntType(32), [pointer.type for pointer in pointers])
        return builder.call(builder.inttoptr(address, prototype.as_pointer()), pointers)

    return types.int32(types.intp, types.intp, types.intp), generate


@intrinsic
def _int64_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()))

    return types.int64(types.intp), generate


@numba.njit
def _kind(view: Any) -> int:
    if view.device_type != _DL_CPU or view.lanes != 1:
        return OTHER
    if view.code == _DL_BFLOAT and view.bits == 16:
        return BFLOAT16
    if view.code != _DL_FLOAT:
        return OTHER
    if view.bits == 16:
        return FLOAT16 if HAS_FLOAT16 else OTHER
    return FLOAT32 if view.bits == 32 else FLOAT64 if view.bits == 64 else OTHER


@numba.njit
def _count(view: Any) -> int:
    count = 1
    for dim in range(view.ndim):
        count *= _int64_at(view.shape + 8 * dim)
    return count


@numba.njit
def _is_dense(view: Any, count: int) -> bool:
    """Tell whether the elements fill one stretch of memory, in any order of the dimensions."""
    filled = 1
    while filled < count:
        before = filled
        for dim in range(view.ndim - 1, -1, -1):
            if _int64_at(view.strides + 8 * dim) == filled:
                filled *= _int64_at(view.shape + 8 * dim)
        if filled == before:
            return False
    return True


@kernel("UniTuple(int64, 2)(intp, intp, intp, intp, int64[:, ::1])", nogil=False)
def _fill(tensors: int, tensor_type: int, parameter_type: int, export: int, table: Table) -> tuple[int, int]:
    """Fill a row for each tensor that the loops can take. Return how many they cannot, and how many lie low."""
    views = np.empty(1, _DL_TENSOR)
    others = low = 0
    for index in range(len(table) - 1):
        tensor = _list_item(tensors, index)
        exact_type = _type_of(tensor)
        _release(exact_type)
        others += 1
        if exact_type != tensor_type and exact_type != parameter_type:
            continue
        if _call(export, tensor, views.ctypes.data):
            _clear_error()
            continue
        view = views[0]
        kind, count = _kind(view), _count(view)
        if kind == OTHER or not _is_dense(view, count):
            continue
        others -= 1
        low += count > 0 and view.data < _LOW_ADDRESS
        table[index, ADDRESS], table[index, COUNT], table[index, KIND] = view.data + view.byte_offset, count, kind
    return others, low


@kernel("void(int64[:, ::1])", nogil=False)
def _number_blocks(table: Table) -> None:
    for index in range(len(table) - 1):
        count = table[index, COUNT]
        table[index + 1, FIRST_BLOCK] = table[index, FIRST_BLOCK] + (count + BLOCK - 1) // BLOCK
        table[-1, COUNT] += count

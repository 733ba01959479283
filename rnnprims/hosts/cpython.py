"""Python's objects as compiled code reads them, by the ABIs of CPython and NumPy.

For one step of a small network, Python would take longer to describe the arrays than the kernels
take to run. All of this needs the GIL.
"""

import ctypes
import pkgutil

import numpy as np

from rnnprims.conf.ports import UNWANTED
from rnnprims.cpu.arguments import BFLOAT16_CODE, MAX_RANK, Tensor, dtype_code
from rnnprims.jit import intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, at, c_function, half_word, local, set_word, word
from rnnprims.runtime.records import Constants, Linked, Record

_HEADER, _TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__  # a header ends with the type
_WRITEABLE, _BIG_ENDIAN = 0x400, ord(">")
_NUMBERS = "?bBhHiIlLqQfd"  # NumPy's first types, by their numbers
_N_NUMBERS, _FIRST_USER_TYPE = len(_NUMBERS), 256

release_gil, take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
allocate, free = c_function("PyMem_Malloc"), c_function("PyMem_Free")
new_reference, drop_reference = c_function("Py_NewRef"), c_function("Py_DecRef")
call_object, raise_no_memory = c_function("PyObject_Vectorcall"), c_function("PyErr_NoMemory")
as_integer, new_tuple = c_function("PyLong_AsSsize_t"), c_function("PyTuple_New")
new_integer, clear_error = c_function("PyLong_FromSsize_t"), c_function("PyErr_Clear")
call_with = c_function("PyObject_CallOneArg")
set_item = c_function("PyTuple_SetItem", returns_int=True)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# `PyArray_Empty`, from the table of NumPy's C API, where every extension finds it.
_NUMPY_API = capsule_pointer(pkgutil.resolve_name("numpy._core._multiarray_umath:_ARRAY_API"), None)
NEW_NDARRAY = ctypes.c_int64.from_address(_NUMPY_API + 8 * 184).value


class Interpreter(Record):
    """Addresses that differ from process to process, so that cached code cannot hold them."""

    none: int
    false: int
    unwanted: int
    tuple: int
    ndarray: int
    dtype_codes: Constants


INTERPRETER = Linked(
    Interpreter(
        none=id(None),
        false=id(False),
        unwanted=id(UNWANTED),
        tuple=id(tuple),
        ndarray=id(np.ndarray),
        dtype_codes=np.array([dtype_code(np.dtype(char)) for char in _NUMBERS], np.int64),
    )
)


class _Ndarray(Record):
    """What follows the header. `ndim` and `flags` are C ints."""

    data: int
    ndim: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


@jit
def item_of(items: int, index: int) -> int:
    """Of a tuple."""
    return word(items + _TUPLE_ITEMS, index)


@jit
def is_tuple(python: Interpreter, value: int, length: int) -> bool:
    return word(value + _HEADER, -1) == python.tuple and word(value + _HEADER, 0) == length


@jit
def call_with_integers(function: int, first: int, integers: Words, count: int) -> int:
    """After the object `first`, unless that is null. Null if it has raised."""
    objects, is_whole = local(Words), True
    objects.first = first
    for index in range(count):
        set_word(objects, 1 + index, new_integer(word(integers, index)))
        is_whole &= word(objects, 1 + index) != 0
    start = intrinsics.address_of(objects) + 8 * (first == 0)
    result = call_object(function, start, count + (first != 0), 0) if is_whole else 0
    for index in range(count):
        drop_reference(word(objects, 1 + index))
    return result


@jit
def describe(python: Interpreter, value: int, tensor: Tensor) -> None:
    """Anything but a plain array of native numbers gets the dtype 0, which no check passes."""
    tensor.data = tensor.dtype = tensor.rank = tensor.writable = 0
    array = at(_Ndarray, value + _HEADER)
    if word(value + _HEADER, -1) != python.ndarray or array.ndim & 0xFF > MAX_RANK:
        return
    # A dtype goes on with its scalar type, four chars of which the second is its own and the third
    # is the byte order, and its number.
    chars, number = half_word(array.dtype + _HEADER, 2), half_word(array.dtype + _HEADER, 3)
    is_bfloat16 = number >= _FIRST_USER_TYPE and chars & 0xFF00 == BFLOAT16_CODE & 0xFF00
    if (0 <= number < _N_NUMBERS or is_bfloat16) and chars >> 16 & 0xFF != _BIG_ENDIAN:
        tensor.data = array.data
        tensor.dtype = BFLOAT16_CODE if is_bfloat16 else word(python.dtype_codes, number)
        tensor.rank, tensor.writable = array.ndim & 0xFF, array.flags & _WRITEABLE
        for index in range(tensor.rank):
            axis = tensor.axes[index]
            axis.size, axis.stride = word(array.shape, index), word(array.strides, index)

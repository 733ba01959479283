"""A call's arguments as compiled code has them, and their check against the ports."""

import collections
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnprims.conf.parameters import Source
from rnnprims.conf.ports import (
    ABSENT,
    BUFFER,
    COLUMN,
    FINITE,
    NARROW,
    OPAQUE,
    POSITION,
    REQUIRED,
    STRIDED,
    WRITTEN,
    Arguments,
    Ports,
)
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, address_of, half_word, local, set_word, table_at, word
from rnnprims.runtime.records import Constants, Record, Table, Trailing

MAX_RANK = 4
BFLOAT16_CODE = ord("E") << 8 | 2  # its kind is that of any bytes, so its character stands in
_STATE, _STATE_OUT = POSITION("state"), POSITION("state_out")
_FLOAT32_EXPONENT = 0x7F800000


def dtype_code(dtype: np.dtype) -> int:
    return BFLOAT16_CODE if dtype.char == "E" else ord(dtype.kind) << 8 | dtype.itemsize


INT32_CODE = dtype_code(np.dtype(np.int32))


class Axis(Record):
    size: int
    stride: int = 0  # in bytes


class Tensor(Record):
    alignment = 128  # which leaves room for the axes

    data: int
    dtype: int  # a `dtype_code`, or 0 for what is no array of numbers
    writable: int
    rank: int
    begin: int = 0  # the check puts the bounds of its bytes here
    end: int = 0
    axes: Trailing[Axis]


def tensor_record(array: np.ndarray) -> Tensor:
    """It does not keep the array alive."""
    axes = tuple(Axis(size=n, stride=s) for n, s in zip(array.shape, array.strides, strict=True))
    code = dtype_code(array.dtype)
    return Tensor(data=array.ctypes.data, dtype=code, writable=1, rank=array.ndim, axes=axes)


class ExecArgs(Record):
    """`Arguments`, role by role: the address of its tensor, or of the first of its tuple. What is
    absent is null."""

    __annotations__ = dict.fromkeys(Arguments._fields, Table[Tensor])
    if TYPE_CHECKING:

        def __getattr__(self, role: str) -> Any: ...
        def __setattr__(self, role: str, tensor: object) -> None: ...


class CallSizes(Record):
    """As `ports.Sizes`."""

    steps: int
    batch: int
    rows: int
    workspace: int
    scratchpad: int


class PortSpec(Record):
    """A `Port`. Its `axes` go on in the words that follow."""

    alignment = 8 * (6 + MAX_RANK)

    role: int
    index: int
    count: int  # of its role's tuple, or 0 for a bare array
    usage: int
    dtype: int
    rank: int


def port_table(forms: list[Ports]) -> Constants:
    """Of `PortSpec`, form after form."""
    counts = collections.Counter(port.role for port in forms[0] if port.index is not None)
    rows = [
        (POSITION(role), index or 0, counts[role], usage, dtype_code(dtype), len(axes), *axes)
        + (0,) * (MAX_RANK - len(axes))
        for ports in forms
        for role, _, dtype, axes, usage, index in ports
    ]
    return np.array(rows, np.int64)


@jit
def axis_of(port: PortSpec, index: int) -> int:
    return word(port, 6 + index)


@jit
def size_along(port: PortSpec, index: int, sizes: CallSizes) -> int:
    axis = axis_of(port, index)
    return axis if axis >= 0 else word(sizes, -1 - axis)


@jit
def tensor_of(args: ExecArgs, port: PortSpec) -> Tensor:
    """Of a role that is present."""
    return table_at(Tensor, word(args, port.role))[port.index]


@jit
def data_of(tensor: Tensor) -> int:
    return tensor.data if address_of(tensor) else 0


@jit
def itemsize_of(tensor: Tensor) -> int:
    return tensor.dtype & 0xFF


@jit
def stride_of(tensor: Tensor, axis: int) -> int:
    return tensor.axes[axis].stride if axis >= 0 else 0


@jit
def start_of(tensor: Tensor, source: Source) -> int:
    """The address of a gate's first weight in this parameter."""
    start = tensor.data + source.start * stride_of(tensor, source.gate_axis)
    return (
        start
        + source.first_k * stride_of(tensor, source.k_axis)
        + source.first_unit * stride_of(tensor, source.unit_axis)
    )


@jit
def column_of(tensor: Tensor, row: int, column: int) -> int:
    """The address of an element of a dense array. Rows are counted over all axes but the last."""
    return tensor.data + (row * tensor.axes[tensor.rank - 1].size + column) * itemsize_of(tensor)


@jit
def describe_dense(tensor: Tensor, dtype: int, rank: int, shape: int) -> int:
    """An array in C order, but for its data. `shape` points to its sizes. Gives its bytes."""
    tensor.dtype, tensor.rank, size = dtype, rank, dtype & 0xFF
    for index in range(rank - 1, -1, -1):
        tensor.axes[index].size, tensor.axes[index].stride = word(shape, index), size
        size *= word(shape, index)
    return size


@jit
def shape_like(tensor: Tensor, port: PortSpec, sizes: CallSizes) -> int:
    """The same for a writable one that the port would take."""
    shape, tensor.writable = local(Words), 1
    for index in range(port.rank):
        set_word(shape, index, size_along(port, index, sizes))
    return describe_dense(tensor, port.dtype, port.rank, address_of(shape))


@jit
def _has_form(tensor: Tensor, port: PortSpec, sizes: CallSizes) -> bool:
    if tensor.dtype != port.dtype and not (port.usage & NARROW and tensor.dtype == INT32_CODE):
        return False
    is_column = port.usage & COLUMN and tensor.rank == port.rank + 1
    if tensor.rank != port.rank and not (is_column and tensor.axes[port.rank].size == 1):
        return False
    fits = True
    for index in range(port.rank):
        fits &= tensor.axes[index].size == size_along(port, index, sizes)
    return fits


@jit
def is_acceptable(args: ExecArgs, port: PortSpec, sizes: CallSizes) -> bool:
    if not word(args, port.role):
        return not port.usage & REQUIRED
    tensor = tensor_of(args, port)
    size, in_c_order = itemsize_of(tensor), True
    begin, end = tensor.data, tensor.data + size
    for index in range(tensor.rank - 1, -1, -1):
        axis = tensor.axes[index]
        in_c_order &= axis.size == 1 or axis.stride == size
        size, span = size * axis.size, (axis.size - 1) * axis.stride
        begin, end = begin + min(span, 0), end + max(span, 0)
    tensor.begin, tensor.end = begin if size else 0, end if size else 0
    if port.usage & BUFFER:
        fits = size >= size_along(port, 0, sizes)
    else:
        fits = _has_form(tensor, port, sizes) and not port.usage & ABSENT
    fits &= in_c_order or size == 0 or port.usage & STRIDED != 0
    fits &= tensor.writable != 0 or port.usage & WRITTEN == 0
    if fits and port.usage & FINITE and itemsize_of(tensor) == 4:
        for index in range(size // 4):
            fits &= half_word(tensor.data, index) & _FLOAT32_EXPONENT != _FLOAT32_EXPONENT
    return fits


@jit
def find_overlap(args: ExecArgs, ports: Table[PortSpec], count: int) -> int:
    """1 plus the role of the first output whose bounds meet another array's, or else 0. A final
    state may replace the initial one."""
    for index in range(count):
        output = ports[index]
        if not (output.usage & WRITTEN and word(args, output.role)):
            continue
        ours, is_state = tensor_of(args, output), output.role == _STATE_OUT
        for position in range(count):
            other = ports[position]
            if position != index and word(args, other.role) and not other.usage & OPAQUE:
                theirs = tensor_of(args, other)
                if ours.begin < theirs.end and theirs.begin < ours.end:
                    replaces = is_state and other.role == _STATE and output.index == other.index
                    if not (replaces and ours.data == theirs.data):
                        return 1 + output.role
    return 0

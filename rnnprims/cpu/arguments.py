"""A call's arguments as compiled code has them, and their check against the signature."""

import numpy as np

from rnnprims.conf.signature import POSITION, Signature
from rnnprims.conf.usage import BUFFER, FINITE, OPAQUE, REQUIRED, STRIDED, WRITTEN
from rnnprims.cpu.codegen.intrinsics import address_of, half_word, table_at, word
from rnnprims.cpu.jit import jit
from rnnprims.runtime.records import NULL, Constants, Pointer, Record, Table, Trailing

MAX_RANK = 4
BFLOAT16_CODE = ord("E") << 8 | 2  # its kind is that of any bytes, so its character stands in
_STATE, _STATE_OUT = POSITION("state"), POSITION("state_out")
_FLOAT32_EXPONENT = 0x7F800000


def dtype_code(dtype: np.dtype) -> int:
    return BFLOAT16_CODE if dtype.char == "E" else ord(dtype.kind) << 8 | dtype.itemsize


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


class ExecArgs(Record):
    """`Arguments`, field by field. What is absent is null."""

    weights: Pointer[Tensor]
    x: Pointer[Tensor]
    y: Pointer[Tensor]
    state: Table[Tensor]
    state_out: Table[Tensor]
    lengths: Pointer[Tensor] = NULL
    attention: Pointer[Tensor] = NULL
    scratchpad: Pointer[Tensor]
    workspace: Pointer[Tensor] = NULL
    receipt: Pointer[Tensor] = NULL
    dx: Pointer[Tensor] = NULL
    diff_gates: Pointer[Tensor] = NULL
    diff_weights: Table[Tensor] = NULL


class _Form(Record):
    alignment = 16 + 8 * MAX_RANK  # the shape follows

    dtype: int
    rank: int  # -1 if no array has this form


class Expected(Record):
    """A `ArgumentSpec`, as tensor `index` of the `count` in a field of `ExecArgs`."""

    field: int
    index: int
    count: int
    usage: int
    first: _Form
    second: _Form


def expected_table(signature: Signature) -> Constants:
    rows = []
    for field, specs in enumerate(signature.values()):
        for index, (_, usage, forms) in enumerate(specs):
            rows.append([field, index, len(specs), usage])
            for dtype, shape in forms:
                rows[-1] += dtype_code(dtype), len(shape), *shape, *[0] * (MAX_RANK - len(shape))
            rows[-1] += [-1] * (2 + MAX_RANK) * (2 - len(forms))
    return np.array(rows, np.int64)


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
def _has_form(tensor: Tensor, form: _Form) -> bool:
    fits = tensor.dtype == form.dtype and tensor.rank == form.rank
    for axis in range(form.rank if fits else 0):
        fits &= tensor.axes[axis].size == word(form, 2 + axis)
    return fits


@jit
def is_acceptable(tensor: Tensor, expected: Expected) -> bool:
    size, in_c_order = itemsize_of(tensor), True
    begin, end = tensor.data, tensor.data + size
    for index in range(tensor.rank - 1, -1, -1):
        axis = tensor.axes[index]
        in_c_order &= axis.size == 1 or axis.stride == size
        size, span = size * axis.size, (axis.size - 1) * axis.stride
        begin, end = begin + min(span, 0), end + max(span, 0)
    tensor.begin, tensor.end = begin if size else 0, end if size else 0
    if expected.usage & BUFFER:
        fits = size >= word(expected.first, 2)
    else:
        fits = _has_form(tensor, expected.first) or _has_form(tensor, expected.second)
    fits &= in_c_order or size == 0 or expected.usage & STRIDED != 0
    fits &= tensor.writable != 0 or expected.usage & WRITTEN == 0
    if fits and expected.usage & FINITE and itemsize_of(tensor) == 4:
        for index in range(size // 4):
            fits &= half_word(tensor.data, index) & _FLOAT32_EXPONENT != _FLOAT32_EXPONENT
    return fits


@jit
def _overlaps(args: ExecArgs, output: Expected, other: Expected) -> bool:
    """By their bounds. A final state may replace the initial one."""
    ours = table_at(Tensor, word(args, output.field))[output.index]
    theirs = table_at(Tensor, word(args, other.field))[other.index]
    replaces = output.field == _STATE_OUT and other.field == _STATE and output.index == other.index
    if replaces and ours.data == theirs.data:
        return False
    return ours.begin < theirs.end and theirs.begin < ours.end


@jit
def check(args: ExecArgs, table: Table[Expected], count: int, overlaps: int) -> int:
    """0, or 1 plus the position of a field that is not as expected."""
    for index in range(count):
        expected, tensors = table[index], word(args, table[index].field)
        if tensors:
            if not is_acceptable(table_at(Tensor, tensors)[expected.index], expected):
                return 1 + expected.field
        elif expected.usage & REQUIRED:
            return 1 + expected.field
    for index in range(count if overlaps else 0):
        output = table[index]
        for other in range(count if output.usage & WRITTEN and word(args, output.field) else 0):
            is_searched = word(args, table[other].field) and not table[other].usage & OPAQUE
            if is_searched and other != index and _overlaps(args, output, table[other]):
                return 1 + output.field
    return 0

"""The usual call, with as little Python as possible.

For one step of a small network, the general checks take longer than the arithmetic. A shortcut is
made once a call of some shape has passed them. Compiled code then only asks whether the arrays are
exactly what the kernels take, and leaves anything else, and so every error, to the general path.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import empty

from rnnprims.conf.call import Call
from rnnprims.cpu import grid
from rnnprims.cpu.codegen.intrinsics import Record, as_array, at, c_function, call, word
from rnnprims.cpu.jit import Address, Object, entry, helper
from rnnprims.runtime import forks, parallelism
from rnnprims.runtime.memory import scratch

__all__: list[str] = []

Shortcut = Callable[[np.ndarray, Any], tuple[np.ndarray, Any] | None]

_HEADER = object.__basicsize__  # which ends with the type
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_NO_STATE = object()
_release_gil = c_function("PyEval_SaveThread")
_take_gil = c_function("PyEval_RestoreThread")


class _Ndarray(Record):
    """What follows the header of an array, by NumPy's ABI. `ndim` and `flags` are C ints."""

    data: int
    ndim: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


class _Form(Record):
    ndim: int
    shape: int  # table
    nbytes: int


class _Usual(Record):
    function: int  # `grid.forward`, and its first arguments
    plan: int
    splits: int
    weights: int
    threads: int  # that the splits were made for
    limit: int  # the address of the number allowed now
    array_type: int  # objects
    dtype: int
    no_state: int
    x: _Form
    y: _Form
    h: _Form
    c: _Form


@helper
def _data(usual: _Usual, value: int, form: _Form, flags: int) -> int:
    """The first byte of an array of this form, 0 for no state, and -1 for anything else."""
    if value == usual.no_state:
        return 0
    if word(value + _HEADER, -1) != usual.array_type:
        return -1
    array = at(_Ndarray, value + _HEADER, 0)
    if array.dtype != usual.dtype or array.flags & flags != flags or array.ndim & 0xFF != form.ndim:
        return -1
    for axis in range(form.ndim):
        if word(array.shape, axis) != word(form.shape, axis):
            return -1
    return array.data


@entry
def _run(
    record: Address,
    scratchpad: Address,
    h_out: Address,
    c_out: Address,
    h: Object,
    c: Object,
    x: Object,
    y: Object,
) -> bool:
    usual = at(_Usual, record, 0)
    h_in, c_in = _data(usual, h, usual.h, _C_CONTIGUOUS), _data(usual, c, usual.c, _C_CONTIGUOUS)
    source = _data(usual, x, usual.x, _C_CONTIGUOUS)
    target = _data(usual, y, usual.y, _C_CONTIGUOUS | _WRITEABLE)
    overlap = source < target + usual.y.nbytes and target < source + usual.x.nbytes
    if (h_in | c_in | source | target) < 0 or overlap or word(usual.limit, 0) != usual.threads:
        return False
    thread = _release_gil()
    call(
        usual.function, usual.plan, usual.splits, usual.weights, 0, 0, 0, 0,
        scratchpad, h_in, c_in, h_out, c_out, source, target,
    )  # fmt: skip
    _take_gil(thread)
    return True


@forks.prepares
def bind(
    arrays: Sequence[np.ndarray], dtype: np.dtype, shapes: Sequence[tuple[int, ...]]
) -> Callable[..., bool]:
    """`run(scratchpad, h_out, c_out, h, c, x, y)`, which tells whether it ran the call.

    `arrays` are the plan, the splits and the weights. `shapes` are those of x, y, h and c.
    """
    tables = [np.array(shape, np.int64) for shape in shapes]
    x, y, h, c = (
        _Form(ndim=len(shape), shape=table.ctypes.data, nbytes=math.prod(shape) * dtype.itemsize)
        for shape, table in zip(shapes, tables, strict=True)
    )
    plan, splits, weights = (array.ctypes.data for array in arrays)
    usual = _Usual(
        function=grid.forward.address, plan=plan, splits=splits, weights=weights,
        threads=parallelism.allowance(), limit=ctypes.addressof(parallelism.limit),
        array_type=id(np.ndarray), dtype=id(dtype), no_state=id(_NO_STATE), x=x, y=y, h=h, c=c,
    )  # fmt: skip
    return partial(_run.compiled, as_array([usual], points_to=[*arrays, *tables, dtype]))


def network_shortcut(
    run: Callable[..., bool], call: Call, dtype: np.dtype, scratch_bytes: int
) -> Shortcut:
    """For a cell with one or two states."""
    y_shape, h_shape, c_shape = call.y_shape, call.state_shapes[0], call.state_shapes[-1]
    no_states = _NO_STATE, _NO_STATE

    def with_h(x: np.ndarray, state: Any) -> tuple[np.ndarray, Any] | None:
        y, h_out = empty(y_shape, dtype), empty(h_shape, dtype)
        h = _NO_STATE if state is None else state
        return (y, h_out) if run(scratch(scratch_bytes), h_out, None, h, _NO_STATE, x, y) else None

    def with_h_and_c(x: np.ndarray, state: Any) -> tuple[np.ndarray, Any] | None:
        if state is not None and (type(state) is not tuple or len(state) != 2):
            return None
        h, c = state or no_states
        y, h_out, c_out = empty(y_shape, dtype), empty(h_shape, dtype), empty(c_shape, dtype)
        return (
            (y, (h_out, c_out)) if run(scratch(scratch_bytes), h_out, c_out, h, c, x, y) else None
        )

    return with_h if len(call.state_shapes) == 1 else with_h_and_c

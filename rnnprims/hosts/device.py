"""The host for Python's arrays on a GPU. It is Python, since the arrays are other libraries'."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.checks import Role
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.ports import (
    BUFFER,
    OFFSET,
    ON_HOST,
    RESULT,
    SEED,
    STAMP,
    STRIDED,
    UNWANTED,
    WRITTEN,
    Arguments,
    Sizes,
)
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.target import LINE
from rnnprims.cpu.timetable import RowOrder, SortedRow, count_rows, order_rows
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.engine import CudaExecutable
from rnnprims.cuda.executor import Executor, Words
from rnnprims.cuda.pack import packing
from rnnprims.cuda.row_table import SortedRows
from rnnprims.cuda.runtime import stamps
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.engine import Entry
from rnnprims.hosts.device_arrays import Backend, backend_of
from rnnprims.jit import executors
from rnnprims.jit.intrinsics import local, size_of, table_at, zero_bytes
from rnnprims.runtime.backend import Array


@executors.jit
def fill_tables(
    steps: int, batch: int, directions: int, reverses: int, length_bytes: int, lengths: int,
    batch_sizes: int, resets: int, mask: int, rows: int, first_rows: int, timetable: int,
) -> int:  # fmt: skip
    """1 if it has filled the last three, 0 if the call is not ragged, and -1 for bad arrays."""
    order = local(RowOrder)
    zero_bytes(order, size_of(RowOrder))
    order.steps, order.batch, order.directions, order.reverses = steps, batch, directions, reverses
    order.length_bytes, order.lengths, order.batch_sizes = length_bytes, lengths, batch_sizes
    order.resets, order.mask, order.sorted = resets, mask, table_at(SortedRow, rows)
    order.first_rows, order.timetable = first_rows, timetable
    is_sound = count_rows(order) and (not order.is_ragged or order_rows(order))
    return order.is_ragged if is_sound else -1


@functools.cache
def _compiled_fill() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 13)(executors.load(fill_tables)[0])


def _sorted_rows(conf: RnnConf, given: Arguments, sizes: Sizes) -> SortedRows | None:
    lengths, batch_sizes, resets, mask = given.lengths, given.batch_sizes, given.resets, given.mask
    steps, batch, is_timed = sizes.steps, sizes.batch, resets is not None or mask is not None
    if lengths is None and batch_sizes is None and not is_timed:
        return None
    rows = np.empty((batch, 2), np.int64)
    first_rows = None if batch_sizes is None else np.empty(steps, np.int64)
    timetable = np.empty((conf.n_dir, steps + 1, batch), np.int64) if is_timed else None
    arrays = lengths, batch_sizes, resets, mask, rows, first_rows, timetable
    found = _compiled_fill()(
        steps, batch, conf.n_dir, conf.is_reverse(0), 0 if lengths is None else lengths.itemsize,
        *[0 if array is None else array.ctypes.data for array in arrays],
    )  # fmt: skip
    if found < 0:
        raise RuntimeError("lengths: expected an array that does not change during the call")
    keys = rows[:, 0]
    return SortedRows(keys & 0xFFFFFFFF, -(keys >> 32), first_rows, timetable) if found else None


def _words_of(backend: Backend, arrays: Sequence[Array], usage: int, reads: bool) -> list[int]:
    words = backend.locate(arrays, reads, usage & WRITTEN != 0)
    if usage & STRIDED:
        return [w for at, a in zip(words, arrays, strict=True) for w in (at, *backend.strides(a))]
    return words


def _open_workspace(
    executor: Executor, given: Arguments, array: Array, nbytes: int, words: Words, stream: int
) -> None:
    """Moves its word to where the regions start. Forward also fills in the receipt and the seed."""
    receipt, (start,) = given.receipt, words["workspace"]
    seed, stamp, offset = int(receipt[SEED]), int(receipt[STAMP]), int(receipt[OFFSET])
    if executor.conf.is_fwd:
        receipt[OFFSET] = offset = -start % LINE
        if stamp:
            stamps.note(array, start, nbytes, stamp)
        if "seed" in words:
            words["seed"] = [0, *words["seed"], 0]
        else:
            words["seed"] = executor.seed_words(seed, seed == stamp, stream)
    elif (start + offset) % VECTOR or not (0 <= offset < LINE and stamps.is_intact(array, stamp)):
        raise ValueError(
            "result: expected the workspace that its forward call filled, found another call's"
        )
    words["workspace"] = [start + offset]


def _run(
    executable: CudaExecutable, backend: Backend, given: Arguments, roles: Sequence[Role],
    sizes: Sizes,
) -> tuple[Any, ...]:  # fmt: skip
    """Allocates the results that are not given, and gives the executor the words of all arrays."""
    sizes, groups = executable.plan(sizes, _sorted_rows(executable.conf, given, sizes))
    device, executor = executable.device, groups[0].executor
    words: Words = {}
    held: dict[str, Any] = {}
    if given.weights is not None and given.weights.device is not device:
        raise ValueError(
            f"packed: expected weights on cuda:{device.ordinal}, "
            f"found them on cuda:{given.weights.device.ordinal}"
        )
    with device:
        for role, position, usage, is_bare, ports in roles:
            value = given[position]
            if value is None and usage & RESULT:
                arrays = [
                    backend.empty_bytes(*shape) if usage & BUFFER else backend.empty(shape, dtype)
                    for _, _, dtype, axes, _, _ in ports
                    for shape in [sizes.of(axes)]
                ]
                value = arrays[0] if is_bare else tuple(arrays)
            elif value is None and role == "scratchpad":
                arrays = [value := backend.temporary(sizes.scratchpad)]
            elif value is None or value is UNWANTED or role in ON_HOST:
                continue
            else:
                arrays = [value] if is_bare else value
                if usage & BUFFER and ports[0].axes[0] < 0:  # its size was not known before
                    backend.check_bytes(ports[0].name, value, sizes.of(ports[0].axes)[0], False)
            reads = not usage & WRITTEN or (
                role == "dparameters" and executable.convention.accumulates
            )
            held[role], words[role] = value, _words_of(backend, arrays, usage, reads)
        for index in executor.conf.read_by_vectors:
            if words["parameters"][index] % VECTOR:  # a view into a flat buffer, as FSDP makes
                copy = held[f"copy {index}"] = backend.copy(given.parameters[index])
                (words["parameters"][index],) = backend.locate([copy], True, False)
        stream = backend.stream
        if given.receipt is not None:
            _open_workspace(executor, given, held["workspace"], sizes.workspace, words, stream)
        executable.execute(sizes, groups, words, stream)
        backend.finish()
    return tuple(map(held.get, executable.checks.results))


def bind(executable: CudaExecutable, framework: Backend | None = None) -> Entry:
    """A framework gives the backend of all its calls. Otherwise x decides."""
    _compiled_fill()

    def entry(*values: Any) -> tuple[Any, ...]:
        given = Arguments(*values)
        backend = framework or backend_of(given.x, executable.device)
        return executable.checks.run(functools.partial(_run, executable, backend), given, backend)

    return entry


def pack(layout: WeightsLayout, weights: Sequence[Mapping[str, Array]]) -> Buffer:
    """Device arrays are packed on their own device and stream, and NumPy's on the current one."""
    pairs = zip(weights, layout.shapes, strict=True)
    plain = [cell[name] for cell, shapes in pairs for name, _ in shapes]
    backend = backend_of(plain[0])
    with backend.device:
        packed, words = backend.lasting(layout.size), _words_of(backend, plain, STRIDED, True)
        packing(backend.device, layout).replay([packed.address, *words], backend.stream)
        backend.finish()
    return packed

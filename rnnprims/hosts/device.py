"""The host for Python's arrays on a GPU. It is Python, since the arrays are other libraries'.

A usual call on tensors is admitted here. The checks see any other, to say what is wrong or mend it.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.checks import Role
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.ports import (
    FINITE,
    OFFSET,
    ON_HOST,
    REQUIRED,
    RESULT,
    STRIDED,
    UNWANTED,
    WRITTEN,
    Arguments,
    Form,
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
from rnnprims.hosts.device_arrays import Backend, TorchBackend, backend_of
from rnnprims.jit import executors
from rnnprims.jit.intrinsics import local, size_of, table_at, zero_bytes
from rnnprims.runtime.backend import NUMPY, Array


@executors.jit
def fill_tables(
    steps: int, batch: int, directions: int, reverses: int, length_bytes: int, lengths: int,
    batch_sizes: int, resets: int, mask: int, rows: int, first_rows: int, timetable: int,
) -> int:  # fmt: skip
    """1 if it has filled the last three, 0 if the call is not ragged, and -1 for bad arrays."""
    order = local(RowOrder)
    zero_bytes(order, size_of(RowOrder))
    order.steps, order.batch = steps, batch
    order.n_directions, order.reverses = directions, reverses
    order.length_bytes, order.lengths, order.batch_sizes = length_bytes, lengths, batch_sizes
    order.resets, order.mask, order.sorted_rows = resets, mask, table_at(SortedRow, rows)
    order.first_rows, order.timetable = first_rows, timetable
    is_sound = count_rows(order) and (not order.ragged or order_rows(order))
    return order.ragged if is_sound else -1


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
    seed, stamp, offset, _ = receipt.tolist()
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


class _DeviceEntry:
    def __init__(self, executable: CudaExecutable, framework: Backend | None = None) -> None:
        """A framework gives the backend of all its calls. Otherwise x decides."""
        self._executable, self._checks, self._framework = executable, executable.checks, framework
        self._provided: dict[Form, list[Role]] = {
            form: [role for role in roles if role[2] & RESULT or role[0] == "scratchpad"]
            for form, roles in self._checks.roles.items()
        }
        _compiled_fill()

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        given, device = Arguments(*values), self._executable.device
        backend = self._framework or backend_of(given.x, device)
        with device:
            if type(backend) is TorchBackend and (results := self._run_usual(backend, given)):
                return results
            return self._checks.run(functools.partial(self._run_checked, backend), given, backend)

    def _run_usual(self, backend: TorchBackend, given: Arguments) -> tuple[Any, ...] | None:
        """Only if the call gives no outputs, and kernels can read its inputs as they are."""
        (form, sizes), words = self._checks.sizes_of(given), {}
        for role, position, usage, is_bare, ports in self._checks.roles[form]:
            if (value := given[position]) is None:
                if usage & REQUIRED:
                    return None
            elif role in ON_HOST:
                if (checked := self._checks.check(ports[0], value, sizes, NUMPY)) is not value:
                    given = given._replace(**{role: checked})
            elif role == "weights" and type(value) is Buffer and value.nbytes >= ports[0].axes[0]:
                words[role] = [value.address]
            elif value is not UNWANTED:
                if usage & (WRITTEN | FINITE) or role in ("weights", "gates", "gates_out"):
                    return None
                arrays = value if type(value) is tuple and not is_bare else (value,)
                if (found := backend.locate_usual(arrays, ports, sizes)) is None:
                    return None
                words[role] = found
        return self._run(backend, given, form, sizes, words)

    def _run_checked(
        self, backend: Backend, given: Arguments, form: Form, sizes: Sizes
    ) -> tuple[Any, ...]:
        words = {}
        for role, position, usage, is_bare, _ in self._checks.roles[form]:
            if not ((value := given[position]) is None or value is UNWANTED or role in ON_HOST):
                adds = role == "dparameters" and self._executable.convention.accumulates
                arrays, reads = [value] if is_bare else value, adds or not usage & WRITTEN
                words[role] = _words_of(backend, arrays, usage, reads)
        return self._run(backend, given, form, sizes, words)

    def _run(
        self, backend: Backend, given: Arguments, form: Form, sizes: Sizes, words: Words
    ) -> tuple[Any, ...]:
        """Allocates the results that are not given. `words` are those of the other arrays."""
        executable, weights, workspace, held = self._executable, given.weights, given.workspace, {}
        sizes, groups = executable.plan(sizes, _sorted_rows(executable.conf, given, sizes))
        if weights is not None and weights.device is not executable.device:
            raise ValueError(
                f"packed: expected weights on cuda:{executable.device.ordinal}, "
                f"found them on cuda:{weights.device.ordinal}"
            )
        if workspace is not None and getattr(workspace, "nbytes", 0) < sizes.workspace:
            backend.check_bytes("result.workspace", workspace, sizes.workspace, False)
        for role, position, usage, is_bare, ports in self._provided[form]:
            if given[position] is None:
                if role == "scratchpad":
                    arrays = [backend.temporary(sizes.scratchpad)]
                elif role == "workspace":
                    arrays = [workspace := backend.empty_bytes(sizes.workspace)]
                else:
                    arrays = [backend.empty(sizes.of(port.axes), port.dtype) for port in ports]
                held[role] = arrays[0] if is_bare else tuple(arrays)
                words[role] = _words_of(backend, arrays, usage, False)
        executor, stream = groups[0][0], backend.stream
        for index in executor.conf.read_by_vectors:
            if words["parameters"][index] % VECTOR:  # a view into a flat buffer, as FSDP makes
                copy = held[f"copy {index}"] = backend.copy(given.parameters[index])
                (words["parameters"][index],) = backend.locate([copy], True, False)
        if workspace is not None:
            _open_workspace(executor, given, workspace, sizes.workspace, words, stream)
        executable.execute(sizes, groups, words, stream)
        backend.finish()
        return tuple(map(held.get, self._checks.results))


bind = _DeviceEntry


def pack(layout: WeightsLayout, weights: Sequence[Mapping[str, Array]]) -> Buffer:
    """Device arrays are packed on their own device and stream, and NumPy's on the current one."""
    pairs = zip(weights, layout.shapes, strict=True)
    plain = [cell[name] for cell, shapes in pairs for name, _ in shapes]
    backend = backend_of(plain[0] if plain else np.empty(0))
    with backend.device:
        packed = backend.lasting(layout.size)
        words = _words_of(backend, plain, STRIDED, True) if plain else []
        packing(backend.device, layout).replay([packed.address, *words], backend.stream)
        backend.finish()
    return packed

"""The host for Python's arrays on the CPU: NumPy's, and a framework's tensors through DLPack.

An entry is a builtin. It describes the arrays, allocates the results that are not given, and runs
without the GIL unless it is brief. Python sees a call only if it is refused, to say why or mend it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rnnprims.conf.layout import WeightsLayout, is_matrix
from rnnprims.conf.ports import BUFFER, OPAQUE, POSITION, RESULT, WRITTEN, Arguments, Ports
from rnnprims.cpu.arguments import PortSpec, Tensor, describe_dense, size_along
from rnnprims.cpu.engine import CpuExecutable, link_packer
from rnnprims.cpu.entry import Binding, Call, admit, execute, open_call
from rnnprims.cpu.threading import pool
from rnnprims.engine import Entry
from rnnprims.hosts import cpython, dlpack
from rnnprims.hosts.cpython import INTERPRETER, Interpreter, call_object, drop_reference, item_of
from rnnprims.jit import executors, intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import Words, address_of, at, local, set_word, size_of, table_at, word
from rnnprims.runtime import memory, parallelism
from rnnprims.runtime.backend import NUMPY, Array, ArrayBackend
from rnnprims.runtime.memory import SURELY_FITS
from rnnprims.runtime.records import Constants, Function, Linked, Pointer, Record, Table, Trailing

_SCRATCHPAD = POSITION("scratchpad")
_BRIEF_BYTES = 256 << 10  # take a few microseconds, so handing the GIL over would not pay
_ROOM = 32 * Tensor.alignment  # on the stack, so that a forward call need not wait for `malloc`


class Framework(NamedTuple):
    """Its threads are OpenMP's, and it allocates the results."""

    tensor_class: type
    backend: ArrayBackend
    new_like: Callable[..., Array]  # (x, *sizes)
    new_buffer: Callable[[int], Array]
    is_unreadable: Callable[[Array], bool]  # its memory does not hold its values
    count_threads: Callable[[], int]


class _Host(Record):
    """Python's objects stand here as their ids."""

    python: Pointer[Interpreter]
    binding: Pointer[Binding]
    pool: Pointer[pool.Pool]
    limit: Constants  # `parallelism.LIMIT`
    checks_overlap: int
    slots: Constants  # by role: its place among the results, or -1
    n_results: int
    dtypes: int  # a tuple, by port
    refused: int  # takes the call's arguments
    requires: int  # a tuple, by port, of what raises unless so many bytes fit
    new_ndarray: Function
    new_like: int
    new_buffer: int
    take_spare: int  # a scratchpad
    give_back: int
    new_scratch: int
    most_kept_bytes: int  # of a scratchpad
    describe: Function  # the framework's, for DLPack; or 0
    is_unreadable: int
    count_threads: int


class _PythonCall(Record):
    alignment = _ROOM + 1024

    host: Pointer[_Host]
    values: int
    count: int
    tensors: Table[Tensor]  # by port
    results: int  # a tuple
    scratch: int  # an array that the call has taken, or null
    call: Call
    room: Trailing[Tensor]


@jit
def call_from_python(closure: int, values: int, count: int) -> int:
    own, host = local(_PythonCall), at(_Host, cpython.as_integer(item_of(closure, 0)))
    own.host, own.values, own.count, own.results, own.scratch = host, values, count, 0, 0
    size = host.binding.n_ports * size_of(Tensor)
    on_heap = cpython.allocate(size) if size > _ROOM else 0
    own.tensors = table_at(Tensor, on_heap if size > _ROOM else address_of(own.room))
    if not address_of(own.tensors):
        return cpython.raise_no_memory()
    open_call(own.call, host.binding)
    refusal = admit(own.call, _describe_given(own) and host.checks_overlap)
    if not refusal:
        refusal = _run(own) if _provide(own) else -1
    if on_heap | own.call.tables:
        cpython.free(on_heap)
        cpython.free(own.call.tables)
    drop_reference(own.scratch)
    if not refusal:
        return own.results
    drop_reference(own.results)
    return call_object(host.refused, values, count, 0) if refusal > 0 else 0


@jit
def _given(own: _PythonCall, role: int) -> int:
    return word(own.values, role) if role < own.count else own.host.python.none


@jit
def _tell(function: int, value: int) -> int:
    """Calls it with one object. The answer is null if it has raised, and may only be compared."""
    answer = cpython.call_with(function, value) if value else 0
    drop_reference(answer)
    return answer


@jit
def _describe(own: _PythonCall, value: int, tensor: Tensor) -> None:
    host = own.host
    cpython.describe(host.python, value, tensor)
    if not tensor.dtype and host.describe:
        is_known = dlpack.describe(host.describe, value, tensor)
        if not is_known or _tell(host.is_unreadable, value) != host.python.false:
            tensor.data = tensor.dtype = tensor.rank = 0
            cpython.clear_error()


@jit
def _describe_given(own: _PythonCall) -> bool:
    """Whether the caller gave any output, which may then overlap its other arrays."""
    python, binding, has_outputs = own.host.python, own.host.binding, False
    for index in range(binding.n_ports):
        port = binding.ports[index]
        value = _given(own, port.role)
        if value != python.none and value != python.unwanted:
            set_word(own.call.args, port.role, own.tensors[index - port.index])
            has_outputs |= port.usage & (WRITTEN | OPAQUE) == WRITTEN
            if port.count:
                is_whole = cpython.is_tuple(python, value, port.count)
                value = item_of(value, port.index) if is_whole else python.none
            _describe(own, value, own.tensors[index])
    return has_outputs


@jit
def _provide(own: _PythonCall) -> bool:
    """The results, the buffers and the threads. False if an allocation has raised."""
    host, call, python = own.host, own.call, own.host.python
    own.results = cpython.new_tuple(host.n_results)
    if not own.results:
        return False
    for index in range(host.binding.n_ports):
        port = call.ports[index]
        if port.usage & RESULT and not _provide_result(own, port, index):
            return False
        if port.role == _SCRATCHPAD and not _provide_scratch(own, index):
            return False
    for slot in range(host.n_results):
        if not item_of(own.results, slot):
            cpython.set_item(own.results, slot, cpython.new_reference(python.none))
    call.tables = cpython.allocate(call.tables_bytes) if call.tables_bytes else 0
    if call.tables_bytes and not call.tables:
        return cpython.raise_no_memory() != 0
    call.threads, call.pool, call.borrows = word(host.limit, 0), host.pool, host.count_threads
    if host.count_threads and call.threads > 1:
        answer = call_object(host.count_threads, 0, 0, 0)
        call.threads = min(call.threads, cpython.as_integer(answer)) if answer else 0
        drop_reference(answer)
    return call.threads > 0


@jit
def _provide_scratch(own: _PythonCall, index: int) -> bool:
    """A spare one if that is large enough, for which no Python code runs."""
    call, tensor = own.call, own.tensors[index]
    if address_of(call.args.scratchpad):
        return True
    call.args.scratchpad, own.scratch = tensor, call_object(own.host.take_spare, 0, 0, 0)
    if own.scratch:
        cpython.describe(own.host.python, own.scratch, tensor)
    if not own.scratch or tensor.axes[0].size < call.sizes.scratchpad:
        cpython.clear_error()
        drop_reference(own.scratch)
        own.scratch = _new_array(own, index, own.host.new_scratch)
    return own.scratch != 0


@jit
def _provide_result(own: _PythonCall, port: PortSpec, index: int) -> bool:
    host, given, slot = own.host, _given(own, port.role), word(own.host.slots, port.role)
    if given != host.python.none:
        if given != host.python.unwanted and port.index == 0:
            cpython.set_item(own.results, slot, cpython.new_reference(given))
        return True
    if port.count and port.index == 0:
        cpython.set_item(own.results, slot, cpython.new_tuple(port.count))
    holder = item_of(own.results, slot) if port.count else own.results
    array = holder and _new_array(own, index, host.new_buffer)
    if array:
        cpython.set_item(holder, port.index if port.count else slot, array)
    return array != 0


@jit
def _new_array(own: _PythonCall, index: int, new_buffer: int) -> int:
    """For the port of this index, and described as its argument. Null if that has raised."""
    host = own.host
    port = own.call.ports[index]
    tensor = own.tensors[index]
    shape, nbytes = local(Words), local(Words)
    for axis in range(port.rank):
        set_word(shape, axis, size_along(port, axis, own.call.sizes))
    nbytes.first = describe_dense(tensor, port.dtype, port.rank, address_of(shape))
    if nbytes.first > SURELY_FITS:
        answer = cpython.call_with_integers(item_of(host.requires, index), 0, nbytes, 1)
        drop_reference(answer)
        if not answer:
            return 0
    if port.usage & BUFFER:
        array = cpython.call_with_integers(new_buffer, 0, shape, 1)
    elif host.describe:
        array = cpython.call_with_integers(host.new_like, word(own.values, 0), shape, port.rank)
    else:
        dtype = cpython.new_reference(item_of(host.dtypes, index))  # which the array takes over
        array = intrinsics.call(host.new_ndarray, port.rank, shape, dtype, 0)
    if array:
        set_word(own.call.args, port.role, own.tensors[index - port.index])
        cpython.describe(host.python, array, tensor)
        if not tensor.dtype and not dlpack.describe(host.describe, array, tensor):
            drop_reference(array)
            return cpython.raise_no_memory()
    return array


@jit
def _is_brief(call: Call) -> bool:
    """Judged by the bytes that its rows may touch. Weights that it packs itself are not counted."""
    weights, most = call.args.weights, _BRIEF_BYTES // max(call.sizes.steps * call.sizes.batch, 1)
    return address_of(weights) != 0 and weights.axes[0].size + call.sizes.scratchpad <= most


@jit
def _run(own: _PythonCall) -> int:
    thread = 0 if _is_brief(own.call) else cpython.release_gil()
    refusal = execute(own.call)
    if thread:
        cpython.take_gil(thread)
    if own.scratch and own.call.sizes.scratchpad <= own.host.most_kept_bytes:
        _tell(own.host.give_back, own.scratch)
    return refusal


def _builtin(
    binding: Linked, ports: Ports, results: Sequence[str], refused: Callable[..., object],
    checks_overlap: bool = False, framework: Framework | None = None, most_kept_bytes: int = 0,
) -> Entry:  # fmt: skip
    objects = {
        "dtypes": tuple(port.dtype for port in ports),
        "refused": refused,
        "requires": tuple(functools.partial(memory.require, port.role) for port in ports),
        "new_like": framework and framework.new_like,
        "new_buffer": framework.new_buffer if framework else NUMPY.empty_bytes,
        "take_spare": memory.spare_scratch.pop,
        "give_back": memory.spare_scratch.append,
        "new_scratch": memory.new_scratch,
        "is_unreadable": framework and framework.is_unreadable,
        "count_threads": framework and framework.count_threads,
    }
    slots = [results.index(role) if role in results else -1 for role in Arguments._fields]
    anything: Any = INTERPRETER, binding
    record = _Host(
        python=anything[0], binding=anything[1], pool=pool.POOL, limit=parallelism.LIMIT,
        checks_overlap=checks_overlap, slots=np.array(slots, np.int64), n_results=len(results),
        most_kept_bytes=most_kept_bytes, new_ndarray=cpython.NEW_NDARRAY,
        describe=dlpack.describer_of(framework.tensor_class) if framework else 0,
        **{name: 0 if value is None else id(value) for name, value in objects.items()},
    )  # fmt: skip
    host = Linked(record)
    return executors.builtin(_address(), (host.address, host, objects))


@functools.cache
def _address() -> int:
    return executors.load(call_from_python)[0]


def bind(executable: CpuExecutable, framework: Framework | None = None) -> Entry:
    conf, checks, kept = executable.conf, executable.checks, memory.KEPT_SCRATCH_BYTES
    if framework:
        pool.find_openmp()
    if executable.convention.parameters and conf.is_fwd and conf.is_training:
        kept = memory.FEW_BYTES  # its packed weights would only add to backward's peak
    ports, backend = next(iter(checks.forms.values())), framework.backend if framework else NUMPY
    builtin = functools.partial(_builtin, executable.binding, ports, checks.results)
    unchecked = builtin(_refuse_checked, False, framework, kept)

    def explain(*values: Any) -> tuple[Any, ...]:
        return checks.run(lambda mended, *_: unchecked(*mended), Arguments(*values), backend)

    return builtin(explain, not framework, framework, kept)


def _refuse_checked(*values: object) -> NoReturn:
    """What only the entry can see."""
    if Arguments(*values).workspace is None:
        raise RuntimeError("x: expected arguments whose memory can be read, and does not change")
    raise ValueError(
        "result: expected the workspace that its forward call filled, found one that another "
        "call has written"
    )


def pack(layout: WeightsLayout, weights: Sequence[Mapping[str, Array]]) -> np.ndarray:
    """`weights` have the layout's shapes and dtype."""
    return _pack_into(memory.aligned_empty(layout.size), layout, weights, ())


def pack_and_drop(layout: WeightsLayout, weights: Sequence[dict[str, Array]]) -> np.ndarray:
    """Lets go of each large matrix once it is packed, so that only one is ever held twice."""
    packed = memory.aligned_empty(layout.size)
    rest = [(index, name) for index, cell in enumerate(weights) for name in cell]
    for index, name in rest[:-1]:
        if (array := weights[index][name]).nbytes >= 1 << 20 and is_matrix(name, array.shape):
            _pack_into(packed, layout, weights, (rest.pop(rest.index((index, name))),))
            weights[index][name] = array = np.broadcast_to(array.dtype.type(), array.shape)
    return _pack_into(packed, layout, weights, tuple(rest))


def _pack_into(
    packed: np.ndarray, layout: WeightsLayout, weights: Sequence[Mapping[str, Array]],
    only: tuple[tuple[int, str], ...],
) -> np.ndarray:  # fmt: skip
    pairs = zip(weights, layout.shapes, strict=True)
    plain = tuple([cell[name] for cell, shapes in pairs for name, _ in shapes])
    _builtin(*link_packer(layout, only), (), _refuse_checked)(
        *Arguments(weights=packed, parameters=plain)
    )
    return packed

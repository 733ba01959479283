"""The host for XLA on the CPU: a handler of its foreign function interface.

A custom call names a pass by a key, and has a buffer for each port of the roles that the pass was
registered with. The handler describes those, and XLA's thread pool, to the entry. It never calls
Python. The records follow `xla/ffi/api/c_api.h`, where an enum fills half a word.
"""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnprims.conf.desc import wiring_of
from rnnprims.conf.parameters import ROW_MAJOR
from rnnprims.conf.ports import GROUPS, POSITION, Convention, Form, Size
from rnnprims.conf.rnn import RnnConf
from rnnprims.cpu.arguments import MAX_RANK, Tensor, describe_dense, shape_like
from rnnprims.cpu.engine import CpuExecutable
from rnnprims.cpu.entry import NO_MEMORY, Binding, Call, admit, execute_on_host, open_call
from rnnprims.cpu.threading.pool import Counter, relax
from rnnprims.jit import atomic, executors, intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import (
    Words,
    address_of,
    at,
    free,
    half_word,
    local,
    malloc,
    set_word,
    size_of,
    table_at,
    word,
)
from rnnprims.runtime import forks, memory, parallelism
from rnnprims.runtime.records import Constants, Function, Linked, Pointer, Record, Table

CONVENTION = Convention((Form((Size.T, Size.N), (Size.N,), (Size.T, Size.N)),), ROW_MAJOR)
RECEIPT_BYTES = 8 * (GROUPS + 1)  # it lies before the workspace, since JAX may have no int64

_ERROR_CREATE, _ERROR_DESTROY, _SCHEDULE, _NUM_THREADS = 6, 8, 17, 18  # words of `XLA_FFI_Api`
_METADATA, _VERSION = 1, 1 << 32  # an extension's type; and 0.1, which has all that is used here
_DTYPES = {"uint8": 6, "float32": 11, "float64": 12}
_UNKNOWN_KEY, _REFUSED, _NO_MEMORY = range(3)
_ERRORS = (  # each with XLA's code
    (5, "rnnprims: expected a computation that this process has lowered. Ship it by jax.export"),
    (3, "rnnprims: expected the buffers that the call was lowered with"),
    (8, "rnnprims: the scratchpad needs more memory than this process can have"),
)
_RECEIPT = POSITION("receipt")


class _XlaBuffer(Record):
    struct_size: int
    extension: int
    dtype: int
    data: int
    rank: int
    dims: int


class _XlaList(Record):
    struct_size: int
    extension: int
    count: int
    types: int
    items: int  # of attributes, their names


class _XlaFrame(Record):
    struct_size: int
    extension: int
    api: int
    context: int
    stage: int
    operands: _XlaList
    results: _XlaList
    attributes: _XlaList
    attribute_values: int


class _XlaPass(Record):
    earlier: int  # the pass that was registered before it, or null
    key: int
    binding: Pointer[Binding]
    places: Constants  # by port: its place among the operands and then the results, or -1
    dtypes: Constants  # by port, XLA's
    n_buffers: int


class _XlaError(Record):
    """`XLA_FFI_Error_Create_Args`."""

    struct_size: int
    extension: int
    message: Constants
    code: int


class _Registry(Record):
    latest: int
    errors: Table[_XlaError]
    limit: Constants  # `parallelism.LIMIT`
    most_bytes: int  # of a scratchpad


class _Offer(Record):
    """One task, for XLA's threads. They may come after the call has returned, so the last of its
    holders frees it."""

    holders: Counter
    is_open: Counter
    inside: Counter
    arrived: Counter
    function: Function
    pool: int


@jit
def registry_word() -> int:
    """The address of the word that points to the registry."""
    return intrinsics.static_word()


@jit
def handle(frame: _XlaFrame) -> int:
    """`XLA_FFI_Handler`: returns an error, or null."""
    if frame.extension and half_word(frame.extension, 2) == _METADATA:
        set_word(word(frame.extension, 3), 3, _VERSION)
        set_word(word(frame.extension, 3), 4, 0)  # its traits
        return 0
    registry = at(_Registry, word(registry_word(), 0))
    key = word(word(word(frame.attribute_values, 0), 1), 0) if frame.attributes.count == 1 else -1
    found = at(_XlaPass, atomic.load(registry))
    while address_of(found) and found.key != key:
        found = at(_XlaPass, found.earlier)
    error = _UNKNOWN_KEY
    if address_of(found):
        tensors = malloc(found.binding.n_ports * size_of(Tensor))
        error = _run(frame, registry, found, table_at(Tensor, tensors)) if tensors else _NO_MEMORY
        free(tensors)
    if error < 0:
        return 0
    return intrinsics.call(word(frame.api, _ERROR_CREATE), registry.errors[error])


@jit
def _describe(frame: _XlaFrame, place: int, dtype: int, tensor: Tensor) -> bool:
    """For a tensor that has its port's dtype. XLA's buffers are in C order."""
    count = frame.operands.count
    table, index = frame.operands.items, place
    if place >= count:
        table, index = frame.results.items, place - count
    buffer = at(_XlaBuffer, word(table, index))
    if buffer.rank > MAX_RANK or buffer.dtype & 0xFFFFFFFF != dtype:
        return False
    tensor.data, tensor.writable = buffer.data, place >= count
    describe_dense(tensor, tensor.dtype, buffer.rank, buffer.dims)
    return True


@jit
def _run(frame: _XlaFrame, registry: _Registry, own: _XlaPass, tensors: Table[Tensor]) -> int:
    """Gives the number of an error, or -1."""
    call, binding = local(Call), own.binding
    open_call(call, binding)
    if frame.operands.count + frame.results.count != own.n_buffers:
        return _REFUSED
    for index in range(binding.n_ports):
        port, tensor, place = binding.ports[index], tensors[index], word(own.places, index)
        tensor.dtype = port.dtype
        if place >= 0:
            set_word(call.args, port.role, tensors[index - port.index])
            if not _describe(frame, place, word(own.dtypes, index), tensor):
                return _REFUSED
        if port.role == _RECEIPT:  # which follows the workspace among the ports
            workspace = call.args.workspace
            if workspace.rank != 1 or workspace.axes[0].size < RECEIPT_BYTES:
                return _REFUSED
            shape_like(tensor, port, call.sizes)
            set_word(call.args, _RECEIPT, tensor)
            tensor.data, workspace.data = workspace.data, workspace.data + RECEIPT_BYTES
            workspace.axes[0].size -= RECEIPT_BYTES
            if binding.plan.is_forward:
                intrinsics.zero_bytes(tensor.data, RECEIPT_BYTES)
    if admit(call, 0):
        return _REFUSED
    if call.sizes.scratchpad > registry.most_bytes:
        return _NO_MEMORY
    threads = min(word(registry.limit, 0), _count_threads(frame))
    refusal = execute_on_host(call, threads, address_of(_offer), address_of(frame))
    return _NO_MEMORY if refusal == NO_MEMORY else _REFUSED if refusal else -1


@jit
def _ask_pool(frame: _XlaFrame, function: int, first: int, second: int) -> bool:
    """Calls a function of XLA's thread pool. False if it fails, as it does if there is none."""
    arguments = local(Words)
    arguments.first = 40  # the bytes of the larger of their structs
    set_word(arguments, 1, 0)
    set_word(arguments, 2, frame.context)
    set_word(arguments, 3, first)
    set_word(arguments, 4, second)
    error = intrinsics.call(word(frame.api, function), arguments)
    if error:
        set_word(arguments, 2, error)
        intrinsics.call(word(frame.api, _ERROR_DESTROY), arguments)
    return not error


@jit
def _count_threads(frame: _XlaFrame) -> int:
    count = local(Words)
    return max(count.first, 1) if _ask_pool(frame, _NUM_THREADS, address_of(count), 0) else 1


@jit
def _offer(frame: _XlaFrame, function: Function, pool: int, count: int) -> None:
    """XLA may run its tasks late, or one after another. So this waits only for those that have
    begun, and thread 0 does the work of the others."""
    offer, spins = at(_Offer, malloc(size_of(_Offer))), 0
    if not address_of(offer):
        intrinsics.call(function, pool, 0)
        return
    offer.holders.value, offer.is_open.value, offer.inside.value = count, 1, 0
    offer.arrived.value, offer.function, offer.pool = 1, function, pool
    for _ in range(count - 1):
        if not _ask_pool(frame, _SCHEDULE, address_of(_accept), address_of(offer)):
            _let_go(offer)
    intrinsics.call(function, pool, 0)
    atomic.swap(offer.is_open, 0)
    while atomic.load(offer.inside):
        spins = relax(spins)
    _let_go(offer)


@jit
def _accept(offer: _Offer) -> None:
    atomic.add(offer.inside, 1)
    if atomic.load(offer.is_open):
        intrinsics.call(offer.function, offer.pool, atomic.add(offer.arrived, 1))
    atomic.add(offer.inside, -1)
    _let_go(offer)


@jit
def _let_go(offer: _Offer) -> None:
    if atomic.add(offer.holders, -1) == 1:
        free(offer)


_passes: dict[int, Linked] = {}  # XLA does not say when it has dropped a computation


@functools.cache
@forks.prepares
def _open() -> tuple[int, Linked]:
    handler, locate = executors.load(handle, registry_word)
    errors = tuple(
        _XlaError(struct_size=32, extension=0, message=np.array(f"{text}\0".encode()), code=code)
        for code, text in _ERRORS
    )
    registry = Linked(
        _Registry(
            latest=0, errors=errors, limit=parallelism.LIMIT, most_bytes=memory.usable_bytes()
        )
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((registry, _passes)))  # XLA's threads outlive us
    ctypes.c_int64.from_address(ctypes.CFUNCTYPE(ctypes.c_int64)(locate)()).value = registry.address
    return handler, registry


def handler_address() -> int:
    return _open()[0]


@forks.prepares
def register(conf: RnnConf, roles: Sequence[str]) -> int:
    """Compiles a pass whose operands and then results have these roles, for every T and N. Gives
    its key, which is the same in every process, so that XLA's cache on disk can serve."""
    desc, (program,) = conf.desc, conf.programs
    identity = program.listing, program.scalars, wiring_of(program), desc.weight_shapes(0)
    text = repr((identity, desc.direction, desc.dtype, conf.prop_kind, [*roles]))
    key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
    if key not in _passes:
        executable, registry = CpuExecutable(conf, CONVENTION), _open()[1]
        (ports,) = executable.checks.forms.values()
        buffers = [port for role in roles for port in ports if port.role == role]
        binding: Any = executable.binding
        record = _XlaPass(
            earlier=int(registry.words[0]), key=key, binding=binding, n_buffers=len(buffers),
            places=np.array([buffers.index(p) if p in buffers else -1 for p in ports], np.int64),
            dtypes=np.array([_DTYPES.get(port.dtype.name, 0) for port in ports], np.int64),
        )  # fmt: skip
        _passes[key] = Linked(record)
        registry.words[0] = _passes[key].address
    return key

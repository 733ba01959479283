"""The host for Numba: it lets a user's own `@njit` function take a stream and call its methods."""

import ctypes
from typing import Any, NoReturn

import numpy as np
from numba import extending, from_dtype, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import intrinsic, models, overload_method, register_jitable

from rnnprims.conf.chain import ChainConf
from rnnprims.conf.ports import POSITION, Convention, Form, Size
from rnnprims.conf.rnn import RnnConf
from rnnprims.cpu.arguments import ExecArgs, Tensor, tensor_record
from rnnprims.cpu.engine import CpuExecutable
from rnnprims.cpu.entry import Binding, Call, admit, execute, most_scratch, open_call
from rnnprims.cpu.threading.pool import POOL, Pool
from rnnprims.jit import atomic, compiler
from rnnprims.jit.executors import jit, load
from rnnprims.jit.intrinsics import at, call, copy_bytes, local, size_of, word
from rnnprims.runtime import cache, parallelism
from rnnprims.runtime.records import Constants, Function, Linked, Pointer, Record, blank
from rnnprims.runtime.turns import COMPILED, FREE, WAIT, Turns

_X_REFUSED = 1 + POSITION("x")

compiler.register()


class _StepCall(Record):
    advance: Function
    binding: Pointer[Binding]
    args: ExecArgs
    pool: Pointer[Pool]
    limit: Constants
    output_size: int
    batch: int
    spare: Constants  # room for a copy of any state of one layer
    turn: Constants  # `Turns.word`
    wait: Function


@jit
def _compare_and_swap(address: int, old: int, new: int) -> int:
    return atomic.replace(address, old, new)


@jit
def _advance(own: _StepCall) -> int:
    step = local(Call)
    open_call(step, own.binding)
    copy_bytes(step.args, own.args, size_of(ExecArgs))
    step.threads, step.pool, step.borrows = word(own.limit, 0), own.pool, 0
    return admit(step, 1) or execute(step)


def load_executors() -> list[int]:
    return load(_advance, _compare_and_swap, most_scratch)


@register_jitable
def _take_turn(own: _StepCall) -> None:
    while not atomic.replace(own.turn, FREE, COMPILED):
        call(own.wait)


class NativeStep:
    """One step of a stream, as compiled code sees it. It keeps its arrays alive."""

    def __init__(
        self, conf: RnnConf | ChainConf, weights: np.ndarray, states: list[np.ndarray], turns: Turns
    ) -> None:
        form = Form((Size.N,), (conf.desc.num_layers, Size.N), ())
        self._executable = CpuExecutable(conf, Convention((form,)))
        self._weights, self._turns = weights, turns
        self._advance, compare_and_swap, measure = load_executors()
        self._most_scratch = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(measure)
        turns.share(compare_and_swap)
        self._call = self._alive = self._link(states)
        self.address, self.type = self._call.address, _StreamType(from_dtype(states[0].dtype))

    def move_to(self, states: list[np.ndarray]) -> None:
        """In a turn. The record stays where it is, since compiled code may hold its address."""
        linked = self._link(states)
        self._call.words[:], self._alive = linked.words, linked

    def _link(self, states: list[np.ndarray]) -> Linked:
        weights, turns, batch = self._weights, self._turns, states[0].shape[1]
        binding: Any = self._executable.binding
        nbytes = self._most_scratch(binding.address, 1, batch)
        scratchpad, dtype = np.empty(nbytes, np.uint8), states[0].dtype
        frame, state = tensor_record(np.empty((0, 0), dtype)), tuple(map(tensor_record, states))
        args = blank(
            ExecArgs, weights=tensor_record(weights), x=frame, y=frame, state=state,
            state_out=state, scratchpad=tensor_record(scratchpad),
        )  # fmt: skip
        step = _StepCall(
            advance=self._advance, binding=binding, args=args, pool=POOL, limit=parallelism.LIMIT,
            output_size=self._executable.conf.dlc, batch=batch,
            spare=np.empty(max(array[0].nbytes for array in states), np.uint8),
            turn=turns.word, wait=ctypes.cast(WAIT, ctypes.c_void_p).value,
        )  # fmt: skip
        return Linked(step, states, scratchpad)


class _StreamType(types.Type):
    """Its name changes with the engine, so that a user's cached function is compiled anew."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"rnnprims.Stream({dtype}, {cache.fingerprint('cpu')[:8]})")


@extending.register_model(_StreamType)
class _StreamModel(models.StructModel):
    """`owner` holds the `NativeStep`: a generator or a typed list can outlive the stream."""

    def __init__(self, manager: Any, kind: _StreamType) -> None:
        members = [("owner", types.MemInfoPointer(types.voidptr)), ("address", types.int64)]
        super().__init__(manager, kind, members)


@extending.unbox(_StreamType)
def _unbox_stream(kind: _StreamType, stream: Any, c: Any) -> extending.NativeValue:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    native = c.pyapi.object_getattr_string(stream, "_native")
    failed = cgutils.is_null(c.builder, native)
    with c.builder.if_then(c.builder.not_(failed)):
        address = c.pyapi.object_getattr_string(native, "address")
        value.address = c.pyapi.long_as_longlong(address)
        value.owner = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), native)
        c.pyapi.decref(address)
        c.pyapi.decref(native)
    return extending.NativeValue(value._getvalue(), is_error=failed)


@lower_constant(_StreamType)
def _refuse_constant(*arguments: Any) -> NoReturn:
    raise TypingError("stream: expected an argument of the @njit function, found a global")


@intrinsic
def _address(context: Any, stream: Any) -> Any:
    return types.int64(stream), lambda context, builder, _, args: builder.extract_value(args[0], 1)


@register_jitable
def _describe(frame: np.ndarray, tensor: Tensor) -> None:
    """As (N, width)."""
    rows, columns = tensor.axes[0], tensor.axes[1]
    rows.size, rows.stride = frame.shape[0] if frame.ndim == 2 else 1, frame.strides[0]
    columns.size, columns.stride = frame.shape[-1], frame.strides[-1]
    tensor.data = frame.ctypes.data


@overload_method(_StreamType, "step")
def _step(stream, x, out=None):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    allocates = out is None or isinstance(out, types.NoneType | types.Omitted)
    for name, array in (("x", x), ("out", x if allocates else out)):
        if not (isinstance(array, types.Array) and array.dtype == stream.dtype):
            raise TypingError(f"{name}: expected an array of {stream.dtype}, found {array}")
        if array.ndim not in (1, 2) or array.ndim != x.ndim:
            raise TypingError(f"{name}: expected one frame, as (N, width) or (width,)")
    if not allocates and not out.mutable:
        raise TypingError("out: expected a writable array, found a read-only one")

    def step(stream, x, out=None):  # type: ignore[no-untyped-def]
        own = at(_StepCall, _address(stream))
        y = np.empty((*x.shape[:-1], own.output_size), x.dtype) if out is None else out
        frame = np.ascontiguousarray(x)
        _take_turn(own)
        _describe(frame, own.args.x)
        _describe(y, own.args.y)
        is_frame = own.args.x.axes[0].size == own.batch
        refusal = call(own.advance, own) if is_frame else _X_REFUSED
        atomic.store(own.turn, FREE)
        _keep_until_here((frame, stream))
        if refusal == _X_REFUSED:
            raise ValueError("x: expected one frame of the stream's batch and input size")
        if refusal and y.shape != (*x.shape[:-1], own.output_size):
            raise ValueError("out: expected one frame of the stream's batch and output size")
        if refusal and not y.flags.c_contiguous:
            raise ValueError("out: expected a C-contiguous array")
        if refusal:
            raise ValueError("out: expected memory of its own, found an overlap with x")
        return y

    return step


@overload_method(_StreamType, "select")
def _select(stream, rows):  # type: ignore[no-untyped-def]
    if not (
        isinstance(rows, types.Array) and isinstance(rows.dtype, types.Integer) and rows.ndim == 1
    ):
        raise TypingError(f"rows: expected an array of integers with one axis, found {rows}")

    def select(stream, rows):  # type: ignore[no-untyped-def]
        own = at(_StepCall, _address(stream))
        sources = rows.astype(np.int64)  # a copy, so that what is checked is what is used
        _take_turn(own)  # outside which the batch may change
        if len(sources) != own.batch:
            atomic.store(own.turn, FREE)
            raise ValueError("rows: expected one index for each row of the stream")
        if sources.min() < 0 or sources.max() >= own.batch:
            atomic.store(own.turn, FREE)
            raise ValueError("rows: expected indices from 0 to the stream's batch less 1")
        for index in range(own.binding.plan.n_states):
            state = own.args.state[index]  # (L, N, width)
            size = state.axes[2].size * (state.dtype & 0xFF)
            for layer in range(state.axes[0].size):
                data = state.data + layer * own.batch * size
                copy_bytes(own.spare, data, own.batch * size)
                for row, source in enumerate(sources):
                    copy_bytes(data + row * size, own.spare + source * size, size)
        atomic.store(own.turn, FREE)
        _keep_until_here(stream)

    return select


@intrinsic
def _keep_until_here(context: Any, values: Any) -> Any:
    """Numba frees a value after its last use, and an address does not count as one."""
    return types.void(values), lambda context, *_: context.get_dummy_value()

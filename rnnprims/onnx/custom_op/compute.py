"""One run of a node: ONNX Runtime's tensors go to the CPU engine's entry, on its own threads.

The inputs are X, sequence_lens, initial_h and initial_c. The outputs are Y, Y_h and Y_c. They are
as in ONNX's operators, except that the states are always (directions, N, H), and that a time-major
Y of two directions is (T, N, 2, H).

Python is called only for a new shape of X, for a further caller at the same time, and to explain
bad input.
"""

import numpy as np

from rnnprims.cpu.arguments import ExecArgs, Tensor, dtype_code, itemsize_of
from rnnprims.cpu.codegen import atomic
from rnnprims.cpu.codegen.intrinsics import (
    address_of,
    at,
    call,
    half_word,
    local,
    set_word,
    size_of,
    table_at,
    word,
    zero_bytes,
)
from rnnprims.cpu.entry import Binding
from rnnprims.cpu.jit import jit
from rnnprims.cpu.threading.pool import Pool
from rnnprims.onnx.custom_op.c_api import (
    GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE,
    GET_TENSOR_MUTABLE_DATA,
    KERNEL_CONTEXT_GET_INPUT,
    KERNEL_CONTEXT_GET_OUTPUT,
    KERNEL_CONTEXT_PARALLEL_FOR,
)
from rnnprims.onnx.custom_op.callbacks import Callbacks, ask_python, free, malloc
from rnnprims.runtime.records import Constants, Function, Pointer, Record, Table

INPUTS = ("X", "sequence_lens", "initial_h", "initial_c")
X, LENGTHS, STATES = range(3)
KEPT_SHAPES = 256
_BYTE, _INT32 = dtype_code(np.dtype(np.uint8)), dtype_code(np.dtype(np.int32))


class BoundShape(Record):
    """The first two sizes of an X, and what runs it."""

    first: int
    second: int
    binding: Pointer[Binding]  # null in a row that is not in use yet
    scratchpad_bytes: int


class CallerSlot(Record):
    """What one run at a time has to itself. So Python can replace a shape with no lock."""

    busy: int
    next: int
    pool: Pointer[Pool]
    shapes: Table[BoundShape]


class KernelRecord(Record):
    slots: int  # the address of the first of a list, which only grows
    python: Pointer[Callbacks]
    handle: int
    owner: int  # the Python object that keeps all of this alive
    execute: Function
    weights: Constants
    weights_bytes: int
    dtype: int
    batch_first: int
    directions: int
    hidden_size: int
    n_states: int
    has_y: int
    is_watched: int  # whether Python is shown each run's inputs


class _Sizes(Record):
    alignment = 32  # up to four

    first: int


class _NodeRun(Record):
    kernel: Pointer[KernelRecord]
    context: int
    status: int  # of the first failure
    args: ExecArgs
    weights: Tensor
    scratchpad: Tensor
    x: Tensor
    y: Tensor
    lengths: Tensor
    h: Tensor  # this and the next are a table, and so are the two after them
    c: Tensor
    h_out: Tensor
    c_out: Tensor


class _Answer(Record):
    """Room for what the functions of the C API give."""

    value: int
    data: int
    element_type: int
    sizes: int
    rank: int


@jit
def compute(kernel: KernelRecord, context: int) -> int:
    """`KernelComputeV2`: returns an `OrtStatus *`."""
    run = local(_NodeRun)
    run.kernel, run.context, run.status = kernel, context, 0
    zero_bytes(run.args, size_of(ExecArgs))
    _read_input(run, X, run.x, kernel.dtype, 3)
    slot = _claim_slot(run)
    if address_of(slot):
        shape = _find_shape(run, slot)
        if address_of(shape) and _describe_arguments(run, shape.binding.batch):
            _execute(run, slot, shape)
        atomic.store(slot, 0)
    if kernel.is_watched:
        _ask(run, kernel.python.note_inputs, 0)
    return run.status


@jit
def _ask(run: _NodeRun, function: int, slot: int) -> int:
    """The callback's address, or null once the run has failed."""
    if run.status:
        return 0
    answer = ask_python(run.kernel.python, function, run.kernel.handle, run.context, slot)
    run.status = max(-answer, 0)
    return max(answer, 0)


@jit
def _claim_slot(run: _NodeRun) -> CallerSlot:
    slot = at(CallerSlot, atomic.load(run.kernel.slots))
    while address_of(slot) and not atomic.replace(slot, 0, 1):
        slot = at(CallerSlot, slot.next)
    if not address_of(slot):
        slot = at(CallerSlot, _ask(run, run.kernel.python.add_slot, 0))
        while address_of(slot) and not atomic.replace(run.kernel.slots, slot.next, slot):
            slot.next = atomic.load(run.kernel.slots)
    return slot


@jit
def _find_shape(run: _NodeRun, slot: CallerSlot) -> BoundShape:
    for index in range(KEPT_SHAPES if run.x.rank else 0):
        shape = slot.shapes[index]
        if not address_of(shape.binding):
            break
        if shape.first == run.x.axes[0].size and shape.second == run.x.axes[1].size:
            return shape
    return at(BoundShape, _ask(run, run.kernel.python.bind, address_of(slot)))


@jit
def _describe(tensor: Tensor, data: int, dtype: int, rank: int, sizes: int) -> None:
    """An array in C order."""
    tensor.data, tensor.dtype, tensor.rank, tensor.writable = data, dtype, rank, 1
    stride = itemsize_of(tensor)
    for index in range(rank - 1, -1, -1):
        tensor.axes[index].size, tensor.axes[index].stride = word(sizes, index), stride
        stride *= word(sizes, index)


@jit
def _describe_buffer(tensor: Tensor, data: int, nbytes: int) -> None:
    sizes = local(_Sizes)
    sizes.first = nbytes
    _describe(tensor, data, _BYTE, 1, address_of(sizes))


@jit
def _read_input(run: _NodeRun, index: int, tensor: Tensor, dtype: int, rank: int) -> bool:
    """Whether the node has this input. One of another rank is given the rank 0, which the entry
    refuses. ONNX Runtime has checked its type."""
    api, answer = run.kernel.python.api, local(_Answer)
    place, answer.value = address_of(answer), 0
    _describe(tensor, 0, 0, 0, 0)
    run.status = run.status or call(word(api, KERNEL_CONTEXT_GET_INPUT), run.context, index, place)
    if run.status or not answer.value:
        return False
    get_shape = word(api, GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE)
    run.status = call(get_shape, answer.value, place + 16, place + 24, place + 32)
    if not run.status and answer.rank == rank:
        _describe(tensor, _data_of(run, answer.value), dtype, rank, answer.sizes)
    return True


@jit
def _data_of(run: _NodeRun, value: int) -> int:
    get_data, data = word(run.kernel.python.api, GET_TENSOR_MUTABLE_DATA), local(_Sizes)
    run.status = run.status or call(get_data, value, data)
    return 0 if run.status else data.first


@jit
def _new_output(run: _NodeRun, index: int, rank: int, sizes: _Sizes) -> int:
    """The address of its data."""
    get_output, value = word(run.kernel.python.api, KERNEL_CONTEXT_GET_OUTPUT), local(_Sizes)
    run.status = run.status or call(get_output, run.context, index, sizes, rank, value)
    return _data_of(run, value.first)


@jit
def _set_sizes(sizes: _Sizes, first: int, second: int, third: int, fourth: int) -> None:
    set_word(sizes, 0, first)
    set_word(sizes, 1, second)
    set_word(sizes, 2, third)
    set_word(sizes, 3, fourth)


@jit
def _describe_arguments(run: _NodeRun, batch: int) -> bool:
    """Allocates the outputs too. False if the run has failed."""
    kernel, args, sizes = run.kernel, run.args, local(_Sizes)
    first, second = run.x.axes[0].size, run.x.axes[1].size
    directions, hidden = kernel.directions, kernel.hidden_size
    _describe_buffer(run.weights, kernel.weights, kernel.weights_bytes)
    args.weights, args.x, args.scratchpad = run.weights, run.x, run.scratchpad
    if _read_input(run, LENGTHS, run.lengths, _INT32, 1):
        args.lengths = run.lengths
    if kernel.has_y:
        if kernel.batch_first or directions == 2:
            _set_sizes(sizes, first, second, directions, hidden)
        else:
            _set_sizes(sizes, first, 1, second, hidden)
        data, args.y = _new_output(run, 0, 4, sizes), run.y
        _set_sizes(sizes, first, second, directions * hidden, 0)
        _describe(run.y, data, kernel.dtype, 3, address_of(sizes))

    args.state = table_at(Tensor, address_of(run.h))
    args.state_out = table_at(Tensor, address_of(run.h_out))
    _set_sizes(sizes, directions, batch, hidden, 0)
    for index in range(kernel.n_states):
        initial, final = args.state[index], args.state_out[index]
        _describe(final, _new_output(run, 1 + index, 3, sizes), kernel.dtype, 3, address_of(sizes))
        if not (_read_input(run, STATES + index, initial, kernel.dtype, 3) or run.status):
            zero_bytes(final.data, directions * final.axes[0].stride)
            _describe(initial, final.data, kernel.dtype, 3, address_of(sizes))
    return not run.status


@jit
def _execute(run: _NodeRun, slot: CallerSlot, shape: BoundShape) -> None:
    binding, scratchpad = local(Binding, shape.binding), malloc(shape.scratchpad_bytes)
    binding.pool, host = slot.pool, slot.pool.host
    host.parallel_for, host.context = address_of(_parallel_for), address_of(run)
    _describe_buffer(run.scratchpad, scratchpad, shape.scratchpad_bytes)
    if not scratchpad or call(run.kernel.execute, binding, run.args, 0):
        _ask(run, run.kernel.python.explain, 0)
    else:
        _zero_empty_rows(run, binding)
    free(scratchpad)


@jit
def _parallel_for(run: _NodeRun, function: Function, pool: int, count: int) -> None:
    parallel_for = word(run.kernel.python.api, KERNEL_CONTEXT_PARALLEL_FOR)
    run.status = run.status or call(parallel_for, run.context, function, count, 0, pool)


@jit
def _zero_empty_rows(run: _NodeRun, binding: Binding) -> None:
    """As in ONNX Runtime, an empty row ends in zeros and not in its initial state."""
    lengths = run.args.lengths
    for row in range(binding.batch if address_of(lengths) or not binding.steps else 0):
        is_empty = not binding.steps or not half_word(lengths.data, row)
        for index in range(run.kernel.n_states if is_empty else 0):
            state = run.args.state_out[index]
            directions, size = state.axes[0], state.axes[1].stride
            for direction in range(directions.size):
                zero_bytes(state.data + direction * directions.stride + row * size, size)

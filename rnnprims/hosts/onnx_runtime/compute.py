"""One run of a node: ONNX Runtime's tensors and threads, described to the entry.

The inputs are X, sequence_lens, initial_h and initial_c. The outputs are Y, Y_h and Y_c. They are
as in ONNX's operators, except that the states are always (directions, N, H), and that a time-major
Y of two directions is (T, N, 2, H). Python is called only to explain a run that fails.
"""

from rnnprims.conf.ports import POSITION
from rnnprims.cpu.arguments import INT32_CODE, MAX_RANK, Tensor, describe_dense, shape_like
from rnnprims.cpu.entry import Binding, Call, admit, execute_on_host, open_call
from rnnprims.hosts.onnx_runtime.c_api import (
    GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE,
    GET_TENSOR_MUTABLE_DATA,
    KERNEL_CONTEXT_GET_INPUT,
    KERNEL_CONTEXT_GET_OUTPUT,
    KERNEL_CONTEXT_PARALLEL_FOR,
)
from rnnprims.hosts.onnx_runtime.callbacks import EXPLAIN, NOTE_INPUTS, Callbacks, ask_python
from rnnprims.jit import intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import (
    Words,
    address_of,
    free,
    half_word,
    local,
    malloc,
    set_word,
    size_of,
    table_at,
    word,
)
from rnnprims.runtime.records import NULL, Function, Pointer, Record

INPUTS = ("X", "sequence_lens", "initial_h", "initial_c")
X, LENGTHS, STATES = range(3)
_Y, _STATE_OUT = POSITION("y"), POSITION("state_out")


class KernelRecord(Record):
    python: Pointer[Callbacks] = NULL  # the operator sets it as it takes the kernel
    handle: int
    owner: int  # the Python object that keeps all of this alive
    binding: Pointer[Binding]
    weights: Tensor
    threads: int
    most_bytes: int  # of a scratchpad
    has_y: int
    has_states: int  # as outputs. Those that nothing reads would cost ONNX Runtime memory
    is_watched: int  # whether Python is shown each run's inputs


class NodeRun(Record):
    kernel: Pointer[KernelRecord]
    context: int
    status: int  # of the first failure
    call: Call
    weights: Tensor
    x: Tensor
    lengths: Tensor
    y: Tensor
    h: Tensor  # this and the next are a table, and so are the two after them
    c: Tensor
    h_out: Tensor
    c_out: Tensor


@jit
def compute(kernel: KernelRecord, context: int) -> int:
    """`KernelComputeV2`: returns an `OrtStatus *`."""
    run = local(NodeRun)
    run.kernel, run.context, run.status, call = kernel, context, 0, run.call
    run.h_out.data = run.c_out.data = 0
    open_call(call, kernel.binding)
    intrinsics.copy_bytes(run.weights, kernel.weights, size_of(Tensor))
    call.args.weights, call.args.x, call.sizes.scratchpad = run.weights, run.x, 0
    read_input(run, X, run.x, kernel.binding.ports[0].dtype)
    if read_input(run, LENGTHS, run.lengths, INT32_CODE):
        call.args.lengths = run.lengths
    is_done = not (run.status or admit(call, 0)) and call.sizes.scratchpad <= kernel.most_bytes
    is_done, python = is_done and _provide(run) and _execute(run), kernel.python
    if not kernel.has_states:
        free(run.h_out.data)
        free(run.c_out.data)
    if not run.status and (kernel.is_watched or not is_done):
        method = NOTE_INPUTS if is_done else EXPLAIN
        run.status = -ask_python(python, method, kernel.handle, context, call.sizes.scratchpad)
    return run.status


@jit
def read_input(run: NodeRun, index: int, tensor: Tensor, dtype: int) -> bool:
    """Whether the node has this input. ONNX Runtime has checked its type."""
    api, value, shape = run.kernel.python.api, local(Words), local(Words)
    tensor.dtype = tensor.rank = value.first = 0
    get_input, place = word(api, KERNEL_CONTEXT_GET_INPUT), address_of(shape)
    run.status = run.status or intrinsics.call(get_input, run.context, index, value)
    if run.status or not value.first:
        return False
    get_shape = word(api, GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE)
    run.status = intrinsics.call(get_shape, value.first, place, place + 8, place + 16)
    if not run.status and word(shape, 2) <= MAX_RANK:
        tensor.data = _data_of(run, value.first)
        describe_dense(tensor, dtype, word(shape, 2), word(shape, 1))
    return True


@jit
def _data_of(run: NodeRun, value: int) -> int:
    get_data, data = word(run.kernel.python.api, GET_TENSOR_MUTABLE_DATA), local(Words)
    run.status = run.status or intrinsics.call(get_data, value, data)
    return 0 if run.status else data.first


@jit
def new_output(run: NodeRun, index: int, rank: int, a: int, b: int, c: int, d: int) -> int:
    """The data of an output whose shape is the first `rank` of these sizes."""
    shape, value = local(Words), local(Words)
    for axis, size in enumerate((a, b, c, d)):
        set_word(shape, axis, size)
    get_output = word(run.kernel.python.api, KERNEL_CONTEXT_GET_OUTPUT)
    run.status = run.status or intrinsics.call(get_output, run.context, index, shape, rank, value)
    return _data_of(run, value.first)


@jit
def _provide(run: NodeRun) -> bool:
    """The outputs and the initial states. False if one of those is refused."""
    call, args = run.call, run.call.args
    batch, directions, hidden = call.sizes.batch, call.plan.n_directions, call.plan.state_size
    args.state = table_at(Tensor, address_of(run.h))
    args.state_out = table_at(Tensor, address_of(run.h_out))
    for index in range(call.binding.n_ports):
        port = call.ports[index]
        if port.role == _Y and run.kernel.has_y:
            shape_like(run.y, port, call.sizes)
            first, second, third = run.y.axes[0].size, run.y.axes[1].size, directions
            if directions == 1 and not call.plan.batch_first:
                second, third = third, second
            run.y.data = new_output(run, 0, 4, first, second, third, hidden)
            args.y = run.y
        elif port.role == _STATE_OUT:
            initial, final = args.state[port.index], args.state_out[port.index]
            size = shape_like(final, port, call.sizes)
            if run.kernel.has_states:
                final.data = new_output(run, 1 + port.index, 3, directions, batch, hidden, 0)
            else:
                final.data = malloc(size + 1)
                if not final.data:
                    return False
            if not (read_input(run, STATES + port.index, initial, port.dtype) or run.status):
                intrinsics.zero_bytes(final.data, size)
                intrinsics.copy_bytes(initial, final, size_of(Tensor))
    return not (run.status or admit(call, 0))


@jit
def _execute(run: NodeRun) -> bool:
    call = run.call
    refusal = execute_on_host(call, run.kernel.threads, address_of(parallel_for), address_of(run))
    if not refusal and call.order.rows < call.sizes.batch * max(call.sizes.steps, 1):
        _zero_empty_rows(call)
    return not refusal


@jit
def parallel_for(run: NodeRun, function: Function, pool: int, count: int) -> None:
    theirs = word(run.kernel.python.api, KERNEL_CONTEXT_PARALLEL_FOR)
    run.status = run.status or intrinsics.call(theirs, run.context, function, count, 0, pool)


@jit
def _zero_empty_rows(call: Call) -> None:
    """As in ONNX Runtime, an empty row ends in zeros and not in its initial state."""
    for row in range(call.sizes.batch):
        if not call.sizes.steps or not half_word(call.args.lengths.data, row):
            for index in range(call.plan.n_states):
                state = call.args.state_out[index]
                directions, size = state.axes[0], state.axes[1].stride
                for direction in range(directions.size):
                    intrinsics.zero_bytes(
                        state.data + direction * directions.stride + row * size, size
                    )

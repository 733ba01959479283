"""One run of a node with a matrix state, whose inputs are ONNX's query, key, value, past_state,
decay and beta. It describes ONNX Runtime's tensors and threads in a `MatrixJob`."""

from rnnprims.cpu.arguments import Tensor
from rnnprims.cpu.codegen.matrix import MatrixJob
from rnnprims.cpu.matrix import deal_tiles, run_tiles
from rnnprims.cpu.threading.pool import on_host
from rnnprims.hosts.onnx_runtime.callbacks import EXPLAIN, ask_python
from rnnprims.hosts.onnx_runtime.compute import (
    KernelRecord,
    NodeRun,
    new_output,
    parallel_for,
    read_input,
)
from rnnprims.jit import intrinsics
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, at, free, local, set_word, size_of, table_at
from rnnprims.runtime.records import Record

_FLOAT = 4  # bytes


class MatrixCode(Record):
    by_head: int  # the kernels, for each form of the decay
    by_element: int
    lanes: int


class MatrixKernelRecord(Record):
    base: KernelRecord
    sequence: MatrixCode
    step: MatrixCode  # for a single one, in whole blocks. It copies no state
    queries: int  # heads
    keys: int  # 0 for any divisor of the next
    heads: int
    scale: int  # the bits of a double, or 0 for the default


class _MatrixInputs(Record):
    """One that the node lacks has the rank -1."""

    query: Tensor
    key: Tensor
    value: Tensor
    state: Tensor
    decay: Tensor
    beta: Tensor


@jit
def compute_matrix(kernel: MatrixKernelRecord, context: int) -> int:
    """`KernelComputeV2`: returns an `OrtStatus *`."""
    run, given, sizes, base = local(NodeRun), local(_MatrixInputs), local(MatrixJob), kernel.base
    run.kernel, run.context, run.status, nbytes = base, context, 0, 0
    for index in range(size_of(_MatrixInputs) // size_of(Tensor)):
        tensor = table_at(Tensor, address_of(given))[index]
        if not read_input(run, index, tensor, _FLOAT):
            tensor.rank = -1
    if not run.status and _read_sizes(kernel, given, sizes):
        nbytes = _run_matrix(kernel, run, given, sizes)
        if not nbytes:
            return run.status
    return run.status or -ask_python(base.python, EXPLAIN, base.handle, context, nbytes)


@jit
def _has_width(tensor: Tensor, job: MatrixJob, width: int, other: int) -> bool:
    axes, is_sequence = tensor.axes, tensor.rank == 3
    fits = is_sequence and axes[0].size == job.n and axes[1].size == job.t
    return tensor.rank < 0 or (fits and (axes[2].size == width or axes[2].size == other))


@jit
def _read_sizes(kernel: MatrixKernelRecord, given: _MatrixInputs, job: MatrixJob) -> bool:
    """Whether all shapes agree."""
    query, state, heads = given.query.axes, given.state.axes, kernel.heads
    if given.query.rank != 3 or given.key.rank != 3 or given.value.rank != 3:
        return False
    job.n, job.t, job.g = query[0].size, query[1].size, min(kernel.queries, heads)
    job.h, job.i = heads // job.g, query[2].size // kernel.queries
    job.u = given.value.axes[2].size // heads
    if not job.i or not job.u:
        return False
    keys = kernel.keys or max(given.key.axes[2].size // job.i, 1)
    fits = heads % keys == 0 and _has_width(given.key, job, keys * job.i, -1)
    fits &= _has_width(given.query, job, kernel.queries * job.i, -1)
    fits &= _has_width(given.value, job, heads * job.u, -1)
    fits &= _has_width(given.decay, job, heads, heads * job.i)
    fits &= _has_width(given.beta, job, heads, 1)
    has_heads = given.state.rank == 4 and state[0].size == job.n and state[1].size == heads
    is_state = has_heads and state[2].size == job.i and state[3].size == job.u
    return fits and (given.state.rank < 0 or is_state)


@jit
def _put(place: int, count: int, a: int, b: int, c: int, d: int, e: int, f: int) -> int:
    """Writes six words, and gives the address after so many of them."""
    for index, value in enumerate((a, b, c, d, e, f)):
        set_word(place, index, value)
    return place + 8 * count


@jit
def _put_array(place: int, rank: int, data: int, steps: int, row: int, head: int) -> int:
    """(N, steps, heads[, width]), with so many elements in a step and from head to head."""
    return _put(place, 1 + rank, data, steps * row, row, head, 1, 0)


@jit
def _run_matrix(
    kernel: MatrixKernelRecord, run: NodeRun, given: _MatrixInputs, sizes: MatrixJob
) -> int:
    """Gives 0, or else the bytes that it could not have."""
    batch, steps, inner, units, heads = sizes.n, sizes.t, sizes.i, sizes.u, kernel.heads
    code = kernel.step if steps == 1 and units % kernel.step.lanes == 0 else kernel.sequence
    count, blocks = kernel.queries // sizes.g, (units + code.lanes - 1) // code.lanes
    y = new_output(run, 0, 3, batch, steps, heads * count * units, 0)
    last = new_output(run, 1, 4, batch, heads, inner, units)
    if run.status or not batch:
        return 0
    deal_tiles(sizes, blocks, kernel.base.threads)
    key, keys = given.key.data, given.key.axes[2].size // inner
    scratch, job_bytes = inner * code.lanes * _FLOAT, size_of(MatrixJob) + 96 * (count + 4)
    copies = batch * steps * heads * (keys != heads and keys != sizes.g)  # of a key, for each head
    nbytes = sizes.threads * scratch + job_bytes + copies * inner * _FLOAT
    pool = on_host(sizes.threads, address_of(parallel_for), address_of(run), nbytes)
    if not address_of(pool):
        return nbytes
    job = at(MatrixJob, pool.host.room + sizes.threads * scratch)
    intrinsics.copy_bytes(job, sizes, size_of(MatrixJob))
    if copies:
        key, size = address_of(job) + job_bytes, inner * _FLOAT
        for index in range(copies):
            source = given.key.data + index // (heads // keys) * size
            intrinsics.copy_bytes(key + index * size, source, size)
        keys = heads
    job.pool, job.borrows, job.first, job.onward = address_of(pool), 0, 0, 1
    job.scratch, job.scratch_bytes, job.kernel = pool.host.room, scratch, code.by_head

    if given.state.rank < 0:
        intrinsics.zero_bytes(last, batch * heads * inner * units * _FLOAT)
    first = last if given.state.rank < 0 else given.state.data
    place = _put_array(address_of(job) + size_of(MatrixJob), 4, first, heads, inner * units, units)
    for index in range(count):
        query = given.query.data + index * inner * _FLOAT
        place = _put_array(place, 4, query, steps, kernel.queries * inner, count * inner)
    row, by_head = keys * inner, inner * (keys == heads)
    place = _put(place, 6, key, steps * row, row, row // job.g, by_head, 1)
    place = _put_array(place, 4, given.value.data, steps, heads * units, units)
    if given.decay.rank > 0:
        row = given.decay.axes[2].size
        job.kernel = code.by_head if row == heads else code.by_element
        place = _put_array(place, 3 + (row != heads), given.decay.data, steps, row, row // heads)
    if given.beta.rank > 0:
        row = given.beta.axes[2].size
        place = _put_array(place, 3, given.beta.data, steps, row, row // heads)
    for index in range(count):
        start = y + index * units * _FLOAT
        place = _put_array(place, 4, start, steps, heads * count * units, count * units)
    place = _put_array(place, 4, last, heads, inner * units, units)
    set_word(place, 0, kernel.scale or intrinsics.inverse_root(inner))
    run_tiles(job)
    free(pool.host.memory)
    return 0

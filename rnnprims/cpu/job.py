"""One call in progress, and the sequences that it reads and writes."""

from rnnprims.conf.extents import Extents
from rnnprims.conf.plan import CellPlan, Columns, Plan, Slice
from rnnprims.conf.ports import GROUPS
from rnnprims.cpu.arguments import ExecArgs, Tensor, data_of, itemsize_of
from rnnprims.cpu.regions import RegionStarts
from rnnprims.cpu.threading.autotune import Split, Tuner
from rnnprims.cpu.threading.pool import Pool, TaskThread, run_alone
from rnnprims.cpu.threading.team import cut_off
from rnnprims.cpu.timetable import NO_TIME, RowOrder, length_of, row_in_batch
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, call, set_word, word, zero_bytes
from rnnprims.runtime.records import Function, KernelNumber, Pointer, Record, Table

_ZEROED_AT_ONCE = 64 << 10  # bytes


class Ring(Record):
    """States by step: those that enter step s are in slot `s & mask`."""

    mask: int
    slot_stride: int
    row_stride: int
    is_compact: int  # a slot holds only the rows that are active before or after it


class Sequence(Record):
    """Rows by (time, row of the batch)."""

    address: int  # 0 if it is not wanted
    step_stride: int
    row_stride: int
    itemsize: int  # this and the width are those of a caller's array
    width: int
    first_rows: int  # packed input: a table of each step's first row, in place of step_stride
    starts: int  # likewise, of each row's first step, in place of row_stride


class Job(Split, RowOrder):
    """Its rows come first. Their tables are 0 unless the call is ragged."""

    plan: Pointer[Plan]
    kernels: int
    args: Pointer[ExecArgs]
    extents: Pointer[Extents]
    regions: RegionStarts
    weights: int
    h: Ring
    c: Ring
    seed: int
    earlier_steps: int  # of calls before this one, whose parity sets `Extent.descends`

    limit: int  # of threads
    pool: Pointer[Pool]
    borrows: int
    tuner: Pointer[Tuner]
    run_shared: Function  # `pool.run`, which a job on one thread does not link
    pack_threads: int

    # What the threads are to do now.
    run_partition: Function
    first_layer: int
    last_layer: int  # exclusive
    first_direction: int
    turn: int  # see `WeightGemm`
    source: Sequence
    target: Sequence

    # Backward only. Its source and target may be gradients, which flow down.
    diff_gates: int  # this layer's
    diff_vectors: int
    diff_states: Ring
    accumulates: int
    overwrites: int
    gradient_threads: int
    packed_rows: int  # the steps that run


@jit
def kernel(job: Job, number: KernelNumber) -> Function:
    return word(job.kernels, number)


@jit
def address(job: Job, piece: Slice) -> int:
    return word(job.regions, piece.region) + piece.coefficient * word(job.extents, piece.extent)


@jit
def open_rings(job: Job, is_compact: int) -> None:
    plan, cell = job.plan, job.plan.cells[0]
    _open_ring(job.h, job, cell.h.stride, -1 if plan.training else job.extents.ring_slots - 1)
    _open_ring(job.c, job, cell.c.stride, -1 if plan.training else 1)
    _open_ring(job.diff_states, job, cell.diff_states.stride, 1)
    job.h.is_compact = job.c.is_compact = is_compact


@jit
def _open_ring(ring: Ring, job: Job, row_stride: int, mask: int) -> None:
    ring.mask, ring.row_stride, ring.is_compact = mask, row_stride, 0
    ring.slot_stride = job.extents.batch * row_stride


@jit
def start_job(job: Job) -> None:
    if job.limit > 1:
        call(kernel(job, job.plan.share), job)
    else:
        run_job(job)


@jit
def run_job(job: Job) -> None:
    """Once its threads are settled."""
    plan = job.plan
    if plan.packer.function:
        call(kernel(job, plan.packer.function), job)
    if plan.training and plan.is_forward:
        set_word(job.args.receipt.data, GROUPS, job.groups)
    if plan.training and job.ragged:
        for rank in range(job.live - 1, -1, -1):
            later = job.sorted_rows[rank + job.groups].rest if rank + job.groups < job.live else 0
            job.sorted_rows[rank].rest = length_of(job.sorted_rows[rank]) + later
    if plan.grid:
        call(kernel(job, plan.grid), job)


@jit
def run_task(job: Job, threads: int, function: Function) -> None:
    """Calls `function(job, TaskThread)` on up to so many threads."""
    if threads == 1:
        run_alone(function, address_of(job))
    else:
        call(job.run_shared, job.pool, threads, function, job)


@jit
def cell_of(plan: Plan, layer: int, direction: int) -> CellPlan:
    return plan.cells[layer * plan.n_directions + direction]


@jit
def scratch_of(job: Job, thread: TaskThread) -> int:
    """A thread's part of the `tiles` region."""
    return address(job, job.plan.tiles) + thread.index * job.extents.tile_bytes


@jit
def timetable_entry(job: Job, direction: int, step: int, row: int) -> int:
    """Of a row's own step: see `timetable`."""
    return word(job.timetable, (direction * (job.steps + 1) + step) * job.batch + row)


@jit
def row_of(sequence: Sequence, time: int, row: int) -> int:
    if sequence.first_rows:
        return sequence.address + (word(sequence.first_rows, time) + row) * sequence.row_stride
    if sequence.starts:
        return sequence.address + (word(sequence.starts, row) + time) * sequence.step_stride
    return sequence.address + time * sequence.step_stride + row * sequence.row_stride


@jit
def side_row(job: Job, tensors: Table[Tensor], columns: Columns, time: int, row: int) -> int:
    """Of a side input, a side output, or the gradient of either."""
    start = tensors[columns.array - 1].data + columns.column * job.plan.itemsize
    return start + (time * job.batch + row) * columns.stride


@jit
def output_row(
    job: Job, cell: CellPlan, y: Sequence, sides: Table[Tensor], columns: Columns, time: int,
    row: int,
) -> int:  # fmt: skip
    """Where these columns are in y or a side output, or in its gradient. 0 if that is not given."""
    if columns.array:
        return side_row(job, sides, columns, time, row) if address_of(sides) else 0
    offset = (cell.output_column + columns.column) * job.plan.itemsize
    return row_of(y, time, row) + offset if y.address else 0


@jit
def zero_all(tensors: Table[Tensor], count: int) -> None:
    """Dense arrays, if they are wanted."""
    if address_of(tensors):
        for index in range(count):
            size = itemsize_of(tensors[index])
            for axis in range(tensors[index].rank):
                size *= tensors[index].axes[axis].size
            zero_bytes(tensors[index].data, size)


@jit
def view(sequence: Sequence, job: Job, layer: int, buffers: Slice, tensor: Tensor) -> None:
    """A layer's output, or its gradient. That of layer -1, and of the last, is the caller's."""
    sequence.itemsize = sequence.width = sequence.starts = 0
    if 0 <= layer < job.plan.n_layers - 1:
        stride = sequence.row_stride = buffers.stride
        earlier = layer % buffers.count * job.extents.rows
        sequence.address = address(job, buffers) + earlier * stride
        sequence.step_stride = stride if job.starts else job.extents.batch * stride
        sequence.first_rows, sequence.starts = 0, job.starts
        return
    sequence.address, sequence.first_rows = data_of(tensor), job.first_rows
    if address_of(tensor):
        sequence.itemsize, sequence.width = itemsize_of(tensor), tensor.axes[tensor.rank - 1].size
    row = sequence.width * sequence.itemsize
    sequence.step_stride, sequence.row_stride = job.batch * row, row
    if job.plan.batch_first and not job.first_rows:
        sequence.step_stride, sequence.row_stride = row, job.steps * row


@jit
def zero_padding(job: Job, sequence: Sequence) -> None:
    """Of a caller's array: the times at which a row does not run."""
    plan, caller, size = job.plan, job.plan.caller, sequence.width * sequence.itemsize
    if not size or not (job.timetable or (job.ragged and not job.first_rows)):
        return
    if job.live < job.batch:  # the idle rows are not listed
        # Every other call starts at the end, which is still in the cache if y is the same array.
        begin, end = 0, job.steps * job.batch * size
        while begin < end:
            start, stop, begin, end = cut_off(begin, end, _ZEROED_AT_ONCE, job.earlier_steps & 1)
            zero_bytes(sequence.address + start, stop - start)
        return
    for rank in range(job.live):
        row = row_in_batch(job.sorted_rows[rank])
        for step in range(length_of(job.sorted_rows[rank]), job.steps):
            time = timetable_entry(job, 0, step, row) >> 1 if job.timetable else step
            if time == NO_TIME:
                break
            target = row_of(sequence, time, row)
            if caller.write_y:
                call(kernel(job, caller.write_y), target, plan.zeros, sequence.width, caller.scheme)
            else:
                zero_bytes(target, size)


@jit
def drop_out(job: Job, sequence: Sequence, layer: int) -> None:
    """Applies the mask of this layer's output, to that output or to its gradient."""
    plan = job.plan
    if not plan.dropout_threshold:
        return
    for rank in range(job.live):
        row = row_in_batch(job.sorted_rows[rank]) if job.ragged else rank
        for step in range(length_of(job.sorted_rows[rank]) if job.ragged else job.steps):
            time = timetable_entry(job, 0, step, row) >> 1 if job.timetable else step
            call(
                kernel(job, plan.dropout_row), row_of(sequence, time, row), plan.layer_width,
                job.seed, layer, time, row, plan.dropout_threshold, plan.dropout_scale,
            )  # fmt: skip

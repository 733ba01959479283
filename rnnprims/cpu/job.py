"""One call in progress, and the sequences that it reads and writes."""

from rnnprims.conf.plan import CellPlan, LayerBuffers, Plan
from rnnprims.conf.timetable import NO_TIME
from rnnprims.cpu.arguments import ExecArgs, Tensor, data_of, itemsize_of
from rnnprims.cpu.codegen.intrinsics import address_of, call, word, zero_bytes
from rnnprims.cpu.jit import jit
from rnnprims.cpu.threading.pool import Pool, TaskThread
from rnnprims.runtime.records import Function, Pointer, Record, Table


class SortedRow(Record):
    row: int  # of the batch
    length: int


class Sequence(Record):
    """Rows by (time, row of the batch)."""

    address: int  # 0 if it is not wanted
    step_stride: int
    row_stride: int
    itemsize: int  # this and the width are those of a caller's array
    width: int
    first_rows: int  # packed input: a table of each step's first row, in place of step_stride


class Job(Record):
    plan: Pointer[Plan]
    args: Pointer[ExecArgs]
    weights: int
    scratchpad: int
    workspace: int  # in inference, the scratchpad
    steps: int
    batch: int
    ragged: int  # some rows are shorter than `steps`, or the input is packed
    sorted_rows: Table[SortedRow]  # if so, the longest first
    first_rows: int
    timetable: int  # 0 if there is none. A call that has one is ragged
    seed: int
    earlier_steps: int  # of calls before this one, whose parity sets `Extent.descends`

    pool: Pointer[Pool]
    threads: int  # this and the next four are as in a `Split`
    directions: int
    groups: int
    team_size: int
    pipeline_steps: int

    # What the threads are to do now.
    run_partition: Function
    first_layer: int
    last_layer: int  # exclusive
    first_direction: int
    source: Sequence
    target: Sequence

    # Backward only. Its source and target may be gradients, which flow down.
    diff_gates: int  # this layer's
    diff_vectors: int
    accumulates: int
    gradient_threads: int
    packed_rows: int  # the sum of the lengths


@jit
def cell_of(plan: Plan, layer: int, direction: int) -> CellPlan:
    return plan.cells[layer * plan.n_directions + direction]


@jit
def scratch_of(job: Job, thread: TaskThread) -> int:
    """A thread's part of the `tiles` region."""
    return job.scratchpad + job.plan.tiles + thread.index * job.plan.tiles_stride


@jit
def _timetable_entry(job: Job, direction: int, step: int, row: int) -> int:
    return word(job.timetable, (direction * (job.steps + 1) + step) * job.batch + row)


@jit
def time_at(job: Job, direction: int, step: int, row: int) -> int:
    """Of a row's own step, in a call with a timetable."""
    return _timetable_entry(job, direction, step, row) >> 1


@jit
def is_reset_at(job: Job, direction: int, step: int, row: int) -> bool:
    return job.timetable != 0 and _timetable_entry(job, direction, step, row) & 1 != 0


@jit
def row_of(sequence: Sequence, time: int, row: int) -> int:
    if sequence.first_rows:
        return sequence.address + (word(sequence.first_rows, time) + row) * sequence.row_stride
    return sequence.address + time * sequence.step_stride + row * sequence.row_stride


@jit
def view_argument(sequence: Sequence, job: Job, tensor: Tensor) -> None:
    """x, y, or the gradient of either."""
    sequence.address, sequence.first_rows = data_of(tensor), job.first_rows
    sequence.itemsize = sequence.width = 0
    if address_of(tensor):
        sequence.itemsize, sequence.width = itemsize_of(tensor), tensor.axes[tensor.rank - 1].size
    row = sequence.width * sequence.itemsize
    sequence.step_stride, sequence.row_stride = job.batch * row, row
    if job.plan.batch_first and not job.first_rows:
        sequence.step_stride, sequence.row_stride = row, job.steps * row


@jit
def view_layer(sequence: Sequence, buffers: LayerBuffers, base: int, layer: int) -> None:
    sequence.address = base + buffers.offset + layer % buffers.count * buffers.stride
    sequence.step_stride, sequence.row_stride = buffers.step_stride, buffers.row_stride
    sequence.first_rows = 0


@jit
def zero_padding(job: Job, sequence: Sequence) -> None:
    """Of an argument: the times at which a row does not run."""
    plan, caller = job.plan, job.plan.caller
    has_gaps = job.timetable or (job.ragged and not job.first_rows)
    for rank in range(job.batch if has_gaps and sequence.address else 0):
        for step in range(job.sorted_rows[rank].length, job.steps):
            time = time_at(job, 0, step, job.sorted_rows[rank].row) if job.timetable else step
            if time == NO_TIME:
                break
            row = row_of(sequence, time, job.sorted_rows[rank].row)
            if caller.write_y:
                call(caller.write_y, row, plan.zeros, sequence.width, caller.scheme)
            else:
                zero_bytes(row, sequence.width * sequence.itemsize)


@jit
def drop_out(job: Job, sequence: Sequence, layer: int) -> None:
    """Applies the mask of this layer's output, to that output or to its gradient."""
    plan = job.plan
    for rank in range(job.batch if plan.dropout_threshold else 0):
        row = job.sorted_rows[rank].row if job.ragged else rank
        for step in range(job.sorted_rows[rank].length if job.ragged else job.steps):
            time = time_at(job, 0, step, row) if job.timetable else step
            call(
                plan.dropout_row, row_of(sequence, time, row), plan.layer_width,
                job.seed, layer, time, row, plan.dropout_threshold, plan.dropout_scale,
            )  # fmt: skip

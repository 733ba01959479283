"""Which rows run when, and on which threads.

A *partition* is one direction and one group of the batch's rows. Partitions share nothing, so they
need no synchronisation. A partition's rows are sorted by length, so those that are active at a step
are always its first few, and padding is never computed. Steps are counted in the order of
execution: in reverse, the longest row starts alone, and the others join as their inputs come.
"""

from rnnprims.cpu.arguments import column_of, itemsize_of
from rnnprims.cpu.job import Job, Ring, cell_of, kernel, run_task, timetable_entry
from rnnprims.cpu.threading import pool
from rnnprims.cpu.threading.team import Team, join
from rnnprims.cpu.timetable import SortedRow, length_of, row_in_batch
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, call, copy_bytes, local, zero_bytes
from rnnprims.runtime.records import Function, Pointer, Record


class Partition(Record):
    job: Pointer[Job]
    direction: int
    reverse: int
    group: int
    rows: int
    first: int  # its first row in the state buffers
    steps: int  # the length of its longest row
    first_slot: int  # its first row in a compact ring


@jit
def open_partition(partition: Partition, job: Job, direction: int, group: int) -> None:
    partition.job, partition.direction, partition.group = job, direction, group
    partition.reverse = cell_of(job.plan, 0, direction).reverse
    size, larger = divmod(job.live, job.groups)
    partition.rows, partition.first = size + (group < larger), size * group + min(group, larger)
    partition.steps = 0 if not size else _length(partition, 0)
    partition.first_slot = (
        packed_rows_before(job, group) + partition.first if job.h.is_compact else 0
    )


@jit
def _sorted_row(partition: Partition, row: int) -> SortedRow:
    """Ragged rows are dealt to the groups in turn, so that each gets as much work."""
    return partition.job.sorted_rows[partition.group + row * partition.job.groups]


@jit
def _length(partition: Partition, row: int) -> int:
    return length_of(_sorted_row(partition, row)) if partition.job.ragged else partition.job.steps


@jit
def batch_row(partition: Partition, row: int) -> int:
    return (
        row_in_batch(_sorted_row(partition, row)) if partition.job.ragged else partition.first + row
    )


@jit
def _position(partition: Partition, step: int) -> int:
    """The time of a step, if there is no timetable."""
    return partition.steps - 1 - step if partition.reverse else step


@jit
def _first_step(partition: Partition, row: int) -> int:
    return partition.steps - _length(partition, row) if partition.reverse else 0


@jit
def _entry(partition: Partition, step: int, row: int) -> int:
    own_step = step - _first_step(partition, row)
    return timetable_entry(partition.job, partition.direction, own_step, batch_row(partition, row))


@jit
def time_of(partition: Partition, step: int, row: int) -> int:
    if not partition.job.timetable:
        return _position(partition, step)
    return _entry(partition, step, row) >> 1


@jit
def is_reset(partition: Partition, step: int, row: int) -> bool:
    """Whether zeros take the place of the state that enters this step."""
    return partition.job.timetable != 0 and _entry(partition, step, row) & 1 != 0


@jit
def has_resets(partition: Partition, step: int, rows: int) -> bool:
    found = False
    if partition.job.timetable:
        for row in range(rows):
            found |= is_reset(partition, step, row)
    return found


@jit
def _longer_than(partition: Partition, time: int) -> int:
    low, high = 0, partition.rows
    while low < high:
        middle = (low + high) >> 1
        if length_of(_sorted_row(partition, middle)) > time:
            low = middle + 1
        else:
            high = middle
    return low


@jit
def active_rows(partition: Partition, step: int) -> int:
    if not partition.job.ragged:
        return partition.rows
    return _longer_than(partition, _position(partition, step))


@jit
def _rows_until(partition: Partition, time: int) -> int:
    """The steps that a ragged partition's rows take before this time."""
    longer = _longer_than(partition, time)
    return longer * time + (_sorted_row(partition, longer).rest if longer < partition.rows else 0)


@jit
def packed_rows_before(job: Job, group: int) -> int:
    """In training, the gate rows of all steps lie group by group, with no gaps."""
    if not job.ragged:
        size, larger = divmod(job.live, job.groups)
        return (size * group + min(group, larger)) * job.steps
    total = 0
    for rank in range(min(group, job.live)):
        total += job.sorted_rows[rank].rest
    return total


@jit
def slot(partition: Partition, ring: Ring, step: int) -> int:
    """The offset of the partition's states that enter `step`. In a compact ring, the slot in which
    all rows start, or in reverse end, has them all. Each other one has those of one step."""
    if not ring.is_compact:
        return (step & ring.mask) * ring.slot_stride + partition.first * ring.row_stride
    if partition.reverse:
        rows = _rows_until(partition, partition.steps)
        rows -= _rows_until(partition, partition.steps - step)
    else:
        rows = partition.rows + _rows_until(partition, step - 1) if step else 0
    return (partition.first_slot + rows) * ring.row_stride


@jit
def exchange_states(
    partition: Partition, layer: int, h: int, h_ring: Ring, c: int, c_ring: Ring,
    at_start: bool, load: bool,
) -> None:  # fmt: skip
    """Loads the call's states into the rings at `h` and `c`, or stores them. Backward, those are
    the states' gradients.

    Each row's state goes in the slot before its own first step, or after its last. No other step
    touches that row, so this can be done for all rows at once.
    """
    job, plan, args = partition.job, partition.job.plan, partition.job.args
    tensors = args.state if load else args.state_out
    if not plan.is_forward:
        tensors = args.dstate_out if load else args.dstate
    if not (load or address_of(tensors)):
        return
    first = (layer * plan.n_directions + partition.direction) * job.batch
    for row in range(partition.rows):
        step = _first_step(partition, row) + (0 if at_start else _length(partition, row))
        is_zero = is_reset(partition, step, row)
        for state in range(plan.n_state_columns):
            columns, ring, ours = plan.states[state], h_ring, h
            convert = kernel(job, plan.caller.read_h if load else plan.caller.write_h)
            if state > 0:
                ring, ours, convert = c_ring, c + columns.offset, 0
            ours += slot(partition, ring, step) + row * ring.row_stride
            if load and (is_zero or not address_of(tensors)):
                zero_bytes(ours, columns.width * plan.itemsize)
                continue
            tensor, width = tensors[columns.array], columns.width
            theirs = column_of(tensor, first + batch_row(partition, row), columns.column)
            size = width * itemsize_of(tensor)
            target, source = (ours, theirs) if load else (theirs, ours)
            if convert:
                call(convert, target, plan.zeros if is_zero else source, width, plan.caller.scheme)
            elif is_zero:
                zero_bytes(target, size)
            else:
                copy_bytes(target, source, size)


@jit
def _partitions_task(job: Job, thread: pool.TaskThread) -> None:
    """A thread runs its own partition, and then any that nobody has started."""
    partition, team, count = local(Partition), local(Team), job.directions * job.groups
    for later in range(count):
        index = (thread.index // job.team_size + later) % count
        if join(team, job.team_size, index, thread):
            direction, group = divmod(index, job.groups)
            open_partition(partition, job, job.first_direction + direction, group)
            call(job.run_partition, partition, team)


@jit
def run_partitions(job: Job, function: Function) -> None:
    """Calls `function(partition, team)` for every direction and group, on each member of a team."""
    job.run_partition, job.first_direction = function, 0
    while job.first_direction < job.plan.n_directions:
        run_task(job, job.threads, address_of(_partitions_task))
        job.first_direction += job.directions

"""Which rows run when, and where their data is.

A *lane* is one direction and one group of the batch's rows. Lanes share nothing, so they need no
synchronisation. A lane's rows are sorted by length, so those that are active at a step are always
its first few, and padding is never computed. Steps are counted in the order of execution: a
reverse lane starts with its longest row alone, and the others join when their last input is due.
"""

from rnnprims.cpu.codegen.intrinsics import Record, at, call, copy_bytes, word, zero_bytes
from rnnprims.cpu.jit import helper
from rnnprims.cpu.records import Cell, Job, Layers, Plan, Ring, Sequence

__all__: list[str] = []


class Lane(Record):
    direction: int
    reverse: int
    rows: int
    steps: int  # the length of its longest row
    first: int  # its first row in the state buffers
    group: int
    groups: int
    order: int  # the job's
    lengths: int


@helper
def cell_of(plan: Plan, layer: int, direction: int) -> Cell:
    return at(Cell, plan.cells, layer * plan.n_directions + direction)


@helper
def open_lane(lane: Lane, job: Job, direction: int, group: int) -> None:
    lane.direction, lane.group, lane.groups = direction, group, job.groups
    lane.reverse = cell_of(at(Plan, job.plan, 0), 0, direction).reverse
    lane.order, lane.lengths = job.order, job.lengths
    size, larger = divmod(job.batch, job.groups)
    lane.rows = size + (group < larger)
    lane.first = size * group + min(group, larger)
    lane.steps = word(job.lengths, group) if job.order else job.steps if lane.rows else 0


@helper
def batch_row(lane: Lane, row: int) -> int:
    """Ragged rows are dealt to the groups in turn, so that each gets as much work."""
    return word(lane.order, lane.group + row * lane.groups) if lane.order else lane.first + row


@helper
def length_of(lane: Lane, row: int) -> int:
    return word(lane.lengths, lane.group + row * lane.groups) if lane.order else lane.steps


@helper
def time_of(lane: Lane, step: int) -> int:
    return lane.steps - 1 - step if lane.reverse else step


@helper
def active_rows(lane: Lane, step: int) -> int:
    if not lane.order:
        return lane.rows
    time, low, high = time_of(lane, step), 0, lane.rows
    while low < high:
        middle = (low + high) >> 1
        if length_of(lane, middle) > time:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def packed_rows_before(job: Job, group: int) -> int:
    """In training, the gate rows of all steps lie group by group, with no gaps."""
    if not job.order:
        size, larger = divmod(job.batch, job.groups)
        return (size * group + min(group, larger)) * job.steps
    total = 0
    for rank in range(job.batch):
        total += word(job.lengths, rank) if rank % job.groups < group else 0
    return total


@helper
def slot(ring: Ring, step: int, row: int) -> int:
    """The offset of the state that enters `step`."""
    return (step & ring.mask) * ring.slot_stride + row * ring.row_stride


@helper
def row_of(sequence: Sequence, time: int, row: int) -> int:
    if sequence.first_rows:
        return sequence.address + (word(sequence.first_rows, time) + row) * sequence.row_stride
    return sequence.address + time * sequence.step_stride + row * sequence.row_stride


@helper
def view_user_array(sequence: Sequence, job: Job, address: int, row_bytes: int) -> None:
    plan = at(Plan, job.plan, 0)
    sequence.address, sequence.first_rows = address, job.first_rows
    if plan.batch_first and not job.first_rows:
        sequence.step_stride, sequence.row_stride = row_bytes, job.steps * row_bytes
    else:
        sequence.step_stride, sequence.row_stride = job.batch * row_bytes, row_bytes


@helper
def view_layer(sequence: Sequence, layers: Layers, base: int, layer: int) -> None:
    sequence.address = base + layers.offset + layer % layers.count * layers.stride
    sequence.step_stride, sequence.row_stride = layers.step_stride, layers.row_stride
    sequence.first_rows = 0


@helper
def zero_padding(job: Job, sequence: Sequence, row_bytes: int) -> None:
    plan = at(Plan, job.plan, 0)
    if job.order and sequence.address and not sequence.first_rows:
        for rank in range(job.batch):
            for time in range(word(job.lengths, rank), job.steps):
                row = row_of(sequence, time, word(job.order, rank))
                if plan.write_y:  # the code of 0
                    call(plan.write_y, row, plan.zeros, row_bytes, plan.scheme)
                else:
                    zero_bytes(row, row_bytes)


@helper
def exchange_states(
    job: Job, lane: Lane, layer: int, h: int, h_ring: Ring, c: int, c_ring: Ring,
    at_start: bool, load: bool,
) -> None:  # fmt: skip
    """Loads the job's incoming states into the rings at `h` and `c`, or stores its outgoing ones.

    Each row's state goes in the slot before its own first step, or after its last. No other step
    touches that row, so this can be done for all rows at once.
    """
    plan = at(Plan, job.plan, 0)
    cells = plan.n_layers * plan.n_directions
    cell = layer * plan.n_directions + lane.direction
    for row in range(lane.rows):
        length = length_of(lane, row)
        step = (lane.steps - length if lane.reverse else 0) + (0 if at_start else length)
        for state in range(plan.n_states):
            if state == 0:
                ours = h + slot(h_ring, step, lane.first + row)
                theirs, size = job.h_in if load else job.h_out, plan.state_size * plan.h_itemsize
            else:
                ours = c + slot(c_ring, step, lane.first + row) + (state - 1) * plan.hidden_bytes
                theirs, size = job.c_in if load else job.c_out, plan.hidden_size * plan.itemsize
            index = (max(state - 1, 0) * cells + cell) * job.batch + batch_row(lane, row)
            convert = 0 if state else plan.read_h if load else plan.write_h
            if convert and theirs:
                pair = (ours, theirs + index * size) if load else (theirs + index * size, ours)
                call(convert, pair[0], pair[1], plan.state_size, plan.scheme)
            elif not load:
                copy_bytes(theirs + index * size, ours, size)
            elif theirs:
                copy_bytes(ours, theirs + index * size, size)
            else:
                zero_bytes(ours, size if state else plan.state_size * plan.itemsize)

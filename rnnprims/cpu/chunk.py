"""One layer's work on a chunk of time: one layer GEMM for all its steps, then the recurrence."""

from rnnprims.cells import dropout
from rnnprims.cpu.cell import CellArgs, aim_at_states, layer_gemm, open_cell, reset_rows, run_step
from rnnprims.cpu.codegen.recurrence import Stretch, Walk
from rnnprims.cpu.job import address, cell_of, kernel, output_row, row_of, side_row
from rnnprims.cpu.partition import Partition, active_rows, batch_row, has_resets, slot, time_of
from rnnprims.cpu.small import aim, aim_along, open_stretch, run_stretch
from rnnprims.cpu.threading.team import Team, item_range, next_item
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, call, copy_bytes, local, set_word, size_of
from rnnprims.runtime.records import Pointer, Record

jit(dropout.mix)
jit(dropout.row_key)
_cell_key = jit(dropout.cell_key)


class Chunk(Record):
    """Its rows are *packed*: the active ones of each step, step after step."""

    partition: Pointer[Partition]
    layer: int
    index: int
    start: int  # steps
    stop: int
    rows: int
    gathered: int  # the address of its input rows
    gates: int  # and of its gate rows
    is_merged: int  # its steps share one layer GEMM
    is_direct: int  # a small cell reads its input where it lies


@jit
def open_chunk(chunk: Chunk, partition: Partition, index: int, steps: int) -> None:
    """The partition's chunk of this index, if each has so many steps."""
    chunk.partition, chunk.index, chunk.rows = partition, index, 0
    chunk.start, chunk.stop = index * steps, min((index + 1) * steps, partition.steps)
    if not partition.job.ragged:
        chunk.rows = (chunk.stop - chunk.start) * partition.rows
        return
    for step in range(chunk.start, chunk.stop):
        chunk.rows += active_rows(partition, step)


@jit
def place_chunk(chunk: Chunk, layer: int, input_row: int, gate_row: int) -> None:
    """Takes the chunk to this layer, and to these first rows of its buffers."""
    job, plan = chunk.partition.job, chunk.partition.job.plan
    chunk.layer, cell = layer, cell_of(plan, layer, chunk.partition.direction)
    chunk.gathered = address(job, cell.gathered) + input_row * cell.gathered.stride
    chunk.gates = address(job, cell.gates) + gate_row * cell.gates.stride
    chunk.is_merged = chunk.stop - chunk.start > 1 or not plan.may_fuse_layer_gemm
    chunk.is_direct = 0
    if cell.recurrence:
        chunk.is_merged = chunk.partition.rows < cell.rows_to_fuse or job.pipeline_steps > 0
        is_copied = job.ragged or plan.n_inputs or plan.keys >= 0 or plan.caller.read_x
        chunk.is_direct = not (chunk.is_merged or is_copied)


@jit
def _gather_input(chunk: Chunk, team: Team) -> None:
    """Copies the item's input rows into packed order, and starts their gate rows."""
    partition, job, plan = chunk.partition, chunk.partition.job, chunk.partition.job.plan
    cell, packed, below = cell_of(plan, chunk.layer, partition.direction), 0, 0
    convert = kernel(job, cell.layer_gemm.convert)
    for step in range(chunk.start, chunk.stop):
        rows = active_rows(partition, step)
        first, last = item_range(team, rows)
        if chunk.layer > job.first_layer:
            below = address(job, cell_of(plan, chunk.layer - 1, partition.direction).h)
            below += slot(partition, job.h, step + 1)
        for row in range(first, last):
            time, in_batch = time_of(partition, step, row), batch_row(partition, row)
            if chunk.layer == job.first_layer:
                source = row_of(job.source, time, in_batch)
                source += cell.input_column * plan.itemsize
            else:
                source = below + row * cell.h.stride
            target = chunk.gathered + (packed + row) * cell.gathered.stride
            if convert:
                call(convert, target, source, cell.input_size, plan.caller.scheme)
            elif cell.n_inputs:
                _copy_input(chunk, target, source, cell.input_size)
            gates = chunk.gates + (packed + row) * cell.gates.stride
            for index in range(plan.n_inputs):
                columns, ours = plan.inputs[index], gates + plan.inputs[index].offset
                if columns.array:
                    side = side_row(job, job.args.side_inputs, columns, time, in_batch)
                    copy_bytes(ours, side, columns.width * plan.itemsize)
                else:
                    _copy_input(chunk, ours, source + columns.column * plan.itemsize, columns.width)
            if plan.keys >= 0:
                _write_keys(chunk, gates + plan.keys, time, in_batch)
        packed += rows


@jit
def _copy_input(chunk: Chunk, target: int, source: int, count: int) -> None:
    plan = chunk.partition.job.plan
    if plan.caller.read_x and chunk.layer == 0:
        call(kernel(chunk.partition.job, plan.caller.read_x), target, source, count, 0)
    else:
        copy_bytes(target, source, count * plan.itemsize)


@jit
def _write_keys(chunk: Chunk, keys: int, time: int, row: int) -> None:
    job = chunk.partition.job
    cell = chunk.layer * job.plan.n_directions + chunk.partition.direction
    set_word(keys, 0, _cell_key(job.seed, job.seed >> 32, cell, time, row))
    set_word(keys, 1, _cell_key(job.seed, job.seed >> 32, cell, dropout.ANY_TIME, row))


@jit
def _scatter_outputs(chunk: Chunk, has_h: bool, team: Team) -> None:
    """Copies the outputs of the item's packed rows: those in the gate rows, and h if it `has_h`."""
    partition, job, plan = chunk.partition, chunk.partition.job, chunk.partition.job.plan
    cell, packed = cell_of(plan, chunk.layer, partition.direction), 0
    write, item = kernel(job, plan.add_row if cell.adds_output else plan.store_row), plan.itemsize
    narrow = kernel(job, plan.caller.add_y if cell.adds_output else plan.caller.write_y)
    narrow = narrow if job.last_layer == plan.n_layers else 0  # only y has the caller's type
    column = cell.output_column * (job.target.itemsize if narrow else item)
    first, last = item_range(team, chunk.rows)
    for step in range(chunk.start, chunk.stop):
        rows = active_rows(partition, step)
        states = address(job, cell.h) + slot(partition, job.h, step + 1)
        for row in range(max(first - packed, 0), min(last - packed, rows)):
            time, in_batch = time_of(partition, step, row), batch_row(partition, row)
            y, h = row_of(job.target, time, in_batch) + column, states + row * cell.h.stride
            if has_h and narrow:
                call(narrow, y, h, plan.state_size, plan.caller.scheme)
            elif has_h:
                call(write, y, item, h, plan.state_size)
            for index in range(plan.n_outputs):
                columns, sides = plan.outputs[index], job.args.side_outputs
                target = output_row(job, cell, job.target, sides, columns, time, in_batch)
                if target:
                    source = chunk.gates + (packed + row) * cell.gates.stride + columns.offset
                    call(write, target, item, source, columns.width)
        packed += rows


@jit
def run_layer_gemm(chunk: Chunk, team: Team) -> None:
    """The work that does not wait for the recurrence. Unmerged, the GEMM is left to the step."""
    job, args = chunk.partition.job, local(CellArgs)
    if chunk.is_direct:
        return
    while next_item(team):
        _gather_input(chunk, team)
    args.job, args.cell = job, cell_of(job.plan, chunk.layer, chunk.partition.direction)
    args.rows, args.inputs, args.frame.gates = chunk.rows, chunk.gathered, chunk.gates
    args.descends = chunk.index & 1
    if chunk.is_merged:
        while next_item(team):
            for index in range(args.cell.n_inputs):
                first, last = item_range(team, args.cell.inputs[index].blocks)
                layer_gemm(args, args.cell.inputs[index], first, last)


@jit
def _run_small(
    chunk: Chunk, args: CellArgs, step: int, steps: int, writes_y: int, team: Team
) -> None:
    partition, job, stretch = chunk.partition, chunk.partition.job, local(Stretch)
    plan, cell, gemm = job.plan, args.cell, args.cell.layer_gemm
    open_stretch(stretch, args, step, steps)
    stretch.layer, stretch.panel_bytes = job.weights + gemm.b, gemm.panel_bytes
    stretch.k, stride = 0 if chunk.is_merged else gemm.k, cell.gathered.stride
    aim(stretch.x, step + 1, args.inputs, args.rows * stride, stride)
    args.inputs += steps * args.rows * stride
    # Unless it writes y, the function copies h onto itself.
    copy_bytes(address_of(stretch.y), address_of(stretch.h), size_of(Walk))
    if writes_y:
        aim_along(stretch.y, job.target, partition, step, cell.output_column)
    if chunk.is_direct and chunk.layer == job.first_layer:
        aim_along(stretch.x, job.source, partition, step, cell.input_column)
    elif chunk.is_direct:
        copy_bytes(address_of(stretch.x), address_of(stretch.h), size_of(Walk))
        below = cell_of(plan, chunk.layer - 1, partition.direction)
        stretch.x.address += address(job, below.h) - args.h
    if chunk.is_direct and not (plan.training or plan.n_outputs):  # one tile's gates stay in L1
        stretch.gates.step = stretch.gates.stride = 0
        stretch.gates.address = args.frame.gates
    run_stretch(stretch, args, team)


@jit
def run_recurrence(chunk: Chunk, team: Team) -> None:
    partition, job, args = chunk.partition, chunk.partition.job, local(CellArgs)
    open_cell(args, partition, chunk.layer)
    args.inputs, args.frame.gates = 0 if chunk.is_merged else chunk.gathered, chunk.gates
    at_once = args.cell.recurrence != 0 and not job.ragged
    has_y = chunk.layer == job.last_layer - 1 and job.target.address != 0 and job.plan.y_is_h != 0
    writes_y = has_y and at_once and not (args.cell.adds_output or job.plan.caller.write_y)
    steps = chunk.stop - chunk.start if at_once else 1
    for step in range(chunk.start, chunk.stop - steps + 1):
        args.rows, args.descends = active_rows(partition, step), (job.earlier_steps + step) & 1
        args.h_is_zero = step == 0 and not address_of(job.args.state)
        aim_at_states(args, partition, step)
        if has_resets(partition, step, args.rows):
            reset_rows(args, partition, step, team, True)
        if args.cell.recurrence:
            _run_small(chunk, args, step, steps, writes_y, team)
        else:
            run_step(args, team)
        args.frame.gates += args.rows * args.frame.gates_stride
    if (has_y and not writes_y) or job.plan.n_outputs:
        while next_item(team):
            _scatter_outputs(chunk, has_y and not writes_y, team)

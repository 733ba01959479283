"""The grid executor: directions, layers and time, forward.

Time advances in chunks. For each chunk a layer gathers its input rows, multiplies them all in one
GEMM, and then steps through them. In inference the chunk climbs a whole stack of layers before the
next one starts, so no buffer grows with T unless two directions must meet between layers.
"""

from rnnprims.conf import PAGE
from rnnprims.cpu import threads
from rnnprims.cpu.cell import aim_frame, open_frame, run_step, sum_chunk
from rnnprims.cpu.codegen.intrinsics import address_of, at, call, copy_bytes, local, word
from rnnprims.cpu.codegen.stage import Frame
from rnnprims.cpu.gemm import Rows
from rnnprims.cpu.jit import Address, entry, helper, task
from rnnprims.cpu.lanes import (
    Lane,
    active_rows,
    batch_row,
    cell_of,
    exchange_states,
    open_lane,
    packed_rows_before,
    row_of,
    slot,
    time_of,
    view_layer,
    view_user_array,
    zero_padding,
)
from rnnprims.cpu.records import Job, Plan, Sequence, Split
from rnnprims.cpu.team import Team, first_share, join, next_share, portion

__all__: list[str] = []


@helper
def _gather(
    job: Job, lane: Lane, layer: int, start: int, stop: int, gates: int, share: int, shares: int
) -> None:
    """Copies this share of a chunk's input rows, and their attention, into packed order."""
    plan = at(Plan, job.plan, 0)
    cell = cell_of(plan, layer, lane.direction)
    gathered = job.scratch + cell.gathered + lane.first * plan.chunk_steps * plan.gathered_stride
    packed = 0
    for step in range(start, stop):
        time, rows = time_of(lane, step), active_rows(lane, step)
        first, last = portion(rows, share, shares)
        for row in range(first, last):
            if layer == job.first_layer:
                source = row_of(job.source, time, batch_row(lane, row)) + cell.input_column
            else:
                below = cell_of(plan, layer - 1, lane.direction)
                source = job.workspace + below.h + slot(plan.h, step + 1, lane.first + row)
            target = gathered + (packed + row) * plan.gathered_stride
            if cell.round_input:
                call(cell.round_input, target, source, cell.input_size, plan.scheme)
            else:
                copy_bytes(target, source, cell.input_size * plan.itemsize)
            if plan.attention >= 0:
                source = job.attention + (time * job.batch + batch_row(lane, row)) * plan.itemsize
                target = gates + (packed + row) * plan.gates_stride + plan.attention
                copy_bytes(target, source, plan.itemsize)
        packed += rows


@helper
def _scatter(job: Job, lane: Lane, start: int, stop: int) -> None:
    """Copies the top layer's h at these steps to the job's target."""
    plan = at(Plan, job.plan, 0)
    cell = cell_of(plan, job.last_layer - 1, lane.direction)
    write = plan.add_row if cell.adds_output else plan.store_row
    encode = plan.add_y if cell.adds_output else plan.write_y
    encode = encode if job.last_layer == plan.n_layers else 0
    column = cell.output_column * (1 if encode else plan.itemsize)
    for step in range(start, stop):
        for row in range(active_rows(lane, step)):
            h = job.workspace + cell.h + slot(plan.h, step + 1, lane.first + row)
            target = row_of(job.target, time_of(lane, step), batch_row(lane, row)) + column
            if encode:
                call(encode, target, h, plan.state_size, plan.scheme)
            else:
                call(write, target, plan.itemsize, h, plan.state_size)


@helper
def _exchange_states(job: Job, lane: Lane, team: Team, load: bool) -> None:
    plan = at(Plan, job.plan, 0)
    share = first_share(team)
    while share >= 0:
        for layer in range(job.first_layer + share, job.last_layer, team.size):
            cell = cell_of(plan, layer, lane.direction)
            h, c = job.workspace + cell.h, job.workspace + cell.c
            exchange_states(job, lane, layer, h, plan.h, c, plan.c, load, load)
        share = next_share(team, share)


@helper
def _run_lane(job: Job, lane: Lane, team: Team) -> None:
    plan, frame = at(Plan, job.plan, 0), local(Frame)
    _exchange_states(job, lane, team, True)
    chunk_row = lane.first * plan.chunk_steps
    packed = packed_rows_before(job, lane.group) if plan.training else chunk_row
    for start in range(0, lane.steps, plan.chunk_steps):
        stop = min(start + plan.chunk_steps, lane.steps)
        chunk_rows = 0
        for step in range(start, stop):
            chunk_rows += active_rows(lane, step)

        for layer in range(job.first_layer, job.last_layer):
            cell = cell_of(plan, layer, lane.direction)
            gates = job.workspace + cell.gates + packed * plan.gates_stride
            share = first_share(team)
            while share >= 0:
                _gather(job, lane, layer, start, stop, gates, share, team.size)
                share = next_share(team, share)

            gathered = job.scratch + cell.gathered + chunk_row * plan.gathered_stride
            inputs = Rows(gathered, plan.gathered_stride)
            codes = Rows(job.scratch + cell.codes + lane.first * inputs.stride, inputs.stride)
            if stop - start > 1:
                sum_chunk(job, cell, team, inputs, chunk_rows, gates, start // plan.chunk_steps)
                inputs = Rows(0, 0)

            open_frame(frame, job, cell)
            for step in range(start, stop):
                rows = active_rows(lane, step)
                aim_frame(frame, job, cell, gates, step, lane.first)
                h_is_zero = step == 0 and not job.h_in and not cell.round_operand
                run_step(job, cell, team, frame, rows, inputs, codes, h_is_zero, job.turn + step)
                gates += rows * plan.gates_stride

        if job.target.address:
            share = first_share(team)
            while share >= 0:
                first, last = portion(stop - start, share, team.size)
                _scatter(job, lane, start + first, start + last)
                share = next_share(team, share)
        packed += chunk_rows if plan.training else 0
    _exchange_states(job, lane, team, False)


@helper
def next_lane(job: Job, lane: Lane, team: Team, thread: int, counters: int, visited: int) -> int:
    """Opens the next lane that this thread should run: its own, then any that nobody started.

    `visited` is 0 at first, and then what the last call returned. 0 means that none is left.
    """
    lanes = job.n_directions * job.groups
    for turn in range(visited, lanes):
        index = (thread // job.team_size + turn) % lanes
        if join(team, job.team_size, index, thread, counters):
            open_lane(lane, job, job.first_direction + index // job.groups, index % job.groups)
            return turn + 1
    return 0


@task
def forward_lanes(job_address: int, thread: int, counters: int) -> None:
    job, lane, team = at(Job, job_address, 0), local(Lane), local(Team)
    visited = next_lane(job, lane, team, thread, counters, 0)
    while visited:
        _run_lane(job, lane, team)
        visited = next_lane(job, lane, team, thread, counters, visited)


@helper
def run_lanes(job: Job, at_once: int, n_threads: int) -> None:
    """Runs the plan's recurrence in all directions, `at_once` of them side by side."""
    plan = at(Plan, job.plan, 0)
    job.n_directions = at_once
    for direction in range(0, plan.n_directions, at_once):
        job.first_direction = direction
        wanted = at_once * job.groups * job.team_size if n_threads > 1 else 1
        threads.run(plan.pool, wanted, plan.lanes_task, address_of(job))


@helper
def drop_out(job: Job, sequence: Sequence, layer: int) -> None:
    """Applies the mask of this layer's output, to that output or to its gradient."""
    plan = at(Plan, job.plan, 0)
    for rank in range(job.batch if plan.dropout_threshold else 0):
        row = word(job.order, rank) if job.order else rank
        for time in range(word(job.lengths, rank) if job.order else job.steps):
            call(
                plan.dropout_row, row_of(sequence, time, row), plan.layer_size,
                job.seed, layer, time, row, plan.dropout_threshold, plan.dropout_scale,
            )  # fmt: skip


@helper
def open_job(job: Job, plan: int, split_address: int, weights: int, scratch: int, rows: int) -> int:
    """Sets the fields that forward and backward share, and returns how many threads the call has.
    If that is more than one, it holds the pool.

    `rows` is a table of the order, the lengths and, for packed input,
    each step's first row; or 0.
    """
    split = at(Split, split_address, 0)
    job.plan, job.weights, job.scratch = plan, weights, scratch + -scratch % PAGE
    job.steps, job.batch = split.steps, split.batch
    job.order, job.lengths = rows, rows + 8 * split.batch
    job.first_rows = rows + 16 * split.batch if split.packed else 0
    job.groups, job.team_size, job.turn = split.groups, split.team_size, split.turn
    split.turn += split.steps  # callers may race here: no result depends on it
    if threads.reserve(at(Plan, plan, 0).pool, split.threads, split.worth_waking, split.borrow):
        return split.threads
    job.team_size = 1
    if not at(Plan, plan, 0).training:  # there the groups shape the workspace
        job.groups = 1
    return 1


@entry
def forward(
    plan_address: Address,
    split: Address,
    weights: Address,
    rows: Address,
    attention: Address,
    workspace: Address,
    seed: int,
    scratch: Address,
    h_in: Address,
    c_in: Address,
    h_out: Address,
    c_out: Address,
    x: Address,
    y: Address,
) -> None:
    plan, job = at(Plan, plan_address, 0), local(Job)
    n_threads = open_job(job, plan_address, split, weights, scratch, rows)
    job.workspace = workspace if plan.training else job.scratch
    job.h_in, job.c_in, job.h_out, job.c_out = h_in, c_in, h_out, c_out
    job.attention, job.seed = attention, seed
    for first in range(0, plan.n_layers, plan.stack_layers):
        job.first_layer, job.last_layer = first, first + plan.stack_layers
        if first == 0:
            view_user_array(job.source, job, x, cell_of(plan, 0, 0).input_size * plan.x_itemsize)
        else:
            view_layer(job.source, plan.layers, job.workspace, first - 1)
        if job.last_layer == plan.n_layers:
            view_user_array(job.target, job, y, plan.output_size * plan.y_itemsize)
            zero_padding(job, job.target, plan.output_size * plan.y_itemsize)
        else:
            view_layer(job.target, plan.layers, job.workspace, first)
        run_lanes(job, at(Split, split, 0).directions, n_threads)
        if job.last_layer < plan.n_layers:
            drop_out(job, job.target, first)
    if n_threads > 1:
        threads.release(plan.pool)

"""The grid executor: directions, layers and time, forward.

Time advances in chunks. For each chunk a layer gathers its input rows, multiplies them all in one
GEMM, and then steps through them. In inference the chunk climbs a whole stack of layers before the
next one starts, so no buffer grows with T unless two directions must meet between layers.
"""

from rnnprims.cpu.cell import aim_frame, open_frame, run_step, sum_chunk
from rnnprims.cpu.codegen.intrinsics import Record, at, call, copy_bytes, local
from rnnprims.cpu.codegen.postgemm import Frame
from rnnprims.cpu.gemm import Rows, ceil_div
from rnnprims.cpu.jit import Address, entry, helper, task
from rnnprims.cpu.job import drop_out, next_lane, open_job, run_lanes
from rnnprims.cpu.partition import (
    Lane,
    active_rows,
    batch_row,
    cell_of,
    exchange_states,
    packed_rows_before,
    row_of,
    slot,
    time_of,
    view_layer,
    view_user_array,
    zero_padding,
)
from rnnprims.cpu.records import Job, Plan, Split
from rnnprims.cpu.threading import autotune as trials
from rnnprims.cpu.threading import pool as threads
from rnnprims.cpu.threading.team import Team, first_share, next_share, portion

__all__: list[str] = []


class _Chunk(Record):
    """Some steps of one layer, and the packed rows that they use."""

    layer: int
    start: int
    stop: int
    turn: int
    gates: int
    gathered: int


@helper
def _gather(job: Job, lane: Lane, chunk: _Chunk, share: int, shares: int) -> None:
    """Copies this share of the input rows, and their attention, into packed order."""
    plan, layer, packed = at(Plan, job.plan, 0), chunk.layer, 0
    cell = cell_of(plan, layer, lane.direction)
    for step in range(chunk.start, chunk.stop):
        time, rows = time_of(lane, step), active_rows(lane, step)
        first, last = portion(rows, share, shares)
        for row in range(first, last):
            if layer == job.first_layer:
                source = row_of(job.source, time, batch_row(lane, row)) + cell.input_column
            else:
                below = cell_of(plan, layer - 1, lane.direction)
                source = job.workspace + below.h + slot(plan.h, step + 1, lane.first + row)
            target = chunk.gathered + (packed + row) * plan.gathered_stride
            if cell.round_input:
                call(cell.round_input, target, source, cell.input_size, plan.scheme)
            else:
                copy_bytes(target, source, cell.input_size * plan.itemsize)
            if plan.attention >= 0:
                source = job.attention + (time * job.batch + batch_row(lane, row)) * plan.itemsize
                target = chunk.gates + (packed + row) * plan.gates_stride + plan.attention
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
def _feed(job: Job, lane: Lane, team: Team, chunk: _Chunk) -> None:
    """The work on a chunk that does not wait for the recurrence."""
    plan = at(Plan, job.plan, 0)
    share = first_share(team)
    while share >= 0:
        _gather(job, lane, chunk, share, team.size)
        share = next_share(team, share)
    if chunk.stop - chunk.start > 1:
        cell = cell_of(plan, chunk.layer, lane.direction)
        inputs = Rows(chunk.gathered, plan.gathered_stride)
        rows = _count_rows(lane, chunk.start, chunk.stop)
        sum_chunk(job, cell, team, inputs, rows, chunk.gates, chunk.turn)


@helper
def _advance(job: Job, lane: Lane, team: Team, chunk: _Chunk) -> None:
    plan, frame = at(Plan, job.plan, 0), local(Frame)
    cell = cell_of(plan, chunk.layer, lane.direction)
    steps, gates, stride = chunk.stop - chunk.start, chunk.gates, plan.gathered_stride
    inputs = Rows(chunk.gathered if steps == 1 else 0, stride)
    codes = Rows(job.scratch + cell.codes + lane.first * stride, stride)
    open_frame(frame, job, cell)
    for step in range(chunk.start, chunk.stop):
        rows = active_rows(lane, step)
        aim_frame(frame, job, cell, gates, step, lane.first)
        h_is_zero = step == 0 and not job.h_in and not cell.round_operand
        run_step(job, cell, team, frame, rows, inputs, codes, h_is_zero, job.turn + step)
        gates += rows * plan.gates_stride
    if chunk.layer == job.last_layer - 1 and job.target.address:
        share = first_share(team)
        while share >= 0:
            first, last = portion(steps, share, team.size)
            _scatter(job, lane, chunk.start + first, chunk.start + last)
            share = next_share(team, share)


@helper
def _count_rows(lane: Lane, start: int, stop: int) -> int:
    rows = 0
    for step in range(start, stop):
        rows += active_rows(lane, step)
    return rows


@helper
def _run_lane(job: Job, lane: Lane, team: Team) -> None:
    """Each chunk visits two stations per layer, `_feed` and `_advance`.

    The team either splits every station by hidden units, or forms a relay: each member keeps a
    run of stations, and works one chunk behind the member before it. A relay meets once per
    chunk, not once per step, which suits steps that take about as long as a barrier.
    """
    plan, chunk, alone = at(Plan, job.plan, 0), local(_Chunk), local(Team)
    alone.size = 1
    # Each member of a relay fills two slots of rows in turn, cut from those of one whole chunk.
    relay_steps = min(job.relay_steps, plan.chunk_steps // (2 * team.size))
    stations = 2 * (job.last_layer - job.first_layer)
    is_relay = relay_steps > 0 and 1 < team.size <= stations and not plan.training
    relay, splitters = (team, alone) if is_relay else (alone, team)
    steps = relay_steps if is_relay else plan.chunk_steps
    chunks = ceil_div(lane.steps, steps)
    kept_rows = packed_rows_before(job, lane.group) if plan.training else 0
    _exchange_states(job, lane, team, True)
    for phase in range(chunks + relay.size - 1):
        share = first_share(relay)
        while share >= 0:
            chunk.turn = index = phase - share
            chunk.start, chunk.stop = index * steps, min((index + 1) * steps, lane.steps)
            first, last = portion(stations if 0 <= index < chunks else 0, share, relay.size)
            for station in range(first, last):
                chunk.layer = job.first_layer + station // 2
                cell = cell_of(plan, chunk.layer, lane.direction)
                # A run that starts with `_advance` goes on with what the member before it fed.
                feeder = share - (station == first and station & 1)
                row = lane.first * plan.chunk_steps
                row += (2 * feeder + (index & 1)) * steps * lane.rows if is_relay else 0
                chunk.gathered = job.scratch + cell.gathered + row * plan.gathered_stride
                gate_row = kept_rows if plan.training else row
                chunk.gates = job.workspace + cell.gates + gate_row * plan.gates_stride
                if station & 1:
                    _advance(job, lane, splitters, chunk)
                else:
                    _feed(job, lane, splitters, chunk)
            share = next_share(relay, share)
        if plan.training:
            kept_rows += _count_rows(lane, chunk.start, chunk.stop)
    _exchange_states(job, lane, team, False)


@task
def forward_lanes(job_address: int, thread: int, counters: int) -> None:
    job, lane, team = at(Job, job_address, 0), local(Lane), local(Team)
    visited = next_lane(job, lane, team, thread, counters, 0)
    while visited:
        _run_lane(job, lane, team)
        visited = next_lane(job, lane, team, thread, counters, visited)


@entry
def forward(
    plan_address: Address,
    splits: Address,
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
    split, is_timed = trials.pick(splits), at(Split, splits, 0).rivals > 0
    started = threads.now_ns() if is_timed else 0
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
        run_lanes(job, split.directions, n_threads)
        if job.last_layer < plan.n_layers:
            drop_out(job, job.target, first)
    if n_threads > 1:
        threads.release(plan.pool)
    if is_timed and n_threads == split.threads:
        trials.record(splits, split, threads.now_ns() - started)

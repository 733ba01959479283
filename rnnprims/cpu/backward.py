"""The grid executor, backward: layers from the top, and in each the recurrence against time.

The recurrence only fills the gradient rows. The gradients of the layer's input and weights then
follow from those as whole-sequence GEMMs, in `products`.
"""

from rnnprims.conf.target import LINE
from rnnprims.cpu.cell import aim_frame, open_frame
from rnnprims.cpu.codegen.intrinsics import address_of, at, call, copy_bytes, local
from rnnprims.cpu.codegen.postgemm import Frame
from rnnprims.cpu.gemm import Rows, matmul
from rnnprims.cpu.gradients import index_rows, sum_attention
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
from rnnprims.cpu.records import Cell, Job, Plan, Split, Stage
from rnnprims.cpu.threading import pool as threads
from rnnprims.cpu.threading.team import Team, first_share, next_share, portion

__all__: list[str] = []

DATA, WEIGHTS = 1, 2  # the bits of `passes`


@helper
def _gather_output_gradient(
    job: Job, cell: Cell, lane: Lane, frame: Frame, step: int, first: int, last: int
) -> None:
    """These blocks of the gradient from the layer above, in the lane's order of rows."""
    plan = at(Plan, job.plan, 0)
    begin, end = first * LINE, min(last * LINE, plan.state_size * plan.itemsize)
    for row in range(active_rows(lane, step) if begin < end else 0):
        source = row_of(job.source, time_of(lane, step), batch_row(lane, row))
        source += cell.output_column * plan.itemsize
        copy_bytes(frame.diff_output + row * frame.diff_stride + begin, source + begin, end - begin)


@helper
def _operand_gradient(
    job: Job, cell: Cell, stage: Stage, frame: Frame, rows: int, share: int, shares: int, turn: int
) -> None:
    """diff operand = diff target @ weights.T, on top of what the equations gave h directly."""
    plan = at(Plan, job.plan, 0)
    result = Rows(frame.diff_gates + stage.operand, frame.diff_gates_stride)
    start = Rows(plan.zeros, 0)
    if stage.operand < 0:
        result = Rows(frame.diff_h, frame.diff_stride)
        start = result if cell.reads_h else start
    sums, matrix = Rows(frame.diff_gates + stage.target, frame.diff_gates_stride), stage.matrix
    first, last = portion(matrix.panels, share, shares)
    matmul(matrix, job.weights, sums, rows, matrix.depth, first, last, start, result, turn & 1 == 1)


@helper
def _run_lane(job: Job, lane: Lane, team: Team) -> None:
    plan, frame, earlier = at(Plan, job.plan, 0), local(Frame), local(Frame)
    layer = job.first_layer
    cell = cell_of(plan, layer, lane.direction)
    diff_h = job.scratch + cell.diff_states
    diff_c = diff_h + plan.h.row_stride
    open_frame(frame, job, cell)
    frame.diff_gates_stride, frame.diff_stride = plan.diff_gates_stride, plan.diff.row_stride
    frame.diff_output = diff_h + 2 * plan.diff.slot_stride + lane.first * plan.diff.row_stride
    earlier.diff_gates_stride, earlier.diff_stride = frame.diff_gates_stride, frame.diff_stride

    share = first_share(team)
    while share >= 0:
        if share == 0:
            exchange_states(job, lane, layer, diff_h, plan.diff, diff_c, plan.diff, False, True)
        share = next_share(team, share)

    # A stage's GEMM needs its gradients from all units, but each unit of the result feeds only
    # that unit's next elementwise work. So the GEMM is left for the phase that does that work.
    pending, pending_rows = at(Stage, cell.stages, 0), 0
    packed = packed_rows_before(job, lane.group + 1)
    for step in range(lane.steps - 1, -1, -1):
        rows = active_rows(lane, step)
        packed -= rows
        gates = job.workspace + cell.gates + packed * plan.gates_stride
        aim_frame(frame, job, cell, gates, step, lane.first)
        frame.diff_gates = job.diff_gates + cell.diff_gates + packed * plan.diff_gates_stride
        before, after = slot(plan.diff, step, lane.first), slot(plan.diff, step + 1, lane.first)
        frame.diff_h, frame.diff_next_h = diff_h + before, diff_h + after
        frame.diff_c, frame.diff_next_c = diff_c + before, diff_c + after
        for index in range(plan.n_stages - 1, -1, -1):
            stage = at(Stage, cell.stages, index)
            frame.units = stage.units
            share = first_share(team)
            while share >= 0:
                if pending_rows:
                    _operand_gradient(
                        job, cell, pending, earlier, pending_rows, share, team.size, step
                    )
                first, last = portion(stage.blocks, share, team.size)
                if index == plan.n_stages - 1:
                    _gather_output_gradient(job, cell, lane, frame, step, first, last)
                call(stage.elementwise, address_of(frame), rows, first, last)
                share = next_share(team, share)
            pending, pending_rows = stage, rows
            earlier.diff_gates, earlier.diff_h = frame.diff_gates, frame.diff_h

    share = first_share(team)
    while share >= 0:
        if pending_rows:
            _operand_gradient(job, cell, pending, earlier, pending_rows, share, team.size, 1)
        share = next_share(team, share)
    share = first_share(team)
    while share >= 0:
        if share == 0:
            exchange_states(job, lane, layer, diff_h, plan.diff, diff_c, plan.diff, True, False)
        share = next_share(team, share)


@task
def backward_lanes(job_address: int, thread: int, counters: int) -> None:
    job, lane, team = at(Job, job_address, 0), local(Lane), local(Team)
    visited = next_lane(job, lane, team, thread, counters, 0)
    while visited:
        _run_lane(job, lane, team)
        visited = next_lane(job, lane, team, thread, counters, visited)


@helper
def _data_pass(job: Job, directions: int, n_threads: int, dy: int, dx: int) -> None:
    plan, layer = at(Plan, job.plan, 0), job.first_layer
    if layer == plan.n_layers - 1:
        view_user_array(job.source, job, dy, plan.output_size * plan.itemsize)
    else:
        view_layer(job.source, plan.diff_layers, job.scratch, layer)
    run_lanes(job, directions, n_threads)
    if job.attention:
        sum_attention(job)

    if layer == 0:
        width = cell_of(plan, 0, 0).input_size
        view_user_array(job.target, job, dx, width * plan.itemsize)
        zero_padding(job, job.target, width * plan.itemsize)
    else:
        view_layer(job.target, plan.diff_layers, job.scratch, layer - 1)
    for direction in range(plan.n_directions if job.target.address else 0):
        job.first_direction = direction  # in turn, since both may add to the same rows
        threads.run(plan.pool, job.threads, plan.input_task, address_of(job))
    if layer > 0:
        drop_out(job, job.target, layer - 1)


@entry
def backward(
    plan_address: Address,
    split_address: Address,
    weights: Address,
    scratch: Address,
    workspace: Address,
    x: Address,
    dy: Address,
    dx: Address,
    dh_in: Address,
    dc_in: Address,
    dh_out: Address,
    dc_out: Address,
    rows: Address,
    diff_attention: Address,
    diff_gates: Address,
    gradients: Address,
    seed: int,
    passes: int,
    accumulate: int,
    product_threads: int,
) -> None:
    """`diff_gates`, if given, keeps the gradient rows of all layers between two calls."""
    plan, split, job = at(Plan, plan_address, 0), at(Split, split_address, 0), local(Job)
    n_threads = open_job(job, plan_address, split, weights, scratch, rows)
    shared = n_threads > 1 or threads.reserve(
        plan.pool, product_threads, split.worth_waking, split.borrow
    )
    job.threads = product_threads if shared else 1
    job.workspace, job.attention, job.seed = workspace, diff_attention, seed
    job.h_in, job.c_in, job.h_out, job.c_out = dh_in, dc_in, dh_out, dc_out
    job.gradients, job.accumulate = gradients, accumulate
    index_rows(job)
    # With the rows of all layers kept, the weights are not read again once a gradient is written.
    rounds = 2 if diff_gates else 1
    for index in range(rounds * plan.n_layers):
        is_second, from_top = divmod(index, plan.n_layers)
        job.first_layer = layer = plan.n_layers - 1 - from_top
        job.diff_gates = job.scratch + plan.diff_gates
        if diff_gates:
            job.diff_gates = diff_gates + layer * plan.diff_gates_layer_stride
        if passes & DATA and not is_second:
            _data_pass(job, split.directions, n_threads, dy, dx)
        if passes & WEIGHTS and is_second == rounds - 1:
            if layer == 0:
                view_user_array(job.source, job, x, cell_of(plan, 0, 0).input_size * plan.itemsize)
            else:
                view_layer(job.source, plan.layers, workspace, layer - 1)
            threads.run(plan.pool, job.threads, plan.weights_task, address_of(job))
    if shared:
        threads.release(plan.pool)

"""The grid executor, backward: layers from the top, and in each the recurrence against time.

The recurrence only fills in the gate gradients. The gradients of the layer's input and weights then
follow from those as whole-sequence GEMMs, in `input_gradient` and `weight_gradient`.
"""

from rnnprims.conf.blocking import ROWS_PER_VECTOR_SUM
from rnnprims.conf.plan import FROM_H, StagePlan
from rnnprims.conf.target import LINE
from rnnprims.cpu import partition as partitions
from rnnprims.cpu.arguments import data_of
from rnnprims.cpu.cell import (
    CellArgs,
    aim_at_states,
    converted,
    open_cell,
    postgemm_by_rows,
    reset_rows,
)
from rnnprims.cpu.codegen.recurrence import Stretch
from rnnprims.cpu.gemm import Extent, Rows, ceil_div, run_gemm
from rnnprims.cpu.input_gradient import input_gradient, sum_side_inputs
from rnnprims.cpu.job import (
    Job,
    address,
    drop_out,
    kernel,
    output_row,
    row_of,
    run_task,
    view,
    zero_all,
    zero_padding,
)
from rnnprims.cpu.packed_rows import diff_gate_row, index_rows
from rnnprims.cpu.partition import Partition, active_rows, batch_row, exchange_states, slot, time_of
from rnnprims.cpu.small import aim, aim_along, aim_round, open_stretch, run_stretch
from rnnprims.cpu.threading.team import Team, item_range, next_item
from rnnprims.cpu.weight_gradient import weight_gradients, zero_gradients
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import (
    address_of,
    call,
    copy_bytes,
    local,
    prefetch,
    zero_bytes,
)
from rnnprims.runtime.records import Pointer, Record

# The vectors' gradients are summed over runs of at least so many steps, and then over the runs.
_SHORTEST_RUN = 64


class _PendingGemm(Record):
    """A stage's GEMM needs its gradients from all units, but each unit of the result feeds only
    that unit's next postgemm. So the GEMM is left for the phase of that postgemm."""

    stage: Pointer[StagePlan]
    rows: int  # 0 if there is none
    diff_gates: int
    diff_h: int
    a: int  # the gradients of the stage's target, converted if they must be
    a_stride: int


@jit
def backward(job: Job) -> None:
    """The data pass, unless the gate gradients are given; and the weights pass, if it is wanted."""
    plan, args, kept = job.plan, job.args, data_of(job.args.gates) or data_of(job.args.gates_out)
    job.diff_vectors = address(job, plan.diff_vectors)
    layer_bytes = plan.n_directions * job.extents.rows * plan.diff_gates.stride
    if kept:
        job.diff_vectors = kept + plan.n_layers * layer_bytes
    elif job.overwrites:  # the gate gradients replace the gate rows
        kept = address(job, plan.cells[0].gates)
    index_rows(job)
    zero_all(args.dside_inputs, plan.n_side_inputs)
    # With the gate gradients of all layers kept, the weights pass waits for the whole data pass.
    visits = 2 if kept else 1
    for visit in range(visits):
        for layer in range(plan.n_layers - 1, -1, -1):
            job.first_layer = layer
            job.diff_gates = kept + layer * layer_bytes if kept else address(job, plan.diff_gates)
            if visit == 0 and not address_of(args.gates):
                _data_pass(job, layer)
            if visit == visits - 1 and address_of(args.dparameters):
                _weights_pass(job, layer)


@jit
def _data_pass(job: Job, layer: int) -> None:
    plan = job.plan
    view(job.source, job, layer, plan.diff_layers, job.args.dy)
    partitions.run_partitions(job, address_of(_run_recurrence))
    if address_of(job.args.dside_inputs):
        sum_side_inputs(job)
    view(job.target, job, layer - 1, plan.diff_layers, job.args.dx)
    zero_padding(job, job.target)
    if job.target.address:
        for direction in range(plan.n_directions):  # in turn, since both may add to the same rows
            job.first_direction = direction
            run_task(job, job.gradient_threads, address_of(input_gradient))
    if layer > 0:
        drop_out(job, job.target, layer - 1)


@jit
def _weights_pass(job: Job, layer: int) -> None:
    view(job.source, job, layer - 1, job.plan.layers, job.args.x)
    if not job.accumulates:
        zero_gradients(job)
    for turn in range(job.plan.cells[layer * job.plan.n_directions].n_turns):
        job.turn = turn
        run_task(job, job.gradient_threads, address_of(weight_gradients))


@jit
def _run_recurrence(partition: Partition, team: Team) -> None:
    job, plan = partition.job, partition.job.plan
    args, pending = local(CellArgs), local(_PendingGemm)
    open_cell(args, partition, job.first_layer)
    cell, frame, ring = args.cell, args.frame, job.diff_states
    diff_h = address(job, cell.diff_states)
    diff_c = diff_h + cell.h.stride
    frame.diff_gates_stride, frame.diff_stride = plan.diff_gates.stride, ring.row_stride
    frame.diff_output = diff_h + 2 * ring.slot_stride + partition.first * ring.row_stride
    frame.diff_vectors_stride = stride = plan.diff_vectors.stride
    vectors, run = job.diff_vectors + partition.first * stride, _SHORTEST_RUN
    frame.diff_vectors = vectors + cell.vector_run * job.extents.batch
    vector_sums = vectors + cell.vector_sums * job.extents.batch
    while run * run < partition.steps:  # the rounding error is least with as many runs as steps
        run *= 2
    while next_item(team):
        if team.item == 0:
            exchange_states(partition, job.first_layer, diff_h, ring, diff_c, ring, False, True)
            zero_bytes(vector_sums, partition.rows * stride)
            zero_bytes(frame.diff_vectors, ceil_div(partition.rows, ROWS_PER_VECTOR_SUM) * stride)

    pending.rows, packed = 0, partitions.packed_rows_before(job, partition.group + 1)
    step = partition.steps
    while step > 0:
        # A small cell takes all steps down to where a run of the vectors' sums ends.
        steps = ((step - 1) & (run - 1)) + 1 if cell.recurrence and not job.ragged else 1
        step -= steps
        args.rows, args.descends = active_rows(partition, step), step & 1
        packed -= steps * args.rows
        aim_at_states(args, partition, step)
        frame.to_earlier_h, frame.to_earlier_c = frame.h - frame.next_h, frame.c - frame.next_c
        frame.gates = address(job, cell.gates) + packed * cell.gates.stride
        frame.to_earlier_gates = -args.rows * cell.gates.stride
        frame.diff_gates = diff_gate_row(job, cell, packed)
        before, after = slot(partition, ring, step), slot(partition, ring, step + 1)
        frame.diff_h, frame.diff_next_h = diff_h + before, diff_h + after
        frame.diff_c, frame.diff_next_c = diff_c + before, diff_c + after
        resets = partitions.has_resets(partition, step, args.rows)
        if resets:
            reset_rows(args, partition, step, team, False)
        if plan.n_outputs:
            while next_item(team):
                for later in range(steps):
                    _gather_part_gradients(args, partition, step, later, team)
        if cell.recurrence:
            _run_small(args, partition, step, steps, team)
        else:
            _run_step(args, pending, partition, step, team)
        if resets:
            _finish_gemm(args, pending, team)
            _stop_at_resets(args, partition, step, team)
        if stride and step & (run - 1) == 0:
            _end_vector_run(args, partition, vector_sums, team)

    args.descends = 1
    _finish_gemm(args, pending, team)
    while next_item(team):
        if team.item == 0:
            exchange_states(partition, job.first_layer, diff_h, ring, diff_c, ring, True, False)


@jit
def _run_step(
    args: CellArgs, pending: _PendingGemm, partition: Partition, step: int, team: Team
) -> None:
    frame = args.frame
    for index in range(args.job.plan.n_stages - 1, -1, -1):
        stage = args.cell.stages[index]
        frame.units = stage.units
        while next_item(team):
            first, last = item_range(team, stage.blocks)
            _iter_gemm(args, pending, team)
            if stage.gives_y:
                _gather_output_gradient(args, partition, step, first, last)
            if stage.postgemm and not stage.has_reduction:
                call(kernel(args.job, stage.postgemm), frame, 0, args.rows, first, last)
        if stage.has_reduction:
            postgemm_by_rows(args, stage, ROWS_PER_VECTOR_SUM, team)
        a = Rows(frame.diff_gates + stage.target, frame.diff_gates_stride)
        pending.a, pending.a_stride = converted(args, stage.gemm, a, team)
        pending.stage, pending.rows = stage, args.rows if stage.gemm.panels else 0
        pending.diff_gates, pending.diff_h = frame.diff_gates, frame.diff_h


@jit
def _run_small(args: CellArgs, partition: Partition, step: int, steps: int, team: Team) -> None:
    job, frame, stretch = args.job, args.frame, local(Stretch)
    open_stretch(stretch, args, step, steps)
    stride = frame.diff_gates_stride
    aim(stretch.diff_gates, step, frame.diff_gates, args.rows * stride, stride)
    aim_round(stretch.diff_h, step, frame.diff_h, frame.diff_next_h, 1, frame.diff_stride)
    stretch.diff_output, stretch.diff_vectors = frame.diff_output, frame.diff_vectors
    aim(stretch.y, 0, job.plan.zeros, 0, 0)
    if job.source.address and job.plan.y_is_h and job.ragged:
        aim(stretch.y, 0, frame.diff_output, 0, frame.diff_stride)
        while next_item(team):
            first, last = item_range(team, ceil_div(job.plan.state_size * job.plan.itemsize, LINE))
            _gather_output_gradient(args, partition, step, first, last)
    elif job.source.address and job.plan.y_is_h:
        aim_along(stretch.y, job.source, partition, step, args.cell.output_column)
    run_stretch(stretch, args, team)


@jit
def _iter_gemm(args: CellArgs, pending: _PendingGemm, team: Team) -> None:
    """diff operand = diff target @ U.T, on top of what it has from elsewhere."""
    if pending.rows:
        stage, stride = pending.stage, args.frame.diff_gates_stride
        c_in, c = Rows(args.job.plan.zeros, 0), Rows(pending.diff_gates + stage.operand, stride)
        if stage.operand == FROM_H:
            c = Rows(pending.diff_h, args.frame.diff_stride)
        c_in = c if stage.adds else c_in
        first, last = item_range(team, stage.gemm.panels)
        extent = Extent(pending.rows, stage.gemm.k, first, last, args.descends)
        a = Rows(pending.a, pending.a_stride)
        run_gemm(stage.gemm, args.job.kernels, args.job.weights, a, c_in, c, extent)


@jit
def _finish_gemm(args: CellArgs, pending: _PendingGemm, team: Team) -> None:
    """Runs the pending GEMM now, in a phase of its own."""
    if pending.rows:
        while next_item(team):
            _iter_gemm(args, pending, team)
    pending.rows = 0


@jit
def _end_vector_run(args: CellArgs, partition: Partition, sums: int, team: Team) -> None:
    """Adds what the last few steps gave the vectors' gradients to the layer's sums."""
    plan, stride = args.job.plan, args.frame.diff_vectors_stride
    while next_item(team):
        first, last = item_range(team, ceil_div(partition.rows, ROWS_PER_VECTOR_SUM))
        run, size = args.frame.diff_vectors + first * stride, (last - first) * stride
        add = kernel(args.job, plan.add_row)
        call(add, sums + first * stride, plan.itemsize, run, size // plan.itemsize)
        zero_bytes(run, size)


@jit
def _stop_at_resets(args: CellArgs, partition: Partition, step: int, team: Team) -> None:
    """No gradient goes on to the step before."""
    while next_item(team):
        first, last = item_range(team, args.rows)
        for row in range(first, last):
            if partitions.is_reset(partition, step, row):
                zero_bytes(args.frame.diff_h + row * args.frame.diff_stride, args.frame.diff_stride)


@jit
def _gather_part_gradients(
    args: CellArgs, partition: Partition, step: int, later: int, team: Team
) -> None:
    """Of the outputs that lie in the gate row, for the item's rows, `later` than the frame."""
    job, plan, frame = args.job, args.job.plan, args.frame
    first, last = item_range(team, args.rows)
    for row in range(first, last):
        time, in_batch = time_of(partition, step + later, row), batch_row(partition, row)
        gradients = frame.diff_gates + (later * args.rows + row) * frame.diff_gates_stride
        for index in range(plan.n_outputs):
            columns, sides = plan.outputs[index], job.args.dside_outputs
            source = output_row(job, args.cell, job.source, sides, columns, time, in_batch)
            copy_bytes(
                gradients + columns.offset, source or plan.zeros, columns.width * plan.itemsize
            )


@jit
def _gather_output_gradient(
    args: CellArgs, partition: Partition, step: int, first: int, last: int
) -> None:
    """These blocks of the gradient from the layer above, in the partition's order of rows."""
    plan, frame = args.job.plan, args.frame
    begin, end = first * LINE, min(last * LINE, plan.state_size * plan.itemsize)
    to_earlier = args.job.source.step_stride * (1 if partition.reverse else -1)
    if begin >= end:
        return
    for row in range(args.rows):
        target = frame.diff_output + row * frame.diff_stride + begin
        if not args.job.source.address:
            zero_bytes(target, end - begin)
            continue
        source = row_of(args.job.source, time_of(partition, step, row), batch_row(partition, row))
        source += args.cell.output_column * plan.itemsize
        copy_bytes(target, source + begin, end - begin)
        for offset in range(begin, end, LINE):
            prefetch(source + to_earlier + offset)

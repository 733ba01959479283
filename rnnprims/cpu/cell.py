"""The cell executor. In each stage of a step: the layer GEMM, the iter GEMM, and the postgemm."""

from rnnprims.conf.plan import FROM_H, CellPlan, Gemm, InputPart, StagePlan
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.postgemm import Frame
from rnnprims.cpu.gemm import Extent, Rows, ceil_div, run_gemm
from rnnprims.cpu.job import Job, address, cell_of, kernel
from rnnprims.cpu.partition import Partition, is_reset, slot
from rnnprims.cpu.threading.team import Team, cut_off, item_range, next_item
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call, copy_bytes, zero_bytes
from rnnprims.runtime.records import Pointer, Record


class CellArgs(Record):
    """Some rows of one cell: those of a step or, for a merged layer GEMM, of several."""

    job: Pointer[Job]
    cell: Pointer[CellPlan]
    frame: Frame
    h: int  # the cell's rings
    c: int
    rows: int
    inputs: int  # the gathered input, or 0 once a merged layer GEMM has dealt with it
    converted: int  # room for an iter GEMM's A
    h_is_zero: int
    descends: int  # see `Extent`


@jit
def open_cell(args: CellArgs, partition: Partition, layer: int) -> None:
    """Sets what stays the same from step to step."""
    job, frame = partition.job, args.frame
    cell = cell_of(job.plan, layer, partition.direction)
    args.job, args.cell = job, cell
    args.converted = address(job, cell.converted) + partition.first * cell.converted.stride
    frame.gates_stride, frame.offsets = cell.gates.stride, job.plan.offsets
    frame.h_stride, frame.c_stride = cell.h.stride, cell.c.stride
    args.h, args.c = address(job, cell.h), address(job, cell.c)
    frame.vectors, frame.scalars = job.weights + cell.vectors, cell.scalars
    frame.temporaries_stride = cell.temporaries.stride
    frame.temporaries = address(job, cell.temporaries) + partition.first * cell.temporaries.stride


@jit
def aim_at_states(args: CellArgs, partition: Partition, step: int) -> None:
    """Points the frame at the states before and after `step`."""
    frame, h, c = args.frame, args.job.h, args.job.c
    frame.h, frame.next_h = args.h + slot(partition, h, step), args.h + slot(partition, h, step + 1)
    frame.c, frame.next_c = args.c + slot(partition, c, step), args.c + slot(partition, c, step + 1)


@jit
def reset_rows(args: CellArgs, partition: Partition, step: int, team: Team, is_fwd: bool) -> None:
    """Zeroes the states that enter this step in the rows that it resets. h is also the output of
    the step before, so the frame turns to a copy. Backward finds the others zeroed already, and
    must not write to the workspace."""
    job, plan, frame = args.job, args.job.plan, args.frame
    copy = address(job, args.cell.reset_h) + partition.first * frame.h_stride
    while next_item(team):
        first, last = item_range(team, args.rows)
        for row in range(first, last):
            offset, size = row * frame.h_stride, plan.state_size * plan.itemsize
            if is_reset(partition, step, row):
                zero_bytes(copy + offset, size)
                zero_bytes(frame.c + row * frame.c_stride, frame.c_stride * is_fwd)
            else:
                copy_bytes(copy + offset, frame.h + offset, size)
    frame.h = copy


@jit
def layer_gemm(args: CellArgs, part: InputPart, first: int, last: int) -> None:
    """pre-activations = bias + x W, for blocks `first` to `last` of this part."""
    job, cell, gemm = args.job, args.cell, args.cell.layer_gemm
    x, gates = Rows(args.inputs, cell.gathered.stride), Rows(args.frame.gates, cell.gates.stride)
    begin, end = part.panel + first * part.slots, part.panel + last * part.slots
    extent = Extent(args.rows, gemm.k, begin, end, args.descends)
    run_gemm(gemm, job.kernels, job.weights, x, Rows(job.weights + cell.bias, 0), gates, extent)
    if gemm.k == 0:
        _add_skipped_input(args, part, begin, end)


@jit
def _add_skipped_input(args: CellArgs, part: InputPart, begin: int, end: int) -> None:
    """With `skip_input`, x itself is added to every gate."""
    plan, block = args.job.plan, LINE // args.job.plan.itemsize
    add = kernel(args.job, plan.add_row)
    for row in range(args.rows):
        for line in range(begin, end):
            unit = (line - part.panel) // part.slots * block
            source = args.inputs + row * args.cell.gathered.stride + unit * plan.itemsize
            target = args.frame.gates + row * args.cell.gates.stride + line * LINE
            call(add, target, plan.itemsize, source, min(block, args.cell.input_size - unit))


@jit
def _iter_gemm(args: CellArgs, stage: StagePlan, a: Rows, first: int, last: int) -> None:
    """target += a U, for these blocks."""
    c = Rows(args.frame.gates + stage.target, args.frame.gates_stride)
    bias = Rows(args.job.weights + args.cell.bias + stage.target, 0)
    k = 0 if stage.operand == FROM_H and args.h_is_zero and not stage.gemm.convert else stage.gemm.k
    extent = Extent(args.rows, k, first * stage.slots, last * stage.slots, args.descends)
    c_in = c if stage.adds else bias
    run_gemm(stage.gemm, args.job.kernels, args.job.weights, a, c_in, c, extent)


@jit
def converted(args: CellArgs, gemm: Gemm, a: Rows, team: Team) -> Rows:
    """The step's rows of A as this GEMM takes them."""
    if not gemm.convert:
        return a
    stride, convert = args.cell.converted.stride, kernel(args.job, gemm.convert)
    while next_item(team):
        first, last = item_range(team, args.rows)
        for row in range(first, last):
            target, source = args.converted + row * stride, a.address + row * a.stride
            call(convert, target, source, gemm.k, args.job.plan.caller.scheme)
    return Rows(args.converted, stride)


@jit
def _tile_size(args: CellArgs, stage: StagePlan) -> int:
    """How many blocks of units to take from GEMM to postgemm at once. Their pre-activations must
    stay in L1, and the postgemm works on two blocks at a time. A tile has all the step's rows."""
    size = stage.fused_blocks if args.inputs and stage.inputs.slots else stage.blocks
    block_bytes, budget = args.rows * stage.slots * LINE, args.job.plan.l1_budget
    return size if size * block_bytes <= budget else max(budget // block_bytes & -2, 2)


@jit
def postgemm_by_rows(args: CellArgs, stage: StagePlan, group: int, team: Team) -> None:
    """A mean needs all units of a row, so this is a phase of its own, which shares out groups of
    so many rows."""
    while next_item(team):
        first, last = item_range(team, ceil_div(args.rows, group))
        end = min(last * group, args.rows)
        call(kernel(args.job, stage.postgemm), args.frame, first * group, end, 0, stage.blocks)


@jit
def run_step(args: CellArgs, team: Team) -> None:
    for index in range(args.job.plan.n_stages):
        stage = args.cell.stages[index]
        a = Rows(args.frame.gates + stage.operand, args.frame.gates_stride)
        if stage.operand == FROM_H:
            a = Rows(args.frame.h, args.frame.h_stride)
        a, size = converted(args, stage.gemm, a, team), _tile_size(args, stage)
        args.frame.units, postgemm = stage.units, kernel(args.job, stage.postgemm)
        while next_item(team):
            begin, end = item_range(team, stage.blocks)
            while begin < end:
                first, last, begin, end = cut_off(begin, end, size, args.descends)
                if stage.gemm.panels:
                    if args.inputs and stage.inputs.slots:
                        layer_gemm(args, stage.inputs, first, last)
                    _iter_gemm(args, stage, a, first, last)
                if postgemm and not stage.has_reduction:
                    call(postgemm, args.frame, 0, args.rows, first, last)
        if stage.has_reduction:
            postgemm_by_rows(args, stage, 1, team)

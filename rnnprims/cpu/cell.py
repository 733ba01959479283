"""The cell executor: the input sums of a chunk of time, and one step of the recurrence."""

from rnnprims.cpu.codegen.intrinsics import address_of, at, call
from rnnprims.cpu.codegen.stage import Frame
from rnnprims.cpu.gemm import Rows, matmul
from rnnprims.cpu.jit import helper
from rnnprims.cpu.lanes import slot
from rnnprims.cpu.records import Cell, Job, Plan, Stage
from rnnprims.cpu.team import Team, first_share, next_share, portion
from rnnprims.target import LINE

__all__: list[str] = []


@helper
def open_frame(frame: Frame, job: Job, cell: Cell) -> None:
    """Sets what stays the same from step to step."""
    plan = at(Plan, job.plan, 0)
    frame.gates_stride, frame.part_offsets = plan.gates_stride, plan.part_offsets
    frame.h_stride, frame.c_stride = plan.h.row_stride, plan.c.row_stride
    frame.vectors, frame.scalars = job.weights + cell.vectors, cell.scalars
    frame.hidden_bytes = plan.hidden_bytes


@helper
def aim_frame(frame: Frame, job: Job, cell: Cell, gates: int, step: int, row: int) -> None:
    """Points the frame at the gate row `gates`, and at this row's states around `step`."""
    plan = at(Plan, job.plan, 0)
    h, c = job.workspace + cell.h, job.workspace + cell.c
    frame.gates = gates
    frame.h, frame.next_h = h + slot(plan.h, step, row), h + slot(plan.h, step + 1, row)
    frame.c, frame.next_c = c + slot(plan.c, step, row), c + slot(plan.c, step + 1, row)


@helper
def sum_inputs(
    job: Job, cell: Cell, inputs: Rows, rows: int, gates: int, share: int, shares: int, turn: int
) -> None:
    """bias + x W into `rows` gate rows, for one share of the hidden units."""
    plan = at(Plan, job.plan, 0)
    bias, sums = Rows(job.weights + cell.bias, 0), Rows(gates, plan.gates_stride)
    block = LINE // plan.itemsize
    part = 0  # the panel where the next input part starts; each stage has at most one
    for index in range(plan.n_stages):
        stage = at(Stage, cell.stages, index)
        if part == cell.layer.panels:
            break
        first, last = portion(stage.blocks, share, shares)
        begin, end = part + first * stage.slots, part + last * stage.slots
        depth = cell.layer.depth
        matmul(cell.layer, job.weights, inputs, rows, depth, begin, end, bias, sums, turn & 1 == 1)
        if depth == 0:  # the input is skipped: x itself is added to every gate
            for row in range(rows):
                for line in range(begin, end):
                    unit = (line - part) // stage.slots * block
                    x = inputs.address + row * inputs.stride + unit * plan.itemsize
                    total = gates + row * sums.stride + line * LINE
                    call(plan.add_row, total, plan.itemsize, x, min(block, stage.units - unit))
        part += stage.blocks * stage.slots


@helper
def run_step(
    job: Job,
    cell: Cell,
    team: Team,
    frame: Frame,
    rows: int,
    codes: Rows,
    h_is_zero: bool,
    turn: int,
) -> None:
    """Each stage's GEMM and elementwise work, on the rows that `frame` points at.

    `codes` has room for an int8 layer's operand.
    """
    plan = at(Plan, job.plan, 0)
    backwards = turn & 1 == 1
    for index in range(plan.n_stages):
        stage = at(Stage, cell.stages, index)
        operand, depth = Rows(frame.gates + stage.operand, frame.gates_stride), stage.matrix.depth
        if stage.operand < 0:
            operand, depth = Rows(frame.h, frame.h_stride), 0 if h_is_zero else depth
        if cell.round_operand:
            share = first_share(team)
            while share >= 0:
                first, last = portion(rows, share, team.size)
                for row in range(first, last):
                    source = operand.address + row * operand.stride
                    target = codes.address + row * codes.stride
                    call(cell.round_operand, target, source, depth, plan.scheme)
                share = next_share(team, share)
            operand = codes
        sums = Rows(frame.gates + stage.target, frame.gates_stride)
        start = sums if stage.adds_to_input else Rows(job.weights + cell.bias + stage.target, 0)
        block_bytes = rows * stage.slots * LINE
        share = first_share(team)
        while share >= 0:
            first, last = portion(stage.blocks, share, team.size)
            # A few blocks at a time, so that their sums are still in L1 for the elementwise work.
            most = last - first
            if most * block_bytes > plan.tile_bytes:
                most = max(plan.tile_bytes // block_bytes, 1)
            while first < last:
                count = min(most, last - first)
                begin = last - count if backwards else first
                matmul(
                    stage.matrix, job.weights, operand, rows, depth,
                    begin * stage.slots, (begin + count) * stage.slots, start, sums, backwards,
                )  # fmt: skip
                call(stage.elementwise, address_of(frame), rows, begin, begin + count)
                first, last = (first, begin) if backwards else (begin + count, last)
            share = next_share(team, share)

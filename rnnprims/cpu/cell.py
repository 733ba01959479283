"""The cell executor: the input sums of a chunk of time, and one step of the recurrence."""

from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.intrinsics import address_of, at, call
from rnnprims.cpu.codegen.postgemm import Frame
from rnnprims.cpu.gemm import Rows, matmul
from rnnprims.cpu.jit import helper
from rnnprims.cpu.partition import slot
from rnnprims.cpu.records import Cell, Job, Plan, Stage
from rnnprims.cpu.threading.team import Team, first_share, next_share, portion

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
def _sum_inputs(
    job: Job, cell: Cell, stage: Stage, inputs: Rows, rows: int, gates: int,
    first: int, last: int, backwards: bool,
) -> None:  # fmt: skip
    """bias + x W into `rows` gate rows, for these blocks of the stage's gates."""
    plan = at(Plan, job.plan, 0)
    bias, sums = Rows(job.weights + cell.bias, 0), Rows(gates, plan.gates_stride)
    begin, end = stage.input_panel + first * stage.slots, stage.input_panel + last * stage.slots
    matmul(
        cell.layer, job.weights, inputs, rows, cell.layer.depth, begin, end, bias, sums, backwards
    )
    if cell.layer.depth == 0:  # the input is skipped: x itself is added to every gate
        block = LINE // plan.itemsize
        for row in range(rows):
            for line in range(begin, end):
                unit = (line - stage.input_panel) // stage.slots * block
                x = inputs.address + row * inputs.stride + unit * plan.itemsize
                total = gates + row * sums.stride + line * LINE
                call(plan.add_row, total, plan.itemsize, x, min(block, stage.units - unit))


@helper
def sum_chunk(
    job: Job, cell: Cell, team: Team, inputs: Rows, rows: int, gates: int, turn: int
) -> None:
    """The input sums of several steps in one GEMM, which reads the input weights once."""
    share = first_share(team)
    while share >= 0:
        for index in range(at(Plan, job.plan, 0).n_stages):
            stage = at(Stage, cell.stages, index)
            if stage.input_panel >= 0:
                first, last = portion(stage.blocks, share, team.size)
                _sum_inputs(job, cell, stage, inputs, rows, gates, first, last, turn & 1 == 1)
        share = next_share(team, share)


@helper
def _round_rows(job: Job, cell: Cell, team: Team, codes: Rows, a: Rows, rows: int, n: int) -> None:
    share = first_share(team)
    while share >= 0:
        first, last = portion(rows, share, team.size)
        for row in range(first, last):
            target, source = codes.address + row * codes.stride, a.address + row * a.stride
            call(cell.round_operand, target, source, n, at(Plan, job.plan, 0).scheme)
        share = next_share(team, share)


@helper
def run_step(
    job: Job, cell: Cell, team: Team, frame: Frame, rows: int,
    inputs: Rows, codes: Rows, h_is_zero: bool, turn: int,
) -> None:  # fmt: skip
    """Each stage's GEMM and elementwise work, on the rows that `frame` points at.

    `inputs` are the step's input rows, or at address 0 if `sum_chunk` has dealt with them.
    `codes` has room for an int8 layer's operand. On odd turns the weights are walked backwards,
    so that each step begins with those that the one before left in the cache.
    """
    plan = at(Plan, job.plan, 0)
    backwards = turn & 1 == 1
    for index in range(plan.n_stages):
        stage = at(Stage, cell.stages, index)
        operand, depth = Rows(frame.gates + stage.operand, frame.gates_stride), stage.matrix.depth
        if stage.operand < 0:
            operand, depth = Rows(frame.h, frame.h_stride), 0 if h_is_zero else depth
        if cell.round_operand:
            _round_rows(job, cell, team, codes, operand, rows, depth)
            operand = codes
        sums = Rows(frame.gates + stage.target, frame.gates_stride)
        start = sums if stage.adds_to_input else Rows(job.weights + cell.bias + stage.target, 0)
        has_inputs = inputs.address != 0 and stage.input_panel >= 0
        # A few blocks at a time, so that their sums are still in L1 for the elementwise work.
        most = stage.lone_blocks if has_inputs else stage.blocks
        if most * rows * stage.slots * LINE > plan.tile_bytes:
            most = max(plan.tile_bytes // (rows * stage.slots * LINE) & -2, 2)  # in pairs
        share = first_share(team)
        while share >= 0:
            first, last = portion(stage.blocks, share, team.size)
            while first < last:
                begin = max(first, last - most) if backwards else first
                end = min(begin + most, last)
                if has_inputs:
                    _sum_inputs(job, cell, stage, inputs, rows, frame.gates, begin, end, backwards)
                matmul(
                    stage.matrix, job.weights, operand, rows, depth,
                    begin * stage.slots, end * stage.slots, start, sums, backwards,
                )  # fmt: skip
                call(stage.elementwise, address_of(frame), rows, begin, end)
                first, last = (first, begin) if backwards else (end, last)
            share = next_share(team, share)

"""Hands a small cell's steps to the function that holds its whole recurrence.

Unless the call is ragged, that takes many steps at once, and reads x and writes y where they lie.
"""

from rnnprims.cpu.cell import CellArgs
from rnnprims.cpu.codegen.recurrence import Stretch, Walk
from rnnprims.cpu.job import Sequence, kernel, row_of
from rnnprims.cpu.partition import Partition, time_of
from rnnprims.cpu.threading.team import Team, next_item
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import call


@jit
def aim(walk: Walk, index: int, address: int, step: int, stride: int) -> None:
    """A straight walk, which is at this address at this index."""
    walk.address, walk.mask, walk.step, walk.stride = address - index * step, -1, step, stride


@jit
def aim_round(walk: Walk, index: int, here: int, there: int, mask: int, stride: int) -> None:
    """A ring that is `here` at this index, and `there` at the next."""
    slot = index & mask
    aim(walk, slot, here, there - here if slot != mask else (here - there) // mask, stride)
    walk.mask = mask


@jit
def aim_along(walk: Walk, sequence: Sequence, partition: Partition, step: int, column: int) -> None:
    """At the partition's rows of a sequence, from this column on. The call is not ragged."""
    address = row_of(sequence, time_of(partition, step, 0), partition.first)
    onward = -sequence.step_stride if partition.reverse else sequence.step_stride
    aim(walk, step + 1, address + column * partition.job.plan.itemsize, onward, sequence.row_stride)


@jit
def open_stretch(stretch: Stretch, args: CellArgs, step: int, steps: int) -> None:
    """From a frame that is aimed at the first of so many steps."""
    job, frame, cell = args.job, args.frame, args.cell
    stretch.first_step, stretch.steps, stretch.rows = step, steps, args.rows
    # A ragged call takes one step, in slots that lie anywhere, so its walks are straight.
    aim_round(stretch.h, step, frame.h, frame.next_h, job.h.mask | -job.ragged, frame.h_stride)
    aim_round(stretch.c, step, frame.c, frame.next_c, job.c.mask | -job.ragged, frame.c_stride)
    aim(stretch.gates, step, frame.gates, args.rows * frame.gates_stride, frame.gates_stride)
    stretch.matrices, stretch.bias = job.weights + cell.stages[0].gemm.b, job.weights + cell.bias
    stretch.vectors = frame.vectors
    stretch.scalars = frame.scalars
    stretch.temporaries = frame.temporaries


@jit
def run_stretch(stretch: Stretch, args: CellArgs, team: Team) -> None:
    """No step is worth sharing."""
    while next_item(team):
        if team.item == 0:
            call(kernel(args.job, args.cell.recurrence), stretch)

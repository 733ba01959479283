"""The rows of the backward pass's whole-sequence GEMMs.

The gate gradients of a layer are *packed*: the active rows of each step, step after step and group
after group, with no padding. An index says where in the batch and in time each came from.
"""

from rnnprims.conf.plan import CellPlan
from rnnprims.cpu.job import Job, address, cell_of
from rnnprims.cpu.partition import (
    Partition,
    active_rows,
    batch_row,
    is_reset,
    open_partition,
    slot,
    time_of,
)
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import local, table_at
from rnnprims.runtime.records import Record, Table


class _RowOrigin(Record):
    """Where a packed row came from."""

    time: int
    row: int  # of the batch
    h: int  # the offset of the state that entered its step, or -1 after a reset


@jit
def origins_of(job: Job, cell: CellPlan) -> Table[_RowOrigin]:
    return table_at(_RowOrigin, address(job, cell.row_index))


@jit
def diff_gate_row(job: Job, cell: CellPlan, packed: int) -> int:
    row = cell.direction * job.extents.rows + packed
    return job.diff_gates + row * job.plan.diff_gates.stride


@jit
def index_rows(job: Job) -> None:
    partition = local(Partition)
    for direction in range(job.plan.n_directions):
        origins, packed = origins_of(job, cell_of(job.plan, 0, direction)), 0
        for group in range(job.groups):
            open_partition(partition, job, direction, group)
            for step in range(partition.steps):
                h = slot(partition, job.h, step)
                for row in range(active_rows(partition, step)):
                    origin, packed = origins[packed], packed + 1
                    origin.time = time_of(partition, step, row)
                    origin.row = batch_row(partition, row)
                    origin.h = -1 if is_reset(partition, step, row) else h + row * job.h.row_stride
        job.packed_rows = packed

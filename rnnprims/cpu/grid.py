"""The grid executor: directions, layers and time, forward.

Time advances in chunks. In inference a chunk climbs a whole stack of layers before the next one
starts, so no buffer grows with T unless two directions must meet between layers.
"""

from rnnprims.cpu.chunk import Chunk, open_chunk, place_chunk, run_layer_gemm, run_recurrence
from rnnprims.cpu.gemm import ceil_div
from rnnprims.cpu.job import Job, address, cell_of, drop_out, view, zero_all, zero_padding
from rnnprims.cpu.partition import Partition, exchange_states, packed_rows_before, run_partitions
from rnnprims.cpu.pipeline import run_pipeline
from rnnprims.cpu.threading.team import Team, item_range, next_item
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import address_of, local


@jit
def forward(job: Job) -> None:
    plan = job.plan
    if job.ragged:
        zero_all(job.args.side_outputs, plan.n_side_outputs)
    for stack in range(plan.n_layers // plan.stack_layers):
        job.first_layer, job.last_layer = stack * plan.stack_layers, (stack + 1) * plan.stack_layers
        view(job.source, job, job.first_layer - 1, plan.layers, job.args.x)
        view(job.target, job, job.last_layer - 1, plan.layers, job.args.y)
        zero_padding(job, job.target)
        run_partitions(job, address_of(_run_stack))
        if job.last_layer < plan.n_layers:
            drop_out(job, job.target, job.last_layer - 1)


@jit
def _run_stack(partition: Partition, team: Team) -> None:
    _exchange_states(partition, team, True)
    if partition.job.pipeline_steps:
        run_pipeline(partition, team)
    else:
        _run_chunks(partition, team)
    _exchange_states(partition, team, False)


@jit
def _run_chunks(partition: Partition, team: Team) -> None:
    job, plan, chunk = partition.job, partition.job.plan, local(Chunk)
    steps = job.extents.chunk_steps
    row = partition.first * steps
    gate_row = packed_rows_before(job, partition.group) if plan.training else row
    for index in range(ceil_div(partition.steps, steps)):
        open_chunk(chunk, partition, index, steps)
        for layer in range(job.first_layer, job.last_layer):
            place_chunk(chunk, layer, row, gate_row)
            run_layer_gemm(chunk, team)
            run_recurrence(chunk, team)
        if plan.training:  # backward reads the gate rows of all steps
            gate_row += chunk.rows


@jit
def _exchange_states(partition: Partition, team: Team, load: bool) -> None:
    job, plan = partition.job, partition.job.plan
    while next_item(team):
        first, last = item_range(team, job.last_layer - job.first_layer)
        for layer in range(job.first_layer + first, job.first_layer + last):
            cell = cell_of(plan, layer, partition.direction)
            h, c = address(job, cell.h), address(job, cell.c)
            exchange_states(partition, layer, h, job.h, c, job.c, load, load)

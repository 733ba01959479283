"""A team as a layer pipeline, for inference.

A chunk passes two pipeline stages per layer: the layer GEMM and the recurrence. Each member keeps a
run of stages, and works one chunk behind the member before it. So the team meets once per chunk,
not once per step, which suits steps that take about as long as a barrier.
"""

from rnnprims.cpu.chunk import Chunk, open_chunk, place_chunk, run_layer_gemm, run_recurrence
from rnnprims.cpu.gemm import ceil_div
from rnnprims.cpu.partition import Partition
from rnnprims.cpu.threading.team import Team, item_range, next_item
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import local


@jit
def run_pipeline(partition: Partition, team: Team) -> None:
    job, chunk, alone = partition.job, local(Chunk), local(Team)
    alone.size, alone.item, steps = 1, -1, job.pipeline_steps
    chunks = ceil_div(partition.steps, steps)
    for phase in range(chunks + team.size - 1):
        while next_item(team):
            index = phase - team.item
            if not 0 <= index < chunks:
                continue
            open_chunk(chunk, partition, index, steps)
            first, last = item_range(team, 2 * (job.last_layer - job.first_layer))
            for stage in range(first, last):
                # The buffers of one whole chunk are cut into two parts for each member, which its
                # layer GEMMs fill in turn. If a member's first stage is a recurrence, it reads the
                # part that the member before it has filled.
                filler = team.item - (stage == first and stage & 1)
                row = partition.first * job.extents.chunk_steps
                row += (2 * filler + (index & 1)) * steps * partition.rows
                place_chunk(chunk, job.first_layer + stage // 2, row, row)
                if stage & 1:
                    run_recurrence(chunk, alone)
                else:
                    run_layer_gemm(chunk, alone)

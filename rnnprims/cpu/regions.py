"""Evaluates a plan's memory map for the sizes of a call."""

from rnnprims.conf import extents
from rnnprims.conf.extents import Extents
from rnnprims.conf.plan import MAX_REGIONS, Plan
from rnnprims.cpu.arguments import Tensor
from rnnprims.cpu.timetable import RowOrder
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import local, set_word, size_of, word
from rnnprims.runtime.records import Record

set_extents, next_page = jit(extents.set_extents), jit(extents.next_page)
_JOB_TENSORS = 2  # whose room a `MatrixJob` takes


class RegionStarts(Record):
    alignment = 8 * MAX_REGIONS

    first: int


@jit
def place_regions(plan: Plan, sizes: Extents, starts: RegionStarts, base: int) -> tuple[int, int]:
    """Gives the ends of the workspace and the scratchpad. Both start at `base`, on a page."""
    workspace = scratchpad = base
    for index in range(plan.n_regions):
        region = plan.regions[index]
        start = next_page(workspace if region.in_workspace else scratchpad)
        end = start + region.coefficient * word(sizes, region.extent)
        workspace, scratchpad = (end, scratchpad) if region.in_workspace else (workspace, end)
        set_word(starts, index, start)
    return workspace, scratchpad


@jit
def chain_layout(plan: Plan, rows: int) -> tuple[int, int]:
    """From the start of a chain's last region: its values, and the room that its phases share."""
    chain = plan.chain
    values = (_JOB_TENSORS + chain.most_arrays) * size_of(Tensor) + 8 * chain.n_scalars
    return values, next_page(values + rows * chain.value_bytes)


@jit
def chain_bytes(plan: Plan, order: RowOrder) -> int:
    """Of that region."""
    sizes, starts, most = local(Extents), local(RegionStarts), 0
    for index in range(plan.chain.n_phases):
        phase = plan.chain.phases[index]
        size = phase.thread_bytes * plan.costs.cores + phase.state_bytes * order.batch
        if not phase.kernel:
            set_extents(sizes, phase.plan.limits, order.steps, order.live, order.rows)
            size = place_regions(phase.plan, sizes, starts, 0)[1]
        most = max(most, size)
    return chain_layout(plan, order.steps * order.batch)[1] + most

"""The executor for inference of a cell with an inner axis: see `conf.chain`.

Each phase is a job of its own, on the call's order of rows. The scratchpad ends with room to
describe a phase's arrays, the values that pass between phases, and room that the phases share.
"""

from rnnprims.conf.extents import Extents
from rnnprims.conf.plan import FROM_VALUES, FROM_WEIGHTS, PhaseArray, PhasePlan
from rnnprims.conf.ports import POSITION
from rnnprims.cpu.arguments import ExecArgs, Tensor
from rnnprims.cpu.codegen.matrix import MatrixJob
from rnnprims.cpu.job import Job, kernel, open_rings, start_job
from rnnprims.cpu.matrix import run_items, threads_worth
from rnnprims.cpu.regions import chain_layout, place_regions, set_extents
from rnnprims.cpu.threading.pool import run_alone
from rnnprims.cpu.timetable import RowOrder, flag_of
from rnnprims.jit.executors import jit
from rnnprims.jit.intrinsics import (
    address_of,
    at,
    call,
    copy_bytes,
    local,
    set_word,
    size_of,
    table_at,
    word,
    zero_bytes,
)
from rnnprims.runtime.records import Pointer, Record

_X, _Y, _STATE, _STATE_OUT = map(POSITION, ("x", "y", "state", "state_out"))
_ITEMS_PER_THREAD = 4


class _ChainCall(Record):
    job: Pointer[Job]
    layer: int
    weights: int  # that layer's
    descriptions: int
    values: int
    shared: int


@jit
def run_chain(job: Job) -> None:
    own, chain = local(_ChainCall), job.plan.chain
    values, shared = chain_layout(job.plan, job.steps * job.batch)
    own.job, own.descriptions = job, word(job.regions, job.plan.n_regions - 1)
    own.values, own.shared = own.descriptions + values, own.descriptions + shared
    if job.ragged:
        write_flags(job, own.values)
    for layer in range(job.plan.n_layers):
        own.layer, own.weights = layer, job.weights + layer * chain.layer_bytes
        for index in range(chain.n_phases):
            phase = chain.phases[index]
            if not phase.kernel:
                _run_flat(own, phase)
            elif job.batch:
                _run_shaped(own, phase.flagged if job.ragged else phase)


@jit
def write_flags(job: Job, target: int) -> None:
    """They are the first of the values."""
    order, item = at(RowOrder, job), job.plan.itemsize
    for time in range(job.steps):
        for row in range(job.batch):
            flag = job.plan.chain.flags + flag_of(order, time, row) * item
            copy_bytes(target + (time * job.batch + row) * item, flag, item)


@jit
def _locate(own: _ChainCall, array: PhaseArray) -> int:
    """0 if the call lacks it."""
    job, source = own.job, array.source
    if source == FROM_WEIGHTS:
        return own.weights + array.offset
    is_between = (
        own.layer > 0 if source == _X else source == _Y and own.layer < job.plan.n_layers - 1
    )
    if source == FROM_VALUES or is_between:
        return own.values + array.offset * job.steps * job.batch
    if not word(job.args, source):
        return 0
    rows = own.layer * job.batch if source in (_STATE, _STATE_OUT) else 0
    tensor = table_at(Tensor, word(job.args, source))[array.source_index]
    return tensor.data + rows * array.width * job.plan.itemsize


@jit
def _run_flat(own: _ChainCall, phase: PhasePlan) -> None:
    job, args, extents = local(Job, own.job), local(ExecArgs), local(Extents)
    tensors, plan = table_at(Tensor, own.descriptions), phase.plan
    zero_bytes(args, size_of(ExecArgs))
    for index in range(phase.n_arrays):
        array, tensor = phase.arrays[index], tensors[index]
        tensor.data, tensor.dtype, tensor.rank = _locate(own, array), plan.itemsize, 2
        tensor.axes[0].size, tensor.axes[1].size = job.steps * job.batch, array.width
        if tensor.data:
            set_word(args, array.role, tensors[index - array.index])
    job.plan, job.args, job.extents, job.weights = plan, args, extents, own.weights + phase.weights
    set_extents(extents, plan.limits, job.steps, job.live, job.rows)
    place_regions(plan, extents, job.regions, own.shared)
    open_rings(job, False)
    start_job(job)


@jit
def _run_shaped(own: _ChainCall, phase: PhasePlan) -> None:
    job, tiles, batch = own.job, at(MatrixJob, own.descriptions), own.job.batch
    copies, count = own.shared + phase.thread_bytes * job.plan.costs.cores, 0
    words = own.descriptions + size_of(MatrixJob)
    for index in range(phase.n_arrays):
        array = phase.arrays[index]
        data, width = _locate(own, array), array.width or batch
        if array.source == _STATE and (array.is_shared or not data):
            copy, size = copies + array.offset * batch, batch * width * job.plan.itemsize
            if data:
                copy_bytes(copy, data, size)
            else:
                zero_bytes(copy, size)
            data = copy
        set_word(words, count, data)
        count += 1 + array.rank
        for axis in range(array.rank):  # from the last
            set_word(words, count - 1 - axis, batch * width if axis == 2 else width if axis else 1)
    copy_bytes(words + 8 * count, job.plan.cells[0].scalars, 8 * job.plan.chain.n_scalars)
    tiles.kernel, tiles.pool, tiles.borrows = (
        kernel(job, phase.kernel),
        address_of(job.pool),
        job.borrows,
    )
    tiles.scratch, tiles.scratch_bytes = own.shared, phase.thread_bytes
    tiles.first, tiles.onward = (job.steps - 1, -1) if job.reverses else (0, 1)
    tiles.t, tiles.n, tiles.g, tiles.h = job.steps, batch, phase.heads, 1
    tiles.i, tiles.u, tiles.chunk = phase.inner, phase.units, 1
    tiles.tiles, tiles.tiles_g, tiles.tiles_h, tiles.tiles_u = batch, phase.heads, 1, phase.blocks
    worth = threads_worth(batch * phase.heads * phase.blocks, phase.inner, job.steps)
    tiles.threads = min(min(job.limit, job.plan.costs.cores), worth)
    items = _ITEMS_PER_THREAD * tiles.threads if tiles.threads > 1 else 1
    tiles.parts, tiles.parts_h = min(batch, items), 1
    tiles.parts_g = min(phase.heads, items // tiles.parts)
    tiles.parts_u = min(phase.blocks, items // (tiles.parts * tiles.parts_g))
    if tiles.threads > 1:
        call(kernel(job, job.plan.chain.run_tiles), tiles)
    else:
        run_alone(address_of(run_items), address_of(tiles))

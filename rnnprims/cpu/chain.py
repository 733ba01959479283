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
from rnnprims.cpu.matrix import deal_tiles, run_items
from rnnprims.cpu.regions import chain_layout, place_regions, set_extents
from rnnprims.cpu.threading.pool import run_alone
from rnnprims.cpu.timetable import RowOrder, flag_of, row_in_batch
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
            elif job.live < job.batch:
                run_live_rows(own, phase.flagged)
            elif job.batch:
                _run_shaped(own, phase.flagged if job.ragged else phase, 0, job.batch)


@jit
def write_flags(job: Job, target: int) -> None:
    """They are the first of the values."""
    order, item = at(RowOrder, job), job.plan.itemsize
    for time in range(job.steps):
        for rank in range(job.live):
            row = row_in_batch(job.sorted_rows[rank])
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
def run_live_rows(own: _ChainCall, phase: PhasePlan) -> None:
    """Each run of adjacent ones."""
    rows, first = own.job.sorted_rows, 0
    for rank in range(1, own.job.live + 1):
        start = row_in_batch(rows[first])
        if rank == own.job.live or row_in_batch(rows[rank]) != start + rank - first:
            _run_shaped(own, phase, start, rank - first)
            first = rank


@jit
def _run_shaped(own: _ChainCall, phase: PhasePlan, first_row: int, rows: int) -> None:
    job, tiles = own.job, at(MatrixJob, own.descriptions)
    _describe_arrays(own, phase, first_row, rows)
    tiles.kernel, tiles.chunk = kernel(job, phase.kernel), 1
    tiles.pool, tiles.borrows = address_of(job.pool), job.borrows
    tiles.scratch, tiles.scratch_bytes = own.shared, phase.thread_bytes
    tiles.first, tiles.onward = (job.steps - 1, -1) if job.reverses else (0, 1)
    tiles.t, tiles.n, tiles.g = job.steps, rows, phase.heads
    tiles.h, tiles.i, tiles.u = 1, phase.inner, phase.units
    deal_tiles(tiles, phase.blocks, min(job.limit, job.plan.costs.cores))
    if tiles.threads > 1:
        call(kernel(job, job.plan.chain.run_tiles), tiles)
    else:
        run_alone(address_of(run_items), address_of(tiles))


@jit
def _describe_arrays(own: _ChainCall, phase: PhasePlan, first_row: int, rows: int) -> None:
    """As they follow a `MatrixJob`."""
    job, item, words = own.job, own.job.plan.itemsize, own.descriptions + size_of(MatrixJob)
    copies = own.shared + phase.thread_bytes * job.plan.costs.cores
    for index in range(phase.n_arrays):
        array = phase.arrays[index]
        data, width, row_bytes = _locate(own, array), array.width or job.batch, array.width * item
        if data and array.rank > 1:
            data += first_row * (row_bytes or item)
        if array.source == _STATE and (array.is_shared or not data):
            copy = copies + array.offset * rows
            if data:
                copy_bytes(copy, data, rows * row_bytes)
            else:
                zero_bytes(copy, rows * row_bytes)
            data = copy
        set_word(words, 0, data)
        for axis in range(array.rank):  # from the last
            stride = job.batch * width if axis == 2 else width if axis else 1
            set_word(words, array.rank - axis, stride)
        words += 8 * (1 + array.rank)
    copy_bytes(words, job.plan.cells[0].scalars, 8 * job.plan.chain.n_scalars)

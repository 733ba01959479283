"""The states on their way between the caller's arrays and the rings.

A forward call has no launch for them. The kernel that computes a layer's input also does the
`Prologue` of its recurrence, and the recurrence stores each row's last states: see `cell`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from rnnprims.conf.regions import COUNTER_BYTES
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels.formats import NumberFormat, data_access
from rnnprims.cuda.kernels.rows import Batch, BatchRow, RingRef, at_step, find_row, is_reset

STATE_ROWS = 4  # for each block of `states_kernel`
NOWHERE, AT_START, AT_END = range(3)
_AT_ONCE = 8  # loads that a thread has under way. One after another, each would wait for memory


class StateRings(NamedTuple):
    """Those of all layers. A *cell* counts layers times directions, as the caller's arrays do, and
    indexes the rings as their direction."""

    h: RingRef
    c: RingRef
    offsets: tuple[int, ...]  # of each piece of a state in its ring's row, in bytes
    widths: tuple[int, ...]
    row_bytes: tuple[int, ...]  # of the caller's array that it is a piece of


class Prologue(NamedTuple):
    """What must be done before a launch of the recurrence, or after a backward pass's last."""

    rings: StateRings
    first_cell: int  # that of the layer's first direction, or -1 if the rings hold its states
    initial: tuple[int, ...]  # the caller's arrays, which are loaded into the rings
    loads: int  # NOWHERE, AT_START or AT_END of each row
    final: tuple[int, ...]  # those to which the states of step 0 are stored
    longest: int  # of the rows that are stored. Forward, only one with no last step is
    counters: int
    teams: int  # whose counters start at zero


def state_lengths(n_states: int) -> dict[str, int]:
    """Of the tuples among a kernel's parameters. Here each piece of a state counts as one."""
    return dict.fromkeys(("offsets", "widths", "row_bytes", "initial", "final"), n_states)


def prologue_function(form: NumberFormat, n_states: int, threads: int) -> Callable[..., None]:
    """For the cell that is `later` than the job's first. Its `blocks` share the work, and this is
    number `block` among them. A warp takes a row. A state that is missing or reset is zeros."""
    real, size, data_bytes = form.real, form.itemsize, form.data_bytes
    (load_data, store_data), warps = data_access(form), threads // WARP

    @unrolled
    def copy_in(ours: int, theirs: int, exists: Any, first: int, width: int) -> None:
        units = [first + turn * WARP for turn in range(_AT_ONCE)]
        values = [load_data(theirs + unit * data_bytes, exists & (unit < width)) for unit in units]
        for unit, value in zip(units, values, strict=True):
            ptx.store(ours + unit * size, value, unit < width)

    @device
    def copy_row(
        batch: Batch,
        rings: StateRings,
        cell: int,
        row: BatchRow,
        step: int,
        to_rings: bool,
        states: tuple[int, ...],
    ) -> None:
        is_cut = is_reset(row, step)
        for index in range(n_states):
            ours = at_step(rings.h, cell, step, row.rank)
            if index > 0:
                ours = at_step(rings.c, cell, step, row.rank) + rings.offsets[index]
            theirs = states[index] + (cell * batch.whole_size + row.number) * rings.row_bytes[index]
            exists = states[index] != 0 and not is_cut
            lane, width = ptx.thread_index() % WARP, rings.widths[index]
            if to_rings:
                for unit in range(lane, width, _AT_ONCE * WARP):
                    copy_in(ours, theirs, exists, unit, width)
            else:
                for unit in range(lane, width, WARP):
                    store_data(
                        theirs + unit * data_bytes, ptx.load(real, ours + unit * size, exists)
                    )

    @device
    def run_prologue(
        batch: Batch, job: Prologue, later: int, direction: int, block: int, blocks: int
    ) -> None:
        thread, cell = ptx.thread_index(), job.first_cell + later
        if later == 0 and block == 0:
            for team in range(thread, job.teams, threads):
                ptx.store(job.counters + team * COUNTER_BYTES, 0)
        rank = block * warps + thread // WARP
        while job.first_cell >= 0 and rank < batch.size:
            row = find_row(batch, direction, rank)
            if job.loads != NOWHERE:
                step = row.length if job.loads == AT_END else 0
                copy_row(batch, job.rings, cell, row, step, True, job.initial)
            if row.length <= job.longest:
                copy_row(batch, job.rings, cell, row, 0, False, job.final)
            rank += blocks * warps

    return run_prologue


@functools.cache
def states_kernel(form: NumberFormat, n_states: int) -> CudaKernel:
    """The prologue alone, for all cells. The grid's y is the layer, and its z the direction."""
    run_prologue = prologue_function(form, n_states, STATE_ROWS * WARP)

    @kernel((form, n_states), STATE_ROWS * WARP, **state_lengths(n_states))
    def exchange_states(batch: Batch, job: Prologue) -> None:
        (block, layer, direction), (blocks, _, directions) = ptx.block_index(), ptx.grid_size()
        run_prologue(batch, job, layer * directions + direction, direction, block, blocks)

    return exchange_states

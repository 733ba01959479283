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
    """What must be done before a launch of the recurrence."""

    rings: StateRings
    first_cell: int  # that of the layer's first direction, or -1 if the rings hold its states
    initial: tuple[int, ...]
    final: tuple[int, ...]
    counters: int
    teams: int  # whose counters start at zero


def state_lengths(n_states: int) -> dict[str, int]:
    """Of the tuples among a kernel's parameters. Here each piece of a state counts as one."""
    return dict.fromkeys(("offsets", "widths", "row_bytes", "initial", "final", "states"), n_states)


def _row_copier(form: NumberFormat, n_states: int) -> Callable[..., None]:
    real, size, data_bytes = form.real, form.itemsize, form.data_bytes
    load_data, store_data = data_access(form)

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
        """A warp copies one row of each state. One that is missing or reset is zeros."""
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

    return copy_row


@device
def _zero_counters(counters: int, teams: int, threads: int) -> None:
    for team in range(ptx.thread_index(), teams, threads):
        ptx.store(counters + team * COUNTER_BYTES, 0)


def prologue_function(form: NumberFormat, n_states: int, threads: int) -> Callable[..., None]:
    """The `blocks` of each direction share the work, and this is number `block` among them."""
    copy_row, warps = _row_copier(form, n_states), threads // WARP

    @device
    def run_prologue(batch: Batch, job: Prologue, direction: int, block: int, blocks: int) -> None:
        thread, cell = ptx.thread_index(), job.first_cell + direction
        if direction == 0 and block == 0:
            _zero_counters(job.counters, job.teams, threads)
        rank = block * warps + thread // WARP
        while job.first_cell >= 0 and rank < batch.size:
            row = find_row(batch, direction, rank)
            copy_row(batch, job.rings, cell, row, 0, True, job.initial)
            if row.length == 0:  # it has no last step
                copy_row(batch, job.rings, cell, row, 0, False, job.final)
            rank += blocks * warps

    return run_prologue


@functools.cache
def states_kernel(form: NumberFormat, n_states: int) -> CudaKernel:
    """Copies the caller's states into the rings, or back. The grid's y is the layer, and its z the
    direction.

    A row uses the slot of step `length` if `at_end`, or else that of step 0. It also zeroes the
    counters of so many `teams`.
    """
    copy_row = _row_copier(form, n_states)

    @kernel((form, n_states), STATE_ROWS * WARP, **state_lengths(n_states))
    def exchange_states(
        batch: Batch, rings: StateRings, at_end: int, to_rings: int, states: tuple[int, ...],
        counters: int, teams: int,
    ) -> None:  # fmt: skip
        block, layer, direction = ptx.block_index()
        cell = layer * ptx.grid_size()[2] + direction
        if block == 0 and cell == 0:
            _zero_counters(counters, teams, STATE_ROWS * WARP)
        row = find_row(batch, direction, block * STATE_ROWS + ptx.thread_index() // WARP)
        if row.rank < batch.size:
            copy_row(batch, rings, cell, row, row.length if at_end else 0, to_rings != 0, states)

    return exchange_states

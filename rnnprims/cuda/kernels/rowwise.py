"""The small kernels around the recurrence and the GEMMs. In most, a warp takes one row."""

import functools
from typing import Any, NamedTuple

from rnnprims.cells import dropout
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels.formats import NumberFormat, data_access
from rnnprims.cuda.kernels.lanes import Lanes
from rnnprims.cuda.kernels.rows import (
    Batch,
    RingRef,
    SequenceRef,
    at_step,
    at_time,
    find_row,
    gradient_row,
    live_row,
    split_index,
    step_of,
    time_of,
)
from rnnprims.cuda.kernels.states import Prologue, prologue_function, state_lengths
from rnnprims.cuda.kernels.weight_gradient import Splits, find_split

ROWS_PER_BLOCK = 4
THREADS = ROWS_PER_BLOCK * WARP


@unrolled
def own_row(batch: Batch, start: int) -> Any:
    """The step, or the time, and the row of this warp, and the thread's lane. The grid's x counts
    rows from step `start` on, and its y is the direction."""
    thread, (block, direction, _) = ptx.thread_index(), ptx.block_index()
    index = start * batch.size + block * ROWS_PER_BLOCK + thread // WARP
    return *split_index(batch, direction, index), thread % WARP


class Seed(NamedTuple):
    """A call's dropout seed is `value`, xor the word at `address` unless that is 0. Each call adds
    `advance` to that word."""

    value: int = 0
    address: int = 0
    advance: int = 0


@kernel((), WARP)
def draw_seed(seed: Seed, target: int) -> None:
    """Writes the seed to `target`, where the forward and the backward pass read it."""
    if ptx.thread_index() == 0:
        word = ptx.load_word(seed.address, seed.address != 0)
        ptx.store(target, seed.value ^ word)
        ptx.store(seed.address, word + seed.advance, seed.advance != 0)


@functools.cache
def dropout_kernel(form: NumberFormat) -> CudaKernel:
    """Applies the mask of a layer's output, to that output or to its gradient."""
    real, size, (load_data, store_data) = form.real, form.data_bytes, data_access(form)
    row_key = unrolled(lambda seed, *position: dropout.row_key(seed, seed >> 32, *position))
    draw = unrolled(lambda key, unit: dropout.draw(key, unit))

    @kernel(form, THREADS)
    def drop_out(
        batch: Batch,
        values: SequenceRef,
        layer: int,
        seed_address: int,
        threshold: int,
        scale: int,
    ) -> None:
        step, row, lane = own_row(batch, 0)
        if step < row.length:
            seed, time = ptx.load_word(seed_address), time_of(row, step)
            start, key = at_time(values, row, time, True), row_key(seed, layer, time, row.number)
            for unit in range(lane, values.width, WARP):
                factor = ptx.from_bits(real, scale if draw(key, unit) >= threshold else 0)
                store_data(start + unit * size, load_data(start + unit * size) * factor)

    return drop_out


class Keys(NamedTuple):
    """Those of a cell's own dropout masks."""

    seed_address: int = 0  # 0 if there are none to write
    first_cell: int = 0
    offset: int = 0  # from the start of the target's row


@functools.cache
def copy_kernel(form: NumberFormat) -> CudaKernel:
    """Copies the source's data, or zeros if there is none, to the target's reals, for steps `start`
    to `stop`. It also writes any `keys`."""
    size, data_bytes, (load_data, _) = form.itemsize, form.data_bytes, data_access(form)

    @unrolled
    def store_keys(address: int, seed: int, cell: int, time: int, row: int) -> None:
        for index, when in enumerate((time, dropout.ANY_TIME)):
            ptx.store(address + 8 * index, dropout.cell_key(seed, seed >> 32, cell, when, row))

    @kernel(form, THREADS)
    def copy_rows(
        batch: Batch, start: int, stop: int, source: SequenceRef, target: SequenceRef, adds: int,
        keys: Keys,
    ) -> None:  # fmt: skip
        step, row, lane = own_row(batch, start)
        x, y = live_row(source, row, step, step < stop), live_row(target, row, step, step < stop)
        if not y:
            return
        for unit in range(lane, source.width, WARP):
            value = load_data(x + unit * data_bytes, x != 0)
            ptx.store(y + unit * size, value, adds == 0)
            ptx.atomic_add(y + unit * size, value, adds != 0)
        if keys.seed_address and lane == 0:
            seed, time = ptx.load_word(keys.seed_address), time_of(row, step)
            store_keys(y + keys.offset, seed, keys.first_cell + row.direction, time, row.number)

    return copy_rows


def _unit_columns(form: NumberFormat, slots: tuple[int, ...]) -> Any:
    """A unit's offsets in the gate row, for each slot of input parts with these `slots`."""

    @unrolled
    def columns(hidden_bytes: int, unit: int) -> Any:
        return tuple(
            sum(slots[:part]) * hidden_bytes + form.column(unit, count, slot)
            for part, count in enumerate(slots)
            for slot in range(count)
        )

    return columns


@functools.cache
def skipped_input_kernel(form: NumberFormat, slots: tuple[int, ...], n_states: int) -> CudaKernel:
    """gates = bias + x, for every gate."""
    real, size, (load_data, _) = form.real, form.data_bytes, data_access(form)
    columns, run_prologue = _unit_columns(form, slots), prologue_function(form, n_states, THREADS)

    @kernel((form, slots, n_states), THREADS, **state_lengths(n_states))
    def add_input(
        batch: Batch,
        start: int,
        stop: int,
        source: SequenceRef,
        hidden_bytes: int,
        bias: int,
        bias_stride: int,
        gates: RingRef,
        prologue: Prologue,
    ) -> None:
        block, direction, _ = ptx.block_index()
        run_prologue(batch, prologue, direction, direction, block, ptx.grid_size()[0])
        step, row, lane = own_row(batch, start)
        x = live_row(source, row, step, step < stop)
        gate_row = at_step(gates, direction, step, row.rank)
        bias += direction * bias_stride
        if not x:
            return
        for unit in range(lane, source.width, WARP):
            value = load_data(x + unit * size)
            for column in columns(hidden_bytes, unit):
                ptx.store(gate_row + column, ptx.load(real, bias + column) + value)

    return add_input


@functools.cache
def gate_sum_kernel(form: NumberFormat, slots: tuple[int, ...]) -> CudaKernel:
    """The gradient of an x that enters the gate row with no GEMM: the sum over all slots of these
    parts, and over `joined` directions. Padding gets 0. The grid's y is directions / joined."""
    real, size, (load_data, store_data) = form.real, form.data_bytes, data_access(form)
    columns = _unit_columns(form, slots)

    @kernel((form, slots), THREADS)
    def sum_gates(
        batch: Batch,
        diff_gates: RingRef,
        joined: int,
        hidden_bytes: int,
        dx: SequenceRef,
        accumulate: int,
    ) -> None:
        time, row, lane = own_row(batch, 0)
        alive, target = gradient_row(batch, dx, row, time)
        if not target:
            return
        for unit in range(lane, dx.width, WARP):
            total = load_data(target + unit * size, accumulate != 0)
            if alive:
                for direction in range(row.direction, row.direction + joined):
                    step = step_of(batch, find_row(batch, direction, row.rank), time)
                    gates = at_step(diff_gates, direction, step, row.rank)
                    for column in columns(hidden_bytes, unit):
                        total += ptx.load(real, gates + column)
            store_data(target + unit * size, total)

    return sum_gates


@functools.cache
def side_gradient_kernel(form: NumberFormat) -> CudaKernel:
    """Sums a side input's gradient over a layer's units and directions, and adds it to
    `result`."""
    real, size = form.real, form.itemsize
    warp_sum = unrolled(lambda total, lane: Lanes(WARP, 1, 1, 1).reduce(((total,),), lane)[0])

    @kernel(form, THREADS)
    def sum_side(
        batch: Batch, diff_side: RingRef, directions: int, width: int, result: SequenceRef
    ) -> None:
        time, row, lane = own_row(batch, 0)
        alive, address = gradient_row(batch, result, row, time)
        if not alive:
            return
        total = real(0)
        for direction in range(directions):
            step = step_of(batch, find_row(batch, direction, row.rank), time)
            for unit in range(lane, width, WARP):
                total += ptx.load(real, at_step(diff_side, direction, step, row.rank) + unit * size)
        total = warp_sum(total, lane)
        if lane == 0:
            ptx.store(address, ptx.load(real, address) + total)

    return sum_side


@functools.cache
def column_sum_kernel(form: NumberFormat) -> CudaKernel:
    """Sums the gate gradients over each split of the rows, for the bias or the vectors. A block
    takes one cache line, and the grid is (blocks of units, slots, directions * splits)."""
    real, size, block, slices = form.real, form.itemsize, form.block, THREADS // form.block

    @unrolled
    def sum_some(
        batch: Batch, gates: RingRef, column: int, direction: int, first: int, stop: int
    ) -> Any:
        """Eight rows, whose loads are under way together."""
        indices, terms = [first + turn * slices for turn in range(8)], []
        for index, (step, row) in [(i, split_index(batch, direction, i)) for i in indices]:
            address = at_step(gates, direction, step, row.rank) + column
            terms.append(ptx.load(real, address, (index < stop) & (step < row.length)))
        return sum(terms[1:], terms[0])

    @kernel(form, THREADS, THREADS * size)
    def sum_columns(
        batch: Batch, diff_gates: RingRef, splits: Splits, result: int, slot_stride: int
    ) -> None:
        thread, (units, slot, _) = ptx.thread_index(), ptx.block_index()
        direction, first, stop, offset = find_split(batch, splits)
        column, total = (units * ptx.grid_size()[1] + slot) * LINE + thread % block * size, real(0)
        for index in range(first + thread // block, stop, 8 * slices):
            total += sum_some(batch, diff_gates, column, direction, index, stop)
        ptx.store_shared(thread * size, total)
        ptx.sync_threads()
        if thread < block:
            for other in range(1, slices):
                total += ptx.load_shared(real, other * LINE + thread * size)
            result += direction * splits.number * splits.stride + offset + slot * slot_stride
            ptx.store(result + units * LINE + thread * size, total)

    return sum_columns

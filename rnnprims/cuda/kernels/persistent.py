"""The persistent kernels: a run of steps in one launch, with the recurrent weights on chip.

The grid is (groups of rows, blocks of a team, directions). A *team* is the set of blocks that
divide the units of the same rows.

one block   has one tile of rows, and hands operands from phase to phase in shared memory
grid        a team meets at a barrier after each phase, and reads the next operand from L2. It takes
            tiles g, g + groups, ..., so that long and short rows are spread over the teams
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cells.program import Place
from rnnprims.conf.regions import COUNTER_BYTES
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.cell import PostgemmFunctions, postgemm
from rnnprims.cuda.kernels.formats import clamp
from rnnprims.cuda.kernels.on_chip import finish_copies, spilled_at, weight_loader
from rnnprims.cuda.kernels.params import (
    LayerParams,
    column_scales,
    param_lengths,
)
from rnnprims.cuda.kernels.places import Mirror
from rnnprims.cuda.kernels.rows import BatchRow, find_row
from rnnprims.cuda.kernels.team import team_arrive, team_wait
from rnnprims.cuda.phases import CellSpec
from rnnprims.cuda.tiling import PersistentTiling


class _PhaseFunctions(NamedTuple):
    """The parts of a phase that both kernels use."""

    fetch_operand: Callable[..., None]  # (params, direction, step, first rank, buffer)
    find_item: Callable[..., Any]  # (params, first rank) -> row, unit, active
    run_tile: Callable[..., Any]  # (params, registers, item, step, inputs, buffer), as `finish`
    postgemm: PostgemmFunctions


def _phase(
    cell: CellSpec, tiling: PersistentTiling, index: int, mirror: Mirror | None
) -> _PhaseFunctions:
    form, phase, lag = cell.format, tiling.phases[index], cell.phases[index].lag
    functions = postgemm(cell, cell.phases[index], mirror)
    operand, finish = functions.operand, functions.finish
    lanes, threads, rows = phase.lanes, tiling.threads, tiling.rows
    row_bytes, used_bytes, k_bytes = phase.row_bytes, phase.used_bytes, phase.k * form.itemsize
    stored = np.int32 if tiling.products else form.stored
    first_vector = sum(earlier.weight_vectors for earlier in tiling.phases[:index])

    @unrolled
    def copy_rows(
        params: LayerParams, direction: int, step: int, rank: int, buffer: int, k: int
    ) -> None:
        direction, step, rank, k = map(ptx.fresh, (direction, step, rank, k))
        for row in range(rows):
            valid = ptx.select(rank + row < params.batch.size, clamp(k_bytes - k, 0, VECTOR), 0)
            source = operand(params, direction, step, rank + row) + k
            ptx.start_copy(VECTOR, buffer + row * row_bytes + phase.place(k), source, valid)

    @device
    def fetch_operand(
        params: LayerParams, direction: int, step: int, rank: int, buffer: int
    ) -> None:
        """Starts to copy a tile's rows, padded with zeros, unless they have all ended."""
        if step + lag < find_row(params.batch, direction, rank).length:
            for k in range(ptx.thread_index() * VECTOR, used_bytes, threads * VECTOR):
                copy_rows(params, direction, step, rank, buffer, k)

    @unrolled
    def find_item(params: LayerParams, first_rank: int) -> Any:
        _, block, direction = ptx.block_index()
        direction, first_rank = ptx.fresh(direction), ptx.fresh(first_rank)
        tile_row, unit, is_first = lanes.item(ptx.fresh(ptx.thread_index()))
        active = is_first & (unit < phase.block_units)
        unit += block * phase.block_units
        row = find_row(params.batch, direction, first_rank + tile_row)
        return row, unit, active & (unit < phase.units)

    @unrolled
    def multiply(params: LayerParams, registers: Any, item: Any, buffer: int) -> Any:
        thread = ptx.thread_index()

        def weights(number: int) -> Any:
            if number < len(registers):
                return registers[number]
            return ptx.load_shared_vector(stored, spilled_at(tiling, number - len(registers)))

        def load_rows(start: Any, k_step: int) -> list[Any]:
            parts = [(k_step * phase.ratio + p) * lanes.size * VECTOR for p in range(phase.ratio)]
            return [
                [e for part in parts for e in ptx.load_shared_vector(form.real, row + part)]
                for row in (start + r * row_bytes for r in lanes.operand_rows(thread))
            ]

        start = buffer + lanes.k_lane(thread) * VECTOR
        if form.is_int8:
            scales, largest = column_scales(cell, index, params, *item), (form.real(0),) * rows
            for k_step in range(phase.vectors):
                largest = tuple(map(int8.largest_of, largest, load_rows(start, k_step)))
            largest, start = int8.largest_in_group(largest, lanes.size), ptx.fresh(start)
        acc, columns = lanes.zeros(form), lanes.units * lanes.slots
        for k_step in range(phase.vectors):
            operands = load_rows(start, k_step)
            if form.is_int8:
                pairs = zip(largest, operands, strict=True)
                operands = [int8.quantize(form, params.scheme, *pair) for pair in pairs]
            vectors = [weights(first_vector + k_step * columns + c) for c in range(columns)]
            acc = lanes.multiply(form, acc, vectors, operands)
        totals = lanes.reduce(acc, thread, tiling.operand_bytes)
        if form.is_int8:
            return int8.dequantize_item(form, lanes, params.scheme, largest, scales, totals)
        return totals

    @device
    def run_tile(
        params: LayerParams, registers: Any, item: Any, step: int, inputs: Any, buffer: int
    ) -> Any:
        (row, unit, active), acc = item, multiply(params, registers, item, buffer)
        return finish(params, row, step, unit, active, inputs, acc)

    return _PhaseFunctions(fetch_operand, find_item, run_tile, functions)


def _in_turn(runs: list[Callable[..., Any]]) -> Callable[..., Any]:
    """One device function that runs the phases in order, and returns the `context` of the next
    step. At step -1 of a backward pass, which gives the gradient of the initial h, only the first
    phase runs."""
    if len(runs) == 1:
        return runs[0]
    first, rest = runs[0], _in_turn(runs[1:])

    @device
    def run_all(params: LayerParams, registers: Any, context: Any, step: int) -> Any:
        first(params, registers, context, step)
        if step >= 0:
            rest(params, registers, context, step)
        return context

    return run_all


@device
def _steps(backward: bool, start: int, stop: int, longest: int) -> tuple[int, int, int]:
    """The first step, the one after the last, and the increment."""
    start, stop = ptx.small(start), ptx.small(max(min(stop, longest), start))
    return (ptx.small(stop - 1), ptx.small(start - 2), -1) if backward else (start, stop, 1)


def _one_block_kernel(cell: CellSpec, tiling: PersistentTiling) -> Callable[..., None]:
    form, backward, rows, threads = cell.format, cell.backward, tiling.rows, tiling.threads
    parts, operand_bytes = cell.programs[0].parts, tiling.operand_bytes
    row_buffer = "diff_gates" if backward else "gates"

    def buffer(index: int, step: Any) -> Any:
        """The address of a phase's operand. It is double-buffered, so that a step may write one
        buffer while it reads the other."""
        earlier = sum(phase.row_bytes for phase in tiling.phases[:index])
        return rows * (2 * earlier + (step & 1) * tiling.phases[index].row_bytes)

    def mirror(place: Place, row: BatchRow, step: int, unit: int) -> Any:
        for index, phase in enumerate(cell.phases):
            offset = row.rank % rows * tiling.phases[index].row_bytes
            if phase.operand is None and place == Place("next_state", 0):
                return (
                    buffer(index, step + 1)
                    + offset
                    + tiling.phases[index].place(unit * form.itemsize)
                )
            if place[:2] == (row_buffer, phase.operand):
                column = form.column(unit, parts[place.number].slots, place.slot)
                return buffer(index, step) + offset + tiling.phases[index].place(column)
        return None

    phases = [_phase(cell, tiling, index, mirror) for index in range(len(cell.phases))]

    # With one phase, a thread has all states of its unit, and keeps them in registers.
    carries = len(phases) == 1 and not backward

    def runner(index: int) -> Callable[..., Any]:
        run_tile, (_, read, _, prefetch, _, emit) = phases[index].run_tile, phases[index].postgemm
        operand_at = unrolled(lambda step: buffer(index, step + cell.phases[index].lag))

        @device
        def run(params: LayerParams, registers: Any, context: Any, step: int) -> Any:
            items, stop, held = context
            (row, unit, active), ahead = items[index], ptx.small(step + (-2 if backward else 2))
            prefetch(params, row, ahead, unit, active and ahead < stop)
            inputs = read(params, row, step, unit, active, held)
            states, h = run_tile(params, registers, items[index], step, inputs, operand_at(step))
            ptx.sync_threads()
            emit(params, row, step, unit, active, h)
            return items, stop, to_hold(states)

        return run

    to_hold = unrolled(lambda states: states if carries else ())

    @unrolled
    def first_states(params: LayerParams, item: Any, step: int) -> Any:
        row, unit, active = item
        return phases[0].postgemm.read_states(params, row, step, unit, active) if carries else ()

    load_weights, fetch_h = weight_loader(cell, tiling), phases[0].fetch_operand
    run_step = _in_turn([runner(index) for index in range(len(phases))])
    find_items = unrolled(
        lambda params, rank: tuple(phase.find_item(params, rank) for phase in phases)
    )
    h_at = unrolled(lambda step: buffer(0, step))
    clear = unrolled(lambda at: ptx.store_shared_vector(at, (form.real(0),) * form.per_vector))

    def recurrence_on_one_block(start: int, stop: int, counters: int, params: LayerParams) -> None:
        tile, _, direction = ptx.block_index()
        registers, items = load_weights(params), find_items(params, tile * rows)
        for address in range(ptx.thread_index() * VECTOR, operand_bytes, threads * VECTOR):
            clear(address)  # padding is multiplied by zero weights, so it must be finite
        ptx.sync_threads()
        if not backward:
            fetch_h(params, direction, start, tile * rows, h_at(start))
            finish_copies()
            ptx.sync_threads()
        longest = find_row(params.batch, direction, tile * rows).length
        step, end, increment = _steps(backward, start, stop, longest)
        context = items, ptx.small(stop), first_states(params, items[0], step)
        while step != end:
            context = run_step(params, registers, context, step)
            step = ptx.small(step + increment)

    return recurrence_on_one_block


def _grid_kernel(cell: CellSpec, tiling: PersistentTiling) -> Callable[..., None]:
    backward, rows, blocks, n_phases = cell.backward, tiling.rows, tiling.blocks, len(cell.phases)
    real = cell.format.real

    def runner(index: int) -> Callable[..., Any]:
        fetch_operand, find_item, run_tile, functions = _phase(cell, tiling, index, None)
        tile_bytes, staged = rows * tiling.phases[index].row_bytes, tiling.staged_tiles

        @unrolled
        def read_tile(params: LayerParams, rank: int, step: int) -> Any:
            row, unit, active = item = find_item(params, rank)
            return item, functions.read(params, row, ptx.fresh(step), unit, active, ())

        @unrolled
        def emit(params: LayerParams, item: Any, step: int, h: Any) -> None:
            row, unit, active = item
            functions.emit(params, row, ptx.fresh(step), unit, active, h)

        @device
        def run(params: LayerParams, registers: Any, context: Any, step: int) -> Any:
            (group, _, direction), (counter, first_step) = ptx.block_index(), context
            rank, stride = group * rows, ptx.grid_size()[0] * rows
            expected = (abs(step - first_step) * n_phases + index) * blocks
            # With one phase, only the operand comes from other blocks, so the first tile's other
            # inputs are loaded while the team gathers.
            if n_phases > 1:
                team_wait(counter, expected)
            (item, inputs), h = read_tile(params, rank, step), real(0)
            if n_phases == 1:
                team_wait(counter, expected)
            while rank < params.batch.size:
                if rank >= stride:  # the previous tiles may still be in use
                    ptx.sync_threads()
                count = 0
                while count < staged and rank + count * stride < params.batch.size:
                    fetch_operand(
                        params, direction, step, rank + count * stride, count * tile_bytes
                    )
                    count += 1
                finish_copies()
                for tile in range(count):
                    if step < find_row(params.batch, direction, rank).length:
                        # This barrier makes the copies visible. Later tiles have one too, because
                        # it shows the assembler that warps are converged; otherwise sm_80's
                        # shuffles call a subroutine.
                        ptx.sync_threads()
                        if rank >= stride:
                            emit(params, item, step, h)
                            item, inputs = read_tile(params, rank, step)
                        _, h = run_tile(
                            params, registers, item, ptx.fresh(step), inputs, tile * tile_bytes
                        )
                    rank += stride
            team_arrive(counter)
            emit(params, item, step, h)  # the last tile's, which the team need not wait for
            return context

        return run

    load_weights = weight_loader(cell, tiling)
    run_step = _in_turn([runner(index) for index in range(n_phases)])

    def recurrence_on_a_grid(start: int, stop: int, counters: int, params: LayerParams) -> None:
        group, _, direction = ptx.block_index()
        registers = load_weights(params)
        counter = counters + (direction * ptx.grid_size()[0] + group) * COUNTER_BYTES
        longest = find_row(params.batch, direction, group * rows).length
        first, end, increment = _steps(backward, start, stop, longest)
        step = first
        while step != end:
            run_step(params, registers, (counter, first), step)
            step = ptx.small(step + increment)

    return recurrence_on_a_grid


@functools.cache
def persistent_kernel(cell: CellSpec, tiling: PersistentTiling) -> CudaKernel:
    """Takes (start, stop, counters, params). A grid needs a zeroed counter for each team."""
    is_grid = tiling.blocks > 1
    function = (_grid_kernel if is_grid else _one_block_kernel)(cell, tiling)
    lengths = param_lengths(cell)
    return kernel((cell, tiling), tiling.threads, tiling.shared_bytes, is_grid, **lengths)(function)

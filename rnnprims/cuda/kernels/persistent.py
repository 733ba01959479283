"""The persistent kernels: a run of steps in one launch, with the recurrent weights on chip.

Each thread keeps its weights in registers, and those that do not fit in shared memory. The grid
is (groups of rows, blocks of a team, directions); the blocks of a team divide the units.

one block   has one tile of rows, and hands operands from phase to phase in shared memory
grid        a team meets at a barrier after each phase, and reads the next operand from L2. It takes
            tiles g, g + groups, ..., so that long and short rows are spread over the teams
"""

import functools
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from rnnprims.cells.program import Place
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import Kernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels import int8 as codes
from rnnprims.cuda.kernels.cell import Job, Mirror, column_scales, elementwise, job_lengths
from rnnprims.cuda.kernels.formats import clamp
from rnnprims.cuda.kernels.rows import Row, find_row
from rnnprims.cuda.phases import Cell
from rnnprims.cuda.tiling import COUNTER_BYTES, PersistentTiling

__all__: list[str] = []


class _Phase(NamedTuple):
    """The parts of a phase that both kernels use."""

    fetch_operand: Callable[..., None]  # (job, direction, step, first rank, buffer)
    find_item: Callable[..., Any]  # (job, first rank) -> row, unit, mine
    run_tile: Callable[..., None]  # (job, registers, item, step, buffer)
    prefetch: Callable[..., None]


@unrolled
def _wait_for_copies() -> None:
    ptx.commit_copies()
    ptx.wait_for_copies(0)


def _weight_loader(cell: Cell, tiling: PersistentTiling) -> Callable[[Job], Any]:
    """Loads this thread's weights, and returns the vectors that stay in registers."""
    form = cell.format

    def vectors(job: Job, index: int) -> Iterator[tuple[Any, Any]]:
        """The address of each vector of a phase in the order of use, and whether it exists."""
        thread, (_, block, direction) = ptx.thread_index(), ptx.block_index()
        share, lanes = tiling.shares[index], tiling.shares[index].lanes
        matrix = job.weights + direction * job.matrices_stride + job.matrices[index]
        for turn, own, slot in product(*map(range, (share.vectors, lanes.units, lanes.slots))):
            k, local = (
                (turn * lanes.size + thread % lanes.size) * VECTOR,
                lanes.first_unit(thread) + own,
            )
            unit = block * share.block_units + local
            exists = (local < share.block_units) & (unit < share.units)
            offset = form.weights_at(
                job.panel_bytes[index], form.column(unit, lanes.slots, slot), k
            )
            yield matrix + offset, exists & (k * form.ratio < share.depth * form.itemsize)

    @unrolled
    def load_weights(job: Job) -> Any:
        every = [vector for index in range(len(tiling.shares)) for vector in vectors(job, index)]
        for number, (address, exists) in enumerate(every[tiling.register_vectors :]):
            ptx.start_copy(VECTOR, _spilled(tiling, number), address, ptx.select(exists, VECTOR, 0))
        registers = tuple(form.load_weights(*vector) for vector in every[: tiling.register_vectors])
        _wait_for_copies()
        return registers

    return load_weights


def _spilled(tiling: PersistentTiling, number: int) -> Any:
    """Where a vector of this thread's weights lies in shared memory."""
    return ptx.thread_index() * VECTOR + (tiling.weights_offset + number * tiling.threads * VECTOR)


def _phase(cell: Cell, tiling: PersistentTiling, index: int, mirror: Mirror | None) -> _Phase:
    form, share, lag = cell.format, tiling.shares[index], cell.phases[index].lag
    operand, read, finish, prefetch = elementwise(cell, cell.phases[index], mirror)
    lanes, threads, rows = share.lanes, tiling.threads, tiling.rows
    row_bytes, depth_bytes = share.row_bytes, share.depth * form.itemsize
    first_vector = sum(earlier.weight_vectors for earlier in tiling.shares[:index])

    @unrolled
    def copy_rows(job: Job, direction: int, step: int, rank: int, buffer: int, k: int) -> None:
        direction, step, rank, k = map(ptx.fresh, (direction, step, rank, k))
        for row in range(rows):
            valid = ptx.select(rank + row < job.batch.size, clamp(depth_bytes - k, 0, VECTOR), 0)
            source = operand(job, direction, step, rank + row) + k
            ptx.start_copy(VECTOR, buffer + row * row_bytes + share.place(k), source, valid)

    @device
    def fetch_operand(job: Job, direction: int, step: int, rank: int, buffer: int) -> None:
        """Starts to copy a tile's rows, padded with zeros, unless they have all ended."""
        if step + lag < find_row(job.batch, direction, rank).length:
            for k in range(ptx.thread_index() * VECTOR, row_bytes, threads * VECTOR):
                copy_rows(job, direction, step, rank, buffer, k)

    @unrolled
    def find_item(job: Job, first_rank: int) -> Any:
        _, block, direction = ptx.block_index()
        direction, first_rank = ptx.fresh(direction), ptx.fresh(first_rank)
        tile_row, unit, is_first = lanes.item(ptx.fresh(ptx.thread_index()))
        mine = is_first & (unit < share.block_units)
        unit += block * share.block_units
        row = find_row(job.batch, direction, first_rank + tile_row)
        return row, unit, mine & (unit < share.units)

    @unrolled
    def multiply(job: Job, registers: Any, item: Any, buffer: int) -> Any:
        thread = ptx.thread_index()

        def weights(number: int) -> Any:
            if number < len(registers):
                return registers[number]
            return ptx.load_shared_vector(form.stored, _spilled(tiling, number - len(registers)))

        def load_rows(start: Any, turn: int) -> list[Any]:
            parts = [(turn * form.ratio + p) * lanes.size * VECTOR for p in range(form.ratio)]
            return [
                [e for part in parts for e in ptx.load_shared_vector(form.real, row + part)]
                for row in (start + r * row_bytes for r in range(rows))
            ]

        start = buffer + thread % lanes.size * VECTOR
        if form.is_int8:
            scales, largest = column_scales(cell, index, job, *item), (form.real(0),) * rows
            for turn in range(share.vectors):
                largest = tuple(map(codes.largest_of, largest, load_rows(start, turn)))
            largest, start = codes.largest_in_group(largest, lanes.size), ptx.fresh(start)
        sums, columns = lanes.zeros(form), lanes.units * lanes.slots
        for turn in range(share.vectors):
            operands = load_rows(start, turn)
            if form.is_int8:
                pairs = zip(largest, operands, strict=True)
                operands = [codes.encode(form, job.scheme, *pair) for pair in pairs]
            vectors = [weights(first_vector + turn * columns + c) for c in range(columns)]
            sums = lanes.multiply(form, sums, vectors, operands)
        totals = lanes.reduce(sums, thread)
        if form.is_int8:
            return codes.item_sums(form, lanes, job.scheme, largest, scales, totals)
        return totals

    @device
    def run_tile(job: Job, registers: Any, item: Any, step: int, buffer: int) -> None:
        row, unit, mine = item
        inputs = read(job, row, step, unit, mine)
        finish(job, row, step, unit, mine, inputs, multiply(job, registers, item, buffer))

    return _Phase(fetch_operand, find_item, run_tile, prefetch)


def _in_turn(runs: list[Callable[..., None]]) -> Callable[..., None]:
    """One device function that runs each phase. Before the first step, backward has only one."""
    if len(runs) == 1:
        return runs[0]
    first, rest = runs[0], _in_turn(runs[1:])

    @device
    def run_all(job: Job, registers: Any, context: Any, step: int) -> None:
        first(job, registers, context, step)
        if step >= 0:
            rest(job, registers, context, step)

    return run_all


@device
def _steps(backward: bool, start: int, stop: int, longest: int) -> range:
    stop = min(stop, longest)
    return range(stop - 1, start - 2, -1) if backward else range(start, stop)


def _one_block_kernel(cell: Cell, tiling: PersistentTiling) -> Callable[..., None]:
    form, backward, rows, threads = cell.format, cell.backward, tiling.rows, tiling.threads
    parts, operand_bytes = cell.programs[0].parts, tiling.weights_offset
    row_buffer = "diff_gates" if backward else "gates"

    def buffer(index: int, step: Any) -> Any:
        """A phase's operand has two, so that a step may write one while it reads the other."""
        earlier = sum(share.row_bytes for share in tiling.shares[:index])
        return rows * (2 * earlier + (step & 1) * tiling.shares[index].row_bytes)

    def mirror(place: Place, row: Row, step: int, unit: int) -> Any:
        for index, phase in enumerate(cell.phases):
            offset = row.rank % rows * tiling.shares[index].row_bytes
            if phase.operand is None and place == Place("next_state", 0):
                return (
                    buffer(index, step + 1)
                    + offset
                    + tiling.shares[index].place(unit * form.itemsize)
                )
            if place[:2] == (row_buffer, phase.operand):
                column = form.column(unit, parts[place.number].slots, place.slot)
                return buffer(index, step) + offset + tiling.shares[index].place(column)
        return None

    phases = [_phase(cell, tiling, index, mirror) for index in range(len(cell.phases))]

    def runner(index: int) -> Callable[..., None]:
        run_tile, prefetch, lag = (
            phases[index].run_tile,
            phases[index].prefetch,
            cell.phases[index].lag,
        )
        operand_at = unrolled(lambda step: buffer(index, step + lag))

        @device
        def run(job: Job, registers: Any, context: Any, step: int) -> None:
            items, stop = context
            (row, unit, mine), ahead = items[index], step - 2 if backward else step + 2
            prefetch(job, row, ahead, unit, mine and ahead < stop)
            run_tile(job, registers, items[index], step, operand_at(step))
            ptx.sync_threads()

        return run

    load_weights, fetch_h = _weight_loader(cell, tiling), phases[0].fetch_operand
    run_step = _in_turn([runner(index) for index in range(len(phases))])
    find_items = unrolled(lambda job, rank: tuple(phase.find_item(job, rank) for phase in phases))
    h_at = unrolled(lambda step: buffer(0, step))
    clear = unrolled(lambda at: ptx.store_shared_vector(at, (form.real(0),) * form.per_vector))

    def recurrence_on_one_block(start: int, stop: int, counters: int, job: Job) -> None:
        tile, _, direction = ptx.block_index()
        registers, items = load_weights(job), find_items(job, tile * rows)
        for address in range(ptx.thread_index() * VECTOR, operand_bytes, threads * VECTOR):
            clear(address)  # the padding of the operands meets weights of zero, so must be finite
        ptx.sync_threads()
        if not backward:
            fetch_h(job, direction, start, tile * rows, h_at(start))
            _wait_for_copies()
            ptx.sync_threads()
        longest = find_row(job.batch, direction, tile * rows).length
        for step in _steps(backward, start, stop, longest):
            run_step(job, registers, (items, stop), step)

    return recurrence_on_one_block


@device
def _meet(counter: int, expected: int) -> None:
    """A barrier for a team. The block's barrier orders its stores before the release, and the
    acquire before its loads, so one thread can speak for all."""
    ptx.sync_threads()
    if ptx.thread_index() == 0:
        ptx.arrive(counter)
        while ptx.arrivals(counter) < expected:
            pass
    ptx.sync_threads()


def _grid_kernel(cell: Cell, tiling: PersistentTiling) -> Callable[..., None]:
    backward, rows, blocks, n_phases = cell.backward, tiling.rows, tiling.blocks, len(cell.phases)

    def runner(index: int) -> Callable[..., None]:
        fetch_operand, find_item, run_tile, _ = _phase(cell, tiling, index, None)
        tile_bytes, staged = rows * tiling.shares[index].row_bytes, tiling.staged_tiles

        @device
        def run(job: Job, registers: Any, context: Any, step: int) -> None:
            (group, _, direction), (counter, first_step) = ptx.block_index(), context
            rank, stride = group * rows, ptx.grid_size()[0] * rows
            while rank < job.batch.size:
                if rank >= stride:  # the last tiles may still be in use
                    ptx.sync_threads()
                count = 0
                while count < staged and rank + count * stride < job.batch.size:
                    fetch_operand(job, direction, step, rank + count * stride, count * tile_bytes)
                    count += 1
                _wait_for_copies()
                for tile in range(count):
                    if step < find_row(job.batch, direction, rank).length:
                        # For the copies. Later tiles have one too, because it shows the assembler
                        # that warps are whole; otherwise sm_80's shuffles call a subroutine.
                        ptx.sync_threads()
                        item = find_item(job, rank)
                        run_tile(job, registers, item, ptx.fresh(step), tile * tile_bytes)
                    rank += stride
            _meet(counter, (abs(step - first_step) * n_phases + index + 1) * blocks)

        return run

    load_weights = _weight_loader(cell, tiling)
    run_step = _in_turn([runner(index) for index in range(n_phases)])

    def recurrence_on_a_grid(start: int, stop: int, counters: int, job: Job) -> None:
        group, _, direction = ptx.block_index()
        registers = load_weights(job)
        counter = counters + (direction * ptx.grid_size()[0] + group) * COUNTER_BYTES
        steps = _steps(backward, start, stop, find_row(job.batch, direction, group * rows).length)
        for step in steps:
            run_step(job, registers, (counter, steps.start), step)

    return recurrence_on_a_grid


@functools.cache
def persistent_kernel(cell: Cell, tiling: PersistentTiling) -> Kernel:
    """Takes (start, stop, counters, job). A grid needs `counters` to be zero, one for each team."""
    is_grid = tiling.blocks > 1
    function = (_grid_kernel if is_grid else _one_block_kernel)(cell, tiling)
    lengths = job_lengths(cell)
    return kernel((cell, tiling), tiling.threads, tiling.shared_bytes, is_grid, **lengths)(function)

"""A postgemm as a kernel of its own, for a stage that takes means or follows no GEMM.

The grid is (rows, groups of units, directions). With means, one block has all units of its row, and
goes over them once for each of the `sweeps`. A thread meets the same units in every sweep and step,
so only a mean needs a barrier. The order of its sum depends on the width alone.
"""

import functools
from collections.abc import Callable
from typing import Any

from rnnprims.cells import expr
from rnnprims.cells.program import Assignments, Place
from rnnprims.cells.sweeps import Sweep, sweeps_of
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels import places
from rnnprims.cuda.kernels.equations import evaluate
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.params import LayerParams, param_lengths
from rnnprims.cuda.kernels.rows import BatchRow, find_row, is_reset
from rnnprims.cuda.phases import CellSpec


def _block_sums(form: NumberFormat, threads: int, totals: list[Any]) -> list[Any]:
    """Gives every thread the sum of each total over the block."""
    for level in range(WARP.bit_length() - 1):
        totals = [a + b for a, b in zip(totals, ptx.exchange(totals, 1 << level), strict=True)]
    if threads == WARP:
        return totals
    size, thread, sums = form.itemsize, ptx.thread_index(), []
    for index, total in enumerate(totals):
        ptx.store_shared((thread + index * threads) * size, total)
    ptx.sync_threads()
    for first in range(0, len(totals) * threads, threads):
        parts = [ptx.load_shared(form.real, (first + t) * size) for t in range(0, threads, WARP)]
        sums.append(sum(parts[1:], parts[0]))
    ptx.sync_threads()
    return sums


def _sweeper(
    cell: CellSpec, index: int, threads: int, sweep: Sweep, sides: list[Place]
) -> Callable[..., Any]:
    """One sweep as a device function, which takes and returns the row's "shared" values."""
    form, is_last = cell.format, not sweep.reductions

    @unrolled
    def width(params: LayerParams, row: BatchRow) -> int:
        return ptx.select(row.direction == 0, *params.widths[index :: len(cell.phases)])

    def read(
        params: LayerParams, row: BatchRow, step: int, unit: int, shared: Any, needed: list[Place]
    ) -> dict[Place, Any]:
        return {
            place: shared[place.number]
            if place.buffer == "shared"
            else places.load(cell, params, place, row, step, unit, True)
            for place in needed
        }

    def inputs_of(assignments: Assignments) -> list[Place]:
        return expr.places(value for _, value in assignments)

    @unrolled
    def derive(params: LayerParams, row: BatchRow, step: int, shared: Any) -> Any:
        shared = list(shared)
        for pair in sweep.shared:
            given = read(params, row, step, 0, shared, inputs_of((pair,)))
            (shared[pair[0].number],) = evaluate(form, (pair,), given).values()
        return tuple(shared), (form.real(0),) * len(sweep.reductions), is_reset(row, step + 1)

    @unrolled
    def visit(
        params: LayerParams, row: BatchRow, step: int, unit: int, shared: Any, totals: Any,
        is_cut: Any,
    ) -> Any:  # fmt: skip
        every = sweep.assignments + sweep.reductions
        given = read(params, row, step, unit, shared, inputs_of(every) + sides * is_last)
        results = evaluate(form, every, places.across_reset(cell, given, is_cut))
        terms = [results.pop(place) for place, _ in sweep.reductions]
        stored = places.across_reset(cell, results, is_cut)
        places.store_results(cell, params, row, step, unit, given, stored)
        if places.NEXT_H in results:
            places.store_output(cell, params, row, step, unit, results[places.NEXT_H], True)
        if is_last and not cell.backward:
            places.store_final(cell, params, row, unit, stored, step + 1 == row.length)
        return tuple(total + term for total, term in zip(totals, terms, strict=True))

    @unrolled
    def average(params: LayerParams, row: BatchRow, shared: Any, totals: Any) -> Any:
        shared, units = list(shared), ptx.to_real(form.real, width(params, row))
        sums = [] if is_last else _block_sums(form, threads, list(totals))
        for (place, _), total in zip(sweep.reductions, sums, strict=True):
            shared[place.number] = ptx.divide(total, units) if place in sweep.means else total
        return tuple(shared)

    @device
    def run(params: LayerParams, row: BatchRow, step: int, earlier: Any) -> Any:
        shared, totals, is_cut = derive(params, row, step, earlier)
        unit = ptx.block_index()[1] * threads + ptx.thread_index()
        while unit < width(params, row):
            totals = visit(params, row, step, unit, shared, totals, is_cut)
            unit += ptx.grid_size()[1] * threads
        return average(params, row, shared, totals)

    return run


def _then(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    @device
    def run_both(params: LayerParams, row: BatchRow, step: int, shared: Any) -> Any:
        return second(params, row, step, first(params, row, step, shared))

    return run_both


@device
def _barrier(params: LayerParams, row: BatchRow, step: int, shared: Any) -> Any:
    """Between phases, where a thread may read a number that another has stored. None is needed
    between steps, since each has its own gate row."""
    ptx.sync_threads()
    return shared


@functools.cache
def postgemm_kernel(cell: CellSpec, indices: range, threads: int) -> CudaKernel:
    """The postgemms of these phases, at one step. A cell that has no recurrent product is a *scan*
    instead, which takes `count` steps. With several phases, one block has all units of its row."""
    chains, every = [list[Any]() for _ in cell.programs], list[Sweep]()
    for index in indices:
        assigned = [cell.assignments(program, cell.phases[index]) for program in cell.programs]
        read = expr.places(value for assignments in assigned for _, value in assignments)
        sides = [place for place in read if places.is_callers(cell, place)]
        for chain, sweeps in zip(chains, map(sweeps_of, assigned), strict=True):
            chain += [_barrier] * bool(chain)
            chain += [_sweeper(cell, index, threads, sweep, sides) for sweep in sweeps]
            every += sweeps
    runs = [functools.reduce(_then, chain) for chain in chains]
    differ, run_first, run_second = len(runs) > 1, runs[0], runs[-1]
    n_shared = max((p.number + 1 for s in every for p, _ in s.shared + s.reductions), default=0)
    nothing_shared = unrolled(lambda: (cell.format.real(0),) * n_shared)
    shared_bytes = max(len(sweep.reductions) for sweep in every) * threads * cell.format.itemsize
    backward, is_scan = cell.backward, cell.is_scan

    @device
    def run_row(params: LayerParams, row: BatchRow, step: int) -> None:
        if differ and row.direction == 1:
            run_second(params, row, step, nothing_shared())
        else:
            run_first(params, row, step, nothing_shared())

    def run(start: int, count: int, params: LayerParams) -> None:
        rank, _, direction = ptx.block_index()
        row = find_row(params.batch, direction, rank)
        if is_scan:
            end = min(start + count, row.length)
            for step in range(start, end):
                run_row(params, row, start + end - 1 - step if backward else step)
        elif start < row.length:  # a loop of one step would take more registers
            run_row(params, row, start)

    run.__name__ = run.__qualname__ = "scan" if is_scan else "postgemm_by_rows"
    return kernel((cell, indices, threads), threads, shared_bytes, **param_lengths(cell))(run)

"""The cell executor: what follows a phase's GEMM in the same kernel, for one row and unit.

It comes in two halves. `read` loads what the equations need, and is called before the GEMM so that
the loads overlap it. `finish` takes the GEMM's accumulators, computes and stores. If the postgemm
runs `by_rows`, in a kernel of its own, `finish` only stores the sums. The layer's output is left to
`emit`, since no thread of the recurrence waits for it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.program import Place, Program
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import device, unrolled
from rnnprims.cuda.kernels.equations import evaluate
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.places import (
    NEXT_H,
    Mirror,
    across_reset,
    load,
    locate,
    store_final,
    store_output,
    store_results,
)
from rnnprims.cuda.kernels.rows import BatchRow, at_step, is_reset
from rnnprims.cuda.phases import CellPhase, CellSpec


class PostgemmFunctions(NamedTuple):
    """The device functions of a phase's postgemm, and the address of its GEMM's operand. `active`
    is false in threads that have no work. `held` has the values of the states that the phase
    computes, or is empty if `read` is to load them."""

    operand: Callable[..., int]  # (params, direction, step, rank)
    read: Callable[..., Any]  # (params, row, step, unit, active, held) -> inputs
    finish: Callable[..., Any]  # (params, row, step, unit, active, inputs, acc) -> held, output
    prefetch: Callable[..., None]  # (params, row, step, unit, active)
    read_states: Callable[..., Any]  # (params, row, step, unit, active) -> held
    emit: Callable[..., None]  # (params, row, step, unit, active, output)


def postgemm(cell: CellSpec, phase: CellPhase, mirror: Mirror | None = None) -> PostgemmFunctions:
    real, parts, stages = cell.format.real, cell.programs[0].parts, cell.programs[0].stages
    backward, carries_h, by_rows = cell.backward, phase.lag == 1, phase.by_rows
    stage = stages[phase.product]
    assert stage.target is not None
    # The places that the GEMM's accumulators are added to.
    if not backward:
        accumulated = [Place("gates", stage.target, slot) for slot in range(phase.slots)]
    else:
        h = Place("diff_next_state" if carries_h else "diff_state")
        accumulated = [h if stage.operand is None else Place("diff_gates", stage.operand)]
    adds = [p.stages[phase.product].adds_to_diff_operand for p in (cell.programs * 2)[:2]]
    assigned = [() if by_rows else cell.assignments(program, phase) for program in cell.programs]
    roots = [value for assignments in assigned for _, value in assignments]
    places = list(dict.fromkeys(accumulated + expr.places(roots)))
    is_last = phase.stage == len(stages) - 1
    next_states = [place for place, _ in assigned[0] if place.buffer == "next_state"]
    states = [place._replace(buffer="state") for place in next_states]

    def fetch(
        params: LayerParams, place: Place, row: BatchRow, step: int, unit: int, active: Any
    ) -> Any:
        alive = active & (step < row.length)
        if backward and place in accumulated:
            # Apart from the GEMM's result, an operand has a gradient only if something else reads
            # it. At a row's last step, h also has that of the final state.
            if not (carries_h or any(adds)):
                return real(0)
            alive &= ptx.select(row.direction == 0, *adds) | (carries_h and step + 1 == row.length)
        elif backward:
            alive &= step >= 0
        elif place in accumulated and cell.programs[0].starts_from_bias(stage):
            place = place._replace(buffer="bias")
        return load(cell, params, place, row, step, unit, alive)

    @unrolled
    def operand(params: LayerParams, direction: int, step: int, rank: int) -> int:
        if phase.operand is None:
            return at_step(params.h, direction, step, rank)
        ring = params.diff_gates if backward else params.gates
        return at_step(ring, direction, step + phase.lag, rank) + params.parts[phase.operand]

    @unrolled
    def read(
        params: LayerParams, row: BatchRow, step: int, unit: int, active: Any, held: Any
    ) -> Any:
        known = dict(zip(states, held, strict=False))
        values = tuple(
            known[place] if place in known else fetch(params, place, row, step, unit, active)
            for place in places
        )
        return values, is_reset(row, step + 1)

    @unrolled
    def read_states(params: LayerParams, row: BatchRow, step: int, unit: int, active: Any) -> Any:
        return tuple(fetch(params, place, row, step, unit, active) for place in states)

    @unrolled
    def prefetch(params: LayerParams, row: BatchRow, step: int, unit: int, active: Any) -> None:
        """Prefetches into L1 the inputs of this step that earlier kernels wrote."""
        step = ptx.small(step)
        alive = active & (step >= 0) & (step < row.length)
        for place in places:
            is_input = place.buffer == "gates" and parts[place.number].kind == "input"
            if is_input or (backward and place.buffer in ("gates", "state", "diff_output")):
                when = alive & (place.buffer != "diff_output" or params.output.address != 0)
                ptx.prefetch(locate(cell, params, place, row, step, unit, when), when)

    @unrolled
    def add_accumulators(row: BatchRow, step: int, values: Any, is_cut: Any, acc: Any) -> Any:
        if carries_h:  # a row's last step has no following one, so the GEMM's result is unused
            acc = [ptx.select(step + 1 < row.length, acc[0], real(0))]
        totals = *map(operator.add, values, acc), *values[len(acc) :]
        return tuple(across_reset(cell, dict(zip(places, totals, strict=True)), is_cut).values())

    @unrolled
    def store_sums(
        params: LayerParams, row: BatchRow, step: int, unit: int, totals: Any, when: Any
    ) -> None:
        for place, total in zip(accumulated, totals, strict=False):
            ptx.store(locate(cell, params, place, row, step, unit, True), total, when)

    def equations(program: Program) -> Callable[..., Any]:
        @unrolled
        def run(
            params: LayerParams, row: BatchRow, step: int, unit: int, totals: Any, is_cut: Any
        ) -> Any:
            """Returns the values of `next_states`, and the output."""
            if by_rows:
                return nothing()
            given = dict(zip(places, totals, strict=True))
            results = evaluate(cell.format, cell.assignments(program, phase), given)
            stored = store_results(cell, params, row, step, unit, given, results, is_cut, mirror)
            if not backward:  # later stages may read the pre-activations, and backward does
                store_sums(
                    params, row, step, unit, totals, params.training != 0 if is_last else True
                )
            return tuple(stored[place] for place in next_states), results.get(NEXT_H, real(0))

        return run

    @unrolled
    def store_states(params: LayerParams, row: BatchRow, unit: int, values: Any) -> None:
        store_final(cell, params, row, unit, dict(zip(next_states, values, strict=True)))

    @unrolled
    def emit(params: LayerParams, row: BatchRow, step: int, unit: int, active: Any, h: Any) -> None:
        if NEXT_H in next_states:
            store_output(cell, params, row, step, unit, h, active & (step < row.length))

    differ, has_final = len(cell.programs) > 1, bool(next_states)
    nothing = unrolled(lambda: ((real(0),) * len(next_states), real(0)))
    run_first, run_second = equations(cell.programs[0]), equations(cell.programs[-1])

    @device
    def finish(
        params: LayerParams, row: BatchRow, step: int, unit: int, active: Any, inputs: Any, acc: Any
    ) -> Any:
        results, (values, is_cut) = nothing(), inputs
        if active and step < row.length:
            totals = add_accumulators(row, step, values, is_cut, acc)
            # Backward, a last GEMM at step -1 gives the gradient of the initial h.
            if by_rows or (backward and step < 0):
                store_sums(params, row, step, unit, totals, True)
                return results
            if differ and row.direction == 1:
                results = run_second(params, row, step, unit, totals, is_cut)
            else:
                results = run_first(params, row, step, unit, totals, is_cut)
            if has_final and ptx.small(step + 1) == row.length:
                store_states(params, row, unit, results[0])
        return results

    return PostgemmFunctions(operand, read, finish, prefetch, read_states, emit)

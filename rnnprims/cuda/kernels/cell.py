"""The cell executor: a phase's postgemm for one row and unit, from the cell's equations.

It comes in two halves. `read` loads what the equations need, and is called before the GEMM so that
the loads overlap it. `finish` takes the GEMM's accumulators, computes and stores.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.program import Assignments, Place, Program
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import device, unrolled
from rnnprims.cuda.kernels.int8 import Scheme
from rnnprims.cuda.kernels.plain import PlainRef, address_of, bias_row, cell_names, load_bias
from rnnprims.cuda.kernels.rows import (
    Batch,
    BatchRow,
    RingRef,
    SequenceRef,
    at_step,
    at_time,
    time_of,
)
from rnnprims.cuda.phases import CellPhase, CellSpec


class LayerParams(NamedTuple):
    """The kernel parameters of one layer's recurrence. Offsets and strides are in bytes."""

    batch: Batch
    gates: RingRef
    h: RingRef
    c: RingRef  # all other states, `hidden_bytes` apart
    diff_gates: RingRef
    diff_h: RingRef
    diff_c: RingRef
    output: SequenceRef  # forward, the layer's output; backward, its gradient
    adds_output: int  # whether both directions add into one output, which starts as zeros
    attention: SequenceRef
    training: int
    scheme: Scheme
    hidden_bytes: int
    plain: PlainRef  # if it is read in place. Otherwise, the packed weights:
    weights: int  # of the first direction
    weights_stride: int  # to the second direction's bias and vectors
    matrices_stride: int
    bias: int  # offsets from `weights`
    vectors: int
    final: tuple[int, ...]  # forward: the caller's final states of the first direction
    state_bytes: tuple[int, ...]  # the size of a row of each
    parts: tuple[int, ...]  # offsets in the gate row
    scalars: tuple[int, ...]  # the bits of each, for one direction and then the other
    units: tuple[int, ...]  # this field and those below have one entry for each phase
    k_sizes: tuple[int, ...]
    matrices: tuple[int, ...]
    panel_bytes: tuple[int, ...]


def param_lengths(cell: CellSpec) -> dict[str, int]:
    by_phase = dict.fromkeys(("units", "k_sizes", "matrices", "panel_bytes"), len(cell.phases))
    states = dict.fromkeys(
        ("final", "state_bytes"), cell.programs[0].n_states * (not cell.backward)
    )
    states["addresses"] = 2 * len(cell_names(cell.programs[0])) * cell.in_place
    return by_phase | states | {"parts": len(cell.programs[0].parts), "scalars": 2 * cell.n_scalars}


def matrix_address(cell: CellSpec, index: int, params: LayerParams, direction: Any) -> Any:
    """That of a phase's weights."""
    if not cell.in_place:
        return params.weights + direction * params.matrices_stride + params.matrices[index]
    name, _ = _plain_slots(cell, index)[0]
    return address_of(params.plain, cell_names(cell.programs[0]), name, direction)


def weight_offset(
    cell: CellSpec, index: int, params: LayerParams, unit: Any, slot: int, k: Any
) -> Any:
    """Where a phase's matrix has byte `k` of the weights of a unit's slot."""
    form = cell.format
    if not cell.in_place:
        column = form.column(unit, cell.phases[index].slots, slot)
        return form.weights_at(params.panel_bytes[index], column, k)
    column = params.units[index] * _plain_slots(cell, index)[slot][1] + unit
    return column * params.k_sizes[index] * form.itemsize + k


def _plain_slots(cell: CellSpec, index: int) -> list[tuple[str, int]]:
    """The plain matrix and the gate of each of a phase's slots."""
    program = cell.programs[0]
    return program.weights_of(program.stages[cell.phases[index].product])


def _load_plain(
    cell: CellSpec, plain: PlainRef, place: Place, direction: Any, unit: Any, when: Any
) -> Any:
    """A bias or a vector that is read in place."""
    form, program, names = cell.format, cell.programs[0], cell_names(cell.programs[0])
    if place.buffer == "vector":
        name, row = program.vector_rows[place.number]
        offset = (plain.hidden_size * row + unit) * form.itemsize
        return ptx.load(form.real, address_of(plain, names, name, direction) + offset, when)
    if (row := bias_row(program.parts[place.number], place.slot)) < 0:
        return form.real(0)
    return load_bias(form, plain, names, direction, row, unit, when)


def column_scales(
    cell: CellSpec, index: int, params: LayerParams, row: BatchRow, unit: int, active: Any
) -> Any:
    """Loads the scales of a unit's columns in a phase's int8 weights."""
    form, slots = cell.format, cell.phases[index].slots
    matrix = matrix_address(cell, index, params, row.direction)
    columns = (form.column(unit, slots, slot) for slot in range(slots))
    return [
        form.load_scale(matrix, params.panel_bytes[index], column, active) for column in columns
    ]


# Given a place that was just computed, and the row, step and unit: its address in shared memory,
# or None if it has none.
Mirror = Callable[[Place, BatchRow, Any, Any], Any]


class PostgemmFunctions(NamedTuple):
    """The device functions of a phase's postgemm, and the address of its GEMM's operand. `active`
    is false in threads that have no work. `held` has the values of the states that the phase
    computes, or is empty if `read` is to load them."""

    operand: Callable[..., int]  # (params, direction, step, rank)
    read: Callable[..., Any]  # (params, row, step, unit, active, held) -> inputs
    finish: Callable[..., Any]  # (params, row, step, unit, active, inputs, acc) -> held
    prefetch: Callable[..., None]  # (params, row, step, unit, active)
    read_states: Callable[..., Any]  # (params, row, step, unit, active) -> held


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
}
# By item size: below this the sigmoid is set to 0, as above its negative it rounds to 1.
_SIGMOID_FLOOR = {4: -18, 8: -38}
_H, _DIFF_H, _DIFF_NEXT_H = (
    Place(name, 0) for name in ("next_state", "diff_state", "diff_next_state")
)


def _evaluate(
    cell: CellSpec, assignments: Assignments, inputs: Mapping[Place, Any]
) -> dict[Place, Any]:
    real, known = cell.format.real, {}  # type: Any, dict[expr.Expr, Any]
    for node in expr.walk(value for _, value in assignments):
        arguments = [known[argument] for argument in node.args]
        match node.op:
            case "load":
                value = inputs[node.payload]
            case "constant":
                value = real(node.payload)
            case "where":
                value = ptx.select(*arguments)
            case "div":
                value = ptx.divide(*arguments)
            case "sigmoid":
                saturated = arguments[0] < real(_SIGMOID_FLOOR[cell.format.itemsize])
                value = ptx.select(saturated, real(0), ptx.logistic(*arguments))
            case name if name in _OPERATORS:
                value = _OPERATORS[name](*arguments)
            case name:
                value = ptx.function(name, *arguments)
        known[node] = value
    return {place: known[value] for place, value in assignments}


def _weights(params: LayerParams, row: BatchRow) -> int:
    return params.weights + row.direction * params.weights_stride


def _address(
    cell: CellSpec,
    params: LayerParams,
    place: Place,
    row: BatchRow,
    step: int,
    unit: int,
    when: Any,
) -> int:
    """The address of a `Place`. The buffer "bias" is laid out like a gate row, and "output" is the
    layer's output."""
    form, buffer = cell.format, place.buffer
    if buffer in ("gates", "diff_gates", "attention", "bias"):
        offset = params.parts[place.number]
        if buffer != "attention":
            offset += form.column(unit, cell.programs[0].parts[place.number].slots, place.slot)
        if buffer == "bias":
            return _weights(params, row) + params.bias + offset
        ring = params.diff_gates if buffer == "diff_gates" else params.gates
        return at_step(ring, row.direction, step, row.rank) + offset
    offset = unit * form.itemsize
    if buffer == "vector":
        return _weights(params, row) + params.vectors + place.number * params.hidden_bytes + offset
    if buffer in ("output", "diff_output"):
        return at_time(params.output, row, time_of(row, step), when) + offset
    h, c = (params.diff_h, params.diff_c) if buffer.startswith("diff") else (params.h, params.c)
    step += "next" in buffer
    if place.number == 0:
        return at_step(h, row.direction, step, row.rank) + offset
    return (
        at_step(c, row.direction, step, row.rank)
        + (place.number - 1) * params.hidden_bytes
        + offset
    )


def postgemm(cell: CellSpec, phase: CellPhase, mirror: Mirror | None = None) -> PostgemmFunctions:
    real, parts, stages = cell.format.real, cell.programs[0].parts, cell.programs[0].stages
    backward, carries_h = cell.backward, phase.lag == 1
    stage = stages[phase.product]
    # The places that the GEMM's accumulators are added to.
    if not backward:
        accumulated = [Place("gates", stage.target, slot) for slot in range(phase.slots)]
    else:
        accumulated = [
            _DIFF_NEXT_H if stage.operand is None else Place("diff_gates", stage.operand)
        ]
    roots = [value for p in cell.programs for _, value in cell.assignments(p, phase)]
    places = list(dict.fromkeys(accumulated + expr.places(roots)))
    is_last = phase.stage == len(stages) - 1
    assigned = cell.assignments(cell.programs[0], phase)
    next_states = [place for place, _ in assigned if place.buffer == "next_state"]
    states = [place._replace(buffer="state") for place in next_states]

    def fetch(
        params: LayerParams, place: Place, row: BatchRow, step: int, unit: int, active: Any
    ) -> Any:
        alive = active & (step < row.length)
        if place.buffer == "scalar":
            ours, reverse = (
                params.scalars[place.number],
                params.scalars[cell.n_scalars + place.number],
            )
            return ptx.from_bits(real, ptx.select(row.direction == 0, ours, reverse))
        if place == _DIFF_NEXT_H:
            # Apart from the GEMM's result, h has a gradient only if the equations read h directly,
            # or at a row's last step, where it is that of the final state.
            first, second = (program.reads_h for program in (cell.programs * 2)[:2])
            alive &= ptx.select(row.direction == 0, first, second) | (step + 1 == row.length)
        elif backward and place in accumulated:
            return real(0)
        elif backward:
            alive &= step >= 0
        elif place.buffer == "attention":
            return ptx.load(real, at_time(params.attention, row, time_of(row, step), alive), alive)
        elif place in accumulated and parts[place.number].kind != "input":
            place = place._replace(buffer="bias")
        if cell.in_place and place.buffer in ("bias", "vector"):
            return _load_plain(cell, params.plain, place, row.direction, unit, alive)
        return ptx.load(real, _address(cell, params, place, row, step, unit, alive), alive)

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
        return tuple(
            known[place] if place in known else fetch(params, place, row, step, unit, active)
            for place in places
        )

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
                ptx.prefetch(_address(cell, params, place, row, step, unit, alive), alive)

    @unrolled
    def add_accumulators(row: BatchRow, step: int, inputs: Any, acc: Any) -> Any:
        if carries_h:  # a row's last step has no following one, so the GEMM's result is unused
            acc = [ptx.select(step + 1 < row.length, acc[0], real(0))]
        return (*map(operator.add, inputs, acc), *inputs[len(acc) :])

    def equations(program: Program) -> Callable[..., Any]:
        @unrolled
        def run(params: LayerParams, row: BatchRow, step: int, unit: int, inputs: Any) -> Any:
            """Returns the values of `next_states`."""

            def address(place: Place, when: Any = True) -> int:
                return _address(cell, params, place, row, step, unit, when)

            given = dict(zip(places, inputs, strict=True))
            results = _evaluate(cell, cell.assignments(program, phase), given)
            for place, value in results.items():
                if mirror and (shared := mirror(place, row, step, unit)) is not None:
                    ptx.store_shared(shared, value)
                ptx.store(address(place), value)
            if backward:
                return ()
            # Store the pre-activations: later stages may read them, and the backward pass does.
            for place in accumulated:
                ptx.store(address(place), given[place], params.training != 0 if is_last else True)
            for place in places:
                if place.buffer == "attention":
                    ptx.store(address(place), given[place], (params.training != 0) & (unit == 0))
            if is_last:
                wanted = params.output.address != 0
                output = address(Place("output"), wanted)
                ptx.store(output, results[_H], wanted & (params.adds_output == 0))
                ptx.atomic_add(output, results[_H], wanted & (params.adds_output != 0))
            return tuple(results[place] for place in next_states)

        return run

    @unrolled
    def store_final(params: LayerParams, row: BatchRow, unit: int, values: Any) -> None:
        index = ptx.fresh(row.direction) * params.batch.size + ptx.fresh(row.number)
        offset = ptx.fresh(unit) * cell.format.itemsize
        for place, value in zip(next_states, values, strict=True):
            start = params.final[place.number] + index * params.state_bytes[place.number]
            ptx.store(start + offset, value)

    @unrolled
    def store_initial_gradient(params: LayerParams, row: BatchRow, unit: int, inputs: Any) -> None:
        ptx.store(_address(cell, params, _DIFF_H, row, 0, unit, True), inputs[0])

    differ, has_final = len(cell.programs) > 1, bool(next_states)
    no_states = unrolled(lambda: (real(0),) * len(next_states))
    run_first, run_second = equations(cell.programs[0]), equations(cell.programs[-1])

    @device
    def finish(
        params: LayerParams, row: BatchRow, step: int, unit: int, active: Any, inputs: Any, acc: Any
    ) -> Any:
        held = no_states()
        if active and step < row.length:
            totals = add_accumulators(row, step, inputs, acc)
            if backward and step < 0:  # a last GEMM gives the gradient of the initial h
                store_initial_gradient(params, row, unit, totals)
                return held
            if differ and row.direction == 1:
                held = run_second(params, row, step, unit, totals)
            else:
                held = run_first(params, row, step, unit, totals)
            if has_final and ptx.small(step + 1) == row.length:
                store_final(params, row, unit, held)
        return held

    return PostgemmFunctions(operand, read, finish, prefetch, read_states)

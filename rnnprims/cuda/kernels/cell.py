"""The cell executor: a phase's elementwise work for one row and unit, from the cell's equations.

It comes in two halves. `read` loads what the equations need, and is called before the product so
that the loads arrive meanwhile. `finish` takes the product's sums, computes and stores.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.program import Assignments, Place, Program
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import device, unrolled
from rnnprims.cuda.kernels.int8 import Scheme
from rnnprims.cuda.kernels.rows import Batch, Ring, Row, Sequence, at_step, at_time, time_of
from rnnprims.cuda.phases import Cell, Phase

__all__: list[str] = []


class Job(NamedTuple):
    """One layer's recurrence. Offsets and strides are in bytes."""

    batch: Batch
    gates: Ring
    h: Ring
    c: Ring  # all other states, `hidden_bytes` apart
    diff_gates: Ring
    diff_h: Ring
    diff_c: Ring
    output: Sequence  # forward, where h goes too; backward, its gradient from above
    adds_output: int  # to zeros, since both directions go to the same place
    attention: Sequence
    training: int
    scheme: Scheme
    hidden_bytes: int
    weights: int  # of the first direction
    weights_stride: int  # to the other's bias and vectors
    matrices_stride: int
    bias: int  # offsets from `weights`
    vectors: int
    parts: tuple[int, ...]  # offsets in the gate row
    scalars: tuple[int, ...]  # the bits of each, for one direction and then the other
    units: tuple[int, ...]  # this and the rest for each phase
    depths: tuple[int, ...]
    matrices: tuple[int, ...]
    panel_bytes: tuple[int, ...]


def job_lengths(cell: Cell) -> dict[str, int]:
    by_phase = dict.fromkeys(("units", "depths", "matrices", "panel_bytes"), len(cell.phases))
    return by_phase | {"parts": len(cell.programs[0].parts), "scalars": 2 * cell.n_scalars}


def column_scales(cell: Cell, index: int, job: Job, row: Row, unit: int, mine: Any) -> Any:
    """Of a unit's slots in a phase's int8 weights."""
    form, slots = cell.format, cell.phases[index].slots
    matrix = job.weights + row.direction * job.matrices_stride + job.matrices[index]
    columns = (form.column(unit, slots, slot) for slot in range(slots))
    return [form.load_scale(matrix, job.panel_bytes[index], column, mine) for column in columns]


# Given a place that was just computed, and the row, step and unit: its address in shared memory,
# or None if it has none.
Mirror = Callable[[Place, Row, Any, Any], Any]


class Elementwise(NamedTuple):
    """The halves of a phase, and where its operand is. `mine` is false in threads without work."""

    operand: Callable[..., int]  # (job, direction, step, rank)
    read: Callable[..., Any]  # (job, row, step, unit, mine) -> inputs
    finish: Callable[..., None]  # (job, row, step, unit, mine, inputs, sums)
    prefetch: Callable[..., None]  # (job, row, step, unit, mine)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
}
_SIGMOID_FLOOR = {4: -18, 8: -38}  # by item size: zero from where its mirror image rounds to one
_H, _DIFF_H, _DIFF_NEXT_H = (
    Place(name, 0) for name in ("next_state", "diff_state", "diff_next_state")
)


def _evaluate(
    cell: Cell, assignments: Assignments, inputs: Mapping[Place, Any]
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


def _weights(job: Job, row: Row) -> int:
    return job.weights + row.direction * job.weights_stride


def _address(cell: Cell, job: Job, place: Place, row: Row, step: int, unit: int, when: Any) -> int:
    """Of a place, as `Place` describes them; "bias" is a gate row, and "output" the layer's."""
    form, buffer = cell.format, place.buffer
    if buffer in ("gates", "diff_gates", "attention", "bias"):
        offset = job.parts[place.number]
        if buffer != "attention":
            offset += form.column(unit, cell.programs[0].parts[place.number].slots, place.slot)
        if buffer == "bias":
            return _weights(job, row) + job.bias + offset
        ring = job.diff_gates if buffer == "diff_gates" else job.gates
        return at_step(ring, row.direction, step, row.rank) + offset
    offset = unit * form.itemsize
    if buffer == "vector":
        return _weights(job, row) + job.vectors + place.number * job.hidden_bytes + offset
    if buffer in ("output", "diff_output"):
        return at_time(job.output, row, time_of(row, step), when) + offset
    h, c = (job.diff_h, job.diff_c) if buffer.startswith("diff") else (job.h, job.c)
    step += "next" in buffer
    if place.number == 0:
        return at_step(h, row.direction, step, row.rank) + offset
    return (
        at_step(c, row.direction, step, row.rank) + (place.number - 1) * job.hidden_bytes + offset
    )


def elementwise(cell: Cell, phase: Phase, mirror: Mirror | None = None) -> Elementwise:
    real, parts, stages = cell.format.real, cell.programs[0].parts, cell.programs[0].stages
    backward, carries_h = cell.backward, phase.lag == 1
    stage = stages[phase.product]
    # The places that the product's sums add to.
    if not backward:
        summed = [Place("gates", stage.target, slot) for slot in range(phase.slots)]
    else:
        summed = [_DIFF_NEXT_H if stage.operand is None else Place("diff_gates", stage.operand)]
    roots = [value for p in cell.programs for _, value in cell.assignments(p, phase)]
    places = list(dict.fromkeys(summed + expr.places(roots)))
    is_last = phase.stage == len(stages) - 1

    def fetch(job: Job, place: Place, row: Row, step: int, unit: int, mine: Any) -> Any:
        alive = mine & (step < row.length)
        if place.buffer == "scalar":
            ours, reverse = job.scalars[place.number], job.scalars[cell.n_scalars + place.number]
            return ptx.from_bits(real, ptx.select(row.direction == 0, ours, reverse))
        if place == _DIFF_NEXT_H:
            # Beside the product: what the equations gave h directly, or the final state's.
            first, second = (program.reads_h for program in (cell.programs * 2)[:2])
            alive &= ptx.select(row.direction == 0, first, second) | (step + 1 == row.length)
        elif backward and place in summed:
            return real(0)
        elif backward:
            alive &= step >= 0
        elif place.buffer == "attention":
            return ptx.load(real, at_time(job.attention, row, time_of(row, step), alive), alive)
        elif place in summed and parts[place.number].kind != "input":
            place = place._replace(buffer="bias")
        return ptx.load(real, _address(cell, job, place, row, step, unit, alive), alive)

    @unrolled
    def operand(job: Job, direction: int, step: int, rank: int) -> int:
        if phase.operand is None:
            return at_step(job.h, direction, step, rank)
        ring = job.diff_gates if backward else job.gates
        return at_step(ring, direction, step + phase.lag, rank) + job.parts[phase.operand]

    @unrolled
    def read(job: Job, row: Row, step: int, unit: int, mine: Any) -> Any:
        return tuple(fetch(job, place, row, step, unit, mine) for place in places)

    @unrolled
    def prefetch(job: Job, row: Row, step: int, unit: int, mine: Any) -> None:
        """Asks for what another kernel left for this step, to have it in L1 by then."""
        alive = mine & (step >= 0) & (step < row.length)
        for place in places:
            is_input = place.buffer == "gates" and parts[place.number].kind == "input"
            if is_input or (backward and place.buffer in ("gates", "state", "diff_output")):
                ptx.prefetch(_address(cell, job, place, row, step, unit, alive), alive)

    @unrolled
    def add_sums(row: Row, step: int, inputs: Any, sums: Any) -> Any:
        if carries_h:  # a row's last step has no following one, and its sum means nothing
            sums = [ptx.select(step + 1 < row.length, sums[0], real(0))]
        return (*map(operator.add, inputs, sums), *inputs[len(sums) :])

    def equations(program: Program) -> Callable[..., None]:
        @unrolled
        def run(job: Job, row: Row, step: int, unit: int, inputs: Any) -> None:
            def address(place: Place, when: Any = True) -> int:
                return _address(cell, job, place, row, step, unit, when)

            given = dict(zip(places, inputs, strict=True))
            results = _evaluate(cell, cell.assignments(program, phase), given)
            for place, value in results.items():
                if mirror and (shared := mirror(place, row, step, unit)) is not None:
                    ptx.store_shared(shared, value)
                ptx.store(address(place), value)
            if backward:
                return
            # Later stages may read the sums, and backward does.
            for place in summed:
                ptx.store(address(place), given[place], job.training != 0 if is_last else True)
            for place in places:
                if place.buffer == "attention":
                    ptx.store(address(place), given[place], (job.training != 0) & (unit == 0))
            if is_last:
                wanted = job.output.address != 0
                output = address(Place("output"), wanted)
                ptx.store(output, results[_H], wanted & (job.adds_output == 0))
                ptx.atomic_add(output, results[_H], wanted & (job.adds_output != 0))

        return run

    @unrolled
    def store_initial_gradient(job: Job, row: Row, unit: int, inputs: Any) -> None:
        ptx.store(_address(cell, job, _DIFF_H, row, 0, unit, True), inputs[0])

    differ = len(cell.programs) > 1
    run_first, run_second = equations(cell.programs[0]), equations(cell.programs[-1])

    @device
    def finish(job: Job, row: Row, step: int, unit: int, mine: Any, inputs: Any, sums: Any) -> None:
        if mine and step < row.length:
            totals = add_sums(row, step, inputs, sums)
            if backward and step < 0:  # one more product follows the first step
                store_initial_gradient(job, row, unit, totals)
            elif differ and row.direction == 1:
                run_second(job, row, step, unit, totals)
            else:
                run_first(job, row, step, unit, totals)

    return Elementwise(operand, read, finish, prefetch)

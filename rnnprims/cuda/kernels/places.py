"""Loads and stores the `Place`s that a postgemm names, for one row and unit.

A reset takes effect at the end of the step before it: that step stores zeros as its next states,
and backward it takes zeros as their gradients. So no GEMM needs to know of resets.
"""

from collections.abc import Mapping
from typing import Any

from rnnprims.cells import dropout
from rnnprims.cells.program import DRAWS, Place, is_uniform
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.plain import bias_row, load_plain
from rnnprims.cuda.kernels.rows import BatchRow, at_own_step, at_step
from rnnprims.cuda.phases import CellSpec

NEXT_H = Place("next_state", 0)


def _weights(params: LayerParams, row: BatchRow) -> int:
    return params.weights + row.direction * params.weights_stride


def locate(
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
    if buffer in ("gates", "diff_gates", "side", "diff_side", "bias", *DRAWS):
        offset = params.parts[place.number]
        if buffer in DRAWS:
            offset += 8 * DRAWS.index(buffer)
        elif not is_uniform(place):
            offset += form.column(unit, cell.programs[0].parts[place.number].slots, place.slot)
        if buffer == "bias":
            return _weights(params, row) + params.bias + offset
        ring = params.diff_gates if buffer.startswith("diff") else params.gates
        return at_step(ring, row.direction, step, row.rank) + offset
    offset = unit * form.itemsize
    if buffer == "vector":
        return _weights(params, row) + params.vectors[place.number] + offset
    if buffer in ("output", "diff_output"):
        return at_own_step(params.output, row, step, when) + unit * form.data_bytes
    if buffer == "temporary":
        start = at_step(params.temporaries, row.direction, 0, row.rank)
        return start + params.temporaries.step_stride * place.number + offset
    h, c = (params.diff_h, params.diff_c) if buffer.startswith("diff") else (params.h, params.c)
    step += "next" in buffer
    if place.number == 0:
        return at_step(h, row.direction, step, row.rank) + offset
    offset += params.c_offsets[place.number - 1] if place.number > 1 else 0
    return at_step(c, row.direction, step, row.rank) + offset


def is_callers(cell: CellSpec, place: Place) -> bool:
    """Whether it is a side input's number, which a forward pass reads from the caller's array."""
    is_side = place.buffer == "side" and place.number in cell.programs[0].side_parts
    return is_side and not cell.backward


def load(
    cell: CellSpec, params: LayerParams, place: Place, row: BatchRow, step: int, unit: int,
    when: Any,
) -> Any:  # fmt: skip
    real = cell.format.real
    if place.buffer == "scalar":
        ours, reverse = params.scalars[place.number :: cell.n_scalars]
        return ptx.from_bits(real, ptx.select(row.direction == 0, ours, reverse))
    if is_callers(cell, place):
        start = params.side_inputs[cell.programs[0].side_parts.index(place.number)]
        return ptx.load(real, start + at_own_step(params.by_step, row, step, when), when)
    if cell.in_place and place.buffer in ("bias", "vector"):
        if place.buffer == "vector":
            name, gate, *_ = cell.programs[0].vector_rows[place.number]
        else:
            name, gate = "bias", bias_row(cell.programs[0].parts[place.number], place.slot)
        rows = params.plain, cell.in_place, name
        return load_plain(cell.format, *rows, row.direction, gate, unit, when)
    address = locate(cell, params, place, row, step, unit, when)
    if place.buffer in DRAWS:
        key = dropout.site_key(ptx.load_word(address, when), place.slot)
        return ptx.to_real(real, dropout.draw(key, unit))
    if place.buffer == "diff_output":  # zeros if there is none
        return cell.format.load_data(address, when & (params.output.address != 0))
    return ptx.load(real, address, when)


def across_reset(cell: CellSpec, values: Mapping[Place, Any], is_cut: Any) -> dict[Place, Any]:
    """With zeros for those that pass between this step and the next, if that one is reset."""
    zero, passing = cell.format.real(0), ("next_state", "diff_next_state")
    return {p: ptx.select(is_cut, zero, v) if p.buffer in passing else v for p, v in values.items()}


def store_results(
    cell: CellSpec, params: LayerParams, row: BatchRow, step: int, unit: int,
    given: Mapping[Place, Any], results: Mapping[Place, Any], when: Any = True,
) -> None:  # fmt: skip
    """Stores what a stage has computed from the `given` values."""

    def address(place: Place) -> int:
        return locate(cell, params, place, row, step, unit, when)

    for place, value in results.items():
        ptx.store(address(place), value, when)
    for place, value in given.items():
        if is_callers(cell, place):  # backward reads it from the gate row
            ptx.store(address(place), value, when & (params.training != 0) & (unit == 0))


def store_output(
    cell: CellSpec, params: LayerParams, row: BatchRow, step: int, unit: int, h: Any, when: Any
) -> None:
    wanted = when & (params.output.address != 0)
    output = locate(cell, params, Place("output"), row, step, unit, wanted)
    cell.format.store_data(output, h, wanted & (ptx.low(params.adds_output) == 0))
    if not cell.format.data_dtype:  # directions are summed only in reals
        ptx.atomic_add(output, h, wanted & (ptx.low(params.adds_output) != 0))


def store_final(
    cell: CellSpec, params: LayerParams, row: BatchRow, unit: int, values: Mapping[Place, Any],
    when: Any = True,
) -> None:  # fmt: skip
    """Stores the next states among `values` as the caller's final ones."""
    index, offset = (
        row.direction * params.batch.whole_size + row.number,
        unit * cell.format.data_bytes,
    )
    for place, value in values.items():
        if place.buffer == "next_state":
            start = params.final[place.number] + index * params.state_bytes[place.number]
            cell.format.store_data(start + offset, value, when)

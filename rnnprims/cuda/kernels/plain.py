"""Plain weights that a forward pass reads in place, where PyTorch keeps them.

A matrix is (gates * units, K), so each column of a product has its K side by side, as in a packed
matrix. Other weights are (rows, units).
"""

from typing import Any, NamedTuple

from rnnprims.cells.program import Origin, Part
from rnnprims.conf.layout import WeightsLayout, is_matrix
from rnnprims.conf.parameters import parameters_of
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.formats import NumberFormat


class PlainRef(NamedTuple):
    """One layer's weights."""

    hidden_size: int
    addresses: tuple[int, ...]  # the parameters of its first direction, and then of its last


class PlainRow(NamedTuple):
    """Where a cell's parameters have a gate of a weight. A pair of biases has two for some."""

    name: str
    gate: int  # of a matrix, only the first is listed
    array: int
    row: int


PlainRows = tuple[PlainRow, ...]


def plain_rows(layout: WeightsLayout, order: str) -> PlainRows:
    parameters, rows = parameters_of(layout, order), list[PlainRow]()
    for name, shape in layout.shapes[0]:
        for gate in range(1 if is_matrix(name, shape) else shape[0]):
            source = parameters.source(0, Origin(name, gate))
            row = source.start // (shape[-1] if source.gate_axis == source.unit_axis else 1)
            rows += [PlainRow(name, gate, array, row) for array in source.arrays]
    return tuple(rows)


def count_arrays(rows: PlainRows) -> int:
    return len({row.array for row in rows})


def address_of(plain: PlainRef, rows: PlainRows, name: str, direction: Any, twin: int = 0) -> Any:
    array = next(row.array for row in rows if row.name == name) + twin
    return ptx.select(direction == 0, *plain.addresses[array :: count_arrays(rows)])


def load_plain(
    form: NumberFormat, plain: PlainRef, rows: PlainRows, name: str, direction: Any, gate: Any,
    unit: Any, when: Any,
) -> Any:  # fmt: skip
    """A unit of the bias or of a vector. It is 0 for a gate that has none."""
    own, terms = [row for row in rows if row.name == name], []
    for twin in range(count_arrays(tuple(own))):
        row, start = -1, address_of(plain, rows, name, direction, twin)
        for each in own:
            if each.array == own[0].array + twin:
                row = ptx.select(gate == each.gate, each.row, row)
        if not isinstance(row, int) or row >= 0:
            offset = (plain.hidden_size * row + unit) * form.weight_bytes
            terms.append(form.load_plain(start + offset, when & (row >= 0)))
    return sum(terms[1:], terms[0]) if terms else form.real(0)


def bias_row(part: Part, slot: int) -> int:
    """The slot's row in the plain bias, or -1 if it has none."""
    return row if part.biases and (row := part.biases[slot]) is not None else -1


def gate_of_column(
    form: NumberFormat, parts: tuple[Part, ...], plain: PlainRef, column: Any
) -> Any:
    """The gate, the row of the bias and the unit of a column of the gate row, which starts with
    these parts. Both rows are -1 for padding."""
    blocks, line = (plain.hidden_size + form.block - 1) // form.block, ptx.low(column // form.block)
    gate, bias, unit = -1, -1, 0
    for part in parts:
        block = ptx.quotient(ptx.low(line), part.slots)
        own = block * form.block + column % form.block
        inside = (line >= 0) & (own < plain.hidden_size)
        unit = ptx.select(inside, own, unit)
        for slot in range(part.slots):
            is_it = inside & (line - block * part.slots == slot)
            gate = ptx.select(is_it, part.gates[slot], gate)
            bias = ptx.select(is_it, bias_row(part, slot), bias)
        line -= blocks * part.slots
    return gate, bias, unit

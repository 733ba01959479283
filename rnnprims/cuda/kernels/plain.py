"""Plain weights that a forward pass reads in place, where PyTorch keeps them.

A matrix is (gates * units, K), so each column of a product has its K side by side, as in a packed
matrix. Other weights are (rows, units).
"""

import math
from typing import Any, NamedTuple

from rnnprims.cells.program import Origin, Part, Program
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.parameters import parameters_of
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.formats import NumberFormat

TWIN = "twin of the bias"  # the second of a pair
LAYER_NAMES = "layer", "bias", TWIN  # all that the layer GEMM reads


class PlainRef(NamedTuple):
    """One layer's weights."""

    hidden_size: int
    addresses: tuple[int, ...]  # by name and then by direction; 0 for a weight that is absent


def cell_names(program: Program) -> tuple[str, ...]:
    """All that the recurrence reads."""
    vectors = dict.fromkeys(row.name for row in program.vector_rows)
    return "iter", "bias", TWIN, "projection", *vectors


def address_of(plain: PlainRef, names: tuple[str, ...], name: str, direction: Any) -> Any:
    index = 2 * names.index(name)
    return ptx.select(direction == 0, *plain.addresses[index : index + 2])


def bias_sources(layout: WeightsLayout, order: str) -> tuple[tuple[int, int], ...]:
    """For each row of the plain bias, the row of the "bias" and that of its `TWIN` whose sum it is;
    -1 for none."""
    parameters, rows = parameters_of(layout, order), []
    gates, units = dict(layout.shapes[0]).get("bias", (0, 0))
    for gate in range(gates):
        first, found = parameters.sources(0, Origin("bias"))[0].array, [-1, -1]
        for array, start, *_ in parameters.sources(0, Origin("bias", gate)):
            found[array - first] = start * math.prod(parameters.arrays[array].shape[1:]) // units
        rows.append((found[0], found[1]))
    return tuple(rows)


def load_bias(
    form: NumberFormat, plain: PlainRef, names: tuple[str, ...], sources: Any, direction: Any,
    gate: Any, unit: Any, when: Any,
) -> Any:  # fmt: skip
    terms = []
    for name, rows in zip(("bias", TWIN), zip(*sources, strict=True), strict=False):
        row, start = -1, address_of(plain, names, name, direction)
        for index, own in enumerate(rows):
            row = ptx.select(gate == index, own, row) if own >= 0 else row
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

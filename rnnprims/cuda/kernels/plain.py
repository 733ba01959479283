"""Plain weights that a forward pass reads in place, where PyTorch keeps them.

A matrix is (gates * units, K), so each column of a product has its K side by side, as in a packed
matrix. Other weights are (rows, units).
"""

from typing import Any, NamedTuple

from rnnprims.cells.program import Part, Program
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import unrolled
from rnnprims.cuda.kernels.formats import NumberFormat

TWIN = "twin of the bias"
LAYER_NAMES = "layer", "bias", TWIN  # all that the layer GEMM reads


class BiasPair(NamedTuple):
    """How a bias follows from an array and its *twin*, as in torch.nn. Each has `gates` rows. The
    first `summed` of the two are added, and the twin's other rows come after the array's."""

    gates: int = 0
    summed: int = 0


class PlainRef(NamedTuple):
    """One layer's weights."""

    pair: BiasPair
    hidden_size: int
    addresses: tuple[int, ...]  # by name and then by direction; 0 for a weight that is absent


def cell_names(program: Program) -> tuple[str, ...]:
    """All that the recurrence reads."""
    return "iter", "bias", TWIN, "projection", *dict.fromkeys(n for n, _ in program.vector_rows)


def address_of(plain: PlainRef, names: tuple[str, ...], name: str, direction: Any) -> Any:
    index = 2 * names.index(name)
    return ptx.select(direction == 0, *plain.addresses[index : index + 2])


@unrolled
def bias_rows(pair: BiasPair, twin: int, gate: int) -> Any:
    """Whether a row of the bias takes that of the array, whether it takes one of the twin, and
    which. The address of the twin is 0 if there is none."""
    is_extra = gate >= pair.gates
    return (
        (twin == 0) | (gate < pair.gates),
        (twin != 0) & (is_extra | (gate < pair.summed)),
        ptx.select(is_extra, pair.summed - pair.gates + gate, gate),
    )


def load_bias(
    form: NumberFormat, plain: PlainRef, names: tuple[str, ...], direction: Any, gate: Any,
    unit: Any, when: Any,
) -> Any:  # fmt: skip
    array, twin = (address_of(plain, names, name, direction) for name in ("bias", TWIN))
    in_array, in_twin, twin_gate = bias_rows(plain.pair, twin, gate)
    first, second = (
        form.load_plain(start + (plain.hidden_size * row + unit) * form.weight_bytes, when & used)
        for start, row, used in ((array, gate, in_array & (array != 0)), (twin, twin_gate, in_twin))
    )
    return first + second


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

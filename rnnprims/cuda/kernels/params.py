"""What a recurrent kernel is given, and where it finds a phase's weights."""

from typing import Any, NamedTuple

from rnnprims.cuda.kernels.int8 import Scheme
from rnnprims.cuda.kernels.plain import PlainRef, address_of, count_arrays
from rnnprims.cuda.kernels.rows import Batch, BatchRow, RingRef, SequenceRef
from rnnprims.cuda.phases import CellSpec


class LayerParams(NamedTuple):
    """The kernel parameters of one layer's recurrence. Offsets and strides are in bytes."""

    batch: Batch
    gates: RingRef
    h: RingRef
    c: RingRef  # all other states
    diff_gates: RingRef
    diff_h: RingRef
    diff_c: RingRef
    temporaries: RingRef  # of a postgemm that takes means, with a slot for each
    output: SequenceRef  # forward, the layer's output; backward, its gradient
    adds_output: int  # whether both directions add into one output, which starts as zeros
    by_step: SequenceRef  # the layout of a side input, at the address 0
    training: int
    scheme: Scheme
    head: int  # the units of a head, if there are several
    plain: PlainRef  # if it is read in place. Otherwise, the packed weights:
    weights: int  # of the first direction
    weights_stride: int  # to the second direction's bias and vectors
    matrices_stride: int
    bias: int  # offsets from `weights`
    vectors: tuple[int, ...]
    c_offsets: tuple[int, ...]  # of each state but h, in a row of `c`
    final: tuple[int, ...]  # forward: the caller's final states of the first direction
    state_bytes: tuple[int, ...]  # the stride of each one's rows
    side_inputs: tuple[int, ...]  # forward: the address of each
    parts: tuple[int, ...]  # offsets in the gate row
    scalars: tuple[int, ...]  # the bits of each, for one direction and then the other
    widths: tuple[int, ...]  # the units of each phase's postgemm, likewise
    units: tuple[int, ...]  # of its GEMM. This and those below have one entry for each phase
    k_sizes: tuple[int, ...]  # the width of the operand, even if a head multiplies only a part
    matrices: tuple[int, ...]
    panel_bytes: tuple[int, ...]


def param_lengths(cell: CellSpec) -> dict[str, int]:
    program, forward, n_phases = cell.programs[0], not cell.backward, len(cell.phases)
    n_states = len(program.interface.states) if program.interface else program.n_states
    return dict.fromkeys(("units", "k_sizes", "matrices", "panel_bytes"), n_phases) | {
        "addresses": 2 * count_arrays(cell.in_place), "vectors": program.n_vectors,
        "c_offsets": n_states - 1, "final": n_states * forward, "state_bytes": n_states * forward,
        "side_inputs": len(program.side_inputs) * forward, "parts": len(program.parts),
        "scalars": 2 * cell.n_scalars, "widths": 2 * n_phases,
    }  # fmt: skip


def matrix_address(cell: CellSpec, index: int, params: LayerParams, direction: Any) -> Any:
    """That of a phase's weights."""
    if not cell.in_place:
        return params.weights + direction * params.matrices_stride + params.matrices[index]
    name, _ = _plain_slots(cell, index)[0]
    return address_of(params.plain, cell.in_place, name, direction)


def weight_offset(
    cell: CellSpec, index: int, params: LayerParams, unit: Any, slot: int, k: Any
) -> Any:
    """Where a phase's matrix has byte `k` of the weights of a unit's slot."""
    form = cell.format
    if not cell.in_place:
        column = form.column(unit, cell.phases[index].slots, slot)
        return form.weights_at(params.panel_bytes[index], column, k)
    column = params.units[index] * _plain_slots(cell, index)[slot][1] + unit
    return column * params.k_sizes[index] * form.weight_bytes + k


def _plain_slots(cell: CellSpec, index: int) -> list[tuple[str, int]]:
    """The plain matrix and the gate of each of a phase's slots."""
    program = cell.programs[0]
    return [o[:2] for o in program.weights_of(program.stages[cell.phases[index].product])]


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

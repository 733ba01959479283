"""*Small* cells, whose whole recurrence is one function with the widths compiled in.

Their steps are so short that calls, loops of unknown length and padded lanes would take most of the
time. The function reads the same packed weights and gives the same bits as the cell executor.
"""

from typing import NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.program import Program
from rnnprims.conf.blocking import ROWS_PER_VECTOR_SUM
from rnnprims.conf.layout import PackedMatrix, PartLayout
from rnnprims.conf.rnn import RnnConf, frame_offsets

TILE_ROWS = ROWS_PER_VECTOR_SUM  # the most that advance together
_MOST_BYTES = 56 << 10  # of the recurrent weights
_MOST_WORK = 3000  # operations on lines, in the function's text. They set its compile time
_FUNCTION_WORK = 4  # of an activation, for each byte of an element
_STAGE_WORK = 20  # of a product
_NEVER = 2**62


class SmallCell(NamedTuple):
    """All that the function has compiled in. The input's width is not among it."""

    program: Program
    dtype: str
    backward: bool
    parts: tuple[PartLayout, ...]
    targets: tuple[PartLayout, ...]  # each stage's units
    matrices: tuple[PackedMatrix, ...]  # each stage's, with offsets from the first
    h_size: int
    offsets: tuple[int, ...]  # these two are as in a `Frame`
    strides: tuple[tuple[str, int], ...]


def is_small(conf: RnnConf) -> bool:
    layout, program = conf.weights_layout, conf.weights_layout.program
    matrices = layout.cells[0].stages
    if program.heads > 1 or layout.is_in_place or conf.desc.weights_dtype or layout.rounds:
        return False
    work = 0
    for stage in program.stages:
        nodes = expr.walk(value for _, value in (stage.forward if conf.is_fwd else stage.backward))
        size = sum(_FUNCTION_WORK * layout.itemsize if n.op in expr.FUNCTIONS else 1 for n in nodes)
        # A single row has all blocks spelt out, and the tiles about three more.
        work += (size + _STAGE_WORK) * (layout.units_of(stage).blocks + 3)
    return work <= _MOST_WORK and sum(matrix.size for matrix in matrices) <= _MOST_BYTES


def small_cell(conf: RnnConf, direction: int) -> SmallCell:
    layout, program, regions = conf.weights_layout, conf.programs[direction], conf.regions
    matrices = layout.cells[0].stages if conf.is_fwd else layout.cells[0].stages_t
    names = {
        "gates": "ws_gates", "h": "ws_states", "c": "ws_c_states", "temporaries": "temporaries",
        "diff_gates": "diff_gates", "diff": "ws_diff_states", "diff_vectors": "diff_vectors",
    }  # fmt: skip
    return SmallCell(
        program=program,
        dtype=layout.dtype,
        backward=not conf.is_fwd,
        parts=layout.parts,
        targets=tuple(map(layout.units_of, program.stages)),
        matrices=tuple(m._replace(offset=m.offset - matrices[0].offset) for m in matrices),
        h_size=conf.sic,
        offsets=frame_offsets(conf),
        strides=tuple((name, regions[region].row_bytes) for name, region in names.items()),
    )


def rows_to_fuse(conf: RnnConf, layer: PackedMatrix | None) -> int:
    """From so many rows on, the function multiplies x too, and no layer GEMM runs. A single row
    reads every weight for one product, so those must stay in L1. A tile can wait for L2."""
    if layer is None or layer.dtype != conf.desc.dtype:
        return _NEVER
    recurrent = sum(matrix.size for matrix in conf.weights_layout.cells[0].stages)
    is_narrow = layer.k < conf.weights_layout.block  # so a GEMM of its own would not pay
    if is_narrow or layer.size + recurrent <= conf.target.l1_bytes:
        return 1
    return TILE_ROWS if layer.size <= 2 * conf.target.l1_bytes else _NEVER

"""How GEMMs are cut to fit a machine: a CPU's caches, or a GPU's blocks of threads."""

import math
from typing import NamedTuple

from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.extents import Limits
from rnnprims.conf.layout import BY_ROWS, PackedMatrix, WeightsLayout, ceil_div, round_up
from rnnprims.conf.target import AMX_LINES, LINE, Target

# On a CPU, a thread computes the gradients of the weights and the input in tiles of its own.
GRADIENT_KC = 255  # packed rows at a time. Panels of an odd number of lines use all cache sets
GRADIENT_NC = 16  # the most panels in a tile
GRADIENT_LINES = 256  # the most lines of gate gradients in a tile of a weight's gradient
INPUT_GRADIENT_MC = 96  # the most rows in a tile of the input's gradient
# A thread's scratch starts with B, the packed source. Then come A, which is a line of gate
# gradients from each row if they must be rounded, and C.
GRADIENT_PANEL_BYTES = GRADIENT_KC * LINE
GRADIENT_A = GRADIENT_NC * GRADIENT_PANEL_BYTES
GRADIENT_ROW_BYTES = round_up(2 * GRADIENT_KC, LINE)  # of that A, if it is transposed for AMX
GRADIENT_C = GRADIENT_A + GRADIENT_PANEL_BYTES
GRADIENT_C_LINE = GRADIENT_NC * LINE * LINE // 4  # the result for one line of gate gradients
# Beyond so many blocks of KC rows, they are summed in groups, to keep the rounding error small.
GRADIENT_GROUP = 32
# So many rows of a step add to one sum of the vectors' gradients, which keeps the sums in L2.
ROWS_PER_VECTOR_SUM = 4

# Reading weights in place is slower than reading panels. After so many reads, packing would pay.
_READS_PER_PACKING = 8
# By columns, a tile is one vector wide and transposes what it reads. So it pays to be tall.
BY_COLUMNS_MR = 8

ACROSS = 8  # on a GPU, threads along the columns of a tile
_ROWS_PER_SPLIT, _MOST_SPLITS = 64, 64


def limits(
    desc: RnnDesc, layout: WeightsLayout, target: Target, gate_row_bytes: int, converts: bool
) -> Limits:
    """A thread's C holds the result for one line of gate gradients, or for all lines of a tile if
    blocks are summed in groups. The input's gradient uses the same room for its rows of gate
    gradients, if it `converts` them, with a line of padding each."""
    lines = min(max(part.blocks * part.part.slots for part in layout.parts), GRADIENT_LINES)
    rounded = INPUT_GRADIENT_MC * (converts * 2 * layout.input_columns + LINE)
    rows = chunk_rows(desc, layout, target, gate_row_bytes)
    return Limits(
        chunk_rows=rows,
        most_ring_slots=2 if layout.engine == "cuda" else rows,
        tile_bytes=GRADIENT_C + max(GRADIENT_C_LINE, rounded),
        long_tile_bytes=GRADIENT_C + max(lines * GRADIENT_C_LINE, rounded),
        most_short_rows=GRADIENT_GROUP * GRADIENT_KC,
    )


def chunk_rows(desc: RnnDesc, layout: WeightsLayout, target: Target, gate_row_bytes: int) -> int:
    """The most rows of a layer GEMM. More spread the cost of fetching the layer's weights, but
    their pre-activations wait in cache for their step."""
    if layout.engine == "cuda":  # they may fill half of L2
        step = desc.num_directions * sum(part.columns for part in layout.parts) * layout.itemsize
        return 2**62 if layout.training else target.l2_bytes // 2 // step
    # They must not push out recurrent weights that would otherwise stay.
    room = target.l2_bytes - sum(matrix.size for matrix in layout.cells[0].stages)
    return min(max(room // 4 // gate_row_bytes, 48), 96) if room > 0 else 96


def reads_in_place(mr: int, steps: int, batch: int) -> bool:
    """Whether a call reads its weights so few times that packing them would not pay."""
    return steps * -(-batch // mr) <= _READS_PER_PACKING  # compiled code calls this too


def kc(target: Target, matrix: PackedMatrix) -> int:
    """KC: a block of K so short that a tile's NR panels fill about an eighth of L2. That leaves
    room for A and for the next panels. K is not cut for an integer kernel, which scales its sums
    when it ends, nor for weights that are read in place. A block holds whole AMX tiles of pairs, so
    that a sum has the same bits whether K is cut or not."""
    k = max(matrix.k, 1)
    if matrix.header or matrix.in_place:
        return k
    blocks = ceil_div(k * matrix.row_bytes * target.tiles[-1], target.l2_bytes // 8)
    return round_up(ceil_div(k, blocks), 2 * AMX_LINES)


def mc(target: Target, row_bytes: int) -> int:
    """MC: the rows of A that stay in L2 while all panels pass them."""
    return max(target.l2_bytes // 2 // max(row_bytes, 1), 48)


def nc(target: Target, matrix: PackedMatrix) -> int:
    """NC: the panels that stay in L1 while all rows pass them."""
    if matrix.in_place == BY_ROWS:  # these kernels keep C in L1, and stream long rows of B
        return target.l1_bytes // 2 // LINE // 4
    return target.l1_bytes // 2 // max(matrix.panel_bytes, LINE)


def rows_on_amx(target: Target, matrix: PackedMatrix, has_pairs: bool) -> range:
    """The heights of the tiles that AMX computes. It sums bfloat16 in an order of its own, so it
    takes all rows or none. Sums of int8 are exact, and vectors are faster on a few rows, or on a K
    that does not fill a tile."""
    is_bfloat16 = has_pairs and matrix.dtype == "bfloat16"
    if target.has_amx and (is_bfloat16 or (matrix.dtype == "int8" and matrix.k >= 4 * AMX_LINES)):
        return range(1 if is_bfloat16 else 5, 2 * AMX_LINES + 1)
    return range(0)


def amx_panels(target: Target, matrix: PackedMatrix) -> int:
    """The panels for one call of an AMX kernel, which must first configure its registers. They
    stay in L2 while all rows pass them."""
    block = min(matrix.panel_bytes, kc(target, matrix) * matrix.row_bytes) if matrix.k else LINE
    return round_up(target.l2_bytes // 4 // block or 1, 4)


def fused_blocks(target: Target, block_bytes: int) -> int:
    """Blocks of units at a time, in a step that does its own layer GEMM."""
    return round_up(target.l1_bytes // block_bytes or 1, target.tiles[0])


class GemmTile(NamedTuple):
    """A GPU block's tile of the result. Each thread computes `each` rows by `each` columns."""

    threads: int
    each: int

    @property
    def rows(self) -> int:
        return self.threads // ACROSS * self.each

    @property
    def columns(self) -> int:
        return ACROSS * self.each

    def grid(self, rows: int, columns: int, z: int = 1) -> tuple[int, int, int]:
        return ceil_div(rows, self.rows), ceil_div(columns, self.columns), z


# Large tiles need half the loads for each product, but must still occupy every SM.
SMALL, LARGE = GemmTile(64, 4), GemmTile(128, 8)


def layer_tile(target: Target, rows: int, columns: int, count: int) -> GemmTile:
    """For `count` GEMMs of this M and N at once."""
    blocks = math.prod(LARGE.grid(rows, columns, count))
    return LARGE if blocks >= target.cores and rows >= LARGE.rows else SMALL


def weight_gradient_tile(
    desc: RnnDesc, target: Target, layout: WeightsLayout
) -> tuple[GemmTile, int]:
    """The tile, and the split-K factor: K is all the rows of a call."""
    most = min(max(desc.steps * desc.batch // _ROWS_PER_SPLIT, 1), _MOST_SPLITS)
    sizes, cell = (layout.input_columns, desc.state_size, desc.num_directions), layout.cells[0]
    if layout.program.interface:
        largest = max(filter(None, (cell.layer, *cell.stages)), key=lambda matrix: matrix.size)
        sizes = largest.panels * layout.block or 1, largest.k or 1, desc.num_directions
    tile = LARGE if most * math.prod(LARGE.grid(*sizes)) >= 2 * target.cores else SMALL
    warps = math.prod(tile.grid(*sizes)) * tile.threads // 32
    return tile, min(most, ceil_div(8 * target.cores, warps))

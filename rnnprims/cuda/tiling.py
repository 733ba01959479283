"""How a recurrence is spread over lanes, blocks and on-chip memory. Pure arithmetic.

Of the persistent tilings that fit, the one with the fewest estimated clocks per step is chosen. The
estimates come from the published throughput and latency of Ampere and Hopper; none was tuned on
hardware.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rnnprims.conf.blocking import LARGE, SMALL, GemmTile
from rnnprims.conf.layout import ceil_div
from rnnprims.conf.target import LINE, Target
from rnnprims.cuda.codegen.ptx import VECTOR, WARP
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.lanes import Lanes
from rnnprims.cuda.kernels.warps import QUAD, Warps
from rnnprims.cuda.phases import CellSpec, GemmSize

# For tiling, a batch size is rounded up to one of these, so that few kernels serve all sizes.
BATCH_CLASSES = (1, 4, 32, 256)

_STEP_ROWS = 8  # the most in a tile of the per-step kernel, unless that is a GEMM
_BLOCK_SIZES = (32, 64, 128, 192, 256, 384, 512)
_SCHEDULERS, _REGISTERS_PER_SCHEDULER, _MOST_REGISTERS = 4, 16 << 10, 255
# Registers that a thread needs for addresses and equations, in 32-bit words.
_WORKING_REGISTERS = {4: 100, 8: 136}
_EXTRA_REGISTERS = 16  # for each further phase, narrow factors, and a grid's loops over tiles
_MOST_UNROLLED_PRODUCTS = 2048  # per thread; bounds the code size and the compile time
# In clocks.
_EQUATIONS, _LATENCY, _SHUFFLE_LATENCY, _FMA_LATENCY, _TEAM_BARRIER = 200, 300, 30, 4, 2000
_QUANTIZATION = 44  # of the 16 values that one vector of int8 weights multiplies
_MMA, _MMA_LATENCY, _BLOCK_BARRIER, _LAUNCH = 8, 33, 40, 6000
_L2_BYTES_PER_CLOCK = 32


@dataclass(frozen=True, kw_only=True)
class CudaTarget(Target):
    """A GPU. Its `name` is the architecture, such as sm_90, and its `cores` are the SMs."""

    device_name: str
    shared_bytes: int  # the most that one block may have
    memory_bytes: int
    cooperative: bool  # whether it can promise that all blocks of a launch are resident


class StepTiling(NamedTuple):
    rows: int
    lanes: int
    threads: int = 128

    @property
    def units(self) -> int:
        """The hidden units that one block computes."""
        return self.threads // self.lanes


class PhaseTiling(NamedTuple):
    """How one phase's GEMM is divided among the blocks of a team and their lanes."""

    lanes: Lanes | Warps
    units: int  # of the whole phase
    k: int
    block_units: int
    vectors: int  # of weights along K, for each lane
    ratio: int  # how many vectors of the operand one of those multiplies

    @property
    def weight_vectors(self) -> int:
        return self.vectors * self.lanes.units * self.lanes.slots

    @property
    def used_bytes(self) -> int:
        """The size of one row of the operand in shared memory."""
        return self.vectors * self.ratio * self.lanes.size * VECTOR

    @property
    def row_bytes(self) -> int:
        """The stride of those rows. Two quads read a line of two rows at once, from other banks."""
        return self.used_bytes | LINE if isinstance(self.lanes, Warps) else self.used_bytes

    def place(self, byte: Any) -> Any:
        """Where a byte of the operand lies in its row in shared memory. One vector of narrow
        weights multiplies several vectors of the operand. Those are interleaved across the lanes,
        so that neighbouring lanes still read neighbouring vectors."""
        if self.ratio == 1:
            return byte
        lanes, group, part = (
            self.lanes.size,
            byte // (self.ratio * VECTOR),
            byte // VECTOR % self.ratio,
        )
        return (
            (group // lanes * self.ratio + part) * lanes + group % lanes
        ) * VECTOR + byte % VECTOR


class PersistentTiling(NamedTuple):
    """Shared memory holds the operands, any partial sums, and the weights not in registers."""

    threads: int
    blocks: int  # in a team
    rows: int  # in a tile
    phases: tuple[PhaseTiling, ...]
    register_vectors: int
    staged_tiles: int  # on a grid: how many tiles of the operand are fetched together

    @property
    def products(self) -> str:
        """The dtype of the factors, if it uses the tensor cores."""
        lanes = self.phases[0].lanes
        return lanes.dtype if isinstance(lanes, Warps) else ""

    @property
    def weights_offset(self) -> int:
        return self.operand_bytes + max(phase.lanes.partial_bytes for phase in self.phases)

    @property
    def operand_bytes(self) -> int:
        row_bytes = [phase.row_bytes for phase in self.phases]
        return self.rows * (self.staged_tiles * max(row_bytes) or 2 * sum(row_bytes))

    @property
    def spilled_vectors(self) -> int:
        return sum(phase.weight_vectors for phase in self.phases) - self.register_vectors

    @property
    def shared_bytes(self) -> int:
        return self.weights_offset + self.spilled_vectors * self.threads * VECTOR

    def groups(self, target: CudaTarget, directions: int, batch: int) -> int:
        """The number of teams for each direction. A grid has at most one block for each SM."""
        tiles = ceil_div(batch, self.rows)
        return min(tiles, target.cores // (directions * self.blocks)) if self.blocks > 1 else tiles


def batch_class(batch: int) -> int:
    return next((size for size in BATCH_CLASSES if size >= batch), BATCH_CLASSES[-1])


def step_tiling(sizes: tuple[GemmSize, ...], batch: int) -> StepTiling:
    is_long_k = max(size.k for size in sizes) >= 256
    return StepTiling(min(batch_class(batch), _STEP_ROWS), WARP if is_long_k else 8)


def step_gemm_tile(
    cell: CellSpec, sizes: tuple[GemmSize, ...], target: CudaTarget, directions: int, batch: int
) -> GemmTile | None:
    """The tile of a per-step GEMM on the tensor cores, if the cell and the batch suit one."""
    slots = max(phase.slots for phase in cell.phases)
    if cell.programs[0].heads > 1 or batch <= _STEP_ROWS:
        return None
    return min(
        (tile for tile in (SMALL, LARGE) if 0 < slots <= tile.columns),
        key=lambda tile: _step_gemm_clocks(tile, cell, sizes, target, directions, batch),
        default=None,
    )


def is_faster(
    tile: GemmTile, than: PersistentTiling, cell: CellSpec, sizes: tuple[GemmSize, ...],
    target: CudaTarget, directions: int, batch: int,
) -> bool:  # fmt: skip
    """Whether a per-step GEMM beats a persistent kernel. Each block of the latter fetches every row
    of its team, which at a large batch is more than the weights that it saves."""
    clocks = _step_gemm_clocks(tile, cell, sizes, target, directions, batch)
    return clocks < _step_clocks(cell.format, than, target, directions, batch)


def _step_gemm_clocks(
    tile: GemmTile, cell: CellSpec, sizes: tuple[GemmSize, ...], target: CudaTarget,
    directions: int, batch: int,
) -> float:  # fmt: skip
    """A line of K takes as long as L2 or the tensor cores need, or a part of L2's latency."""
    total, form = 0.0, cell.format
    for phase, size in zip(cell.phases, sizes, strict=True):
        units = tile.columns // max(phase.slots, 1)
        blocks = ceil_div(batch, tile.rows) * ceil_div(size.units, units) * directions
        line_bytes = (min(tile.rows, batch) + tile.columns / form.ratio) * LINE
        busy = max(line_bytes / _L2_BYTES_PER_CLOCK, tile.rows * tile.columns * _MMA / 256)
        line = max(ceil_div(blocks, target.cores) * busy, _LATENCY / 2)
        turns = ceil_div(min(tile.rows, batch) * units, tile.threads)
        total += _LAUNCH + ceil_div(size.k, form.block) * line + turns * (_LATENCY + _EQUATIONS)
    return total


def row_threads(units: int) -> int:
    """The block size of a postgemm that runs by rows."""
    return next((threads for threads in (WARP, 128) if threads >= units), 256)


@functools.lru_cache(256)
def persistent_tiling(
    cell: CellSpec,
    sizes: tuple[GemmSize, ...],
    target: CudaTarget,
    directions: int,
    batch: int,
    families: tuple[str, ...],
    products: str = "",
) -> PersistentTiling | None:
    """The best among `families`, "block" and "grid"; None if the weights do not fit on chip. It
    may use the tensor cores if it is given the dtype of their `products`."""
    widest, most_blocks = max(size.units for size in sizes), target.cores // directions
    teams = [1] * ("block" in families)
    if "grid" in families and target.cooperative:
        counts = {max(2, ceil_div(widest, 1 << level)) for level in range(10)}
        teams += sorted(count for count in counts | {most_blocks} if 2 <= count <= most_blocks)
    tiles = [(rows, "") for rows in (1, 2, 4, 8)] + [(8, products), (16, products)] * bool(products)
    tilings = (
        _fit(cell, sizes, target, directions, batch, threads, blocks, rows, dtype)
        for blocks in teams
        for rows, dtype in tiles
        for threads in _BLOCK_SIZES
        if rows <= batch
    )
    return min(
        filter(None, tilings),
        key=lambda tiling: _step_clocks(cell.format, tiling, target, directions, batch),
        default=None,
    )


def _phase_tilings(
    form: NumberFormat, size: GemmSize, slots: int, threads: int, blocks: int, rows: int,
    products: str,
) -> Iterator[PhaseTiling]:  # fmt: skip
    block_units, warps = ceil_div(size.units, blocks), threads // WARP
    choices: list[Lanes | Warps] = []
    if products:
        ratio = 1 if products == "tf32" else 2
        for count in (QUAD * splits for splits in range(1, warps + 1) if warps % splits == 0):
            units = ceil_div(block_units, threads // count)
            choices.append(Warps(count, rows, units, slots, threads, products))
    else:
        ratio = form.ratio
        for count in (1, 2, 4, 8, 16, 32):
            units = 1 << (ceil_div(block_units, threads // count) - 1).bit_length()
            choices.append(Lanes(count, rows, units, slots))
    for lanes in choices:
        if rows * lanes.units <= lanes.size:
            vectors = ceil_div(size.k, lanes.size * form.per_vector * ratio)
            yield PhaseTiling(lanes, *size, block_units, vectors, ratio)


def _fit(
    cell: CellSpec,
    sizes: tuple[GemmSize, ...],
    target: CudaTarget,
    directions: int,
    batch: int,
    threads: int,
    blocks: int,
    rows: int,
    dtype: str,
) -> PersistentTiling | None:
    form, phases = cell.format, []
    for phase, size in zip(cell.phases, sizes, strict=True):
        choices = list(_phase_tilings(form, size, phase.slots, threads, blocks, rows, dtype))
        if not choices:
            return None
        phases.append(min(choices, key=lambda phase: _tile_clocks(form, phase, threads, 0)))
    vectors = sum(phase.weight_vectors for phase in phases)
    accumulators = max(phase.lanes.accumulators for phase in phases)
    warps = ceil_div(threads, _SCHEDULERS * WARP)
    registers = min(_REGISTERS_PER_SCHEDULER // (warps * WARP) // 8 * 8, _MOST_REGISTERS)
    registers -= (
        _WORKING_REGISTERS[form.itemsize]
        + accumulators * form.itemsize // 4
        + 4 * phases[0].lanes.loaded_rows * phases[0].ratio
    )
    registers -= _EXTRA_REGISTERS * (form.ratio > 1 or bool(dtype))
    registers -= _EXTRA_REGISTERS * (len(phases) - 1 + (blocks > 1))
    products = sum(_products(form, phase) for phase in phases) * form.per_vector // 4
    if registers < 4 or products > _MOST_UNROLLED_PRODUCTS:
        return None
    kept = min(vectors, registers // 4)
    tiling = PersistentTiling(threads, blocks, rows, tuple(phases), kept, int(blocks > 1))
    if (spare := target.shared_bytes - tiling.shared_bytes) < 0:
        return None
    if blocks == 1:
        return tiling
    tiles = ceil_div(batch, rows * tiling.groups(target, directions, batch))
    return tiling._replace(staged_tiles=min(tiles, 1 + spare // tiling.operand_bytes))


def _products(form: NumberFormat, phase: PhaseTiling) -> int:
    """A thread's clocks of arithmetic for one tile. A float64 product takes two."""
    rows = phase.lanes.rows
    if isinstance(phase.lanes, Warps):  # two instructions for each four accumulators and vector
        return _MMA * phase.vectors * phase.lanes.accumulators // 2
    if form.is_int8:  # every group of lanes quantizes the operand for itself
        return rows * (4 * phase.weight_vectors + _QUANTIZATION * phase.vectors)
    return 4 * form.ratio * phase.weight_vectors * (rows + (form.ratio > 1))  # and widening


def _tile_clocks(form: NumberFormat, phase: PhaseTiling, threads: int, spilled: float) -> float:
    """The clocks for one tile of one phase, if the fraction `spilled` of the weights is in shared
    memory."""
    lanes, warps = phase.lanes, threads // WARP
    instructions: float
    if isinstance(lanes, Warps):
        vector_loads = lanes.loaded_rows * phase.vectors * phase.ratio
        roundings, sums = 4 * lanes.loaded_rows * phase.vectors, lanes.slots * lanes.splits
        traffic = 4 * (vector_loads + spilled * phase.weight_vectors) + lanes.accumulators + sums
        instructions = _products(form, phase) + roundings + 2 * sums + _EQUATIONS
        chain = 2 * _MMA_LATENCY * phase.vectors + _EQUATIONS
        busiest = max(ceil_div(warps, _SCHEDULERS) * instructions, warps * traffic, chain)
        return busiest + _BLOCK_BARRIER + 2 * _SHUFFLE_LATENCY + _LATENCY
    levels, items = lanes.size.bit_length() - 1, lanes.rows * lanes.units
    shuffles = lanes.slots * (items + levels - items.bit_length()) * form.itemsize // 4
    operand_loads, weight_loads = lanes.rows * phase.vectors, spilled * phase.weight_vectors
    operand_loads *= form.ratio * (1 + form.is_int8)
    instructions = _products(form, phase) + operand_loads + weight_loads + 4 * shuffles + _EQUATIONS
    # Shared memory serves 128 distinct bytes a clock, and a warp's vector load takes at least 2.
    traffic = operand_loads * max(2, lanes.size // 8) + 4 * weight_loads + shuffles
    chain = _FMA_LATENCY * phase.vectors * form.per_vector
    busiest = max(ceil_div(warps, _SCHEDULERS) * instructions, warps * traffic, chain + _EQUATIONS)
    return busiest + levels * _SHUFFLE_LATENCY + _LATENCY


def _step_clocks(
    form: NumberFormat, tiling: PersistentTiling, target: CudaTarget, directions: int, batch: int
) -> float:
    spilled = tiling.spilled_vectors / (tiling.spilled_vectors + tiling.register_vectors)
    tile = sum(_tile_clocks(form, phase, tiling.threads, spilled) for phase in tiling.phases)
    groups = tiling.groups(target, directions, batch)
    if tiling.blocks == 1:
        return tile * ceil_div(groups * directions, target.cores)
    tiles = ceil_div(batch, tiling.rows * groups)
    fetched = tiles * tiling.rows * sum(phase.row_bytes for phase in tiling.phases)
    waits = _TEAM_BARRIER + 2 * tiling.blocks + 2 * _LATENCY * ceil_div(tiles, tiling.staged_tiles)
    return tiles * tile + fetched / _L2_BYTES_PER_CLOCK + len(tiling.phases) * waits


Share = PhaseTiling  # the name in released pickles

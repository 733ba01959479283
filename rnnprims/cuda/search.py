"""Of the tilings that fit on a device, finds the one that `cost` expects to be the fastest."""

import functools
from collections.abc import Iterator
from itertools import product

from rnnprims.conf.blocking import LARGE, SMALL, GemmTile
from rnnprims.conf.layout import ceil_div, round_up
from rnnprims.cuda import cost
from rnnprims.cuda.codegen.ptx import VECTOR, WARP
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.lanes import Lanes
from rnnprims.cuda.kernels.warps import QUAD, Warps
from rnnprims.cuda.phases import CellSpec, GemmSize
from rnnprims.cuda.tiling import STEP_ROWS, CudaTarget, PersistentTiling, PhaseTiling

_BLOCK_SIZES = (32, 64, 128, 192, 256, 384, 512)
_REGISTERS_PER_SCHEDULER, _MOST_REGISTERS = 16 << 10, 255
# By item size: the 32-bit registers that a thread needs for addresses and equations.
_WORKING_REGISTERS = {4: 100, 8: 136}
_EXTRA_REGISTERS = 16  # for each further phase, narrow factors, and a grid's loops over tiles
_BACKWARD_REGISTERS = 4  # for a backward step's further arrays, if there are no extra ones
_MOST_UNROLLED_PRODUCTS = 2048  # per thread; bounds the code size and the compile time


def step_gemm_tile(
    cell: CellSpec, sizes: tuple[GemmSize, ...], target: CudaTarget, directions: int, batch: int
) -> GemmTile | None:
    """The tile of a per-step GEMM on the tensor cores, if the cell and the batch suit one."""
    slots = max(phase.slots for phase in cell.phases)
    if cell.programs[0].heads > 1 or batch <= STEP_ROWS:
        return None
    return min(
        (tile for tile in (SMALL, LARGE) if 0 < slots <= tile.columns),
        key=lambda tile: cost.step_gemm_clocks(tile, cell, sizes, target, directions, batch),
        default=None,
    )


def is_faster(
    tile: GemmTile, than: PersistentTiling, cell: CellSpec, sizes: tuple[GemmSize, ...],
    target: CudaTarget, directions: int, batch: int,
) -> bool:  # fmt: skip
    """Whether a per-step GEMM beats a persistent kernel. Each block of the latter fetches every row
    of its team, which at a large batch is more than the weights that it saves."""
    clocks = cost.step_gemm_clocks(tile, cell, sizes, target, directions, batch)
    return clocks < cost.step_clocks(cell.format, than, target, directions, batch)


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
    """The best among `families`; None if the weights do not fit on chip. It may use the tensor
    cores if it is given the dtype of their `products`."""
    widest, on_a_grid = max(size.units for size in sizes), target.cores // directions
    most = {"block": 1, "cluster": target.cluster_blocks, "grid": on_a_grid * target.cooperative}
    counts = {max(2, ceil_div(widest, 1 << level)) for level in range(10)}
    tiles = [(rows, "") for rows in (1, 2, 4, 8)] + [(8, products), (16, products)] * bool(products)
    fitting = []
    for family in families:
        allowed = range(1 if family == "block" else 2, most[family] + 1)
        teams = [count for count in sorted(counts | {most[family]}) if count in allowed]
        for blocks, (rows, dtype), threads in product(teams, tiles, _BLOCK_SIZES):
            tiling = rows <= batch and _fit(cell, sizes, family, threads, blocks, rows, dtype)
            if tiling and tiling.shared_bytes <= target.shared_bytes:
                fitting.append(tiling)
    return min(
        fitting,
        key=lambda tiling: cost.step_clocks(cell.format, tiling, target, directions, batch),
        default=None,
    )


def _phase_tilings(
    form: NumberFormat, size: GemmSize, slots: int, threads: int, block_units: int, rows: int,
    products: str,
) -> Iterator[PhaseTiling]:  # fmt: skip
    warps = threads // WARP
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
    cell: CellSpec, sizes: tuple[GemmSize, ...], family: str, threads: int, blocks: int, rows: int,
    dtype: str,
) -> PersistentTiling | None:  # fmt: skip
    form, phases = cell.format, []
    # A cluster's blocks send whole vectors.
    width = VECTOR // (2 if dtype.endswith("16") else form.itemsize) if family == "cluster" else 1
    shares = [round_up(ceil_div(size.units, blocks), width) for size in sizes]
    for index, (phase, size) in enumerate(zip(cell.phases, sizes, strict=True)):
        choices = list(_phase_tilings(form, size, phase.slots, threads, shares[index], rows, dtype))
        if not choices:
            return None
        best = min(choices, key=lambda phase: cost.tile_clocks(form, phase, threads, 0))
        if family == "cluster":
            sent = round_up(blocks * shares[index - 1], form.block) * cell.operand_slots(index)
            best = best._replace(
                held_vectors=ceil_div(sent, best.lanes.size * form.per_vector * best.ratio)
            )
        phases.append(best)
    vectors = sum(phase.weight_vectors for phase in phases)
    accumulators = max(phase.lanes.accumulators * phase.chains for phase in phases)
    warps = ceil_div(threads, cost.SCHEDULERS * WARP)
    registers = min(_REGISTERS_PER_SCHEDULER // (warps * WARP) // 8 * 8, _MOST_REGISTERS)
    registers -= (
        _WORKING_REGISTERS[form.itemsize]
        + accumulators * form.itemsize // 4
        + 4 * phases[0].lanes.loaded_rows * phases[0].loads
    )
    extras = (form.ratio > 1 or bool(dtype)) + len(phases) - 1 + (blocks > 1)
    registers -= max(_EXTRA_REGISTERS * extras, _BACKWARD_REGISTERS * cell.backward)
    products = sum(cost.product_clocks(form, phase) for phase in phases) * form.per_vector // 4
    if registers < 4 or products > _MOST_UNROLLED_PRODUCTS:
        return None
    return PersistentTiling(
        threads, blocks, rows, tuple(phases), min(vectors, registers // 4), family == "grid"
    )

"""The cost model: estimates of the clocks that a step of the recurrence takes.

Its constants come from the published throughput and latency of Ampere and Hopper. None was tuned on
hardware; `python -m perf.gpu constants` measures them.
"""

from rnnprims.conf.blocking import GemmTile
from rnnprims.conf.layout import ceil_div
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.warps import Warps
from rnnprims.cuda.phases import CellSpec, GemmSize
from rnnprims.cuda.tiling import CudaTarget, PersistentTiling, PhaseTiling

SCHEDULERS = 4  # of an SM; each issues one warp's instruction a clock
GPC_CORES = 16  # a cluster lies within so many SMs. Expect one such group to be incomplete

# In clocks.
_FMA_LATENCY = 4
_SHUFFLE_LATENCY = 30
_MMA = 8  # between two `mma.sync` of one scheduler
_MMA_LATENCY = 33
_LATENCY = 300  # of a load from L2
_EQUATIONS = 200  # for one row and unit
_QUANTIZATION = 44  # of the 16 values that one vector of int8 weights multiplies
_BLOCK_BARRIER = 40
_CLUSTER_BARRIER = 350
_TEAM_BARRIER = 1400
_LAUNCH = 6000  # from the end of one kernel to the start of the next

_L2_BYTES_PER_CLOCK = 32  # into one SM


def product_clocks(form: NumberFormat, phase: PhaseTiling) -> int:
    """A thread's clocks of arithmetic for one tile. A float64 product takes two."""
    rows = phase.lanes.rows
    if isinstance(phase.lanes, Warps):  # two instructions for each four accumulators and vector
        return _MMA * phase.vectors * phase.lanes.accumulators // 2
    if form.is_int8:  # every group of lanes quantizes the operand for itself
        return rows * (4 * phase.weight_vectors + _QUANTIZATION * phase.vectors)
    return 4 * form.ratio * phase.weight_vectors * (rows + (form.ratio > 1))  # and widening


def tile_clocks(form: NumberFormat, phase: PhaseTiling, threads: int, spilled: float) -> float:
    """The clocks for one tile of one phase, if the fraction `spilled` of the weights is in shared
    memory."""
    lanes, warps = phase.lanes, threads // WARP
    instructions: float
    if isinstance(lanes, Warps):
        vector_loads, sums = lanes.loaded_rows * phase.vectors, lanes.slots * lanes.splits
        traffic = 4 * (vector_loads + spilled * phase.weight_vectors) + lanes.accumulators + sums
        instructions = product_clocks(form, phase) + vector_loads + 2 * sums + _EQUATIONS
        chain = 2 * _MMA_LATENCY * phase.vectors / phase.chains + _EQUATIONS
        busiest = max(ceil_div(warps, SCHEDULERS) * instructions, warps * traffic, chain)
        return busiest + _BLOCK_BARRIER + 2 * _SHUFFLE_LATENCY + _LATENCY
    levels, items = lanes.size.bit_length() - 1, lanes.rows * lanes.units
    shuffles = lanes.slots * (items + levels - items.bit_length()) * form.itemsize // 4
    operand_loads, weight_loads = lanes.rows * phase.vectors, spilled * phase.weight_vectors
    operand_loads *= form.ratio * (1 + form.is_int8)
    instructions = (
        product_clocks(form, phase) + operand_loads + weight_loads + 4 * shuffles + _EQUATIONS
    )
    # Shared memory serves 128 distinct bytes a clock, and a warp's vector load takes at least 2.
    traffic = operand_loads * max(2, lanes.size // 8) + 4 * weight_loads + shuffles
    chain = _FMA_LATENCY * phase.vectors * form.per_vector / phase.chains
    busiest = max(ceil_div(warps, SCHEDULERS) * instructions, warps * traffic, chain + _EQUATIONS)
    return busiest + levels * _SHUFFLE_LATENCY + _LATENCY


def step_clocks(
    form: NumberFormat, tiling: PersistentTiling, target: CudaTarget, directions: int, batch: int
) -> float:
    spilled = tiling.spilled_vectors / (tiling.spilled_vectors + tiling.register_vectors)
    tile = sum(tile_clocks(form, phase, tiling.threads, spilled) for phase in tiling.phases)
    tiles, fetched = ceil_div(batch, tiling.rows), tiling.offered_bytes / 2
    if tiling.family == "block":
        return tile * ceil_div(tiles * directions, target.cores)
    if tiling.family == "cluster":
        at_once = max(target.cores // GPC_CORES - 1, 1) * (GPC_CORES // tiling.blocks)
        exchange = len(tiling.phases) * _CLUSTER_BARRIER + fetched / _L2_BYTES_PER_CLOCK
        return (tile + exchange) * ceil_div(tiles * directions, at_once)
    waits = _TEAM_BARRIER + 2 * tiling.blocks + 2 * _LATENCY
    turns = ceil_div(tiles, tiling.groups(target, directions, batch))
    return turns * (tile + fetched / _L2_BYTES_PER_CLOCK + len(tiling.phases) * waits)


def step_gemm_clocks(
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

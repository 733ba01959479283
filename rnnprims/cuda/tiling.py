"""How a recurrence is spread over lanes, blocks and on-chip memory. `search` picks a tiling."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rnnprims.conf.layout import ceil_div
from rnnprims.conf.regions import COUNTER_BYTES
from rnnprims.conf.target import LINE, Target
from rnnprims.cuda.codegen.ptx import VECTOR, WARP
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.lanes import Lanes
from rnnprims.cuda.kernels.warps import Warps
from rnnprims.cuda.phases import GemmSize

# For tiling, a batch size is rounded up to one of these, so that few kernels serve all sizes.
BATCH_CLASSES = (1, 4, 16, 32, 64, 256)

STEP_ROWS = 8  # the most in a tile of the per-step kernel, unless that is a GEMM
PORTABLE_CLUSTER = 8  # the most blocks in a cluster on every GPU that has clusters


@dataclass(frozen=True, kw_only=True)
class CudaTarget(Target):
    """A GPU. Its `name` is the architecture, such as sm_90, and its `cores` are the SMs."""

    device_name: str
    shared_bytes: int  # the most that one block may have
    memory_bytes: int
    cooperative: bool  # whether it can promise that all blocks of a launch are resident

    @property
    def cluster_blocks(self) -> int:
        """The most in one cluster, which lies within a GPC. The chips that allow large clusters
        have at most 8 GPCs, and smaller models of them have fewer SMs in each."""
        if int(self.name.removeprefix("sm_")) < 90:
            return 1
        large = min(self.cores // 8, 16) if self.name in ("sm_90", "sm_100") else 0
        return max(min(self.cores, PORTABLE_CLUSTER), large)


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
    ratio: int  # how many vectors of reals one of those multiplies
    held_vectors: int = 0  # as `vectors`, but enough for the last block's padding too

    @property
    def weight_vectors(self) -> int:
        return self.vectors * self.lanes.units * self.lanes.slots

    @property
    def chains(self) -> int:
        """The sets of accumulators that take turns, so that four products are under way."""
        under_way = self.lanes.accumulators // (4 if isinstance(self.lanes, Warps) else 1)
        return min(ceil_div(4, under_way), self.vectors)

    @property
    def loads(self) -> int:
        """The vectors of a row that one vector of weights multiplies. For the tensor cores, the
        operand is kept as narrow as the weights."""
        return 1 if isinstance(self.lanes, Warps) else self.ratio

    @property
    def row_bytes(self) -> int:
        """The stride of the operand's rows. On the tensor cores, two quads read a line of
        neighbouring rows at once, and an odd number of lines puts those in different banks."""
        used = max(self.vectors, self.held_vectors) * self.loads * self.lanes.size * VECTOR
        return used | LINE if isinstance(self.lanes, Warps) else used

    def place(self, row: Any, byte: Any) -> Any:
        """Where the real at this byte of a row lies in a tile. Several vectors that one vector of
        weights multiplies are interleaved across the lanes, so that neighbouring lanes still read
        neighbouring vectors."""
        if self.loads == 1:
            return row * self.row_bytes + (byte // self.ratio if self.ratio > 1 else byte)
        lanes, group = self.lanes.size, byte // (self.ratio * VECTOR)
        part = byte // VECTOR % self.ratio
        vector = (group // lanes * self.ratio + part) * lanes + group % lanes
        return row * self.row_bytes + vector * VECTOR + byte % VECTOR


class PersistentTiling(NamedTuple):
    """Shared memory holds the operands, any partial sums, a cluster's barriers, and the weights
    that are not in registers."""

    threads: int
    blocks: int  # in a team
    rows: int  # in a tile
    phases: tuple[PhaseTiling, ...]
    register_vectors: int
    is_cooperative: bool

    @property
    def family(self) -> str:
        """See `kernels.team`."""
        return "block" if self.blocks == 1 else "grid" if self.is_cooperative else "cluster"

    @property
    def products(self) -> str:
        """The dtype of the factors, if it uses the tensor cores."""
        lanes = self.phases[0].lanes
        return lanes.dtype if isinstance(lanes, Warps) else ""

    def operand_itemsize(self, form: NumberFormat) -> int:
        return form.itemsize * self.phases[0].loads // self.phases[0].ratio

    def tile_bytes(self, index: int) -> int:
        return self.rows * self.phases[index].row_bytes

    def tile_at(self, index: int, step: Any) -> Any:
        """The offset of a phase's operand among those offered."""
        return (step & 1) * self.tile_bytes(index) + 2 * sum(map(self.tile_bytes, range(index)))

    @property
    def offered_bytes(self) -> int:
        return 2 * sum(map(self.tile_bytes, range(len(self.phases))))

    @property
    def operand_bytes(self) -> int:
        """A grid fetches one tile at a time."""
        largest = max(map(self.tile_bytes, range(len(self.phases))))
        return largest if self.family == "grid" else self.offered_bytes

    @property
    def barriers_offset(self) -> int:
        return self.operand_bytes + max(phase.lanes.partial_bytes for phase in self.phases)

    @property
    def weights_offset(self) -> int:
        return self.barriers_offset + VECTOR * (self.family == "cluster")

    @property
    def spilled_vectors(self) -> int:
        return sum(phase.weight_vectors for phase in self.phases) - self.register_vectors

    @property
    def shared_bytes(self) -> int:
        return self.weights_offset + self.spilled_vectors * self.threads * VECTOR

    def groups(self, target: CudaTarget, directions: int, batch: int) -> int:
        """The number of teams for each direction. A grid has at most one block for each SM."""
        tiles, most = ceil_div(batch, self.rows), target.cores // (directions * self.blocks)
        return min(tiles, most) if self.family == "grid" else tiles

    def counters(self, target: CudaTarget, directions: int, batch: int) -> int:
        """A grid has one for each team."""
        return directions * self.groups(target, directions, batch) * (self.family == "grid")

    def team_bytes(self, target: CudaTarget, directions: int, batch: int) -> int:
        """The global memory through which a launch's teams exchange their operands."""
        return self.counters(target, directions, batch) * (COUNTER_BYTES + self.offered_bytes)


def batch_class(batch: int) -> int:
    return next((size for size in BATCH_CLASSES if size >= batch), BATCH_CLASSES[-1])


def step_tiling(sizes: tuple[GemmSize, ...], batch: int) -> StepTiling:
    is_long_k = max(size.k for size in sizes) >= 256
    return StepTiling(min(batch_class(batch), STEP_ROWS), WARP if is_long_k else 8)


def row_threads(units: int) -> int:
    """The block size of a postgemm that runs by rows."""
    return next((threads for threads in (WARP, 128) if threads >= units), 256)


Share = PhaseTiling  # the name in released pickles

"""How a recurrence is spread over lanes, blocks and on-chip memory. `search` picks a tiling."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rnnprims.conf.layout import ceil_div
from rnnprims.conf.target import LINE, Target
from rnnprims.cuda.codegen.ptx import VECTOR, WARP
from rnnprims.cuda.kernels.lanes import Lanes
from rnnprims.cuda.kernels.warps import Warps
from rnnprims.cuda.phases import GemmSize

# For tiling, a batch size is rounded up to one of these, so that few kernels serve all sizes.
BATCH_CLASSES = (1, 4, 32, 256)

STEP_ROWS = 8  # the most in a tile of the per-step kernel, unless that is a GEMM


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
        """The stride of those rows. On the tensor cores, two quads read a line of neighbouring rows
        at once, and an odd number of lines puts those in different banks."""
        return self.used_bytes | LINE if isinstance(self.lanes, Warps) else self.used_bytes

    def place(self, byte: Any) -> Any:
        """Where a byte of the operand lies in its row in shared memory. One vector of narrow
        weights multiplies several vectors of the operand. Those are interleaved across the lanes,
        so that neighbouring lanes still read neighbouring vectors."""
        if self.ratio == 1:
            return byte
        lanes, group = self.lanes.size, byte // (self.ratio * VECTOR)
        part = byte // VECTOR % self.ratio
        vector = (group // lanes * self.ratio + part) * lanes + group % lanes
        return vector * VECTOR + byte % VECTOR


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
        """A grid stages tiles of one phase at a time. One block has two buffers for each phase."""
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
    return StepTiling(min(batch_class(batch), STEP_ROWS), WARP if is_long_k else 8)


def row_threads(units: int) -> int:
    """The block size of a postgemm that runs by rows."""
    return next((threads for threads in (WARP, 128) if threads >= units), 256)


Share = PhaseTiling  # the name in released pickles

"""Loads a persistent kernel's recurrent weights, once for the launch.

A thread numbers its vectors of weights in the order of use. It keeps the first `register_vectors`
in registers, and *spills* the others to a part of shared memory that only it reads.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels.params import (
    LayerParams,
    matrix_address,
    weight_offset,
)
from rnnprims.cuda.kernels.warps import interleave
from rnnprims.cuda.phases import CellSpec
from rnnprims.cuda.tiling import PersistentTiling


@unrolled
def finish_copies() -> None:
    """Waits for all copies that this thread has started."""
    ptx.commit_copies()
    ptx.wait_for_copies(0)


def weight_loader(cell: CellSpec, tiling: PersistentTiling) -> Callable[[LayerParams], Any]:
    """Loads this thread's weights, and returns the vectors that stay in registers."""
    form = cell.format

    def vectors(params: LayerParams, index: int) -> Iterator[list[tuple[Any, Any]]]:
        """For each vector of a phase in the order of use: the address of each stored vector that it
        is made of, and whether that exists."""
        thread, (_, block, direction) = ptx.thread_index(), ptx.block_index()
        phase, lanes = tiling.phases[index], tiling.phases[index].lanes
        matrix, pieces = matrix_address(cell, index, params, direction), phase.ratio // form.ratio
        for k_step, own, slot in product(*map(range, (phase.vectors, lanes.units, lanes.slots))):
            k = (k_step * lanes.size + lanes.k_lane(thread)) * (pieces * VECTOR)
            local = lanes.first_unit(thread) + own
            unit = block * phase.block_units + local
            exists = (local < phase.block_units) & (unit < phase.units)
            start = matrix + weight_offset(cell, index, params, unit, slot, k)
            yield [
                (start + byte, exists & (k + byte < phase.k * form.weight_bytes))
                for byte in range(0, pieces * VECTOR, VECTOR)
            ]

    def load_factors(pieces: list[tuple[Any, Any]]) -> Any:
        values = tuple(value for piece in pieces for value in form.load_weights(*piece))
        return ptx.round_factors(tiling.products, values) if form.ratio == 1 else values

    @unrolled
    def load_fragments(params: LayerParams) -> Any:
        """Rounds the weights for the tensor cores. It goes from the last to the first, so that the
        spilled ones pass through the registers while those are still free."""
        registers, number = [], tiling.spilled_vectors
        for index, phase in reversed(list(enumerate(tiling.phases))):
            every, columns = list(vectors(params, index)), phase.weight_vectors // phase.vectors
            for first in reversed(range(0, len(every), columns)):
                rows = list(map(load_factors, every[first : first + columns]))
                for fragment in reversed(interleave(rows)):
                    if (number := number - 1) < 0:
                        registers.append(fragment)
                    else:
                        ptx.store_shared_vector(spilled_at(tiling, number), fragment)
                # This barrier orders no data. Without it, the assembler starts all loads at once
                # and runs out of registers.
                ptx.sync_threads()
        return tuple(reversed(registers))

    @unrolled
    def load_weights(params: LayerParams) -> Any:
        every = [piece for i in range(len(tiling.phases)) for (piece,) in vectors(params, i)]
        for number, (address, exists) in enumerate(every[tiling.register_vectors :]):
            ptx.start_copy(
                VECTOR, spilled_at(tiling, number), address, ptx.select(exists, VECTOR, 0)
            )
        registers = tuple(form.load_weights(*vector) for vector in every[: tiling.register_vectors])
        finish_copies()
        return registers

    return load_fragments if tiling.products else load_weights


def spilled_at(tiling: PersistentTiling, number: int) -> Any:
    """Where a vector of this thread's weights lies in shared memory."""
    return ptx.thread_index() * VECTOR + (tiling.weights_offset + number * tiling.threads * VECTOR)

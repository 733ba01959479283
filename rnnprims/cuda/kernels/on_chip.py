"""A persistent kernel's recurrent weights: it loads them once, and multiplies them at every step.

A thread numbers its vectors of weights in the order of use. It keeps the first `register_vectors`
in registers, and *spills* the others to a part of shared memory that only it reads.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import unrolled
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.cell import WorkItem
from rnnprims.cuda.kernels.params import LayerParams, column_scales, matrix_address, weight_offset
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


def multiply(
    cell: CellSpec, tiling: PersistentTiling, index: int, params: LayerParams, registers: Any,
    item: WorkItem, operand: Any,
) -> Any:  # fmt: skip
    """A phase's GEMM, on the tile at this address of shared memory. Returns the item's sums."""
    form, thread = cell.format, ptx.thread_index()
    phase, lanes = tiling.phases[index], tiling.phases[index].lanes
    stored, real = (np.int32, np.int32) if tiling.products else (form.stored, form.real)
    first_vector = sum(earlier.weight_vectors for earlier in tiling.phases[:index])

    def weights(number: int) -> Any:
        if number < len(registers):
            return registers[number]
        return ptx.load_shared_vector(stored, spilled_at(tiling, number - len(registers)))

    def load_rows(start: Any, k_step: int) -> list[Any]:
        parts = [(k_step * phase.loads + p) * lanes.size * VECTOR for p in range(phase.loads)]
        return [
            [e for part in parts for e in ptx.load_shared_vector(real, row + part)]
            for row in (start + r * phase.row_bytes for r in lanes.operand_rows(thread))
        ]

    start = operand + lanes.k_lane(thread) * VECTOR
    if form.is_int8:
        scales = column_scales(cell, index, params, item.row, item.unit, item.limit > 0)
        largest = (form.real(0),) * tiling.rows
        for k_step in range(phase.vectors):
            largest = tuple(map(int8.largest_of, largest, load_rows(start, k_step)))
        largest, start = int8.largest_in_group(largest, lanes.size), ptx.fresh(start)
    chains, columns = [lanes.zeros(form)] * phase.chains, lanes.units * lanes.slots
    for k_step in range(phase.vectors):
        operands = load_rows(start, k_step)
        if form.is_int8:
            pairs = zip(largest, operands, strict=True)
            operands = [int8.quantize(form, params.scheme, *pair) for pair in pairs]
        vectors = [weights(first_vector + k_step * columns + c) for c in range(columns)]
        chains.append(lanes.multiply(form, chains.pop(0), vectors, operands))
    acc = tuple(
        tuple(sum(terms[1:], terms[0]) for terms in zip(*rows, strict=True))
        for rows in zip(*chains, strict=True)
    )
    totals = lanes.reduce(acc, thread, tiling.operand_bytes)
    if form.is_int8:
        return int8.dequantize_item(form, lanes, params.scheme, largest, scales, totals)
    return totals

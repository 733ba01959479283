"""The half of the conf that does not depend on T or N: the gate row and the packed weights.

A *block* is as many hidden units as fill one line. Each part of the gate row is stored block by
block, with the block's slots side by side, so that all gates of a few units share a tile:

    | i 0..15 | f 0..15 | c 0..15 | o 0..15 | i 16..31 | f 16..31 | ...

A packed matrix is a list of *panels*. Panel p holds, for k = 0, 1, ..., the one line of weights
that adds to line p of the result, so a micro-kernel reads memory strictly in order.

Panels of narrower weights have the same columns. Each column there holds a *group* of adjacent k
side by side, as the instructions want them, and an int8 panel starts with a line of its columns'
scales and a line of their sums.

For CUDA, whose lanes split K, a group is a whole line of k, whatever the dtype.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from rnnprims.cells.program import Part, Program
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.static import Quantization
from rnnprims.conf.target import LINE

__all__: list[str] = []


MATRICES = ("layer", "iter", "projection")  # the plain weights that `weights_dtype` applies to
INT8_HEADER = 2 * LINE

# For each layer and direction, the name and shape of each plain weight.
Shapes: TypeAlias = tuple[tuple[tuple[str, tuple[int, ...]], ...], ...]


def plain_shapes(desc: RnnDesc) -> Shapes:
    layers = (tuple(desc.weight_shapes(layer).items()) for layer in range(desc.num_layers))
    return tuple(shapes for shapes in layers for _ in range(desc.num_directions))


def dtype_of(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def axes_strides(name: str, strides: tuple[int, ...]) -> tuple[int, int, int]:
    """A plain weight's strides as (k, gate, unit); 0 for an axis that it lacks."""
    if name == "projection":
        return strides[0], 0, strides[1]
    return strides[0] if len(strides) == 3 else 0, strides[-2], strides[-1]


class PartLayout(NamedTuple):
    """Where a part lies in the gate row, in elements."""

    part: Part
    offset: int
    units: int
    blocks: int
    columns: int  # blocks * slots * block


class PackedMatrix(NamedTuple):
    """The right operand of a GEMM: `depth` rows, in `panels` panels. Offsets are in bytes."""

    offset: int
    depth: int
    panels: int
    panel_bytes: int
    dtype: str = "float32"
    group: int = 1

    @property
    def header(self) -> int:
        return INT8_HEADER if self.dtype == "int8" else 0

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes


class CellWeights(NamedTuple):
    """The packed weights of one layer and direction."""

    layer: PackedMatrix | None  # x to the input parts; None when the input is skipped
    stages: tuple[PackedMatrix, ...]  # each stage's operand to its target
    bias: int  # a gate row that holds each sum's starting value
    vectors: int  # (n_vectors, padded hidden size)
    layer_t: PackedMatrix | None = None  # the transposes, which only training has
    stages_t: tuple[PackedMatrix, ...] = ()


class Placement(NamedTuple):
    """One gate's slice of a plain weight, and where its element (k, unit) is packed:

    offset + k // block * k_block + k % block * k_step + unit // block * unit_block
           + unit % block * unit_step
    """

    name: str
    gate: int  # the index along the plain weight's gate (or row) axis
    depth: int
    units: int
    offset: int
    k_block: int
    k_step: int
    unit_block: int
    unit_step: int


@dataclass(frozen=True)
class WeightsLayout:
    """How `reorder` packs a network's weights. It holds for any T and N."""

    engine: str
    dtype: str
    training: bool
    block: int
    parts: tuple[PartLayout, ...]
    cells: tuple[CellWeights, ...]
    shapes: Shapes
    size: int
    program: Program = field(compare=False)
    quantization: Quantization | None = None

    @property
    def is_narrow(self) -> bool:
        return any(cell.stages[0].dtype != self.dtype for cell in self.cells)

    @property
    def transposes_offset(self) -> int:
        """The transposes of all cells come last, from this byte on."""
        first = self.cells[0]
        return (first.layer_t or first.stages_t[0]).offset if self.training else self.size

    def __hash__(self) -> int:
        return hash((self.size, self.shapes[0]))  # packing looks a layout up at every call

    @property
    def itemsize(self) -> int:
        return LINE // self.block

    @property
    def input_columns(self) -> int:
        """The width of the input parts, which start the gate row."""
        return _columns(self.parts, "input")

    def __repr__(self) -> str:
        first = ", ".join(f"{name} {shape}" for name, shape in self.shapes[0])
        dtypes = "/".join(dict.fromkeys(cell.stages[0].dtype for cell in self.cells))
        use = "training" if self.training else "inference"
        return (
            f"<{dtypes} {use} layout for {self.engine}: {len(self.cells)} cell(s), "
            f"{self.size} bytes, the first with {first}>"
        )

    def placements(self, cell: int) -> Iterator[Placement]:
        """Where every plain weight of this cell goes. All other packed bytes are zero."""
        packed, program = self.cells[cell], self.program
        for part in self.parts:
            if packed.layer and part.part.kind == "input":
                yield from self._matrix("layer", part, part.offset, packed.layer, packed.layer_t)
        for index, stage in enumerate(program.stages):
            part = self.parts[stage.target]
            name = "projection" if part.part.kind == "projection" else "iter"
            transposed = packed.stages_t[index] if self.training else None
            yield from self._matrix(name, part, 0, packed.stages[index], transposed)
        hidden = self.parts[0]
        for part in self.parts if "bias" in dict(self.shapes[cell]) else ():
            for slot, row in enumerate(part.part.biases):
                if row is not None:
                    offset = packed.bias + part.offset * self.itemsize + slot * LINE
                    yield self._row("bias", row, part.units, offset, part.part.slots)
        for index, (name, row) in enumerate(program.vector_rows):
            offset = packed.vectors + index * hidden.blocks * LINE
            yield self._row(name, row, hidden.units, offset, 1)

    def _row(self, name: str, row: int, units: int, offset: int, slots: int) -> Placement:
        return Placement(name, row, 1, units, offset, 0, 0, slots * LINE, self.itemsize)

    def _matrix(
        self,
        name: str,
        part: PartLayout,
        column: int,
        matrix: PackedMatrix,
        transposed: PackedMatrix | None,
    ) -> Iterator[Placement]:
        """The slots of `part`, which starts at this column of the matrix's result."""
        slots, tile = part.part.slots, self.block * LINE
        k_step, unit_step = (
            (self.itemsize, LINE) if self.engine == "cuda" else (LINE, self.itemsize)
        )
        for slot, gate in enumerate(part.part.gates or (0,)):
            line = column // self.block + slot
            source = (name, gate, matrix.depth, part.units)
            offset = matrix.offset + line * matrix.panel_bytes
            yield Placement(*source, offset, tile, k_step, slots * matrix.panel_bytes, unit_step)
            if transposed:
                offset = transposed.offset + line * tile
                yield Placement(
                    *source, offset, transposed.panel_bytes, unit_step, slots * tile, k_step
                )


def _columns(parts: tuple[PartLayout, ...], *kinds: str) -> int:
    return sum(part.columns for part in parts if part.part.kind in kinds)


def _lay_out_parts(desc: RnnDesc, block: int) -> tuple[PartLayout, ...]:
    parts, offset = [], 0
    for part in programs_of(desc)[0].parts:
        units = desc.state_size if part.kind == "projection" else desc.hidden_size
        blocks = ceil_div(units, block)
        parts.append(PartLayout(part, offset, units, blocks, blocks * part.slots * block))
        offset += parts[-1].columns
    return tuple(parts)


def lay_out_weights(
    desc: RnnDesc, engine: str, training: bool, int8_group: int = 4
) -> WeightsLayout:
    program = programs_of(desc)[0]
    itemsize = np.dtype(desc.dtype).itemsize
    block = LINE // itemsize
    parts = _lay_out_parts(desc, block)
    size = 0

    def reserve(nbytes: int) -> int:
        nonlocal size
        size += nbytes
        return size - nbytes

    def matrix(layer: int, depth: int, columns: int) -> PackedMatrix:
        dtype = desc.layer_dtype(layer)
        group = {"bfloat16": 2, "int8": int8_group}.get(dtype, 1)
        if engine == "cuda":
            group = LINE // dtype_of(dtype).itemsize
        shape = PackedMatrix(size, depth, ceil_div(columns, block), 0, dtype, group)
        weights = round_up(depth, group) * block * dtype_of(dtype).itemsize
        packed = shape._replace(panel_bytes=shape.header + round_up(weights, LINE))
        reserve(packed.size)
        return packed

    # (depth, columns) of each GEMM
    products = [
        (desc.state_size if s.operand is None else desc.hidden_size, parts[s.target].columns)
        for s in program.stages
    ]
    inputs = _columns(parts, "input")
    cells = []
    for layer in range(desc.num_layers):
        width, multiplies_input = desc.layer_input_size(layer), "layer" in desc.weight_shapes(layer)
        for _ in range(desc.num_directions):
            cells.append(
                CellWeights(
                    layer=matrix(layer, width, inputs) if multiplies_input else None,
                    stages=tuple(matrix(layer, depth, columns) for depth, columns in products),
                    bias=reserve(_columns(parts, "input", "recurrent", "projection") * itemsize),
                    vectors=reserve(program.n_vectors * parts[0].blocks * LINE),
                )
            )
    for index, cell in enumerate(cells if training else ()):
        layer = index // desc.num_directions
        cells[index] = cell._replace(
            layer_t=cell.layer and matrix(layer, inputs, cell.layer.depth),
            stages_t=tuple(matrix(layer, columns, depth) for depth, columns in products),
        )
    return WeightsLayout(
        engine, desc.dtype, training, block, parts, tuple(cells), plain_shapes(desc), size,
        program, desc.quantization,
    )  # fmt: skip

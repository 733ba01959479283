"""The half of the conf that does not depend on T or N: the gate row and the packed weights.

A *block* is as many hidden units as fill one line. Each part of the gate row is stored block by
block, with the block's slots side by side, so that all gates of a few units share a tile:

    | i 0..15 | f 0..15 | c 0..15 | o 0..15 | i 16..31 | f 16..31 | ...

A packed matrix is a list of *panels*. Panel p holds, for k = 0, 1, ..., the one line of weights
that adds to line p of the result, so a micro-kernel reads memory strictly in order.

Panels of narrower weights have the same columns. Each column there holds a *group* of adjacent k
side by side, as the instructions want them, and an integer panel starts with a line of its
columns' scales and a line of their sums.

A panel that is *in place* holds no weights, but addresses in a plain matrix that has PyTorch's
order. Forward it has that of each column, whose k lie side by side there. A transpose's panel has
a `RowGroup` for each line of k.

Recurrent weights with heads are block-diagonal. A panel then holds only its *window* of k: the
whole blocks that its own units' heads reach into. Weights there that join two heads are zero.

For CUDA, whose lanes split K, a group is a whole line of k, whatever the dtype.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from rnnprims.cells.program import Interface, Link, Origin, Part, Program, Stage
from rnnprims.conf.desc import (
    INTEGER_DTYPES,
    RnnDesc,
    input_dtype,
    interface_of,
    programs_of,
    units_of,
)
from rnnprims.conf.static import Quantization
from rnnprims.conf.target import LINE
from rnnprims.runtime import forks, pickling
from rnnprims.runtime.lazy import lazy
from rnnprims.runtime.records import Record, Relocatable, layout_of

INTEGER_HEADER = 2 * LINE
BY_COLUMNS, BY_ROWS = "by columns", "by rows"  # how a matrix is read in place

# For each layer and direction, the name and shape of each plain weight.
Shapes: TypeAlias = tuple[tuple[tuple[str, tuple[int, ...]], ...], ...]


def plain_shapes(desc: RnnDesc) -> Shapes:
    layers = (tuple(desc.weight_shapes(layer).items()) for layer in range(desc.num_layers))
    return tuple(shapes for shapes in layers for _ in range(desc.num_directions))


@functools.cache
def dtype_of(name: str) -> np.dtype:
    if name == "bfloat16":
        with forks.uninterrupted():
            import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Of a plain weight: whether a GEMM takes it, so that `weights_dtype` applies to it."""
    return len(shape) == 3 or name == "projection"


def axes_of(name: str, rank: int) -> tuple[int, int, int]:
    """A plain weight's axes of k, of the gates and of the units; -1 for one that it lacks."""
    return (0, -1, 1) if name == "projection" else (rank - 3, rank - 2, rank - 1)


def gate_offset(unit: Any, slots: Any, slot: Any, itemsize: int) -> Any:
    """The byte offset of a unit's slot within its part of the gate row."""
    block = LINE // itemsize
    return (unit // block * slots + slot) * LINE + unit % block * itemsize


def packed_offset(column: Any, k_byte: Any, panel_bytes: Any, group: int, itemsize: int) -> Any:
    """Where a packed matrix has byte `k_byte` of the weights that add to byte `column` of the
    result, apart from its header. `group` is in bytes, and `itemsize` is the result's."""
    tile = column // LINE * panel_bytes + k_byte // group * (LINE // itemsize * group)
    return tile + column % LINE // itemsize * group + k_byte % group


def head_window(index: Any, block: int, head: Any, units: Any) -> tuple[Any, Any]:
    """The window of the block of units at `index`, as a range of blocks. Heads are `head` wide."""
    end = ceil_div((index + 1) * block, head) * head
    end -= (end > units) * (end - units)  # min(end, units), with no branch, for traced values
    return index * block // head * head // block, ceil_div(end, block)


class RowGroup(Record):
    """The rows of an in-place transpose for one line of k, from one panel's first column on."""

    address: int
    stride: int
    rows: int  # the rest of the line is padding
    width: int  # the bytes of a row that belong to this panel


class PartLayout(NamedTuple):
    """Where a part lies in the gate row, in elements."""

    part: Part
    offset: int
    units: int
    blocks: int
    columns: int  # blocks * slots * block


class PackedMatrix(NamedTuple):
    """The right operand of a GEMM: `k` rows, in `panels` panels. Offsets are in bytes."""

    offset: int
    k: int
    panels: int
    panel_bytes: int
    dtype: str = "float32"
    group: int = 1
    in_place: str = ""
    head: int = 0  # the units of a head, if there are several. `k` is then the widest window

    @property
    def streamed(self) -> int:
        """The bytes that a GEMM reads."""
        return self.panels * self.k * LINE if self.in_place else self.size

    @property
    def row_bytes(self) -> int:
        """Of one k of a panel."""
        size = dtype_of(self.dtype).itemsize
        return LINE // max(size, 4) * size

    @property
    def header(self) -> int:
        return INTEGER_HEADER if self.dtype in INTEGER_DTYPES else 0

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes

    def address(self, k: Any, column: Any) -> Any:
        """Of the weight in row k that adds to byte `column` of the result."""
        if self.in_place == BY_ROWS:  # that of its group
            group = k // (LINE // 4) * layout_of(RowGroup)[1]
            return self.offset + column // LINE * self.panel_bytes + group
        size = dtype_of(self.dtype).itemsize
        inside = packed_offset(column, k * size, self.panel_bytes, self.group * size, max(size, 4))
        return self.offset + self.header + inside


class CellWeights(NamedTuple):
    """The packed weights of one layer and direction."""

    layer: PackedMatrix | None  # x to the input parts; None when the input is skipped
    stages: tuple[PackedMatrix, ...]  # each stage's operand to its target; empty with no GEMM
    bias: int  # a gate row that holds each pre-activation's starting value
    vectors: int  # one after another, each in whole blocks
    layer_t: PackedMatrix | None = None  # the transposes, which only training has
    stages_t: tuple[PackedMatrix, ...] = ()


class GateSlice(NamedTuple):
    """One gate of a plain weight, as columns of a packed matrix. A bias or a vector has K = 1."""

    origin: Origin
    part: PartLayout
    slot: int
    matrix: PackedMatrix
    start: int  # the byte of the matrix's result at which the part starts
    transposed: PackedMatrix | None = None


class Placement(Relocatable):
    """A `GateSlice` that is not narrow, by strides. Its element (k, unit) is packed at

    offset + k // block * k_block + k % block * k_step + unit // block * unit_block
           + unit % block * unit_step

    With a `head`, k counts all units, and the windows move the blocks of k or, in a transpose,
    those of the units, to the start of their panels.
    """

    k: int
    units: int
    offset: int
    k_block: int
    k_step: int
    unit_block: int
    unit_step: int
    head: int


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
    start: int = 0  # a buffer holds the bytes from `start` to `size`: see `for_one_pass`
    rounds: bool = False  # float32 matrices become bfloat16 as they are packed, for `fpmath`
    is_backward: bool = False  # of a matrix, only the transpose is packed
    input_dtypes: tuple[str, ...] = ()  # the stored type of the first cells' `layer`, if it differs
    origins: tuple[Any, ...] = ()  # those of a general program's stages, so that they are compared

    @property
    def is_narrow(self) -> bool:
        """Whether it holds weights in stored form: see `rounding`."""
        return not self.rounds and any(cell.stages[0].dtype != self.dtype for cell in self.cells)

    @property
    def is_in_place(self) -> bool:
        """Whether its panels hold only the addresses of the plain weights."""
        return bool(self.cells[0].stages[0].in_place)

    def for_one_pass(self, backward: bool) -> Self:
        """The bytes that one pass reads. The transposes of all cells come last, and of the rest a
        backward pass needs only the vectors."""
        if not backward:
            return replace(self, size=self.forward_span(-1).stop)
        start = 0 if self.program.vectors else self.forward_span(-1).stop
        return replace(self, start=start, is_backward=True)

    def forward_span(self, cell: int) -> range:
        """A cell's bytes without its transposes. CUDA's weight gradients are laid out alike."""
        packed = self.cells[cell]
        end = packed.vectors + self.vector_offsets[-1]
        return range((packed.layer or packed.stages[0]).offset, end)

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
        dtypes = "/".join(
            dict.fromkeys([*self.input_dtypes, *(c.stages[0].dtype for c in self.cells)])
        )
        use = "training" if self.training else "inference"
        return (
            f"<{dtypes} {use} layout for {self.engine}: {len(self.cells)} cell(s), "
            f"{self.size} bytes, the first with {first}>"
        )

    def slices(self, cell: int) -> Iterator[GateSlice]:
        """Every plain weight of this cell, the bias first. All other packed bytes are zero."""
        packed, program, names = self.cells[cell], self.program, dict(self.shapes[cell])
        for part in self.parts:
            row = PackedMatrix(packed.bias, 1, 0, LINE, self.dtype)
            for slot, origin in enumerate(part.part.bias_origins):
                if origin and origin.name in names:
                    yield GateSlice(origin, part, slot, row, part.offset * self.itemsize)
        vectors = zip(program.vector_rows, program.vector_places, self.vector_offsets, strict=False)
        for origin, (index, _), start in vectors:
            row = PackedMatrix(packed.vectors, 1, 0, LINE, self.dtype)
            yield GateSlice(origin, self.parts[index]._replace(part=Part("vectors")), 0, row, start)
        for part in self.parts:
            for slot, origin in enumerate(part.part.layer_origins):
                if packed.layer:
                    start = part.offset * self.itemsize
                    yield GateSlice(origin, part, slot, packed.layer, start, packed.layer_t)
        gemms = zip_longest(program.stages, packed.stages, packed.stages_t)
        for stage, matrix, transposed in gemms:
            for slot, origin in enumerate(program.weights_of(stage)):
                yield GateSlice(origin, self.units_of(stage), slot, matrix, 0, transposed)

    @lazy
    def vector_offsets(self) -> list[int]:
        """From a cell's first vector to each, and to their end."""
        sizes = (self.parts[part].blocks * LINE for part, _ in self.program.vector_places)
        return list(accumulate(sizes, initial=0))

    def units_of(self, stage: Stage) -> PartLayout:
        """The stage's target or, if it has none, a part as wide as the stage."""
        if stage.target is not None or not stage.width:
            return self.parts[self.program.width_part(stage)]
        blocks = ceil_div(stage.width, self.block)
        return PartLayout(Part("operand"), 0, stage.width, blocks, blocks * self.block)

    @lazy
    def windows(self) -> list[tuple[int, int]]:
        """The `head_window` of each block of units."""
        return _windows(self.parts[0].units, self.program.heads, self.block)

    def rows(self, piece: GateSlice) -> np.ndarray:
        """The k in the packed matrix of each plain weight of the slice, as (K, units or 1)."""
        if not (head := piece.matrix.head):
            return np.arange(piece.matrix.k)[:, None]
        unit = np.arange(piece.part.units)
        starts = np.array(self.windows)[unit // self.block, 0] * self.block
        return np.arange(head)[:, None] + unit // head * head - starts

    def column(self, piece: GateSlice, unit: Any) -> Any:
        """The byte of the matrix's result to which this unit of the slice adds."""
        return piece.start + gate_offset(unit, piece.part.part.slots, piece.slot, self.itemsize)

    def placements(self, cell: int) -> Iterator[tuple[Origin, Placement]]:
        """Where each slice, and its transpose, goes from `start` to `size`."""
        k, unit = np.array([[0, self.block, 1, 0, 0], [0, 0, 0, self.block, 1]])
        for piece in self.slices(cell):
            column, item = self.column(piece, unit), self.itemsize
            copies = [piece.matrix.address(k, column)]
            if piece.transposed:
                transpose = piece.transposed.address(column // item, k * item)
                copies = [transpose] if self.is_backward else [*copies, transpose]
            for first, *others in map(np.ndarray.tolist, copies):
                if self.start <= first < self.size:
                    head, units = piece.matrix.head, piece.part.units
                    strides = (other - first for other in others)
                    fields = units if head else piece.matrix.k, units, first, *strides, head
                    names = layout_of(Placement)[0]
                    yield piece.origin, Placement(**dict(zip(names, fields, strict=True)))


def _windows(units: int, heads: int, block: int) -> list[tuple[int, int]]:
    return [head_window(i, block, units // heads, units) for i in range(ceil_div(units, block))]


def _columns(parts: tuple[PartLayout, ...], *kinds: str) -> int:
    return sum(part.columns for part in parts if part.part.kind in kinds)


def _lay_out_parts(desc: RnnDesc, program: Program, block: int) -> tuple[PartLayout, ...]:
    parts, offset = [], 0
    for part in program.parts:
        units = units_of(desc, part)
        blocks = 1 if part.kind == "keys" else ceil_div(units, block)
        parts.append(PartLayout(part, offset, units, blocks, blocks * part.slots * block))
        offset += parts[-1].columns
    return tuple(parts)


def lay_out_weights(
    desc: RnnDesc, engine: str, training: bool, int8_group: int = 4, rounds: bool = False,
    in_place: bool = False,
) -> WeightsLayout:  # fmt: skip
    if engine == "cuda" and "int16" in (desc.weights_dtype or ()):
        raise ValueError("engine: expected cpu for int16 weights, which CUDA has no kernel for")
    program = programs_of(desc, training)[0]
    itemsize = np.dtype(desc.dtype).itemsize
    block = LINE // itemsize
    parts = _lay_out_parts(desc, program, block)
    h_size = interface_of(desc, program).states[0].width
    size, reading = 0, BY_COLUMNS if in_place else ""

    def reserve(nbytes: int) -> int:
        nonlocal size
        size += nbytes
        return size - nbytes

    def matrix(layer: int, k: int, columns: int, head: int = 0, of_x: bool = False) -> PackedMatrix:
        dtype = input_dtype(desc, layer) if of_x else desc.layer_dtype(layer)
        if rounds:
            dtype = "bfloat16"
        elif (engine, dtype) == ("cuda", "int16"):  # it multiplies the same values as reals
            dtype = "float32"
        group = {"bfloat16": 2, "int16": 2, "int8": int8_group}.get(dtype, 1)
        if engine == "cuda":
            group = LINE // dtype_of(dtype).itemsize
        shape = PackedMatrix(size, k, ceil_div(columns, block), 0, dtype, group, head=head)
        weights = round_up(k, group) * block * dtype_of(dtype).itemsize
        # Panels lie end to end: padding between them gains nothing.
        packed = shape._replace(panel_bytes=shape.header + round_up(weights, LINE))
        if reading:
            table = k // block * layout_of(RowGroup)[1] if reading == BY_ROWS else 8 * block
            packed = shape._replace(panel_bytes=table, in_place=reading)
        reserve(packed.size)
        return packed

    def product(layer: int, stage: Stage, transposed: bool) -> PackedMatrix:
        if stage.target is None:
            return matrix(layer, 0, 0)
        target = parts[stage.target]
        k = h_size if stage.operand is None else parts[stage.operand].units
        if program.heads == 1:
            return matrix(layer, *((target.columns, k) if transposed else (k, target.columns)))
        window = block * max(last - first for first, last in _windows(k, program.heads, block))
        if transposed:
            return matrix(layer, window * target.part.slots, k, k // program.heads)
        return matrix(layer, min(window, k), target.columns, k // program.heads)

    inputs = _columns(parts, "input")
    cells = []
    for layer in range(desc.num_layers):
        width = desc.layer_input_size(layer)
        multiplies_input = inputs and (layer or not desc.skip_input)
        for _ in range(desc.num_directions):
            cells.append(
                CellWeights(
                    layer=matrix(layer, width, inputs, of_x=True) if multiplies_input else None,
                    stages=tuple(product(layer, stage, False) for stage in program.stages),
                    bias=reserve(_columns(parts, "input", "recurrent", "projection") * itemsize),
                    vectors=reserve(_columns(parts, "vectors") * itemsize),
                )
            )
    reading = BY_ROWS if in_place else ""
    for index, cell in enumerate(cells if training else ()):
        layer = index // desc.num_directions
        cells[index] = cell._replace(
            layer_t=cell.layer and matrix(layer, inputs, cell.layer.k),
            stages_t=tuple(product(layer, stage, True) for stage in program.stages),
        )
    wider = (desc.input_weights_dtype,) * desc.num_directions if desc.input_weights_dtype else ()
    return WeightsLayout(
        engine, desc.dtype, training, block, parts, tuple(cells), plain_shapes(desc), size,
        program, desc.quantization, 0, rounds, False, wider,
        tuple(tuple(origin) for stage in program.stages for origin in stage.origins),
    )  # fmt: skip


def _pickled(layout: WeightsLayout) -> Any:
    """Without the equations, which packing does not read."""
    stages = tuple(replace(s, forward=(), backward=(), traced=()) for s in layout.program.stages)
    return pickling.fields_of(replace(layout, program=replace(layout.program, stages=stages)))


pickling.register("layout", WeightsLayout, _pickled)
pickling.register("part layout", PartLayout)
pickling.register("cell weights", CellWeights)
pickling.register("packed matrix", PackedMatrix)
pickling.register("program", Program)
pickling.register("stage", Stage)
pickling.register("part", Part)
pickling.register("origin", Origin)
pickling.register("link", Link)
pickling.register("interface", Interface)

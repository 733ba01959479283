"""A small cell's whole recurrence, forward or backward, as one function of a `Stretch`.

Each step takes one tile of rows after another through all stages. Only the vectors that hold
units are multiplied, and the units beyond the last whole vector share one with those of other rows.
Products are added in the micro-kernel's order, and the postgemms are the cell executor's.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from rnnprims.cells import expr
from rnnprims.cells.program import Assignments
from rnnprims.conf.layout import PackedMatrix, PartLayout, ceil_div
from rnnprims.conf.small import TILE_ROWS, SmallCell
from rnnprims.conf.target import LINE, Target
from rnnprims.cpu.codegen.postgemm import PostgemmEmitter, Segment
from rnnprims.cpu.codegen.vector import (
    FLOATS,
    I64,
    POINTER,
    Kernel,
    Operand,
    Value,
    bytes_of,
    concatenated,
)
from rnnprims.runtime.records import Record, layout_of

_Columns = list[tuple[Any, Any]]  # vectors of a result: the line of each, and its first byte there


class Walk(Record):
    """A buffer through time. At index i, row r is at `address + (i & mask) * step + r * stride`."""

    address: int
    mask: int
    step: int
    stride: int


class Stretch(Record):
    """Steps that have the same rows. Step s finds its states at index s and leaves them at s + 1,
    where it also has its x and y."""

    first_step: int  # the earliest, which backward takes last
    steps: int
    rows: int
    h: Walk
    c: Walk
    gates: Walk  # a tile's rows lie side by side, even if the stride is 0
    x: Walk
    y: Walk  # gets a copy of h. Backward, it has the gradient
    layer: int  # the packed weights of x, of which `k` rows are used
    panel_bytes: int
    k: int  # 0 if a layer GEMM has filled the input parts
    matrices: int
    bias: int
    vectors: int  # the rest are as in a `Frame`
    scalars: int
    temporaries: int
    diff_gates: Walk
    diff_h: Walk
    diff_output: int
    diff_vectors: int


class _Matrix(NamedTuple):
    address: Value
    stride: Operand

    def row(self, index: int) -> Value:
        return self.address + self.stride * index


class _Term(NamedTuple):
    """A B, for the k of `repeats` ranges, each `count` long and a line after the one before."""

    a: _Matrix
    b: Value
    panel_bytes: Operand
    count: Any
    repeats: int = 1


def emit_recurrence(module: ir.Module, target: Target, cell: SmallCell) -> None:
    """Defines `run`."""
    with Kernel(module, "run", "*stretch") as kernel:
        field = functools.partial(kernel.field, Stretch, kind=I64)
        first, steps, rows = map(field, ("first_step", "steps", "rows"))
        with kernel.loop(0, steps) as time:
            step = first + (steps - 1 - time.index if cell.backward else time.index)
            heights = [each for each in (TILE_ROWS, 2, 1) if each <= len(target.tiles)]
            for row, height in kernel.strips(rows, heights):
                _StepEmitter(kernel, target, cell, step, row, height).emit()


def _shares(count: int, most: int) -> list[int]:
    """The fewest nearly equal numbers, none above `most`, that add up to `count`."""
    parts = ceil_div(count, most)
    return [(count + parts - 1 - index) // parts for index in range(parts)]


class _StepEmitter:
    """One step of so many rows, from this one."""

    def __init__(
        self, kernel: Kernel, target: Target, cell: SmallCell, step: Value, row: Value, rows: int
    ) -> None:
        self.kernel, self.cell, self.step, self.row, self.rows = kernel, cell, step, row, rows
        self.scalar, self.strides = FLOATS[cell.dtype], dict(cell.strides)
        self.item, self.vector_bytes = bytes_of(self.scalar), target.vector_bytes
        self.vector = ir.VectorType(self.scalar, self.vector_bytes // self.item)
        # The other registers hold the smaller operand of a step, and the larger passes through one.
        self.columns = target.registers * 3 // 4 // rows
        self._field = functools.partial(kernel.field, Stretch)
        self.number = functools.partial(kernel.constant, I64)
        self.postgemm = PostgemmEmitter(
            kernel, cell.program, cell.dtype, cell.backward, self._frame,
            lambda index: self.number(cell.offsets[index]),
        )  # fmt: skip

    def _walk_field(self, walk: str, name: str, kind: ir.Type = I64) -> Value:
        offset = layout_of(Stretch)[0][walk].offset + layout_of(Walk)[0][name].offset
        return (self.kernel.args[0] + offset).load(kind)

    def _at(self, walk: str, later: int = 0) -> _Matrix:
        field = functools.partial(self._walk_field, walk)
        start = field("address", POINTER) + ((self.step + later) & field("mask")) * field("step")
        stride = field("stride")
        return _Matrix(start + self.row * stride, self.strides.get(walk, stride))

    def _frame(self, name: str, kind: ir.Type = POINTER) -> Value:
        """What a `Frame` would hold, if the first row were this one."""
        if name.endswith("_stride"):
            return self.number(self.strides[name.removesuffix("_stride")])
        if name.startswith("to_earlier_"):
            return -self._walk_field(name.removeprefix("to_earlier_"), "step")
        if name in ("diff_c", "diff_next_c"):
            return self._frame(f"{name[:-1]}h") + self.strides["h"]
        if name == "diff_output":
            return self._field(name) + self.row * self.strides["diff"]
        if name == "diff_vectors":
            return self._field(name) + self.row // TILE_ROWS * self.strides[name]
        if name in ("vectors", "scalars", "temporaries"):
            return self._field(name)
        return self._at(name.replace("next_", ""), name.count("next_")).address

    def emit(self) -> None:
        cell, program = self.cell, self.cell.program
        stages = list(zip(program.stages, cell.targets, cell.matrices, strict=True))
        if cell.backward:
            diff_output = _Matrix(self._frame("diff_output"), self.strides["diff"])
            self._copy_h(self._at("y", 1), diff_output)
            for stage, part, matrix in reversed(stages):
                self._postgemm(stage.backward, part.units)
                if stage.target is not None:
                    self._backward_product(part, matrix, stage.operand, stage.adds_to_diff_operand)
            return
        untouched = {stage.target for stage in program.stages}
        for index, part in enumerate(cell.parts):
            if part.part.kind == "input" and index not in untouched:
                with self.kernel.when(self._field("k", I64) > 0):
                    self._forward_product(part, [], True)
        for stage, part, matrix in stages:
            if stage.target is not None:
                a = self._at("h") if stage.operand is None else self._part("gates", stage.operand)
                b = self._field("matrices") + matrix.offset
                term = _Term(a, b, matrix.panel_bytes, matrix.k)
                self._forward_product(part, [term], stage.target in untouched)
                untouched.discard(stage.target)
            self._postgemm(stage.forward, part.units)
        self._copy_h(self._at("h", 1), self._at("y", 1))

    def _copy_h(self, source: _Matrix, target: _Matrix) -> None:
        """y has no room beyond its units."""
        if self.cell.program.y_is_h:
            kind = ir.VectorType(self.scalar, self.cell.h_size)
            for row in range(self.rows):
                target.row(row).store(source.row(row).load(kind))

    def _part(self, walk: str, index: int) -> _Matrix:
        address, stride = self._at(walk)
        return _Matrix(address + self.cell.parts[index].offset * self.item, stride)

    def _forward_product(self, part: PartLayout, terms: list[_Term], is_first: bool) -> None:
        field, start = self._field, part.offset * self.item
        c_in = c = self._part("gates", self.cell.parts.index(part))
        if is_first and part.part.kind == "input":
            k, panel_bytes = field("k", I64), field("panel_bytes", I64)
            layer = field("layer") + panel_bytes * (start // LINE)
            terms = [_Term(self._at("x", 1), layer, panel_bytes, k), *terms]
            stride = (k > 0).select(self.number(0), c.stride)
            c_in = _Matrix((k > 0).select(field("bias") + start, c.address), stride)
        elif is_first:
            c_in = _Matrix(field("bias") + start, 0)
        self._product(terms, c_in, c, part.units, part.part.slots)

    def _backward_product(
        self, part: PartLayout, matrix: PackedMatrix, operand: int | None, adds: bool
    ) -> None:
        """The rows of the transpose that stand for padding are left out."""
        a, slots = self._part("diff_gates", self.cell.parts.index(part)), part.part.slots
        b, rest = self._field("matrices") + matrix.offset, part.units % (LINE // self.item)
        whole = (part.units - rest) * slots
        last = _Matrix(a.address + whole * self.item, a.stride), b + whole * LINE
        terms = [
            _Term(a, b, matrix.panel_bytes, whole),
            _Term(*last, matrix.panel_bytes, rest, slots),
        ]
        c, units = _Matrix(self._at("diff_h").address, self.strides["diff"]), self.cell.h_size
        if operand is not None:
            c, units = self._part("diff_gates", operand), self.cell.parts[operand].units
        self._product([term for term in terms if term.count], c if adds else None, c, units, 1)

    def _product(
        self, terms: Sequence[_Term], c_in: _Matrix | None, c: _Matrix, units: int, slots: int
    ) -> None:
        """c = c_in + the terms, in the vectors that hold units. None stands for zeros."""
        in_line, lanes = LINE // self.vector_bytes, self.vector.count

        def tile(first: Any, count: int, together: int = 1) -> None:
            columns = []
            for column in (first + more for more in range(count)):
                vector, slot = column // slots, column % slots
                line = vector // in_line * slots + slot
                columns.append((line, vector % in_line * self.vector_bytes))
            self._multiply(terms, c_in, c, columns, together)

        first, total = 0, ceil_div(units, lanes) * slots
        # Units that fill at most half of their vector share it with those of the next row, if
        # that leaves enough sums to hide their latency.
        is_half = 0 < units % lanes <= lanes // 2
        if is_half and self.rows == TILE_ROWS and 2 < slots <= 2 * self.columns:
            total -= slots
            tile(total, slots, 2)
        for count, equal in itertools.groupby(_shares(total, self.columns)):
            last = first + count * len(list(equal))
            for index in self._range(first, last, count, self.rows > 1):
                tile(index, count)
            first = last

    def _range(self, start: int, stop: int, step: int, is_loop: bool = True) -> Iterator[Any]:
        """The indices for which to emit a body. One stands for all of a loop."""
        if is_loop and stop - start > step:
            with self.kernel.loop(start, self.number(stop), step) as loop:
                yield loop.index
        else:
            yield from range(start, stop, step)

    def _multiply(
        self, terms: Sequence[_Term], c_in: _Matrix | None, c: _Matrix, columns: _Columns,
        together: int,
    ) -> None:  # fmt: skip
        """Each sum has a piece from one row, or from two `together`."""
        piece = ir.VectorType(self.scalar, self.vector.count // together)

        def addresses(matrix: _Matrix) -> list[list[Value]]:
            starts = [matrix.address + (line * LINE + byte) for line, byte in columns]
            groups = (range(row, row + together) for row in range(0, self.rows, together))
            return [[at + matrix.stride * row for row in rows] for rows in groups for at in starts]

        totals = [self.kernel.constant(self.vector, 0)] * (self.rows // together * len(columns))
        if c_in:
            totals = [concatenated([at.load(piece) for at in each]) for each in addresses(c_in)]
        for term in terms:
            totals = self._accumulate(totals, term, columns, together)
        for each, total in zip(addresses(c), totals, strict=True):
            for index, address in enumerate(each):
                address.store(total.shuffle(range(index * piece.count, (index + 1) * piece.count)))

    def _accumulate(
        self, totals: list[Value], term: _Term, columns: _Columns, together: int
    ) -> list[Value]:
        rows = list(map(term.a.row, range(self.rows)))
        panels = [term.b + term.panel_bytes * line + byte for line, byte in columns]
        width, lanes, share = len(columns), self.vector.count, self.vector.count // together
        places = list(itertools.product(range(self.rows // together), range(width)))
        if self.rows // together < width:
            places.sort(key=lambda place: place[1])

        def add(totals: list[Value], k: Value, more: int) -> list[Value]:
            in_a, in_b = k * self.item + more * self.item, k * LINE + more * LINE

            @functools.cache
            def left(i: int) -> Value:
                group = rows[i * together : (i + 1) * together]
                low, *high = ((row + in_a).load(self.scalar).splat(lanes) for row in group)
                # A blend, which more ports can do than can join two halves.
                return low.shuffle([*range(share), *range(lanes + share, 2 * lanes)], *high)

            @functools.cache
            def weights(j: int) -> Value:
                piece = (panels[j] + in_b).load(ir.VectorType(self.scalar, share))
                return concatenated([piece] * together)

            totals = list(totals)
            for i, j in places:
                totals[i * width + j] = left(i).fma(weights(j), totals[i * width + j])
            self.kernel.fence()
            return totals

        if isinstance(term.count, Value):
            return self._repeat(totals, self.number(0), term.count, 1, add)
        unroll, block = 2 if self.rows > 1 else 4, LINE // self.item
        rest = term.count % unroll

        def add_range(totals: list[Value], start: Value, _: int) -> list[Value]:
            start, stop = start * block, start * block + (term.count - rest)
            totals = self._repeat(totals, start, stop, unroll, add) if term.count > rest else totals
            return functools.reduce(lambda sums, more: add(sums, stop, more), range(rest), totals)

        if term.repeats == 1:
            return add_range(totals, self.number(0), 0)
        return self._repeat(totals, self.number(0), self.number(term.repeats), 1, add_range)

    def _repeat(
        self, totals: list[Value], start: Value, stop: Value, unroll: int,
        body: Callable[[list[Value], Value, int], list[Value]],
    ) -> list[Value]:  # fmt: skip
        with self.kernel.loop(start, stop, unroll, totals) as loop:
            for more in range(unroll):
                loop.carried = body(loop.carried, loop.index, more)
        return loop.carried

    def _postgemm(self, assignments: Assignments, units: int) -> None:
        block, lanes = LINE // self.item, min(self.vector.count, LINE // self.item // 2)
        if not assignments:
            return
        if expr.has_reduction(value for _, value in assignments):
            bounds = map(self.number, (units, 0, self.rows, 0, ceil_div(units, block)))
            self.postgemm.emit_rows(assignments, *bounds)
            return
        # Whole lines, if the rows are several. The rest is cut into vectors, of which the last may
        # be shorter: a power of two.
        blocks = units // block if self.rows > 1 else 0
        # Enough vectors to hide the latencies, and few enough for the registers.
        at_once = 2 if self.cell.backward else 4
        together = min(ceil_div(at_once * self.vector_bytes, LINE), self.rows)
        for index in self._range(0, blocks, 1):
            for row in self._range(0, self.rows, together):
                lines = [Segment(more, 0, block, block) for more in range(together)]
                self.postgemm.emit_lanes(assignments, row, index, lines)
        cuts = [
            (start * self.item, min(1 << (units - start - 1).bit_length(), lanes), units - start)
            for start in range(blocks * block, units, lanes)
        ]
        most = (at_once + 1) * self.vector.count // lanes
        ends = itertools.accumulate(_shares(len(cuts), max(most // self.rows, 1)), initial=0)
        for first, last in itertools.pairwise(ends):
            found = [Segment(row, *cut) for cut in cuts[first:last] for row in range(self.rows)]
            self.postgemm.emit_lanes(assignments, 0, 0, found, last == len(cuts))

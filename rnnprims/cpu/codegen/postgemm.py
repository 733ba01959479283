"""A stage's postgemm, its elementwise work, as a vector kernel.

    kernel(frame, rows, first_block, last_block)

evaluates the stage's assignments for those blocks of units in each of `rows` rows. It works on
whole lines: the lanes past the last unit hold garbage that nothing reads, except in the gate
gradients, where they are set to zero because a GEMM sums over them.
"""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import Assignments, Place, Program
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen import activations
from rnnprims.cpu.codegen.vector import FLOATS, I32, I64, Kernel, Value, bytes_of
from rnnprims.runtime.records import Record


class Frame(Record):
    """The first row of each buffer that a `Place` can name, and the bytes between rows."""

    gates: int
    gates_stride: int
    h: int
    next_h: int
    h_stride: int
    c: int  # the states after h, side by side
    next_c: int
    c_stride: int
    vectors: int
    scalars: int
    part_offsets: int  # int64 table: each part's first byte in the gate row
    hidden_bytes: int  # of one state in `c`, or one vector
    # Backward only.
    units: int  # the width of the stage
    diff_gates: int
    diff_gates_stride: int
    diff_h: int
    diff_c: int
    diff_next_h: int
    diff_next_c: int
    diff_output: int
    diff_stride: int


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": Value.select,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "exp": activations.exp,
    "expm1": activations.expm1,
    "log1p": activations.log1p,
    "sqrt": activations.sqrt,
}


def emit_stages(module: ir.Module, program: Program, dtype: str, backward: bool) -> None:
    """Defines `stage_0`, `stage_1` and so on."""
    for index, stage in enumerate(program.stages):
        with Kernel(module, f"stage_{index}", "*frame rows first_block last_block") as kernel:
            assignments = stage.backward if backward else stage.forward
            _PostgemmEmitter(kernel, program, dtype).emit(assignments)


class _PostgemmEmitter:
    def __init__(self, kernel: Kernel, program: Program, dtype: str) -> None:
        self.kernel = kernel
        self.program = program
        self._field = functools.partial(kernel.field, Frame)
        self.scalar = FLOATS[dtype]
        self.lanes = LINE // bytes_of(self.scalar)
        self.line = ir.VectorType(self.scalar, self.lanes)

    def emit(self, assignments: Assignments) -> None:
        kernel = self.kernel
        _, rows, first_block, last_block = kernel.args
        graph = expr.walk(value for _, value in assignments)
        sources = expr.places(graph)
        origins = {p: self._origin(p) for p in sources + [place for place, _ in assignments]}
        units = self._field("units", I64)

        def emit_blocks(starts: dict[Place, Value], block: Value, count: int) -> None:
            lines = {
                place: [starts[place] + (block + i) * step for i in range(count)]
                for place, (_, _, step) in origins.items()
            }
            loaded = {place: self._load(place, lines[place]) for place in sources}
            values = self._evaluate(graph, loaded, count * self.lanes)
            for place, node in assignments:
                for i, address in enumerate(lines[place]):
                    value = values[node].shuffle(range(i * self.lanes, (i + 1) * self.lanes))
                    if place.buffer == "diff_gates":
                        value = self._lanes_below(units - (block + i) * self.lanes).select(value, 0)
                    address.store(value)

        with kernel.loop(0, rows) as row:
            starts = {p: base + row.index * stride for p, (base, stride, _) in origins.items()}
            # Activations are long chains. LLVM splits a value of two lines into registers, and
            # so interleaves enough of them to keep the pipes full.
            with kernel.loop(first_block, last_block - 1, 2) as pairs:
                emit_blocks(starts, pairs.index, 2)
            with kernel.when(pairs.index < last_block):
                emit_blocks(starts, pairs.index, 1)

    def _origin(self, place: Place) -> tuple[Value, Value | int, int]:
        """Where row 0 and block 0 of a place is, and the bytes to the next row and block."""
        buffer, number, slot = place
        if buffer == "scalar":
            return self._field("scalars") + number * bytes_of(self.scalar), 0, 0
        if buffer == "vector":
            return self._field("vectors") + self._field("hidden_bytes", I64) * number, 0, LINE
        if buffer in ("gates", "diff_gates", "attention"):
            row = "gates" if buffer == "attention" else buffer
            part = (self._field("part_offsets") + 8 * number).load(I64)
            step = 0 if buffer == "attention" else self.program.parts[number].slots * LINE
            return self._field(row) + part + slot * LINE, self._field(f"{row}_stride", I64), step
        state = "c" if number else "h"
        base = self._field(buffer.replace("state", state))
        stride = self._field("diff_stride" if "diff" in buffer else f"{state}_stride", I64)
        return base + self._field("hidden_bytes", I64) * max(number - 1, 0), stride, LINE

    def _load(self, place: Place, lines: list[Value]) -> Value:
        if place.buffer in ("scalar", "attention"):
            return lines[0].load(self.scalar).splat(len(lines) * self.lanes)
        first, *second = (address.load(self.line) for address in lines)
        return first.shuffle(range(len(lines) * self.lanes), *second)

    def _lanes_below(self, count: Value) -> Value:
        lanes = self.kernel.constant(ir.VectorType(I32, self.lanes), range(self.lanes))
        return lanes < count.convert("trunc", I32).splat(self.lanes)

    def _evaluate(
        self, graph: list[Expr], loaded: dict[Place, Value], lanes: int
    ) -> dict[Expr, Value]:
        values: dict[Expr, Value] = {}
        for node in graph:
            product = next((arg for arg in node.args if arg.op == "mul"), None)
            if node.op == "load":
                values[node] = loaded[node.payload]
            elif node.op == "constant":
                values[node] = self.kernel.constant(ir.VectorType(self.scalar, lanes), node.payload)
            elif node.op == "add" and product is not None:
                a, b = (values[factor] for factor in product.args)
                values[node] = a.fma(b, values[node.args[node.args[0] is product]])
            else:
                values[node] = _OPERATIONS[node.op](*(values[arg] for arg in node.args))
        return values

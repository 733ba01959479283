"""A stage's postgemm, its elementwise work, as a vector kernel.

    kernel(frame, first_row, last_row, first_block, last_block)

evaluates the stage's assignments for those blocks of units in those rows; a stage with means must
be given all blocks. It works on whole lines. The lanes past the last unit hold garbage, which is
set to zero where it would enter a mean, or the gate gradients, over which a GEMM sums.
"""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir

from rnnprims.cells import dropout, expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import DRAWS, Assignments, Place, Program, is_uniform
from rnnprims.cells.sweeps import Sweep, count_temporaries, sweeps_of
from rnnprims.conf.blocking import ROWS_PER_VECTOR_SUM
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
    # An int64 table: the first byte of each part in the gate row, of each state in `c`, and of each
    # vector in `vectors`.
    offsets: int
    units: int  # the width of the stage
    temporaries: int
    temporaries_stride: int
    # Backward only.
    diff_gates: int
    diff_gates_stride: int
    diff_h: int
    diff_c: int
    diff_next_h: int
    diff_next_c: int
    diff_output: int
    diff_stride: int
    diff_vectors: int  # sums that the kernel adds to: one for every `ROWS_PER_VECTOR_SUM` rows
    diff_vectors_stride: int
    # From each row of the gates, h and c to the one in the step before. Backward takes that next,
    # and a walk down through memory is one that the hardware does not foresee.
    to_earlier_gates: int
    to_earlier_h: int
    to_earlier_c: int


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
    **{name: getattr(activations, name) for name in (*expr.FUNCTIONS, "sigmoid_slope")},
}


def emit_stages(module: ir.Module, program: Program, dtype: str, backward: bool) -> None:
    """Defines `stage_0`, `stage_1` and so on."""
    arguments = "*frame first_row last_row first_block last_block"
    for index, stage in enumerate(program.stages):
        if not (assignments := stage.backward if backward else stage.forward):
            continue
        with Kernel(module, f"stage_{index}", arguments) as kernel:
            _PostgemmEmitter(kernel, program, dtype, backward).emit(assignments)


def _state(place: Place) -> str:
    """The `Frame`'s name for the buffer that holds this state."""
    return "c" if place.number else "h"


def _first_of(place: Place) -> tuple[Place, int]:
    """Places whose lines lie side by side share the register that holds the address of the first.
    Gives that one, and the bytes from it to this one."""
    if place.buffer == "temporary":
        return place._replace(number=0), place.number * LINE
    return place._replace(slot=0), place.slot * LINE


class _PostgemmEmitter:
    def __init__(self, kernel: Kernel, program: Program, dtype: str, backward: bool) -> None:
        self.kernel, self.backward = kernel, backward
        self.program = program
        self._n_c = (len(program.interface.states) if program.interface else program.n_states) - 1
        self._field = functools.partial(kernel.field, Frame)
        self.scalar = FLOATS[dtype]
        self.lanes = LINE // bytes_of(self.scalar)
        self.line = ir.VectorType(self.scalar, self.lanes)

    def emit(self, assignments: Assignments) -> None:
        sweeps, (_, first_row, last_row, _, _) = sweeps_of(assignments), self.kernel.args
        self._n_temporaries = count_temporaries(assignments)
        pairs = [pair for sweep in sweeps for lists in sweep for pair in lists]
        places = [place for place, _ in pairs] + expr.places(value for _, value in pairs)
        firsts = dict.fromkeys(_first_of(place)[0] for place in places if place.buffer != "shared")
        origins = {place: self._origin(place) for place in firsts}
        self._units, self._steps = self._field("units", I64), {p: o[2] for p, o in origins.items()}
        self._earlier = {
            place: self._field(f"to_earlier_{place.buffer.replace('state', _state(place))}", I64)
            for place in origins
            if self.backward and place.buffer in ("gates", "state")
        }
        with self.kernel.loop(first_row, last_row) as row:
            group = row.index >> (ROWS_PER_VECTOR_SUM.bit_length() - 1)
            self._starts = {
                place: base + (group if self._is_summed(place) else row.index) * stride
                for place, (base, stride, _) in origins.items()
            }
            self._shared: dict[Place, Value] = {}
            for sweep in sweeps:
                self._emit_sweep(sweep)

    def _emit_sweep(self, sweep: Sweep) -> None:
        kernel, (*_, first_block, last_block) = self.kernel, self.kernel.args
        for place, value in sweep.shared:
            self._shared[place] = self._evaluate([value], first_block, 1)[value].lane(0)
        totals = [kernel.constant(self.line, 0)] * len(sweep.means)
        # Activations are long chains. LLVM splits a value of two lines into registers, and
        # so interleaves enough of them to keep the pipes full.
        with kernel.loop(first_block, last_block - 1, 2, totals) as pairs:
            pairs.carried = self._emit_blocks(sweep, pairs.index, 2, pairs.carried)
        with kernel.loop(pairs.index, last_block, 1, pairs.carried) as odd:
            odd.carried = self._emit_blocks(sweep, odd.index, 1, odd.carried)
        share = 1 / self._units.convert("sitofp", self.scalar)
        for (place, _), total in zip(sweep.means, odd.carried, strict=True):
            while (half := total.type.count // 2) > 0:
                total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
            self._shared[place] = total.lane(0) * share

    def _emit_blocks(
        self, sweep: Sweep, block: Value, count: int, totals: list[Value]
    ) -> list[Value]:
        """Each lane of a total sums its own units, block after block."""
        # LLVM would spend seconds on giving each of a large cell's addresses a counter of its own.
        block = block.opaque("r")
        roots = [value for _, value in sweep.assignments + sweep.means]
        values = self._evaluate(roots, block, count * self.lanes)

        def line(node: Expr, index: int, clears_padding: bool) -> Value:
            value = values[node].shuffle(range(index * self.lanes, (index + 1) * self.lanes))
            left = (self._units - (block + index) * self.lanes).convert("trunc", I32)
            is_unit = self._ramp(self.lanes) < left.splat(self.lanes)
            return is_unit.select(value, 0) if clears_padding else value

        for place, node in sweep.assignments:
            for i in range(count):
                address = self._address(place, block, i)
                value = line(node, i, place.buffer == "diff_gates")
                address.store(address.load(self.line) + value if self._is_summed(place) else value)
        for i in range(count):
            totals = [
                t + line(node, i, True) for t, (_, node) in zip(totals, sweep.means, strict=True)
            ]
        return totals

    def _is_summed(self, place: Place) -> bool:
        return place.buffer == "diff_gates" and self.program.parts[place.number].kind == "vectors"

    def _origin(self, place: Place) -> tuple[Value, Value | int, int]:
        """Where row 0 and block 0 of a first place is, and the bytes to the next row and block."""
        (buffer, number, _), n_parts = place, len(self.program.parts)
        if buffer == "scalar":
            return self._field("scalars") + number * bytes_of(self.scalar), 0, 0
        if buffer == "vector":
            return self._field("vectors") + self._offset(n_parts + self._n_c + number), 0, LINE
        if buffer == "temporary":  # all rows of a call use those of its first, which stay in L1
            first = self.kernel.args[1] * self._field("temporaries_stride", I64)
            return self._field("temporaries") + first, 0, self._n_temporaries * LINE
        if self._is_summed(place):
            start = self._offset(number) - self._offset(self.program.vector_places[0][0])
            stride, step = (
                self._field("diff_vectors_stride", I64),
                self.program.parts[number].slots * LINE,
            )
            return self._field("diff_vectors") + start, stride, step
        if buffer in ("gates", "diff_gates", "side", "diff_side", *DRAWS):
            row = "diff_gates" if buffer.startswith("diff") else "gates"
            start = self._offset(number)
            start += 8 * DRAWS.index(buffer) if buffer in DRAWS else 0
            step = self.program.parts[number].slots * LINE
            return self._field(row) + start, self._field(f"{row}_stride", I64), step
        state = _state(place)
        base = self._field(buffer.replace("state", state))
        stride = self._field("diff_stride" if "diff" in buffer else f"{state}_stride", I64)
        return base + self._offset(n_parts + number - 1) if number > 1 else base, stride, LINE

    def _offset(self, index: int) -> Value:
        return (self._field("offsets") + 8 * index).load(I64)

    def _address(self, place: Place, block: Value, later: int = 0) -> Value:
        """Of the place, so many blocks after this one."""
        first, offset = _first_of(place)
        step = self._steps[first]
        return self._starts[first] + block * step + (offset + later * step)

    def _load(self, place: Place, block: Value, lanes: int) -> Value:
        if place.buffer == "shared":
            return self._shared[place].splat(lanes)
        if self._is_summed(place):  # what another stage found is in the sum already
            return self.kernel.constant(ir.VectorType(self.scalar, lanes), 0)
        origin, _ = _first_of(place)
        if is_uniform(place):
            return self._starts[origin].load(self.scalar).splat(lanes)
        if place.buffer in DRAWS:
            key = dropout.site_key(self._starts[origin].load(I32), place.slot).splat(lanes)
            units = (block * self.lanes).convert("trunc", I32).splat(lanes) + self._ramp(lanes)
            return dropout.draw(key, units).convert("sitofp", self.scalar)
        lines = [self._address(place, block, i) for i in range(lanes // self.lanes)]
        for address in lines if origin in self._earlier else ():
            (address + self._earlier[origin]).prefetch()
        first, *second = (address.load(self.line) for address in lines)
        return first.shuffle(range(lanes), *second)

    def _ramp(self, lanes: int) -> Value:
        return self.kernel.constant(ir.VectorType(I32, lanes), range(lanes))

    def _evaluate(self, roots: list[Expr], block: Value, lanes: int) -> dict[Expr, Value]:
        """For so many units from the start of this block."""
        loaded = {place: self._load(place, block, lanes) for place in expr.places(roots)}
        values: dict[Expr, Value] = {}
        for node in expr.walk(roots):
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

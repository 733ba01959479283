"""A stage's postgemm, its elementwise work, as a vector kernel.

    kernel(frame, first_row, last_row, first_block, last_block)

evaluates the stage's assignments for those blocks of units in those rows; a stage with means must
be given all blocks. It works on whole lines. The lanes past the last unit hold garbage, which is
set to zero where it would enter a mean, or the gate gradients, over which a GEMM sums.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from rnnprims.cells import dropout, expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.program import DRAWS, Assignments, Place, Program, is_uniform
from rnnprims.cells.sweeps import Sweep, count_temporaries, sweeps_of
from rnnprims.conf.blocking import ROWS_PER_VECTOR_SUM
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen import activations
from rnnprims.cpu.codegen.vector import (
    FLOATS,
    I32,
    I64,
    Kernel,
    Operand,
    Value,
    bytes_of,
    concatenated,
)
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
    offsets: int  # a table of `frame_offsets`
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


class Segment(NamedTuple):
    """Adjacent units of one line, from a given row and block on."""

    row: int
    start: int  # the bytes of a state before them
    size: int
    units: Operand  # those of the stage that are left from here on. Lanes beyond them are padding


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
            field = functools.partial(kernel.field, Frame)
            emitter = PostgemmEmitter(
                kernel, program, dtype, backward, field, functools.partial(_offset, field)
            )
            emitter.emit_rows(assignments, field("units", I64), *kernel.args[1:])


def _offset(field: Callable[..., Value], index: int) -> Value:
    return (field("offsets") + 8 * index).load(I64)


def _state(place: Place) -> str:
    """The `Frame`'s name for the buffer that holds this state."""
    return "c" if place.number else "h"


def _first_of(place: Place) -> tuple[Place, int]:
    """Places whose lines lie side by side share the register that holds the address of the first.
    Gives that one, and the bytes from it to this one."""
    if place.buffer == "temporary":
        return place._replace(number=0), place.number * LINE
    return place._replace(slot=0), place.slot * LINE


class PostgemmEmitter:
    """Args:
    field: gives a field of the `Frame`, by its name and type.
    offset: gives an entry of its `offsets`.
    """

    def __init__(
        self, kernel: Kernel, program: Program, dtype: str, backward: bool,
        field: Callable[..., Value], offset: Callable[[int], Value],
    ) -> None:  # fmt: skip
        self.kernel, self.program, self.backward = kernel, program, backward
        self._n_c = (len(program.interface.states) if program.interface else program.n_states) - 1
        self._field, self._offset = field, offset
        self.scalar = FLOATS[dtype]
        self.lanes = LINE // bytes_of(self.scalar)
        self.line = ir.VectorType(self.scalar, self.lanes)

    def emit_rows(
        self, assignments: Assignments, units: Value, first_row: Value, last_row: Value,
        first_block: Value, last_block: Value,
    ) -> None:  # fmt: skip
        """Row after row, in whole lines."""
        sweeps = self._open(assignments, first_row)
        with self.kernel.loop(first_row, last_row) as row:
            self._aim(row.index)
            for sweep in sweeps:
                self._emit_sweep(sweep, units, first_block, last_block)

    def emit_lanes(
        self, assignments: Assignments, row: Operand, block: Operand, lanes: Sequence[Segment],
        are_last: bool = False,
    ) -> None:  # fmt: skip
        """All at once, for a stage with no reduction. Their rows add to one sum of the vectors'
        gradients. If they `are_last`, the gate gradients beyond them are zeroed."""
        zero = self.kernel.constant(I64, 0)
        (sweep,) = self._open(assignments, zero)
        self._aim(zero.like(row))
        self._emit_lanes(sweep, zero.like(block), lanes, [])
        end = lanes[-1].start + lanes[-1].size * bytes_of(self.scalar)
        rest = ir.VectorType(self.scalar, -end % LINE // bytes_of(self.scalar))
        for place, _ in assignments if are_last and rest.count else ():
            if place.buffer == "diff_gates" and not self._is_summed(place):
                for later in range(1 + lanes[-1].row):
                    address = self._address(place, zero.like(block), Segment(later, end, 0, 0))
                    address.store(self.kernel.constant(rest, 0))

    def _open(self, assignments: Assignments, first_row: Value) -> list[Sweep]:
        sweeps, self._first_row = sweeps_of(assignments), first_row
        self._n_temporaries = count_temporaries(assignments)
        pairs = [pair for s in sweeps for pair in s.shared + s.assignments + s.reductions]
        places = [place for place, _ in pairs] + expr.places(value for _, value in pairs)
        firsts = dict.fromkeys(_first_of(place)[0] for place in places if place.buffer != "shared")
        self._origins = {place: self._origin(place) for place in firsts}
        self._earlier = {
            place: self._field(f"to_earlier_{place.buffer.replace('state', _state(place))}", I64)
            for place in firsts
            if self.backward and place.buffer in ("gates", "state")
        }
        return sweeps

    def _aim(self, row: Value) -> None:
        group = row >> (ROWS_PER_VECTOR_SUM.bit_length() - 1)
        self._starts = {
            place: base + (group if self._is_summed(place) else row) * stride
            for place, (base, stride, _) in self._origins.items()
        }
        self._shared: dict[Place, Value] = {}

    def _emit_sweep(self, sweep: Sweep, units: Value, first: Value, last: Value) -> None:
        kernel = self.kernel
        for place, value in sweep.shared:
            self._shared[place] = self._evaluate([value], first, [Segment(0, 0, 1, 1)])[value].lane(
                0
            )

        def emit_blocks(block: Value, count: int, totals: list[Value]) -> list[Value]:
            # LLVM would spend seconds on giving each of a large cell's addresses its own counter.
            block = block.opaque("r")
            left = (units - (block + index) * self.lanes for index in range(count))
            lines = [Segment(0, index * LINE, self.lanes, n) for index, n in enumerate(left)]
            return self._emit_lanes(sweep, block, lines, totals)

        totals = [kernel.constant(self.line, 0)] * len(sweep.reductions)
        # Activations are long chains. LLVM splits a value of two lines into registers, and
        # so interleaves enough of them to keep the pipes full.
        with kernel.loop(first, last - 1, 2, totals) as pairs:
            pairs.carried = emit_blocks(pairs.index, 2, pairs.carried)
        with kernel.loop(pairs.index, last, 1, pairs.carried) as odd:
            odd.carried = emit_blocks(odd.index, 1, odd.carried)
        share = 1 / units.convert("sitofp", self.scalar)
        for (place, _), total in zip(sweep.reductions, odd.carried, strict=True):
            total = total.fold(operator.add)
            self._shared[place] = total * share if place in sweep.means else total

    def _emit_lanes(
        self, sweep: Sweep, block: Value, lanes: Sequence[Segment], totals: list[Value]
    ) -> list[Value]:
        """Each lane of a total sums its own units, block after block."""
        roots = [value for _, value in sweep.assignments + sweep.reductions]
        values = self._evaluate(roots, block, lanes)
        starts = itertools.accumulate((each.size for each in lanes), initial=0)
        pairs = list(zip(lanes, starts, strict=False))

        def cut(node: Expr, each: Segment, start: int, clears_padding: bool) -> Value:
            value = values[node].shuffle(range(start, start + each.size))
            if not clears_padding or (isinstance(each.units, int) and each.units >= each.size):
                return value
            left = block.like(each.units).convert("trunc", I32)
            return (self._ramp(each.size) < left.splat(each.size)).select(value, 0)

        for place, node in sweep.assignments:
            for each, start in pairs:
                address = self._address(place, block, each)
                value = cut(node, each, start, place.buffer == "diff_gates")
                address.store(address.load(value.type) + value if self._is_summed(place) else value)
        for each, start in pairs:
            terms = (cut(node, each, start, True) for _, node in sweep.reductions)
            totals = list(map(operator.add, totals, terms))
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
            first = self._first_row * self._field("temporaries_stride", I64)
            return self._field("temporaries") + first, 0, self._n_temporaries * LINE
        if self._is_summed(place):
            start = self._offset(number) - self._offset(self.program.vector_places[0][0])
            stride = self._field("diff_vectors_stride", I64)
            step = self.program.parts[number].slots * LINE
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

    def _address(self, place: Place, block: Value, lanes: Segment) -> Value:
        first, offset = _first_of(place)
        (_, stride, step), (later, inside) = self._origins[first], divmod(lanes.start, LINE)
        start = self._starts[first]
        if lanes.row and not self._is_summed(place):
            start += stride * lanes.row
        return start + block * step + (offset + later * step + inside)

    def _load(self, place: Place, block: Value, lanes: Segment) -> Value:
        kind, first = ir.VectorType(self.scalar, lanes.size), lanes._replace(start=0)
        if place.buffer == "shared":
            return self._shared[place].splat(lanes.size)
        if self._is_summed(place):  # what another stage found is in the sum already
            return self.kernel.constant(kind, 0)
        origin, _ = _first_of(place)
        if is_uniform(place):
            return self._address(origin, block.like(0), first).load(self.scalar).splat(lanes.size)
        if place.buffer in DRAWS:
            key = dropout.site_key(
                self._address(origin, block.like(0), first).load(I32), place.slot
            )
            unit = (block * self.lanes + lanes.start // bytes_of(self.scalar)).convert("trunc", I32)
            units = unit.splat(lanes.size) + self._ramp(lanes.size)
            return dropout.draw(key.splat(lanes.size), units).convert("sitofp", self.scalar)
        address = self._address(place, block, lanes)
        if origin in self._earlier and lanes.start % LINE == 0:
            (address + self._earlier[origin]).prefetch()
        return address.load(kind)

    def _ramp(self, lanes: int) -> Value:
        return self.kernel.constant(ir.VectorType(I32, lanes), range(lanes))

    def _evaluate(
        self, roots: list[Expr], block: Value, lanes: Sequence[Segment]
    ) -> dict[Expr, Value]:
        """For all these lanes side by side."""
        loaded = {
            place: concatenated([self._load(place, block, each) for each in lanes])
            for place in expr.places(roots)
        }
        kind = ir.VectorType(self.scalar, 1 << (sum(each.size for each in lanes) - 1).bit_length())
        values: dict[Expr, Value] = {}
        for node in expr.walk(roots):
            if node.op == "load":
                values[node] = loaded[node.payload]
            else:
                values[node] = compute(self.kernel, kind, node, values)
        return values


def compute(kernel: Kernel, kind: ir.Type, node: Expr, values: dict[Expr, Value]) -> Value:
    """Any node but a load, from those before it."""
    product = next((arg for arg in node.args if arg.op == "mul" and not arg.payload), None)
    if node.op == "constant":
        return kernel.constant(kind, node.payload)
    if node.op == "add" and product is not None:
        a, b = (values[factor] for factor in product.args)
        return a.fma(b, values[node.args[node.args[0] is product]])
    return _OPERATIONS[node.op](*(values[arg] for arg in node.args))

"""A tile's whole recurrence, forward or backward, as one function: see `conf.matrix`.

    run(job, tile, scratch)

Every value is a block of lanes, which LLVM cuts into vectors. No size is compiled in. Lanes beyond
the last unit repeat it, so they are finite if it is, and their gradients are 0.
"""

import itertools
from collections.abc import Sequence

from llvmlite import ir

from rnnprims.cells.expr import Expr
from rnnprims.cells.matrix import LETTERS, Strip
from rnnprims.cells.program import Place
from rnnprims.conf.matrix import TILED, MatrixPass
from rnnprims.conf.target import LINE
from rnnprims.cpu.codegen.postgemm import compute
from rnnprims.cpu.codegen.quantize import from_bfloat16, to_bfloat16
from rnnprims.cpu.codegen.rows import transposed
from rnnprims.cpu.codegen.vector import FLOATS, I16, I32, I64, POINTER, Kernel, Value, bytes_of
from rnnprims.runtime.records import Record, layout_of

_AHEAD = 4  # steps, by which lines are prefetched
_WINDOW = 8  # steps that are transposed at once, of an array that has time last
_ELEMENTS = FLOATS | {"float16": I16, "bfloat16": I16}


class MatrixJob(Record):
    """After it come the address of each array with its strides in elements, and then the scalars as
    doubles."""

    kernel: int
    pool: int
    borrows: int
    threads: int
    scratch: int
    scratch_bytes: int  # of each thread
    first: int  # the time of step 0, and what each step adds to it
    onward: int
    chunk: int
    t: int
    n: int
    g: int
    h: int
    i: int
    u: int
    tiles: int  # this and the next have a word for each of `TILED`
    tiles_g: int
    tiles_h: int
    tiles_u: int
    parts: int
    parts_g: int
    parts_h: int
    parts_u: int


def emit_matrix(module: ir.Module, plan: MatrixPass, lanes: int) -> None:
    """`tile` points to its index along each of `TILED`, and then to its part along each."""
    with Kernel(module, "run", "*job *tile *scratch") as kernel:
        tile, zero = _TileEmitter(kernel, plan, lanes), kernel.constant(I64, 0)
        steps, chunk = (kernel.field(MatrixJob, name, I64) for name in ("t", "chunk"))
        tile.emit(plan.enter, zero, zero, zero)
        if not plan.is_backward:
            with kernel.loop(0, steps) as step:
                tile.emit(plan.step, step.index, zero, zero)
        else:
            chunks = (steps + chunk - 1) // chunk
            with kernel.loop(0, (chunks - 1) * chunk) as step:
                slots = (step.index + chunk - 1) // chunk, step.index // chunk + 1
                tile.emit(plan.advance, step.index, *slots)
            with kernel.loop(0, chunks) as back:
                slot = chunks - 1 - back.index  # those after it are free again
                start = slot * chunk
                count = (steps - start).at_most(chunk)
                with kernel.loop(0, count - 1) as step:
                    here = slot + step.index
                    tile.emit(plan.advance, start + step.index, here, here + 1)
                with kernel.loop(0, count) as step:
                    index = count - 1 - step.index
                    tile.emit(plan.step, start + index, slot + index, zero, -_AHEAD)
        tile.emit(plan.leave, zero, zero, zero)


class _TileEmitter:
    def __init__(self, kernel: Kernel, plan: MatrixPass, lanes: int) -> None:
        self.kernel, self.plan, self.lanes = kernel, plan, lanes
        self.block = ir.VectorType(FLOATS[plan.dtype], lanes)
        self._spare = kernel.local(8 * lanes)  # for units that are not side by side
        self._windows = {  # each after a line that has the time at which it starts
            number: kernel.local(LINE + 8 * _WINDOW * lanes) + LINE
            for number, array in enumerate(plan.arrays)
            if array.axes.endswith("u t") and "i" not in array.axes and not array.lacks
        }
        for window in self._windows.values():
            (window + -LINE).store(kernel.constant(I64, -1))
        job, tile, self._scratch = kernel.args
        self._sizes = sizes = {letter: kernel.field(MatrixJob, letter, I64) for letter in LETTERS}
        self._first, self._onward = (kernel.field(MatrixJob, n, I64) for n in ("first", "onward"))
        where = {a: (tile + 8 * j).load(I64) for j, a in enumerate(TILED + TILED.upper())}
        where["u"], self._where = where["u"] * lanes, where
        self._valid = (sizes["u"] - where["u"]).at_most(lanes)
        words = (job + offset for offset in itertools.count(layout_of(MatrixJob)[1], 8))
        self._starts, self._strides = list[Value](), list[dict[str, Value]]()
        for array in plan.arrays:
            start = next(words).load(POINTER)
            given = [next(words).load(I64) for _ in array.dimensions]
            self._strides.append(strides := array.strides(given, sizes.__getitem__))
            self._starts.append(sum((where[a] * strides[a] for a in where if a in strides), start))
        self._scalars = [next(words).load(FLOATS["float64"]) for _ in range(plan.n_scalars)]

    def emit(
        self, strips: Sequence[Strip], step: Value, slot: Value, next_slot: Value,
        ahead: int = _AHEAD,
    ) -> None:  # fmt: skip
        kernel, values, time = self.kernel, dict[Expr, Value](), self._first + step * self._onward
        places = [n.payload for strip in strips for n in strip.nodes if n.op == "load"]
        self._at: dict[Place, Value] = {}
        self._time, self._later = time, time + self._onward * (1 if ahead > 0 else -1)
        for place in dict.fromkeys([*places, *(p for strip in strips for p, _ in strip.stores)]):
            if place.buffer == "array":
                self._aim(place, time, ahead)
            elif place.buffer not in ("scalar", "owns"):
                offset = self.plan.offset(place, self._sizes["i"], (slot, next_slot))
                self._at[place] = self._scratch + offset * bytes_of(self.block)
        for strip in strips:
            if not strip.loops:
                self._emit_strip(strip, values, step.like(0))
                continue
            zeros = [kernel.constant(self.block, 0)] * len(strip.sums)
            with kernel.loop(0, self._sizes["i"], 1, zeros) as loop:
                inside = values | dict(zip(strip.sums, loop.carried, strict=True))
                self._emit_strip(strip, inside, loop.index)
                totals = (Expr("add", (node.args[0], node)) for node in strip.sums)
                loop.carried = [compute(kernel, self.block, total, inside) for total in totals]
            values |= zip(strip.sums, loop.carried, strict=True)

    def _aim(self, place: Place, time: Value, ahead: int) -> None:
        start, strides = self._starts[place.number], self._strides[place.number]
        start = start + strides["slot"] * place.slot if place.slot else start
        self._at[place] = start = start + time * strides["t"] if "t" in strides else start
        if "t" in strides and "u" in strides:
            later = start + self._onward * strides["t"] * ahead
            size = self.lanes * bytes_of(_ELEMENTS[self.plan.arrays[place.number].dtype])
            for offset in range(0, size, LINE):
                (later + offset).prefetch()

    def _emit_strip(self, strip: Strip, values: dict[Expr, Value], inner: Value) -> None:
        for node in strip.nodes:
            if node.op == "load":
                values[node] = self._load(node.payload, inner)
            else:
                values[node] = compute(self.kernel, self.block, node, values)
        for place, node in strip.stores:
            if place.buffer != "array":
                self._address(place, inner).store(values[node])
                continue
            with self.kernel.when(self._is_owner(place)):
                self._store(place, inner, values[node])

    def _is_owner(self, place: Place) -> Value:
        indices = map(self._where.__getitem__, self.plan.repeats(place.number))
        return sum(indices, self._valid.like(0)) < 1

    def _address(self, place: Place, inner: Value) -> Value:
        if not self.plan.has_inner(place):
            return self._at[place]
        is_array = place.buffer == "array"
        stride = self._strides[place.number]["i"] if is_array else bytes_of(self.block)
        return self._at[place] + inner * stride

    def _load(self, place: Place, inner: Value) -> Value:
        if place.buffer == "scalar":
            return (
                self._scalars[place.number].convert("fptrunc", self.block.element).splat(self.lanes)
            )
        if place.buffer == "owns":
            count = self._valid if "u" in self._strides[place.number] else inner.like(1)
            count = self._is_owner(place).select(count, 0)
            ramp = self.kernel.constant(ir.VectorType(I32, self.lanes), range(self.lanes))
            counts = ramp < count.convert("trunc", I32).splat(self.lanes)
            return counts.select(self.kernel.constant(self.block, 1), 0)
        address = self._address(place, inner)
        if place.buffer != "array":
            return address.load(self.block)
        dtype, stride = self.plan.arrays[place.number].dtype, self._strides[place.number].get("u")
        element = _ELEMENTS[dtype]
        if stride is None:
            return _widened(address.load(element), dtype).splat(self.lanes)
        if place.number in self._windows:
            address, stride = self._through_window(place, address, True)
        is_dense = self._is_dense(stride, element)
        with self.kernel.loop(0, is_dense.select(inner.like(0), self.lanes)) as lane:
            source = address + lane.index.at_most(self._valid - 1) * stride
            (self._spare + lane.index * bytes_of(element)).store(source.load(element))
        block = is_dense.select(address, self._spare).load(ir.VectorType(element, self.lanes))
        return _widened(block, dtype)

    def _store(self, place: Place, inner: Value, value: Value) -> None:
        address = self._address(place, inner)
        array, stride = self.plan.arrays[place.number], self._strides[place.number].get("u")
        element = _ELEMENTS[array.dtype]
        if stride is None and array.lacks:
            return address.store(address.load(element) + value.fold(Value.__add__))
        value = _narrowed(value + self._load(place, inner) if array.lacks else value, array.dtype)
        if stride is None:
            return address.store(value.lane(0))
        if place.number in self._windows:
            address, stride = self._through_window(place, address, False)
        is_dense = self._is_dense(stride, element)
        is_dense.select(address, self._spare).store(value)
        with self.kernel.loop(0, is_dense.select(0, self._valid)) as lane:
            source = self._spare + lane.index * bytes_of(element)
            (address + lane.index * stride).store(source.load(element))
        if place.number in self._windows:
            is_last = (self._time ^ self._later) & -_WINDOW
            with self.kernel.when(self._has_window(place) & is_last.compare("!=", 0)):
                self._transpose(place, False)

    def _has_window(self, place: Place) -> Value:
        element = _ELEMENTS[self.plan.arrays[place.number].dtype]
        is_whole = (self._time | (_WINDOW - 1)) < self._sizes["t"]
        return self._is_dense(self._strides[place.number]["t"], element) & is_whole

    def _through_window(self, place: Place, address: Value, reads: bool) -> tuple[Value, Value]:
        """Where this step's units are, and their stride."""
        window, has_window = self._windows[place.number], self._has_window(place)
        if reads:
            start, held = self._time & -_WINDOW, window + -LINE
            with self.kernel.when(has_window & held.load(I64).compare("!=", start)):
                held.store(start)
                self._transpose(place, True)
        size = bytes_of(_ELEMENTS[self.plan.arrays[place.number].dtype])
        row = window + (self._time & (_WINDOW - 1)) * (size * self.lanes)
        stride = has_window.select(size, self._strides[place.number]["u"])
        return has_window.select(row, address), stride

    def _transpose(self, place: Place, reads: bool) -> None:
        """Between the array and its window, square by square."""
        element = _ELEMENTS[self.plan.arrays[place.number].dtype]
        size, stride = bytes_of(element), self._strides[place.number]["u"]
        start = self._starts[place.number] + (self._time & -_WINDOW) * size
        with self.kernel.loop(0, self._valid, _WINDOW) as lane:
            window = self._windows[place.number] + lane.index * size
            theirs = [start + (lane.index + unit) * stride for unit in range(_WINDOW)]
            ours = [window + step * size * self.lanes for step in range(_WINDOW)]
            sources, targets = (theirs, ours) if reads else (ours, theirs)
            rows = transposed([each.load(ir.VectorType(element, _WINDOW)) for each in sources])
            for address, target, row in zip(theirs, targets, rows, strict=True):
                target.store(row)
                (address + (self._later - self._time) * LINE).prefetch()

    def _is_dense(self, stride: Value, element: ir.Type) -> Value:
        return stride.compare("==", bytes_of(element)) & (self._valid >= self.lanes)


def _widened(value: Value, dtype: str) -> Value:
    if dtype == "float16":
        return value.convert("bitcast", ir.HalfType()).convert("fpext", FLOATS["float32"])
    return from_bfloat16(value) if dtype == "bfloat16" else value


def _narrowed(value: Value, dtype: str) -> Value:
    if dtype == "float16":
        return value.convert("fptrunc", ir.HalfType()).convert("bitcast", I16)
    return to_bfloat16(value, False) if dtype == "bfloat16" else value

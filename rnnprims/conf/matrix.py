"""One pass of a `MatrixProgram`: its arrays, its phases, and its memory, for both engines.

A *tile* is one block of units of one row and head. Its states stay in a thread's scratch through
all of time. Forward keeps nothing for backward, which first runs the states forward again and keeps
one for each *chunk* of steps. It then takes the chunks from the last, and recomputes the states
within each. With chunks of sqrt(T) steps, a thread holds 2 sqrt(T) states of one tile.

A value that lacks the units is held in every lane, and one that lacks an axis of heads in every
tile along it. Each then has a share of its gradient, and the first *owns* it: it alone returns it.

    buffer        number
    array         array     the call's, at this step
    state         given     that enters the step; `next_state` leaves it
    kept          given     an input that is the same at every step, or a function of such
    diff          given     the gradient of a state, or the sum of a kept input's
    scalar        scalar
    owns          array     1 in the lanes that own an element of it, and 0 in the others
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.derive import gradients
from rnnprims.cells.expr import Expr
from rnnprims.cells.matrix import Axes, MatrixProgram, Strip, count_slots, is_given, strips_of
from rnnprims.cells.program import Place
from rnnprims.conf.layout import ceil_div, dtype_of
from rnnprims.conf.target import Target

TILED = "nghu"  # the axes along which tiles lie
ITEMS_PER_CORE = 4
_CACHED_BYTES = 1 << 20
_VECTORS, _MOST_BYTES = 4, 128  # of a block: its sums hide the latency, and its state fits in L1


def most_lanes(target: Target, itemsize: int, keeps_state: bool = True) -> int:
    """Of a CPU's block of units."""
    nbytes = _VECTORS * target.vector_bytes
    return (min(nbytes, _MOST_BYTES) if keeps_state else nbytes) // itemsize


class MatrixSizes(NamedTuple):
    t: int
    n: int
    g: int
    h: int
    i: int
    u: int

    def of(self, letter: str) -> int:
        return getattr(self, letter)

    def shape(self, axes: Axes) -> tuple[int, ...]:
        shape = []
        for word in axes.split():
            size = 1
            for letter in word:
                size *= int(letter) if letter.isdigit() else getattr(self, letter)
            shape.append(size)
        return tuple(shape)

    def tiles(self, lanes: int) -> tuple[int, ...]:
        return self.n, self.g, self.h, ceil_div(self.u, lanes)


class MatrixArray(NamedTuple):
    """A gradient that several tiles share starts from zeros, and they add to it. It then has a
    dimension in front for each of the axes that it `lacks`, with a *part* for each run of tiles."""

    axes: Axes
    dtype: str
    lacks: str = ""

    @property
    def dimensions(self) -> list[str]:
        return [*self.lacks.upper(), *self.axes.split()]

    def strides(self, given: Sequence[Any], size: Callable[[str], Any]) -> dict[str, Any]:
        """The bytes along each letter, and along "slot", from the elements along each dimension."""
        found, itemsize = {}, dtype_of(self.dtype).itemsize
        for letters, stride in zip(self.dimensions, given, strict=True):
            for index, letter in enumerate(letters):
                later = (int(a) if a.isdigit() else size(a) for a in letters[index + 1 :])
                name = "slot" if letter in "23456789" else letter
                found[name] = math.prod(later, start=stride * itemsize)
        return found


class MatrixPass:
    """Its arrays are those given, and then those returned. Backward has their gradients in place of
    the latter, and then the gradients that are `wanted`.

    Args:
        dtypes: of the given arrays. If one is float64, all are.
        wanted: None for the forward pass.
        single: the axes of rows and heads that have the size 1. Forward, time may be one: the step
            then reads and writes the states in their arrays.

    Attributes:
        enter, step, leave: what a tile does first, at each step, and last.
        advance: backward, a step that computes only the states.
    """

    def __init__(
        self, program: MatrixProgram, dtypes: Sequence[str], wanted: Sequence[bool] | None = None,
        single: str = "",
    ) -> None:  # fmt: skip
        self.dtype = "float64" if "float64" in dtypes else "float32"
        self.is_backward, self.n_scalars = wanted is not None, program.n_scalars
        axes = [*(port.axes for port in program.given), *(each for each, _ in program.returned)]
        dtypes = [*dtypes, *(dtypes[like] for _, like in program.returned)]
        self.arrays = [MatrixArray(*pair) for pair in zip(axes, dtypes, strict=True)]
        self._tiled = [a for a in TILED if a == "u" or (a in "".join(axes) and a not in single)]
        count, n_states = len(program.given), len(program.new)
        self.n_read = len(axes) if self.is_backward else count  # it writes the other arrays
        homes = [
            Place("array" if "t" in axes[k] + single else "state" if k < n_states else "kept", k)
            for k in range(count)
        ]
        load = functools.cache(lambda _, k, slot: expr.load(homes[k]._replace(slot=slot)))
        ours = expr.rewrite(
            [*program.results, *program.new], lambda n: load(*n.payload) if is_given(n) else None
        )
        returned = [ours[value] for value in (*program.results, *program.new)]
        first_last = len(axes) - n_states  # the array of the first of the last states
        enter = {p: expr.load(Place("array", p.number)) for p in homes if p.buffer != "array"}
        advance = {Place("next_state", k): ours[value] for k, value in enumerate(program.new)}
        outputs = [Place("array", count + j, slot) for j, slot in program.slots]
        leave = {Place("array", first_last + k): expr.load(homes[k]) for k in range(n_states)}
        if "t" in single:
            advance, leave = dict(zip(leave, advance.values(), strict=True)), {}
        step = advance | dict(zip(outputs, returned, strict=False))
        if wanted is not None:
            diffs = [Place("diff", k) for k in range(n_states)]
            enter |= dict(zip(diffs, map(self._share, leave), strict=True))
            slopes = [*map(self._share, outputs), *map(expr.load, diffs)]
            inner = expr.inner_nodes(expr.walk(returned), self.has_inner)
            seeds = [
                (v, expr.inner_sum(slope) if self.has_inner(place) and v not in inner else slope)
                for v, slope, place in zip(returned, slopes, outputs + diffs, strict=True)
            ]
            found, step, leave = gradients(seeds, has_inner=self.has_inner), {}, {}
            for k, home in enumerate(homes):
                slope, diff = found.get(home, expr.as_expr(0)), Place("diff", k)
                if home.buffer == "state":
                    step[diff] = slope
                if wanted[k]:
                    array = self._add_gradient(k)
                    if home.buffer == "kept":
                        enter[diff], step[diff] = expr.as_expr(0), slope + expr.load(diff)
                    if home.buffer != "array":
                        leave[array] = expr.load(diff)
                        continue
                    for slot in range(count_slots(axes[k])):
                        own = found.get(home._replace(slot=slot), expr.as_expr(0))
                        step[array._replace(slot=slot)] = own
        advance, step = self._hoisted(enter, advance if self.is_backward else {}, step)
        self._offsets: dict[Place, tuple[int, int]] = {}
        self._slot = self._place([place for place in enter if place.buffer == "state"])
        self._kept = self._place([place for place in enter if place.buffer != "state"])
        phases = enter, advance, step, leave
        self.enter, self.advance, self.step, self.leave = map(self._strips, phases)
        texts = [f"{[*phase]} {expr.listing(phase.values())}" for phase in phases]
        self.listing = repr((self.arrays, self._tiled, self.is_backward, self.n_scalars, texts))

    def has_inner(self, place: Place) -> bool:
        is_shaped = place.buffer not in ("scalar", "owns")
        return is_shaped and "i" in self.arrays[place.number].axes

    def lanes(self, target: Target, units: int) -> int:
        most = most_lanes(target, dtype_of(self.dtype).itemsize)
        return min(most, max(1 << (units - 1).bit_length(), 8))

    def repeats(self, index: int) -> str:
        """The axes along which lanes and tiles hold the same elements of this array."""
        axes, _, lacks = self.arrays[index]
        return "".join(a for a in self._tiled if a not in axes + lacks)

    def _share(self, place: Place) -> Expr:
        """Each lane's, of the gradient of something that is returned."""
        return expr.where(expr.load(Place("owns", place.number)) > 0, expr.load(place), 0)

    def _add_gradient(self, index: int) -> Place:
        (axes, dtype, _), lacks = self.arrays[index], self.repeats(index)
        self.arrays.append(MatrixArray(axes, self.dtype if lacks else dtype, lacks))
        return Place("array", len(self.arrays) - 1)

    def _hoisted(
        self, enter: dict[Place, Expr], *phases: dict[Place, Expr]
    ) -> list[dict[Place, Expr]]:
        """A function of kept inputs alone, such as exp(A), is computed on entry, and kept too."""
        first: dict[Expr, Expr] = {}  # each such node, as the entry computes it

        def kept(node: Expr) -> Expr | None:
            if node.op == "load" and node.payload.buffer in ("kept", "scalar"):
                first[node] = enter.get(node.payload, node)
            elif node.op not in ("load", "inner_sum", "incoming") and all(
                a in first for a in node.args
            ):
                first[node] = Expr(node.op, tuple(first[arg] for arg in node.args), node.payload)
            read = expr.places([node]) if node in first and node.op in expr.FUNCTIONS else ()
            if not (likes := [place for place in read if place.buffer == "kept"]):
                return None
            place = max(likes, key=self.has_inner)._replace(slot=len(enter))
            enter[place] = first[load := expr.load(place)] = first[node]
            return load

        ours = expr.rewrite([value for phase in phases for value in phase.values()], kept)
        return [{place: ours[value] for place, value in phase.items()} for phase in phases]

    def _place(self, places: list[Place]) -> tuple[int, int]:
        """One after another. An offset or a size (a, b) stands for a + b * inner blocks."""
        flat = wide = 0
        for place in places:
            self._offsets[place] = flat, wide
            flat, wide = (flat, wide + 1) if self.has_inner(place) else (flat + 1, wide)
        return flat, wide

    def _strips(self, phase: Mapping[Place, Expr]) -> tuple[Strip, ...]:
        plain = expr.without_marks(phase.values())
        return strips_of(tuple((p, plain[value]) for p, value in phase.items()), self.has_inner)

    def offset(self, place: Place, inner: Any, slots: Sequence[Any]) -> Any:
        """In blocks, within a thread's scratch. `slots` are those of the state and of the next."""
        if place.buffer in ("kept", "diff"):
            return inner * self._offsets[place][1] + self._offsets[place][0]
        flat, wide = self._offsets[Place("state", place.number)]
        return self._end(inner, slots[place.buffer == "next_state"]) + inner * wide + flat

    def _end(self, inner: Any, slots: Any) -> Any:
        kept, slot = (inner * wide + flat for flat, wide in (self._kept, self._slot))
        return kept + slot * slots

    def scratch(self, sizes: MatrixSizes, lanes: int) -> tuple[int, int]:
        """The steps of a chunk, and the bytes of one thread. If a tile's states are small beside
        the arrays and stay in the cache, one chunk has them all, which saves a run through time."""
        block = lanes * dtype_of(self.dtype).itemsize
        is_small = self._end(sizes.i, sizes.t) * block <= min(_CACHED_BYTES, self.room(sizes) // 8)
        chunk = sizes.t if is_small else math.isqrt(sizes.t)
        slots = ceil_div(sizes.t, chunk) + chunk if self.is_backward else 1
        return chunk, max(self._end(sizes.i, slots), 1) * block

    def _bytes(self, sizes: MatrixSizes) -> list[int]:
        return [math.prod(sizes.shape(a.axes)) * dtype_of(a.dtype).itemsize for a in self.arrays]

    def room(self, sizes: MatrixSizes) -> int:
        """The bytes that all scratch may take. The parts of shared gradients may take as many."""
        return sum(self._bytes(sizes)) // 2

    def split(self, sizes: MatrixSizes, lanes: int, cores: int) -> dict[str, int]:
        """The parts along each tiled axis. They do not depend on the call's threads, and so neither
        do the gradients' bits."""
        parts, items, nbytes = {}, ITEMS_PER_CORE * cores, self._bytes(sizes)
        room = self.room(sizes)
        for letter, count in zip(TILED, sizes.tiles(lanes), strict=True):
            shared = [index for index, array in enumerate(self.arrays) if letter in array.lacks]
            each = sum([nbytes[index] for index in shared])
            parts[letter] = part = min(count, items, 1 + room // each if each else count)
            items, room = ceil_div(items, part), room - each * (part - 1)
            for index in shared:
                nbytes[index] *= part
        return parts

"""Cuts a graph with shaped values into *phases*, each of which runs through all of time.

Shaped values belong to the odd *levels*, each a `MatrixProgram`. Flat ones belong to the even
levels, each a general program. A value has the lowest level that its arguments allow, and reaches
a later one as a named array of (T, N, width). The first and the last phase are flat. Each flat
phase's y is the next one's x, which has one unused column, and so keeps the form of the call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.matrix import MatrixPort, MatrixProgram, Phase
from rnnprims.cells.pieces import Given
from rnnprims.cells.program import Origin, Place, Program

GridShape: TypeAlias = tuple[int, ...]  # (heads, inner, units)


def broadcast(shapes: Sequence[GridShape]) -> GridShape:
    whole = tuple(map(max, zip(*shapes, strict=True)))
    if any(a not in (1, b) for shape in shapes for a, b in zip(shape, whole, strict=True)):
        raise TraceError(f"equations: expected shapes that broadcast, found {sorted({*shapes})}")
    return whole


def _word(shape: GridShape) -> str:
    return "".join(letter for letter, size in zip("giu", shape, strict=True) if size > 1) or "1"


class PhaseCutter:
    """`old` and `new` are the states, and `shapes` has the nodes that are not flat."""

    def __init__(
        self, old: Sequence[Expr], new: Sequence[Expr], outputs: Sequence[Expr],
        shapes: Mapping[Expr, GridShape], width: Callable[[Expr], int],
    ) -> None:  # fmt: skip
        self._old, self._new, self._outputs = old, new, outputs
        self._shapes, self._width = shapes, width
        nodes = expr.walk([*old, *new, *outputs])
        # Each phase computes these for itself: no array can hold them, or none need.
        self._own: set[Expr] = set()
        fixed, slopes = set[Expr](), expr.dependents(nodes, lambda n: n.op == "incoming", "custom")
        self._of_matrix = {state for state in old if state in shapes}
        self._whole: set[Expr] = set()  # whose gradients must not come in parts
        for node in nodes:
            is_elementwise = node.op not in (*expr.ACROSS_UNITS, "source", "draw", "spread")
            kind = node.payload.kind if node.op == "source" else ""
            if node.op == "custom" and not expr.has_linear_rule(node):
                self._whole.add(node)
            elif kind == "vector" or (is_elementwise and fixed.issuperset(node.args)):
                fixed.add(node)
            if {node.op, kind} & {*expr.COMPARISONS, "draw"} or node in fixed or node in slopes:
                self._own.add(node)
            is_carried = node in self._whole or not self._of_matrix.isdisjoint(node.args)
            if node in shapes and node.op != "shaped" and is_carried:
                self._of_matrix.add(node)
        self._levels = self._find_levels(nodes)
        self._names: dict[Expr, str] = {}  # of the values that pass between phases

    def _find_levels(self, nodes: list[Expr]) -> dict[Expr, int]:
        levels, new = dict[Expr, int](), dict(zip(self._old, self._new, strict=True))
        for _ in range(len(new) + 2):
            before = dict(levels)
            for node in nodes:
                args = [new[node]] if node in new else node.args
                level = max((levels.get(arg, 0) for arg in args), default=0)
                level += node.op == "shaped"
                is_bound = node in self._shapes or node not in self._own
                levels[node] = level + (is_bound and level % 2 != (node in self._shapes))
            if levels == before:
                return levels
        raise TraceError(
            "equations: expected a shaped state to return to itself only through elementwise work "
            "and inner_sum, found a dense layer, a mean, cat, split, shaped or a flat state between"
        )

    def phases(self, flat: Callable[..., Program], n_scalars: int) -> tuple[Phase, ...]:
        """`flat` makes a program from its level, old and new states, outputs and side inputs."""
        last = (max(self._levels.values()) + 1) // 2 * 2
        found = []
        for level in range(last, -1, -1):
            states = [k for k, state in enumerate(self._old) if self._levels[state] == level]
            values = [value for value in self._names if self._levels[value] == level]
            if level % 2 and (states or values):
                found.append(self._matrix_phase(level, states, values, n_scalars))
            elif states or values or level in (0, last):
                found.append(self._flat_phase(level, states, values, level == last, flat))
        return tuple(found[::-1])

    def _name(self, value: Expr) -> str:
        return self._names.setdefault(value, f"value {len(self._names)}")

    def _flat_phase(
        self, level: int, states: list[int], values: list[Expr], is_last: bool,
        flat: Callable[..., Program],
    ) -> Phase:  # fmt: skip
        outputs = self._outputs if is_last else [expr.as_expr(0), *values]
        names = [*map(self._name, values), *(f"y {j}" for j in range(1, len(outputs) * is_last))]
        copies = {
            self._old[k]: Expr("source", payload=self._old[k].payload._replace(key=index))
            for index, k in enumerate(states)
        }
        old, inputs = [*copies.values()], dict[str, int]()

        def is_given(node: Expr) -> bool:
            return self._levels.get(node, level) < level and node not in self._own

        for node in expr.walk([*(self._new[k] for k in states), *outputs], is_given):
            if is_given(node):
                inputs[self._name(node)] = width = self._width(node)
                copies[node] = Expr("source", payload=Given("input", len(inputs), width))
            elif node not in copies:
                copies[node] = Expr(node.op, tuple(copies[arg] for arg in node.args), node.payload)
        new = [copies[self._new[k]] for k in states]
        if not states:  # every program has one
            old = new = [Expr("source", payload=Given("state", 0, 1))]
        program = flat(level, old, new, [copies[value] for value in outputs], inputs)
        return Phase(program, (*states,), program.side_inputs, (*names,))

    def _matrix_phase(
        self, level: int, states: list[int], values: list[Expr], n_scalars: int
    ) -> Phase:
        shapes = self._shapes
        ports, inputs = list[MatrixPort](), list[str | Origin]()

        def load(front: str, shape: GridShape) -> Expr:
            ports.append(MatrixPort("cell", front + _word(shape)))
            return expr.load(Place("given", len(ports) - 1))

        def placed(node: Expr, like: GridShape | None = None) -> tuple[Expr, GridShape]:
            """A flat value is (1, 1, units), unless it is part of one that `shaped` has."""
            width = self._width(node)
            return node, like if like and width > 1 else shapes.get(node, (1, 1, width))

        def arguments(node: Expr, shape: GridShape) -> list[tuple[Expr, GridShape]]:
            if node.op == "shaped":
                return [placed(node.args[0], shape)]
            return [placed(arg, None if node in shapes else shape) for arg in node.args]

        def is_given(node: Expr, shape: GridShape) -> bool:
            is_earlier = self._levels[node] < level and node not in self._own
            is_held = shapes.get(node) != shape or node in self._of_matrix
            return node.op == "source" or (is_earlier and is_held)

        copies = {placed(self._old[k]): load("n ", shapes[self._old[k]]) for k in states}
        roots = [placed(value) for value in (*(self._new[k] for k in states), *values)]
        pending = roots[::-1]
        while pending:
            node, shape = key = pending.pop()
            if key in copies:
                continue
            args = [] if is_given(*key) else arguments(*key)
            if missing := [arg for arg in args if arg not in copies]:
                pending += key, *missing
            elif is_given(*key):
                inputs.append(node.payload.key if node in self._own else self._name(node))
                copies[key] = load("" if node in self._own else "t n ", shape)
            elif node.op == "shaped" or (node.op == "inner_sum" and args[0][1][1] == 1):
                copies[key] = copies[args[0]]
            else:
                copies[key] = Expr(node.op, tuple(copies[arg] for arg in args), node.payload)
        ours, count = expr.with_rounded_products([copies[root] for root in roots]), len(states)
        outputs = tuple(f"t n {_word(shapes[value])}" for value in values)
        program = MatrixProgram((*ports,), outputs, ours[:count], ours[count:], n_scalars)
        sizes = broadcast([shape for _, shape in copies])
        for node, shape in copies:
            if node in self._whole and not is_given(node, shape) and shape[::2] != sizes[::2]:
                raise TraceError(
                    f"custom_gradient: expected a multiple of g for a value of shape {shape}, "
                    f"which lacks the heads or the units of {sizes}. Or apply it before shaped"
                )
        return Phase(program, (*states,), (*inputs,), (*map(self._name, values),), sizes)

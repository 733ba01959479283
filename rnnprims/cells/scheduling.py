"""Orders the `pieces` of a general cell into stages, and gives each its place in the gate row.

A stage works on one width. It computes *roots*: operands, new states, outputs, and numbers that a
stage of another width needs. Such a number is stored in all units of its own stage, and read from
the first. Its gradient comes back the same way, through a *relay* part of each stage that reads it.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.derive import derive_backward, gradients
from rnnprims.cells.dropout import MOST_SITES
from rnnprims.cells.expr import Expr
from rnnprims.cells.pieces import Cutter, Leaf, scalar
from rnnprims.cells.program import PART_KINDS, Link, Origin, Part, Place, Stage, is_uniform


class _Sized(NamedTuple):
    """A node, as the stages of one width compute it. Nodes refuse ==, so search by hash."""

    node: Expr
    width: int


@dataclass(eq=False)
class _Run:
    """A part that has yet to get its number. Its `slots` are nodes."""

    kind: str
    width: int
    slots: list[Any] = field(default_factory=list)
    operands: list[_Sized] = field(default_factory=list)  # whose products are still to be added


@dataclass(eq=False)
class _Draft:
    width: int
    operand: _Sized | None = None
    target: _Run | None = None
    origins: tuple[Origin, ...] = ()
    roots: dict[_Sized, None] = field(default_factory=dict)


class Scheduler:
    """Attributes:
    parts, stages: as in a `Program`.
    states, inputs, outputs: as in its `Interface`.
    """

    def __init__(self, pieces: Cutter) -> None:
        self._scalars, self._runs = pieces.scalars, dict[object, _Run]()
        self._run_of: dict[Expr, _Run] = {}  # of each affine node and leaf in the gate row
        self._stored: dict[_Sized, _Run] = {}
        self._needs: dict[_Sized, tuple[set[_Run], list[_Sized]]] = {}
        nodes = expr.walk(piece.value for piece in pieces.states + pieces.outputs)
        states, outputs = self._with_h_first(pieces, nodes)
        self._numbers = {(s.array, s.column): index for index, s in enumerate(states)}
        for node in nodes:
            self._place(node)
        results: list[Any] = [(_Sized(p.value, p.width), i) for i, p in enumerate(states)]
        written = [self._run(("output", i), "output", p.width) for i, p in enumerate(outputs)]
        results += [
            (_Sized(p.value, p.width), run) for p, run in zip(outputs, written, strict=True)
        ]
        drafts = self._schedule([value for value, _ in results])
        self._write(drafts, results, y_is_h=len(outputs) < len(pieces.outputs))
        self.states = tuple(Link(p.array, p.column, p.width, i) for i, p in enumerate(states))
        self.outputs = tuple(
            Link(p.array, p.column, p.width, self._index(r))
            for p, r in zip(outputs, written, strict=True)
        )
        self.inputs = tuple(
            Link(leaf.source.key, leaf.column, leaf.width, self._index(run))
            for leaf, run in self._runs.items()
            if isinstance(leaf, Leaf)
        )

    @staticmethod
    def _with_h_first(pieces: Cutter, nodes: list[Expr]) -> tuple[list[Any], list[Any]]:
        """Only h is multiplied where it lies, and y can be read from it. Gives the states, and the
        outputs that need a part."""
        y = [piece for piece in pieces.outputs if piece.array == 0]
        work = dict.fromkeys(((p.array, p.column) for p in pieces.states), 0)
        for node in (node for node in nodes if node.op == "affine"):
            for leaf in (arg.payload for arg in node.args if arg.op == "leaf"):
                if leaf.source.kind == "state":
                    work[leaf.source.key, leaf.column] += leaf.width * node.payload.width

        # The first state is the one that is y, or else the one with the most products.
        def is_y(state: Any) -> bool:
            return len(y) == 1 and y[0].value is state.value and y[0].width == state.width

        states = sorted(pieces.states, key=lambda s: (not is_y(s), -work[s.array, s.column]))
        return states, pieces.outputs[is_y(states[0]) :]

    def _run(self, key: object, kind: str, width: int) -> _Run:
        return self._runs.setdefault(key, _Run(kind, width))

    def _is_h(self, value: _Sized) -> bool:
        leaf = value.node.payload
        is_state = value.node.op == "leaf" and leaf.source.kind == "state"
        return (
            is_state
            and not self._numbers[leaf.source.key, leaf.column]
            and leaf.width == value.width
        )

    def _store(self, value: _Sized) -> _Sized:
        if value not in self._stored:
            self._stored[value] = self._run(("stored", len(self._stored)), "operand", value.width)
        return value

    def _place(self, node: Expr) -> None:
        """Accumulators of one width with the same operands are the slots of one part."""
        payload = node.payload
        if node.op == "affine":
            operands = [_Sized(a, k) for a, (_, k) in zip(node.args, payload.products, strict=True)]
            key = payload.width, bool(payload.of_x), *operands
            run = self._run(key, "input" if payload.of_x else "recurrent", payload.width)
            run.operands = [
                value if self._is_h(value) else self._store(value) for value in operands
            ]
        elif node.op == "leaf" and payload.source.kind == "vector":
            run = self._run(("vectors", payload.width), "vectors", payload.width)
        elif node.op == "leaf" and payload.source.kind == "input":
            run = self._run(payload, "side" if payload.source.key else "x", payload.width)
        else:
            if node.op == "custom":  # its rule must see the whole of its gradient
                self._store(_Sized(node, payload))
            elif node.op == "leaf" and payload.source.kind == "draw":
                self._run("keys", "keys", 1)
            return
        run.slots.append(node)
        self._run_of[node] = run

    def _foreign(self, node: Expr, width: int) -> _Sized | None:
        """The number that this node is, if only a stage of another width can compute it."""
        own = node.payload if node.op in ("total", "custom") else width
        own = node.payload.width if node.op in ("leaf", "affine") else own
        return None if own == width else _Sized(node, own)

    def _walk(self, value: _Sized, at_hand: Any = ()) -> list[Expr]:
        """The nodes that the value's stage reads or computes."""

        def is_read(node: Expr) -> bool:
            is_known = node.op == "affine" or _Sized(node, value.width) in at_hand
            return is_known or self._foreign(node, value.width) is not None

        return expr.walk([value.node], is_read)

    def _schedule(self, results: list[_Sized]) -> list[_Draft]:
        """Each product that can run starts a stage, which takes all roots that are then ready."""
        pending = [*results, *self._stored]
        for value in pending:  # which grows
            nodes = self._walk(value)
            numbers = [n for node in nodes if (n := self._foreign(node, value.width)) is not None]
            pending += [self._store(number) for number in numbers if number not in self._stored]
            sums = {
                self._run_of[n]
                for n in nodes
                if n.op == "affine" and n.payload.width == value.width
            }
            self._needs[value] = sums, numbers
        drafts: list[_Draft] = []
        done: set[_Sized] = set()
        pending = list(dict.fromkeys(pending))
        added = {run: 0 for run in self._runs.values() if run.operands}

        def is_ready(value: _Sized) -> bool:
            sums, numbers = self._needs[value]
            return added.keys().isdisjoint(sums) and done.issuperset(numbers)

        while pending:
            operands = ((run, run.operands[count]) for run, count in added.items())
            run, operand = next(
                ((r, o) for r, o in operands if o in done or self._is_h(o)), (None, None)
            )
            if run is None:
                ready = [value for value in pending if is_ready(value)]
                draft = _Draft(next((v for v in ready if v in self._stored), ready[0]).width)
            else:
                origins = tuple(node.payload.products[added[run]][0] for node in run.slots)
                draft, added[run] = _Draft(run.width, operand, run, origins), added[run] + 1
                if added[run] == len(run.operands):
                    del added[run]
            draft.roots = {v: None for v in pending if v.width == draft.width and is_ready(v)}
            done.update(draft.roots)
            pending = [value for value in pending if value not in done]
            drafts.append(draft)
        return drafts

    def _index(self, run: _Run) -> int:
        return self._order.index(run)

    def _write(self, drafts: list[_Draft], results: list[Any], y_is_h: bool) -> None:
        """Parts are numbered before the relays are known, so those are put last but for vectors."""
        self._order = sorted(self._runs.values(), key=lambda run: PART_KINDS.index(run.kind))
        forward, relays = self._assignments(drafts, results)
        if relays:  # which moves the vectors
            first = sum(run.kind != "vectors" for run in self._order)
            self._order[first:first] = [_Run("relay", drafts[stage].width) for stage, _ in relays]
            forward, _ = self._assignments(drafts, results)
        self.parts = tuple(map(_part, self._order)) or (Part("operand", width=1),)
        through = {}
        for number, (stage, source) in enumerate(relays):
            share = drafts[stage].width / self.parts[source].width
            through[stage, source] = first + number, scalar(self._scalars, share)
        stages = list(map(self._stage, drafts, forward))
        widths = [value.width for value, place in results if isinstance(place, int)]
        self.stages = derive_backward(self.parts, stages, widths, y_is_h, through)

    def _stage(self, draft: _Draft, assignments: dict[Place, Expr]) -> Stage:
        value, target = draft.operand, self._index(draft.target) if draft.target else None
        operand = None if value is None or self._is_h(value) else self._index(self._stored[value])
        return Stage(operand, target, tuple(assignments.items()), (), draft.width, draft.origins)

    def _assignments(
        self, drafts: list[_Draft], results: list[Any]
    ) -> tuple[list[dict[Place, Expr]], list[tuple[int, int]]]:
        """Each stage's; and the pairs of a stage and a number's part that need a relay."""
        forward, relays, at_hand = [], [], set[_Sized]()
        for index, draft in enumerate(drafts):
            copies: dict[Expr, Expr] = {}
            for node in (node for value in draft.roots for node in self._walk(value, at_hand)):
                if node not in copies:
                    copies[node] = self._in_stage(node, draft.width, at_hand, copies)
            stored = [value for value in draft.roots if value in self._stored]
            assignments = {
                Place("gates", self._index(self._stored[v])): copies[v.node] for v in stored
            }
            for value, place in results:
                if value in draft.roots:
                    is_state = isinstance(place, int)
                    place = (
                        Place("next_state", place)
                        if is_state
                        else Place("gates", self._index(place))
                    )
                    assignments[place] = copies[value.node]
            at_hand.update(stored)
            seeds = [(value, expr.load(Place("diff_output"))) for value in assignments.values()]
            relays += [
                (index, p.number) for p in gradients(seeds, is_uniform) if p.buffer == "side"
            ]
            forward.append(assignments)
        return forward, relays

    def _in_stage(
        self, node: Expr, width: int, at_hand: set[_Sized], copies: dict[Expr, Expr]
    ) -> Expr:
        if (number := self._foreign(node, width)) is not None:
            return expr.load(Place("side", self._index(self._stored[number])))
        if (value := _Sized(node, width)) in at_hand:
            return expr.load(Place("gates", self._index(self._stored[value])))
        if node in self._run_of:
            run = self._run_of[node]
            slot = next(index for index, other in enumerate(run.slots) if other is node)
            if run.kind != "vectors":
                return expr.load(Place("gates", self._index(run), slot))
            earlier = (r for r in self._order[: self._index(run)] if r.kind == "vectors")
            return expr.load(Place("vector", sum(len(r.slots) for r in earlier) + slot))
        if node.op != "leaf":
            payload = None if node.op in ("total", "custom") else node.payload
            return Expr(node.op, tuple(copies[arg] for arg in node.args), payload)
        source, column, _ = node.payload
        if source.kind == "state":
            return expr.load(Place("state", self._numbers[source.key, column]))
        site = source.key.slot + column * MOST_SITES  # each piece has a mask of its own
        return expr.load(Place(source.key.buffer, self._index(self._runs["keys"]), site))


def _part(run: _Run) -> Part:
    part = Part(run.kind, len(run.slots) or 1, width=run.width)
    payloads = [n.payload for n in run.slots]
    if run.kind == "vectors":
        return replace(part, rows=tuple(p.source.key._replace(unit=p.column) for p in payloads))
    if run.kind in ("input", "recurrent"):
        of_x = tuple(payload.of_x for payload in payloads if payload.of_x)
        return replace(part, of_x=of_x, rows=tuple(payload.bias for payload in payloads))
    return part

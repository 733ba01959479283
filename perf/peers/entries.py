"""Enters the peers in a race, and keeps note of those that cannot take part."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import numpy as np

from perf.peers import Unsupported
from perf.problem import Problem
from perf.report import Table, show
from perf.shapes import Shape
from perf.timing import FLOAT32_TOLERANCE, Contender, fastest_form

Forms = Callable[[Problem, int], Sequence[Contender]]  # given a problem and a thread count


class Entries:
    def __init__(self, present: Mapping[str, ModuleType]) -> None:
        """Each of the `present` peers is entered in float32."""
        self._entries: dict[str, tuple[Forms, float]] = {}
        self._absent: dict[tuple[str, str], set[str]] = defaultdict(set)
        for name, peer in present.items():
            self.add(name, peer.inference)

    def add(self, name: str, forms: Forms, tolerance: float = FLOAT32_TOLERANCE) -> None:
        self._entries[name] = forms, tolerance

    def field(
        self, problem: Problem, threads: int, ours: str, expected: Sequence[np.ndarray]
    ) -> dict[str, Contender]:
        """The fastest form of each that can run the problem. All must give `expected`."""
        field = {}
        for name, (forms, tolerance) in self._entries.items():
            label = f"{problem.shape.name}, {ours} against {name}"
            try:
                field[name] = fastest_form(label, forms(problem, threads), expected, tolerance)
            except Unsupported as reason:
                self._absent[name, str(reason)].add(problem.shape.name)
        return field

    def absences(self, shapes: Sequence[Shape]) -> Table:
        rows = [
            {
                "peer": name,
                "reason": reason,
                "shapes": ", ".join(shape.name for shape in shapes if shape.name in absent),
            }
            for (name, reason), absent in sorted(self._absent.items())
        ]
        return Table("Where a peer is absent", show(str, "peer", "reason", "shapes"), rows)

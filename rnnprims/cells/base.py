"""The base class of all cells, built in or user-defined."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from rnnprims.cells.expr import Expr, TraceError
from rnnprims.cells.program import Program
from rnnprims.cells.staging import program_of
from rnnprims.cells.trace import Step


class Cell:
    """One step of a recurrence. A subclass names its gates and states, and writes `equations`.

    Attributes:
        gates: the names of the gates, in their order in the plain weights.
        states: the names of the states. The first is the output, h.
    """

    gates: ClassVar[Sequence[str]] = ()
    states: ClassVar[Sequence[str]] = ("h",)

    def equations(self, step: Step) -> Expr | Sequence[Expr]:
        """Returns the new states, in the order of `states`, from the values that `step` offers. It
        is called on symbolic values when a network is made, and never on data."""
        raise TraceError(f"cell: {type(self).__name__} does not define equations(self, step)")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Traced(Cell):
    """Stands for a cell as it once was traced, whatever becomes of the values that it read.

    Args:
        programs: by `reverse` and `training`.
    """

    def __init__(self, cell: Cell, programs: Mapping[tuple[bool, bool], Program]) -> None:
        self.programs, self._text = programs, repr(cell)
        vars(self).update(gates=tuple(cell.gates), states=tuple(cell.states))

    def __repr__(self) -> str:
        return self._text


def trace(cell: Cell, reverse: bool, training: bool = False) -> Program:
    """The program of `cell` for the first direction of a network, or for the second."""
    if isinstance(cell, Traced):
        return cell.programs[reverse, training]
    for attribute in ("gates", "states"):
        names = getattr(cell, attribute)
        if not (
            isinstance(names, tuple | list)
            and names
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names)
        ):
            raise TraceError(
                f"cell: expected {type(cell).__name__}.{attribute} to be a tuple of distinct "
                f"names, found {names!r}"
            )
    step = Step(cell.gates, len(cell.states), reverse, training)
    return program_of(step._trace, cell.equations(step))

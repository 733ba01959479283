"""The base class of all cells, built in or user-defined."""

import copy
from collections.abc import Mapping, Sequence
from typing import ClassVar

from rnnprims.cells.expr import Expr, TraceError, as_expr, checked_size, walk
from rnnprims.cells.general import GENERAL_OPERATIONS, general_program
from rnnprims.cells.program import Program
from rnnprims.cells.staging import check_graph, program_of
from rnnprims.cells.trace import NetworkSizes, Step


class Cell:
    """One step of a recurrence. A subclass names its gates and states, and writes `equations`.

    Attributes:
        gates: the names of the gates, in their order in the plain weights.
        states: the names of the states. The first is h. A dict gives each its width, or None for H,
            or its shape (heads, inner, units).
    """

    gates: ClassVar[Sequence[str]] = ()
    states: ClassVar[Sequence[str] | Mapping[str, int | tuple[int, int, int] | None]] = ("h",)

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
        vars(self).update(gates=tuple(cell.gates), states=copy.copy(cell.states))

    def __repr__(self) -> str:
        return self._text


_ANY_SIZES = NetworkSizes(1, 1)


def trace(
    cell: Cell, reverse: bool, training: bool = False, sizes: NetworkSizes = _ANY_SIZES
) -> Program:
    """The program of `cell` for the first direction of a network, or for the second."""
    if isinstance(cell, Traced):
        return cell.programs[reverse, training]
    for attribute in ("gates", "states"):
        names = getattr(cell, attribute)
        if not (
            isinstance(names, (tuple, list, dict) if attribute == "states" else (tuple, list))
            and (names or attribute == "gates")
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names)
        ):
            raise TraceError(
                f"cell: expected {type(cell).__name__}.{attribute} to be a tuple of distinct "
                f"names, found {names!r}"
            )
    step = Step(cell.gates, len(cell.states), reverse, training, sizes)
    returned, found = cell.equations(step), step._trace
    values = returned if isinstance(returned, tuple | list) else (returned,)
    if returned is None or len(values) != found.n_states:
        raise TraceError(f"equations must return the {found.n_states} new state(s)")
    if step._unused_gates:
        raise TraceError(f"the gates {step._unused_gates} are never summed")
    states = list(map(as_expr, values))
    operands = (p.operand for p in found.products if p.operand_part is not None)
    roots = [*states, *found.outputs, *found.layers, *operands]
    check_graph(found, roots, nodes := walk(roots))
    given = cell.states if isinstance(cell.states, dict) else dict.fromkeys(cell.states)
    has_widths = any(width is not None for width in given.values())
    has_widths |= bool(found.widths or found.side_widths or found.outputs)
    if cell.gates and not has_widths and GENERAL_OPERATIONS.isdisjoint(node.op for node in nodes):
        return program_of(found, states)
    usual = [found.projection_size or sizes.hidden_size] + [sizes.hidden_size] * (len(given) - 1)
    shapes = [
        _shape(f"states[{name!r}]", default if size is None else size)
        for (name, size), default in zip(given.items(), usual, strict=True)
    ]
    return general_program(found, sizes, shapes, states)


def _shape(name: str, size: object) -> tuple[int, ...]:
    is_shape = isinstance(size, tuple) and len(size) == 3
    return tuple(checked_size(name, each) for each in (size if is_shape else [size]))  # type: ignore[attr-defined]

"""The options that `Rnn`, `Lstm` and `Gru` share: an activation for each role, and clipping."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from rnnprims.cells.activations import Activation, Activations
from rnnprims.cells.base import Cell
from rnnprims.cells.expr import Expr, clamp
from rnnprims.cells.trace import Step
from rnnprims.runtime import options


def limit(step: Step, x: Expr, bound: float | None) -> Expr:
    """`x` within plus or minus `bound`, if there is one."""
    if bound is None:
        return x
    high = step.scalar(bound)
    return clamp(x, -high, high)


@dataclass(frozen=True, kw_only=True, repr=False)
class StandardCell(Cell, options.Checked):
    """A cell whose activations are options, one per role.

    Attributes:
        default_activations: the name for each role, where `activations` is not given.
    """

    default_activations: ClassVar[tuple[str, ...]]

    activations: Activations | None = None
    reverse_activations: Activations | None = None
    clip: float | None = options.checked(None, options.or_off, options.real)

    def __post_init__(self) -> None:
        first = self._per_role("activations", self.activations, self.default_activations)
        second = self._per_role("reverse_activations", self.reverse_activations, first)
        reverse = None if second == first else second
        options.settle(self, activations=first, reverse_activations=reverse)
        super().__post_init__()

    def _per_role(self, name: str, given: object, default: Sequence) -> tuple[Activation, ...]:
        roles = len(self.default_activations)
        given = default if given is None else given
        entries: list = list(given) if isinstance(given, tuple | list) else [given]
        if len(entries) not in (1, roles):
            raise ValueError(f"{name}: expected one per role ({roles}), found {len(entries)}")
        chosen = [item if isinstance(item, Activation) else Activation(item) for item in entries]
        return tuple(chosen * (roles // len(chosen)))

    def roles(self, reverse: bool) -> tuple[Activation, ...]:
        """The activation of each role, in the first direction or the second."""
        chosen = self.reverse_activations if reverse else None
        return self._per_role("activations", chosen or self.activations, ())

    def _gate(self, step: Step, role: int, total: Expr) -> Expr:
        return self.roles(step.reverse)[role](step, limit(step, total, self.clip))

    def __repr__(self) -> str:
        plain = type(self)()
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed = [f"{key}={val!r}" for key, val in values.items() if val != getattr(plain, key)]
        return f"{type(self).__name__}({', '.join(changed)})"

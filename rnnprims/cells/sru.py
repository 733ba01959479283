"""The SRU of Lei et al., "Simple Recurrent Units for Highly Parallelizable Recurrence", 2018."""

from dataclasses import dataclass

from rnnprims.cells.base import Cell
from rnnprims.cells.expr import Expr, sigmoid
from rnnprims.cells.trace import Step
from rnnprims.runtime import options


@dataclass(frozen=True, kw_only=True)
class Sru(Cell, options.Checked):
    """A cell whose gates see the old c through peepholes alone, with a highway from its input.

        n, f, r = x W + b
        F = sigmoid(f + pf * c)             R = sigmoid(r + pr * c)
        c' = F * c + (1 - F) * n
        h' = R * c' + (1 - R) * highway_scale * x

    Its states are h and c. Its weights are `layer` (C, G, H), `bias` (G, H) and `peephole` (2, H),
    where G is 3, or 4 with `project_input`.

    Args:
        project_input: the highway carries a fourth gate's x W + b, not x. That is needed unless
            each layer's input is H wide.
        highway_scale: the paper's scaling correction, which it sets to sqrt(1 + 2 exp(b)) for the
            initial bias b of r.
    """

    states = ("h", "c")

    project_input: bool = options.checked(False, options.flag)
    highway_scale: float = options.checked(1.0, options.real)

    def __post_init__(self) -> None:
        super().__post_init__()
        gates = ("candidate", "forget", "reset", "highway")[: 4 if self.project_input else 3]
        options.settle(self, gates=gates)

    def equations(self, step: Step) -> tuple[Expr, Expr]:
        candidate, f, r, *projected = step.inputs()
        c, (peep_f, peep_r) = step.states[1], step.vectors("peephole", 2)
        f, r = sigmoid(f + peep_f * c), sigmoid(r + peep_r * c)
        c = candidate + f * (c - candidate)
        highway = step.scalar(self.highway_scale) * (projected[0] if projected else step.x)
        return highway + r * (c - highway), c

"""The vanilla (Elman) cell."""

from dataclasses import dataclass

from rnnprims.cells.activations import StandardCell
from rnnprims.cells.expr import Expr
from rnnprims.cells.trace import Step


@dataclass(frozen=True, kw_only=True, repr=False)
class Rnn(StandardCell):
    """h = activation(x W + h U + b). Its one activation is tanh by default."""

    gates = ("hidden",)
    default_activations = ("tanh",)

    def equations(self, step: Step) -> Expr:
        (total,) = step.sums(step.h)
        return self._gate(step, 0, total)

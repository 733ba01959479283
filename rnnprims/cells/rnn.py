"""The vanilla (Elman) cell."""

from dataclasses import dataclass

from rnnprims.cells.expr import Expr
from rnnprims.cells.standard import StandardCell
from rnnprims.cells.trace import Step


@dataclass(frozen=True, kw_only=True, repr=False)
class Rnn(StandardCell):
    """The vanilla RNN: `h = activation(x W + h U + b)`.

    Its weights are `layer` (C, 1, H), `iter` (H, 1, H) and `bias` (1, H).

    Args:
        activations: a name or a `cells.Activation`; "tanh" by default.
        reverse_activations: the same for the second direction, where it differs from the first.
        clip: the limit on each gate's whole pre-activation. None or 0 means no limit.
    """

    gates = ("hidden",)
    default_activations = ("tanh",)

    def equations(self, step: Step) -> Expr:
        (total,) = step.sums(step.h)
        return self._gate(step, 0, total)

"""The gated recurrent unit, in its classic and linear-before-reset forms, and AUGRU."""

from dataclasses import dataclass

from rnnprims.cells.expr import Expr
from rnnprims.cells.standard import StandardCell
from rnnprims.cells.trace import Step
from rnnprims.runtime import options

_GATE, _CANDIDATE = range(2)


@dataclass(frozen=True, kw_only=True, repr=False)
class Gru(StandardCell):
    """A GRU, with the gates update, reset and candidate, and the state h.

    Its weights are `layer` (C, 3, H), `iter` (H, 3, H) and `bias` (4, H), or (3, H) unless it is
    linear before reset.

    Args:
        linear_before_reset: the reset gate scales `h U + b'`, as in PyTorch and cuDNN, and the
            bias has b' as a fourth row. Otherwise it scales h before the product.
        attention: AUGRU, whose update gate is scaled by 1 minus the call's `attention`, (T, N).
        activations: those of the gates and the candidate, or one for both, as names or
            `cells.Activation`s. By default "sigmoid" and "tanh".
        reverse_activations: the same for the second direction, where it differs from the first.
        clip: the limit on each gate's whole pre-activation. None or 0 means no limit.
    """

    gates = ("update", "reset", "candidate")
    default_activations = ("sigmoid", "tanh")

    linear_before_reset: bool = options.checked(True, options.flag)
    attention: bool = options.checked(False, options.flag)

    def equations(self, step: Step) -> Expr:
        h = step.h
        if self.linear_before_reset:
            (x_u, x_r, x_o), (h_u, h_r, h_o) = step.split_sums(
                h, "update", "reset", "candidate", biased=["candidate"]
            )
            update = x_u + h_u
            candidate = x_o + self._gate(step, _GATE, x_r + h_r) * h_o
        else:
            update, reset = step.sums(h, "update", "reset")
            (candidate,) = step.sums(self._gate(step, _GATE, reset) * h, "candidate")
        update = self._gate(step, _GATE, update)
        if self.attention:
            update = (1 - step.attention) * update
        return update * h + (1 - update) * self._gate(step, _CANDIDATE, candidate)

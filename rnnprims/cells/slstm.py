"""The sLSTM of Beck et al., "xLSTM: Extended Long Short-Term Memory", 2024."""

from dataclasses import dataclass

from rnnprims.cells.activations import Activation
from rnnprims.cells.base import Cell
from rnnprims.cells.expr import Expr, exp, maximum, minimum, sigmoid, tanh, where
from rnnprims.cells.trace import Step
from rnnprims.runtime import options


@dataclass(frozen=True, kw_only=True)
class SLstm(Cell, options.Checked):
    """An LSTM with an exponential input gate. The state n normalises c, and both are kept divided
    by exp(m), so that nothing overflows.

        i, f, z, o = x W + h U + b
        m' = max(m + log(sigmoid(f)), i), or i where n is 0, as it is at the start
        I = exp(i - m')                     F = exp(min(m + log(sigmoid(f)) - m', 0))
        c' = F * c + I * tanh(z)            n' = F * n + I
        h' = sigmoid(o) * c' / n'

    Its states are h, c, n and m. Its weights are `layer` (C, 4, H), `iter` (H / heads, 4, H) and
    `bias` (4, H).

    Args:
        heads: the blocks on the diagonal of the recurrent weights. It must divide H.
    """

    gates = ("input", "forget", "candidate", "output")
    states = ("h", "c", "n", "m")

    heads: int = options.checked(1, options.integer, 1)

    def equations(self, step: Step) -> tuple[Expr, Expr, Expr, Expr]:
        h, c, n, m = step.states
        i, f, candidate, o = step.sums(h, heads=self.heads)
        decayed = m - Activation("softplus")(step, -f)  # m + log(sigmoid(f))
        m = where(n > 0, maximum(decayed, i), i)  # n is 0 before the first step
        i, f = exp(i - m), exp(minimum(decayed - m, 0))
        c, n = f * c + i * tanh(candidate), f * n + i
        return sigmoid(o) * c / n, c, n, m

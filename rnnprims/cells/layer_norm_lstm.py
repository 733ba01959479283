"""The LSTM of Ba, Kiros and Hinton, "Layer Normalization", 2016."""

from rnnprims.cells.expr import Expr, sigmoid, tanh
from rnnprims.cells.layer_norm_cell import LayerNormCell
from rnnprims.cells.trace import Step


class LayerNormLstm(LayerNormCell):
    """An LSTM that normalises its input sums, its recurrent sums, and c on its way to h.

        i, f, n, o = input_gain * LN(x W + b) + recurrent_gain * LN(h U) + shift
        c' = sigmoid(f) * c + sigmoid(i) * tanh(n)
        h' = sigmoid(o) * tanh(cell_gain * LN(c') + cell_shift)

    Its states are h and c. Beside `layer` (C, 4, H), `iter` (H, 4, H) and `bias` (4, H), it has
    `input_gain`, `recurrent_gain` and `shift`, each (4, H), and `cell_gain` and `cell_shift`, each
    (1, H).

    Args:
        zoneout: the chance that a unit of h, or of c, keeps its old value in training.
        recurrent_dropout: in training, the fraction of h that the recurrent product does not see.
        eps: what is added to each variance.
    """

    gates = ("input", "forget", "candidate", "output")
    states = ("h", "c")

    def equations(self, step: Step) -> tuple[Expr, Expr]:
        h, c = step.states
        inputs, recurrent = self._split_sums(step)
        terms = (
            step.vectors("shift", 4, init=0),
            self._normalised(inputs, step.vectors("input_gain", 4, init=1)),
            self._normalised(recurrent, step.vectors("recurrent_gain", 4, init=1)),
        )
        i, f, candidate, o = (shift + x + r for shift, x, r in zip(*terms, strict=True))
        new_c = sigmoid(f) * c + sigmoid(i) * tanh(candidate)
        (scaled,) = self._normalised((new_c,), step.vectors("cell_gain", 1, init=1))
        new_h = sigmoid(o) * tanh(scaled + step.vectors("cell_shift", 1, init=0)[0])
        return self._zoned_out(step, h, new_h), self._zoned_out(step, c, new_c)

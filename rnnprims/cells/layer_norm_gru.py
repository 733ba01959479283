"""The GRU of Ba, Kiros and Hinton, "Layer Normalization", 2016."""

from rnnprims.cells.expr import Expr, sigmoid, tanh
from rnnprims.cells.layer_norm_cell import LayerNormCell
from rnnprims.cells.trace import Step


class LayerNormGru(LayerNormCell):
    """A GRU that normalises its input and recurrent sums: the two gates together, and the candidate
    on its own. s1 to s4 are the rows of `shift`.

        X = input_gain * LN(x W + b)        R = recurrent_gain * LN(h U)
        u = sigmoid(Xu + Ru + s1)           r = sigmoid(Xr + Rr + s2)
        h' = (1 - u) * h + u * tanh(Xn + s3 + r * (Rn + s4))

    Its state is h. Beside `layer` (C, 3, H), `iter` (H, 3, H) and `bias` (3, H), it has
    `input_gain` and `recurrent_gain`, each (3, H), and `shift` (4, H).

    Args:
        zoneout: the chance that a unit of h keeps its old value in training.
        recurrent_dropout: in training, the fraction of h that the recurrent product does not see.
        eps: what is added to each variance.
    """

    gates = ("update", "reset", "candidate")

    def equations(self, step: Step) -> Expr:
        def normalised(sums: tuple[Expr, ...], name: str) -> list[Expr]:
            gains = step.vectors(name, 3, init=1)
            return self._normalised(sums[:2], gains[:2]) + self._normalised(sums[2:], gains[2:])

        inputs, recurrent = self._split_sums(step)
        x_u, x_r, x_o = normalised(inputs, "input_gain")
        h_u, h_r, h_o = normalised(recurrent, "recurrent_gain")
        b_u, b_r, b_x, b_h = step.vectors("shift", 4, init=0)
        update = sigmoid(b_u + x_u + h_u)
        candidate = tanh(b_x + x_o + sigmoid(b_r + x_r + h_r) * (b_h + h_o))
        return self._zoned_out(step, step.h, (1 - update) * step.h + update * candidate)

"""The minGRU of Feng et al., "Were RNNs All We Needed?", 2024."""

from dataclasses import dataclass

from rnnprims.cells.base import Cell
from rnnprims.cells.expr import Expr, sigmoid, where
from rnnprims.cells.trace import Step
from rnnprims.runtime import options


@dataclass(frozen=True, kw_only=True)
class MinGru(Cell, options.Checked):
    """A GRU whose gate and candidate see only the input, so that it has no recurrent weights.

        u, z = x W + b
        h' = (1 - sigmoid(u)) * h + sigmoid(u) * z

    Its state is h, and its weights are `layer` (C, 2, H) and `bias` (2, H).

    Args:
        positive: the candidate z becomes z + 1/2, or sigmoid(z) below 0. Models that were trained
            with a scan over logarithms need this.
    """

    gates = ("update", "candidate")

    positive: bool = options.checked(False, options.flag)

    def equations(self, step: Step) -> Expr:
        update, candidate = step.inputs()
        if self.positive:
            candidate = where(candidate < 0, sigmoid(candidate), candidate + 0.5)
        return step.h + sigmoid(update) * (candidate - step.h)

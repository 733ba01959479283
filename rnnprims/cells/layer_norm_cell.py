"""The options that the two layer-norm cells share."""

from dataclasses import dataclass

from rnnprims.cells.base import Cell
from rnnprims.cells.expr import Expr, layer_norm
from rnnprims.cells.trace import Step
from rnnprims.runtime import options


@dataclass(frozen=True, kw_only=True)
class LayerNormCell(Cell, options.Checked):
    """A cell with layer normalisation, and two kinds of dropout.

    Args:
        zoneout: the chance that a unit keeps its old state in training. Inference takes the
            expected value (Krueger et al., "Zoneout", 2016).
        recurrent_dropout: in training, the fraction of h that the recurrent product does not see,
            with one mask for all steps of a row (Gal and Ghahramani, 2016).
        eps: what is added to each variance.
    """

    zoneout: float = options.checked(0.0, options.real, 0, 1)
    recurrent_dropout: float = options.checked(0.0, options.real, 0, 1)
    eps: float = options.checked(1e-5, options.real, 0)

    def _split_sums(self, step: Step) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        return step.split_sums(step.dropout(step.h, self.recurrent_dropout, per_step=False))

    def _normalised(self, values: tuple[Expr, ...], gains: tuple[Expr, ...]) -> list[Expr]:
        return [g * v for g, v in zip(gains, layer_norm(*values, eps=self.eps), strict=True)]

    def _zoned_out(self, step: Step, old: Expr, new: Expr) -> Expr:
        if not self.zoneout:
            return new
        return old + step.scalar(1 - self.zoneout) * step.dropout(new - old, self.zoneout)

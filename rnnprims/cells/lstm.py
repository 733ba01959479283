"""The long short-term memory cell."""

from dataclasses import dataclass

from rnnprims.cells.expr import Expr
from rnnprims.cells.standard import StandardCell, limit
from rnnprims.cells.trace import Step
from rnnprims.runtime import options

_GATE, _CANDIDATE, _OUTPUT = range(3)


@dataclass(frozen=True, kw_only=True, repr=False)
class Lstm(StandardCell):
    """An LSTM, with the gates input, forget, candidate and output, and the states h and c.

    Its weights are `layer` (C, 4, H), `iter` (S, 4, H) and `bias` (4, H); with the options, also
    `peephole` (3, H) and `projection` (H, S).

    Args:
        peephole: the input and forget gates also see the old c, and the output gate the new c.
        proj_size: S, the width to which h is projected. None or 0 means no projection.
        coupled: the forget gate is 1 minus the input gate; its own weights are unused.
        cell_clip: the limit on c. None or 0 means no limit.
        activations: those of the gates, the candidate and the output, or one for all, as names or
            `cells.Activation`s. By default "sigmoid", "tanh" and "tanh".
        reverse_activations: the same for the second direction, where it differs from the first.
        clip: the limit on each gate's whole pre-activation. None or 0 means no limit.
    """

    gates = ("input", "forget", "candidate", "output")
    states = ("h", "c")
    default_activations = ("sigmoid", "tanh", "tanh")

    peephole: bool = options.checked(False, options.flag)
    proj_size: int | None = options.checked(None, options.or_off, options.integer)
    coupled: bool = options.checked(False, options.flag)
    cell_clip: float | None = options.checked(None, options.or_off, options.real)

    def equations(self, step: Step) -> tuple[Expr, Expr]:
        h, c = step.states
        i, f, candidate, o = step.sums(h)
        if self.peephole:
            peep_i, peep_f, peep_o = step.vectors("peephole", 3)
            i, f = i + peep_i * c, f + peep_f * c
        i = self._gate(step, _GATE, i)
        f = 1 - i if self.coupled else self._gate(step, _GATE, f)
        c = limit(step, f * c + i * self._gate(step, _CANDIDATE, candidate), self.cell_clip)
        if self.peephole:
            o = o + peep_o * c
        h = self._gate(step, _GATE, o) * self.roles(step.reverse)[_OUTPUT](step, c)
        return (step.project(h, self.proj_size) if self.proj_size else h), c

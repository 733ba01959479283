"""How other libraries arrange the weights of one direction of one layer.

They all stack the gates along one axis, each in its own order, and most keep two biases. Their
parameters go by PyTorch's names here, for G gates:

    weight_ih (G * H, input width)    bias_ih (G * H,)    weight_hr (P, H)
    weight_hh (G * H, state width)    bias_hh (G * H,)    peephole (3 * H,)
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.layout import plain_shapes
from rnnprims.conf.parameters import PAIRED, Parameters
from rnnprims.weights.plain import PlainWeights

_PEEPHOLE_GATES = ("input", "forget", "output")


def paired_parameters(desc: RnnDesc) -> Parameters:
    return Parameters(plain_shapes(desc), programs_of(desc)[0], PAIRED)


class GateOrder(NamedTuple):
    """One library's order of gates."""

    lstm: tuple[str, ...]
    gru: tuple[str, ...]

    def gate_positions(self, cell: Cell) -> list[int]:
        """Where the library keeps each of the cell's gates."""
        for kind, theirs in ((Lstm, self.lstm), (Gru, self.gru), (Rnn, Rnn.gates)):
            if isinstance(cell, kind):
                return [theirs.index(gate) for gate in cell.gates]
        raise TypeError(f"cell: expected Rnn, Lstm or Gru, found {cell!r}")

    def rows_of(self, cell: Cell, name: str, count: int) -> list[int]:
        """The same for the `count` rows along a plain weight's last axis but one. Those that are
        no gates, as a GRU's second bias and a projection's are not, stay where they are."""
        if name == "peephole":
            order = [gate for gate in self.lstm if gate in _PEEPHOLE_GATES]
            return [order.index(gate) for gate in _PEEPHOLE_GATES]
        gates = [] if name == "projection" else self.gate_positions(cell)
        return [*gates, *range(len(gates), count)]

    def plain_weights(self, desc: RnnDesc, parameters: Iterable[np.ndarray]) -> PlainWeights:
        """Copied from the library's parameters, in the order of `paired_parameters`. It lets go
        of each kind once that is copied, so only one need ever be held twice."""
        cells = paired_parameters(desc).plain_weights([*parameters], np.concatenate)
        for name in cells[-1]:
            for cell in (cell for cell in cells if name in cell):
                theirs, cell[name] = cell[name], np.empty_like(cell[name], order="C")
                rows = self.rows_of(desc.cell, name, theirs.shape[-2])
                cell[name][..., np.argsort(rows), :] = theirs  # `take` would copy a view twice
        return cells


_UPDATE_FIRST = ("update", "reset", "candidate")

KERAS = GateOrder(("input", "forget", "candidate", "output"), _UPDATE_FIRST)
MIOPEN = GateOrder(("input", "forget", "output", "candidate"), _UPDATE_FIRST)
ONNX = GateOrder(("input", "output", "forget", "candidate"), _UPDATE_FIRST)
TORCH = GateOrder(("input", "forget", "candidate", "output"), ("reset", "update", "candidate"))


class TorchGru(Gru):
    """The equations pick gates by name, so in this order no weight needs to be permuted."""

    gates = TORCH.gru  # type: ignore[assignment]

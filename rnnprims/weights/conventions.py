"""How other libraries arrange the weights of one direction of one layer.

They all stack the gates along one axis, each in its own order, and most keep two biases. Their
parameters go by PyTorch's names here, for G gates:

    weight_ih (G * H, input width)    bias_ih (G * H,)    weight_hr (P, H)
    weight_hh (G * H, state width)    bias_hh (G * H,)    peephole (3 * H,)
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.conf.parameters import join_biases

MATRICES = {"weight_ih": "layer", "weight_hh": "iter"}
_PEEPHOLE_GATES = ("input", "forget", "output")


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

    def plain_weights(
        self, cell: Cell, parameters: Mapping[str, np.ndarray], *, gradient: bool = False
    ) -> dict[str, np.ndarray]:
        """Plain weights, or their gradients, copied from the library's parameters."""
        positions = self.gate_positions(cell)
        plain = {
            ours: _gates_at(gate_view(parameters[theirs], len(positions)), positions)
            for theirs, ours in MATRICES.items()
            if theirs in parameters
        }
        if "bias_ih" in parameters:
            first, summed = parameters["bias_ih"], _summed_biases(cell)
            pair = first, parameters.get("bias_hh", np.zeros_like(first))
            first, second = (bias.reshape(len(positions), -1)[positions] for bias in pair)
            second[: summed * gradient] = 0  # both terms of a sum have the sum's gradient
            plain["bias"] = join_biases(first, second, summed, np.concatenate)
        if "peephole" in parameters:
            order = [gate for gate in self.lstm if gate in _PEEPHOLE_GATES]
            rows = [order.index(gate) for gate in _PEEPHOLE_GATES]
            plain["peephole"] = parameters["peephole"].reshape(3, -1)[rows]
        if "weight_hr" in parameters:
            plain["projection"] = parameters["weight_hr"].T.copy()
        return plain

    def fill_parameters(
        self,
        cell: Cell,
        parameters: Mapping[str, np.ndarray],
        plain: Mapping[str, np.ndarray],
        *,
        gradient: bool = False,
    ) -> None:
        """Writes plain weights, or their gradients, into the library's parameters, in place."""
        positions = self.gate_positions(cell)
        for theirs, ours in MATRICES.items():
            if theirs in parameters:
                gate_view(parameters[theirs], len(positions))[:, positions] = plain[ours]
        if "bias_ih" in parameters:
            bias, summed, rows = plain["bias"], _summed_biases(cell), np.argsort(positions)
            # A sum goes to the first bias, and its gradient to both.
            shared = bias[:summed] if gradient else np.zeros_like(bias[:summed])
            second = np.concatenate([shared, bias[len(positions) :]])
            parameters["bias_ih"][...] = bias[rows].ravel()
            parameters["bias_hh"][...] = second[rows].ravel()
        if "weight_hr" in parameters:
            parameters["weight_hr"][...] = plain["projection"].T


def _gates_at(gates: np.ndarray, positions: list[int]) -> np.ndarray:
    """A copy in C order. `take` would copy a transposed view twice."""
    return np.stack([gates[:, at] for at in positions], 1, np.empty(gates.shape, gates.dtype))


def gate_view(matrix: np.ndarray, gates: int) -> np.ndarray:
    """A (G * H, width) matrix as (width, G, H), still in its own order of gates.

    Splitting one axis never copies, whatever the strides. `gate_positions` indexes axis 1.
    """
    return matrix.reshape(gates, -1, matrix.shape[1]).transpose(2, 0, 1)


def _summed_biases(cell: Cell) -> int:
    """How many of the cell's gates, from the first, see only the sum of their two biases."""
    return len(cell.gates) - (isinstance(cell, Gru) and cell.linear_before_reset)


_UPDATE_FIRST = ("update", "reset", "candidate")

KERAS = GateOrder(("input", "forget", "candidate", "output"), _UPDATE_FIRST)
MIOPEN = GateOrder(("input", "forget", "output", "candidate"), _UPDATE_FIRST)
ONNX = GateOrder(("input", "output", "forget", "candidate"), _UPDATE_FIRST)
TORCH = GateOrder(("input", "forget", "candidate", "output"), ("reset", "update", "candidate"))


class TorchGru(Gru):
    """The equations pick gates by name, so in this order no weight needs to be permuted."""

    gates = TORCH.gru  # type: ignore[assignment]

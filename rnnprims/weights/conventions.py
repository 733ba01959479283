"""How other libraries arrange the weights of one direction of one layer.

They all stack the gates along one axis, each in its own order, and most keep two biases. Their
parameters go by PyTorch's names here, for G gates:

    weight_ih (G * H, input width)    bias_ih (G * H,)    weight_hr (P, H)
    weight_hh (G * H, state width)    bias_hh (G * H,)    peephole (3 * H,)
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.conf.parameters import join_biases

MATRICES = {"weight_ih": "layer", "weight_hh": "iter"}
_PEEPHOLE_GATES = ("input", "forget", "output")


@dataclass(frozen=True)
class Convention:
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
            first = parameters["bias_ih"]
            second = parameters.get("bias_hh", np.zeros_like(first))
            plain["bias"] = self.join_biases(cell, first, second, gradient=gradient)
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
            biases = self.split_bias(cell, plain["bias"], gradient=gradient)
            parameters["bias_ih"][...], parameters["bias_hh"][...] = biases
        if "weight_hr" in parameters:
            parameters["weight_hr"][...] = plain["projection"].T

    def join_biases(
        self, cell: Cell, first: np.ndarray, second: np.ndarray, *, gradient: bool = False
    ) -> np.ndarray:
        """Our (n_bias, H) bias from the input bias and the recurrent one.

        The two are added, except where the reset gate comes between them. Both terms of a sum
        have the sum's gradient, so gradients are not added.
        """
        positions = self.gate_positions(cell)
        first, second = (bias.reshape(len(positions), -1)[positions] for bias in (first, second))
        summed = _summed_biases(cell)
        second[: summed * gradient] = 0
        return join_biases(first, second, summed, np.concatenate)

    def split_bias(
        self, cell: Cell, bias: np.ndarray, *, gradient: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The input bias and the recurrent one. A sum goes to the first; its gradient to both."""
        gates, summed = len(cell.gates), _summed_biases(cell)
        shared = bias[:summed] if gradient else np.zeros_like(bias[:summed])
        rows = np.argsort(self.gate_positions(cell))
        return bias[rows].ravel(), np.concatenate([shared, bias[gates:]])[rows].ravel()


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

KERAS = Convention(("input", "forget", "candidate", "output"), _UPDATE_FIRST)
MIOPEN = Convention(("input", "forget", "output", "candidate"), _UPDATE_FIRST)
ONNX = Convention(("input", "output", "forget", "candidate"), _UPDATE_FIRST)
TORCH = Convention(("input", "forget", "candidate", "output"), ("reset", "update", "candidate"))


class TorchGru(Gru):
    """The equations pick gates by name, so in this order no weight needs to be permuted."""

    gates = TORCH.gru  # type: ignore[assignment]

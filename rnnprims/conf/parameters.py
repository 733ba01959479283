"""*Parameters*: the arrays in which a caller keeps the plain weights, and gets their gradients.

PLAIN       as `RnnDesc.weight_shapes` has them, with any strides
ROW_MAJOR   as PyTorch keeps them: a matrix (K, G, H) is (G * H, K)
PAIRED      the same, with torch.nn's two biases of (G * H). They are added, except in the last
            gates, if the plain bias has a row for each of the two
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnprims.cells.program import Origin, Program
from rnnprims.conf.layout import Shapes, WeightsLayout, axes_of, is_matrix
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.records import Relocatable

Concatenate = Callable[[Any], Array]  # NumPy's or PyTorch's

PLAIN, ROW_MAJOR, PAIRED = "plain", "row major", "paired"
_NAMES = {"layer": "weight_ih", "iter": "weight_hh", "projection": "weight_hr"}
_PAIR = "bias_ih", "bias_hh"


class Parameter(NamedTuple):
    cell: int
    name: str
    shape: Shape


class Source(Relocatable):
    """One gate of a plain weight, in a parameter. An axis that it lacks is -1."""

    array: int = -1  # or none
    twin: int = -1  # a second array, if the gate is their sum. Each then gets its gradient
    start: int = 0  # its index along the gate axis
    k_axis: int = -1
    gate_axis: int = 0
    unit_axis: int = 0
    first_k: int = 0  # where it starts along the other two
    first_unit: int = 0
    accumulates: int = 0  # of a gradient that starts from zeros, and has several terms

    @property
    def arrays(self) -> list[int]:
        return [array for array in (self.array, self.twin) if array >= 0]


class Parameters:
    """Those of one network, in one order.

    Attributes:
        arrays: cell after cell, each cell's in the order of its plain weights.
        n_summed: the first gates, in which a pair of biases is added.
    """

    def __init__(self, shapes: Shapes, program: Program, order: str) -> None:
        self._shapes, self._order, self._n_gates = list(map(dict, shapes)), order, program.n_gates
        self.n_summed = 2 * program.n_gates - program.n_bias
        self.arrays: list[Parameter] = []
        self._first: dict[tuple[int, str], int] = {}
        for cell, weights in enumerate(shapes):
            for name, shape in weights:
                self._first[cell, name] = len(self.arrays)
                if order != PLAIN and is_matrix(name, shape):
                    self.arrays += [
                        Parameter(cell, _NAMES.get(name, name), (math.prod(shape[1:]), shape[0]))
                    ]
                elif order == PAIRED and name == "bias":
                    self.arrays += [Parameter(cell, n, (self._n_gates * shape[1],)) for n in _PAIR]
                else:
                    self.arrays += [Parameter(cell, name, shape)]

    def source(self, cell: int, origin: Origin, accumulates: bool = False) -> Source:
        name, gate, k, unit = origin
        array, shape = self._first[cell, name], self._shapes[cell][name]
        found = Source(array=array, first_k=k, first_unit=unit, accumulates=accumulates)
        if self._order != PLAIN and is_matrix(name, shape):
            found.start, found.k_axis = gate * shape[-1], 1
        elif self._order != PAIRED or name != "bias":
            found.start = gate
            found.k_axis, found.gate_axis, found.unit_axis = axes_of(name, len(shape))
        elif gate < self._n_gates:
            found.start, found.twin = gate * shape[-1], array + 1 if gate < self.n_summed else -1
        else:
            found.start, found.array = (gate - self._n_gates + self.n_summed) * shape[-1], array + 1
        return found

    def plain_weights(
        self, given: Sequence[Array], concatenate: Concatenate
    ) -> list[dict[str, Array]]:
        """Of NumPy's arrays or of tensors. Nothing but a pair of biases is copied."""
        cells: list[dict[str, Array]] = [{} for _ in self._shapes]
        for (cell, name), index in self._first.items():
            array, shape = given[index], self._shapes[cell][name]
            if self._order == PAIRED and name == "bias":
                first, second = (bias.reshape(-1, shape[1]) for bias in given[index : index + 2])
                total, count = first + second, self.n_summed
                if count < len(total):
                    total = concatenate((total[:count], first[count:], second[count:]))
                cells[cell][name] = total
            else:
                is_transposed = self._order != PLAIN and is_matrix(name, shape)
                cells[cell][name] = (array.T if is_transposed else array).reshape(shape)
        return cells


def parameters_of(layout: WeightsLayout, order: str) -> Parameters:
    return Parameters(layout.shapes, layout.program, order)

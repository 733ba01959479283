"""Keras's three cells as one of ours, for the backends that we do not trace."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from rnnprims import cells
from rnnprims.cells.expr import Expr
from rnnprims.conf.desc import RnnDesc
from rnnprims.keras.importer import ACTIVATIONS

_GATES = {"SimpleRNNCell": 1, "GRUCell": 3, "LSTMCell": 4}


@dataclass(frozen=True)
class KerasEquations(cells.Cell):
    """Its states are Keras's, and then a mask of recurrent dropout for each gate if it `drops`."""

    n_gates: int
    units: int
    activations: tuple[str, str]  # the main one, and that of the gates
    reset_after: bool
    has_bias: bool
    has_kernel: bool  # or else x holds its products
    drops: bool
    is_masked: bool

    @property
    def states(self) -> tuple[str, ...]:  # type: ignore[override]
        masks = [f"kept{gate}" for gate in range(self.n_gates * self.drops)]
        return *"hc"[: 1 + (self.n_gates == 4)], *masks

    def equations(self, step: cells.Step) -> list[Expr]:
        main, gate = (functools.partial(_activate, step, name) for name in self.activations)
        count, width = 1 + (self.n_gates == 4), self.n_gates * self.units
        old, kept = step.states[:count], step.states[count:]
        x = step.dense(step.x, width, "kernel", bias=False) if self.has_kernel else step.x
        biases = step.vectors("biases", 1 + self.reset_after, width=width) if self.has_bias else ()
        inputs = cells.split(x + biases[0] if biases else x, self.n_gates)

        def recurrent(index: int, reset: Expr | None = None) -> Expr:
            h = step.h * kept[index] if kept else step.h
            operand = h if reset is None else reset * h
            product = step.dense(operand, self.units, f"recurrent{index}", bias=False)
            return product + cells.split(biases[1], 3)[index] if biases[1:] else product

        if self.n_gates == 1:
            new = [main(inputs[0] + recurrent(0))]
        elif self.n_gates == 3:
            z, r = (gate(inputs[index] + recurrent(index)) for index in range(2))
            candidate = inputs[2] + (r * recurrent(2) if self.reset_after else recurrent(2, r))
            new = [z * step.h + (1 - z) * main(candidate)]
        else:
            i, f, g, o = (inputs[index] + recurrent(index) for index in range(4))
            c = gate(f) * old[1] + gate(i) * main(g)
            new = [gate(o) * main(c), c]
        if self.is_masked:
            runs = step.side_input("runs", 1) > 0
            new = [cells.where(runs, *pair) for pair in zip(new, old, strict=True)]
        return [*new, *kept]


def _activate(step: cells.Step, name: str, x: Expr) -> Expr:
    """Zeros as padding meet the corner of relu6, where Keras's has no slope."""
    return ACTIVATIONS[name](step, cells.relu(x) if name == "relu6" else x)


class KerasCall(NamedTuple):
    """Each matrix is (width, K), and each state (1, N, H)."""

    desc: RnnDesc
    x: Any
    weights: list[Any]  # in the order of the descriptor's
    states: list[Any]
    side_inputs: list[Any]


@functools.lru_cache(256)
def _desc(equations: KerasEquations, input_size: int, dtype: str) -> RnnDesc:
    return RnnDesc(equations, input_size, equations.units, dtype=dtype)


def call_of(cell: Any, x: Any, states: list[Any], mask: Any, training: bool) -> KerasCall:
    """Dropout has one mask for all steps, or one for each gate."""
    count, weights = _GATES[type(cell).__name__], {}
    dropped = cell.get_dropout_mask(x[0]) if training and cell.dropout else None
    if isinstance(dropped, list):
        pairs = zip(dropped, ops.split(cell.kernel, count, 1), strict=True)
        x = ops.concatenate([ops.matmul(x * each, kernel) for each, kernel in pairs], -1)
    else:
        x, weights["kernel"] = x if dropped is None else x * dropped, ops.transpose(cell.kernel)
    if drops := training and cell.recurrent_dropout > 0:
        kept = cell.get_recurrent_dropout_mask(states[0])
        states = states + (kept if isinstance(kept, list) else [kept])
    for index, matrix in enumerate(ops.split(ops.transpose(cell.recurrent_kernel), count, 0)):
        weights[f"recurrent{index}"] = matrix
    if cell.use_bias:
        weights["biases"] = ops.reshape(cell.bias, (-1, count * cell.units))
    gate = getattr(cell, "recurrent_activation", cell.activation)
    equations = KerasEquations(
        count, cell.units, (cell.activation.__name__, gate.__name__),
        getattr(cell, "reset_after", False), cell.use_bias, "kernel" in weights, drops,
        mask is not None,
    )  # fmt: skip
    desc = _desc(equations, x.shape[-1], cell.compute_dtype)
    return KerasCall(
        desc, x, [weights[name] for name in desc.weight_shapes(0)], [s[None] for s in states],
        [] if mask is None else [ops.cast(mask, desc.dtype)],
    )  # fmt: skip

"""A cell's equations, run as they are written on PyTorch's tensors, one step at a time.

Nothing is traced: `LoopStep` hands out tensors, and `TORCH` stands in for `rnnprims.cells`.
"""

import contextlib
import inspect
from types import SimpleNamespace
from unittest import mock

import torch

from rnnprims.cells import dropout, expr


def _mean(*values):
    return torch.cat(torch.broadcast_tensors(*values), -1).mean(-1, keepdim=True)


def _layer_norm(*values, eps=1e-5):
    joined = torch.cat(torch.broadcast_tensors(*values), -1)
    return torch.nn.functional.layer_norm(joined, joined.shape[-1:], eps=eps).chunk(len(values), -1)


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*expr.FUNCTIONS, "where", "relu")},
    maximum=lambda x, bound: torch.where(x < bound, bound, x),
    minimum=lambda x, bound: torch.where(x > bound, bound, x),
    mean=_mean,
    layer_norm=_layer_norm,
    Activation=lambda name: lambda step, x: getattr(torch.nn.functional, name)(x),
)


@contextlib.contextmanager
def _on_tensors(cell):
    with contextlib.ExitStack() as stack:
        members = (member for base in type(cell).__mro__[:-2] for member in vars(base).values())
        for names in (method.__globals__ for method in filter(inspect.isfunction, members)):
            own = {name: function for name, function in vars(TORCH).items() if name in names}
            stack.enter_context(mock.patch.dict(names, own))
        yield


class LoopStep:
    def __init__(self, cell, weights, x, states, reverse, position, recurrent_gates):
        """`position` is the seed, the number of the layer and direction, and the time."""
        self._gates, self._weights, self._position = cell.gates, weights, position
        self.x, self.states, self.h, self.reverse = x, states, states[0], reverse
        self.training, self._recurrent_gates = position[0] is not None, recurrent_gates
        self._sites, self._biases = 0, len(cell.gates)

    def _bias(self, row):
        return self._weights["bias"][row] if "bias" in self._weights else 0

    def inputs(self, *gates):
        matrix = self._weights.get("layer")
        return tuple(
            (self.x if matrix is None else self.x @ matrix[:, gate]) + self._bias(gate)
            for gate in map(self._gates.index, gates or self._gates)
        )

    def split_sums(self, operand, *gates, biased=(), heads=1):
        products = []
        for gate in gates or self._gates:
            blocks = self._weights["iter"][:, self._recurrent_gates.index(gate)].chunk(heads, 1)
            products.append(operand @ torch.block_diag(*blocks))
            if gate in biased:
                products[-1], self._biases = (
                    products[-1] + self._bias(self._biases),
                    self._biases + 1,
                )
        return self.inputs(*gates), tuple(products)

    def sums(self, operand, *gates, heads=1):
        return tuple(map(torch.add, *self.split_sums(operand, *gates, heads=heads)))

    def project(self, operand, size):
        return operand @ self._weights["projection"]

    def vectors(self, name, count, init=None):
        return self._weights[name].unbind()

    def scalar(self, value):
        return value

    def dropout(self, value, p, per_step=True):
        seed, cell, time = self._position
        if not (p and self.training):
            return value
        self._sites += 1
        row, unit = torch.arange(value.shape[0])[:, None], torch.arange(value.shape[1])
        time = time if per_step else dropout.ANY_TIME
        key = dropout.cell_key(seed & 0xFFFFFFFF, seed >> 32, cell, time, row)
        kept = dropout.draw(dropout.site_key(key, self._sites), unit) >= round(p * 2**24)
        return kept * value / (1 - p)


def run_loop(desc, weights, x, states, lengths, seed=None):
    """y and the final states, of float64 tensors. x is time-major. A seed means training."""
    cell, sides, finals = desc.cell, desc.num_directions, []
    free = getattr(cell, "input_only", ())
    recurrent_gates = [gate for gate in cell.gates if gate not in free]

    def run(index, source):
        side, own, y = index % sides, [state[index] for state in states], [None] * len(x)
        for t in range(len(x))[:: -1 if side or desc.direction == "r2l" else 1]:
            position, runs = (seed, index, t), (t < lengths)[:, None]
            step = LoopStep(
                cell, weights[index], source[t], own, side == 1, position, recurrent_gates
            )
            new = cell.equations(step)
            new = new if isinstance(new, tuple) else (new,)
            own = [torch.where(runs, *pair) for pair in zip(new, own, strict=True)]
            y[t] = runs * own[0]
        finals.append(own)
        return torch.stack(y)

    sources = [x] * sides
    with _on_tensors(cell):
        for layer in range(desc.num_layers):
            outputs = [run(layer * sides + side, sources[side]) for side in range(sides)]
            y = sum(outputs) if desc.direction == "bi_sum" else torch.cat(outputs, 2)
            sources = [y] * sides if desc.merge == "each_layer" else outputs
    return y, [torch.stack(state) for state in zip(*finals, strict=True)]

"""A module's cell with an inner axis, layer by layer and phase by phase: see `cells.phases`.

Each phase is a call of its own along the same route, and autograd joins them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnprims.conf.desc import phase_desc, programs_of
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.torch import blueprint, dispatch
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.matrix import name_of, run_named, zeros_for
from rnnprims.torch.state_space import check_source


class TorchChain:
    """It holds only what the compiler can read, and the blueprints that its keys stand for."""

    def __init__(self, plan: blueprint.Blueprint) -> None:
        desc, program = plan.desc, programs_of(plan.desc, training=True)[0]
        self._plan, self._scalars, self._sides = plan, program.scalars, program.side_inputs
        self._weights, self._widths = [*desc.weight_shapes(0)], desc.state_sizes
        self._layers, self._reverse = desc.num_layers, desc.direction == "r2l"
        self._phases, self._held = list[Any](), list[blueprint.Blueprint]()
        for phase in program.phases:
            if phase.sizes:
                variants = phase.program, phase.program.masked, phase.program.with_resets
                how: Any = [*map(name_of, variants)], [port.axes for port in phase.program.given]
            else:
                key, own = blueprint.register(phase_desc(desc, phase), True)
                how = key, [*own.desc.weight_shapes(0)], phase.program.find_part("keys") is not None
                self._held.append(own)
            inputs = [name if isinstance(name, str) else name[:2] for name in phase.inputs]
            self._phases.append((how, phase.states, inputs, phase.outputs, phase.sizes))

    def run(
        self, route: str, batch_first: bool, x: Tensor, parameters: list[Tensor],
        states: list[Tensor], packed: PackedSequence | None, narrow: torch.dtype | None,
        rows: tuple[Any, Any, Any], sides: Sequence[Tensor],
    ) -> Sequence[Tensor]:  # fmt: skip
        """As `dispatch.run`. `rows` are the lengths, the resets and the mask."""
        dtype = parameters[0].dtype if parameters else getattr(x, "dtype", torch.float32)
        for tensor in x, *states:
            dispatch.check_type("input" if tensor is x else "state", tensor, x, dtype)
        if self._reverse and rows[1] is not None:
            raise ValueError("resets: expected None for a cell with an inner axis in r2l")
        if packed is not None:
            axes = [len(packed.batch_sizes), int(packed.batch_sizes[0])]
        else:
            axes = [*x.shape[:-1]][:: -1 if batch_first else 1]
        if len(axes) not in (1, 2):
            raise ValueError(f"input: expected 2 or 3 axes, found shape {tuple(x.shape)}")
        shapes = [(self._layers, *axes[1:], width) for width in self._widths]
        dtype, count = ARITHMETIC[dtype], len(self._weights)
        labels = "input", *self._plan.names, *["state"] * len(states)
        expected = x.shape, *self._plan.shapes, *shapes
        for label, tensor, shape in zip(labels, (x, *parameters, *states), expected, strict=False):
            check_source(label, tensor, shape, x)
        x, initial = x.to(dtype), [state.to(dtype) for state in states]
        initial = initial or [zeros_for(x, shape, dtype) for shape in shapes]
        finals: list[list[Tensor]] = [[] for _ in shapes]
        values = dict(zip(self._sides, sides, strict=True))
        for layer in range(self._layers):
            own = parameters[layer * count : (layer + 1) * count]
            weights = {name: each.to(dtype) for name, each in zip(self._weights, own, strict=True)}
            for how, indices, inputs, names, sizes in self._phases:
                old = [initial[k][layer : layer + 1] for k in indices]
                given = [values[n] if isinstance(n, str) else weights[n[0]][n[1]] for n in inputs]
                if not sizes:
                    x, *results = dispatch.run(
                        route, (how[0], batch_first, 0.0, len(old) > 0),
                        [x, *[weights[name] for name in how[1]], *old], 1 + len(how[1]), None,
                        packed, narrow, *rows, given, how[2],
                    )  # fmt: skip
                else:
                    whole = MatrixSizes(axes[0], math.prod(axes[1:]), sizes[0], 1, *sizes[1:])
                    pairs = zip(old + given, how[1], strict=True)
                    given = [tensor.reshape(whole.shape(each)) for tensor, each in pairs]
                    flags = _flags(x, whole, packed, *rows)
                    name = how[0][len(flags) + (rows[1] is not None)]
                    found = run_named(name, whole, self._scalars, given + flags, self._reverse)
                    fronts = [axes] * len(names) + [[1, *axes[1:]]] * len(old)
                    results = [
                        r.reshape(*a, r.shape[-1]) for r, a in zip(found, fronts, strict=True)
                    ]
                values.update(zip(names, results, strict=False))
                for k, state in zip(indices, results[len(names) :], strict=False):
                    finals[k].append(state)
        return [x, *results[: len(names)], *[torch.cat(layers) for layers in finals]]


def _flags(
    x: Tensor, sizes: MatrixSizes, packed: PackedSequence | None, lengths: Any, resets: Any,
    mask: Any,
) -> list[Tensor]:  # fmt: skip
    """The last input of a `masked` program or of one `with_resets`, if the call needs that."""
    if packed is not None:
        lengths = (torch.arange(sizes.n) < packed.batch_sizes[:, None]).sum(0).to(x.device)
        lengths = lengths if packed.unsorted_indices is None else lengths[packed.unsorted_indices]
    if lengths is None and resets is None and mask is None:
        return []
    ends = sizes.t if lengths is None else lengths.to(x.device).reshape(-1)
    real = (torch.arange(sizes.t, device=x.device)[:, None] < ends).expand(-1, sizes.n).to(x.dtype)
    runs = real if mask is None else real * mask.to(x.device).reshape(real.shape)
    return [runs if resets is None else runs + 2 * real * resets.to(x.device).reshape(real.shape)]

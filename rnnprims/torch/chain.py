"""Runs a module whose cell has an inner axis: see `conf.chain`.

Each phase is a call of its own along the same route, and autograd joins them. Only an eager call is
cut into spans.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

from rnnprims.cells.matrix import flags_of
from rnnprims.conf.chain import Span, SpanCutter
from rnnprims.conf.desc import phase_desc, programs_of
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.conf.ports import Sizes
from rnnprims.torch import blueprint, context, dispatch, emitter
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
        self._cutter = SpanCutter(desc, program)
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
        labels = "input", *self._plan.names, *["state"] * len(states)
        expected = x.shape, *self._plan.shapes, *shapes
        for label, tensor, shape in zip(labels, (x, *parameters, *states), expected, strict=False):
            check_source(label, tensor, shape, x)
        states = states or [zeros_for(x, shape, ARITHMETIC[dtype]) for shape in shapes]
        run = functools.partial(self._run_phases, route, batch_first, narrow, ARITHMETIC[dtype])
        if route == context.EAGER:
            sizes = Sizes(axes[0], math.prod(axes[1:]), 0)
            if len(spans := self._cutter.cut(sizes, packed and packed.batch_sizes)) > 1:
                axis = int(batch_first and x.dim() == 3)
                given = x, parameters, states, sides
                return self._run_spans(run, spans, axes, axis, packed, rows, *given)
        return run(axes, packed, rows, x, *parameters, *states, *sides)

    def _run_spans(
        self, run: Callable[..., list[Tensor]], spans: list[Span], axes: list[int], axis: int,
        packed: PackedSequence | None, rows: tuple[Any, Any, Any], x: Tensor,
        parameters: list[Tensor], states: list[Tensor], sides: Sequence[Tensor],
    ) -> list[Tensor]:  # fmt: skip
        """`axes` are T and N, and `axis` is that of x which the spans divide."""
        order, inverse = (None, None) if packed is None else packed[2:]
        lengths, flags = rows[0], dict[str, Tensor]()
        for name, given in zip(("resets", "mask"), rows[1:], strict=True):
            if given is not None:
                flags[name] = dispatch.checked_flags(name, given, x, order).clone()
        emitter.check_shapes(self._plan, (*axes, x.shape[-1]), states, lengths, [*sides], flags)
        if order is not None:
            states, sides = ([t.index_select(1, order) for t in each] for each in (states, sides))
        forgetful = functools.partial(checkpoint, run, use_reentrant=False)
        # Autograd would give each slice a gradient as large as the whole.
        xs = x.split([span.rows.stop - span.rows.start for span in spans], axis)
        pieces = zip(spans, xs, *(side.split(spans[0].steps) for side in sides), strict=True)
        every, way = list[list[Tensor]](), -1 if self._reverse else 1
        for span, x, *sides in [*pieces][::way]:
            alive = (slice(None), slice(span.batch))[: len(axes)]
            own = [flags[n][span.time][alive] if n in flags else None for n in ("resets", "mask")]
            is_kept = len(every) == len(spans) - 1 or not torch.is_grad_enabled()
            found = (run if is_kept else forgetful)(
                [span.steps, span.batch][: len(axes)],
                packed and PackedSequence(x, packed.batch_sizes[span.time]),
                (None if lengths is None else span.lengths(lengths), *own),
                x.contiguous(), *parameters, *(each[alive] for each in (*states, *sides)),
            )  # fmt: skip
            outputs, new = found[: -len(states)], found[-len(states) :]
            if packed is not None:
                gap = 0, 0, 0, axes[1] - span.batch
                outputs[1:] = [torch.nn.functional.pad(each, gap) for each in outputs[1:]]
                pairs = zip(new, states, strict=True)
                new = [torch.cat([ran, old[:, span.batch :]], 1) for ran, old in pairs]
            every.append(outputs)
            states = new
        ys, *others = zip(*every[::way], strict=True)
        results = [*map(torch.cat, others), *states]
        results = results if inverse is None else [t.index_select(1, inverse) for t in results]
        return [torch.cat(ys, axis), *results]

    def _run_phases(
        self, route: str, batch_first: bool, narrow: torch.dtype | None, dtype: torch.dtype,
        axes: list[int], packed: PackedSequence | None, rows: tuple[Any, Any, Any], x: Tensor,
        *tensors: Tensor,
    ) -> list[Tensor]:  # fmt: skip
        """The `tensors` are the parameters, the states and the side inputs. A checkpoint sees
        changes only to those that are arguments themselves."""
        count, n_states = len(self._weights), len(self._widths)
        parameters, others = tensors[: self._layers * count], tensors[self._layers * count :]
        x, initial = x.to(dtype), [state.to(dtype) for state in others[:n_states]]
        finals: list[list[Tensor]] = [[] for _ in initial]
        values = dict(zip(self._sides, others[n_states:], strict=True))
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
    x: Tensor, sizes: MatrixSizes, packed: PackedSequence | None, lengths: Any, *flags: Any
) -> list[Tensor]:
    """The last input of a `flagged` program, if the call needs one."""
    if packed is not None:
        lengths = (torch.arange(sizes.n) < packed.batch_sizes[:, None]).sum(0).to(x.device)
        lengths = lengths if packed.unsorted_indices is None else lengths[packed.unsorted_indices]
    if lengths is None and all(each is None for each in flags):
        return []
    lengths = torch.full((sizes.n,), sizes.t) if lengths is None else lengths.reshape(-1)
    flags = tuple(f if f is None else f.to(x.device).reshape(sizes.t, sizes.n) for f in flags)
    time = torch.arange(sizes.t, device=x.device)
    return [flags_of(time, lengths.to(x.device), *flags).to(x.dtype)]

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
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

from rnnprims.cells.evaluation import run_phases
from rnnprims.cells.matrix import Phase, flags_of
from rnnprims.conf.chain import Span, SpanCutter, sizes_of
from rnnprims.conf.checks import NO_REVERSED_RESETS
from rnnprims.conf.desc import phase_desc, programs_of
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.conf.ports import Sizes
from rnnprims.torch import blueprint, context, dispatch, emitter
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.matrix import name_of, run_named, zeros_for
from rnnprims.torch.operation import Settings
from rnnprims.torch.state_space import check_source


class TorchChain:
    """It holds only what the compiler can read: each phase has keys and names in place of its
    program. It also keeps the blueprints that those stand for."""

    def __init__(self, plan: blueprint.Blueprint) -> None:
        desc, program = plan.desc, programs_of(plan.desc, training=True)[0]
        self._plan, self._scalars, self._sides = plan, program.scalars, program.side_inputs
        self._weights, self._widths = [*desc.weight_shapes(0)], desc.state_sizes
        self._layers, self._reverse = desc.num_layers, desc.direction == "r2l"
        self._cutter = SpanCutter(desc, program)
        self._phases, self._held = list[Phase](), list[blueprint.Blueprint]()
        for phase in program.phases:
            if phase.sizes:
                variants = phase.program, phase.program.masked, phase.program.with_resets
                how: Any = [*map(name_of, variants)], [port.axes for port in phase.program.given]
            else:
                key, own = blueprint.register(phase_desc(desc, phase), True)
                how = key, [*own.desc.weight_shapes(0)], phase.program.find_part("keys") is not None
                self._held.append(own)
            self._phases.append(phase._replace(program=how))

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
            raise ValueError(NO_REVERSED_RESETS)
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
        # Converted once, so that the spans' gradients add up in this type.
        wide = ARITHMETIC[dtype]
        parameters, states = ([tensor.to(wide) for tensor in each] for each in (parameters, states))
        states = states or [zeros_for(x, shape, wide) for shape in shapes]
        run = functools.partial(self._run_phases, route, batch_first, narrow, wide)
        if route == context.EAGER:
            sizes = Sizes(axes[0], math.prod(axes[1:]), 0)
            if len(spans := self._cutter.cut(sizes, packed and packed.batch_sizes)) > 1:
                call = _CutCall(self._plan, spans, axes, batch_first, packed, rows, x)
                return call.run(run, parameters, states, sides, narrow or x.dtype)
        return run(axes, packed, rows, x, *parameters, *states, *sides)

    def _run_phases(
        self, route: str, batch_first: bool, narrow: torch.dtype | None, dtype: torch.dtype,
        axes: list[int], packed: PackedSequence | None, rows: tuple[Any, Any, Any], x: Tensor,
        *tensors: Tensor,
    ) -> list[Tensor]:  # fmt: skip
        """The `tensors` are the parameters, the states and the side inputs. A checkpoint sees
        changes only to those that are arguments themselves."""
        count, n_states = len(self._weights), len(self._widths)
        parameters, others = tensors[: self._layers * count], tensors[self._layers * count :]
        sides = dict(zip(self._sides, others[n_states:], strict=True))

        def given(weights: dict[str, Tensor], name: Any) -> Tensor:
            return sides[name] if isinstance(name, str) else weights[name.name][name.gate]

        def run(weights: dict[str, Tensor], phase: Phase, x: Tensor, old: Any, inputs: Any) -> Any:
            if not phase.sizes:
                key, names, trains = phase.program
                return dispatch.run(
                    route, Settings(key, batch_first, 0.0, len(old) > 0),
                    [x, *[weights[name] for name in names], *old], 1 + len(names), None, packed,
                    narrow, *rows, inputs, trains,
                )  # fmt: skip
            (names, ports), sizes = phase.program, sizes_of(phase, axes[0], math.prod(axes[1:]))
            inputs = [t.reshape(sizes.shape(a)) for t, a in zip(old + inputs, ports, strict=True)]
            flags = _flags(x, sizes, packed, *rows)
            name = names[len(flags) + (rows[1] is not None)]
            found = run_named(name, sizes, self._scalars, inputs + flags, self._reverse)
            fronts = [axes] * len(phase.outputs) + [[1, *axes[1:]]] * len(old)
            return x, *[r.reshape(*a, r.shape[-1]) for r, a in zip(found, fronts, strict=True)]

        x, finals = x.to(dtype), []
        for layer in range(self._layers):
            own = dict(zip(self._weights, parameters[layer * count :], strict=False))
            states = [state[layer : layer + 1] for state in others[:n_states]]
            how = functools.partial(given, own), functools.partial(run, own)
            x, outputs, states = run_phases(self._phases, x, states, *how)
            finals.append(states)
        return [x, *outputs, *[torch.cat(layers) for layers in zip(*finals, strict=True)]]


class _CutCall:
    """A call in several spans. Autograd keeps only what enters each but the last."""

    def __init__(
        self, plan: blueprint.Blueprint, spans: list[Span], axes: list[int], batch_first: bool,
        packed: PackedSequence | None, rows: tuple[Any, Any, Any], x: Tensor,
    ) -> None:  # fmt: skip
        """`axes` are T and N."""
        self._plan, self._spans, self._axes, self._packed, self._x = plan, spans, axes, packed, x
        self._time_axis = int(batch_first and x.dim() == 3)
        self._order, self._inverse = (None, None) if packed is None else packed[2:]
        self._lengths, self._flags = rows[0], dict[str, Tensor]()
        for name, given in zip(("resets", "mask"), rows[1:], strict=True):
            if given is not None:  # a copy, which backward reads again
                self._flags[name] = dispatch.checked_flags(name, given, x, self._order).clone()

    def run(
        self, run: Callable[..., list[Tensor]], parameters: list[Tensor], states: list[Tensor],
        sides: Sequence[Tensor], dtype: torch.dtype,
    ) -> list[Tensor]:  # fmt: skip
        """The results are in this `dtype`."""
        x, spans, axis, sides = self._x, self._spans, self._time_axis, [*sides]
        shape = *self._axes, x.shape[-1]
        emitter.check_shapes(self._plan, shape, states, self._lengths, sides, self._flags)
        if self._order is not None:
            states, sides = ([t.index_select(1, self._order) for t in s] for s in (states, sides))
        given = x, *parameters, *states, *sides
        if trains := torch.is_grad_enabled() and any(each.requires_grad for each in given):
            x = dispatch.copy_if_torch_would(x, bool(axis))
        # Autograd would give each slice a gradient as large as the whole.
        xs = x.split([span.rows.stop - span.rows.start for span in spans], axis)
        pieces = zip(spans, xs, *(side.split(spans[0].steps) for side in sides), strict=True)
        every, way = list[list[Tensor]](), -1 if self._plan.desc.direction == "r2l" else 1
        for span, own_x, *own_sides in [*pieces][::way]:
            alive = (slice(None), slice(span.batch))[: len(self._axes)]
            own = own_x, *parameters, *(each[alive] for each in (*states, *own_sides))
            if trains and len(every) < len(spans) - 1:
                found = checkpoint(run, *self._form(span, own_x, alive), *own, use_reentrant=False)
            else:
                found = run(*self._form(span, own_x, alive), *own)
            outputs, states = self._with_ended_rows(span, found, states)
            every.append([output.to(dtype) for output in outputs])
        ys, *others = zip(*every[::way], strict=True)
        results = [*map(torch.cat, others), *(state.to(dtype) for state in states)]
        if self._inverse is not None:
            results = [result.index_select(1, self._inverse) for result in results]
        return [torch.cat(ys, axis), *results]

    def _form(self, span: Span, x: Tensor, alive: Any) -> tuple[Any, ...]:
        """A span's axes, its packed sequence, and its lengths, resets and mask."""
        packed = self._packed and PackedSequence(x, self._packed.batch_sizes[span.time])
        lengths = None if self._lengths is None else span.lengths(self._lengths.long())
        flags = {name: each[span.time][alive] for name, each in self._flags.items()}
        axes = [span.steps, span.batch][: len(self._axes)]
        return axes, packed, (lengths, flags.get("resets"), flags.get("mask"))

    def _with_ended_rows(
        self, span: Span, found: list[Tensor], old: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """A span's outputs and states. In a packed call it may lack some rows."""
        y, *sides = found[: -len(old)]
        new = found[-len(old) :]
        if self._packed is not None:
            sides = [functional.pad(s, (0, 0, 0, self._axes[1] - span.batch)) for s in sides]
            new = [torch.cat([a, b[:, span.batch :]], 1) for a, b in zip(new, old, strict=True)]
        return [y, *sides], new


def _flags(x: Tensor, sizes: MatrixSizes, packed: Any, lengths: Any, *flags: Any) -> list[Tensor]:
    """The last input of a `masked` program, if the call needs one."""
    _, batch_sizes, _, rank = packed or [None] * 4
    given = [each if each is None else each.to(x.device) for each in (lengths, batch_sizes, *flags)]
    if all(each is None for each in given):
        return []
    time, rows = (torch.arange(size, device=x.device) for size in sizes[:2])
    return [flags_of(time, rows if rank is None else rank.to(x.device), *given).to(x.dtype)]

"""The conf of a cell with an inner axis, which is a *chain* of phases: see `cells.phases`.

In training, a call runs every layer's phases over one *span* of time, and then over the next. So
what passes between phases, and a flat phase's workspace, exist for one span only. Backward runs
each earlier span's forward pass again, from the states at its start.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.matrix import Phase
from rnnprims.cells.program import Origin, Program
from rnnprims.conf.desc import RnnDesc, interface_of, phase_desc, programs_of
from rnnprims.conf.layout import ceil_div, round_up
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.conf.ports import ABSENT, Convention, Form, Ports, Sizes, ports_of
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.target import LINE

_FREE_ELEMENTS = 1 << 24  # that any span may hold


class ChainConf:
    """Of a forward pass.

    Attributes:
        flat: the conf of each flat phase, as a network of one layer.
        whole: the last one's, with the call's sizes. It gives the ports, and runs nothing.
        offsets: in a layer's packed weights, those of each flat phase, and each row of vectors
            that a shaped one reads.
    """

    def __init__(
        self, desc: RnnDesc, prop_kind: str, configure: Callable[[RnnDesc, str], RnnConf]
    ) -> None:
        self.desc, self.program = desc, programs_of(desc, prop_kind != "forward_inference")[0]
        phases, shapes = self.program.phases, desc.weight_shapes(0)
        self.flat = {p: configure(phase_desc(desc, p), prop_kind) for p in phases if not p.sizes}
        self.first, *_, self.last = self.flat.values()
        self.interface, states = interface_of(desc, self.program), desc.state_sizes
        self.whole = replace(
            self.last, desc=desc, n_layer=desc.num_layers, slc=desc.input_size, sic=states[0]
        )
        self.target, item = self.last.target, self.last.weights_layout.itemsize
        sizes: dict[Any, int] = {p: conf.weights_layout.size for p, conf in self.flat.items()}
        for row in (name for p in phases for name in p.inputs if isinstance(name, Origin)):
            sizes[row] = round_up(shapes[row.name][1] * item, LINE)
        *starts, self.layer_bytes = itertools.accumulate(sizes.values(), initial=0)
        self.offsets = dict(zip(sizes, starts, strict=True))

    def ports(self, convention: Convention, form: Form) -> Ports:
        """Those of the whole cell, with the weights of all its phases."""
        ports = []
        for port in ports_of(self.whole, convention, form):
            if port.role == "resets" and self.desc.direction == "r2l":
                ports.append(port._replace(usage=port.usage | ABSENT))
            elif port.role == "weights":
                ports.append(port._replace(axes=(packed_size(self),)))
            elif port.role != "workspace":
                ports.append(port)
        return tuple(ports)


def inference_conf(
    desc: RnnDesc, configure: Callable[[RnnDesc, str], RnnConf]
) -> RnnConf | ChainConf:
    if programs_of(desc)[0].phases:
        return ChainConf(desc, "forward_inference", configure)
    return configure(desc, "forward_inference")


def packed_size(conf: RnnConf | ChainConf) -> int:
    if isinstance(conf, ChainConf):
        return conf.desc.num_layers * conf.layer_bytes
    return conf.weights_layout.size


def sizes_of(phase: Phase, steps: Any, batch: Any) -> MatrixSizes:
    heads, inner, units = phase.sizes
    return MatrixSizes(steps, batch, heads, 1, inner, units)


class Span(NamedTuple):
    start: int
    steps: int
    batch: int  # in a packed call, the rows that have not ended before it
    rows: slice  # of x and y, along time or along the packed rows

    @property
    def time(self) -> slice:
        return slice(self.start, self.start + self.steps)

    def lengths(self, whole: Any) -> Any:
        """From the call's, in an array or a tensor."""
        return (whole - self.start).clip(0, self.steps)


class SpanCutter:
    """A span holds about 3/4 as much as the call's sequences, plus as much as the weights. It is
    longer if the states at the spans' starts would outweigh that."""

    def __init__(self, desc: RnnDesc, program: Program) -> None:
        flat = [phase.program for phase in program.phases if not phase.sizes]
        interface, layers = interface_of(desc, program), desc.num_layers
        # Elements for one row and step: gate rows, their gradients, and the values that pass on.
        held = 3 * sum(part.slots * part.width for each in flat for part in each.parts)
        for phase in (phase for phase in program.phases if phase.sizes):
            held += 2 * sum(sizes_of(phase, 1, 1).shape(a)[-1] for a in phase.program.outputs)
        self._held = layers * held
        self._given = sum((desc.input_size, *interface.side_input_sizes, *interface.output_sizes))
        self._states = layers * sum(desc.state_sizes)
        self._weights = layers * sum(math.prod(shape) for _, shape in interface.weights)
        # A mask of dropout that lasts for all steps needs one span, since a span has its own seed.
        values = (value for each in flat for stage in each.stages for _, value in stage.forward)
        self._is_whole = any(place.buffer == "row_draw" for place in expr.places(values))

    def cut(self, sizes: Sizes, batch_sizes: Any, is_whole: bool = False) -> list[Span]:
        """In the order of time. A call with no steps or no rows has none."""
        steps, batch = sizes[:2]
        if not (steps and batch):
            return []
        most = steps if is_whole or self._is_whole else self._most_steps(steps, batch)
        most = ceil_div(steps, ceil_div(steps, most))
        spans, first = list[Span](), 0
        for start in range(0, steps, most):
            count = own = min(most, steps - start)
            if batch_sizes is not None:
                batch, count = int(batch_sizes[start]), int(batch_sizes[start : start + own].sum())
            spans.append(Span(start, own, batch, slice(first, first + count)))
            first += count
        return spans

    def _most_steps(self, steps: int, batch: int) -> int:
        room = max(steps * batch * self._given * 3 // 4 + self._weights, _FREE_ELEMENTS)
        balanced = math.isqrt(steps * self._states // self._held)
        return max(room // (self._held * batch), balanced, 1)

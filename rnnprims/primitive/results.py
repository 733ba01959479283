"""What the forward and backward primitives return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.desc import RnnDesc
from rnnprims.runtime import pickling
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.hints import Output
from rnnprims.weights.plain import PlainWeights


class ForwardRecord(NamedTuple):
    """The call that filled a workspace."""

    desc: RnnDesc
    x_shape: Shape
    state_axes: int  # before a state's width
    rows: tuple[Any, ...]  # its lengths, batch sizes, resets and mask
    receipt: np.ndarray
    fingerprints: tuple[int | None, ...] = (None, None)  # of its packed weights and its x


@dataclass(slots=True, eq=False)
class Result:
    """What a forward primitive returns.

    Attributes:
        y: (T, N, width) in x's order of axes, and 0 beyond a row's length. None if the call had
            `return_sequence=False`.
        state: the final h, or a tuple such as (h, c), each (L * D, N, width) or as it was given.
        workspace: the bytes that a backward pass reads. None in inference.
    """

    y: Output
    state: Output
    workspace: Output = None
    _record: ForwardRecord | None = field(default=None, repr=False)


class GateGradients(NamedTuple):
    """What a data pass leaves for a later weights pass. It is opaque."""

    record: ForwardRecord
    buffer: Array


@dataclass(slots=True, eq=False)
class Gradients:
    """What a backward pass returns. What it did not compute is None.

    Attributes:
        x, state, attention: the gradients of those arguments, in their shapes: (T, N, C), h or a
            tuple such as (h, c) of (L * D, N, width), and (T, N).
        weights: a dict for each layer and direction, in the plain weights' shapes.
        side_inputs: that of each `step.side_input` but `attention`, by its name.
        gates: after wrt="data", what a later wrt="weights" needs. It is opaque.
    """

    x: Output = None
    state: Output = None
    weights: PlainWeights | None = None
    attention: Output = None
    gates: GateGradients | None = None
    side_inputs: dict[str, Output] = field(default_factory=dict)


pickling.register("forward record", ForwardRecord)
pickling.register("gate gradients", GateGradients)

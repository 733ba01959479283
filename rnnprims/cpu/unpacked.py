"""Passes on weights that change between calls, so that none is kept packed. No attention.

Each pass packs only the half of the weights that it reads. A backward pass that may spend the
workspace also allocates next to nothing: the gradient rows replace the sums that they are derived
from, and the weight gradients replace the packed transposes, which are dead by then.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.layout import MATRICES, WeightsLayout, round_up
from rnnprims.conf.target import LINE
from rnnprims.cpu import pack
from rnnprims.cpu.engine import CpuEngine
from rnnprims.engine import DataGradients, States, Trace
from rnnprims.runtime import memory
from rnnprims.runtime.backend import NUMPY
from rnnprims.weights.plain import PlainWeights

__all__: list[str] = []

Weights = Sequence[Mapping[str, np.ndarray]]  # of the layout's shapes and dtype


def _readable(name: str, values: States | None, call: Call, dtype: np.dtype) -> States | None:
    pairs = zip(values or (), call.state_shapes, strict=values is not None)
    return [NUMPY.readable(name, value, dtype, shape) for value, shape in pairs] or None


def forward(
    engine: CpuEngine, call: Call, weights: Weights, x: np.ndarray, state: States | None, seed: int
) -> tuple[list[np.ndarray], Trace | None]:
    """y and the final states; and the trace, unless the engine is one for inference."""
    conf, layout = engine.conf, engine.conf.weights_layout
    dtype = np.dtype(layout.dtype)
    x, state = NUMPY.readable("x", x, dtype, call.x_shape), _readable("state", state, call, dtype)
    # The padding of the matrices is left as it is: it reaches only lanes that nothing reads.
    packed = memory.aligned_empty(layout.transposes_offset)
    for cell in layout.cells:
        packed[cell.bias : cell.vectors] = 0
    pack.pack(layout, weights, packed, pack.FORWARD)
    y, *finals = outputs = [np.empty(shape, dtype) for shape in (call.y_shape, *call.state_shapes)]
    workspace = np.empty(conf.workspace_bytes, np.uint8) if conf.is_training else None
    return outputs, engine.forward(call, packed, x, state, None, y, finals, None, workspace, seed)


def backward(
    engine: CpuEngine,
    call: Call,
    weights: Weights,
    x: np.ndarray,
    trace: Trace,
    dy: np.ndarray | None,
    dstate: States | None,
    want_dx: bool,
    want_weights: bool,
    spend_workspace: bool,
) -> tuple[np.ndarray | None, States, PlainWeights | None]:
    """The gradients of x, the states and the weights."""
    layout = engine.conf.weights_layout
    program, dtype = layout.program, np.dtype(layout.dtype)
    NUMPY.check_bytes("workspace", trace.workspace, engine.conf.workspace_bytes, spend_workspace)
    x = NUMPY.readable("x", x, dtype, call.x_shape)
    dy = np.zeros(call.y_shape, dtype) if dy is None else dy
    data = DataGradients(
        dy=NUMPY.readable("dy", dy, dtype, call.y_shape),
        dstate=_readable("dstate", dstate, call, dtype),
        dx=np.empty(call.x_shape, dtype) if want_dx else None,
        dstate_out=[np.empty(shape, dtype) for shape in call.state_shapes],
        dattention=None,
    )
    # With more stages or parts, a gradient could land on a value that is still to be read.
    sums_alone = all(part.kind in ("input", "recurrent") for part in program.parts)
    in_place = spend_workspace and sums_alone

    # The elementwise work reads the vectors, which lie in the forward half.
    start = 0 if program.vectors else layout.transposes_offset
    gradient_bytes = sum(_padded_bytes(layout, s) for cell in layout.shapes for _, s in cell)
    buffer = memory.aligned_empty(max(layout.size - start, gradient_bytes * in_place))
    if any(part.units % layout.block for part in layout.parts):
        buffer[: layout.size - start] = 0  # the GEMMs sum over the padding
    packed = buffer.ctypes.data - start
    pack.pack(layout, weights, packed, pack.BOTH if program.vectors else pack.TRANSPOSES)

    gradients = None
    if want_weights:
        gradients = _carve(layout, buffer if in_place else memory.aligned_empty(gradient_bytes))
    gates = engine.sums_in(trace) if in_place else None
    engine.backward(call, packed, x, trace, data, gates, gradients, False, None)
    return data.dx, data.dstate_out, gradients


def _padded_bytes(layout: WeightsLayout, shape: tuple[int, ...]) -> int:
    return round_up(math.prod(shape) * layout.itemsize, LINE)


def _carve(layout: WeightsLayout, buffer: np.ndarray) -> PlainWeights:
    """Plain arrays side by side in `buffer`; the matrices with their input axis last."""
    cells, offset, item = [], 0, layout.itemsize
    for shapes in layout.shapes:
        cell: dict[str, np.ndarray] = {}
        cells.append(cell)
        for name, shape in shapes:
            strides: tuple[int, ...] | None = None
            if name in MATRICES:
                row = shape[0] * item
                strides = (item, row * shape[2], row) if len(shape) == 3 else (item, row)
            cell[name] = np.ndarray(shape, layout.dtype, buffer, offset, strides)
            offset += _padded_bytes(layout, shape)
    return cells

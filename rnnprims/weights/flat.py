"""All the weights of a network in one buffer, as MIOpen and PyTorch order them."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.cells import Gru
from rnnprims.cells.program import Origin
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.parameters import Parameters
from rnnprims.runtime import arrays, options
from rnnprims.runtime.hints import WeightsInput
from rnnprims.weights import conventions
from rnnprims.weights.plain import PlainWeights, snapshot

_LAYOUTS = {"miopen": conventions.MIOPEN, "torch": conventions.TORCH}


def _parameters(desc: RnnDesc, layout: str) -> Parameters:
    """`layout` must be able to hold them."""
    options.instance("desc", desc, RnnDesc, "an RnnDesc")
    _LAYOUTS[options.choice("layout", layout, _LAYOUTS)].gate_positions(desc.cell)
    held = ["layer", "iter", "bias", *["projection"] * (layout == "torch")]
    for name in desc.weight_shapes(0):
        if name not in held:
            raise ValueError(f"desc: expected no {name} in the {layout} layout, found {desc.cell}")
    if len(programs_of(desc)[0].recurrent_gates) < len(desc.cell.gates):
        raise ValueError(
            f"desc: expected recurrent weights for all gates in the {layout} layout, "
            f"found {desc.cell}"
        )
    if isinstance(desc.cell, Gru) and not desc.cell.linear_before_reset:
        raise ValueError(
            f"desc: expected a linear-before-reset GRU in the {layout} layout, found {desc.cell}"
        )
    return conventions.paired_parameters(desc)


def _size(parameters: Parameters) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters.arrays)


def _views(
    desc: RnnDesc, parameters: Parameters, layout: str, buffer: np.ndarray
) -> list[np.ndarray]:
    """Each of the parameters, as a view of `buffer`."""
    stored, count, views = list(parameters.arrays), desc.num_directions, {}
    if layout == "miopen":
        # All matrices, then all biases; within a layer, both directions' input parts come first.
        stored.sort(key=lambda p: ("bias" in p.name, p.cell // count, p.name.endswith("hh")))
    for parameter in stored:
        piece, buffer = np.split(buffer, [math.prod(parameter.shape)])
        views[parameter] = piece.reshape(parameter.shape)
    return [views[parameter] for parameter in parameters.arrays]


def from_flat(
    desc: RnnDesc, buffer: ArrayLike, layout: str, *, gradient: bool = False
) -> PlainWeights:
    """Plain weights, in the descriptor's dtype, from one flat buffer.

    Args:
        desc: a network of `Rnn`, `Lstm` or `Gru`, whose `weight_shapes` the result has. Neither
            layout holds a peephole or a classic GRU, and MIOpen's holds no projection.
        buffer: one axis, with exactly the weights of `desc`, and two biases for each gate. What
            `bias=False` or `skip_input` leaves out takes no room.
        layout: "torch" has `weight_ih`, `weight_hh`, `bias_ih`, `bias_hh` and `weight_hr` for each
            layer and direction. "miopen" has each layer's input weights (D, G, H, width) and
            recurrent weights (D, G, H, H), and after all of those each layer's input bias and
            recurrent bias, both (D, G, H).
        gradient: the buffer holds gradients, so that its two biases are not to be added.
    """
    parameters, gradient = _parameters(desc, layout), options.flag("gradient", gradient)
    values = arrays.convert("buffer", buffer, np.dtype(desc.dtype), (_size(parameters),))
    views, summed = _views(desc, parameters, layout, values), parameters.n_summed * desc.hidden_size
    for index, (_, name, _) in enumerate(parameters.arrays):
        if gradient and name == "bias_hh":  # both terms of a sum have the sum's gradient
            views[index] = np.pad(views[index][summed:], (summed, 0))
    return _LAYOUTS[layout].plain_weights(desc, views)


def to_flat(
    desc: RnnDesc, weights: WeightsInput, layout: str, *, gradient: bool = False
) -> np.ndarray:
    """A buffer of one axis, in the descriptor's dtype, from plain weights: see `from_flat`.

    Args:
        desc: a network of `Rnn`, `Lstm` or `Gru`.
        weights: a dict for each layer and direction, in the shapes of `desc.weight_shapes`.
        layout: "miopen", or "torch" for a module's parameters joined end to end.
        gradient: `weights` holds gradients. The gradient of a bias goes to both of the layout's
            biases, whereas a bias itself goes to the first and leaves the second zero.
    """
    parameters, gradient = _parameters(desc, layout), options.flag("gradient", gradient)
    buffer = np.zeros(_size(parameters), desc.dtype)
    views = _views(desc, parameters, layout, buffer)
    theirs = parameters.plain_weights(views, np.concatenate)  # whose matrices are views too
    for cell, plain in enumerate(snapshot(weights, desc)):
        for name, array in plain.items():
            rows = _LAYOUTS[layout].rows_of(desc.cell, name, array.shape[-2])
            theirs[cell][name][..., rows, :] = array
        for row, bias in enumerate(theirs[cell].get("bias", ())):
            source = parameters.source(cell, Origin("bias", row))
            for index in source.arrays[: 1 + gradient]:
                views[index][source.start : source.start + len(bias)] = bias
    return buffer

"""A network's weights, as its passes read them."""

from typing import Any

import numpy as np

from rnnprims.cells.matrix import Phase
from rnnprims.cells.program import Origin
from rnnprims.conf.chain import ChainConf, packed_size
from rnnprims.conf.rnn import RnnConf
from rnnprims.primitive.descriptor import reorder
from rnnprims.runtime import memory
from rnnprims.runtime.backend import Array
from rnnprims.weights.plain import PlainWeights

PackedPhases = list[tuple[int, Phase, Any]]


def pack_phases(conf: ChainConf, weights: PlainWeights) -> PackedPhases:
    """Each layer's phases, with their packed weights, or with the plain ones if shaped."""
    packed = []
    for layer, cell in enumerate(weights):
        for phase in conf.program.phases:
            own: Any = cell
            if flat := conf.flat.get(phase):
                own = {name: cell[name] for name in flat.desc.weight_shapes(0)}
                own = reorder([own], flat.weights_layout)
            packed.append((layer, phase, own))
    return packed


def pack_for(conf: RnnConf | ChainConf, weights: PlainWeights) -> Array:
    """What an executable reads."""
    if not isinstance(conf, ChainConf):
        return reorder(weights, conf.weights_layout)._buffer
    layers = memory.aligned_zeros(packed_size(conf)).reshape(len(weights), conf.layer_bytes)
    for layer, phase, own in pack_phases(conf, weights):
        rows = {n: own[n.name][n.gate] for n in phase.inputs if isinstance(n, Origin)}
        for key, piece in (rows if phase.sizes else {phase: own._buffer}).items():
            layers[layer, conf.offsets[key] :][: piece.nbytes] = np.frombuffer(
                piece.tobytes(), "u1"
            )
    return layers.reshape(-1)

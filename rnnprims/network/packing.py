"""A network's weights, as its passes read them."""

from typing import Any

import numpy as np

from rnnprims.cells.program import Origin
from rnnprims.conf.chain import ChainConf, packed_size
from rnnprims.conf.rnn import RnnConf
from rnnprims.primitive.descriptor import reorder
from rnnprims.runtime import memory
from rnnprims.runtime.backend import Array
from rnnprims.weights.plain import PlainWeights

PackedPhases = list[dict[Any, Any]]


def pack_phases(conf: ChainConf, weights: PlainWeights) -> PackedPhases:
    """For each layer, by the keys of `conf.offsets`: packed weights, or a plain row."""

    def piece(cell: dict[str, Array], key: Any) -> Any:
        if isinstance(key, Origin):
            return cell[key.name][key.gate]
        own = {name: cell[name] for name in conf.flat[key].desc.weight_shapes(0)}
        return reorder([own], conf.flat[key].weights_layout)

    return [{key: piece(cell, key) for key in conf.offsets} for cell in weights]


def pack_for(conf: RnnConf | ChainConf, weights: PlainWeights) -> Array:
    """What an executable reads."""
    if not isinstance(conf, ChainConf):
        return reorder(weights, conf.weights_layout)._buffer
    layers = memory.aligned_zeros(packed_size(conf)).reshape(len(weights), conf.layer_bytes)
    for layer, pieces in zip(layers, pack_phases(conf, weights), strict=True):
        for key, piece in pieces.items():
            data = (piece if isinstance(key, Origin) else piece._buffer).tobytes()
            layer[conf.offsets[key] :][: len(data)] = np.frombuffer(data, np.uint8)
    return layers.reshape(-1)

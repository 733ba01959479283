import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.target import LINE
from rnnprims.hosts.python import pack_and_drop
from tests.support.problems import CELLS, tree_map

MEMORY_ORDERS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "input axis last": lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0),
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "every other": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "unaligned": lambda a: np.frombuffer(b" " + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "new axes": lambda a: np.expand_dims(
        a.squeeze(), [i for i in range(a.ndim) if a.shape[i] == 1]
    ),
}


def training_layout(net):
    return rp.PrimitiveDesc(net.desc, "forward_training").weights_layout


def packed_by_placements(layout, weights):
    packed = np.zeros(layout.size // layout.itemsize, layout.dtype)
    for index, cell in enumerate(weights):
        for origin, place in layout.placements(index):
            k, unit = np.ogrid[: place.k, : place.units]
            offsets = place.offset + k // layout.block * place.k_block
            offsets = offsets + k % layout.block * place.k_step
            offsets = offsets + unit // layout.block * place.unit_block
            offsets += unit % layout.block * place.unit_step
            values = cell[origin.name][origin.columns(place.units)]
            assert not packed[offsets // layout.itemsize].any()
            packed[offsets // layout.itemsize] = values
    return packed


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", MEMORY_ORDERS)
def test_weights_in_any_memory_order_land_where_the_layout_says(order, dtype):
    for cell in CELLS[::3]:
        for width, hidden in ((1, 1), (5, 1), (1, 17), (16, 32), (35, 49)):
            net = rp.Network(cell, width, hidden, 2, dtype=dtype, seed=0)
            layout = training_layout(net)
            packed = rp.reorder(tree_map(MEMORY_ORDERS[order], net.weights), layout)
            assert packed._buffer.tobytes() == packed_by_placements(layout, net.weights).tobytes()


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_the_packing_of_large_weights(threads):
    net = rp.LSTM(300, 410, seed=0)
    layout = training_layout(net)
    rp.set_num_threads(threads)
    packed = rp.reorder(net.weights, layout)
    assert packed._buffer.tobytes() == packed_by_placements(layout, net.weights).tobytes()


@pytest.mark.parametrize("bias", [False, True])
def test_weights_that_are_dropped_matrix_by_matrix_land_in_the_same_places(bias):
    net = rp.LSTM(300, 260, direction="bi_concat", bias=bias, peephole=bias, seed=0)
    layout, weights = rp.PrimitiveDesc(net.desc).weights_layout, [dict(c) for c in net.weights]
    packed = pack_and_drop(layout, weights)
    assert packed.tobytes() == packed_by_placements(layout, net.weights).tobytes()
    assert weights[0]["iter"] is not net.weights[0]["iter"]


def test_a_panel_holds_one_gate_of_one_block_for_each_input():
    net = rp.LSTM(5, 32, seed=0)
    layout = training_layout(net)
    buffer = rp.reorder(net.weights, layout)._buffer
    (cell,), (plain,) = layout.cells, net.weights
    assert buffer.ctypes.data % LINE == 0

    def panels(matrix):
        return (
            buffer[matrix.offset :][: matrix.size].view(np.float32).reshape(matrix.panels, -1, 16)
        )

    by_block = plain["layer"].reshape(5, 4, 2, 16).transpose(2, 1, 0, 3)  # block, gate, k, unit
    assert (panels(cell.layer) == by_block.reshape(8, 5, 16)).all()
    (transposed,) = panels(cell.layer_t)
    assert (transposed[:, :5] == by_block.transpose(0, 1, 3, 2).reshape(128, 5)).all()
    assert not transposed[:, 5:].any()

"""A short call reads weights that are in PyTorch's order where they lie."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf import blocking
from tests.support.guards import Guards
from tests.support.one_pass import row_major, run_one_pass
from tests.support.problems import CELLS, assert_same_bits, tree_map
from tests.support.schedules import GEOMETRIES, geometry

# N, C and H. At C = 1024 the columns are a page apart.
SIZES = [
    (1, 1, 1), (2, 3, 50), (3, 4, 16), (4, 13, 7), (5, 64, 33), (6, 71, 99), (7, 1024, 19),
    (8, 21, 5), (1, 1024, 19),
]  # fmt: skip


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("cell", [CELLS[0], CELLS[3], CELLS[6], CELLS[7]], ids=repr)
def test_it_has_the_bits_of_packed_weights_and_reads_nothing_beyond_them(cell, name):
    rng = np.random.default_rng(0)
    guards = Guards(rng)
    for batch, width, hidden in SIZES:
        net = rp.Network(cell, width, hidden, 2, direction="bi_sum", seed=0)
        weights = tree_map(guards.sealed_copy, row_major(net.weights))
        x = rng.standard_normal((1, batch, width), np.float32)
        state = net(x)[1]
        with geometry(name):
            found = run_one_pass(net.desc, x=x, state=state, parameters=weights)
            assert blocking.reads_in_place(
                len(rp.PrimitiveDesc(net.desc).conf.target.tiles), 1, batch
            )
        assert_same_bits(found, net(x, state))


@pytest.mark.parametrize(("steps", "packs"), [(8, False), (9, True)])
def test_only_a_long_call_packs(steps, packs):
    net = rp.GRU(64, 64, seed=0)
    room = np.zeros(net.packed_size, np.uint8)
    x = np.ones((steps, 1, 64), np.float32)
    assert_same_bits(
        run_one_pass(net.desc, x=x, weights=room, parameters=row_major(net.weights)), net(x)
    )
    assert room[len(room) // 2 :].any() == packs

"""A short call reads weights that are in PyTorch's order where they lie."""

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.call import describe_call
from rnnprims.engine import Request
from rnnprims.network.model import Primitives
from rnnprims.runtime import parallelism
from tests.support.guards import Guards
from tests.support.problems import CELLS, assert_same_bits, tree_map
from tests.support.schedules import GEOMETRIES, geometry

SIZES = [
    (1, 1),
    (3, 50),
    (4, 16),
    (13, 7),
    (64, 33),
    (71, 99),
    (1024, 19),
]  # the last: columns a page apart


def run_one_pass(net, weights, x, state):
    call, _ = describe_call(net.desc, x.shape)
    forward = Primitives(net.desc, one_pass=True).get("forward_inference", call)
    layout, threads = forward.pd.weights_layout, parallelism.current
    packed = forward._engine.pack(layout, weights, threads)
    return layout, forward._entry(Request(call, threads))(packed, x, None, state, None)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("cell", [CELLS[0], CELLS[3], CELLS[6], CELLS[7]], ids=repr)
def test_it_has_the_bits_of_packed_weights_and_reads_nothing_beyond_them(cell, name):
    rng = np.random.default_rng(0)
    guards = Guards(rng)
    for batch, (width, hidden) in enumerate(SIZES, start=1):
        net = rp.Network(cell, width, hidden, 2, direction="bi_sum", seed=0)
        weights = tree_map(lambda a: guards.sealed_copy(a, transposed=True), net.weights)
        x = rng.standard_normal((1, batch, width), np.float32)
        state = net(x)[1]
        with geometry(name):
            layout, found = run_one_pass(net, weights, x, state)
        assert layout.cells[0].layer.in_place
        assert_same_bits(found, net(x, state))


def test_a_long_call_packs():
    net = rp.GRU(20, 20)
    layout, _ = run_one_pass(net, net.weights, np.ones((9, 1, 20), np.float32), None)
    assert not layout.cells[0].layer.in_place

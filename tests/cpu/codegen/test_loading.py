"""Loading machine code into a process whose address space is crowded, and what it costs."""

import mmap

import numpy as np
import psutil
import pytest

import rnnprims as rp
from rnnprims import reference
from tests.support import isolation
from tests.support.isolation import isolated
from tests.support.problems import assert_close


@pytest.mark.posix
@isolated
def test_kernels_load_when_the_only_near_page_is_far_from_the_next():
    x, held = np.ones((2, 1, 3)), []
    rp.RNN(3, 4)(x)
    for net in (rp.LSTM(3, 4), rp.GRU(3, 4, dtype="float64"), rp.GRU(3, 4).astype("float16")):
        # One free page, 3 GiB away from all the others.
        pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(3000)]
        held += [pages, np.empty(3 << 30, "u1")]
        pages.pop(0).close()
        assert_close(net(x), reference.forward(net.desc, net.weights, x), 1e-5)


class Scaled(rp.cells.Cell):
    gates = ("candidate",)

    def __init__(self, factor):
        self.factor = factor

    def equations(self, step):
        return rp.cells.tanh(*step.sums(step.h)) * self.factor


def bytes_kept_by_each_new_cell():
    resident = []
    for index in range(60):
        net = rp.Network(Scaled(np.random.uniform(1, 2)), 1, 1, seed=0)
        assert_close(net([[1]])[0] / net.desc.cell.factor, rp.RNN(1, 1, seed=0)([[1]])[0], 1e-6)
        if index in (9, 59):
            resident.append(psutil.Process().memory_info().rss)
    print((resident[1] - resident[0]) // 50)


def test_a_cell_that_differs_in_a_literal_keeps_little_memory():
    assert int(isolation.run(bytes_kept_by_each_new_cell)) < 150_000

"""Loading machine code into a process whose address space is crowded."""

import mmap

import numpy as np

import rnnprims as rp
from rnnprims import reference
from tests.support.isolation import isolated
from tests.support.problems import assert_close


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

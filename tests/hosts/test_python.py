"""The host for Python's arrays lets other threads run during any call that is not brief."""

import sys
import threading
import time

import numpy as np
import pytest

import rnnprims as rp


def lets_others_run(call, times):
    """Another thread gets the GIL only if the call gives it up."""
    call()
    ticks, done, interval = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not done.is_set():
            ticks.append(time.sleep(1e-5))

    sys.setswitchinterval(60)
    (other := threading.Thread(target=tick)).start()
    try:
        before = len(ticks)
        for _ in range(times):
            call()
        return len(ticks) > before
    finally:
        done.set()
        other.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("steps", "batch", "width", "is_brief"),
    [(1, 1, 8, True), (500, 1, 8, False), (1, 500, 8, False), (1, 1, 256, False)],
)
def test_only_a_brief_call_keeps_the_gil(steps, batch, width, is_brief):
    net, x = rp.LSTM(width, width, seed=0), np.ones((steps, batch, width), np.float32)
    assert lets_others_run(lambda: net(x), 3000) != is_brief

"""The usual call, with as little Python as possible.

For one step of a small network, the general checks take longer than the arithmetic. A shortcut is
made once a call of some shape has passed them. It only asks whether the arrays are exactly what
the kernels take, and leaves anything else, and so every error, to the general path.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import empty, ndarray

from rnnprims.call import Call
from rnnprims.memory import scratch
from rnnprims.parallelism import allowance

__all__: list[str] = []

Shortcut = Callable[[np.ndarray, Any], tuple[np.ndarray, Any] | None]


def network_shortcut(
    execute: Callable[..., None], call: Call, dtype: np.dtype, scratch_bytes: int
) -> Shortcut:
    """For an ndarray x of the call's shape, and a cell with one or two states.

    `execute(scratch, h, c, h_out, c_out, x, y)` runs the call on the threads allowed now.
    """
    threads, y_shape, h_shape = allowance(), call.y_shape, call.state_shapes[0]
    c_shape = call.state_shapes[1] if len(call.state_shapes) > 1 else None

    def run(x: np.ndarray, state: Any) -> tuple[np.ndarray, Any] | None:
        if x.dtype is not dtype or not x.flags.c_contiguous or allowance() != threads:
            return None
        h, c = state, None
        if state is not None:
            if c_shape:
                if type(state) is not tuple or len(state) != 2:
                    return None
                h, c = state
                if not (type(c) is ndarray and c.dtype is dtype and c.shape == c_shape):
                    return None
                if not c.flags.c_contiguous:
                    return None
            if not (type(h) is ndarray and h.dtype is dtype and h.shape == h_shape):
                return None
            if not h.flags.c_contiguous:
                return None
        y, h_out = empty(y_shape, dtype), empty(h_shape, dtype)
        c_out = empty(c_shape, dtype) if c_shape else None
        execute(scratch(scratch_bytes), h, c, h_out, c_out, x, y)
        return y, (h_out, c_out) if c_shape else h_out

    return run

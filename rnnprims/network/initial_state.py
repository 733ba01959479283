"""What a network does around its primitive: it supplies a fixed initial state, and flips y."""

from typing import Any

import numpy as np

from rnnprims.conf.call import Call, split_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.runtime import arrays
from rnnprims.weights.plain import frozen

__all__: list[str] = []


def own_state(desc: RnnDesc, state: Any) -> list[np.ndarray] | None:
    """Read-only copies of an `initial_state`, whose parts may have any batch."""
    if state is None:
        return None
    dtype, copies = np.dtype(desc.dtype), []
    named = split_state("initial_state", state, len(desc.state_sizes))
    for (label, value), width in zip(named, desc.state_sizes, strict=True):
        array = arrays.convert(label, value, dtype)
        batch = array.shape[1] if array.ndim == 3 else 1
        shape = (desc.num_layers * desc.num_directions, batch, width)
        copies.append(frozen(arrays.check(label, array, dtype, shape).copy()))
    return copies


def spread_state(initial: list[np.ndarray], call: Call) -> list[np.ndarray]:
    """Views in the shapes of this call's states. A batch of 1 serves every row."""
    spread = []
    for state, shape in zip(initial, call.state_shapes, strict=True):
        cells, batch, width = state.shape
        if batch not in (1, call.batch):
            raise ValueError(f"x: expected the batch of initial_state, {batch}, found {call.batch}")
        spread.append(np.broadcast_to(state, (cells, call.batch, width)).reshape(shape))
    return spread


def mirrored_rows(call: Call, batch_first: bool) -> np.ndarray:
    """The order of y's rows that reverses each sequence within its own length."""
    lengths = np.full(call.batch, call.steps)
    if call.rows is not None:
        lengths[call.rows[: call.batch]] = call.rows[call.batch : 2 * call.batch]
    time, row = np.arange(call.steps)[:, None], np.arange(call.batch)
    mirrored = np.where(time < lengths, lengths - 1 - time, time)  # (T, N)
    if call.rows is not None and call.packed:
        return (call.rows[2 * call.batch :][mirrored] + row)[time < lengths]
    order = (row * call.steps + mirrored).T if batch_first else mirrored * call.batch + row
    return order.reshape(-1)

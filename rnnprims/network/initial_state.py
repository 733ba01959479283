"""A network's fixed initial state, which serves a call that gives none."""

from typing import Any

import numpy as np

from rnnprims.conf.checks import split_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.ports import Form, Sizes
from rnnprims.runtime import arrays
from rnnprims.weights.plain import frozen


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


def spread_state(initial: Any, form: Form, sizes: Sizes) -> list[np.ndarray]:
    """Arrays in the shapes of this call's states. A batch of 1 serves every row."""
    spread = []
    for state in initial:
        if (batch := state.shape[1]) not in (1, sizes.batch):
            raise ValueError(
                f"x: expected the batch of initial_state, {batch}, found {sizes.batch}"
            )
        state = state.repeat(sizes.batch if batch == 1 else 1, axis=1)
        spread.append(state.reshape(*sizes.of(form.state), state.shape[-1]))
    return spread

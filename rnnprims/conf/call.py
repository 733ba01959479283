"""The size of one call: the shapes that follow from x, and which rows are how long."""

from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.desc import RnnDesc
from rnnprims.runtime import arrays

__all__: list[str] = []


class Call(NamedTuple):
    """What an engine needs to know of a call, besides its arrays.

    `rows` is None if all rows are `steps` long. Otherwise it is an int64 table of three runs:
    the rows of the batch from the longest to the shortest, their lengths in that order, and for
    packed input each step's first row in x.
    """

    steps: int
    batch: int
    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    state_shapes: tuple[tuple[int, ...], ...]
    packed: bool = False
    rows: np.ndarray | None = None

    @property
    def attention_shape(self) -> tuple[int, ...]:
        return (self.steps, *self.state_shapes[0][1:-1])


def _call(desc: RnnDesc, shape: tuple[int, ...], steps: int, batch: tuple[int, ...]) -> Call:
    """`batch` is (N,), or () for unbatched input."""
    cells = desc.num_layers * desc.num_directions
    states = tuple((cells, *batch, width) for width in desc.state_sizes)
    return Call(steps, batch[0] if batch else 1, shape, (*shape[:-1], desc.output_size), states)


def padded_call(desc: RnnDesc, shape: tuple[int, ...]) -> Call:
    """For an x of this shape, with all rows at full length."""
    if len(shape) not in (2, 3) or shape[-1] != desc.input_size:
        axes = "N, T" if desc.batch_first else "T, N"
        raise ValueError(
            f"x: expected shape ({axes}, {desc.input_size}) or (T, {desc.input_size}), "
            f"found {shape}"
        )
    if len(shape) == 2:
        return _call(desc, shape, shape[0], ())
    steps, batch = shape[1::-1] if desc.batch_first else shape[:2]
    return _call(desc, shape, steps, (batch,))


def with_lengths(call: Call, lengths: Any) -> Call:
    lengths = arrays.integers("lengths", lengths, 0, call.steps)
    if lengths.shape != (call.batch,) and not (lengths.ndim == 0 and len(call.x_shape) == 2):
        raise ValueError(f"lengths: expected shape ({call.batch},), found {lengths.shape}")
    lengths = lengths.reshape(-1)
    if not call.batch or lengths.min() == call.steps:
        return call
    order = np.argsort(-lengths, kind="stable")
    return call._replace(rows=np.concatenate([order, lengths[order]]))


def packed_call(desc: RnnDesc, shape: tuple[int, ...], batch_sizes: Any, lengths: Any) -> Call:
    """For an x that holds `batch_sizes[t]` rows of step t, step after step."""
    if lengths is not None:
        raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
    sizes = arrays.integers("batch_sizes", batch_sizes, 1, 2**31 - 1)
    if sizes.ndim != 1 or not len(sizes) or (sizes[1:] > sizes[:-1]).any():
        raise ValueError(f"batch_sizes: expected a list of sizes that never rise, found {sizes}")
    ends = np.cumsum(sizes)
    if shape != (expected := (int(ends[-1]), desc.input_size)):
        raise ValueError(f"x: expected shape {expected} for these batch_sizes, found {shape}")
    order = np.arange(sizes[0])
    rows = np.concatenate([order, np.searchsorted(-sizes, -order), ends - sizes])
    return _call(desc, shape, len(sizes), (len(order),))._replace(packed=True, rows=rows)


def describe_call(desc: RnnDesc, shape: tuple[int, ...], lengths: Any, batch_sizes: Any) -> Call:
    if batch_sizes is not None:
        return packed_call(desc, shape, batch_sizes, lengths)
    call = padded_call(desc, shape)
    return call if lengths is None else with_lengths(call, lengths)


def split_state(name: str, state: Any, count: int) -> list[tuple[str, Any]]:
    """Each state with its name in errors. A cell with one state takes it bare."""
    if count == 1:
        return [(name, state)]
    if not isinstance(state, tuple | list) or len(state) != count:
        raise ValueError(
            f"{name}: expected a tuple of {count} arrays, h first, found {arrays.describe(state)}"
        )
    return [(f"{name}[{index}]", value) for index, value in enumerate(state)]


def join_state(states: Any) -> Any:
    return states[0] if len(states) == 1 else tuple(states)

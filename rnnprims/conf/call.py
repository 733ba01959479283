"""The size of one call: the shapes that follow from x, and which rows are how long."""

from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.desc import RnnDesc
from rnnprims.runtime import arrays
from rnnprims.runtime.backend import Shape


class Call(NamedTuple):
    steps: int
    batch: int
    x_shape: Shape
    y_shape: Shape
    state_shapes: tuple[Shape, ...]
    packed: bool = False  # x holds the active rows of each step, step after step
    has_timetable: bool = False  # for `resets` or `mask`: see `timetable`

    @property
    def attention_shape(self) -> Shape:
        return (self.steps, self.batch) if self.state_shapes[0][2:] else (self.steps,)


def call_of(desc: RnnDesc, shape: Shape, steps: int, batch: Shape, packed: bool = False) -> Call:
    """For an x of this shape. `batch` is (N,), or () for unbatched input."""
    cells, y_shape = desc.num_layers * desc.num_directions, (*shape[:-1], desc.output_size)
    states = tuple((cells, *batch, width) for width in desc.state_sizes)
    return Call(steps, batch[0] if batch else 1, tuple(shape), y_shape, states, packed)


def describe_call(
    desc: RnnDesc, shape: Shape, lengths: Any = None, batch_sizes: Any = None
) -> tuple[Call, Any]:
    """The call, and its `lengths`. For packed input, each step's first row in x follows those."""
    if batch_sizes is None:
        if len(shape) not in (2, 3) or shape[-1] != desc.input_size:
            axes = "N, T" if desc.batch_first else "T, N"
            raise ValueError(
                f"x: expected shape ({axes}, {desc.input_size}) or (T, {desc.input_size}), "
                f"found {tuple(shape)}"
            )
        steps, *batch = shape[-2::-1] if desc.batch_first else shape[:-1]
        return call_of(desc, shape, steps, tuple(batch)), lengths
    if lengths is not None:
        raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
    sizes = arrays.integers("batch_sizes", batch_sizes, 1, 2**31 - 1)
    if sizes.ndim != 1 or not len(sizes) or (sizes[1:] > sizes[:-1]).any():
        raise ValueError(f"batch_sizes: expected a list of sizes that never rise, found {sizes}")
    ends = np.cumsum(sizes)
    if tuple(shape) != (rows := (int(ends[-1]), desc.input_size)):
        raise ValueError(f"x: expected shape {rows} for these batch_sizes, found {tuple(shape)}")
    lengths = np.searchsorted(-sizes, -np.arange(sizes[0]))
    call = call_of(desc, rows, len(sizes), (len(lengths),), packed=True)
    return call, np.concatenate([lengths, ends - sizes])


def with_ldnc_states(desc: RnnDesc, call: Call) -> Call:
    """For states in oneDNN's shape."""
    cells = desc.num_layers, desc.num_directions, call.batch
    return call._replace(state_shapes=tuple((*cells, width) for width in desc.state_sizes))


def checked_lengths(call: Call, lengths: Any) -> np.ndarray | None:
    """A copy of the caller's lengths, as int64."""
    if lengths is None or call.packed or call.has_timetable:
        return lengths
    lengths = arrays.integers("lengths", lengths, 0, call.steps)
    if lengths.shape != (call.batch,) and not (lengths.ndim == 0 and len(call.x_shape) == 2):
        raise ValueError(f"lengths: expected shape ({call.batch},), found {lengths.shape}")
    return lengths.reshape(-1)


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

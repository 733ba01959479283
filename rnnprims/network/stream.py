"""A network that is fed a frame or a chunk at a time, and keeps its state in between."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import empty, ndarray

from rnnprims.conf.call import join_state, padded_call, split_state
from rnnprims.network.model import Model
from rnnprims.runtime import arrays, options
from rnnprims.runtime.lazy import lazy
from rnnprims.runtime.parallelism import allowance

__all__: list[str] = []


class Stream:
    """`batch` independent sequences in progress. `Network.stream` makes one.

    It shares the packed weights that the network had then, and gives the same bits as a call on
    the whole sequence. Use each stream from one thread at a time.

    A stream on the CPU can be passed to an `@njit` function, which may call `step(x, out=None)`
    with one frame.
    """

    def __init__(self, model: Model, batch: int, initial: list[np.ndarray] | None) -> None:
        desc = model.desc
        if desc.direction != "l2r":
            raise ValueError(
                f"direction: expected l2r to stream, found {desc.direction}, whose reverse pass "
                "needs the end of a sequence before it can give the first output"
            )
        self._model, self._dtype = model, np.dtype(desc.dtype)
        self._batch = batch = options.integer("batch", batch, 1)
        self._x_shape = (batch, desc.input_size)
        self._call = padded_call(desc, self._as_chunk(self._x_shape))
        if initial and {state.shape[1] for state in initial} - {1, batch}:
            raise ValueError(f"batch: expected that of the network's initial_state, found {batch}")
        self._initial = initial
        _, self._primitive, self._packed = model.inference(self._call.x_shape)
        # Kernels take all states after h as one array.
        self._h = np.empty(self._call.state_shapes[0], self._dtype)
        self._c = np.empty((len(desc.state_sizes) - 1, *self._call.state_shapes[-1]), self._dtype)
        self._away: Any = None  # the state, while it is in another library's arrays
        # The shape and the thread allowance for which `_run_usual` runs a frame, and its y's shape.
        self._usual: tuple[tuple[int, ...], int] | None = None
        self._run_usual: Callable[[Any, Any], bool] = lambda x, y: False
        self._y_shape: tuple[int, ...] = ()
        self._native_steps: dict[int, Any] = {}
        self.reset()
        if model.engine == "cpu":
            _register_with_numba()

    @property
    def batch(self) -> int:
        return self._batch

    @property
    def state(self) -> Any:
        """A copy of the state, as a network takes it. Assign one to resume from there."""
        return join_state([state.copy() for state in self._states()])

    @state.setter
    def state(self, state: Any) -> None:
        ours = self._states()
        checked = [
            arrays.check(name, arrays.convert(name, value, self._dtype), self._dtype, own.shape)
            for (name, value), own in zip(split_state("state", state, len(ours)), ours, strict=True)
        ]
        for own, new in zip(ours, checked, strict=True):
            own[...] = new

    def reset(self, rows: Any = None) -> None:
        """Starts these rows afresh: indices, a mask of `batch` booleans, or None for all."""
        if rows is None:
            rows = slice(None)
        elif arrays.as_array("rows", rows).dtype == bool:
            rows = self._mask("rows", rows)
        else:
            rows = arrays.integers("rows", rows, 0, self._batch - 1)
        for index, state in enumerate(self._states()):
            start = self._initial[index] if self._initial else 0
            state[:, rows] = np.broadcast_to(start, state.shape)[:, rows]

    def step(self, x: Any, out: Any = None, *, active: Any = None, attention: Any = None) -> Any:
        """Advances by one frame (N, C), or by a chunk laid out as the network's x. Returns y.

        Args:
            x: with a batch of 1, a frame may also be (C,).
            out: an array to hold y. A frame in the network's dtype then allocates nothing.
            active: N booleans. The other rows cost nothing, keep their state, and give y = 0.
            attention: (N,) for a frame or (T, N) for a chunk, for a cell that takes it.
        """
        # The usual frame goes straight to the kernels. Anything else takes the general path.
        if active is attention is None:
            y = empty(self._y_shape, self._dtype) if out is None else out
            if self._run_usual(x, y):
                return y
        return self._general_step(x, out, active, attention)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._model, self._batch, self._initial), {"state": self.state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.state = saved["state"]

    def _states(self) -> list[np.ndarray]:
        """The arrays that hold the state on the host."""
        states = [self._h, *self._c]
        if self._away is not None:
            space = self._model.space_of(self._away[0])
            for own, theirs in zip(states, self._away, strict=True):
                own[...] = space.to_numpy(theirs)
            self._away = None
        return states

    def _as_chunk(self, frame: tuple[int, ...]) -> tuple[int, ...]:
        batch, width = frame if len(frame) == 2 else (1, *frame)
        return (batch, 1, width) if self._model.desc.batch_first else (1, batch, width)

    def _mask(self, name: str, mask: Any) -> np.ndarray:
        return arrays.check(name, arrays.as_array(name, mask), np.dtype(bool), (self._batch,))

    def _general_step(self, x: Any, out: Any, active: Any, attention: Any) -> Any:
        model, dtype, space = self._model, self._dtype, self._model.space_of(x)
        x = space.convert("x", x, dtype)
        given = tuple(x.shape)
        shape = self._as_chunk(given) if len(given) in (1, 2) else given
        batch_axis = 0 if model.desc.batch_first else 1
        if len(shape) != 3 or (shape[batch_axis], shape[2]) != self._x_shape:
            raise ValueError(
                f"x: expected a frame of shape {self._x_shape} or a chunk of such, found {given}"
            )
        steps, y_shape = shape[1 - batch_axis], (*given[:-1], model.desc.output_size)
        lengths = None if active is None else self._mask("active", active) * steps
        call, primitive, packed = model.inference(shape, lengths)
        if attention is not None:
            expected = call.attention_shape if len(given) == 3 else (self._batch,)
            attention = space.check(
                "attention", space.convert("attention", attention, dtype), dtype, expected
            )
            attention = attention.reshape(call.attention_shape)
        direct = out is not None and space.check_out(out, dtype, y_shape)
        space.check_apart({"out": out}, {"x": x, "attention": attention})

        stays = self._away is not None and type(self._away[0]) is type(x)
        state = self._away if stays else [space.from_numpy(own) for own in self._states()]
        into = out.reshape(call.y_shape) if direct else None
        result = primitive._run(
            call, packed, x.reshape(shape), join_state(state), attention, True, into
        )
        self._away = [value for _, value in split_state("state", result.state, len(state))]
        if isinstance(x, ndarray):
            self._states()
        if len(given) < 3:
            self._expect_frames(given, y_shape)
        if out is None:
            return result.y.reshape(y_shape)
        if not direct:
            space.assign(out, result.y.reshape(y_shape))
        return out

    def _expect_frames(self, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> None:
        if self._primitive._has_shortcut and self._usual != (x_shape, allowance()):
            states = self._h, self._c
            shapes = x_shape, y_shape, self._h.shape, self._c.shape
            run = self._primitive._bind(self._call, self._packed, shapes)
            self._run_usual = functools.partial(run, self._scratch, *states, *states)
            self._usual, self._y_shape = (x_shape, allowance()), y_shape

    @lazy
    def _scratch(self) -> np.ndarray:
        return np.empty(self._primitive.pd.scratchpad_size, np.uint8)

    @property
    def _native(self) -> Any:
        """What `@njit` code gets when it is passed this stream."""
        if self._model.engine != "cpu" or self._model.takes_attention:
            raise TypeError("stream: expected one on the CPU, and without attention, for @njit")
        if (threads := allowance()) not in self._native_steps:
            buffers = {"scratch": self._scratch, "h": self._h, "c": self._c}
            step = self._primitive._native_step(self._call, self._packed, buffers)
            self._native_steps[threads] = step
        return self._native_steps[threads]


@functools.cache
def _register_with_numba() -> None:
    from rnnprims.cpu import jit_step

    jit_step.register(Stream)

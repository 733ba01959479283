"""A network that is fed a frame or a chunk at a time, and keeps its state in between."""

from __future__ import annotations

import functools
from typing import Any, Generic

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from rnnprims.conf.call import call_of, join_state, split_state
from rnnprims.network.model import UNBOUND, BoundCall, Model
from rnnprims.runtime import arrays, forks, options, parallelism
from rnnprims.runtime.backend import Shape
from rnnprims.runtime.hints import Input, Output, State, StateInput
from rnnprims.runtime.lazy import remember
from rnnprims.runtime.turns import Turns


class Stream(Generic[State]):
    """N independent sequences in progress, each a row. `Network.stream` makes one.

    It shares the packed weights that the network had then. On the CPU it gives the same bits as a
    call on the whole sequence. Threads that share a stream take turns.

    A stream on the CPU can be passed to an `@njit` function, which may call `step(x, out=None)`
    with one frame, and `select(rows)`.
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
        if initial and {state.shape[1] for state in initial} - {1, batch}:
            raise ValueError(f"batch: expected that of the network's initial_state, found {batch}")
        self._initial = initial
        self._bound: dict[Shape, BoundCall] = {}  # by the shape of x
        self._call = self._bind((batch, desc.input_size))[1]
        self._on_host = [np.empty(shape, self._dtype) for shape in self._call.state_shapes]
        # Each step advances the state in place, in arrays of the kind that x last was.
        self._state, self._kind = join_state(self._on_host), ndarray
        self._native_steps: dict[parallelism.Threads, Any] = {}
        self._turns = Turns()
        self.reset()

    @property
    def batch(self) -> int:
        """N, the number of rows."""
        return self._batch

    @property
    def state(self) -> State:
        """A copy of the state in NumPy arrays: h, or a tuple such as (h, c), each (L, N, width).
        Assign one to resume from there."""
        return join_state(self._turns.run(lambda: [state.copy() for state in self._states()]))

    @state.setter
    def state(self, state: StateInput) -> None:
        ours = self._on_host
        checked = [
            arrays.check(name, arrays.convert(name, value, self._dtype), self._dtype, own.shape)
            for (name, value), own in zip(split_state("state", state, len(ours)), ours, strict=True)
        ]
        self._turns.run(self._assign, slice(None), checked)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Sets these rows to the network's `initial_state`, or else to zeros. `rows` holds indices
        or N booleans, or is None for all."""
        chosen: slice | np.ndarray
        if rows is None:
            chosen = slice(None)
        elif arrays.as_array("rows", rows).dtype == bool:
            chosen = self._mask("rows", rows)
        else:
            chosen = arrays.integers("rows", rows, 0, self._batch - 1)
        starts = [
            np.broadcast_to(self._initial[index] if self._initial else 0, own.shape)[:, chosen]
            for index, own in enumerate(self._on_host)
        ]
        self._turns.run(self._assign, chosen, starts)

    def select(self, rows: ArrayLike) -> None:
        """Gives row i the state that row `rows[i]` has now, as a beam search needs. It takes
        N indices, which may repeat."""
        rows = arrays.integers("rows", rows, 0, self._batch - 1)
        arrays.check("rows", rows, rows.dtype, (self._batch,))
        self._turns.run(lambda: self._assign(slice(None), [s[:, rows] for s in self._states()]))

    def step(
        self,
        x: Input,
        out: Output | None = None,
        *,
        active: ArrayLike | None = None,
        attention: Input | None = None,
    ) -> Output:
        """Advances by a frame or a chunk. Returns y, with the axes of x and the last one S wide.

        Args:
            x: a frame (N, C), or (C,) if N is 1; or a chunk (T, N, C), or (N, T, C) if the network
                is `batch_first`.
            out: an array to hold y. With an x in the network's dtype, no array is then allocated.
            active: N booleans. The other rows cost nothing, keep their state, and give y = 0.
            attention: (N,) for a frame or (T, N) for a chunk, for a cell that takes it.
        """
        turns = self._turns
        with turns.lock:
            if type(x) is not self._kind or x.dtype is not self._dtype:
                x = self._take(x)
            threads, call, entry, weights = self._bound.get(x.shape, UNBOUND)
            if threads is not parallelism.current:
                _, call, entry, weights = self._bind(x.shape)
            lengths = None if active is None else self._mask("active", active) * call.steps
            if attention is not None and len(x.shape) < 3:
                backend, dtype = self._model.backend_of(x), self._dtype
                attention = backend.convert("attention", attention, dtype)
                attention = backend.check("attention", attention, dtype, (self._batch,))
                attention = attention.reshape(1, -1)
            if turns.replace:  # `@njit` code has this stream too
                entry = functools.partial(turns.run, entry)
            return entry(weights, x, out, self._state, self._state, lengths, attention)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._model, self._batch, self._initial), {"state": self.state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.state = saved["state"]

    def _assign(self, rows: slice | np.ndarray, values: list[np.ndarray]) -> None:
        for own, value in zip(self._states(), values, strict=True):
            own[:, rows] = value

    def _states(self) -> list[np.ndarray]:
        """The arrays that hold the state on the host. It is copied back if it is on a GPU."""
        if self._kind is not ndarray:
            away = split_state("state", self._state, len(self._on_host))
            for own, (_, theirs) in zip(self._on_host, away, strict=True):
                own[...] = self._model.backend_of(theirs).to_numpy(theirs)
            self._state, self._kind = join_state(self._on_host), ndarray
        return self._on_host

    def _take(self, x: Any) -> Any:
        """Converts x, and moves the state to arrays of its kind."""
        backend = self._model.backend_of(x)
        if type(x := backend.convert("x", x, self._dtype)) is not self._kind:
            self._state = join_state([backend.from_numpy(own) for own in self._states()])
            self._kind = type(x)
        return x

    def _bind(self, shape: Shape) -> BoundCall:
        desc, frame = self._model.desc, (self._batch, self._model.desc.input_size)
        steps, *rest = (1,) * (3 - len(shape)) + tuple(shape)
        if desc.batch_first and len(shape) == 3:
            steps, rest[0] = rest[0], steps
        if tuple(rest) != frame or not shape:
            raise ValueError(
                f"x: expected a frame of shape {frame} or a chunk of such, found {tuple(shape)}"
            )
        bound = self._model.bind(call_of(desc, shape, steps, (self._batch,)))
        return remember(self._bound, shape, bound)

    def _mask(self, name: str, mask: Any) -> np.ndarray:
        return arrays.check(name, arrays.as_array(name, mask), np.dtype(bool), (self._batch,))

    @property
    def _native(self) -> Any:
        """What `@njit` code gets when it is passed this stream."""
        step = self._native_steps.get(parallelism.current)
        return step or self._turns.run(self._new_native_step)

    @forks.prepares
    def _new_native_step(self) -> Any:
        if self._model.engine != "cpu" or self._model.takes_attention:
            raise TypeError("stream: expected one on the CPU, and without attention, for @njit")
        with forks.uninterrupted():
            from rnnprims.cpu.jit_step import NativeStep

        primitive, request, weights = self._model.inference(self._call)
        engine: Any = primitive._engine
        step = NativeStep(engine, request, weights, self._on_host, self._turns)
        return remember(self._native_steps, request.threads, step)

    # Numba asks any object for this, so it need not be imported until a stream is passed to it.
    _numba_type_ = property(lambda self: self._native.type)

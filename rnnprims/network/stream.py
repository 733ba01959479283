"""A network that is fed a frame or a chunk at a time, and keeps its state in between."""

from __future__ import annotations

from typing import Any, Generic

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from rnnprims.conf.checks import split_state
from rnnprims.conf.desc import interface_of, programs_of
from rnnprims.conf.ports import Convention, Form, Size, join_state, sequence_forms, side_arguments
from rnnprims.engine import Entry
from rnnprims.network.model import Model
from rnnprims.runtime import arrays, forks, memory, options
from rnnprims.runtime.backend import Shape
from rnnprims.runtime.hints import Input, Output, State, StateInput
from rnnprims.runtime.lazy import lazy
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
        self._model, self._dtype, self._initial = model, np.dtype(desc.dtype), initial
        self._starts = initial or [np.zeros((), desc.dtype)] * len(desc.state_sizes)
        self._on_host = self._new_states(batch)
        self._batch = self._on_host[0].shape[1]
        chunk = sequence_forms(desc)[0]
        self._forms = *(Form(axes, chunk.state, (Size.N,)) for axes in [(Size.N,), ()]), chunk
        self._entry = model.passes.entry(Convention(self._forms, converts=True, is_stream=True))
        self._weights = model.packed
        # Each step advances the state in place, in arrays of the kind that x last was.
        self._state, self._kind = join_state(self._on_host), ndarray
        self._native_step: Any = None
        self._turns = Turns()

    @property
    def batch(self) -> int:
        """N, the number of rows."""
        return self._batch

    @property
    def state(self) -> State:
        """A copy of the state in NumPy arrays: h, or a tuple such as (h, c), each (L, N, width).
        Assign one to resume from there."""
        return self.get_state(None)

    @state.setter
    def state(self, state: StateInput) -> None:
        self.set_state(None, state)

    def get_state(self, rows: ArrayLike | None) -> State:
        """A copy of the state of these rows, in the form of `state`: each part is (L, rows, width).
        `rows` holds indices or N booleans, or is None for all."""
        with self._turns.lock:
            chosen = self._indices(rows)
            return join_state(self._turns.run(lambda: [s.take(chosen, 1) for s in self._states()]))

    def set_state(self, rows: ArrayLike | None, state: StateInput) -> None:
        """Gives these rows a state such as `get_state` returns, from any stream of the network.
        No row may be named twice."""
        with self._turns.lock:
            chosen, ours = self._indices(rows), self._on_host
            if rows is not None and len(set(chosen.tolist())) < len(chosen):
                raise ValueError(f"rows: expected each row at most once, found {chosen}")
            pairs = zip(split_state("state", state, len(ours)), ours, strict=True)
            checked = [
                arrays.convert(name, value, self._dtype, (len(own), len(chosen), own.shape[2]))
                for (name, value), own in pairs
            ]
            self._turns.run(self._assign, chosen, checked)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Sets these rows to the network's `initial_state`, or else to zeros. `rows` holds indices
        or N booleans, or is None for all."""
        with self._turns.lock:
            chosen = self._indices(rows)
            pairs = zip(self._starts, self._on_host, strict=True)
            starts = [np.broadcast_to(start, own.shape)[:, chosen] for start, own in pairs]
            self._turns.run(self._assign, chosen, starts)

    def select(self, rows: ArrayLike) -> None:
        """Gives row i the state that row `rows[i]` has now, as a beam search needs. It takes
        N indices, which may repeat."""
        with self._turns.lock:
            rows = arrays.integers("rows", rows, 0, self._batch - 1)
            arrays.check("rows", rows, rows.dtype, (self._batch,))
            self._turns.run(lambda: self._assign(slice(None), [s[:, rows] for s in self._states()]))

    def resize(self, batch: int) -> None:
        """Changes N. The first rows keep their state, and new ones start as after `reset`."""
        self._turns.run(self._move_to, self._new_states(batch))

    def step(
        self,
        x: Input,
        out: Output | None = None,
        *,
        active: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        attention: Input | None = None,
        **side_inputs: Input,
    ) -> Output:
        """Advances by a frame or a chunk. Returns y, with the axes of x and the last one S wide.

        Args:
            x: a frame (N, C), or (C,) if N is 1; or a chunk (T, N, C), or (N, T, C) if the network
                is `batch_first`.
            out: an array to hold y. With an x in the network's dtype, no array is then allocated.
            active: N booleans. The other rows cost nothing, keep their state, and give y = 0.
            lengths: in place of `active`, the steps that each row takes of a chunk: N integers
                from 0 to T. Beyond them x is not read, and y is 0.
            attention: (N,) for a frame or (T, N) for a chunk, for a cell that takes it.
            side_inputs: likewise, each other `step.side_input` of the cell, by its name.
        """
        turns, entry, side = self._turns, self._entry, None
        if attention is not None or side_inputs:
            side = side_arguments(self._model.desc, side_inputs, attention=attention)
        rows = active
        if lengths is not None:
            if active is not None:
                raise ValueError("active: expected None, since lengths says which rows run")
            entry, rows = self._ragged_entry, arrays.as_array("lengths", lengths)
        elif active is not None and type(active) is not ndarray:
            rows = arrays.as_array("active", active)
        with turns.lock:
            if type(x) is not self._kind or x.dtype is not self._dtype:
                x = self._take(x)
            state = self._state
            try:
                if turns.replace:  # `@njit` code has this stream too
                    return turns.run(entry, x, self._weights, out, state, state, rows, side)[0]
                return entry(x, self._weights, out, state, state, rows, side)[0]
            except ValueError:
                self._check_frame(tuple(x.shape))
                raise

    def __reduce__(self) -> tuple[Any, ...]:
        with self._turns.lock:
            return Stream, (self._model, self._batch, self._initial), {"state": self.state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.state = saved["state"]

    @lazy
    def _ragged_entry(self) -> Entry:
        return self._model.passes.entry(Convention(self._forms, converts=True))

    def _new_states(self, batch: int) -> list[np.ndarray]:
        desc, batch = self._model.desc, options.integer("batch", batch, 1)
        if self._initial and {state.shape[1] for state in self._initial} - {1, batch}:
            raise ValueError(f"batch: expected that of the network's initial_state, found {batch}")
        row_bytes = desc.num_layers * sum(desc.state_sizes) * self._dtype.itemsize
        memory.require("batch", batch * row_bytes)
        pairs = zip(self._starts, desc.state_sizes, strict=True)
        return [np.full((desc.num_layers, batch, n), start, desc.dtype) for start, n in pairs]

    def _move_to(self, states: list[np.ndarray]) -> None:
        batch = states[0].shape[1]
        for new, old in zip(states, self._states(), strict=True):
            new[:, : self._batch] = old[:, :batch]
        with forks.uninterrupted():  # or Python and `@njit` code could be left with a state each
            if self._native_step:
                self._native_step.move_to(states)
            self._on_host, self._state, self._batch = states, join_state(states), batch

    def _indices(self, rows: ArrayLike | None) -> np.ndarray:
        if rows is None:
            return np.arange(self._batch)
        if (rows := arrays.as_array("rows", rows)).dtype == bool:
            return np.flatnonzero(arrays.check("rows", rows, rows.dtype, (self._batch,)))
        return arrays.integers("rows", rows, 0, self._batch - 1).reshape(-1)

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

    def _check_frame(self, shape: Shape) -> None:
        """The entry takes N from x, and would blame another argument."""
        desc, frame = self._model.desc, (self._batch, self._model.desc.input_size)
        rest = shape[::2] if desc.batch_first and len(shape) == 3 else (1, *shape)[-2:]
        if rest != frame or not 1 <= len(shape) <= 3:
            raise ValueError(
                f"x: expected a frame of shape {frame} or a chunk of such, found {shape}"
            ) from None

    @property
    def _native(self) -> Any:
        """What `@njit` code gets when it is passed this stream."""
        return self._native_step or self._turns.run(self._new_native_step)

    @forks.prepares
    def _new_native_step(self) -> Any:
        model = self._model
        names = programs_of(model.desc)[0].side_inputs
        names += ("side outputs",) * (len(interface_of(model.desc).output_sizes) > 1)
        if model.engine != "cpu" or names:
            without = f", and without {names[0]}," if model.engine == "cpu" else ""
            raise TypeError(f"stream: expected one on the CPU{without} for @njit")
        with forks.uninterrupted():
            import numba

            from rnnprims.hosts.njit import NativeStep

            # Numba's next step is an import, which a fork that has waited for us would interrupt.
            numba.typeof(b"")

        self._native_step = NativeStep(model.passes.conf, self._weights, self._on_host, self._turns)
        return self._native_step

    # Numba asks any object for this, so it need not be imported until a stream is passed to it.
    _numba_type_ = property(lambda self: self._native.type)

"""The everyday API: a network that owns its weights and takes input of any size."""

import copy
import dataclasses
import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy import ndarray

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.cells.activations import StandardCell
from rnnprims.conf.call import Call, checked_lengths, describe_call, join_state, split_state
from rnnprims.conf.desc import DTYPES, INTEGER_DTYPES, RnnDesc
from rnnprims.conf.timetable import with_timetable
from rnnprims.network import storage
from rnnprims.network.calibration import LayerReport, choose_precision, sample_arguments
from rnnprims.network.initial_state import mirrored_rows, own_state, spread_state
from rnnprims.network.model import UNBOUND, Model, Primitives
from rnnprims.network.stream import Stream
from rnnprims.primitive.backward import Gradients
from rnnprims.primitive.engines import ENGINES
from rnnprims.primitive.forward import y_argument
from rnnprims.runtime import arrays, options, parallelism
from rnnprims.runtime.backend import ArrayBackend
from rnnprims.runtime.lazy import remember
from rnnprims.weights.plain import PlainWeights, frozen, random_weights, snapshot
from rnnprims.weights.rounding import real_values

DEFAULT_TOLERANCE = 0.02


class Network:
    """Layers of any cell, with their weights. NumPy in, NumPy out; safe to call from any thread.

    The arguments up to `dtype`, and `fpmath`, are those of `RnnDesc`.

    Args:
        weights: plain weights, which are copied. Random ones by default, drawn from `seed`.
        initial_state: the state of a call that gives none, with a batch of N or 1.
        flip_output: reverse y in time within each row's length, as Keras's `go_backwards` does.
        engine: "cpu" or "cuda", which also takes and returns PyTorch, CuPy and Numba arrays.
    """

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        direction: str = "l2r",
        merge: str = "each_layer",
        bias: bool = True,
        skip_input: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        dtype: Any = "float32",
        weights: Any = None,
        seed: int | None = None,
        initial_state: Any = None,
        flip_output: bool = False,
        engine: str = "cpu",
        fpmath: str = "strict",
    ) -> None:
        desc = RnnDesc(
            copy.copy(cell),  # the caller may change theirs
            input_size, hidden_size, num_layers, direction=direction, merge=merge, bias=bias,
            skip_input=skip_input, batch_first=batch_first, dropout=dropout, dtype=dtype,
            fpmath=fpmath,
        )  # fmt: skip
        if seed is not None:
            seed = options.integer("seed", seed, 0, 2**63 - 1)
            if weights is not None:
                raise ValueError("seed: expected None, since weights are given")
        plain = random_weights(desc, seed) if weights is None else snapshot(weights, desc)
        primitives = Primitives(desc, options.choice("engine", engine, ENGINES))
        self._adopt(Model(desc, plain, primitives), initial_state, flip_output)

    def _adopt(self, model: Model, initial_state: Any, flip_output: bool) -> None:
        self._model, self._dtype = model, np.dtype(model.desc.dtype)
        self._initial_state = own_state(model.desc, initial_state)
        self._flip_output = options.flag("flip_output", flip_output)
        self._report: tuple[LayerReport, ...] | None = None

    @property
    def desc(self) -> RnnDesc:
        """The network's problem. Its `steps` and `batch` do not limit a call."""
        return self._model.desc

    @property
    def engine(self) -> str:
        return self._model.engine

    def to(self, engine: str) -> Self:
        """A new network with the same weights, which runs on "cpu" or "cuda"."""
        return self._with_model(self._model.on_engine(options.choice("engine", engine, ENGINES)))

    def astype(self, dtype: Any) -> Self:
        """A new network in "float32" or "float64", or with "bfloat16" or "float16" weights.

        With 16-bit weights, the sums, the states and y stay in float32.
        """
        dtype = options.dtype_name("dtype", dtype, (*DTYPES, "bfloat16", "float16"))
        arithmetic = dtype if dtype in DTYPES else "float32"
        return self._with_model(self._model.with_dtypes(arithmetic, dtype))

    def quantize(
        self, sample: Any = None, tolerance: float = DEFAULT_TOLERANCE, *, dtype: Any = "int8"
    ) -> Self:
        """A new network with integer weights, each column with its own scale. It needs no
        calibration: the rows that they multiply are scaled one by one at run time.

        Args:
            sample: an x, or a dict of a call's arguments. Layers then stay in float16 or float32
                as far as needed to keep y within `tolerance`, and `report` tells of each.
            tolerance: the relative error of y on the sample, by norm.
            dtype: "int8", or "int16", whose error is about 2e-4 up to a width of 1,000.
        """
        dtype = options.dtype_name("dtype", dtype, INTEGER_DTYPES)
        tolerance = options.real("tolerance", tolerance, 0)
        exact = self._model.with_dtypes("float32", "float32")
        if sample is None:
            if tolerance != DEFAULT_TOLERANCE:
                raise ValueError("tolerance: expected a sample to measure it on, found none")
            return self._with_model(exact.with_dtypes("float32", dtype))
        arguments = sample_arguments(sample)

        def run(model: Model) -> np.ndarray:
            y, _ = self._with_model(model)(**arguments)
            return model.backend_of(y).to_numpy(y)

        report = choose_precision(exact, dtype, tolerance, run)
        dtypes = [layer.weights_dtype for layer in report]
        quantized = self._with_model(exact.with_dtypes("float32", dtypes))
        quantized._report = report
        return quantized

    @property
    def report(self) -> tuple[LayerReport, ...] | None:
        """From `quantize(sample)`: each layer's `error` when quantized, and its `weights_dtype`."""
        return self._report

    def stream(self, batch: int = 1) -> Stream:
        """`batch` sequences to be fed a frame or a chunk at a time."""
        if self._flip_output and self.desc.direction == "l2r":
            raise ValueError("flip_output: a stream cannot give its last output first")
        return Stream(self._model, batch, self._initial_state)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one .npz file for `load`, under exactly this name. A file that is already there
        is replaced only once the new one is whole."""
        kind = next(name for name, base in _CLASSES.items() if isinstance(self, base))
        storage.write(
            path, storage.SavedNetwork(kind, self._model, self._initial_state, self.flip_output)
        )

    def _with_model(self, model: Model) -> Self:
        other = copy.copy(self)
        other._adopt(model, self.initial_state, self._flip_output)
        other._report = self._report if model.weights is self._model.weights else None
        return other

    @property
    def weights(self) -> PlainWeights:
        """The plain weights, read-only. Assigning new ones copies them and packs them anew."""
        values = real_values(self._model.weights, self.desc.dtype)
        return [{key: frozen(array) for key, array in cell.items()} for cell in values]

    @weights.setter
    def weights(self, weights: Any) -> None:
        self._model = self._model.with_weights(snapshot(weights, self.desc))
        self._report = None

    @property
    def initial_state(self) -> Any:
        """The state of a call that gives none; None stands for zeros."""
        return self._initial_state and join_state([frozen(state) for state in self._initial_state])

    @property
    def flip_output(self) -> bool:
        return self._flip_output

    @property
    def packed_size(self) -> int:
        """The bytes of the packed weights that inference reads."""
        return self._model.packed_size()

    def __call__(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        *,
        attention: Any = None,
        batch_sizes: Any = None,
        resets: Any = None,
        mask: Any = None,
        return_sequence: bool = True,
        out: Any = None,
    ) -> tuple[Any, Any]:
        """Runs the network, and returns y and the final state.

        Args:
            x: (T, N, C), or (N, T, C) if `batch_first`, or (T, C) for a single sequence.
            state: h, or a tuple such as (h, c); each (layers * directions, N, width).
            lengths: the steps of each row, from 0 to T. y is 0 beyond them.
            attention: (T, N), for a cell that takes it.
            batch_sizes: x is packed: `batch_sizes[t]` rows of step t, step after step. So is y.
            resets: (T, N) booleans. A true one starts a new sequence at that step, from zeros.
            mask: (T, N) booleans. A false step is skipped: the state carries on, and y is 0.
            return_sequence: if False, y is not stored, and None is returned in its place.
            out: an array to hold y.
        """
        model = self._model
        if type(x) is not ndarray or x.dtype is not self._dtype:
            x = model.backend_of(x).convert("x", x, self._dtype)
        threads, call, entry, weights = model.bound.get(x.shape, UNBOUND)
        if threads is not parallelism.current or batch_sizes is not None:
            call, lengths = describe_call(model.desc, x.shape, lengths, batch_sizes)
            _, _, entry, weights = bound = model.bind(call)
            if not call.packed:
                remember(model.bound, x.shape, bound)
        if state is None and self._initial_state:
            state = self._default_state(model.backend_of(x), call)
        if lengths is not None:
            lengths = arrays.as_array("lengths", lengths)
        rows = lengths
        if resets is not None or mask is not None:
            timed, rows = with_timetable(model.desc, call, lengths, resets, mask)
            _, _, entry, weights = model.bind(timed)
        y = out if return_sequence is True else y_argument(return_sequence, out)
        if not self._flip_output or not return_sequence:
            return entry(weights, x, y, state, None, rows, attention)
        backend, lengths = model.backend_of(x), checked_lengths(call, lengths)
        if out is not None:
            backend.check_out(out, self._dtype, call.y_shape)
            backend.check_apart({"out": out}, {"x": x})
        y, state = entry(weights, x, None, state, None, rows, attention)
        y = self._flipped(backend, y, call, lengths)
        if out is not None:
            backend.assign(out, y)
        return y if out is None else out, state

    def vjp(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        *,
        attention: Any = None,
        batch_sizes: Any = None,
        resets: Any = None,
        mask: Any = None,
        seed: int | None = None,
    ) -> tuple[tuple[Any, Any], Callable[..., Gradients]]:
        """A training forward: returns `(y, state), pullback`. `seed` fixes the dropout masks.

        `pullback(dy, dstate=None)` returns the gradients `.x`, `.state`, `.weights` and
        `.attention`. It may be called many times, and `dy` may be None for zeros.
        """
        backend, dtype = self._model.backend_of(x), self._dtype
        x = backend.copy(backend.convert("x", x, dtype))  # the pullback outlives the caller's x
        call, rows = describe_call(self.desc, x.shape, lengths, batch_sizes)
        if attention is not None:
            attention = backend.convert("attention", attention, dtype)
        if state is None and self._initial_state:
            state = self._default_state(backend, call)
        state, rows = self._convert_state(backend, "state", state), checked_lengths(call, rows)
        forward, backward, packed = self._model.training(call)
        result = forward(
            packed, x, state, lengths, attention=attention, batch_sizes=batch_sizes,
            resets=resets, mask=mask, seed=seed,
        )  # fmt: skip

        def pullback(dy: Any, dstate: Any = None) -> Gradients:
            if dy is not None:
                dy = backend.check("dy", backend.convert("dy", dy, dtype), dtype, call.y_shape)
                dy = self._flipped(backend, dy, call, rows)
            return backward(packed, x, result, dy, self._convert_state(backend, "dstate", dstate))

        return (self._flipped(backend, result.y, call, rows), result.state), pullback

    def __repr__(self) -> str:
        desc = self.desc
        return (
            f"{type(self).__name__}({desc.cell!r}, {desc.input_size}, {desc.hidden_size}, "
            f"num_layers={desc.num_layers}, direction={desc.direction!r}, dtype={desc.dtype!r}"
            + (f", weights_dtype={desc.weights_dtype})" if desc.weights_dtype else ")")
        )

    def _convert_state(self, backend: ArrayBackend, name: str, state: Any) -> Any:
        if state is None:
            return None
        named = split_state(name, state, len(self.desc.state_sizes))
        return join_state([backend.convert(label, value, self._dtype) for label, value in named])

    def _default_state(self, backend: ArrayBackend, call: Call) -> Any:
        return join_state([backend.from_numpy(s) for s in spread_state(self._initial_state, call)])

    def _flipped(self, backend: ArrayBackend, y: Any, call: Call, lengths: ndarray | None) -> Any:
        if not self._flip_output:
            return y
        return backend.permute_rows(y, mirrored_rows(call, lengths, self.desc.batch_first))


class _StandardNetwork(Network):
    """Takes the options of its cell beside those of `Network`."""

    _cell_class: type[StandardCell]

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, **keywords: Any):
        names = {field.name for field in dataclasses.fields(self._cell_class)}
        cell = self._cell_class(**{name: keywords.pop(name) for name in names & set(keywords)})
        super().__init__(cell, input_size, hidden_size, num_layers, **keywords)


class RNN(_StandardNetwork):
    """A vanilla RNN. Takes the keywords of `cells.Rnn` and of `Network`."""

    _cell_class = Rnn


class LSTM(_StandardNetwork):
    """An LSTM. Takes the keywords of `cells.Lstm` and of `Network`."""

    _cell_class = Lstm


class GRU(_StandardNetwork):
    """A GRU, linear before reset by default. Takes the keywords of `cells.Gru` and `Network`."""

    _cell_class = Gru


# By their names in a saved file. A subclass is saved as the first of these that it derives from.
_CLASSES: dict[str, type[Network]] = {"RNN": RNN, "LSTM": LSTM, "GRU": GRU, "Network": Network}


def network_of(
    model: Model, initial_state: Any, flip_output: bool = False, kind: str = "Network"
) -> Network:
    """A network around weights that may be in stored form already."""
    network = object.__new__(_CLASSES[kind])
    network._adopt(model, initial_state, flip_output)
    return network


def load(path: str | os.PathLike, cell: Cell | None = None) -> Network:
    """The network that `Network.save` wrote, on the CPU. Nothing in the file is run or imported.

    Args:
        cell: for a network of a user-defined cell, an instance like the one that it was saved with.
    """
    kind, model, states, flip_output = storage.read(path, copy.copy(cell))
    return network_of(model, states and join_state(states), flip_output, kind)

"""The everyday API: a network that owns its weights and takes input of any size."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any, Generic, Protocol, Self

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from rnnprims.cells import Cell
from rnnprims.conf.chain import packed_size
from rnnprims.conf.checks import find_form, split_state
from rnnprims.conf.desc import DTYPES, INTEGER_DTYPES, RnnDesc
from rnnprims.conf.ports import Form, Sizes, join_state, sequence_forms, side_arguments
from rnnprims.network import storage
from rnnprims.network.calibration import (
    LayerReport,
    choose_precision,
    sample_arguments,
    with_default_precision,
)
from rnnprims.network.export import export_model
from rnnprims.network.initial_state import own_state, spread_state
from rnnprims.network.model import Model, Passes
from rnnprims.network.output import OutputTransform, checked_flip, checked_merge
from rnnprims.network.stream import Stream
from rnnprims.primitive.engines import ENGINES
from rnnprims.primitive.forward import y_argument
from rnnprims.primitive.results import Gradients
from rnnprims.runtime import arrays, options
from rnnprims.runtime.hints import DType, Input, Output, State, StateInput, WeightsInput
from rnnprims.weights.plain import PlainWeights, frozen, random_weights, snapshot
from rnnprims.weights.rounding import real_values

DEFAULT_TOLERANCE = 0.02


class Pullback(Protocol):
    """The backward pass of one `Network.vjp`. It may be called many times."""

    def __call__(self, dy: Input | None, dstate: StateInput | None = None) -> Gradients:
        """The gradients of x, the initial state, the weights and `attention`, each in its shape.

        Args:
            dy: the gradient of y, in y's shape, or None for zeros.
            dstate: the gradient of the final state, in its form, or None for zeros.
        """


class Network(Generic[State]):
    """Layers of any cell, with their weights: `y, state = net(x)`.

    It takes input of any T and N, and any number of threads may call it at once. `cell` is an
    instance of a `cells.Cell`, built in or your own. x is (T, N, C), and y is (T, N, S), or 2 S
    wide under "bi_concat". The state is h, of shape (L * D, N, S), or a tuple with h first and the
    cell's other states, each (L * D, N, H). A cell may give them other widths, and may have side
    outputs: y, `out` and dy are then tuples of y and those, each (T, N, width).
    """

    _saved_as = "Network"  # the class that `load` gives, for a subclass too
    _merge_output: str | None = None  # released pickles lack it

    def __init__(
        self: Network[Any],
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
        dtype: DType = "float32",
        weights: WeightsInput | None = None,
        seed: int | None = None,
        initial_state: StateInput | None = None,
        flip_output: bool | str = False,
        merge_output: str | None = None,
        engine: str = "cpu",
        fpmath: str = "strict",
    ) -> None:
        """Checks the arguments, and compiles nothing until the first call.

        Args:
            input_size: C, the width of x.
            hidden_size: H, the units of each layer and direction.
            num_layers: L.
            direction: "l2r" runs from the first step to the last, and "r2l" the other way.
                "bi_concat" runs both and puts their outputs side by side; "bi_sum" adds them.
            merge: whether two directions join after "each_layer", as in PyTorch, or only after
                the "last_layer", as in oneDNN.
            bias: whether the weights have a bias.
            skip_input: the first layer has no input weights, and adds x to every gate. C must be H.
            batch_first: x and y are (N, T, width) rather than (T, N, width). Nothing else changes.
            dropout: in `vjp`, the fraction of values that are zeroed between layers.
            dtype: "float32" or "float64". For narrower weights, see `astype` and `quantize`.
            weights: plain weights, which are copied: see `weights`. Random ones by default.
            seed: fixes the random weights.
            initial_state: the state of a call that gives none, with a batch of N or 1.
            flip_output: reverse y in time. True does so within each row's length, and "all_steps"
                with the padding, as Keras's `go_backwards` does.
            merge_output: "mean" or "product" of the two halves of a "bi_concat" y, in their place.
            engine: "cpu" or "cuda", which also takes and returns PyTorch, CuPy and Numba arrays.
            fpmath: "tf32" or "bf16" allow float32 products to round their factors that far, where
                that is faster. "strict" rounds nothing.
        """
        desc = RnnDesc(
            copy.copy(cell),  # the caller may change theirs
            input_size, hidden_size, num_layers, direction=direction, merge=merge, bias=bias,
            skip_input=skip_input, batch_first=batch_first, dropout=dropout,
            dtype=options.dtype_name("dtype", dtype, DTYPES), fpmath=fpmath,
        )  # fmt: skip
        if seed is not None:
            seed = options.integer("seed", seed, 0, 2**63 - 1)
            if weights is not None:
                raise ValueError("seed: expected None, since weights are given")
        plain = random_weights(desc, seed) if weights is None else snapshot(weights, desc)
        passes = Passes(desc, options.choice("engine", engine, ENGINES))
        self._adopt(Model(desc, plain, passes), initial_state, flip_output, merge_output)

    def _adopt(self, model: Model, initial_state: Any, flip_output: Any, merge_output: Any) -> None:
        self._model, self._dtype = model, np.dtype(model.desc.dtype)
        self._initial_state = own_state(model.desc, initial_state)
        self._flip_output = checked_flip(flip_output, model.desc)
        self._merge_output = checked_merge(merge_output, model.desc)
        self._report: tuple[LayerReport, ...] | None = None

    @property
    def desc(self) -> RnnDesc:
        """The network's problem. Its `steps` and `batch` do not limit a call."""
        return self._model.desc

    @property
    def engine(self) -> str:
        """Where it runs: "cpu" or "cuda"."""
        return self._model.engine

    def to(self, engine: str) -> Self:
        """A new network with the same weights, which runs on "cpu" or "cuda"."""
        return self._with_model(self._model.on_engine(options.choice("engine", engine, ENGINES)))

    def astype(self, dtype: DType) -> Self:
        """A new network in "float32" or "float64", or with "bfloat16" or "float16" weights.

        With 16-bit weights, the sums, the states and y stay in float32.
        """
        dtype = options.dtype_name("dtype", dtype, (*DTYPES, "bfloat16", "float16"))
        arithmetic = dtype if dtype in DTYPES else "float32"
        return self._with_model(self._model.with_dtypes(arithmetic, dtype))

    def quantize(
        self,
        sample: Input | Mapping[str, StateInput | None] | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
        *,
        dtype: DType = "int8",
    ) -> Self:
        """A new network with integer weights, each column with its own scale. It needs no
        calibration: the rows that they multiply are scaled one by one at run time. With no
        sample, the first layer's product with x is kept wider: see `desc.input_weights_dtype`.

        Args:
            sample: an x of shape (T, N, C), or a dict of a call's arguments. Each layer then
                gets the narrowest types that keep y within `tolerance`: see `report`.
            tolerance: the relative error of y on the sample, by norm, side outputs included.
            dtype: "int8", or "int16", whose error is about 2e-4 up to a width of 1,000.
        """
        dtype = options.dtype_name("dtype", dtype, INTEGER_DTYPES)
        tolerance = options.real("tolerance", tolerance, 0)
        exact = self._model.with_dtypes("float32", "float32")
        if sample is None:
            if tolerance != DEFAULT_TOLERANCE:
                raise ValueError("tolerance: expected a sample to measure it on, found none")
            return self._with_model(with_default_precision(exact, dtype))
        arguments = sample_arguments(sample, self.desc)

        def run(model: Model) -> np.ndarray:
            y, _ = self._with_model(model)(**arguments)
            outputs = y if isinstance(y, tuple) else [y]
            return np.concatenate([model.backend_of(v).to_numpy(v).ravel() for v in outputs])

        model, report = choose_precision(exact, dtype, tolerance, run)
        quantized = self._with_model(model)
        quantized._report = report
        return quantized

    @property
    def report(self) -> tuple[LayerReport, ...] | None:
        """What `quantize(sample)` found and chose, for each layer. None for other networks."""
        return self._report

    def stream(self, batch: int = 1) -> Stream[State]:
        """`batch` sequences to be fed a frame (N, C) or a chunk (T, N, C) at a time, where N is
        `batch`. The direction must be "l2r"."""
        if self._flip_output and self.desc.direction == "l2r":
            raise ValueError("flip_output: a stream cannot give its last output first")
        return Stream(self._model, batch, self._initial_state)

    def export(
        self, folder: str | os.PathLike, name: str, *, isa: str | None = None,
        target: str | None = None,
    ) -> None:  # fmt: skip
        """Writes NAME.h and NAME.o, with which a C or C++ program streams this network on one
        thread. It needs no compiler. Earlier files are replaced only once both new ones are whole.

        Args:
            folder: where they go. It is made if need be.
            name: a C identifier, with which the functions' names start.
            isa: the instruction set, such as "avx2", "avx512" or "neon". By default this
                machine's or, with a `target`, "avx2" or "neon".
            target: an architecture and a system, such as "aarch64-linux", "x86_64-windows" or
                "arm64-macos". By default this machine's system, and the architecture of `isa`.
        """
        if self._flip_output or self.desc.direction != "l2r":
            self.stream()  # which says why it cannot
        export_model(self._model, self._initial_state, folder, name, isa, target)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one .npz file for `load`, under exactly this name. A file that is already there
        is replaced only once the new one is whole."""
        kind, output = self._saved_as, (self._flip_output, self._merge_output)
        storage.write(path, storage.SavedNetwork(kind, self._model, self._initial_state, *output))

    def _with_model(self, model: Model) -> Self:
        other = copy.copy(self)
        other._adopt(model, self.initial_state, self._flip_output, self._merge_output)
        other._report = self._report if model.weights is self._model.weights else None
        return other

    @property
    def weights(self) -> PlainWeights:
        """The plain weights: a dict for each layer and direction, such as `layer` (C, G, H),
        `iter` (S, G, H) and `bias` (G, H); see `RnnDesc.weight_shapes`. The arrays are read-only.
        Assigning a new list copies it and packs it anew."""
        values = real_values(self._model.weights, self.desc.dtype)
        return [{key: frozen(array) for key, array in cell.items()} for cell in values]

    @weights.setter
    def weights(self, weights: WeightsInput) -> None:
        self._model = Model.rounding(self._model.passes, snapshot(weights, self.desc))
        self._report = None

    @property
    def initial_state(self) -> State | None:
        """The state of a call that gives none, each part (L * D, N or 1, width). None is zeros."""
        states = self._initial_state
        return join_state([frozen(state) for state in states]) if states else None

    @property
    def flip_output(self) -> bool | str:
        """Whether y is reversed in time: False, True or "all_steps"."""
        return self._flip_output

    @property
    def merge_output(self) -> str | None:
        """How the halves of a "bi_concat" y are merged: "mean", "product" or None."""
        return self._merge_output

    @property
    def packed_size(self) -> int:
        """The bytes of the packed weights that inference reads."""
        return packed_size(self._model.passes.conf)

    def __call__(
        self,
        x: Input,
        state: StateInput | None = None,
        lengths: ArrayLike | None = None,
        *,
        attention: Input | None = None,
        batch_sizes: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        return_sequence: bool = True,
        out: Output | None = None,
        **side_inputs: Input,
    ) -> tuple[Output, State]:
        """Runs inference, and returns y and the final state. y has the axes of x, with the last
        one S wide, or 2 S under "bi_concat". Input of another dtype is converted.

        Args:
            x: (T, N, C), or (N, T, C) if `batch_first`, or (T, C) for a single sequence.
            state: h, or a tuple such as (h, c); each (L * D, N, width), with no N for a single
                sequence. By default `initial_state`, or else zeros.
            lengths: (N,), the steps of each row, from 0 to T in any order. y is 0 beyond them.
            attention: (T, N), for a cell that takes it.
            batch_sizes: (T,), for packed input: x is (sum(batch_sizes), C), with `batch_sizes[t]`
                rows of step t, step after step. So is y.
            resets: (T, N) booleans. A true one starts a new sequence at that step, from zeros.
            mask: (T, N) booleans. A false step is skipped: the state carries on, and y is 0.
            return_sequence: if False, y is not stored, and None is returned in its place.
            out: an array of y's shape to hold y. It may be float16 or bfloat16.
            side_inputs: (T, N) or (T, N, width), each other `step.side_input`, by its name.
        """
        model, side = self._model, None
        is_plain = not (self._flip_output or self._merge_output)
        is_ready = type(x) is ndarray and x.dtype is self._dtype
        if not (is_ready or (is_plain and getattr(x, "is_cuda", False))):  # the entry converts that
            x = model.backend_of(x).convert("x", x, self._dtype)
        if state is None and self._initial_state:
            state = self._default_state(x, batch_sizes)
        if lengths is not None:
            lengths = arrays.as_array("lengths", lengths)
        if attention is not None or side_inputs:
            side = side_arguments(model.desc, side_inputs, attention=attention)
        y = out if return_sequence is True else y_argument(return_sequence, out)
        entry, weights = model.inference
        if is_plain or not return_sequence:
            return entry(x, weights, y, state, None, lengths, side, batch_sizes, resets, mask)
        backend, output = model.backend_of(x), self._output(x, lengths, batch_sizes)
        if out is not None:
            backend.check_out(out, self._dtype, output.shape)
            backend.check_apart({"out": out}, {"x": x})
        y, state = entry(x, weights, None, state, None, lengths, side, batch_sizes, resets, mask)
        y = output.forward(y)
        if out is not None:
            backend.assign(out, y)
        return y if out is None else out, state

    def vjp(
        self,
        x: Input,
        state: StateInput | None = None,
        lengths: ArrayLike | None = None,
        *,
        attention: Input | None = None,
        batch_sizes: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        seed: int | None = None,
        **side_inputs: Input,
    ) -> tuple[tuple[Output, State], Pullback]:
        """A training forward, with dropout at work: returns `(y, state), pullback`. The arguments
        and the shapes are those of a call, and `seed` fixes the dropout masks.

        `pullback(dy, dstate=None)` returns the gradients `.x`, `.state`, `.weights`,
        `.attention` and `.side_inputs`. It may be called many times. A `dy` of None is zeros.
        """
        side_arguments(self.desc, side_inputs, attention=attention)  # a primitive takes other names
        sides: dict[str, Any] = {"attention": attention, **side_inputs}
        backend, dtype = self._model.backend_of(x), self._dtype
        own_x = backend.copy(backend.convert("x", x, dtype))  # the pullback outlives the caller's
        if state is None and self._initial_state:
            state = self._default_state(own_x, batch_sizes)
        forward, backward, packed = self._model.training
        result = forward(
            packed, own_x, state, lengths, batch_sizes=batch_sizes, resets=resets, mask=mask,
            seed=seed, **sides,
        )  # fmt: skip
        record: Any = result._record  # which has copies of the lengths and the batch sizes
        output = self._output(own_x, *record.rows[:2])

        def pullback(dy: Any, dstate: Any = None) -> Gradients:
            if dy is not None and isinstance(ys := result.y, tuple):
                slopes = []
                for (name, slope), y in zip(split_state("dy", dy, len(ys)), ys, strict=True):
                    given = backend.from_numpy(np.zeros(y.shape, dtype)) if slope is None else slope
                    slopes.append(backend.convert(name, given, dtype))
                dy = tuple(slopes)
            elif dy is not None:
                dy = backend.check("dy", backend.convert("dy", dy, dtype), dtype, output.shape)
                dy = output.backward(result.y, dy)
            return backward(packed, own_x, result, dy, dstate)

        final: Any = result.state  # whose form the cell decides
        return (output.forward(result.y), final), pullback

    def __repr__(self) -> str:
        desc, names = self.desc, ("weights_dtype", "input_weights_dtype")
        narrow = "".join(f", {n}={getattr(desc, n)!r}" for n in names if getattr(desc, n))
        return (
            f"{type(self).__name__}({desc.cell!r}, {desc.input_size}, {desc.hidden_size}, "
            f"num_layers={desc.num_layers}, direction={desc.direction!r}, dtype={desc.dtype!r}"
            f"{narrow})"
        )

    def _form(self, x: Any, batch_sizes: Any) -> tuple[Form, Sizes]:
        return find_form(sequence_forms(self.desc), self.desc.input_size, x.shape, batch_sizes)

    def _default_state(self, x: Any, batch_sizes: Any) -> Any:
        states = spread_state(self._initial_state, *self._form(x, batch_sizes))
        return join_state(list(map(self._model.backend_of(x).from_numpy, states)))

    def _output(self, x: Any, lengths: Any, batch_sizes: Any) -> OutputTransform:
        how = self._flip_output, self._merge_output, self.desc, self._model.backend_of(x)
        return OutputTransform(*how, *self._form(x, batch_sizes), lengths, batch_sizes)


def network_of(
    model: Model,
    initial_state: Any,
    flip_output: bool | str = False,
    merge_output: str | None = None,
    cls: type[Network] = Network,
) -> Network:
    """A network around weights that may be in stored form already."""
    network = object.__new__(cls)
    network._adopt(model, initial_state, flip_output, merge_output)
    return network

"""Primitives: check a call's arguments, find its buffers, and hand it to the engine."""

from __future__ import annotations

import math
import os
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.call import Call, describe_call, join_state, split_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import MATRICES
from rnnprims.engine import DataGradients, Trace, engine_class, space_picker
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime import arrays, forks, options
from rnnprims.runtime.backend import Array, Space
from rnnprims.weights.plain import PackedWeights, PlainWeights, check_weights

__all__: list[str] = []


class Record(NamedTuple):
    """The problem that a workspace was filled for."""

    desc: RnnDesc
    call: Call
    seed: int
    note: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Result:
    """What a forward call returns. `workspace` is None in inference."""

    y: Array
    state: Any
    workspace: Array = None
    _record: Record | None = field(default=None, repr=False)


class GateGradients(NamedTuple):
    """What a data pass leaves for a later weights pass. It is opaque."""

    record: Record
    buffer: Array


@dataclass(slots=True, eq=False)
class Gradients:
    """What a backward call returns. What it did not compute is None."""

    x: Array = None
    state: Any = None
    weights: PlainWeights | None = None
    attention: Array = None
    gates: GateGradients | None = None


class Primitive:
    """A compiled forward or backward pass. Any number of threads may call it at once.

    Forward:
        primitive(packed, x, state=None, lengths=None, *, attention=None, batch_sizes=None,
                  return_sequence=True, seed=None, out=None, state_out=None, workspace=None,
                  scratchpad=None) -> Result
    Backward:
        primitive(packed, x, result, dy, dstate=None, wrt="both", accumulate=False, *,
                  gates=None, out=None, scratchpad=None) -> Gradients
    """

    def __new__(cls, pd: PrimitiveDesc) -> Primitive:
        if not isinstance(pd, PrimitiveDesc):
            raise TypeError(f"pd: expected a PrimitiveDesc, found {type(pd).__name__}")
        return super().__new__(Forward if pd.conf.is_fwd else Backward)

    @forks.prepares
    def __init__(self, pd: PrimitiveDesc) -> None:
        self._pd = pd
        self._desc = pd.desc
        self._layout = pd.weights_layout
        self._dtype = np.dtype(pd.desc.dtype)
        scheme = pd.desc.quantization
        self._x_dtype = np.dtype(np.uint8) if scheme else self._dtype
        self._y_dtype = np.dtype(scheme.output_dtype) if scheme else self._dtype
        self._state_dtypes = [self._dtype] * pd.conf.n_states
        self._state_dtypes[0] = np.dtype(scheme.state_dtype) if scheme else self._dtype
        self._has_attention = self._layout.program.find_part("attention") is not None
        self._verbose = os.environ.get("RNNPRIMS_VERBOSE", "0") not in ("", "0")
        self._space_of = space_picker(pd.engine)
        engine = engine_class(pd.engine)
        engine.require("pd", pd.scratchpad_size + pd.workspace_size)
        self._engine: Any = engine(pd.conf)

    @property
    def pd(self) -> PrimitiveDesc:
        return self._pd

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError  # __new__ always gives a subclass

    def __reduce__(self) -> tuple[Any, ...]:
        # The engine holds addresses, which mean nothing in a copy.
        return Primitive, (self._pd,)

    def _weights(self, packed: PackedWeights) -> Array:
        if not isinstance(packed, PackedWeights):
            raise TypeError(
                f"packed: expected the result of reorder, found {type(packed).__name__}"
            )
        if packed.layout is not self._layout and packed.layout != self._layout:
            raise ValueError(f"packed: expected {self._layout}, found {packed.layout}")
        return packed._buffer

    def _states(self, name: str, state: Any, call: Call, check: Any) -> list[Array]:
        named = split_state(name, state, len(call.state_shapes))
        return [
            check(label, value, dtype, shape)
            for (label, value), dtype, shape in zip(
                named, self._state_dtypes, call.state_shapes, strict=True
            )
        ]

    def _log(self, call: Call, started: float) -> None:
        pd, conf = self._pd, self._pd.conf
        problem = conf.problem.replace(f"t{conf.n_iter}mb{conf.mb}", f"t{call.steps}mb{call.batch}")
        fields = (pd.engine, conf.target.name, pd.prop_kind, conf.dt_conf, conf.exec_dir)
        milliseconds = 1e3 * (time.perf_counter() - started)
        print(
            f"rnnprims_verbose,exec,{','.join(fields)},{type(self._desc.cell).__name__},"
            f"{problem},{milliseconds:.6g}",
            file=sys.stderr,
        )


class Forward(Primitive):
    def __call__(
        self,
        packed: PackedWeights,
        x: Array,
        state: Any = None,
        lengths: Any = None,
        *,
        attention: Array = None,
        batch_sizes: Any = None,
        return_sequence: bool = True,
        seed: int | None = None,
        out: Array = None,
        state_out: Any = None,
        workspace: Array = None,
        scratchpad: Array = None,
    ) -> Result:
        if not hasattr(x, "shape"):
            raise TypeError(f"x: expected an array, found {arrays.describe(x)}")
        call = describe_call(self._desc, tuple(x.shape), lengths, batch_sizes)
        if call.steps > self._desc.steps or call.batch > self._desc.batch:
            raise ValueError(
                f"x: expected at most steps={self._desc.steps} and batch={self._desc.batch}, "
                f"found {call.steps} and {call.batch}"
            )
        return self._run(
            call, packed, x, state, attention, return_sequence, out,
            seed, state_out, workspace, scratchpad,
        )  # fmt: skip

    def _run(
        self,
        call: Call,
        packed: PackedWeights,
        x: Array,
        state: Any,
        attention: Array = None,
        return_sequence: bool = True,
        out: Array = None,
        seed: int | None = None,
        state_out: Any = None,
        workspace: Array = None,
        scratchpad: Array = None,
    ) -> Result:
        """The call itself, for callers that have described it and know that it fits."""
        engine, training = self._engine, self._layout.training
        weights, space = self._weights(packed), self._space_of(x)
        x = space.readable("x", x, self._x_dtype, call.x_shape)
        states = None if state is None else self._states("state", state, call, space.readable)
        if self._desc.quantization and states and isinstance(x, np.ndarray):
            _refuse_nan(states)
        if attention is not None or self._has_attention:
            attention = self._attention(attention, call, space)
        if return_sequence is not True and not options.flag("return_sequence", return_sequence):
            if out is not None:
                raise ValueError("out: expected None, since return_sequence is False")
            y = None
        elif out is None:
            if (size := math.prod(call.y_shape)) > 1 << 24:
                engine.require("y", size * self._y_dtype.itemsize)
            y = space.empty(call.y_shape, self._y_dtype)
        else:
            y = _writable(space, "out", out, self._y_dtype, call.y_shape)
        if state_out is None:
            finals = list(map(space.empty, call.state_shapes, self._state_dtypes))
        else:
            finals = self._states("state_out", state_out, call, partial(_writable, space))
        if training:
            seed = secrets.randbits(63) if seed is None else seed
            seed = options.integer("seed", seed, 0, 2**63 - 1)
            if workspace is not None:
                workspace = space.check_bytes("workspace", workspace, self._pd.workspace_size, True)
        elif seed is not None or workspace is not None:
            name = "workspace" if seed is None else "seed"
            raise ValueError(f"{name}: expected None, since prop_kind is not forward_training")
        if scratchpad is not None:
            scratchpad = space.check_bytes("scratchpad", scratchpad, self._pd.scratchpad_size, True)
        if not (out is None and state_out is None and workspace is None and scratchpad is None):
            space.check_apart(
                {"out": y, "workspace": workspace, "scratchpad": scratchpad}
                | {f"state_out[{i}]": final for i, final in enumerate(finals)},
                {"x": x, "attention": attention}
                | {f"state[{i}]": initial for i, initial in enumerate(states or ())},
            )
        if training and workspace is None:
            workspace = space.empty_bytes(self._pd.workspace_size)

        started = time.perf_counter() if self._verbose else 0
        trace = engine.forward(
            call, weights, x, states, attention, y, finals, scratchpad, workspace, seed or 0
        )
        if self._verbose:
            self._log(call, started)
        record = trace and Record(self._desc, call, trace.seed, trace.note)
        return Result(y if out is None else out, join_state(finals), workspace, record)

    @property
    def _has_shortcut(self) -> bool:
        """Whether `_bind` can stand in for `_run`."""
        return self._pd.engine == "cpu" and not (self._has_attention or self._verbose)

    def _bind(self, call: Call, packed: PackedWeights, shapes: Any) -> Callable[..., bool]:
        """`cpu.shortcut.bind`, for an x, y, h and c of these shapes."""
        return self._engine.bind(call, self._weights(packed), shapes)

    def _shortcut(self, call: Call, packed: PackedWeights) -> Callable[..., Any]:
        """`run(x, state)` for inference, which gives None unless the arrays are the usual ones."""
        return self._engine.shortcut(call, self._weights(packed))

    def _native_step(self, call: Call, packed: PackedWeights, buffers: dict[str, Any]) -> Any:
        return self._engine.native_step(call, self._weights(packed), buffers)

    def _attention(self, attention: Array, call: Call, space: Space) -> Array:
        if not self._has_attention:
            raise ValueError("attention: expected None, since this cell takes no attention")
        shape = call.attention_shape
        if attention is None:
            raise ValueError(f"attention: expected an array of shape {shape}, found None")
        if getattr(attention, "shape", None) == (*shape, 1):  # as oneDNN has it
            shape = (*shape, 1)
        return space.readable("attention", attention, self._dtype, shape)


class Backward(Primitive):
    def __call__(
        self,
        packed: PackedWeights,
        x: Array,
        result: Result,
        dy: Array = None,
        dstate: Any = None,
        wrt: str = "both",
        accumulate: bool = False,
        *,
        gates: GateGradients | None = None,
        out: PlainWeights | None = None,
        scratchpad: Array = None,
    ) -> Gradients:
        options.choice("wrt", wrt, ("both", "data", "weights"))
        if options.flag("accumulate", accumulate) and out is None:
            raise ValueError("accumulate: expected out=, the weight gradients to add to")
        if wrt == "data" and out is not None:
            raise ValueError("out: expected None, since wrt='data' gives no weight gradients")
        if isinstance(dy, GateGradients) and gates is None:
            dy, gates = None, dy
        if gates is not None and wrt != "weights":
            raise ValueError(f"gates: expected None unless wrt='weights', found wrt={wrt!r}")
        if gates is None and dy is None and dstate is None:
            raise ValueError("dy: expected the gradient of y, of the final state, or of both")
        return self._run(
            packed, x, result, dy, dstate, wrt, bool(accumulate), gates, out, scratchpad
        )

    def _run(
        self,
        packed: PackedWeights,
        x: Array,
        result: Result,
        dy: Array,
        dstate: Any,
        wrt: str = "both",
        accumulate: bool = False,
        gates: GateGradients | None = None,
        out: PlainWeights | None = None,
        scratchpad: Array = None,
        want_dx: bool = True,
        keep_gates: bool = True,
    ) -> Gradients:
        """The call itself, for callers whose options are known to agree."""
        engine, dtype, space = self._engine, self._dtype, self._space_of(x)
        weights, record = self._weights(packed), self._record(result)
        call = record.call
        workspace = space.check_bytes(
            "result.workspace", result.workspace, self._pd.workspace_size, False
        )
        x = space.readable("x", x, dtype, call.x_shape)
        if dy is not None:
            dy = space.readable("dy", dy, dtype, call.y_shape)
        dstates = None if dstate is None else self._states("dstate", dstate, call, space.readable)
        if scratchpad is not None:
            scratchpad = space.check_bytes("scratchpad", scratchpad, self._pd.scratchpad_size, True)
        if out is not None:
            out = check_weights("out", out, self._layout.shapes, dtype, lambda _: space)
        given = {} if out is None else _by_name(space, out)
        if given or scratchpad is not None:
            space.check_apart(
                {"scratchpad": scratchpad} | given,
                {"x": x, "dy": dy, "result.workspace": workspace}
                | {f"dstate[{i}]": gradient for i, gradient in enumerate(dstates or ())},
            )

        gradients, data = Gradients(), None
        if gates is not None:
            if not isinstance(gates, GateGradients) or gates.record is not record:
                raise ValueError("gates: expected the .gates of a data pass over this result")
        else:
            # The weights pass needs the gradient rows, so without `gates` a data pass runs too.
            data = self._data_gradients(space, call, dy, dstates, want_dx and wrt != "weights")
        if wrt != "weights":
            assert data is not None
            gradients.x, gradients.attention = data.dx, data.dattention
            gradients.state = join_state(data.dstate_out)
        if wrt != "data":
            gradients.weights = self._new_gradients(space) if out is None else out
        elif keep_gates:
            size = self._desc.num_layers * self._pd.conf.regions["diff_gates"].size
            gates = gradients.gates = GateGradients(record, space.empty_bytes(size))

        started = time.perf_counter() if self._verbose else 0
        engine.backward(
            call, weights, x, Trace(workspace, record.seed, record.note), data,
            gates and gates.buffer, gradients.weights, accumulate, scratchpad,
        )  # fmt: skip
        if self._verbose:
            self._log(call, started)
        return gradients

    def _record(self, result: Result) -> Record:
        if not isinstance(result, Result) or result._record is None:
            raise ValueError("result: expected the result of a forward_training primitive")
        if result._record.desc is not self._desc and result._record.desc != self._desc:
            raise ValueError(
                f"result: expected a workspace for {self._desc}, found one for "
                f"{result._record.desc}"
            )
        return result._record

    def _data_gradients(
        self, space: Space, call: Call, dy: Array, dstates: Any, want_dx: bool
    ) -> DataGradients:
        empty, dtype = space.empty, self._dtype
        if dy is None:
            dy = space.zeros(call.y_shape, dtype)
        return DataGradients(
            dy=dy,
            dstate=dstates,
            dx=empty(call.x_shape, dtype) if want_dx else None,
            dstate_out=[empty(shape, dtype) for shape in call.state_shapes],
            dattention=empty(call.attention_shape, dtype) if self._has_attention else None,
        )

    def _new_gradients(self, space: Space) -> PlainWeights:
        """Matrices lie in memory with the input axis last, which is how the GEMM produces them
        and how PyTorch keeps them."""

        def new(name: str, shape: tuple[int, ...]) -> Array:
            is_matrix = name in MATRICES
            return (space.empty_matrix if is_matrix else space.empty)(shape, self._dtype)

        return [{name: new(name, shape) for name, shape in cell} for cell in self._layout.shapes]


def _refuse_nan(states: list[np.ndarray]) -> None:
    """An infinite c can make a NaN too."""
    if not all(np.isfinite(state).all() for state in states):
        raise ValueError("state: expected finite numbers, found NaN or infinity: no 8-bit code")


def _writable(
    space: Space, name: str, value: Any, dtype: np.dtype, shape: tuple[int, ...]
) -> Array:
    return space.check_writable(name, space.check(name, value, dtype, shape))


def _by_name(space: Space, out: PlainWeights) -> dict[str, Array]:
    """Weight gradients that the caller gave, which must be writable, by their names in errors."""
    return {
        (label := f"out[{index}][{name!r}]"): space.check_writable(label, array, False)
        for index, cell in enumerate(out)
        for name, array in cell.items()
    }

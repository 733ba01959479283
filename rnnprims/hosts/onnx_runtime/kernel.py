"""The Python side of one node: it owns the weights, infers shapes, and explains bad input."""

from __future__ import annotations

import ctypes
import functools
import math
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.checks import checked_lengths, find_form
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.matrix import MatrixPass, most_lanes
from rnnprims.conf.target import host_target
from rnnprims.cpu import kernels
from rnnprims.cpu.arguments import tensor_record
from rnnprims.hosts.onnx_runtime import c_api
from rnnprims.hosts.onnx_runtime.callbacks import INFER_SHAPES, METHODS, Callbacks
from rnnprims.hosts.onnx_runtime.compute import INPUTS, LENGTHS, KernelRecord
from rnnprims.hosts.onnx_runtime.matrix import MatrixCode, MatrixKernelRecord
from rnnprims.hosts.onnx_runtime.schema import MADE_UP
from rnnprims.runtime import memory
from rnnprims.runtime.backend import Shape
from rnnprims.runtime.records import Linked, Symbol, blank

# A model names its kernels by random handles, and so cannot pass off an address as one.
_KERNELS: weakref.WeakValueDictionary[int, NodeKernel] = weakref.WeakValueDictionary()


def output_shapes(desc: RnnDesc, first: Any, second: Any) -> tuple[list[Any], list[Any]]:
    """Of Y and of a state, as `compute` gives them, from the first two sizes of X."""
    directions, hidden = desc.num_directions, desc.hidden_size
    axes = (second, directions) if desc.batch_first or directions == 2 else (directions, second)
    return [first, *axes, hidden], [directions, first if desc.batch_first else second, hidden]


class NodeKernel:
    """Runs an executable of one form on packed weights, for the nodes that have its `handle`.

    Each run adds a copy of its inputs to `calls`, if that is given.
    """

    failure: Exception | None = None  # of `infer_shapes`, whose status ONNX Runtime would ignore

    def __init__(
        self, label: str, executable: Any, weights: np.ndarray, has_y: bool, has_states: bool,
        threads: int, calls: list[dict[str, np.ndarray]] | None = None,
    ) -> None:  # fmt: skip
        self.label, self.handle, self.threads = label, secrets.randbits(62), threads
        self._conf, self._weights = executable.conf, weights
        self._forms, self._calls = executable.convention.forms, calls
        self._n_states = has_states * len(self._conf.desc.cell.states)
        record = KernelRecord(
            handle=self.handle, owner=id(self), binding=executable.binding,
            weights=tensor_record(weights), threads=threads, most_bytes=memory.usable_bytes(),
            has_y=has_y, has_states=has_states, is_watched=calls is not None,
        )  # fmt: skip
        self._record = Linked(record)
        _KERNELS[self.handle] = self

    def infer_shapes(self, api: int, context: int, element_type: int) -> int:
        """So that ONNX Runtime knows as much as it would of its own node. Where nothing is known
        of X, the shapes stay as the model declares."""
        x, unknown = c_api.inferred_input(api, context), f"{MADE_UP}{self.handle:x}"
        if len(x) == 3 and x[:2] != [b"", b""]:
            first, second = (unknown.encode() if size == b"" else size for size in x[:2])
            y, state = output_shapes(self._conf.desc, first, second)
            for index, shape in enumerate([y, *[state] * self._n_states]):
                c_api.infer_output(api, context, index, element_type, shape)
        return 0

    def attach(self, *_: int) -> int:
        """ONNX Runtime now holds a reference, until it destroys its kernel."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return self._record.address

    def explain(self, api: int, context: int, nbytes: int) -> int:
        """Raises for a run that the entry refused, or that got no scratchpad of this size."""
        conf, given = self._conf, c_api.inputs_of(api, context, INPUTS)
        _, sizes = find_form(self._forms, conf.slc, x_shape := given.pop("X")[0], name="X")
        order = -1 if conf.desc.batch_first else 1  # of a state's axes, as the model has them
        state = (*(conf.n_dir, sizes.batch)[::order], conf.dic)
        for name, (shape, data) in given.items():
            is_lengths = name == INPUTS[LENGTHS]
            found = shape if is_lengths else shape[:2][::order] + shape[2:]
            if found != (wanted := (sizes.batch,) if is_lengths else state):
                raise ValueError(f"{name}: expected shape {wanted}, found {found}")
            if is_lengths:
                checked_lengths(self._copy(name, shape, data), sizes, name)
        raise MemoryError(f"X: needs {nbytes:,} bytes of scratch for the shape {x_shape}")

    def note_inputs(self, api: int, context: int, *_: int) -> int:
        assert self._calls is not None
        given = c_api.inputs_of(api, context, INPUTS)
        self._calls.append({name: self._copy(name, *place) for name, place in given.items()})
        return 0

    def _copy(self, name: str, shape: Shape, data: int) -> np.ndarray:
        dtype = np.dtype(np.int32 if name == INPUTS[LENGTHS] else self._conf.desc.dtype)
        return np.ndarray(shape, dtype, ctypes.string_at(data, math.prod(shape) * dtype.itemsize))


class MatrixNodeKernel(NodeKernel):
    """For a node with a matrix state. `check` raises if the shapes of its `inputs` are wrong."""

    def __init__(
        self, label: str, plans: Sequence[MatrixPass], heads: Sequence[int], scale: float,
        inputs: Sequence[str], check: Callable[[dict[str, Shape]], object], threads: int,
    ) -> None:  # fmt: skip
        self.label, self.handle, self.threads = label, secrets.randbits(62), threads
        self._inputs, self._check, target = inputs, check, host_target()
        lanes = [most_lanes(target, 4, keeps_state) for keeps_state in (True, True, False, False)]
        pairs = zip(plans, lanes, strict=True)
        code = [kernels.resolve(target, Symbol("matrix", "run", pair)) for pair in pairs]
        sequence, step = (
            MatrixCode(by_head=code[k], by_element=code[k + 1], lanes=lanes[k]) for k in (0, 2)
        )
        base = blank(KernelRecord, handle=self.handle, owner=id(self), threads=threads)
        record = MatrixKernelRecord(
            base=base, sequence=sequence, step=step,
            queries=heads[0], keys=heads[1], heads=heads[2],
            scale=int(np.float64(scale or 0).view(np.int64)),
        )  # fmt: skip
        self._record = Linked(record, code)
        _KERNELS[self.handle] = self

    def explain(self, api: int, context: int, nbytes: int) -> int:
        given = c_api.inputs_of(api, context, self._inputs)
        self._check({name: shape for name, (shape, _) in given.items()})
        raise MemoryError(f"query: needs {nbytes:,} bytes of scratch")


def c_string(text: str) -> np.ndarray:
    return np.frombuffer(f"{text}\0".encode(), np.uint8)


def _dispatch(api: int, method: int, handle: int, context: int, argument: int) -> int:
    if (kernel := _KERNELS.get(handle)) is None:
        message = "model: expected a node that an open session made, found one from elsewhere"
        return -c_api.new_status(api, c_api.INVALID_ARGUMENT, message)
    try:
        return getattr(kernel, METHODS[method])(api, context, argument)
    except Exception as error:
        if method == INFER_SHAPES:
            kernel.failure = error
        code = c_api.INVALID_ARGUMENT if isinstance(error, ValueError) else c_api.FAIL
        return -c_api.new_status(api, code, f"{kernel.label}: {str(error) or type(error).__name__}")


def callbacks(api: int) -> Any:
    """A linked `Callbacks`."""
    dispatch, message = functools.partial(_dispatch, api), c_string("interrupted")
    return Linked(Callbacks(api=api, interrupted=message, dispatch=id(dispatch)), dispatch)

"""The Python side of one node: it owns the weights, and explains bad input."""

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
from rnnprims.conf.matrix import MatrixPass
from rnnprims.conf.target import host_target
from rnnprims.cpu import kernels
from rnnprims.cpu.arguments import tensor_record
from rnnprims.cpu.matrix import most_lanes
from rnnprims.hosts.onnx_runtime import c_api
from rnnprims.hosts.onnx_runtime.callbacks import Callbacks
from rnnprims.hosts.onnx_runtime.compute import INPUTS, LENGTHS, STATES, KernelRecord, X
from rnnprims.hosts.onnx_runtime.matrix import MatrixKernelRecord
from rnnprims.runtime import memory
from rnnprims.runtime.records import Linked, Symbol, blank

# A model names its kernels by random handles, and so cannot pass off an address as one.
_KERNELS: weakref.WeakValueDictionary[int, NodeKernel] = weakref.WeakValueDictionary()


class NodeKernel:
    """Runs an executable of one form on packed weights, for the nodes that have its `handle`.

    Each run adds a copy of its inputs to `calls`, if that is given.
    """

    def __init__(
        self, label: str, executable: Any, weights: np.ndarray, has_y: bool, has_states: bool,
        threads: int, api: int, calls: list[dict[str, np.ndarray]] | None = None,
    ) -> None:  # fmt: skip
        self.label, self.handle, self.threads = label, secrets.randbits(62), threads
        self._conf, self._weights, self._api = executable.conf, weights, api
        self._forms, self._calls = executable.convention.forms, calls
        record = KernelRecord(
            python=callbacks(api), handle=self.handle, owner=id(self), binding=executable.binding,
            weights=tensor_record(weights), threads=threads, most_bytes=memory.usable_bytes(),
            has_y=has_y, has_states=has_states, is_watched=calls is not None,
        )  # fmt: skip
        self._record = Linked(record)
        _KERNELS[self.handle] = self

    def attach(self, *_: int) -> int:
        """ONNX Runtime now holds a reference, until it destroys its kernel."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return self._record.address

    def explain(self, context: int, nbytes: int) -> int:
        """Raises for a run that the entry refused, or that got no scratchpad of this size."""
        conf, (x_shape, _) = self._conf, c_api.input_of(self._api, context, X) or ((), 0)
        _, sizes = find_form(self._forms, conf.slc, x_shape, name=INPUTS[X])
        if given := c_api.input_of(self._api, context, LENGTHS):
            shape, data = given
            if shape != (sizes.batch,):
                raise ValueError(
                    f"{INPUTS[LENGTHS]}: expected shape {(sizes.batch,)}, found {shape}"
                )
            lengths = np.frombuffer(ctypes.string_at(data, 4 * sizes.batch), np.int32)
            checked_lengths(lengths, sizes, INPUTS[LENGTHS])
        order = -1 if conf.desc.batch_first else 1  # as the model has them
        for index in range(STATES, len(INPUTS)):
            if given := c_api.input_of(self._api, context, index):
                wanted = (*(conf.n_dir, sizes.batch)[::order], conf.dic)
                if (found := given[0][:2][::order] + given[0][2:]) != wanted:
                    raise ValueError(f"{INPUTS[index]}: expected shape {wanted}, found {found}")
        raise MemoryError(f"X: needs {nbytes:,} bytes of scratch for the shape {x_shape}")

    def note_inputs(self, context: int, *_: int) -> int:
        inputs = {}
        for index, name in enumerate(INPUTS):
            if given := c_api.input_of(self._api, context, index):
                dtype = np.dtype(np.int32 if index == LENGTHS else self._conf.desc.dtype)
                data = ctypes.string_at(given[1], math.prod(given[0]) * dtype.itemsize)
                inputs[name] = np.frombuffer(data, dtype).reshape(given[0])
        assert self._calls is not None
        self._calls.append(inputs)
        return 0


class MatrixNodeKernel(NodeKernel):
    """For a node with a matrix state. `check` raises if the inputs' shapes are wrong."""

    def __init__(
        self, label: str, plans: Sequence[MatrixPass], heads: Sequence[int], scale: float,
        check: Callable[[list[Any]], object], threads: int, api: int,
    ) -> None:  # fmt: skip
        self.label, self.handle, self.threads = label, secrets.randbits(62), threads
        self._api, self._check, target = api, check, host_target()
        lanes = most_lanes(target, 4)
        code = [kernels.resolve(target, Symbol("matrix", "run", (plan, lanes))) for plan in plans]
        own = {"python": callbacks(api), "handle": self.handle, "owner": id(self)}
        record = MatrixKernelRecord(
            base=blank(KernelRecord, threads=threads, **own), by_head=code[0], by_element=code[1],
            lanes=lanes, queries=heads[0], keys=heads[1], heads=heads[2],
            scale=int(np.float64(scale or 0).view(np.int64)),
        )  # fmt: skip
        self._record = Linked(record, code)
        _KERNELS[self.handle] = self

    def explain(self, context: int, nbytes: int) -> int:
        given = (c_api.input_of(self._api, context, index) for index in range(6))
        self._check([each and each[0] for each in given])
        raise MemoryError(f"query: needs {nbytes:,} bytes of scratch")


def c_string(text: str) -> np.ndarray:
    return np.frombuffer(f"{text}\0".encode(), np.uint8)


def _dispatch(api: int, method: str, handle: int, context: int, size: int) -> int:
    if (kernel := _KERNELS.get(handle)) is None:
        message = "model: expected a node that an open session made, found one from elsewhere"
        return -c_api.new_status(api, c_api.INVALID_ARGUMENT, message)
    try:
        return getattr(kernel, method)(context, size)
    except Exception as error:
        code = c_api.INVALID_ARGUMENT if isinstance(error, ValueError) else c_api.FAIL
        return -c_api.new_status(api, code, f"{kernel.label}: {str(error) or type(error).__name__}")


@functools.cache
def callbacks(api: int) -> Any:
    """A linked `Callbacks`, which lasts as long as the process."""
    methods = "attach", "explain", "note_inputs"
    functions = {method: functools.partial(_dispatch, api, method) for method in methods}
    addresses = {name: id(function) for name, function in functions.items()}
    record = Linked(Callbacks(api=api, interrupted=c_string("interrupted"), **addresses))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((record, functions)))
    return record

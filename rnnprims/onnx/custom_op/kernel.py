"""The Python side of one node: it owns the weights, binds new shapes, and explains bad input."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnprims.conf.call import Call, describe_call
from rnnprims.cpu import engine, entry
from rnnprims.cpu.arguments import dtype_code
from rnnprims.cpu.threading.pool import Pool
from rnnprims.network.layers import Network
from rnnprims.onnx.custom_op import c_api
from rnnprims.onnx.custom_op.callbacks import Callbacks
from rnnprims.onnx.custom_op.compute import (
    INPUTS,
    KEPT_SHAPES,
    LENGTHS,
    STATES,
    BoundShape,
    CallerSlot,
    KernelRecord,
    X,
)
from rnnprims.runtime import arrays
from rnnprims.runtime.parallelism import Threads
from rnnprims.runtime.records import Linked, layout_of, zeros

# A model names its kernels by random handles, and so cannot pass off an address as one.
_KERNELS: weakref.WeakValueDictionary[int, NodeKernel] = weakref.WeakValueDictionary()
# Nodes that share their primitives share their slots: the list's head, and each by its address.
_SLOTS: weakref.WeakKeyDictionary[object, tuple[np.ndarray, dict[int, _SlotMemory]]] = (
    weakref.WeakKeyDictionary()
)


class _SlotMemory:
    """A `CallerSlot` that is claimed already. Once its table is full, the oldest shape goes."""

    def __init__(self, threads: int) -> None:
        rows: Any = np.zeros((KEPT_SHAPES, layout_of(BoundShape)[1] // 8), np.int64)
        self._rows, self._turns = rows, itertools.cycle(range(KEPT_SHAPES))
        self._kept: dict[int, Linked] = {}
        self.pool = zeros(Pool, threads)
        self.record = Linked(CallerSlot(busy=1, next=0, pool=self.pool, shapes=rows))

    def add(self, shape: BoundShape) -> int:
        row, linked = next(self._turns), Linked(shape)
        self._rows[row] = 0  # so that an interrupt leaves no row whose binding is gone
        self._kept[row] = linked
        ctypes.memmove(self._rows[row].ctypes.data, linked.address, self._rows[row].nbytes)
        return self._rows[row].ctypes.data


class NodeKernel:
    """Runs `network` for the nodes that have its `handle`. Making one compiles and packs.

    Each run adds a copy of its inputs to `calls`, if that is given.
    """

    def __init__(
        self,
        label: str,
        network: Network,
        has_y: bool,
        threads: int,
        api: int,
        calls: list[dict[str, np.ndarray]] | None = None,
    ) -> None:
        self._calls = calls
        self.label, self.handle = label, secrets.randbits(62)
        self._model, self._threads, self._api = network._model, Threads(threads), api
        first, self._slots = _SLOTS.setdefault(self._model._primitives, (np.zeros(1, np.int64), {}))
        desc = network.desc
        _, _, weights = self._model.inference(describe_call(desc, (1, 1, desc.input_size))[0])
        record = KernelRecord(
            slots=first.ctypes.data, python=callbacks(api), handle=self.handle, owner=id(self),
            execute=engine.executors()[entry.execute], weights=weights,
            weights_bytes=weights.nbytes, dtype=dtype_code(np.dtype(desc.dtype)),
            batch_first=desc.batch_first, directions=desc.num_directions,
            hidden_size=desc.hidden_size, n_states=len(desc.state_sizes), has_y=has_y,
            is_watched=calls is not None,
        )  # fmt: skip
        self._record = Linked(record)
        _KERNELS[self.handle] = self

    def attach(self, *_: int) -> int:
        """ONNX Runtime now holds a reference, until it destroys its kernel."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return self._record.address

    def add_slot(self, *_: int) -> int:
        slot = _SlotMemory(self._threads.limit)
        self._slots[slot.record.address] = slot
        return slot.record.address

    def bind(self, context: int, slot: int) -> int:
        """Adds the shape of this run's X to the slot, and returns its row."""
        call = self._call_of(context)
        primitive, request, _ = self._model.inference(call)
        cpu: Any = primitive._engine
        binding = cpu.binding(request._replace(threads=self._threads))
        (first, second, _), nbytes = call.x_shape, cpu.conf.scratchpad_bytes
        shape = BoundShape(first=first, second=second, binding=binding, scratchpad_bytes=nbytes)
        return self._slots[slot].add(shape)

    def explain(self, context: int, *_: int) -> int:
        """Raises for a run that the entry refused, or that got no scratchpad."""
        call = self._call_of(context)
        directions, batch, hidden = call.state_shapes[0]
        for index in range(LENGTHS, len(INPUTS)):
            if given := c_api.input_of(self._api, context, index):
                shape, data = given
                if index >= STATES and shape != (directions, batch, hidden):
                    order = -1 if self._model.desc.batch_first else 1  # as the model has them
                    wanted = (*(directions, batch)[::order], hidden)
                    found = shape[:2][::order] + shape[2:]
                    raise ValueError(f"{INPUTS[index]}: expected shape {wanted}, found {found}")
                if index == LENGTHS:
                    if shape != (batch,):
                        raise ValueError(f"sequence_lens: expected shape {(batch,)}, found {shape}")
                    lengths = np.frombuffer(ctypes.string_at(data, 4 * batch), np.int32)
                    arrays.integers("sequence_lens", lengths, 0, call.steps)
        raise MemoryError(f"X: found no memory for the scratchpad of shape {call.x_shape}")

    def note_inputs(self, context: int, *_: int) -> int:
        inputs = {}
        for index, name in enumerate(INPUTS):
            if given := c_api.input_of(self._api, context, index):
                dtype = np.dtype(np.int32 if index == LENGTHS else self._model.desc.dtype)
                data = ctypes.string_at(given[1], math.prod(given[0]) * dtype.itemsize)
                inputs[name] = np.frombuffer(data, dtype).reshape(given[0])
        assert self._calls is not None
        self._calls.append(inputs)
        return 0

    def _call_of(self, context: int) -> Call:
        desc, (shape, _) = self._model.desc, c_api.input_of(self._api, context, X) or ((), 0)
        if len(shape) != 3 or shape[2] != desc.input_size:
            axes = "N, T" if desc.batch_first else "T, N"
            raise ValueError(f"X: expected shape ({axes}, {desc.input_size}), found {shape}")
        return describe_call(desc, shape)[0]


def c_string(text: str) -> np.ndarray:
    return np.frombuffer(f"{text}\0".encode(), np.uint8)


def _dispatch(api: int, method: Callable[..., int], handle: int, context: int, slot: int) -> int:
    if (kernel := _KERNELS.get(handle)) is None:
        message = "model: expected a node that an open session made, found one from elsewhere"
        return -c_api.new_status(api, c_api.INVALID_ARGUMENT, message)
    try:
        return method(kernel, context, slot)
    except Exception as error:
        code = c_api.INVALID_ARGUMENT if isinstance(error, ValueError) else c_api.FAIL
        return -c_api.new_status(api, code, f"{kernel.label}: {str(error) or type(error).__name__}")


@functools.cache
def callbacks(api: int) -> Any:
    """A linked `Callbacks`, which lasts as long as the process."""
    names = "attach", "add_slot", "bind", "explain", "note_inputs"
    functions = {n: functools.partial(_dispatch, api, getattr(NodeKernel, n)) for n in names}
    addresses = {name: id(function) for name, function in functions.items()}
    record = Linked(Callbacks(api=api, interrupted=c_string("interrupted"), **addresses))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((record, functions)))
    return record

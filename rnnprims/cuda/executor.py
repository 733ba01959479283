"""Runs one conf on one device: finds the addresses of a call's arrays, and replays its launches."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.call import Call, call_of
from rnnprims.conf.checks import run_checked
from rnnprims.conf.layout import Shapes, WeightsLayout, axes_of
from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import OFFSET, SEED, STAMP, UNWANTED, Arguments, signature_of
from rnnprims.cuda.backends import backend_of
from rnnprims.cuda.backward import Passes, record_backward
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.conf import CudaConf
from rnnprims.cuda.grid import record_forward
from rnnprims.cuda.pack import packing, unpacker
from rnnprims.cuda.runtime.access import DeviceAccess
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.cuda.runtime.recording import Recording
from rnnprims.engine import Entry, Request
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import remember

# A stamp tells which forward call last filled a workspace. Reading it from device memory would wait
# for the stream, so the host keeps it, by the id of the workspace object.
_stamps: dict[int, int] = {}


def _words(
    access: DeviceAccess, shapes: Shapes, arrays: Sequence[Array], reads: bool, writes: bool
) -> list[int]:
    """The address and strides of each plain array."""
    words: list[int] = []
    for (name, shape), array in zip(
        (pair for cell in shapes for pair in cell), arrays, strict=True
    ):
        address, strides = access.strided(array, reads, writes)
        words += address, *((*strides, 0)[axis] for axis in axes_of(name, len(shape)))
    return words


def pack(
    layout: WeightsLayout, weights: Sequence[Mapping[str, Array]], device: Device | None, room: int
) -> Buffer:
    """Packs device arrays on their own device and stream. NumPy arrays are packed on `device`, or
    on the current one."""
    arrays = [
        cell[name] for cell, named in zip(weights, layout.shapes, strict=True) for name, _ in named
    ]
    backend = backend_of(arrays[0])
    with backend.access(device or backend.device) as access:
        packed = access.lasting(max(layout.size, room))
        recording, _ = packing(access.device, layout)
        words = _words(access, layout.shapes, arrays, True, False)
        recording.replay((packed.address, *words), access.stream)
    return packed


def _row_table(call: Call, lengths: np.ndarray | None) -> np.ndarray | None:
    """The rows from the longest to the shortest, their lengths in that order, and for packed input
    each step's first row. None if all rows are `steps` long."""
    if lengths is None or not (call.packed or (lengths < call.steps).any()):
        return None
    order = np.argsort(-lengths[: call.batch], kind="stable")
    return np.concatenate([order, lengths[order], lengths[call.batch :]])


class Executor:
    def __init__(self, conf: CudaConf, device: Device) -> None:
        self.conf: Any = conf
        self._device = device
        self._scratch_bytes, self._table = conf.scratchpad_bytes, conf.regions["row_index"].offset
        self._recordings: dict[tuple[object, ...], Recording] = {}
        layout, stride = conf.weights_layout, conf.regions["diff_weights"].stride(0)
        layers = [range(i, i + conf.n_dir) for i in range(0, len(layout.cells), conf.n_dir)]
        self._unpackers = [unpacker(device, layout, c, stride) for c in layers if not conf.is_fwd]
        # Recording a call loads every kernel that any call can need.
        call = call_of(conf.desc, (1, 1, conf.slc), 1, (1,))
        with device:
            if conf.is_fwd:
                record_forward(conf, device, call, False, True)
            else:
                record_backward(conf, device, call, False, Passes(*[True] * 5), self._unpackers)

    def bind(self, request: Request) -> Entry:
        """The arrays are other libraries' objects and each launch is Python's, so Python checks."""
        call, signature = request.call, signature_of(self.conf, request.call)
        if call.has_timetable:
            raise ValueError("engine: expected cpu for resets and mask")
        run = self._forward if self.conf.is_fwd else self._backward

        def entry(*values: Any) -> tuple[Any, ...]:
            def launch(*checked: Any) -> None:
                arguments = Arguments(*(None if v is UNWANTED else v for v in checked))
                with backend.access(self._device) as access:
                    run(request, arguments, access)

            given = Arguments(*values)
            backend = backend_of(given.x)
            return run_checked(launch, given, signature, call, backend, request.converts)

        return entry

    def _recording(self, record: Callable[..., Recording], *options: object) -> Recording:
        """`options` are the call, whether it is ragged, and the passes."""
        return self._recordings.get(options[:3]) or remember(
            self._recordings, options[:3], record(self.conf, self._device, *options)
        )

    def _begin(self, access: DeviceAccess, call: Call, arguments: Arguments) -> tuple[int, bool]:
        """Returns the scratchpad's address, and starts to upload the call's table of rows to it, if
        the call is ragged."""
        if arguments.weights.device is not self._device:
            raise ValueError(
                f"packed: expected weights on cuda:{self._device.ordinal}, "
                f"found them on cuda:{arguments.weights.device.ordinal}"
            )
        scratch = access.read(arguments.scratchpad) or access.temporary(self._scratch_bytes)
        scratch += -scratch % PAGE
        if (table := _row_table(call, arguments.lengths)) is not None:
            self._device.upload(scratch + self._table, table, access.stream)
        return scratch, table is not None

    def _states(self, address_of: Callable[[Array], int], state: Any) -> list[int]:
        if state is None:
            return [0] * self.conf.n_states
        return list(map(address_of, state if self.conf.n_states > 1 else [state]))

    def _forward(self, request: Request, arguments: Arguments, access: DeviceAccess) -> None:
        read, write = access.read, access.write
        receipt, workspace = arguments.receipt, arguments.workspace
        (scratch, ragged), kept = self._begin(access, request.call, arguments), read(workspace)
        if workspace is not None:
            if id(workspace) not in _stamps:
                weakref.finalize(workspace, _stamps.pop, id(workspace), None)
            _stamps[id(workspace)], receipt[OFFSET] = receipt[STAMP], -kept % PAGE
        values = (
            arguments.weights.address, scratch, kept + -kept % PAGE, kept and receipt[SEED],
            read(arguments.x), write(arguments.y), read(arguments.attention),
            *self._states(read, arguments.state), *self._states(write, arguments.state_out),
        )  # fmt: skip
        recording = self._recording(record_forward, request.call, ragged, arguments.y is not None)
        recording.replay(values, access.stream)

    def _backward(self, request: Request, arguments: Arguments, access: DeviceAccess) -> None:
        read, write, receipt = access.read, access.write, arguments.receipt.tolist()
        kept, stamp = read(arguments.workspace) + receipt[OFFSET], receipt[STAMP]
        if _stamps.get(id(arguments.workspace), stamp) != stamp or kept % VECTOR:
            raise ValueError(
                "result: expected the workspace that its forward call filled, found another call's"
            )
        scratch, ragged = self._begin(access, request.call, arguments)
        gradients, shapes = arguments.diff_weights, self.conf.weights_layout.shapes
        passes = Passes(
            arguments.y is not None, arguments.dx is not None, bool(gradients),
            request.accumulates, arguments.diff_gates is not None,
        )  # fmt: skip
        values = (
            arguments.weights.address, scratch, kept, receipt[SEED], read(arguments.x),
            read(arguments.y), write(arguments.dx), write(arguments.attention),
            read(arguments.diff_gates),
            *self._states(read, arguments.state), *self._states(write, arguments.state_out),
            *(_words(access, shapes, gradients, request.accumulates, True) if gradients else ()),
        )  # fmt: skip
        recording = self._recording(record_backward, request.call, ragged, passes, self._unpackers)
        recording.replay(values, access.stream)

"""Runs one conf on one device: finds the addresses of a call's arrays, and replays its launches."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence

from rnnprims.conf.call import Call, padded_call
from rnnprims.conf.layout import Shapes, WeightsLayout, axes_strides
from rnnprims.conf.rnn import PAGE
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
from rnnprims.engine import DataGradients, States, Trace
from rnnprims.runtime.backend import Array

__all__: list[str] = []

Plain = Sequence[Mapping[str, Array]]

_KEPT_RECORDINGS = 256

# A stamp tells which forward call last filled a workspace. Reading it from device memory would wait
# for the stream, so the host keeps it, by the id of the workspace object.
_stamps: dict[int, int] = {}
_next_stamp = itertools.count(1)


def _stamp(workspace: Array) -> int:
    if id(workspace) not in _stamps:
        weakref.finalize(workspace, _stamps.pop, id(workspace), None)
    stamp = _stamps[id(workspace)] = next(_next_stamp)
    return stamp


def _words(
    access: DeviceAccess, shapes: Shapes, weights: Plain, reads: bool, writes: bool
) -> list[int]:
    words: list[int] = []
    for cell, named in zip(weights, shapes, strict=True):
        for name, _ in named:
            address, strides = access.strided(cell[name], reads, writes)
            words += address, *axes_strides(name, strides)
    return words


def pack(layout: WeightsLayout, weights: Plain, device: Device | None = None) -> Buffer:
    """Packs device arrays on their own device and stream. NumPy arrays are packed on `device`, or
    on the current one."""
    backend = backend_of(next(iter(weights[0].values())))
    with backend.access(device or backend.device) as access:
        packed = access.lasting(layout.size)
        recording, _ = packing(access.device, layout)
        words = _words(access, layout.shapes, weights, True, False)
        recording.replay((packed.address, *words), access.stream)
    return packed


class Executor:
    def __init__(self, conf: CudaConf, device: Device) -> None:
        self._conf, self._device = conf, device
        self._scratch_bytes, self._table = conf.scratchpad_bytes, conf.regions["row_index"].offset
        self._recordings: dict[tuple[object, ...], Recording] = {}
        self._no_states = (None,) * conf.n_states
        layout, n_dir, stride = (
            conf.weights_layout,
            conf.n_dir,
            conf.regions["diff_weights"].stride(0),
        )
        layers = [range(first, first + n_dir) for first in range(0, len(layout.cells), n_dir)]
        self._unpackers = [unpacker(device, layout, c, stride) for c in layers if not conf.is_fwd]
        # Recording a call loads every kernel that any call can need.
        call = padded_call(conf.desc, (1, 1, conf.slc))
        with device:
            if conf.is_fwd:
                record_forward(conf, device, call, True)
            else:
                record_backward(conf, device, call, Passes(*[True] * 5), self._unpackers)

    def _recording(
        self, record: Callable[..., Recording], call: Call, *options: object
    ) -> Recording:
        key = (call.x_shape, call.steps, call.batch, call.packed, call.rows is None, options[0])
        recording = self._recordings.get(key)
        if recording is None:
            if len(self._recordings) >= _KEPT_RECORDINGS:
                self._recordings.clear()
            recording = self._recordings[key] = record(self._conf, self._device, call, *options)
        return recording

    def _begin(self, access: DeviceAccess, call: Call, weights: Buffer, scratchpad: Array) -> int:
        """Returns the scratchpad's address, and starts to upload the call's table of rows to it."""
        if weights.device is not self._device:
            raise ValueError(
                f"packed: expected weights on cuda:{self._device.ordinal}, "
                f"found them on cuda:{weights.device.ordinal}"
            )
        scratch = access.read(scratchpad) or access.temporary(self._scratch_bytes)
        scratch += -scratch % PAGE
        if call.rows is not None:
            self._device.upload(scratch + self._table, call.rows, access.stream)
        return scratch

    def forward(
        self,
        call: Call,
        weights: Buffer,
        x: Array,
        state: States | None,
        attention: Array | None,
        y: Array | None,
        state_out: States,
        scratchpad: Array | None,
        workspace: Array | None,
        seed: int,
    ) -> Trace | None:
        with backend_of(x).access(self._device) as access:
            read, write = access.read, access.write
            scratch, kept = self._begin(access, call, weights, scratchpad), read(workspace)
            start = -kept % PAGE
            values = (
                weights.address, scratch, kept + start, seed, read(x), write(y), read(attention),
                *map(read, state or self._no_states), *map(write, state_out),
            )  # fmt: skip
            self._recording(record_forward, call, y is not None).replay(values, access.stream)
        return None if workspace is None else Trace(workspace, seed, (_stamp(workspace), start))

    def backward(
        self,
        call: Call,
        weights: Buffer,
        x: Array,
        trace: Trace,
        data: DataGradients | None,
        gates: Array | None,
        gradients: Plain | None,
        accumulate: bool,
        scratchpad: Array | None,
    ) -> None:
        dy, dstate, dx, dstate_out, dattention = data or (None,) * 5
        passes = Passes(bool(data), dx is not None, bool(gradients), accumulate, gates is not None)
        with backend_of(x).access(self._device) as access:
            read, write, (stamp, start) = access.read, access.write, trace.note
            kept = read(trace.workspace) + start
            if _stamps.get(id(trace.workspace), stamp) != stamp or kept % VECTOR:
                raise ValueError(
                    "result: expected the workspace that its forward call filled, found another "
                    "call's"
                )
            scratch, shapes = (
                self._begin(access, call, weights, scratchpad),
                self._conf.weights_layout.shapes,
            )
            values = (
                weights.address, scratch, kept, trace.seed, read(x),
                read(dy), write(dx), write(dattention), read(gates),
                *map(read, dstate or self._no_states), *map(write, dstate_out or self._no_states),
                *(_words(access, shapes, gradients, accumulate, True) if gradients else ()),
            )  # fmt: skip
            recording = self._recording(record_backward, call, passes, self._unpackers)
            recording.replay(values, access.stream)

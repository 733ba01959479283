"""Runs one conf on one device: finds the addresses of a call's arrays, and replays its launches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.call import Call, call_of
from rnnprims.conf.checks import Checks
from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import OFFSET, SEED, STAMP, UNWANTED, Arguments, signature_of
from rnnprims.cuda.backends import backend_of
from rnnprims.cuda.backward import Passes, record_backward
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.conf import CudaConf
from rnnprims.cuda.forward import record_forward
from rnnprims.cuda.grid import draws_masks
from rnnprims.cuda.kernels.rowwise import Seed
from rnnprims.cuda.pack import plain_words, unpacker
from rnnprims.cuda.row_table import row_table
from rnnprims.cuda.runtime import capture, stamps
from rnnprims.cuda.runtime.access import DeviceAccess
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.recording import Recording
from rnnprims.engine import Entry, Request
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import remember

_NO_SEED = Seed()


class Executor:
    def __init__(self, conf: CudaConf, device: Device) -> None:
        self.conf: Any = conf
        self._device = device
        self._scratch_bytes, self._table = conf.scratchpad_bytes, conf.regions["row_index"].offset
        self._recordings: dict[tuple[object, ...], Recording] = {}
        layout, stride = conf.weights_layout, conf.regions["diff_weights"].stride(0)
        layers = [range(i, i + conf.n_dir) for i in range(0, len(layout.cells), conf.n_dir)]
        self._unpackers = [
            unpacker(device, layout, conf.plain_dtype, c, stride) for c in layers if not conf.is_fwd
        ]
        self._counter = capture.replay_counter(device) if draws_masks(conf) else None
        # Recording a call loads every kernel that any call can need.
        call = call_of(conf.desc, (1, 1, conf.slc), 1, (1,))
        with device:
            if conf.is_fwd:
                record_forward(conf, device, call, False, True)
            else:
                record_backward(conf, device, call, False, Passes(*[True] * 6), self._unpackers)

    def bind(self, request: Request) -> Entry:
        """Unlike the CPU's entry, this one is Python, since the arrays are other libraries'."""
        signature = signature_of(self.conf, request.call, self.conf.data_dtype)
        checks = Checks(signature, request.call, request.converts)
        run = self._forward if self.conf.is_fwd else self._backward

        def entry(*values: Any) -> tuple[Any, ...]:
            def launch(*checked: Any) -> None:
                arguments = Arguments._make([None if v is UNWANTED else v for v in checked])
                with backend.access(self._device) as access:
                    run(request, arguments, access)

            given = Arguments(*values)
            backend = backend_of(given.x)
            return checks.run(launch, given, backend)

        return entry

    def launch_forward(
        self, call: Call, lengths: np.ndarray | None, stream: int, wants_y: bool, *values: int
    ) -> None:
        """For a call that has been checked, on the current device. `values` are the variables of
        `record_forward`."""
        self._launch(record_forward, call, lengths, wants_y, stream, values)

    def launch_backward(
        self, call: Call, lengths: np.ndarray | None, stream: int, passes: Passes, *values: int
    ) -> None:
        """The same for `record_backward`."""
        self._launch(record_backward, call, lengths, passes, stream, values, self._unpackers)

    def _launch(
        self,
        record: Callable[..., Recording],
        call: Call,
        lengths: np.ndarray | None,
        wanted: bool | Passes,
        stream: int,
        values: Sequence[int],
        *others: object,
    ) -> None:
        """Replays `record(conf, device, call, ragged, wanted, *others)`, which it records once."""
        scratch = values[1]
        table = None if lengths is None else row_table(call, lengths)
        if table is not None:
            capture.send(self._device, scratch + self._table, table, stream)
        key = call, table is not None, wanted
        recording = self._recordings.get(key) or remember(
            self._recordings, key, record(self.conf, self._device, *key, *others)
        )
        recording.replay(values, stream)

    def _buffers(self, access: DeviceAccess, arguments: Arguments) -> tuple[int, int]:
        """The addresses of the weights and of the scratchpad."""
        if arguments.weights.device is not self._device:
            raise ValueError(
                f"packed: expected weights on cuda:{self._device.ordinal}, "
                f"found them on cuda:{arguments.weights.device.ordinal}"
            )
        scratch = access.read(arguments.scratchpad) or access.temporary(self._scratch_bytes)
        return arguments.weights.address, scratch + -scratch % PAGE

    def _states(self, address_of: Callable[[Array], int], state: Any) -> list[int]:
        if state is None:
            return [0] * self.conf.n_states
        return list(map(address_of, state if self.conf.n_states > 1 else [state]))

    def _forward(self, request: Request, arguments: Arguments, access: DeviceAccess) -> None:
        read, write, seed = access.read, access.write, _NO_SEED
        receipt, workspace = arguments.receipt, arguments.workspace
        buffers, kept = self._buffers(access, arguments), read(workspace)
        if workspace is not None:
            stamps.note(workspace, kept, self.conf.workspace_bytes, receipt[STAMP])
            receipt[OFFSET] = -kept % PAGE
            seed, is_drawn = Seed(receipt[SEED]), receipt[SEED] == receipt[STAMP]
            if self._counter and is_drawn and self._device.is_capturing(access.stream):
                seed = Seed(seed.value, self._counter.address, 1)
        self.launch_forward(
            request.call, arguments.lengths, access.stream, arguments.y is not None, *buffers,
            kept + -kept % PAGE, read(arguments.x), *seed, write(arguments.y),
            read(arguments.attention),
            *self._states(read, arguments.state), *self._states(write, arguments.state_out),
            *(arguments.weights.words if self.conf.kernels.cell.in_place else ()),
        )  # fmt: skip

    def _backward(self, request: Request, arguments: Arguments, access: DeviceAccess) -> None:
        read, write, receipt = access.read, access.write, arguments.receipt.tolist()
        kept, stamp = read(arguments.workspace) + receipt[OFFSET], receipt[STAMP]
        if not stamps.is_intact(arguments.workspace, stamp) or kept % VECTOR:
            raise ValueError(
                "result: expected the workspace that its forward call filled, found another call's"
            )
        gradients, shapes = arguments.diff_weights, self.conf.weights_layout.shapes
        passes = Passes(
            arguments.y is not None, arguments.dx is not None, arguments.state_out is not None,
            bool(gradients), request.accumulates, arguments.diff_gates is not None,
        )  # fmt: skip
        words = (
            plain_words(access, shapes, gradients, request.accumulates, True) if gradients else []
        )
        self.launch_backward(
            request.call, arguments.lengths, access.stream, passes,
            *self._buffers(access, arguments), kept, read(arguments.x), read(arguments.y),
            write(arguments.dx), write(arguments.attention), read(arguments.diff_gates),
            *self._states(read, arguments.state), *self._states(write, arguments.state_out),
            *words,
        )  # fmt: skip

"""Calls of one size for a framework that checks and allocates its own arrays, and gives addresses.

Its `inputs` are x, the parameters, and then the initial states and the attention if it has those.
Parameters are dense and in PyTorch's order of axes. A forward call reads them in place if its conf
can. Otherwise, each call packs them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.layout import MATRICES, WeightsLayout, dtype_of, round_up
from rnnprims.conf.target import LINE
from rnnprims.cuda.backends import c_strides, matrix_strides
from rnnprims.cuda.backward import Passes
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.executor import Executor
from rnnprims.cuda.kernels.plain import BiasPair
from rnnprims.cuda.pack import array_words, packing
from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.weights.plain import Holder


class DirectCall:
    """`holders` say where among the inputs each plain weight is. Without any, the weights are
    packed already, in `frozen`. A call needs `room` bytes of its own on its stream."""

    ALIGNMENT = VECTOR

    def __init__(
        self, executor: Executor, device: Device, call: Call, holders: Sequence[Holder],
        first_state: int, stateful: bool, frozen: Buffer | None,
    ) -> None:  # fmt: skip
        conf, self._executor, self._device, self._call = executor.conf, executor, device, call
        self._frozen, self.room = frozen, round_up(conf.scratchpad_size, LINE)
        self._no_states = [] if stateful else [0] * conf.n_states
        self._states = slice(first_state, first_state + conf.n_states * stateful)
        self._first_state, self._packed_at = first_state, self.room
        self._in_place, layout = conf.kernels.cell.in_place, conf.weights_layout
        # The positions of the inputs that must start on a multiple of `ALIGNMENT`.
        self.aligned: list[int] = []
        itemsize = dtype_of(conf.plain_dtype or layout.dtype).itemsize
        if holders:
            self._constants, self._pick = _word_picker(layout, itemsize, holders, first_state)
        if self._in_place:
            names = (name for cell in layout.shapes for name, _ in cell)
            pairs = zip(names, holders, strict=True)
            # The layer GEMM's matrix needs no alignment.
            copied = [name for name in MATRICES if name != "layer"]
            self.aligned = [h for n, h in pairs if n in copied and isinstance(h, int)]
        elif holders:
            layout = layout.for_one_pass(not conf.is_fwd)
            with device:
                self._packing, _ = packing(device, layout, conf.plain_dtype)
            self._start, self.room = layout.start, self.room + layout.size - layout.start

    def forward(
        self, stream: int, lengths: np.ndarray | None, room: int, inputs: list[int], y: int,
        final: Sequence[int], workspace: int, seed: int,
    ) -> None:  # fmt: skip
        """`seed` is the address of the dropout seed. It, y and the workspace may be 0 for none."""
        attention = inputs[-1] if len(inputs) > self._states.stop else 0
        with self._device:
            self._executor.launch_forward(
                self._call, lengths, stream, y != 0, self._weights(stream, room, inputs), room,
                workspace, inputs[0], 0, seed, 0, y, attention,
                *(self._no_states or inputs[self._states]), *final,
                *(self._words(inputs) if self._in_place else ()),
            )  # fmt: skip

    def backward(
        self, stream: int, lengths: np.ndarray | None, room: int, inputs: list[int], workspace: int,
        incoming: Sequence[int], gradients: list[int],
    ) -> None:  # fmt: skip
        """`incoming` are the gradients of y and of each final state, where 0 stands for zeros.
        `gradients` are those of the inputs. That of x may be 0, and so may all parameters' or all
        states'."""
        if workspace % VECTOR:
            raise ValueError(
                "saved: expected the workspace of the forward call, found it misaligned"
            )
        dx, wants_weights = gradients[0], gradients[1] != 0
        dstate = self._no_states or gradients[self._states]
        attention = gradients[-1] if len(gradients) > self._states.stop else 0
        passes = Passes(True, dx != 0, dstate[0] != 0, wants_weights, False, False)
        with self._device:
            self._executor.launch_backward(
                self._call, lengths, stream, passes, self._weights(stream, room, inputs), room,
                workspace, inputs[0], incoming[0], dx, attention, 0, *incoming[1:], *dstate,
                *(self._words(gradients) if wants_weights else ()),
            )  # fmt: skip

    def _words(self, addresses: list[int]) -> tuple[int, ...]:
        return self._pick(addresses[: self._first_state] + self._constants)

    def _weights(self, stream: int, room: int, inputs: list[int]) -> int:
        if self._frozen:
            return self._frozen.address
        if self._in_place:
            return 0
        self._packing.replay((room + self._packed_at, *self._words(inputs)), stream)
        return room + self._packed_at - self._start


def _word_picker(
    layout: WeightsLayout, itemsize: int, holders: Sequence[Holder], count: int
) -> tuple[list[int], Callable[[list[int]], Any]]:
    """Constants, and what picks a `BiasPair` and each plain weight's words from `count` addresses
    followed by those constants."""
    constants, indices, pair = [0], list[int](), BiasPair()

    def place(*values: int) -> range:
        constants.extend(values)
        return range(count + len(constants) - len(values), count + len(constants))

    named = (entry for cell in layout.shapes for entry in cell)
    for (name, shape), holder in zip(named, holders, strict=True):
        strides = (matrix_strides if name in MATRICES else c_strides)(shape, itemsize)
        if isinstance(holder, int):
            position, twin = holder, count
        else:
            (position, *_, size), (twin, *_, summed) = holder[:2]
            pair = BiasPair(size // shape[-1], summed // shape[-1])
        indices += position, *place(*array_words(name, 0, strides)[1:-1]), twin
    indices[:0] = place(*pair)
    return constants, operator.itemgetter(*indices)

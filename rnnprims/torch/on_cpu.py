"""The operation on the CPU engine. Compiled code checks the tensors and packs the weights, so
Python looks at them only after a refusal."""

import itertools
import math
from collections.abc import Callable, Sequence
from itertools import repeat, starmap
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, from_numpy, get_num_threads

from rnnprims.conf.call import Call
from rnnprims.conf.layout import round_up
from rnnprims.conf.regions import has_backward_aliases
from rnnprims.conf.signature import Arguments
from rnnprims.conf.target import LINE
from rnnprims.cpu.engine import refuse_workspace
from rnnprims.cpu.tensor_call import Framework, bind_tensors
from rnnprims.engine import Request
from rnnprims.primitive.base import Primitive
from rnnprims.runtime import memory, parallelism
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.lazy import remember
from rnnprims.torch.operation import Operation, Rows, new_receipt, zeroed_workspace

_TORCH = Framework(Tensor, Tensor.is_neg, Tensor.storage_offset)


class _BoundForward(NamedTuple):
    # Takes the inputs, the outputs, the frozen weights, the lengths, the workspace and the receipt.
    run: Callable[..., int]
    outputs: list[Shape]
    frozen: list[Array]  # the packed weights, or nothing
    workspace_bytes: int


class _BoundBackward(NamedTuple):
    # Takes x, the parameters, the saved tensors, the incoming gradients, those that it computes,
    # the buffer if there is one, and the lengths.
    run: Callable[..., int]
    incoming: list[Shape]
    gradients: list[tuple[int, Shape, int | None]]  # input's index, shape, offset in the buffer
    buffer_bytes: int  # of the buffer for the packed weights and then their gradients, or 0


class CpuOperation(Operation):
    """It passes on only the arguments that a call has. PyTorch allocates the results, so that they
    can be resized like any of its own."""

    def forward(
        self, inputs: Sequence[Tensor], rows: Rows, save: bool, repeatable: bool = False
    ) -> list[Tensor]:
        x, (lengths, batch_sizes, seed), call = inputs[0], rows, None
        if lengths is not None or batch_sizes is not None:
            call, ragged = self._describe(x, rows)
        training = save or seed is not None
        extent = _with_most_rows(call) if call else x.shape
        key = extent, training, get_num_threads(), parallelism.current
        run, shapes, others, size = self._bindings.get(key) or remember(
            self._bindings, key, self._bind_forward(x, rows, training)
        )
        if call:
            others, shapes = [*others, ragged], self._output_shapes(call)
        if training:
            workspace = zeroed_workspace(size, x) if repeatable else np.empty(size, np.uint8)
            others = [*others, workspace, new_receipt(seed)]
        outputs = [*starmap(x.new_empty, shapes)]
        if run(*inputs, *outputs, *others):
            inputs = self._dense_inputs(self._describe(x, rows)[0], inputs)
            outputs = [*starmap(inputs[0].new_empty, shapes)]
            if run(*inputs, *outputs, *others):
                raise RuntimeError("input: expected tensors whose memory can be read")
        if save:
            kept = from_numpy(workspace) if isinstance(workspace, np.ndarray) else workspace
            outputs += kept, from_numpy(others[-1])
        return outputs

    def backward(
        self, inputs: Sequence[Tensor], rows: Rows, saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None], wanted: Sequence[bool], last_use: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        x, real, n_read, call = inputs[0], self._real, self._first_state, None
        if rows[0] is not None or rows[1] is not None:
            call, ragged = self._describe(x, rows)
        slopes: list[Any] = [None, *incoming] if self._one_step else [*incoming]
        has_dstate = any(map(is_not, slopes[1:], repeat(None)))
        variant = has_dstate, tuple(wanted), last_use
        extent = _with_most_rows(call) if call else x.shape
        key = extent, variant, get_num_threads(), parallelism.current
        run, shapes, places, size = self._bindings.get(key) or remember(
            self._bindings, key, self._bind_backward(x, rows, *variant)
        )
        if call:  # a packed call has its own number of rows
            shapes = [call.y_shape, *shapes[1:]]
            places = [(i, shape if i else call.x_shape, offset) for i, shape, offset in places]
        slopes = [np.zeros(s, real) if g is None else g for g, s in zip(slopes, shapes)]  # noqa: B905
        buffer: Any = memory.aligned_empty(size) if size else None
        new_empty = (x if x.dtype is self.dtype else x.new_empty(0, dtype=self.dtype)).new_empty
        gradients: list[Any] = [None] * len(inputs)
        others: list[Any] = []
        for index, shape, offset in places:
            if offset is None:
                others.append(gradient := new_empty(*shape))
            else:
                others.append(array := np.ndarray(shape, real, buffer, offset))
                gradient = from_numpy(array)
            if wanted[index]:
                gradients[index] = gradient
        if size:
            others.append(buffer)
        if call:
            others.append(ragged)
        if run(*inputs[:n_read], *saved, *slopes, *others):
            slopes = [self._dense(g) if isinstance(g, Tensor) else g for g in slopes]
            saved = [tensor.contiguous() for tensor in saved]
            dense = self._dense_inputs(self._describe(x, rows)[0], inputs)
            if run(*dense[:n_read], *saved, *slopes, *others):
                refuse_workspace()
        if self._takes_attention and wanted[-1]:
            gradients[-1] = gradients[-1].view(inputs[-1].shape)
        return gradients

    def _bind_forward(self, x: Tensor, rows: Rows, training: bool) -> _BoundForward:
        call, lengths = self._describe(x, rows)
        call = _with_most_rows(call)
        primitive, packed = self._forward_primitive(call, training)
        inputs, outputs = self._input_shapes(call), self._output_shapes(call)
        final = len(inputs) + len(outputs) - self._n_states
        after = itertools.count(len(inputs) + len(outputs))
        positions = Arguments(
            x=0,
            state=tuple(range(self._first_state, self._attention)) or None,
            attention=self._attention if self._takes_attention else None,
            y=None if self._one_step else len(inputs),
            state_out=tuple(range(final, final + self._n_states)),
            weights=next(after) if self._frozen else None,
            lengths=None if lengths is None else next(after),
            workspace=next(after) if training else None,
            receipt=next(after) if training else None,
        )
        run = self._bind(primitive, call, positions, dict(enumerate([*inputs, *outputs])))
        frozen = [packed] if self._frozen else []
        return _BoundForward(run, outputs, frozen, primitive.pd.conf.workspace_bytes)

    def _bind_backward(
        self, x: Tensor, rows: Rows, has_dstate: bool, wanted: Sequence[bool], last_use: bool
    ) -> _BoundBackward:
        """If the workspace may be overwritten, the weights are packed into a buffer in which their
        gradients then lie side by side: see `has_backward_aliases`. Weights that are read in place
        need no such room, and the allocator recycles separate gradients sooner than one buffer."""
        call, lengths = self._describe(x, rows)
        call = _with_most_rows(call)
        primitive, inputs = self._primitives.get("backward", call), self._input_shapes(call)
        conf, shapes = primitive.pd.conf, dict(enumerate(inputs[: self._first_state]))
        after, states = itertools.count(len(shapes)), slice(self._first_state, self._attention)

        def take(shape: Shape) -> int:
            shapes[position := next(after)] = shape
            return position

        workspace, receipt = next(after), next(after)
        incoming = [call.y_shape, *self._output_shapes(call)[-self._n_states :] * has_dstate]
        dy, *dstate = map(take, incoming)
        positions: list[Any] = [None] * len(inputs)  # of the gradients
        overwrites, layout = last_use and has_backward_aliases(conf), conf.weights_layout
        gradients, size, has_buffer = [], 0, overwrites and not layout.is_in_place
        # The kernels give all gradients of a group, or none: x, parameters, states, attention.
        for group in (slice(1), slice(1, states.start), states, slice(states.stop, None)):
            for index in range(len(inputs))[group] if any(wanted[group]) else ():
                in_buffer, shape = has_buffer and 0 < index < states.start, inputs[index]
                gradients.append((index, shape, size if in_buffer else None))
                positions[index] = take(shape)
                size += in_buffer * round_up(math.prod(shape) * self.dtype.itemsize, LINE)
        arguments = Arguments(
            x=0, y=dy, state=tuple(dstate) or None, workspace=workspace, receipt=receipt,
            dx=positions[0], state_out=tuple(positions[states]) if any(wanted[states]) else None,
            attention=positions[-1] if self._takes_attention else None,
            diff_gates=workspace if overwrites else None,
            diff_weights=self.blueprint.holders(positions[1]) if positions[1] else None,
            weights=next(after) if size else None,
            lengths=None if lengths is None else next(after),
        )  # fmt: skip
        size = size and max(size, layout.size - layout.start)
        run = self._bind(primitive, call, arguments, shapes)
        return _BoundBackward(run, incoming, gradients, size)

    def _bind(
        self, primitive: Primitive, call: Call, positions: Arguments, shapes: dict[int, Shape]
    ) -> Callable[..., int]:
        request = Request(call, parallelism.borrow_openmp(get_num_threads()))
        weights = () if self._frozen else self.blueprint.holders(1)
        engine: Any = primitive._engine
        run = bind_tensors(engine, request, _TORCH, positions, weights, shapes)
        return primitive._logged(run, call) if primitive._verbose else run


def _with_most_rows(call: Call) -> Call:
    """A packed call is bound for T * N rows, since nearly every batch has another number."""
    if not call.packed:
        return call
    rows = call.steps * call.batch
    return call._replace(x_shape=(rows, call.x_shape[1]), y_shape=(rows, call.y_shape[1]))

"""Forward and backward on tensors, through the primitives. Autograd is not known here."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnprims.conf.call import Call, checked_lengths, describe_call, join_state
from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import GROUPS, SEED, STAMP, UNWANTED
from rnnprims.engine import Entry, Request
from rnnprims.network.model import Primitives
from rnnprims.primitive.forward import Forward, ForwardCall
from rnnprims.runtime import parallelism
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.lazy import lazy, remember
from rnnprims.torch import blueprint, tensors
from rnnprims.torch.tensors import ARITHMETIC

Settings = tuple[str, bool, float, bool]  # the first four arguments of an `Operation`
Sizes = tuple[Call, np.ndarray | None]  # a call, and its lengths


class Saved(NamedTuple):
    """What backward needs of a forward call, besides its inputs.

    All of it is in tensors, because checkpointing replaces them with those of another call.
    """

    workspace: Tensor
    receipt: Tensor  # on the host


class Operation:
    """One network in one precision on one device. It holds no weights, so modules share it.

    Its `inputs` are one list: x, the parameters, the initial states if it is `stateful`, and the
    attention if there is any. Its `outputs` are y, unless it is a cell, and the final states.
    """

    def __init__(
        self,
        network: str,
        batch_first: bool,
        dropout: float,
        stateful: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.settings = network, batch_first, dropout, stateful
        self.blueprint = blueprint.find(network)
        self.dtype, self.device = ARITHMETIC[dtype], device
        self.desc = dataclasses.replace(
            self.blueprint.desc,
            batch_first=batch_first,
            dropout=dropout,
            dtype=str(self.dtype).removeprefix("torch."),
        )
        self._one_step = self.blueprint.one_step
        self._n_states = len(self.desc.state_sizes)
        self._first_state = 1 + len(self.blueprint.names)
        self._attention = self._first_state + stateful * self._n_states
        self._on_host = device.type == "cpu"
        self._concatenate: Any = np.concatenate if self._on_host else torch.cat
        self._view: Any = tensors.host_array if self._on_host else tensors.device_array
        self._tensor: Any = torch.from_numpy if self._on_host else self._on_device
        self._device: Any = functools.partial(torch.cuda.device, device)
        if self._on_host:
            self._device = contextlib.nullcontext
        self._full_sizes = functools.lru_cache(256)(self._describe_shape)
        self._bound: dict[object, tuple[Forward, Request, Entry, list[Shape]]] = {}

    @lazy
    def _primitives(self) -> Primitives:
        return Primitives(self.desc, self.device.type, one_pass=self._on_host)

    def describe(self, x: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None) -> Sizes:
        if lengths is None and batch_sizes is None:
            return self._full_sizes(x.shape)
        given = (None if t is None else np.array(t.tolist()) for t in (lengths, batch_sizes))
        call, rows = describe_call(self.desc, x.shape, *given)
        return call, checked_lengths(call, rows)

    def _describe_shape(self, shape: Shape) -> Sizes:
        return describe_call(self.desc, (1, *shape) if self._one_step else shape)

    def forward(
        self,
        sizes: Sizes,
        inputs: Sequence[Tensor],
        seed: Tensor | None,
        save: bool,
        repeatable: bool = False,
    ) -> tuple[list[Tensor], Saved | None]:
        """If `repeatable`, equal calls also save equal bytes, which costs a pass over them."""
        (call, lengths), training, view = sizes, save or seed is not None, self._view
        key = call, training, torch.get_num_threads(), parallelism.current
        with self._device():
            bound = self._bound.get(key) or remember(self._bound, key, self._bind(call, training))
            primitive, request, entry, shapes = bound
            x, state, attention = inputs[0], None, None
            weights = self._packed(primitive, request, inputs)
            if self._attention > self._first_state:
                state = self._initial_state(inputs, call, shapes)
            if len(inputs) > self._attention:
                attention = view(self._dense(inputs, self._attention), inputs[-1].shape)
            x = self._dense(inputs, 0)
            # PyTorch allocates the results, so that they can be resized like any of its own.
            outputs = list(map(x.new_empty, shapes))
            y = UNWANTED if self._one_step else view(outputs[0], call.y_shape)
            final = tuple(map(view, outputs[-self._n_states :], call.state_shapes))
            receipt = _receipt(seed) if training else None
            workspace = self._clean_workspace(primitive, x) if repeatable and save else None
            results = entry(
                weights, view(x, call.x_shape), y, state, join_state(final), lengths, attention,
                None, workspace, receipt,
            )  # fmt: skip
        return outputs, Saved(self._tensor(results[2]), torch.from_numpy(receipt)) if save else None

    def backward(
        self,
        sizes: Sizes,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
        wanted: Sequence[bool],
        last_use: bool = False,
    ) -> list[Tensor | None]:
        """The gradient of each input that is `wanted`, from that of each output; None is zero.

        On its `last_use`, the saved workspace may be overwritten.
        """
        (call, lengths), view, x = sizes, self._view, self._dense(inputs, 0)

        def array(gradient: Tensor | None, shape: Shape) -> Array:
            return view(x.new_zeros(shape) if gradient is None else self._mend(gradient), shape)

        dy, dstate = array(None if self._one_step else incoming[0], call.y_shape), None
        if any(gradient is not None for gradient in incoming[-self._n_states :]):
            dstate = join_state(list(map(array, incoming[-self._n_states :], call.state_shapes)))
        workspace, receipt = saved
        record = ForwardCall(self.desc, call, lengths, tensors.host_array(receipt, receipt.shape))
        with self._device():
            # The weights are packed again rather than kept, which would double their memory.
            found = self._primitives.get("backward", call)._run_once(
                self._request(call), record, self._plain_weights(inputs), view(x, call.x_shape),
                view(workspace, workspace.shape) if self._on_host else workspace, dy, dstate,
                wanted[0], any(wanted[1 : self._first_state]), last_use,
            )  # fmt: skip

        gradients = [found.x]
        if found.weights is None:
            gradients += [None] * (self._first_state - 1)
        else:
            gradients += self.blueprint.parameter_gradients(found.weights, self._concatenate)
        if self._attention > self._first_state:
            gradients += found.state if self._n_states > 1 else [found.state]
        if found.attention is not None:
            gradients.append(found.attention)
        return [
            self._tensor(gradient.reshape(tensor.shape)) if wants else None
            for gradient, tensor, wants in zip(gradients, inputs, wanted, strict=True)
        ]

    def _bind(self, call: Call, training: bool) -> tuple[Forward, Request, Entry, list[Shape]]:
        """With the shapes of the outputs."""
        primitive, request = self._forward_primitive(call, training), self._request(call)
        shapes = [call.y_shape, *call.state_shapes]
        if self._one_step:
            shapes = [shape[1:] for shape in call.state_shapes]
        return primitive, request, primitive._entry(request), shapes

    def _forward_primitive(self, call: Call, training: bool) -> Forward:
        return self._primitives.get("forward_training" if training else "forward_inference", call)

    def _request(self, call: Call) -> Request:
        return Request(call, parallelism.borrow_openmp(torch.get_num_threads()))

    def _packed(self, primitive: Forward, request: Request, inputs: Sequence[Tensor]) -> Array:
        """The entry's first argument."""
        weights = self._plain_weights(inputs)
        return primitive._engine.pack(primitive._layout, weights, request.threads, 0)

    def _plain_weights(self, inputs: Sequence[Tensor]) -> Any:
        arrays = []
        for index in range(1, self._first_state):
            tensor = self._dense(inputs, index)
            arrays.append(self._view(tensor, tensor.shape))
        return self.blueprint.plain_weights(arrays, self._concatenate)

    def _initial_state(self, inputs: Sequence[Tensor], call: Call, shapes: list[Shape]) -> Any:
        arrays = []
        for index in range(-self._n_states, 0):
            tensor = self._dense(inputs, self._attention + index)
            if tensor.shape != shapes[index]:
                raise ValueError(
                    f"state: expected shape {shapes[index]}, found {tuple(tensor.shape)}"
                )
            arrays.append(self._view(tensor, call.state_shapes[index]))
        return join_state(arrays)

    def _dense(self, inputs: Sequence[Tensor], index: int) -> Tensor:
        """That input, or a copy of it whose memory the kernels can read."""
        tensor = inputs[index]
        if tensor.device != self.device:
            raise ValueError(
                f"{self._name(index)}: expected a tensor on {self.device}, "
                f"found one on {tensor.device}"
            )
        if tensor.dtype is self.dtype and tensor.is_contiguous() and not tensor.is_neg():
            return tensor
        if ARITHMETIC.get(tensor.dtype) is not self.dtype:
            raise TypeError(f"{self._name(index)}: expected {self.dtype}, found {tensor.dtype}")
        return self._mend(tensor)

    def _mend(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not self.dtype:
            tensor = tensor.to(self.dtype)
        return tensor.contiguous().resolve_neg()

    def _name(self, index: int) -> str:
        states = ["state"] * (self._attention - self._first_state)
        return ["input", *self.blueprint.names, *states, "attention"][index]

    def _clean_workspace(self, primitive: Forward, x: Tensor) -> Array:
        """Its padding is zero. It starts on a page, since its layout follows from its address."""
        size = primitive.pd.conf.workspace_bytes
        buffer = x.new_zeros(size + PAGE, dtype=torch.uint8)
        # Through DLPack the slice gets a storage of its own, in which its offset is 0.
        return self._view(torch.from_dlpack(buffer[-buffer.data_ptr() % PAGE :][:size]), (size,))

    def _on_device(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _receipt(seed: Tensor | None) -> np.ndarray:
    """No workspace serves two calls here, so the stamp need not tell them apart."""
    receipt = np.zeros(GROUPS + 1, np.int64)
    receipt[SEED], receipt[STAMP] = 0 if seed is None else int(seed), 1
    return receipt


operation_for = functools.lru_cache(256)(Operation)

"""Forward and backward on tensors, through the primitives. Autograd is not known here."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import starmap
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
from rnnprims.weights.plain import PlainWeights

Settings = tuple[str, bool, float, bool]  # the first four arguments of an `Operation`
Sizes = tuple[Call, np.ndarray | None]  # a call, and its lengths


class Saved(NamedTuple):
    """What backward needs of a forward call, besides its inputs.

    All of it is in tensors, because checkpointing replaces them with those of another call.
    """

    workspace: Tensor
    receipt: Tensor  # on the host


class BoundForward(NamedTuple):
    """What all forward calls of one size have in common."""

    primitive: Forward
    request: Request
    entry: Entry
    inputs: list[Shape]
    outputs: list[Shape]
    arrays: list[Shape]  # of the outputs and the inputs but the parameters, as the entry takes them
    # If the matrices are read in place, by the parameters' addresses: the arrays of the other
    # weights, their bytes when they were packed, and the result.
    kept: dict[tuple[int, ...], tuple[list[Array], list[bytes], Array]] | None


class Operation:
    """One network in one precision on one device. It holds no weights, so modules share it.

    Its `inputs` are one list: x, the parameters, the initial states if it is `stateful`, and the
    attention if there is any. Its `outputs` are y, unless it is a cell, and the final states.
    """

    _takes_parameters = True

    def __init__(
        self,
        network: str,
        batch_first: bool,
        dropout: float,
        stateful: bool,
        dtype: torch.dtype,
        device: torch.device,
        narrows: bool = False,
    ) -> None:
        """If it `narrows`, products may be in bfloat16."""
        self.settings = network, batch_first, dropout, stateful
        self.blueprint = blueprint.find(network)
        self.dtype, self.device = ARITHMETIC[dtype], device
        self.desc = dataclasses.replace(
            self.blueprint.desc,
            batch_first=batch_first,
            dropout=dropout,
            dtype=str(self.dtype).removeprefix("torch."),
            fpmath="bf16" if narrows or dtype is torch.bfloat16 else self.blueprint.desc.fpmath,
        )
        self._real, self._one_step = np.dtype(self.desc.dtype), self.blueprint.one_step
        self._n_states = len(self.desc.state_sizes)
        parameters = self.blueprint.names * self._takes_parameters
        self._names = ["input", *parameters, *["state"] * self._n_states * stateful, "attention"]
        self._first_state, self._attention = 1 + len(parameters), len(self._names) - 1
        self._on_host = device.type == "cpu"
        self._concatenate: Any = np.concatenate if self._on_host else torch.cat
        self._arrays = tensors.host_arrays if self._on_host else tensors.device_arrays
        self._tensor: Any = torch.from_numpy if self._on_host else self._on_device
        self._full_sizes = functools.lru_cache(256)(self._describe_shape)
        self._bindings: dict[object, BoundForward] = {}
        self._views: dict[tuple[int, ...], PlainWeights] = {}  # by the parameters' addresses
        if not self._on_host:
            vars(self).update(
                forward=self._guarded(self.forward), backward=self._guarded(self.backward)
            )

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
        (call, lengths), training, n = sizes, save or seed is not None, self._n_states
        key = call, training, torch.get_num_threads(), parallelism.current
        binding = self._bindings.get(key) or remember(self._bindings, key, self._bind(*key[:2]))
        inputs = self._dense(inputs, binding.inputs)
        # PyTorch allocates the results, so that they can be resized like any of its own.
        x = inputs[0]
        outputs = list(starmap(x.new_empty, binding.outputs))
        given = *outputs, x, *inputs[self._first_state :]
        arrays = self._arrays(given, binding.arrays, self._real)
        y = UNWANTED if self._one_step else arrays.pop(0)
        final, state = arrays[0] if n == 1 else tuple(arrays[:n]), None
        if self._attention > self._first_state:
            state = arrays[n + 1] if n == 1 else tuple(arrays[n + 1 : 2 * n + 1])
        attention = arrays[-1] if len(inputs) > self._attention else None
        receipt = _receipt(seed) if training else None
        workspace = self._clean_workspace(binding, x) if repeatable and save else None
        results = binding.entry(
            self._packed(binding, inputs), arrays[n], y, state, final, lengths, attention, None,
            workspace, receipt,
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
        call, lengths = sizes
        dense, shapes = self._dense(inputs, self._input_shapes(call)), [call.y_shape]
        incoming = [None, *incoming] if self._one_step else incoming
        if any(gradient is not None for gradient in incoming[1:]):
            shapes += call.state_shapes
        slopes = [
            dense[0].new_zeros(*shape) if gradient is None else self._mend(gradient)
            for gradient, shape in zip(incoming, shapes, strict=False)
        ]
        x, dy, *dstate = self._arrays((dense[0], *slopes), (call.x_shape, *shapes), self._real)
        workspace, receipt = (tensor.contiguous() for tensor in saved)
        # The weights are packed again rather than kept, which would double their memory.
        found = self._primitives.get("backward", call)._run_once(
            self._request(call), ForwardCall(self.desc, call, lengths, receipt.numpy()),
            self._plain_weights(dense), x, workspace.numpy() if self._on_host else workspace, dy,
            join_state(dstate) if dstate else None, wanted[0], any(wanted[1 : self._first_state]),
            last_use,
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
        # By way of one axis, an axis of size 1 gets its usual stride, which DDP insists on.
        return [
            self._tensor(gradient.reshape(-1).reshape(tensor.shape)) if wants else None
            for gradient, tensor, wants in zip(gradients, inputs, wanted, strict=True)
        ]

    def _bind(self, call: Call, training: bool) -> BoundForward:
        primitive, request = self._forward_primitive(call, training), self._request(call)
        states = list(call.state_shapes)
        results = states if self._one_step else [call.y_shape, *states]
        outputs = [shape[self._one_step :] for shape in results]
        arrays = [*results, call.x_shape, *states * self.settings[3], call.attention_shape]
        entry, inputs = primitive._entry(request), self._input_shapes(call)
        kept: Any = {} if primitive._layout.cells[0].stages[0].in_place else None
        return BoundForward(primitive, request, entry, inputs, outputs, arrays, kept)

    def _input_shapes(self, call: Call) -> list[Shape]:
        """They end with that of the attention, whether there is any or not."""
        x, *states = (shape[self._one_step :] for shape in (call.x_shape, *call.state_shapes))
        parameters = self.blueprint.shapes * self._takes_parameters
        return [x, *parameters, *states * self.settings[3], call.attention_shape]

    def _forward_primitive(self, call: Call, training: bool) -> Forward:
        return self._primitives.get("forward_training" if training else "forward_inference", call)

    def _request(self, call: Call) -> Request:
        return Request(call, parallelism.borrow_openmp(torch.get_num_threads()))

    def _packed(self, binding: BoundForward, inputs: Sequence[Tensor]) -> Array:
        """The entry's first argument. Only what holds no stale copy of a weight is used again."""
        if binding.kept is None:
            return self._pack(binding, inputs)
        parameters = inputs[1 : self._first_state]
        addresses = tuple(map(Tensor.data_ptr, parameters))
        others, values, packed = binding.kept.get(addresses, ((), None, None))
        if list(map(np.ndarray.tobytes, others)) != values:
            arrays = self._arrays(parameters, self.blueprint.shapes, self._real)
            others = [a for i, a in enumerate(arrays) if i not in self.blueprint.matrix_positions]
            values, packed = [array.tobytes() for array in others], self._pack(binding, inputs)
            remember(binding.kept, addresses, (others, values, packed))
        return packed

    def _pack(self, binding: BoundForward, inputs: Sequence[Tensor]) -> Array:
        primitive, weights = binding.primitive, self._plain_weights(inputs)
        return primitive._engine.pack(primitive._layout, weights, binding.request.threads, 0)

    def _plain_weights(self, inputs: Sequence[Tensor]) -> PlainWeights:
        """Of inputs that are dense. A host array is no more than an address and a shape, so it
        serves whichever parameter is at that address now, and holds no memory in between."""
        parameters, plan = inputs[1 : self._first_state], self.blueprint
        addresses = tuple(map(Tensor.data_ptr, parameters))
        if not (views := self._views.get(addresses)):
            views = plan.views(self._arrays(parameters, plan.shapes, self._real))
            if self._on_host:
                remember(self._views, addresses, views)
        return plan.join_biases(views, self._concatenate)

    def _dense(self, inputs: Sequence[Tensor], shapes: list[Shape]) -> Sequence[Tensor]:
        """The inputs, with a copy in place of each whose memory the kernels cannot read."""
        dtype, on_host = self.dtype, self._on_host
        for tensor, shape in zip(inputs, shapes):  # noqa: B905  (a keyword makes it slow)
            if not (on_host and tensor.is_cpu and tensor.dtype is dtype and tensor.shape == shape):
                break
            if not tensor.is_contiguous() or tensor.is_neg():
                break
        else:
            return inputs
        return list(map(self._checked, self._names, inputs, shapes))

    def _checked(self, name: str, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.device != self.device:
            raise ValueError(
                f"{name}: expected a tensor on {self.device}, found one on {tensor.device}"
            )
        if ARITHMETIC.get(tensor.dtype) is not self.dtype:
            raise TypeError(f"{name}: expected {self.dtype}, found {tensor.dtype}")
        if tensor.shape != shape and (name, tensor.shape) != ("attention", (*shape, 1)):
            raise ValueError(f"{name}: expected shape {shape}, found {tuple(tensor.shape)}")
        return self._mend(tensor)

    def _mend(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not self.dtype:
            tensor = tensor.to(self.dtype)
        tensor = tensor.contiguous()
        return tensor.resolve_neg() if tensor.is_neg() else tensor

    def _clean_workspace(self, binding: BoundForward, x: Tensor) -> Array:
        """Its padding is zero. It starts on a page, since its layout follows from its address."""
        size = binding.primitive.pd.conf.workspace_bytes
        buffer = x.new_zeros(size + PAGE, dtype=torch.uint8)
        # Through DLPack the slice gets a storage of its own, in which its offset is 0.
        workspace = torch.from_dlpack(buffer[-buffer.data_ptr() % PAGE :][:size])
        return workspace.numpy() if self._on_host else workspace

    def _device(self) -> Any:
        return torch.cuda.device(self.device)

    def _guarded(self, method: Callable[..., Any]) -> Any:
        def on_its_device(*arguments: Any, **keywords: Any) -> Any:
            with self._device():
                return method(*arguments, **keywords)

        return on_its_device

    def _on_device(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _receipt(seed: Tensor | None) -> np.ndarray:
    """No workspace serves two calls here, so the stamp need not tell them apart."""
    receipt = np.zeros(GROUPS + 1, np.int64)
    receipt[SEED], receipt[STAMP] = 0 if seed is None else int(seed), 1
    return receipt


operation_for = functools.lru_cache(256)(Operation)

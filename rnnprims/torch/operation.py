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
from rnnprims.engine import Request
from rnnprims.network.model import Primitives
from rnnprims.primitive.forward import ForwardCall, new_receipt
from rnnprims.runtime import parallelism
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import lazy, remember
from rnnprims.torch import blueprint
from rnnprims.weights.plain import PlainWeights

# The precision of the arithmetic, for each type of tensor.
ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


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
    attention if there is any. Its `outputs` are y and the final states.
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
        self._n_states = len(self.desc.state_sizes)
        self._first_state = 1 + len(self.blueprint.names)
        self._attention = self._first_state + stateful * self._n_states
        self._on_host = device.type == "cpu"
        self._concatenate: Any = np.concatenate if self._on_host else torch.cat
        self._tensor: Any = torch.from_numpy if self._on_host else self._on_device
        self._full_sizes = functools.lru_cache(256)(functools.partial(describe_call, self.desc))
        self._forwards: dict[tuple[bool, Request], tuple[Any, Any]] = {}

    @lazy
    def _primitives(self) -> Primitives:
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"input: expected a CPU or CUDA tensor, found one on {self.device}")
        return Primitives(self.desc, self.device.type, one_pass=self._on_host)

    def describe(self, x: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None) -> Sizes:
        if lengths is None and batch_sizes is None:
            return self._full_sizes(x.shape)
        given = (None if t is None else t.numpy(force=True) for t in (lengths, batch_sizes))
        call, rows = describe_call(self.desc, x.shape, *given)
        return call, checked_lengths(call, rows)

    def forward(
        self, sizes: Sizes, inputs: Sequence[Tensor], seed: Tensor | None, save: bool
    ) -> tuple[list[Tensor], Saved | None]:
        (call, lengths), arrays = sizes, self._arrays(inputs)
        states, attention = arrays[self._first_state : self._attention], arrays[self._attention :]
        weights = self._plain_weights(arrays[1 : self._first_state])
        training, request = key = save or seed is not None, self._request(call)
        receipt = new_receipt(0 if seed is None else int(seed)) if training else None
        with self._device():
            if not (bound := self._forwards.get(key)):
                prop_kind = "forward_training" if training else "forward_inference"
                primitive = self._primitives.get(prop_kind, call)
                bound = remember(self._forwards, key, (primitive, primitive._entry(request)))
            primitive, entry = bound
            y, state, *workspace = entry(
                primitive._engine.pack(primitive._layout, weights, request.threads, 0), arrays[0],
                None, join_state(states) if states else None, None, lengths, *attention or [None],
                None, None, receipt,
            )  # fmt: skip
        outputs = list(map(self._tensor, (y, *self._split(state))))
        return outputs, Saved(self._tensor(*workspace), torch.from_numpy(receipt)) if save else None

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
        (call, lengths), array, n_parameters = sizes, self._array, self._first_state - 1

        def dense(gradient: Tensor | None, shape: tuple[int, ...]) -> Array:
            return array(inputs[0].new_zeros(shape) if gradient is None else gradient.contiguous())

        dy, dstate = dense(incoming[0], call.y_shape), None
        if any(gradient is not None for gradient in incoming[1:]):
            dstate = join_state(list(map(dense, incoming[1:], call.state_shapes)))
        # The weights are packed again rather than kept, which would double their memory.
        weights = self._plain_weights(list(map(array, inputs[1 : self._first_state])))
        record = ForwardCall(self.desc, call, lengths, saved[1].numpy())
        with self._device():
            found = self._primitives.get("backward", call)._run_once(
                self._request(call), record, weights, array(inputs[0]),
                saved[0].numpy() if self._on_host else saved[0], dy, dstate,
                wanted[0], any(wanted[1 : self._first_state]), last_use,
            )  # fmt: skip

        gradients = [found.x]
        if found.weights is None:
            gradients += [None] * n_parameters
        else:
            gradients += self.blueprint.parameter_gradients(found.weights, self._concatenate)
        if self._attention > self._first_state:
            gradients += self._split(found.state)
        if found.attention is not None:
            gradients.append(found.attention.reshape(inputs[-1].shape))
        pairs = zip(gradients, wanted, strict=True)
        return [self._tensor(gradient) if wants else None for gradient, wants in pairs]

    def _plain_weights(self, parameters: Sequence[Array]) -> PlainWeights:
        return self.blueprint.plain_weights(parameters, self._concatenate)

    def _request(self, call: Call) -> Request:
        return Request(call, parallelism.borrow_openmp(torch.get_num_threads()))

    def _device(self) -> Any:
        return contextlib.nullcontext() if self._on_host else torch.cuda.device(self.device)

    def _split(self, state: Any) -> Sequence[Array]:
        return state if self._n_states > 1 else (state,)

    def _arrays(self, inputs: Sequence[Tensor]) -> list[Array]:
        dtype, device = self.dtype, self.device
        for index, tensor in enumerate(inputs):
            if tensor.device != device:
                raise ValueError(
                    f"{self._name(index)}: expected a tensor on {device}, "
                    f"found one on {tensor.device}"
                )
            if ARITHMETIC.get(tensor.dtype) is not dtype:
                raise TypeError(f"{self._name(index)}: expected {dtype}, found {tensor.dtype}")
        return list(map(self._array, inputs))

    def _name(self, index: int) -> str:
        states = ["state"] * (self._attention - self._first_state)
        return ["input", *self.blueprint.names, *states, "attention"][index]

    def _array(self, tensor: Tensor) -> Array:
        """The same memory, unless the tensor has 16-bit elements."""
        if tensor.dtype is not self.dtype:
            tensor = tensor.to(self.dtype)
        return tensor.numpy(force=True) if self._on_host else tensor.detach()

    def _on_device(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)


operation_for = functools.lru_cache(256)(Operation)

"""Forward and backward on tensors, through the primitives. Autograd is not known here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnprims.conf.call import Call, describe_call, join_state
from rnnprims.cpu import unpacked
from rnnprims.engine import Trace
from rnnprims.network.model import Primitives
from rnnprims.primitive.base import Gradients, Record, Result
from rnnprims.primitive.descriptor import reorder
from rnnprims.runtime import parallelism
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import lazy
from rnnprims.torch import blueprint
from rnnprims.weights.plain import PlainWeights

__all__: list[str] = []

# The precision of the arithmetic, for each type of tensor.
ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


class Saved(NamedTuple):
    """What backward needs of a forward call, besides its inputs.

    All of it is in tensors, because checkpointing replaces them with those of another call.
    """

    workspace: Tensor
    record: Tensor  # on the host: the dropout seed, and the engine's note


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
        self._full_call = functools.lru_cache(256)(
            lambda shape: describe_call(self.desc, tuple(shape), None, None)
        )

    @lazy
    def _primitives(self) -> Primitives:
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"input: expected a CPU or CUDA tensor, found one on {self.device}")
        return Primitives(self.desc, self.device.type)

    def describe(self, x: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None) -> Call:
        if lengths is None and batch_sizes is None:
            return self._full_call(x.shape)
        rows = (None if t is None else t.numpy(force=True) for t in (lengths, batch_sizes))
        return describe_call(self.desc, tuple(x.shape), *rows)

    def forward(
        self, call: Call, inputs: Sequence[Tensor], seed: Tensor | None, save: bool
    ) -> tuple[list[Tensor], Saved | None]:
        training = save or seed is not None
        primitives, prop_kind = (
            self._primitives,
            "forward_training" if training else "forward_inference",
        )
        arrays = self._arrays(inputs)
        states, attention = arrays[self._first_state : self._attention], arrays[self._attention :]
        weights = self._plain_weights(arrays[1 : self._first_state])
        number = 0 if seed is None else int(seed)
        with self._resources():
            primitive = primitives.get(prop_kind, call)
            if primitive._has_shortcut and not attention:
                outputs, trace = unpacked.forward(
                    primitive._engine, call, weights, arrays[0], states or None, number
                )
            else:
                result = primitive._run(
                    call, reorder(weights, primitive._layout), arrays[0],
                    join_state(states) if states else None, *attention,
                    seed=number if training else None,
                )  # fmt: skip
                outputs = [result.y, *self._split(result.state)]
                trace = result._record and Trace(result.workspace, number, result._record.note)
        tensors = list(map(self._tensor, outputs))
        if not save:
            return tensors, None
        assert trace is not None
        record = torch.from_numpy(np.array((number, *trace.note), np.int64))
        return tensors, Saved(self._tensor(trace.workspace), record)

    def backward(
        self,
        call: Call,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
        wanted: Sequence[bool],
        last_use: bool = False,
    ) -> list[Tensor | None]:
        """The gradient of each input that is `wanted`, from that of each output; None is zero.

        On its `last_use`, the saved workspace may be overwritten.
        """
        array, n_parameters = self._array, self._first_state - 1
        dy, *dstates = (None if gradient is None else array(gradient) for gradient in incoming)
        dstate = None
        if any(gradient is not None for gradient in dstates):
            dstate = join_state([
                array(torch.zeros(shape, dtype=self.dtype, device=self.device))
                if gradient is None else gradient
                for gradient, shape in zip(dstates, call.state_shapes, strict=True)
            ])  # fmt: skip
        seed, *note = saved[1].tolist()
        x, want_weights = array(inputs[0]), any(wanted[1 : self._first_state])
        # The weights are packed again rather than kept, which would double their memory.
        weights = self._plain_weights(list(map(array, inputs[1 : self._first_state])))
        workspace = saved[0].numpy() if self._on_host else saved[0]
        with self._resources():
            primitive = self._primitives.get("backward", call)
            if self._primitives.get("forward_training", call)._has_shortcut:
                dx, dinitial, dweights = unpacked.backward(
                    primitive._engine, call, weights, x, Trace(workspace, seed, tuple(note)), dy,
                    dstate if dstate is None else self._split(dstate),
                    wanted[0], want_weights, last_use,
                )  # fmt: skip
                found = Gradients(dx, join_state(dinitial), dweights)
            else:
                record = Record(primitive._desc, call, seed, tuple(note))
                found = primitive._run(
                    reorder(weights, primitive._layout), x, Result(None, None, workspace, record),
                    dy, dstate, "both" if want_weights else "data",
                    want_dx=wanted[0], keep_gates=False,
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

    def _resources(self) -> Any:
        """A context in which the engine uses PyTorch's threads, or the tensors' GPU."""
        if self._on_host:
            return parallelism.borrow_openmp(torch.get_num_threads())
        return torch.cuda.device(self.device)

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

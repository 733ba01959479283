"""The operation on the CUDA engine, whose entry takes tensors as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.conf.call import Call, join_state
from rnnprims.conf.signature import UNWANTED
from rnnprims.engine import Request
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.forward import ForwardCall
from rnnprims.runtime import parallelism
from rnnprims.runtime.backend import Array, Shape
from rnnprims.torch.operation import Operation, Rows, new_receipt, zeroed_workspace


class CudaOperation(Operation):
    def forward(
        self, inputs: Sequence[Tensor], rows: Rows, save: bool, repeatable: bool = False
    ) -> list[Tensor]:
        (call, lengths), training = self._describe(inputs[0], rows), save or rows[2] is not None
        with self._device():
            x, *rest = inputs = [tensor.detach() for tensor in self._dense_inputs(call, inputs)]
            primitive, packed = self._forward_primitive(call, training)
            outputs = [x.new_empty(shape) for shape in self._output_shapes(call)]
            states = inputs[self._first_state : self._attention]
            receipt, workspace = new_receipt(rows[2]) if training else None, None
            if repeatable:
                workspace = zeroed_workspace(primitive.pd.conf.workspace_bytes, x)
            results = primitive._entry(Request(call, parallelism.current))(
                packed if self._frozen else self._pack(primitive, inputs), x.view(call.x_shape),
                UNWANTED if self._one_step else outputs[0], _as_state(call, states),
                _as_state(call, outputs[-self._n_states :]), lengths,
                rest[-1] if self._takes_attention else None, None, workspace, receipt,
            )  # fmt: skip
            if save:
                outputs += self._tensor(results[2]), torch.from_numpy(receipt)
        return outputs

    def backward(
        self, inputs: Sequence[Tensor], rows: Rows, saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None], wanted: Sequence[bool], last_use: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        (call, lengths), first_state = self._describe(inputs[0], rows), self._first_state
        with self._device():
            dense = [tensor.detach() for tensor in self._dense_inputs(call, inputs)]
            x, primitive = dense[0].view(call.x_shape), self._primitives.get("backward", call)
            incoming = [None, *incoming] if self._one_step else incoming
            shapes: list[Shape] = [call.y_shape]
            if any(gradient is not None for gradient in incoming[1:]):
                shapes += call.state_shapes
            dy, *dstate = (
                x.new_zeros(shape) if gradient is None else self._dense(gradient).detach()
                for gradient, shape in zip(incoming, shapes, strict=False)
            )
            (workspace, receipt), plain = (tensor.contiguous() for tensor in saved), None
            if any(wanted[1:first_state]):
                plain = primitive._new_weight_gradients(primitive._engine.backend_of(x))
            found = primitive._run(
                Request(call, parallelism.current),
                ForwardCall(self.desc, call, lengths, receipt.numpy()),
                self._pack(primitive, dense), x, workspace, dy, _as_state(call, dstate), wanted[0],
                plain, None,
            )  # fmt: skip
            gradients = [found.x]
            if plain is None:
                gradients += [None] * (first_state - 1)
            else:
                gradients += self.blueprint.parameter_gradients(plain, torch.cat)
            if self._attention > first_state:
                gradients += found.state if self._n_states > 1 else [found.state]
            gradients += [found.attention] * self._takes_attention
            # By way of one axis, an axis of size 1 gets its usual stride, which DDP insists on.
            return [
                self._tensor(gradient.reshape(-1).reshape(tensor.shape)) if wants else None
                for gradient, tensor, wants in zip(gradients, inputs, wanted, strict=True)
            ]

    def _pack(self, primitive: Primitive, inputs: Sequence[Tensor]) -> Array:
        weights = self.blueprint.plain_weights(inputs[1 : self._first_state], torch.cat)
        return primitive._engine.pack(primitive._layout, weights, parallelism.current, 0)

    def _device(self) -> Any:
        return torch.cuda.device(self.device)

    def _tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _as_state(call: Call, tensors: Sequence[Tensor]) -> Any:
    """A cell's states get an axis of layers."""
    views = [tensor.view(shape) for tensor, shape in zip(tensors, call.state_shapes, strict=False)]
    return join_state(views) if views else None

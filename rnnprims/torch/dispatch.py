"""Takes a module's call to the operation by the cheapest way that is right.

A tracer gets the registered operators. Eager calls skip their dispatch, which costs more than a
small network's arithmetic, and go through a plain autograd function or straight to the operation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from rnnprims.runtime import arrays
from rnnprims.torch import library
from rnnprims.torch.operation import ARITHMETIC, Operation, Saved, Sizes, operation_for


class Recurrence(torch.autograd.Function):
    """`rows` is the call's lengths and batch sizes."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Operation, Sizes, Any, Any], *inputs: Tensor) -> Any:
        ctx.job = operation, sizes, _, seed = job
        outputs, saved = operation.forward(sizes, inputs, seed, True)
        assert saved is not None
        ctx.save_for_backward(*saved, *inputs)
        ctx.hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        operation, sizes, rows, _ = ctx.job
        tensors, wanted, count = ctx.saved_tensors, ctx.needs_input_grad[1:], len(Saved._fields)
        saved, inputs = tensors[:count], tensors[count:]
        if not torch.is_grad_enabled():
            # A hook, such as checkpointing's, may have handed out memory that it also keeps.
            last_use = not (torch._C._autograd._get_current_graph_task_keep_graph() or ctx.hooked)
            return None, *operation.backward(sizes, inputs, saved, incoming, wanted, last_use)
        # Under create_graph, the operator ties the gradients to all that they depend on, and
        # raises if they are differentiated. They would otherwise pass for constants.
        call, _ = sizes
        dense = [
            inputs[0].new_zeros(shape) if gradient is None else gradient
            for gradient, shape in zip(incoming, (call.y_shape, *call.state_shapes), strict=True)
        ]
        gradients = library.backward(*operation.settings, inputs, *rows, saved, dense, wanted)
        return None, *library.spread(gradients, wanted)


def _is_traced(x: Tensor) -> bool:
    """Whether something records this call, or its tensors may have no memory."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or x.is_meta
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type to which autocast would narrow a product with x, if it would."""
    if not torch._C._is_any_autocast_enabled() or x.dtype is torch.float64 or x.is_meta:
        return None
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _check_types(x: Tensor, states: Sequence[Tensor], weight: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"input: expected a tensor or a PackedSequence, found {arrays.describe(x)}")
    if x.dtype not in ARITHMETIC:
        raise TypeError(f"input: expected real floating-point numbers, found {x.dtype}")
    for tensor in (x, *states):
        name = "input" if tensor is x else "state"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a tensor, found {arrays.describe(tensor)}")
        if tensor.dtype != weight.dtype and autocast_dtype(x) is None:
            raise TypeError(
                f"{name}: expected {weight.dtype}, as the weights, found {tensor.dtype}"
            )


def run(
    network: str,
    batch_first: bool,
    dropout: float,
    parameters: Sequence[Tensor],
    sequence: Tensor | PackedSequence,
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    attention: Tensor | None = None,
) -> Sequence[Tensor]:
    """y and the final states, in the precision of the arithmetic. For a packed sequence, y is its
    rows, and the other tensors are in the order of the batch before it was sorted."""
    x: Any = sequence
    batch_sizes = order = inverse = None
    if isinstance(sequence, PackedSequence):
        x, batch_sizes, order, inverse = sequence
    _check_types(x, states, parameters[0])
    per_row = [*states] if attention is None else [*states, attention]
    if order is not None:
        per_row = [_in_order(tensor, order) for tensor in per_row]
    inputs = [x, *parameters, *per_row]
    settings = network, batch_first, dropout, len(states) > 0
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

    if _is_traced(x):
        outputs = library.forward(*settings, inputs, lengths, batch_sizes, seed, save)
        outputs = outputs[: -len(Saved._fields)] if save else outputs
    else:
        operation = operation_for(*settings, x.dtype, x.device)
        sizes = operation.describe(x, lengths, batch_sizes)
        # Autograd refuses forward-mode tangents, which the operation would drop in silence.
        if save or forward_ad._current_level >= 0:
            outputs = Recurrence.apply((operation, sizes, (lengths, batch_sizes), seed), *inputs)
        else:
            outputs, _ = operation.forward(sizes, inputs, seed, False)
    if inverse is None:
        return outputs
    return [outputs[0], *(state.index_select(1, inverse) for state in outputs[1:])]


def _in_order(tensor: Tensor, order: Tensor) -> Tensor:
    """A state, or the attention, with its rows sorted as those of a packed sequence are."""
    if tensor.dim() < 2 or tensor.shape[1] != order.shape[0]:
        raise ValueError(
            f"input: expected states and attention with its batch of {order.shape[0]} on axis 1, "
            f"found shape {tuple(tensor.shape)}"
        )
    return tensor.index_select(1, order)


def module_result(sequence: Tensor | PackedSequence, outputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """(y, state), as torch.nn's modules return them."""
    y: Any = outputs[0]
    if isinstance(sequence, PackedSequence):
        y = PackedSequence(y, *sequence[1:])
    return y, outputs[1] if len(outputs) == 2 else tuple(outputs[1:])

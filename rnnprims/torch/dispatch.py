"""Takes a module's call along its route: see `context`.

Eager calls skip the registered operators, whose dispatch costs more than a small network's
arithmetic. They go through a plain autograd function, or straight to the operation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnprims.runtime import arrays
from rnnprims.torch import context, emitter, library
from rnnprims.torch.context import COMPILED, EAGER, STANDARD
from rnnprims.torch.engines import operation_for
from rnnprims.torch.frozen import Freezer, refuse_training
from rnnprims.torch.operation import ARITHMETIC, N_SAVED, Operation, Settings, Sizes


class Recurrence(torch.autograd.Function):
    """The last of the `job` is the call's lengths, batch sizes and seed."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Operation, Sizes, Any], *inputs: Tensor) -> Any:
        ctx.job = operation, sizes, rows = job
        outputs = operation.forward(sizes, inputs, rows[2], True)
        ctx.save_for_backward(*outputs[-N_SAVED:], *inputs)
        ctx.hooked = context.has_saved_tensor_hooks()
        ctx.set_materialize_grads(False)
        return tuple(outputs[:-N_SAVED])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward
            return torch.compiler.disable(Recurrence.backward)(ctx, *incoming)
        operation, sizes, rows = ctx.job
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        saved, inputs = tensors[:N_SAVED], tensors[N_SAVED:]
        given = [gradient for gradient in incoming if gradient is not None]
        # Gradients are enabled here under create_graph, which is for a second derivative.
        if (
            torch.is_grad_enabled()
            or context.route([inputs[0], *given]) != EAGER
            or not context.have_memory(given)
        ):
            return None, *emitter.backward(operation.settings, inputs, rows, incoming, wanted)
        # A hook, such as checkpointing's, may have handed out memory that it also keeps.
        last_use = not (context.keeps_graph() or ctx.hooked)
        return None, *operation.backward(sizes, inputs, saved, incoming, wanted, last_use)


class FrozenRecurrence(torch.autograd.Function):
    """Serves with gradients enabled. Results with no history would cut the gradients silently."""

    @staticmethod
    def forward(ctx: Any, serve: Callable[[], list[Tensor]], *inputs: Tensor) -> Any:
        return tuple(serve())

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        refuse_training()


def run(
    route: str,
    settings: Settings,
    parameters: Sequence[Tensor],
    frozen: tuple[Freezer, Sequence[Tensor]] | None,
    sequence: Tensor | PackedSequence,
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    attention: Tensor | None = None,
) -> Sequence[Tensor]:
    """An `Operation`'s outputs, in the precision of the arithmetic. For a packed sequence, y is its
    rows, and the other tensors are in the order of the batch before it was sorted.

    Args:
        frozen: the module's packed weights, and the tensors from which its parameters follow.
    """
    x: Any = sequence
    batch_sizes = order = inverse = None
    if isinstance(sequence, PackedSequence):
        x, batch_sizes, order, inverse = sequence
    dtype = parameters[0].dtype
    for tensor in (x, *states):
        if route == STANDARD or tensor.dtype is not dtype:
            _check_type("input" if tensor is x else "state", tensor, x, dtype)
    per_row = states if attention is None else [*states, attention]
    if order is not None:
        per_row = [_in_order(tensor, order) for tensor in per_row]
    inputs, seed = [x, *parameters, *per_row], None
    if settings[2]:
        if frozen:
            refuse_training()
        seed = torch.randint(2**62, (), device="cpu")
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

    if route == EAGER and frozen:
        arguments = settings, frozen[1], inputs, len(parameters), lengths, batch_sizes
        if save:
            outputs = FrozenRecurrence.apply(partial(frozen[0].run, *arguments), *inputs)
        else:
            outputs = frozen[0].run(*arguments)
    elif route == EAGER:
        narrows = context.autocast_dtype(x) is torch.bfloat16
        operation = operation_for(*settings, x.dtype, x.device, narrows)
        sizes = operation.describe(x, lengths, batch_sizes)
        if save:
            rows = None if lengths is None else lengths.clone(), batch_sizes, seed
            outputs = Recurrence.apply((operation, sizes, rows), *inputs)
        else:
            outputs = operation.forward(sizes, inputs, seed, False)
    elif route != COMPILED:
        outputs = emitter.forward(settings, inputs, lengths, batch_sizes, seed)
    elif frozen:
        outputs = library.serve(*settings, inputs, lengths, batch_sizes, frozen[0].key, frozen[1])
    else:
        outputs = library.forward(*settings, inputs, lengths, batch_sizes, seed, save)
        outputs = outputs[:-N_SAVED] if save else outputs
    if inverse is None:
        return outputs
    return [outputs[0], *(state.index_select(1, inverse) for state in outputs[1:])]


def _check_type(name: str, tensor: Any, x: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        expected = "a tensor or a PackedSequence" if tensor is x else "a tensor"
        raise TypeError(f"{name}: expected {expected}, found {arrays.describe(tensor)}")
    if tensor.dtype not in ARITHMETIC:
        raise TypeError(f"{name}: expected real floating-point numbers, found {tensor.dtype}")
    if tensor.dtype != dtype and context.autocast_dtype(x) is None:
        raise TypeError(f"{name}: expected {dtype}, as the weights, found {tensor.dtype}")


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

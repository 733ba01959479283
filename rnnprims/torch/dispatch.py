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
from rnnprims.torch.context import ARITHMETIC, COMPILED, EAGER, STANDARD
from rnnprims.torch.engines import operation_for
from rnnprims.torch.frozen import Freezer, refuse_training
from rnnprims.torch.operation import N_SAVED, Operation, Rows, Settings, copied_to_host
from rnnprims.torch.storage import check_storage


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Operation, Rows], *inputs: Tensor) -> Any:
        ctx.job = operation, rows = job
        *outputs, workspace, receipt = operation.forward(inputs, rows, True)
        ctx.save_for_backward(workspace, receipt, *inputs)
        ctx.hooked, ctx.spent = context.has_saved_tensor_hooks(), False
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward
            return torch.compiler.disable(Recurrence.backward)(ctx, *incoming)
        (operation, rows), wanted = ctx.job, ctx.needs_input_grad[1:]
        workspace, receipt, *inputs = ctx.saved_tensors
        for gradient in incoming:
            if context.has_storage(gradient):
                check_storage("gradient", gradient)
        if not context.is_first_derivative(inputs[0], incoming):
            operation.check_storages(inputs)
            return None, *emitter.backward(operation.settings, inputs, rows, incoming, wanted)
        saved: Sequence[Tensor] = workspace, receipt
        if ctx.spent:  # an earlier backward overwrote the workspace, and was then interrupted
            saved = operation.forward(inputs, rows, True)[-N_SAVED:]
        # A hook, such as checkpointing's, may have handed out memory that it also keeps.
        last_use = not (context.keeps_graph() or ctx.hooked)
        ctx.spent |= last_use
        return None, *operation.backward(inputs, rows, saved, incoming, wanted, last_use)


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
    inputs: list[Tensor],
    first_state: int,
    frozen: Freezer | None,
    packed: PackedSequence | None,
    narrow: torch.dtype | None,
    lengths: Tensor | None = None,
    resets: Any = None,
    mask: Any = None,
    side_inputs: Sequence[Tensor] = (),
    cell_trains: bool = False,
) -> Sequence[Tensor]:
    """An `Operation`'s outputs, not yet converted for the caller.

    Args:
        inputs: x, the parameters and, from `first_state` on, the states.
        frozen: the module's packed weights.
        packed: the sequence whose data x is. y is then its rows, and the other tensors are in the
            order of the batch before it was sorted.
        narrow: the type of products under autocast, if it is on.
        cell_trains: the cell's equations are those for training, which may draw masks.
    """
    x, batch_sizes, seed = inputs[0], None, None
    dtype = inputs[1].dtype if first_state > 1 else getattr(x, "dtype", torch.float32)
    for tensor in x, *inputs[first_state:]:
        if route == STANDARD or tensor.dtype is not dtype:
            check_type("input" if tensor is x else "state", tensor, x, dtype)
    if side_inputs:
        inputs = [*inputs, *side_inputs]
    order = inverse = None
    if packed is not None:
        if lengths is not None:
            raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
        _, batch_sizes, order, inverse = packed
        if order is not None:
            in_order = [_in_order(route, tensor, order) for tensor in inputs[first_state:]]
            inputs = inputs[:first_state] + in_order
    if resets is not None:
        resets = checked_flags("resets", resets, x, order)
    if mask is not None:
        mask = checked_flags("mask", mask, x, order)
    if settings.dropout or cell_trains:  # there is dropout, between layers or within the cell
        if frozen:
            refuse_training()
        seed = torch.randint(2**62, (), device=x.device if x.is_cuda else "cpu")
    save = False
    # `save` is whether backward may follow. A loop finds that sooner than `any` does.
    for tensor in inputs if torch.is_grad_enabled() else ():
        if save := tensor.requires_grad:
            break

    rows = lengths, batch_sizes, resets, mask, seed
    if route == EAGER:
        eager = _run_profiled if context.is_profiling() else _run_eagerly
        outputs = eager(settings, inputs, first_state, rows, frozen, narrow, save)
    elif route != COMPILED:
        outputs = emitter.forward(settings, inputs, rows)
    elif frozen:
        outputs = library.forward(*settings, inputs, *rows, False, frozen.key)
    else:
        outputs = library.forward(*settings, inputs, *rows, save, "")
        outputs = outputs[:-N_SAVED] if save else outputs
    if inverse is not None:
        outputs = [outputs[0], *(state.index_select(1, inverse) for state in outputs[1:])]
    return outputs


def _run_eagerly(
    settings: Settings, inputs: list[Tensor], first_state: int, rows: Rows, frozen: Freezer | None,
    narrow: torch.dtype | None, save: bool,
) -> Sequence[Tensor]:  # fmt: skip
    if frozen:
        if not save:
            return frozen.run(settings, inputs, first_state, rows)
        serve = partial(frozen.run, settings, inputs, first_state, rows)
        return FrozenRecurrence.apply(serve, *inputs)
    x = inputs[0]
    operation = operation_for(settings, x.dtype, x.device, narrow)
    if not save:
        return operation.forward(inputs, rows, False)
    if not (rows[0] is rows[2] is rows[3] is None):
        rows = copied_to_host(rows)
    if operation.data_dtype is narrow and x.layout is torch.strided:
        check_storage("input", x)
        x = x.to(narrow)  # here, so that backward need not convert it again
    x = copy_if_torch_would(x, settings.batch_first)
    return Recurrence.apply((operation, rows), x, *inputs[1:])


def _run_profiled(*arguments: Any) -> Sequence[Tensor]:
    """Under the name that the operator has in a compiled graph."""
    with torch.profiler.record_function("rnnprims::forward"):
        return _run_eagerly(*arguments)


def copy_if_torch_would(x: Tensor, batch_first: bool) -> Tensor:
    """On a CPU, torch.nn saves a copy of an x that is not dense and time-major. So a model may go
    on to change such an x, as in `x += lstm(x)[0]`."""
    if x.is_cpu and x.layout is torch.strided:
        transposes = batch_first and x.dim() == 3 and 1 not in x.shape[:2]
        if transposes or not x.is_contiguous():
            check_storage("input", x)
            return x.clone(memory_format=torch.contiguous_format)
    return x


def check_type(name: str, tensor: Any, x: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        expected = "a tensor or a PackedSequence" if tensor is x else "a tensor"
        raise TypeError(f"{name}: expected {expected}, found {arrays.describe(tensor)}")
    if tensor.dtype not in ARITHMETIC:
        raise TypeError(f"{name}: expected real floating-point numbers, found {tensor.dtype}")
    if tensor.dtype != dtype and context.autocast_dtype(x) is None:
        raise TypeError(f"{name}: expected {dtype}, as the weights, found {tensor.dtype}")


def checked_flags(name: str, flags: Any, x: Tensor, order: Tensor | None) -> Tensor:
    """With its rows sorted as those of a packed sequence are. The route checks its shape."""
    if not (isinstance(flags, Tensor) and flags.dtype is torch.bool):
        found = flags.dtype if isinstance(flags, Tensor) else arrays.describe(flags)
        raise TypeError(f"{name}: expected a tensor of booleans, found {found}")
    if not (flags.is_cpu or flags.device == x.device):
        raise ValueError(f"{name}: expected a tensor on {x.device}, found one on {flags.device}")
    if order is None or flags.shape[1:] != order.shape:
        return flags
    return flags.index_select(1, order.to(flags.device))


def _in_order(route: str, tensor: Tensor, order: Tensor) -> Tensor:
    """A state, or a side input, with its rows sorted as those of a packed sequence are."""
    if tensor.dim() < 2 or tensor.shape[1] != order.shape[0]:
        raise ValueError(
            f"input: expected states and side inputs with its batch of {order.shape[0]} on axis 1, "
            f"found shape {tuple(tensor.shape)}"
        )
    if route == EAGER:
        check_storage("state", tensor)
    return tensor.index_select(1, order)


def module_result(
    packed: PackedSequence | None, outputs: Sequence[Tensor], n_sides: int = 0
) -> tuple[Any, Any]:
    """(y, state), as torch.nn's modules return them."""
    y: Any = outputs[0] if packed is None else PackedSequence(outputs[0], *packed[1:])
    if n_sides:
        y, outputs = (y, *outputs[1 : 1 + n_sides]), outputs[n_sides:]
    return y, outputs[1] if len(outputs) == 2 else tuple(outputs[1:])

"""The operation as operators of torch.library, for torch.compile.

All are pure functions of their arguments, which start with those of an `Operation`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.torch import blueprint, emitter, frozen
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.engines import operation_for
from rnnprims.torch.operation import N_SAVED

_N_ROWS = 5  # the arguments that are `Rows`


@torch.library.custom_op("rnnprims::forward", mutates_args=())
def forward(
    network: str,
    batch_first: bool,
    dropout: float,
    stateful: bool,
    inputs: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    resets: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    save: bool,
) -> list[Tensor]:
    """The outputs and then, if `save`, the tensors that backward needs."""
    x = inputs[0]
    operation = operation_for((network, batch_first, dropout, stateful), x.dtype, x.device)
    operation.check_storages(inputs)
    rows = lengths, batch_sizes, resets, mask, seed
    return operation.forward(inputs, rows, save, repeatable=save)


@torch.library.custom_op("rnnprims::backward", mutates_args=())
def backward(
    network: str,
    batch_first: bool,
    dropout: float,
    stateful: bool,
    inputs: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    resets: Tensor | None,
    mask: Tensor | None,
    saved: Sequence[Tensor],
    incoming: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the inputs that are `wanted`, from those of the outputs."""
    x = inputs[0]
    operation = operation_for((network, batch_first, dropout, stateful), x.dtype, x.device)
    operation.check_storages(inputs)
    rows = lengths, batch_sizes, resets, mask, None
    gradients = operation.backward(inputs, rows, saved, incoming, wanted)
    pairs = zip(gradients, inputs, strict=True)
    return [g.to(tensor.dtype).contiguous() for g, tensor in pairs if g is not None]


@torch.library.custom_op("rnnprims::serve", mutates_args=())
def serve(
    network: str,
    batch_first: bool,
    dropout: float,
    stateful: bool,
    inputs: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    resets: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    freezer: str,
) -> list[Tensor]:
    """The outputs of a frozen module."""
    settings, count = (network, batch_first, dropout, stateful), len(blueprint.find(network).names)
    return frozen.by_key[freezer].run(
        settings, inputs, 1 + count, (lengths, batch_sizes, resets, mask, seed)
    )


@torch.library.custom_op("rnnprims::refuse_training", mutates_args=())
def refuse_training(incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The backward of `serve`. The compiler traces it at once, but it raises only if it is run."""
    frozen.refuse_training()


@forward.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    settings, (inputs, _, batch_sizes, *_, save) = arguments[:4], arguments[4:]
    x = inputs[0]
    blueprint.keep(settings[0])
    operation = operation_for(settings, x.dtype, x.device)
    desc, stateful = operation.desc, settings[-1]
    if batch_sizes is None:
        batch = [x.shape[0 if desc.batch_first else 1]] if x.dim() == 3 else []
    elif stateful:
        batch = [inputs[1 + len(operation.blueprint.names)].shape[1]]
    else:
        batch = [torch.library.get_ctx().new_dynamic_size()]
    cells = desc.num_layers * desc.num_directions
    shapes = [(*x.shape[:-1], desc.output_size), *((cells, *batch, n) for n in desc.state_sizes)]
    if operation.blueprint.one_step:
        shapes = [(*x.shape[:-1], n) for n in desc.state_sizes]
    outputs = [x.new_empty(shape, dtype=operation.data_dtype) for shape in shapes]
    if save:
        # These sizes are the engine's business. A graph that knew them would be tied to one
        # shape, one machine and one release.
        size = torch.library.get_ctx().new_dynamic_size
        outputs += [x.new_empty(size(), dtype=torch.uint8) for _ in range(N_SAVED - 1)]
        outputs.append(torch.empty(size(), dtype=torch.int64, device="cpu"))
    return outputs


@serve.register_fake
def _serve_shapes(*arguments: Any) -> list[Tensor]:
    return [y.to(ARITHMETIC[y.dtype]) for y in _forward_shapes(*arguments[:-1], False)]


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    inputs, *_, wanted = arguments[4:]
    pairs = zip(inputs, wanted, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, wants in pairs if wants]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings, (tensors, *rows, save) = inputs[:4], inputs[4:]
    if not save:
        raise RuntimeError(
            "rnnprims: this graph was traced without gradients, so run it under torch.no_grad(), "
            "or trace it again with gradients enabled"
        )
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*rows, *output[-N_SAVED:], *tensors)


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    rows, tensors = ctx.saved_tensors[:_N_ROWS], list(ctx.saved_tensors[_N_ROWS:])
    saved, inputs, incoming = tensors[:N_SAVED], tensors[N_SAVED:], incoming[:-N_SAVED]
    if torch.is_grad_enabled():  # under create_graph
        gradients = emitter.backward(ctx.settings, inputs, rows, incoming, ctx.wanted)
    else:
        found = backward(*ctx.settings, inputs, *rows[:-1], saved, incoming, ctx.wanted)
        gradients = emitter.spread(found, ctx.wanted)
    return None, None, None, None, gradients, *[None] * _N_ROWS, None


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[4])


def _refuse(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    gradients = refuse_training(incoming, ctx.saved_tensors)
    return None, None, None, None, gradients, *[None] * _N_ROWS, None


refuse_training.register_fake(
    lambda _, inputs: [tensor.new_empty(tensor.shape) for tensor in inputs]
)
forward.register_autograd(_differentiate, setup_context=_save)
serve.register_autograd(_refuse, setup_context=_save_inputs)

"""The operation as operators of torch.library, for torch.compile.

All are pure functions of their arguments, which start with those of an `Operation`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.conf.ports import RESULT, Sizes, data_ports
from rnnprims.torch import blueprint, emitter, frozen
from rnnprims.torch.engines import operation_for
from rnnprims.torch.operation import N_SAVED, Settings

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
    freezer: str,
) -> list[Tensor]:
    """The outputs and then, if `save`, the tensors that backward needs. A frozen module gives the
    key of its `freezer`, and saves nothing."""
    settings, x = Settings(network, batch_first, dropout, stateful), inputs[0]
    rows = lengths, batch_sizes, resets, mask, seed
    if freezer:
        first_state = 1 + len(blueprint.find(network).names)
        return frozen.by_key[freezer].run(settings, inputs, first_state, rows)
    operation = operation_for(settings, x.dtype, x.device)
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
    if not saved:  # here, since the compiler traces a frozen module's backward even if none runs
        frozen.refuse_training()
    x = inputs[0]
    operation = operation_for(Settings(network, batch_first, dropout, stateful), x.dtype, x.device)
    rows = lengths, batch_sizes, resets, mask, None
    gradients = operation.backward(inputs, rows, saved, incoming, wanted)
    pairs = zip(gradients, inputs, strict=True)
    return [g.to(tensor.dtype).contiguous() for g, tensor in pairs if g is not None]


@forward.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    settings, (inputs, _, batch_sizes, *_, save, freezer) = Settings(*arguments[:4]), arguments[4:]
    x, ctx = inputs[0], torch.library.get_ctx()
    blueprint.keep(settings.network)
    operation = operation_for(settings, x.dtype, x.device)
    # An x of the wrong shape is refused when the call runs.
    forms = operation.convention.forms
    form = next((each for each in forms if x.dim() == 1 + len(each.sequence)), forms[0])
    sizes = form.sizes(x.shape)
    if batch_sizes is not None:
        first_state = 1 + len(operation.blueprint.names)
        batch: Any = inputs[first_state].shape[1] if settings.stateful else ctx.new_dynamic_size()
        form, sizes = forms[-1], Sizes(batch_sizes.shape[0], batch, x.shape[0])
    results = [port for port in data_ports(operation.desc, form) if port.usage & RESULT]
    shapes = [sizes.of(port.axes) for port in results[operation.blueprint.one_step :]]
    dtype = operation.dtype if freezer else operation.data_dtype
    outputs = [x.new_empty(shape, dtype=dtype) for shape in shapes]
    if save:
        # These sizes are the engine's business. A graph that knew them would be tied to one
        # shape, one machine and one release.
        outputs += [
            x.new_empty(ctx.new_dynamic_size(), dtype=torch.uint8) for _ in range(N_SAVED - 1)
        ]
        outputs.append(torch.empty(ctx.new_dynamic_size(), dtype=torch.int64, device="cpu"))
    return outputs


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    inputs, *_, wanted = arguments[4:]
    pairs = zip(inputs, wanted, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, wants in pairs if wants]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings, (tensors, *rows, save, freezer) = Settings(*inputs[:4]), inputs[4:]
    if not (save or freezer):
        raise RuntimeError(
            "rnnprims: this graph was traced without gradients, so run it under torch.no_grad(), "
            "or trace it again with gradients enabled"
        )
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.n_outputs = len(output) - N_SAVED * save
    ctx.save_for_backward(*rows, *output[ctx.n_outputs :], *tensors)


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    rows, tensors = ctx.saved_tensors[:_N_ROWS], list(ctx.saved_tensors[_N_ROWS:])
    n_saved = len(incoming) - ctx.n_outputs
    saved, inputs, incoming = tensors[:n_saved], tensors[n_saved:], incoming[: ctx.n_outputs]
    if saved and torch.is_grad_enabled():  # under create_graph
        gradients = emitter.backward(ctx.settings, inputs, rows, incoming, ctx.wanted)
    else:
        found = backward(*ctx.settings, inputs, *rows[:-1], saved, incoming, ctx.wanted)
        gradients = emitter.spread(found, ctx.wanted)
    return None, None, None, None, gradients, *[None] * _N_ROWS, None, None


forward.register_autograd(_differentiate, setup_context=_save)

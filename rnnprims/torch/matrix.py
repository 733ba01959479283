"""A `MatrixProgram` on tensors: the kernels with their autograd function, or a plain loop."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnprims.cells import expr
from rnnprims.cells.matrix import LETTERS, Axes, MatrixProgram, has
from rnnprims.conf.matrix import TILED, MatrixPass, MatrixSizes
from rnnprims.conf.target import host_target
from rnnprims.engine import MatrixEntry
from rnnprims.primitive.engines import engine_named
from rnnprims.runtime import forks
from rnnprims.torch import context, emitter
from rnnprims.torch.storage import check_storage


class MatrixCall(NamedTuple):
    """All but the tensors, whose shapes must be those that the sizes give."""

    program: MatrixProgram
    sizes: MatrixSizes
    dtypes: tuple[torch.dtype, ...]  # of what is returned
    scalars: tuple[float, ...] = ()
    reverse: bool = False


def run_matrix(call: MatrixCall, given: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs, and then the last states."""
    if context.route(given) != context.EAGER or 0 in call.sizes:
        return _loop(call, given)
    dtypes = {*call.dtypes, *[tensor.dtype for tensor in given]}
    lacks_half = torch.float16 in dtypes and given[0].is_cpu and host_target().name == "portable"
    if lacks_half or (torch.float64 in dtypes and len(dtypes) > 1):
        wide = functools.reduce(torch.promote_types, dtypes, torch.float32)
        same = call._replace(dtypes=(wide,) * len(call.dtypes))
        return [*map(Tensor.to, run_matrix(same, [t.to(wide) for t in given]), call.dtypes)]
    if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in given]):
        return _MatrixRecurrence.apply(call, *given)
    return _forward(call, given)


@functools.lru_cache(256)
@forks.prepares
def _bind(
    program: MatrixProgram, dtypes: tuple[torch.dtype, ...], device: torch.device, is_cuda: bool,
    *backward: Any,
) -> tuple[MatrixPass, MatrixEntry]:  # fmt: skip
    plan = MatrixPass(program, [str(dtype).removeprefix("torch.") for dtype in dtypes], *backward)
    engine = engine_named("cuda" if is_cuda else "cpu")
    return plan, engine.bind_matrix(plan, torch.empty(0, device=device))


def _readable(call: MatrixCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that are given, and perhaps the gradients of what is returned."""
    names = [port.name for port in call.program.given] + ["gradient"] * len(call.dtypes)
    for name, tensor in zip(names, tensors, strict=False):
        check_storage(name, tensor)
    return [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]


def _forward(call: MatrixCall, given: Sequence[Tensor]) -> Sequence[Tensor]:
    (program, sizes, dtypes, scalars, reverse), given = call, _readable(call, given)
    x, every = given[0], (*[tensor.dtype for tensor in given], *dtypes)
    pairs = zip(program.returned, dtypes, strict=True)
    returned = [x.new_empty(sizes.shape(axes), dtype=dtype) for axes, dtype in pairs]
    _, entry = _bind(program, every, x.device, x.is_cuda)
    entry(sizes, given + returned, scalars, reverse, torch.get_num_threads())
    return returned


def zeros_for(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """They take the memory of one row."""
    return like.new_zeros(shape[-1:], dtype=dtype).expand(shape)


class _MatrixRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: MatrixCall, *given: Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*given)
        ctx.set_materialize_grads(False)
        return tuple(_forward(call, given))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward
            return torch.compiler.disable(_MatrixRecurrence.backward)(ctx, *incoming)
        call, given, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        (program, sizes, dtypes, scalars, reverse), x = call, given[0]
        if not context.is_first_derivative(x, incoming):
            loop = functools.partial(_loop, call)
            return None, *emitter.differentiate(loop, given, incoming, wanted)
        slopes = [
            zeros_for(x, sizes.shape(axes), dtype) if slope is None else slope
            for slope, axes, dtype in zip(incoming, program.returned, dtypes, strict=True)
        ]
        arrays = _readable(call, [*given, *slopes])
        single = "".join([letter for letter in "ngh" if getattr(sizes, letter) == 1])
        dtypes = tuple([array.dtype for array in arrays])
        plan, entry = _bind(program, dtypes, x.device, x.is_cuda, wanted, single)
        parts, found = dict(zip(TILED, entry.parts(sizes), strict=True)), []
        likes = [array for array, wants in zip(arrays, wanted, strict=False) if wants]
        for like, (_, dtype, lacks) in zip(likes, plan.arrays[len(arrays) :], strict=True):
            shape = *map(parts.__getitem__, lacks), *like.shape
            found.append(
                x.new_zeros(shape, dtype=getattr(torch, dtype)) if lacks else torch.empty_like(like)
            )
        entry(sizes, arrays + found, scalars, reverse, torch.get_num_threads())
        for index, like in enumerate(likes):
            if found[index].dim() > like.dim():
                terms = found[index].view(-1, *like.shape)
                found[index] = terms.sum(0) if len(terms) > 1 else terms[0]
        return None, *emitter.spread(found, wanted)


def _loop(call: MatrixCall, given: Sequence[Tensor]) -> list[Tensor]:
    """On PyTorch's own operators. Every value has all axes but time, in their order."""
    program, sizes, dtypes, scalars, reverse = call
    is_wide = any(tensor.dtype is torch.float64 for tensor in given)
    dtype = torch.float64 if is_wide else torch.float32

    def order(axes: Axes) -> tuple[list[int], list[int]]:
        letters = "".join(axes)
        full = [size if a in letters else 1 for a, size in zip(LETTERS, sizes, strict=True)]
        return full, [LETTERS.index(a) for a in letters + "".join(sorted({*LETTERS} - {*letters}))]

    def opened(tensor: Tensor, axes: Axes) -> Any:
        full, places = order(axes)
        tensor = tensor.to(dtype).reshape([full[place] for place in places])
        steps = tensor.movedim([*range(len(LETTERS))], places).unbind()
        return steps if has(axes, "t") else steps * max(sizes.t, 1)

    def closed(steps: list[Tensor], axes: Axes, dtype: torch.dtype) -> Tensor:
        full, places = order(axes)
        spread = [step.expand(full[1:]) for step in steps]
        tensor = torch.stack(spread) if steps else given[0].new_zeros(full)
        return tensor.permute(places).reshape(sizes.shape(axes)).to(dtype).contiguous()

    inputs = [opened(tensor, port.axes) for tensor, port in zip(given, program.given, strict=True)]
    states = [steps[0] for steps in inputs[: len(program.new)]]
    nodes, every = expr.walk([*program.new, *program.results]), []
    for time in range(sizes.t)[:: -1 if reverse else 1]:
        now, values = states + [steps[time] for steps in inputs[len(states) :]], {}
        for node in nodes:
            args = [values[arg] for arg in node.args]
            if node.op == "load" and node.payload.buffer == "given":
                values[node] = now[node.payload.number]
            elif node.op in ("load", "constant"):
                number = scalars[node.payload.number] if node.op == "load" else node.payload
                values[node] = given[0].new_full([1] * (len(LETTERS) - 1), number, dtype=dtype)
            elif node.op == "inner_sum":
                values[node] = args[0].expand(-1, -1, -1, sizes.i, -1).sum(3, keepdim=True)
            else:
                values[node] = emitter.OPERATIONS[node.op](*args)
        states = [values[value] for value in program.new]
        every.append([values[value] for value in program.results])
    every = every[::-1] if reverse else every
    returned = [[step[index] for step in every] for index in range(len(program.outputs))]
    return [*map(closed, returned + [[state] for state in states], program.returned, dtypes)]

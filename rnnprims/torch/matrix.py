"""A `MatrixProgram` on tensors: the kernels with their autograd function, their operators for
torch.compile, and a plain loop for whatever must see PyTorch's own."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnprims.cells import expr
from rnnprims.cells.matrix import LETTERS, Axes, MatrixProgram, count_slots
from rnnprims.cells.state_space import program_named
from rnnprims.conf.matrix import MatrixPass, MatrixSizes
from rnnprims.conf.target import host_target
from rnnprims.engine import MatrixEntry
from rnnprims.primitive.engines import engine_named
from rnnprims.runtime import forks
from rnnprims.torch import context, emitter
from rnnprims.torch.storage import check_storage

_REVERSED = "reversed "
_named: dict[str, MatrixProgram] = {}


class MatrixCall(NamedTuple):
    """All but the tensors, whose shapes must be those that the sizes give."""

    program: MatrixProgram
    sizes: MatrixSizes
    scalars: Sequence[float] = ()
    reverse: bool = False


def run_matrix(call: MatrixCall, given: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs, and then the last states."""
    if context.route(given) != context.EAGER or 0 in call.sizes:
        return _loop(call, given)
    if torch.is_grad_enabled():
        for tensor in given:
            if tensor.requires_grad:
                return _MatrixRecurrence.apply(call, *given)
    return _forward(call, given)


def name_of(program: MatrixProgram) -> str:
    """For `run_named`. It is the same in every process, as the keys of blueprints are."""
    text = f"{program.listing} {program.n_scalars}"
    _named.setdefault(name := hashlib.sha256(text.encode()).hexdigest()[:32], program)
    return name


def run_named(
    name: str, sizes: MatrixSizes, scalars: Sequence[float], given: Sequence[Tensor],
    reverse: bool = False,
) -> Sequence[Tensor]:  # fmt: skip
    """The same for a `name_of` or a `program_named`. torch.compile holds it as one operator."""
    name = _REVERSED * reverse + name
    is_compiled = (
        torch.compiler.is_dynamo_compiling() and context.route(given) != context.TRANSFORMED
    )
    if is_compiled and min(sizes) > 0:
        return _forward_operator(name, [*sizes], [*scalars], given)
    return run_matrix(_call_named(name, sizes, scalars), given)


def zeros_for(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """They take the memory of one row."""
    return like.new_zeros(shape[-1:], dtype=dtype).expand(shape)


@functools.lru_cache(256)
@forks.prepares
def _bind(
    program: MatrixProgram, dtypes: tuple[torch.dtype, ...], device: torch.device, is_cuda: bool,
    *backward: Any,
) -> tuple[MatrixPass, MatrixEntry]:  # fmt: skip
    plan = MatrixPass(program, [str(dtype).removeprefix("torch.") for dtype in dtypes], *backward)
    engine = engine_named("cuda" if is_cuda else "cpu")
    return plan, engine.bind_matrix(plan, torch.empty(0, device=device))


def _readable(call: MatrixCall, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
    """Those that are given and perhaps the results' gradients, as kernels take them; and the types
    of the former. No kernel mixes float64 with others, and some CPUs cannot convert float16."""
    ports, dtypes = call.program.given, tuple([tensor.dtype for tensor in tensors])
    for index, tensor in enumerate(tensors):
        check_storage(ports[index].name if index < len(ports) else "gradient", tensor)
    lacks_half = torch.float16 in dtypes and tensors[0].is_cpu and host_target().name == "portable"
    if lacks_half or torch.float64 in dtypes:
        wide = torch.float64 if torch.float64 in dtypes else torch.float32
        tensors, dtypes = [tensor.to(wide) for tensor in tensors], (wide,) * len(ports)
    return [t.resolve_neg() if t.is_neg() else t for t in tensors], dtypes[: len(ports)]


def _new_results(call: MatrixCall, given: Sequence[Tensor]) -> list[Tensor]:
    return [given[like].new_empty(call.sizes.shape(axes)) for axes, like in call.program.returned]


def _forward(call: MatrixCall, given: Sequence[Tensor]) -> list[Tensor]:
    (program, sizes, scalars, reverse), (arrays, dtypes) = call, _readable(call, given)
    _, entry = _bind(program, dtypes, given[0].device, given[0].is_cuda)
    results = _new_results(call, arrays)
    entry(sizes, arrays + results, scalars, reverse, torch.get_num_threads())
    pairs = zip(results, program.returned, strict=True)
    return [r if r.dtype is given[k].dtype else r.to(given[k].dtype) for r, (_, k) in pairs]


def _backward(
    call: MatrixCall, given: Sequence[Tensor], slopes: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    """The gradients that are wanted, perhaps in a wider type."""
    (program, sizes, scalars, reverse), x = call, slopes[0]
    for (name, axes), tensor in zip(program.given, given, strict=True):  # `.data` may have been set
        if tensor.shape != sizes.shape(axes) or tensor.device != x.device:
            raise RuntimeError(
                f"{name}: expected shape {sizes.shape(axes)} on {x.device}, as in the forward "
                f"pass, found {tuple(tensor.shape)} on {tensor.device}"
            )
    slopes = [g.to(given[k].dtype) for g, (_, k) in zip(slopes, program.returned, strict=True)]
    arrays, dtypes = _readable(call, [*given, *slopes])
    single = "".join([letter for letter in "ngh" if getattr(sizes, letter) == 1])
    plan, entry = _bind(program, dtypes, x.device, x.is_cuda, tuple(wanted), single)
    parts, found = entry.parts(sizes), []
    likes = [array for array, wants in zip(arrays, wanted, strict=False) if wants]
    for like, (_, dtype, lacks) in zip(likes, plan.arrays[len(arrays) :], strict=True):
        shape, kind = (*map(parts.__getitem__, lacks), *like.shape), getattr(torch, dtype)
        found.append(x.new_zeros(shape, dtype=kind) if lacks else torch.empty_like(like))
    entry(sizes, arrays + found, scalars, reverse, torch.get_num_threads())
    for index, like in enumerate(likes):
        if found[index].dim() > like.dim():
            terms = found[index].view(-1, *like.shape)
            found[index] = terms.sum(0) if len(terms) > 1 else terms[0]
    return found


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
        if not context.is_first_derivative(given[0], incoming):
            loop = functools.partial(_loop, call)
            return None, *emitter.differentiate(loop, given, incoming, wanted)
        slopes = [
            zeros_for(given[0], call.sizes.shape(axes), given[like].dtype) if g is None else g
            for g, (axes, like) in zip(incoming, call.program.returned, strict=True)
        ]
        return None, *emitter.spread(_backward(call, given, slopes, wanted), wanted)


def _call_named(name: str, sizes: Sequence[int], scalars: Sequence[float]) -> MatrixCall:
    own = name.removeprefix(_REVERSED)
    program = _named.get(own) or program_named(own)
    return MatrixCall(program, MatrixSizes(*sizes), scalars, own != name)


@torch.library.custom_op("rnnprims::matrix_forward", mutates_args=())
def _forward_operator(
    name: str, sizes: Sequence[int], scalars: Sequence[float], given: Sequence[Tensor]
) -> list[Tensor]:
    return _forward(_call_named(name, sizes, scalars), given)


@torch.library.custom_op("rnnprims::matrix_backward", mutates_args=())
def _backward_operator(
    name: str, sizes: Sequence[int], scalars: Sequence[float], given: Sequence[Tensor],
    slopes: Sequence[Tensor], wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    found = _backward(_call_named(name, sizes, scalars), given, slopes, wanted)
    likes = itertools.compress(given, wanted)
    return [g.to(like.dtype).contiguous() for g, like in zip(found, likes, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, ctx.wanted = inputs[:3], [tensor.requires_grad for tensor in inputs[3]]
    ctx.save_for_backward(*inputs[3])


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    given, wanted = ctx.saved_tensors, ctx.wanted
    if torch.is_grad_enabled():  # under create_graph
        loop = functools.partial(_loop, _call_named(*ctx.call))
        found = emitter.differentiate(loop, given, incoming, wanted)
    else:
        found = emitter.spread(_backward_operator(*ctx.call, given, incoming, wanted), wanted)
    return None, None, None if ctx.call[2] else [], found  # PyTorch takes [] for a list of tensors


_forward_operator.register_fake(lambda *given: _new_results(_call_named(*given[:3]), given[3]))
_forward_operator.register_autograd(_differentiate, setup_context=_save)
_backward_operator.register_fake(
    lambda *given: [like.new_empty(like.shape) for like in itertools.compress(given[3], given[5])]
)


def _loop(call: MatrixCall, given: Sequence[Tensor]) -> list[Tensor]:
    """On PyTorch's own operators. Every value has all axes but time, in their order."""
    program, sizes, scalars, reverse = call
    is_wide = any(tensor.dtype is torch.float64 for tensor in given)
    dtype = torch.float64 if is_wide else torch.float32

    def order(axes: Axes) -> tuple[list[int], list[int]]:
        """With a last axis, s, for the slots."""
        letters = "".join([a if a.isalpha() else "s" for a in axes if a not in " 1"])
        counts = zip(every := f"{LETTERS}s", (*sizes, count_slots(axes)), strict=True)
        full = [size if a in letters else 1 for a, size in counts]
        return full, [every.index(a) for a in letters + "".join(sorted({*every} - {*letters}))]

    def opened(tensor: Tensor, axes: Axes) -> Any:
        full, places = order(axes)
        tensor = tensor.to(dtype).reshape([full[place] for place in places])
        steps = [step.unbind(-1) for step in tensor.movedim([*range(len(full))], places).unbind()]
        return steps if "t" in axes else steps * max(sizes.t, 1)

    def closed(steps: list[Any], axes: Axes, like: int) -> Tensor:
        full, places = order(axes)
        spread = [torch.stack([slot.expand(full[1:-1]) for slot in step], -1) for step in steps]
        tensor = torch.stack(spread) if steps else given[0].new_zeros(full)
        return tensor.permute(places).reshape(sizes.shape(axes)).to(given[like].dtype).contiguous()

    inputs = [opened(tensor, port.axes) for tensor, port in zip(given, program.given, strict=True)]
    states = [steps[0] for steps in inputs[: len(program.new)]]
    nodes = expr.walk([*program.new, *program.results])
    every: list[Any] = []
    for time in range(sizes.t)[:: -1 if reverse else 1]:
        now, values = states + [steps[time] for steps in inputs[len(states) :]], dict[Any, Any]()
        for node in nodes:
            args = [values[arg] for arg in node.args]
            if node.op == "load" and node.payload.buffer == "given":
                values[node] = now[node.payload.number][node.payload.slot]
            elif node.op == "custom":
                values[node] = emitter.with_rule(node, values, *torch.broadcast_tensors(*args[:2]))
            elif node.op in ("load", "constant", "incoming"):
                number = scalars[node.payload.number] if node.op == "load" else node.payload
                number = 1 if number is None else number
                values[node] = given[0].new_full([1] * (len(LETTERS) - 1), number, dtype=dtype)
            elif node.op == "inner_sum":
                values[node] = args[0].expand(-1, -1, -1, sizes.i, -1).sum(3, keepdim=True)
            else:
                values[node] = emitter.OPERATIONS[node.op](*args)
        states = [[values[value]] for value in program.new]
        every.append([[] for _ in program.outputs])
        for (index, _), value in zip(program.slots, program.results, strict=True):
            every[-1][index].append(values[value])
    every = every[::-1] if reverse else every
    returned = [[step[index] for step in every] for index in range(len(program.outputs))]
    returned += [[state] for state in states]
    return [closed(steps, *each) for steps, each in zip(returned, program.returned, strict=True)]

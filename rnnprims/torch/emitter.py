"""A traced cell as plain PyTorch operations, which PyTorch can record, batch and differentiate.

It takes and gives what an `Operation` does, and draws the same dropout masks. It applies
`unflatten` only to weights, since the older ONNX exporter takes its result's shape for a constant.
"""

import contextlib
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from rnnprims.cells import dropout as masks
from rnnprims.cells import expr
from rnnprims.cells.evaluation import run_stages
from rnnprims.cells.program import DRAWS, Origin, Place, Program, Stage
from rnnprims.conf.checks import checked_lengths, find_form
from rnnprims.conf.desc import RnnDesc, programs_of, units_of
from rnnprims.conf.ports import COLUMN, data_ports, sequence_forms
from rnnprims.torch import blueprint, context, traced_loop
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.operation import Rows, Settings

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "where")},
    **{name: getattr(torch, name) for name in expr.FUNCTIONS},
    "mean": lambda value: value.mean(-1, keepdim=True) if value.dim() else value,
    "less": operator.lt,
    "less_equal": operator.le,
    "stop": Tensor.detach,
}


def forward(settings: Settings, inputs: Sequence[Tensor], rows: Rows) -> list[Tensor]:
    with contextlib.ExitStack() as stack:
        if context.autocast_dtype(inputs[0]):
            stack.enter_context(torch.autocast(inputs[0].device.type, enabled=False))
        if torch.jit.is_tracing():  # it takes each check of a shape for a branch on data
            quiet = warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)
            stack.enter_context(quiet)
        dtype = ARITHMETIC[inputs[0].dtype]
        inputs = [tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in inputs]
        return _forward(settings, inputs, rows)


def backward(
    settings: Settings,
    inputs: Sequence[Tensor],
    rows: Rows,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    return differentiate(lambda views: forward(settings, views, rows), inputs, incoming, wanted)


def differentiate(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Runs a forward pass again, and has autograd differentiate it."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be another, or follow from another. Views keep their gradients apart.
        views = [tensor.view_as(tensor) for tensor in inputs]
        pairs = zip(function(views), incoming, strict=True)
        used = [(y, gradient) for y, gradient in pairs if gradient is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, slopes = zip(*used, strict=True)
    leaves = [view for view, wants in zip(views, wanted, strict=True) if wants]
    found = torch.autograd.grad(outputs, leaves, slopes, None, create_graph, allow_unused=True)
    pairs = zip(found, leaves, strict=True)
    return spread([torch.zeros_like(leaf) if g is None else g for g, leaf in pairs], wanted)


def spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of the inputs that are wanted, with None for each of the others."""
    remaining = iter(gradients)
    return [next(remaining) if wants else None for wants in wanted]


def _forward(settings: Settings, inputs: list[Tensor], rows: Rows) -> list[Tensor]:
    """Brings each form of a call to x of (T, N, C), and its results back."""
    network, batch_first, dropout, stateful = settings
    lengths, batch_sizes, resets, mask, seed = rows
    plan = blueprint.find(network)
    desc, first_state = plan.desc, 1 + len(plan.names)
    last_state = first_state + stateful * len(desc.state_sizes)
    x, states, sides = inputs[0], inputs[first_state:last_state], inputs[last_state:]
    weights = plan.plain_weights(inputs[1:first_state], torch.cat)
    if plan.one_step:
        x, states = x[None], [state[None] for state in states]
    if batch_sizes is not None:
        batch: Any = batch_sizes[0] if torch.jit.is_tracing() else int(batch_sizes[0])
        real = torch.arange(batch, device="cpu") < batch_sizes[:, None]
        lengths, places = real.sum(0), real.flatten().nonzero()[:, 0].to(x.device)
        x = x.new_zeros(real.numel(), x.shape[-1]).index_copy(0, places, x)
        x = x.reshape(*real.shape, x.shape[-1])
    elif batch_first and x.dim() == 3:
        x = x.transpose(0, 1)
    flags = {n: f for n, f in (("resets", resets), ("mask", mask)) if f is not None}
    check_shapes(plan, x.shape, states, lengths, sides, flags)

    batched = x.dim() == 3
    if not batched:
        x, states = x[:, None], [state[:, None] for state in states]
    steps, batch = x.shape[:2]
    states = states or [x.new_zeros(len(weights), batch, width) for width in desc.state_sizes]
    widths = enumerate(plan.interface.side_input_sizes)
    per_step = {f"side {i}": sides[i].reshape(steps, batch, width or 1) for i, width in widths}
    active = None if lengths is None else _positions(x, 0) < lengths.to(x.device).reshape(-1, 1)
    for name, given in flags.items():  # beyond a row's length, neither counts
        given = given.to(x.device).reshape(steps, batch, 1)
        per_step[name] = given if active is None else given & active
    active = per_step.pop("mask", active)
    if active is not None:
        x = torch.where(active, x, 0)  # or a NaN would reach the gradient of its weights
        per_step["active"] = active

    y, *states = _layers(network, weights, x, states, per_step, dropout, seed)
    if plan.n_side_outputs:  # which are time-major, with N on the axis where states have it
        y, *others = (part.contiguous() for part in y.split(plan.interface.output_sizes, 2))
        states = others + states
    if not batched:
        y, states = y[:, 0], [state[:, 0] for state in states]
    elif batch_sizes is not None:
        y = y.flatten(0, 1).index_select(0, places)
    elif batch_first:
        y = y.transpose(0, 1).contiguous()
    return [state[0] for state in states] if plan.one_step else [y, *states]


def check_shapes(
    plan: blueprint.Blueprint, x_shape: Any, states: list[Tensor], lengths: Tensor | None,
    sides: list[Tensor], flags: dict[str, Tensor],
) -> None:  # fmt: skip
    """For a time-major x. PyTorch would broadcast many of these mistakes."""
    desc = plan.desc
    form, sizes = find_form(sequence_forms(desc), desc.input_size, x_shape, name="input")
    if lengths is not None and (values := context.values_of(lengths)) is not None:
        checked_lengths(values, sizes)
    given = {"state": states, "side_inputs": sides} | {name: [f] for name, f in flags.items()}
    if lengths is not None:  # that of a single sequence may be a bare number
        given["lengths"] = [lengths if lengths.dim() or len(x_shape) > 2 else lengths[None]]
    for port in data_ports(desc, form):
        if tensors := given.get(port.role):
            found, shape = tuple(tensors[port.index or 0].shape), sizes.of(port.axes)
            wanted = (*shape, 1) if port.usage & COLUMN and len(found) > len(shape) else shape
            if len(found) != len(wanted) or found != wanted:
                raise ValueError(f"{port.name}: expected shape {shape}, found {found}")


def _positions(tensor: Tensor, axis: int) -> Tensor:
    """The indices along one of three axes, which broadcast along the other two."""
    shape = [-1 if index == axis else 1 for index in range(3)]
    return torch.arange(tensor.shape[axis], device=tensor.device).reshape(shape)


def _layers(
    network: str,
    weights: Sequence[dict[str, Any]],
    x: Tensor,
    states: list[Tensor],
    per_step: dict[str, Tensor],
    dropout: float,
    seed: Tensor | None,
) -> list[Tensor]:
    desc = blueprint.find(network).desc
    sources, finals = [x] * desc.num_directions, []
    for layer in range(desc.num_layers):
        outputs = []
        for side, source in enumerate(sources):
            index = layer * desc.num_directions + side
            initial = [state[index] for state in states]
            given = per_step | _keys(desc, seed, index, x)
            y, *final = _recurrence(network, side == 1, weights[index], source, initial, given)
            outputs.append(y)
            finals.append(final)
        last = layer == desc.num_layers - 1
        joined = last or desc.merge == "each_layer"
        summed = joined and desc.direction == "bi_sum"
        y = outputs[0] + outputs[1] if summed else torch.cat(outputs, 2)
        if seed is not None and dropout and not last:
            key = masks.row_key(
                seed & 2**32 - 1, seed >> 32, layer, *(_positions(y, a) for a in (0, 1))
            )
            kept = masks.draw(key, _positions(y, 2)) >= masks.threshold(dropout)
            y = torch.where(kept, y * masks.scale(dropout), 0)
        sources = [y] * len(outputs) if joined else list(y.chunk(len(outputs), 2))
    return [y, *map(torch.stack, zip(*finals, strict=True))]


def _keys(desc: RnnDesc, seed: Tensor | None, cell: int, x: Tensor) -> dict[str, Tensor]:
    """The random keys of a cell's own dropout masks, each (T, N, 1), by their name in `DRAWS`."""
    if seed is None or programs_of(desc, training=True)[0].find_part("keys") is None:
        return {}
    time, row = _positions(x, 0), _positions(x, 1)
    return {
        buffer: masks.cell_key(seed & 2**32 - 1, seed >> 32, cell, when, row)
        for buffer, when in zip(DRAWS, (time, torch.full_like(time, masks.ANY_TIME)), strict=True)
    }


def _recurrence(
    network: str,
    second: bool,
    weights: dict[str, Tensor],
    x: Tensor,
    states: list[Tensor],
    per_step: dict[str, Tensor],
) -> list[Tensor]:
    """All outputs side by side, and the final states, of one direction of one layer."""
    desc = (plan := blueprint.find(network)).desc
    program, backwards = programs_of(desc, True)[second], second or desc.direction == "r2l"
    shared, per_step = _step_weights(plan, program, weights, x), dict(per_step)
    for number, part in enumerate(program.parts):
        if origins := part.layer_origins:
            if origins[0].name in weights:
                sums = x @ _matrix(weights, origins, x.shape[2], units_of(desc, part)).flatten(1)
            else:
                sums = torch.cat([x] * part.slots, 2)
            bias = shared.pop(f"sums {number}", None)
            per_step[f"sums {number}"] = sums if bias is None else sums + bias
    if program.interface or program.find_part("x") is not None:
        per_step["x"] = x
    shared["blank"] = x.new_zeros(x.shape[1], sum(plan.interface.output_sizes))
    order = _mirrored_pieces(per_step["resets"]) if backwards and "resets" in per_step else None

    def mirror(sequence: Tensor) -> Tensor:
        if order is None:
            return sequence.flip(0) if backwards else sequence
        rows = sequence.flatten(2)  # take_along_dim would tie an export to one T
        return rows.gather(0, order.expand_as(rows)).reshape(sequence.shape)

    # A mirrored piece still starts where its reset is.
    per_step = {name: t if name == "resets" else mirror(t) for name, t in per_step.items()}
    names = [*shared, *per_step]

    def advance(*groups: Sequence[Tensor]) -> list[Tensor]:
        shared, row, states = groups
        return step(network, second, names, [*shared, *row], list(states))

    loop = _loop if has_dynamic_steps(x.shape[0]) else _unroll
    if torch.jit.is_tracing():
        loop = traced_loop.run
    y, *states = loop(advance, list(shared.values()), list(per_step.values()), states)
    return [mirror(y), *states]


def _mirrored_pieces(resets: Tensor) -> Tensor:
    """The order of time that reverses each piece of a row, and keeps the pieces in their order."""
    return (resets.long().cumsum(0) * resets.shape[0] - _positions(resets, 0)).argsort(0)


def has_dynamic_steps(steps: Any) -> bool:
    """Whether T is a symbol in a program that is being exported."""
    return context.is_exporting() and not symbolic_shapes.has_static_value(steps)


def _unroll(
    advance: Any, shared: list[Tensor], sequences: list[Tensor], states: list[Tensor]
) -> list[Tensor]:
    """The last of `shared` has the shape of a row of y."""
    outputs = []
    for row in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        y, *states = advance(shared, row, states)
        outputs.append(y)
    return [torch.stack(outputs) if outputs else shared[-1][None][:0], *states]


def _loop(
    advance: Any, shared: list[Tensor], sequences: list[Tensor], states: list[Tensor]
) -> list[Tensor]:
    """`_unroll` as a `torch.while_loop`. That takes no tensors that share memory, so it clones."""

    def goes_on(time: Tensor, y: Tensor, *states: Tensor) -> Tensor:
        return time < steps

    def body(time: Tensor, y: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        row = [sequence.index_select(0, time[None])[0] for sequence in sequences]
        h, *new = advance(shared, row, states)
        return time + 1, y.index_copy(0, time[None], h[None]), *[state.clone() for state in new]

    start = sequences[0].new_zeros((), dtype=torch.int64)
    steps = start + sequences[0].shape[0]
    y = shared[-1].new_zeros(sequences[0].shape[0], *shared[-1].shape)
    return list(torch.while_loop(goes_on, body, (start, y, *map(torch.clone, states)))[1:])


def _matrix(weights: dict[str, Tensor], origins: Sequence[Origin], k: int, units: int) -> Tensor:
    """(K, slots, units)."""
    return torch.stack([weights[o.name][o.columns(units)][o.k : o.k + k] for o in origins], 1)


def _step_weights(
    plan: blueprint.Blueprint, program: Program, weights: dict[str, Tensor], x: Tensor
) -> dict[str, Tensor]:
    """Each stage's matrix, under its number; where each part's sums start; and the vectors."""
    shared, units = {}, [units_of(plan.desc, part) for part in program.parts]

    def row(origin: Origin | None, part: int) -> Tensor:
        if origin and origin.name in weights:
            return weights[origin.name][origin.columns(units[part])]
        return x.new_zeros(units[part])

    for index, stage in enumerate(program.stages):
        if stage.target is not None:
            k = plan.interface.states[0].width if stage.operand is None else units[stage.operand]
            shared[str(index)] = _matrix(weights, program.weights_of(stage), k, units[stage.target])
    for number, part in enumerate(program.parts):
        if any(origin and origin.name in weights for origin in part.bias_origins):
            shared[f"sums {number}"] = torch.cat([row(o, number) for o in part.bias_origins])
    for index, origin in enumerate(program.vector_rows[: program.n_vectors]):
        shared[f"vector {index}"] = row(origin, program.vector_places[index][0]).clone()
    return shared


def _products(operand: Tensor, matrix: Tensor, heads: int) -> Sequence[Tensor]:
    """The operand (N, K) times each slot of the matrix (K / heads, slots, units)."""
    if heads == 1:
        return (operand @ matrix.flatten(1)).chunk(matrix.shape[1], 1)
    by_head = (
        operand.reshape(operand.shape[0], heads, matrix.shape[0]),
        matrix.unflatten(2, (heads, -1)),
    )
    return torch.einsum("nak,ksau->snau", *by_head).flatten(2).unbind()


def step(
    network: str, second: bool, names: list[str], tensors: list[Tensor], states: list[Tensor]
) -> list[Tensor]:
    """One row of all outputs side by side, and the new states."""
    plan, given = blueprint.find(network), dict(zip(names, tensors, strict=True))
    desc, interface = plan.desc, plan.interface
    if "resets" in given:
        states = [torch.where(given["resets"], 0, state) for state in states]
    program, h, active = programs_of(desc, True)[second], states[0], given.get("active")

    def real(value: Tensor) -> Tensor:
        """A row that skips this step may compute a NaN from any number. So all that enters or
        leaves its equations is selected, which stops values and gradients alike."""
        return value if active is None else torch.where(active, value, 0)

    own = ("sums", "side", "vector", "x")
    given |= {name: real(value) for name, value in given.items() if name.startswith(own)}
    values = {Place("scalar", i): h.new_full((), v) for i, v in enumerate(program.scalars)}
    values |= {Place("vector", i): given[f"vector {i}"] for i in range(program.n_vectors)}
    for array, column, width, place in interface.states:
        values[Place("state", place)] = real(states[array][:, column : column + width])
    for array, column, width, place in interface.inputs:
        whole = given[f"side {array - 1}" if array else "x"]
        values[Place("gates", place)] = whole[:, column : column + width]
    for number, part in enumerate(program.parts):
        if (sums := given.get(f"sums {number}")) is not None:
            slots = enumerate(sums.split(units_of(desc, part), -1))
            values |= {Place("gates", number, slot): value for slot, value in slots}

    def products(index: int, operand: Tensor) -> Sequence[Tensor]:
        return [*map(real, _products(real(operand), given[str(index)], program.heads))]

    def compute(stage: Stage, node: expr.Expr, nodes: dict[expr.Expr, Tensor]) -> Tensor:
        if node.op in OPERATIONS:
            return OPERATIONS[node.op](*(nodes[arg] for arg in node.args))
        if node.op in ("constant", "incoming"):
            return h.new_full((), node.payload if node.op == "constant" else 1)
        units = stage.width or units_of(desc, program.parts[program.width_part(stage)])
        if node.op == "load":
            key = masks.site_key(given[node.payload.buffer], node.payload.slot)
            return masks.draw(key, torch.arange(units, device=h.device)).to(h.dtype)
        value, *source = (nodes[arg].expand(h.shape[0], units) for arg in node.args[:2])
        if node.op == "total":
            return value.sum(1, keepdim=True)
        return value if node.op == "spread" else with_rule(node, nodes, value, *source)

    results = run_stages(program, values.get, products, compute)
    groups = *results[: len(states)], [p for pieces in results[len(states) :] for p in pieces]
    *new, y = (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0] for pieces in groups)
    if active is None:
        return [y, *new]
    kept = [torch.where(active, *pair) for pair in zip(new, states, strict=True)]
    return [real(y), *kept]


def with_rule(
    node: expr.Expr, nodes: dict[expr.Expr, Tensor], value: Tensor, source: Tensor
) -> Tensor:
    """A `custom` node. `nodes` has its rule's result for a gradient of 1."""
    rule, incoming = node.args[2:]
    follows, is_linear = expr.following(incoming, rule), expr.has_linear_rule(node)
    if torch.jit.is_tracing() or context.is_exporting():  # a graph holds no backward of its own
        if source.requires_grad and not is_linear:
            raise TypeError(
                "cell: a graph cannot hold a custom gradient that is not a multiple of g, so "
                "record it under torch.no_grad()"
            )
        return value + ((source - source.detach()) * nodes[rule].detach()).nan_to_num(0, 0, 0)
    read = [n for n in expr.walk([rule], lambda n: n not in follows) if n not in follows]

    def apply(gradient: Tensor, others: Sequence[Tensor]) -> Tensor:
        found = {incoming: gradient, **dict(zip(read, others, strict=True))}
        for each in [*follows][1:]:
            found[each] = OPERATIONS[each.op](*(found[arg] for arg in each.args))
        return found[rule].expand_as(gradient)

    return _CustomGradient.apply(apply, is_linear, value, source, *(nodes[each] for each in read))


class _CustomGradient(torch.autograd.Function):
    """`value`. Its gradient also reaches `source`, as `rule(gradient, others)`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        rule: Any, is_linear: bool, value: Tensor, source: Tensor, *others: Tensor
    ) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule, ctx.is_linear = inputs[:2]
        ctx.save_for_backward(*inputs[4:])
        ctx.save_for_forward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        others = ctx.saved_tensors
        return None, None, gradient, ctx.rule(gradient, others), *[None] * len(others)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, value: Tensor, source: Tensor, *others: Tensor) -> Tensor:
        if not ctx.is_linear:
            raise TypeError(
                "cell: forward mode cannot follow a custom gradient that is not a multiple of g, "
                "so differentiate it in reverse mode"
            )
        return value + ctx.rule(source, ctx.saved_tensors)

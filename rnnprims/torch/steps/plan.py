"""A step, ready to run over a sequence: PyTorch's nodes, the cell, and what passes between them."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims import cells
from rnnprims.cells import TraceError
from rnnprims.cells.expr import Expr
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.torch import blueprint, context, dispatch
from rnnprims.torch.steps import refusal
from rnnprims.torch.steps.lowering import Lowering, ancestors, name_of
from rnnprims.torch.steps.recording import CONSTANT, INPUT, STATE, AtenNode, Recorder, Ref
from rnnprims.torch.steps.refusal import Refusal
from rnnprims.torch.steps.spans import Spans
from rnnprims.torch.steps.values import Feed, RowValue

Tensors = dict[Any, Any]  # by node


def _needed(roots: Sequence[RowValue], known: Container[RowValue] = ()) -> list[RowValue]:
    found, pending = set[RowValue](), list(roots)
    while pending:
        if (value := pending.pop()) not in found and value not in known:
            found.add(value)
            pending += value.args
    return sorted(found, key=lambda value: value.number)


class Captured(cells.Cell):
    """The recurrence of a step.

    Attributes:
        feeds: what each of its inputs, weights and states gets, by name. `x` is the input with the
            most products.
    """

    def __init__(self, lowering: Lowering) -> None:
        self._nodes, values = lowering.nodes, lowering.values
        self._new = dict(lowering.states.values())
        self._outputs = [value for value, _ in lowering.outputs.values()]
        self._values = _needed([*self._new, *self._new.values(), *self._outputs])
        for value in self._values:
            if value.role in ("vector", "row", "dense") and self._node(value, "kind"):
                if value.role == "dense":
                    raise Refusal("has weights that change from step to step", "Use a Python loop")
                value.role, value.detail.index = (
                    "input",
                    value.detail.index.expand(values.batch, -1),
                )
            if value.role == "row":
                self._new[value] = value
        # A cell has an x and a state, whether it reads them or not.
        spare = Feed(None, tensor=torch.zeros(values.batch, 1))
        self._new = self._new or {(state := values.add("state", 1, spare)): state}
        work = {value: value.width for value in self._values if value.role == "input"}
        for value in (value for value in self._values if value.role == "dense"):
            operand = value.args[0]
            for part in work.keys() & (operand.args if operand.detail is cells.cat else [operand]):
                work[part] += part.width * value.width
        self.x = max(work, key=work.__getitem__) if work else RowValue(-1, "input", 1, spare)
        self._names: dict[Feed, str] = {}
        self.feeds: dict[str, Feed] = {"x": self.x.detail}
        for value in [*self._new, *self._values]:
            if isinstance(feed := value.detail, Feed) and value is not self.x:
                self.feeds[self._names.setdefault(feed, f"{value.role}{len(self._names)}")] = feed
        vars(self)["states"] = {self._names[value.detail]: value.width for value in self._new}
        self.has_functions = any(value.role == "custom" for value in self._values)

    def _node(self, value: RowValue, field: str) -> Any:
        return value.detail.node is not None and getattr(self._nodes[value.detail.node], field)

    def equations(self, step: cells.Step) -> list[Expr]:
        exprs: dict[RowValue, Expr] = dict(zip(self._new, step.states, strict=True))
        trains = any(node.needs_grad for node in self._nodes)

        def evaluate(value: RowValue, known: dict[RowValue, Expr]) -> Expr:
            args = [known[arg] for arg in value.args[: 1 if value.role == "custom" else None]]
            if value.role == "compute":
                return value.detail(*args)
            if value.role == "custom":
                pairs = zip(value.args[2::2], value.args[3::2], strict=True)
                rules = [(known[a], functools.partial(slope, value.args[1], b)) for a, b in pairs]
                return cells.custom_gradient(args[0], *rules)
            if value is self.x:
                return step.x
            name = self._names[value.detail]
            if value.role == "dense":
                return step.dense(args[0], value.width, name, bias=False)
            if value.role == "input":
                read = step.side_input(name, value.width)
            else:
                (read,) = step.vectors(name, 1, width=value.width)
            is_fixed = trains and not self._node(value, "needs_grad")
            return cells.stop_gradient(read) if is_fixed else read

        def slope(gradient: RowValue, result: RowValue, incoming: Expr) -> Expr:
            known = exprs | {gradient: incoming}
            for value in _needed([result], exprs):
                known[value] = incoming if value is gradient else evaluate(value, known)
            return known[result]

        for value in self._values:  # but for those that follow from a gradient
            is_ready = value.role == "custom" or all(arg in exprs for arg in value.args)
            if is_ready and value.role != "gradient" and value not in exprs:
                exprs[value] = evaluate(value, exprs)
        if self._outputs:
            step.output(*(exprs[value] for value in self._outputs))
        return [exprs[value] for value in self._new.values()]


class StepPlan:
    """For one N. It holds no tensor of the user's.

    Args:
        carry, ys: the nodes of the step's results.
    """

    def __init__(
        self,
        recording: Recorder,
        carry: list[int],
        ys: list[int],
        batch: int,
        device: torch.device,
    ) -> None:
        lowering = Lowering(recording, carry, ys, batch, device)
        self._nodes = nodes = list(recording.nodes)
        self._ys, self._device, self._dtype = ys, device, lowering.values.dtype
        self.pinned, self._n_carry = lowering.pinned, len(carry)
        self._leaves = [i for i, node in enumerate(nodes) if node.op in ("carry", "x", "closed")]
        self._xs = [index for index in self._leaves if nodes[index].op == "x"]
        self._draws = [index for index, node in enumerate(nodes) if node.op == "draw"]
        self._states = list(lowering.states)
        self._outputs = {i: _inverse(order, device) for i, (_, order) in lowering.outputs.items()}
        self._mixing = None if lowering.mixing is None else recording.lines[lowering.mixing]
        self._cell = Captured(lowering) if lowering.states or lowering.outputs else None
        feeds = self._cell.feeds if self._cell else {}
        roots = [feed.node for feed in feeds.values() if feed.node is not None]
        wanted = ancestors(
            nodes, [*roots, *lowering.after, *self._draws], lambda i: nodes[i].kind < STATE
        )
        computed = [
            i for i in wanted if not isinstance(nodes[i].op, str) and i not in self._outputs
        ]
        self._constants, self._before, self._after = (
            [index for index in computed if nodes[index].kind == kind]
            for kind in (CONSTANT, INPUT, STATE)
        )
        self._wanted = {*roots, *ys, *(each for i in self._after for each in nodes[i].operands())}
        self._takes = {name: self._taker(name, feed) for name, feed in feeds.items()}
        self._runs: dict[bool, tuple[Any, ...]] = {}

    def _taker(self, name: str, feed: Feed) -> Callable[[Tensors, list[Any], int], Tensor]:
        """What gives this input of the operation, from the nodes, the numbers and T."""
        dtype, device, node, index = self._dtype, self._device, feed.node, feed.index
        is_sequence = name == "x" or name.startswith("input")
        shape = (feed.tensor if index is None else index).shape  # type: ignore[union-attr]
        shape = (1, *shape) if name.startswith(("state", "row")) else tuple(shape)
        if feed.tensor is not None:
            fixed = feed.tensor if index is None else feed.tensor.flatten()[index]
            fixed = fixed.to(device, dtype).view(shape)
            return lambda _, __, steps: fixed.repeat(steps, 1, 1) if is_sequence else fixed
        if node is None or index is None:
            full = functools.lru_cache(1)(lambda v: _filled(shape, v, dtype, device))
            return lambda _, numbers, __: full(numbers[feed.number])
        size = index.numel() if feed.prepare else self._nodes[node].shape.numel()
        places = torch.arange(size)
        is_whole = places.equal(index.flatten())
        is_transposed = not (is_whole or is_sequence) and places.equal(index.T.flatten())
        index = index.flatten().to(device)

        def take(tensors: Tensors, numbers: list[Any], steps: int) -> Tensor:
            tensor, wanted = tensors[node], (steps, *shape) if is_sequence else shape
            if feed.prepare:
                tensor = feed.prepare(tensor)
            if tensor.dtype is not dtype or tensor.device != device:
                tensor = self._exact(tensor, tensor.dtype).to(device, dtype)
            if is_transposed:
                tensor = tensor.reshape(shape[:-3:-1]).T.contiguous()
            elif not is_whole:
                tensor = tensor.reshape(*wanted[:is_sequence], -1).index_select(-1, index)
            return tensor if tensor.shape == wanted else tensor.reshape(wanted)

        return take

    def _exact(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        limit = 2 / torch.finfo(self._dtype).eps
        if dtype in (torch.int32, torch.int64) and tensor.abs().max() >= limit:
            raise TraceError(
                f"step: its recurrence holds integers as {self._dtype}, so keep them below {limit:.0f}"
            )
        return tensor

    def _bind(self, reverse: bool) -> tuple[Any, ...]:
        """The blueprint, its settings, the takers of the inputs, and the index of the first state."""
        cell: Any = self._cell
        direction, hidden = "r2l" if reverse else "l2r", next(iter(cell.states.values()))
        desc = RnnDesc(cell, cell.x.width, hidden, direction=direction)
        key, found = blueprint.register(desc, training=False)
        names = ["x", *(name.removesuffix("_l0") for name in found.names)]
        every = [*names, *cell.states, *programs_of(found.desc)[0].side_inputs]
        takes = [self._takes[name] for name in every]
        return self._runs.setdefault(reverse, (found, (key, False, 0.0, True), takes, len(names)))

    def run(
        self, leaves: list[Tensor], numbers: list[Any], spans: Spans
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The final carry and the ys, from the carry, the xs and the closed-over tensors."""
        tensors, steps = dict(zip(self._leaves, leaves, strict=True)), spans.steps
        if spans.lengths is not None:
            if self._mixing is not None:
                what = "may mix the rows of the batch, which have other `lengths`"
                raise Refusal(what, refusal.MIXING[1], self._mixing).error()
            tensors |= {
                i: spans.filled(tensors[i]) for i in self._xs if self._before or self._after
            }
        self._replay(self._constants, tensors, numbers)
        if self._draws:
            self._draw(tensors, numbers, spans)
        if self._before:
            self._over_time(self._before, tensors, numbers)
        carry = leaves[: self._n_carry]
        if self._cell:
            _, settings, takes, first = self._runs.get(spans.reverse) or self._bind(spans.reverse)
            inputs = [take(tensors, numbers, steps) for take in takes]
            last = first + len(self._cell.states)
            results = dispatch.run(
                context.EAGER, settings, inputs[:last], first, None, None, None, spans.lengths,
                side_inputs=inputs[last:],
            )  # fmt: skip
            if self._cell.has_functions and results[0].grad_fn:
                results[0].grad_fn.register_prehook(_refuse_second_derivative)
            for (index, inverse), y in zip(self._outputs.items(), results, strict=False):
                y = y if inverse is None else y.flatten(1).index_select(1, inverse)
                y = self._as_node(y, index, steps)
                tensors[index] = spans.filled(y) if self._after else y
            for leaf, state in zip(self._states, results[first - last :], strict=False):
                carry[leaf] = self._as_node(state, leaf)
        if self._after:
            self._over_time(self._after, tensors, numbers)
        return carry, [self._stacked(tensors[index], index, spans) for index in self._ys]

    def _as_node(self, tensor: Tensor, index: int, *steps: int) -> Tensor:
        node = self._nodes[index]
        if tensor.dtype is not node.dtype:
            tensor = self._exact(tensor, node.dtype).to(node.dtype)
        return tensor if tensor.shape == (shape := (*steps, *node.shape)) else tensor.view(shape)

    def _stacked(self, y: Tensor, index: int, spans: Spans) -> Tensor:
        if (kind := self._nodes[index].kind) < STATE:  # it may share the memory of an input
            y = y.expand(spans.steps, *y.shape) if kind == CONSTANT else y
            y = y.clone(memory_format=torch.contiguous_format)
        is_zeroed = index in self._outputs and not self._after and self._outputs[index] is None
        return y if is_zeroed else spans.zeroed(y)

    def _replay(self, indices: list[int], tensors: Tensors, numbers: list[Any]) -> None:
        if indices and context.is_any_autocast_enabled():  # its casts are among the nodes
            with context.without_autocast():
                return self._replay(indices, tensors, numbers)
        for index in indices:
            node = self._nodes[index]
            args, keywords = _arguments(node, tensors, numbers)
            is_view = name_of(node.op) in ("view", "_unsafe_view") and type(args[1]) is tuple
            result = args[0].reshape(node.shape) if is_view else node.op(*args, **keywords)
            tensors[index] = (
                result
                if node.dtype in (None, getattr(result, "dtype", None))
                else result.to(node.dtype)
            )

    def _over_time(self, indices: list[int], tensors: Tensors, numbers: list[Any]) -> None:
        read = {each for index in indices for each in self._nodes[index].operands()}
        given = [index for index in read & tensors.keys() if self._nodes[index].kind]
        wanted = [i for i in indices if i in self._wanted and self._nodes[i].shape is not None]

        def one_step(*values: Tensor) -> list[Tensor]:
            own = tensors | dict(zip(given, values, strict=True))
            self._replay(indices, own, numbers)
            return [own[index] for index in wanted]

        tensors.update(zip(wanted, torch.vmap(one_step)(*(tensors[i] for i in given)), strict=True))

    def _draw(self, tensors: Tensors, numbers: list[Any], spans: Spans) -> None:
        """Step by step, so that a seed gives the loop's numbers."""
        calls = [_arguments(self._nodes[index], tensors, numbers) for index in self._draws]
        drawn: list[list[Any]] = [[] for _ in calls]
        for _ in range(spans.steps):
            for ((op, blank, *args), keywords), found in zip(calls, drawn, strict=True):
                if blank:
                    args.insert(0, torch.empty_strided(*blank[:2], dtype=blank[2], device=blank[3]))
                found.append(op(*args, **keywords))
        for index, found in zip(self._draws, drawn, strict=True):
            found = found[::-1] if spans.reverse else found
            is_single = isinstance(found[0], Tensor)
            tensors[index] = (
                torch.stack(found) if is_single else [*map(torch.stack, zip(*found, strict=True))]
            )


def _arguments(node: AtenNode, tensors: Tensors, numbers: list[Any]) -> tuple[Any, dict[str, Any]]:
    def resolved(value: Any) -> Any:
        if type(value) is Ref:
            return (numbers if value.is_number else tensors)[value.index]
        return tuple(map(resolved, value)) if type(value) is tuple else value

    return resolved(node.args), dict(resolved(node.keywords))


def _filled(shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is kept
        return torch.full(shape, value, dtype=torch.float64, device=device).to(dtype)


def _inverse(order: Tensor, device: torch.device) -> Tensor | None:
    order = order.flatten()
    return None if order.equal(torch.arange(len(order))) else order.argsort().to(device)


def _refuse_second_derivative(gradients: object) -> None:
    if torch.is_grad_enabled():
        raise TraceError(
            "step: it has a custom Function, so scan takes no create_graph=True. Use a Python loop"
        )

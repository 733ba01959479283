"""The recurrence of a step, as a cell like any user's."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch

from rnnprims import cells
from rnnprims.cells.expr import Expr
from rnnprims.torch.steps.lowering import Lowering
from rnnprims.torch.steps.refusal import Refusal
from rnnprims.torch.steps.values import Feed, RowValue


def _needed(roots: Sequence[RowValue], known: Container[RowValue] = ()) -> list[RowValue]:
    found, pending = set[RowValue](), list(roots)
    while pending:
        if (value := pending.pop()) not in found and value not in known:
            found.add(value)
            pending += value.args
    return sorted(found, key=lambda value: value.number)


class Captured(cells.Cell):
    """Attributes:
    x: the input with the most products, which thus join the layer GEMM.
    feeds: what each of its inputs, weights and states gets, by name.
    """

    def __init__(self, lowering: Lowering) -> None:
        self._nodes, values = lowering.nodes, lowering.values
        self._new = dict([*lowering.states.values(), *(each[:2] for each in values.guards)])
        self._outputs = [value for value, _ in lowering.outputs.values()]
        self._values = _needed([*self._new, *self._new.values(), *self._outputs])
        for value in self._values:
            if value.role in ("vector", "row", "dense") and self._node(value, "kind"):
                if value.role == "dense":
                    raise Refusal("has weights that change from step to step", "Use a Python loop")
                value.role = "input"
                value.detail.index = value.detail.index.expand(values.batch, -1)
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
                result, is_tracked = value.detail(*args), trains and known is exprs
                while result.op == "custom" and not is_tracked and result not in set(args):
                    result = result.args[0]  # it would be stored, and cannot be part of a rule
                return result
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

"""A step, ready to run over a sequence: PyTorch's nodes, the cell, and what passes between them."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.cells import TraceError
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.runtime.lazy import lazy
from rnnprims.torch import blueprint, context, dispatch
from rnnprims.torch.operation import Settings
from rnnprims.torch.steps.cell import Captured
from rnnprims.torch.steps.gradient_paths import GradientPaths
from rnnprims.torch.steps.lowering import Lowering
from rnnprims.torch.steps.matrix import matrix_step
from rnnprims.torch.steps.recording import (
    CONSTANT,
    INPUT,
    LEAVES,
    STATE,
    AtenNode,
    Ref,
    StepRecorder,
    ancestors,
    name_of,
)
from rnnprims.torch.steps.refusal import Refusal
from rnnprims.torch.steps.rows import RowProof
from rnnprims.torch.steps.spans import RowAxis, Spans

Tensors = dict[int, Any]  # by node
Taker = Callable[[Tensors, list[Any], int], Tensor]  # of the nodes, the numbers and T
_reshaped = torch.ops.aten._unsafe_view.default  # not a view to autograd, so `detach_` takes it


class _BeyondCellError(Refusal):
    """The recurrence exceeds a cell's limits."""


def plan_of(
    recording: StepRecorder, carry: list[int], ys: list[int], spans: Spans, device: Any
) -> "StepPlan":
    """If its values would be cut into too many pieces, products move their units."""
    plan = functools.partial(StepPlan, recording, carry, ys, spans, device)
    try:
        return plan(cuts_freely=True)
    except _BeyondCellError as error:
        with contextlib.suppress(Refusal):
            return plan(cuts_freely=False)
        raise error


class StepPlan:
    """For one N and one direction. It holds no tensor of the user's.

    Args:
        carry, ys: the nodes of the step's results.
        cuts_freely: as for `Values`.
    """

    def __init__(
        self, recording: StepRecorder, carry: list[int], ys: list[int], spans: Spans, device: Any,
        cuts_freely: bool,
    ) -> None:  # fmt: skip
        read = [*ys, *recording.checks]
        self._matrix = matrix = matrix_step(recording, carry, read, device)
        lowering: Any = matrix or Lowering(recording, carry, read, spans.batch, device, cuts_freely)
        self._nodes = nodes = list(recording.nodes)
        self._ys, self._device, self._dtype = ys, device, (matrix or lowering.values).dtype
        self.pinned, self._n_carry = lowering.pinned, len(carry)
        self._leaves = [i for i, node in enumerate(nodes) if node.op in LEAVES]
        self._xs = [index for index in self._leaves if nodes[index].op == "x"]
        self._draws = [index for index, node in enumerate(nodes) if node.op == "draw"]
        self._states = list(lowering.states)
        self._outputs = {
            i: None if matrix else _inverse(output[1], device)
            for i, output in lowering.outputs.items()
        }
        self._lines, self._batch = recording.lines, spans.batch
        self._guards = [] if matrix else [error for *_, error in lowering.values.guards]
        self._checks = {
            index: Refusal(*check[1:], recording.lines[index], check[0])
            for index, check in recording.checks.items()
            if check
        }
        self._read: list[tuple[int, Tensor]] = []  # the cell's inputs: nodes, and places in them
        self._takers: list[Taker] = []
        given: list[int | None] = []  # the node, if any, of each tensor that the kernels take
        if matrix:
            given = [*self._states, *(index for index, _ in matrix.inputs)]
            self._has_functions = matrix.has_functions
            self._read = [(i, matrix.rows_of(i, w)) for i, w in matrix.inputs if nodes[i].kind]
        elif self._states or self._outputs or self._guards:
            given = self._bind(Captured(lowering), spans.reverse)
        fed = [index for index in given if index is not None]
        roots = [*fed, *lowering.after, *self._draws]
        wanted = ancestors(nodes, roots, lambda index: nodes[index].kind < STATE)
        computed = [i for i in wanted if type(nodes[i].op) is not str and i not in self._outputs]
        self._constants, self._before, self._after = (
            [index for index in computed if nodes[index].kind == kind]
            for kind in (CONSTANT, INPUT, STATE)
        )
        read_after = {each for index in self._after for each in nodes[index].operands()}
        self._wanted = {*fed, *ys, *self._checks, *read_after}
        # The places in y that come straight from the kernels, and that nothing else holds.
        self._fresh = {ys.index(index) for index in {*ys} & self._outputs.keys() - read_after}
        self._paths = GradientPaths(nodes, carry, ys, [*self._outputs], self._states, given)

    @lazy
    def _rows(self) -> RowProof:
        with torch.device("cpu"):
            proof = RowProof(self._nodes, self._lines, self._batch)
            if self._batch == 1:
                return proof
            proof.follow(self._before)
            for index, order in self._read:
                proof.require(index, order)
            for index, inverse in self._outputs.items():
                shape = self._nodes[index].shape
                places = torch.arange(shape.numel()) if inverse is None else inverse.cpu()
                proof.locate(index, (places // (shape.numel() // self._batch) + 1).view(shape))
            proof.follow(self._after)
            proof.require_leading(self._ys)
        return proof

    def _bind(self, cell: Captured, reverse: bool) -> list[int | None]:
        """Gives the node of each input of the operation."""
        try:
            desc = RnnDesc(cell, cell.x.width, 1, direction="r2l" if reverse else "l2r")
        except TraceError as error:
            raise _BeyondCellError(f"is beyond a cell ({error})", "Use a Python loop") from None
        key, self._blueprint = blueprint.register(desc, training=False)
        self._settings, self._has_functions = Settings(key, False, 0.0, True), cell.has_functions
        names = ["x", *(name.removesuffix("_l0") for name in self._blueprint.names)]
        self._first_state, self._first_side = len(names), len(names) + len(cell.states)
        names += *cell.states, *programs_of(desc)[0].side_inputs
        self._takers = [self._taker(name, cell.feeds[name]) for name in names]
        fed = [feed for feed in cell.feeds.values() if feed.node is not None]
        self._read = [(f.node, f.index) for f in fed if self._nodes[f.node].kind == INPUT]  # type: ignore
        return [cell.feeds[name].node for name in names]

    def _taker(self, name: str, feed: Any) -> Taker:
        """What gives this input of the operation."""
        dtype, device, node, index = self._dtype, self._device, feed.node, feed.index
        is_sequence, number, prepare = name.startswith(("x", "input")), feed.number, feed.prepare
        shape = tuple((feed.tensor if index is None else index).shape)
        shape = (1, *shape) if name.startswith(("state", "row")) else shape
        if feed.tensor is not None:
            fixed = feed.tensor if index is None else feed.tensor.flatten()[index]
            fixed = fixed.to(device, dtype).view(shape)
            return lambda _, __, steps: fixed.repeat(steps, 1, 1) if is_sequence else fixed
        if node is None:
            full = functools.lru_cache(1)(lambda value: _filled(shape, value, dtype, device))
            return lambda _, numbers, __: full(numbers[number])
        like = self._nodes[node]
        places = torch.arange(index.numel() if prepare else like.shape.numel())
        is_whole = places.equal(index.flatten())
        if is_whole and like.dtype is dtype and device.type == "cpu" and not prepare:
            if like.shape == shape:
                return lambda tensors, _, __: tensors[node]
            if (1, *like.shape) == shape and not is_sequence:
                return lambda tensors, _, __: tensors[node].unsqueeze(0)
        is_transposed = not (is_whole or is_sequence) and places.equal(index.T.flatten())
        index = None if is_whole or is_transposed else index.flatten().to(device)

        def take(tensors: Tensors, numbers: list[Any], steps: int) -> Tensor:
            tensor = prepare(tensors[node]) if prepare else tensors[node]
            tensor = self._exact(tensor).to(device, dtype)
            times = [steps] * is_sequence
            if is_transposed:
                tensor = tensor.reshape(shape[:-3:-1]).T.contiguous()
            elif index is not None:
                tensor = tensor.reshape(*times, -1).index_select(-1, index)
            return tensor.reshape(*times, *shape)

        return take

    def _exact(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in (torch.int32, torch.int64):
            limit = int(2 / torch.finfo(self._dtype).eps)
            if max(map(abs, map(int, tensor.aminmax()))) >= limit:
                raise Refusal(f"holds integers as {self._dtype}", f"Keep them below {limit}")
        return tensor

    def run(self, leaves: list[Tensor], numbers: list[Any], spans: Spans) -> tuple[Any, Any]:
        """The final carry and the ys, from the carry, the xs and the closed-over tensors."""
        tensors, carry = dict(zip(self._leaves, leaves, strict=True)), leaves[: self._n_carry]
        rows, is_idle = None, False
        if spans.lengths is not None:
            rows, is_idle = self._rows, not spans.lengths.any()
            if is_idle:  # no real step can stand in for the padding
                never = torch.tensor(False)
                for index in self._leaves[self._n_carry :]:
                    tensors[index] = tensors[index].where(never, tensors[index].detach())
            if self._before or self._after:
                tensors |= {index: spans.filled(tensors[index]) for index in self._xs}
        if torch.is_grad_enabled():  # backward reads init, which the caller may overwrite
            tensors |= {leaf: carry[leaf].clone() for leaf in self._states}
        if self._constants:
            self._replay(self._constants, tensors, numbers)
        if self._draws:
            self._draw(tensors, numbers, spans)
        if self._before:
            self._over_time(self._before, tensors, numbers, spans)
        if self._takers or self._matrix:
            results = (self._matrix.run if self._matrix else self._run_cell)(
                tensors, numbers, spans
            )
            if self._has_functions and results[0].grad_fn:
                results[0].grad_fn.register_prehook(_refuse_second_derivative)
            for (index, inverse), y in zip(self._outputs.items(), results, strict=False):
                y = y if inverse is None else y.flatten(1).index_select(1, inverse)
                y = self._as_node(y, index, spans.steps)
                if rows and self._after:
                    y = spans.filled(y, rows.axes.get(index, RowAxis()))
                tensors[index] = y
            states = results[len(self._outputs) or int(not self._matrix) :]
            self._paths.prune(results, states, leaves, spans)
            for leaf, state in zip(self._states, states, strict=False):
                carry[leaf] = self._as_node(state, leaf)
            for error, faults in zip(self._guards, states[len(self._states) :], strict=False):
                if faults.any():
                    raise copy.copy(error)
        for leaf, state in enumerate(carry):
            if not state.numel():  # no kernel returns it
                tensors[leaf] = state.expand(spans.steps, *state.shape)
        if self._after:
            self._over_time(self._after, tensors, numbers, spans)
        if not is_idle:
            self._check(self._checks, tensors)
        results = carry + [self._stacked(tensors, place, spans) for place in range(len(self._ys))]
        self._paths.detach(results, leaves, spans)
        return results[: self._n_carry], results[self._n_carry :]

    def _run_cell(self, tensors: Tensors, numbers: list[Any], spans: Spans) -> Sequence[Tensor]:
        """Its outputs, or else h at each step; and then its states."""
        inputs = [take(tensors, numbers, spans.steps) for take in self._takers]
        first, last = self._first_state, self._first_side
        return dispatch.run(
            context.EAGER, self._settings, inputs[:last], first, None, None, None, spans.lengths,
            side_inputs=inputs[last:],
        )  # fmt: skip

    def _check(self, indices: Iterable[int], tensors: Tensors) -> None:
        for index in indices:
            if index in self._checks and index in tensors and tensors[index].any():
                raise copy.copy(self._checks[index])

    def _as_node(self, tensor: Tensor, index: int, *steps: int) -> Tensor:
        node = self._nodes[index]
        if tensor.dtype is not node.dtype:
            tensor = tensor.to(node.dtype)
        shape = *steps, *node.shape
        return tensor if tensor.shape == shape else _reshaped(tensor, shape)

    def _stacked(self, tensors: Tensors, place: int, spans: Spans) -> Tensor:
        """Dense, and with memory of its own that backward does not read, as from `torch.stack`."""
        y = tensors[index := self._ys[place]]
        if place not in self._fresh:
            y = y.expand(spans.steps, *y.shape) if self._nodes[index].kind == CONSTANT else y
            y = y.clone(memory_format=torch.contiguous_format)
        is_zeroed = index in self._outputs and not self._after and self._outputs[index] is None
        return y if is_zeroed else spans.zeroed(y)

    def _replay(
        self, indices: list[int], tensors: Tensors, numbers: list[Any], fill: Any = None
    ) -> None:
        """`fill` is `Spans.filled_step`, if there are lengths."""
        if context.is_any_autocast_enabled():  # its casts are among the nodes
            with context.without_autocast():
                return self._replay(indices, tensors, numbers, fill)
        for index in indices:
            node, own = self._nodes[index], tensors
            met = self._rows.meetings.get(index, {}) if fill else {}
            if met and index not in met:
                own = tensors | {i: fill(tensors[i], where=where) for i, where in met.items()}
            args, keywords = _arguments(node, own, numbers)
            is_view = name_of(node.op) in ("view", "_unsafe_view") and type(args[1]) is tuple
            result = args[0].reshape(node.shape) if is_view else node.op(*args, **keywords)
            # What was changed in place kept its dtype.
            tensors[index] = result if node.dtype is None else result.to(node.dtype)
            if index in met:
                tensors[index] = fill(tensors[index], where=met[index])

    def _over_time(
        self, indices: list[int], tensors: Tensors, numbers: list[Any], spans: Spans
    ) -> None:
        read = {each for index in indices for each in self._nodes[index].operands()}
        given = [index for index in read & tensors.keys() if self._nodes[index].kind]
        wanted = [i for i in indices if i in self._wanted and self._nodes[i].shape is not None]

        def one_step(*values: Tensor, is_alone: bool = True) -> list[Tensor]:
            own = tensors | dict(zip(given, values, strict=False))
            fill = is_ragged and functools.partial(spans.filled_step, active=values[-1])
            try:
                self._replay(indices, own, numbers, fill)
            except RuntimeError:  # the loop would have stopped at an earlier check
                self._check(indices * is_alone, own)
                raise
            return [own[index] for index in wanted]

        sequences = [tensors[index] for index in given]
        if is_ragged := spans.lengths is not None:
            sequences.append(spans.active(self._device))
        try:
            found = torch.vmap(one_step)(*sequences, is_alone=False)
        except RuntimeError:  # an operator that it does not take. Any other error comes again
            found = [*map(torch.stack, zip(*map(one_step, *sequences), strict=True))]
        tensors.update(zip(wanted, found, strict=True))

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
            if spans.lengths is not None:
                end = int(spans.lengths.max())
                found[end:] = [found[end - 1 if spans.reverse else 0]] * (spans.steps - end)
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

"""`scan`: a step, run over a sequence.

capture.py     calls the step: on stand-ins in `rehearsal.py`, or else under `recording.py`.
               `surroundings.py` sees what it does to the Python objects in its `reach.py`, and
               `substitutes.py` has the functions that it replaces
lowering.py    splits a new recording between PyTorch and a cell. It makes `values.py` by
               `rules.py` and `compound.py`
cell.py        is that cell. `matrix.py` stands in for both where the carry has an inner axis
plan.py        runs both. With lengths, `rows.py` proves that its nodes keep rows apart.
               `gradient_paths.py` leaves out the gradients that the loop would not have
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rnnprims.cells import TraceError
from rnnprims.runtime import arrays, options
from rnnprims.torch import context
from rnnprims.torch.steps import trees
from rnnprims.torch.steps.capture import RetypedError, UsersStep, capture, prove_loop, without_steps
from rnnprims.torch.steps.refusal import COMPLEX, Refusal
from rnnprims.torch.steps.spans import Spans
from rnnprims.torch.steps.surroundings import assign

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")
_SPLIT = "Drop fullgraph=True or strict=True, or put a mask in xs and use torch.where"


def scan(
    step: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X,
    *,
    reverse: bool = False,
    lengths: Tensor | ArrayLike | None = None,
) -> tuple[Carry, Y]:
    """The loop `for x in xs: carry, y = step(carry, x)`, fused. Returns the last carry, and the
    y of all steps, stacked.

    `init`, `xs` and y are tensors or None, or tuples, lists, dicts and dataclasses of them.
    Gradients reach `init`, `xs` and every tensor that the step closes over. A step that cannot be
    fused raises `cells.TraceError`, which names its line.

    Args:
        step: ordinary PyTorch code that keeps the rows of the batch apart.
        init: the first carry. Its leaves are (N, ...).
        xs: its leaves are (T, N, ...), or (T,) for a number that all rows share.
        reverse: goes from the last step to the first. Each y stays in the place of its x.
        lengths: (N,), the steps of each row, from 0 to T. Beyond them, y is 0 and the carry stays.
    """
    if torch.compiler.is_dynamo_compiling() and not context.needs_one_graph():
        return torch.compiler.disable(_scan)(step, init, xs, reverse, lengths)
    return _scan(step, init, xs, reverse, lengths)


def _scan(step: Any, init: Any, xs: Any, reverse: bool, lengths: Any) -> tuple[Any, Any]:
    if not callable(step):
        raise TypeError(f"step: expected a function, found {arrays.describe(step)}")
    carry: list[Tensor] = []
    inputs: list[Tensor] = []
    call = UsersStep(step, trees.flatten("init", init, carry), trees.flatten("xs", xs, inputs))
    steps, batch = _sizes(call, carry, inputs)
    lengths = None if lengths is None else _checked_lengths(lengths, steps, batch)
    spans, leaves = Spans(steps, batch, options.flag("reverse", reverse), lengths), carry + inputs
    first = (
        leaves[0] if leaves[0].is_floating_point() else leaves[0].new_empty(0, dtype=torch.float)
    )
    try:
        if (
            steps > int(lengths is None)
            and batch
            and context.route([first, *leaves]) == context.EAGER
        ):
            return _fused(call, carry, inputs, spans)
        if steps and batch and lengths is not None:
            if torch.compiler.is_dynamo_compiling():  # which cannot quote a line
                raise TraceError(f"lengths: scan cannot take them within one graph. {_SPLIT}")
            prove_loop(call, carry, inputs, spans)
        if steps:
            return _loop(call, carry, inputs, spans)
        return init, without_steps(call, carry, inputs)
    except Refusal as refusal:
        if not refusal.lines and hasattr(code := call.code(), "co_filename"):
            refusal.lines = [(code.co_filename, code.co_firstlineno)]
        raise refusal.error() from None


def _checked_lengths(lengths: Any, steps: int, batch: int) -> Tensor:
    """A trace or an export can check their shape, but not their values."""
    if not torch.compiler.is_compiling():
        values = context.values_of(lengths) if isinstance(lengths, Tensor) else lengths
        if values is not None:
            lengths = torch.from_numpy(arrays.integers("lengths", values, 0, steps))
    if (lengths := torch.as_tensor(lengths)).shape != (batch,):
        raise ValueError(f"lengths: expected shape ({batch},), found {tuple(lengths.shape)}")
    return lengths


def _sizes(call: UsersStep, carry: list[Tensor], xs: list[Tensor]) -> tuple[int, int]:
    """T and N."""
    if not xs:
        raise ValueError("xs: expected a tensor that gives T, such as torch.empty(T, N, 0)")
    shapes, states = [x.shape for x in xs], [leaf.shape for leaf in carry]
    steps = shapes[0][:1]
    batch = states[0][:1] if states else next((s[1:2] for s in shapes if s[1:]), (1,))
    for index, shape in enumerate(states):
        if not shape or shape[:1] != batch:
            _refuse_shape("init", call.carry, index, "(N, ...), with one N", shape)
    for index, shape in enumerate(shapes):
        if not shape or shape[:1] != steps or (shape[1:] and shape[1:2] != batch):
            _refuse_shape("xs", call.x, index, f"(T, N, ...), with one T and N = {batch[0]}", shape)
    return steps[0], batch[0]


def _refuse_shape(name: str, form: trees.Form, index: int, wanted: str, shape: Any) -> NoReturn:
    path = trees.paths(form)[index]
    raise ValueError(f"{name}{path}: expected shape {wanted}, found {tuple(shape)}")


def _fused(
    call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans, may_cast: bool = True
) -> Any:
    try:
        plan, closed, numbers, forms, left, places = capture(call, carry, xs, spans)
    except RetypedError as error:
        if any(map(Tensor.is_complex, carry)):
            raise Refusal(*COMPLEX) from None
        cast = [*map(Tensor.to, carry, error.args[0])]
        pairs = [(a, b) for a, b in zip(carry, cast, strict=True) if not _is_inexact(b)]
        if not may_cast or any(a.requires_grad or (a != b).any() for a, b in pairs):
            what = f"returns a carry of {error.args[0]} for one of {[t.dtype for t in carry]}"
            raise Refusal(what, "Cast it back") from None
        return _fused(call, cast, xs, spans, False)
    carry, ys = plan.run(carry + xs + closed, numbers, spans)

    def last(place: int) -> Tensor:
        """A view of y would keep all steps."""
        end = 0 if spans.reverse else -1
        return carry[place] if place < len(carry) else ys[place - len(carry)][end].clone()

    for (change, form, new), where in zip(left, places, strict=True):  # as the last step would
        found = (each if i is None else last(i) for each, i in zip(new, where, strict=True))
        assign(change.owner, change.key, trees.unflatten(form, found))
    return trees.unflatten(forms[0], iter(carry)), trees.unflatten(forms[1], iter(ys))


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _loop(call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans) -> Any:
    """For a single step, and wherever PyTorch must see its own operators."""
    every, order = [], slice(None, None, -1 if spans.reverse else 1)
    sequences = [spans.filled(x).unbind() for x in xs]
    active = None if spans.lengths is None else spans.active(xs[0].device)
    first = [leaf.detach() for leaf in carry]
    for time, x in [*enumerate(zip(*sequences, strict=True))][order]:
        if active is None:
            forms, carry, ys = call.call_step([*carry, *x])
        else:
            runs = [active[time].to(c.device)[(..., *[None] * (c.dim() - 1))] for c in carry]
            old = map(torch.where, runs, carry, first)
            forms, new, ys = call.call_step(
                [*(spans.filled_step(c, active[time]) for c in old), *x]
            )
            carry = [*map(torch.where, runs, new, carry)]
        every.append(ys)
    stacked = [spans.zeroed(torch.stack(each)) for each in zip(*every[order], strict=True)]
    return trees.unflatten(forms[0], iter(carry)), trees.unflatten(forms[1], iter(stacked))

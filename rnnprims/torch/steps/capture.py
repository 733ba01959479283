"""Finds out what a step does, at every call, and the plan that does the same over a sequence."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnprims.runtime import arrays
from rnnprims.torch import context
from rnnprims.torch.steps import refusal, trees
from rnnprims.torch.steps.plan import StepPlan
from rnnprims.torch.steps.recording import StepRecorder, refs_in
from rnnprims.torch.steps.refusal import Refusal
from rnnprims.torch.steps.rehearsal import Prompter, Rehearsal, UnrehearsedError, stand_in
from rnnprims.torch.steps.spans import Spans
from rnnprims.torch.steps.surroundings import FAR, NEAR, Change, Surroundings

_KEPT = 256  # plans, and paths through the trees
_plans: dict[Any, list[StepPlan]] = {}  # by recording. They differ in the numbers that they pin
_rehearsals: dict[Any, tuple[list[Tensor], dict[Any, Any]]] = {}  # stand-ins, and a tree of calls
_paths: list[object] = []


class UsersStep(NamedTuple):
    """A step, and the forms of its arguments."""

    step: Callable[[Any, Any], Any]
    carry: trees.Form
    x: trees.Form

    def call_step(self, leaves: list[Tensor]) -> tuple[Any, list[Tensor], list[Tensor]]:
        """The forms of the new carry and of y, and the leaves of each."""
        given = iter(leaves)
        result = self.step(trees.unflatten(self.carry, given), trees.unflatten(self.x, given))
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            found = arrays.describe(result)
            raise TypeError(f"step: expected it to return (carry, y), found {found}")
        carry: list[Tensor] = []
        ys: list[Tensor] = []
        form, y_form = trees.flatten("carry", result[0], carry), trees.flatten("y", result[1], ys)
        if form != self.carry:  # a tuple may stand for a list, and keys may come in any order
            ours, theirs = trees.paths(self.carry), trees.paths(form)
            if sorted(ours) != sorted(theirs):
                raise Refusal(
                    f"returns a carry with the leaves {theirs}, where init has {ours}",
                    "Give init the form of the carry",
                )
            if ours != theirs:
                form, carry = self.carry, [carry[theirs.index(path)] for path in ours]
        return (form, y_form), carry, ys

    def code(self) -> Any:
        step = getattr(self.step, "func", self.step)
        return getattr(getattr(step, "forward", step), "__code__", None) or type(step)


class Capture(NamedTuple):
    """`kept` has the places in which the step leaves tensors, with what `_Take.keep` says."""

    plan: StepPlan
    closed: list[Tensor]
    numbers: list[Any]
    forms: tuple[trees.Form, trees.Form]
    kept: list[tuple[Change, trees.Form, list[int | Tensor]]]


class RetypedError(Exception):
    """The step gives the carry other dtypes, as under autocast. They are its argument."""


def capture(call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans) -> Capture:
    """`xs` are whole sequences."""
    narrow = context.is_any_autocast_enabled() and torch.get_autocast_dtype(xs[0].device.type)
    key = (
        call.code(), call.carry, call.x, torch.get_default_dtype(), torch.is_grad_enabled(), narrow,
        spans.batch, spans.reverse,
        *[(t.shape, t.dtype, t.device) for t in carry],
        *[(t.shape[1:], t.dtype, t.device, t.requires_grad) for t in xs],
    )  # fmt: skip
    known = _rehearsals.get(key)
    before = Surroundings(call.step, NEAR if known else FAR)
    if known and known[1]:
        if found := _rehearse(call, *known, before):
            return found
        before.restore()
    firsts = [spans._replace(steps=1).filled(x[:1])[0] for x in xs]
    with contextlib.ExitStack() as undo:
        undo.callback(before.restore)
        take, plan = _record(call, carry, firsts, spans, before, undo)
        undo.pop_all()
    if len(_paths) >= _KEPT:
        _rehearsals.clear()
        _paths.clear()
    if key not in _rehearsals:
        _rehearsals[key] = [*map(stand_in, carry + firsts)], {}
        _paths.append(key)
    recording, prompter = take.recording, take.prompter
    closed = [prompter.numbers.get(id(tensor)) for tensor in recording.closed]
    is_hidden = take.kept or recording.backwards or recording.fresh  # from a rehearsal
    if prompter.calls is not None and not is_hidden and None not in closed:
        _paths.append(end := prompter.add_to(_rehearsals[key][1]))
        end[take.forms, prompter.sign(take.results)] = plan, closed, recording.numbers
    return Capture(plan, recording.closed, recording.numbers, take.forms, take.kept)


def without_steps(call: UsersStep, carry: list[Tensor], xs: list[Tensor]) -> Any:
    """The y of a sequence that has no steps. The step is called only for their shapes."""
    before = Surroundings(call.step, FAR)
    try:
        take = _Take(call, carry, [x.new_zeros(x.shape[1:]) for x in xs])
    finally:
        before.restore()
    ys = (y.new_empty(0, *y.shape) for y in take.results[len(carry) :])
    return trees.unflatten(take.forms[1], ys)


def _rehearse(call: UsersStep, inputs: Any, tree: Any, before: Surroundings) -> Capture | None:
    try:
        with Rehearsal(inputs, tree) as rehearsal:
            forms, carry, ys = call.call_step(inputs)
    except (UnrehearsedError, Refusal, Exception):  # a recording will meet any real error again
        return None
    end = rehearsal.branch.get((forms, rehearsal.sign(carry + ys)))
    if end is None or before.changes():
        return None
    plan, closed, numbers = end
    return Capture(plan, [rehearsal.tensors[each] for each in closed], numbers, forms, [])


class _Take:
    """One recorded call, on copies of the carry and of one x."""

    def __init__(
        self, call: UsersStep, carry: list[Tensor], xs: list[Tensor], with_lines: bool = False
    ) -> None:
        old = [_own(tensor, tensor.is_floating_point()) for tensor in carry]
        xs = [_own(x, x.requires_grad) for x in xs]
        self.recording = recording = StepRecorder(old, xs, with_lines)
        self.prompter, generator = Prompter(old + xs, recording), torch.get_rng_state()
        try:
            with context.unremembered(), recording, self.prompter:
                self.forms, new, ys = call.call_step(old + xs)
            self.prompter.check_all_seen()
            self.results = new + ys
            self.carry, self.ys = [*map(recording.use, new)], [*map(recording.use, ys)]
            recording.record_backwards(self.prompter)
            if not generator.equal(torch.get_rng_state()):
                torch.set_rng_state(generator)
                raise Refusal("sets the state of PyTorch's generator", "Do that before scan")
        finally:
            if recording.refusal:  # whatever the step, or TorchScript, made of it
                raise recording.refusal
        for index, (a, b) in enumerate(zip(old, new, strict=True)):
            if a.shape != b.shape or a.device != b.device:
                a, b = (f"{tuple(t.shape)} on {t.device}" for t in (a, b))  # type: ignore[assignment]
                raise Refusal(
                    f"turns carry{trees.paths(call.carry)[index]} from {a} into {b}",
                    "Give init the shapes that the step returns",
                )

    def keep(self, changes: list[Change]) -> list[Change]:
        """A step may leave tensors behind that it does not read again, as snnTorch's neurons do.
        Notes those in `kept`, and gives the other changes."""
        self.kept: list[Any] = []
        others, closed = [], {*map(id, self.recording.closed)}
        for change in changes:
            old, new = list[Tensor](), list[Tensor]()
            with contextlib.suppress(TypeError):
                forms = trees.flatten("", change.old, old), trees.flatten("", change.new, new)
                alike = forms[0] == forms[1] and [t.shape for t in old] == [t.shape for t in new]
                if new and alike and closed.isdisjoint(map(id, old)):
                    self.kept.append((change, forms[1], [self._result(tensor) for tensor in new]))
                    continue
            others.append(change)
        self.recording.record_backwards(self.prompter)
        return others

    def _result(self, tensor: Tensor) -> int | Tensor:
        """Its place among the plan's results, or itself if it is the same at every step."""
        recording = self.recording
        if (
            id(tensor) not in recording.tensors
            or not recording.nodes[i := recording.use(tensor)].kind
        ):
            return tensor
        self.ys += [i] * (i not in self.carry + self.ys)
        return (self.carry + self.ys).index(i)

    def follows(self, earlier: "_Take") -> bool:
        """Whether it does the same, though it may read constants that the earlier one cached."""
        made, nodes = earlier.recording.tensors, earlier.recording.nodes

        def is_same(tensor: Tensor) -> bool:
            if id(tensor) in made:
                return not nodes[made[id(tensor)][1]].kind
            others = () if tensor.requires_grad else earlier.recording.closed
            return id(tensor) in self.recording.fresh or any(_equal(tensor, t) for t in others)

        return (
            self._outline() == earlier._outline()
            and all(map(_equal, self.results, earlier.results))
            and all(map(is_same, self.recording.closed))
        )

    def _outline(self) -> list[Any]:
        numbers = list(map(repr, self.recording.numbers))  # a NaN equals itself
        return [
            (node.op, node.shape, [numbers[r.index] for r in refs_in(node.args) if r.is_number])
            for node in self.recording.nodes
            if node.kind
        ]

    def key(self, call: UsersStep, spans: Spans) -> Any:
        parts: Any = self.recording.nodes, self.recording.backwards, self.carry, self.ys
        return call.code(), spans[1:3], self.prompter.tensors[0].device, *map(tuple, parts)

    def known_plan(self, call: UsersStep, spans: Spans) -> StepPlan | None:
        numbers, plans = self.recording.numbers, _plans.get(self.key(call, spans), ())
        return next((p for p in plans if all(numbers[i] == v for i, v in p.pinned.items())), None)

    def check_nothing_is_kept(self) -> None:
        """By something beyond the surroundings. It uses up the take."""
        nodes = self.recording.nodes
        made = [weakref.ref(t) for t, index in self.recording.tensors.values() if nodes[index].kind]
        vars(self).clear()
        if any(each() is not None for each in made):
            gc.collect()
        if any(each() is not None for each in made):
            raise Refusal("keeps tensors outside the carry", refusal.HIDDEN)


def _own(tensor: Tensor, needs_grad: bool) -> Tensor:
    """A copy with no history. It is no leaf, or autograd would refuse a change before we could."""
    copy = tensor.detach().clone()
    return copy.requires_grad_().clone() if needs_grad and torch.is_grad_enabled() else copy


def _equal(a: Tensor, b: Tensor) -> bool:
    alike = a.shape == b.shape and a.dtype == b.dtype and a.device == b.device
    return alike and bool(((a == b) | ((a != a) & (b != b))).all())


def _record(
    call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans, before: Surroundings,
    undo: contextlib.ExitStack,
) -> tuple[_Take, StepPlan]:  # fmt: skip
    """A step that is known, and changes nothing, is recorded once. Any other is recorded until it
    stops changing its surroundings, and must do the same each time."""
    take = _Take(call, carry, xs)
    if (dtypes := [t.dtype for t in take.results[: len(carry)]]) != [t.dtype for t in carry]:
        raise RetypedError(dtypes)
    if not take.keep(before.changes()) and (plan := take.known_plan(call, spans)):
        return take, plan
    for _ in range(2):
        earlier, around = take, Surroundings(call.step, FAR)
        undo.callback(around.restore)
        take = _Take(call, carry, xs, with_lines=True)
        changes, is_same = take.keep(around.changes()), take.follows(earlier)
        if not (changes and is_same):
            break
    if changes:
        name = changes[0].name
        lines = Surroundings(call.step, FAR).culprit(lambda: _Take(call, carry, xs), name)
        raise Refusal(f"changes {name}, which is state outside the carry", refusal.HIDDEN, lines)
    if not is_same:
        raise Refusal("differs from call to call, by state outside the carry", refusal.HIDDEN)
    if plan := take.known_plan(call, spans):
        return take, plan
    take.recording.check_fresh()
    if not take.kept:
        earlier.check_nothing_is_kept()
    with torch.inference_mode(False), torch.device("cpu"):
        plan = StepPlan(take.recording, take.carry, take.ys, spans, (carry + xs)[0].device)
    if len(_plans) >= _KEPT:
        _plans.clear()
    _plans.setdefault(take.key(call, spans), []).append(plan)
    return take, plan

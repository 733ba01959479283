"""Finds out what a step does, at every call, and the plan that does the same over a sequence."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnprims.runtime import arrays
from rnnprims.torch import context
from rnnprims.torch.steps import refusal, trees
from rnnprims.torch.steps.plan import StepPlan
from rnnprims.torch.steps.recording import Recorder, refs_in
from rnnprims.torch.steps.refusal import Refusal
from rnnprims.torch.steps.rehearsal import Prompter, Rehearsal, UnrehearsedError, stand_in
from rnnprims.torch.steps.surroundings import FAR, NEAR, Change, Surroundings

_KEPT = 256  # plans, and rehearsals
_plans: dict[Any, list[StepPlan]] = {}  # by recording; they differ in the numbers that they pin
_rehearsals: dict[Any, tuple[list[Tensor], dict[Any, Any]]] = {}  # stand-ins, and a tree of calls
_ends: list[object] = []  # one for each path through those trees


class UsersStep(NamedTuple):
    """A step, and the forms of its arguments."""

    step: Callable[[Any, Any], Any]
    carry: trees.Form
    x: trees.Form

    def call_step(self, leaves: list[Tensor]) -> tuple[tuple[Any, Any], list[Tensor], list[Tensor]]:
        """The forms of the new carry and of y, and the leaves of each."""
        given = iter(leaves)
        result = self.step(trees.unflatten(self.carry, given), trees.unflatten(self.x, given))
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(
                f"step: expected it to return (carry, y), found {arrays.describe(result)}"
            )
        carry, ys = list[Tensor](), list[Tensor]()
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

    def lines(self) -> list[refusal.Line]:
        code = self.code()
        return [(code.co_filename, code.co_firstlineno)] if hasattr(code, "co_filename") else []

    def code(self) -> Any:
        step = getattr(self.step, "func", self.step)
        return getattr(getattr(step, "forward", step), "__code__", None) or type(step)


class Capture(NamedTuple):
    """`kept` are the places in which the step leaves tensors, which follow y's among the plan's."""

    plan: StepPlan
    closed: list[Tensor]
    numbers: list[Any]
    forms: tuple[trees.Form, trees.Form]
    kept: list[tuple[Change, trees.Form, list[int | Tensor]]]


class RetypedError(Exception):
    """The step gives the carry other dtypes, as under autocast: its argument."""


def capture(call: UsersStep, carry: list[Tensor], xs: list[Tensor], batch: int) -> Capture:
    """`xs` are whole sequences."""
    key = (
        call.code(), call.carry, call.x, torch.get_default_dtype(), torch.is_grad_enabled(),
        context.is_any_autocast_enabled() and context.autocast_dtype(xs[0].new_empty(0, dtype=torch.float32)),
        *[(t.shape, t.dtype, t.device) for t in carry],
        *[(t.shape[1:], t.dtype, t.device, t.requires_grad) for t in xs],
    )  # fmt: skip
    before = Surroundings(call.step, NEAR)
    if known := _rehearsals.get(key):
        if found := _rehearse(call, *known, before):
            return found
        before.restore()
    try:
        with _isolated():
            return _record(call, carry, xs, batch, key, before)
    except BaseException:
        before.restore()
        raise


def without_steps(call: UsersStep, carry: list[Tensor], xs: list[Tensor]) -> Any:
    """The y of a sequence that has no steps. The step is called only for their shapes."""
    before = Surroundings(call.step, FAR)
    try:
        with _isolated():
            take = _Take(call, carry, xs, with_lines=False)
    finally:
        before.restore()
    ys = (y.new_empty(0, *y.shape) for y in take.results[len(carry) :])
    return trees.unflatten(take.forms[1], ys)


def _rehearse(
    call: UsersStep, inputs: list[Tensor], tree: Any, before: Surroundings
) -> Capture | None:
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


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """From what would remember a recording: checkpointing, and autocast's cache of weights."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(context.without_saved_tensor_hooks())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


class _Take:
    """One recorded call, on a copy of the carry and the first x."""

    def __init__(
        self, call: UsersStep, carry: list[Tensor], xs: list[Tensor], with_lines: bool
    ) -> None:
        old = [_own(tensor, tensor.is_floating_point()) for tensor in carry]
        firsts = [_own(x[0] if len(x) else x.new_zeros(x.shape[1:]), x.requires_grad) for x in xs]
        self.recording = recording = Recorder(old, firsts, with_lines)
        self.prompter = Prompter(old + firsts, recording)
        try:
            with recording, self.prompter:
                self.forms, new, ys = call.call_step(old + firsts)
            self.prompter.check_all_seen()
            self.results = new + ys
            self.carry, self.ys = [*map(recording.use, new)], [*map(recording.use, ys)]
            recording.record_backwards(self.prompter)
        finally:
            if recording.refusal:  # whatever the step, or TorchScript, made of it
                raise recording.refusal
        for path, a, b in zip(trees.paths(call.carry), old, new, strict=True):
            if a.shape != b.shape or a.device != b.device:
                raise Refusal(
                    f"turns carry{path} from {tuple(a.shape)} on {a.device} into {tuple(b.shape)} on {b.device}",
                    "Give init the shapes that the step returns",
                )
        if len(xs[0]) and [a.dtype for a in old] != [b.dtype for b in new]:
            raise RetypedError([b.dtype for b in new])

    def keep(self, changes: list[Change]) -> list[Change]:
        """A step may leave tensors behind that it does not read again, as snnTorch's neurons do.
        Notes those, and gives the other changes."""
        self.kept: list[Any] = []
        others, recording = [], self.recording
        for change in changes:
            old, new = list[Tensor](), list[Tensor]()
            with contextlib.suppress(TypeError):
                forms = trees.flatten("", change.old, old), trees.flatten("", change.new, new)
                is_read = any(a is b for a in old for b in recording.closed)
                if (
                    new
                    and forms[0] == forms[1]
                    and not is_read
                    and [t.shape for t in old] == [t.shape for t in new]
                ):
                    self.kept.append((change, forms[1], [self._result(tensor) for tensor in new]))
                    continue
            others.append(change)
        recording.record_backwards(self.prompter)
        return others

    def _result(self, tensor: Tensor) -> int | Tensor:
        """Its place among the plan's results, or itself if it is the same at every step."""
        if id(tensor) not in self.recording.tensors:
            return tensor
        if not self.recording.nodes[index := self.recording.use(tensor)].kind:
            return tensor
        self.ys += [index] * (index not in self.carry + self.ys)
        return (self.carry + self.ys).index(index)

    def follows(self, earlier: "_Take") -> bool:
        """Whether it does the same, though it may read constants that the earlier one cached."""
        made, nodes = earlier.recording.tensors, earlier.recording.nodes
        return (
            self._outline() == earlier._outline()
            and all(map(_equal, self.results, earlier.results))
            and all(
                not nodes[made[id(t)][1]].kind if id(t) in made
                else not t.requires_grad and any(_equal(t, u) for u in earlier.recording.closed)
                for t in self.recording.closed if id(t) not in self.recording.fresh
            )
        )  # fmt: skip

    def _outline(self) -> list[Any]:
        numbers, nodes = self.recording.numbers, (n for n in self.recording.nodes if n.kind)
        return [
            (
                node.op,
                node.shape,
                [repr(numbers[r.index]) for r in refs_in(node.args) if r.is_number],
            )
            for node in nodes
        ]


def _own(tensor: Tensor, needs_grad: bool) -> Tensor:
    """A copy with no history. It is no leaf, or autograd would refuse a change before we could."""
    copy = tensor.detach().clone()
    return copy.requires_grad_().clone() if needs_grad and torch.is_grad_enabled() else copy


def _equal(a: Tensor, b: Tensor) -> bool:
    alike = a.shape == b.shape and a.dtype == b.dtype and a.device == b.device
    return alike and bool(((a == b) | ((a != a) & (b != b))).all())


def _record(
    call: UsersStep,
    carry: list[Tensor],
    xs: list[Tensor],
    batch: int,
    root: Any,
    before: Surroundings,
) -> Capture:
    """A step that is known, and changes nothing, is recorded once. Any other is recorded until it
    stops changing its surroundings, and must do the same each time."""
    take = _Take(call, carry, xs, with_lines=False)
    plan = None if take.keep(before.changes()) else _known_plan(call, take)
    for attempt in range(2 if plan is None else 0):
        earlier, around = take, Surroundings(call.step, FAR)
        try:
            take = _Take(call, carry, xs, with_lines=True)
            changes = take.keep(around.changes())
            if not take.follows(earlier) or (changes and attempt):
                _refuse_hidden_state(call, take, changes, lambda: _Take(call, carry, xs, False))
            if not changes:
                plan = _known_plan(call, take) or _new_plan(
                    call, take, earlier, batch, xs[0].device if not carry else carry[0].device
                )
                break
        except BaseException:
            around.restore()
            raise
    assert plan is not None
    recording, prompter = take.recording, take.prompter
    closed = [prompter.numbers.get(id(tensor)) for tensor in recording.closed]
    if prompter.calls is not None and not take.kept and None not in closed:
        if len(_ends) >= _KEPT:
            _rehearsals.clear()
            _ends.clear()
        inputs = [stand_in(tensor) for tensor in prompter.tensors[: len(carry) + len(xs)]]
        end = prompter.add_to(_rehearsals.setdefault(root, (inputs, {}))[1])
        end[take.forms, prompter.sign(take.results)] = plan, closed, recording.numbers
        _ends.append(end)
    return Capture(plan, recording.closed, recording.numbers, take.forms, take.kept)


def _key(call: UsersStep, take: _Take) -> Any:
    recording, device = take.recording, take.prompter.tensors[0].device
    return (
        call.code(),
        device,
        *map(tuple, (recording.nodes, recording.backwards, take.carry, take.ys)),
    )


def _known_plan(call: UsersStep, take: _Take) -> StepPlan | None:
    numbers, plans = take.recording.numbers, _plans.get(_key(call, take), ())
    return next((p for p in plans if all(numbers[i] == v for i, v in p.pinned.items())), None)


def _new_plan(
    call: UsersStep, take: _Take, earlier: _Take, batch: int, device: torch.device
) -> StepPlan:
    if not take.kept:
        _check_nothing_is_kept(earlier)
    with torch.inference_mode(False), torch.device("cpu"):
        plan = StepPlan(take.recording, take.carry, take.ys, batch, device)
    if len(_plans) >= _KEPT:
        _plans.clear()
    _plans.setdefault(_key(call, take), []).append(plan)
    return plan


def _check_nothing_is_kept(take: _Take) -> None:
    """By something beyond the surroundings. It uses up the take."""
    nodes = take.recording.nodes
    made = [weakref.ref(t) for t, index in take.recording.tensors.values() if nodes[index].kind]
    vars(take).clear()
    if any(each() is not None for each in made):
        gc.collect()
    if any(each() is not None for each in made):
        raise Refusal("keeps tensors outside the carry", refusal.HIDDEN)


def _refuse_hidden_state(call: UsersStep, take: _Take, changes: list[Change], run: Any) -> None:
    if not changes:
        raise Refusal(
            "does something else each time, so it has state outside the carry", refusal.HIDDEN
        )
    name = changes[0].name
    lines = Surroundings(call.step, FAR).culprit(run, name)
    raise Refusal(
        f"changes {name}, which is state outside the carry", refusal.HIDDEN, call.lines() + lines
    )

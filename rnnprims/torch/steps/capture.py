"""Finds out what a step does, at every call, and the plan that does the same over a sequence."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rnnprims.runtime import arrays
from rnnprims.torch import context
from rnnprims.torch.steps import refusal, trees
from rnnprims.torch.steps.plan import StepPlan, plan_of
from rnnprims.torch.steps.recording import StepRecorder, refs_in
from rnnprims.torch.steps.refusal import Refusal
from rnnprims.torch.steps.rehearsal import Prompter, Rehearsal, UnrehearsedError, stand_in
from rnnprims.torch.steps.rows import prove_alike
from rnnprims.torch.steps.spans import Spans
from rnnprims.torch.steps.surroundings import Change, Surroundings, assign

_DIFFERS = (
    "differs from call to call, by state outside the carry",
    f"{refusal.HIDDEN}. If it sets something up at its first call, do that before scan",
)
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


class Leftover(NamedTuple):
    """Tensors that a step leaves in the place of others like them, as snnTorch's neurons do. That
    is no state unless it reads the old ones."""

    change: Change
    form: trees.Form
    new: list[Tensor]

    @staticmethod
    def among(changes: list[Change], read: Container[int]) -> "list[Leftover | None]":
        """None for each that is none. `read` has the ids of the tensors that the step has used."""
        if not changes:
            return []
        placed = Counter(id(leaf) for change in changes for leaf in tree_leaves(change.new))
        return [Leftover.of(change, read, placed) for change in changes]

    @staticmethod
    def of(change: Change, read: Container[int], placed: Counter[int]) -> "Leftover | None":
        """A tensor that another change has `placed` is used too."""
        if not change.is_sure:
            return None
        old, new = list[Tensor](), list[Tensor]()
        try:
            forms = trees.flatten("", change.old, old), trees.flatten("", change.new, new)
        except TypeError:
            return None
        alike = forms[0] == forms[1] and [t.shape for t in old] == [t.shape for t in new]
        own = [*map(id, new)]
        is_read = any(key in read or placed[key] > own.count(key) for key in map(id, old))
        return Leftover(change, forms[1], new) if new and alike and not is_read else None


class Capture(NamedTuple):
    """`places` says where each tensor that is `left` lies among the plan's results. It has None for
    one that is the same at every step."""

    plan: StepPlan
    closed: list[Tensor]
    numbers: list[Any]
    forms: tuple[trees.Form, trees.Form]
    left: list[Leftover]
    places: list[list[int | None]]

    def does_as(self, other: "Capture") -> bool:
        is_same = self.plan is other.plan and repr(self.numbers) == repr(other.numbers)
        pairs = zip(self.closed, other.closed, strict=False)
        return is_same and all(a is b or _equal(a, b) for a, b in pairs)


class RetypedError(Exception):
    """The step gives the carry other dtypes, as under autocast. They are its argument."""


def capture(call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans) -> Capture:
    """`xs` are whole sequences. A step whose state cannot all be read is called for each of them,
    as the loop would call it, and must do the same each time."""
    before = Surroundings(call.step)
    try:
        found = _capture_once(call, carry, xs, spans, before)
        if before.is_blind:
            settled = before.again()
            for _ in range(spans.steps - 1):
                if not found.does_as(_capture_once(call, carry, xs, spans, settled)):
                    raise Refusal(*_DIFFERS)
    except BaseException:
        before.restore()
        raise
    return found


def _capture_once(
    call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans, before: Surroundings
) -> Capture:
    narrow = context.is_any_autocast_enabled() and torch.get_autocast_dtype(xs[0].device.type)
    key = (
        call.code(), call.carry, call.x, torch.get_default_dtype(), torch.is_grad_enabled(), narrow,
        spans.batch, spans.reverse,
        *[(t.shape, t.dtype, t.device) for t in carry],
        *[(t.shape[1:], t.dtype, t.device, t.requires_grad) for t in xs],
    )  # fmt: skip
    lasting = None  # a rehearsal whose changes may have stayed. Later calls must agree with it
    inputs, tree = _rehearsals.get(key) or ([], {})
    attempts = min(threading.active_count(), 2) if tree else 0  # another thread may spoil one
    for attempt in range(attempts):
        rehearsal = Rehearsal(inputs, tree)
        found = _rehearse(call, rehearsal, before.again() if attempt else before)
        if found and (lasting is None or lasting.agrees(rehearsal)):
            return found
        before.restore()
        if not attempt and (before.is_blind or before.has_lasting_changes()):
            lasting = rehearsal
    firsts = [spans._replace(steps=1).filled(x[:1])[0] for x in xs]
    take, plan = _record(call, carry, firsts, spans, before)
    if lasting is not None and not lasting.agrees(take.prompter):
        raise Refusal(*_DIFFERS)
    if len(_paths) >= _KEPT:
        _rehearsals.clear()
        _paths.clear()
    recording, prompter = take.recording, take.prompter
    if key not in _rehearsals:
        inputs = prompter.tensors[: len(carry + xs)]
        _rehearsals[key] = [stand_in(tensor, tensor.requires_grad) for tensor in inputs], {}
        _paths.append(key)
    closed = [
        prompter.numbers.get(id(tensor), tensor if id(tensor) in prompter.literals else None)
        for tensor in recording.closed
    ]
    if prompter.replies is not None and not recording.fresh and all(c is not None for c in closed):
        _paths.append(end := prompter.add_to(_rehearsals[key][1]))
        sign = take.forms, *[(left.form, prompter.sign(left.new)) for left in take.left]
        end[sign] = {}, (plan, closed, recording.numbers, take.places)
    return Capture(plan, recording.closed, recording.numbers, take.forms, take.left, take.places)


def without_steps(call: UsersStep, carry: list[Tensor], xs: list[Tensor]) -> Any:
    """The y of a sequence that has no steps. The step is called only for their shapes."""
    before = Surroundings(call.step)
    try:
        take = before.watch(lambda: _Take(call, carry, [x.new_zeros(x.shape[1:]) for x in xs]))
    finally:
        before.restore()
    ys = (y.new_empty(0, *y.shape) for y in take.results[len(carry) :])
    return trees.unflatten(take.forms[1], ys)


class _Samples(TorchFunctionMode):
    """Puts plain tensors and sizes in the place of those of a transform or an export."""

    def of(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return value.node.hint
        if not isinstance(value, Tensor) or context.is_plain(value):
            return value
        with context.untraced():
            inner = torch.func.debug_unwrap(value)
            if context.is_plain(inner) and inner.dim() == value.dim():
                return inner
            sample = torch.rand([*map(self.of, value.shape)], generator=torch.Generator())
            return sample.to("cpu" if value.is_meta else value.device, value.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*tree_map(self.of, args), **tree_map(self.of, kwargs or {}))


def prove_loop(call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans) -> None:
    """That in the Python loop a row that has ended may repeat another's step."""
    samples, before = _Samples(), Surroundings(call.step)

    def step(*args: Any) -> Any:
        with samples:
            return tree_map(samples.of, call.step(*args))

    try:
        with context.untraced(), torch.no_grad():
            lengths = samples.of(spans.lengths)
            first = Spans(1, len(lengths), False, lengths)
            if first.batch > 1:
                xs = [first.filled(samples.of(x)[:1])[0] for x in xs]
                call_on_samples, carry = call._replace(step=step), [*map(samples.of, carry)]
                take = before.watch(lambda: _Take(call_on_samples, carry, xs, True))
                prove_alike(take.recording, take.carry + take.ys, first.batch)
    except RuntimeError as error:
        what = f"fails on the sample that is to show that its rows stay apart ({error})"
        raise Refusal(what, "Put a mask in xs in place of `lengths`") from None
    finally:
        before.restore()


def _rehearse(call: UsersStep, rehearsal: Rehearsal, before: Surroundings) -> Capture | None:
    if context.has_saved_tensor_hooks():  # which must see the same as after a recording
        with context.unremembered():
            return _rehearse(call, rehearsal, before)

    def run() -> Any:
        with rehearsal:
            forms, carry, ys = call.call_step([*rehearsal.tensors])
        rehearsal.follow(rehearsal.sign_end(carry + ys))
        rehearsal.run_backwards()
        return forms

    try:
        forms = before.watch(run)
        before.made = {id(tensor): tensor for tensor in rehearsal.made}
        left: list[Any] = Leftover.among(before.changes(), rehearsal.numbers)
        if None in left:
            return None
        sign = forms, *[(each.form, rehearsal.sign(each.new)) for each in left]
        plan, closed, numbers, places = rehearsal.follow(sign)
    except (UnrehearsedError, Exception):  # a recording will meet any real error again
        return None
    for each in left:  # no stand-in stays, even if the plan fails
        assign(each.change.owner, each.change.key, each.change.old)
    closed = [rehearsal.tensors[each] if type(each) is int else each for each in closed]
    return Capture(plan, closed, numbers, forms, left, places)


class _Take:
    """One recorded call, on copies of the carry and of one x."""

    def __init__(
        self, call: UsersStep, carry: list[Tensor], xs: list[Tensor], with_lines: bool = False
    ) -> None:
        old = [_own(tensor, tensor.is_floating_point()) for tensor in carry]
        xs = [_own(x, x.requires_grad) for x in xs]
        self.left, self.places = list[Leftover](), list[list[int | None]]()
        self.recording = recording = StepRecorder(old, xs, with_lines)
        self.prompter, generator = Prompter(old + xs, recording), torch.get_rng_state()
        try:
            with context.unremembered(), recording, self.prompter:
                self.forms, new, ys = call.call_step(old + xs)
            self.prompter.check_all_seen()
            self.results = new + ys
            self.prompter.follow(self.prompter.sign_end(self.results))
            self.carry, self.ys = [*map(recording.use, new)], [*map(recording.use, ys)]
            recording.record_backwards(self.carry + self.ys, self.prompter.record_backward)
            if _was_set(generator):
                torch.set_rng_state(generator)
                raise Refusal("sets the state of PyTorch's generator", "Do that before scan")
        finally:
            self.prompter.check_lent()
            if recording.refusal:  # whatever the step, or TorchScript, made of it
                raise recording.refusal
        for index, (a, b) in enumerate(zip(old, new, strict=True)):
            if a.shape != b.shape or a.device != b.device:
                a, b = (f"{tuple(t.shape)} on {t.device}" for t in (a, b))  # type: ignore[assignment]
                raise Refusal(
                    f"turns carry{trees.paths(call.carry)[index]} from {a} into {b}",
                    "Give init the shapes that the step returns",
                )

    def other_changes(self, before: Surroundings) -> list[Change]:
        """Notes the changes that are leftovers, and gives the others."""
        read = {*map(id, self.recording.closed)}
        made = {key: each for key, (each, _) in self.recording.tensors.items() if key not in read}
        before.made = weakref.WeakValueDictionary(made)
        found = Leftover.among(changes := before.changes(), read)
        self.left = [each for each in found if each]
        self.places = [[*map(self._place, each.new)] for each in self.left]
        self.recording.record_backwards(self.carry + self.ys, self.prompter.record_backward)
        return [change for change, each in zip(changes, found, strict=True) if not each]

    def _place(self, tensor: Tensor) -> int | None:
        recording = self.recording
        if (
            id(tensor) not in recording.tensors
            or not recording.nodes[i := recording.use(tensor)].kind
        ):
            return None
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
        parts += self.recording.checks.items(), [context.is_any_autocast_enabled()]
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


def _was_set(before: Tensor) -> bool:
    """Of PyTorch's generator. Another thread's draws change its state too, but not to a seed's."""
    now, seeded = torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed())
    is_alone = threading.active_count() == 1
    return not now.equal(before) and (is_alone or now.equal(seeded.get_state()))


def _own(tensor: Tensor, needs_grad: bool) -> Tensor:
    """A copy with no history. It is no leaf, or autograd would refuse a change before we could."""
    copy = tensor.detach().clone()
    return copy.requires_grad_().clone() if needs_grad and torch.is_grad_enabled() else copy


def _equal(a: Tensor, b: Tensor) -> bool:
    alike = a.shape == b.shape and a.dtype == b.dtype and a.device == b.device
    return alike and bool(((a == b) | ((a != a) & (b != b))).all())


def _record(
    call: UsersStep, carry: list[Tensor], xs: list[Tensor], spans: Spans, before: Surroundings
) -> tuple[_Take, StepPlan]:
    """A step that is known, and changes nothing, is recorded once. Any other is recorded until it
    stops changing its surroundings, and must do the same each time."""
    take = before.watch(lambda: _Take(call, carry, xs))
    if (dtypes := [t.dtype for t in take.results[: len(carry)]]) != [t.dtype for t in carry]:
        raise RetypedError(dtypes)
    if not take.other_changes(before) and (plan := take.known_plan(call, spans)):
        return take, plan
    for _ in range(2):
        earlier, around = take, before.again()
        take = around.watch(lambda: _Take(call, carry, xs, with_lines=True))
        changes, is_same = take.other_changes(around), take.follows(earlier)
        if not (changes and is_same):
            break
    if changes := before.without_others(changes):
        name = changes[0].name
        lines = Surroundings(call.step).culprit(lambda: _Take(call, carry, xs), name)
        raise Refusal(f"changes {name}, which is state outside the carry", refusal.HIDDEN, lines)
    if not is_same:
        raise Refusal(*_DIFFERS)
    if plan := take.known_plan(call, spans):
        return take, plan
    take.recording.check_fresh()
    if not take.left:
        earlier.check_nothing_is_kept()
    with torch.inference_mode(False), torch.device("cpu"):
        plan = plan_of(take.recording, take.carry, take.ys, spans, (carry + xs)[0].device)
    if len(_plans) >= _KEPT:
        _plans.clear()
    _plans.setdefault(take.key(call, spans), []).append(plan)
    return take, plan

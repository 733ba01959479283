"""What cannot be fused is refused at the user's line, and leaves things as they were."""

import copy
import inspect
import itertools
import random
import sys
import types
from collections import deque

import numpy as np
import pytest
import snntorch
import torch
from torch import nn
from torch.nn import functional as F

from rnnprims.cells import TraceError
from rnnprims.torch import scan
from tests.support.scans import check, leaf
from tests.torch.steps.test_operators import Clipped

pytestmark = pytest.mark.usefixtures("without_kernels")
T, H = 12, 4
BRANCH, ROWS, PLACE, STATE = "into Python", "mixes the rows", "in place", "outside the carry"


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(1, keepdim=True)


class Outside(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.neuron = nn.BatchNorm1d(H), snntorch.Leaky(0.9, init_hidden=True)
        self.register_buffer("total", torch.ones(H))
        self.seen, self.count, self.last = [], 0, torch.zeros(H, H)
        self.ticks, self.rng, self.array = itertools.count(), np.random.default_rng(0), np.zeros(1)
        self.pairs, self.ring = zip(range(99), range(99), strict=True), deque([0, 0], 2)
        self.before, self.total.n, self.slotted = torch.zeros(H, H), 0, slotted(0)
        self.schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([self.norm.bias], 1), 99)
        self.schedule.optimizer.step()


# Each is on one line, which the error must name.
REFUSED = {
    "bool": (BRANCH, lambda h, o: h if h.sum() > 0 else -h),
    "item": (BRANCH, lambda h, o: h * h[0, 0].item()),
    "tolist": (BRANCH, lambda h, o: h * h.tolist()[0][0]),
    "numpy": (BRANCH, lambda h, o: torch.from_numpy(h.detach().numpy())),
    "a list of tensors": (BRANCH, lambda h, o: h * torch.tensor([[row[0].detach()] for row in h])),
    "an old constructor": (BRANCH, lambda h, o: h * torch.Tensor([h.detach().sum()])),
    "a list of indices": (BRANCH, lambda h, o: h * h[:, [h[0].argmax()]]),
    "equal": (BRANCH, lambda h, o: h * torch.equal(h, o.last)),
    "a mask's shape": ("shape depends", lambda h, o: h * len(h[h > 0])),
    "nonzero": ("shape depends", lambda h, o: h * len(h.nonzero())),
    "a mean of rows": (ROWS, lambda h, o: h - h.mean(0)),
    "a mean of all": (ROWS, lambda h, o: h - h.mean()),
    "a transpose": (ROWS, lambda h, o: h + h.T),
    "a transposed carry": (ROWS, lambda h, o: h.T),
    "a sum without keepdim": (ROWS, lambda h, o: h + h.sum(1)),
    "a roll": (ROWS, lambda h, o: h.roll(1, 0)),
    "one row": (ROWS, lambda h, o: h * h[0]),
    "a product of rows": (ROWS, lambda h, o: o.last @ h),
    "a product of states": (ROWS, lambda h, o: h @ h),
    "a softmax of rows": (ROWS, lambda h, o: h.softmax(0)),
    "the batch's statistics": (ROWS, lambda h, o: F.batch_norm(h, None, None, training=True)),
    "picked rows": ("picks rows", lambda h, o: h[[1, 0, 2, 3]]),
    "a buffer": (PLACE, lambda h, o: h * o.total.mul_(0.9)),
    "a view of a buffer": (PLACE, lambda h, o: h * o.total[1:].add_(1)[0]),
    "a batch norm": (PLACE, lambda h, o: o.norm(h)),
    "running means": (PLACE, lambda h, o: F.batch_norm(h, o.total, o.total, training=True)),
    "behind autograd": ("behind autograd", lambda h, o: (h.detach().mul_(2), h)[1]),
    "a list": (STATE, lambda h, o: o.seen.append(h) or h),
    "a counter": (STATE, lambda h, o: setattr(o, "count", o.count + 1) or h * (o.count < 9)),
    "an attribute": (STATE, lambda h, o: (h + o.last, setattr(o, "last", h))[0]),
    "an iterator": (STATE, lambda h, o: h if next(o.ticks) < 9 else -h),
    "an array": (STATE, lambda h, o: h if np.add(o.array, 1, o.array)[0] < 9 else -h),
    "Python's draws": (STATE, lambda h, o: h if random.random() < 0.99 else -h),
    "NumPy's draws": (STATE, lambda h, o: h if np.random.rand() < 0.99 else -h),
    "NumPy's normal draws": (STATE, lambda h, o: h if np.random.randn() < 9 else -h),
    "a generator's draws": (STATE, lambda h, o: h if o.rng.random() < 0.99 else -h),
    "an inner iterator": (STATE, lambda h, o: h if next(o.pairs)[0] < 9 else -h),
    "a schedule": (STATE, lambda h, o: o.schedule.step() or h),
    "a delay line": (STATE, lambda h, o: (h + o.ring[0], o.ring.append(h))[0]),
    "a shift": (STATE, lambda h, o: vars(o).update(before=o.last, last=h) or h),
    "a tensor's attribute": (STATE, lambda h, o: setattr(o.total, "n", o.total.n + 1) or h),
    "a slot": (STATE, lambda h, o: setattr(o.slotted, "data", o.slotted.data + 1) or h),
    "a hidden neuron": (STATE, lambda h, o: o.neuron(h) + h),
    "a draw from the state": ("distribution", lambda h, o: torch.poisson(h.exp())),
    "an operator": ("aten.cummax", lambda h, o: h.cummax(1).values),
    "a long sort": ("sorts", lambda h, o: h * h.repeat(1, 20).sort(1).values[:, :1]),
    "a partial scatter": ("scatters", lambda h, o: h.scatter(1, h[:1].argmax(1, True), 0.0)),
    "a sum that casts": ("aten.sum", lambda h, o: h * h.detach().sum(1, True, dtype=torch.long)),
    "eight bits": ("we lack", lambda h, o: h.to(torch.float8_e4m3fn).double()),
    "a factor": ("aten.linalg_qr", lambda h, o: h * torch.linalg.qr(h[..., None]).R[:, 0]),
    "a hook": ("register_hook", lambda h, o: h.register_hook(print) and h),
    "clipped weights": ("not linear", lambda h, o: h * Clipped.apply(o.norm.weight, 0.1)),
    "a gradient across units": ("backward applies", lambda h, o: Centred.apply(h)),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_leaves_no_trace(name):
    """N is as large as the width, so shapes alone would not tell rows from units."""
    (message, function), outside = REFUSED[name], Outside()
    init, xs = leaf(H, H), leaf(T, H, H)
    before = copy.deepcopy(
        (dict(outside.named_buffers()), outside.last, init, xs, torch.get_rng_state())
    )
    with pytest.raises(TraceError, match=message) as caught:
        scan(lambda h, x: (function(h + x + torch.rand(()), outside), None), init, xs)
    if name != "a gradient across units":
        assert f'"{__file__}", line {function.__code__.co_firstlineno}\n' in str(caught.value)
    after = dict(outside.named_buffers()), outside.last, init, xs, torch.get_rng_state()
    torch.testing.assert_close(after, before)
    assert (outside.seen, outside.count, [*outside.ring]) == ([], 0, [0, 0])
    assert outside.total.n == outside.slotted.data == outside.schedule.last_epoch == 0


def test_numpy_may_read_a_tensor_but_not_write_to_it():
    count = torch.zeros(1)

    def step(h, x, increment=0):
        count.numpy()[0] += increment
        return h + x if count.numpy()[0] < 9 else h, None

    check(step, leaf(2, H), leaf(T, 2, H))
    with pytest.raises(TraceError, match=PLACE):
        scan(lambda h, x: step(h, x, 1), leaf(2, H), leaf(T, 2, H))
    assert count == 0


def test_an_operator_cannot_swallow_a_refusal():
    def step(h, x):
        h += x
        return h, h

    with pytest.raises(TraceError, match=r"in place(.|\n)*h \+= x"):
        scan(step, leaf(2, H), leaf(T, 2, H))


CALLS = 0


class Counting(nn.Module):
    def forward(self, h):
        global CALLS
        CALLS += 1
        return h if CALLS < 9 else -h


def test_a_counter_is_found_in_a_closure_and_behind_a_method():
    count, module = 0, Counting()

    def step(h, x):
        nonlocal count
        count += 1
        return h + x if count < 9 else h, None

    for function, line in (step, "count += 1"), (lambda h, x: (module(h + x), None), "CALLS += 1"):
        with pytest.raises(TraceError, match=STATE) as caught:
            scan(function, leaf(2, H), leaf(T, 2, H))
        assert line in str(caught.value)
    assert count == CALLS == 0


class Holder:
    def __init__(self, data):
        self.data = data

    @property
    def held(self):
        return self.data


class Slotted:
    __slots__ = ("data",)


def slotted(data):
    (holder := Slotted()).data = data
    return holder


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (lambda: [0] * 5000, lambda data: data),
        (lambda: dict.fromkeys(range(-1, 5000), 0), lambda data: data),
        (lambda: np.zeros(5000), lambda data: data),
        (lambda: (*range(5000), [0]), lambda data: data[-1]),
        (lambda: [[0] * 400 for _ in range(300)], lambda data: data[-1]),
        (lambda: slotted([0]), lambda data: data.data),
    ],
)
def test_a_counter_is_found_among_many_objects_at_any_call(make, counts):
    holder, is_counting = Holder(make()), False

    def step(h, x):
        counts(holder.held)[-1] += is_counting
        return h + x if counts(holder.held)[-1] < 9 else h, None

    check(step, leaf(2, H), leaf(T, 2, H))
    is_counting = True
    with pytest.raises(TraceError, match=STATE):
        scan(step, leaf(2, H), leaf(T, 2, H))


@pytest.mark.parametrize("make", [lambda: [0] * 2**20, lambda: np.zeros(2**23)])
def test_too_many_objects_are_refused_only_if_the_step_can_name_them(make):
    holder = Holder(make())
    holder.gain, holder.rest = 0.5, "ta"
    check(lambda h, x: (holder.gain * h + x, None), leaf(2, H), leaf(T, 2, H))
    for read in (
        lambda: holder.held,
        lambda: getattr(holder, "_data"[1:]),
        lambda: getattr(holder, "DATA".lower()),
        lambda: getattr(holder, "da" + holder.rest),
        lambda: getattr(holder, "gain data".split()[1]),  # noqa: SIM905
    ):
        with pytest.raises(TraceError, match=f"too many to search(.|\n)*{__name__.split('.')[-1]}"):
            scan(lambda h, x, read=read: (h + x + read()[0], None), leaf(2, H), leaf(T, 2, H))


def test_tensors_that_are_kept_out_of_sight_are_found(monkeypatch):
    monkeypatch.setattr(inspect, "kept", [], raising=False)
    with pytest.raises(TraceError, match=STATE):
        scan(lambda h, x: (h + x, sys.modules["inspect"].kept.append(h)), leaf(2, H), leaf(T, 2, H))


def test_a_step_that_was_fused_is_refused_once_it_starts_to_draw():
    teaches = False

    def step(h, x):
        return x if teaches and random.random() < 1e-9 else h + x, None

    check(step, leaf(2, H), leaf(T, 2, H))
    teaches = True
    with pytest.raises(TraceError, match="random numbers"):
        scan(step, leaf(2, H), leaf(T, 2, H))


def test_a_first_step_that_differs_is_refused():
    state = {"is_first": True}

    def step(h, x):
        is_first, state["is_first"] = state["is_first"], False
        return x if is_first else h + x, None

    with pytest.raises(TraceError, match=STATE):
        scan(step, leaf(2, H), leaf(T, 2, H))
    assert state["is_first"]


def test_a_seed_and_a_complex_carry_are_refused():
    def step(h, x):
        torch.manual_seed(5)
        return h + torch.rand(H), None

    with pytest.raises(TraceError, match="generator"):
        scan(step, leaf(2, H), leaf(T, 2, H))
    with pytest.raises(TraceError, match="complex"):
        scan(lambda h, x: (h, h.abs()), torch.randn(2, H, dtype=torch.cdouble), leaf(T, 2))


def test_one_row_has_no_others_to_mix_with():
    def step(h, x):
        return (h + x - 0.5 * h.mean(0)).tanh(), None

    check(step, leaf(1, H), leaf(T, 1, H))
    with pytest.raises(TraceError, match=ROWS):
        scan(step, leaf(2, H), leaf(T, 2, H))


def test_rows_may_mix_outside_the_recurrence_unless_they_have_lengths():
    def step(h, x):
        return (h + x - x.mean(0)).tanh(), h.softmax(0)

    check(step, leaf(3, H), leaf(T, 3, H))
    with pytest.raises(TraceError, match="may mix the rows"):
        scan(step, leaf(3, H), leaf(T, 3, H), lengths=[1, 2, 3])


def test_integers_beyond_the_precision_are_refused():
    with pytest.raises(TraceError, match="holds integers"):
        scan(lambda n, x: (n + 1, None), torch.full((2,), 2**24 - 3), torch.empty(T, 2, 0).float())


@pytest.mark.parametrize(
    ("error", "message", "changed"),
    [
        (TypeError, "step: expected a function", {"step": 3}),
        (TypeError, r"step: expected it to return \(carry, y\)", {"step": lambda h, x: h}),
        (TypeError, "y: expected tensors", {"step": lambda h, x: (h, 1.0)}),
        (TraceError, "form of the carry", {"step": lambda h, x: ((h, h), None)}),
        (
            TraceError,
            r"from \(2, 4\) on cpu into \(2, 8\)",
            {"step": lambda h, x: (h.repeat(1, 2), None)},
        ),
        (TraceError, "Cast it back", {"step": lambda h, x: (h > x, h), "init": torch.rand(2, H)}),
        (TypeError, "init: expected tensors", {"init": np.zeros((2, H))}),
        (
            ValueError,
            r"init\[1\]: expected shape \(N, ...\)",
            {"init": (torch.ones(2, H), torch.ones(()))},
        ),
        (
            ValueError,
            r"xs\['b'\]: expected shape \(T, N",
            {"xs": {"a": torch.ones(T, 2), "b": torch.ones(3, 2)}},
        ),
        (ValueError, "xs: expected a tensor that gives T", {"xs": None}),
        (ValueError, "lengths", {"lengths": [1, T + 1]}),
        (ValueError, "lengths", {"lengths": torch.tensor([1, 2, 3])}),
        (TypeError, "reverse", {"reverse": "no"}),
    ],
)
def test_bad_arguments(error, message, changed):
    arguments = {
        "step": lambda h, x: (h + x, h),
        "init": torch.ones(2, H),
        "xs": torch.ones(T, 2, H),
    }
    with pytest.raises(error, match=message):
        scan(**arguments | changed)


tally, tallies, settings = 0.5, {"steps": []}, types.ModuleType("settings")
settings.count = 0


def count_globally():
    global tally
    tally += 1


def count_anew():
    global new_tally
    new_tally = globals().get("new_tally", 0) + 1


def count_in_an_import():
    import counted_settings

    counted_settings.count += 1


class Numbered:
    made = 0

    def __init__(self):
        Numbered.made += 1


class CountingConvolution(nn.Conv1d):
    """Only PyTorch's code names this method."""

    is_counting = False

    def _conv_forward(self, x, *weights):
        tallies["steps"] += [None] * self.is_counting
        return x


# Each writes where only the step's class leads.
WRITES = {
    "class": lambda kind: setattr(kind, "count", kind.count + 1),
    "new attribute": lambda kind: setattr(kind, "late", vars(kind).get("late", 0) + 1),
    "object": lambda kind: setattr(kind.box, "data", kind.box.data + 1),
    "tuple": lambda kind: kind.pair[1].append(None),
    "array": lambda kind: np.add(kind.array, 1, kind.array),
    "default": lambda kind, *, calls=[]: calls.append(None),
    "global": lambda kind: count_globally(),
    "global by string": lambda kind: globals().update(tally=globals()["tally"] + 1),
    "new global": lambda kind: count_anew(),
    "list": lambda kind: tallies["steps"].append(None),
    "module": lambda kind: setattr(kind.settings, "count", kind.settings.count + 1),
    "import": lambda kind: count_in_an_import(),
    "constructor": lambda kind: Numbered(),
}


@pytest.mark.parametrize("place", WRITES)
def test_state_that_only_a_class_leads_to_is_found_although_earlier_calls_had_none(
    place, monkeypatch
):
    write = WRITES[place]
    monkeypatch.setitem(sys.modules, "counted_settings", settings)

    class Counting(nn.Module):
        count, box, pair, array, settings = 0, Holder(0), (0, []), np.zeros(1), settings
        is_counting = False

        def forward(self, h, x):
            if self.is_counting:
                write(type(self))
            return h + x, None

    step, given = Counting(), (torch.zeros(2, 3), torch.ones(4, 2, 3))
    scan(step, *given), scan(step, *given)
    step.is_counting = True
    with pytest.raises(TraceError, match=STATE):
        scan(step, *given)
    assert (Counting.count, Counting.box.data, Counting.pair, Numbered.made) == (0, 0, (0, []), 0)
    assert (tally, tallies, settings.count) == (0.5, {"steps": []}, 0)
    assert not hasattr(Counting, "late") and "new_tally" not in globals()


def test_a_method_that_only_pytorch_names_is_searched_at_every_call():
    layer = CountingConvolution(1, 1, 1)
    for _ in range(2):
        check(step := lambda h, x: (layer(h + x), None), leaf(2, H), leaf(T, 2, H))
    layer.is_counting = True
    with pytest.raises(TraceError, match=STATE):
        check(step, leaf(2, H), leaf(T, 2, H))


def test_an_attributes_name_does_not_lead_to_a_global(monkeypatch):
    monkeypatch.setitem(globals(), "tanh", np.zeros(2**23))
    check(lambda h, x: ((h + x).tanh(), None), leaf(2, H), leaf(T, 2, H))


def test_two_classes_may_share_a_cache():
    class Scaled(torch.nn.Module):
        cache, scale = {}, 1.0

        def forward(self, x):
            if self.scale not in self.cache:
                self.cache[self.scale] = self.scale / 2
            return x * self.cache[self.scale]

    first, second = Scaled(), type("Other", (Scaled,), {})()

    def step(h, x):
        return (h := first(h) + second(x)), h

    for scale in 1.0, 1.0, 4.0:
        first.scale = scale
        last, _ = scan(step, torch.ones(1, 1), torch.ones(2, 1, 1))
        assert last.item() == (first.scale / 2) ** 2 + first.scale / 4 + 0.5


def test_a_lazy_module_and_a_backward_hook_are_named():
    lazy, hooked = nn.LazyLinear(H), nn.Linear(H, H)
    hooked.register_full_backward_hook(lambda *_: None)
    for layer, cause in (lazy, "lazy module"), (hooked, "backward hook"):
        with pytest.raises(TraceError, match=cause):
            scan(lambda h, x, layer=layer: (layer(h) + x, None), leaf(2, H), leaf(T, 2, H))
    lazy(torch.ones(2, H))
    check(lambda h, x: (lazy(h) + x, None), leaf(2, H), leaf(T, 2, H), lazy)

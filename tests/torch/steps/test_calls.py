"""The forms of a call, what may change between calls, and PyTorch's modes."""

import collections
import copy
import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import snntorch
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import rnnprims.torch
from rnnprims.cells import TraceError
from rnnprims.torch import scan
from rnnprims.torch.steps import capture
from tests.support import scans
from tests.support.scans import assert_close, check, leaf, loop, results, tensors
from tests.torch.steps.test_operators import Clipped

T, N, H = 5, 3, 6
EMITTED = pytest.mark.usefixtures("without_kernels")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.rate = nn.GRUCell(H, H), nn.Linear(H, 2), 0.5

    def step(self, h, x):
        h = h + self.rate * (self.cell(x, h) - h)
        return h, self.head(h).sort(1).values

    def forward(self, init, xs):
        return scan(self.step, init, xs)


@EMITTED
def test_trees_of_leaves_of_any_rank_and_type():
    State, mix = collections.namedtuple("State", "level grid"), leaf(3, 3)

    def step(carry, x):
        (level, grid), time = carry["state"], carry["time"]
        grid = (grid @ mix + x["grid"] * level[:, None, None] * x["rate"]).tanh()
        level = torch.where(x["on"] & (time % 2 == 0), grid.mean((1, 2)), level)
        new = {"state": State(level, grid), "time": time + 1, "idle": carry["idle"], "none": None}
        return new, [grid.transpose(0, 2), None, {"above": level > 0, "x": x["grid"], "mix": mix}]

    init = {
        "state": State(leaf(N), leaf(N, 2, 3)),
        "time": torch.arange(N),
        "idle": leaf(N, 0),
        "none": None,
    }
    xs = {
        "grid": leaf(T, N, 2, 3),
        "on": torch.rand(T, N) < 0.7,
        "rate": leaf(T),
        "no": None,
        "empty": leaf(T, N, 0),
    }
    check(step, init, xs, [mix])


def test_a_long_window_slides():
    layer = nn.Linear(300, 1)

    def step(window, x):
        return torch.cat([window[:, 1:], y := layer(window) + x], 1), y

    check(step, leaf(N, 300), leaf(T, N, 1), layer)


@EMITTED
def test_the_carry_may_come_back_in_another_order():
    def step(carry, x):
        return {"b": carry["a"] + x, "a": carry["b"] * 0.5}, None

    init, xs = {"a": leaf(N, H), "b": leaf(N, H)}, leaf(T, N, H)
    torch.testing.assert_close(scan(step, init, xs)[0], loop(step, init, xs)[0])


@EMITTED
def test_no_input_no_carry_and_no_y():
    layer = nn.Linear(H, H)
    check(
        lambda h, x: (layer(torch.cat([h, x], 1)).tanh(), h),
        leaf(N, H),
        torch.empty(T, N, 0),
        layer,
    )
    check(lambda _, x: (None, layer(x).cummax(1).values), None, leaf(T, N, H), layer)
    check(lambda _, x: ((), Clipped.apply(layer(x), 0.1)), (), leaf(T, N, H), layer)
    check(lambda h, x: (x, None), leaf(N, H), leaf(T, N, H))


def test_no_steps_one_step_and_no_rows():
    net, init = Net(), leaf(N, H)
    carry, ys = net(init, leaf(0, N, H))
    assert carry is init and ys.shape == (0, N, 2)
    check(net.step, init, leaf(1, N, H), net, lengths=[1, 0, 1])
    check(net.step, leaf(0, H), leaf(T, 0, H), net)


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_is_never_read(reverse):
    net, words, lengths = Net(), nn.Embedding(9, H), torch.tensor([T, 0, 2])

    def step(h, x):
        h, y = net.step(h, words(x[0]) * x[1].lgamma()[:, None])
        return h, (y, h, h.abs().digamma())

    init, tokens, gains = leaf(N, H), torch.randint(9, (T, N)), torch.rand(T, N) + 0.5
    is_padding, weights = torch.arange(T)[:, None] >= lengths, [*net.parameters(), words.weight]
    padded = tokens.masked_fill(is_padding, -1), gains.masked_fill(is_padding, torch.nan)
    options = {"reverse": reverse, "lengths": lengths}
    expected = results(loop, step, init, (tokens, gains), weights, **options)
    assert_close(results(scan, step, init, padded, weights, **options), expected, 1e-9)


@EMITTED
def test_a_seed_gives_the_loops_draws_in_either_direction():
    own = torch.Generator()

    def step(h, x):
        return F.dropout(h, 0.5) + F.dropout(x, 0.2) * torch.rand(N, 1, generator=own), h

    init, xs, found = leaf(N, H), leaf(T, N, H), []
    for run in loop, scan:
        own.manual_seed(0)
        found.append((results(run, step, init, xs, [], reverse=True), torch.rand(1, generator=own)))
    assert_close(*found, 1e-9)


def test_changes_are_seen_at_the_next_call_and_numbers_make_no_plan():
    net, init, xs = Net(), leaf(N, H), leaf(T, N, H)
    check(net.step, init, xs, net)
    with mock.patch.object(capture, "StepPlan", side_effect=AssertionError):
        for net.rate in 0.25, 0.125, 3, 0.5:
            net.cell.weight_hh.data.mul_(0.9)
            net.head = nn.Linear(H, 2)
            check(net.step, init, xs, net)
        check(net.step, init, leaf(T + 4, N, H), net)


@EMITTED
def test_flags_exponents_and_a_functions_numbers_are_seen_too():
    layer, init, xs = nn.Sequential(nn.Linear(H, H), nn.Dropout(0.5)), leaf(N, H), leaf(T, N, H)
    for power, limit, training in (
        (2, None, False),
        (3, None, False),
        (3, 0.1, False),
        (3, 0.2, False),
        (3, None, True),
    ):

        def step(h, x, power=power, limit=limit):
            h = layer(h + x).tanh() ** power
            return Clipped.apply(h, limit) if limit else h, None

        check(step, init, xs, layer.train(training))
    layer.eval().requires_grad_(False)
    check(step, init, xs, layer)


@EMITTED
def test_a_backward_that_ran_no_operator_is_still_looked_at_again():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, slope: slope if scale == 1 else scale * slope)

    for scale in 1, 0.5:  # noqa: B007
        check(lambda h, x: (Scaled.apply(h + x), None), leaf(N, H), leaf(T, N, H))


def test_the_carry_can_be_cut_from_its_history_and_no_model_is_kept_alive():
    net = Net()
    for _ in range(2):
        assert not net(leaf(N, H), leaf(T, N, H))[0].detach_().requires_grad
    weight = weakref.ref(net.cell.weight_hh)
    del net
    gc.collect()
    assert weight() is None


def test_a_known_step_is_only_rehearsed():
    net, init, xs = Net(), leaf(N, H), leaf(T, N, H)
    expected = net(init, xs)
    with mock.patch.object(capture, "StepRecorder", side_effect=AssertionError):
        torch.testing.assert_close(net(init, xs), expected)


@EMITTED
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_step_may_hold_scripts_compiled_code_and_our_own_cells():
    def gate(h, x):
        return h * x.sigmoid() + x

    def by(run, inner):
        return results(run, lambda h, x: (inner(h, x), h), init, xs, [])

    cell, init, xs = rnnprims.torch.GRUCell(H, H), leaf(N, H), leaf(T, N, H)
    for inner in gate, torch.jit.script(gate), torch.compile(gate, backend="eager"):
        assert_close([by(scan, inner) for _ in range(3)], [by(loop, gate)] * 3, 1e-9)
    scripted = torch.jit.script(nn.GRUCell(H, H))
    check(lambda h, x: (scripted(x, h), h), leaf(N, H), leaf(T, N, H), scripted)
    optimised = torch.jit.CompilationUnit("def f(h, x): return (h * x).tanh() * x + h\n").f
    by(loop, optimised)
    with pytest.raises(TraceError, match="in place of scripts"):
        by(scan, optimised)
    check(lambda h, x: (cell(x, h), h), leaf(N, H), leaf(T, N, H), cell)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    net, init, xs = Net(), leaf(N, H), leaf(T, N, H)
    with mode():
        check(net.step, init, xs, net)
        assert not net(init, xs)[0].requires_grad
    check(net.step, init, xs, net)


def test_under_autocast_the_types_are_the_loops():
    with scans.default_dtype(torch.float32):
        layer, init, xs = nn.Linear(H, H), leaf(N, H), leaf(T, N, H)

        def autocast(run):
            return torch.autocast("cpu")(run)

        for step in (
            (lambda h, x: (layer(h + x).tanh(), h + x)),
            (lambda h, x: (h + layer(x), layer(h))),
        ):
            expected, *found = (
                results(autocast(run), step, init, xs, [layer.weight]) for run in (loop, scan, scan)
            )
            assert_close(found, [expected] * 2, 0.05)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: lambda *a: checkpoint(net, *a, use_reentrant=False),
        lambda net: torch.compile(net, backend="aot_eager"),
        lambda net: torch.compile(net, backend="eager", fullgraph=True),
        lambda net: torch.export.export(net, (leaf(N, H), leaf(T, N, H))).module(),
        pytest.param(
            lambda net: torch.jit.trace(net, (leaf(N, H), leaf(T, N, H))),
            marks=pytest.mark.filterwarnings(
                "ignore::torch.jit.TracerWarning", "ignore:`torch.jit"
            ),
        ),
    ],
    ids=["checkpoint", "compile", "fullgraph", "export", "trace"],
)
def test_within_other_tools(wrap):
    torch.compiler.reset()
    capture._rehearsals.clear()  # so that the first call is recorded, and a checkpoint's second not
    net, init, xs = Net(), leaf(N, H), leaf(T, N, H)
    wrapped, weights = wrap(net), list(net.parameters())
    found = results(lambda _, *a: wrapped(*a), None, init, xs, weights)
    assert_close(found, results(loop, net.step, init, xs, weights), 1e-9)


def test_second_derivatives_and_transforms():
    net, init, xs = Net(), leaf(N, H), leaf(T, N, H)

    def penalty(run):
        (slope,) = torch.autograd.grad(
            run(net.step, init, xs)[1].sin().sum(), xs, create_graph=True
        )
        by_func = torch.func.grad(lambda x: run(net.step, init, x)[0].sum())(xs)
        return torch.autograd.grad(slope.square().sum(), [init, *net.parameters()]), by_func

    assert_close(penalty(scan), penalty(loop), 1e-9)
    with scans.without_kernels(), pytest.raises(TraceError, match="create_graph"):
        y = scan(lambda h, x: (Clipped.apply(h + x, 0.1),) * 2, init, xs)[1]
        torch.autograd.grad(y.sum(), xs, create_graph=True)


@EMITTED
def test_functions_leftovers_and_literals_are_rehearsed_too():
    with scans.default_dtype(torch.float32):
        neuron, layer = snntorch.Leaky(0.8), prune.l1_unstructured(nn.Linear(H, H), "weight", 0.3)
        init, xs = leaf(N, H), leaf(T, N, H)

        def step(potential, x):
            return neuron(layer(x) * torch.tensor(2.0) + np.sqrt(0.1), potential)[::-1]

        expected = results(loop, step, init, xs, [layer.weight_orig]), neuron.mem, neuron.reset
        check(step, init, xs)
        scan(step, init, -xs)
        with mock.patch.object(capture, "StepRecorder", side_effect=AssertionError):
            found = results(scan, step, init, xs, [layer.weight_orig]), neuron.mem, neuron.reset
        assert_close(found, expected, 1e-4)


@EMITTED
def test_a_rehearsal_tells_functions_with_one_forward_apart():
    def made(backward):
        methods = {"forward": lambda ctx, a, b: a * b, "backward": backward}
        methods = {name: staticmethod(method) for name, method in methods.items()}
        return type("Product", (torch.autograd.Function,), methods).apply

    first, second = made(lambda ctx, g: (g, None)), made(lambda ctx, g: (None, g))
    for product in (torch.no_grad()(torch.mul), first, second, made(lambda ctx, g: (-g, None))) * 2:
        check(lambda h, x, f=product: (f(h, x) + h, None), leaf(N, H), leaf(T, N, H))


@EMITTED
def test_a_rehearsal_sees_shapes_and_branches_that_depend_on_weights():
    gains = torch.ones(H)

    def step(h, x):
        h = h * gains[gains > 0].mean() + x * torch.tensor([gains[1]])
        return h if gains[0] > 0 else -h, None

    for index in 3, 0, 1:
        gains[index] = -1
        check(step, leaf(N, H), leaf(T, N, H))


@EMITTED
def test_a_dataclass_may_be_the_carry():
    @dataclasses.dataclass(frozen=True)
    class State:
        level: torch.Tensor
        rest: dict

    def step(state, x):
        return State(state.level * state.rest["a"] + x, state.rest), state

    init, xs = State(leaf(N, H), {"a": leaf(N, 1)}), leaf(2, N, H)
    carry, ys = scan(step, init, xs)
    first = step(init, xs[0])[0]
    torch.testing.assert_close(vars(carry), vars(step(first, xs[1])[0]))
    torch.testing.assert_close(ys.level, torch.stack([init.level, first.level]))


@EMITTED
def test_what_vmap_lacks_runs_step_by_step_and_checks_do_not_stop_it():
    def step(h, x):
        x = x * 2
        x[x > 1] = 0.5
        return h + x, torch.linalg.cholesky(h.exp().diag_embed())

    check(step, leaf(N, H), leaf(T, N, H))


def test_a_checkpoint_around_weights_that_are_computed():
    layer, init, xs = parametrizations.weight_norm(nn.Linear(H, H)), leaf(N, H), leaf(T, N, H)

    def step(h, x):
        return Clipped.apply(layer(h) + x, 0.1).tanh(), None

    def run(*arguments):
        return checkpoint(scan, *arguments, use_reentrant=False)

    expected = results(loop, step, init, xs, [*layer.parameters()])
    for _ in range(2):
        assert_close(results(run, step, init, xs, [*layer.parameters()]), expected, 1e-9)


def test_padding_stays_out_of_second_derivatives():
    def step(h, x):
        return (h / x).tanh(), None

    def penalty(run):
        carry = run(step, init, xs, lengths=[T, 0, 2])[0]
        (slope,) = torch.autograd.grad(carry.sum(), init, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), init)

    init, xs = leaf(N, H), torch.rand(T, N, H) + 1
    assert_close(penalty(scan), penalty(loop), 1e-9)


def test_threads_may_share_a_step():
    net, init, sequences = Net(), leaf(N, H), [leaf(T, N, H) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda xs: net(init, xs), sequences)]
    assert_close(found, [loop(net.step, init, xs) for xs in sequences], 1e-9)


@EMITTED
def test_another_thread_may_draw_while_a_step_is_recorded():
    def step(h, x):
        other = threading.Thread(target=torch.rand, args=[1])
        other.start()
        other.join()
        return F.dropout(h + x, 0.5), None

    with ThreadPoolExecutor(1) as pool:
        carry = pool.submit(scan, step, torch.zeros(N, 50), torch.ones(T, N, 50)).result()[0]
    assert 0.3 < (carry == 0).double().mean() < 0.7


@pytest.mark.parametrize("lengths", [None, [0, 3]])
@pytest.mark.parametrize("tracked", [(), ("h",), ("time",), ("kept",)])
def test_a_result_has_a_history_only_where_the_loop_gives_it_one(tracked, lengths):
    layer = nn.Linear(3, 3)
    layer.last = torch.zeros(2, 3)

    def step(carry, x):
        h = torch.tanh(layer(carry["h"]) + x)
        layer.last = (2 * h).detach()
        new = {"h": h, "time": carry["time"] + 1, "late": carry["time"] * 2, "kept": h.detach()}
        return new, (h.detach(), h, carry["late"] + carry["kept"])

    names = "h", "time", "late", "kept"
    init = {name: torch.zeros(2, 3, requires_grad=name in tracked) for name in names}
    found, expected = (
        [t.requires_grad for t in tensors(run(step, init, torch.ones(4, 2, 3), lengths=lengths))]
        for run in (scan, loop)
    )
    assert found == expected
    scan(step, init, torch.ones(4, 2, 3))
    assert copy.deepcopy(layer).last.untyped_storage().nbytes() == layer.last.nbytes

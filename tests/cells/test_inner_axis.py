"""Cells whose values are (heads, inner, units), against a loop in PyTorch."""
# ruff: noqa: RUF012

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import TraceError, inner_sum, shaped
from rnnprims.torch import Recurrent, swap_modules
from tests.support.inner_axis import Memory, memory_loop, memory_problem, through_vjp

LENGTHS = np.array([5, 0, 3])
FLAGS = np.random.default_rng(1).random((2, 5, 3)) < 0.5
ROWS = [{}, {"lengths": LENGTHS}, {"lengths": LENGTHS, "mask": FLAGS[0], "resets": FLAGS[1]}]


def network(cell=None, layers=2, **options):
    return rp.Network(cell or Memory(), 4, 4, layers, dtype="float64", seed=0, **options)


def cell_of(states, equations):
    members = {"states": states, "equations": lambda self, step: equations(step)}
    return type("Made", (cells.Cell,), members)()


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (v.detach() if torch.is_tensor(v) else v for v in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, 1e-10, 1e-12, strict=True)


@pytest.mark.parametrize(("rows", "direction"), [*zip(ROWS, ["l2r", "r2l", "l2r"], strict=True)])
def test_results_and_gradients_are_the_loops(rows, direction):
    net = network(Memory(2, 3, 37), direction=direction)
    x, cue, state, dy, dstate = problem = memory_problem(net)
    weights = [{n: torch.tensor(w, requires_grad=True) for n, w in c.items()} for c in net.weights]
    given = [torch.tensor(each, requires_grad=True) for each in (x, cue, *state)]
    real = np.arange(5)[:, None] < rows.get("lengths", np.full(3, 5))
    runs, resets = (real & rows.get(*pair) for pair in (("mask", True), ("resets", False)))
    how = (2, 3, 37), torch.tensor(runs), torch.tensor(resets), direction == "r2l"
    results = memory_loop(*given[:2], given[2:], weights, *how)
    leaves = [*given, *(each for cell in weights for each in cell.values())]
    slopes = torch.autograd.grad(results, leaves, [*map(torch.tensor, (dy, *dstate))])
    assert_close(through_vjp(net, *problem, **rows), [*results, *slopes])
    y, final = net(x, state, cue=cue, **{name: torch.tensor(each) for name, each in rows.items()})
    assert_close([y, *final], results)


@pytest.mark.parametrize("rows", ROWS)
def test_a_module_gives_what_its_network_does(rows):
    module = copy.deepcopy(Recurrent(Memory(), 4, 4, 2, dtype=torch.float64))
    x, cue, state, dy, dstate = problem = memory_problem(net := rp.from_torch(module))
    given = [torch.tensor(each, requires_grad=True) for each in (x, cue, *state)]
    flags = {name: torch.tensor(each) for name, each in rows.items()}
    y, final = module(given[0], tuple(given[2:]), cue=given[1], **flags)
    leaves = [*given, *module.parameters()]
    slopes = torch.autograd.grad([y, *final], leaves, [*map(torch.tensor, (dy, *dstate))])
    expected = through_vjp(net, *problem, **rows)
    expected = [g[:, 0].T if g.ndim == 3 and g.shape[1] == 1 else g for g in expected]
    assert_close([y, *final, *slopes], expected)


def test_each_form_of_input_gives_the_same():
    module = Recurrent(Memory(), 4, 4, 2, batch_first=True, dtype=torch.float64)
    x, cue, *_ = memory_problem(net := rp.from_torch(module))
    x, lengths = x.swapaxes(0, 1), [2, 5, 3]
    y, final = net(x, lengths=lengths, cue=cue)
    packed = pack_padded_sequence(torch.tensor(x), lengths, True, enforce_sorted=False)
    theirs, last = module(packed, cue=torch.tensor(cue))
    assert_close([pad_packed_sequence(theirs, True)[0], *last], [y, *final])
    order = packed.sorted_indices.numpy()
    rows, _ = net(packed.data.numpy(), batch_sizes=packed.batch_sizes.numpy(), cue=cue[:, order])
    assert_close([rows], [theirs.data])
    for call, convert in (net, np.asarray), (module, torch.tensor):
        one, last = call(convert(x[1]), cue=convert(cue[:, 1]))
        assert_close([one, *last], [y[1], *(part[:, 1] for part in final)])
        none, last = call(convert(x[:, :0]), tuple(map(convert, final)), cue=convert(cue[:0]))
        assert_close([none, *last], [y[:, :0], *final])
    _, pullback = net.vjp(x[:, :0], cue=cue[:0])
    assert_close(pullback(None, final).state, final)


def test_a_module_compiles_to_one_graph_and_has_second_derivatives():
    module = Recurrent(Memory(), 4, 4, direction="r2l", dtype=torch.float64)
    x, cue = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 1, 4), (2, 1)])

    def trained(call):
        y = call(x, lengths=torch.tensor([1]), cue=cue)[0]
        return y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_close(trained(compiled), trained(module))
    assert torch.autograd.gradgradcheck(lambda x: module(x, cue=cue)[0], [x], fast_mode=True)


def test_a_stream_gives_the_bits_of_one_call():
    x, cue, *_ = memory_problem(net := network())
    y, final = net(x, cue=cue)
    stream = net.stream(3)
    found = [stream.step(x[0], cue=cue[0])[None], stream.step(x[1:3], cue=cue[1:3])]
    assert not stream.step(x[3], cue=cue[3], active=[False] * 3).any()
    with pytest.raises(ValueError, match="out"):
        stream.step(x[3], np.empty(1), cue=cue[3])
    found.append(pickle.loads(pickle.dumps(stream)).step(x[3:], cue=cue[3:]))
    stream.step(x[3:], cue=cue[3:], lengths=[2, 2, 2])
    assert np.array_equal(np.concatenate(found), y)
    assert_close(stream.state, final)


def test_a_file_is_refused_by_other_equations(tmp_path):
    def rule(sign):
        def equations(step):
            new = step.h + sign * shaped(step.x, 1, 4, 1) * step.vectors("v", 1, width=3)[0]
            step.output(cells.tanh(inner_sum(cells.custom_gradient(new * new, (new, abs)))))
            return new

        return cell_of({"S": (1, 4, 3)}, equations)

    (net := network(rule(1), 1)).save(path := tmp_path / "net.npz")
    assert np.array_equal(rp.load(path, cell=rule(1))(x := np.ones((2, 4)))[0], net(x)[0])
    with pytest.raises(ValueError, match="have changed since"):
        rp.load(path, cell=rule(-1))


def test_a_matrix_may_be_read_by_a_norm_and_then_by_another_matrix():
    def equations(step):
        S, R = step.states
        S = S + shaped(step.x, 1, 4, 1) * cells.tanh(step.x)
        y = inner_sum(S)
        y = cells.custom_gradient(y, (y, lambda g: g * cells.mean(y)))
        R = 0.5 * R + shaped(y, 2, 2, 1) * cells.split(step.x, 2)[0]
        step.output(inner_sum(R), y)
        return S, R

    net = network(cell_of({"S": (1, 4, 4), "R": (2, 2, 2)}, equations), 1)
    x = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)
    y = (x.sum(2, keepdim=True) * x.tanh()).cumsum(0)
    y = y.detach() + (y - y.detach()) * y.detach().mean(2, keepdim=True)
    terms = (y.view(3, 2, 2, 2).sum(3, keepdim=True) * x[:, :, None, :2]).flatten(2)
    z = torch.stack([sum(0.5 ** (t - s) * terms[s] for s in range(t + 1)) for t in range(3)])
    (found, _), pullback = net.vjp(x.detach().numpy())
    dx = pullback((np.ones((3, 2, 4)), None)).x
    assert_close([*found, dx], [z, y, *torch.autograd.grad(z.sum(), x)])


def test_training_keeps_no_matrix_for_every_step():
    net = network(Memory(2, 128, 128), 1)
    through_vjp(net, *memory_problem(net, 2, 1))
    problem = memory_problem(net, steps := 512, 1)
    tracemalloc.start()
    through_vjp(net, *problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < steps * problem[2][0].nbytes / 3


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: network(direction="bi_sum"), "direction: expected l2r"),
        (lambda _: network(dropout=0.5), "dropout: expected 0"),
        (lambda _: network().quantize(), "weights_dtype: expected None"),
        (lambda _: network().astype("bfloat16"), "weights_dtype: expected None"),
        (lambda path: network().astype("float32").export(path, "net"), "expected no inner axis"),
        (lambda _: rp.PrimitiveDesc(network().desc), "expected no inner axis"),
        (lambda _: network(direction="r2l")(np.ones((1, 4)), resets=[True], cue=[1]), "resets"),
        (lambda _: network()(np.ones((1, 4)), (np.ones(1),) * 4, cue=[1]), r"state\[0\]"),
        (lambda _: network()(np.ones((1, 4))), "cue"),
        (lambda _: swap_modules(Recurrent(Memory(), 4, 4), frozen=True), "frozen: expected False"),
    ],
)
def test_what_the_matrix_kernels_lack_is_refused(action, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        action(tmp_path)


def test_no_layer_has_the_masks_of_another_seeds():
    def equations(step):
        step.output(step.x)
        return step.dropout(0 * step.h + 1, 0.5)

    net = network(cell_of({"S": (1, 8, 8)}, equations))
    masks = [mask for seed in (0, 1) for mask in net.vjp(np.zeros((1, 4)), seed=seed)[0][1]]
    assert len(np.unique(masks, axis=0)) == 4


def test_dropout_has_a_mask_for_each_element():
    class Dropping(cells.Cell):
        states = {"S": (2, 2, 8)}

        def equations(self, step):
            return step.dropout(0 * step.h + 1, 0.5)

    (y, _), _ = rp.Network(Dropping(), 1, 1).vjp(np.zeros((50, 1, 1)), seed=0)
    assert set(y.flat) == {0, 2} and np.unique(y[:, 0], axis=1).shape == (50, 32)


@pytest.mark.parametrize(
    ("shape", "new", "message"),
    [
        ((2, 3, 4), lambda s: s.h * shaped(s.x, 2, 2, 2), r"width 2 \* 2 \* 2, found 6"),
        ((2, 3, 4), lambda s: s.h * shaped(s.x, 3, 2, 1), "shapes that broadcast"),
        ((2, 3, 4), lambda s: s.h * s.x, "shapes that broadcast"),
        ((2, 3, 4), lambda s: s.h * inner_sum(s.x), "a value that has a shape"),
        ((2, 3, 4), lambda s: inner_sum(s.h), r"a new state of shape \(2, 3, 4\)"),
        ((2, 3, 4), lambda s: s.h * cells.mean(s.h), "return to itself only through"),
        (
            (2, 3, 4),
            lambda s: s.h * cells.custom_gradient(k := shaped(s.x, 2, 3, 1), (k, cells.tanh)),
            "a multiple of g",
        ),
        ((2, 0, 4), lambda s: s.h, "states"),
        ((2, 3), lambda s: s.h, "states"),
    ],
)
def test_wrong_shapes_are_refused(shape, new, message):
    with pytest.raises(TraceError, match=message):
        rp.Network(cell_of({"S": shape}, new), 6, 1)

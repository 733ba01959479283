"""Cells whose values are (heads, inner, units), against a loop in PyTorch."""
# ruff: noqa: RUF012

import copy
import pickle
import tracemalloc

import numba
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprims as rp
from rnnprims import cells
from rnnprims.cells import TraceError, inner_sum, shaped
from rnnprims.conf.chain import SpanCutter
from rnnprims.torch import Recurrent, swap_modules
from tests.support.inner_axis import Echo, Memory, memory_loop, memory_problem, through_vjp
from tests.support.problems import leaves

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


@pytest.fixture(params=["whole", "in spans"])
def spans(request, monkeypatch):
    """Calls of five steps are cut into three."""
    if request.param != "whole":
        monkeypatch.setattr(SpanCutter, "_most_steps", lambda *_: 2)


@pytest.mark.parametrize(("rows", "direction"), [*zip(ROWS, ["l2r", "r2l", "l2r"], strict=True)])
def test_results_and_gradients_are_the_loops(rows, direction, spans):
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
def test_a_module_gives_what_its_network_does(rows, spans):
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


def test_each_form_of_input_gives_the_same(spans):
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


@pytest.mark.parametrize("direction", ["l2r", "r2l"])
@pytest.mark.parametrize("form", ["batch first", "packed", "single"])
def test_spans_change_no_gradient_in_any_form(form, direction, monkeypatch):
    module = Recurrent(Echo(), 4, 4, batch_first=True, direction=direction, dtype=torch.float64)
    net, (x, value) = rp.from_torch(module), (torch.randn(3, 5, 4).double(), torch.randn(5, 3, 3))
    mask, rows = torch.tensor(FLAGS[0]), {}
    if form == "single":
        x, value, mask = x[0], value[:, 0], mask[:, 0]
    x, value = x.requires_grad_(), value.double().requires_grad_()

    def trained():
        given = pack_padded_sequence(x, [1, 5, 3], True, False) if form == "packed" else x
        (y, side), state = module(given, mask=mask, value=value)
        order, data = slice(None), x
        if form == "packed":
            order, data, y = given.sorted_indices, given.data, y.data
            rows["batch_sizes"] = given.batch_sizes.numpy()
        loss = y.square().sum() + side.sin().sum() + state.square().sum()
        found = y, side, state, *torch.autograd.grad(loss, [x, value, *module.parameters()])
        own = (each[:, order] if form == "packed" else each for each in (value.detach(), mask))
        keywords = dict(zip(("value", "mask"), map(torch.Tensor.numpy, own), strict=True)) | rows
        (ys, state), pullback = net.vjp(data.detach().numpy(), **keywords)
        assert_close([*ys, state], leaves(net(data.detach().numpy(), **keywords)))
        slopes = pullback(ys, state)
        return *found, slopes.x, slopes.side_inputs["value"], *slopes.weights[0].values()

    expected = trained()
    monkeypatch.setattr(SpanCutter, "_most_steps", lambda *_: 2)
    assert_close(trained(), expected)


@pytest.mark.parametrize("sticky", [False, True])
def test_backward_has_the_masks_that_each_span_drew(sticky, monkeypatch):
    monkeypatch.setattr(SpanCutter, "_most_steps", lambda *_: 1)
    module = Recurrent(Echo(0.5, sticky), 4, 4, dtype=torch.float64)
    x, value = torch.ones(4, 20, 4).double(), torch.ones(4, 20, 3).double().requires_grad_()
    ((_, ours), _), pullback = rp.from_torch(module).vjp(x.numpy(), value=value.detach().numpy())
    (_, theirs), _ = module(x, value=value)
    slopes = pullback((None, np.ones((4, 20, 3)))).side_inputs["value"]
    assert_close([slopes, *torch.autograd.grad(theirs.sum(), value)], [ours, theirs])
    for masks in ours, theirs.detach().numpy():
        assert len(np.unique(masks, axis=0)) == (1 if sticky else 4)


def test_spans_change_no_mask_of_a_seed(monkeypatch):
    net, x = rp.Network(Echo(0.5), 4, 4, seed=0), np.ones((7, 5, 4))
    for seed in 0, 2**63 - 1:
        expected = net.vjp(x, value=x[..., 1:], seed=seed)[0][0][1]
        with monkeypatch.context() as patch:
            patch.setattr(SpanCutter, "_most_steps", lambda *_: 2)
            assert np.array_equal(net.vjp(x, value=x[..., 1:], seed=seed)[0][0][1], expected)


def test_spans_keep_narrow_types_from_costing_accuracy(monkeypatch):
    module, x = Recurrent(Echo(), 4, 4, dtype=torch.bfloat16), torch.ones(300, 2, 4).bfloat16()

    def trained():
        (y, _), _ = module(x, lengths=torch.tensor([3, 255], dtype=torch.uint8), value=x[..., 1:])
        return y, *torch.autograd.grad(y.sum(), [*module.parameters()])

    expected = trained()
    monkeypatch.setattr(SpanCutter, "_most_steps", lambda *_: 8)
    torch.testing.assert_close(trained(), expected, rtol=2**-8, atol=0)


def test_a_module_may_change_a_transposed_input_after_its_spans(monkeypatch):
    monkeypatch.setattr(SpanCutter, "_most_steps", lambda *_: 2)
    module = Recurrent(Echo(), 4, 4, batch_first=True, dtype=torch.float64)
    x = torch.randn(3, 5, 4, dtype=torch.float64, requires_grad=True)
    found = []
    for changes in False, True:
        (y, _), _ = module(z := x.clone(), value=torch.ones(5, 3, 3).double())
        if changes:
            z.zero_()
        found += torch.autograd.grad(y.sum(), x)
    assert found[0].equal(found[1])


def test_spans_hide_no_bad_argument_and_no_later_change(monkeypatch):
    monkeypatch.setattr(SpanCutter, "_most_steps", lambda *_: 2)
    net = rp.from_torch(module := Recurrent(Echo(), 4, 4, dtype=torch.float64))
    x, value = torch.randn(5, 3, 4).double(), torch.randn(5, 3, 3).double()
    bad = {"value": torch.ones(6, 3, 3).double(), "mask": torch.ones(6, 3) > 0}
    for name, wrong in (bad | {"lengths": torch.tensor([1, 2, 6])}).items():
        for call in module, net.vjp:
            with pytest.raises(ValueError, match=f"{name}: "):
                call(x, **{"value": value, name: wrong})
    own, mask = value.numpy().copy(), FLAGS[0].copy()
    (ys, _), pullback = net.vjp(x, value=own, mask=mask)
    expected, own[:], mask[:] = pullback(ys).x, 0, False
    assert np.array_equal(pullback(ys).x, expected)
    (y, _), _ = module(x, value=value)
    module.key_l0.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_frozen_module_and_njit_code_give_the_networks_bits():
    def equations(step):
        step.output(
            inner_sum(S := 0.5 * step.h + shaped(step.x, 1, 4, 1) * step.dense(step.x, 4, "v"))
        )
        return S

    module = Recurrent(cell_of({"S": (1, 4, 4)}, equations), 4, 4, 2, dtype=torch.float64)
    y, state = (net := rp.from_torch(module))(x := np.random.default_rng(0).normal(size=(5, 3, 4)))
    with torch.no_grad():
        swap_modules(module, frozen=True).eval()
        for _ in range(4):  # in shared memory, its weights can be watched no longer
            found = module(torch.tensor(x))
            assert np.array_equal(found[0], y) and np.array_equal(found[1], state)
            module.share_memory()
    (stream := net.stream(1)).resize(3)
    steps = numba.njit(lambda stream, x: [stream.step(frame) for frame in x])(stream, x)
    assert np.array_equal(steps, y) and np.array_equal(stream.state, state)


def test_threads_change_no_bit():
    x, cue, state, *_ = memory_problem(net := network(Memory(2, 3, 37)), 700, 3)
    for rows in {}, {"lengths": [700, 0, 431]}:
        rp.set_num_threads(1)
        expected = leaves(net(x, state, cue=cue, **rows))
        rp.set_num_threads(2)
        for _ in range(3):  # the workers wake meanwhile
            assert all(map(np.array_equal, leaves(net(x, state, cue=cue, **rows)), expected))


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


def test_idle_rows_keep_their_state_and_change_no_bit_of_the_others():
    x, cue, state, *_ = memory_problem(net := network(Memory(2, 3, 37)), 3, 9)
    lengths, stream = np.array([0, 3, 3, 0, 1, 3, 0, 0, 2]), net.stream(9)
    stream.state = state
    y, final = net(x, state, lengths, cue=cue)
    assert np.array_equal(stream.step(x, cue=cue, lengths=lengths), y)
    assert all(map(np.array_equal, stream.state, final))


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


def test_a_matrix_may_be_read_by_a_norm_and_then_by_another_matrix(spans):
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


class Selective(cells.Cell):
    states = {"S": (1, 16, 256)}

    def equations(self, step):
        rate = cells.sigmoid(step.dense(step.x, 256, "rate"))
        B, C = (shaped(step.dense(step.x, 16, name), 1, 16, 1) for name in "BC")
        step.output(inner_sum(C * (S := (1 - rate) * step.h + B * rate * step.x)))
        return S


def test_training_holds_at_most_twice_its_inputs_outputs_and_their_gradients(monkeypatch):
    monkeypatch.setattr("rnnprims.conf.chain._FREE_ELEMENTS", 0)
    net, x = rp.Network(Selective(), 256, 256), np.ones((4096, 2, 256), np.float32)
    net.vjp(x[:2])[1](x[:2])
    tracemalloc.start()
    (y, _), pullback = net.vjp(x)
    pullback(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + 2 * x.nbytes < 2 * 2 * (x.nbytes + y.nbytes)  # x and dy were there before


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: network(direction="bi_sum"), "direction: expected l2r"),
        (lambda: network(dropout=0.5), "dropout: expected 0"),
        (lambda: network().quantize(), "weights_dtype: expected None"),
        (lambda: network().astype("bfloat16"), "weights_dtype: expected None"),
        (lambda: rp.PrimitiveDesc(network().desc), "expected no inner axis"),
        (lambda: network(direction="r2l")(np.ones((1, 4)), resets=[True], cue=[1]), "resets"),
        (lambda: network()(np.ones((1, 4)), (np.ones(1),) * 4, cue=[1]), r"state\[0\]"),
        (lambda: network()(np.ones((1, 4))), "cue"),
        (lambda: swap_modules(Recurrent(Memory(), 4, 4), frozen=True, dtype="int8"), "dtype: "),
    ],
)
def test_what_the_matrix_kernels_lack_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()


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


@pytest.mark.parametrize("is_written_twice", [False, True])
def test_a_straight_through_value_cancels_in_a_matrix(is_written_twice):
    class Cancelling(cells.Cell):
        states = {"memory": (1, 3, 5)}

        def equations(self, step):
            z = (step.h + 0.7) * step.x
            again = (step.h + 0.7) * step.x if is_written_twice else z
            memory = z + cells.stop_gradient(0 - again)
            step.output(cells.inner_sum(memory))
            return memory

    y, memory = rp.Network(Cancelling(), 5, 5)(np.random.default_rng(0).random((4, 2, 5)))
    assert not y.any() and not memory.any()

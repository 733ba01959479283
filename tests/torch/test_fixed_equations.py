"""A `Recurrent` keeps the equations that it was made with, and nothing outlives it."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import rnnprims as rp
from rnnprims import cells
from rnnprims.torch import GRU, Recurrent, swap_modules
from tests.support.torch_modules import assert_agree, results

X = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))


class Leaky(cells.Cell):
    gates = ("new",)
    rate = 0.5

    def __init__(self, options=None):
        self.options = options or {}

    def equations(self, step):
        (new,) = step.sums(step.h)
        rate = step.scalar(self.options.get("rate", self.rate))
        return rate * step.h + cells.tanh(new) * (0.5 if step.training else 1)


def by_hand(module, rate):
    h = torch.zeros(2, 5)
    for x in X:
        sums = x @ module.weight_ih_l0.T + h @ module.weight_hh_l0.T + module.bias_l0
        h = rate * h + sums.tanh() * (0.5 if module.training else 1)
    return h[None]


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager")


USES = {
    "call": lambda m: m(X),
    "eval": lambda m: m.eval()(X),
    "double": lambda m: copy.deepcopy(m).double()(X.double()),
    "pickle": lambda m: pickle.loads(pickle.dumps(m))(X),
    "frozen": lambda m: swap_modules(m.eval(), frozen=True)(X),
    "compile": lambda m: compiled(m)(X),
    "vmap": lambda m: torch.vmap(m, 1, 1, randomness="same")(X),
}


@pytest.mark.parametrize("use", USES)
def test_a_later_change_to_the_cell_reaches_no_use_of_the_module(use, monkeypatch):
    module = Recurrent(Leaky(), 4, 5)
    monkeypatch.setattr(Leaky, "rate", 0.9)
    assert_agree(USES[use](module)[1].float(), by_hand(module, 0.5), 1e-6)


def test_what_holds_the_cell_itself_is_refused_once_that_has_changed(monkeypatch):
    module = Recurrent(Leaky(), 4, 6)
    stored = pickle.dumps(module)
    monkeypatch.setattr(Leaky, "rate", 0.9)
    refusal = pytest.raises(ValueError, match=r"^cell: .* have changed since")
    with refusal:
        rp.from_torch(module)
    del module
    gc.collect()
    with refusal:
        pickle.loads(stored)


def test_a_module_does_not_run_the_cell_of_an_earlier_one():
    options = {"rate": 0.25}
    Recurrent(Leaky(options), 4, 5)
    options["rate"] = 0.75
    module = Recurrent(Leaky({"rate": 0.25}), 4, 5)
    assert_agree(module(X)[1], by_hand(module, 0.25), 1e-6)


def test_deleted_modules_leave_no_descriptors():
    def count(rates):
        for rate in rates:
            results(Recurrent(Leaky({"rate": rate}), 4, 5), X)
        gc.collect()
        return sum(type(thing) is rp.RnnDesc for thing in gc.get_objects())

    assert count([0.11]) == count([0.12, 0.13, 0.14])


@pytest.mark.parametrize(("wrap", "rate"), [(nn.Sequential, 0.31), (compiled, 0.32)])
def test_a_graph_outlives_its_module(wrap, rate):
    module, x = Recurrent(Leaky({"rate": rate}), 4, 5), X.clone().requires_grad_()
    expected, alive = torch.autograd.grad(module(x)[0].sum(), x), weakref.ref(module)
    loss = wrap(module)(x)[0].sum()
    del module
    torch.compiler.reset()
    gc.collect()
    assert alive() is None
    assert_agree(torch.autograd.grad(loss, x, create_graph=wrap is nn.Sequential), expected, 1e-5)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", [nn.GRU, GRU])
@pytest.mark.parametrize(
    ("cell", "bias"), [(cells.Gru(), False), (cells.Gru(), True), (cells.LayerNormGru(), False)]
)
def test_torchs_order_of_gates_is_refused_and_nothing_is_loaded(cell, bias, kind):
    model = nn.Sequential(Recurrent(cell, 4, 5, bias=bias))
    before = copy.deepcopy([*model.parameters()])
    with pytest.raises(RuntimeError, match=r"^state_dict: expected 0.weight_ih_l0 .* torch.nn's"):
        model.load_state_dict(nn.Sequential(kind(4, 5, bias=bias)).state_dict(), strict=False)
    assert_agree([*model.parameters()], before, 0)


@pytest.mark.parametrize("carry", [dict, through_a_file])
@pytest.mark.parametrize("bias", [False, True])
def test_matrices_that_may_be_torchs_or_ours_load_only_after_the_line_in_the_message(carry, bias):
    first, second = (nn.Sequential(Recurrent(cells.Gru(), 4, 5, 2, bias=bias)) for _ in range(2))
    state_dict = carry({name: v for name, v in first.state_dict().items() if "weight" in name})
    with pytest.raises(RuntimeError, match=r"^state_dict: .* torch.nn's has too") as refusal:
        second.load_state_dict(state_dict, strict=not bias)
    exec(str(refusal.value).rpartition("first: ")[2], {"torch": torch, "state_dict": state_dict})
    second.load_state_dict(state_dict, strict=not bias)
    assert torch.equal(second[0].weight_hh_l1, first[0].weight_hh_l1)


@pytest.mark.parametrize("carry", [dict, through_a_file])
@pytest.mark.parametrize("bias", [False, True])
def test_the_cells_order_of_gates_does_not_load_into_a_gru(carry, bias):
    state, gru = (
        carry(Recurrent(cells.Gru(), 4, 5, bias=bias).state_dict()),
        nn.GRU(4, 5, bias=bias),
    )
    with pytest.raises(RuntimeError, match="Unexpected key"):
        copy.deepcopy(gru).load_state_dict(state)
    before = copy.deepcopy([*gru.parameters()])
    with pytest.raises(RuntimeError, match=r"^state_dict: .* a Recurrent wrote it"):
        swap_modules(gru).load_state_dict(state, strict=False)
    assert_agree([*gru.parameters()], before, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("carry", [copy.deepcopy, dict, through_a_file])
def test_our_own_state_dict_loads_and_so_does_torchs_in_the_same_order(carry):
    first, second = (Recurrent(cells.Gru(), 4, 5, bias=False) for _ in range(2))
    second.load_state_dict(carry(first.state_dict()))
    assert_agree(second(X), first(X), 0)
    ours, theirs = Recurrent(cells.Lstm(), 4, 5, bias=False), nn.LSTM(4, 5, bias=False)
    ours.load_state_dict(carry(theirs.state_dict()))
    assert_agree(ours(X), theirs(X), 1e-6)

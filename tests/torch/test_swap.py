"""`swap_modules` and `restore_modules`."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations, parametrize

import rnnprims as rp
import rnnprims.torch
from rnnprims.torch import restore_modules, swap_modules
from tests.support.torch_modules import assert_agree, results

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:model")
NAMES = "LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.LSTM(4, 4)
        self.rest = nn.ModuleList([nn.GRU(4, 4), nn.RNN(4, 4, nonlinearity="relu"), self.first])
        parametrizations.weight_norm(self.rest[0], "weight_hh_l0")

    def forward(self, x):
        for layer in (self.first, *self.rest):
            x, _ = layer(x)
        return x


def test_one_call_swaps_a_models_modules_and_keeps_all_else():
    model, x, calls = Tagger().double(), torch.randn(3, 2, 4).double(), []
    untouched, parameters = Tagger().double(), list(model.parameters())
    model.first.register_forward_hook(lambda *_: calls.append(1))
    assert swap_modules(model) is model
    kinds = (rnnprims.torch.GRU, rnnprims.torch.RNN, rnnprims.torch.LSTM)
    assert all(map(isinstance, model.rest, kinds))
    assert not any(map(isinstance, untouched.rest, kinds))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_agree(results(swap_modules(model), x), results(untouched, x))
    assert len(calls) == 2
    parametrize.remove_parametrizations(model.rest[0], "weight_hh_l0")
    assert type(model.rest[0]) is rnnprims.torch.GRU


@pytest.mark.parametrize("frozen", [False, True])
def test_restoring_leaves_no_trace(frozen):
    model, untouched, x = Tagger(), Tagger(), torch.randn(3, 2, 4)
    swap_modules(model, frozen=frozen)(x)
    assert restore_modules(model) is model
    for ours, theirs in zip(model.modules(), untouched.modules(), strict=True):
        assert type(ours).__mro__[1:] == type(theirs).__mro__[1:]
        assert vars(ours).keys() == vars(theirs).keys()
    assert type(model.first) is nn.LSTM
    assert_agree(results(model, x), results(untouched, x), 0)


@pytest.mark.parametrize("name", NAMES)
def test_a_bare_module_of_each_class_is_swapped_and_restored(name):
    module = getattr(nn, name)(2, 3)
    assert type(swap_modules(module)) is getattr(rnnprims.torch, name)
    assert type(restore_modules(module)) is getattr(nn, name)


class Doubling:
    def forward(self, x, hx=None):
        return super().forward(self.double_it(x), hx)

    def double_it(self, x):
        return 2 * x


class DoublingGru(Doubling, nn.GRU):
    pass


class DoublingCell(Doubling, nn.LSTMCell):
    pass


def runs_on_torchs_operators(module, x):
    with torch.profiler.profile() as profile:
        module(x)
    return any("sigmoid" in event.name for event in profile.events())


@pytest.mark.parametrize("kind", [DoublingGru, DoublingCell])
def test_a_subclass_keeps_its_methods_through_swapping_copying_and_restoring(kind):
    module, x = kind(4, 5, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64)
    expected = results(module, x)
    assert runs_on_torchs_operators(module, x)
    swap_modules(module)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(each, kind) and not runs_on_torchs_operators(each, x)
        assert_agree(results(each, x), expected)
        assert type(restore_modules(each)) is kind


def test_a_class_derived_from_ours_cannot_be_restored_and_says_so():
    class Derived(rnnprims.torch.GRU):
        pass

    with pytest.warns(UserWarning, match="0: left as it is"):
        assert type(restore_modules(nn.Sequential(Derived(2, 2)))[0]) is Derived


def patched():
    module = nn.GRU(2, 2)
    module.forward = module.forward
    return module


@pytest.mark.parametrize(
    ("make", "reasons"),
    [
        (lambda: nn.Linear(2, 2), []),
        (lambda: torch.jit.script(nn.LSTMCell(2, 2)), ["TorchScript"]),
        (lambda: nn.RNNBase("GRU", 2, 2), ["none of torch.nn's six"]),
        (patched, ["in place of its forward"]),
    ],
)
def test_swapping_nothing_warns_and_says_why(make, reasons):
    model = nn.Sequential(make())
    with pytest.warns(UserWarning) as caught:
        swap_modules(model)
    for warning, words in zip(caught, [*reasons, "model: nothing was swapped"], strict=True):
        assert words in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_pytorchs_quantizer_warns_and_works_after_restoring(name):
    kind = getattr(nn, name)
    model = swap_modules(nn.Sequential(kind(4, 5)))
    with pytest.warns(UserWarning, match=r"model: .* restore_modules.* frozen=True"):
        quantize_dynamic(model, {kind})
    with warnings.catch_warnings(action="ignore"):
        assert "Quantized" in repr(quantize_dynamic(restore_modules(model), {kind}))


def test_a_swapped_cell_converts_to_a_network():
    cell, x = swap_modules(nn.GRUCell(4, 5)), torch.randn(3, 4)
    assert_agree(torch.from_numpy(rp.from_torch(cell)(x.numpy()[None])[0][0]), cell(x), 1e-6)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"model": [nn.GRU(2, 2)]}, TypeError),
        ({"frozen": "int8"}, TypeError),
        ({"dtype": "int8"}, ValueError),
        ({"dtype": "int4", "frozen": True}, ValueError),
        ({"dtype": torch.float16, "frozen": True}, ValueError),  # for a float64 module
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(keywords, error):
    model = nn.Sequential(nn.GRU(2, 2), nn.GRU(2, 2).double())
    with pytest.raises(error, match=f"^{next(iter(keywords))}: "):
        swap_modules(**{"model": model} | keywords)
    assert type(model[0]) is nn.GRU

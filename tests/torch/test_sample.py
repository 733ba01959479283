"""`swap_modules(..., sample=)` gives each module the narrowest precision that will do."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnprims as rp
from rnnprims.torch import Recurrent, swap_modules
from tests.support.torch_modules import assert_agree, tensors

SCALES = torch.logspace(0, 4, 16)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def for_raw_features(module):
    """As training makes up for features of very different sizes."""
    next(module.parameters()).data /= SCALES
    return module.eval()


def quantized(model, sample, dtype="int8"):
    return swap_modules(copy.deepcopy(model), frozen=True, dtype=dtype, sample=sample)


def error(found, expected):
    found, expected = (tensors(result)[0].detach() for result in (found, expected))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("raw", [False, True])
def test_a_module_gets_the_choice_of_its_network(raw, dtype):
    module, x = nn.LSTM(16, 24, 2), torch.randn(9, 3, 16)
    module, x = (for_raw_features(module), x * SCALES) if raw else (module, x)
    net = rp.from_torch(module).quantize(x.numpy(), dtype=dtype)
    assert (net.desc.input_weights_dtype is not None) == (raw and dtype == "int8")
    assert torch.equal(quantized(module, x, dtype)(x)[0], torch.from_numpy(net(x.numpy())[0]))


def test_packed_input_states_and_every_form_of_sample():
    module, x = for_raw_features(nn.GRU(16, 24, bidirectional=True)), torch.randn(9, 3, 16) * SCALES
    packed, h = pack_padded_sequence(x, [4, 9, 1], enforce_sorted=False), torch.randn(2, 3, 24)
    for sample in packed, (packed, h), {"input": x, "hx": h}, x[:, 0]:
        assert 0 < error(quantized(module, sample)(packed, h), module(packed, h)) < 0.02


def test_any_cell_with_all_its_arguments():
    module = for_raw_features(Recurrent(rp.cells.Gru(attention=True), 16, 24, batch_first=True))
    given = {"input": torch.randn(3, 9, 16) * SCALES, "attention": torch.rand(9, 3)}
    given |= {"lengths": [4, 9, 0], "resets": torch.rand(9, 3) < 0.2}
    assert 0 < error(quantized(module, given)(**given), module(**given)) < 0.02


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(4, 16, bias=False, nonlinearity="relu")
        # Each unit adds up its own input, and so the errors of every step.
        self.cell.weight_hh.data = 0.999 * torch.eye(16) + 2e-4
        self.cell.weight_ih.data.abs_()

    def forward(self, x):
        states = [None]
        for frame in x:
            states.append(self.cell(frame, states[-1]).clone())
        return torch.stack(states[1:])


def test_the_errors_of_a_cell_in_a_loop_are_measured_as_they_add_up():
    model, x = Loop(), torch.rand(200, 2, 4)
    assert error(quantized(model, None)(x), model(x)) > 0.05
    assert 0 < error(quantized(model, x)(x), model(x)) < 0.02


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gru, self.unused = nn.BatchNorm1d(3), nn.GRU(16, 8), nn.GRU(2, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.state, self.seen = None, []

    def forward(self, x):
        self.calls += 1
        y, self.state = self.gru(self.norm(x) + torch.randn(16) * random.random(), self.state)
        self.seen.append(y)
        return y


def test_the_model_is_left_as_it_was():
    model, x = Streaming(), torch.randn(5, 3, 16)
    model.gru.register_forward_hook(lambda *_: None)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pythons = random.getstate()
    with pytest.warns(UserWarning, match="^sample: it does not reach unused"):
        swap_modules(model, frozen=True, dtype="int8", sample=x)
    assert torch.equal(torch.get_rng_state(), generator) and random.getstate() == pythons
    assert_agree([*model.state_dict().values()], [*before.values()], 0)
    assert (model.state, model.seen, len(model.gru._forward_hooks)) == (None, [], 1)
    assert all(module.training for module in model.modules())


def test_the_choice_outlasts_new_weights_and_a_pickle_which_holds_no_sample():
    module, x = nn.GRU(16, 8), torch.randn(500, 8, 16)
    chosen, default = quantized(module, x), quantized(module, None)
    expected = chosen(x)
    assert not torch.equal(expected[0], default(x)[0])
    chosen.load_state_dict(module.state_dict())
    stored = pickle.dumps(chosen)
    assert len(stored) < len(pickle.dumps(default)) + 100
    assert_agree([chosen(x), pickle.loads(stored)(x)], [expected] * 2, 0)


X = torch.ones(2, 1, 4)


@pytest.mark.parametrize(
    ("dtype", "sample", "kind", "message"),
    [
        (None, X, ValueError, "^sample: expected None unless"),
        ("float16", X, ValueError, "^sample: expected None unless"),
        ("int8", X.numpy(), TypeError, "^sample: expected a tensor"),
        ("int8", X * torch.nan, ValueError, "^sample: expected input that gives a finite"),
        ("int8", X[..., :3], RuntimeError, "sample: the model raised this"),
    ],
)
def test_a_bad_sample_is_named_and_nothing_is_swapped(dtype, sample, kind, message):
    module = nn.GRU(4, 5)
    with pytest.raises(kind, match=message):
        swap_modules(module, frozen=True, dtype=dtype, sample=sample)
    assert type(module) is nn.GRU and "_freezer" not in vars(module)


def test_a_lazy_module_is_not_set_by_the_sample():
    with pytest.raises(ValueError, match=r"^model: expected its lazy modules"):
        swap_modules(nn.Sequential(nn.LazyLinear(4), nn.GRU(4, 5)), True, "int8", X)

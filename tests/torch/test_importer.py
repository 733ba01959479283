"""Imported modules agree with PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

import rnnprims as rp
from tests.support.gold import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

SIZES = [1, 2, 3, 7, 8, 15, 16, 17, 33, 65]  # around the widths of vectors and tiles


def arrays(value):
    return tuple(map(arrays, value)) if isinstance(value, tuple) else value.detach().numpy()


def random_module(rng):
    kind = [nn.RNN, nn.GRU, nn.LSTM][rng.integers(3)]
    width, hidden = map(int, rng.choice(SIZES, 2))
    options = {key: bool(rng.integers(2)) for key in ("bias", "batch_first", "bidirectional")}
    if kind is nn.RNN:
        options["nonlinearity"] = str(rng.choice(["tanh", "relu"]))
    if kind is nn.LSTM and hidden > 1 and rng.integers(2):
        options["proj_size"] = int(rng.integers(1, hidden))
    dtype = [torch.float32, torch.float64][rng.integers(2)]
    return kind(width, hidden, int(rng.integers(1, 4)), dtype=dtype, **options)


@pytest.mark.parametrize("seed", range(150))
def test_random_modules(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    module = random_module(rng)
    dtype, first = module.weight_ih_l0.dtype, module.batch_first
    steps, batch = int(rng.integers(1, 10)), int(rng.choice(SIZES[:8]))
    x = torch.randn(*((batch, steps) if first else (steps, batch)), module.input_size, dtype=dtype)
    state = lengths = None
    if rng.integers(2):
        final = module(x)[1]
        state = (
            tuple(map(torch.randn_like, final)) if type(final) is tuple else torch.randn_like(final)
        )
    if rng.integers(2):
        lengths = rng.integers(1, steps + 1, batch)
        y, final = module(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False), state)
        y, _ = rnn.pad_packed_sequence(y, first, total_length=steps)
    else:
        y, final = module(x, state)

    found = rp.from_torch(module)(x.numpy(), None if state is None else arrays(state), lengths)
    assert found[0].dtype == x.numpy().dtype
    scale = max(1, y.abs().max().item())
    assert_close(found, arrays((y, final)), scale * (1e-13 if dtype == torch.float64 else 3e-6))


def test_unbatched_input():
    torch.manual_seed(0)
    module, x = nn.LSTM(3, 4, 2, batch_first=True), torch.randn(5, 3)
    state = torch.randn(2, 4), torch.randn(2, 4)
    assert_close(rp.from_torch(module)(x.numpy(), arrays(state)), arrays(module(x, state)), 1e-6)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTMCell, {}), (nn.GRUCell, {}), (nn.RNNCell, {}), (nn.RNNCell, {"nonlinearity": "relu"})],
)
def test_a_cell_becomes_a_network_that_loops_over_it(kind, options, bias):
    torch.manual_seed(0)
    cell, x, state = kind(3, 5, bias, **options), torch.randn(4, 2, 3), None
    y, _ = rp.from_torch(cell)(x.numpy())
    for step, found in zip(x, y, strict=True):
        state = cell(step, state)
        assert_close(found, arrays(state[0] if kind is nn.LSTMCell else state), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_run_in_float32(dtype):
    torch.manual_seed(0)
    module, x = nn.GRU(3, 4, dtype=dtype), torch.randn(5, 2, 3)
    assert_close(rp.from_torch(module)(x.numpy()), arrays(module.float()(x)), 1e-6)


def test_pruned_and_reparametrized_weights_are_read_as_the_module_uses_them():
    torch.manual_seed(0)
    module, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    prune.l1_unstructured(module, "weight_ih_l0", 0.5)
    parametrizations.weight_norm(module, "weight_hh_l0")
    module.parametrizations.weight_hh_l0.original0.data *= 2
    assert_close(rp.from_torch(module)(x.numpy()), arrays(module(x)), 1e-6)


def test_the_network_is_a_snapshot_that_keeps_dropout_for_training():
    torch.manual_seed(0)
    module, x = nn.RNN(3, 4, 2, dropout=0.5).eval(), torch.randn(5, 2, 3)
    net, expected = rp.from_torch(module), arrays(module(x))
    module.weight_ih_l0.data.zero_()
    assert net.desc.dropout == 0.5
    assert_close(net(x.numpy()), expected, 1e-6)


def resized():
    module = nn.GRU(2, 3)
    module.weight_hh_l0.data = torch.ones(9, 2)
    return module


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (nn.Linear(2, 3), TypeError, "module: expected .* found torch.nn.modules.linear.Linear"),
        (nn.GRU(2, 3).state_dict(), TypeError, "module: expected .*OrderedDict"),
        (nn.GRU(2, 3, device="meta"), ValueError, "module.weight_ih_l0: .* meta device"),
        (nn.RNN(2, 3, dtype=torch.complex64), TypeError, "module.weight_ih_l0: expected real"),
        (resized(), ValueError, r"module.weight_hh_l0: expected shape \(9, 3\), found \(9, 2\)"),
    ],
)
def test_other_modules_are_refused(module, error, message):
    with pytest.raises(error, match=message):
        rp.from_torch(module)

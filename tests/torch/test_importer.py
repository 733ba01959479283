"""Imported modules agree with PyTorch."""

import functools
import io
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune, rnn
from torch.testing._internal.two_tensor import TwoTensor

import rnnprims as rp
from rnnprims.torch import Recurrent, swap_modules
from tests.support.gold import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections is not supported",
    "ignore::DeprecationWarning",  # TorchScript and torch.ao
    "ignore::FutureWarning",
    "error:module",
)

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


@pytest.mark.parametrize("seed", range(60))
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


@pytest.mark.parametrize(
    "apply",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_weights_that_a_hook_computes_are_those_of_the_next_forward(apply):
    torch.manual_seed(0)
    module, trained = (nn.LSTM(3, 4).double().eval() for _ in range(2))
    x = torch.randn(5, 2, 3, dtype=torch.float64)
    for each in (module, trained):
        apply(each, "weight_hh_l0")
    module.load_state_dict(trained.state_dict())
    assert_close(rp.from_torch(module)(x.numpy()), arrays(trained(x)), 1e-12)


class Flipped(nn.LSTM):
    def forward(self, x):
        return x.flip(0)


class Carrying(nn.GRU):
    state = None

    def forward(self, x):
        y, self.state = super().forward(x, self.state)
        return y


class Packing(nn.GRU):
    def forward(self, x, lengths):
        return super().forward(rnn.pack_padded_sequence(x, lengths))


class Residual(nn.GRUCell):
    def forward(self, x, h=None):
        return x + super().forward(x, h)


class Doubling(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return 2 * hx


def hooked(before=lambda module, inputs: None, after=lambda module, inputs, result: None):
    module = nn.GRU(3, 4)
    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
    return module


def wrapped():
    module = nn.GRU(3, 4)
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: forward(2 * x))
    return module


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Flipped(3, 4), "its own forward it gives others"),
        (lambda: torch.jit.script(Flipped(3, 4)), "its own forward in TorchScript"),
        (lambda: Carrying(3, 4), "its own forward it gives others"),
        (lambda: swap_modules(Carrying(3, 4)), "its own forward it gives others"),
        (lambda: Packing(3, 4), "its own forward a call on x alone raises .*lengths"),
        (lambda: Residual(4, 4), "its own forward it gives others"),
        (lambda: Doubling(3, 4), "its own permute_hidden"),
        (wrapped, "its own forward it gives others"),
        (lambda: hooked(lambda _, inputs: inputs[0].flip(0)), "its hooks it gives others"),
        (lambda: hooked(lambda _, inputs: inputs[0].clamp_(-9, 9)), "its hooks it gives others"),
        (lambda: hooked(after=lambda _, x, out: out[0].mul_(2)), "its hooks it gives others"),
    ],
)
def test_a_module_that_does_more_than_the_recurrence_is_refused(make, cause):
    with pytest.raises(ValueError, match=f"^module: expected .* but with {cause}.* plain module"):
        rp.from_torch(make())


class OnlyOutput(nn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(nn.functional.dropout(x, 0.5, self.training))[0]


@pytest.mark.parametrize("prepare", [lambda module: module, swap_modules])
def test_a_forward_or_a_hook_that_changes_no_result_is_taken(prepare):
    x, own, watched = torch.randn(6, 2, 3), prepare(OnlyOutput(3, 4)), prepare(hooked())
    assert_close(rp.from_torch(own)(x.numpy())[0], arrays(own.eval()(x)), 1e-6)
    assert_close(rp.from_torch(watched)(x.numpy()), arrays(watched(x)), 1e-6)


def test_subclasses_that_compute_the_same_are_taken():
    class Named(nn.GRU):
        pass

    for module in (Named(3, 4), swap_modules(nn.GRU(3, 4))):
        assert rp.from_torch(module).desc.hidden_size == 4


def final_state(module, x):
    """That of a stack or of a loop over a cell, time-major and with one axis for the layers."""
    if hasattr(module, "num_layers"):
        return arrays(module(x)[1])
    state = None
    for step in x:
        state = module(step, state)
    return arrays(tuple(part[None] for part in state) if type(state) is tuple else state[None])


STANDARD = {
    "lstm": lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(3, 5, 2),
    "lstm_cell": lambda: nn.LSTMCell(3, 5),
    "gru_cell": lambda: nn.GRUCell(3, 5),
    "rnn_cell": lambda: nn.RNNCell(3, 5, nonlinearity="relu"),
}


@pytest.mark.parametrize(
    "make",
    [
        *STANDARD.values(),
        lambda: nn.RNN(3, 5, bias=False, nonlinearity="relu"),
        lambda: nn.LSTM(3, 5, proj_size=2),
    ],
)
def test_a_scripted_module_as_it_is_and_from_a_file(make):
    torch.manual_seed(0)
    module, x, file = make(), torch.randn(4, 2, 3), io.BytesIO()
    torch.jit.save(scripted := torch.jit.script(module), file)
    for source in (scripted, torch.jit.load(io.BytesIO(file.getvalue()))):
        assert_close(rp.from_torch(source)(x.numpy())[1], final_state(module, x), 1e-6)


def quantized(module, config=quantization.default_dynamic_qconfig):
    return quantization.quantize_dynamic(nn.Sequential(module), {type(module): config})[0]


ASYMMETRIC = quantization.default_dynamic_qconfig._replace(
    weight=quantization.MinMaxObserver.with_args(dtype=torch.qint8)
)


@pytest.mark.parametrize("make", STANDARD.values(), ids=STANDARD)
@pytest.mark.parametrize(
    ("config", "stored_as"),
    [
        (quantization.default_dynamic_qconfig, {"int8"}),
        (quantization.per_channel_dynamic_qconfig, {"int8"}),
        (quantization.float16_dynamic_qconfig, set()),
        (ASYMMETRIC, set()),
    ],
    ids=["per_tensor", "per_channel", "float16", "asymmetric"],
)
def test_a_dynamically_quantized_module_keeps_its_weights(make, config, stored_as):
    torch.manual_seed(0)
    twin, x = make(), torch.rand(4, 2, 3)
    module = quantized(twin, config)
    twin.load_state_dict({k: v.dequantize() for k, v in module.get_weight().items()}, strict=False)
    net = rp.from_torch(module)
    assert set(net.desc.weights_dtype or ()) == stored_as
    np.testing.assert_equal(net.weights, rp.from_torch(twin).weights)
    assert_close(net(x.numpy())[1], final_state(module, x), 0.02)  # each rounds x and h its way


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (rp.cells.Lstm(peephole=True, proj_size=2), {"direction": "bi_sum", "batch_first": True}),
        (rp.cells.Gru(linear_before_reset=False), {"direction": "r2l", "dtype": torch.float64}),
        (rp.cells.Gru(), {"direction": "bi_concat", "merge": "last_layer", "dropout": 0.5}),
        (rp.cells.Rnn(), {"skip_input": True, "bias": False}),
    ],
)
def test_our_own_recurrent(cell, options):
    torch.manual_seed(0)
    module = Recurrent(cell, 4, 4, 2, **options).eval()
    x = torch.randn(5, 3, 4, dtype=options.get("dtype"))
    net, expected = rp.from_torch(module), arrays(module(x))
    module.reset_parameters()
    assert (net.desc.dropout, net.desc.dtype) == (module.dropout, x.numpy().dtype)
    assert_close(net(x.numpy()), expected, 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_that_hides_the_options_or_the_weights_is_refused():
    traced = torch.jit.trace(nn.GRU(2, 3), torch.ones(1, 1, 2))
    for module in (traced, torch.jit.script(quantized(nn.GRU(2, 3)))):
        with pytest.raises(TypeError, match=r"module: .* TorchScript of GRU .* it was made from"):
            rp.from_torch(module)


def test_the_network_is_a_snapshot_that_keeps_dropout_for_training():
    torch.manual_seed(0)
    module, x = nn.RNN(3, 4, 2, dropout=0.5).eval(), torch.randn(5, 2, 3)
    net, expected = rp.from_torch(module), arrays(module(x))
    module.weight_ih_l0.data.zero_()
    assert net.desc.dropout == 0.5
    assert_close(net(x.numpy()), expected, 1e-6)


@pytest.mark.parametrize("make", [lambda: nn.GRU(3, 4), lambda: Recurrent(rp.cells.Gru(), 3, 4)])
def test_the_modules_storages_can_still_be_freed_as_fsdp_does(make):
    rp.from_torch(module := make())
    assert all(weight.untyped_storage().resizable() for weight in module.parameters())


@pytest.mark.parametrize("make", [nn.LSTM, functools.partial(Recurrent, rp.cells.Lstm())])
def test_the_weights_are_copied_only_once(make):
    rp.from_torch(module := make(256, 256, 2))
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        rp.from_torch(module)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    peak += sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 1 <= peak / sum(weight.nbytes for weight in module.parameters()) < 1.1


def test_a_weight_whose_values_lie_in_other_tensors_is_not_read():
    module = nn.GRUCell(2, 3)
    module.weight_hh = nn.Parameter(TwoTensor(torch.ones(9, 3), torch.ones(9, 3)))
    with pytest.raises(RuntimeError, match="not supported for tensor subclasses"):
        rp.from_torch(module)


def test_options_that_only_our_cells_take_are_kept():
    cell = rp.from_torch(nn.RNNCell(2, 3, nonlinearity="sigmoid")).desc.cell
    assert cell == rp.cells.Rnn(activations="sigmoid")
    assert rp.from_torch(without(nn.LSTM(2, 3), "proj_size")).desc.cell == rp.cells.Lstm()


def without(module, name, instead=None):
    setattr(module, name, instead)
    return module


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
        (without(nn.GRUCell(2, 3), "weight_hh"), TypeError, "module.weight_hh: .* found NoneType"),
        (without(nn.GRU(2, 3), "bias_hh_l0"), TypeError, "module.bias_hh_l0: expected a tensor"),
        (nn.GRU(2, 3, True), TypeError, "num_layers: expected an integer, found True"),
        (without(nn.GRU(2, 3), "input_size", 2.0), TypeError, "input_size: expected an integer"),
        (without(nn.RNN(2, 3), "mode", "RNN_FOO"), ValueError, "activation: expected one of"),
        (nn.RNNCell(2, 3, nonlinearity="foo"), ValueError, "activation: expected one of"),
        (resized(), ValueError, r"module.weight_hh_l0: expected shape \(9, 3\), found \(9, 2\)"),
    ],
)
def test_other_modules_are_refused(module, error, message):
    with pytest.raises(error, match=message):
        rp.from_torch(module)

"""rnnprims.torch's LSTM, GRU and RNN behave as torch.nn's do."""

import copy
import pickle
import random
import runpy
import sys
import tracemalloc

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnnprims as rp
import rnnprims.torch
from rnnprims.torch import blueprint
from tests.support.schedules import geometry
from tests.support.torch_modules import KINDS, assert_agree, pair, random_state, results, tensors

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
EACH_KIND = pytest.mark.parametrize("kind", KINDS)


def sequence(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(1))


def packed(x, lengths):
    return pack_padded_sequence(x, torch.tensor(lengths), enforce_sorted=False)


@pytest.mark.parametrize("seed", range(90))
def test_outputs_and_gradients_agree_with_autograd(seed):
    rng = random.Random(seed)
    kind, dtype = rng.choice(list(KINDS)), rng.choice([torch.float32, torch.float64])
    width, steps, batch = rng.choice([1, 3, 16, 35]), rng.choice([1, 2, 9]), rng.choice([1, 3, 14])
    flags = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    ours, theirs = pair(kind, width, rng.choice([4, 16, 17, 50]), rng.randint(1, 3), dtype, **flags)
    frozen = rng.choice([0, 0, 0.5, 1])
    for both in zip(ours.parameters(), theirs.parameters(), strict=True):
        both[0].requires_grad = both[1].requires_grad = rng.random() >= frozen

    form = rng.choice(["dense", "strided", "unbatched", "sorted", "unsorted"])
    x = sequence(steps, batch, width, dtype=dtype)
    if form in ("sorted", "unsorted"):
        lengths = [rng.randint(1, steps) for _ in range(batch)]
        lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
        x = pack_padded_sequence(x, lengths, enforce_sorted=form == "sorted")
    elif form == "unbatched":
        x = x[:, 0]
    else:
        x = x.transpose(0, 1) if flags["batch_first"] else x
        x = x.contiguous() if form == "dense" else x[..., :1].expand(x.shape)
    tensors(x)[0].requires_grad_(rng.random() < 0.7)
    state = random_state(ours, *[batch][: form != "unbatched"]) if rng.random() < 0.6 else None
    used = rng.choice([None, [0], [1], [-1]])

    expected = results(theirs, x, state, used=used)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    assert_agree(results(ours, x, state, used=used), expected, tolerance, ours)
    with torch.inference_mode():
        outputs = tensors(ours(x, state))
    assert_agree(outputs, expected[: len(outputs)], tolerance, ours)


@EACH_KIND
def test_a_seed_gives_torchs_parameters_and_attributes(kind):
    ours, theirs = pair(kind, bidirectional=True, dropout=0.25)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_agree(ours.all_weights, theirs.all_weights, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", (2, False, True, 0.5, True, 3)),
        ("GRU", (2, False, True, 0.5, True, 0)),
        ("RNN", (2, "relu", False, True, 0.5, True, 0)),
        ("LSTMCell", (False,)),
        ("GRUCell", (False,)),
        ("RNNCell", (False, "relu")),
    ],
)
def test_the_arguments_have_torchs_order_and_defaults(name, options):
    for arguments in ((4, 5), (4, 5, *options, "meta", torch.float64)):
        ours, theirs = (getattr(library, name)(*arguments) for library in (rnnprims.torch, nn))
        plain = {key: value for key, value in vars(theirs).items() if not key.startswith("_")}
        assert plain.items() <= vars(ours).items()
        for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert (found.device, found.dtype) == (expected.device, expected.dtype)


@pytest.mark.parametrize("kind", ["gru", "tanh"])
def test_only_an_lstm_takes_a_projection(kind):
    with pytest.raises(ValueError, match="proj_size argument is only supported for LSTM"):
        getattr(rnnprims.torch, KINDS[kind][0])(4, 5, proj_size=3)


def test_without_pytorch_the_import_names_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[torch\]"'):
        runpy.run_path(rnnprims.torch.__file__)


def test_a_packed_result_keeps_the_order_of_its_input():
    ours, theirs = pair("gru")
    x = packed(sequence(4, 3, 4), [2, 4, 1])
    y = ours(x)[0]
    assert isinstance(y, PackedSequence)
    assert_agree(tuple(y), tuple(theirs(x)[0]))


def test_the_work_is_not_torchs():
    ours, theirs = pair("gru")
    for module, is_torchs in ((ours, False), (theirs, True)):
        with torch.profiler.profile() as profile:
            results(module, sequence(3, 2, 4))
        assert any("sigmoid" in event.name for event in profile.events()) == is_torchs


def _bad_calls(module):
    x, state = sequence(3, 2, 4), random_state(module, 2)

    def each(change):
        return tuple(map(change, state)) if isinstance(state, tuple) else change(state)

    return {
        "width": (sequence(3, 2, 5),),
        "one axis": (sequence(4),),
        "four axes": (sequence(1, 3, 2, 4),),
        "dtype": (x.float(),),
        "integers": (x.long(),),
        "array": (x.numpy(),),
        "packed width": (packed(sequence(3, 2, 5), [3, 1]),),
        "layer short": (x, each(lambda s: s[1:])),
        "other batch": (x, each(lambda s: s[:, :1])),
        "state dtype": (x, each(lambda s: s.float())),
        "unbatched state": (x, each(lambda s: s[:, 0])),
        "batched state": (x[:, 0], state),
        "wrong nesting": (x, state[0] if isinstance(state, tuple) else (state, state)),
    }


@pytest.mark.parametrize("kind", ["projected", "gru", "tanh"])
def test_bad_input_raises_torchs_own_errors(kind):
    ours, theirs = pair(kind)
    for label, arguments in _bad_calls(ours).items():
        if (kind, label) == ("projected", "packed width"):
            continue  # which torch.nn.LSTM does not check
        with pytest.raises(Exception) as expected:
            theirs(*arguments)
        with pytest.raises(expected.type) as found:
            ours(*arguments)
        assert str(found.value) == str(expected.value), label


@pytest.mark.parametrize("batch", [2, 4])
def test_a_packed_call_checks_its_state(batch):
    ours, _ = pair("lstm")
    with pytest.raises(RuntimeError, match=r"Expected hidden\[0\] size \(2, 3, 5\)"):
        ours(packed(sequence(4, 3, 4), [2, 4, 1]), random_state(ours, batch))


def test_a_parameter_of_another_shape_never_reaches_a_kernel():
    ours, _ = pair("tanh")
    ours.weight_ih_l0.data = ours.weight_ih_l0.data.T
    with pytest.raises(ValueError, match=r"weight_ih_l0: expected shape \(5, 4\), found \(4, 5\)"):
        ours(sequence(3, 2, 4))


def test_no_steps_pass_the_state_through():
    ours, _ = pair("gru")
    state = random_state(ours, 2)
    y, final = ours(sequence(0, 2, 4), state)
    final.sum().backward()
    assert y.shape == (0, 2, 5)
    assert torch.equal(final, state)
    assert state.grad.eq(1).all()
    assert not any(parameter.grad.any() for parameter in ours.parameters())


def _step(module):
    module(sequence(3, 2, 4))[0].sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()


CHANGES = {
    "optimiser": _step,
    "load_state_dict": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "assigned state_dict": lambda m: m.load_state_dict(
        {k: -v for k, v in m.state_dict().items()}, assign=True
    ),
    "write through data": lambda m: m.weight_hh_l1.data.mul_(2),
    "write through numpy": lambda m: m.bias_hh_l0.detach().numpy().fill(1),
    "new data": lambda m: setattr(m.weight_hh_l0, "data", sequence(5, 15).T),
    "new parameter": lambda m: setattr(m, "bias_ih_l1", nn.Parameter(sequence(30)[::2])),
    "pruning": lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
    "parametrization": lambda m: parametrize.register_parametrization(m, "bias_ih_l0", nn.Tanh()),
    "batch_first": lambda m: setattr(m, "batch_first", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_leaves_a_stale_result(change):
    (ours, theirs), x = pair("gru"), sequence(3, 2, 4)
    before = ours(x)[0]
    with torch.no_grad():
        ours(x)
    for module in (ours, theirs):
        CHANGES[change](module)
    assert_agree(results(ours, x), results(theirs, x))
    with torch.no_grad():
        assert_agree(ours(x), theirs(x))
        assert not torch.allclose(ours(x)[0], before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_ours_and_has_its_own_weights(clone):
    (ours, theirs), x = pair("lstm"), sequence(3, 2, 4)
    results(ours, x)
    twin = clone(ours)
    ours.weight_hh_l0.data.zero_()
    assert type(twin) is rnnprims.torch.LSTM
    assert_agree(results(twin, x), results(theirs, x))


def test_it_converts_back_to_a_network():
    (ours, theirs), x = pair("gru"), sequence(3, 2, 4)
    assert_agree(torch.from_numpy(rp.from_torch(ours)(x.numpy())[0]), theirs(x)[0])


def test_dropout_follows_torchs_generator_and_the_modules_mode():
    (ours, theirs), x = pair("gru", dropout=0.5), sequence(3, 2, 4)

    def y(seed):
        torch.manual_seed(seed)
        return ours(x)[0]

    assert torch.equal(y(1), y(1))
    assert not torch.equal(y(1), y(2))
    assert not torch.equal(y(1), ours(x)[0])
    recorded = y(1)
    with torch.no_grad():
        assert torch.equal(y(1), recorded)
    assert_agree(results(ours.eval(), x), results(theirs.eval(), x))
    ours.dropout = theirs.dropout = 1.0
    assert_agree(results(ours.train(), x), results(theirs.train(), x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_16_bit_module_computes_in_float32_and_rounds_once(kind, dtype):
    ours, theirs = pair(kind, dtype=dtype)
    x = sequence(6, 2, 4, dtype=dtype).requires_grad_()
    found = results(ours, x)
    expected = [t.to(dtype) for t in results(theirs.float(), x.detach().float().requires_grad_())]
    assert_agree(found, expected, torch.finfo(dtype).eps)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
@EACH_KIND
def test_autocast_gives_torchs_types_and_float32_accuracy(kind, x_dtype, is_packed):
    ours, theirs = pair(kind, dtype=torch.float32)
    x = sequence(4, 3, 4, dtype=x_dtype)
    x = packed(x, [2, 4, 1]) if is_packed else x
    for state in (None, random_state(ours, 3)):
        with torch.autocast("cpu", torch.bfloat16):
            found = results(ours, x, state)
            if kind == "lstm" and not is_packed:
                # That of oneDNN's fused kernel, which only some CPUs have in bfloat16.
                dtypes = [torch.bfloat16] * 3
            else:
                dtypes = [y.dtype for y in tensors(theirs(x, state))]
        assert [y.dtype for y in found[: len(dtypes)]] == dtypes
        assert found[-1].dtype == torch.float32
        exact = results(theirs, x.to(torch.float32), state)
        assert_agree([t.float() for t in found], exact, torch.finfo(torch.bfloat16).eps)


def test_what_has_passed_through_a_module_can_still_be_resized():
    ours, _ = pair("lstm")
    x, state = sequence(3, 2, 4), random_state(ours, 2)
    outputs = results(ours, x, state)[:3]
    for tensor in (x, *state, *outputs, *ours.parameters()):
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().nbytes() == 0
    with pytest.raises(RuntimeError, match=r"input: .* a storage is freed"):
        ours(x)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["input", "weight_hh_l0"])
def test_a_view_into_a_freed_buffer_is_refused_until_it_is_filled_again(name, frozen):
    ours, _ = pair("gru", dtype=torch.float32)
    x = torch.randn(2, 2, 4)
    tensor = x if name == "input" else ours.weight_hh_l0
    values = torch.cat([torch.ones(16), tensor.detach().flatten()])
    buffer = values.clone()
    tensor.data = buffer[16:].view(tensor.shape)
    expected = rnnprims.torch.swap_modules(ours, frozen=frozen)(x)
    buffer.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"^{name}: .* a storage is freed"):
        ours(x)
    buffer.untyped_storage().resize_(values.nbytes)
    buffer.copy_(values)
    assert_agree(ours(x), expected, 0)


def test_packed_batches_share_an_entry_whatever_their_lengths(monkeypatch):
    def check(lengths):
        x = torch.nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4).double(), lengths)
        x.data.requires_grad_()
        assert_agree(results(ours, x), results(theirs, x))

    ours, theirs = pair("lstm", bidirectional=True)
    check([5, 3, 2])
    monkeypatch.delattr("rnnprims.torch.operation.new_entry")
    for lengths in [5, 1, 1], [5, 5, 5], [5, 4, 2]:
        check(lengths)


def test_a_packed_batch_takes_memory_for_the_sum_of_its_lengths():
    """One long row among many short ones. T x N rows would take 3 GB."""
    ours, theirs = pair("lstm", num_layers=2, bidirectional=True)
    x = torch.nn.utils.rnn.pack_sequence([torch.randn(n, 4).double() for n in [500] + [2] * 999])
    x.data.requires_grad_()
    results(ours, x)  # which compiles
    tracemalloc.start()
    found, peak = results(ours, x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_agree(found, results(theirs, x))
    assert 1 << 20 < peak < 80 << 20


def test_a_lazily_negated_input_is_read_by_its_values():
    ours, theirs = pair("gru", input_size=1)
    x = torch.full((1, 1, 1), 1j, dtype=torch.complex128).conj().imag
    assert x.is_neg() and x.is_contiguous()
    assert_agree(ours(x), theirs(x))


def test_complex_numbers_run_as_in_torch():
    ours, theirs = pair("gru", dtype=torch.complex128)
    x = sequence(3, 2, 4, dtype=torch.complex128)
    assert_agree(ours(x), theirs(x), 0)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_short_call_sees_a_silent_change_of_each_parameter(kind):
    (ours, theirs), x = pair(kind), sequence(2, 1, 4)
    with torch.no_grad():
        for name, _ in theirs.named_parameters():
            ours(x)
            for module in (ours, theirs):
                getattr(module, name).data.add_(0.25)  # which no version counter sees
            assert_agree(ours(x), theirs(x))


@pytest.fixture
def bfloat16_instructions():
    blueprint._standard.cache_clear()  # a blueprint's operations keep the kernels that they bound
    with geometry("avx512_bf16"):
        yield
    blueprint._standard.cache_clear()


@pytest.mark.usefixtures("bfloat16_instructions")
def test_bfloat16_products_are_used_under_autocast_and_where_they_are_asked_for():
    torch.manual_seed(0)
    lstm, x = rnnprims.torch.LSTM(40, 40), torch.randn(5, 3, 40)
    allowed = rnnprims.torch.Recurrent(rp.cells.Lstm(), 40, 40, fpmath="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        y = lstm(x)[0]
    net = rp.LSTM(40, 40, weights=rp.from_torch(lstm).weights, fpmath="bf16")
    assert torch.equal(y, torch.from_numpy(net(x.numpy())[0]).bfloat16())
    assert not torch.equal(y, lstm(x)[0].bfloat16())
    served = rp.from_torch(allowed)
    assert served.desc.fpmath == "bf16"
    assert torch.equal(allowed(x)[0], torch.from_numpy(served(x.numpy())[0]))

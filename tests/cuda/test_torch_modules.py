"""The modules of `rnnprims.torch` compute on CUDA what they do on the CPU, in few launches."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnnprims.torch as ours
from perf.gpu.speed import poisoning_new_tensors
from rnnprims.cells import Cell, Gru, LayerNormLstm, Lstm, MinGru, SLstm, Sru
from rnnprims.conf import blocking
from rnnprims.cuda import conf
from rnnprims.hosts.device_arrays import TorchBackend
from rnnprims.torch import context, library
from rnnprims.torch.on_cuda import CudaOperation
from tests.cuda import libraries
from tests.cuda.emulator.device import H100, DryDevice, EmulatedDevice
from tests.cuda.parity import Odd, Timed
from tests.support.problems import assert_close

pytestmark = pytest.mark.usefixtures("tf32_off")


@pytest.fixture
def move(gpu, monkeypatch):
    """Its first use sends all later calls to CUDA. New tensors start as NaN, since the allocator
    of a GPU hands out what earlier calls have left."""

    def to_cuda(*things):
        if isinstance(gpu, EmulatedDevice):
            libraries.emulated_torch_modules(gpu, monkeypatch)
            return things
        return [thing.cuda() for thing in things]

    torch.manual_seed(0)
    with poisoning_new_tensors():
        yield to_cuda


def tensors_in(tree):
    if isinstance(tree, PackedSequence):
        return [tree.data]
    return [tree] if torch.is_tensor(tree) else [t for branch in tree for t in tensors_in(branch)]


def train(module, call, tensors, used=slice(None)):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = tensors_in(call(module, *tensors))
    loss = sum(output.square().sum() for output in outputs[used])
    gradients = torch.autograd.grad(loss, [*tensors, *module.parameters()])
    return [tensor.double().numpy(force=True) for tensor in (*outputs, *gradients)]


def with_pair(module, x, *state):
    return module(x, state)


def with_h(module, *tensors):
    return module(*tensors)


def with_flags(module, x):
    resets = torch.tensor([[0, 0], [1, 0], [0, 1]], dtype=torch.bool, device=x.device)
    return module(x, resets=resets, mask=~resets.flip(0))


def with_attention(module, x, attention):
    return module(x, attention=attention, lengths=[2, 1])


def packed(module, x):
    return module(pack_padded_sequence(x, [1, 2], enforce_sorted=False))


@pytest.mark.parametrize(
    ("name", "options", "call", "shapes", "used"),
    [
        ("GRU", {"bidirectional": True}, packed, [(2, 2, 3)], slice(None)),
        ("GRU", {"bias": False, "batch_first": True}, with_h, [(2, 1, 3), (1, 2, 4)], slice(1)),
        ("LSTM", {"proj_size": 2}, with_pair, [(2, 3), (1, 2), (1, 4)], slice(2, 3)),
        ("RNN", {"num_layers": 5, "dtype": torch.float64}, with_h, [(1, 1, 3)], slice(None)),
        ("LSTMCell", {}, with_pair, [(2, 3), (2, 4), (2, 4)], slice(None)),
        ("GRUCell", {}, with_h, [(3,), (4,)], slice(None)),
    ],
)
def test_a_module_trains_like_pytorchs(name, options, call, shapes, used, move):
    theirs, module = (getattr(package, name)(3, 4, **options) for package in (torch.nn, ours))
    module.load_state_dict(theirs.state_dict())
    tensors = [torch.randn(shape, dtype=options.get("dtype")) for shape in shapes]
    expected = train(theirs, call, tensors, used)
    module, *tensors = move(module, *tensors)
    assert_close(train(module, call, tensors, used), expected, 1e-5)


@pytest.mark.parametrize("cell", [Lstm(peephole=True), Gru(attention=True)], ids=repr)
def test_any_cell_with_lengths_and_strided_input(cell, move):
    def call(module, x, attention=None):
        return module(x.transpose(0, 1), lengths=[2, 0], attention=attention)

    module = ours.Recurrent(cell, 3, 4)
    tensors = [torch.randn(2, 2, 3), *[torch.rand(2, 2, 1)] * isinstance(cell, Gru)]
    expected = train(module, call, tensors)
    module, *tensors = move(module, *tensors)
    assert_close(train(module, call, tensors), expected, 1e-5)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (LayerNormLstm(zoneout=0.2, recurrent_dropout=0.3, eps=1e-3), {}),
        (SLstm(heads=2), {}),
        (Sru(), {}),
        (MinGru(), {"skip_input": True}),
    ],
    ids=repr,
)
def test_research_cells_with_resets_and_a_mask(cell, options, move, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor(2**40 + 1))
    module, x = ours.Recurrent(cell, 4, 4, dtype=torch.float64, **options), torch.randn(3, 2, 4)
    expected = [train(module.train(mode), with_flags, [x.double()]) for mode in (True, False)]
    module, x = move(module, x.double())
    found = [train(module.train(mode), with_flags, [x]) for mode in (True, False)]
    assert_close(found, expected, 1e-12)


@pytest.mark.in_turns
@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.GRU(5, 20, bidirectional=True),
        lambda: ours.LSTM(3, 8, 2, proj_size=4, bias=False),
        lambda: ours.RNN(17, 2, dtype=torch.float64),
        lambda: ours.Recurrent(Odd(), 3, 4, direction="bi_sum"),
        lambda: ours.Recurrent(Lstm(peephole=True), 3, 4),
    ],
)
def test_parameters_are_read_in_place_by_every_kernel(make, family, move, gpu):
    module = make().requires_grad_(False)
    first = next(module.parameters())
    x = torch.randn(2, 2, first.shape[1], dtype=first.dtype)
    expected = [tensor.numpy() for tensor in tensors_in(module(x))]
    module, x = move(module, x)
    assert_close([tensor.cpu().numpy() for tensor in tensors_in(module(x))], expected, 1e-5)
    assert "move_weights" not in dict(getattr(gpu, "log", ()))


@dataclass(frozen=True)
class Scaled(Cell):
    """Its equations are the same whether its two vectors are one weight or two."""

    apart: bool
    gates = ("a",)

    def equations(self, step):
        (a,), rows = step.sums(step.states[0], "a"), {"u": 1, "v": 1} if self.apart else {"u": 2}
        u, v = (row for name, count in rows.items() for row in step.vectors(name, count))
        return a * u + v


def test_cells_that_differ_only_in_their_weights_have_their_own_kernels(move):
    modules = [ours.Recurrent(Scaled(apart), 3, 4).requires_grad_(False) for apart in (False, True)]
    x = torch.randn(2, 1, 3)
    expected = [module(x)[0].numpy() for module in modules]
    x, *modules = move(x, *modules)
    assert_close([module(x)[0].cpu().numpy() for module in modules], expected, 1e-5)


def test_autograd_gives_the_gradient_of_each_side_input(move):
    def call(module, x, elapsed, weight, both):
        return module(x, lengths=[2, 1], both=both, weight=weight, elapsed=elapsed)

    module = ours.Recurrent(Timed(), 3, 4)
    tensors = [torch.randn(2, 2, 3), *torch.randn(3, 2, 2)]
    expected = train(module, call, tensors)
    module, *tensors = move(module, *tensors)
    assert_close(train(module, call, tensors), expected, 1e-5)


def test_parameters_that_start_anywhere_in_a_flat_buffer(move):
    module, x = ours.GRU(3, 4).requires_grad_(False), torch.randn(2, 2, 3)
    expected = module(x)[0].numpy()
    module, x = move(module, x)
    for parameter in module.parameters():
        flat = torch.cat([x.new_zeros(1), parameter.flatten()])
        parameter.data = flat[1:].view(parameter.shape)
    assert_close(module(x)[0].cpu().numpy(), expected, 1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_kernel_that_reads_in_place_passes_the_self_check(use_device, monkeypatch):
    device = use_device(EmulatedDevice(), check=True)
    libraries.emulated_torch_modules(device, monkeypatch)
    ours.GRU(3, 4).requires_grad_(False)(torch.zeros(2, 1, 3))
    assert [name for name, _ in device.log].count("recurrence_on_one_block") == 2


def test_weights_without_padding_and_weights_that_change(move):
    theirs, module, x = torch.nn.RNN(16, 16), ours.RNN(16, 16), torch.randn(2, 1, 16)
    module, given = move(module, x)
    for _ in range(2):
        theirs.reset_parameters()
        for target, source in zip(module.parameters(), theirs.parameters(), strict=True):
            target.data.copy_(source)  # which no version counter sees
        assert_close(train(module, with_h, [given]), train(theirs, with_h, [x]), 1e-5)


def test_bad_tensors_are_refused_before_any_launch(emulator, monkeypatch):
    libraries.emulated_torch_modules(emulator, monkeypatch)
    module, x = ours.Recurrent(Gru(), 3, 4), torch.zeros(2, 2, 3)
    module(x)
    emulator.log.clear()
    freed = torch.zeros(1, 2, 4)
    freed.untyped_storage().resize_(0)
    for error, message, keywords in (
        (ValueError, r"state: expected shape \(1, 2, 4\)", {"state": torch.zeros(1, 3, 4)}),
        (ValueError, "attention: expected None", {"attention": torch.zeros(2, 2)}),
        (ValueError, "resets: expected shape", {"resets": torch.eye(3, dtype=torch.bool)}),
        (ValueError, "lengths: expected", {"lengths": [1, 3]}),
        (RuntimeError, "state: expected tensors with memory", {"state": freed}),
    ):
        with pytest.raises(error, match=message):
            module(x, **keywords)
    assert {name for name, _ in emulator.log} <= {"load"}


@pytest.mark.parametrize(("hidden", "first"), [(32, []), (30, ["zero", "move_weights"])])
def test_a_module_takes_two_launches_unless_it_must_pack(hidden, first, use_device, monkeypatch):
    device = use_device(DryDevice(H100))
    libraries.emulated_torch_modules(device, monkeypatch)
    module, x = ours.LSTM(32, hidden), torch.zeros(5, 2, 32)
    served = ours.swap_modules(torch.nn.Sequential(copy.deepcopy(module)), frozen=True)
    for model, packing in (module, first), (served, []):
        with torch.no_grad():
            model(x)
            device.log.clear()
            model(x)
        names = [*packing, "layer_gemm", "recurrence_on_one_block"]
        assert device.log == [(name, libraries.STREAM) for name in names]


def products_of(device):
    """The factors of the GEMMs that have been loaded since the last call."""
    keys = [
        kernel.key for kernel in device.loaded if kernel.name in ("layer_gemm", "weight_gradient")
    ]
    device.loaded.clear()
    return {
        next((n for n in ("tf32", "bfloat16", "float16") if f"'{n}'" in key), "") for key in keys
    }


def test_products_follow_pytorchs_settings_and_autocast(use_device, monkeypatch, request):
    libraries.emulated_torch_modules(device := use_device(DryDevice(H100)), monkeypatch)
    frozen = ours.swap_modules(torch.nn.Sequential(torch.nn.GRU(3, 4)), frozen=True)
    like_cudnn, like_loops = (
        [ours.GRU(3, 4), frozen],
        [ours.GRUCell(3, 4), ours.Recurrent(Gru(), 3, 4)],
    )

    def products(*modules):
        found, x = [], torch.zeros(2, 3)
        for module in modules:
            y = tensors_in(module(x))[0]
            if module is not frozen:
                y.sum().backward()
            found += products_of(device)
        return found

    assert products(*like_cudnn, *like_loops) == [""] * 4
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert products(*like_cudnn, *like_loops) == ["tf32"] * 2  # the others load nothing new
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert products(*like_cudnn, *like_loops) == ["tf32"] * 2
    for name in ("bfloat16", "float16"):
        with torch.autocast("cpu", getattr(torch, name)):
            assert products(*like_loops) == [name] * 2
            with torch.backends.cudnn.flags(enabled=False):
                assert products(like_cudnn[0]) == [name]


def test_without_cudnn_a_stack_has_no_tf32_in_either_pass(use_device, monkeypatch):
    libraries.emulated_torch_modules(device := use_device(DryDevice(H100)), monkeypatch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
            y, _ = ours.GRU(3, 4)(torch.zeros(2, 3))
        y.sum().backward()
    assert products_of(device) == {""}


def test_autocast_takes_what_would_run_on_cudnn_to_float16(use_device, monkeypatch):
    libraries.emulated_torch_modules(device := use_device(DryDevice(H100)), monkeypatch)

    def dtypes(*modules):
        return {y.dtype for module in modules for y in tensors_in(module(torch.zeros(2, 3)))}

    stacks = ours.GRU(3, 4), ours.LSTM(3, 4, proj_size=2)
    with torch.autocast("cpu", torch.bfloat16):
        assert dtypes(*stacks) == {torch.float16}
        assert products_of(device) == {"float16"}
        assert dtypes(ours.LSTMCell(3, 4), ours.Recurrent(Gru(), 3, 4)) == {torch.bfloat16}
        with torch.backends.cudnn.flags(enabled=False):
            assert dtypes(*stacks) == {torch.bfloat16}


@pytest.fixture
def converted(monkeypatch):
    """The dtypes to which the operation copies tensors, and those in which it gives results."""
    copied, results = [], set()
    dense, forward, backward = (
        TorchBackend._contiguous,
        CudaOperation.forward,
        CudaOperation.backward,
    )

    def noting(method):
        def run(*arguments):
            tensors = method(*arguments)
            results.update(t.dtype for t in tensors if t is not None and t.is_floating_point())
            return tensors

        return run

    def copy_noted(backend, name, tensor, dtype=None):
        copied.extend([dtype] * (dtype not in (None, tensor.dtype)))
        return dense(backend, name, tensor, dtype)

    monkeypatch.setattr(TorchBackend, "_contiguous", copy_noted)
    monkeypatch.setattr(CudaOperation, "forward", noting(forward))
    monkeypatch.setattr(CudaOperation, "backward", noting(backward))
    return copied, results


def check_16_bit_training(module, call, shapes, dtype, move, theirs=None):
    """Against the same rounded values in float32 on the CPU: in `theirs`, or else in a copy."""
    module, tensors = module.to(dtype), [torch.randn(shape, dtype=dtype) for shape in shapes]
    reference = theirs or copy.deepcopy(module).float()
    reference.load_state_dict(module.state_dict())
    expected = train(reference, call, [tensor.float() for tensor in tensors])
    module, *tensors = move(module, *tensors)
    assert_close(train(module, call, tensors), expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "width", "hidden", "family"),
    [
        (torch.float16, 6, 8, "step"),
        (torch.bfloat16, 35, 24, "grid"),  # every other row and column starts between two words
        (torch.float16, 3, 5, "block"),  # these weights cannot be read in place
    ],
    indirect=["family"],
    ids=str,
)
def test_16_bit_tensors_are_not_converted(
    dtype, width, hidden, family, use_tensor_cores, move, converted
):
    shapes, theirs = [(2, 5, width), (1, 5, hidden)], torch.nn.GRU(width, hidden)
    check_16_bit_training(ours.GRU(width, hidden), with_h, shapes, dtype, move, theirs)
    assert converted == ([], {dtype})


@pytest.mark.parametrize(
    ("make", "call", "shapes"),
    [
        (lambda: ours.LSTM(3, 5, 2, bidirectional=True, dropout=0.3), packed, [(2, 2, 3)]),
        (lambda: ours.LSTM(2, 4, proj_size=3), with_pair, [(2, 2), (1, 3), (1, 4)]),
        (lambda: ours.LSTMCell(3, 8), with_pair, [(2, 3), (2, 8), (2, 8)]),
        (lambda: ours.Recurrent(Sru(), 5, 5, 2), with_flags, [(3, 2, 5)]),
        (lambda: ours.Recurrent(MinGru(), 3, 3, skip_input=True), with_h, [(2, 2, 3)]),
        (lambda: ours.Recurrent(Gru(attention=True), 3, 4), with_attention, [(2, 2, 3), (2, 2)]),
        # This one falls back to float32 data.
        (lambda: ours.Recurrent(Gru(), 3, 4, direction="bi_sum"), with_h, [(2, 1, 3)]),
    ],
)
def test_every_kernel_takes_16_bit_data(make, call, shapes, move, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor(2**40 + 1))
    check_16_bit_training(make(), call, shapes, torch.float16, move)


@pytest.mark.parametrize(
    ("tile", "products"),
    [(blocking.LARGE, "bfloat16"), (blocking.LARGE, ""), (blocking.SMALL, "")],
    ids=["large", "large_float32_products", "small_float32_products"],
)
def test_16_bit_data_in_other_tiles(tile, products, move, monkeypatch):
    """Float32 products are what runs after a failed self-check."""
    choose = conf._choose

    def choose_tile(*problem):
        return choose(*problem[:-1], products)._replace(input_tile=tile, weights_tile=tile)

    monkeypatch.setattr(conf, "_choose", choose_tile)
    check_16_bit_training(ours.RNN(67, 8), with_h, [(2, 2, 67)], torch.bfloat16, move)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_kernels_of_16_bit_data_pass_the_self_check(use_device, monkeypatch):
    libraries.emulated_torch_modules(device := use_device(EmulatedDevice(), True), monkeypatch)
    train(ours.RNN(3, 8).half(), with_h, [torch.zeros(2, 1, 3).half()])
    assert [name for name, _ in device.log].count("recurrence_on_one_block") == 4


@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_operators_declare_the_dtypes_of_16_bit_data(frozen, move, monkeypatch):
    """Dynamo cannot trace the emulator's tensors, so this takes the compiled route without it."""
    operator, calls = library.forward, []
    monkeypatch.setattr(library, "forward", lambda *a: calls.append(a) or operator(*a))
    monkeypatch.setattr(context, "route", lambda _: context.COMPILED)
    model = ours.swap_modules(torch.nn.Sequential(torch.nn.RNN(4, 8).half()), frozen=frozen)
    model, x = move(model, torch.randn(2, 1, 4).half())
    with torch.no_grad():
        model(x)
        declared = library._forward_shapes(*calls[0])
        assert [y.dtype for y in operator(*calls[0])] == [y.dtype for y in declared]


def test_16_bit_layers_in_inference_on_a_view_of_x(move):
    module, flat = ours.GRU(8, 8, 3).bfloat16(), torch.randn(33, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = copy.deepcopy(module).float()(flat[1:].view(2, 2, 8).float())
        module, flat = move(module, flat)
        found = module(flat[1:].view(2, 2, 8))
    found, expected = ([t.float().cpu().numpy() for t in pair] for pair in (found, expected))
    assert_close(found, expected, 4 * torch.finfo(torch.bfloat16).eps)


def test_autocast_gives_16_bit_data_and_leaves_the_parameters(move, converted):
    module, x = ours.RNN(4, 8), torch.randn(2, 1, 4)
    expected = train(module, with_h, [x])
    module, x = move(module, x)
    with torch.autocast(x.device.type, torch.float16):
        assert_close(train(module, with_h, [x]), expected, 4 * torch.finfo(torch.float16).eps)
    assert converted == ([], {torch.float16, torch.float32})


def test_autocast_refuses_an_x_whose_storage_is_freed(move):
    module, x = move(ours.RNN(4, 8), torch.zeros(2, 1, 4))
    x.untyped_storage().resize_(0)
    message = "input: expected tensors with memory"
    with torch.autocast(x.device.type, torch.float16), pytest.raises(RuntimeError, match=message):
        module(x)


def test_a_second_derivative_of_16_bit_data(move):
    def curvature(module, x):
        (slope,) = torch.autograd.grad(module(x.requires_grad_())[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0].float().cpu().numpy()

    module, x = ours.RNN(4, 8).half(), torch.randn(2, 1, 4).half()
    expected = curvature(copy.deepcopy(module).float(), x.float())
    assert_close(curvature(*move(module, x)), expected, 4 * torch.finfo(torch.float16).eps)


def test_parameters_of_mixed_types_under_autocast(move):
    module, x = ours.RNN(4, 8, dtype=torch.bfloat16), torch.randn(2, 1, 4)
    module.bias_hh_l0.data = module.bias_hh_l0.data.float()
    expected = train(copy.deepcopy(module).float(), with_h, [x])
    module, x = move(module, x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close(train(module, with_h, [x]), expected, 4 * torch.finfo(torch.bfloat16).eps)


def test_a_frozen_module_serves_like_pytorchs(move):
    theirs, x = torch.nn.Sequential(torch.nn.GRU(3, 4)), torch.randn(2, 2, 3)
    served, given = move(ours.swap_modules(copy.deepcopy(theirs), frozen=True), x)
    with torch.no_grad():
        found, expected = ([t.cpu().numpy() for t in pair] for pair in (served(given), theirs(x)))
    assert_close(found, expected, 1e-5)


def test_a_graph_trains_on_the_input_of_its_replay(move, gpu, monkeypatch):
    module, x, dy = ours.RNN(3, 4), torch.randn(2, 2, 3), torch.randn(2, 2, 4)

    def step(x, dy):
        y = module(x)[0]
        return y.detach(), *torch.autograd.grad(y, [*module.parameters()], dy)

    expected = [tensor.numpy() for tensor in step(x, dy)]
    module, given, dy = move(module, torch.zeros_like(x), dy)
    step(given, dy)
    with libraries.torch_graph(gpu, monkeypatch) as replay:
        found = step(given, dy)
    given.copy_(x)
    replay()
    assert_close([tensor.numpy(force=True) for tensor in found], expected, 1e-5)


def test_a_graph_reads_the_dropout_seed_from_the_device(emulator, monkeypatch):
    torch.manual_seed(0)
    module, x, seed = ours.RNN(3, 4, 2, dropout=0.5), torch.randn(2, 2, 3), torch.tensor(0)
    monkeypatch.setattr(torch, "randint", lambda *_, device: seed)
    expected = {number: seed.fill_(number) and train(module, with_h, [x]) for number in (1, 2**40)}
    libraries.emulated_torch_modules(emulator, monkeypatch)
    train(module, with_h, [x])
    dy = torch.empty(2, 2, 4), torch.empty(2, 2, 4)
    with libraries.torch_graph(emulator, monkeypatch) as replay:
        outputs = module(x.requires_grad_())
        found = *outputs, *torch.autograd.grad(outputs, [x, *module.parameters()], dy)
    for number, results in expected.items():
        seed.fill_(number)
        for gradient, output in zip(dy, results, strict=False):
            gradient.copy_(2 * torch.from_numpy(output))
        replay()
        assert_close([tensor.detach().numpy() for tensor in found], results, 1e-5)

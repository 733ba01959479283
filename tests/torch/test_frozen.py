"""`swap_modules(model, frozen=True)` packs once, misses no change, and does not train."""

import copy
import ctypes
import gc
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence

import rnnprims as rp
from rnnprims.network import model
from rnnprims.torch import Recurrent, restore_modules, swap_modules
from tests.support.torch_modules import KINDS, assert_agree, pair, random_state, results

X = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))


def frozen_pair(kind="gru", **keywords):
    ours, theirs = pair(kind, dtype=torch.float32)
    return swap_modules(ours, frozen=True, **keywords), theirs


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], model.pack_for
    monkeypatch.setattr(model, "pack_for", lambda *a: calls.append(1) or pack(*a))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_of_call_has_the_bits_of_the_default_and_packs_once(kind, packings):
    ours, _ = pair(kind, bidirectional=True)
    x, state = X.double(), random_state(ours, 2)
    packed = pack_padded_sequence(x, [1, 3], enforce_sorted=False)
    calls = [(x,), (x, state), (x[:1], state), (x[:, 0],), (packed, state)]
    expected = [ours(*call) for call in calls]
    swap_modules(ours, frozen=True)
    packings.clear()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_agree([ours(*call) for call in calls], expected, 0)
    assert len(packings) == 1


def test_cells_and_recurrent_modules_freeze_too(packings):
    cell, recurrent = nn.LSTMCell(4, 5), Recurrent(rp.cells.Gru(attention=True), 4, 5)

    def run():
        return cell(X[1], cell(X[0])), recurrent(X, None, [3, 1], attention=X[..., 0])

    expected = run()
    swap_modules(nn.ModuleList([cell, recurrent]), frozen=True)
    packings.clear()
    assert_agree([run(), run()], [expected] * 2, 1e-6)
    assert len(packings) == 2


@pytest.mark.parametrize("dtype", ["int8", torch.qint8, "int16", "bfloat16", torch.float16])
def test_narrow_weights_give_what_the_network_gives(dtype):
    ours, theirs = frozen_pair("lstm", dtype=dtype)
    net, name = rp.from_torch(theirs), str(dtype).removeprefix("torch.").removeprefix("q")
    net = net.astype(name) if "float" in name else net.quantize(dtype=name)
    y, _ = ours(X)
    assert torch.equal(y, torch.from_numpy(net(X.numpy())[0]))
    assert 0 < (y - theirs(X)[0]).abs().max() < 0.02


def _negated(module):
    return {name: -value for name, value in module.state_dict().items()}


def _fused_step(module):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(module.parameters(), 0.1, fused=True).step()


def _refill(module):
    """As FSDP does, and libraries that offload weights."""
    storage = module.weight_hh_l0.untyped_storage()
    size = len(storage)
    storage.resize_(0).resize_(size)
    module.weight_hh_l0.data.fill_(0.01)


CHANGES = {
    "freed and refilled": _refill,
    "the storage": lambda m: m.weight_hh_l0.untyped_storage().fill_(0),
    "DLPack": lambda m: np.put(np.from_dlpack(m.weight_hh_l0.detach()), 7, 1),
    "shared, then written": lambda m: m.share_memory().weight_hh_l0.data.mul_(2),
    "another sealed parameter's data": lambda m: setattr(m.bias_ih_l0, "data", m.bias_hh_l1.data),
    "load_state_dict": lambda m: m.load_state_dict(_negated(m)),
    "assigned state_dict": lambda m: m.load_state_dict(_negated(m), assign=True),
    "there and back": lambda m: m.bfloat16().float(),
    "to float64": lambda m: m.double(),
    "in place": lambda m: m.bias_hh_l1.detach().add_(1),
    "new data": lambda m: setattr(m.weight_hh_l0, "data", torch.ones(15, 5)),
    "new parameter": lambda m: setattr(m, "bias_ih_l1", nn.Parameter(torch.ones(15))),
    "data in place": lambda m: m.weight_ih_l1.data.mul_(0.5),
    "clamped data": lambda m: m.weight_hh_l0.data.clamp_(max=m.weight_hh_l0.max().item() - 0.01),
    "one gate's bias": lambda m: m.bias_ih_l0.data[5:10].fill_(1),
    "one element": lambda m: m.weight_hh_l0.data[6, 2].add_(0.01),
    "the smallest pruned": lambda m: (w := m.weight_hh_l1.data).mul_(w.abs() > w.abs().min()),
    "NumPy": lambda m: m.bias_hh_l0.detach().numpy().fill(1),
    "fused optimiser": _fused_step,
    "pruning": lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
    "batch_first": lambda m: setattr(m, "batch_first", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_leaves_a_stale_result(change):
    ours, theirs = frozen_pair()
    ours(X)
    for module in (ours, theirs):
        CHANGES[change](module)
    x = X.to(theirs.weight_ih_l0.dtype)
    assert_agree(ours(x), theirs(x), 1e-6)


ALIASES = {
    "data": lambda weight: weight.data,
    "a view": lambda weight: weight.detach().T,
    "NumPy": lambda weight: weight.detach().numpy(),
    "DLPack": lambda weight: np.from_dlpack(weight.detach()),
    "DLPack of the parameter": lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    "a capsule": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.data)),
}


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("calls_before", [0, 1])
@pytest.mark.parametrize("alias", ALIASES)
def test_one_element_of_a_large_matrix_is_seen_through_any_alias(alias, calls_before, dtype):
    ours = swap_modules(nn.GRUCell(4, 80), frozen=True, dtype=dtype)
    state = torch.ones(2, 80)
    for _ in range(calls_before):
        ours(X[0], state)
    values = ALIASES[alias](ours.weight_hh)
    for _ in range(2):
        with torch.no_grad():
            before = ours(X[0], state)
            values[41, 37] += 1
            after = ours(X[0], state)
        assert not torch.equal(after, before)
        assert torch.equal(after, copy.deepcopy(ours)(X[0], state))


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_only_another_librarys_array_makes_it_read_its_weights(dtype):
    cell = nn.GRUCell(4, 5)
    harmless = cell.state_dict(), cell(X[0]), torch.eye(2).to_sparse().T
    array = np.from_dlpack(cell.weight_hh.detach())
    y = swap_modules(cell, frozen=True, dtype=dtype)(X[0])
    assert not _is_sealed(cell)
    del array
    assert torch.equal(cell(X[0]), y) and _is_sealed(cell)
    assert_agree(y, harmless[1], 1e-2)


def test_an_array_is_found_although_the_collector_is_frozen():
    ours = swap_modules(nn.GRUCell(4, 5), frozen=True)
    values = np.from_dlpack(ours.weight_ih.detach())
    gc.freeze()  # as a server does before it forks
    before = ours(X[0])
    values[1, 2] += 1
    assert not torch.equal(ours(X[0]), before)


def _is_sealed(module):
    return module._freezer._held[1] and all(map(torch._C._is_cow_tensor, module.parameters()))


def _saved_and_loaded(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["weight_hh_l0"]


def _read_by_address(module):
    weight = module.weight_hh_l0
    values = bytearray(ctypes.string_at(weight.data_ptr(), weight.nbytes))
    return torch.frombuffer(values, dtype=weight.dtype).view_as(weight)


def _from_a_worker(module):
    data = [module.weight_hh_l0.detach()]
    loader = torch.utils.data.DataLoader(data, None, num_workers=1)
    return next(iter(loader))


READERS = {
    "torch.save": _saved_and_loaded,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)).weight_hh_l0,
    "deepcopy": lambda m: copy.deepcopy(m).weight_hh_l0,
    "its address": _read_by_address,
    "NumPy": lambda m: torch.tensor(m.weight_hh_l0.detach().numpy()),
    "to": lambda m: m.to(torch.float64).to(torch.float32).weight_hh_l0,
    "shared memory": lambda m: m.share_memory().weight_hh_l0,
    "a resize within it": lambda m: m.weight_hh_l0.data.resize_(0).resize_(15, 5),
    "a worker": _from_a_worker,
}


@pytest.mark.parametrize("reader", READERS)
def test_the_parameters_can_be_read_in_any_way_and_then_written(reader):
    ours, theirs = frozen_pair()
    ours(X)
    assert torch.equal(READERS[reader](ours), theirs.weight_hh_l0)
    ours(X)
    for module in (ours, theirs):
        CHANGES["one element"](module)
    assert_agree(ours(X), theirs(X), 1e-6)


@pytest.mark.parametrize("unfreeze", [swap_modules, restore_modules])
def test_a_module_that_is_no_longer_frozen_keeps_no_mark(unfreeze):
    ours, _ = frozen_pair()
    ours(X)
    assert not any(map(torch._C._is_cow_tensor, unfreeze(ours).parameters()))
    assert ours.weight_hh_l0.data.resize_(100, 100).fill_(1).sum() == 10_000


def test_threads_serve_while_another_loads_weights():
    ours, theirs = frozen_pair()
    states, expected = theirs.state_dict(), theirs(X)

    def serve(index):
        if index % 16 == 0:
            ours.load_state_dict(states)
        with torch.no_grad():
            return ours(X)

    with ThreadPoolExecutor(4) as pool:
        assert_agree(list(pool.map(serve, range(200))), [expected] * 200, 1e-6)


def test_modules_that_share_a_parameter_both_see_a_write():
    (first, _), (second, theirs) = frozen_pair(), frozen_pair()
    first.weight_hh_l0 = second.weight_hh_l0
    first(X), second(X)
    for module in (second, theirs):
        CHANGES["one element"](module)
    first(X)
    assert_agree(second(X), theirs(X), 1e-6)
    assert _is_sealed(first) and _is_sealed(second)


def test_parameters_neither_move_nor_are_packed_for_each_reader_of_their_address(packings):
    ours, _ = frozen_pair(dtype="float16")
    address = ours.weight_hh_l0.data_ptr()
    for _ in range(100):
        ours(X)
        assert ours.weight_hh_l0.data_ptr() == address
    assert len(packings) < 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_weights_that_are_views_of_a_vector_follow_it(dtype):
    ours, _ = pair("gru", hidden_size=33, dtype=dtype)
    vector = nn.utils.parameters_to_vector(ours.parameters()).detach()
    nn.utils.vector_to_parameters(vector, swap_modules(ours, frozen=True).parameters())
    before = ours(X.to(dtype))
    assert_agree(ours(X.to(dtype)), before, 0)
    vector /= 2
    assert_agree(ours(X.to(dtype)), copy.deepcopy(ours)(X.to(dtype)), 0)


def test_a_write_by_another_process_to_shared_weights_is_seen():
    ours, theirs = frozen_pair()
    ours.share_memory()(X)
    values = ours.weight_hh_l0.detach().numpy()
    child = multiprocessing.get_context("fork").Process(target=values.fill, args=(0.25,))
    child.start()
    child.join()
    theirs.weight_hh_l0.data.fill_(0.25)
    assert_agree(ours(X), theirs(X), 1e-6)


def test_data_that_is_transposed_or_mostly_zeros_is_watched_too():
    ours, theirs = pair("tanh", hidden_size=80, dtype=torch.float32)
    swap_modules(ours, frozen=True)
    changes = [
        lambda weight: setattr(weight, "data", weight.data.T),
        lambda weight: weight.data.zero_()[7, 9].fill_(1),
        lambda weight: weight.data.neg_(),
    ]
    for change in changes:
        ours(X)
        for module in (ours, theirs):
            change(module.weight_hh_l0)
        assert_agree(ours(X), theirs(X), 1e-6)


def test_a_setting_of_a_parametrization_that_is_no_tensor_is_seen():
    ours, theirs = frozen_pair()
    for module in (ours, theirs):
        _parametrize(nn.LeakyReLU)(module)
        module(X)
        module.parametrizations.weight_hh_l0[0].negative_slope = 0.5
    assert_agree(ours(X), theirs(X), 1e-6)


def _parametrize(kind):
    return lambda m: parametrize.register_parametrization(m, "weight_hh_l0", kind())


def _transpose(module):
    module.weight_hh_l0 = nn.Parameter(module.weight_hh_l0.detach().T)


@pytest.mark.parametrize(
    "changes",
    [
        [nn.Module.eval, _transpose],
        [_parametrize(nn.Tanh), _parametrize(nn.Sigmoid)],
        [
            _parametrize(nn.Sigmoid),
            lambda m: parametrize.remove_parametrizations(m, "weight_hh_l0", False),
        ],
        [_parametrize(nn.Dropout), nn.Module.eval],
    ],
    ids=["a view as the parameter", "a further parametrization", "none left", "the mode"],
)
def test_a_change_that_writes_to_no_tensor_is_seen_too(changes):
    ours, theirs = frozen_pair("tanh")
    for change in changes:
        for module in (ours, theirs):
            change(module)
        ours(X)
    assert_agree(ours.train(ours.training)(X), theirs(X), 1e-6)


def test_weights_that_have_no_version_counter_are_packed_again_after_loading():
    with torch.inference_mode():
        ours, theirs = frozen_pair()
        ours(X)
        for module in (ours, theirs):
            CHANGES["load_state_dict"](module)
        assert_agree(ours(X), theirs(X), 1e-6)


def test_computed_weights_are_packed_when_what_they_follow_from_changes(packings):
    ours, theirs = frozen_pair(dtype="float32")
    for module in (ours, theirs):
        parametrizations.weight_norm(module, "weight_hh_l0")
        prune.l1_unstructured(module, "weight_ih_l1", 0.5)
    for count, name in enumerate(["weight_ih_l1_mask", "parametrizations.weight_hh_l0.original0"]):
        for module in (ours, theirs):
            module.state_dict()[name].mul_(3)
        assert_agree([ours(X), ours(X)], [theirs(X)] * 2, 1e-6)
        assert len(packings) == count + 1


def test_a_weight_that_the_users_code_computes_is_never_stale():
    x, found = torch.randn(3, 2, 4), []
    theirs = nn.GRU(4, 4)
    for module in swap_modules(copy.deepcopy(theirs), frozen=True), theirs:
        module.weight_hh_l0_raw = module.weight_hh_l0  # as AWD-LSTM's weight dropout has it
        del module.weight_hh_l0
        for scale in 0.5, 1.0:
            module.weight_hh_l0 = scale * module.weight_hh_l0_raw
            found.append(module(x))
    assert_agree(found[:2], found[2:], 1e-6)


def test_it_refuses_to_train_until_it_is_swapped_again():
    ours, theirs = frozen_pair()
    refusal = pytest.raises(RuntimeError, match=r"^frozen: .* without frozen=True")
    with refusal:
        ours(X)[0].sum().backward()
    with refusal:
        torch.func.grad(lambda x: ours(x)[0].sum())(X)
    ours.dropout = 0.5
    with refusal, torch.no_grad():
        ours(X)
    assert_agree(results(swap_modules(ours).eval(), X), results(theirs, X), 1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_frozen_alike_with_its_own_weights(clone):
    ours, _ = frozen_pair(dtype="int8")
    expected, twin = ours(X), clone(ours)
    CHANGES["in place"](ours)
    assert not torch.equal(ours(X)[0], expected[0])
    assert_agree(twin(X), expected, 0)


@torch.no_grad()
def test_a_compiled_graph_uses_each_modules_packed_weights(packings):
    torch.compiler.reset()
    for ours, _ in (frozen_pair(), frozen_pair(dtype="float16"), frozen_pair(dtype="int8")):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        for _ in range(2):
            expected = ours(X)
            packings.clear()
            assert_agree(compiled(X), expected, 0)
            assert not packings
            CHANGES["in place"](ours)
            compiled(X)
            assert _is_sealed(ours)
            ours.requires_grad_(False)
            CHANGES["in place"](ours)


def test_a_compiled_graph_serves_with_gradients_enabled_and_refuses_only_backward():
    torch.compiler.reset()
    ours, _ = frozen_pair()
    y, _ = torch.compile(ours, fullgraph=True, backend="aot_eager")(X)
    assert torch.equal(y, ours(X)[0])
    with pytest.raises(RuntimeError, match=r"^frozen: "):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_export_or_a_script_warns_that_it_has_the_modules_own_weights():
    ours, theirs = frozen_pair(dtype="int8")
    with pytest.warns(UserWarning, match="dtype: .* not int8"):
        script = torch.jit.script(nn.Sequential(ours))
    assert_agree(script(X), theirs(X), 0)
    with pytest.warns(UserWarning, match="dtype: .* not int8"):
        program = torch.export.export(ours, (X,))
    assert_agree(program.module()(X), theirs(X), 0)


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0"])
def test_a_complex_weight_is_refused_under_autocast_at_every_call(name):
    module = swap_modules(Recurrent(rp.cells.Gru(), 4, 5).eval(), frozen=True)
    setattr(module, name, nn.Parameter(getattr(module, name).detach().to(torch.complex64)))
    for _ in range(3):
        with torch.autocast("cpu"), pytest.raises(TypeError, match=f"{name}: .* torch.complex64"):
            module(X)

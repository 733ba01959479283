"""A drop-in and `from_torch` compute with the weights that torch.nn's `forward` would use."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune

import rnnprims as rp
from rnnprims.torch import GRU, LSTM, swap_modules
from tests.support.torch_modules import assert_agree, pair, results, tensors

X = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))


def adapt(module, *_):
    module._update_flat_weights()
    module._flat_weights[1] = module.weight_hh_l0 + module.down @ module.up


def take_out(module, *_):
    module._flat_weights[1] = module.weight_hh_l0


def with_hooks(module):
    module.register_forward_pre_hook(adapt)
    module.register_forward_hook(take_out)


def adapted(kind, attach):
    modules = pair(kind, dtype=torch.float32)
    for module in modules:
        torch.manual_seed(1)
        rows, width = module.weight_hh_l0.shape
        module.down, module.up = (nn.Parameter(torch.randn(s)) for s in ((rows, 2), (2, width)))
        attach(module)
    return modules


@pytest.mark.parametrize("attach", [adapt, with_hooks])
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_an_adapters_weights_are_used_and_trained(kind, attach):
    ours, theirs = adapted(kind, attach)
    imported = [torch.from_numpy(rp.from_torch(module)(X.numpy())[0]) for module in (ours, theirs)]
    expected = results(theirs, X)
    assert expected[-1].any()
    assert_agree(results(ours, X), expected, 1e-5)
    assert_agree(imported, [expected[0]] * 2, 1e-5)


def test_an_import_has_the_weights_that_a_subclasss_forward_sets():
    class Halved(nn.GRU):
        def forward(self, x):
            self._flat_weights[1] = self.weight_hh_l0 / 2
            return super().forward(x)

    module = Halved(4, 5)
    assert_agree(torch.from_numpy(rp.from_torch(module)(X.numpy())[0]), module(X)[0], 1e-6)


def test_a_frozen_module_follows_its_adapter():
    ours, theirs = adapted("gru", with_hooks)
    swap_modules(ours, frozen=True)
    for _ in range(2):
        assert_agree(ours(X), theirs(X), 1e-5)
        for module in (ours, theirs):
            module.up.data[0, 0] += 1


def test_an_adapter_that_comes_after_a_new_parameter_is_kept():
    modules = adapted("gru", lambda _: None)
    for module in modules:
        module.bias_ih_l0 = nn.Parameter(torch.ones(15))
        module(X)
        adapt(module)
    assert_agree(*(module(X) for module in modules), 1e-5)


CHANGES = {
    "adapter": with_hooks,
    "parametrization": lambda module: parametrizations.weight_norm(module, "weight_hh_l0"),
    "pruning": lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_computed_weights_compile(change):
    torch.compiler.reset()
    ours, theirs = adapted("gru", CHANGES[change])
    compiled = torch.compile(nn.Sequential(ours), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_agree(results(compiled, X), results(theirs, X), 1e-5)


def test_a_functional_call_compiles():
    torch.compiler.reset()
    ours, theirs = pair("gru", dtype=torch.float32)
    others = {name: -parameter for name, parameter in ours.named_parameters()}
    call = torch.compile(lambda p: functional_call(ours, p, X), fullgraph=True, backend="aot_eager")
    assert_agree([call(others), ours(X)], [functional_call(theirs, others, X), theirs(X)], 1e-5)


def test_an_onnx_export_has_the_adapters_weights():
    ours, theirs = adapted("tanh", with_hooks)
    with pytest.warns(UserWarning, match="_flat_weights"):
        program = torch.onnx.export(nn.Sequential(ours).eval(), (X,), verbose=False)
    assert_agree(program(X), theirs(X), 1e-5)


def test_a_list_of_too_few_weights_is_refused():
    module = LSTM(4, 5)
    del module._flat_weights[-1]
    with pytest.raises(ValueError, match=r"^weights: expected .* found 3"):
        module(X)


def test_a_subclass_may_have_its_own_step_of_torchs_forward():
    def permute_hidden(self, hx, permutation):
        return 2 * hx

    theirs = type("Theirs", (nn.GRU,), {"permute_hidden": permute_hidden})(4, 5)
    ours = type("Ours", (GRU,), {"permute_hidden": permute_hidden})(4, 5)
    ours.load_state_dict(theirs.state_dict())
    with pytest.warns(UserWarning, match="left as it is, since it has its own permute_hidden"):
        swapped = swap_modules(nn.ModuleList([copy.deepcopy(theirs), nn.GRU(4, 5)]))[0]
    assert_agree([ours(X), swapped(X)], [theirs(X)] * 2, 1e-6)


def test_a_tensor_that_intercepts_torchs_operator_still_does():
    class Halved(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            if function is torch.gru:
                arguments = arguments[0] / 2, *arguments[1:]
            return super().__torch_function__(function, types, arguments, keywords)

    ours, theirs = pair("gru", dtype=torch.float32)
    assert_agree(ours(X.as_subclass(Halved)), theirs(X / 2), 1e-6)


def test_an_import_goes_by_what_forward_reads():
    stack, cell, bare = nn.RNN(4, 5), nn.GRUCell(4, 5, bias=False), nn.RNNCell(4, 5)
    stack.nonlinearity = "relu"
    cell.bias_hh = nn.Parameter(torch.ones(15))
    bare.bias_ih = bare.bias_hh = None
    for module, x in (stack, X), (cell, X[0]), (bare, X[0]):
        y = torch.from_numpy(rp.from_torch(module)(x.reshape(-1, 3, 4).numpy())[0])
        assert_agree(y.squeeze(0), tensors(module(x))[0], 1e-6)


def test_an_import_neither_runs_in_training_mode_nor_changes_the_module():
    module = parametrizations.spectral_norm(nn.GRU(4, 5), "weight_hh_l0")
    nn.utils.parametrize.register_parametrization(module, "weight_ih_l0", nn.Dropout())
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    y = torch.from_numpy(rp.from_torch(module)(X.numpy())[0])
    assert module.training and torch.equal(torch.get_rng_state(), generator)
    assert_agree([*module.state_dict().values()], [*before.values()], 0)
    assert_agree(y, module.eval()(X)[0], 1e-6)

"""The registered operators, under torch.compile."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnprims.torch
from rnnprims import cells
from rnnprims.torch import blueprint, library
from tests.support.torch_modules import KINDS, assert_agree, pair, random_state, results


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compiled(module, backend="aot_eager", **keywords):
    return torch.compile(module, fullgraph=True, backend=backend, **keywords)


@pytest.mark.parametrize("save", [False, True])
def test_opcheck(save):
    module, _ = pair("projected", dropout=0.5)
    settings, seed = (blueprint.key_of(module), False, 0.5, True), torch.tensor(3)
    inputs = [randn(3, 2, 4), *module.parameters(), *random_state(module, 2)]
    constants = [tensor.detach() for tensor in inputs]
    arguments = (*settings, inputs if save else constants, *[None] * 4, seed, save, "")
    checks = torch.library.opcheck(library.forward, arguments)
    if save:
        outputs = [tensor.detach() for tensor in library.forward(*arguments)]
        wanted = [index != 2 for index in range(len(inputs))]
        arguments = (*settings, constants, *[None] * 4, outputs[3:], outputs[:3], wanted)
        checks = torch.library.opcheck(library.backward, arguments)
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", KINDS)
def test_equal_calls_save_equal_bytes(kind):
    module, _ = pair(kind, hidden_size=21, bidirectional=True)
    inputs, lengths = [randn(5, 3, 4), *module.parameters()], torch.tensor([2, 5, 0])
    arguments = blueprint.key_of(module), False, 0.0, False, inputs, lengths, *[None] * 4, True, ""
    first = library.forward(*arguments)
    results(module, randn(9, 7, 4))  # leaves other values in the scratchpad
    assert all(map(torch.equal, library.forward(*arguments), first))


def test_a_compiled_cell_trains_on_the_kernels():
    ours, graphs = rnnprims.torch.LSTMCell(4, 5, dtype=torch.float64), []
    arguments = randn(3, 4), (randn(3, 5), randn(3, 5))
    assert_agree(results(compiled(ours), *arguments), results(ours, *arguments), 0)
    compiled(ours, lambda graph, _: graphs.append(graph) or graph)(*arguments)
    assert "rnnprims.forward" in graphs[0].code


def test_the_operator_has_a_second_derivative():
    module, x = pair("tanh", num_layers=1)[0], randn(2, 1, 4)
    assert torch.autograd.gradgradcheck(lambda x: compiled(module, "eager")(x)[0], x)


def test_compiled_autograd_differentiates_an_eager_call():
    (ours, theirs), x = pair("gru"), randn(3, 2, 4)
    loss = ours(x)[0].sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    expected = torch.autograd.grad(theirs(x)[0].sum(), theirs.parameters())
    assert_agree([parameter.grad for parameter in ours.parameters()], expected)


def test_a_transform_of_torch_func_compiles():
    (ours, theirs), x = pair("gru", num_layers=1), randn(2, 2, 4)
    found = compiled(torch.func.grad(lambda x: ours(x)[0].sum()))(x)
    assert_agree(found, torch.autograd.grad(theirs(x)[0].sum(), x))


def test_the_default_backend_trains_with_one_graph_for_all_sizes():
    ours, theirs = pair("lstm", bidirectional=True, batch_first=True)
    module = compiled(ours, "inductor", dynamic=True)
    for batch, steps in ((3, 7), (6, 40), (9, 2)):
        arguments = randn(batch, steps, 4), random_state(ours, batch)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_agree(results(module, *arguments), results(theirs, *arguments))
        for parameter in (ours.weight_hh_l0, theirs.weight_hh_l0):
            parameter.data *= 0.5


class Model(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        torch.manual_seed(1)
        self.recurrent, self.head = recurrent, nn.Linear(5, 2, dtype=torch.float64)

    def forward(self, x):
        return self.head(self.recurrent(x.tanh())[0])


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_swapped_model_compiles(fullgraph):
    with torch._dynamo.config.patch(allow_rnn=False):
        ours, theirs = Model(nn.GRU(4, 5, dtype=torch.float64)), Model(nn.GRU(4, 5).double())
        theirs.load_state_dict(ours.state_dict())
        rnnprims.torch.swap_modules(ours).recurrent.bias_hh_l0.requires_grad = False
        theirs.recurrent.bias_hh_l0.requires_grad = False
        module, x = torch.compile(ours, fullgraph=fullgraph, backend="aot_eager"), randn(3, 4)
        assert_agree(results(module, x), results(theirs, x))
        with torch.no_grad():
            assert_agree(module(x), theirs(x))


@pytest.mark.parametrize("with_state", [False, True])
def test_a_packed_sequence_compiles(with_state):
    ours, theirs = pair("lstm")
    module = compiled(ours)
    for lengths in ([2, 4, 1], [3, 1, 3]):
        x = pack_padded_sequence(randn(4, 3, 4).detach(), lengths, enforce_sorted=False)
        arguments = x, random_state(ours, 3) if with_state else None
        assert_agree(results(module, *arguments), results(theirs, *arguments))


def test_any_cell_compiles_with_lengths_attention_and_dropout():
    module = rnnprims.torch.Recurrent(cells.Gru(attention=True), 4, 5, 2, dropout=0.5).double()
    x, attention, fast = randn(4, 3, 4), randn(4, 3), compiled(module)

    def run(function, seed, lengths):
        torch.manual_seed(seed)
        y, _ = function(x, None, lengths, attention=attention)
        return y, torch.autograd.grad(y.square().sum(), [x, attention, *module.parameters()])

    for seed, lengths in enumerate([torch.tensor([2, 4, 0]), torch.tensor([1, 1, 3]), [4, 2, 2]]):
        assert_agree(run(fast, seed, lengths), run(module, seed, lengths), 0)


def test_autocast_compiles():
    (ours, _), x = pair("tanh", dtype=torch.float32), torch.randn(3, 2, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agree(results(compiled(ours), x), results(ours, x), 0)


def test_the_kernels_are_reached_where_the_compiler_claims_to_be_exporting(monkeypatch):
    """As that of PyTorch 2.11 does."""
    monkeypatch.setattr(
        torch.compiler, "is_exporting", lambda: torch.compiler.is_dynamo_compiling()
    )
    (ours, _), graphs = pair("gru"), []
    compiled(ours, lambda graph, _: graphs.append(graph) or graph)(randn(3, 2, 4))
    assert "rnnprims.forward" in graphs[0].code

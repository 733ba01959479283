"""The registered operators, under torch.compile and the other tracers."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnprims.torch
from rnnprims import cells
from rnnprims.torch import blueprint, library
from tests.support.torch_modules import assert_agree, pair, random_state, results, tensors


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compiled(module, backend="aot_eager", **keywords):
    return torch.compile(module, fullgraph=True, backend=backend, **keywords)


def test_opcheck():
    module, _ = pair("projected", num_layers=1)
    settings = blueprint.key_of(module), False, 0.0, True
    inputs = [randn(3, 2, 4), *module.parameters(), *random_state(module, 2)]
    constants = [tensor.detach() for tensor in inputs]
    torch.library.opcheck(library.forward, (*settings, constants, None, None, None, False))

    # The remaining check compares two calls' outputs, but no two workspaces have the same bytes.
    training = (*settings, inputs, None, None, None, True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(library.forward, training, test_utils=checks)

    outputs = [tensor.detach() for tensor in library.forward(*training)]
    wanted = [index != 2 for index in range(len(inputs))]
    torch.library.opcheck(
        library.backward, (*settings, constants, None, None, outputs[3:], outputs[:3], wanted)
    )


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


def test_an_exported_program_holds_the_operator():
    ours, theirs = map(Model, pair("gru"))
    program = torch.export.export(
        ours, (randn(3, 2, 4),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    assert "rnnprims.forward" in str(program.graph)
    x = randn(7, 2, 4)
    assert_agree(program.module()(x), theirs(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_records_the_operator_and_not_its_result():
    ours, theirs = map(Model, pair("gru"))
    with torch.no_grad():
        traced, x = torch.jit.trace(ours, randn(3, 2, 4)), randn(3, 2, 4)
        assert_agree(traced(x), theirs(x))
    with pytest.raises(RuntimeError, match="traced without gradients"):
        traced(x)


def test_the_meta_device_gives_shapes():
    ours, theirs = pair("projected", bidirectional=True)
    found = tensors(ours.to("meta")(randn(3, 2, 4).to("meta")))
    assert [y.shape for y in found] == [y.shape for y in tensors(theirs(randn(3, 2, 4)))]

"""`Recurrent` with means, heads, input-only gates, dropout within the cell, resets and masks."""

import io
import random

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprims as rp
from rnnprims.cells import Gru, LayerNormLstm, MinGru, SLstm
from rnnprims.torch import Recurrent, blueprint, swap_modules
from tests.support import problems
from tests.support.pieces import run_in_pieces, with_flags
from tests.support.research_cells import MIXED_CELLS, READY_CELLS, research_problem
from tests.support.torch_loop import run_loop
from tests.support.torch_modules import assert_agree, module_of, results, tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
CELLS = READY_CELLS + MIXED_CELLS
NOISY = LayerNormLstm(zoneout=0.2, recurrent_dropout=0.3, eps=1e-3)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def random_flags(*shape):
    return torch.rand(shape) < 0.3, torch.rand(shape) < 0.7


class Calling(nn.Module):
    """Takes the flags by position, as tracers give them."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, resets=None, mask=None, state=None, lengths=None):
        return self.inner(x, state, lengths, resets=resets, mask=mask)


def seeded(module, *arguments):
    torch.manual_seed(1)
    return results(module, *arguments)


def emitted(module, *arguments):
    with torch.autograd.forward_ad.dual_level():  # where both passes are PyTorch's operators
        return seeded(module, *arguments)


class Loop(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, state, lengths):
        plan = blueprint.find(self.inner._network)
        weights = plan.plain_weights([*self.inner.parameters()], torch.cat)
        seed = int(torch.randint(2**62, ())) if self.training else None
        return run_loop(self.inner._desc, weights, x, tensors(state), lengths, seed)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_kernels_and_emitter_match_a_loop_in_both_modes(cell):
    problem = research_problem(cell, CELLS.index(cell))
    module, (steps, batch) = module_of(problem.net), problem.sizes
    state = problems.tree_map(lambda a: randn(*a.shape).detach().abs(), problem.run()[1])
    arguments = randn(*problem.x.shape), state, torch.randint(steps + 1, (batch,))
    for tensor in tensors(state):
        tensor.requires_grad_()
    for training in (True, False):
        expected = seeded(Loop(module).train(training), *arguments)
        assert_agree(seeded(module, *arguments), expected, 1e-11, problem)
        assert_agree(emitted(module, *arguments), expected, 1e-11, problem)


@pytest.mark.parametrize("seed", range(12))
def test_flags_give_the_pieces_of_each_row(seed):
    problem, flags = with_flags(problems.random_problem(seed, "float64", dropout=0))
    given = {"state": problem.state, "attention": problem.attention} | flags
    found = module_of(problem.net)(
        torch.tensor(problem.x), lengths=problem.lengths, **problems.tree_map(torch.tensor, given)
    )
    assert_agree(found, problems.tree_map(torch.tensor, run_in_pieces(problem, **flags)))


@pytest.mark.parametrize("seed", range(24))
def test_the_emitter_takes_flags_in_every_form_of_call(seed):
    pick, form = random.Random(seed).choice, ["dense", "unbatched", "ragged", "packed"][seed % 4]
    inner = Recurrent(
        [NOISY, SLstm(heads=3), MinGru(positive=True)][seed % 3], 4, 6, 2, dtype=torch.float64,
        direction=pick(["l2r", "r2l", "bi_concat", "bi_sum"]), batch_first=pick([False, True]),
        dropout=pick([0, 0.3]),
    )  # fmt: skip
    x, lengths, flags = randn(6, 3, 4).detach(), None, random_flags(6, 3)
    if form == "unbatched":
        x, lengths, flags = x[:, 0], pick([None, 4]), [each[:, 0] for each in flags]
    elif form == "packed":
        x = pack_padded_sequence(x, [3, 6, 1], enforce_sorted=False)
    else:
        lengths = [3, 6, 0] if form == "ragged" else None
        x = x.transpose(0, 1) if inner.batch_first else x
    with torch.no_grad():
        state = inner(x)[1]
    resets, mask = pick([flags, (flags[0], None), (None, flags[1])])
    for tensor in tensors([x, state]):
        tensor.requires_grad_()
    call = Calling(inner), x, resets, mask, state, lengths
    assert_agree(emitted(*call), seeded(*call), 1e-11)


def test_a_packed_sequence_takes_flags_in_the_order_of_its_batch():
    module = Calling(Recurrent(Gru(), 4, 5, direction="bi_sum", dtype=torch.float64))
    x, lengths, flags = randn(6, 3, 4), [3, 6, 1], random_flags(6, 3)
    y, state = module(pack_padded_sequence(x, lengths, enforce_sorted=False), *flags)
    assert_agree((pad_packed_sequence(y)[0], state), module(x, *flags, None, lengths), 0)


def test_masks_follow_the_mode_and_not_whether_gradients_are_enabled():
    module, x = Recurrent(NOISY, 4, 5, dtype=torch.float64), randn(6, 3, 4)
    with torch.no_grad():
        assert not torch.equal(module(x)[0], module(x)[0])
        served = module.eval()(x)
    assert_agree(module(x), served, 0)


class Dropped(rp.cells.Cell):
    gates, rate = ("total",), 0.0

    def equations(self, step):
        return step.dropout(*step.sums(step.h), self.rate)


def test_changing_the_cell_does_not_reach_the_module():
    module = Recurrent(cell := Dropped(), 4, 5)
    cell.rate = 1.0
    assert module(torch.ones(3, 2, 4))[0].all()


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_shares_the_masks_only_if_it_is_told_to(randomness):
    module, x = Recurrent(NOISY, 4, 5, dtype=torch.float64), randn(6, 3, 4)
    y, _ = torch.vmap(module, randomness=randomness)(torch.stack([x, x]))
    assert torch.allclose(*y) == (randomness == "same")


def test_changing_the_flags_after_forward_does_not_reach_backward():
    module, x = Recurrent(Gru(), 4, 5, dtype=torch.float64), randn(6, 3, 4)
    resets = random_flags(6, 3)[0]
    expected = torch.autograd.grad(module(x, resets=resets)[0].sum(), x)
    loss = module(x, resets=resets)[0].sum()
    resets.fill_(True)
    assert_agree(torch.autograd.grad(loss, x), expected, 0)


def test_parameters_have_their_shapes_and_start_from_their_init():
    def shapes(cell):
        return {name: p.shape for name, p in Recurrent(cell, 3, 6).named_parameters()}

    assert shapes(MinGru()) == {"weight_ih_l0": (12, 3), "bias_l0": (2, 6)}
    assert shapes(SLstm(heads=3))["weight_hh_l0"] == (24, 2)
    for name, parameter in Recurrent(NOISY, 3, 6, 2, direction="bi_sum").named_parameters():
        fixed = 1 if "gain" in name else 0 if "shift" in name else None
        assert parameter.std() > 0 if fixed is None else (parameter == fixed).all(), name


@pytest.mark.parametrize("cell", [NOISY, SLstm(heads=3), MIXED_CELLS[1]], ids=repr)
def test_second_derivatives_match_finite_differences(cell):
    module = Calling(Recurrent(cell, 6, 6, direction="r2l", dtype=torch.float64))
    flags = random_flags(4, 2)

    def function(x):
        torch.manual_seed(1)
        return module(x, *flags)[0]

    assert torch.autograd.gradgradcheck(function, randn(4, 2, 6), fast_mode=True)


def test_vmap_gives_each_rollout_its_own_gradients():
    module = Calling(Recurrent(NOISY, 4, 5, direction="bi_sum", dtype=torch.float64)).eval()
    parameters, arguments = dict(module.named_parameters()), (randn(3, 5, 4), *random_flags(3, 5))

    def loss(parameters, *arguments):
        return torch.func.functional_call(module, parameters, arguments)[0].square().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(parameters, *arguments)
    for row, own in enumerate(zip(*arguments, strict=True)):
        expected = torch.autograd.grad(loss(parameters, *own), [*parameters.values()])
        assert_agree([each[row] for each in found.values()], expected, 1e-11)


def test_one_compiled_graph_runs_the_kernels_with_any_flags():
    torch.compiler.reset()
    module = Calling(Recurrent(NOISY, 4, 5, direction="bi_sum", dtype=torch.float64))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for training, steps in ((True, 6), (True, 7), (False, 6)):
        module.train(training)
        arguments = randn(steps, 3, 4), *random_flags(steps, 3), None, torch.tensor([2, 6, 0])
        with torch.compiler.set_stance("fail_on_recompile" if steps == 7 else "default"):
            assert_agree(seeded(compiled, *arguments), seeded(module, *arguments), 0)


@pytest.mark.parametrize("lengths", [[3, 6, 1], [6, 3, 1]])
def test_a_packed_sequence_with_flags_stays_in_one_graph(lengths):
    torch.compiler.reset()
    module = Calling(Recurrent(Gru(), 4, 5, dtype=torch.float64))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    x = pack_padded_sequence(randn(6, 3, 4).detach(), lengths, enforce_sorted=lengths[0] == 6)
    arguments = x, *random_flags(6, 3)
    assert_agree(results(compiled, *arguments), results(module, *arguments), 0)
    with pytest.raises(ValueError, match=r"^resets: expected shape \(6, 3\)"):
        torch.compile(module, backend="eager")(x, *random_flags(6, 4))


@pytest.mark.parametrize(
    ("cell", "record"),
    [
        (NOISY, lambda *call: torch.export.export(*call).module()),
        (SLstm(heads=3), lambda *call: torch.export.export(*call, strict=True).module()),
        (MinGru(positive=True), torch.jit.trace),
        (NOISY, lambda module, _: torch.fx.symbolic_trace(module)),
    ],
    ids=["export", "strict export", "trace", "fx"],
)
def test_a_recording_takes_other_flags_than_it_saw(cell, record):
    module = Calling(Recurrent(cell, 4, 6, direction="r2l", dtype=torch.float64))
    seen, other = ((randn(3, 2, 4), *random_flags(3, 2)) for _ in range(2))
    assert_agree(seeded(record(module, seen), *other), seeded(module, *other), 1e-11)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_onnx_file_takes_flags(tmp_path):
    module = Calling(Recurrent(SLstm(heads=3), 4, 6, direction="r2l")).eval()
    seen, other = ((torch.randn(3, 2, 4), *random_flags(3, 2)) for _ in range(2))
    names, path = ["x", "resets", "mask"], tmp_path / "model.onnx"
    torch.onnx.export(module, seen, path, input_names=names, dynamo=False)
    given = {name: tensor.numpy() for name, tensor in zip(names, other, strict=True)}
    found = onnxruntime.InferenceSession(path).run(None, given)
    assert_agree([*map(torch.from_numpy, found)], module(*other), 1e-6)


def test_an_export_with_flags_may_leave_the_number_of_steps_open():
    module = Calling(Recurrent(NOISY, 4, 5, direction="r2l", dtype=torch.float64)).eval()
    seen, other = ((randn(n, 2, 4).detach(), *random_flags(n, 2)) for n in (3, 7))
    with torch.no_grad():
        program = torch.export.export(
            module, seen, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 3
        )
        assert_agree(program.module()(*other), module(*other))


@pytest.mark.parametrize("cell", READY_CELLS, ids=repr)
def test_a_module_is_saved_imported_and_frozen(cell, monkeypatch):
    module = Recurrent(cell, 6, 6, 2, direction="bi_sum", dtype=torch.float64).eval()
    x, (resets, mask), file = randn(4, 3, 6).detach(), random_flags(4, 3), io.BytesIO()
    expected = module(x, resets=resets, mask=mask)
    torch.save(module, file)
    monkeypatch.setattr(blueprint, "_registered", {})
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_agree(loaded(x, resets=resets, mask=mask), expected, 0)

    net = rp.from_torch(loaded)
    assert net.desc.cell == cell
    found = net(x.numpy(), resets=resets.numpy(), mask=mask.numpy())
    assert_agree(problems.tree_map(torch.tensor, found), expected)
    assert_agree(swap_modules(loaded, frozen=True)(x, resets=resets, mask=mask), expected)


def test_a_frozen_module_refuses_to_draw_masks():
    with pytest.raises(RuntimeError, match="frozen: this module cannot train"):
        swap_modules(Recurrent(NOISY, 4, 5), frozen=True)(torch.ones(3, 2, 4))


ALL = torch.ones(3, 2, dtype=torch.bool)


@pytest.mark.parametrize("route", ["eager", "transformed"])
@pytest.mark.parametrize(
    ("keywords", "error", "name"),
    [
        ({"resets": ALL.T}, ValueError, "resets"),
        ({"mask": ALL[:, :1]}, ValueError, "mask"),
        ({"resets": ALL.float()}, TypeError, "resets"),
        ({"mask": np.ones((3, 2), bool)}, TypeError, "mask"),
        ({"mask": ALL.to("meta")}, ValueError, "mask"),
        ({"mask": ALL, "lengths": [4, 1]}, ValueError, "lengths"),
        ({"mask": ALL, "lengths": [1]}, ValueError, "lengths"),
        ({"mask": ALL, "lengths": torch.tensor([1.5, 1])}, ValueError, "lengths"),
        ({"lengths": torch.stack([ALL, ALL])}, ValueError, "lengths"),
    ],
)
def test_wrong_flags_are_named(route, keywords, error, name):
    module = Recurrent(Gru(), 4, 5, batch_first=True)

    def loss(x):
        return module(x, **keywords)[0].sum()

    with pytest.raises(error, match=f"^{name}: expected"):
        (loss if route == "eager" else torch.func.grad(loss))(torch.ones(2, 3, 4))


@pytest.mark.parametrize("route", ["eager", "transformed"])
def test_lengths_are_refused_beside_a_packed_sequence(route):
    module, x = Recurrent(Gru(), 4, 5), pack_padded_sequence(torch.ones(3, 2, 4), [3, 2])

    def loss(data):
        return module(x._replace(data=data), lengths=[1, 1])[0].data.sum()

    with pytest.raises(ValueError, match=r"^lengths: expected None"):
        (loss if route == "eager" else torch.func.grad(loss))(x.data)


@pytest.mark.parametrize("lengths", [[4, 1], [-1, 1], [1]])
def test_a_compiled_graph_refuses_wrong_lengths_beside_flags(lengths):
    torch.compiler.reset()
    compiled = torch.compile(Calling(Recurrent(Gru(), 4, 5)), backend="eager")
    with torch.no_grad(), pytest.raises(ValueError, match=r"^lengths: expected"):
        compiled(torch.ones(3, 2, 4), ALL, None, None, torch.tensor(lengths))

"""The module for any cell."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnprims import cells, reference
from rnnprims.torch import Recurrent, blueprint
from tests.support import problems
from tests.support.torch_modules import assert_agree, module_of, results, tensors


class LiGru(cells.Cell):
    gates = ("update", "candidate")

    def equations(self, step):
        update, candidate = step.sums(step.h)
        update = cells.sigmoid(update)
        return update * step.h + (1 - update) * cells.relu(candidate)


class LiGruLoop(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.inner = module

    def forward(self, x, h):
        inner, h, ys = self.inner, h[0], []
        for frame in x:
            sums = frame @ inner.weight_ih_l0.T + h @ inner.weight_hh_l0.T + inner.bias_l0.flatten()
            update, candidate = sums.chunk(2, dim=1)
            h = update.sigmoid() * h + (1 - update.sigmoid()) * candidate.relu()
            ys.append(h)
        return torch.stack(ys), h[None]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_user_defined_cell_agrees_with_its_equations_in_a_loop():
    module = Recurrent(LiGru(), 3, 17, dtype=torch.float64)
    arguments = randn(6, 2, 3), randn(1, 2, 17)
    assert_agree(results(module, *arguments), results(LiGruLoop(module), *arguments))


@pytest.mark.parametrize("seed", range(30))
def test_options_that_torch_lacks_agree_with_the_reference_and_finite_differences(seed):
    smooth = [cells.Lstm(peephole=True, proj_size=19), cells.Gru(linear_before_reset=False)]
    problem = problems.random_problem(
        seed, "float64", [*smooth, cells.Gru(attention=True)], dropout=0
    )
    module = module_of(problem.net)
    arrays = {"input": np.nan_to_num(problem.x), "state": problem.state}
    given = problems.tree_map(torch.tensor, arrays | {"attention": problem.attention})
    tree = given, dict(module.named_parameters())

    def function(*leaves):
        remaining = iter(leaves)
        keywords, parameters = problems.tree_map(lambda _: next(remaining), tree)
        keywords["lengths"] = problem.lengths
        return tuple(tensors(functional_call(module, parameters, (), keywords)))

    leaves = [leaf.requires_grad_() for leaf in problems.leaves(tree)]
    expected = reference.forward(
        problem.net.desc, problem.net.weights, problem.x, problem.state, problem.lengths,
        problem.attention,
    )  # fmt: skip
    assert_agree(function(*leaves), [torch.tensor(a) for a in problems.leaves(expected)])
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_undefined_grad=False)


def test_a_packed_sequence_equals_its_padded_form():
    module = Recurrent(cells.Gru(attention=True), 3, 5, direction="bi_sum", dtype=torch.float64)
    leaves = x, state, attention = randn(4, 3, 3), randn(2, 3, 5), randn(4, 3)
    padded = module(x, state, [2, 4, 1], attention=attention)
    y, final = module(
        pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False), state, attention=attention
    )
    found, expected = (
        [y, final, *torch.autograd.grad(y.square().sum() + final.sum(), leaves)]
        for y, final in ((pad_packed_sequence(y)[0], final), padded)
    )
    assert_agree(found, expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_changing_the_lengths_after_forward_does_not_reach_backward(dtype):
    module, x = Recurrent(LiGru(), 4, 5), torch.randn(6, 3, 4, requires_grad=True)
    lengths = torch.tensor([6, 2, 4], dtype=dtype)
    expected = torch.autograd.grad(module(x, lengths=lengths)[0].sum(), x)
    loss = module(x, lengths=lengths)[0].sum()
    lengths.fill_(1)
    assert_agree(torch.autograd.grad(loss, x), expected, 0)


def test_cells_that_differ_only_in_a_number_or_an_equation_do_not_mix():
    x = randn(3, 2, 2)
    kinds = [cells.Rnn(), cells.Rnn(activations="relu")]
    kinds += [cells.Rnn(activations=cells.Activation("elu", 0.7), clip=c) for c in (0.1, 0.2)]
    modules = [Recurrent(cell, 2, 4, dtype=torch.float64) for cell in kinds]
    for module in modules:
        module.load_state_dict(modules[0].state_dict())
    assert len({module(x)[0].sum().item() for module in modules}) == len(modules)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_works_in_a_process_that_never_made_the_original(clone, monkeypatch):
    module, x = Recurrent(cells.Lstm(), 3, 5, 2, dtype=torch.float64), randn(3, 2, 3)
    expected = results(module, x)
    monkeypatch.setattr(blueprint, "_registered", {})
    twin = clone(module)
    twin.batch_first = True  # a setting that no cached operation has
    assert_agree(twin(x.transpose(0, 1))[0].transpose(0, 1), expected[0], 0)


def test_dropout_is_for_training_and_autocast_narrows_the_outputs():
    module, x = Recurrent(cells.Gru(), 3, 5, 2, dropout=0.5, fpmath="bf16"), torch.randn(3, 2, 3)
    assert not torch.equal(module(x)[0], module(x)[0])
    exact = module.eval()(x)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(module(x)[0], exact.bfloat16())


@pytest.mark.parametrize(
    ("keywords", "error", "name"),
    [
        ({"input": randn(3, 2, 4)}, ValueError, "input"),
        ({"input": torch.ones(3, 2, 3)}, TypeError, "input"),
        ({"input": [[1.0]]}, TypeError, "input"),
        ({"state": randn(1, 3, 5)}, ValueError, "state"),
        ({"state": (randn(1, 2, 5),)}, TypeError, "state"),
        ({"state": randn(1, 2, 5).to("meta")}, ValueError, "state"),
        ({"lengths": [4, 1]}, ValueError, "lengths"),
        ({"lengths": [1.5, 1]}, ValueError, "lengths"),
        ({"lengths": torch.tensor([1])}, ValueError, "lengths"),
        ({"attention": None}, ValueError, "attention"),
        ({"attention": randn(2, 3)}, ValueError, "attention"),
        ({"attention": torch.ones(3, 2)}, TypeError, "attention"),
        ({"attention": np.ones((3, 2))}, TypeError, "attention"),
    ],
)
def test_a_bad_argument_is_named(keywords, error, name):
    module = Recurrent(cells.Gru(attention=True), 3, 5, dtype=torch.float64)
    with pytest.raises(error, match=f"^{name}: expected"):
        module(**{"input": randn(3, 2, 3), "attention": randn(3, 2)} | keywords)

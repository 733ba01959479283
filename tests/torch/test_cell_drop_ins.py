"""rnnprims.torch's LSTMCell, GRUCell and RNNCell behave as torch.nn's do."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import rnnprims.torch
from tests.support.torch_modules import KINDS, assert_agree, results, tensors

EACH_KIND = pytest.mark.parametrize("kind", ["lstm", "gru", "tanh", "relu"])


def pair(kind, dtype=torch.float64, **keywords):
    (name, fixed), modules = KINDS[kind], []
    for library in (rnnprims.torch, nn):
        torch.manual_seed(0)
        modules.append(getattr(library, f"{name}Cell")(4, 19, dtype=dtype, **fixed, **keywords))
    return modules


def state_of(kind, *shape, dtype=torch.float64):
    h, c = (torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(2))
    return (h, c) if kind == "lstm" else h


@EACH_KIND
@pytest.mark.parametrize("bias", [False, True])
def test_outputs_and_gradients_agree_with_torchs(kind, bias):
    ours, theirs = pair(kind, bias=bias)
    assert repr(ours) == repr(theirs) and vars(ours).keys() == vars(theirs).keys()
    for batch in ((), (1,), (7,)):
        x = torch.randn(*batch, 8, dtype=torch.float64, requires_grad=True)[..., ::2]
        for state in (None, state_of(kind, *batch, 19)):
            for used in (None, [-1]):
                expected = results(theirs, x, state, used=used)
                assert_agree(results(ours, x, state, used=used), expected)
            with torch.inference_mode():
                assert_agree(ours(x, state), theirs(x, state))


@pytest.mark.parametrize("names", [["bias_hh"], ["bias_ih", "bias_hh"]])
def test_biases_that_are_added_later_count(names):
    (ours, theirs), x = pair("gru", bias=False), torch.randn(2, 4, dtype=torch.float64)
    for cell in (ours, theirs):
        for name in names:
            setattr(cell, name, nn.Parameter(torch.ones(57, dtype=torch.float64)))
    assert_agree(results(ours, x), results(theirs, x))


@EACH_KIND
def test_a_loop_of_pruned_steps_trains_on_the_kernels(kind):
    def gradients(cell):
        prune.l1_unstructured(cell, "weight_hh", 0.5)
        state = None
        with torch.profiler.profile() as profile:
            for frame in x:
                state = cell(frame, state)
            found = torch.autograd.grad(tensors(state)[0].sum(), cell.parameters())
        return found, any("mm" in event.name for event in profile.events())

    x = torch.randn(4, 2, 4, dtype=torch.float64)
    (found, multiplies), (expected, torch_multiplies) = map(gradients, pair(kind))
    assert_agree(found, expected)
    assert torch_multiplies and not multiplies


@EACH_KIND
def test_bad_input_raises_torchs_own_errors(kind):
    (ours, theirs), x = pair(kind), torch.ones(2, 4, dtype=torch.float64)
    bad_states = [state_of(kind, *shape) for shape in ((1, 19), (2, 18), (19,), (1, 2, 19))]
    calls = [(x[None],), (x[0, 0],), (x[:, :3],), (x.float(),), (x.numpy(),)]
    for arguments in (*calls, *((x, state) for state in bad_states)):
        with pytest.raises(Exception) as expected:
            theirs(*arguments)
        with pytest.raises(expected.type) as found:
            ours(*arguments)
        assert str(found.value) == str(expected.value)


@EACH_KIND
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_types(kind, dtype):
    x = torch.randn(2, 4, dtype=dtype)
    for state in (None, state_of(kind, 2, 19, dtype=torch.float32)):
        with torch.autocast("cpu", torch.bfloat16):
            found, expected = (tensors(cell(x, state)) for cell in pair(kind, torch.float32))
        assert [y.dtype for y in found] == [y.dtype for y in expected]

import numpy as np
import pytest
import torch

import rnnprims as rp
from rnnprims import reference
from rnnprims.cells import Gru, Lstm, Rnn
from tests.support import gold
from tests.support.gold import assert_close

TORCH_MODULES = {
    "rnn": (torch.nn.RNN, {}, Rnn()),
    "gru": (torch.nn.GRU, {}, Gru()),
    "lstm": (torch.nn.LSTM, {}, Lstm()),
    "projected": (torch.nn.LSTM, {"proj_size": 2}, Lstm(proj_size=2)),
    "unbiased": (torch.nn.GRU, {"bias": False}, Gru()),
}


@pytest.fixture(params=TORCH_MODULES)
def module_and_desc(request):
    kind, options, cell = TORCH_MODULES[request.param]
    torch.manual_seed(0)
    module = kind(5, 3, 2, bidirectional=True, dtype=torch.float64, **options)
    desc = rp.RnnDesc(cell, 5, 3, 2, direction="bi_concat", bias=module.bias, dtype="float64")
    return module, desc


def joined(tensors):
    return torch.nn.utils.parameters_to_vector(tensors).detach().numpy()


@pytest.mark.parametrize("case", gold.miopen(), ids=str)
def test_miopen_weights_and_gradients(case):
    desc, w, dw = (
        case.desc(dtype="float64"),
        case.source["inputs"]["w"],
        case.source["outputs"]["dw"],
    )
    weights = rp.from_flat(desc, w, "miopen")
    case.check_forward(*reference.forward(desc, weights, case.x, case.state, case.lengths))
    assert_close(rp.from_flat(desc, rp.to_flat(desc, weights, "miopen"), "miopen"), weights, 0)
    gradients = case.gradients.weights
    assert_close(rp.to_flat(desc, gradients, "miopen", gradient=True), np.array(dw), 1e-14)
    assert_close(rp.from_flat(desc, dw, "miopen", gradient=True), gradients, 1e-14)


def test_miopens_gru_has_the_update_gate_first_and_a_fourth_bias():
    (unit,) = rp.from_flat(rp.RnnDesc(Gru(), 1, 1), np.arange(12), "miopen")
    found = {name: array.ravel().tolist() for name, array in unit.items()}
    assert found == {"layer": [0, 1, 2], "iter": [3, 4, 5], "bias": [6 + 9, 7 + 10, 8, 11]}


def test_torch_parameters_go_in_and_come_back(module_and_desc):
    module, desc = module_and_desc
    x = torch.randn(4, 2, 5, dtype=torch.float64)
    expected = module(x)[0].detach().numpy()
    weights = rp.from_flat(desc, joined(module.parameters()), "torch")
    assert_close(reference.forward(desc, weights, x.numpy())[0], expected, 1e-14)
    exported = torch.from_numpy(rp.to_flat(desc, weights, "torch"))
    torch.nn.utils.vector_to_parameters(exported, module.parameters())
    assert_close(module(x)[0].detach().numpy(), expected, 1e-14)


def test_torch_gradients_are_the_slopes_of_the_plain_weights(module_and_desc):
    module, desc = module_and_desc
    x = torch.randn(4, 2, 5, dtype=torch.float64)
    module(x)[0].sum().backward()
    flat, flat_gradient = joined(module.parameters()), joined(p.grad for p in module.parameters())
    gradients = rp.from_flat(desc, flat_gradient, "torch", gradient=True)
    assert_close(rp.to_flat(desc, gradients, "torch", gradient=True), flat_gradient, 1e-14)

    change = np.random.default_rng(0).normal(size=flat.shape) * 1e-6
    high, low = (rp.from_flat(desc, flat + sign * change, "torch") for sign in (1, -1))
    rise = (
        reference.forward(desc, high, x.numpy())[0] - reference.forward(desc, low, x.numpy())[0]
    ).sum()
    predicted = sum(
        np.vdot(gradient[name], above[name] - below[name])
        for gradient, above, below in zip(gradients, high, low, strict=True)
        for name in gradient
    )
    assert predicted == pytest.approx(rise, rel=1e-7)


def test_imported_weights_do_not_share_the_buffer():
    buffer = np.ones(4, np.float32)
    (unit,) = rp.from_flat(rp.RnnDesc(Rnn(), 1, 1), buffer, "torch")
    assert not any(np.shares_memory(array, buffer) for array in unit.values())
    assert buffer.tolist() == [1] * 4


def test_a_strided_buffer_is_read_as_a_dense_one():
    desc, buffer = rp.RnnDesc(Gru(), 2, 3), np.arange(126, dtype=np.float32)[::-2]
    found, expected = (rp.from_flat(desc, each, "torch") for each in (buffer, buffer.copy()))
    assert_close(found, expected, 0)
    assert found[0]["layer"][1, 0, 2] == buffer[(3 + 2) * 2 + 1]  # update is torch's second gate


class WithHeads(Rnn):
    def equations(self, step):
        return step.sums(step.h, heads=3)[0]


class WithGain(Rnn):
    def equations(self, step):
        return step.sums(step.h)[0] * step.vectors("gain", 1)[0]


class InputOnly(Rnn):
    def equations(self, step):
        return step.inputs()[0]


def test_heads_are_kept_as_blocks_one_below_the_other():
    desc = rp.RnnDesc(WithHeads(), 6, 6, skip_input=True, bias=False)
    blocks, h = np.random.default_rng(0).normal(size=(3, 2, 2)), np.arange(6.0)
    weights = rp.from_flat(desc, blocks.ravel(), "torch")
    net = rp.Network(WithHeads(), 6, 6, skip_input=True, bias=False, weights=weights)
    expected = torch.block_diag(*torch.tensor(blocks)).numpy() @ h
    assert_close(net(np.zeros((1, 6)), h[None])[0][0], expected, 1e-6)
    assert_close(rp.to_flat(desc, weights, "torch"), blocks.ravel(), 1e-6)


@pytest.mark.parametrize(
    ("cell", "buffer", "layout", "error", "message"),
    [
        (Rnn(), np.ones(5), "torch", ValueError, r"buffer: expected shape \(4,\), found \(5,\)"),
        (Rnn(), np.ones((2, 2)), "torch", ValueError, "buffer: expected shape"),
        (Rnn(), np.ones(4, complex), "torch", TypeError, "buffer: expected real"),
        (Rnn(), np.ones(4), "cudnn", ValueError, "layout: expected one of miopen, torch"),
        (WithGain(), [], "torch", ValueError, "desc: expected no gain"),
        (InputOnly(), [], "miopen", ValueError, "desc: expected recurrent weights for all"),
        (rp.cells.SLstm(), [], "torch", TypeError, "cell: expected Rnn, Lstm or Gru"),
        (Lstm(peephole=True), [], "torch", ValueError, "desc: expected no peephole"),
        (Lstm(proj_size=1), [], "miopen", ValueError, "desc: expected no projection"),
        (Gru(linear_before_reset=False), [], "miopen", ValueError, "desc: expected a linear-"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(cell, buffer, layout, error, message):
    with pytest.raises(error, match=message):
        rp.from_flat(rp.RnnDesc(cell, 1, 1), buffer, layout)


def test_weights_that_would_broadcast_are_refused():
    weights = [{"layer": np.ones((1, 1, 1)), "iter": np.ones((2, 1, 2))}]
    with pytest.raises(ValueError, match=r"weights.*layer.*expected.*\(2, 1, 2\)"):
        rp.to_flat(rp.RnnDesc(Rnn(), 2, 2, bias=False), weights, "torch")

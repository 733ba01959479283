"""`flip_output` and `merge_output`, against the same steps in PyTorch on torch.nn's y."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import rnnprims as rp
from tests.support.gold import assert_close

LENGTHS = [5, 3, 2]
MERGES = {None: lambda a, b: torch.cat([a, b], -1), "mean": lambda a, b: (a + b) / 2}
MERGES["product"] = torch.mul


@pytest.fixture
def module():
    torch.manual_seed(0)
    return torch.nn.GRU(4, 6, 2, bidirectional=True)


def network(module, **options):
    weights = rp.from_torch(module).weights
    return rp.GRU(4, 6, 2, direction="bi_concat", weights=weights, **options)


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("flip", [False, True, "all_steps"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_y_and_its_gradient(module, merge, flip, batch_first):
    x = torch.randn(5, 3, 4, requires_grad=True)
    y, _ = rnn.pad_packed_sequence(module(rnn.pack_padded_sequence(x, LENGTHS))[0])
    y = MERGES[merge](*y.chunk(2, -1))
    if flip is True:
        y = rnn.pad_sequence([y[:length, row].flip(0) for row, length in enumerate(LENGTHS)])
    elif flip:
        y = y.flip(0)
    y.backward(dy := torch.randn(y.shape))
    x, dx, y, dy = (t.detach().numpy().swapaxes(0, batch_first) for t in (x, x.grad, y, dy))

    net = network(module, flip_output=flip, merge_output=merge, batch_first=batch_first)
    (trained, _), pullback = net.vjp(x, lengths=LENGTHS)
    out = np.empty(y.shape, np.float32)
    assert net(x, lengths=LENGTHS, out=out)[0] is out
    assert_close((out, trained, pullback(dy).x), (y, y, dx), 2e-6)


def test_a_packed_y_has_no_padding_to_flip(module):
    packed = rnn.pack_padded_sequence(torch.randn(5, 3, 4), LENGTHS)
    y, _ = rnn.pad_packed_sequence(module(packed)[0])
    rows = [torch.mul(*y[:length, row].flip(0).chunk(2, -1)) for row, length in enumerate(LENGTHS)]
    net = network(module, flip_output="all_steps", merge_output="product")
    found, _ = net(packed.data.numpy(), batch_sizes=packed.batch_sizes.numpy())
    assert_close(found, rnn.pack_sequence(rows).data.detach().numpy(), 2e-6)


def test_copies_keep_both_options(module):
    net = network(module, flip_output="all_steps", merge_output="mean")
    for other in (net.astype("float64"), net.quantize(), pickle.loads(pickle.dumps(net))):
        assert (other.flip_output, other.merge_output) == ("all_steps", "mean")
    assert net(np.ones((0, 3, 4)))[0].shape == (0, 3, 6)
    assert net(np.ones((5, 4)))[0].shape == (5, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip_output": "all"}, "flip_output: expected True, False or 'all_steps'"),
        ({"merge_output": "max", "direction": "bi_concat"}, "merge_output: expected one of"),
        ({"merge_output": "mean", "direction": "bi_sum"}, "merge_output: expected the direction"),
    ],
)
def test_wrong_options_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rp.GRU(4, 6, **options)


def test_out_may_be_a_mapped_file(tmp_path):
    net, x = rp.LSTM(3, 5, seed=0), np.ones((4, 2, 3), np.float32)
    expected, _ = net(x)
    for name, run in {
        "call": lambda x, out: net(x, out=out)[0],
        "step": net.stream(2).step,
    }.items():
        out = np.memmap(tmp_path / name, np.float32, "w+", shape=expected.shape)
        assert run(x, out) is out
        np.testing.assert_array_equal(out, expected)

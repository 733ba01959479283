"""An initial state that a model stores is kept, refused or warned of, and never just dropped."""

import io

import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional
from torch.nn.utils import rnn

import rnnprims as rp
from tests.support.gold import assert_close
from tests.support.onnx_models import make_model, make_node, random_tensors, split

# The exporter warns of much. The importer must not, unless a test expects it.
pytestmark = pytest.mark.filterwarnings("ignore", "error:initial_h")

FREE = {"x": {0: "T", 1: "N"}}


class Stack(torch.nn.Module):
    """Two layers. `begin(h, x)` makes their initial state of a learned (4, 1, 5) and the input."""

    def __init__(self, begin, prepare=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.gru = torch.nn.GRU(8, 5, 2, bidirectional=True)
        self.start = torch.nn.Parameter(torch.randn(4, 1, 5))
        self.begin, self.prepare = begin, prepare

    def forward(self, x):
        return self.gru(self.prepare(x), self.begin(self.start, x))[0]


def export(module, *inputs, axes=FREE, opset=17):
    file, options = io.BytesIO(), {"dynamic_axes": axes, "opset_version": opset}
    torch.onnx.export(
        module, inputs, file, dynamo=False, do_constant_folding=False, input_names=["x"], **options
    )
    return file.getvalue()


def check(module, model, x):
    y = module.prepare(x).numpy()
    for layer in range(2):
        y, _ = rp.from_onnx(model, layer)(y)
    assert_close(y, module(x).detach().numpy(), 1e-6)


SPREADS = {
    "none": lambda h, x: None,
    "expand": lambda h, x: h.expand(-1, x.size(1), -1),
    "repeat": lambda h, x: h.repeat(1, x.size(1), 1),
    "repeat_and_view": lambda h, x: h[:, 0].repeat(1, x.size(1)).view(4, -1, 5),
    "full": lambda h, x: x.new_full((4, x.size(1), 5), 0.5),
    "add_zeros": lambda h, x: h + torch.zeros_like(x[:4, :, :1]),
    "tanh": lambda h, x: h.repeat(1, x.size(1), 1).tanh(),
    "linear": lambda h, x: h.repeat(1, x.size(1), 1) @ torch.arange(25.0).view(5, 5).sin(),
    "leaky_relu": lambda h, x: functional.leaky_relu(h.repeat(1, x.size(1), 1)),
    "softmax": lambda h, x: h.repeat(1, x.size(1), 1).softmax(2),
    "layer_norm": lambda h, x: functional.layer_norm(h.repeat(1, x.size(1), 1), [5]),
    "normalize": lambda h, x: functional.normalize(h.repeat(1, x.size(1), 1), dim=2),
    "cut": lambda h, x: h.repeat(1, 64, 1)[:, : x.size(1)],
    "numel": lambda h, x: h.repeat(1, x[0].numel() // 8, 1),
}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("begin", SPREADS.values(), ids=SPREADS)
def test_a_state_that_is_spread_over_a_free_batch(begin, opset):
    module, x = Stack(begin), torch.randn(4, 7, 8)
    check(module, export(module, x[:, :2], opset=opset), x)


@pytest.mark.parametrize("name", ["none", "expand", "repeat"])
def test_the_oldest_export_with_a_free_batch(name):
    module, x = Stack(SPREADS[name]), torch.randn(4, 7, 8)
    check(module, export(module, x[:, :2], opset=9), x)


@pytest.mark.parametrize("axes", [None, FREE])
def test_a_batch_that_is_a_quotient_of_a_size(axes):
    module = Stack(lambda h, x: h.expand(4, x.size(1) // 4, 5), lambda x: x[:, ::4])
    x = torch.randn(3, 12, 8)
    check(module, export(module, x, axes=axes), x)


@pytest.mark.parametrize("axes", [None, {"x": [0, 1, 2, 3]}])
@pytest.mark.parametrize(
    "begin", [lambda h, x: x.new_zeros(4, x.size(3), 5), lambda h, x: h.repeat(1, x.size(3), 1)]
)
def test_a_batch_on_the_last_of_four_axes(begin, axes):
    module, x = Stack(begin, lambda x: x[0].transpose(1, 2)), torch.randn(1, 6, 8, 3)
    check(module, export(module, x, axes=axes), x)


def test_values_may_come_from_a_size_that_the_model_declares():
    module = Stack(lambda h, x: h.repeat(1, x.size(1), 1) / x.relu().size(0))
    x = torch.randn(3, 7, 8)
    check(module, export(module, x[:, :2], axes={"x": {1: "N"}}), x)


@pytest.mark.parametrize(
    "begin",
    [
        lambda h, x: h.repeat(1, x.size(1), 1) * (x.size(0) // 4),
        lambda h, x: h.repeat(1, x.size(1), 1) * (x.size(0) > 2),
        lambda h, x: h.repeat(1, x.size(1), 1).tril(),
        lambda h, x: h.repeat(1, x.size(1), 1).cumsum(1),
        lambda h, x: h.repeat(1, x.size(1), 1).softmax(1),
        lambda h, x: functional.normalize(h.repeat(1, x.size(1), 1), dim=1),
        lambda h, x: x.new_ones(x.size(1), x.size(1)) @ h.repeat(1, x.size(1), 1),
        lambda h, x: torch.cat([h, h, -h, h], 1)[:, : x.size(1)],
        lambda h, x: torch.cat([h, -h], 1).repeat(1, x.size(1) // 2, 1),
    ],
)
def test_a_state_that_varies_with_a_free_size_is_refused(begin):
    with pytest.raises(ValueError, match="initial_h: expected the same state for any input"):
        rp.from_onnx(export(Stack(begin), torch.randn(4, 2, 8)), 0)


def test_a_state_that_is_computed_from_the_input_is_the_calls():
    model = export(Stack(lambda h, x: (h + x[:4, :, :5]).tanh()), torch.randn(4, 2, 8))
    assert rp.from_onnx(model, 0).initial_state is None


@pytest.mark.parametrize(
    "begin",
    [
        lambda h, x: torch.cat([h, -h], 1).index_select(1, (x[0, :, 0] > 0).long()),
        lambda h, x: torch.where(x[:1, :, :1] > 0, h, -h),
    ],
)
def test_stored_states_that_the_input_chooses_among_give_a_warning(begin):
    model = export(Stack(begin), torch.randn(4, 2, 8))
    with pytest.warns(UserWarning, match="initial_h: .* starts from zeros") as caught:
        assert rp.from_onnx(model, 0).initial_state is None
    assert caught[0].filename == __file__


def test_a_learned_state_survives_the_sorting_of_a_packed_batch():
    class Packed(Stack):
        def forward(self, x, lengths):
            packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            return rnn.pad_packed_sequence(self.gru(packed, self.begin(self.start, x))[0])[0]

    module = Packed(SPREADS["expand"])
    model = export(module, torch.randn(4, 3, 8), torch.tensor([2, 4, 1]))
    assert (rp.from_onnx(model, 1).initial_state == module.start[2:].detach().numpy()).all()


@pytest.mark.parametrize("layout", [0, 1])
def test_a_batch_size_from_an_input_whose_rank_is_not_declared(layout):
    tensors = random_tensors("GRU", np.random.default_rng(0), batch=1, directions=2)
    fed, stored = split(tensors)
    start = tensors["initial_h"]
    stored |= {"start": start.swapaxes(0, layout), "one": [1], "first": [0]}
    sizes = ["batch", "one", "one"] if layout else ["one", "batch", "one"]
    nodes = [
        helper.make_node("Concat", sizes, ["repeats"], axis=0),
        helper.make_node("Tile", ["start", "repeats"], ["initial_h"]),
        make_node("GRU", ["X", "W", "R", "initial_h"], direction="bidirectional", layout=layout),
    ]
    for source in (
        [helper.make_node("Shape", ["X"], ["batch"], start=1 - layout, end=2 - layout)],
        [
            helper.make_node("Size", ["X"], ["size"]),
            helper.make_node("Unsqueeze", ["size", "first"], ["batch"]),
        ],
    ):
        model = make_model(source + nodes, {"X": fed["X"]}, stored, opset=15)
        assert (rp.from_onnx(model).initial_state == start).all()

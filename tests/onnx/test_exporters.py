"""Seeded exports from PyTorch, and what ONNX Runtime's tools make of them, agree with it."""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import rnnprims as rp
from rnnprims.hosts.onnx_runtime.library import is_supported
from rnnprims.onnx import InferenceSession, recurrent_nodes
from rnnprims.torch import swap_modules
from tests.support.onnx_models import needs_session, run_in_onnx_runtime, session_options

pytestmark = pytest.mark.filterwarnings("ignore", "error:initial_")

WIDTH, HIDDEN = 4, 6


class Model(nn.Module):
    """Its inputs are x and any given states. Its outputs are y and the final states."""

    def __init__(self, rnn, state):
        super().__init__()
        self.rnn, self.state = rnn, state
        cells, parts = rnn.num_layers * (1 + rnn.bidirectional), 1 + (rnn.mode == "LSTM")
        self.start = nn.Parameter(torch.rand(parts, cells, 1, HIDDEN) * 2 - 1)

    def forward(self, x, *states):
        if self.state == "learned":
            batch = x.size(0 if self.rnn.batch_first else 1)
            states = tuple(h.expand(-1, batch, -1).contiguous() for h in self.start.unbind())
        y, final = self.rnn(x, states[0] if len(states) == 1 else states or None)
        return (y, *final) if isinstance(final, tuple) else (y, final)

    def random_inputs(self, steps, batch):
        x = torch.rand(*((batch, steps) if self.rnn.batch_first else (steps, batch)), WIDTH)
        given = self.start if self.state == "given" else []
        tensors = [x, *(torch.rand(len(h), batch, HIDDEN) for h in given)]
        return {name: tensor * 2 - 1 for name, tensor in zip("xhc", tensors, strict=False)}


def export(module, inputs, dynamo, dynamic):
    arguments, names = tuple(inputs.values()), list(inputs)
    if not dynamo:
        axes = {name: [0, 1] if name == "x" else [1] for name in names if dynamic}
        file = io.BytesIO()
        torch.onnx.export(
            module, arguments, file, dynamo=False, input_names=names, dynamic_axes=axes
        )
        return onnx.load_from_string(file.getvalue())
    pytest.importorskip("onnxscript")
    shapes, batch = torch.export.ShapesCollection(), torch.export.Dim("N")
    for name, tensor in inputs.items():
        shapes[tensor] = {0 if name == "x" and module.rnn.batch_first else 1: batch}
    options = {"input_names": names, "dynamic_shapes": shapes.dynamic_shapes(module, arguments)}
    options = options if dynamic else {"input_names": names}
    return torch.onnx.export(module, arguments, dynamo=True, verbose=False, **options).model_proto


def unchanged(model, path, feeds):
    onnx.save(model, path)


def optimised(model, path, feeds):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)


def quantized_dynamically(model, path, feeds):
    # Without reduce_range, ONNX Runtime's sums saturate on CPUs that lack VNNI.
    quantization.quantize_dynamic(model, path, reduce_range=True)


def quantized_statically(model, path, feeds):
    batches = iter([feeds])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(model, path, reader, op_types_to_quantize=["LSTM", "GRU", "RNN"])


def halved(model, path, feeds):
    onnx.save(convert_float_to_float16(model, keep_io_types=True), path)


# Each tool, and how far rounding may move a result. The results lie within about -1 to 1.
TOOLS = {
    unchanged: 2e-6,
    optimised: 2e-6,
    halved: 2e-3,
    quantized_dynamically: 0.02,
    quantized_statically: 0.02,
}


def run_layers(path, feeds, batch_first):
    """Chains a network for each node, and returns what the model returns."""
    y, *given = feeds.values()
    y, finals, count = y.swapaxes(0, batch_first), [], len(recurrent_nodes(path))
    for layer in range(count):
        state = tuple(np.split(part, count)[layer] for part in given)
        y, final = rp.from_onnx(path, layer)(y, state[0] if len(state) == 1 else state or None)
        finals.append(final if isinstance(final, tuple) else (final,))
    return [y.swapaxes(0, batch_first), *map(np.concatenate, zip(*finals, strict=True))]


# dynamo, kind, dynamic, state. The dynamo exporter takes seconds.
STATES = ("zero", "learned", "given")
CASES = [
    *itertools.product([False], ["LSTM", "GRU", "RNN"], [False, True], STATES),
    *itertools.product([True], ["LSTM", "GRU", "RNN"], [False, True], STATES),
]


@pytest.mark.parametrize(("dynamo", "kind", "dynamic", "state"), CASES)
@pytest.mark.slow(one_in=2)
def test_an_export_and_its_conversions(dynamo, kind, dynamic, state, tmp_path):
    seed = CASES.index((dynamo, kind, dynamic, state))
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    options = {name: bool(rng.integers(2)) for name in ("bidirectional", "batch_first")}
    rnn = getattr(nn, kind)(WIDTH, HIDDEN, int(rng.integers(1, 4)), **options)
    module = Model(rnn, state).eval()
    if dynamo and kind == "RNN":  # which it unrolls, unless it is our drop-in
        swap_modules(module)
    batch = int(rng.choice([2, 3, 5] if dynamo and dynamic else [1, 2, 3, 5]))  # 1 would be fixed
    inputs = module.random_inputs(3, batch)
    data = export(module, inputs, dynamo, dynamic).SerializeToString()
    if dynamic:
        inputs = module.random_inputs(3 if dynamo else 5, batch + 2)
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}

    for tool, tolerance in TOOLS.items():
        tool(onnx.load_from_string(data), path := tmp_path / f"{tool.__name__}.onnx", feeds)
        expected = run_in_onnx_runtime(path.read_bytes(), feeds)
        results = [run_layers(path, feeds, rnn.batch_first)]
        if is_supported():
            session = InferenceSession(path, session_options())
            assert [place.reason for place in session.placements] == [None] * rnn.num_layers
            results.append(session.run(None, feeds))
        for found in results:
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, 0, tolerance, True, path.stem, strict=True)


def test_a_static_export_of_a_batch_of_three_serves_any_batch():
    torch.manual_seed(0)
    module, file, x = nn.LSTM(4, 6), io.BytesIO(), torch.randn(5, 7, 4)
    torch.onnx.export(module, x[:, :3], file, dynamo=False)
    y, _ = rp.from_onnx(file.getvalue())(x.numpy())
    np.testing.assert_allclose(y, module(x)[0].detach(), 0, 1e-6)


@needs_session
def test_a_layer_that_the_exporter_unrolled_runs_in_a_session():
    module = Model(nn.RNN(WIDTH, HIDDEN), "zero").eval()
    model = export(module, inputs := module.random_inputs(2, 1), dynamo=True, dynamic=False)
    session = InferenceSession(model)
    assert session.placements == ()
    y, _ = session.run(None, {"x": inputs["x"].numpy()})
    np.testing.assert_allclose(y, module(inputs["x"])[0].detach(), 0, 1e-6)


def test_a_layer_that_the_exporter_unrolled_is_refused_with_the_way_out():
    module = Model(nn.RNN(WIDTH, HIDDEN), "zero").eval()
    model = export(module, module.random_inputs(2, 1), dynamo=True, dynamic=False)
    with pytest.raises(ValueError, match=r"found none .*dynamo=False"):
        rp.from_onnx(model)

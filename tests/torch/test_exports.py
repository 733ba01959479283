"""Exports, scripts and traces hold PyTorch's own operators, and other tools see those too."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import rnnprims as rp
from rnnprims.torch import GRU, LSTM, LSTMCell, Recurrent, swap_modules
from tests.support.torch_modules import KINDS, assert_agree, pair, random_state, results, tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
X = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """All six classes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = nn.LSTM(4, 2, bidirectional=True), nn.GRU(4, 4, batch_first=True)
        self.rnn, self.rnn_cell = nn.RNN(4, 4), nn.RNNCell(4, 4, nonlinearity="relu")
        self.lstm_cell, self.gru_cell = nn.LSTMCell(4, 4), nn.GRUCell(4, 4)

    def forward(self, x):
        y, _ = self.rnn(self.gru(self.lstm(x)[0])[0])
        h, c = self.lstm_cell(y[-1])
        return y, self.gru_cell(h, c), self.rnn_cell(h, c)


def reloaded(library, saved):
    file = io.BytesIO()
    library.save(saved, file)
    return library.load(io.BytesIO(file.getvalue()))


def exported(model, **keywords):
    with torch.no_grad():  # which must not keep the program from training
        program = reloaded(torch.export, torch.export.export(model, (X,), **keywords))
    return program.module(), program.graph


def scripted(script):
    module = reloaded(torch.jit, script)
    return module, module.inlined_graph


def fx_traced(model, **keywords):
    module = make_fx(model, **keywords)(X)
    return module, module.graph


RECORDERS = {
    "export": exported,
    "strict export": lambda model: exported(model, strict=True),
    "script": lambda model: scripted(torch.jit.script(model)),
    "trace": lambda model: scripted(torch.jit.trace(model, X)),
    "make_fx": lambda model: fx_traced(model, pre_dispatch=True),
}


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recording_has_torchs_operators_and_leaves_the_model_swapped(recorder):
    model, x = swap_modules(Model()), -X
    module, graph = RECORDERS[recorder](model)
    assert "rnnprims::" not in str(graph) and "ops.rnnprims" not in str(graph)
    assert "PythonOp" not in str(graph) and "lstm" in str(graph)
    assert_agree(results(module, x.requires_grad_())[:4], results(Model(), x)[:4], 1e-6)
    assert (type(model.lstm), type(model.lstm_cell)) == (LSTM, LSTMCell)


def run_onnx(model, dynamo, path):
    torch.onnx.export(model.eval(), (X,), path, input_names=["x"], dynamo=dynamo)
    outputs = onnxruntime.InferenceSession(path).run(None, {"x": -X.numpy()})
    return list(map(torch.from_numpy, outputs)), [n.op_type for n in onnx.load(path).graph.node]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_file_has_the_recurrent_nodes_of_onnx(dynamo, tmp_path):
    outputs, nodes = run_onnx(swap_modules(Model(), frozen=dynamo), dynamo, tmp_path / "m.onnx")
    assert_agree(outputs, Model()(-X), 1e-6)
    assert {"LSTM", "GRU", "RNN"} <= set(nodes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("batched", [False, True])
def test_the_newer_onnx_exporter_takes_every_option_of_an_rnn(batched):
    options = {"bias": batched, "bidirectional": batched, "batch_first": True}
    ours, theirs = pair("relu" if batched else "tanh", dtype=torch.float32, **options)
    x = X if batched else X[0]
    state = random_state(ours, *x.shape[:-2]).detach()
    shapes = {x.dim() - 2: "steps"}, None
    program = torch.onnx.export(ours.eval(), (x, state), dynamic_shapes=shapes)
    assert [node.op_type for node in program.model.graph].count("RNN") == 2
    x = torch.cat([x, -x, x], -2)
    assert_agree(program(x, state), theirs(x, state), 1e-6)


class Forms(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, lengths):
        y, state = self.inner(x)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        rows, final = self.inner(packed, state)
        row, last = self.inner(x[0])
        return (
            y,
            pad_packed_sequence(rows)[0],
            final,
            self.inner(packed)[1],
            self.inner(row[:, :4], last),
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_script_takes_every_form_of_call(kind):
    ours, theirs = map(Forms, pair(kind, batch_first=True, bidirectional=True))
    arguments = X.double(), torch.tensor([1, 2, 2])
    assert_agree(results(torch.jit.script(ours), *arguments), results(theirs, *arguments))


class OwnForward(nn.GRU):
    def forward(self, x):
        return x @ self.weight_ih_l0.t()


def test_a_subclasss_own_forward_is_what_is_scripted():
    module = swap_modules(OwnForward(4, 5))
    assert_agree(torch.jit.script(nn.Sequential(module))(X), module(X), 0)


def test_symbolic_tracing_gives_torchs_graph():
    ours, theirs = (torch.fx.symbolic_trace(model) for model in (swap_modules(Model()), Model()))
    assert ours.code == theirs.code
    assert_agree(results(ours, X), results(theirs, X), 1e-5)


@pytest.mark.parametrize("make", [lambda: GRU(4, 5), lambda: Recurrent(rp.cells.Gru(), 4, 5)])
def test_symbolic_tracing_runs_a_hook_once(make):
    model = nn.Sequential(make())
    model[0].register_forward_hook(lambda _, __, output: 2 * output[0])
    assert_agree(torch.fx.symbolic_trace(model)(X), model(X), 0)
    with pytest.raises(TypeError, match=r"root: .* only within another module"):
        torch.fx.symbolic_trace(model[0])


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_may_leave_the_number_of_steps_open(strict):
    ours, theirs = pair("lstm", num_layers=1, dtype=torch.float32, bidirectional=True)
    module, graph = exported(ours, strict=strict, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    x = torch.randn(7, 2, 4)
    assert "rnnprims" not in str(graph)
    assert_agree(module(x), theirs(x), 1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_cell_is_recorded_as_plain_operations(tmp_path):
    model = Recurrent(rp.cells.Lstm(peephole=True), 4, 5, direction="bi_sum")
    for recorder in ("export", "strict export", "trace"):
        module, graph = RECORDERS[recorder](model)
        assert "sigmoid" in str(graph)
        assert_agree(results(module, -X), results(model, -X), 1e-5)
    assert_agree(run_onnx(model, False, tmp_path / "m.onnx")[0], model(-X), 1e-6)
    with pytest.raises(TypeError, match=r"cannot compile a Recurrent; use torch\.jit\.trace"):
        torch.jit.script(model)


def test_fake_and_meta_tensors_train_to_the_right_shapes():
    def shapes():
        model = swap_modules(nn.ModuleList([Model(), Recurrent(rp.cells.Gru(), 4, 5)]))
        return [t.shape for module in model for t in results(module, torch.ones(3, 2, 4))]

    expected = shapes()
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            assert shapes() == expected


def test_the_flop_counter_counts_what_it_does_for_torch():
    counts = []
    for module in pair("gru"):
        with FlopCounterMode(display=False) as counter:
            tensors(module(X.double(), random_state(module, 2)))[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Ragged(nn.Module):
    def __init__(self, cell, direction, resets):
        super().__init__()
        self.resets = resets
        self.inner = Recurrent(cell, 4, 4, 2, direction=direction)

    def forward(self, x, lengths):
        return self.inner(x, lengths=lengths, resets=x[..., 0] > 1 if self.resets else None)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        (rp.cells.Gru(), "bi_concat", False),
        (rp.cells.LayerNormLstm(), "l2r", True),
        (rp.cells.SLstm(heads=2), "r2l", True),
    ],
)
def test_a_trace_of_any_cell_and_its_onnx_file_take_other_sizes(options, tmp_path):
    model, example = Ragged(*options).eval(), (X, torch.tensor([3, 1]))
    axes = {"x": {0: "T", 1: "N"}, "lengths": {0: "N"}}
    torch.onnx.export(
        model, example, tmp_path / "m.onnx", input_names=list(axes), dynamic_axes=axes, dynamo=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    trace = reloaded(torch.jit, torch.jit.trace(model, example))
    for steps, lengths in (7, torch.tensor([2, 7, 0])), (1, torch.tensor([1])):
        x = torch.randn(steps, len(lengths), 4)
        found = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
        expected = model(x, lengths)
        assert_agree([[*map(torch.from_numpy, found)], trace(x, lengths)], [expected] * 2, 1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_profiler_has_an_entry_for_each_call(frozen):
    model = swap_modules(Model(), frozen=frozen)
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(X)
    assert [event.name for event in profile.events()].count("rnnprims::forward") == 6

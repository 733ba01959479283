"""ONNX Runtime's DynamicQuantizeLSTM."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

import rnnprims as rp
from rnnprims.onnx import Backend, recurrent_nodes
from tests.support import onnx_models
from tests.support.problems import assert_close, assert_same_bits, leaves

SCALES = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")


def lstm_model(tensors, **attributes):
    """The model of one node, and its feeds. Given scales, the node is a quantized one."""
    fed, stored = onnx_models.split(tensors)
    direction = "bidirectional" if len(tensors["W"]) == 2 else "forward"
    node = onnx_models.make_node("LSTM", tensors, hidden_size=20, direction=direction, **attributes)
    model = onnx_models.make_model([node], fed, stored)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if "W_scale" in tensors:
        (node,) = model.graph.node
        node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
        node.input.extend(name if name in tensors else "" for name in SCALES)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, fed


def float_tensors(directions):
    tensors = onnx_models.random_tensors("LSTM", np.random.default_rng(0), 6, 3, 9, 20, directions)
    return tensors | {"sequence_lens": np.int32([6, 1, 4])}


def dequantized(codes, scale, zero):
    """As a float node has it."""
    scale, zero = (part.reshape(len(codes), 1, -1) for part in (scale, zero))
    return ((np.float32(codes) - zero) * scale).swapaxes(1, 2)


def float_twin(tensors):
    real = {n: dequantized(*(tensors[n + s] for s in ("", "_scale", "_zero_point"))) for n in "WR"}
    plain = {name: value for name, value in tensors.items() if name not in SCALES}
    return rp.from_onnx(lstm_model(plain | real)[0])


def run(net, fed):
    return net(fed["X"], (fed["initial_h"], fed["initial_c"]), fed["sequence_lens"])


def assert_agrees_with_onnx_runtime(net, model, fed):
    """Each rounds x and h to 8 bits in its own way."""
    expected = onnx_models.in_our_terms(onnx_models.run_in_onnx_runtime(model, fed))
    for ours, theirs in zip(leaves(run(net, fed)), leaves(expected), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.015 * np.linalg.norm(theirs)


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("directions", [1, 2])
def test_the_output_of_quantize_dynamic_keeps_its_codes(
    directions, per_channel, reduce_range, tmp_path
):
    tensors, path = float_tensors(directions), tmp_path / "int8.onnx"
    original, fed = lstm_model(tensors)
    exact = run(rp.from_onnx(original), fed)
    quantize_dynamic(original, path, per_channel=per_channel, reduce_range=reduce_range)
    assert [node.operator for node in recurrent_nodes(path)] == ["DynamicQuantizeLSTM"]

    net, model = rp.from_onnx(path), onnx.load(path)
    assert net.desc.weights_dtype == ("int8",)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    inputs = dict(zip(onnx_models.INPUTS + SCALES, model.graph.node[0].input, strict=True))
    theirs = {name: stored[inputs[name]] for name in ("W", "R", *SCALES)}
    assert_same_bits(net.weights, float_twin(tensors | theirs).weights)
    assert_close(run(net, fed), exact, 0.02)
    if reduce_range:  # without it, ONNX Runtime's sums saturate on CPUs that lack VNNI
        assert_agrees_with_onnx_runtime(net, model, fed)
    net.save(tmp_path / "net.npz")
    assert_same_bits(run(rp.load(tmp_path / "net.npz"), fed), run(net, fed))


def unsigned_tensors(zero):
    """Codes from 0 to 255, but in every other column only those that fit int8 once centred."""
    tensors, rng = float_tensors(2), np.random.default_rng(1)
    for name in "WR":
        codes = rng.integers(0, 256, tensors[name].swapaxes(1, 2).shape, np.uint8)
        codes[:, :2] = [[0], [255]]
        codes[..., ::2] = codes[..., ::2].clip(max(zero - 128, 0), min(zero + 127, 255))
        tensors[name], tensors[f"{name}_zero_point"] = codes, np.full((2, 80), zero, np.uint8)
        tensors[f"{name}_scale"] = rng.uniform(1e-3, 2e-3, (2, 80)).astype(np.float32)
    return tensors


@pytest.mark.parametrize("zero", [128, 100, 200])
def test_only_columns_that_do_not_fit_int8_are_rounded_anew(zero):
    tensors = unsigned_tensors(zero)
    model, fed = lstm_model(tensors)
    net = rp.from_onnx(model)
    for ours, exact in zip(net.weights, float_twin(tensors).weights, strict=True):
        for key in ("layer", "iter"):
            errors = np.abs(ours[key] - exact[key]).max(axis=0)
            assert not errors[:, ::2].any()
            assert errors.any() == (zero != 128)
            assert (errors <= np.abs(exact[key]).max(axis=0) / 253.9).all()
    assert_agrees_with_onnx_runtime(net, model, fed)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("W_scale", np.zeros_like, "W_scale: expected positive, finite scales, found 0"),
        ("R_scale", np.negative, "R_scale: expected positive"),
        ("R_scale", lambda scale: scale * np.nan, "R_scale: expected positive"),
        ("R_scale", np.int32, "R_scale: expected float"),
        ("W_scale", lambda scale: scale[:, :3], r"W_scale: expected shape \(2,\) or \(2, 80\)"),
        ("W_zero_point", np.ravel, "W_zero_point: expected shape"),
        ("R_zero_point", np.int8, "R_zero_point: expected uint8"),
        ("R_zero_point", lambda zero: None, "R_zero_point: expected an input"),
        ("W", np.float32, "W: expected 3 axes of int8 or uint8"),
        ("R", lambda codes: codes[0], "R: expected 3 axes"),
        ("R", lambda codes: codes[:, :7], "hidden_size: expected 7"),
        ("B", lambda bias: bias * np.inf, "finite"),
    ],
)
def test_a_bad_node_is_refused(name, change, message):
    tensors = unsigned_tensors(128)
    tensors[name] = change(tensors[name])
    model, _ = lstm_model({name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(ValueError, match=f"DynamicQuantizeLSTM 'rnn': .*{message}"):
        rp.from_onnx(model)


def test_the_backend_runs_standard_operators_only():
    with pytest.raises(ValueError, match=r"found com\.microsoft\.DynamicQuantizeLSTM"):
        Backend.prepare(lstm_model(unsigned_tensors(128))[0])

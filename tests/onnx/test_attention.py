"""`LinearAttention` in the backend and in a session, against ONNX's cases and ONNX Runtime."""

import importlib

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

from rnnprims.onnx import Backend, InferenceSession
from tests.support.onnx_models import needs_session

NAMES = "query", "key", "value", "past_state", "decay", "beta"
THEIRS = "com.microsoft"


def conformance_cases():
    importlib.import_module(f"{node_cases.__name__}.linear_attention")
    cases = node_cases._NodeTestCases
    return [case for case in cases if case.model.graph.node[0].op_type == "LinearAttention"]


def problem(heads=(2, 2, 2), batch=2, steps=9, inner=5, units=37, decays=1, betas=None):
    """`heads` are those of the query, the key and the state."""
    random, count = np.random.default_rng(0), heads[2]
    widths = heads[0] * inner, heads[1] * inner, count * units, 0, count * decays, betas or count
    feeds = {n: random.random((batch, steps, w)) for n, w in zip(NAMES, widths, strict=True)}
    feeds |= {"key": feeds["key"] / inner, "decay": -feeds["decay"]}
    feeds["past_state"] = random.random((batch, count, inner, units))
    return {name: array.astype(np.float32) for name, array in feeds.items()}


def model_of(feeds, heads=(2, 2, 2), domain=THEIRS, element=TensorProto.FLOAT, **attributes):
    node = helper.make_node(
        "LinearAttention", [name * (name in feeds) for name in NAMES], ["y", "last"],
        domain=domain, q_num_heads=heads[0], kv_num_heads=heads[2], **attributes,
    )  # fmt: skip
    inputs, outputs = (
        [helper.make_tensor_value_info(name, element, None) for name in names]
        for names in (feeds, node.output)
    )
    opsets = [helper.make_opsetid("", 21 if domain else 27), helper.make_opsetid(THEIRS, 1)]
    graph = helper.make_graph([node], "layer", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


def test_the_backend_passes_every_conformance_case():
    cases = conformance_cases()
    assert len(cases) >= 14
    for case in cases:
        assert Backend.is_compatible(case.model)
        ((inputs, outputs),) = case.data_sets
        for found, expected in zip(Backend.prepare(case.model).run(inputs), outputs, strict=True):
            assert found.dtype == expected.dtype and found.shape == expected.shape
            room = 1e-5 if found.itemsize == 4 else 2**-7
            assert abs(found - expected).max(initial=0) <= room * abs(expected).max(initial=0)


@needs_session
@pytest.mark.parametrize(
    "heads", [(2, 2, 2), (6, 2, 2), (2, 2, 6), (2, 4, 4), (4, 1, 2), (2, 3, 6)]
)
def test_a_session_groups_heads_as_onnx_runtime_does_at_any_size(heads):
    model = model_of(problem(), heads).SerializeToString()
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model)
    assert [*map(str, ours.placements)] == ["LinearAttention 'y' on rnnprims, in float32"]
    sizes = [{}, {"decays": 5, "betas": 1}, {"steps": 300, "inner": 16, "units": 64}, {"steps": 0}]
    sizes += {"steps": 1}, {"steps": 1, "units": 128}, {"steps": 1, "units": 64, "decays": 5}
    for feeds in (problem(heads, **each) for each in (*sizes, {"batch": 0})):
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))


@needs_session
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("sizes", [{}, {"steps": 1, "units": 64}])
def test_a_session_runs_onnxs_node_with_each_rule_a_scale_and_no_state(rule, sizes):
    absent = ["past_state", *["decay"] * ("gated" not in rule), *["beta"] * ("delta" not in rule)]
    feeds = {name: array for name, array in problem(**sizes).items() if name not in absent}
    model = model_of(feeds, domain="", update_rule=rule, scale=0.7)
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_same(InferenceSession(model).run(None, feeds), expected)
    assert_same(Backend.prepare(model).run(feeds), expected)


@needs_session
def test_decoding_gives_the_bits_of_one_run():
    session = InferenceSession(model_of(feeds := problem(steps=3, units=64)))
    (y, last), state = session.run(None, feeds), feeds.pop("past_state")
    for t in range(3):
        now = {name: array[:, t : t + 1] for name, array in feeds.items()}
        found, state = session.run(None, now | {"past_state": state})
        assert np.array_equal(found[:, 0], y[:, t])
    assert np.array_equal(state, last)


@needs_session
def test_a_session_takes_a_node_whose_third_output_is_left_empty():
    model = model_of(feeds := problem())
    expected = InferenceSession(model).run(None, feeds)
    model.graph.node[0].output.append("")
    session = InferenceSession(model)
    assert session.placements[0].reason is None
    assert_same(session.run(None, feeds), expected)


@needs_session
def test_a_wrong_shape_is_named():
    feeds = problem()
    session, backend = (
        InferenceSession(model_of(feeds)),
        Backend.prepare(model_of(feeds, domain="")),
    )
    for name, array in feeds.items():
        for wrong in array[0], np.concatenate([array, array[..., :1]], -1), array[:1]:
            blamed = "key" if name == "query" and wrong.shape[:-1] == (1, 9) else name
            with pytest.raises(Exception, match=f"LinearAttention 'y': {blamed}: expected shape"):
                session.run(None, feeds | {name: wrong})
            with pytest.raises(ValueError, match=f"LinearAttention 'y': {blamed}: expected shape"):
                backend.run(feeds | {name: wrong})


@needs_session
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"update_rule": "linear"}, "decay: expected no input"),
        ({"element": TensorProto.FLOAT16}, "expected float32"),
        ({"heads": (1000, 1, 1)}, "q_num_heads"),
    ],
)
def test_other_nodes_stay_with_onnx_runtime(settings, reason):
    (placement,) = InferenceSession(model_of(problem(), **settings)).placements
    assert reason in placement.reason

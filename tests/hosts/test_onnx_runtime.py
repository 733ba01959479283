"""The operator under changing shapes, several threads, bad input and interrupts."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import rnnprims as rp
from rnnprims.cpu.threading.pool import POOL
from rnnprims.hosts.onnx_runtime import compute, kernel
from rnnprims.onnx import InferenceSession
from rnnprims.runtime import parallelism, system
from tests.support import isolation
from tests.support.onnx_models import (
    in_our_terms,
    make_model,
    make_node,
    needs_session,
    random_tensors,
    session_options,
    split,
)
from tests.support.problems import assert_same_bits
from tests.support.schedules import forced_split, repeat_until_workers_help

pytestmark = needs_session


def lstm(fed=("X",), hidden=5, **attributes):
    """A bidirectional model, and input for it."""
    tensors = random_tensors("LSTM", np.random.default_rng(0), hidden=hidden, directions=2)
    fed, stored = split({name: tensors[name] for name in (*"WRB", *fed)})
    node = make_node("LSTM", fed | stored, direction="bidirectional", **attributes)
    return make_model([node], fed, stored), fed


def random_x(steps, batch):
    return np.random.default_rng(steps).standard_normal((steps, batch, 8), np.float32)


def test_python_is_not_called_for_any_shape(monkeypatch):
    model, _ = lstm()
    session, net = InferenceSession(model, session_options()), rp.from_onnx(model)
    monkeypatch.setattr(kernel, "_KERNELS", None)  # through which any callback goes
    for shape in [(steps, batch) for steps in range(1, 66) for batch in range(1, 5)]:
        x = random_x(*shape)
        assert_same_bits(in_our_terms(session.run(None, {"X": x})), net(x))


@pytest.mark.parametrize("threads", [1, 2])
def test_several_threads_may_run_one_session_on_shapes_of_their_own(threads):
    model, _ = lstm(hidden=64)
    session, net = InferenceSession(model, session_options(threads)), rp.from_onnx(model)
    inputs = [random_x(steps, batch) for steps in (1, 9, 200) for batch in (1, 6)] * 10
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda x: session.run(None, {"X": x}), inputs))
    for x, outputs in zip(inputs, results, strict=True):
        assert_same_bits(in_our_terms(outputs), net(x))


@pytest.mark.parametrize(
    ("cores", "asked", "used"), [(2, 0, 2), (8, 0, 4), (None, 0, 4), (2, 3, 3)]
)
def test_the_default_is_a_thread_for_each_physical_core(monkeypatch, cores, asked, used):
    monkeypatch.setattr(system, "physical_cores", lambda: cores)
    monkeypatch.setattr(parallelism, "get_num_threads", lambda: 4)
    assert InferenceSession(lstm()[0], session_options(asked))._kernels[0].threads == used


@isolation.isolated
@pytest.mark.parametrize(("directions", "groups", "team"), [(2, 2, 1), (1, 1, 4)])
def test_a_split_runs_on_onnx_runtimes_threads_however_few(directions, groups, team):
    rp.set_num_threads(1)
    (model, _), x = lstm(hidden=64), random_x(30, 5)
    expected = rp.from_onnx(model)(x)
    system.physical_cores = lambda: 4  # ONNX Runtime's default may well be fewer
    for threads in (0, 4):
        with forced_split(directions, groups, team):
            session = InferenceSession(model, session_options(threads))
        before = POOL.copy()
        for _ in range(20):
            assert_same_bits(in_our_terms(session.run(None, {"X": x})), expected)
        assert (before == POOL).all()
    repeat_until_workers_help(lambda: session.run(None, {"X": x}))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("X", np.ones((3, 2, 9)), r"expected shape \(T, N, 8\), found \(3, 2, 9\)"),
        ("X", np.ones((3, 8)), r"expected shape \(T, N, 8\), found \(3, 8\)"),
        ("X", np.ones(()), r"expected shape \(T, N, 8\), found \(\)"),
        ("X", np.ones((3, 2, 8, *[1] * 9)), r"expected shape \(T, N, 8\)"),
        ("sequence_lens", [1, 4], "expected .*0 to 3"),
        ("sequence_lens", [1, -1], "expected .*0 to 3"),
        ("sequence_lens", [1], r"expected shape \(2,\), found \(1,\)"),
        ("sequence_lens", 1, r"expected shape \(2,\), found \(\)"),
        ("initial_h", np.ones((2, 1, 5)), r"expected shape \(2, 2, 5\), found \(2, 1, 5\)"),
        ("initial_c", np.ones((1, 2, 2, 5)), r"expected shape \(2, 2, 5\), found \(1, 2, 2, 5\)"),
        ("initial_c", np.ones((2, 2, 0)), r"expected shape \(2, 2, 5\), found \(2, 2, 0\)"),
    ],
)
def test_bad_input_is_named_and_the_session_goes_on(name, value, message):
    model, fed = lstm(compute.INPUTS)
    session = InferenceSession(model, session_options())
    for _ in range(2):  # before a good run, and after
        with pytest.raises(InvalidArgument, match=f"LSTM 'rnn': {name}: {message}"):
            session.run(None, fed | {name: np.asarray(value, fed[name].dtype)})
        assert np.isfinite(session.run(None, fed)[0]).all()


def test_a_bad_batch_first_state_is_described_as_the_model_has_it():
    model, fed = lstm(["X", "initial_h"], layout=1)
    with pytest.raises(InvalidArgument, match=r"expected shape \(3, 2, 5\), found \(4, 2, 5\)"):
        InferenceSession(model, session_options()).run(
            None, fed | {"initial_h": np.ones((4, 2, 5), np.float32)}
        )


def test_a_batch_too_large_for_memory_raises():
    session = InferenceSession(lstm()[0], session_options())
    with pytest.raises(Fail, match=r"LSTM 'rnn': .*needs [\d,]+ bytes"):
        session.run(None, {"X": np.empty((0, 2**30, 8), np.float32)})


def test_an_interrupt_while_an_error_is_explained_reaches_the_caller(monkeypatch):
    def interrupted(*_, **keywords):
        raise KeyboardInterrupt

    model, fed = lstm()
    session = InferenceSession(model, session_options())
    gc.collect()  # or a finalizer may run first, and Python ignores what is raised in one
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernel, "find_form", interrupted)
        try:
            session.run(None, {"X": np.ones((3, 2, 9), np.float32)})
        except Fail:
            time.sleep(0)  # Python raises it after its next call
    assert np.isfinite(session.run(None, fed)[0]).all()


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
@pytest.mark.parametrize("samples", [False, True])
def test_an_error_in_shape_inference_reaches_the_callers_own_thread(monkeypatch, error, samples):
    def fail_once(*_):
        monkeypatch.undo()
        raise error("no shapes")

    model, fed = lstm()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", 1, ["T", "N", 8]))
    keywords = {"dtype": "int8", "sample": fed} if samples else {}
    monkeypatch.setattr(kernel, "output_shapes", fail_once)
    with ThreadPoolExecutor(1) as pool, pytest.raises(error, match="no shapes"):
        pool.submit(InferenceSession, model, session_options(), **keywords).result()


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        (["X"], {"kernel": 4096}, "expected a node that an open session made"),
        ([], {"kernel": 4096}, "expected a node that an open session made"),
        (["X"], {"kernel": "one"}, "(?i)attribute"),
        (["X"], {}, "(?i)attribute"),
    ],
)
def test_a_model_cannot_name_a_kernel_of_its_own(inputs, attributes, message):
    model, fed = lstm()
    InferenceSession(model, options := session_options())
    node = helper.make_node("Recurrent", inputs, ["Y"], domain="rnnprims", **attributes)
    model = make_model([node], fed)
    model.opset_import.add(domain="rnnprims", version=1)
    with pytest.raises(Exception, match=message):
        onnxruntime.InferenceSession(model.SerializeToString(), options)


def test_the_weights_are_freed_with_the_last_reference_to_the_session():
    model, fed = lstm()
    session = InferenceSession(model)
    session.run(None, fed)
    (weights,) = (weakref.ref(k._weights) for k in session._kernels)
    binding = session.io_binding()  # which holds the native session
    del session
    assert weights() is not None
    del binding
    assert weights() is None


def test_a_process_may_end_with_a_session_open_and_a_warm_start_needs_no_numba(tmp_path):
    model, _ = lstm()
    InferenceSession(model)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    code = """if True:
        import sys, numpy
        from rnnprims.onnx import InferenceSession
        session = InferenceSession(sys.argv[1])
        session.cycle = session
        print(session.run(None, {"X": numpy.ones((3, 2, 8), "f")})[0].shape, "numba" in sys.modules)
    """
    assert isolation.finish(isolation.start("-c", code, path)) == "(3, 2, 2, 5) False\n"

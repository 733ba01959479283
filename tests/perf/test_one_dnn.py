"""oneDNN computes the very network that rnnprims does, on the threads that it is given."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from perf import ours, peers
from perf.peers import Unsupported, one_dnn
from perf.peers.one_dnn import formats, library
from perf.problem import draw
from perf.report import ROOT, hardware
from perf.shapes import Shape
from perf.timing import check_agreement

CELLS = ["lstm", "gru", "rnn"]
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.02, "int8": 0.08}
SHAPE = Shape("", "lstm", 1, steps=6, batch=3, input_size=11, hidden_size=20)


@pytest.fixture
def installed():
    if peers.ONEDNN in peers.load(peers.PYTORCH, peers.ONEDNN)[1]:
        pytest.skip("oneDNN not installed")


def agreeing_forms(shape, dtype="float32", threads=1):
    problem = draw(shape)
    forms = one_dnn.inference(problem, threads, dtype)
    expected = ours.inference(ours.network(problem), problem, 1).outputs()
    for form in forms:
        check_agreement(form.form, form.outputs(), expected, TOLERANCES[dtype])
    return forms


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("dtype", "cell"),
    [*((dtype, cell) for dtype in ("float32", "bfloat16") for cell in CELLS), ("int8", "lstm")],
)
def test_every_form_agrees_with_ours(installed, dtype, cell, bidirectional, layers, steps):
    if dtype == "bfloat16" and "avx512f" not in hardware()["features"]:
        pytest.skip("oneDNN's bfloat16 needs AVX-512")
    shape = replace(SHAPE, cell=cell, layers=layers, steps=steps, bidirectional=bidirectional)
    assert agreeing_forms(shape, dtype, threads=2)[0].form.startswith("packed")


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("layers", "input_size"), [(2, 20), (3, 11)])
def test_layers_of_one_width_also_run_as_one_primitive(installed, layers, input_size, dtype):
    forms = agreeing_forms(replace(SHAPE, layers=layers, input_size=input_size), dtype)
    assert {"stacked" in form.form for form in forms} == {False, True}


@pytest.mark.parametrize("steps", [6, 400])
def test_each_call_returns_fresh_arrays(installed, steps):
    for form in agreeing_forms(replace(SHAPE, steps=steps)):
        with form.setting():
            first, second = form.call(), form.call()
        for one, other in zip(first, second, strict=True):
            assert np.array_equal(one, other) and not np.shares_memory(one, other)


@pytest.mark.parametrize("cell", ["gru", "rnn"])
def test_ragged_input_is_padded_where_the_outputs_agree(installed, cell):
    forms = agreeing_forms(replace(SHAPE, cell=cell, layers=3, ragged=True))
    assert all("padded" in form.form for form in forms)


@pytest.mark.parametrize(
    ("changes", "dtype", "reason"),
    [
        ({"ragged": True}, "float32", "final c"),
        ({"ragged": True, "cell": "gru", "bidirectional": True}, "float32", "reverse direction"),
        ({"cell": "rnn"}, "int8", "no int8 vanilla RNN"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(installed, changes, dtype, reason):
    with pytest.raises(Unsupported, match=reason):
        one_dnn.inference(draw(replace(SHAPE, **changes)), 1, dtype)


@pytest.mark.parametrize("order", ["peers.PYTORCH, peers.ONEDNN", "peers.ONEDNN, peers.PYTORCH"])
def test_it_sees_the_thread_count_and_shares_one_openmp_runtime(installed, order):
    script = f"""
import threadpoolctl
from perf import peers, problem, shapes
onednn = peers.load({order})[0][peers.ONEDNN]
onednn.inference(problem.draw(shapes.SUITE["vad_step"]), 3)
pools = threadpoolctl.threadpool_info()
print([pool["num_threads"] for pool in pools if pool["user_api"] == "openmp"])
"""
    environment = os.environ | {"ONEDNN_VERBOSE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    assert any(line.endswith("nthr:3") for line in lines)
    assert "[1]" in lines


def test_a_file_that_cannot_be_loaded_leaves_it_missing(tmp_path, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, str(tmp_path / "nothing.so"))
    with pytest.warns(UserWarning, match="nothing.so"):
        assert peers.load(peers.ONEDNN) == ({}, [peers.ONEDNN])


def test_bfloat16_rounds_as_pytorch_does():
    torch = pytest.importorskip("torch")
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 0])
    values = np.concatenate([ties, draw(SHAPE).x.ravel()])
    numbers = formats.Bfloat16()
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    assert np.array_equal(numbers.decode(numbers.encode(values)), expected)

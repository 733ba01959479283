"""The driver on ONNX files."""

import io
import os
import random
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import rnnprims as rp
from tests.support import onnx_models


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """Writes two.onnx, with an LSTM and a GRU, and x.npy. Returns ONNX Runtime's y for each."""
    monkeypatch.chdir(tmp_path)
    rng, nodes, stored = np.random.default_rng(0), [], {}
    for operator, name in (("LSTM", "encoder"), ("GRU", "77")):
        tensors = onnx_models.random_tensors(operator, rng)
        weights = {f"{name}.{key}": tensors[key] for key in "WRB"}
        nodes.append(
            helper.make_node(operator, ["X", *weights], [f"{name}.Y"], name, hidden_size=5)
        )
        stored |= weights
    fed = {"X": tensors["X"]}
    model = onnx_models.make_model(nodes, fed, stored, ["encoder.Y", "77.Y"])
    (tmp_path / "two.onnx").write_bytes(model.SerializeToString())
    np.save("x.npy", fed["X"].astype(np.float64))
    return [y[:, 0] for y in onnx_models.run_in_onnx_runtime(model, fed)]


def test_it_lists_the_recurrent_nodes_of_a_model_that_it_cannot_time(driver):
    status, output, (warning,) = driver("two.onnx")
    assert (status, output) == (0, "0: LSTM 'encoder'\n1: GRU '77'\n")
    assert "not timed: expected inputs with shapes, found 'X' (give them with --input" in warning


def test_it_exports_a_node_and_a_saved_network_alike(driver, tmp_path):
    rp.from_onnx("two.onnx", 1).save("gru")
    status, output, errors = driver("gru", "--export", "saved", "--isa=neon")
    assert (status, errors) == (0, [])
    assert output.endswith(f"saved    {os.path.join('saved', 'gru.o')}\n")
    arguments = "two.onnx --node 77 --export node --name gru --isa neon"
    assert driver(*arguments.split())[0] == 0
    for name in ("gru.h", "gru.o"):
        assert (tmp_path / "node" / name).read_bytes() == (tmp_path / "saved" / name).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("two.onnx --isa avx2", "--isa: expected no such option without --export"),
        ("--export out", "--export: expected one saved network or ONNX file"),
        ("two.onnx --export out", "node: expected"),
        ("two.onnx --export out --threads 2", "--threads: expected no such option"),
        ("two.onnx --export out --node 0 --name a-b", "name: expected a C identifier"),
        ("two.onnx --export out --node 0 --target armv7-linux", "target: expected 64-bit"),
        ("net.o --export out --node 0", "--node: expected no such option"),
        ("net.o --export .", "--export: expected files of its own"),
    ],
)
def test_an_export_that_cannot_be_says_why(refusal, arguments, message):
    rp.GRU(1, 1).save("net.o")
    assert message in refusal(*arguments.split())
    assert not os.path.exists("out")


def test_without_onnx_runtime_it_still_lists_the_nodes(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "rnnprims.cli.onnx_model", None)
    status, output, (warning,) = driver("two.onnx")
    assert (status, output.count("\n")) == (0, 2)
    assert "the model was not timed" in warning


@pytest.mark.parametrize(("node", "position"), [("encoder", 0), ("1", 1), ("77", 1)])
def test_it_runs_a_node_saves_its_output_and_times_it(driver, expected, node, position):
    status, output, errors = driver(
        "two.onnx", "--node", node, "--input", "x.npy", "--output", "y", "--seconds", 0
    )
    assert (status, errors) == (0, [])
    assert "float32 (3, 2, 5)" in output
    assert " ms, " in output
    np.testing.assert_allclose(np.load("y"), expected[position], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx", "absent.onnx"),
        ("x.npy", "x.npy: expected an ONNX model"),
        ("two.onnx --input x.npy", "0: LSTM 'encoder'; 1: GRU '77'"),
        ("two.onnx --input x.npy --node 2", "found '2'"),
        ("two.onnx --node 0", "--node"),
        ("two.onnx sic4", "two.onnx: expected an ONNX file alone"),
        ("two.onnx --batch shapes", "--batch: expected no such option with an ONNX file"),
        ("two.onnx --threads 1,2", "--threads: expected one value"),
        ("two.onnx --node 0 --input x.npy --cell gru", "--cell"),
        ("two.onnx --node 0 --input absent.npy", "absent.npy"),
        ("two.onnx --node 0 --input two.onnx", "two.onnx: expected an array in .npy format"),
        ("two.onnx --node 0 --input x.npy --output absent/y.npy", "absent/y.npy"),
    ],
)
def test_bad_files_and_options_give_one_line(refusal, arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((3, 2, 9)), "expected shape (T, N, 8)"),
        (np.ones((3, 2, 8), complex), "expected real numbers"),
        (np.array([None]), "expected an array in .npy format"),
    ],
)
def test_a_wrong_array_is_refused_by_its_files_name(refusal, array, message):
    np.save("wrong.npy", array)
    line = refusal("two.onnx", "--node", 0, "--input", "wrong.npy")
    assert "wrong.npy: " in line
    assert message in line


def test_a_damaged_array_never_gives_a_traceback(driver, tmp_path):
    rng, whole = random.Random(0), io.BytesIO()
    np.save(whole, np.ones((3, 2, 8), np.float32))
    statuses = set()
    for _ in range(100):
        damaged = bytearray(whole.getvalue()[: rng.choice([None, None, rng.randrange(1, 300)])])
        damaged[rng.randrange(len(damaged))] = rng.choice(b"\0\xff9(',-")
        (tmp_path / "x.npy").write_bytes(damaged)
        status, _, errors = driver("two.onnx", "--node", 0, "--input", "x.npy", "--seconds", 0)
        assert sum("error" in line for line in errors) == bool(status)
        statuses.add(status)
    assert statuses == {0, 2}


def test_without_the_onnx_package_it_names_the_extra(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "rnnprims.onnx", None)
    assert 'needs the onnx extra: pip install ".[onnx]"' in refusal("two.onnx")


@pytest.mark.parametrize("spelling", ["same", "dotted", "hard link", "symbolic link"])
@pytest.mark.parametrize("name", ["two.onnx", "x.npy", "weights.bin"])
def test_no_input_is_overwritten(refusal, tmp_path, name, spelling):
    onnx.save(
        onnx.load("two.onnx"), "two.onnx", save_as_external_data=True, location="weights.bin",
        size_threshold=0,
    )  # fmt: skip
    target = {"same": name, "dotted": f"../{tmp_path.name}/{name}"}.get(spelling, "y.npy")
    if "link" in spelling:
        if spelling == "symbolic link" and sys.platform == "win32":
            pytest.skip("needs a privilege")
        (os.link if spelling == "hard link" else os.symlink)(name, target)
    before = (tmp_path / name).read_bytes()
    line = refusal("two.onnx", "--node=0", "--input=x.npy", "--output", target)
    assert "--output: expected a file of its own" in line and name in line
    assert (tmp_path / name).read_bytes() == before


def test_an_earlier_output_is_replaced(driver, expected):
    for node in (0, 1):
        driver("two.onnx", f"--node={node}", "--input=x.npy", "--output=y.npy", "--seconds=0")
        np.testing.assert_allclose(np.load("y.npy"), expected[node], atol=1e-6)

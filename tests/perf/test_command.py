"""`python -m perf` from its arguments to its files."""

import json
import sys
from dataclasses import replace

import pytest

from perf import ours
from perf.__main__ import main


def run(folder):
    arguments = "inference --shapes vad_step --threads 1 2 --rounds 1 --quick --output"
    return main([*arguments.split(), str(folder)])


def test_a_peer_that_is_not_installed_is_reported_as_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert run(tmp_path) == 0
    assert "OpenVINO: missing" in capsys.readouterr().out
    results = json.loads((tmp_path / "inference.json").read_text())
    assert results["missing"] == ["OpenVINO"]
    assert results["hardware"]["cores"] >= 1 and "numba" in results["versions"]
    rows = results["tables"]["Time of a call"]
    assert [row["threads"] for row in rows] == [1, 2]
    for row in rows:
        assert row["ratio"] == min(row["ONNX Runtime"], row["PyTorch"]) / row["rnnprims"]
    assert (tmp_path / "inference.png").read_bytes().startswith(b"\x89PNG")


def test_outputs_that_disagree_stop_the_run(tmp_path, monkeypatch, capsys):
    network = ours.network

    def with_gates_reversed(problem):
        weights = [w | {"iter": w["iter"][:, ::-1]} for w in problem.weights]
        return network(replace(problem, weights=weights))

    monkeypatch.setattr(ours, "network", with_gates_reversed)
    assert run(tmp_path) == 1
    assert "vad_step, rnnprims against ONNX Runtime" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    ["--shapes nothing", "--threads 0", "--seed 1", "--random 3 --shapes ocr", "--against ."],
)
def test_bad_arguments_are_refused_by_name(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["inference", *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]

"""`python -m perf` from its arguments to its files."""

import json
import sys
from dataclasses import replace

import pytest

from perf import ours, peers
from perf.__main__ import main
from perf.peers.one_dnn import library


def run(folder, asked="inference --shapes vad_step --threads 1 2"):
    arguments = f"{asked} --rounds 1 --quick --output"
    return main([*arguments.split(), str(folder)])


def test_a_peer_that_is_not_installed_is_reported_as_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(library, "find", lambda: None)
    assert run(tmp_path) == 0
    assert "OpenVINO: missing" in capsys.readouterr().out
    results = json.loads((tmp_path / "inference.json").read_text())
    assert results["missing"] == ["OpenVINO", "oneDNN"]
    assert results["hardware"]["cores"] >= 1 and "numba" in results["versions"]
    rows = results["tables"]["Time of a call"]
    assert [row["threads"] for row in rows] == [1, 2]
    for row in rows:
        assert row["ratio"] == min(row["ONNX Runtime"], row["PyTorch"]) / row["rnnprims"]
        assert row["FLOP/s"] == 2 * 4 * 128 * (128 + 128) / row["rnnprims"]
        assert row["of limit"] == max(row["of FMA peak"], row["of bandwidth"]) > 0
    assert (tmp_path / "inference.png").read_bytes().startswith(b"\x89PNG")


def test_precision_rates_int16_against_the_fastest_float32_peer(tmp_path):
    assert run(tmp_path, "precision --shapes vad_step decoder_step --threads 1") == 0
    results = json.loads((tmp_path / "precision.json").read_text())
    rows, *_ = results["tables"].values()
    for row in rows:
        fastest = min(row[name] for name in peers.ALL if name not in results["missing"])
        assert row["int16 over float32 peers"] == fastest / row["int16"]
        assert row["int8 cost"] == row["int8"] / row["all int8"]
    absent = {row["peer"]: row["shapes"] for row in results["tables"]["Where a peer is absent"]}
    assert absent["ORT int8"] == "decoder_step"
    if peers.ONEDNN not in results["missing"]:
        lstm, gru = rows
        assert lstm["int8 over oneDNN"] == lstm["oneDNN int8"] / lstm["int8"]
        assert absent["oneDNN int8"] == "decoder_step" and "int8 over oneDNN" not in gru
        assert ("int16 over oneDNN" in lstm) == ("oneDNN bfloat16" not in absent)
        assert results["versions"]["onednn"].startswith("3.")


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

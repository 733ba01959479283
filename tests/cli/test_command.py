"""The driver on problems."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.primitive.backward import Backward
from rnnprims.primitive.forward import Forward
from rnnprims.runtime import cache

SMALL = ("l2t5mb3sic20slc7", "--seconds", 0)


def python_m(*arguments, folder, **keywords):
    command = [sys.executable, "-m", "rnnprims", *arguments]
    return subprocess.run(command, cwd=folder, text=True, timeout=120, check=False, **keywords)


def test_no_arguments_give_the_plan_the_error_and_the_speed(tmp_path):
    done = python_m(folder=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "forward_inference Lstm() l2r all_f32 l2t50mb16sic256" in done.stdout
    assert "ws_gates" in done.stdout
    assert 0 < float(re.search(r"^error +(\S+)", done.stdout, re.M)[1]) < 1e-5
    time, rate = map(float, re.search(r"^speed +(\S+) ms, (\S+) GFLOP", done.stdout, re.M).groups())
    assert time * rate * 1e6 == pytest.approx(2 * 2 * 50 * 16 * 512 * 1024, rel=0.01)


@pytest.mark.posix
def test_a_reader_that_leaves_causes_no_traceback(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = python_m("sic4", folder=tmp_path, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize(
    ("arguments", "plan"),
    [
        ("--cell rnn --direction r2l", "forward_inference Rnn() r2l all_f32"),
        ("--cell gru --direction bi_sum --merge last_layer", "Gru() bi_sum merge=last_layer"),
        ("--alg=VANILLA_GRU --direction=concat", "Gru(linear_before_reset=False) bi_concat"),
        ("--prop FWD_D --threads 1", "threads  1 of 1"),
        ("--prop backward --dtype float64", "backward Lstm() l2r all_f64"),
        ("--prop BWD_DW --cell augru", "backward Gru(attention=True)"),
        ("--prop backward --peephole --projection", "Lstm(peephole=True, proj_size=20)"),
    ],
)
def test_options_reach_the_primitive(driver, arguments, plan):
    status, output, errors = driver(*SMALL, *arguments.split())
    assert (status, errors) == (0, [])
    assert plan in output
    assert ("in the gradients" in output) == output.startswith("cpu backward")


@pytest.mark.parametrize("fault", [1e-2, np.nan])
@pytest.mark.parametrize(
    ("kind", "spoilt", "what"),
    [
        (Forward, lambda result: result.y, "outputs"),
        (Forward, lambda result: result.state[1], "outputs"),
        (Backward, lambda gradients: gradients.x, "gradients"),
        (Backward, lambda gradients: gradients.weights[1]["iter"], "gradients"),
    ],
)
def test_a_wrong_result_gives_status_1(driver, monkeypatch, kind, spoilt, what, fault):
    run = kind.__call__

    def wrong(*arguments, **keywords):
        result = run(*arguments, **keywords)
        spoilt(result)[0] += fault
        return result

    monkeypatch.setattr(kind, "__call__", wrong)
    status, _, (line,) = driver(*SMALL, "--prop", "backward")
    assert status == 1
    assert line.startswith(f"rnnprims: error: {what}: expected an error within")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("l2t3", "expected sic"),
        ("l5000sic4", "num_layers"),
        ("t2000000000mb2000000000sic4", "bytes, but this process can have"),
        ("mb1sic5000000", "bytes, but this process can have"),
        ("sic4 sic5", "unrecognized arguments: sic5"),
        ("sic4 --cell elman", "--cell"),
        ("sic4 --cell gru --peephole", "--peephole: expected --cell lstm"),
        ("sic4 --threads 0", "--threads"),
        ("sic4 --seconds nan", "--seconds"),
        ("sic4 --input x.npy", "--input"),
    ],
)
def test_bad_arguments_give_one_line(refusal, arguments, message):
    assert message in refusal(*arguments.split())


def test_it_says_once_that_it_is_compiling_and_only_if_it_is(capsys, monkeypatch, tmp_path):
    from rnnprims.cli import command

    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path))

    def trial(*_):
        for name in missing:
            assert cache.fetch("cpu", name, "", bytes) == b""

    monkeypatch.setattr(command, "run_trial", trial)
    for missing, lines in ((["no-such-kernel", "nor-this"], 1), ([], 0)):  # noqa: B007
        assert command.main(["sic4"]) == 0
        assert capsys.readouterr().err.count("compiling") == lines
    assert not cache.listeners


def test_verbose_mode_logs_a_line_for_each_execution(capsys, monkeypatch):
    x = np.ones((17, 3, 5))
    monkeypatch.setenv("RNNPRIMS_VERBOSE", "0")
    rp.LSTM(5, 8)(x)
    assert capsys.readouterr().err == ""

    monkeypatch.setenv("RNNPRIMS_VERBOSE", "1")
    net = rp.LSTM(5, 8, direction="r2l")
    y, _ = net(x)
    net.vjp(x)[1](y)
    lines = [line.split(",") for line in capsys.readouterr().err.splitlines()]
    assert [line[4] for line in lines] == ["forward_inference", "forward_training", "backward"]
    for line in lines:
        assert line[:3] == ["rnnprims_verbose", "exec", "cpu"]
        assert line[5:9] == ["all_f32", "r2l", "Lstm", "l1t17mb3sic8slc5dhc8"]
        assert float(line[9]) > 0


def test_precompile_takes_no_other_argument_and_needs_a_folder(refusal, tmp_path, monkeypatch):
    assert "--precompile: expected no problem" in refusal("sic4", "--precompile")
    assert "--cell: expected no such option" in refusal("--precompile", "--cell", "gru")
    (tmp_path / "file").touch()
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path / "file/cache"))
    assert "file" in refusal("--precompile")

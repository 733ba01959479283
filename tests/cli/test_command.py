"""The driver on problems."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cli import command, options, problems
from rnnprims.cli.trial import Deviation, Speed
from rnnprims.runtime import cache

SMALL = ("l2t5mb3sic20slc7", "--seconds", 0)


def test_the_built_in_problem_gives_the_plan_the_error_and_the_speed(driver):
    status, output, errors = driver("--seconds", 0)
    assert (status, errors) == (0, [])
    assert output.startswith("cpu forward_inference Lstm() l2r all_f32 l2t50mb16sic256")
    assert "ws_gates" in output
    assert 0 < float(re.search(r"^error +(\S+)", output, re.M)[1]) < 1e-5
    time, rate = map(float, re.search(r"\nspeed +(\S+) ms, (\S+) GFLOP.*\n\Z", output).groups())
    assert time * rate * 1e6 == pytest.approx(2 * 2 * 50 * 16 * 512 * 1024, rel=0.01)


@pytest.mark.posix
def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "rnnprims"], stdout=pipe, stderr=subprocess.PIPE,
            text=True, timeout=120, check=False,
        )  # fmt: skip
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
        ("--with-peephole=true --with-projection=true", "Lstm(peephole=True, proj_size=20)"),
        ("--alg=VANILLA_RNN --activation=RELU", "Rnn(activations=('relu',))"),
        ("--l=1 --t=2 --mb=4 --cfg=f32", "all_f32 l1t2mb4sic20slc7dhc20"),
    ],
)
def test_options_reach_the_primitive(driver, arguments, plan):
    status, output, errors = driver(*SMALL, *arguments.split())
    assert (status, errors) == (0, [])
    assert plan in output
    assert ("in the gradients" in output) == output.startswith("cpu backward")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("l2t3", "expected sic"),
        ("l5000sic4", "num_layers"),
        ("t2000000000mb2000000000sic4", "bytes, but this process can have"),
        ("mb1sic5000000", "bytes, but this process can have"),
        ("sic4 sic5dhc6", "error: sic5dhc6: problem: expected dhc"),
        ("sic4dhc9", "--projection"),
        ("sic4dic9", "expected dic to be sic, 4, found 9"),
        ("sic4dlc5", "expected dlc to be sic"),
        ("sic4 --cell elman", "--cell"),
        ("sic4 --cell gru --peephole", "--peephole: expected --cell lstm"),
        ("sic4 --cell rnn --with-projection", "--with-projection: expected --cell lstm"),
        ("sic4 --activation RELU", "--activation: expected --cell rnn, found lstm"),
        ("sic4 --dtype int8 --prop BWD_DW", "expected forward_inference for int8 weights"),
        ("sic4 --threads 0", "--threads"),
        ("sic4 --seconds nan", "--seconds"),
        ("sic4 --input x.npy", "--input"),
    ],
)
def test_bad_arguments_give_one_line(refusal, arguments, message):
    assert message in refusal(*arguments.split())


def test_the_help_and_the_manual_name_every_flag(driver):
    status, output, _ = driver("-h")
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8")
    assert status == 0
    assert set(options.KEYS) <= set(re.findall(r"-[\w-]+", output))
    assert set(options.KEYS) - set(re.findall(r"-[\w-]+", manual)) == {"-h"}
    assert driver("--version") == (0, f"rnnprims {rp.__version__}\n", [])


def test_it_says_once_that_it_is_compiling_and_only_if_it_is(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path))

    def trial(*_):
        for name in missing:
            assert cache.fetch("cpu", name, "", bytes) == b""
        return Speed(1, 1, ""), [Deviation("outputs", 0, 1)]

    monkeypatch.setattr(problems, "run_trial", trial)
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

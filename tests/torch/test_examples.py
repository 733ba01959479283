"""Whole models train as they do with torch.nn."""

import subprocess
import sys

import pytest
import torch
from matplotlib.image import imread

from tests.support import examples
from tests.support.torch_modules import assert_agree


def test_two_data_parallel_processes_equal_one_that_uses_torch_nn(tmp_path):
    script, saved = examples.EXAMPLES / "data_parallel.py", tmp_path / "weights.pt"
    done = subprocess.run(
        [sys.executable, script, "--save", saved], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "process 1 of 2" in done.stdout

    example = examples.load("data_parallel")
    alone = example.Adder()
    losses = example.train(alone)
    assert losses[-1] < losses[0] / 4
    assert_agree(list(torch.load(saved).values()), list(alone.state_dict().values()), 1e-5)


def test_the_character_model_learns_along_torchs_curve_and_plots_it(tmp_path, capsys):
    plot = tmp_path / "loss.png"
    runs = examples.load("character_model").main(
        ["--steps", "25", "--hidden-size", "48", "--plot", str(plot)]
    )
    ours, theirs = (run.losses for run in runs.values())
    assert ours[-1] < ours[0] - 1.5
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert "25/25" in capsys.readouterr().err
    assert imread(plot).std() > 0

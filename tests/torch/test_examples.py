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


def test_the_policy_learns_to_recall_its_cue(capsys):
    scores = examples.load("policy_update").main(["--rollouts", "12"])
    assert scores[0] < 0.4 and scores[-1] > 0.9
    assert capsys.readouterr().out.count("forward and backward") == 2


def test_the_policys_update_has_the_gradients_of_the_usual_loop():
    example = examples.load("policy_update")
    torch.manual_seed(0)
    policy, h = example.Policy(), torch.randn(1, example.ENVIRONMENTS, example.HIDDEN)
    environments = example.Environments()
    for _ in range(2):  # the second starts within episodes
        rollout, h = example.collect(policy, environments, h)
    leaves, found = (rollout.x.requires_grad_(), rollout.h.requires_grad_()), []
    for memory in (policy.memory, example.GruLoop(policy.memory)):
        policy.memory = memory
        loss = example.loss_of(policy, rollout)
        found.append([loss, *(1e3 * slope for slope in torch.autograd.grad(loss, leaves))])
    assert all(tensor.abs().max() > 0.01 for tensor in found[0])
    assert_agree(*found, 1e-5)


def test_the_spiking_network_learns_and_has_its_loops_loss():
    scores, losses = examples.load("spiking_network").main(["--updates", "100"])
    assert scores[0] < 0.5 and sum(scores[-10:]) > 8
    assert losses[0] == pytest.approx(losses[1], abs=0.01)  # rounding may move a spike


def test_the_world_model_learns_to_imagine_and_has_its_loops_loss():
    errors, losses = examples.load("world_model").main(["--updates", "90"])
    assert errors[-1] < errors[0] / 2
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_the_matrix_memory_learns_to_recall_and_has_its_loops_loss():
    scores, losses = examples.load("matrix_memory").main(["--updates", "60"])
    assert scores[0] < 0.2 and scores[-1] > 0.9
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

"""The commands on the manual's page for the driver run."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support import onnx_models

PAGE = (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8")
COMMANDS = re.findall(r"^(?:\$ )?python -m rnnprims ([^#\s].*)", PAGE, re.M)


def test_the_commands_are_found():
    assert len(COMMANDS) >= 8


@pytest.mark.parametrize(
    "command",
    [pytest.param(c, marks=onnx_models.needs_session if ".npz" in c else ()) for c in COMMANDS],
)
def test_a_command_of_the_page_runs(driver, files, command):
    tensors = onnx_models.random_tensors("LSTM", np.random.default_rng(0))
    fed, stored = {"X": tensors["X"]}, {name: tensors[name] for name in "WR"}
    node = onnx_models.make_node("LSTM", "XWR", hidden_size=5)
    model = onnx_models.make_model([node], fed, stored)
    files({"model.onnx": model.SerializeToString(), "shapes.txt": "t3sic8"})
    np.savez("inputs.npz", **fed)
    np.save("x.npy", fed["X"])
    status, _, errors = driver(*shlex.split(command), "--seconds=0")
    assert status == 0, errors

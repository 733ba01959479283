"""Each peer is set up to compute the very network that rnnprims does, and to stay offline."""

import subprocess
import sys

import pytest

from perf import peers
from perf.problem import draw
from perf.report import ROOT
from perf.shapes import Shape
from perf.timing import check_agreement

SHAPES = [
    Shape("step", "lstm", 1, 1, 2, 3, 5),
    Shape("deep step", "gru", 2, 1, 2, 3, 5, bidirectional=True),
    Shape("one row", "rnn", 2, 4, 1, 3, 5, bidirectional=True),
    Shape("ragged", "lstm", 2, 8, 3, 3, 5, bidirectional=True, ragged=True),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
@pytest.mark.parametrize("name", [peers.ONNX_RUNTIME, peers.OPENVINO])
def test_every_form_agrees_with_pytorch(name, shape):
    present, missing = peers.load(name, peers.PYTORCH)
    if missing:
        pytest.skip(f"{missing} not installed")
    problem = draw(shape)
    first, *others = (form for peer in present.values() for form in peer.inference(problem, 1))
    assert others
    for form in others:
        check_agreement(form.form, form.outputs(), first.outputs())


def test_telemetry_is_off_before_the_runtimes_load():
    script = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY', None); from perf import peers;"
        "peers.load(peers.OPENVINO);"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'openvino_telemetry' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.split() == ["1", "False"]

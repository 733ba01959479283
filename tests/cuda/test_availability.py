"""Where CUDA cannot run, asking for it gives one clear error. Nothing else loads it."""

import os
import subprocess
import sys

import pytest

import rnnprims as rp

ASKS = """
import sys
import rnnprims as rp

net = rp.LSTM(2, 3)
net([[0, 1]])
print([name for name in sys.modules if name.startswith(("numba.cuda", "numba_cuda", "cuda"))])
for ask in (
    lambda: net.to("cuda"),
    lambda: rp.GRU(2, 3, engine="cuda"),
    lambda: rp.PrimitiveDesc(net.desc, engine="cuda"),
):
    try:
        ask()
    except RuntimeError as error:
        print(error)
"""


def test_without_a_gpu_and_until_it_is_asked_for():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    loaded, *errors = subprocess.check_output(
        [sys.executable, "-c", ASKS], env=hidden, text=True
    ).splitlines()
    assert loaded == "[]"
    assert len(errors) == 3
    assert all(e.startswith("engine: 'cuda' needs an NVIDIA GPU and its driver") for e in errors)


def test_without_numba_cuda(monkeypatch):
    monkeypatch.delitem(sys.modules, "rnnprims.cuda.runtime.driver")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match=r'pip install "\.\[cuda\]"'):
        rp.LSTM(2, 3).to("cuda")

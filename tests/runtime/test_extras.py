"""An absent extra is named, with an install line that works in a checkout."""

import re
import sys

import pytest

import rnnprims as rp
from tests.support.isolation import ROOT


def test_without_onnx_the_importer_says_how_to_get_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rnnprims.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape('pip install ".[onnx]"')) as caught:
        rp.from_onnx("model.onnx")
    assert caught.value.name == "onnx"


def test_no_message_installs_rnnprims_by_its_name():
    texts = {path.name: path.read_text("utf-8") for path in (ROOT / "rnnprims").rglob("*.py")}
    assert [name for name, text in texts.items() if re.search(r"install\W+rnnprims", text)] == []


def test_every_extra_asks_for_the_same_onnx_runtime():
    found = re.findall(r"^ +onnxruntime(.*)", (ROOT / "setup.cfg").read_text("utf-8"), re.M)
    assert len(set(found)) == 1 and found[0].startswith(">=")

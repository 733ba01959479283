"""`python -m perf session`."""

import json

from perf import whole_models
from perf.__main__ import main
from tests.support.onnx_models import needs_session


@needs_session
def test_each_model_is_rated_in_each_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_models, "published", list)  # which would download their wheels
    arguments = "session --shapes text --threads 1 --rounds 1 --quick --output"
    assert main([*arguments.split(), str(tmp_path)]) == 0
    tables = json.loads((tmp_path / "session.json").read_text())["tables"]
    rows = tables["Exports from PyTorch, which end in a dense layer"]
    assert [row["shape"] for row in rows] == ["segmentation", "text"]
    for row in rows:
        assert row["int16 ratio"] == row["ONNX Runtime"] / row["int16"]
        assert 0 < row["float32 error"] < row["int16 error"] < row["int8 error"]

"""The GPU benchmark's own logic, with the CPU standing in for the GPU on both sides."""

import json

import pytest
import torch

from perf import gpu as benchmark
from perf.options import Options
from perf.shapes import Shape
from perf.timing import Schedule
from rnnprims.cuda.runtime import driver

SHAPES = [
    Shape("step", "lstm", 1, 1, 1, 4, 4),
    Shape("ragged", "gru", 1, 5, 3, 4, 4, bidirectional=True, ragged=True),
]


def test_it_checks_and_times_both_libraries():
    tables = benchmark.measure(Options(SHAPES, [1], Schedule(1, 0.001)), torch.device("cpu"))
    json.dumps([table.rows for table in tables])
    for times, summary in (tables[:2], tables[2:]):
        assert [row["shape"] for row in times.rows] == ["step", "ragged"]
        assert all(row["ratio"] == row["cuDNN"] / row["rnnprims"] for row in times.rows)
        assert [row["count"] for row in summary.rows] == [1, 2]


def test_tests_that_fail_or_run_out_of_time_do_not_count_as_passed():
    assert not benchmark.run_tests([("test_parity.py", "")], 0)[0]["passed"]
    assert not benchmark.run_tests([("no_such_file.py", "")], 60)[0]["passed"]


def test_it_stops_where_cuda_cannot_run(monkeypatch, capsys):
    def refuse():
        raise RuntimeError("engine: no GPU")

    monkeypatch.setattr(driver, "current_device", refuse)
    with pytest.raises(SystemExit, match="1"):
        benchmark.main([])
    assert capsys.readouterr().err == "engine: no GPU\n"

"""`python -m perf loading`, and the bounds on the session's memory and work that it measures."""

import sys

import pytest

from perf import loading, memory
from perf.loading import Case
from rnnprims.onnx import InferenceSession
from tests.support.onnx_models import needs_session


@needs_session
@pytest.mark.skipif(not memory.AVAILABLE, reason="peak memory is read from Linux's /proc")
@pytest.mark.parametrize(
    "case",
    [
        Case("embedding", 100_000, 128),
        Case("external", 100_000, 128, form="external"),
        Case("shared", 8, 512, 20, shares_weights=True),
        Case("lone", 8, 1024, form="external"),
        Case("chain", 8, 8, 1000),
    ],
    ids=lambda case: case.name,
)
@pytest.mark.slow(one_in=3)
def test_the_session_peaks_near_onnx_runtime(case):
    assert loading.compare(case)["peak over theirs"] <= 1.3


@needs_session
def test_the_lines_that_a_load_runs_grow_as_the_graph_does(tmp_path):
    path, counts, tracer = tmp_path / "chain.onnx", [], sys.gettrace()

    def count(*_):
        counts[-1] += 1
        return count

    for nodes in 1, 20, 200:
        loading._write(Case("chain", 8, 8, nodes), path)
        counts.append(0)
        sys.settrace(count if nodes > 1 else tracer)  # the first load may compile
        try:
            InferenceSession(path)
        finally:
            sys.settrace(tracer)
    assert 5 * counts[1] < counts[2] < 10 * counts[1]

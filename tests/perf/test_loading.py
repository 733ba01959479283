"""`python -m perf loading`, and the bound on the session's memory that it measures."""

import pytest

from perf import loading, memory
from perf.loading import Case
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
def test_the_session_peaks_near_onnx_runtime(case):
    assert loading.compare(case)["peak over theirs"] <= 1.3

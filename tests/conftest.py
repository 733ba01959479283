import os

import pytest

import rnnprims as rp

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def _restore_thread_count():
    count = rp.get_num_threads()
    yield
    rp.set_num_threads(count)

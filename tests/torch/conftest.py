import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """OpenMP's threads spin while they wait for each other, which takes very long where test
    processes share the cores. A test that is about threads sets its own count."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)

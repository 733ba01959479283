import pytest
import torch

from tests.support import scans


@pytest.fixture(autouse=True)
def _seeded_float64():
    torch.manual_seed(0)
    with scans.default_dtype(torch.float64):
        yield


@pytest.fixture
def without_kernels():
    with scans.without_kernels():
        yield

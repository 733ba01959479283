import pytest
import torch

from tests.support import scans


@pytest.fixture(autouse=True)
def _seeded_float64():
    torch.manual_seed(0)
    with scans.default_dtype(torch.float64):
        yield


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """As by default. torch.compile turns it off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.fixture
def without_kernels():
    with scans.without_kernels():
        yield

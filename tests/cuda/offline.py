"""Compiles kernels without a GPU."""

from functools import cache
from types import SimpleNamespace
from unittest import mock

from rnnprims.cuda.compiler import compile_kernel


def no_device_needed():
    """Numba asks for the device when it types a device function, but makes no use of the answer
    until the whole kernel is compiled, for the architecture that we name."""
    device = SimpleNamespace(compute_capability=(8, 0))
    return mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device)


@cache
def compiled(kernel, architecture):
    with no_device_needed():
        return compile_kernel(kernel, architecture)

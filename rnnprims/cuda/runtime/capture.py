"""What a call must do differently while its stream is captured into a CUDA graph.

A graph holds a copy of each launch's parameters, but only the address of the host memory that an
upload reads. No Python runs when it is replayed, so whatever must differ between replays has to
come from device memory.
"""

import functools

import numpy as np

from rnnprims.cuda.runtime.driver import Device
from rnnprims.cuda.runtime.memory import Buffer

# The graphs are other libraries', and nothing tells when they end, so these are never freed.
_recorded: dict[bytes, np.ndarray] = {}


def send(device: Device, address: int, array: np.ndarray, stream: int) -> None:
    """Uploads the values that `array` has now, in C order. It must not be pinned."""
    if device.is_capturing(stream):
        array = _recorded.setdefault(values := array.tobytes(), np.frombuffer(values, np.uint8))
    device.upload(address, np.ascontiguousarray(array), stream)


@functools.cache
def replay_counter(device: Device) -> Buffer:
    """A word that each replay mixes into its dropout seed, and then advances. Making it waits for
    the GPU, so it must exist before any capture."""
    return Buffer.holding(device, np.zeros(1, np.int64))

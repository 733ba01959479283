"""Compiles the executors of the CPU engine and of every host. The package's build runs this."""

from rnnprims.cpu.kernels import EXECUTORS
from rnnprims.hosts import device_rows, njit, python, xla
from rnnprims.hosts.c.executors import executors_source
from rnnprims.hosts.onnx_runtime import schema
from rnnprims.jit import executors
from rnnprims.runtime import cache


def load_executors() -> None:
    executors.load(python.call_from_python)
    for function in EXECUTORS.values():
        executors.load(function)
    executors.load(*schema.FUNCTIONS.values())
    executors.load(xla.handle, xla.registry_word)
    njit.load_executors()
    executors_source()
    device_rows.compiled_fill()


if __name__ == "__main__":
    load_executors()
    print(*cache.fetched)

"""Compiles the executors of the CPU engine and of every host. The package's build runs this."""

from rnnprims.cpu.kernels import EXECUTORS
from rnnprims.hosts import njit, python
from rnnprims.hosts.onnx_runtime import schema
from rnnprims.jit import executors


def load_executors() -> None:
    for function in (python.call_from_python, *EXECUTORS.values()):
        executors.load(function)
    executors.load(*schema.FUNCTIONS.values())
    njit.load_executors()


if __name__ == "__main__":
    load_executors()

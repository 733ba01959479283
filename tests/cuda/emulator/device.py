"""A stand-in for the driver's `Device`. All that lies above the driver runs unchanged."""

import contextlib
import ctypes
import functools
import random
import threading
import weakref
from unittest import mock

import numpy as np

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.runtime.recording import flatten
from rnnprims.cuda.tiling import CudaTarget
from tests.cuda.emulator.launch import INSTRUCTIONS, Launch
from tests.cuda.emulator.memory import Fault, GlobalMemory

_one_launch = threading.Lock()


def gpu(name, cores, shared_kb, l2_bytes):
    return CudaTarget(
        name=name,
        vector_bytes=16,
        tiles=(),
        l2_bytes=l2_bytes,
        cores=cores,
        device_name=f"emulated {name}",
        shared_bytes=shared_kb << 10,
        memory_bytes=80 << 30,
        cooperative=True,
    )


A100, H100 = gpu("sm_80", 108, 162, 40 << 20), gpu("sm_90", 132, 226, 50 << 20)
# So that small problems need several tiles for each team, and several chunks of time.
TINY = gpu("sm_90", 6, 99, 8 << 10)


def _unflatten(like, words):
    if not isinstance(like, tuple):
        return next(words)
    fields = [_unflatten(field, words) for field in like]
    return like._make(fields) if hasattr(like, "_make") else tuple(fields)


class EmulatedDevice:
    """`log` has (method, stream) for all work, with a kernel's name in place of "launch"."""

    def __init__(self, target=TINY, ordinal=0):
        self.target, self.ordinal = target, ordinal
        self.memory, self.log, self.loaded = GlobalMemory(), [], {}
        self._random, self._local = random.Random(0), threading.local()
        self._graph = None

    def __enter__(self):
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def __exit__(self, *exception):
        self._local.depth -= 1

    def _note(self, method, stream):
        if not getattr(self._local, "depth", 0):
            raise Fault(f"{method} without a current context")
        self.log.append((method, stream))

    @contextlib.contextmanager
    def capture(self):
        """Gives a function that replays the work within, which does not run now. As in CUDA, a
        launch keeps its parameters and a copy keeps only its addresses."""
        self._graph = graph = []
        try:
            yield lambda: [node() for node in graph]
        finally:
            self._graph = None

    def is_capturing(self, stream):
        return self._graph is not None

    def _submit(self, work, *arguments):
        if self._graph is None:
            work(*arguments)
        else:
            self._graph.append(functools.partial(work, *arguments))

    def _outside_capture(self, method):
        if self._graph is not None:
            raise Fault(f"{method} during a capture")

    def load(self, kernel):
        if kernel not in self.loaded:
            self._note("load", None)
            assert kernel.shared_bytes <= self.target.shared_bytes
            assert kernel.threads <= 1024 and kernel.threads % 32 == 0
            self.loaded[kernel] = len(list(flatten(kernel.parameters)))
        return self.loaded[kernel]

    def launch(self, kernel, function, grid, parameters, stream):
        self._note(kernel.name, stream)
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < grid[2] < 2**16, grid
        assert grid[1] % kernel.cluster == 0 and kernel.cluster <= self.target.cluster_blocks
        if kernel.cooperative and np.prod(grid) > self.target.cores:
            raise Fault(f"the blocks of {grid} cannot all be resident")
        self._start(kernel, function, grid, parameters)

    def _start(self, kernel, count, grid, parameters):
        pointers = (ctypes.POINTER(ctypes.c_int64) * count).from_address(parameters)
        with _one_launch:
            self._submit(self.execute, kernel, grid, [pointer[0] for pointer in pointers])

    def execute(self, kernel, grid, words):
        """Runs the kernel's own source, with twins in place of the instructions."""
        launch = Launch(self.memory, self._random, kernel, grid)
        arguments = _unflatten(kernel.parameters, iter(words))
        with mock.patch.multiple(ptx, **{name: getattr(launch, name) for name in INSTRUCTIONS}):
            launch.run(lambda: kernel.function(*arguments))

    def allocate(self, nbytes, stream):
        self._note("allocate", stream)
        if stream is None:
            self._outside_capture("allocate")
        return self.memory.allocate(max(nbytes, 1))

    def free(self, address, stream):
        self._note("free", stream)
        if not stream:
            self._outside_capture("free")
        if self._graph is None:  # a graph owns what it has allocated
            self.memory.free(address)

    def zero(self, address, nbytes, stream):
        self._note("zero", stream)
        self._submit(self.memory.bytes(address, nbytes).fill, 0)

    def copy(self, target, source, nbytes, stream):
        self._note("copy", stream)
        self._submit(np.copyto, *(self.memory.bytes(at, nbytes) for at in (target, source)))

    def upload(self, address, array, stream):
        self._note("upload", stream)
        self.memory.bytes(address, array.nbytes)
        self._submit(self._upload, address, weakref.ref(array))

    @staticmethod
    def _upload(address, source):
        if (array := source()) is None:
            raise Fault("a copy from host memory that has been freed")
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address, stream):
        self._note("download", stream)
        self.memory.bytes(address, array.nbytes)
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def synchronize(self, stream):
        self._note("synchronize", stream)
        self._outside_capture("synchronize")

    def order(self, earlier, later):
        self._note("order", (earlier, later))

    def owns(self, address):
        return address in self.memory


class DryDevice(EmulatedDevice):
    """Checks the shape of each launch, and runs none."""

    def _start(self, kernel, count, grid, parameters):
        pass

"""The host for a `MatrixPass` on the CPU. Its arrays are NumPy's or PyTorch's, and checked."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnprims.conf.layout import round_up
from rnnprims.conf.matrix import MatrixPass, MatrixSizes
from rnnprims.conf.target import host_target
from rnnprims.cpu import kernels
from rnnprims.cpu.matrix import threads_worth
from rnnprims.cpu.threading import pool
from rnnprims.runtime import memory
from rnnprims.runtime.parallelism import get_num_threads
from rnnprims.runtime.records import Symbol

_POOL = pool.POOL.ctypes.data


class CpuMatrixEntry:
    """See `engine.MatrixEntry`."""

    def __init__(self, plan: MatrixPass, like: Any) -> None:
        self._plan, self._target = plan, host_target()
        self._borrows = not isinstance(like, np.ndarray)
        if self._borrows:
            pool.find_openmp()
        address = kernels.resolve(self._target, Symbol("executor", "run_tiles"))
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)
        self._layout = functools.lru_cache(16)(self._new_layout)

    def _new_layout(self, sizes: MatrixSizes) -> tuple[int, int, int, list[int], dict[str, int]]:
        """The kernel, the most threads, each one's scratch, the job's last fields, the parts."""
        plan, lanes = self._plan, self._plan.lanes(self._target, sizes.u)
        kernel = kernels.resolve(self._target, Symbol("matrix", "run", (plan, lanes)))
        tiles, parts = sizes.tiles(lanes), plan.split(sizes, lanes, self._target.cores)
        chunk, nbytes = plan.scratch(sizes, lanes)
        nbytes = round_up(nbytes, memory.CACHE_LINE)
        worth = threads_worth(math.prod(tiles), sizes.i, sizes.t)
        most = min(worth, math.prod(parts.values()), max(plan.room(sizes) // nbytes, 1))
        return kernel, most, nbytes, [chunk, *sizes, *tiles, *parts.values()], parts

    def parts(self, sizes: MatrixSizes) -> dict[str, int]:
        return self._layout(sizes)[-1]

    def __call__(
        self, sizes: MatrixSizes, arrays: Sequence[Any], scalars: Sequence[float], reverse: bool,
        threads: int,
    ) -> None:  # fmt: skip
        kernel, most, nbytes, fields, _ = self._layout(sizes)
        threads = min(threads, get_num_threads(), most)
        scratch = np.empty(threads * nbytes + memory.CACHE_LINE, np.uint8)
        start = scratch.ctypes.data
        words = [
            kernel, _POOL, self._borrows, threads, start + -start % memory.CACHE_LINE, nbytes,
            *((sizes.t - 1, -1) if reverse else (0, 1)), *fields,
        ]  # fmt: skip
        for array in arrays:
            if self._borrows:
                words += array.data_ptr(), *array.stride()
            else:
                words += array.ctypes.data, *(stride // array.itemsize for stride in array.strides)
        self._run(struct.pack(f"{len(words)}q{len(scalars)}d", *words, *scalars))

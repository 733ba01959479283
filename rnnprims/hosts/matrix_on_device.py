"""The host for a `MatrixPass` on a GPU. Its arrays are checked, and of one kind."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from rnnprims.cells.matrix import LETTERS
from rnnprims.conf.layout import dtype_of
from rnnprims.conf.matrix import TILED, MatrixPass, MatrixSizes
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.matrix import matrix_kernel
from rnnprims.cuda.runtime.recording import Recording, flatten, variables
from rnnprims.hosts.device_arrays import backend_of
from rnnprims.runtime import forks

_WARPS_PER_CORE = 16
_FREE_BYTES = 16 << 20  # of scratch, which any call may have


class CudaMatrixEntry:
    """See `engine.MatrixEntry`."""

    def __init__(self, plan: MatrixPass, like: Any) -> None:
        self._plan, self._kernel = plan, matrix_kernel(plan)
        self._device = backend_of(like).device
        self._recording = functools.lru_cache(16)(self._record)

    @forks.prepares
    def _record(self, warps: int) -> Recording:
        recording, count = Recording(self._device), len([*flatten(self._kernel.parameters)])
        recording.launch(self._kernel, (warps,), *variables(count))
        return recording

    def parts(self, sizes: MatrixSizes) -> dict[str, int]:
        return dict.fromkeys(TILED, 1)

    def __call__(
        self, sizes: MatrixSizes, arrays: Sequence[Any], scalars: Sequence[float], reverse: bool,
        threads: int,
    ) -> None:  # fmt: skip
        plan, backend = self._plan, backend_of(arrays[0], self._device)
        chunk, nbytes = plan.scratch(sizes, WARP)
        room = max(plan.room(sizes), _FREE_BYTES)
        most = min(_WARPS_PER_CORE * backend.device.target.cores, max(room // nbytes, 1))
        warps = min(math.prod(sizes.tiles(WARP)), most)
        scratch = backend.temporary(warps * nbytes)
        start, count = (sizes.t - 1, -1) if reverse else (0, 1), plan.n_read
        with self._device:
            addresses = backend.locate([scratch, *arrays[:count]], True, False)
            addresses += backend.locate(arrays[count:], plan.is_backward, True)
        words = [addresses[0], nbytes, *start, chunk, *sizes]
        for kind, array, address in zip(plan.arrays, arrays, addresses[1:], strict=True):
            size = dtype_of(kind.dtype).itemsize
            strides = kind.strides([s // size for s in backend.strides(array)], sizes.of)
            words += address, *[strides.get(letter, 0) for letter in ("slot", *LETTERS)]
        words += map(format_of(plan.dtype).bits, scalars)
        with self._device:
            self._recording(warps).replay(words, backend.stream)
            backend.finish()

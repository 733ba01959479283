"""Arrays between pages that may not be touched."""

import ctypes
import mmap

import numpy as np

from rnnprims.runtime.backend import ArrayBackend

POISON = 0xFF  # a NaN in every floating-point type
_PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _protect(pages, access):
    assert _mprotect(pages.ctypes.data, len(pages), access) == 0


class Guards(ArrayBackend):
    """An array backend. Each array lies against the guard page before it or the one after it, as
    `rng` has it; on its other side, the rest of the page is poisoned."""

    def __init__(self, rng):
        self._rng = rng
        self._margins = []
        self._pages = {}  # by the address of their array

    def empty_bytes(self, nbytes):
        room = -(-nbytes // _PAGE) * _PAGE
        mapping = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
        _protect(mapping[:_PAGE], 0)
        _protect(mapping[-_PAGE:], 0)
        pages = mapping[_PAGE : _PAGE + room]
        pages.fill(POISON)
        start = (room - nbytes) * int(self._rng.integers(2))
        self._margins += [pages[:start], pages[start + nbytes :]]
        array = pages[start : start + nbytes]
        self._pages[array.ctypes.data] = pages
        return array

    def empty(self, shape, dtype):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.empty_bytes(nbytes).view(dtype).reshape(shape)

    def empty_matrix(self, shape, dtype):
        return np.moveaxis(self.empty((*shape[1:], shape[0]), dtype), -1, 0)

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    def seal(self, array):
        """From now on a write to this array is a crash."""
        if array.size:
            _protect(self._pages[array.ctypes.data], mmap.PROT_READ)
        return array

    def sealed_copy(self, array, transposed=False):
        copy = (self.empty_matrix if transposed else self.empty)(array.shape, array.dtype)
        copy[...] = array
        return self.seal(copy)

    def check_margins(self):
        assert all((margin == POISON).all() for margin in self._margins)

"""Tells whether a frozen module's weights are still those that it packed."""

import ctypes
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

_SPREAD, _PIECES = 16, 8
_WORD, _SMALL = 4, 1 << 14  # bytes. Comparing that many takes about as long as gathering a few
_address, _strides, _version = Tensor.data_ptr, Tensor.stride, attrgetter("_version")


class Watch:
    """A parameter is known by its address, strides and version, and by its elements, since a write
    through `.data`, NumPy or another process leaves the version as it is. Of a large one, only a
    few are read. Any other weight is computed for each call, as by pruning or an adapter, and is
    compared whole with a copy.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        parameters = [weight for weight in weights if isinstance(weight, nn.Parameter)]
        self._copies = {
            index: weight.detach().clone()
            for index, weight in enumerate(weights)
            if not isinstance(weight, nn.Parameter)
        }
        # While their memory is held, no other tensor can take one of these addresses.
        self._held = held = [parameter.detach() for parameter in parameters]
        self._marks = _marks(parameters)
        self._read = (_host_reader if all(p.is_cpu for p in held) else _device_reader)(held)
        self._elements = self._read()

    def are_unchanged(self, weights: Sequence[Tensor]) -> bool:
        if copies := self._copies:
            if not all(_is_same(copy, weights[index]) for index, copy in copies.items()):
                return False
            weights = [weight for index, weight in enumerate(weights) if index not in copies]
        # The elements are read only if the addresses still hold.
        return _marks(weights) == self._marks and self._read() in (self._elements, None)


def _marks(parameters: Sequence[Tensor]) -> list[object]:
    marks: list[object] = [*map(_address, parameters), *map(_strides, parameters)]
    try:
        return [*marks, *map(_version, parameters)]
    except RuntimeError:  # one that was made in inference mode has no version counter
        return [*marks, *(p._version for p in parameters if not p.is_inference())]


def _is_same(copy: Tensor, weight: Tensor) -> bool:
    if (copy.dtype, copy.device) != (weight.dtype, weight.device):
        return False
    return _is_captured(weight) or torch.equal(copy, weight)


def _is_captured(tensor: Tensor) -> bool:
    """Nothing may wait for the GPU while it records a graph."""
    return not tensor.is_cpu and torch.cuda.is_current_stream_capturing()


def _positions(parameter: Tensor) -> np.ndarray:
    """The elements to watch, by their flat index. Some are spread over rows and columns. The others
    are the largest and smallest of each piece, which clamping, scaling and pruning reach first."""
    count, golden_ratio = parameter.numel(), (5**0.5 - 1) / 2
    spread = (np.arange(_SPREAD) + np.arange(_SPREAD) * golden_ratio % 1) * count / _SPREAD
    positions, start = spread.astype(np.int64).tolist(), 0
    for piece in parameter.flatten().chunk(_PIECES):
        sizes = piece.abs()
        smallest = sizes.masked_fill(sizes == 0, torch.inf).argmin()
        positions += start + int(sizes.argmax()), start + int(smallest)
        start += len(piece)
    return np.unique(positions)


def _host_reader(parameters: Sequence[Tensor]) -> Callable[[], object]:
    """Small parameters are read whole. One gather serves all the others, from an array that spans
    their addresses."""
    words: list[np.ndarray] = []
    whole: list[ctypes.Array] = []
    for parameter in parameters:
        if parameter.nbytes <= _SMALL and parameter.is_contiguous():
            whole.append((ctypes.c_char * parameter.nbytes).from_address(parameter.data_ptr()))
            continue
        indices = np.unravel_index(_positions(parameter), parameter.shape)
        first = parameter.data_ptr() + np.dot(parameter.stride(), indices) * parameter.itemsize
        words += first // _WORD, (first + parameter.itemsize - 1) // _WORD
    if not words:
        return lambda: b"".join(whole)
    chosen = np.unique(np.concatenate(words))
    start, offsets = int(chosen[0]) * _WORD, chosen - chosen[0]
    interface = {"data": (start, True), "shape": (int(offsets[-1]) + 1,), "typestr": f"|u{_WORD}"}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
    return lambda: b"".join([*whole, memory[offsets]])


def _device_reader(parameters: Sequence[Tensor]) -> Callable[[], object]:
    """It waits for the device, or gives None where it must not."""
    positions = [torch.from_numpy(_positions(p)).to(p.device) for p in parameters]

    def read() -> bytes | None:
        if _is_captured(parameters[0]):
            return None
        elements = torch.cat([*map(torch.take, parameters, positions)])
        return elements.cpu().view(torch.uint8).numpy().tobytes()

    return read

"""The operation on the CPU engine. Compiled code checks the tensors and packs the weights, so
Python looks at them only after a refusal."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnprims.conf.blocking import reads_in_place
from rnnprims.conf.layout import round_up
from rnnprims.conf.regions import has_backward_aliases
from rnnprims.conf.target import LINE
from rnnprims.hosts.python import Framework
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime import memory
from rnnprims.runtime.backend import NUMPY, Array, ArrayBackend, Shape
from rnnprims.runtime.lazy import lazy
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.operation import Operation
from rnnprims.torch.storage import check_storage

_REALS = {np.dtype(name): getattr(torch, name) for name in ("float32", "float64")}


class _CpuTensors(ArrayBackend):
    """Inputs are tensors. What a call writes to is its own."""

    def convert(self, name: str, value: Any, dtype: np.dtype) -> Array:
        if not value.is_cpu:
            raise ValueError(f"{name}: expected a tensor on cpu, found one on {value.device}")
        if ARITHMETIC.get(value.dtype) is not _REALS[dtype]:
            raise TypeError(f"{name}: expected {_REALS[dtype]}, found {value.dtype}")
        if value.layout is not torch.strided:
            raise TypeError(f"{name}: expected a strided tensor, found {value.layout}")
        if value.dtype is _REALS[dtype] and value.is_contiguous() and not value.is_neg():
            return value
        check_storage(name, value)
        return value.to(_REALS[dtype]).contiguous().resolve_neg()

    def readable(self, name: str, value: Any, dtype: np.dtype, shape: Shape) -> Array:
        if value.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, found {tuple(value.shape)}")
        return value

    def check_bytes(self, name: str, value: Any, nbytes: int, writable: bool) -> Array:
        return value

    def check_apart(self, *arrays: object) -> None: ...


@functools.cache
def _framework(zeroes_buffers: bool) -> Framework:
    zeros = functools.partial(torch.zeros, dtype=torch.uint8, device="cpu")
    new_buffer = zeros if zeroes_buffers else NUMPY.empty_bytes
    return Framework(
        Tensor, _CpuTensors(), Tensor.new_empty, new_buffer, Tensor.is_neg, torch.get_num_threads
    )


class CpuOperation(Operation):
    _framework: Any = staticmethod(_framework)

    @lazy
    def _room(self) -> tuple[int, list[int], int]:
        """MR, where each gradient starts, and the buffer's size, or 0 if it cannot be used."""
        conf, item = PrimitiveDesc(self.desc, "backward").conf, self.dtype.itemsize
        sizes = (round_up(math.prod(shape) * item, LINE) for shape in self.blueprint.shapes)
        *starts, end = itertools.accumulate(sizes, initial=0)
        layout = conf.weights_layout.for_one_pass(backward=True)
        size = max(end, layout.size - layout.start) * has_backward_aliases(conf)
        return len(conf.target.tiles), starts, size

    def _gradient_room(self, x: Tensor, batch_sizes: Any) -> tuple[Array, Any]:
        """See `has_backward_aliases`. Weights that are read in place need no such room, and the
        allocator recycles separate gradients sooner than one buffer."""
        mr, starts, size = self._room
        if size <= memory.FEW_BYTES:
            return None, None
        steps = 1 if self._y else x.shape[self.desc.batch_first and x.dim() == 3]
        steps = steps if batch_sizes is None else len(batch_sizes)
        if not steps or reads_in_place(mr, steps, x.numel() // self.desc.input_size // steps):
            return None, None
        room, real = memory.aligned_empty(size), np.dtype(self.desc.dtype)
        places = zip(self.blueprint.shapes, starts, strict=True)
        return room, tuple([np.ndarray(shape, real, room, start) for shape, start in places])

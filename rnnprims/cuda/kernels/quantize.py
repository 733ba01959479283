"""The kernels that quantize whole arrays: an int8 layer's input, and the static scheme's data."""

import functools
from typing import Any

import numpy as np

from rnnprims.conf.regions import SCALE_BYTES
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.formats import NumberFormat
from rnnprims.cuda.kernels.int8 import Scheme
from rnnprims.cuda.kernels.rows import Batch, RingRef, SequenceRef, at_step, live_row
from rnnprims.cuda.kernels.rowwise import THREADS, own_row


@functools.cache
def quantize_input_kernel(form: NumberFormat) -> CudaKernel:
    """Stores the quantized values and the scale of each row of a layer's input, for steps `start`
    to `stop`. A warp takes a row."""
    real, size = form.real, form.itemsize
    include = unrolled(lambda largest, at: int8.largest_of(largest, [ptx.load(real, at)]))
    in_warp = unrolled(lambda largest: int8.largest_in_group((largest,), WARP)[0])
    scale_of = unrolled(lambda scheme, largest: int8.row_scale(form, scheme, largest))

    @unrolled
    def quantize_four(scheme: Scheme, largest: Any, x: int, k: int, width: int) -> Any:
        values = [ptx.load(real, x + (k + more) * size, k + more < width) for more in range(4)]
        return int8.quantize(form, scheme, largest, values)[0]

    @kernel(form, THREADS)
    def quantize_input(
        batch: Batch, start: int, stop: int, source: SequenceRef, scheme: Scheme, target: RingRef
    ) -> None:
        step, row, lane = own_row(batch, start)
        x, largest = live_row(source, row, step, step < stop), real(0)
        if x == 0:
            return
        for k in range(lane, source.width, WARP):
            largest = include(largest, x + k * size)
        largest, address = in_warp(largest), at_step(target, row.direction, step, row.rank)
        ptx.store(address - SCALE_BYTES, scale_of(scheme, largest), lane == 0)
        for k in range(4 * lane, source.width, 4 * WARP):
            ptx.store(address + k, quantize_four(scheme, largest, x, k, source.width))

    return quantize_input


@functools.cache
def convert_static_kernel(source_dtype: str, target_dtype: str) -> CudaKernel:
    """Converts between the static scheme's uint8 and float32. A float32 source is quantized first,
    even if the target is float32. A missing source stands for 0. A thread takes one element."""
    given, wanted = np.dtype(source_dtype), np.dtype(target_dtype)

    @unrolled
    def convert_element(scheme: Scheme, source: int, target: int, index: int) -> None:
        number = ptx.load(given.type, source + index * given.itemsize, source != 0)
        is_quantized = given == np.uint8
        quantized = (
            ptx.convert(np.float32, number)
            if is_quantized
            else int8.quantize_static(scheme, number)
        )
        if wanted == np.uint8:
            result = ptx.convert(np.uint8, quantized)
        else:
            result = ptx.select(
                source != 0, int8.dequantize_static(scheme, quantized), np.float32(0)
            )
        ptx.store(target + index * wanted.itemsize, result)

    @kernel((source_dtype, target_dtype), THREADS)
    def convert_static(scheme: Scheme, source: int, target: int, count: int) -> None:
        index = ptx.block_index()[0] * THREADS + ptx.thread_index()
        if index < count:
            convert_element(scheme, source, target, index)

    return convert_static

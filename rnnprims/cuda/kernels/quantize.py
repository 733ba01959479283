"""The kernels that round whole arrays for int8: a layer's input, and the static scheme's data."""

import functools
from typing import Any

import numpy as np

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import Kernel, kernel, unrolled
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels import int8 as codes
from rnnprims.cuda.kernels.formats import Format
from rnnprims.cuda.kernels.int8 import SCALE_BYTES, Scheme
from rnnprims.cuda.kernels.rows import Batch, Ring, Source, at_step, source_row, split_index
from rnnprims.cuda.kernels.rowwise import THREADS, row_and_lane

__all__: list[str] = []


@functools.cache
def round_input_kernel(form: Format) -> Kernel:
    """The codes and the scale of each row of a layer's input, for steps `start` to `stop`. A warp
    takes a row, and the grid's y is the direction."""
    real, size = form.real, form.itemsize
    include = unrolled(lambda largest, at: codes.largest_of(largest, [ptx.load(real, at)]))
    in_warp = unrolled(lambda largest: codes.largest_in_group((largest,), WARP)[0])
    scale_of = unrolled(lambda scheme, largest: codes.row_scale(form, scheme, largest))

    @unrolled
    def four_codes(scheme: Scheme, largest: Any, x: int, k: int, width: int) -> Any:
        values = [ptx.load(real, x + (k + more) * size, k + more < width) for more in range(4)]
        return codes.encode(form, scheme, largest, values)[0]

    @kernel(form, THREADS)
    def round_input(
        batch: Batch, start: int, stop: int, source: Source, scheme: Scheme, target: Ring
    ) -> None:
        (index, lane), direction = row_and_lane(), ptx.block_index()[1]
        step, row = split_index(batch, direction, start * batch.size + index)
        x, largest = source_row(source, row, step, step < stop), real(0)
        if x == 0:
            return
        for k in range(lane, source.width, WARP):
            largest = include(largest, x + k * size)
        largest, address = in_warp(largest), at_step(target, direction, step, row.rank)
        ptx.store(address - SCALE_BYTES, scale_of(scheme, largest), lane == 0)
        for k in range(4 * lane, source.width, 4 * WARP):
            ptx.store(address + k, four_codes(scheme, largest, x, k, source.width))

    return round_input


@functools.cache
def recode_kernel(source_dtype: str, target_dtype: str) -> Kernel:
    """Converts between the static scheme's uint8 codes and float32 values, which it puts on the
    scheme's grid. A missing source stands for the value 0. A thread takes one element."""
    given, wanted = np.dtype(source_dtype), np.dtype(target_dtype)

    @unrolled
    def recode_element(scheme: Scheme, source: int, target: int, index: int) -> None:
        number = ptx.load(given.type, source + index * given.itemsize, source != 0)
        is_code = given == np.uint8
        code = ptx.convert(np.float32, number) if is_code else codes.static_code(scheme, number)
        if wanted == np.uint8:
            result = ptx.convert(np.uint8, code)
        else:
            result = ptx.select(source != 0, codes.static_value(scheme, code), np.float32(0))
        ptx.store(target + index * wanted.itemsize, result)

    @kernel((source_dtype, target_dtype), THREADS)
    def recode(scheme: Scheme, source: int, target: int, count: int) -> None:
        index = ptx.block_index()[0] * THREADS + ptx.thread_index()
        if index < count:
            recode_element(scheme, source, target, index)

    return recode

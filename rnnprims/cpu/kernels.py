"""The generated kernels that a problem needs, each compiled on first use."""

import functools
from collections.abc import Callable

import numpy as np

from rnnprims.cells.program import Program
from rnnprims.conf.target import Target, runs_natively
from rnnprims.cpu.codegen import native
from rnnprims.cpu.codegen.dot import TransposedDot, dot_for
from rnnprims.cpu.codegen.microkernel import emit_gemm
from rnnprims.cpu.codegen.postgemm import emit_stages
from rnnprims.cpu.codegen.quantize import emit_codes
from rnnprims.cpu.codegen.rows import emit_rows
from rnnprims.cpu.records import Kernels

__all__: list[str] = []


def row_kernels(target: Target, dtype: str) -> Callable[[str], int]:
    key = repr((target.vector_bytes, dtype))
    return native.load("rows", key, lambda module: emit_rows(module, target, dtype))


def code_kernels(target: Target) -> Callable[[str], int]:
    return native.load("codes", target.name, lambda module: emit_codes(module, target))


@functools.cache  # which also keeps the tables alive
def _gemm_tables(target: Target, dtype: str, a_is_panel: bool) -> np.ndarray:
    emulate = not runs_natively(target)
    dot = TransposedDot(target, dtype) if a_is_panel else dot_for(target, dtype, emulate)
    key = repr((target.name, target.tiles, dtype, a_is_panel))
    address = native.load("gemm", key, lambda module: emit_gemm(module, dot))
    by_rows = [address(f"gemm_{rows + 1}") for rows in range(len(target.tiles))]
    return np.array([by_rows, target.tiles], np.int64)


def gemm_kernels(target: Target, dtype: str, a_is_panel: bool = False) -> Kernels:
    by_rows, tile_panels = _gemm_tables(target, dtype, a_is_panel)
    return Kernels(
        by_rows=by_rows.ctypes.data, tile_panels=tile_panels.ctypes.data, max_rows=len(by_rows)
    )


def stage_kernels(program: Program, dtype: str, backward: bool) -> list[int]:
    key = repr((program.listing, dtype, backward))
    address = native.load("cell", key, lambda module: emit_stages(module, program, dtype, backward))
    return [address(f"stage_{index}") for index in range(len(program.stages))]

"""Finds the function behind a plan's `Symbol`. Each library is compiled on first use."""

import functools
from collections.abc import Callable
from typing import Any

from rnnprims.conf.layout import BY_COLUMNS, BY_ROWS
from rnnprims.conf.target import Target, runs_natively
from rnnprims.cpu import backward, chain, grid, matrix, pack
from rnnprims.cpu.codegen.amx import emit_amx_gemm
from rnnprims.cpu.codegen.dot import dot_for
from rnnprims.cpu.codegen.in_place import emit_by_columns, emit_by_rows
from rnnprims.cpu.codegen.matrix import emit_matrix
from rnnprims.cpu.codegen.microkernel import emit_gemm
from rnnprims.cpu.codegen.postgemm import emit_stages
from rnnprims.cpu.codegen.quantize import emit_quantize
from rnnprims.cpu.codegen.recurrence import emit_recurrence
from rnnprims.cpu.codegen.rows import emit_rows
from rnnprims.cpu.threading import sharing
from rnnprims.jit import executors, native
from rnnprims.runtime.records import Symbol

# Those that a plan names. Each is compiled apart, with all that it calls.
_GRIDS = grid.forward, backward.backward, chain.run_chain
EXECUTORS = {f.__name__: f for f in (*_GRIDS, pack.pack, sharing.share, matrix.run_tiles)}


def library(
    target: Target, name: str, variant: Any, is_native: bool
) -> tuple[object, Callable[[Any], None]]:
    """What determines the library, and its emitter. Unless the machine that will run it `is_native`
    to the target, plain IR stands in for the target's instructions."""
    if name == "rows":
        return (target.vector_bytes, variant), lambda module: emit_rows(module, target, variant)
    if name == "quantize":
        return (target.name, is_native), lambda module: emit_quantize(module, target, is_native)
    if name == "cell":
        return (variant[0].listing, *variant[1:]), lambda module: emit_stages(module, *variant)
    if name == "small":
        key = target.tiles, target.vector_bytes, variant.program.listing, *variant[1:]
        return key, lambda module: emit_recurrence(module, target, variant)
    if name == "matrix":
        return (variant[0].listing, variant[1]), lambda module: emit_matrix(module, *variant)
    if name == "amx":
        dot = dot_for(target, variant, not is_native)
        return (variant, dot.emulate), lambda module: emit_amx_gemm(module, dot)
    product, a_is_transposed = variant
    if in_place := {BY_COLUMNS: emit_by_columns, BY_ROWS: emit_by_rows}.get(product):
        return (target.name, product), lambda module: in_place(module, target)
    dot = dot_for(target, product, not is_native, a_is_transposed)
    key = target.name, target.tiles, variant, dot.emulate
    return key, lambda module: emit_gemm(module, dot, name == "half")


@functools.lru_cache(256)
def resolve(target: Target, symbol: Symbol) -> int:
    """Keep the address itself for as long as the code may run: see `native.lease`."""
    if symbol.library == "executor":
        return executors.load(EXECUTORS[symbol.name])[0]
    key, emit = library(target, symbol.library, symbol.variant, runs_natively(target))
    return native.lease(symbol.library, repr(key), lambda: native.emitted(emit), symbol.name)

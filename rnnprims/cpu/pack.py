"""Packs plain weights, in whatever memory order they come, tile by tile."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from rnnprims.conf.layout import WeightsLayout, axes_strides
from rnnprims.conf.target import LINE, host_target
from rnnprims.cpu import kernels
from rnnprims.cpu.codegen.intrinsics import Record, address_of, as_array, at, call, local
from rnnprims.cpu.gemm import ceil_div
from rnnprims.cpu.jit import Address, entry, helper, task
from rnnprims.cpu.threading import pool as threads
from rnnprims.cpu.threading.pool import Pool
from rnnprims.runtime import forks, parallelism

__all__: list[str] = []

FORWARD, TRANSPOSES, BOTH = 1, 2, 3  # halves of a training layout
_BYTES_PER_THREAD = 256 << 10
_BYTES_WORTH_WAKING = 2 << 20


class _Packer(Record):
    pool: Pool
    task: int
    itemsize: int
    copy_tile: int
    transpose_tile: int
    store_row: int
    pieces: int  # array of _Piece
    n_pieces: int


class _Piece(Record):
    """A `Placement` of the array that is being packed."""

    gate: int
    depth: int
    units: int
    offset: int
    k_block: int
    k_step: int
    unit_block: int
    unit_step: int


class _Job(Record):
    packer: int
    packed: int
    source: int
    k_stride: int
    gate_stride: int
    unit_stride: int


@helper
def _pack_tile(packer: _Packer, job: _Job, piece: _Piece, k: int, unit: int) -> None:
    """The tile that starts at block `k` of the depth and block `unit` of the units."""
    item = packer.itemsize
    side = LINE // item
    source = job.source + piece.gate * job.gate_stride
    source += (k * job.k_stride + unit * job.unit_stride) * side
    target = job.packed + piece.offset + k * piece.k_block + unit * piece.unit_block
    # Name the axes by the source's order: `inner` is the one to read along.
    outer = min(side, piece.depth - k * side), job.k_stride, piece.k_step
    inner = min(side, piece.units - unit * side), job.unit_stride, piece.unit_step
    if job.unit_stride != item:
        outer, inner = inner, outer
    (rows, row_stride, row_step), (columns, column_stride, column_step) = outer, inner
    if rows == side and columns == side and column_stride == item:
        kernel = packer.copy_tile if column_step == item else packer.transpose_tile
        call(kernel, target, source, row_stride)
        return
    for row in range(rows):
        call(
            packer.store_row,
            target + row * row_step,
            column_step,
            source + row * row_stride,
            columns,
        )


@task
def _pack_pieces(job_address: int, thread: int, counters: int) -> None:
    job = at(_Job, job_address, 0)
    packer = at(_Packer, job.packer, 0)
    side = LINE // packer.itemsize
    along_units = job.unit_stride == packer.itemsize
    item, mine = 0, threads.next_item(counters, -1)
    for index in range(packer.n_pieces):
        piece = at(_Piece, packer.pieces, index)
        depth, units = ceil_div(piece.depth, side), ceil_div(piece.units, side)
        # An item is a strip of whole source rows, which the prefetchers can follow.
        for strip in range(depth if along_units else units):
            if item == mine:
                for tile in range(units if along_units else depth):
                    k, unit = (strip, tile) if along_units else (tile, strip)
                    _pack_tile(packer, job, piece, k, unit)
                mine = threads.next_item(counters, mine)
            item += 1


@entry
def _pack(
    packer_address: Address,
    packed: Address,
    source: Address,
    k_stride: int,
    gate_stride: int,
    unit_stride: int,
    n_threads: int,
    worth_waking: int,
    borrow: int,
) -> None:
    packer, job = at(_Packer, packer_address, 0), local(_Job)
    job.packer, job.packed, job.source = packer_address, packed, source
    job.k_stride, job.gate_stride, job.unit_stride = k_stride, gate_stride, unit_stride
    shared = threads.reserve(packer.pool, n_threads, worth_waking, borrow)
    threads.run(packer.pool, n_threads if shared else 1, packer.task, address_of(job))
    if shared:
        threads.release(packer.pool)


@functools.lru_cache(maxsize=64)
@forks.prepares
def _packers(layout: WeightsLayout, halves: int) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """For each cell and plain weight: its `_Packer`, and the pieces that that points to."""
    rows = kernels.row_kernels(host_target(), layout.dtype)
    _ = _pack.compiled  # while a fork must wait
    packers = []
    for cell, shapes in enumerate(layout.shapes):
        placements = [
            placement
            for placement in layout.placements(cell)
            if halves & (FORWARD if placement.offset < layout.transposes_offset else TRANSPOSES)
        ]
        tables = {}
        for name, _ in shapes:
            pieces = np.array([p[1:] for p in placements if p.name == name], np.int64)
            if not len(pieces):
                continue
            packer = _Packer(
                pool=threads.the_pool(),
                task=_pack_pieces.address,
                itemsize=layout.itemsize,
                copy_tile=rows("copy_tile"),
                transpose_tile=rows("transpose_tile"),
                store_row=rows("store"),
                pieces=pieces.ctypes.data,
                n_pieces=len(pieces),
            )
            tables[name] = as_array([packer]), pieces
        packers.append(tables)
    return packers


def pack(
    layout: WeightsLayout,
    weights: Sequence[Mapping[str, np.ndarray]],
    packed: Address,
    halves: int = BOTH,
) -> None:
    """Fills `packed`, but for its padding. `weights` have the layout's shapes and dtype."""
    allowance = parallelism.allowance()
    if allowance < 0:
        threads.find_openmp()
    for tables, plain in zip(_packers(layout, halves), weights, strict=True):
        for name, (packer, _) in tables.items():
            array = plain[name]
            strides = axes_strides(name, array.strides)
            if array.itemsize not in strides[::2]:
                array = array.copy()  # even if contiguous: an axis of length 1 has any stride
                strides = axes_strides(name, array.strides)
            n_threads = min(abs(allowance), 1 + array.nbytes // _BYTES_PER_THREAD)
            waking = array.nbytes > _BYTES_WORTH_WAKING
            _pack.compiled(packer, packed, array, *strides, n_threads, waking, allowance < 0)

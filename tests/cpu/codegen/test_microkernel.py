"""Each micro-kernel alone, against its contract. Small integers make every sum exact."""

import ctypes
import itertools

import numpy as np
import pytest

from rnnprims.conf.layout import dtype_of, round_up
from rnnprims.conf.target import INSTRUCTION_SETS, LINE
from rnnprims.cpu import kernels
from rnnprims.cpu.codegen.dot import SCALE_BYTES, IntegerDot
from rnnprims.cpu.codegen.microkernel import MicroTile
from rnnprims.runtime.records import Linked, Symbol
from tests.support.schedules import GEOMETRIES, INTEGER_SETS

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64)
K_SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 35]
UNTOUCHED = -12345


def multiply(target, dtype, rows, a, a_stride, panels, k, start, transposed=False):
    kernel = KERNEL(kernels.resolve(target, Symbol("gemm", f"gemm_{rows}", (dtype, transposed))))
    return run_kernel(kernel, rows, a, a_stride, panels, k, start)


def run_kernel(kernel, rows, a, a_stride, panels, k, start):
    """In place if `start` has `rows` rows, and else from its one."""
    c = np.full((rows + 1, start.shape[1] + 3), UNTOUCHED, start.dtype)
    if len(start) == rows:
        c[:rows, :-3] = start
    c_in, c_in_stride = (c, c.strides[0]) if len(start) == rows else (start, 0)
    tile = MicroTile(
        a=a, a_stride=a_stride, b=panels, panel_bytes=panels[0].nbytes, k=k, panels=len(panels),
        c_in=c_in, c_in_stride=c_in_stride, c=c, c_stride=c.strides[0],
        prefetch=0, prefetch_step=LINE, a_step=LINE,
    )  # fmt: skip
    linked = Linked(tile)
    kernel(linked.address)
    assert (c[rows] == UNTOUCHED).all()
    assert (c[:, -3:] == UNTOUCHED).all()
    return c[:rows, :-3]


def as_panels(b, block, group):
    """(k, columns) as (panel, step, column, k within the step), a step longer than needed."""
    padded = np.zeros((round_up(len(b) + 1, group), b.shape[1]), b.dtype)
    padded[: len(b)] = b
    return padded.reshape(-1, group, b.shape[1] // block, block).transpose(2, 0, 3, 1).copy()


def tiles(target):
    """(rows, panels, k, rows of the start): every tile, and each way to have panels left."""
    for rows, widest in enumerate(target.tiles, start=1):
        for panels, k in itertools.product(range(1, 2 * widest + 2), K_SIZES):
            yield rows, panels, k, (1, rows)[(panels + k) % 2]


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [(dtype, False) for dtype in ("float32", "float64", "bfloat16", "float16")]
    + [("float32", True), ("float64", True)],
)
@pytest.mark.parametrize("name", GEOMETRIES)
def test_floating_point_tiles(name, dtype, transposed):
    target, rng = INSTRUCTION_SETS[name], np.random.default_rng(0)
    real = np.dtype(dtype if dtype == "float64" else "float32")
    block = LINE // real.itemsize
    for rows, panels, k, starts in tiles(target):
        a, b, start = (
            rng.integers(-9, 10, shape).astype(real)
            for shape in ((block, k + 1), (k, panels * block), (starts, panels * block))
        )
        a[:, k] = np.nan
        packed = as_panels(b.astype(dtype_of(dtype)), block, 2 if dtype == "bfloat16" else 1)
        given = a.T.copy() if transposed else a
        c = multiply(target, dtype, rows, given, a.strides[0], packed, k, start, transposed)
        assert (c == start + a[:rows, :k] @ b).all(), (rows, panels, k)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["avx2", "neon", "portable"])
def test_half_tiles_leave_the_rest_of_the_panel_alone(name, transposed):
    target, rng = INSTRUCTION_SETS[name], np.random.default_rng(0)
    for rows, k in itertools.product(range(1, target.half_mr + 1), K_SIZES):
        a, b, start = (rng.integers(-9, 10, (n, 16)).astype("float32") for n in (k + 1, k, rows))
        symbol = Symbol("half", f"gemm_{rows}", ("float32", transposed))
        given, kernel = a if transposed else a.T.copy(), KERNEL(kernels.resolve(target, symbol))
        c = run_kernel(kernel, rows, given, 4 * len(a), as_panels(b, 16, 1), k, start)
        assert (c == start + a.T[:rows, :k] @ b * (np.arange(16) < 8)).all(), (rows, k)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_terms_are_added_in_order(name):
    """2**24 + 1 rounds to 2**24, so any other order or any partial sum shows."""
    target, a = INSTRUCTION_SETS[name], np.array([2**24, *[1] * 15, -(2**24), 3], np.float32)
    for rows, widest in enumerate(target.tiles, start=1):
        b = np.ones((len(a), 16 * (widest + 1)), np.float32)
        c = multiply(target, "float32", rows, a, 0, as_panels(b, 16, 1), len(a), 0 * b[:1])
        assert (c == 3).all()


@pytest.mark.parametrize("name", GEOMETRIES)
def test_every_finite_float16_weight_is_widened_exactly(name):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    b = halves[np.isfinite(halves)][None]
    one, zeros = np.ones(1, np.float32), np.zeros(b.shape, np.float32)
    c = multiply(INSTRUCTION_SETS[name], "float16", 1, one, 0, as_panels(b, 16, 1), 1, zeros)
    assert (c == b).all()


def int8_problem(target, rng, rows, panels, k, starts):
    """a and the panels as the kernels take them, the start, and the result."""
    group = target.int8_group
    # Half of the values are the extremes, which saturate a 16-bit sum.
    a, b = (
        rng.integers(-256, 256, shape).clip(-128, 127)
        for shape in ((rows, round_up(k + 1, 4)), (k, panels * 16))
    )
    row_scales = 2 ** rng.integers(0, 2, (rows, 1)).astype(np.float32)
    scales = 2 ** rng.integers(0, 2, panels * 16).astype(np.float32)
    start = rng.integers(-9, 10, (starts, panels * 16)).astype(np.float32)
    stored = (a + IntegerDot(target, "int8", False).bias).astype(f"u{4 // group}")
    given = np.hstack([row_scales.view(np.uint8), stored.view(np.uint8)])
    assert given.shape[1] == SCALE_BYTES + stored[0].nbytes
    pieces = scales, b.sum(axis=0, dtype=np.int32), as_panels(b.astype(np.int8), 16, group)
    packed = np.hstack([piece.reshape(panels, -1).view(np.uint8) for piece in pieces])
    return given, packed, start, start + a[:, :k] @ b * row_scales * scales


@pytest.mark.parametrize("name", INTEGER_SETS)
def test_int8_tiles_sum_exactly(name):
    target, rng = INSTRUCTION_SETS[name], np.random.default_rng(0)
    for rows, panels, k, starts in tiles(target):
        a, packed, start, expected = int8_problem(target, rng, rows, panels, k, starts)
        c = multiply(target, "int8", rows, a, a.strides[0], packed, k, start)
        assert (c == expected).all(), (rows, panels, k)

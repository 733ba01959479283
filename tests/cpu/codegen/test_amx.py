"""The AMX kernels: on a stand-in for the tile registers, and on the CPU's own if it has them."""

import ctypes
import itertools
import os

import numpy as np
import pytest
from llvmlite import ir
from ml_dtypes import bfloat16

import rnnprims as rp
from rnnprims.conf.rnn import can_use_amx
from rnnprims.conf.target import INSTRUCTION_SETS, LINE, runs_natively
from rnnprims.cpu.codegen.amx import emit_amx_gemm
from rnnprims.cpu.codegen.dot import dot_for
from rnnprims.cpu.codegen.vector import Kernel, intrinsic
from rnnprims.jit import native
from tests.cpu.codegen.test_microkernel import KERNEL, as_panels, int8_problem, run_kernel
from tests.support import isolation
from tests.support.problems import assert_same_bits
from tests.support.schedules import geometry

AMX = INSTRUCTION_SETS["avx512_amx"]
# (rows, panels, k): both heights, each way to have panels left, and K around whole tiles.
TILES = list(
    itertools.product([1, 5, 16, 17, 32], range(1, 8), [0, 1, 7, 31, 32, 33, 63, 64, 65, 128, 150])
)


@pytest.fixture
def amx():
    if not runs_natively(AMX):
        pytest.skip("needs a CPU with AMX")


@pytest.fixture(params=[True, False], ids=["stand-in", "native"])
def emulate(request):
    if not request.param:
        request.getfixturevalue("amx")
    return request.param


def kernels_for(product, emulate):
    dot = dot_for(AMX, product, emulate)
    key, emit = repr((product, emulate)), lambda module: emit_amx_gemm(module, dot)
    find = native.load("amx", key, lambda: native.emitted(emit))
    return lambda rows: KERNEL(find(f"gemm_{rows}"))


def test_bfloat16_tiles(emulate):
    kernel, rng = kernels_for("pairs", emulate), np.random.default_rng(0)
    for rows, panels, k in TILES:
        a, b, start = (
            rng.integers(-9, 10, shape).astype(np.float32)
            for shape in ((rows, k + 34), (k, panels * 16), ((1, rows)[panels % 2], panels * 16))
        )
        a[:, k:], a[:, k + k % 2 :] = 0, np.nan  # a row is padded to a whole pair
        given, packed = a.astype(bfloat16), as_panels(b.astype(bfloat16), 16, 2)
        packed[:, (k + 1) // 2 :] = np.nan
        c = run_kernel(kernel(rows), rows, given, given.strides[0], packed, k, start)
        assert (c == start + a[:, :k] @ b).all(), (rows, panels, k)


def test_int8_tiles_sum_exactly(emulate):
    kernel, rng = kernels_for("int8", emulate), np.random.default_rng(0)
    for rows, panels, k in TILES:
        a, packed, start, expected = int8_problem(AMX, rng, rows, panels, k, (1, rows)[panels % 2])
        c = run_kernel(kernel(rows), rows, a, a.strides[0], packed, k, start)
        assert (c == expected).all(), (rows, panels, k)


def test_int8_has_the_bits_of_the_vector_kernels():
    x, results = np.random.default_rng(0).standard_normal((3, 37, 70), np.float32), []
    for name in ("avx512_amx", "avx512_vnni"):
        with geometry(name):
            results.append(rp.GRU(70, 83, 2, seed=0).quantize()(x))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"weights_dtype": "bfloat16"}, True),
        ({"weights_dtype": "int8"}, True),
        ({"dtype": "float64"}, False),
        ({"weights_dtype": "float16"}, False),
        ({"weights_dtype": "int16"}, False),
    ],
)
def test_only_weights_that_amx_multiplies_ask_for_it(options, expected):
    assert can_use_amx(rp.RnnDesc(rp.cells.Lstm(), 8, 8, fpmath="bf16", **options)) == expected


@isolation.isolated
def test_a_wider_int8_problem_loads_no_more_code():
    with geometry("avx512_amx"):
        rp.GRU(4, 4).quantize()(np.ones((1, 1, 4)))
        loaded = set(native._loaded)
        rp.GRU(70, 70).quantize()(np.ones((1, 9, 70)))
    assert set(native._loaded) == loaded


@pytest.mark.parametrize(
    ("width", "options", "products"),
    [
        (8, {"fpmath": "bf16", "skip_input": True}, "bfloat16 from 1 row(s)"),
        (64, {"weights_dtype": "int8"}, "int8 from 5 row(s)"),
        (63, {"weights_dtype": "int8"}, None),
        (64, {"weights_dtype": "bfloat16"}, None),
    ],
)
def test_a_printed_descriptor_says_what_runs_on_amx(width, options, products):
    with geometry("avx512_amx"):
        text = str(rp.PrimitiveDesc(rp.RnnDesc(rp.cells.Lstm(), width, 8, **options)))
    found = [line for line in text.splitlines() if line.startswith("amx")]
    assert found == [f"amx      tiles up to 16x64 and 32x32, for {products}"] * bool(products)


@pytest.mark.usefixtures("amx")
def test_another_librarys_tile_configuration_survives_a_call():
    def emit(module):
        for name in ("ldtilecfg", "sttilecfg"):
            with Kernel(module, name, "*configuration") as kernel:
                intrinsic(f"llvm.x86.{name}", ir.VoidType(), *kernel.args)

    find = native.load("test", "tile configuration", lambda: native.emitted(emit))
    load, store = KERNEL(find("ldtilecfg")), KERNEL(find("sttilecfg"))
    theirs, found, released = np.zeros((3, LINE), np.uint8)
    theirs[[0, 16, 48]] = 1, 32, 3
    net = rp.LSTM(8, 8, fpmath="bf16")
    for configuration in (theirs, released):
        load(configuration.ctypes.data)
        net(np.ones((2, 3, 8), np.float32))
        store(found.ctypes.data)
        assert (found == configuration).all()


def small_signal_stack_beside(first):
    """Prints whether Linux took a signal stack that is too small for AMX, and what runs."""
    os.environ.pop("RNNPRIMS_ISA", None)
    x, stack = np.ones((2, 9, 8), np.float32), np.empty(8192, np.uint8)
    rp.LSTM(8, 8, fpmath=first)(x)
    description = (ctypes.c_size_t * 3)(stack.ctypes.data, 0, stack.nbytes)
    is_taken = ctypes.CDLL(None).sigaltstack(description, None) == 0
    net = rp.LSTM(8, 8, fpmath="bf16")
    assert np.isfinite([net(x)[0], net.quantize()(x)[0]]).all()
    print(is_taken, rp.PrimitiveDesc(net.desc).conf.target.name)


@pytest.mark.usefixtures("amx")
@pytest.mark.parametrize(
    ("first", "printed"), [("strict", "True avx512_vnni"), ("bf16", "False avx512_amx")]
)
def test_float32_does_not_ask_for_amx_and_a_refusal_leaves_the_vector_kernels(first, printed):
    assert printed in isolation.run(small_signal_stack_beside, first=first)

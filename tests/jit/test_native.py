"""Loading machine code into a process whose address space is crowded, and what it costs."""

import gc
import mmap

import llvmlite.binding as llvm
import numpy as np
import psutil
import pytest
from llvmlite import ir

import rnnprims as rp
from rnnprims import reference
from rnnprims.cpu import kernels
from rnnprims.jit import intrinsics, native
from rnnprims.jit.intrinsics import WORD
from tests.support import isolation
from tests.support.isolation import isolated
from tests.support.problems import assert_close


@pytest.mark.posix
@isolated
def test_kernels_load_when_the_only_near_page_is_far_from_the_next():
    x, held = np.ones((2, 1, 3)), []
    rp.RNN(3, 4)(x)
    for net in (rp.LSTM(3, 4), rp.GRU(3, 4, dtype="float64"), rp.GRU(3, 4).astype("float16")):
        # One free page, 3 GiB away from all the others.
        pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(3000)]
        held += [pages, np.empty(3 << 30, "u1")]
        pages.pop(0).close()
        assert_close(net(x), reference.forward(net.desc, net.weights, x), 1e-5)


class Scaled(rp.cells.Cell):
    gates = ("candidate",)

    def __init__(self, factor):
        self.factor = factor

    def equations(self, step):
        return rp.cells.tanh(*step.sums(step.h)) * self.factor


def bytes_kept_by_each_new_cell():
    resident, first = [], rp.Network(Scaled(3), 1, 1, seed=0).stream()
    for index in range(60):
        net = rp.Network(Scaled(np.random.uniform(1, 2)), 1, 1, seed=0)
        assert_close(net([[1]])[0] / net.desc.cell.factor, rp.RNN(1, 1, seed=0)([[1]])[0], 1e-6)
        kernels.resolve.cache_clear()  # as enough other cells would
        gc.collect()
        if index in (9, 59):
            resident.append(psutil.Process().memory_info().rss)
    assert_close(first.step([[1]]) / 3, rp.RNN(1, 1, seed=0)([[1]])[0], 1e-6)
    print((resident[1] - resident[0]) // 50)


def test_the_code_of_a_cell_lasts_only_as_long_as_it_is_used():
    assert int(isolation.run(bytes_kept_by_each_new_cell)) < 40_000


def emit_a_call_of_the_c_library(module):
    function = ir.Function(module, ir.FunctionType(WORD, [WORD] * 3), "copy")
    builder = ir.IRBuilder(function.append_basic_block())
    intrinsics.copy_bytes(builder, *function.args)
    builder.ret(builder.call(intrinsics.declare(builder, "far_away", WORD), []))


@pytest.mark.posix
@isolated
def test_an_object_for_apples_arm_links_to_a_distant_c_library():
    """It is linked, and never called. Mach-O puts an underscore before each name."""
    triple = "arm64-apple-darwin23.0.0"
    for name in ("memcpy", "far_away", "_memcpy", "_far_away"):
        llvm.add_symbol(name, 1 << 40)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = native.machine_for(triple, "apple-m1")
    code = machine.emit_object(native.emitted(emit_a_call_of_the_c_library, triple))
    engine = llvm.create_mcjit_compiler(native.emitted(lambda _: None, triple), machine, True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    assert engine.get_function_address("copy")

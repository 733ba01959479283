"""The kernel for an inner axis compiles for other CPUs than this one, and calls no library."""

import re

import llvmlite.binding as llvm
import pytest

from rnnprims.cells.state_space import program_named
from rnnprims.conf.matrix import MatrixPass
from rnnprims.cpu.codegen.matrix import emit_matrix
from rnnprims.jit import native


@pytest.mark.parametrize(
    ("triple", "cpu", "lanes", "narrow"),
    [
        ("aarch64-unknown-linux-gnu", "cortex-a72", 16, "float16"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 32, "float16"),
        ("x86_64-unknown-linux-gnu", "x86-64", 16, "bfloat16"),
    ],
)
def test_backward_on_16_bit_arrays(triple, cpu, lanes, narrow):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    program = program_named(
        "selective, n u t, initial_state=n u i, u=n u t, delta=n u t, A=u i, B=n t i, C=n t i"
    )
    plan = MatrixPass(program, ["float32", narrow, "bfloat16", *[narrow] * 3], [True] * 6)
    module = native.emitted(lambda module: emit_matrix(module, plan, lanes), triple)
    assembly = native.machine_for(triple, cpu).emit_assembly(module)
    assert re.search(r"\t(fmla|vfmadd\w+|mulps)\t", assembly)
    assert not re.search(r"\t(bl|callq?)\t", assembly)

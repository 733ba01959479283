"""The machine code for every instruction set, most of which this machine cannot run."""

import re
from dataclasses import replace
from functools import partial

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

import rnnprims as rp
from rnnprims.cells.activations import FORMULAS
from rnnprims.conf.desc import programs_of
from rnnprims.conf.init import init_conf
from rnnprims.conf.small import small_cell
from rnnprims.conf.target import INSTRUCTION_SETS
from rnnprims.cpu.codegen.amx import emit_amx_gemm
from rnnprims.cpu.codegen.dot import dot_for
from rnnprims.cpu.codegen.microkernel import emit_gemm
from rnnprims.cpu.codegen.postgemm import emit_stages
from rnnprims.cpu.codegen.quantize import emit_quantize
from rnnprims.cpu.codegen.recurrence import emit_recurrence
from rnnprims.cpu.codegen.rows import emit_rows
from rnnprims.jit import atomic, native
from rnnprims.jit.intrinsics import WORD
from tests.support.schedules import GEOMETRIES, INTEGER_SETS

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The first CPUs that had each set.
CPUS = {
    "avx512_amx": (X86, "sapphirerapids"),
    "avx512_bf16": (X86, "cooperlake"),
    "neon_bf16": (ARM, "neoverse-v1"),
    "avx512_vnni": (X86, "cascadelake"),
    "avx512": (X86, "skylake-avx512"),
    "avx2_vnni": (X86, "alderlake"),
    "avx2": (X86, "haswell"),
    "neon_dot": (ARM, "cortex-a76"),
    "neon": (ARM, "cortex-a53"),
    "portable": (X86, "x86-64"),
}
FLOAT32 = {
    "avx512": r"vfmadd\d+ps.*%zmm",
    "avx2": r"vfmadd\d+ps.*%ymm",
    "neon": r"fmla\s+v\d+\.4s",
    "portable": r"mulps",
}
INT8 = {
    "avx512_vnni": r"vpdpbusd.*%zmm",
    "avx512": r"vpmaddwd.*%zmm",
    "avx2_vnni": r"vpdpbusd.*%ymm",
    "avx2": r"vpmaddwd.*%ymm",
    "neon_dot": r"sdot\s+v\d+\.4s",
    "neon": r"\b(smull|smlal|mul|mla)2?\s+v",
    "portable": r"pmaddwd|pmul",
}
PAIRS = {"avx512_bf16": r"vdpbf16ps.*%zmm", "neon_bf16": r"bfdot\s+v\d+\.4s"}
INT16 = {name: pattern.replace("vpdpbusd", "vpdpwssd") for name, pattern in INT8.items()}
INT16 |= dict.fromkeys(("neon", "neon_dot"), r"smlal2?\s+v")
CALL = re.compile(r"^\s+(callq?|blr?)\s|@PLT", re.MULTILINE)
VECTOR_ON_STACK = re.compile(r"^(?=.*(?:%[xyz]mm|\b[qds]\d+,)).*?([-\d]*\(%rsp\)|\[sp.*)", re.M)


def assembly(emit, triple, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return native.machine_for(triple, cpu).emit_assembly(native.emitted(emit, triple))


def as_float64(instruction):
    return instruction.replace("ps", "pd").replace("4s", "2d")


def inner_loops(text):
    """The blocks that end in a branch to their own label."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", text, re.MULTILINE)
    return [body[: body.index(f"{label}\n")] for label, body in blocks if f"{label}\n" in body]


def gemm(name, dtype):
    target = INSTRUCTION_SETS[name]
    weights, _, transposed = dtype.partition(" ")
    dot = dot_for(target, weights, False, bool(transposed))
    return assembly(lambda module: emit_gemm(module, dot), *CPUS[name])


def kinds_of_gemm():
    for name in GEOMETRIES:
        for dtype in ("float32", "float32 transposed", "bfloat16", "float16"):
            yield name, dtype, FLOAT32[name]
        yield name, "float64", as_float64(FLOAT32[name])
    yield from ((name, "int8", INT8[name]) for name in INTEGER_SETS)
    yield from ((name, "int16", INT16[name]) for name in INTEGER_SETS)
    yield from ((n, dtype, PAIRS[n]) for n in PAIRS for dtype in ("pairs", "pairs transposed"))


def spill_slots(text):
    """The most places on the stack that one inner loop uses for vectors."""
    return max(len(set(VECTOR_ON_STACK.findall(loop))) for loop in inner_loops(text))


@pytest.mark.parametrize(("name", "dtype", "instruction"), list(kinds_of_gemm()))
@pytest.mark.slow(one_in=3)
def test_tiles_use_the_sets_own_instruction_and_stay_in_registers(name, dtype, instruction):
    text = gemm(name, dtype)
    loops = inner_loops(text)
    assert len(loops) >= sum(INSTRUCTION_SETS[name].tiles)
    assert all(re.search(instruction, loop) for loop in loops)
    assert not CALL.search(text)
    if name == "portable" or (name, dtype) == ("neon", "int8"):
        return  # the fallbacks in plain IR make no claim to speed
    # Widening a weight takes registers, and costs the fullest tile of these sets a few.
    widens = name in ("avx2", "neon") and dtype in ("bfloat16", "float16", "int8")
    needs_product = (name, dtype) == ("avx2", "int16")  # in a register, before it is added
    assert spill_slots(text) <= (3 if widens else 2 if needs_product else 0)


@pytest.mark.parametrize("name", ["avx2", "neon"])
@pytest.mark.parametrize("transposed", [False, True])
def test_so_do_the_tiles_of_half_a_panel(name, transposed):
    dot = dot_for(INSTRUCTION_SETS[name], "float32", False, transposed)
    text = assembly(lambda module: emit_gemm(module, dot, is_half=True), *CPUS[name])
    assert all(re.search(FLOAT32[name], loop) for loop in inner_loops(text))
    assert spill_slots(text) == 0


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("prop_kind", ["forward_inference", "backward"])
def test_a_small_cells_products_stay_in_registers_and_it_calls_nothing(name, prop_kind):
    target = INSTRUCTION_SETS[name]
    cell = small_cell(init_conf(rp.RnnDesc(rp.cells.Lstm(), 3, 40), target, prop_kind), 0)
    text = assembly(lambda module: emit_recurrence(module, target, cell), *CPUS[name])
    products = [loop for loop in inner_loops(text) if "div" not in loop]
    assert len(products) >= 3
    assert all(re.search(FLOAT32[name], loop) for loop in products)
    assert not any(map(VECTOR_ON_STACK.search, products))
    assert not CALL.search(text)


@pytest.mark.parametrize(("product", "instruction"), [("pairs", "tdpbf16ps"), ("int8", "tdpbusd")])
def test_amx_does_four_products_for_four_loads(product, instruction):
    dot = dot_for(INSTRUCTION_SETS["avx512_amx"], product, False)
    loops = inner_loops(assembly(lambda module: emit_amx_gemm(module, dot), *CPUS["avx512_amx"]))
    assert (4, 4) in [(loop.count(instruction), loop.count("tileloadd")) for loop in loops]


@pytest.mark.parametrize("name", ["avx2", "neon"])
def test_a_tile_too_large_for_the_registers_is_seen_to_spill(name):
    dot = dot_for(replace(INSTRUCTION_SETS[name], tiles=(1, 1, 4)), "float32", False)
    text = assembly(lambda module: emit_gemm(module, dot), *CPUS[name])
    assert spill_slots(text) > 3


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_row_kernels_call_no_library(name):
    target = INSTRUCTION_SETS[name]
    dtypes = ("float32", "float64") if name in GEOMETRIES else ()
    emitters = [partial(emit_rows, target=target, dtype=dtype) for dtype in dtypes]
    for emit in (*emitters, partial(emit_quantize, target=target, native=True)):
        text = assembly(emit, *CPUS[name])
        assert inner_loops(text)
        assert not CALL.search(text)


class EveryOperation(rp.cells.Cell):
    gates = ("only",)

    def equations(self, step):
        (x,) = step.sums(step.h)
        return sum((rp.cells.Activation(name)(step, x) for name in FORMULAS), rp.cells.sqrt(x))


@pytest.mark.parametrize(("dtype", "backward"), [("float32", 0), ("float32", 1), ("float64", 0)])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_elementwise_work_is_vectorised_and_calls_no_library(name, dtype, backward):
    (program,) = programs_of(rp.RnnDesc(EveryOperation(), 1, 1))
    text = assembly(lambda m: emit_stages(m, program, dtype, backward), *CPUS[name])
    packed = FLOAT32[name]
    assert re.search(packed if dtype == "float32" else as_float64(packed), text)
    assert not CALL.search(text)


@pytest.mark.parametrize(
    ("operation", "arity", "without_lse", "with_lse"),
    [
        (atomic.load, 1, "ldar", "ldar"),  # not ldapr, which may pass an earlier release
        (atomic.store, 2, "stlr", "stlr"),
        (atomic.add, 2, "ldaxr.*stlxr", "ldaddal"),
        (atomic.swap, 2, "ldaxr.*stlxr", "swpal"),
        (atomic.replace, 3, "ldaxr.*stlxr", "casal"),
    ],
)
def test_on_arm_each_atomic_acquires_and_releases(operation, arity, without_lse, with_lse):
    def emit(module):
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arity), "operation")
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(operation(builder, *function.args) or WORD(0))

    for cpu, instructions in (("cortex-a53", without_lse), ("neoverse-n1", with_lse)):
        assert re.search(rf"\s{instructions}\s", assembly(emit, ARM, cpu), re.DOTALL)

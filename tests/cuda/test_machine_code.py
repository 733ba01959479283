"""Every kernel compiles for Ampere and Hopper, stays in its registers, and computes what its
source does."""

import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from cuda import pathfinder

import rnnprims as rp
import rnnprims.torch
from rnnprims.cells import Gru, LayerNormLstm, Lstm, Rnn, SLstm, Sru, expr
from rnnprims.conf import blocking
from rnnprims.cuda import conf, pack
from rnnprims.cuda.codegen import compiler
from rnnprims.cuda.kernels import by_rows, gemm, quantize, rowwise, states
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.persistent import persistent_kernel
from rnnprims.cuda.kernels.step import step_kernel
from rnnprims.cuda.kernels.step_gemm import step_gemm_kernel
from rnnprims.cuda.kernels.weight_gradient import weight_gradient_kernel
from tests.cuda import libraries
from tests.cuda.emulator.assembly import AssemblyDevice, compiled
from tests.cuda.emulator.device import A100, H100
from tests.cuda.parity import check_training, small_problem

TARGETS = pytest.mark.parametrize("target", [A100, H100], ids=lambda target: target.name)
FLOAT32, FLOAT64 = format_of("float32"), format_of("float64")


def check_machine_code(kernel, target, dtype="float32"):
    _, cubin, ptx, log = compiled(kernel, target.name)
    assert cubin.startswith(b"\x7fELF")
    frames = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log
    )
    assert set(frames) == {("0", "0", "0")}, log
    assert int(re.search(r"(\d+) registers", log)[1]) * kernel.threads <= 64 << 10
    assert kernel.shared_bytes <= target.shared_bytes
    assert ("trap;" in ptx) == kernel.cooperative  # no other kernel spins
    assert (".f64" in ptx) == (dtype == "float64")
    assert not re.search(r"\.nc\b|\.local\b|\bcall\b", ptx)


@TARGETS
@pytest.mark.parametrize("prop_kind", ["forward_training", "backward"])
@pytest.mark.parametrize(
    ("family", "cell", "hidden", "batch", "dtype"),
    [  # The persistent ones fill their registers, and put further weights in shared memory.
        ("step", Gru(), 512, 32, "float32"),
        ("block", Lstm(), 128, 1, "float32"),
        ("grid", Lstm(), 1024, 4, "float32"),
        ("block", Gru(linear_before_reset=False, attention=True), 72, 1, "float64"),
    ],
    ids=repr,
)
def test_recurrent_kernels(family, cell, hidden, batch, dtype, prop_kind, target):
    desc = rp.RnnDesc(cell, hidden, hidden, steps=100, batch=batch, dtype=dtype)
    kernels = conf.configure(desc, target, prop_kind, family).kernels
    if family == "step":
        check_machine_code(step_kernel(kernels.cell, 0, kernels.step), target, dtype)
    else:
        assert kernels.persistent.spilled_vectors
        check_machine_code(persistent_kernel(kernels.cell, kernels.persistent), target, dtype)


@TARGETS
@pytest.mark.parametrize(
    "make",
    [
        partial(gemm.input_kernel, n_states=2),
        gemm.input_gradient_kernel,
        weight_gradient_kernel,
    ],
)
def test_gemms(make, target):
    check_machine_code(make(FLOAT32, blocking.SMALL), target)
    check_machine_code(make(FLOAT32, blocking.LARGE), target)
    check_machine_code(make(FLOAT64, blocking.SMALL), target, "float64")


@pytest.mark.parametrize(
    ("family", "hidden", "batch", "dtype", "target"),
    [
        ("step", 512, 32, "int8", A100),
        ("block", 192, 1, "bfloat16", H100),
        ("grid", 1024, 4, "float16", A100),
        ("block", 192, 1, "int8", A100),
        ("grid", 1024, 1, "int8", H100),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_kernels_of_narrow_weights(family, hidden, batch, dtype, target):
    desc = rp.RnnDesc(Lstm(), hidden, hidden, steps=100, batch=batch, weights_dtype=dtype)
    cell, step, persistent, tile = conf.configure(
        desc, target, "forward_inference", family
    ).kernels[:4]
    recurrent = persistent_kernel(cell, persistent) if persistent else step_kernel(cell, 0, step)
    for kernel in (recurrent, gemm.input_kernel(cell.format, tile, 2)):
        check_machine_code(kernel, target)
        assert ("dp4a" in compiled(kernel, target.name).ptx) == (dtype == "int8")


@pytest.mark.parametrize(
    ("family", "cell", "hidden", "batch", "target"),
    [
        ("step", Gru(), 512, 32, H100),
        ("block", Lstm(), 128, 1, A100),
        ("block", Gru(), 128, 1, H100),
        ("grid", Gru(), 1024, 4, A100),
    ],
    ids=lambda value: getattr(value, "name", repr(value)),
)
def test_kernels_that_read_weights_in_place(family, cell, hidden, batch, target):
    desc = rp.RnnDesc(cell, hidden, hidden, steps=100, batch=batch)
    chosen = conf.for_one_pass(conf.configure(desc, target, "forward_training", family))
    spec, step, persistent, tile = chosen.kernels[:4]
    parts = tuple(part for part in spec.programs[0].parts if part.kind == "input")
    assert spec.in_place
    recurrent = persistent_kernel(spec, persistent) if persistent else step_kernel(spec, 0, step)
    for kernel in (recurrent, gemm.input_kernel(FLOAT32, tile, chosen.n_states, in_place=parts)):
        check_machine_code(kernel, target)


def test_kernels_of_research_cells():
    def kernels_of(cell, target, prop_kind):
        return conf.configure(rp.RnnDesc(cell, 512, 512, batch=32), target, prop_kind).kernels

    normalised = kernels_of(LayerNormLstm(zoneout=0.1), A100, "backward")
    headed, scanned = (
        kernels_of(SLstm(heads=4), H100, "backward"),
        kernels_of(Sru(), A100, "backward"),
    )
    check_machine_code(by_rows.postgemm_kernel(normalised.cell, 0, 256), A100)
    check_machine_code(step_kernel(headed.cell, 0, headed.step), H100)
    check_machine_code(by_rows.scan_kernel(scanned.cell, 256), A100)
    check_machine_code(weight_gradient_kernel(FLOAT32, blocking.LARGE, has_heads=True), H100)


class EveryFunction(rp.cells.Cell):
    gates = ("a",)

    def equations(self, step):
        (a,) = step.inputs()
        return sum(getattr(expr, name)(a) for name in expr.FUNCTIONS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_compiles(dtype):
    """The sine of a huge angle takes a table on the stack, so this checks only for spills."""
    desc = rp.RnnDesc(EveryFunction(), 8, 8, dtype=dtype)
    cell = conf.configure(desc, H100, "forward_inference").kernels.cell
    log = compiled(by_rows.scan_kernel(cell, 32), H100.name).log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def check_tensor_cores(kernel, target, products, folder):
    check_machine_code(kernel, target)
    (path := folder / "kernel.cubin").write_bytes(compiled(kernel, target.name).cubin)
    tool = shutil.which("nvdisasm") or pathfinder.find_nvidia_binary_utility("nvdisasm")
    listing = subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout
    name = {"tf32": "1688.F32.TF32", "bfloat16": "16816.F32.BF16", "float16": "16816.F32"}[products]
    assert set(re.findall(r"HMMA\S*", listing)) == {f"HMMA.{name}"}


@pytest.mark.parametrize(
    ("products", "tile", "target"),
    [("tf32", blocking.LARGE, A100), ("bfloat16", blocking.LARGE, H100)],
    ids=["sm_80", "sm_90"],
)
def test_gemms_on_the_tensor_cores(products, tile, target, tmp_path):
    cell = conf.configure(rp.RnnDesc(Lstm(), 8, 8), target, "forward_training").kernels.cell
    for kernel in (
        gemm.input_kernel(FLOAT32, tile, 2, products),
        gemm.input_gradient_kernel(FLOAT32, tile, products),
        weight_gradient_kernel(FLOAT32, tile, products),
        step_gemm_kernel(cell, 0, tile, products),
    ):
        check_tensor_cores(kernel, target, products, tmp_path)


@pytest.mark.parametrize(
    ("prop_kind", "products", "hidden", "target"),
    [
        ("forward_training", "tf32", 768, A100),
        ("forward_training", "float16", 768, H100),
        ("backward", "bfloat16", 1024, A100),
        ("backward", "tf32", 1024, H100),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_persistent_kernels_on_the_tensor_cores(prop_kind, products, hidden, target, tmp_path):
    desc = rp.RnnDesc(Lstm(), hidden, hidden, steps=100, batch=32)
    plain = conf.configure(desc, target, prop_kind, "grid")
    kernels = conf.for_one_pass(plain, products, products * (products == "float16")).kernels
    check_tensor_cores(
        persistent_kernel(kernels.cell, kernels.persistent), target, products, tmp_path
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_compiled_ptx_reads_a_modules_parameters_in_place(
    dtype, use_device, tf32_off, monkeypatch
):
    torch.manual_seed(0)
    module, x = rnnprims.torch.GRU(2, 8, dtype=dtype), torch.ones(2, 1, 2, dtype=dtype)
    module.requires_grad_(False)
    expected = module(x)
    libraries.emulated_torch_modules(use_device(AssemblyDevice()), monkeypatch)
    torch.testing.assert_close(module(x), expected)


@TARGETS
def test_small_kernels(target):
    for kernel in (
        pack.reorder_kernel(FLOAT32, False),
        pack.reorder_kernel(FLOAT32, True),
        pack.reorder_kernel(format_of("float32", "bfloat16"), True),
        states.states_kernel(FLOAT32, 2),
        rowwise.seed_kernel(),
        rowwise.dropout_kernel(FLOAT32),
        rowwise.skipped_input_kernel(FLOAT32, (2, 1), 2),
        rowwise.gate_sum_kernel(FLOAT32, (2, 1)),
        rowwise.gate_row_kernel(FLOAT32),
        rowwise.attention_gradient_kernel(FLOAT32),
        rowwise.column_sum_kernel(FLOAT32),
        rowwise.permute_kernel(FLOAT32),
        quantize.quantize_input_kernel(format_of("float32", "int8")),
        quantize.convert_static_kernel("uint8", "float32"),
        quantize.convert_static_kernel("float32", "uint8"),
    ):
        check_machine_code(kernel, target)


class Headed(rp.cells.Cell):
    gates = ("a",)

    def equations(self, step):
        (a,) = step.sums(step.h, heads=2)
        return step.dropout(a - rp.cells.mean(a * a), 0.3) + step.x


@pytest.mark.parametrize(
    ("kernels", "cell", "options"),
    [
        ("step", Rnn(clip=0.8), {"layers": 2, "dropout": 0.4, "flip_output": True}),
        ("step", Headed(), {"hidden": 18, "width": 18, "batch": 1, "ragged": False}),
        ("block", Lstm(peephole=True), {"direction": "bi_sum"}),
        ("grid", Gru(linear_before_reset=False, attention=True), {"skip_input": True}),
    ],
    ids=repr,
)
def test_the_compiled_ptx_agrees_with_the_cpu(
    kernels, cell, options, use_device, use_family, monkeypatch
):
    choose = conf.persistent_tiling  # with weights in shared memory too
    monkeypatch.setattr(
        conf, "persistent_tiling", lambda *a: choose(*a)._replace(register_vectors=1)
    )
    use_device(AssemblyDevice())
    use_family(kernels)
    problem = small_problem(cell, **{"hidden": 3, "steps": 2} | options)
    check_training(problem, resets=np.eye(*problem.sizes, -1, dtype=bool))


def test_compiling_leaves_numpy_and_numba_cuda_unpatched(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)  # as in NumPy 2.5
    original = compiler.dispatcher.get_current_device
    compiler.compile_kernel(rowwise.seed_kernel(), "sm_80")
    assert not hasattr(np, "row_stack")
    assert compiler.dispatcher.get_current_device is original


def test_machine_code_is_kept_on_disk_and_damage_costs_a_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path))
    kernel, calls = rowwise.permute_kernel(FLOAT32), []
    monkeypatch.setattr(compiler, "compile_kernel", lambda *a: calls.append(a) or compiled(*a))
    code = compiler.machine_code(kernel, "sm_80")
    assert compiler.machine_code(kernel, "sm_80") == code
    assert len(calls) == 1
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"\x7fELF", b"\x7fELG"))
    assert compiler.machine_code(kernel, "sm_80") == code
    assert compiler.machine_code(kernel, "sm_90") != code
    assert len(calls) == 3

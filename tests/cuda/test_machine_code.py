"""Every kernel compiles for Ampere and Hopper, stays in its registers, and computes what its
source does."""

import random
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
from rnnprims.cuda import conf
from rnnprims.cuda.codegen import compiler
from rnnprims.cuda.kernels import by_rows, gemm, quantize, reorder, rowwise, states
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.persistent import persistent_kernel
from rnnprims.cuda.kernels.step import step_kernel
from rnnprims.cuda.kernels.step_gemm import step_gemm_kernel
from rnnprims.cuda.kernels.weight_gradient import weight_gradient_kernel
from tests.cuda import libraries
from tests.cuda.emulator.assembly import AssemblyDevice, compiled, run_translated, translate
from tests.cuda.emulator.device import A100, H100
from tests.cuda.emulator.launch import Launch
from tests.cuda.emulator.memory import Fault, GlobalMemory
from tests.cuda.parity import check_training, small_problem
from tests.support.general_cells import Spiking

FLOAT32, FLOAT64 = format_of("float32"), format_of("float64")
HALF_DATA = format_of("float32", data_dtype="float16")


def machine_codes(kernel, target):
    """Without a target, for both architectures. Numba takes most of the time, so the PTX for sm_90
    is then assembled twice."""
    yield (code := compiled(kernel, (target or H100).name))
    if target is None:
        yield compiler.assemble(code.ptx.replace(".target sm_90", ".target sm_80"), "sm_80")


def check_machine_code(kernel, target=None, dtype="float32"):
    codes = list(machine_codes(kernel, target))
    for _, cubin, ptx, log in codes:
        assert cubin.startswith(b"\x7fELF")
        frames = re.findall(
            r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log
        )
        assert set(frames) == {("0", "0", "0")}, log
        assert int(re.search(r"(\d+) registers", log)[1]) * kernel.threads <= 64 << 10
        assert kernel.shared_bytes <= (target or A100).shared_bytes
        assert ("trap;" in ptx) == (
            kernel.cooperative or kernel.cluster > 1
        )  # no other kernel spins
        assert (".f64" in ptx) == (dtype == "float64")
        assert not re.search(r"\.nc\b|\.local\b|\bcall\b", ptx)
    return codes


def name_of(value):
    return getattr(value, "name", str(value))


def recurrent_kernel(kernels):
    if kernels.persistent is None:
        return step_kernel(kernels.cell, 0, kernels.step)
    return persistent_kernel(kernels.cell, kernels.persistent)


@pytest.mark.parametrize("prop_kind", ["forward_training", "backward"])
@pytest.mark.parametrize(
    ("family", "cell", "hidden", "batch", "dtype", "targets"),
    [  # The persistent ones fill their registers, and put further weights in shared memory.
        ("step", Gru(), 512, 32, "float32", (None, None)),
        ("block", Lstm(), 128, 1, "float32", (H100, A100)),
        ("cluster", Lstm(), 400, 1, "float32", (H100, H100)),
        ("grid", Lstm(), 1024, 4, "float32", (H100, A100)),
        ("block", Gru(linear_before_reset=False, attention=True), 72, 1, "float64", (A100, H100)),
    ],
    ids=["step", "block", "cluster", "grid", "float64"],
)
@pytest.mark.slow(one_in=3)
def test_recurrent_kernels(family, cell, hidden, batch, dtype, targets, prop_kind):
    desc = rp.RnnDesc(cell, hidden, hidden, steps=100, batch=batch, dtype=dtype)
    target = targets[prop_kind == "backward"]
    kernels = conf.configure(desc, target or H100, prop_kind, family).kernels
    assert family == "step" or kernels.persistent.spilled_vectors
    check_machine_code(recurrent_kernel(kernels), target, dtype)


@pytest.mark.parametrize("hidden", [80, 96])
@pytest.mark.slow
def test_the_backward_kernels_that_need_the_most_working_registers(hidden):
    desc = rp.RnnDesc(Gru(), hidden, hidden, steps=100, batch=1)
    check_machine_code(recurrent_kernel(conf.configure(desc, H100, "backward").kernels), H100)


GEMMS = {
    "layer": lambda form, tile, products="": gemm.input_kernel(form, tile, 2, products, ()),
    "input_gradient": lambda form, tile, products="": gemm.input_gradient_kernel(
        form, tile, products
    ),
    "weight_gradient": lambda form, tile, products="": weight_gradient_kernel(
        form, tile, products, False
    ),
}


@pytest.mark.parametrize("name", GEMMS)
@pytest.mark.slow(one_in=3)
def test_gemms(name):
    check_machine_code(GEMMS[name](FLOAT32, blocking.SMALL))
    check_machine_code(GEMMS[name](FLOAT32, blocking.LARGE))
    check_machine_code(GEMMS[name](FLOAT64, blocking.SMALL), dtype="float64")


@pytest.mark.parametrize(
    ("family", "hidden", "batch", "dtype", "target"),
    [
        ("step", 512, 32, "int8", None),
        ("block", 192, 1, "bfloat16", H100),
        ("grid", 1024, 1, "int8", A100),
    ],
    ids=name_of,
)
@pytest.mark.slow(one_in=3)
def test_kernels_of_narrow_weights(family, hidden, batch, dtype, target):
    desc = rp.RnnDesc(Lstm(), hidden, hidden, steps=100, batch=batch, weights_dtype=dtype)
    kernels = conf.configure(desc, target or H100, "forward_inference", family).kernels
    layer_gemm = GEMMS["layer"](kernels.cell.format, blocking.LARGE)
    for kernel, its_target in (recurrent_kernel(kernels), target), (layer_gemm, None):
        code, *_ = check_machine_code(kernel, its_target)
        assert ("dp4a" in code.ptx) == (dtype == "int8")


@pytest.mark.parametrize(
    ("family", "cell", "hidden", "batch", "target"),
    [
        ("step", Gru(), 512, 32, None),
        ("block", Lstm(), 128, 1, A100),
        ("grid", Gru(), 1024, 4, A100),
    ],
    ids=name_of,
)
@pytest.mark.slow(one_in=3)
def test_kernels_that_read_weights_in_place(family, cell, hidden, batch, target):
    desc = rp.RnnDesc(cell, hidden, hidden, steps=100, batch=batch)
    kernels = conf.for_one_pass(
        conf.configure(desc, target or H100, "forward_training", family)
    ).kernels
    assert kernels.cell.in_place
    check_machine_code(recurrent_kernel(kernels), target)
    if family == "step":
        parts = tuple(part for part in kernels.cell.programs[0].parts if part.kind == "input")
        check_machine_code(
            gemm.input_kernel(FLOAT32, blocking.LARGE, 1, "", kernels.cell.in_place, parts)
        )


@pytest.mark.slow
def test_kernels_of_research_cells():
    normalised, headed, scanned = (
        conf.configure(rp.RnnDesc(cell, 512, 512, batch=32), H100, "backward").kernels
        for cell in (LayerNormLstm(zoneout=0.1), SLstm(heads=4), Sru())
    )
    check_machine_code(by_rows.postgemm_kernel(normalised.cell, range(1), 256))
    check_machine_code(recurrent_kernel(headed))
    check_machine_code(by_rows.postgemm_kernel(scanned.cell, range(1), 256))
    check_machine_code(weight_gradient_kernel(FLOAT32, blocking.LARGE, has_heads=True))


def test_kernels_of_a_general_cell():
    """Those that add to a target, and that take a number's gradient to another width."""
    desc = rp.RnnDesc(Spiking(), 5, 7, batch=32)
    kernels = conf.configure(desc, H100, "backward").kernels
    for index, phase in enumerate(kernels.cell.phases):
        if phase.slots:
            check_machine_code(step_kernel(kernels.cell, index, kernels.step))
        if phase.by_rows:
            check_machine_code(by_rows.postgemm_kernel(kernels.cell, range(index, index + 1), 128))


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
    log = compiled(by_rows.postgemm_kernel(cell, range(1), 32), H100.name).log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def check_tensor_cores(kernel, target, products, folder):
    tool = shutil.which("nvdisasm") or pathfinder.find_nvidia_binary_utility("nvdisasm")
    assert tool, "expected nvdisasm, which the extra `test` installs"
    name = {"tf32": "1688.F32.TF32", "bfloat16": "16816.F32.BF16", "float16": "16816.F32"}[products]
    for code in check_machine_code(kernel, target):
        (path := folder / "kernel.cubin").write_bytes(code.cubin)
        listing = subprocess.check_output([tool, "-c", path], text=True)
        assert set(re.findall(r"HMMA\S*", listing)) == {f"HMMA.{name}"}


@pytest.mark.slow
def test_gemms_on_the_tensor_cores(tmp_path):
    cell = conf.configure(rp.RnnDesc(Lstm(), 8, 8), H100, "forward_training").kernels.cell
    for make, products in (
        (partial(GEMMS["layer"], FLOAT32), "tf32"),
        (partial(GEMMS["input_gradient"], HALF_DATA), "float16"),
        (partial(GEMMS["weight_gradient"], FLOAT32), "bfloat16"),
        (partial(GEMMS["layer"], HALF_DATA), "float16"),
        (partial(GEMMS["weight_gradient"], HALF_DATA), "float16"),
        (partial(step_gemm_kernel, cell, 0), "tf32"),
    ):
        check_tensor_cores(make(blocking.LARGE, products), None, products, tmp_path)


@pytest.mark.parametrize(
    ("family", "prop_kind", "products", "hidden", "target"),
    [
        ("grid", "forward_training", "float16", 768, H100),
        ("grid", "backward", "bfloat16", 1024, A100),
        ("block", "forward_training", "tf32", 48, A100),
        ("block", "backward", "tf32", 48, H100),
    ],
    ids=name_of,
)
@pytest.mark.slow(one_in=3)
def test_persistent_kernels_on_the_tensor_cores(
    family, prop_kind, products, hidden, target, use_tensor_cores, tmp_path
):
    desc = rp.RnnDesc(Lstm(), hidden, hidden, steps=100, batch=32)
    plain = conf.configure(desc, target, prop_kind, family)
    dtypes = products, products * (products == "float16"), products * (products != "tf32")
    kernels = conf.for_one_pass(plain, *dtypes).kernels
    check_tensor_cores(recurrent_kernel(kernels), target, products, tmp_path)


@pytest.mark.slow
def test_the_compiled_ptx_reads_a_modules_16_bit_tensors_in_place(use_device, monkeypatch):
    torch.manual_seed(0)
    module = rnnprims.torch.GRU(3, 8).half()
    x, h = torch.ones(2, 1, 3).half().requires_grad_(), torch.rand(1, 1, 8).half().requires_grad_()

    def results():
        outputs = module(x, h)
        return outputs, torch.autograd.grad(outputs, [x, h, *module.parameters()], outputs)

    expected = results()
    libraries.emulated_torch_modules(use_device(AssemblyDevice()), monkeypatch)
    found = results()
    torch.testing.assert_close(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], atol=2e-3, rtol=2e-3)


def test_small_kernels():
    for kernel in (
        reorder.reorder_kernel(FLOAT32, False),
        reorder.reorder_kernel(FLOAT32, True),
        reorder.reorder_kernel(format_of("float32", data_dtype="bfloat16"), True),
        states.states_kernel(FLOAT32, 2),
        rowwise.draw_seed,
        rowwise.dropout_kernel(FLOAT32),
        rowwise.skipped_input_kernel(FLOAT32, (2, 1), 2),
        rowwise.gate_sum_kernel(FLOAT32, (2, 1)),
        rowwise.copy_kernel(FLOAT32),
        rowwise.side_gradient_kernel(FLOAT32),
        rowwise.column_sum_kernel(FLOAT32),
        quantize.quantize_input_kernel(format_of("float32", "int8")),
        quantize.convert_static_kernel("uint8", "float32"),
        quantize.convert_static_kernel("float32", "uint8"),
    ):
        check_machine_code(kernel)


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
        ("cluster", Gru(), {"hidden": 6}),
        ("grid", Gru(linear_before_reset=False, attention=True), {"skip_input": True}),
    ],
    ids=repr,
)
@pytest.mark.slow(one_in=3)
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


SPLIT_WARP = """.entry split() {
    mov.u32 %r1, %tid.x; setp.lt.u32 %p1, %r1, 16; @%p1 bra $other;
    bar.sync 0; ret;
    $other: bar.sync 0; ret;
"""


def test_a_warp_at_two_copies_of_a_barrier_is_a_fault():
    launch = Launch(GlobalMemory(), random.Random(0), rowwise.draw_seed, (1, 1, 1))
    with pytest.raises(Fault, match="different aligned instructions"):
        run_translated(translate(SPLIT_WARP), launch, [])


def test_compiling_leaves_numpy_and_numba_cuda_unpatched(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)  # as in NumPy 2.5
    original = compiler.dispatcher.get_current_device
    compiler.compile_kernel(rowwise.draw_seed, "sm_80")
    assert not hasattr(np, "row_stack")
    assert compiler.dispatcher.get_current_device is original


def test_machine_code_is_kept_on_disk_and_damage_costs_a_compilation(tmp_path, monkeypatch):
    kernel, calls = rowwise.copy_kernel(FLOAT32), []
    codes = dict(zip(("sm_90", "sm_80"), machine_codes(kernel, None), strict=True))
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_kernel", lambda _, a: calls.append(a) or codes[a])
    code = compiler.machine_code(kernel, "sm_80")
    assert compiler.machine_code(kernel, "sm_80") == code
    assert len(calls) == 1
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"\x7fELF", b"\x7fELG"))
    assert compiler.machine_code(kernel, "sm_80") == code
    assert compiler.machine_code(kernel, "sm_90") != code
    assert len(calls) == 3

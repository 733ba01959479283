"""Compares the kernels that depend most on the hardware with the per-step kernel in float32, once
for each device, on a tiny problem.

The persistent kernels depend on its barriers, memory model and limits, and those on the tensor
cores on its layout of fragments. If one fails the check, a plainer kernel runs instead, so calls
are slower but still right. A kernel that faults, or traps at a barrier, takes the process's context
with it, so that can only be reported.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rnnprims.conf.call import describe_call, join_state
from rnnprims.conf.desc import programs_of
from rnnprims.conf.layout import MATRICES, Shapes, dtype_of
from rnnprims.conf.signature import Arguments
from rnnprims.cuda.conf import CudaConf, KernelChoice, configure
from rnnprims.cuda.executor import Executor
from rnnprims.cuda.kernels.persistent import persistent_kernel
from rnnprims.cuda.kernels.plain import BiasPair
from rnnprims.cuda.pack import array_words, pack
from rnnprims.cuda.runtime.driver import Device, LaunchRefusedError
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer
from rnnprims.engine import Request
from rnnprims.runtime.parallelism import Threads
from rnnprims.weights.narrow import pack_stored
from rnnprims.weights.plain import random_weights
from rnnprims.weights.rounding import stored_form

_STEPS = 3
_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}  # the two differ only in their order of summation
_ROUNDED_TOLERANCE = 3e-2  # of the norm: bfloat16 rounds by 4e-3, and a misplaced factor by about 1
_ROUNDING = {"": 0, "float16": 2**-10, "bfloat16": 2**-7}  # of a result, by the data's dtype
_GEMM_WIDTH, _GEMM_BATCH = 24, 10  # more than a line of K, and than one fragment's columns

_faults: dict[object, str | None] = {}


def checked(conf: CudaConf, device: Device) -> CudaConf:
    """Returns `conf`, with a plainer kernel in place of each one that fails."""
    by_dtype = {}
    for dtype, kernels in conf.by_dtype.items():
        kernels = _with_checked_gemms(conf, dtype, kernels, device)
        by_dtype[dtype] = _with_checked_recurrence(conf, dtype, kernels, device)
    return conf if by_dtype == conf.by_dtype else replace(conf, by_dtype=by_dtype)


def _with_checked_gemms(
    conf: CudaConf, dtype: str, kernels: KernelChoice, device: Device
) -> KernelChoice:
    """These take any size, so a small hidden size stands for all."""
    if not kernels.products:
        return kernels
    names = "cell", "products", "step_tile", "input_tile", "weights_tile"
    tested = {name: getattr(kernels, name) for name in names}
    if (key := (device, *tested.values())) not in _faults:
        hidden = _GEMM_WIDTH * conf.programs[0].heads
        # With an odd width, the rows of x start at every alignment.
        slow = _reference(conf, dtype, _GEMM_WIDTH - 1, hidden, _GEMM_BATCH)
        fast = replace(slow, by_dtype={dtype: slow.kernels._replace(**tested)})
        advice = "the tensor-core GEMMs. Use fpmath='strict' and float32, with TF32 off in PyTorch"
        _faults[key] = fault = _compare(slow, fast, device, advice)
        if fault:
            message = f"the tensor-core GEMMs {fault} on {conf.target.device_name}"
            warnings.warn(f"{message}; float32 products run instead", RuntimeWarning, 6)
    return kernels._replace(products="", step_tile=None) if _faults[key] else kernels


def _with_checked_recurrence(
    conf: CudaConf, dtype: str, kernels: KernelChoice, device: Device
) -> KernelChoice:
    if kernels.persistent is None:
        return kernels
    if (key := (device, kernels.cell, kernels.persistent)) not in _faults:
        _faults[key] = fault = _find_fault(conf, dtype, kernels, device)
        if fault:
            kernels.warn_of_fallback(fault, conf.target)
    return kernels._replace(persistent=None) if _faults[key] else kernels


def _find_fault(conf: CudaConf, dtype: str, kernels: KernelChoice, device: Device) -> str | None:
    cell, tiling = kernels.cell, kernels.persistent
    assert tiling is not None
    with device:
        if not device.blocks_per_core(persistent_kernel(cell, tiling)):
            return "does not fit"
    # The same kernel, on ragged rows that fill a tile of each team that can run, and start another.
    teams = tiling.groups(conf.target, conf.n_dir, 2**31) if tiling.blocks > 1 else 1
    slow = _reference(conf, dtype, 4, conf.dic, teams * tiling.rows + 1)
    fast = replace(slow, by_dtype={dtype: slow.kernels._replace(cell=cell, persistent=tiling)})
    advice = f"the persistent {kernels.family} kernel. Set RNNPRIMS_CUDA_KERNEL=step"
    return _compare(slow, fast, device, advice)


def _reference(conf: CudaConf, dtype: str, width: int, hidden: int, batch: int) -> CudaConf:
    """One layer of the same cell and pass, on the per-step kernel with exact products."""
    program = conf.programs[0]
    if program.find_part("x") is not None:
        width = program.projection_size or hidden
    static = conf.desc.quantization and replace(conf.desc.quantization, config="f32u8f32f32")
    desc = replace(
        conf.desc, input_size=width, hidden_size=hidden, num_layers=1, steps=_STEPS, batch=batch,
        skip_input=False, batch_first=False, dropout=0.0, weights_dtype=dtype, quantization=static,
        input_weights_dtype=None, fpmath="strict",
    )  # fmt: skip
    prop_kind = "forward_training" if conf.is_fwd else "backward"
    # Inference shares its kernel with training, unless it has weights or equations of its own.
    if desc.weights_dtype or conf.programs is not programs_of(conf.desc, training=True):
        prop_kind = "forward_inference"
    return configure(desc, conf.target, prop_kind, "step")


def _compare(slow: CudaConf, fast: CudaConf, device: Device, advice: str) -> str | None:
    kernels = fast.kernels
    plain_dtype = kernels.cell.format.weights_dtype if kernels.cell.in_place else slow.desc.dtype
    dtypes = plain_dtype, fast.data_dtype or slow.desc.dtype
    reference = _run(slow, device, *dtypes)
    try:
        results = _run(replace(fast, falls_back=False), device, *dtypes)
    except LaunchRefusedError as refusal:
        return refusal.fault
    except RuntimeError as error:
        message = f"{error}, in the self-check of {advice}, and start the process again"
        raise RuntimeError(message) from None
    rounds = kernels.persistent.products if kernels.persistent else kernels.products
    for found, expected in zip(results, reference, strict=True):
        if rounds:  # by the norm, since a rounded value may land on the other side of a jump
            exists = np.isfinite(expected)
            error_norm = np.linalg.norm(found[exists] - expected[exists])
            is_right = error_norm <= _ROUNDED_TOLERANCE * np.linalg.norm(expected[exists]) + 1e-3
        else:
            tolerance = _TOLERANCE[slow.desc.dtype] * np.nanmax(np.abs(expected), initial=1)
            rounding = _ROUNDING[fast.data_dtype]
            is_right = np.allclose(found, expected, rounding, tolerance, equal_nan=True)
        if not is_right:
            return "gave wrong results"
    return None


class _PlainBuffers(Buffer):
    """Copies of NumPy weights on a device, for a conf that reads them in place."""

    def __init__(self, device: Device, weights: Sequence[Mapping[str, np.ndarray]], shapes: Shapes):
        buffers, self.words = [], [*BiasPair()]
        for cell, named in zip(weights, shapes, strict=True):
            for name, _ in named:
                array = np.moveaxis(cell[name], 0, -1) if name in MATRICES else cell[name]
                buffers.append(Buffer.holding(device, array.copy()))
                self.words += array_words(name, buffers[-1].address, (0,) * array.ndim)
        super().__init__(device, 0, 0, buffers)


def _run(conf: CudaConf, device: Device, plain_dtype: str, data_dtype: str) -> list[np.ndarray]:
    """Runs `conf` on seeded weights and data that these dtypes can hold. Before a backward pass,
    the per-step kernel runs forward."""
    desc, generator = conf.desc, np.random.default_rng(0)
    lengths = _STEPS - np.arange(desc.batch) % _STEPS
    call, _ = describe_call(desc, (_STEPS, desc.batch, desc.input_size))

    def draw(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [generator.uniform(-1, 1, shape).astype(desc.dtype) for shape in shapes]

    def as_data(of: CudaConf, *arrays: np.ndarray) -> list[np.ndarray]:
        own = dtype_of(of.data_dtype or desc.dtype)
        return [array.astype(dtype_of(data_dtype)).astype(own) for array in arrays]

    forward = conf if conf.is_fwd else configure(desc, conf.target, "forward_training", "step")
    layout, plain, workspace = conf.weights_layout, random_weights(desc, 0), None
    if layout.is_narrow:
        weights = Buffer.holding(device, pack_stored(layout, stored_form(plain, layout)))
    else:
        plain = [{name: w.astype(dtype_of(plain_dtype)) for name, w in c.items()} for c in plain]
        if conf.kernels.cell.in_place:
            weights = _PlainBuffers(device, plain, layout.shapes)
        else:
            plain = [{name: w.astype(desc.dtype) for name, w in c.items()} for c in plain]
            weights = pack(layout, plain, device)
    if conf.is_training:
        workspace = Buffer.allocate(device, conf.workspace_bytes, DEFAULT_STREAM)
    x, y, attention = draw(call.x_shape, call.y_shape, call.attention_shape)
    initial, final = draw(*call.state_shapes), draw(*call.state_shapes)
    # Some cells divide by a state. Near a pole, any rounding would pass for a fault.
    initial[1:] = [np.abs(state) + 0.1 for state in initial[1:]]
    x, y = as_data(forward, x, y)
    x = desc.quantization.encode(x) if desc.quantization else x
    initial, final = as_data(forward, *initial), as_data(forward, *final)
    request = Request(call, Threads(1))
    arguments = Arguments(
        weights, x, y, join_state(initial), join_state(final), lengths,
        None if layout.program.find_part("attention") is None else attention,
        workspace=workspace, receipt=np.zeros(4, np.int64) if workspace else None,
    )  # fmt: skip
    Executor(forward, device).bind(request)(*arguments)
    if conf.is_fwd:
        return [result.astype(desc.dtype) for result in (y, *final)]
    x, dy, dx = as_data(conf, x, *draw(call.y_shape, call.x_shape))
    initial, final = as_data(conf, *initial), as_data(conf, *final)
    gradients = tuple(np.zeros(shape, desc.dtype) for cell in layout.shapes for _, shape in cell)
    arguments = arguments._replace(
        x=x, y=dy, state=join_state(initial), state_out=join_state(final), dx=dx,
        diff_weights=gradients,
    )  # fmt: skip
    Executor(conf, device).bind(request)(*arguments)
    return [result.astype(desc.dtype) for result in (dx, *final, *gradients)]

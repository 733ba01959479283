"""Compares the kernels that depend most on the hardware with the per-step kernel in float32, once
for each device, on a tiny problem.

The persistent kernels depend on its barriers, memory model and limits, and those on the tensor
cores on its layout of fragments. If one fails the check, a plainer kernel runs instead, so calls
are slower but still right. A kernel that faults, or traps at a barrier, takes the process's context
with it, so that can only be reported.
"""

import warnings
from dataclasses import replace

import numpy as np

from rnnprims.conf.desc import programs_of
from rnnprims.conf.layout import dtype_of
from rnnprims.conf.parameters import ROW_MAJOR
from rnnprims.conf.ports import BUFFER, POSITION, RESULT, Port, Sizes
from rnnprims.cuda.conf import CudaConf, KernelChoice, configure
from rnnprims.cuda.executor import Executor
from rnnprims.cuda.row_table import SortedRows
from rnnprims.cuda.runtime.driver import Device, LaunchRefusedError
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer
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
        fast = slow.with_kernels({dtype: slow.kernels._replace(**tested)})
        advice = "the tensor-core GEMMs. Use fpmath='strict' and float32, with TF32 off in PyTorch"
        _faults[key] = fault = _compare(slow, fast, device, advice)
        if fault:
            message = f"the tensor-core GEMMs {fault} on {conf.target.device_name}"
            warnings.warn(f"{message}; float32 products run instead", RuntimeWarning, 6)
    return kernels._replace(products="", step_tile=None) if _faults[key] else kernels


def _with_checked_recurrence(
    conf: CudaConf, dtype: str, kernels: KernelChoice, device: Device
) -> KernelChoice:
    while kernels.persistent is not None:
        other = kernels._replace(persistent=kernels.spare, spare=None)
        if (key := (device, kernels.cell, kernels.persistent)) not in _faults:
            _faults[key] = fault = _find_fault(conf, dtype, kernels, device)
            if fault:
                name = other.family if other.persistent else "per-step"
                kernels.warn_of_fallback(fault, conf.target, name)
        if not _faults[key]:
            break
        kernels = other
    return kernels


def _find_fault(conf: CudaConf, dtype: str, kernels: KernelChoice, device: Device) -> str | None:
    cell, tiling = kernels.cell, kernels.persistent
    assert tiling is not None
    # The same kernel, on ragged rows that fill a tile of each team that can run, and start another.
    teams = tiling.groups(conf.target, conf.n_dir, 2**31) if tiling.family == "grid" else 1
    slow = _reference(conf, dtype, 4, conf.dic, teams * tiling.rows + 1)
    fast = slow.with_kernels({dtype: slow.kernels._replace(cell=cell, persistent=tiling)})
    advice = f"the persistent {kernels.family} kernel. Set RNNPRIMS_CUDA_KERNEL=step"
    return _compare(slow, fast, device, advice)


def _reference(conf: CudaConf, dtype: str, width: int, hidden: int, batch: int) -> CudaConf:
    """One layer of the same cell and pass, on the per-step kernel with exact products."""
    program = conf.programs[0]
    if program.interface:  # it is traced for its sizes
        width, hidden = conf.slc, conf.dic
    elif program.find_part("x") is not None:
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
    slow = configure(desc, conf.target, prop_kind, "step")
    return slow if slow.weights_layout.is_narrow else replace(slow, order=conf.order or ROW_MAJOR)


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


def _run(conf: CudaConf, device: Device, plain_dtype: str, data_dtype: str) -> list[np.ndarray]:
    """Runs `conf` on seeded weights and data that these dtypes can hold. Before a backward pass,
    the per-step kernel runs forward."""
    desc, layout = conf.desc, conf.weights_layout
    lengths, sizes = _STEPS - np.arange(desc.batch) % _STEPS, Sizes(_STEPS, desc.batch, 1)
    rows = SortedRows(order := np.argsort(-lengths), lengths[order])
    fixed = dict(layout.program.initial_values)

    def draw(port: Port) -> np.ndarray:
        """The same for each pass."""
        generator = np.random.default_rng([POSITION(port.role), port.index or 0])
        values = generator.uniform(-1, 1, sizes.of(port.axes))
        if port.role == "parameters":
            values[...] = fixed.get(port.name, values / np.sqrt(desc.hidden_size))
        elif port.role == "state" and port.index:
            # Some cells divide by a state. Near a pole, any rounding would pass for a fault.
            values = np.abs(values) + 0.1
        elif port.role == "x" and desc.quantization:
            return desc.quantization.encode(values)
        held = dtype_of(plain_dtype if port.role == "parameters" else data_dtype)
        return values.astype(held).astype(port.dtype)

    passes, buffers = [conf], {}
    if not conf.is_fwd:
        forward = configure(desc, conf.target, "forward_training", "step")
        passes.insert(0, replace(forward, order=conf.order))
    if conf.is_training:
        buffers["workspace"] = Buffer.allocate(device, conf.workspace_bytes, None)
    if layout.is_narrow:
        stored = stored_form(random_weights(desc, 0), layout)
        buffers["weights"] = Buffer.holding(device, pack_stored(layout, stored))
    for each in passes:
        executor, results = Executor(each, device), []
        buffers["scratchpad"] = Buffer.allocate(device, executor.scratchpad_bytes, None)
        words, copies = {role: [buffer.address] for role, buffer in buffers.items()}, []
        for port in executor.ports:
            if not port.usage & BUFFER:
                copies.append(Buffer.holding(device, array := draw(port)))
                words.setdefault(port.role, []).append(copies[-1].address)
                results += [(array, copies[-1].address)] * bool(port.usage & RESULT)
        with device:
            launch = executor.prepare(sizes, _STEPS, rows, (*words,))
            launch([word for role in words.values() for word in role], DEFAULT_STREAM)
            for result in results:
                device.download(*result, DEFAULT_STREAM)
            device.synchronize(DEFAULT_STREAM)
    return [array.astype(desc.dtype) for array, _ in results]

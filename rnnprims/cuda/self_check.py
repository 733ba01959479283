"""Compares a persistent kernel with the per-step kernel, once for each device, on a tiny problem.

The persistent kernels depend most on the hardware's barriers, memory model and limits. If one fails
the check, the per-step kernel runs instead, so calls are slower but still right. A kernel that
faults, or traps at a barrier, takes the process's context with it, so that can only be reported.
"""

from dataclasses import replace

import numpy as np

from rnnprims.conf.call import describe_call, join_state
from rnnprims.conf.desc import programs_of
from rnnprims.conf.signature import Arguments
from rnnprims.cuda.conf import CudaConf, KernelChoice, configure
from rnnprims.cuda.executor import Executor, PlainBuffers, pack
from rnnprims.cuda.kernels.persistent import persistent_kernel
from rnnprims.cuda.runtime.driver import Device, LaunchRefusedError
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer
from rnnprims.engine import Request
from rnnprims.runtime.parallelism import Threads
from rnnprims.weights.narrow import pack_stored
from rnnprims.weights.plain import random_weights
from rnnprims.weights.rounding import stored_form

_STEPS = 3
_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}  # the two differ only in their order of summation

_faults: dict[object, str | None] = {}


def checked(conf: CudaConf, device: Device) -> CudaConf:
    """Returns `conf`, with the per-step kernel in place of each persistent one that fails."""
    by_dtype = {}
    for dtype, kernels in conf.by_dtype.items():
        by_dtype[dtype] = _checked(conf, kernels, device)
    return conf if by_dtype == conf.by_dtype else replace(conf, by_dtype=by_dtype)


def _checked(conf: CudaConf, kernels: KernelChoice, device: Device) -> KernelChoice:
    if kernels.persistent is None:
        return kernels
    key = (device, kernels.cell, kernels.persistent)
    if key not in _faults:
        _faults[key] = fault = _find_fault(conf, kernels, device)
        if fault:
            kernels.warn_of_fallback(fault, conf.target)
    return kernels._replace(persistent=None) if _faults[key] else kernels


def _find_fault(conf: CudaConf, kernels: KernelChoice, device: Device) -> str | None:
    cell, tiling, dtype = kernels.cell, kernels.persistent, kernels.cell.format.weights_dtype
    assert tiling is not None
    with device:
        if not device.blocks_per_core(persistent_kernel(cell, tiling)):
            return "does not fit"
    # The same kernel, on ragged rows that fill a tile of each team that can run, and start another.
    teams = tiling.groups(conf.target, conf.n_dir, 2**31) if tiling.blocks > 1 else 1
    static = conf.desc.quantization and replace(conf.desc.quantization, config="f32u8f32f32")
    width = 4 if conf.programs[0].find_part("x") is None else conf.sic
    desc = replace(
        conf.desc, input_size=width, num_layers=1, steps=_STEPS, batch=teams * tiling.rows + 1,
        skip_input=False, batch_first=False, weights_dtype=dtype, quantization=static,
    )  # fmt: skip
    prop_kind = "forward_training" if conf.is_fwd else "backward"
    # Inference shares its kernel with training, unless it has weights or equations of its own.
    if desc.weights_dtype or conf.programs is not programs_of(conf.desc, training=True):
        prop_kind = "forward_inference"
    slow = configure(desc, conf.target, prop_kind, "step")
    fast = replace(slow, by_dtype={dtype: slow.kernels._replace(cell=cell, persistent=tiling)})
    reference = _run(slow, device)
    try:
        results = _run(replace(fast, falls_back=False), device)
    except LaunchRefusedError as refusal:
        return refusal.fault
    except RuntimeError as error:
        raise RuntimeError(
            f"{error}, in the self-check of the persistent {kernels.family} kernel. Set "
            "RNNPRIMS_CUDA_KERNEL=step, and start the process again"
        ) from None
    for found, expected in zip(results, reference, strict=True):
        tolerance = _TOLERANCE[desc.dtype] * np.nanmax(np.abs(expected), initial=1)
        if not np.allclose(found, expected, 0, tolerance, equal_nan=True):
            return "gave wrong results"
    return None


def _run(conf: CudaConf, device: Device) -> list[np.ndarray]:
    """Runs `conf` on seeded input. Before a backward pass, the per-step kernel runs forward."""
    desc, generator = conf.desc, np.random.default_rng(0)
    lengths = _STEPS - np.arange(desc.batch) % _STEPS
    call, _ = describe_call(desc, (_STEPS, desc.batch, desc.input_size))

    def draw(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [generator.uniform(-1, 1, shape).astype(desc.dtype) for shape in shapes]

    forward = conf if conf.is_fwd else configure(desc, conf.target, "forward_training", "step")
    layout, plain, workspace = conf.weights_layout, random_weights(desc, 0), None
    if layout.is_narrow:
        weights = Buffer.holding(device, pack_stored(layout, stored_form(plain, layout)))
    else:
        in_place = conf.kernels.cell.in_place
        weights = (
            PlainBuffers(device, plain, layout.shapes)
            if in_place
            else pack(layout, plain, device, 0)
        )
    if conf.is_training:
        workspace = Buffer.allocate(device, conf.workspace_bytes, DEFAULT_STREAM)
    x, y, attention = draw(call.x_shape, call.y_shape, call.attention_shape)
    x = desc.quantization.encode(x) if desc.quantization else x
    initial, final = draw(*call.state_shapes), draw(*call.state_shapes)
    request = Request(call, Threads(1))
    arguments = Arguments(
        weights, x, y, join_state(initial), join_state(final), lengths,
        None if layout.program.find_part("attention") is None else attention,
        workspace=workspace, receipt=np.zeros(4, np.int64) if workspace else None,
    )  # fmt: skip
    Executor(forward, device).bind(request)(*arguments)
    if conf.is_fwd:
        return [y, *final]
    dy, dx = draw(call.y_shape, call.x_shape)
    Executor(conf, device).bind(request)(*arguments._replace(y=dy, dx=dx))
    return [dx, *final]

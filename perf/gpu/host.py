"""The host's share of a CUDA call: its CPU time and its launches, over a driver that does nothing.

    python -m perf.gpu.host [CHECKOUT ...]

It needs Linux and a C compiler, and no GPU. CPU tensors stand in for CUDA's, so the times leave out
the driver's own work and the launches of PyTorch's operators. Each checkout runs in a process of
its own, and they take turns. Ratios are to the first checkout; this one comes last.
"""

import argparse
import contextlib
import ctypes
import functools
import itertools
import multiprocessing
import operator
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, util
from pathlib import Path
from typing import Any

# Each call's kind, and its variety. Ragged ones repeat their lengths, or bring new ones each time.
_VARIETIES = ("", "one step", "packed", "newly packed", "float16")
CALLS = [(kind, v) for kind in ("network", "inference", "training") for v in _VARIETIES]
_STEPS, _BATCH, _HIDDEN = 20, 4, 256  # of an LSTM. Time is spent on launches, not on elements
_ROUNDS, _SAMPLES, _CALLS_PER_SAMPLE = 40, 5, 10

# An H100 that counts launches and memsets. The bindings find each function through the last one.
_DRIVER = r"""
#include <string.h>
long launches, memsets;
static int nothing(void) { return 0; }
static int launch(void) { launches++; return 0; }
static int set(void) { memsets++; return 0; }
static int zero(int *result) { *result = 0; return 0; }
static int one(int *result) { *result = 1; return 0; }
static int version(int *result) { *result = 13000; return 0; }
static int large(long *result) { *result = 80L << 30; return 0; }
static int name(char *result) { strcpy(result, "no GPU"); return 0; }
static int capturing(void *stream, int *result) { return zero(result); }
static int attribute(int *result, int which) {
    static int known[200] = {[16] = 132, [38] = 50 << 20, [75] = 9, [95] = 1, [97] = 227 << 10};
    *result = known[which];
    return 0;
}
static struct { char *name; void *function; } functions[] = {
    {"cuLaunchKernel", launch}, {"cuLaunchCooperativeKernel", launch}, {"cuMemsetD8Async", set},
    {"cuDeviceGet", zero}, {"cuCtxGetDevice", zero}, {"cuDriverGetVersion", version},
    {"cuDeviceTotalMem", large}, {"cuMemAlloc", large}, {"cuMemAllocFromPoolAsync", large},
    {"cuDeviceGetName", name}, {"cuStreamIsCapturing", capturing},
    {"cuDeviceGetAttribute", attribute}, {"cuOccupancyMaxActiveBlocksPerMultiprocessor", one},
};
int cuGetProcAddress_v2(const char *name, void **function) {
    *function = nothing;
    for (int i = 0; i < sizeof functions / sizeof *functions; i++)
        if (!strcmp(name, functions[i].name)) *function = functions[i].function;
    return 0;
}
"""


def _start(checkout: Path, library: Path) -> None:
    """Imports this checkout's rnnprims, and sends CPU tensors down its CUDA path."""
    sys.path.insert(0, str(checkout))
    ctypes.CDLL(str(library))
    if not Path(found := import_module("rnnprims").__path__[0]).is_relative_to(checkout):
        raise ImportError(f"rnnprims: expected the one in {checkout}, found {found}")
    package = "rnnprims.cuda" + ".runtime" * bool(util.find_spec("rnnprims.cuda.runtime"))
    names = f"{package}.driver", "rnnprims.cuda.self_check", "rnnprims.torch.dispatch", "torch"
    modules: list[Any] = list(map(import_module, names))
    driver, check, dispatch, torch = modules
    driver.machine_code = lambda kernel, architecture: ("kernel", b"\x7fELF")
    device = driver.device_at(0)
    driver.device_at, check.checked = lambda ordinal: device, lambda conf, device: conf
    torch.set_num_threads(1)
    torch.Tensor.is_cuda, torch._C._cuda_getCurrentRawStream = True, int
    torch.cuda.device = contextlib.nullcontext

    create = getattr(dispatch.operation_for, "__wrapped__", None)  # where older checkouts have it
    create = create or import_module("rnnprims.torch.engines").new_operation

    def on_cuda(*arguments: Any) -> Any:
        cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
        made = create(*(gpu if argument == cpu else argument for argument in arguments))
        if getattr(made, "_primitives", made).engine != "cuda":
            raise RuntimeError("the module would not run on the CUDA engine")
        made.device = cpu
        return made

    dispatch.operation_for = functools.cache(on_cuda)


@functools.cache
def _contender(kind: str, variety: str) -> Callable[[], object]:
    import torch
    from torch.nn.utils.rnn import PackedSequence

    import rnnprims as rp
    import rnnprims.torch

    dtype = torch.float16 if variety == "float16" else torch.float32
    rows = torch.zeros(_STEPS * _BATCH, _HIDDEN, dtype=dtype)
    inputs: list[tuple[Any, Any]] = [(rows.view(_STEPS, _BATCH, -1), None)]
    state = None
    if variety == "one step":
        inputs, state = [(rows[None, :_BATCH], None)], tuple(torch.zeros(2, 1, _BATCH, _HIDDEN))
    elif "packed" in variety:
        ends = torch.combinations(torch.arange(1, _STEPS), _BATCH - 1)[: 1000 ** ("new" in variety)]
        sizes = 1 + (ends[..., None] > torch.arange(_STEPS)).sum(1)
        inputs = [(rows[: each.sum()], each) for each in sizes]
    if kind == "network":
        net = rp.LSTM(_HIDDEN, _HIDDEN, engine="cuda")
        calls = [functools.partial(net, x, state, batch_sizes=n) for x, n in inputs]
    else:
        module = rnnprims.torch.LSTM(_HIDDEN, _HIDDEN, dtype=dtype)
        parameters = [*module.requires_grad_(kind == "training").parameters()]

        def train(x: Any, values: torch.Tensor) -> object:
            y = module(x, state)[0]
            return torch.autograd.grad(y if x is values else y.data, [values, *parameters], values)

        calls = []
        for values, n in inputs:
            x = values.requires_grad_(kind == "training")
            x = x if n is None else PackedSequence(x, n)
            job = (train, x, values) if kind == "training" else (module, x, state)
            calls.append(functools.partial(*job))
    return functools.partial(next, map(operator.call, itertools.cycle(calls)))


def _turn(library: Path, call: tuple[str, str]) -> tuple[float, int, int]:
    """The least CPU seconds of the process per call, and a call's launches and memsets."""
    run, driver = _contender(*call), ctypes.CDLL(str(library))
    seconds = min(
        timeit.repeat(run, timer=time.process_time, number=_CALLS_PER_SAMPLE, repeat=_SAMPLES)
    )
    launches, memsets = (ctypes.c_long.in_dll(driver, name) for name in ("launches", "memsets"))
    launches.value = memsets.value = 0
    run()
    return seconds / _CALLS_PER_SAMPLE, launches.value, memsets.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", nargs="*", type=Path, help="other checkouts to compare with")
    checkouts = [
        path.resolve() for path in (*parser.parse_args().checkouts, Path(__file__).parents[2])
    ]
    with contextlib.ExitStack() as stack:
        library = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o"]
        subprocess.run([*command, str(library)], input=_DRIVER, text=True, check=True)
        spawn = multiprocessing.get_context("spawn")
        pools = [ProcessPoolExecutor(1, spawn, _start, (path, library)) for path in checkouts]
        for pool in pools:
            stack.enter_context(pool)
        print(f"{'call':24} {'us':>7} {'ratio':>6} launches memsets  checkout")
        for call in CALLS:
            rounds = [
                [pool.submit(_turn, library, call).result() for pool in pools]
                for _ in range(_ROUNDS)
            ]
            best = list(map(min, zip(*rounds, strict=True)))
            for path, (seconds, launches, memsets) in zip(checkouts, best, strict=True):
                print(
                    f"{' '.join(call):24} {1e6 * seconds:7.1f} {seconds / best[0][0]:6.2f} "
                    f"{launches:8} {memsets:7}  {path}"
                )


if __name__ == "__main__":
    main()

"""From a kernel to machine code for one architecture, through numba-cuda and nvJitLink."""

import contextlib
import re
from collections.abc import Iterator
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock

from rnnprims.cuda.codegen.jit import CudaKernel
from rnnprims.runtime import cache, forks


class Compiled(NamedTuple):
    entry: str
    cubin: bytes
    ptx: str
    log: str  # the assembler's, with registers and spills


@contextlib.contextmanager
def _patched_numba_cuda(capability: tuple[int, int]) -> Iterator[None]:
    """Every patch to numba-cuda, with the versions that need it. All are undone on the way out."""
    with global_compiler_lock, contextlib.ExitStack() as undo:
        # numba-cuda 0.30 with NumPy 2.5 or later: its first compilation imports a module that
        # names `np.row_stack`, which is gone.
        if not hasattr(np, "row_stack"):
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
            undo.callback(vars(np).pop, "row_stack")
            import_module("numba.cuda.np.arrayobj")
        # numba-cuda 0.30: it opens the current device to learn a device function's architecture.
        # Given the architecture instead, it compiles the same way with a GPU and without.
        undo.callback(setattr, dispatcher, "get_current_device", dispatcher.get_current_device)
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        yield


@forks.uninterrupted()
def compile_kernel(kernel: CudaKernel, architecture: str) -> Compiled:
    capability = divmod(int(architecture.removeprefix("sm_")), 10)
    function, bounds = kernel.dispatcher.py_func, (kernel.threads, 1)
    with _patched_numba_cuda(capability):
        ptx, _ = cuda.compile_ptx(function, kernel.signature, cc=capability, launch_bounds=bounds)
    if kernel.cluster > 1:  # numba-cuda has no option for this
        directives = f".explicitcluster\n.reqnctapercluster 1, {kernel.cluster}, 1\n"
        ptx = ptx.replace(".maxntid", directives + ".maxntid")
    return assemble(ptx, architecture)


def assemble(ptx: str, architecture: str) -> Compiled:
    options = LinkerOptions(arch=architecture, verbose=True, ptxas_options=["-v"])
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    cubin = bytes(linker.link("cubin").code)
    (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return Compiled(entry, cubin, ptx, linker.get_info_log())


_VERSIONS = [metadata.version(name) for name in ("numba-cuda", "cuda-bindings")]
cache.fingerprint("cuda")


def machine_code(kernel: CudaKernel, architecture: str) -> tuple[str, bytes]:
    """The entry's name and the cubin, from the cache if possible."""

    def build() -> bytes:
        compiled = compile_kernel(kernel, architecture)
        return compiled.entry.encode() + b" " + compiled.cubin

    key = repr((_VERSIONS, cache.compiler_versions(), architecture, kernel.key))
    entry, _, cubin = cache.fetch("cuda", kernel.name, key, build).partition(b" ")
    return entry.decode(), cubin

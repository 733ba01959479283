"""From a kernel to machine code for one architecture, through numba-cuda and nvJitLink."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock

from rnnprims.cuda.codegen.jit import CudaKernel

__all__: list[str] = []


class Compiled(NamedTuple):
    entry: str
    cubin: bytes
    ptx: str
    log: str  # the assembler's, with registers and spills


@functools.cache
def _import_numba_cuda_arrays() -> None:
    """numba-cuda 0.30 names `np.row_stack` on import, and NumPy 2.5 has removed it."""
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]


@contextlib.contextmanager
def _compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Numba opens the current device to learn a device function's architecture. This gives it the
    architecture instead, so that it compiles the same way with a GPU and without."""
    with global_compiler_lock:
        original = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        try:
            yield
        finally:
            dispatcher.get_current_device = original


def compile_kernel(kernel: CudaKernel, architecture: str) -> Compiled:
    _import_numba_cuda_arrays()
    capability = divmod(int(architecture.removeprefix("sm_")), 10)
    function, bounds = kernel.dispatcher.py_func, (kernel.threads, 1)
    with _compiling_for(capability):
        ptx, _ = cuda.compile_ptx(function, kernel.signature, cc=capability, launch_bounds=bounds)
    options = LinkerOptions(arch=architecture, verbose=True, ptxas_options=["-v"])
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    cubin = bytes(linker.link("cubin").code)
    (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return Compiled(entry, cubin, ptx, linker.get_info_log())


def _fingerprint() -> bytes:
    package = Path(__file__).parents[2]
    shared = package.glob("conf/*.py")
    sources = sorted([*package.glob("cuda/**/*.py"), *package.glob("cells/*.py"), *shared])
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    versions = [metadata.version(name) for name in ("numba-cuda", "cuda-bindings", "llvmlite")]
    return repr((versions, settings)).encode() + b"".join(map(Path.read_bytes, sources))


_FINGERPRINT = hashlib.sha256(_fingerprint()).hexdigest()  # of the code that this process runs


def _cache_entry(kernel: CudaKernel, architecture: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rnnprims"
    digest = hashlib.sha256(f"{_FINGERPRINT}{architecture}{kernel.key}".encode()).hexdigest()
    return Path(os.environ.get("RNNPRIMS_CACHE_DIR") or shared, f"{kernel.name}-{digest[:32]}.zip")


def machine_code(kernel: CudaKernel, architecture: str) -> tuple[str, bytes]:
    """The entry's name and the cubin, from disk if possible. A zip archive has checksums, so a
    damaged cache file only costs a compilation, as does one that cannot be written."""
    with (
        contextlib.suppress(Exception),
        zipfile.ZipFile(_cache_entry(kernel, architecture)) as kept,
    ):
        (entry,) = kept.namelist()
        return entry, kept.read(entry)
    compiled = compile_kernel(kernel, architecture)
    with contextlib.suppress(OSError, RuntimeError):  # the latter: there is no home folder
        path = _cache_entry(kernel, architecture)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with zipfile.ZipFile(Path(folder, path.name), "w") as archive:
                archive.writestr(compiled.entry, compiled.cubin)
            os.replace(Path(folder, path.name), path)
    return compiled.entry, compiled.cubin

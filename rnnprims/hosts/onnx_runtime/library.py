"""A shared library that stands for a function which is in memory already.

ONNX Runtime's Python API takes custom operators from a library alone.
"""

import contextlib
import ctypes
import functools
import hashlib
import platform
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rnnprims.hosts.onnx_runtime import elf, pe
from rnnprims.runtime import system

_SYMBOL = "RegisterCustomOps"


def is_supported() -> bool:
    if system.IS_WINDOWS:
        return sysconfig.get_platform() == "win-amd64"
    libc, version = platform.libc_ver()
    is_recent = libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= elf.FIRST_GLIBC
    return system.IS_LINUX and platform.machine() in elf.MACHINES and is_recent


@contextlib.contextmanager
def exporting(address: int) -> Iterator[Path]:
    """A library whose `RegisterCustomOps` is at this address. One thread at a time may use it."""
    if not is_supported():
        found = f"{'macOS' if system.IS_MACOS else sys.platform} on {platform.machine()}"
        if system.IS_LINUX:
            libc = " ".join(platform.libc_ver()).strip()
            found += f" with {libc or 'another C library, such as musl'}"
        raise OSError(
            "InferenceSession: expected Linux on x86-64 or Arm64 with glibc 2.28 or later, or "
            f"Windows on x86-64, found {found} (rnnprims.from_onnx works on any system)"
        )
    if system.IS_WINDOWS:
        path, target = _loaded_dll()
        target.value = address
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rnnprims.so")).write_bytes(elf.library_with(_SYMBOL, address))
        yield path


@functools.cache
def _loaded_dll() -> tuple[Path, ctypes.c_void_p]:
    """Windows cannot delete a loaded DLL, so all processes share one in the cache folder."""
    contents = pe.library_with(_SYMBOL)
    name = f"onnx_operator-{hashlib.sha256(contents).hexdigest()[:16]}.dll"
    path = (system.cache_folder() / name).absolute()
    if not _holds(path, contents):
        with contextlib.suppress(OSError):  # another process may be first
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(contents)
    if not _holds(path, contents):
        (path := Path(tempfile.mkdtemp(), name)).write_bytes(contents)
    function = ctypes.cast(ctypes.CDLL(str(path))[_SYMBOL], ctypes.c_void_p).value or 0
    return path, ctypes.c_void_p.from_address(function + pe.TARGET_OFFSET)


def _holds(path: Path, contents: bytes) -> bool:
    with contextlib.suppress(OSError):
        return path.read_bytes() == contents
    return False

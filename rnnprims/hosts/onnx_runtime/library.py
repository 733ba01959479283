"""A shared library that stands for a function which is in memory already.

ONNX Runtime's Python API takes custom operators from a library alone.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import sys
import sysconfig
import tempfile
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


def require_support() -> None:
    if not is_supported():
        found = f"{'macOS' if system.IS_MACOS else sys.platform} on {platform.machine()}"
        if system.IS_LINUX:
            libc = " ".join(platform.libc_ver()).strip()
            found += f" with {libc or 'another C library, such as musl'}"
        raise OSError(
            "expected Linux on x86-64 or Arm64 with glibc 2.28 or later, or Windows on x86-64, "
            f"found {found}"
        )


@functools.cache
def exporting(address: int) -> str:
    """The path of a library whose `RegisterCustomOps` is at this address.

    It stays loaded, so the loader knows it by that path even if the file goes.
    """
    if system.IS_WINDOWS:
        path, target = _loaded_dll()
        target.value = address
        return str(path)
    contents = elf.library_with(_SYMBOL, address)
    try:
        # It is never closed, or another library could come by the same path.
        descriptor = os.memfd_create("rnnprims")
        os.write(descriptor, contents)
        return _loaded(f"/proc/self/fd/{descriptor}")
    except (AttributeError, OSError):  # a sandbox has no /proc, or Python was built without it
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "rnnprims.so")).write_bytes(contents)
            return _loaded(str(path))


def _loaded(path: str) -> str:
    ctypes.CDLL(path)
    return path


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

"""Compiled code on disk.

An entry's name covers everything that shaped it: the package's kernel sources, the versions of
Python, Numba and LLVM, the CPU, and the caller's own key. So an entry is never stale, only
unused. A damaged, unreadable or unwritable entry costs a compilation and nothing else.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba

from rnnprims.conf.target import host_cpu

__all__: list[str] = []

# Outside cpu/ and cells/, the modules whose functions and constants end up in compiled code.
SHARED_SOURCES = ("conf", "runtime")

listeners: list[Callable[[str], None]] = []  # told what is about to be compiled
_compilations = 0


def compilations() -> int:
    """How many times this process has missed the cache."""
    return _compilations


def folder() -> Path:
    if chosen := os.environ.get("RNNPRIMS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rnnprims"


def _fingerprint() -> bytes | None:
    """None if the sources cannot be read, as in a zip file. Then nothing is kept on disk."""
    package = Path(__file__).parent.parent
    shared = [path for name in SHARED_SOURCES for path in (package / name).glob("*.py")]
    sources = sorted([*(package / "cpu").rglob("*.py"), *(package / "cells").glob("*.py"), *shared])
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    digest = hashlib.sha256(
        repr((sys.version, numba.__version__, llvmlite.__version__, host_cpu(), settings)).encode()
    )
    try:
        for source in sources:
            digest.update(source.read_bytes())
    except OSError:
        return None
    return digest.digest()


# Taken at import, so that it describes the code that this process runs even after an upgrade.
_FINGERPRINT = _fingerprint()


def _path(name: str, key: str) -> Path:
    if _FINGERPRINT is None:
        raise FileNotFoundError("the package's sources")
    return folder() / f"{name}-{hashlib.sha256(_FINGERPRINT + key.encode()).hexdigest()[:32]}"


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def load(name: str, key: str = "") -> bytes | None:
    """The stored bytes. None announces that the caller will now compile them."""
    global _compilations
    with contextlib.suppress(OSError, RuntimeError):  # the latter: there is no home folder
        path = _path(name, key)
        stored = path.read_bytes()
        if stored[:32] == _checksum(path, stored[32:]):
            return stored[32:]
    _compilations += 1
    for listener in listeners:
        listener(name)
    return None


def store(name: str, key: str, payload: bytes) -> None:
    """Writes under another name and renames, so that no other process reads half an entry."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(name, key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, "entry")
            draft.write_bytes(_checksum(path, payload) + payload)
            draft.replace(path)

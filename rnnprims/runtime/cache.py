"""Machine code on disk, for both engines.

An entry's name covers the engine's sources and the caller's own key. So an entry is never stale,
only unused. A damaged, unreadable or unwritable entry costs a compilation and nothing else.

The package may bring entries of its own, in `prebuilt/`. Those serve whichever compiler is here.
"""

import contextlib
import functools
import hashlib
import importlib.util
import marshal
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import llvmlite

from rnnprims.runtime import system

# The packages from which each engine's code is compiled.
_SHARED = "cells", "conf", "runtime"
SOURCES = {"cpu": ("cpu", "hosts", "jit", *_SHARED), "cuda": ("cuda", *_SHARED)}

listeners: list[Callable[[str], None]] = []  # told what is about to be compiled
fetched: set[str] = set()  # the entries that this process has asked for
_compiled: list[str] = []


def compilations() -> int:
    """How many times this process has missed the cache."""
    return len(_compiled)


def _plain(code: Any) -> Any:
    """For marshal's version 2, whose bytes depend on values alone. It takes no constant slices."""
    if isinstance(code, CodeType):
        return code.replace(co_consts=_plain(code.co_consts))
    if isinstance(code, tuple):
        return (*map(_plain, code),)
    return repr(code) if isinstance(code, slice) else code


def _sources(name: str) -> Iterator[bytes]:
    """Of a package, in any order. The import system also reads zip files and a frozen
    application's bytecode, but takes three times as long as reading a folder."""
    spec: Any = importlib.util.find_spec(name)
    if isinstance(spec.loader, SourceFileLoader):
        yield from map(Path.read_bytes, Path(spec.origin).parent.rglob("[!.]*.py"))
        return
    if (source := spec.loader.get_source(name)) is None:
        yield marshal.dumps(_plain(spec.loader.get_code(name)), 2)
    else:
        yield source.encode()
    for child in pkgutil.iter_modules(spec.submodule_search_locations or ()):
        yield from _sources(f"{name}.{child.name}")


@functools.cache
def fingerprint(engine: str) -> str:
    """An engine asks at its import, so that this describes the code that the process runs."""
    sources = (sorted(_sources(f"rnnprims.{package}")) for package in SOURCES[engine])
    return hashlib.sha256(b"".join(map(b"".join, sources))).hexdigest()


def compiler_versions() -> str:
    """For the key of code that a new compiler should replace."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return repr((sys.version, llvmlite.__version__, settings))


def _stored(entry: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        yield pkgutil.get_data("rnnprims", f"prebuilt/{entry}") or b""
    with contextlib.suppress(OSError, RuntimeError):  # the latter if there is no home folder
        yield (system.cache_folder() / entry).read_bytes()


def fetch(engine: str, name: str, key: str, compile: Callable[[], bytes]) -> bytes:
    """What `compile` returns, or returned in an earlier process. `key` must determine that."""
    entry = f"{name}-{hashlib.sha256((fingerprint(engine) + key).encode()).hexdigest()[:32]}"
    fetched.add(entry)
    for stored in _stored(entry):
        if stored == _sealed(entry, stored[32:]):
            return stored[32:]
    _compiled.append(name)
    for listener in listeners:
        listener(name)
    code = compile()
    with contextlib.suppress(OSError, RuntimeError, ImportError):
        # Compiling imports modules, which an upgrade may have replaced in the meantime.
        if fingerprint.__wrapped__(engine) == fingerprint(engine):
            _store(system.cache_folder() / entry, _sealed(entry, code))
    return code


def _sealed(entry: str, code: bytes) -> bytes:
    return hashlib.sha256(entry.encode() + code).digest() + code


def _store(path: Path, contents: bytes) -> None:
    """Writes under another name and renames, so that no other process reads half an entry."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""An .npz file that is written atomically, and read without trusting what it declares."""

import contextlib
import encodings.cp437  # noqa: F401  (zipfile would import it on first use: see `forks`)
import errno
import math
import os
import secrets
import shutil
import stat
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from rnnprims.runtime import system

_ZIP_SIGNATURE = b"PK\x03\x04"
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def write_files(writers: Mapping[Path, Callable[[IO[bytes]], object]]) -> None:
    """Writes a draft beside each file, and renames them once all are on the disk."""
    drafts: dict[Path, tuple[Path, Path]] = {}
    keeps_owner, only_copy = {}, None
    try:
        for path, write in writers.items():
            target = Path(os.path.realpath(path))  # a link keeps pointing at the file
            if target.exists() and not target.is_file():
                raise ValueError(f"{path}: expected a place for a file, found something else there")
            # A rename asks only the folder's permission, and root is never asked at all.
            if target.exists() and not (
                os.access(target, os.W_OK) and target.stat().st_mode & 0o222
            ):
                raise PermissionError(errno.EACCES, "the file is read-only")
            draft = target.with_name(f".rnnprims-{secrets.token_hex(8)}.tmp")
            drafts[path] = draft, target
            with draft.open("xb") as file:
                keeps_owner[path] = not target.exists() or system.copy_owner(target, draft)
                if target.exists():
                    shutil.copystat(target, draft)  # with its access control list
                write(file)
                file.flush()
                os.fsync(file.fileno())
        for path, (draft, target) in drafts.items():
            if keeps_owner[path]:
                draft.replace(target)
                continue
            with target.open("wb") as old, draft.open("rb") as new:
                only_copy = draft
                shutil.copyfileobj(new, old)
                old.flush()
                os.fsync(old.fileno())
            only_copy = None
    except OSError as error:  # which would name the draft, not the user's file
        cause = (error.strerror or str(error)) + f" (the network is in {only_copy})" * bool(
            only_copy
        )
        raise OSError(error.errno, cause, str(path)) from error
    finally:
        for draft, _ in drafts.values():
            with contextlib.suppress(OSError):
                if draft != only_copy:
                    draft.unlink()


def open_regular_file(path: Path) -> IO[bytes]:
    """Refuses anything else, since opening a pipe would block."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path}: expected a saved network, found something other than a file")
    return path.open("rb")


class Archive:
    """The arrays of an uncompressed .npz file. Together they are no larger than the file, and
    none is allocated before its shape and type are known to be the expected ones.

    Attributes:
        sizes: the bytes of each array's file, by its name.
    """

    def __init__(self, file: IO[bytes]) -> None:
        size, start = os.fstat(file.fileno()).st_size, file.read(len(_ZIP_SIGNATURE))
        if not _ZIP_SIGNATURE.startswith(start):
            raise ValueError("expected an .npz file, found another format")
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise ValueError(
                f"expected a whole .npz file, found {size} bytes that are truncated or damaged"
            ) from error
        members = self._zip.infolist()
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        if len(self._members) < len(members):
            raise ValueError("expected arrays with distinct names, found one twice")
        for name, member in self._members.items():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{name}: expected no compression, as from numpy.savez")
        declared = sum(max(member.file_size, member.compress_size) for member in members)
        if declared > size:
            raise ValueError(f"expected arrays within the file's {size} bytes, found {declared}")
        self.sizes = {name: member.file_size for name, member in self._members.items()}

    def read(self, name: str, dtype: np.dtype, shape: tuple[int | None, ...]) -> np.ndarray:
        """A read-only array. An axis of None may have any size."""
        if name not in self._members:
            raise ValueError(f"{name}: expected an array of this name, found none")
        with self._zip.open(self._members[name]) as member:
            try:
                found, fortran, kind = _HEADER_READERS[np.lib.format.read_magic(member)](member)
            except Exception as error:  # a damaged header can raise whatever Python's parser does
                message = f"{name}: expected a .npy array, found damage: {error!r}"
                raise ValueError(message) from error
            if kind != dtype:
                raise ValueError(f"{name}: expected dtype {dtype}, found {kind}")
            if len(found) != len(shape) or any(
                size < 0 or wanted not in (None, size)
                for wanted, size in zip(shape, found, strict=True)
            ):
                wanted_shape = str(shape).replace("None", "any")
                raise ValueError(f"{name}: expected shape {wanted_shape}, found {found}")
            needed, left = math.prod(found) * dtype.itemsize, self.sizes[name] - member.tell()
            if needed != left:
                raise ValueError(f"{name}: expected {needed} bytes for {found}, found {left}")
            values = np.frombuffer(member.read(needed), dtype)  # the last byte triggers the CRC
        return values.reshape(found, order="F" if fortran else "C")

"""Hands a rewritten model to ONNX Runtime, with no more copies of its tensors than need be."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnxruntime

from rnnprims.hosts.onnx_runtime import registration, schema
from rnnprims.onnx import settings
from rnnprims.onnx.graph import walk
from rnnprims.onnx.model import ModelFile, external_location

_BUILT_IN_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.")
_LARGE = 1 << 20  # bytes


@contextlib.contextmanager
def handed_over(
    file: ModelFile, options: onnxruntime.SessionOptions
) -> Iterator[tuple[str | bytes, onnxruntime.SessionOptions]]:
    """The model and the options to load it with. It closes `file`.

    The user's options gain our operator at most. Whatever else must change, changes in a copy.
    """
    folder = _data_folder(file, options)
    if folder or options.optimized_model_filepath:
        _check_operators(file)
        options = settings.copy_of(options)
        options.optimized_model_filepath = ""
    if folder:
        options.add_session_config_entry(settings.DATA_FOLDER, folder)
    if any(entry.domain == schema.DOMAIN for entry in file.proto.opset_import):
        registration.register(options)
    with contextlib.ExitStack() as stack:
        # ONNX Runtime heeds the folder for bytes. It makes the same copies of a file, and so a
        # large model takes less memory as one.
        has_external_data = any(map(external_location, file.tensors()))
        model = _written(file, stack, in_memory=has_external_data)
        file.close()
        yield model, options


def _written(file: ModelFile, stack: contextlib.ExitStack, in_memory: bool) -> str | bytes:
    pieces = file.pieces()
    if not in_memory and sum(map(len, pieces)) >= _LARGE:
        with contextlib.suppress(OSError):  # no folder is writable, or it is full
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
            with path.open("wb") as stream:
                stream.writelines(pieces)
            return str(path)
    return b"".join(pieces)


def _data_folder(file: ModelFile, options: onnxruntime.SessionOptions) -> str:
    """The folder to tell ONNX Runtime, or "" if it needs none.

    For bytes, it follows no link out of that folder, which a download cache needs. So tensors
    behind such links are pointed at their real files.
    """
    tensors = [tensor for tensor in file.tensors() if external_location(tensor)]
    if not (file.path and tensors):
        return ""
    if settings.data_folder(options):
        raise ValueError(f"sess_options has {settings.DATA_FOLDER}, and the model has a folder too")
    folder, locations = os.path.realpath(file.path.parent), set(map(external_location, tensors))
    if all(Path(os.path.realpath(Path(folder, at))).is_relative_to(folder) for at in locations):
        return folder
    if any(map(settings.Overrides(options).has_file, locations)):
        raise ValueError("sess_options replaces external data that lies behind links")
    files = {location: file.external_file(location) for location in locations}
    folder = os.path.commonpath([path.parent for path in files.values()])
    for entry in (entry for tensor in tensors for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = files[entry.value].relative_to(folder).as_posix()
    return folder


def _check_operators(file: ModelFile) -> None:
    """A copy of the options lacks the operators that the user has registered."""
    own = {"", schema.DOMAIN, *(function.domain for function in file.functions)}
    for domain in {node.proto.domain for node in walk(file.graph)} - own:
        if not domain.startswith(_BUILT_IN_DOMAINS):
            raise ValueError(
                f"the model has custom operators of {domain!r}, as well as external data or an "
                "optimized_model_filepath"
            )

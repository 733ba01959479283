"""What a session's options and providers mean for its recurrent nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from rnnprims.runtime import forks, parallelism, system

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
CPU = "CPUExecutionProvider"
_RUNS_NO_NODES = "AzureExecutionProvider"


def provider_before_cpu(providers: Any, options: onnxruntime.SessionOptions) -> str | None:
    """One that this build has, and that gets to choose its nodes before the CPU does."""
    if not (providers and isinstance(providers, Sequence)):
        return "the provider in sess_options" if options.has_providers() else None
    available = [name for name in onnxruntime.get_available_providers() if name != _RUNS_NO_NODES]
    names = (entry[0] if isinstance(entry, tuple) and entry else entry for entry in providers)
    first = next((name for name in names if name in available), CPU)
    return None if first == CPU else first


def threads_of(options: onnxruntime.SessionOptions) -> int:
    """The most that a node uses. By default ONNX Runtime has one for each physical core."""
    limit, asked = parallelism.get_num_threads(), options.intra_op_num_threads
    return min(limit, asked if asked > 0 else system.physical_cores() or limit)


def data_folder(options: onnxruntime.SessionOptions) -> str:
    """Where the options say that external data lies, or ""."""
    try:
        return str(options.get_session_config_entry(DATA_FOLDER))
    except RuntimeError:
        return ""


@forks.prepares
def copy_of(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """All but their custom operators and providers. It borrows their initializers.

    Only a session can copy options. This one is never initialised, so it applies none of them,
    except that it would start a profile.
    """
    header = '<ir_version: 7, opset_import: ["": 13]>'
    model = onnx.parser.parse_model(header + "copy (float x) => (float y) {y = Identity(x)}")
    profiles, options.enable_profiling = options.enable_profiling, False
    try:
        copy = native.InferenceSession(options, model.SerializeToString(), False, False)
    finally:
        options.enable_profiling = profiles
    copy = copy.session_options
    copy.enable_profiling = profiles
    return copy


class Overrides:
    """Which of a model's tensors the options replace.

    Options do not give their values back. But they refuse a name twice, so a copy tells which
    names they have.
    """

    def __init__(self, options: onnxruntime.SessionOptions) -> None:
        copy, value = copy_of(options), onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1))
        self.has_folder = bool(data_folder(options))
        self.has_tensor = functools.cache(
            lambda name: (
                _refuses(copy.add_initializer, name, value)
                or _refuses(copy.add_external_initializers, [name], [value])
            )
        )
        add_files = copy.add_external_initializers_from_files_in_memory
        self.has_file = functools.cache(lambda name: _refuses(add_files, [name], [b"0"], [1]))


def _refuses(add: Callable[..., None], *arguments: object) -> bool:
    try:
        add(*arguments)
    except RuntimeError:
        return True
    return False

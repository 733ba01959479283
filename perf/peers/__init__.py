"""The libraries that rnnprims is measured against.

Each has a module here, whose `inference(problem, threads)` lists its fastest ways to run a problem.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

# Both runtimes report their use over the network unless told otherwise before they are imported.
# OpenVINO does so from its model converter, which it can be imported without.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

ONNX_RUNTIME, OPENVINO, PYTORCH, ONEDNN = "ONNX Runtime", "OpenVINO", "PyTorch", "oneDNN"
# oneDNN is loaded after PyTorch. They share one OpenMP runtime, and it should be PyTorch's own.
ALL = (ONNX_RUNTIME, OPENVINO, PYTORCH, ONEDNN)

# Each peer's module, and the packages that it needs.
_PEERS = {
    ONNX_RUNTIME: ("onnx_runtime", ("onnx", "onnxruntime")),
    OPENVINO: ("open_vino", ("onnx", "openvino")),
    PYTORCH: ("pytorch", ("torch",)),
    ONEDNN: ("one_dnn", ()),
}


class Unsupported(Exception):
    """A peer cannot run a problem. The message tells the report's reader why."""


def load(*names: str) -> tuple[dict[str, ModuleType], list[str]]:
    """The modules of those peers that are installed, and the names of those that are missing."""
    present = {
        name: import_module(f"{__name__}.{_PEERS[name][0]}")
        for name in names
        if _is_installed(name)
    }
    return present, [name for name in names if name not in present]


def _is_installed(name: str) -> bool:
    if name == ONEDNN:
        return import_module(f"{__name__}.one_dnn.library").find() is not None
    return all(map(find_spec, _PEERS[name][1]))

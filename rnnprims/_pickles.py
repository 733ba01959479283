"""Keeps pickles and `torch.save` files of released versions loading.

They name each class and function by the module that held it then. Such a module is stood in for by
one that looks its names up where they are now.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np


# By a released module's name: the module that has its names now, and those that went elsewhere.
# `cuda.conf`, `cuda.phases` and `cuda.tiling` still exist and are imported on demand, so a stand-in
# would hide them. Each ends with an alias for its renamed class instead.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "calibration": ("network.calibration", {}),
    "call": ("conf.call", {"Call": "_pickles:_CallOfVersion1"}),
    "conf": ("conf.rnn", {}),
    "cuda.formats": ("cuda.kernels.formats", {"Format": "cuda.kernels.formats:NumberFormat"}),
    "cuda.gemm": ("cuda.kernels.gemm", {"Tile": "conf.blocking:GemmTile"}),
    "cuda.lanes": ("cuda.kernels.lanes", {}),
    "desc": ("conf.desc", {}),
    "expr": ("cells.expr", {}),
    "flat": ("weights.flat", {}),
    "interop.importers": ("importers", {}),
    "interop.keras": ("keras.importer", {}),
    "layers": (
        "network.standard",
        {"Network": "network.layers:Network", "load": "network.loading:load"},
    ),
    "layout": ("conf.layout", {}),
    "model": ("network.model", {}),
    "parallelism": ("runtime.parallelism", {}),
    # `primitive.backward` imports every name that such a pickle can hold.
    "primitive": ("primitive.backward", {"Record": "_pickles:_RecordOfVersion1"}),
    "primitive_desc": ("primitive.descriptor", {}),
    "static": ("conf.static", {}),
    "stream": ("network.stream", {}),
    "target": ("conf.target", {}),
    "weights": ("weights.plain", {}),
}


class _CallOfVersion1:
    def __new__(cls, *fields: Any) -> Any:
        """The call and its lengths. The last field held the sorted rows, then their lengths."""
        call, lengths = Call(*fields[:-1]), fields[-1]
        if lengths is not None:
            order, ordered, first_rows = np.split(lengths, [call.batch, 2 * call.batch])
            lengths = np.concatenate([ordered[np.argsort(order)], first_rows])
        return call, lengths


class _RecordOfVersion1:
    def __new__(cls, desc: Any, sizes: Any, seed: int, note: tuple[int, ...]) -> Any:
        return ForwardCall(desc, sizes[0], sizes[1], np.array((seed, *note, 0)[:4], np.int64))


def _find(home: str, others: dict[str, str], name: str) -> object:
    # Only classes and the functions that pickles name are found. Otherwise a tool that inspects
    # every module would start an import, and a package's own modules would be hidden.
    public = *sys.modules["rnnprims"].__all__, *sys.modules["rnnprims.cells"].__all__
    if not name[:1].isupper() and name not in (*public, "_rebuild", "_restore", "_retraced"):
        raise AttributeError(name)
    return pkgutil.resolve_name("rnnprims." + others.get(name, f"{home}:{name}"))


def install() -> None:
    for old, (home, others) in _MOVED.items():
        module = sys.modules.setdefault(f"rnnprims.{old}", ModuleType(f"rnnprims.{old}"))
        vars(module)["__getattr__"] = partial(_find, home, others)

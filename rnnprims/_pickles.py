"""Keeps pickles and `torch.save` files of released versions loading.

They name each class by the module that held it then. That module is stood in for by one that
looks the name up where it is now.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType

__all__: list[str] = []

# A module of then: the one that has its names now, and each name that went elsewhere.
# `cuda.conf`, `cuda.phases` and `cuda.tiling` still exist and are imported on demand, so a stand-in
# would hide them. Each ends with an alias for its renamed class instead.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "calibration": ("network.calibration", {}),
    "call": ("conf.call", {}),
    "conf": ("conf.rnn", {}),
    "cuda.formats": ("cuda.kernels.formats", {"Format": "cuda.kernels.formats:NumberFormat"}),
    "cuda.gemm": ("cuda.kernels.gemm", {"Tile": "cuda.kernels.gemm:GemmTile"}),
    "cuda.lanes": ("cuda.kernels.lanes", {}),
    "desc": ("conf.desc", {}),
    "expr": ("cells.expr", {}),
    "layers": ("network.layers", {}),
    "layout": ("conf.layout", {}),
    "model": ("network.model", {}),
    "primitive": ("primitive.base", {}),
    "primitive_desc": ("primitive.descriptor", {}),
    "static": ("conf.static", {}),
    "stream": ("network.stream", {}),
    "target": ("conf.target", {}),
    "weights": ("weights.plain", {}),
}


def _find(home: str, others: dict[str, str], name: str) -> object:
    if name.startswith("__"):  # tools that inspect every module must not start an import
        raise AttributeError(name)
    return pkgutil.resolve_name("rnnprims." + others.get(name, f"{home}:{name}"))


def install() -> None:
    for old, (home, others) in _MOVED.items():
        module = sys.modules.setdefault(f"rnnprims.{old}", ModuleType(f"rnnprims.{old}"))
        vars(module)["__getattr__"] = partial(_find, home, others)

"""Keeps pickles and `torch.save` files of released versions loading.

They name each class and function, private ones too, by the module that held it then. A module that
has gone is stood in for by one that looks its names up where they are now.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from rnnprims.cells.program import Part
from rnnprims.conf.desc import RnnDesc
from rnnprims.network.model import Model, Passes, check_equations, equations_of
from rnnprims.primitive.results import ForwardRecord, Gradients

# By a released module's name: the module that has its names now, and those that went elsewhere.
# A stand-in would hide a module that still exists and is imported on demand. Those of `cuda` and
# `torch` therefore keep aliases of their own.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "calibration": ("network.calibration", {}),
    "call": ("", {"Call": "_pickles:_CallOfVersion1"}),
    "conf": ("conf.rnn", {}),
    "conf.call": ("", {"Call": "_pickles:_CallOfVersion2"}),
    "conf.desc": ("", {"_rebuild": "_pickles:_rebuild"}),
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
    "network.model": ("", {name: f"_pickles:{name}" for name in ("_restore", "_retraced")}),
    "parallelism": ("runtime.parallelism", {}),
    # `primitive.backward` imports every name that such a pickle can hold.
    "primitive": ("primitive.backward", {"Record": "_pickles:_RecordOfVersion1"}),
    "primitive.results": ("", {"ForwardCall": "_pickles:_RecordOfVersion2"}),
    "primitive_desc": ("primitive.descriptor", {}),
    "static": ("conf.static", {}),
    "stream": ("network.stream", {}),
    "target": ("conf.target", {}),
    "weights": ("weights.plain", {}),
}


def _rebuild(arguments: dict[str, Any]) -> RnnDesc:
    return RnnDesc(**arguments)


def _retraced(desc: RnnDesc, engine: str, equations: Any) -> Passes:
    """The listings among the equations have "attention" for the only side input."""

    def as_released(listing: str) -> str:
        return listing.replace("\nside input attention", "").replace("'side'", "'attention'")

    now = equations and equations_of(desc)  # none were stored for a user's activation
    check_equations(desc, now and tuple((as_released(p[0]), *p[1:]) for p in now), equations)
    return Passes(desc, engine)


def _restore(weights: Any, passes: Passes) -> Model:
    return Model.rounding(passes, weights)


class _CallOfVersion2:
    def __new__(cls, *fields: Any) -> Any:
        """T, N, the shapes of x, y and the states, and whether it is packed or has a timetable."""
        return fields


class _CallOfVersion1:
    def __new__(cls, *fields: Any) -> Any:
        """The call and its lengths. The last field held the sorted rows, then their lengths."""
        batch, lengths = fields[1], fields[-1]
        if lengths is not None:
            order, ordered, first_rows = np.split(lengths, [batch, 2 * batch])
            lengths = np.concatenate([ordered[np.argsort(order)], first_rows])
        return (*fields[:-1], False), lengths


class _RecordOfVersion2:
    def __new__(cls, desc: RnnDesc, call: Any, table: Any, receipt: np.ndarray) -> Any:
        """`table` has the lengths, each step's first row if x is packed, and the timetable."""
        steps, batch, x_shape, _, state_shapes, is_packed, has_timetable = call
        rows: list[Any] = [None] * 4
        if table is not None:
            lengths, first_rows, times = np.split(table, [batch, batch + steps * is_packed])
            if is_packed:
                rows[1] = np.diff(first_rows, append=x_shape[0])
            elif not has_timetable:
                rows[0] = lengths
            if has_timetable:
                ends = (rows[1] > np.c_[:batch]).sum(1) if is_packed else [steps] * batch
                first = times.reshape(desc.num_directions, steps + 1, batch)[0]
                flags = _flags(first, lengths, ends)
                rows[2:] = flags if is_packed or len(x_shape) == 3 else flags[..., 0]
        return ForwardRecord(desc, x_shape, len(state_shapes[0]) - 1, tuple(rows), receipt)


class _RecordOfVersion1:
    def __new__(cls, desc: RnnDesc, sizes: Any, seed: int, note: tuple[int, ...]) -> Any:
        return _RecordOfVersion2(desc, sizes[0], sizes[1], np.array((seed, *note, 0)[:4], np.int64))


def _flags(timetable: np.ndarray, runs: np.ndarray, ends: Any) -> np.ndarray:
    """Resets and a mask, (2, T, N), that give one direction's table: see `cpu/timetable.py`."""
    flags = np.zeros((2, *timetable[1:].shape), bool)
    for row, (count, end) in enumerate(zip(runs, ends, strict=True)):
        times, zeroes = np.divmod(timetable[: count + 1, row], 2)
        flags[1, times[:count], row] = True
        for piece in np.split(times[:count], np.flatnonzero(zeroes))[1:]:
            flags[0, piece.min(initial=end - 1), row] = True  # an empty one zeroes the final state
    return flags


def _find(home: str, others: dict[str, str], name: str) -> object:
    # Only classes and the functions that pickles name are found. Otherwise a tool that inspects
    # every module would start an import, and a package's own modules would be hidden.
    public = *sys.modules["rnnprims"].__all__, *sys.modules["rnnprims.cells"].__all__
    is_named = name[:1].isupper() or name in (*public, "_rebuild", "_restore", "_retraced")
    if not (name in others or (home and is_named)):
        raise AttributeError(name)
    return pkgutil.resolve_name("rnnprims." + others.get(name, f"{home}:{name}"))


def _set_part(part: Part, state: dict[str, Any]) -> None:
    vars(part).update(state, kind=state["kind"].replace("attention", "side"))


def _set_gradients(gradients: Any, state: tuple[None, dict[str, Any]]) -> None:
    gradients.__init__(**state[1])  # which fills in the slots that it has gained


def install() -> None:
    for old, (home, others) in _MOVED.items():
        module = sys.modules.setdefault(f"rnnprims.{old}", ModuleType(f"rnnprims.{old}"))
        vars(module)["__getattr__"] = partial(_find, home, others)
    Part.__setstate__, Gradients.__setstate__ = _set_part, _set_gradients  # type: ignore[attr-defined]

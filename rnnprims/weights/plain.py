"""Plain and packed weights, as data."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.layout import Shapes, WeightsLayout, plain_shapes
from rnnprims.runtime import arrays, forks, memory
from rnnprims.runtime.backend import NUMPY, ArrayBackend, Shape

# One dict for each layer and direction, in the states' order. See `RnnDesc.weight_shapes`.
PlainWeights: TypeAlias = list[dict[str, np.ndarray]]


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """A snapshot of plain weights in a primitive's layout. `reorder` makes one.

    Attributes:
        layout: the `weights_layout` that it was packed for. It serves any T and N.
    """

    layout: WeightsLayout
    _buffer: Any
    _fingerprint: int | None = None  # of the plain weights, for training

    def __post_init__(self) -> None:
        buffer, layout = self._buffer, self.layout
        if not (
            isinstance(layout, WeightsLayout)
            and getattr(buffer, "nbytes", None) == layout.size
            and (layout.engine != "cpu" or (type(buffer) is np.ndarray and buffer.flags.forc))
        ):
            raise ValueError("packed: expected the result of reorder(weights, layout)")

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return self.layout.size

    def __repr__(self) -> str:
        return f"PackedWeights({self.layout})"


def fingerprint(*values: object) -> int | None:
    """A hash of about a thousand elements of each array. None for arrays on a GPU, since reading
    them would make the call wait."""
    found = 0
    for value in values:
        if not isinstance(value, np.ndarray):
            return None
        found = zlib.crc32(value.flat[:: value.size >> 10 | 1].tobytes(), found)
    return found


def by_cell(weights: object, shapes: Shapes) -> object:
    """Views of oneDNN's whole arrays, whose first axes are the layers and the directions, as plain
    weights. Anything else is returned as it is."""
    if not isinstance(weights, Mapping) or all(getattr(w, "ndim", 0) < 4 for w in weights.values()):
        return weights
    cells: PlainWeights = [{} for _ in shapes]
    for name, whole in weights.items():
        key, found = str(name).removeprefix("weights_"), tuple(getattr(whole, "shape", ()))
        if len(found) < 4 or found[0] * found[1] != len(cells) or found[1] > 2 or key in cells[0]:
            raise ValueError(
                f"weights: expected a list of dicts, or one array of each kind for all "
                f"{len(cells)} layers x directions; found {name!r} of shape {found}"
            )
        for index, cell in enumerate(cells):
            cell[key] = whole[divmod(index, found[1])]
    return cells


def named_arrays(
    name: str, weights: object, shapes: Shapes, first: int = 0
) -> list[list[tuple[str, str, Any, Shape]]]:
    """For each cell, (key, its name in errors, value, shape), if the list and keys are right."""
    if not isinstance(weights, Sequence) or not all(isinstance(w, Mapping) for w in weights):
        raise TypeError(
            f"{name}: expected a list with a dict for each layer and direction, "
            f"found {arrays.describe(weights)}"
        )
    if len(weights) != len(shapes):
        raise ValueError(
            f"{name}: expected {len(shapes)} dict(s), one for each layer and direction, "
            f"found {len(weights)}"
        )
    cells = []
    for index, (cell, expected) in enumerate(zip(weights, shapes, strict=True), start=first):
        keys = [key for key, _ in expected]
        if set(cell) != set(keys):
            raise ValueError(f"{name}[{index}]: expected the keys {keys}, found {list(cell)}")
        cells.append([(key, f"{name}[{index}][{key!r}]", cell[key], s) for key, s in expected])
    return cells


def check_weights(
    name: str,
    weights: object,
    shapes: Shapes,
    dtype: np.dtype,
    backend_of: Callable[[object], ArrayBackend] = lambda _: NUMPY,
    first: int = 0,
) -> PlainWeights:
    """The same arrays, which must have exactly these shapes and this dtype, and all belong to
    the backend of the first."""
    cells = named_arrays(name, weights, shapes, first)
    check = backend_of(cells[0][0][2]).check if cells[0] else NUMPY.check
    return [{key: check(label, v, dtype, shape) for key, label, v, shape in cell} for cell in cells]


def snapshot(weights: object, desc: RnnDesc) -> PlainWeights:
    """Read-only copies of any real weights, in the descriptor's dtype."""
    shapes, dtype = plain_shapes(desc), np.dtype(desc.dtype)
    _require_memory(shapes, dtype)
    return [
        {key: frozen(arrays.convert(label, v, dtype, s).copy()) for key, label, v, s in cell}
        for cell in named_arrays("weights", weights, shapes)
    ]


@functools.cache
@forks.uninterrupted()
def _numpy_random() -> Any:
    return np.random  # which NumPy imports now


def initial_bound(desc: RnnDesc, name: str) -> float:
    """A new weight is uniform within this, as in PyTorch: 1 / sqrt(its operand's width) for a dense
    layer and its bias, and otherwise 1 / sqrt(H)."""
    shapes = desc.weight_shapes(0)
    for matrix in {name, name.removesuffix("_bias")} - {"layer", "iter"}:
        if len(shapes.get(matrix, ())) == 3:
            return 1 / math.sqrt(shapes[matrix][0])
    return 1 / math.sqrt(desc.hidden_size)


def random_weights(desc: RnnDesc, seed: int | None) -> PlainWeights:
    """Vectors with an `init` have that."""
    shapes, dtype = plain_shapes(desc), np.dtype(desc.dtype)
    _require_memory(shapes, dtype)
    generator, fixed = _numpy_random().default_rng(seed), dict(programs_of(desc)[0].initial_values)

    def draw(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key in fixed:
            return np.full(shape, fixed[key], dtype)
        bound = initial_bound(desc, key)
        return generator.uniform(-bound, bound, shape).astype(dtype)

    return [{key: frozen(draw(key, shape)) for key, shape in cell} for cell in shapes]


def frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _require_memory(shapes: Shapes, dtype: np.dtype) -> None:
    count = sum(math.prod(shape) for cell in shapes for _, shape in cell)
    memory.require("weights", count * dtype.itemsize)

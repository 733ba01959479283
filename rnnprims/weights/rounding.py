"""Weights in 8 and 16 bits: how they are rounded.

*Stored* weights are plain weights whose matrices have their layer's `weights_dtype`, or the
`input_weights_dtype`. An integer matrix has a float32 companion, such as "iter_scale", that
multiplies each of its columns.
"""

import numpy as np

from rnnprims.cells.program import Program
from rnnprims.conf.desc import INT16_NORM, INTEGER_DTYPES
from rnnprims.conf.layout import WeightsLayout, dtype_of, is_matrix
from rnnprims.conf.static import Quantization
from rnnprims.runtime import arrays
from rnnprims.weights.plain import PlainWeights, check_weights, named_arrays

_FLOAT = np.dtype(np.float32)


def stored_form(weights: object, layout: WeightsLayout) -> PlainWeights:
    """Checks `weights`, and rounds them to the layout's dtypes. A dict whose matrices have those
    is in stored form already."""
    if not isinstance(weights, list | tuple) or len(weights) != len(layout.cells):
        named_arrays("weights", weights, layout.shapes)
    stored = []
    for index, cell in enumerate(weights):  # type: ignore[arg-type, var-annotated]
        dtype, shapes = layout.cells[index].stages[0].dtype, dict(layout.shapes[index])
        wider = layout.input_dtypes[index] if index < len(layout.input_dtypes) else dtype
        label, types = f"weights[{index}]", stored_types(shapes, dtype, wider, layout.program)
        key = next((name for name in shapes if types[name][0] != _FLOAT), None)
        first = cell.get(key) if isinstance(cell, dict) else None
        if not key or getattr(first, "dtype", None) != types[key][0]:
            (cell,) = check_weights("weights", [cell], (layout.shapes[index],), _FLOAT, first=index)
            cell = _round(label, cell, types, layout.quantization)
        stored.append(_checked(label, cell, types))
    return stored


def _is_scale(key: str, cell: dict[str, np.ndarray]) -> bool:
    matrix = cell.get(key.removesuffix("_scale")) if key.endswith("_scale") else None
    return matrix is not None and matrix.dtype.kind == "i"


def stored_types(
    shapes: dict[str, tuple[int, ...]], dtype: str, of_input: str, program: Program
) -> dict[str, tuple]:
    """The dtype and shape of each array of one cell's stored weights."""
    others = "float64" if dtype == "float64" else "float32"
    names = {key: dtype for key, shape in shapes.items() if is_matrix(key, shape)}
    names |= dict.fromkeys(program.input_matrices, of_input)
    types = {key: (dtype_of(names.get(key, others)), shape) for key, shape in shapes.items()}
    scaled = [key for key in shapes if names.get(key) in INTEGER_DTYPES]
    return types | {f"{key}_scale": (_FLOAT, shapes[key][1:]) for key in scaled}


def _checked(label: str, cell: dict, types: dict[str, tuple]) -> dict[str, np.ndarray]:
    if set(cell) != set(types):
        raise ValueError(f"{label}: expected the keys {list(types)}, found {list(cell)}")
    for key, (dtype, shape) in types.items():
        array = arrays.check(f"{label}[{key!r}]", cell[key], dtype, shape)
        _require_finite(f"{label}[{key!r}]", array, dtype.name)
        if _is_scale(key, cell) and (array <= 0).any():
            raise ValueError(f"{label}[{key!r}]: expected positive scales, found {array.min()}")
        if dtype == np.int16 and (norm := _norms(array).max()) ** 2 >= 2**31:
            raise ValueError(f"{label}[{key!r}]: expected norms below sqrt(2**31), found {norm}")
    return {key: cell[key] for key in types}


def _require_finite(label: str, array: np.ndarray, dtype: str) -> None:
    if not np.isfinite(array).all():
        raise ValueError(f"{label}: expected numbers that are finite in {dtype}")


def _round(
    label: str, cell: dict[str, np.ndarray], types: dict[str, tuple], static: Quantization | None
) -> dict[str, np.ndarray]:
    stored = dict(cell)
    for key in [key for key in cell if is_matrix(key, cell[key].shape)]:
        _require_finite(f"{label}[{key!r}]", matrix := cell[key], "float32")
        dtype = types[key][0].name
        with np.errstate(over="ignore"):
            if dtype not in INTEGER_DTYPES:
                stored[key] = matrix.astype(dtype_of(dtype))
                continue
            if static:
                factor = np.resize(np.array(static.weights_scales, _FLOAT), matrix.shape[1:])
                stored[key], stored[f"{key}_scale"] = _to_int8(matrix * factor), 1 / factor
            else:
                stored[key], stored[f"{key}_scale"] = COLUMNS[dtype](matrix)
    return stored


def int8_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantized values and scales, such that each column's greatest magnitude becomes 127."""
    scale = np.maximum(np.abs(matrix).max(axis=0) / 127, np.finfo(_FLOAT).tiny)
    return _to_int8(matrix / scale), scale


def _int16_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column is as large as `INT16_NORM` and the range of int16 allow."""
    scale = np.maximum(np.abs(matrix).max(axis=0) / 32767, _norms(matrix) / INT16_NORM)
    scale = np.maximum(scale, np.finfo(_FLOAT).tiny).astype(_FLOAT)
    return np.rint(matrix / scale).astype(np.int16), scale


COLUMNS = {"int8": int8_columns, "int16": _int16_columns}


def _norms(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.norm(matrix.astype(np.float64), axis=0)


def _to_int8(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), -128, 127).astype(np.int8)


def real_values(stored: PlainWeights, dtype: str) -> PlainWeights:
    """The plain weights that stored ones stand for."""

    def value(cell: dict[str, np.ndarray], key: str) -> np.ndarray:
        array = cell[key] * cell[f"{key}_scale"] if cell[key].dtype.kind == "i" else cell[key]
        return array.astype(dtype, copy=False)

    with np.errstate(over="ignore"):  # as in any conversion of weights
        return [
            {key: value(cell, key) for key in cell if not _is_scale(key, cell)} for cell in stored
        ]

"""Weights in 8 and 16 bits: how they are rounded, and how they are packed.

*Stored* weights are plain weights whose matrices have their layer's `weights_dtype`. An int8
matrix has a float32 companion, such as "iter_scale", that multiplies each of its columns.
"""

import numpy as np

from rnnprims.conf.layout import (
    MATRICES,
    PackedMatrix,
    PartLayout,
    WeightsLayout,
    dtype_of,
    round_up,
)
from rnnprims.conf.static import CODE_CENTRE, Quantization
from rnnprims.conf.target import LINE
from rnnprims.runtime import arrays, memory
from rnnprims.weights.plain import PlainWeights, check_weights, named_arrays

__all__: list[str] = []

_FLOAT = np.dtype(np.float32)


def stored_form(weights: object, layout: WeightsLayout) -> PlainWeights:
    """Checks `weights`, and rounds them to the layout's dtypes. A dict that has its int8 scales,
    or 16-bit matrices, is in stored form already."""
    if not isinstance(weights, list | tuple) or len(weights) != len(layout.cells):
        named_arrays("weights", weights, layout.shapes)
    stored = []
    for index, cell in enumerate(weights):  # type: ignore[arg-type, var-annotated]
        dtype, shapes = layout.cells[index].stages[0].dtype, dict(layout.shapes[index])
        label = f"weights[{index}]"
        if dtype == "float32" or getattr(_get(cell, "iter"), "dtype", None) != dtype_of(dtype):
            (cell,) = check_weights("weights", [cell], (layout.shapes[index],), _FLOAT, first=index)
            cell = _round(label, cell, dtype, layout.quantization)
        stored.append(_checked(label, cell, stored_types(shapes, dtype)))
    return stored


def _get(cell: object, key: str) -> object:
    return cell.get(key) if isinstance(cell, dict) else None


def stored_types(shapes: dict[str, tuple[int, ...]], dtype: str) -> dict[str, tuple]:
    """The dtype and shape of each array of one cell's stored weights."""
    others = dtype_of(dtype) if dtype == "float64" else _FLOAT
    types = {k: (dtype_of(dtype) if k in MATRICES else others, s) for k, s in shapes.items()}
    if dtype == "int8":
        types |= {f"{k}_scale": (_FLOAT, s[1:]) for k, s in shapes.items() if k in MATRICES}
    return types


def _checked(label: str, cell: dict, types: dict[str, tuple]) -> dict[str, np.ndarray]:
    if set(cell) != set(types):
        raise ValueError(f"{label}: expected the keys {list(types)}, found {list(cell)}")
    for key, (dtype, shape) in types.items():
        array = arrays.check(f"{label}[{key!r}]", cell[key], dtype, shape)
        _require_finite(f"{label}[{key!r}]", array, dtype.name)
        if key.removesuffix("_scale") in MATRICES and key not in MATRICES and (array <= 0).any():
            raise ValueError(f"{label}[{key!r}]: expected positive scales, found {array.min()}")
    return {key: cell[key] for key in types}


def _require_finite(label: str, array: np.ndarray, dtype: str) -> None:
    if not np.isfinite(array).all():
        raise ValueError(f"{label}: expected numbers that are finite in {dtype}")


def _round(
    label: str, cell: dict[str, np.ndarray], dtype: str, static: Quantization | None
) -> dict[str, np.ndarray]:
    stored = dict(cell)
    for key in set(MATRICES) & set(cell):
        _require_finite(f"{label}[{key!r}]", matrix := cell[key], "float32")
        with np.errstate(over="ignore"):
            if dtype != "int8":
                stored[key] = matrix.astype(dtype_of(dtype))
                continue
            if static:
                factor = np.resize(np.array(static.weights_scales, _FLOAT), matrix.shape[1:])
                stored[key], stored[f"{key}_scale"] = _to_int8(matrix * factor), 1 / factor
            else:
                stored[key], stored[f"{key}_scale"] = int8_columns(matrix)
    return stored


def int8_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes and scales, such that each column's greatest magnitude becomes 127."""
    scale = np.maximum(np.abs(matrix).max(axis=0) / 127, np.finfo(_FLOAT).tiny)
    return _to_int8(matrix / scale), scale


def _to_int8(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), -128, 127).astype(np.int8)


def real_values(stored: PlainWeights, dtype: str) -> PlainWeights:
    """The plain weights that stored ones stand for."""

    def value(cell: dict[str, np.ndarray], key: str) -> np.ndarray:
        array = cell[key] * cell[f"{key}_scale"] if cell[key].dtype == np.int8 else cell[key]
        return array.astype(dtype, copy=False)

    scales = {f"{key}_scale" for key in MATRICES}
    with np.errstate(over="ignore"):  # as in any conversion of weights
        return [{key: value(cell, key) for key in cell if key not in scales} for cell in stored]


def pack_stored(layout: WeightsLayout, stored: PlainWeights) -> np.ndarray:
    """The packed bytes of a layout with narrow matrices. They are packed once and never trained,
    so NumPy does it, for every engine."""
    packed = memory.aligned_zeros(layout.size)
    inputs = [part for part in layout.parts if part.part.kind == "input"]
    for cell, weights in zip(layout.cells, stored, strict=True):
        bias = packed[cell.bias : cell.vectors].view(_FLOAT)
        for part in layout.parts if "bias" in weights else ():
            if part.part.biases:
                rows = np.vstack([weights["bias"], np.zeros(part.units, _FLOAT)])
                slots = [-1 if row is None else row for row in part.part.biases]
                bias[part.offset :][: part.columns] = _interleave(rows[slots], part)
        vectors = packed[cell.vectors :].view(_FLOAT)
        for index, (name, row) in enumerate(layout.program.vector_rows):
            start = index * inputs[0].blocks * layout.block
            vectors[start : start + inputs[0].units] = weights[name][row]

        products = [("layer", inputs, cell.layer)] if cell.layer else []
        for stage, matrix in zip(layout.program.stages, cell.stages, strict=True):
            part = layout.parts[stage.target]
            products.append(("iter" if part.part.gates else "projection", [part], matrix))
        for name, parts, matrix in products:
            values = _columns(weights[name], parts)
            scales = _columns(weights[f"{name}_scale"], parts) if matrix.dtype == "int8" else None
            _fill_panels(packed, matrix, values, scales)
            if scheme := layout.quantization:
                # sum(w * value) = (sum(w * centred code) + sum(w) * (centre - shift)) / scale
                offset = (CODE_CENTRE - scheme.data_shift) / scheme.data_scale
                columns = bias[parts[0].offset :][: values.shape[1]]
                columns += values.sum(axis=0, dtype=np.float64) * scales * offset
    return packed


def _interleave(slots: np.ndarray, part: PartLayout) -> np.ndarray:
    """(..., slots, units) as (..., the part's columns)."""
    block = part.columns // (part.blocks * part.part.slots)
    padded = np.zeros((*slots.shape[:-1], part.blocks * block), slots.dtype)
    padded[..., : part.units] = slots
    blocks = padded.reshape(*slots.shape[:-1], part.blocks, block)
    return blocks.swapaxes(-2, -3).reshape(*slots.shape[:-2], part.columns)


def _columns(plain: np.ndarray, parts: list[PartLayout]) -> np.ndarray:
    """A matrix, or its scales, with its gates and units in the order of the gate row."""
    pieces = [
        _interleave(
            plain[..., part.part.gates, :] if part.part.gates else plain[..., None, :], part
        )
        for part in parts
    ]
    return np.concatenate(pieces, axis=-1)


def _fill_panels(
    packed: np.ndarray, matrix: PackedMatrix, values: np.ndarray, scales: np.ndarray | None
) -> None:
    panels = packed[matrix.offset :][: matrix.size].reshape(matrix.panels, matrix.panel_bytes)
    if scales is not None:
        panels[:, :LINE] = scales.reshape(matrix.panels, -1).view(np.uint8)
        sums = values.sum(axis=0, dtype=np.int32)
        panels[:, LINE : 2 * LINE] = sums.reshape(matrix.panels, -1).view(np.uint8)
    padded = np.zeros((round_up(matrix.depth, matrix.group), values.shape[1]), values.dtype)
    padded[: matrix.depth] = values
    groups = padded.reshape(-1, matrix.group, matrix.panels, values.shape[1] // matrix.panels)
    lines = np.ascontiguousarray(groups.transpose(2, 0, 3, 1)).reshape(matrix.panels, -1)
    panels[:, matrix.header :][:, : lines[0].nbytes] = lines.view(np.uint8)

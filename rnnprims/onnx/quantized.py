"""ONNX Runtime's `com.microsoft.DynamicQuantizeLSTM`, which its `quantize_dynamic` writes.

It is an LSTM node with four more inputs. W and R hold 8-bit values, transposed to
(directions, width, 4 * H). Each has a scale and a zero point per direction or per column.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rnnprims.conf.desc import RnnDesc
from rnnprims.onnx.recurrent import Operator, floats
from rnnprims.weights import conventions
from rnnprims.weights.plain import PlainWeights
from rnnprims.weights.rounding import int8_columns

_MATRICES = {"W": "layer", "R": "iter"}


def int8_problem(
    operator: Operator, tensors: Mapping[str, np.ndarray]
) -> tuple[RnnDesc, PlainWeights]:
    """`operator.problem`, with the weights in stored int8 form."""
    # Less its zero point, a value is a whole number of 9 bits, which float32 holds exactly.
    centred = {name: _without_zero_point(name, tensors).swapaxes(1, 2) for name in _MATRICES}
    desc, weights = operator.problem({**tensors, **centred})
    gates = conventions.ONNX.gate_positions(desc.cell)
    for name, key in _MATRICES.items():
        for cell, scales in zip(weights, _scales(name, tensors), strict=True):
            scales = scales.reshape(len(gates), -1)[gates]
            cell[key], cell[f"{key}_scale"] = _fit_int8(cell[key], scales)
    return replace(desc, weights_dtype="int8"), weights


def _without_zero_point(name: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    quantized, zeros = tensors[name], tensors[f"{name}_zero_point"]
    if quantized.dtype not in (np.int8, np.uint8) or quantized.ndim != 3:
        raise ValueError(
            f"{name}: expected 3 axes of int8 or uint8, found {quantized.dtype} {quantized.shape}"
        )
    if zeros.dtype != quantized.dtype:
        raise ValueError(f"{name}_zero_point: expected {quantized.dtype}, found {zeros.dtype}")
    return (
        quantized.astype(np.float32) - _per_column(f"{name}_zero_point", zeros, quantized)[:, None]
    )


def _scales(name: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    label = f"{name}_scale"
    scales = floats(label, tensors[label], tensors[label].shape).astype(np.float32)
    if (wrong := ~(np.isfinite(scales) & (scales > 0))).any():
        raise ValueError(f"{label}: expected positive, finite scales, found {scales[wrong][0]}")
    return _per_column(label, scales, tensors[name])


def _per_column(name: str, values: np.ndarray, quantized: np.ndarray) -> np.ndarray:
    directions, _, columns = quantized.shape
    if values.shape not in ((directions,), (directions, columns)):
        raise ValueError(
            f"{name}: expected shape {(directions,)} or {(directions, columns)}, "
            f"found {values.shape}"
        )
    return np.broadcast_to(values.reshape(directions, -1), (directions, columns))


def _fit_int8(quantized: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Our weights have no zero point. A column that then leaves int8's range is rounded anew."""
    fits = ((quantized >= -128) & (quantized <= 127)).all(axis=0)
    rounded, step = int8_columns(quantized)
    return np.where(fits, quantized, rounded).astype(np.int8), np.where(fits, scales, scales * step)

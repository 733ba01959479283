"""ONNX Runtime's `com.microsoft.DynamicQuantizeLSTM`, which its `quantize_dynamic` writes.

It is an LSTM node with four more inputs. W and R hold 8-bit codes, transposed to
(directions, width, 4 * H). Each has a scale and a zero point per direction or per column.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnprims.onnx.recurrent import Operator, floats
from rnnprims.weights import conventions
from rnnprims.weights.rounding import int8_columns

_MATRICES = {"W": "layer", "R": "iter"}


def quantized_arguments(operator: Operator, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """`operator.network_arguments`, with the weights in stored int8 form."""
    # Whole numbers of 9 bits pass through the float importer unharmed.
    centred = {name: _centred_codes(name, tensors).swapaxes(1, 2) for name in _MATRICES}
    arguments = operator.network_arguments({**tensors, **centred})
    gates = conventions.ONNX.gate_positions(arguments["cell"])
    for name, key in _MATRICES.items():
        for cell, scales in zip(arguments["weights"], _scales(name, tensors), strict=True):
            scales = scales.reshape(len(gates), -1)[gates]
            cell[key], cell[f"{key}_scale"] = _fit_int8(cell[key], scales)
    return arguments


def _centred_codes(name: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    codes, zeros = tensors[name], tensors[f"{name}_zero_point"]
    if codes.dtype not in (np.int8, np.uint8) or codes.ndim != 3:
        raise ValueError(
            f"{name}: expected 3 axes of int8 or uint8, found {codes.dtype} {codes.shape}"
        )
    if zeros.dtype != codes.dtype:
        raise ValueError(f"{name}_zero_point: expected {codes.dtype}, found {zeros.dtype}")
    return codes.astype(np.float32) - _per_column(f"{name}_zero_point", zeros, codes)[:, None]


def _scales(name: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    label = f"{name}_scale"
    scales = floats(label, tensors[label], tensors[label].shape).astype(np.float32)
    if (wrong := ~(np.isfinite(scales) & (scales > 0))).any():
        raise ValueError(f"{label}: expected positive, finite scales, found {scales[wrong][0]}")
    return _per_column(label, scales, tensors[name])


def _per_column(name: str, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    directions, _, columns = codes.shape
    if values.shape not in ((directions,), (directions, columns)):
        raise ValueError(
            f"{name}: expected shape {(directions,)} or {(directions, columns)}, "
            f"found {values.shape}"
        )
    return np.broadcast_to(values.reshape(directions, -1), (directions, columns))


def _fit_int8(codes: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Our codes have no zero point. A column that then leaves int8's range is rounded anew."""
    fits = ((codes >= -128) & (codes <= 127)).all(axis=0)
    rounded, step = int8_columns(codes)
    return np.where(fits, codes, rounded).astype(np.int8), np.where(fits, scales, scales * step)

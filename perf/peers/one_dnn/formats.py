"""How data and weights are held in each of oneDNN's precisions."""

from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from perf.peers.one_dnn import c_api
from perf.problem import Problem

_SCALE, _SHIFT = 127, 128  # of 8-bit data within 1


class Float32:
    """`data` is the type of x, y and h. The bias and an LSTM's c are always float32."""

    data: Any = np.float32
    weights: Any = np.float32

    def fit(self, problem: Problem) -> Problem:
        """The same network and outputs, with an x that this format can hold."""
        return problem

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def prepare(self, *matrices: np.ndarray) -> tuple[list[np.ndarray], c_api.Handle]:
        """One primitive's matrices as its reorders take them, and the attributes of both."""
        return [self.encode(matrix) for matrix in matrices], c_api.attributes()


class Bfloat16(Float32):
    data = weights = np.uint16

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Rounds finite values to the nearest, with ties to even."""
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.uint32) << 16).view(np.float32)


class StaticInt8(Float32):
    data, weights = np.uint8, np.int8

    def fit(self, problem: Problem) -> Problem:
        """One scale serves x and h. So x shrinks to h's range, and its weights grow to match."""
        largest, first = np.abs(problem.x).max(), problem.shape.directions
        grown = [cell | {"layer": cell["layer"] * largest} for cell in problem.weights[:first]]
        return replace(problem, x=problem.x / largest, weights=grown + problem.weights[first:])

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values * _SCALE + _SHIFT).astype(np.uint8)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - _SHIFT) / _SCALE

    def prepare(self, *matrices: np.ndarray) -> tuple[list[np.ndarray], c_api.Handle]:
        """The reorders do the rounding. All matrices share one scale for each gate and unit."""
        largest = np.max([np.abs(matrix).max(axis=(0, 1, 2)) for matrix in matrices], axis=0)
        scales = (_largest_weight() / largest).astype(np.float32)
        return list(matrices), c_api.attributes((_SCALE, _SHIFT), scales)


def _largest_weight() -> int:
    """Without VNNI, pairs of products saturate at 16 bits. With 7-bit weights they cannot."""
    features = llvm.get_host_cpu_features()
    return 127 if features.get("avxvnni") or features.get("avx512vnni") else 63

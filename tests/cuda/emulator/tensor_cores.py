"""`mma.sync` and its roundings. Which lane holds which element comes from CuTe's tables, in the
package `tensor-layouts`, so the kernels' reading of NVIDIA's manual is not shared here."""

import functools
import importlib

import numpy as np

from rnnprims.conf.layout import dtype_of

_ATOMS = {
    "tf32": "SM80_16x8x8_F32TF32TF32F32_TN",
    "float16": "SM80_16x8x16_F32F16F16F32_TN",
    "bfloat16": "SM80_16x8x16_F32BF16BF16F32_TN",
}
_TF32_BITS = np.int32(-1 << 13)


@functools.cache
def atom(dtype):
    """Imported late, so that the tests load on a machine that has a GPU and not this package."""
    return getattr(importlib.import_module("tensor_layouts.atoms_nv"), _ATOMS[dtype])


def dtype_of_instruction(opcode):
    return {atom(dtype).ptx: dtype for dtype in _ATOMS}[opcode]


@functools.cache
def _places(dtype):
    """For A, B and C: by lane and value, the place in column-major (M, K), (N, K) and (M, N)."""
    found, (m, n, k) = atom(dtype), atom(dtype).shape_mnk
    layouts = (found.a_layout, m * k), (found.b_layout, n * k), (found.c_layout, m * n)
    return [
        np.array([[layout(lane, value) for value in range(size // 32)] for lane in range(32)])
        for layout, size in layouts
    ]


def round_factors(dtype, reals):
    values = np.array(reals, np.float32)
    if dtype != "tf32":
        return tuple(values.astype(dtype_of(dtype)).view(np.int32))
    bits = values.view(np.int32)  # ties round away from zero
    return tuple(np.where(np.isnan(values), bits, bits + (1 << 12)) & _TF32_BITS)


def _factors(dtype, words):
    words = np.array(words, np.int64).astype(np.int32)
    if dtype == "tf32":  # the hardware ignores the low bits
        return (words & _TF32_BITS).view(np.float32)
    return words.view(dtype_of(dtype)).astype(np.float32)


def mma(dtype, by_lane):
    """Given each lane's list of (A, B, C) fragments, returns each lane's array of D fragments."""
    (m, n, k), places, matrices = atom(dtype).shape_mnk, _places(dtype), []
    for index, (place, rows) in enumerate(zip(places, (m, n, m), strict=True)):
        given = [[fragments[index] for fragments in lane] for lane in by_lane]
        values = np.array(given, np.float32) if index == 2 else _factors(dtype, given)
        matrix = np.empty((values.shape[1], place.size))
        matrix[:, place] = values.swapaxes(0, 1)
        matrices.append(matrix.reshape(len(matrix), -1, rows))  # each is transposed
    a, b, c = matrices
    assert a.shape[1] == b.shape[1] == k
    d = (np.einsum("tkn,tkm->tnm", b, a) + c).astype(np.float32)
    return d.reshape(len(d), -1)[:, places[2]].swapaxes(0, 1)

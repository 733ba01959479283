"""The arrays of one call of a `Chain`, whichever library owns them."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.chain import Span
from rnnprims.conf.checks import split_state
from rnnprims.conf.layout import is_matrix
from rnnprims.conf.ports import Form, Sizes, join_state
from rnnprims.runtime.backend import NUMPY, Array, ArrayBackend, Shape


class ChainArrays(NamedTuple):
    backend: ArrayBackend
    dtype: np.dtype
    form: Form  # the caller's
    full: Form  # the spans', which has both T and N
    sizes: Sizes

    def sequences(self, shapes: Sequence[Shape], given: Sequence[Array] = ()) -> list[Array]:
        """For the spans to fill: one like x, and then those like side inputs. They are new unless
        they are `given`. No span writes to a packed call's gaps."""
        found = [self.empty(s) if out is None else out for s, out in zip_longest(shapes, given)]
        if self.form.is_packed:
            self.assign(found[1:], [*map(self.zeros, shapes[1:])])
        return found

    def empty(self, shape: Shape) -> Array:
        return self.backend.empty(shape, self.dtype)

    def zeros(self, shape: Shape) -> Array:
        return self.backend.from_numpy(np.zeros(shape, self.dtype))

    def zero_gradient(self, name: str, shape: Shape) -> Array:
        """On the host, a matrix lies as the GEMM produces it."""
        if not (self.backend is NUMPY and is_matrix(name, shape)):
            return self.zeros(shape)
        (matrix := NUMPY.empty_matrix(shape, self.dtype)).fill(0)
        return matrix

    def cut(self, span: Span, sequences: Sequence[Array]) -> list[Array]:
        """Views of one like x, and then of those like side inputs."""
        first = sequences[0].reshape((*self.sizes.of(self.full.sequence), -1))
        is_batch_first = self.full.sequence != self.full.by_step and not self.full.is_packed
        others = (each.reshape((*self.sizes[:2], -1)) for each in sequences[1:])
        return [
            first[:, span.rows] if is_batch_first else first[span.rows],
            *(each[span.time, : span.batch] for each in others),
        ]

    def states(self, given: Sequence[Array], widths: Sequence[int], copies: bool) -> list[Array]:
        """Each (L, N, width). Zeros, if none are `given`."""
        axes = self.sizes.of(self.full.state)
        if not given:
            return [self.zeros((*axes, width)) for width in widths]
        pairs = zip(map(self.backend.copy, given) if copies else given, widths, strict=True)
        return [state.reshape((*axes, width)) for state, width in pairs]

    def checked(self, name: str, value: Any, shapes: Sequence[Shape]) -> list[Array]:
        """An argument that has an array of each shape, or that is None and has none."""
        named = [] if value is None else split_state(name, value, len(shapes))
        backend, dtype = self.backend, self.dtype
        return [
            backend.readable(label, backend.convert(label, part, dtype), dtype, shape)
            for (label, part), shape in zip(named, shapes, strict=False)
        ]

    def as_given(self, states: Sequence[Array]) -> Any:
        axes = self.sizes.of(self.form.state)
        return join_state([state.reshape((*axes, state.shape[-1])) for state in states])

    def assign(self, targets: Sequence[Array], values: Sequence[Array]) -> None:
        for target, value in zip(targets, values, strict=True):
            self.backend.assign(target, value.reshape(target.shape))

    def total(self, terms: Sequence[Array], shape: Shape) -> Array:
        """Each term may have parts."""
        if len(terms) == 1 and math.prod(terms[0].shape) == math.prod(shape):
            return terms[0].reshape(tuple(shape))
        total = np.zeros(shape, self.dtype)
        for term in terms:
            for part in self.backend.to_numpy(term).reshape(-1, *shape):
                total += part
        return self.backend.from_numpy(total)

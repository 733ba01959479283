"""The arrays of one call of a `Chain`, whichever library owns them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.conf.chain import Span
from rnnprims.conf.checks import split_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import is_matrix
from rnnprims.conf.ports import Form, Sizes, join_state
from rnnprims.runtime.backend import NUMPY, Array, ArrayBackend, Shape


class ChainArrays(NamedTuple):
    backend: ArrayBackend
    dtype: np.dtype
    form: Form  # the caller's
    full: Form  # the spans', which has both T and N
    sizes: Sizes

    def new_sequences(self, widths: Sequence[Shape]) -> list[Array]:
        """One like x, and then those like side inputs. No span writes to a packed call's gaps."""
        first = self.backend.empty((*self.sizes.of(self.form.sequence), *widths[0]), self.dtype)
        by_step = self.sizes.of(self.form.sequence and self.form.by_step)
        new = self.zeros if self.form.is_packed else self.empty
        return [first, *(new((*by_step, *width)) for width in widths[1:])]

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

    def states(self, name: str, state: Any, desc: RnnDesc, copies: bool) -> list[Array]:
        """Checked, and each (L, N, width). None stands for zeros."""
        backend, axes, found = self.backend, self.sizes.of(self.form.state), []
        if state is None:
            return [self.zeros((*self.sizes.of(self.full.state), n)) for n in desc.state_sizes]
        named = split_state(name, state, len(desc.state_sizes))
        for (label, part), width in zip(named, desc.state_sizes, strict=True):
            part = backend.convert(label, part, self.dtype)
            part = backend.readable(label, part, self.dtype, (*axes, width))
            part = backend.copy(part) if copies else part
            found.append(part.reshape((*self.sizes.of(self.full.state), width)))
        return found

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

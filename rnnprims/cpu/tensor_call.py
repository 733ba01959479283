"""Prepares a call for `tensor_entry`: says which tensor holds each of its arrays."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from rnnprims.conf.layout import MATRICES, round_up
from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import Arguments, ArgumentSpec, signature_of
from rnnprims.conf.usage import BUFFER, WRITTEN
from rnnprims.cpu import dlpack, entry, jit, kernels, pack, tensor_entry
from rnnprims.cpu.arguments import Axis, Tensor, dtype_code, expected_table
from rnnprims.cpu.cpython import INTERPRETER
from rnnprims.cpu.engine import CpuEngine, executors, linked_packer, scratch_functions
from rnnprims.cpu.tensor_entry import PACKED_ROWS, SCRATCH, Location, PreparedCall, Transfer
from rnnprims.engine import Request
from rnnprims.runtime import forks, memory
from rnnprims.runtime.backend import Shape
from rnnprims.runtime.records import NULL, Linked, Symbol
from rnnprims.weights.plain import Holder

_SMALL_SCRATCH_BYTES = 256 << 10


class Framework(NamedTuple):
    tensor_class: type
    is_unreadable: Callable[[Any], bool]  # its memory does not hold its values
    storage_offset: Callable[[Any], Any]  # in elements


@functools.cache
def executor() -> int:
    return jit.load(tensor_entry.execute_on_tensors)[0]


@forks.prepares
def bind_tensors(
    engine: CpuEngine, request: Request, framework: Framework, positions: Arguments,
    weights: Sequence[Holder], shapes: Mapping[int, Shape],
) -> Callable[..., int]:  # fmt: skip
    """A function of dense tensors or arrays, results included. It returns 0, or 1 if it refuses
    them. No result may overlap another argument.

    If the call is packed, its x, y and dx may have fewer rows than it says, as long as all have
    the same number. The caller must then see to it that the lengths reach no further.

    Args:
        positions: where each argument stands among them, and a `Holder` for each weight gradient.
            The scratchpad is the call's own, and so are packed weights that have no position.
        weights: the plain weights, cell after cell, which each call packs. If there are none, the
            weights are packed already. Matrices, and their gradients, have k as the last axis.
        shapes: by position, for the weights and for what has other axes than in the signature.
    """
    conf, layout = engine.conf, engine.conf.weights_layout
    signature, builder = signature_of(conf, request.call), _Builder(engine, shapes)
    own = {"scratchpad": builder.reserve(conf.scratchpad_bytes)}
    if positions.weights is None:
        own["weights"] = builder.reserve(layout.size - layout.start)
    if weights:
        packed = own.get("weights") or Location(position=positions.weights, offset=0)
        builder.add_argument(signature["weights"][0]._replace(usage=BUFFER | WRITTEN), packed)
        for begin, end in pack.unwritten_spans(layout):
            builder.zero(packed, begin, end)
        builder.add_weights(weights, gradients=False)
    n_before, fields = len(builder.transfers), []
    for (field, specs), given in zip(signature.items(), positions, strict=True):
        fields.append(len(builder.views) if given is not None or field in own else -1)
        if field in own:
            builder.add_argument(specs[0], own[field])
        elif field == "diff_weights" and given is not None:
            builder.add_weights(given, gradients=True)
        elif given is not None:
            for spec, position in zip(specs, np.atleast_1d(given).tolist(), strict=True):
                builder.add_argument(spec, Location(position=position, offset=0))
    for position in (positions.x, positions.y, positions.dx) if request.call.packed else ():
        if position is not None:
            builder.leave_rows_open(position)
    expected = {str(position): [builder.specs[position]] for position in range(len(builder.specs))}
    record = PreparedCall(
        python=cast(Any, INTERPRETER), describe=dlpack.describer_of(framework.tensor_class),
        expected=expected_table(expected), n_tensors=len(expected),
        views=tuple(builder.views), places=tuple(builder.places), n_views=len(builder.views),
        fields=np.array(fields, np.int64), itemsize=layout.itemsize,
        transfers=tuple(builder.transfers), n_before=n_before, n_transfers=len(builder.transfers),
        pack=executors()[pack.pack],
        packer=linked_packer(layout, request.threads) if weights else NULL,
        execute=executors()[entry.execute], binding=engine.binding(request),
    )  # fmt: skip
    prepared = Linked(record, functools.partial(kernels.resolve, conf.target))
    # Backward packs elsewhere, so forward's packed weights would only add to its peak of memory.
    keep = not (conf.is_fwd and conf.is_training and builder.scratch_bytes > _SMALL_SCRATCH_BYTES)
    scratch = scratch_functions(builder.scratch_bytes + PAGE, keep)
    queries = framework.is_unreadable, framework.storage_offset
    return jit.builtin(executor(), (prepared.address, *scratch, *queries, prepared))


class _Builder:
    """Collects the tables of a `PreparedCall`."""

    def __init__(self, engine: CpuEngine, shapes: Mapping[int, Shape]) -> None:
        self._layout, self._shapes = engine.conf.weights_layout, shapes
        self._real, self.scratch_bytes = np.dtype(self._layout.dtype), 0
        self.specs: dict[int, ArgumentSpec] = {}  # by position
        self.views: list[Tensor] = []
        self.places: list[Location] = []
        self.transfers: list[Transfer] = []

    def reserve(self, nbytes: int) -> Location:
        start = round_up(self.scratch_bytes, memory.CACHE_LINE)
        self.scratch_bytes = start + nbytes
        return Location(position=SCRATCH, offset=start)

    def zero(self, place: Location, begin: int, end: int) -> None:
        target, count = self._within(place, begin, 1), (end - begin) // self._real.itemsize
        self.transfers.append(Transfer(function=NULL, target=target, source=target, count=count))

    def add_argument(self, spec: ArgumentSpec, place: Location) -> None:
        dtype, shape = spec.forms[0]
        if place.position in self._shapes:
            self._expect(place.position, dtype, math.prod(shape), spec.usage)
        elif place.position != SCRATCH:
            forms = tuple(form for form in spec.forms if form[0] == dtype)
            self.specs.setdefault(place.position, spec._replace(forms=forms))
        self._add_view(place, dtype, shape, _strides(shape, dtype.itemsize))

    def leave_rows_open(self, position: int) -> None:
        ((dtype, shape),) = self.specs[position].forms
        forms = ((dtype, (PACKED_ROWS, *shape[1:])),)
        self.specs[position] = self.specs[position]._replace(forms=forms)

    def add_weights(self, holders: Sequence[Holder], gradients: bool) -> None:
        """A weight that is a sum of spans lies in the scratch, and so does its gradient."""
        real, item, usage = self._real, self._real.itemsize, WRITTEN * gradients
        plain = itertools.chain.from_iterable(self._layout.shapes)
        for (name, shape), holder in zip(plain, holders, strict=True):
            size, strides = math.prod(shape), _strides(shape, item)
            if name in MATRICES:
                strides = item, *_strides(shape[1:], shape[0] * item)
            if isinstance(holder, int):
                self._expect(holder, real, size, usage)
                self._add_view(Location(position=holder, offset=0), real, shape, strides)
                continue
            whole = self.reserve(size * item)
            self._add_view(whole, real, shape, strides)
            if not gradients:
                self.zero(whole, 0, size * item)
            for position, offset, start, count in holder:
                self._expect(position, real, offset + count, usage)
                ours = self._within(whole, start, item)
                theirs = Location(position=position, offset=offset * item)
                target, source = (theirs, ours) if gradients else (ours, theirs)
                kernel = Symbol("rows", "store" if gradients else "add", self._layout.dtype)
                transfer = Transfer(function=kernel, target=target, source=source, count=count)
                self.transfers.append(transfer)

    def _expect(self, position: int, dtype: np.dtype, size: int, usage: int) -> None:
        shape = self._shapes[position]
        assert math.prod(shape) >= size, "a view must lie within its tensor"
        self.specs[position] = ArgumentSpec("", usage, ((dtype, shape),))

    def _add_view(self, place: Location, dtype: np.dtype, shape: Shape, strides: Shape) -> None:
        axes = tuple(Axis(size=n, stride=step) for n, step in zip(shape, strides, strict=True))
        view = Tensor(data=0, dtype=dtype_code(dtype), writable=1, rank=len(shape), axes=axes)
        self.views.append(view)
        self.places.append(place)

    @staticmethod
    def _within(place: Location, index: int, itemsize: int) -> Location:
        return Location(position=place.position, offset=place.offset + index * itemsize)


def _strides(shape: Shape, last: int) -> Shape:
    """Of C's order, with this stride for the last axis."""
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=last))[::-1]

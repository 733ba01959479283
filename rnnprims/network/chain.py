"""Runs a cell with an inner axis, layer by layer and phase by phase: see `cells.phases`.

A flat phase is a primitive of one layer, and a shaped one a `MatrixPass`. Training keeps what
passes between them. Gradients that have several terms are added on the host.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rnnprims.cells.matrix import MatrixProgram, Phase
from rnnprims.cells.program import Origin
from rnnprims.conf.checks import find_form, split_state
from rnnprims.conf.desc import RnnDesc, phase_desc, programs_of
from rnnprims.conf.matrix import TILED, MatrixPass, MatrixSizes
from rnnprims.conf.ports import (
    Arguments,
    Convention,
    by_name,
    join_state,
    sequence_forms,
    side_arguments,
)
from rnnprims.engine import Entry, MatrixEntry
from rnnprims.primitive.base import for_any_size
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.primitive.engines import engine_named, new_entry
from rnnprims.primitive.results import Gradients, Result
from rnnprims.runtime import forks, options
from rnnprims.runtime.backend import Array
from rnnprims.runtime.parallelism import get_num_threads
from rnnprims.weights.plain import PlainWeights


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple) else [value]


class Chain:
    """It stands for a network's entry or, in `training`, for its two primitives."""

    def __init__(self, desc: RnnDesc, engine: str, training: bool) -> None:
        self._desc, self._dtype, self._engine = desc, np.dtype(desc.dtype), engine_named(engine)
        self._program = programs_of(desc, training)[0]
        kind = "forward_training" if training else "forward_inference"
        flat = (phase for phase in self._program.phases if not phase.sizes)
        self._pds = {phase: PrimitiveDesc(phase_desc(desc, phase), kind, engine) for phase in flat}
        self.packed_size = desc.num_layers * sum(p.weights_layout.size for p in self._pds.values())
        self._primitive = functools.cache(for_any_size)
        self._backward_pd = functools.cache(PrimitiveDesc.backward)
        self._matrix, self.entry = functools.cache(self._bind), functools.cache(self._new_entry)

    def pack(self, weights: PlainWeights) -> list[tuple[int, Phase, Any]]:
        """Each layer's phases, with their packed weights, or with the plain ones if shaped."""
        packed = []
        for layer, cell in enumerate(weights):
            for phase in self._program.phases:
                own: Any = cell
                if pd := self._pds.get(phase):
                    own = {name: cell[name] for name in pd.desc.weight_shapes(0)}
                    own = reorder([own], pd.weights_layout)
                packed.append((layer, phase, own))
        return packed

    @forks.prepares
    def _bind(self, program: MatrixProgram, *backward: Any) -> tuple[MatrixPass, MatrixEntry]:
        plan = MatrixPass(program, [self._desc.dtype] * len(program.given), *backward)
        return plan, self._engine.bind_matrix(plan, np.empty(0))

    def _new_entry(self, convention: Convention) -> Entry:
        forms = tuple(form._replace(state=(1, *form.state[1:])) for form in convention.forms)
        of_layer = convention._replace(forms=forms)
        entries = {phase: new_entry(pd.conf, of_layer) for phase, pd in self._pds.items()}

        def flat(phase: Phase, layer: int, given: Arguments) -> Result:
            return Result(*entries[phase](*given._replace(weights=given.weights._buffer)))

        return lambda *arguments: self._run(Arguments(*arguments), convention.forms, flat)[:2]

    def forward(
        self, packed: Any, x: Array, state: Any, lengths: Any, *, batch_sizes: Any, resets: Any,
        mask: Any, seed: int | None, attention: Any, **side_inputs: Any,
    ) -> Result:  # fmt: skip
        seed = seed if seed is None else options.integer("seed", seed, 0, 2**63 - 1)

        def flat(phase: Phase, layer: int, given: Arguments) -> Result:
            own = None if seed is None else (seed * self._desc.num_layers + layer) % 2**63
            return self._primitive(pd := self._pds[phase])(
                given.weights, given.x, given.state, lengths, batch_sizes=batch_sizes,
                resets=resets, mask=mask, seed=own, **by_name(pd.desc, given.side_inputs),
            )  # fmt: skip

        sides = side_arguments(self._desc, side_inputs, attention=attention)
        given = Arguments(x, packed, None, state, None, lengths, sides, batch_sizes, resets, mask)
        y, final, tape = self._run(given, sequence_forms(self._desc), flat)
        return Result(y, final, tape, tape[0][1]._record)

    def _states(self, name: str, state: Any, axes: Sequence[int], backend: Any) -> list[Array]:
        """Checked copies, or zeros."""
        shapes, dtype = [(*axes, width) for width in self._desc.state_sizes], self._dtype
        if state is None:
            return [self._zeros(backend, shape) for shape in shapes]
        named = split_state(name, state, len(shapes))
        return [
            backend.copy(backend.readable(label, backend.convert(label, part, dtype), dtype, shape))
            for (label, part), shape in zip(named, shapes, strict=True)
        ]

    def _run(self, given: Arguments, forms: Any, flat: Callable[..., Result]) -> tuple[Any, ...]:
        """y, the final state, and what backward needs of each phase."""
        desc, x, backend = self._desc, given.x, self._engine.backend_of(given.x)
        form, sizes = find_form(forms, desc.input_size, x.shape, given.batch_sizes)
        if given.resets is not None and desc.direction == "r2l":
            raise ValueError("resets: expected None for a cell with an inner axis in r2l")
        initial = self._states("state", given.state, sizes.of(form.state), backend)
        final = [backend.empty(tuple(state.shape), self._dtype) for state in initial]
        rows, tape, flags = sizes.of(form.sequence and form.by_step), list[Any](), None
        values: dict[Any, Array] = by_name(desc, given.side_inputs)
        for index, (layer, phase, weights) in enumerate(given.weights):
            old, new = ([s[k][layer : layer + 1] for k in phase.states] for s in (initial, final))
            if not phase.sizes:
                own = given._replace(
                    x=x, weights=weights, y=given.y if index == len(given.weights) - 1 else None,
                    state=join_state(old) if old else None, state_out=None,
                    side_inputs=tuple(map(values.get, phase.inputs)) or None,
                )  # fmt: skip
                result = flat(phase, layer, own)
                tape.append((x, result))
                x, *outputs = _each(result.y)
                _assign(backend, new, _each(result.state))
            else:
                flags = _flags(given, *sizes[:2]) if flags is None else flags  # checked by now
                program = phase.program.masked if flags else phase.program
                program = program if given.resets is None else phase.program.with_resets
                arrays = old + [
                    values[n] if isinstance(n, str) else backend.from_numpy(weights[n.name][n.gate])
                    for n in phase.inputs
                ]
                arrays += [backend.from_numpy(each.astype(self._dtype)) for each in flags]
                shape = MatrixSizes(*sizes[:2], phase.sizes[0], 1, *phase.sizes[1:])
                shapes = [(*rows, shape.shape(axes)[-1]) for axes in program.outputs]
                outputs = [backend.empty(each, self._dtype) for each in shapes]
                if 0 in shape:
                    _assign(backend, new, old)
                else:
                    self._launch(self._matrix(program), shape, arrays + outputs + new)
                tape.append((program, shape, arrays, shapes))
            values |= zip(phase.outputs, outputs, strict=False)
        if given.state_out is not None:  # last, so that a call that fails leaves a stream as it was
            _assign(backend, _each(given.state_out), final)
        return result.y, join_state(final), tape

    def _launch(self, bound: Any, sizes: MatrixSizes, arrays: list[Array]) -> None:
        (plan, entry), reverse = bound, self._desc.direction == "r2l"
        arrays = [
            array.reshape((*array.shape[: len(kind.lacks)], *sizes.shape(kind.axes)))
            for array, kind in zip(arrays, plan.arrays, strict=True)
        ]
        entry(sizes, arrays, self._program.scalars, reverse, get_num_threads())

    def _zeros(self, backend: Any, shape: Sequence[int]) -> Array:
        return backend.from_numpy(np.zeros(tuple(shape), self._dtype))

    def _total(self, backend: Any, terms: Sequence[Array], shape: Sequence[int]) -> Array:
        """Each term may have parts."""
        if len(terms) == 1 and terms[0].shape == tuple(shape):
            return terms[0]
        total = np.zeros(shape, self._dtype)
        for term in terms if total.size else ():
            for part in backend.to_numpy(term).reshape(-1, *shape):
                total += part
        return backend.from_numpy(total)

    def _flat_backward(
        self, phase: Phase, weights: Any, kept: Any, slopes: list[Array], dnew: list[Array]
    ) -> tuple[list[Array], Iterable[tuple[Any, Array]]]:
        """The gradients of the states; and with their names, those of the inputs and weights."""
        found = self._primitive(self._backward_pd(self._pds[phase]))(
            weights, *kept, join_state(slopes), join_state(dnew) if dnew else None
        )
        named = found.side_inputs | {"x": found.x}
        named |= {(name,): slope for name, slope in found.weights[0].items()}
        named |= {"attention": found.attention} if "attention" in phase.inputs else {}
        return _each(found.state), named.items()

    def _shaped_backward(
        self, phase: Phase, weights: Any, kept: Any, slopes: list[Array], dnew: list[Array]
    ) -> tuple[list[Array], Iterable[tuple[Any, Array]]]:
        program, sizes, arrays, _ = kept
        if 0 in sizes:
            return dnew, ()
        backend = self._engine.backend_of(arrays[0])
        wanted = tuple(k < len(phase.program.given) for k in range(len(arrays)))
        plan, entry = bound = self._matrix(program, wanted)
        parts = dict(zip(TILED, entry.parts(sizes), strict=True))
        found = [
            self._zeros(backend, (*map(parts.__getitem__, kind.lacks), *like.shape))
            for like, kind in zip(arrays, plan.arrays[plan.n_read :], strict=False)
        ]
        self._launch(bound, sizes, arrays + slopes + dnew + found)
        dold = [self._total(backend, [g], like.shape) for g, like in zip(found, dnew, strict=False)]
        return dold, zip(phase.inputs, found[len(dnew) :], strict=True)

    def backward(self, packed: Any, x: Array, result: Result, dy: Any, dstate: Any) -> Gradients:
        if dy is None and dstate is None:
            raise ValueError("dy: expected the gradient of y, of the final state, or of both")
        desc, backend = self._desc, self._engine.backend_of(x)
        dfinal = self._states("dstate", dstate, _each(result.state)[0].shape[:-1], backend)
        terms: dict[Any, list[Array]] = collections.defaultdict(list)

        def total(key: Any, shape: Sequence[int]) -> Array:
            return self._total(backend, terms.pop(key, []), shape)

        for (layer, phase, weights), kept in zip(packed[::-1], result.workspace[::-1], strict=True):
            dnew = [dfinal[k][layer : layer + 1] for k in phase.states]
            shapes = kept[3] if phase.sizes else [y.shape for y in _each(kept[1].y)]
            names = phase.outputs if phase.sizes else ("x", *phase.outputs)
            slopes, dy = _each(dy), None  # the last phase checks it
            if slopes[0] is None:
                slopes = [total(*pair) for pair in zip(names, shapes, strict=True)]
            run = self._shaped_backward if phase.sizes else self._flat_backward
            dold, pairs = run(phase, weights, kept, slopes, dnew)
            _assign(backend, dnew, dold)
            for name, slope in pairs:
                if isinstance(name, Origin):  # a row of vectors
                    whole = np.zeros(weights[name.name].shape, self._dtype)
                    whole[name.gate] = backend.to_numpy(slope).reshape(-1, whole.shape[1]).sum(0)
                    slope = backend.from_numpy(whole)
                terms[name if isinstance(name, str) else (layer, name[0])].append(slope)
        plain = desc.weight_shapes(0).items()
        dweights = [{n: total((k, n), s) for n, s in plain} for k in range(desc.num_layers)]
        sides = {name: total(name, terms[name][0].shape) for name in self._program.side_inputs}
        dattention = sides.pop("attention", None)
        return Gradients(terms["x"][0], join_state(dfinal), dweights, dattention, None, sides)


def _assign(backend: Any, targets: list[Array], values: list[Array]) -> None:
    for target, value in zip(targets, values, strict=False):
        backend.assign(target, value)


def _flags(given: Arguments, steps: int, batch: int) -> list[np.ndarray]:
    """The last input of a `masked` program or of one `with_resets`, if the call needs that."""
    if given.lengths is given.batch_sizes is given.resets is given.mask is None:
        return []
    real = np.ones((steps, batch), bool)
    if given.batch_sizes is not None:
        real = np.arange(batch) < np.asarray(given.batch_sizes)[:, None]
    elif given.lengths is not None:
        lengths = np.asarray(given.lengths).reshape(-1)  # a stream's booleans stand for 0 and T
        real &= lengths if lengths.dtype == bool else np.arange(steps)[:, None] < lengths
    runs = real if given.mask is None else real & np.asarray(given.mask).reshape(real.shape)
    resets = given.resets is not None and np.asarray(given.resets).reshape(real.shape)
    return [runs + 2 * (real & resets)]

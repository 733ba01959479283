"""Runs a network whose cell has an inner axis, in training or on a GPU: see `conf.chain`.

A flat phase is a primitive of one layer, and a shaped one a `MatrixPass`. Gradients that have
several terms are added on the host.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cells.dropout import later_seed
from rnnprims.cells.matrix import MatrixProgram, Phase, flags_of
from rnnprims.cells.program import Origin
from rnnprims.conf.chain import ChainConf, Span, SpanCutter, sizes_of
from rnnprims.conf.checks import Checks, split_state
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.matrix import TILED, MatrixPass, MatrixSizes
from rnnprims.conf.ports import (
    SEED,
    UNWANTED,
    Arguments,
    Convention,
    Form,
    Ports,
    Sizes,
    by_name,
    join_state,
    sequence_forms,
    side_arguments,
)
from rnnprims.engine import Entry, MatrixEntry
from rnnprims.network.chain_arrays import ChainArrays
from rnnprims.network.packing import PackedPhases, pack_phases
from rnnprims.primitive.base import for_any_size
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import engine_named, with_side_outputs
from rnnprims.primitive.forward import new_receipt
from rnnprims.primitive.results import ForwardRecord, Gradients, Result
from rnnprims.runtime import forks
from rnnprims.runtime.arrays import as_array
from rnnprims.runtime.backend import Array
from rnnprims.runtime.parallelism import get_num_threads
from rnnprims.weights.plain import PlainWeights


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


class _SpanCall(NamedTuple):
    """All that one span's forward pass reads."""

    span: Span
    sequences: list[Array]  # x and the side inputs
    states: list[Array]
    rows: dict[str, np.ndarray]  # those that it has of lengths, batch sizes, resets and mask
    seed: int | None


class Chain:
    """It stands for a network's entry or, in `training`, for its two primitives."""

    def __init__(self, desc: RnnDesc, engine: str, training: bool) -> None:
        self._desc, self._engine, self._training = desc, engine_named(engine), training
        kind = "forward_training" if training else "forward_inference"
        self._conf = conf = ChainConf(desc, kind, self._engine.configure)
        self._program, self._cutter = conf.program, SpanCutter(desc, conf.program)
        self._pds = {p: PrimitiveDesc(flat.desc, kind, engine) for p, flat in conf.flat.items()}
        self.pack = functools.partial(pack_phases, conf)
        self._primitive = functools.cache(for_any_size)
        self._backward_pd = functools.cache(PrimitiveDesc.backward)
        self._matrix, self.entry = functools.cache(self._bind), functools.cache(self._new_entry)

    @forks.prepares
    def _bind(self, program: MatrixProgram, *backward: Any) -> tuple[MatrixPass, MatrixEntry]:
        plan = MatrixPass(program, [self._desc.dtype] * len(program.given), *backward)
        return plan, self._engine.bind_matrix(plan, np.empty(0))

    def _new_entry(self, convention: Convention) -> Entry:
        def ports(*how: Any) -> Ports:  # each phase has its own weights
            return tuple(port for port in self._conf.ports(*how) if port.role != "weights")

        checks = Checks(whole := self._conf.whole, convention, ports)

        def entry(*arguments: object) -> tuple[Any, ...]:
            given = Arguments(*arguments)
            return checks.run(self._run, given, self._engine.backend_of(given.x))

        return with_side_outputs(whole, entry)

    def forward(
        self, packed: PackedPhases, x: Array, state: Any, lengths: Any, *, batch_sizes: Any,
        resets: Any, mask: Any, seed: int | None, attention: Any, **side_inputs: Any,
    ) -> Result:  # fmt: skip
        sides = side_arguments(self._desc, side_inputs, attention=attention)
        given = Arguments(x, packed, None, state, None, lengths, sides, batch_sizes, resets, mask)
        entry = self.entry(Convention(sequence_forms(self._desc), converts=True))
        y, final, kept = entry(*given._replace(receipt=(receipt := new_receipt(seed))))
        named = ("lengths", lengths), ("batch_sizes", batch_sizes)
        rows = tuple(v if v is None else as_array(name, v).copy() for name, v in named)
        return Result(y, final, kept, ForwardRecord(self._desc, x.shape, 0, rows, receipt))

    def _run(self, given: Arguments, form: Form, sizes: Sizes) -> tuple[Any, ...]:
        """The `results_of` the last phase. In training, the workspace has the spans' calls, and
        the tape of the last."""
        desc, backend = self._desc, self._engine.backend_of(given.x)
        full = form if form.is_packed else sequence_forms(desc)[0]
        arrays = ChainArrays(backend, np.dtype(desc.dtype), form, full, sizes)
        # On a GPU, only a dense piece of an array can be copied.
        can_cut = isinstance(given.x, np.ndarray) or full.sequence == full.by_step
        spans = self._cutter.cut(sizes, given.batch_sizes, not can_cut)
        sides = [*map(backend.copy, given.side_inputs or ())] if self._training else None
        inputs = [given.x, *(sides or given.side_inputs or ())]
        outputs = arrays.new_sequences([(n,) for n in self._conf.interface.output_sizes])
        if given.y is not UNWANTED:
            theirs = given.y, *(given.side_outputs or ())
            outputs = [new if out is None else out for new, out in zip_longest(outputs, theirs)]
        states = arrays.states("state", given.state, desc, self._training or not spans)
        seed = int(given.receipt[SEED]) if self._training else None
        calls, tapes = list[_SpanCall](), dict[int, list[Any]]()
        for span in spans[:: -1 if desc.direction == "r2l" else 1]:
            call = _SpanCall(span, arrays.cut(span, inputs), states, _rows_of(span, given), seed)
            tapes.clear()
            pieces, states, tapes[span.start] = self._run_span(arrays, given.weights, call)
            arrays.assign(arrays.cut(span, outputs), pieces)
            calls += [call] * self._training
        final = arrays.as_given(states)
        if given.state_out is not None:  # last, so that a call that fails leaves a stream as it was
            arrays.assign(_each(given.state_out), _each(final))
        kept = [(arrays, [each.shape for each in inputs], calls, tapes)] * self._training
        y = None if given.y is UNWANTED else outputs[0]
        return y, final, *kept, *[tuple(outputs[1:])] * (len(outputs) > 1)

    def _run_span(
        self, arrays: ChainArrays, packed: PackedPhases, call: _SpanCall
    ) -> tuple[list[Array], list[Array], list[Any]]:
        """Its outputs, the states after it, and a *tape* of what backward needs of each phase."""
        (span, (x, *sides), before, rows, seed), backend, tape = call, arrays.backend, list[Any]()
        is_all = span.batch == arrays.sizes.batch
        after = [arrays.empty(tuple(s.shape)) if is_all else backend.copy(s) for s in before]
        values: dict[Any, Array] = by_name(self._desc, tuple(sides))
        flags = [backend.from_numpy(_flags(span, **rows).astype(arrays.dtype))] if rows else []
        for layer, phase, weights in packed:
            old, new = (_own_states(states, layer, phase, span) for states in (before, after))
            if pd := self._pds.get(phase):
                own = seed if seed is None else self._seed(seed, layer, span)
                result = self._primitive(pd)(
                    weights, x, join_state(old) if old else None, seed=own,
                    state_out=join_state(new) if new else None, **rows,
                    **{str(name): values[name] for name in phase.inputs},
                )  # fmt: skip
                tape.append((x, result))
                x, *outputs = _each(result.y)
            else:
                program = phase.program.flagged(bool(rows), "resets" in rows)
                operands = old + [
                    values[n] if isinstance(n, str) else backend.from_numpy(weights[n.name][n.gate])
                    for n in phase.inputs
                ]
                sizes = sizes_of(phase, span.steps, span.batch)
                outputs = [arrays.empty(sizes.shape(axes)) for axes in program.outputs]
                self._launch(self._matrix(program), sizes, operands + flags + outputs + new)
                tape.append((program, sizes, operands + flags))
            values |= zip(phase.outputs, outputs, strict=False)
        return [x, *outputs], after, tape

    def _seed(self, seed: int, layer: int, span: Span) -> int:
        return later_seed((seed * self._desc.num_layers + layer) % 2**63, span.start)

    def _launch(self, bound: Any, sizes: MatrixSizes, operands: list[Array]) -> None:
        (plan, entry), reverse = bound, self._desc.direction == "r2l"
        operands = [
            array.reshape((*array.shape[: len(kind.lacks)], *sizes.shape(kind.axes)))
            for array, kind in zip(operands, plan.arrays, strict=True)
        ]
        entry(sizes, operands, self._program.scalars, reverse, get_num_threads())

    def backward(
        self, packed: PackedPhases, x: Array, result: Result, dy: Any, dstate: Any
    ) -> Gradients:
        """A `dy` is in the shapes and the dtype of y."""
        if dy is None and dstate is None:
            raise ValueError("dy: expected the gradient of y, of the final state, or of both")
        desc, (arrays, shapes, calls, tapes) = self._desc, result.workspace
        arrays = arrays._replace(backend=(backend := self._engine.backend_of(x)))
        ys = _each(result.y)
        named = split_state("dy", dy, len(ys)) if dy is not None else []
        slopes = [
            backend.readable(name, slope, arrays.dtype, tuple(y.shape))
            for (name, slope), y in zip(named, ys, strict=False)
        ] or [arrays.zeros(y.shape) for y in ys]
        dstates = arrays.states("dstate", dstate, desc, copies=True)
        rank = len(arrays.form.by_step)
        dinputs = arrays.new_sequences([shapes[0][-1:], *(shape[rank:] for shape in shapes[1:])])
        plain = desc.weight_shapes(0).items()
        totals = [{n: arrays.zero_gradient(n, s) for n, s in plain} for _ in range(desc.num_layers)]
        for call in calls[::-1]:
            # One of several tapes is given up, so that no two are held at once.
            tape = (tapes.pop if len(calls) > 1 else tapes.get)(call.span.start, None)
            tape = tape or self._run_span(arrays, packed, call)[2]
            own = arrays.cut(call.span, slopes), dstates, totals
            pieces = self._span_backward(arrays, packed, call, tape, *own)
            arrays.assign(arrays.cut(call.span, dinputs), pieces)
        sides = by_name(desc, tuple(dinputs[1:]))
        dattention = sides.pop("attention", None)
        return Gradients(dinputs[0], arrays.as_given(dstates), totals, dattention, None, sides)

    def _span_backward(
        self, arrays: ChainArrays, packed: PackedPhases, call: _SpanCall, tape: list[Any],
        dy: list[Array], dstates: list[Array], totals: PlainWeights,
    ) -> list[Array]:  # fmt: skip
        """The gradients of its sequences. It takes `dstates` back, and adds to the weights'."""
        terms: dict[Any, list[Array]] = collections.defaultdict(list)
        terms |= zip(("x", *packed[-1][1].outputs), ([each] for each in dy), strict=True)
        for (layer, phase, weights), kept in zip(packed[::-1], tape[::-1], strict=True):
            dnew = _own_states(dstates, layer, phase, call.span)
            if phase.sizes:
                names, shapes = phase.outputs, [*map(kept[1].shape, phase.program.outputs)]
            else:
                names, shapes = ("x", *phase.outputs), [y.shape for y in _each(kept[1].y)]
            pairs = zip(names, shapes, strict=True)
            slopes = [arrays.total(terms.pop(name, ()), shape) for name, shape in pairs]
            if phase.sizes:
                dold, found = self._shaped_backward(arrays, phase, kept, slopes, dnew)
            else:
                dold, found = self._flat_backward(phase, weights, kept, slopes, dnew, totals[layer])
            arrays.assign(dnew, dold)
            for name, slope in found:
                if isinstance(name, Origin):  # a row of vectors
                    row = totals[layer][name.name][name.gate]
                    arrays.assign([row], [arrays.total([row, slope], row.shape)])
                else:
                    terms[name].append(slope)
        pairs = zip(("x", *self._program.side_inputs), call.sequences, strict=True)
        return [arrays.total(terms[name], like.shape) for name, like in pairs]

    def _flat_backward(
        self, phase: Phase, weights: Any, kept: Any, slopes: list[Array], dnew: list[Array],
        totals: dict[str, Array],
    ) -> tuple[list[Array], Iterable[tuple[Any, Array]]]:  # fmt: skip
        """The gradients of the states; and with their names, those of the inputs."""
        pd = self._pds[phase]
        own = {name: totals[name] for name in pd.desc.weight_shapes(0)}
        found = self._primitive(self._backward_pd(pd))(
            weights, *kept, join_state(slopes), join_state(dnew) if dnew else None,
            accumulate=True, out=[own],
        )  # fmt: skip
        named = found.side_inputs | {"x": found.x}
        named |= {"attention": found.attention} if "attention" in phase.inputs else {}
        return _each(found.state)[: len(dnew)], named.items()

    def _shaped_backward(
        self, arrays: ChainArrays, phase: Phase, kept: Any, slopes: list[Array], dnew: list[Array]
    ) -> tuple[list[Array], Iterable[tuple[Any, Array]]]:
        program, sizes, operands = kept
        wanted = tuple(k < len(phase.program.given) for k in range(len(operands)))
        plan, entry = bound = self._matrix(program, wanted)
        parts = dict(zip(TILED, entry.parts(sizes), strict=True))
        found = [
            arrays.zeros((*map(parts.__getitem__, kind.lacks), *like.shape))
            for like, kind in zip(operands, plan.arrays[plan.n_read :], strict=False)
        ]
        self._launch(bound, sizes, operands + slopes + dnew + found)
        dold = [arrays.total([g], like.shape) for g, like in zip(found, dnew, strict=False)]
        return dold, zip(phase.inputs, found[len(dnew) :], strict=True)


def _own_states(states: Sequence[Array], layer: int, phase: Phase, span: Span) -> list[Array]:
    return [states[index][layer : layer + 1, : span.batch] for index in phase.states]


def _rows_of(span: Span, given: Arguments) -> dict[str, np.ndarray]:
    """Copies, since backward reads them again."""
    rows = {}
    if (lengths := given.lengths) is not None:  # a stream's booleans stand for 0 and T
        rows["lengths"] = lengths * span.steps if lengths.dtype == bool else span.lengths(lengths)
    if given.batch_sizes is not None:
        rows["batch_sizes"] = given.batch_sizes[span.time].copy()
    for name, flags in ("resets", given.resets), ("mask", given.mask):
        if flags is not None:
            rows[name] = flags.reshape(len(flags), -1)[span.time, : span.batch].copy()
    return rows


def _flags(span: Span, lengths: Any = None, batch_sizes: Any = None, **flags: Any) -> np.ndarray:
    if batch_sizes is not None:
        lengths = (np.arange(span.batch) < batch_sizes[:, None]).sum(0)
    lengths = np.full(span.batch, span.steps) if lengths is None else lengths
    return flags_of(np.arange(span.steps), lengths, **flags)

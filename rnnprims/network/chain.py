"""Runs a network whose cell has an inner axis, in training or on a GPU: see `conf.chain`.

A flat phase is a primitive of one layer, and a shaped one a `MatrixPass`. Gradients that have
several terms are added on the host.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cells.dropout import later_seed
from rnnprims.cells.evaluation import run_phases
from rnnprims.cells.matrix import MatrixProgram, Phase, flags_of
from rnnprims.cells.program import Origin
from rnnprims.conf.chain import ChainConf, Span, SpanCutter, sizes_of
from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.matrix import MatrixPass, MatrixSizes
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
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.parallelism import get_num_threads
from rnnprims.weights.plain import PlainWeights

# A phase's backward pass. It takes the arrays of its own call, which may be on another stream, the
# gradients of its results and of its new states, and the layer's totals for the weights. It gives
# those of the old states and, by name, of the inputs.
_Found = tuple[list[Array], Iterable[tuple[Any, Array]]]
_Pullback = Callable[[ChainArrays, list[Array], list[Array], dict[str, Array]], _Found]
_Tape = list[tuple[int, Phase, dict[str, Shape], _Pullback]]  # with the layer and the results


def _each(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, tuple | list) else [value]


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
        self._kind = "forward_training" if training else "forward_inference"
        pd_of = functools.cache(functools.partial(PrimitiveDesc, engine=engine))
        self._conf = conf = ChainConf(desc, self._kind, lambda *problem: pd_of(*problem).conf)
        self._program, self._cutter = conf.program, SpanCutter(desc, conf.program)
        self.pack = functools.partial(pack_phases, conf)
        self._primitive = functools.cache(
            lambda phase, kind: for_any_size(pd_of(conf.flat[phase].desc, kind))
        )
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
        widths, outputs = self._conf.interface.output_sizes, []
        if given.y is not UNWANTED:
            axes = [form.sequence] + [form.sequence and form.by_step] * len(widths[1:])
            shapes = [(*sizes.of(a), n) for a, n in zip(axes, widths, strict=True)]
            theirs = given.y, *(given.side_outputs or ())
            outputs = arrays.sequences(shapes, theirs)
        states = arrays.states(_each(given.state), desc.state_sizes, self._training or not spans)
        seed = int(given.receipt[SEED]) if self._training else None
        calls, tapes = list[_SpanCall](), dict[int, _Tape]()
        for span in spans[:: -1 if desc.direction == "r2l" else 1]:
            call = _SpanCall(span, arrays.cut(span, inputs), states, _rows_of(span, given), seed)
            tapes.clear()
            pieces, states, tapes[span.start] = self._run_span(arrays, given.weights, call)
            if outputs:
                arrays.assign(arrays.cut(span, outputs), pieces)
            calls += [call] * self._training
        final = arrays.as_given(states)
        if given.state_out is not None:  # last, so that a call that fails leaves a stream as it was
            arrays.assign(_each(given.state_out), _each(final))
        kept = [(arrays, [tuple(each.shape) for each in inputs], calls, tapes)] * self._training
        y, *others = outputs or [None]
        return y, final, *kept, *[tuple(others)] * (len(widths) > 1)

    def _run_span(
        self, arrays: ChainArrays, packed: PackedPhases, call: _SpanCall
    ) -> tuple[list[Array], list[Array], _Tape]:
        """Its outputs, the states after it, and a *tape* of the phases' backward passes."""
        (span, (x, *sides), before, rows, _), backend, tape = call, arrays.backend, _Tape()
        is_all = span.batch == arrays.sizes.batch
        after = [arrays.empty(tuple(s.shape)) if is_all else backend.copy(s) for s in before]
        named, places = by_name(self._desc, tuple(sides)), map(np.arange, (span.steps, span.batch))
        flags = [backend.from_numpy(flags_of(*places, **rows).astype(arrays.dtype))] if rows else []

        def given(layer: int, name: Any) -> Array:
            return named[name] if name in named else backend.from_numpy(packed[layer][name])

        def run(layer: int, phase: Phase, x: Array, old: Any, inputs: Any) -> list[Array]:
            new = _own_states([after[index] for index in phase.states], layer, span)
            if phase.sizes:
                found, pullback = self._shaped(arrays, call, phase, old + inputs + flags, new)
            else:
                weights = packed[layer][phase]
                found, pullback = self._flat(call, layer, phase, weights, x, old, inputs, new)
            tape.append((layer, phase, {name: y.shape for name, y in found.items()}, pullback))
            return [*({"x": x} | found).values(), *new]

        for layer in range(len(packed)):
            how = functools.partial(given, layer), functools.partial(run, layer)
            old = _own_states(before, layer, span)
            x, outputs, _ = run_phases(self._program.phases, x, old, *how)
        return [x, *outputs], after, tape

    def _flat(
        self, call: _SpanCall, layer: int, phase: Phase, weights: Any, x: Array, old: list[Array],
        inputs: list[Array], new: list[Array],
    ) -> tuple[dict[str, Array], _Pullback]:  # fmt: skip
        """The results by name, with y as the next "x"."""
        if (seed := call.seed) is not None:
            seed = later_seed((seed * self._desc.num_layers + layer) % 2**63, call.span.start)
        result = self._primitive(phase, self._kind)(
            weights, x, join_state(old) if old else None, seed=seed,
            state_out=join_state(new) if new else None, **call.rows,
            **dict(zip(map(str, phase.inputs), inputs, strict=True)),
        )  # fmt: skip

        def pullback(_: object, slopes: list[Array], dnew: list[Array], totals: Any) -> _Found:
            own = {name: totals[name] for name in self._conf.flat[phase].desc.weight_shapes(0)}
            found = self._primitive(phase, "backward")(
                weights, x, result, join_state(slopes), join_state(dnew) if dnew else None,
                accumulate=True, out=[own],
            )  # fmt: skip
            named = found.side_inputs | {"x": found.x}
            named |= {"attention": found.attention} if "attention" in phase.inputs else {}
            return _each(found.state)[: len(dnew)], named.items()

        return dict(zip(("x", *phase.outputs), _each(result.y), strict=True)), pullback

    def _shaped(
        self, arrays: ChainArrays, call: _SpanCall, phase: Phase, given: Any, new: list[Array]
    ) -> tuple[dict[str, Array], _Pullback]:
        program, sizes = phase.program, sizes_of(phase, call.span.steps, call.span.batch)
        if call.rows:
            program = program.with_resets if "resets" in call.rows else program.masked
        outputs = [arrays.empty(sizes.shape(axes)) for axes in program.outputs]
        self._launch(self._matrix(program), sizes, given + outputs + new)

        def pullback(arrays: ChainArrays, slopes: list[Array], dnew: list[Array], _: Any) -> _Found:
            wanted = tuple(k < len(phase.program.given) for k in range(len(given)))
            plan, entry = bound = self._matrix(program, wanted)
            parts = entry.parts(sizes)
            found = [
                arrays.zeros((*map(parts.__getitem__, kind.lacks), *like.shape))
                for like, kind in zip(given, plan.arrays[plan.n_read :], strict=False)
            ]
            self._launch(bound, sizes, given + slopes + dnew + found)
            dold = [arrays.total([g], like.shape) for g, like in zip(found, dnew, strict=False)]
            return dold, zip(phase.inputs, found[len(dnew) :], strict=True)

        return dict(zip(phase.outputs, outputs, strict=True)), pullback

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
        arrays = arrays._replace(backend=self._engine.backend_of(x))
        ys, axes = [tuple(y.shape) for y in _each(result.y)], arrays.sizes.of(arrays.form.state)
        slopes = arrays.checked("dy", dy, ys) or [*map(arrays.zeros, ys)]
        given = arrays.checked("dstate", dstate, [(*axes, width) for width in desc.state_sizes])
        dstates, dinputs = arrays.states(given, desc.state_sizes, True), arrays.sequences(shapes)
        plain = desc.weight_shapes(0).items()
        totals = [{n: arrays.zero_gradient(n, s) for n, s in plain} for _ in range(desc.num_layers)]
        for call in calls[::-1]:
            # One of several tapes is given up, so that no two are held at once.
            tape = (tapes.pop if len(calls) > 1 else tapes.get)(call.span.start, None)
            tape = tape or self._run_span(arrays, packed, call)[2]
            own = arrays.cut(call.span, slopes)
            pieces = self._span_backward(arrays, call, tape, own, dstates, totals)
            arrays.assign(arrays.cut(call.span, dinputs), pieces)
        sides = by_name(desc, tuple(dinputs[1:]))
        dattention = sides.pop("attention", None)
        return Gradients(dinputs[0], arrays.as_given(dstates), totals, dattention, None, sides)

    def _span_backward(
        self, arrays: ChainArrays, call: _SpanCall, tape: _Tape, dy: list[Array],
        dstates: list[Array], totals: PlainWeights,
    ) -> list[Array]:  # fmt: skip
        """The gradients of its sequences. It takes `dstates` back, and adds to the weights'."""
        terms: dict[Any, list[Array]] = collections.defaultdict(list)
        terms |= zip(tape[-1][2], ([each] for each in dy), strict=True)
        for layer, phase, shapes, pullback in tape[::-1]:
            dnew = _own_states([dstates[index] for index in phase.states], layer, call.span)
            slopes = [arrays.total(terms.pop(name, ()), shape) for name, shape in shapes.items()]
            dold, found = pullback(arrays, slopes, dnew, totals[layer])
            arrays.assign(dnew, dold)
            for name, slope in found:
                if isinstance(name, Origin):  # a row of vectors
                    row = totals[layer][name.name][name.gate]
                    arrays.assign([row], [arrays.total([row, slope], row.shape)])
                else:
                    terms[name].append(slope)
        pairs = zip(("x", *self._program.side_inputs), call.sequences, strict=True)
        return [arrays.total(terms[name], like.shape) for name, like in pairs]


def _own_states(states: Sequence[Array], layer: int, span: Span) -> list[Array]:
    return [state[layer : layer + 1, : span.batch] for state in states]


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

"""The cell executor: what follows a phase's GEMM in the same kernel, for one row and unit.

A kernel calls `read` before the GEMM, so that the loads overlap it, then `compute` with the GEMM's
accumulators, and `store` when no other thread waits for it. None of them branches. If the postgemm
runs `by_rows`, in a kernel of its own, only the sums are stored.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rnnprims.cells import expr
from rnnprims.cells.program import Place
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import device, unrolled
from rnnprims.cuda.kernels import places
from rnnprims.cuda.kernels.equations import evaluate
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.places import NEXT_H
from rnnprims.cuda.kernels.rows import BatchRow, at_step, is_reset
from rnnprims.cuda.phases import CellPhase, CellSpec

Values = Mapping[Place, Any]


class WorkItem(NamedTuple):
    """A thread's row and unit, which it takes through the steps below `limit`. That is 0 if the
    thread has no work."""

    row: BatchRow
    unit: int
    limit: int

    def runs(self, step: Any) -> Any:
        return ptx.below(step, self.limit)


class Outcome(NamedTuple):
    given: Values  # what the equations read, with the accumulators added
    results: list[tuple[Any, Values]]  # for each distinct direction: whether it is ours, and those
    output: Any

    def result(self, place: Place, otherwise: Any) -> Any:
        (is_ours, first), (_, second) = self.results[0], self.results[-1]
        return ptx.select(is_ours, first.get(place, otherwise), second.get(place, otherwise))


class Postgemm:
    """Its methods are for unrolled code.

    Attributes:
        accumulated: the places that the GEMM's accumulators are added to.
        inputs: those, and all others that the equations read.
    """

    def __init__(self, cell: CellSpec, phase: CellPhase) -> None:
        self.cell, self.phase, self._zero = cell, phase, cell.format.real(0)
        self._stage = stage = cell.programs[0].stages[phase.product]
        assert stage.target is not None
        if not cell.backward:
            self.accumulated = [Place("gates", stage.target, slot) for slot in range(phase.slots)]
        else:
            h = Place("diff_next_state" if phase.lag else "diff_state")
            self.accumulated = [h if stage.operand is None else Place("diff_gates", stage.operand)]
        self._assigned = [
            () if phase.by_rows else cell.assignments(p, phase) for p in cell.programs
        ]
        roots = [value for assignments in self._assigned for _, value in assignments]
        self.inputs = list(dict.fromkeys(self.accumulated + expr.places(roots)))
        self.next_states = [place for place, _ in self._assigned[0] if place.buffer == "next_state"]

    def operand(self, params: LayerParams, direction: int, step: int, rank: int) -> int:
        """The address of a row of the GEMM's operand."""
        if self.phase.operand is None:
            return at_step(params.h, direction, step, rank)
        ring = params.diff_gates if self.cell.backward else params.gates
        start = at_step(ring, direction, step + self.phase.lag, rank)
        return start + params.parts[self.phase.operand]

    def _has_sums(self, item: WorkItem, step: Any) -> Any:
        """Backward, a last GEMM at step -1 gives the gradient of the initial h."""
        return item.runs(step) | (self.phase.lag == 1 and (step == -1) & (item.limit > 0))

    def _load(self, params: LayerParams, item: WorkItem, step: int, place: Place) -> Any:
        cell, row, when, lags = self.cell, item.row, item.runs(step), self.phase.lag == 1
        if cell.backward and place in self.accumulated:
            # Apart from the GEMM's result, an operand has a gradient only if something else reads
            # it. At a row's last step, h also has that of the final state.
            adds = [p.stages[self.phase.product].adds_to_diff_operand for p in cell.programs]
            if not (lags or any(adds)):
                return self._zero
            is_last = lags and step + 1 == row.length
            has_term = ptx.select(row.direction == 0, adds[0], adds[-1]) | is_last
            when = self._has_sums(item, step) & has_term
        elif place in self.accumulated and cell.programs[0].starts_from_bias(self._stage):
            place = place._replace(buffer="bias")
        return places.load(cell, params, place, row, step, item.unit, when)

    def is_constant(self, place: Place) -> bool:
        """Whether an input is the same at every step."""
        is_sum = place in self.accumulated and not self.cell.backward
        is_bias = is_sum and self.cell.programs[0].starts_from_bias(self._stage)
        return is_bias or place.buffer in ("vector", "scalar")

    def read(
        self, params: LayerParams, item: WorkItem, step: int, wanted: Iterable[Place]
    ) -> tuple[Any, ...]:
        return tuple(self._load(params, item, step, place) for place in wanted)

    def prefetch(self, params: LayerParams, item: WorkItem, step: int) -> None:
        """Into L1, the inputs of this step that earlier kernels wrote."""
        cell, parts = self.cell, self.cell.programs[0].parts
        for place in self.inputs:
            is_input = place.buffer == "gates" and parts[place.number].kind == "input"
            if is_input or (cell.backward and place.buffer in ("gates", "state", "diff_output")):
                when = item.runs(step) & (
                    place.buffer != "diff_output" or params.output.address != 0
                )
                address = places.locate(cell, params, place, item.row, step, item.unit, when)
                ptx.prefetch(address, when)

    def compute(self, row: BatchRow, step: int, inputs: Values, is_cut: Any, acc: Any) -> Outcome:
        """`is_cut` says whether the next step is reset."""
        if self.phase.lag:  # a row's last step has no following one, so the GEMM's result is unused
            acc = [ptx.select(ptx.small(step + 1) < row.length, acc[0], self._zero)]
        sums = {p: inputs[p] + term for p, term in zip(self.accumulated, acc, strict=True)}
        given = places.across_reset(self.cell, {**inputs, **sums}, is_cut)
        found = [evaluate(self.cell.format, assigned, given) for assigned in self._assigned]
        ours = [True] if len(found) == 1 else [row.direction == 0, row.direction != 0]
        output = ptx.select(ours[0], *(found[i].get(NEXT_H, self._zero) for i in (0, -1)))
        results = (places.across_reset(self.cell, values, is_cut) for values in found)
        return Outcome(given, list(zip(ours, results, strict=True)), output)

    def store(self, params: LayerParams, item: WorkItem, step: int, outcome: Outcome) -> None:
        cell, (row, unit, _), runs = self.cell, item, item.runs(step)
        for is_ours, results in outcome.results:
            places.store_results(
                cell, params, row, step, unit, outcome.given, results, runs & is_ours
            )
        if not (cell.backward or self.phase.by_rows):  # for later stages, and for backward
            is_last = self.phase.stage == len(cell.programs[0].stages) - 1
            self.store_sums(
                params,
                item,
                step,
                outcome.given,
                runs & (not is_last or ptx.low(params.training) != 0),
            )
        if NEXT_H in self.next_states:
            places.store_output(cell, params, row, step, unit, outcome.output, runs)

    def store_sums(
        self, params: LayerParams, item: WorkItem, step: int, given: Values, when: Any
    ) -> None:
        sums = {place: given[place] for place in self.accumulated}
        places.store_results(self.cell, params, item.row, step, item.unit, {}, sums, when)

    def for_one_step(self) -> tuple[Callable[..., Any], Callable[..., None]]:
        """For a kernel that keeps nothing from step to step: `read(params, item, step)`, and
        `finish(params, item, step, inputs, acc)`, which takes its result."""

        @unrolled
        def read(params: LayerParams, item: WorkItem, step: int) -> Any:
            return self.read(params, item, step, self.inputs), is_reset(item.row, step + 1)

        @unrolled
        def run(params: LayerParams, item: WorkItem, step: int, inputs: Any, acc: Any) -> None:
            (row, unit, _), (values, is_cut) = item, inputs
            outcome = self.compute(
                row, step, dict(zip(self.inputs, values, strict=True)), is_cut, acc
            )
            self.store(params, item, step, outcome)
            if self.phase.by_rows or self.phase.lag:
                self.store_sums(params, item, step, outcome.given, self.phase.by_rows or step < 0)
            states = {place: outcome.result(place, self._zero) for place in self.next_states}
            places.store_final(self.cell, params, row, unit, states, step + 1 == row.length)

        has_sums = unrolled(lambda item, step: self._has_sums(item, step))

        @device
        def finish(params: LayerParams, item: WorkItem, step: int, inputs: Any, acc: Any) -> None:
            if has_sums(item, step):
                run(params, item, step, inputs, acc)

        return read, finish

"""Runs a program on the arrays of another library, such as NumPy or PyTorch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.cells.matrix import Phase
from rnnprims.cells.program import DRAWS, Place, Program, Stage


def run_stages(
    program: Program,
    given: Callable[[Place], Any],
    products: Callable[[int, Any], Iterable[Any]],
    compute: Callable[[Stage, Expr, dict[Expr, Any]], Any],
) -> list[list[Any]]:
    """For one step, the pieces, from left to right, of each new state and then of each output.

    Args:
        given: what a place holds before the step; None for a sum that starts at 0.
        products: of a stage, by its index, and its operand: one for each slot of its target.
        compute: a node, from those before it. Beside the equations' own nodes it gets the loads of
            `DRAWS`, and `spread`, which broadcasts a value over all rows and the stage's units.
    """
    written: dict[Place, Any] = {}

    def read(place: Place) -> Any:
        if place.buffer == "side":
            return read(place._replace(buffer="gates"))[:, :1]
        return written[place] if place in written else given(place)

    for index, stage in enumerate(program.stages):
        if stage.target is not None:
            operand = Place("state") if stage.operand is None else Place("gates", stage.operand)
            for slot, product in enumerate(products(index, read(operand))):
                start = read(place := Place("gates", stage.target, slot))
                written[place] = product if start is None else start + product
        nodes: dict[Expr, Any] = {}
        for node in expr.walk(value for _, value in stage.traced):
            is_read = node.op == "load" and node.payload.buffer not in DRAWS
            nodes[node] = read(node.payload) if is_read else compute(stage, node, nodes)
        written |= {place: compute(stage, Expr("spread", (v,)), nodes) for place, v in stage.traced}

    h, count = [written[Place("next_state")]], program.n_states
    if not (interface := program.interface):
        return [*([written[Place("next_state", index)]] for index in range(count)), h]
    results: list[list[Any]] = [[] for _ in interface.state_sizes + interface.output_sizes]
    for link in sorted(interface.states):
        results[link.array].append(written[Place("next_state", link.place)])
    for link in sorted(interface.outputs):
        results[count + link.array].append(written[Place("gates", link.place)])
    return [pieces or h for pieces in results]


def run_phases(
    phases: Sequence[Phase], x: Any, states: Sequence[Any], given: Callable[[Any], Any],
    run: Callable[[Phase, Any, list[Any], list[Any]], Sequence[Any]],
) -> tuple[Any, list[Any], list[Any]]:  # fmt: skip
    """One layer of a chain: its y, its side outputs and its new states.

    Args:
        given: an input that no phase computes: a side input by name, or a row by its `Origin`.
        run: takes a phase, x, and the phase's states and inputs. It gives the next x, and then the
            phase's outputs and new states.
    """
    values: dict[Any, Any] = {}
    states = list(states)
    for phase in phases:
        inputs = [values[name] if name in values else given(name) for name in phase.inputs]
        x, *results = run(phase, x, [states[index] for index in phase.states], inputs)
        values.update(zip(phase.outputs, results, strict=False))
        for index, state in zip(phase.states, results[len(phase.outputs) :], strict=False):
            states[index] = state
    return x, [values[name] for name in phases[-1].outputs], states

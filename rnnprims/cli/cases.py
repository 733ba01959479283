"""Turns problems and their options into descriptors, so that all are checked before any runs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rnnprims.cells import Cell, Lstm, Rnn
from rnnprims.cli import flags
from rnnprims.cli.arguments import Argument, at
from rnnprims.cli.problem import Problem, parse_problem
from rnnprims.cli.scope import Held, with_options
from rnnprims.conf.desc import DTYPES, RnnDesc
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime import memory

DEFAULTS = {flag.key: flag.default for flag in (*flags.PROBLEM, *flags.TIMING)}


class Case(NamedTuple):
    """A problem with one value for each option. It has either a `pd` or an `obstacle`."""

    problem: Argument
    chosen: Mapping[str, Any]
    name: str = ""
    pd: PrimitiveDesc | None = None
    obstacle: str = ""


def plan_cases(command_line: Sequence[Argument]) -> list[Case]:
    """Each problem with each combination of its options' values. Some of those may be impossible,
    as int8 is with backward. It is an error if all of a problem's are."""
    problems, cases = with_options(command_line), []
    for problem, held in problems:
        lists = [held[key].values if key in held else [DEFAULTS[key]] for key in DEFAULTS]
        combinations = (dict(zip(DEFAULTS, c, strict=True)) for c in itertools.product(*lists))
        own = [_case(problem, chosen, held) for chosen in combinations]
        if not any(case.pd for case in own):
            with at(problem.place or (problem.text[:40] if len(problems) > 1 else "")):
                raise ValueError(own[0].obstacle)
        cases += own
    return cases


def _case(argument: Argument, chosen: Mapping[str, Any], held: Held) -> Case:
    try:
        problem = parse_problem(argument.text, chosen["projection"])
        dtype = chosen["dtype"]
        desc = RnnDesc(
            _cell(problem, chosen, held), problem.input_size, problem.hidden_size,
            chosen["l"] or problem.layers, steps=chosen["t"] or problem.steps,
            batch=chosen["mb"] or problem.batch, direction=chosen["direction"],
            merge=chosen["merge"], dtype=dtype if dtype in DTYPES else "float32",
            weights_dtype=dtype,
        )  # fmt: skip
        pd = PrimitiveDesc(desc, chosen["prop"])
        _require_memory(pd)
    except (MemoryError, ValueError) as error:
        return Case(argument, chosen, obstacle=str(error))
    return Case(argument, chosen, problem.name, pd)


def _cell(problem: Problem, chosen: Mapping[str, Any], held: Held) -> Cell:
    # tanh is every cell's activation by default, so it may be asked of any.
    for key, owner in (("activation", "rnn"), ("peephole", "lstm"), ("projection", "lstm")):
        if chosen[key] != DEFAULTS[key] and chosen["cell"] != owner:
            origin = f" (from {held[key].place})" if held[key].place else ""
            raise ValueError(
                f"{held[key].text}{origin}: expected --cell {owner}, found {chosen['cell']}"
            )
    if chosen["cell"] == "rnn":
        return Rnn(activations=chosen["activation"])
    if chosen["cell"] == "lstm":
        proj_size = problem.state_size if chosen["projection"] else None
        return Lstm(peephole=chosen["peephole"], proj_size=proj_size)
    return flags.CELLS[chosen["cell"]]


def _require_memory(pd: PrimitiveDesc) -> None:
    desc = pd.desc
    widths = desc.input_size + desc.output_size + desc.num_layers * sum(desc.state_sizes)
    memory.require("problem", 8 * desc.steps * desc.batch * widths)  # for the reference
    memory.require("problem", pd.weights_layout.size + pd.workspace_size + pd.scratchpad_size)

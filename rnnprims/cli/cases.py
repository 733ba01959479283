"""Turns problems and their options into cases, and those into descriptors."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rnnprims.cells import Cell, Lstm, Rnn
from rnnprims.cli import flags
from rnnprims.cli.arguments import Argument, at
from rnnprims.cli.problem import Problem, parse_problem, read_sizes
from rnnprims.cli.scope import Held, with_options
from rnnprims.conf.desc import DTYPES, NARROW_DTYPES, RnnDesc
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime import memory

DEFAULTS = {flag.key: flag.default for flag in (*flags.PROBLEM, *flags.IDLE, *flags.TIMING)}
_MOST_CASES = 1_000_000
_BATCH_FIRST = {"tnc": False, "abc": False, "ntc": True, "bac": True}


class Case(NamedTuple):
    """A problem with one value for each option."""

    problem: Argument
    name: str
    held: Held
    values: tuple[Any, ...]  # in the order of `DEFAULTS`

    @property
    def chosen(self) -> dict[str, Any]:
        return dict(zip(DEFAULTS, self.values, strict=True))


def plan_cases(command_line: Sequence[Argument]) -> list[Case]:
    """Each problem with each combination of its options' values. Some of those may be impossible,
    as int8 is with backward. On the command line, it is an error if all of a problem's are."""
    problems, count = [], 0
    for problem, held in with_options(command_line):
        lists = [held[key].values if key in held else [DEFAULTS[key]] for key in DEFAULTS]
        problems.append((problem, held, lists))
        if (count := count + math.prod(map(len, lists))) > _MOST_CASES:
            with at(problem.place):
                raise ValueError(f"expected at most {_MOST_CASES:,} combinations, found more")
    cases = []
    for problem, held, lists in problems:
        with at(problem.place or (problem.text[:40] if len(problems) > 1 else "")):
            _, name = read_sizes(problem.text)
            own = [Case(problem, name, held, values) for values in itertools.product(*lists)]
            if not problem.place and all(isinstance(plan(case), str) for case in own):
                raise ValueError(plan(own[0]))
        cases += own
    return cases


def plan(case: Case) -> PrimitiveDesc | str:
    """The descriptor, or why the case cannot run."""
    chosen, held = case.chosen, case.held
    try:
        if (dtype := chosen["dtype"]) not in (*DTYPES, *NARROW_DTYPES):
            raise ValueError(f"--cfg: expected f32, found {dtype}; --dtype narrows the weights")
        problem = parse_problem(case.problem.text, chosen["projection"])
        desc = RnnDesc(
            _cell(problem, chosen, held), problem.input_size, problem.hidden_size,
            chosen["l"] or problem.layers, steps=chosen["t"] or problem.steps,
            batch=chosen["mb"] or problem.batch, direction=chosen["direction"],
            merge=chosen["merge"], dtype=dtype if dtype in DTYPES else "float32",
            weights_dtype=dtype, fpmath=chosen["fpmath"],
            batch_first=_is_batch_first(chosen["tag"]),
        )  # fmt: skip
        pd = PrimitiveDesc(desc, chosen["prop"])
        _require_memory(pd)
    except (MemoryError, ValueError) as error:
        return str(error)
    return pd


def idle_options(case: Case) -> Iterator[str]:
    """Says of each option that was given, and changes nothing in this case, why that is."""
    chosen = case.chosen
    reasons = {flag.key: flag.help for flag in flags.IDLE if chosen[flag.key] != flag.default}
    if chosen["prop"] != "backward":
        reasons["flags"] = "it is for --prop backward"
    if not chosen["direction"].startswith("bi_"):
        reasons["merge"] = "it is for two directions"
    for key, reason in reasons.items():
        if key in case.held:
            yield f"{case.held[key].text} changes nothing here: {reason}"


def _is_batch_first(tag: str) -> bool:
    """A tag has the layouts of x, of one or more kinds of weights, and of y."""
    parts = tag.split(":")
    layouts = {_BATCH_FIRST.get(part) for part in (parts[0], parts[-1]) if part != "any"}
    if None in layouts or len(layouts) > 1 or set(parts[1:-1]) - {"any"}:
        raise ValueError(
            f"--tag: expected x and y both in tnc or both in ntc, and any weights; found {tag}"
        )
    return True in layouts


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

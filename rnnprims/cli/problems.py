"""Problems in the notation of benchdnn, oneDNN's driver: each with each value of its options."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import rnnprims as rp
from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.cli.options import IDLE, PROBLEM, TIMING, Argument, Held, at, with_options
from rnnprims.cli.trial import Deviation, run_trial
from rnnprims.conf.desc import DTYPES, NARROW_DTYPES
from rnnprims.runtime import memory, options

_KEYS = ("l", "t", "mb", "sic", "slc", "dhc", "dic", "dlc")
_TOKEN = re.compile(rf"({'|'.join(_KEYS)})([0-9]{{1,18}})(?![0-9])_*")
_DEFAULTS = {key: flag.default for key, flag in (PROBLEM | IDLE | TIMING).items()}
_BATCH_FIRST = {"tnc": False, "abc": False, "abx": False, "ntc": True, "bac": True}
_MOST_CASES = 1_000_000
_FIGURES = ("ms", "GFLOP/s", "error", "limit")
_WIDEST = 80  # a longer text sticks out of its column


class Case(NamedTuple):
    """A problem with one value for each option."""

    problem: Argument
    sizes: dict[str, int]
    name: str
    held: Held
    values: tuple[Any, ...]  # in the order of `_DEFAULTS`

    @property
    def chosen(self) -> dict[str, Any]:
        return dict(zip(_DEFAULTS, self.values, strict=True))


def parse_problem(text: str) -> tuple[dict[str, int], str]:
    """Keys with their numbers in any order, optional underscores, and last an optional n + name."""
    sizes: dict[str, int] = {}
    rest = text.lstrip("_")
    while token := _TOKEN.match(rest):
        key, rest = token[1], rest[token.end() :]
        if key in sizes:
            raise ValueError(f"problem: expected each key once, found {key} twice")
        sizes[key] = options.integer(f"problem: {key}", int(token[2]), 1)
    if rest and not rest.startswith("n"):
        keys = ", ".join(_KEYS)
        raise ValueError(f"problem: expected one of {keys} and then a number, found {rest[:40]!r}")
    if "sic" not in sizes:
        raise ValueError(f"problem: expected sic, the width of the state, found {text[:40]!r}")
    defaults = dict.fromkeys(_KEYS, sizes["sic"]) | {"l": 1, "t": 1, "mb": 2}
    return defaults | sizes, rest[1:].strip('"')


def list_cases(command_line: Sequence[Argument]) -> list[Case]:
    """Some may be impossible, as int8 is with backward. On the command line, it is an error if all
    of a problem's are."""
    problems, cases = with_options(command_line), list[Case]()
    for problem, held in problems:
        lists = [held[key].values if key in held else [value] for key, value in _DEFAULTS.items()]
        with at(problem.place or (problem.text[:40] if len(problems) > 1 else "")):
            if len(cases) + math.prod(map(len, lists)) > _MOST_CASES:
                raise ValueError(f"expected at most {_MOST_CASES:,} combinations, found more")
            sizes, name = parse_problem(problem.text)
            own = [Case(problem, sizes, name, held, each) for each in itertools.product(*lists)]
            if not problem.place and all(isinstance(plan(case), str) for case in own):
                raise ValueError(plan(own[0]))
        cases += own
    return cases


def plan(case: Case) -> rp.PrimitiveDesc | str:
    """The descriptor, or why the case cannot run."""
    chosen = case.chosen
    sizes = {key: chosen.get(key) or size for key, size in case.sizes.items()}
    if (dtype := chosen["dtype"]) not in (*DTYPES, *NARROW_DTYPES):
        return f"--cfg: expected f32, found {dtype}; --dtype narrows the weights"
    # A step's output is the next one's state. Only a projection lets the hidden layer differ.
    for key in ("dhc", "dic", "dlc")[chosen["projection"] :]:
        if sizes[key] != sizes["sic"]:
            hint = " (an LSTM may differ, with --projection)" * (key == "dhc")
            return f"problem: expected {key} to be sic, {sizes['sic']}, found {sizes[key]}{hint}"
    tags = chosen["tag"].split(":")  # of x, of one or more kinds of weights, and of y
    layouts = {_BATCH_FIRST.get(tag) for tag in (tags[0], tags[-1]) if tag != "any"}
    if None in layouts or len(layouts) > 1 or set(tags[1:-1]) - {"any"}:
        return f"--tag: expected x and y both in tnc or ntc, and any weights; found {chosen['tag']}"
    try:
        desc = rp.RnnDesc(
            _cell(chosen, case.held, sizes["sic"]), sizes["slc"], sizes["dhc"], sizes["l"],
            steps=sizes["t"], batch=sizes["mb"], direction=chosen["direction"],
            merge=chosen["merge"], dtype=dtype if dtype in DTYPES else "float32",
            weights_dtype=dtype, fpmath=chosen["fpmath"], batch_first=True in layouts,
        )  # fmt: skip
        pd = rp.PrimitiveDesc(desc, chosen["prop"])
        widths = desc.input_size + desc.output_size + desc.num_layers * sum(desc.state_sizes)
        memory.require("problem", 8 * desc.steps * desc.batch * widths)  # for the reference
        memory.require("problem", pd.weights_layout.size + pd.workspace_size + pd.scratchpad_size)
    except (MemoryError, ValueError) as error:
        return str(error)
    return pd


def _cell(chosen: dict[str, Any], held: Held, state_size: int) -> Cell:
    kind = chosen["cell"]
    # tanh is every cell's activation by default, so it may be asked of any.
    for key, owner in (("activation", "rnn"), ("peephole", "lstm"), ("projection", "lstm")):
        if chosen[key] != _DEFAULTS[key] and kind != owner:
            origin = f" (from {held[key].place})" if held[key].place else ""
            raise ValueError(f"{held[key].text}{origin}: expected --cell {owner}, found {kind}")
    if kind == "rnn":
        return Rnn(activations=chosen["activation"])
    if kind == "lstm":
        proj_size = state_size if chosen["projection"] else None
        return Lstm(peephole=chosen["peephole"], proj_size=proj_size)
    return Gru(attention="augru" in kind, linear_before_reset="classic" not in kind)


def run_cases(cases: Sequence[Case]) -> None:
    """Several end with a table, even if cut short. An error above its limit then raises."""
    is_series, has_run = len(cases) > 1 or bool(cases[0].problem.place), False
    results: list[dict[str, str]] = []
    wrong: dict[str, Deviation] = {}
    try:
        for number, case in enumerate(cases, 1):
            if isinstance(pd := plan(case), str):
                results.append({"result": f"skipped: {pd}"})
                continue
            _, text, _, place = case.problem
            if is_series:
                title = f"problem  {number} of {len(cases)}: {text}" + f" ({place})" * bool(place)
                print("\n" * has_run + _printable(title))
            with at((place or text) * is_series):
                figures, worst = _run(case, pd)
            has_run = True
            results.append(figures | {"result": "passed" if worst.passes else "FAILED"})
            wrong |= {} if worst.passes else {str(number): worst}
    finally:
        if is_series:
            print("", *_table(cases, results), sep="\n")
    if wrong and is_series:
        raise ArithmeticError(f"an error is above its limit in problem(s) {', '.join(wrong)}")
    for what, error, limit in wrong.values():
        raise ArithmeticError(f"{what}: expected an error within {limit:.0e}, found {error:.1e}")


def _run(case: Case, pd: rp.PrimitiveDesc) -> tuple[dict[str, str], Deviation]:
    """The case's part of the table, and the error that is nearest to its limit."""
    chosen, before = case.chosen, rp.get_num_threads()
    if case.name:
        print(f"name     {_printable(case.name)}")
    idle = {key: flag.help for key, flag in IDLE.items() if chosen[key] != flag.default}
    idle |= {} if chosen["prop"] == "backward" else {"flags": "it is for --prop backward"}
    idle |= {} if pd.desc.num_directions == 2 else {"merge": "it is for two directions"}
    for key in (key for key in idle if key in case.held):
        print(f"note     {case.held[key].text} changes nothing here: {idle[key]}")
    rp.set_num_threads(chosen["threads"] or before)
    try:
        speed, deviations = run_trial(
            pd, chosen["seconds"], not chosen["trivial-strides"], chosen["flags"] == "add"
        )
    finally:
        rp.set_num_threads(before)
    worst = max(deviations, key=lambda each: (not each.passes, each.error / each.limit))
    figures = f"{speed.ms:.3f}", f"{speed.gflops:.1f}", f"{worst.error:.1e}", f"{worst.limit:.0e}"
    return dict(zip(_FIGURES, figures, strict=True), problem=pd.conf.problem), worst


def _table(cases: Sequence[Case], results: Sequence[dict[str, str]]) -> Iterator[str]:
    """An option has a column if some case departs from its default. Sizes show in the problem."""
    keys = [
        key
        for index, (key, default) in enumerate(_DEFAULTS.items())
        if key not in (*_KEYS, "seconds") and any(case.values[index] != default for case in cases)
    ]
    titles = ["#", "problem", *["name"] * any(c.name for c in cases), *keys, *_FIGURES, "result"]
    rows = [titles]
    for number, (case, result) in enumerate(itertools.zip_longest(cases, results), 1):
        row = {key: str(v).lower() if v is not None else "all" for key, v in case.chosen.items()}
        row |= {"#": str(number), "problem": case.problem.text, "name": case.name}
        row |= result or {"result": "not run"}
        rows.append([_printable(row.get(title) or "-") for title in titles])
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    pads = [str.rjust if title in ("#", *_FIGURES) else str.ljust for title in titles]
    for texts in rows:
        yield "  ".join(pad(t, w) for pad, t, w in zip(pads, texts, widths, strict=True)).rstrip()
    counts = collections.Counter(texts[-1].partition(":")[0] for texts in rows[1:])
    yield ", ".join(f"{count} {word}" for word, count in counts.items())


def _printable(text: str) -> str:
    """A file's control characters must not reach the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]

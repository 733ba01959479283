"""The table that ends a run of several problems."""

import collections
from collections.abc import Mapping, Sequence

from rnnprims.cli.cases import DEFAULTS, Case
from rnnprims.cli.trial import Outcome

_NO_COLUMN = ("l", "t", "mb", "seconds")  # the sizes show in the problem
_FIGURES = ("ms", "GFLOP/s", "error", "limit")


def summary(cases: Sequence[Case], outcomes: Mapping[int, Outcome]) -> str:
    """A row for each case, and their counts. `outcomes` are by the cases' numbers, from 1.

    An option has a column if some case departs from its default.
    """
    keys = [
        key
        for key, default in DEFAULTS.items()
        if key not in _NO_COLUMN and any(case.chosen[key] != default for case in cases)
    ]
    titles = ["#", "problem", *["name"] * any(case.name for case in cases), *keys, *_FIGURES]
    rows = [_row(number, case, outcomes.get(number)) for number, case in enumerate(cases, 1)]
    counts = collections.Counter(row["result"].partition(":")[0] for row in rows)
    rows.insert(0, {title: title for title in (*titles, "result")})
    widths = {title: max(len(row[title]) for row in rows) for title in titles}
    aligns = {title: ">" if title in ("#", *_FIGURES) else "<" for title in titles}
    lines = [
        "  ".join([*(f"{row[t]:{aligns[t]}{widths[t]}}" for t in titles), row["result"]])
        for row in rows
    ]
    return "\n".join([*lines, ", ".join(f"{count} {word}" for word, count in counts.items())])


def _row(number: int, case: Case, outcome: Outcome | None) -> dict[str, str]:
    row = {key: "all" if v is None else str(v).lower() for key, v in case.chosen.items()}
    problem = case.pd.conf.problem if case.pd else case.problem.text
    row |= {"#": str(number), "problem": problem, "name": case.name or "-"}
    if outcome is None:
        result = "not run" if case.pd else f"skipped: {case.obstacle}"
        return row | dict.fromkeys(_FIGURES, "-") | {"result": result}
    worst = max(outcome.deviations, key=lambda each: (not each.passes, each.error / each.limit))
    return row | {
        "ms": f"{outcome.speed.median_ms:.3f}",
        "GFLOP/s": f"{outcome.speed.gflops:.1f}",
        "error": f"{worst.error:.1e}",
        "limit": f"{worst.limit:.0e}",
        "result": "passed" if outcome.passes else "FAILED",
    }

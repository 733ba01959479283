"""The table that ends a run of several problems."""

import collections
from collections.abc import Mapping, Sequence

from rnnprims.cli.cases import DEFAULTS, Case
from rnnprims.cli.trial import Outcome

_NO_COLUMN = ("l", "t", "mb", "seconds")  # the sizes show in the problem
_FIGURES = ("ms", "GFLOP/s", "error", "limit")
_WIDEST = 80  # a longer text sticks out of its column


def printable(text: str) -> str:
    """A file's control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def summary(
    cases: Sequence[Case], outcomes: Mapping[int, Outcome], obstacles: Mapping[int, str]
) -> str:
    """A row for each case, and their counts. The mappings are by the cases' numbers, from 1.

    An option has a column if some case departs from its default.
    """
    keys = [
        key
        for index, (key, default) in enumerate(DEFAULTS.items())
        if key not in _NO_COLUMN and any(case.values[index] != default for case in cases)
    ]
    titles = ["#", "problem", *["name"] * any(case.name for case in cases), *keys, *_FIGURES]
    rows = [_row(n, case, outcomes.get(n), obstacles.get(n)) for n, case in enumerate(cases, 1)]
    counts = collections.Counter(row["result"].partition(":")[0] for row in rows)
    rows.insert(0, {title: title for title in (*titles, "result")})
    widths = {title: min(max(len(row[title]) for row in rows), _WIDEST) for title in titles}
    aligns = {title: ">" if title in ("#", *_FIGURES) else "<" for title in titles}
    lines = [
        "  ".join([*(f"{row[t]:{aligns[t]}{widths[t]}}" for t in titles), row["result"]])
        for row in rows
    ]
    return "\n".join([*lines, ", ".join(f"{count} {word}" for word, count in counts.items())])


def _row(number: int, case: Case, outcome: Outcome | None, obstacle: str | None) -> dict[str, str]:
    row = {key: "all" if v is None else str(v).lower() for key, v in case.chosen.items()}
    problem = outcome.problem if outcome else printable(case.problem.text)
    row |= {"#": str(number), "problem": problem, "name": printable(case.name) or "-"}
    if outcome is None:
        result = f"skipped: {obstacle}" if obstacle else "not run"
        return row | dict.fromkeys(_FIGURES, "-") | {"result": result}
    worst = max(outcome.deviations, key=lambda each: (not each.passes, each.error / each.limit))
    return row | {
        "ms": f"{outcome.speed.median_ms:.3f}",
        "GFLOP/s": f"{outcome.speed.gflops:.1f}",
        "error": f"{worst.error:.1e}",
        "limit": f"{worst.limit:.0e}",
        "result": "passed" if outcome.passes else "FAILED",
    }

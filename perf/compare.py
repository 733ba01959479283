"""Races at several thread counts, and the figures that sum them up."""

from collections.abc import Callable, Iterable, Mapping
from statistics import geometric_mean

from perf.options import Options
from perf.report import Bar, Row, Table, ratio, show, thread_count
from perf.shapes import Shape
from perf.timing import Contender, medians, race


def race_rows(
    shape: Shape, options: Options, enter: Callable[[int], Mapping[str, Contender]]
) -> list[Row]:
    """A row of median times for each thread count, given the contenders at each.

    All thread counts share one race, so that a drift in the machine's speed favours none.
    """
    entered = {threads: enter(threads) for threads in options.threads}
    rounds = race(
        {(name, threads): c for threads, field in entered.items() for name, c in field.items()},
        options.schedule,
    )
    times = medians(rounds)
    return [
        {
            "shape": shape.name,
            "sizes": str(shape),
            "cell": shape.cell,
            "steps": shape.steps,
            "batch": shape.batch,
            "hidden": shape.hidden_size,
            "threads": threads,
            **{name: times[name, threads] for name in field},
            "forms": {name: c.form for name, c in field.items() if c.form},
            "rounds": {name: rounds[name, threads] for name in field},
        }
        for threads, field in entered.items()
    ]


def rate(
    row: Row, ours: str, rivals: Iterable[str], key: str = "ratio", winner: str = "fastest"
) -> None:
    """Adds the fastest of the rivals that ran, and the ratio of its time to ours."""
    if present := [name for name in rivals if name in row]:
        row[winner] = min(present, key=row.__getitem__)
        row[key] = row[row[winner]] / row[ours]


def summary(
    title: str, rows: list[Row], groups: Mapping[str, Callable[[Row], bool]], key: str = "ratio"
) -> Table:
    """The geometric mean and the range of `key`, for each group of shapes and thread count."""
    lines = [
        {
            "shapes": group,
            "threads": threads,
            "count": len(chosen),
            "geometric mean": geometric_mean(chosen.values()),
            "best": max(chosen.values()),
            "worst": min(chosen.values()),
            "worst shape": min(chosen, key=chosen.__getitem__),
        }
        for group, belongs in groups.items()
        for threads in sorted({row["threads"] for row in rows})
        if (
            chosen := {
                row["shape"]: row[key]
                for row in rows
                if key in row and row["threads"] == threads and belongs(row)
            }
        )
    ]
    columns = show(str, "shapes", "threads", "count") | show(
        ratio, "geometric mean", "best", "worst"
    )
    return Table(title, columns | show(str, "worst shape"), lines)


def every(row: Row) -> bool:
    return True


# Single steps and vanilla RNNs mostly time a call's overhead, so they would flatter a mean.
KINDS: dict[str, Callable[[Row], bool]] = {
    "LSTM and GRU, T > 1": lambda row: row["cell"] != "rnn" and row["steps"] > 1,
    "single steps": lambda row: row["steps"] == 1,
    "vanilla RNN, T > 1": lambda row: row["cell"] == "rnn" and row["steps"] > 1,
    "all": every,
}


def bars(rows: list[Row]) -> list[Bar]:
    """One for each row that `rate` has rated, in a panel for each thread count."""
    return [
        Bar(thread_count(r["threads"]), r["shape"], r["sizes"], r["ratio"], r["fastest"])
        for r in rows
        if "ratio" in r
    ]


def by_threads(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["threads"])

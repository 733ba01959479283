"""Runs cases one after another."""

from collections.abc import Sequence

from rnnprims.cli.arguments import at
from rnnprims.cli.cases import Case
from rnnprims.cli.table import summary
from rnnprims.cli.trial import Outcome, run_trial
from rnnprims.runtime import parallelism


def run_alone(case: Case) -> None:
    """An error above its limit raises."""
    for deviation in _run(case).deviations:
        if not deviation.passes:
            what, error, limit = deviation
            raise ArithmeticError(
                f"{what}: expected an error within {limit:.0e}, found {error:.1e}"
            )


def run_series(cases: Sequence[Case]) -> None:
    """Ends with a table, also if it is cut short. Errors above their limits raise after that."""
    outcomes: dict[int, Outcome] = {}  # by the cases' numbers, from 1
    try:
        for number, case in enumerate(cases, 1):
            if case.pd:
                if outcomes:
                    print()
                text, place = case.problem.text, case.problem.place
                print(f"problem  {number} of {len(cases)}: {text}" + f" ({place})" * bool(place))
                with at(place or text):
                    outcomes[number] = _run(case)
    finally:
        print("\n" + summary(cases, outcomes))
    if wrong := [str(number) for number, outcome in outcomes.items() if not outcome.passes]:
        raise ArithmeticError(f"an error is above its limit in problem(s) {', '.join(wrong)}")


def _run(case: Case) -> Outcome:
    assert case.pd
    if case.name:
        print(f"name     {case.name}")
    before = parallelism.get_num_threads()
    parallelism.set_num_threads(case.chosen["threads"] or before)
    try:
        return run_trial(case.pd, case.chosen["seconds"])
    finally:
        parallelism.set_num_threads(before)

"""Runs cases one after another."""

from collections.abc import Sequence

from rnnprims.cli.arguments import at
from rnnprims.cli.cases import Case, idle_options, plan
from rnnprims.cli.table import printable, summary
from rnnprims.cli.trial import Outcome, run_trial
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime import parallelism


def run_alone(case: Case) -> None:
    """An error above its limit raises."""
    pd = plan(case)
    assert not isinstance(pd, str)
    for deviation in _run(case, pd).deviations:
        if not deviation.passes:
            what, error, limit = deviation
            raise ArithmeticError(
                f"{what}: expected an error within {limit:.0e}, found {error:.1e}"
            )


def run_series(cases: Sequence[Case]) -> None:
    """Ends with a table, also if it is cut short. Errors above their limits raise after that."""
    outcomes: dict[int, Outcome] = {}  # by the cases' numbers, from 1
    obstacles: dict[int, str] = {}
    try:
        for number, case in enumerate(cases, 1):
            if isinstance(pd := plan(case), str):
                obstacles[number] = pd
            else:
                if outcomes:
                    print()
                text, place = case.problem.text, case.problem.place
                title = f"problem  {number} of {len(cases)}: {text}" + f" ({place})" * bool(place)
                print(printable(title))
                with at(place or text):
                    outcomes[number] = _run(case, pd)
    finally:
        print("\n" + summary(cases, outcomes, obstacles))
    if wrong := [str(number) for number, outcome in outcomes.items() if not outcome.passes]:
        raise ArithmeticError(f"an error is above its limit in problem(s) {', '.join(wrong)}")


def _run(case: Case, pd: PrimitiveDesc) -> Outcome:
    chosen = case.chosen
    if case.name:
        print(f"name     {printable(case.name)}")
    for note in idle_options(case):
        print(f"note     {note}")
    before = parallelism.get_num_threads()
    parallelism.set_num_threads(chosen["threads"] or before)
    try:
        return run_trial(
            pd, chosen["seconds"], not chosen["trivial-strides"], chosen["flags"] == "add"
        )
    finally:
        parallelism.set_num_threads(before)

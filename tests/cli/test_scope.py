"""Which options hold for which problem."""

import pytest

from rnnprims.cli.options import read_arguments, with_options

pytestmark = pytest.mark.filterwarnings("error")


def scopes(line):
    """Such as "a; b mb=2", if a has no options and b has one."""
    return "; ".join(
        " ".join([subject.text, *(f"{key}={held[key].values[0]}" for key in sorted(held))])
        for subject, held in with_options(read_arguments((word, "") for word in line.split()))
    )


@pytest.fixture(autouse=True)
def _batch_files(files):
    files({"plain": "p", "resets": "--t=7 q\n--reset\nr", "t3": "--t=3"})
    files({"in/outer": "--mb=5\n--batch=plain\n--batch=../t3\no", "in/plain": "i"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a --mb=2 b c --mb=3 d", "a; b mb=2; c mb=2; d mb=3"),
        ("--t=4 a b --mb=2", "a mb=2 t=4; b mb=2 t=4"),
        ("--mb=2 --threads=1 a --reset b", "a mb=2 threads=1; b threads=1"),
        ("a --mb=2 b --threads=1", "a threads=1; b mb=2 threads=1"),
        ("--batch plain a --batch plain --mb=2", "p mb=2; a mb=2; p mb=2"),
        ("--batch in/outer a", "i mb=5; o mb=5 t=3; a mb=5 t=3"),
        ("--t=1 --mb=2 --batch resets", "q mb=2 t=7; r mb=2 t=1"),
        ("--mb=2 a --reset --batch resets", "a mb=2; q t=7; r"),
    ],
)
def test_an_option_holds_until_it_is_given_again_or_reset(line, expected):
    assert scopes(line) == expected


@pytest.mark.parametrize(
    ("line", "warning", "expected"),
    [
        ("--mb=1 a --mb=2", "--mb=1", "a mb=2"),
        ("--mb=1 --reset a", "--mb=1", "a"),
        ("--t=1 --batch t3 a", "--t=1", "a t=3"),
        ("a --batch t3", "t3:1: --t=3", "a"),
    ],
)
def test_an_option_that_reaches_no_problem_warns(line, warning, expected):
    with pytest.warns(UserWarning, match=f"^{warning} is replaced or unused"):
        assert scopes(line) == expected


@pytest.mark.parametrize(
    "line", ["a --mb=1 b --mb=2", "a --mb=1 b --t=2", "a --threads=1 b --threads=2"]
)
def test_a_last_option_that_could_be_for_the_last_problem_alone_is_refused(line):
    with pytest.raises(ValueError, match="expected it before the problems that it is for"):
        scopes(line)

"""Batch files as people save them."""

from pathlib import Path

import pytest

from rnnprims.cli.options import read_lines

TEXT = """\
# Größen, "small" and "large \\

--alg=LBR_GRU,\\
  # between the halves of a word
  VANILLA_RNN \\
\t--batch="a b\\c"   # it's a comment
sic4n"a #1"\N{NO-BREAK SPACE}sic5n#2
"""
LINES = [
    [("--alg=LBR_GRU,VANILLA_RNN", "shapes:3"), ("--batch=a b\\c", "shapes:6")],
    [("sic4na #1", "shapes:7"), ("sic5n#2", "shapes:7")],
]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n"])
@pytest.mark.parametrize("text", [TEXT, TEXT.rstrip(), TEXT.rstrip() + " \\"], ids=range(3))
def test_marks_line_ends_and_comments_change_nothing(files, mark, line_end, text):
    files({"shapes": mark + text.replace("\n", line_end)})
    assert read_lines(Path("shapes"), Path("shapes").read_bytes()) == LINES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sic4\r\n\r\n# next\r\nt3mb2", "shapes:4: problem: expected sic"),
        ("sic4\n--cell=elman\nsic4", "shapes:2: --cell: expected one of"),
        ("sic4\n--mb=x\nsic4", "shapes:2: --mb: expected an integer"),
        ("sic4\n--cell\ngru sic4", "shapes:2: --cell: expected a value"),
        ("sic4\n--tags=any sic4", "shapes:2: --tags: expected no such option"),
        ("sic4\n--precompile", "shapes:2: --precompile: expected no such option in a batch file"),
        ("sic4 --cell gru\nsic5", "shapes:1: --cell: expected it before the problem"),
        ("sic4\n--batch=a\0b", "shapes:2: --batch: embedded null"),
        ('sic4\nsic4n"open name', "shapes:2: expected a closing quote"),
        ("sic4\n--batch=absent", "shapes:2: --batch: cannot read absent"),
        ("sic4\n--batch=shapes", "shapes:2: --batch: shapes includes itself"),
        ("sic4\n# Größe".encode("cp1252"), "shapes:2: expected UTF-8 text"),
        ("sic4".encode("utf-16"), "shapes:1: expected UTF-8 text"),
        ("# nothing\n", "shapes: expected a problem, found none"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause_before_anything_runs(
    driver, files, text, message
):
    files({"shapes": text})
    status, output, (line,) = driver("--batch", "shapes")
    assert (status, output) == (2, "")
    assert line.startswith(f"rnnprims: error: {message}")


MANY = ",".join(map(str, range(1, 200)))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({f"{i}": f"--batch={i + 1}" for i in range(2000)}, "63:1: --batch: expected at most 64"),
        ({f"{i}": f"--batch={i + 1}\n" * 2 for i in range(30)} | {"30": "sic4"}, "10,000 files"),
        ({"0": "--batch=1\n" * 50, "1": "#" * 100_000}, "4,194,304 bytes"),
        ({"0": f"--l={MANY} --t={MANY} --mb={MANY}\nsic4"}, "0:2: expected at most 1,000,000"),
        ({"0": "sic4n\\\n" + "a\\\n" * 500_000}, "words of at most 4096"),
    ],
    ids=["chain", "doubling", "bytes", "combinations", "word"],
)
def test_a_file_past_a_limit_is_refused_in_one_line(refusal, files, contents, message):
    files(contents)
    assert message in refusal("--batch=0")


def test_control_characters_in_a_name_do_not_reach_the_terminal(driver, files):
    files({"shapes": 'sic4n"a\x1b[2J\bb"\nsic4dhc5n\x1bc'})
    status, output, _ = driver("--batch=shapes", "--seconds=0")
    assert status == 0 and r"a\x1b[2J\x08b" in output and "\x1b" not in output

"""Batch files as people save them."""

from pathlib import Path

import pytest

from rnnprims.cli.batch_file import read_lines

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
    assert read_lines(Path("shapes")) == LINES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sic4\r\n\r\n# next\r\nt3mb2", "shapes:4: problem: expected sic"),
        ("sic4\n--cell=elman\nsic4", "shapes:2: --cell: expected one of"),
        ("sic4\n--mb=x\nsic4", "shapes:2: --mb: expected an integer"),
        ("sic4\n--cell\ngru sic4", "shapes:2: --cell: expected a value"),
        ("sic4\n--tag=any sic4", "shapes:2: --tag: expected no such option"),
        ("sic4\n--precompile", "shapes:2: --precompile: expected no such option in a batch file"),
        ("sic4 --cell gru\nsic5", "shapes:1: --cell: expected it before the problem"),
        ("--peephole\nsic4\n--cell gru\nsic4", "shapes:4: --peephole (from shapes:1): expected"),
        ("sic4\nmb1sic5000000", "shapes:2: problem: needs"),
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

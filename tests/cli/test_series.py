"""Several problems in one run, and the table at its end."""

import re
from pathlib import Path

import pytest

import rnnprims as rp
from rnnprims.cli.options import read_arguments
from rnnprims.cli.problems import list_cases, plan
from rnnprims.primitive.forward import Forward


def table(output):
    """The rows as dicts, and the line of counts."""
    *lines, counts = output.rpartition("\n\n")[2].splitlines()
    titles, *rows = (re.split(r"  +", line.strip()) for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows], counts


def test_each_combination_runs_or_says_why_not_and_the_table_repeats_its_figures(driver):
    status, output, errors = driver(
        "sic4", 't3sic5n"two words"', "--dtype=float32,int8", "--prop=FWD_I,BWD_DW", "--seconds=0"
    )
    rows, counts = table(output)
    assert (status, errors, counts) == (0, [], "6 passed, 2 skipped")
    assert list(rows[0])[:6] == ["#", "problem", "name", "dtype", "prop", "ms"]
    assert [(row["dtype"], row["prop"], row["result"][:7]) for row in rows] == 2 * [
        ("float32", "forward_inference", "passed"),
        ("float32", "backward", "passed"),
        ("int8", "forward_inference", "passed"),
        ("int8", "backward", "skipped"),
    ]
    assert "expected forward_inference for int8" in rows[3]["result"]
    assert (rows[4]["problem"], rows[4]["name"]) == ("l1t3mb2sic5slc5dhc5", "two words")
    for block in output.split("\n\n")[:-1]:
        row = rows[int(block.split()[1]) - 1]
        assert re.search(rf"error +{row['error']} .*limit {row['limit']}", block)
        median = float(re.search(r"speed +(\S+) ms", block)[1])
        assert float(row["ms"]) == pytest.approx(median, rel=1e-3, abs=1e-3)


def test_each_problem_has_its_own_threads(driver):
    rp.set_num_threads(3)
    _, output, _ = driver("sic4", "--threads=1,2", "sic4", "--seconds=0")
    assert re.findall(r"^threads +\d+ of (\d+)", output, re.M) == ["3", "1", "2"]
    assert [row["threads"] for row in table(output)[0]] == ["all", "1", "2"]


@pytest.mark.parametrize(
    ("failure", "status", "results", "message"),
    [
        (None, 1, ["passed", "FAILED", "passed"], "above its limit in problem(s) 2"),
        (MemoryError, 2, ["passed", "not run", "not run"], "shapes:2: no room"),
        (KeyboardInterrupt, 130, ["passed", "not run", "not run"], ""),
    ],
)
def test_a_failure_sets_the_status_and_keeps_the_table(
    driver, files, monkeypatch, failure, status, results, message
):
    run = Forward.__call__

    def faulty(self, *arguments, **keywords):
        result = run(self, *arguments, **keywords)
        if self.pd.desc.hidden_size == 5:
            if failure:
                raise failure("no room")
            result.y[0] += 1
        return result

    monkeypatch.setattr(Forward, "__call__", faulty)
    files({"shapes": "sic4\nsic5\nsic6"})
    found, output, errors = driver("--batch=shapes", "--seconds=0")
    assert (found, [row["result"] for row in table(output)[0]]) == (status, results)
    assert message in "".join(errors)


def test_the_batch_file_of_the_manual_means_what_it_says(files):
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8")
    files({"shapes": re.search(r"### Batch files.*?```text\n(.*?)```", manual, re.S)[1]})
    cases = list_cases(read_arguments([("--batch=shapes", "")]))
    assert [(case.name, plan(case).desc.layer_dtype(0)) for case in cases[:4]] == [
        (name, dtype) for name in ("encoder", "small encoder") for dtype in ("float32", "int8")
    ]
    assert [(pd.desc.cell, pd.desc.direction, pd.conf.dt_conf) for pd in map(plan, cases[4:])] == [
        (rp.cells.Rnn(activations=activation), direction, "all_f32")
        for activation in ("relu", "tanh")
        for direction in ("l2r", "bi_concat")
    ]

"""Files in the manner of oneDNN's own run, and what we lack is skipped."""

import pytest

from rnnprims.primitive.backward import Backward
from rnnprims.primitive.forward import Forward
from tests.cli.test_series import table

SUITE = """\
--reset --allow-enum-tags-only=0 --allow-unimpl=true
--alg=VANILLA_LSTM --activation=UNDEF --prop=FWD_I --flags= --scaling=
--skip-nonlinear=true --trivial-strides=true,false --tag=abc:any:abc
--cfg=f32,bf16f32 # ,f16
--batch=shapes
--trivial-strides=true --cfg=u8u8u8f32 --scaling=per_oc --batch=shapes
"""
SHAPES = 'l2t3mb4_sic5_slc6_n"runs"\nl1t1sic4_dhc9_n"wide_cell"\nt2sic3slc7dic3dlc3'


def test_a_suite_runs_what_we_have_and_gives_the_reasons_for_the_rest(driver, files):
    files({"suite": SUITE, "shapes": SHAPES})
    status, output, errors = driver("--batch=suite", "--seconds=0")
    rows, counts = table(output)
    assert (status, errors, counts) == (0, [], "4 passed, 11 skipped")
    assert [row["result"] for row in rows if row["name"] == "runs"][:2] == ["passed"] * 2
    reasons = " ".join(row["result"] for row in rows)
    for reason in ("found bf16f32", "found u8u8u8f32", "expected dhc to be sic"):
        assert reason in reasons
    for idle in ("--skip-nonlinear", "--allow-enum-tags-only", "--flags"):
        assert output.count(f"note     {idle} changes nothing here: ") == 4


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--tag=ntc:any:tnc sic4", "--tag: expected x and y both"),
        ("--tag=abc:abcde:abc sic4", "--tag: expected x and y both"),
        ("--attr-fpmath=f16 sic4", "fpmath: expected"),
        ("--with-peephole=true --alg=LBR_GRU sic4", "--with-peephole (from shapes:1): expected"),
        ("--activation=LOGISTIC --alg=VANILLA_LSTM sic4", "expected --cell rnn"),
        ("--with-projection=true sic4dic8", "expected dic to be sic"),
        ("mb1sic5000000", "problem: needs"),
    ],
)
def test_the_next_problem_runs_after_one_that_cannot(driver, files, line, reason):
    files({"shapes": f"{line}\n--reset sic4"})
    status, output, errors = driver("--batch=shapes", "--seconds=0")
    (skipped, _), counts = table(output)
    assert (status, errors, counts) == (0, [], "1 skipped, 1 passed")
    assert reason in skipped["result"]


@pytest.mark.parametrize(
    ("option", "kind", "holds"),
    [
        ("--tag=ntc:any:any", Forward, lambda pd, a, k: k["x"].shape == (3, 5, 7)),
        ("--tag=abx:any:abx", Forward, lambda pd, a, k: k["x"].shape == (5, 3, 7)),
        ("--tag=tnc:any:tnc", Forward, lambda pd, a, k: k["x"].shape == (5, 3, 7)),
        ("--trivial-strides=false", Forward, lambda pd, a, k: not k["x"].flags.c_contiguous),
        ("--attr-fpmath=bf16", Backward, lambda pd, a, k: pd.desc.fpmath == "bf16"),
        ("--flags=", Backward, lambda pd, a, k: k["accumulate"]),
        ("--flags=O", Backward, lambda pd, a, k: not k),
    ],
)
def test_an_option_reaches_the_timed_call(driver, monkeypatch, option, kind, holds):
    calls, run = [], kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda p, *a, **k: calls.append((p.pd, a, k)) or run(p, *a, **k)
    )
    arguments = "l2t5mb3sic20slc7", "--alg=LBR_AUGRU", "--prop=BWD_DW", "--seconds=0"
    status, output, errors = driver(*arguments, option)
    assert (status, errors) == (0, [])
    assert holds(*calls[-1]) and "changes nothing" not in output


def test_a_way_to_merge_one_direction_is_not_passed_over(driver):
    assert "--merge changes nothing here" in driver("sic4", "--merge=last_layer", "--seconds=0")[1]

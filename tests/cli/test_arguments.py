"""How options and their values may be written."""

import re

import pytest

from rnnprims.cli.options import read_arguments


def read(line):
    return [
        (each.key, *each.values) for each in read_arguments((word, "") for word in line.split())
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--alg=lbr_gru,RNN,gru --cell lstm", [("cell", "gru", "rnn"), ("cell", "lstm")]),
        ("--activation=RELU,LOGISTIC,UNDEF", [("activation", "relu", "sigmoid", "tanh")]),
        ("--with-peephole=FALSE,1", [("peephole", False, True)]),
        ("--with-projection false sic4", [("projection", False), ("subject",)]),
        ("--projection sic4 --peephole", [("projection", True), ("subject",), ("peephole", True)]),
        ("--threads 1,2 --seconds=1e-1", [("threads", 1, 2), ("seconds", 0.1)]),
        ("--node=a=b,c -- --odd.onnx", [("node", "a=b,c"), ("subject",)]),
    ],
)
def test_values_have_our_spellings_and_benchdnns(line, expected):
    assert read(line) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tag=tnc;any", "--tag: expected a value such as tnc:any:tnc"),
        ("--dir r2l", "--dir: expected no such option"),
        ("--cell", "--cell: expected a value"),
        ("--cell --peephole", "--cell: expected a value"),
        ("--reset=false", "--reset: expected no value"),
        ("--alg=sum", "--alg: expected one of lstm, rnn"),
        ("--dtype=int8,", "int8, int16; found ''"),
        ("--with-peephole=yes", "--with-peephole: expected one of true, false; found 'yes'"),
        ("--cfg=bf61", "--cfg: expected a value such as f32"),
        ("--mb=1.5", "--mb: expected an integer, found '1.5'"),
        ("--t -1", "--t: expected 0 to"),
        ("--seconds 0,5", "--seconds: expected a number, found '0,5'"),
        ("--batch=", "--batch: expected the name of a file"),
    ],
)
def test_a_bad_option_is_refused_by_the_name_that_it_was_given(line, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        read(line)

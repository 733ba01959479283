"""The benchmark's method: what it checks, in which order it runs, and what it sums up."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from perf import compare
from perf.shapes import SUITE, Shape, random_shapes
from perf.timing import Contender, Disagreement, Schedule, check_agreement, fastest_form, race

ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize("found", [[ONES * 1.001], [ONES * np.nan], [ONES[:1]], [ONES, ONES], []])
def test_other_values_shapes_or_counts_disagree(found):
    check_agreement("same", [ONES + 1e-6], [ONES])
    with pytest.raises(Disagreement, match=r"^label: expected"):
        check_agreement("label", found, [ONES])


def test_every_form_of_a_peer_is_checked():
    right = Contender(lambda: [ONES], list, form="right")
    wrong = Contender(lambda: [-ONES], list, form="wrong")
    with pytest.raises(Disagreement, match="peer wrong"):
        fastest_form("peer", [right, wrong], [ONES])


def test_contenders_take_turns_in_rotating_order_under_their_own_settings():
    turns, calls = [], set()

    def contender(name):
        @contextmanager
        def setting():
            turns.append(name)
            yield

        return Contender(lambda: calls.add((name, turns[-1])), list, setting)

    rounds = race({name: contender(name) for name in "abc"}, Schedule(3, turn_seconds=1e-3))
    assert "".join(turns) == "abc" + "bca" + "cab"
    assert calls == {("a", "a"), ("b", "b"), ("c", "c")}
    assert [len(seconds) for seconds in rounds.values()] == [3, 3, 3]


def test_each_shape_is_rated_against_its_own_fastest_peer():
    rows = [
        {"shape": "won", "threads": 1, "ours": 1, "a": 8, "b": 9},
        {"shape": "lost", "threads": 1, "ours": 2, "a": 8, "b": 1},
    ]
    for row in rows:
        compare.rate(row, "ours", ["a", "b", "absent"])
    assert [(row["fastest"], row["ratio"]) for row in rows] == [("a", 8), ("b", 0.5)]
    (line,) = compare.summary("", rows, {"all": compare.every}).rows
    assert line["geometric mean"] == pytest.approx(2)
    assert (line["worst"], line["worst shape"]) == (0.5, "lost")
    assert line["best"] == 8


def test_gated_sequences_are_summed_up_apart_from_steps_and_vanilla_rnns():
    cases = [("lstm", 9, 1), ("gru", 2, 4), ("gru", 1, 8), ("rnn", 1, 2), ("rnn", 9, 16)]
    rows = [
        {"shape": f"{cell} {steps}", "threads": 1, "cell": cell, "steps": steps, "ratio": ratio}
        for cell, steps, ratio in cases
    ]
    lines = compare.summary("", rows, compare.KINDS).rows
    assert {line["shapes"]: line["geometric mean"] for line in lines} == pytest.approx(
        {"LSTM and GRU, T > 1": 2, "single steps": 4, "vanilla RNN, T > 1": 16, "all": 4}
    )


def test_padding_and_zero_states_count_as_no_work():
    shape = Shape("", "lstm", 1, steps=8, batch=2, input_size=3, hidden_size=5, ragged=True)
    assert shape.lengths.tolist() == [8, 2]
    assert shape.flops == 2 * 4 * 5 * (10 * 3 + 8 * 5)
    assert replace(shape, steps=1).flops == 2 * 4 * 5 * 2 * (3 + 5)
    assert SUITE["vad_step"].bytes_read == SUITE["vad_step"].weight_bytes == 4 * 4 * 128 * 256


def test_random_shapes_are_seeded_and_varied():
    shapes = random_shapes(40, seed=0)
    assert shapes == random_shapes(40, seed=0) != random_shapes(40, seed=1)
    hidden = [shape.hidden_size for shape in shapes]
    assert 8 <= min(hidden) < 12 and 1700 < max(hidden) <= 2048
    assert sum(size % 8 != 0 for size in hidden) > 20
    assert {shape.layers for shape in shapes} == {1, 2, 3, 4}
    assert any(shape.ragged for shape in shapes)

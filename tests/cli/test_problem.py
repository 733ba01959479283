"""benchdnn's notation for problems."""

import random
import re

import pytest

from rnnprims.cli.problems import parse_problem


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sic8", (1, 1, 2, 8, 8, 8, "")),
        ("l2t50mb16sic256", (2, 50, 16, 256, 256, 256, "")),
        ("mb3_slc5__sic7_t4_l6_dhc7dic7", (6, 4, 3, 5, 7, 7, "")),
        ('t30sic512n"GNMT:encoder_l3"', (1, 30, 2, 512, 512, 512, "GNMT:encoder_l3")),
    ],
)
def test_keys_come_in_any_order_and_have_benchdnns_defaults(text, expected):
    sizes, name = parse_problem(text)
    assert (*(sizes[key] for key in ("l", "t", "mb", "slc", "dhc", "sic")), name) == expected


@pytest.mark.parametrize("text", ["sic4dhc9dic4", "sic4dhc9"])
def test_a_projection_narrows_the_state(driver, text):
    output = driver(text, "--projection", "--seconds=0")[1]
    assert "Lstm(proj_size=4)" in output and "sic4slc4dhc9" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected sic"),
        ("l2t3", "expected sic"),
        ("sic", "found 'sic'"),
        ("sic4xlc4", "found 'xlc4'"),
        ("sic4t-1", "found 't-1'"),
        ("sic4t1.5", "found '.5'"),
        ("sic4t\N{ARABIC-INDIC DIGIT THREE}", "and then a number"),
        ("sic4t2t2", "t twice"),
        ("sic0", "sic: expected 1 to"),
        ("sic4mb2147483648", "mb: expected 1 to"),
        pytest.param("sic" + "9" * 10_000, "and then a number", id="long"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=f"^problem: .*{re.escape(message)}"):
        parse_problem(text)


def mutated(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 3])
        pieces = [
            "",
            "_",
            "n",
            "l",
            "t",
            "mb",
            "dic",
            "0",
            "7",
            "9" * 30,
            "-",
            " ",
            "\n",
            "\0",
            "²",
        ]
        text = text[:start] + rng.choice([*pieces, text[rng.randint(0, start) : end]]) + text[end:]
    return text


def test_a_mutated_problem_is_refused_in_one_line_or_means_what_it_says():
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        text = mutated(rng.choice(["l2t50mb16sic256", "sic8_slc3_dhc8_t9_nx", "mb1sic5dic5"]), rng)
        try:
            read, _ = parse_problem(text)
        except ValueError as error:
            assert re.fullmatch("problem: .*expected .*, found .*", str(error)), text
            continue
        accepted += 1
        _, *pieces = re.split("([a-z]+)", text.partition("n")[0])
        written = dict(zip(pieces[::2], (int(n.rstrip("_")) for n in pieces[1::2]), strict=True))
        assert len(written) == len(pieces) // 2, text
        assert written.items() <= read.items(), text
        assert min(read.values()) >= 1, text
    assert 1000 < accepted < 19_000

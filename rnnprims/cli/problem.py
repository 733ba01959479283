"""Problems in the notation of benchdnn, oneDNN's driver, such as l2t50mb16sic256."""

import re
from typing import NamedTuple

from rnnprims.runtime import options

BUILT_IN_PROBLEM = "l2t50mb16sic256"
_KEYS = ("l", "t", "mb", "sic", "slc", "dhc", "dic", "dlc")
_TOKEN = re.compile(rf"({'|'.join(_KEYS)})([0-9]{{1,18}})(?![0-9])_*")


class Problem(NamedTuple):
    layers: int
    steps: int
    batch: int
    input_size: int
    hidden_size: int
    state_size: int
    name: str = ""


def read_sizes(text: str) -> tuple[dict[str, int], str]:
    """Keys with their numbers in any order, optional underscores, and last an optional n + name."""
    sizes: dict[str, int] = {}
    rest = text.lstrip("_")
    while rest and not rest.startswith("n"):
        token = _TOKEN.match(rest)
        if token is None:
            raise ValueError(
                f"problem: expected one of {', '.join(_KEYS)} and then a number, "
                f"found {rest[:40]!r}"
            )
        key, rest = token[1], rest[token.end() :]
        if key in sizes:
            raise ValueError(f"problem: expected each key once, found {key} twice")
        sizes[key] = options.integer(f"problem: {key}", int(token[2]), 1)
    if "sic" not in sizes:
        raise ValueError(f"problem: expected sic, the width of the state, found {text[:40]!r}")
    return sizes, rest[1:].strip('"')


def parse_problem(text: str, projection: bool = False) -> Problem:
    """Also refuses widths that no cell of ours has."""
    sizes, name = read_sizes(text)
    state = sizes["sic"]
    # A step's output is the next one's state. Only a projection lets the hidden layer differ.
    for key in ("dic", "dlc") if projection else ("dhc", "dic", "dlc"):
        if sizes.get(key, state) != state:
            hint = " (an LSTM may differ, with --projection)" if key == "dhc" else ""
            raise ValueError(
                f"problem: expected {key} to be sic, {state}, found {sizes[key]}{hint}"
            )
    return Problem(
        layers=sizes.get("l", 1),
        steps=sizes.get("t", 1),
        batch=sizes.get("mb", 2),
        input_size=sizes.get("slc", state),
        hidden_size=sizes.get("dhc", state),
        state_size=state,
        name=name,
    )

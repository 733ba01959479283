"""The driver's flags: their names, how their values are spelt, their defaults and their help."""

import argparse
import functools
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.cli.problem import BUILT_IN_PROBLEM
from rnnprims.conf.desc import DIRECTIONS, DTYPES, FPMATHS, MERGES, NARROW_DTYPES
from rnnprims.conf.rnn import PROP_KINDS
from rnnprims.runtime import options, parallelism

# Takes the flag's name and the text of its value. Returns the values to run with, in turn.
_Reader: TypeAlias = Callable[[str, str], tuple[Any, ...]]

CELLS: dict[str, Cell] = {
    "rnn": Rnn(),
    "lstm": Lstm(),
    "gru": Gru(),
    "classic_gru": Gru(linear_before_reset=False),
    "augru": Gru(attention=True),
    "classic_augru": Gru(attention=True, linear_before_reset=False),
}
TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_BENCHDNN_SPELLINGS = {
    "VANILLA_RNN": "rnn",
    "VANILLA_LSTM": "lstm",
    "LBR_GRU": "gru",
    "VANILLA_GRU": "classic_gru",
    "LBR_AUGRU": "augru",
    "VANILLA_AUGRU": "classic_augru",
    "left2right": "l2r",
    "right2left": "r2l",
    "concat": "bi_concat",
    "sum": "bi_sum",
    "FWD_I": "forward_inference",
    "FWD_D": "forward_training",
    "BWD_DW": "backward",
    "LOGISTIC": "sigmoid",
    "UNDEF": "tanh",
}


class Flag(NamedTuple):
    """The first of the `names` is its own. With no `read` it takes no value."""

    names: tuple[str, ...]
    help: str
    read: _Reader | None = None
    metavar: str = ""
    default: Any = None
    is_switch: bool = False  # alone, it means true

    @property
    def key(self) -> str:
        return self.names[0].removeprefix("--")


def _list_of(read: Callable[[str, str], Any]) -> _Reader:
    return lambda name, text: tuple(dict.fromkeys(read(name, part) for part in text.split(",")))


def _word(meanings: Mapping[str, Any], shown: Collection[str], name: str, text: str) -> Any:
    if text.lower() not in meanings:
        raise ValueError(f"{name}: expected one of {', '.join(shown)}; found {text!r}")
    return meanings[text.lower()]


def _number(kind: type, low: int, high: int, name: str, text: str) -> Any:
    try:
        number = kind(text)
    except ValueError:
        number = text  # which the check refuses
    return (options.integer if kind is int else options.real)(name, number, low, high)


def _choice(names: tuple[str, ...], choices: Collection[str], default: str, note: str = "") -> Flag:
    theirs = {word.lower(): ours for word, ours in _BENCHDNN_SPELLINGS.items() if ours in choices}
    read = _list_of(functools.partial(_word, {word: word for word in choices} | theirs, choices))
    return Flag(names, f"{note}{', '.join(choices)} (default: {default})", read, "NAME", default)


_TRUTH = _list_of(functools.partial(_word, TRUTHS, ("true", "false")))


def _switch(name: str, help: str) -> Flag:
    return Flag((f"--{name}", f"--with-{name}"), help, _TRUTH, default=False, is_switch=True)


def _size(key: str, what: str) -> Flag:
    read = _list_of(functools.partial(_number, int, 0, 2**31 - 1))
    return Flag((f"--{key}",), f"{what}, in place of the problem's (0: its own)", read, "N", 0)


def _like(pattern: str, example: str, **ours: str) -> _Reader:
    """For benchdnn's values, of which we lack some. Those are skipped; a typo is refused."""

    def read(name: str, text: str) -> str:
        if not re.fullmatch(pattern, text, re.IGNORECASE):
            raise ValueError(f"{name}: expected a value such as {example}, found {text!r}")
        return ours.get(text.lower() or "empty", text.lower())

    return _list_of(read)


def _idle(name: str, why: str, read: _Reader = _TRUTH, default: Any = False) -> Flag:
    """benchdnn's files have it, and a problem that runs with it says why it changes nothing."""
    return Flag((f"--{name}",), why, read, "VALUE", default)


def _path(name: str, text: str) -> tuple[Path]:
    if not text:
        raise ValueError(f"{name}: expected the name of a file, found none")
    return (Path(text),)


ACTIONS = (
    Flag(("--help", "-h"), "show this help"),
    Flag(("--version",), "show the version"),
    Flag(("--precompile",), "fill the kernel cache, and do nothing else"),
)
TIMING = (
    Flag(
        ("--threads",), "the most to use (default: all cores)",
        _list_of(functools.partial(_number, int, 1, parallelism.MAX_THREADS)), "N",
    ),
    Flag(
        ("--seconds",), "to time each for (default: 0.5)",
        lambda name, text: (_number(float, 0, 3600, name, text),), "S", 0.5,
    ),
)  # fmt: skip
PROBLEM = (
    _choice(("--cell", "--alg"), CELLS, "lstm"),
    _choice(("--activation",), ("tanh", "relu", "sigmoid"), "tanh", "of --cell rnn: "),
    _switch("peephole", "give the LSTM peepholes; also =true or =false"),
    _switch("projection", "project the LSTM's dhc units to sic; also =true or =false"),
    _choice(("--direction",), DIRECTIONS, "l2r"),
    _choice(("--merge",), MERGES, "each_layer"),
    _choice(("--dtype",), (*DTYPES, *NARROW_DTYPES), "float32"),
    _choice(("--prop",), PROP_KINDS, "forward_inference"),
    _size("l", "layers"),
    _size("t", "steps"),
    _size("mb", "batch"),
    Flag(
        ("--fpmath", "--attr-fpmath"), f"{', '.join(FPMATHS)} (default: strict)",
        _like("|(strict|tf32|bf16|fp?16|any)(:true|:false)?", "bf16", empty="strict"), "NAME",
        "strict",
    ),
    Flag(
        ("--tag",), "the layouts of x, the weights and y, as in ntc:any:ntc (default: any)",
        _like(r"|\w+(:\w+)*", "tnc:any:tnc", empty="any"), "TAGS", "any",
    ),
    Flag(
        ("--trivial-strides",), "false pads the rows of x (default: true)", _TRUTH, default=True,
        is_switch=True,
    ),
    Flag(
        ("--flags",), "backward overwrites the weights' gradients (O), or adds to them (empty)",
        _like("|o|none|undef", "O", empty="add", none="add", undef="add", o="overwrite"), "O",
        "overwrite",
    ),
)  # fmt: skip
_SCALING = _like("|none|common|per_oc", "per_oc", empty="none")
IDLE = (
    _idle("skip-nonlinear", "the activations always run, since the reference is in float64"),
    _idle("scaling", "integer weights always have a scale for each column", _SCALING, "none"),
    _idle("scaling-proj", "so do those of a projection", _SCALING, "none"),
    _idle("allow-enum-tags-only", "a tag that we lack is always skipped", default=True),
    _idle("allow-unimpl", "what we lack is always skipped", default=True),
)
SERIES = (
    Flag(("--batch",), "read options and problems from this file", _path, "FILE"),
    Flag(("--reset",), "take back the options for problems given so far"),
)
INPUT = Flag(
    ("--input",), "the model's inputs by name (default: made up), or an array to run one node on",
    _path, "X.npz|X.npy",
)  # fmt: skip
NODE = (
    Flag(("--node",), "that node's name or position", lambda _, text: (text,), "NAME"),
    Flag(("--output",), "save that node's y here", _path, "Y.npy"),
)
_GROUPS = {
    "options": (*ACTIONS, *TIMING),
    "for problems": (*PROBLEM, *SERIES),
    "for benchdnn's files, without effect": IDLE,
    "for an ONNX file": (INPUT, *NODE),
}
BY_NAME = {name: flag for group in _GROUPS.values() for flag in group for name in flag.names}
BY_NAME["--cfg"] = BY_NAME["--dtype"]._replace(
    read=_like("(f64|b?f32|b?f16|u8|s8)+", "f32", f32="float32")
)


def help_text() -> str:
    """argparse only lays this out. It cannot keep the order of options among problems."""
    parser = argparse.ArgumentParser(
        usage="python -m rnnprims [OPTION | PROBLEM]...\n"
        "       python -m rnnprims MODEL.onnx [OPTION]...",
        description="Checks and times problems, or an ONNX model beside ONNX Runtime. A problem "
        f"gives layers, steps, batch and widths in benchdnn's notation, as in {BUILT_IN_PROBLEM}, "
        "the default. An option holds for the problems after it, or for all if it comes last. "
        "A list of values, as in --dtype float32,int8, runs each.",
        add_help=False,
    )
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            form: Any = {"metavar": flag.metavar} if flag.metavar else {"action": "store_true"}
            group.add_argument(*flag.names, help=flag.help, **form)
    return parser.format_help()

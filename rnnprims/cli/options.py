"""The driver's options, and which of them hold for which problem, through any batch files."""

import collections
import contextlib
import io
import os
import re
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rnnprims.conf.desc import DIRECTIONS, DTYPES, FPMATHS, MERGES, NARROW_DTYPES
from rnnprims.conf.rnn import PROP_KINDS
from rnnprims.runtime import options, parallelism

BUILT_IN_PROBLEM = "l2t50mb16sic256"
SUBJECT = "subject"  # the key of a problem or an ONNX file
SOURCES = (SUBJECT, "batch")  # the keys of the arguments that bring subjects
# A file counts each time that it is included.
_LIMITS = {"levels of inclusion": 64, "files in all": 10_000, "bytes in all": 4 << 20}
_LONGEST_WORD = 4096
# A comment, or a word. Between double quotes, a word may have spaces.
_PIECE = re.compile(r'#.*|((?:"[^"]*"|\S)+)')
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}

Word: TypeAlias = tuple[str, str]  # its text and its place: "file:line", or "" on the command line
_Reader: TypeAlias = Callable[[str, str], Any]  # takes the flag's name and the text of one value


class Flag(NamedTuple):
    help: str
    read: _Reader | None = None  # None if it takes no value
    default: Any = None
    alias: str = ""
    takes_list: bool = True


class Argument(NamedTuple):
    key: str  # a flag's, or SUBJECT
    text: str  # the flag's name as it was typed, or the subject
    values: tuple[Any, ...]  # to run with in turn
    place: str


Held: TypeAlias = dict[str, Argument]  # the options in force, by their keys


def _like(pattern: str, expected: str, /, **meanings: Any) -> _Reader:
    """Reads the words of `pattern` and of `meanings`, in either case. No word is `empty`."""

    def read(name: str, text: str) -> Any:
        if (word := text.lower() or "empty") not in meanings and not re.fullmatch(pattern, word):
            raise ValueError(f"{name}: expected {expected}; found {text!r}")
        return meanings.get(word, word)

    return read


def _choice(choices: Sequence[str], alias: str = "", /, **benchdnns: str) -> Flag:
    listed = ", ".join(choices)
    read = _like("|".join(choices), f"one of {listed}", **benchdnns)
    return Flag(f"{listed} (default: {choices[0]})", read, choices[0], alias)


def _number(kind: type, low: int, high: int) -> _Reader:
    def read(name: str, text: Any) -> Any:
        with contextlib.suppress(ValueError):  # the check refuses text
            text = kind(text)
        return (options.integer if kind is int else options.real)(name, text, low, high)

    return read


def _text(name: str, text: str) -> str:
    return text


def _path(name: str, text: str) -> Path:
    if not text:
        raise ValueError(f"{name}: expected the name of a file, found none")
    return Path(text)


_truth, _size = _like("", "one of true, false", **_TRUTHS), _number(int, 0, 2**31 - 1)
# These also read benchdnn's values that we lack, so that only a typo is refused.
_cfg = _like("(f64|b?f32|b?f16|u8|s8)+", "a value such as f32", f32="float32")
_fpmath = _like(
    "(strict|tf32|bf16|fp?16|any)(:true|:false)?", "a mode such as bf16", empty="strict"
)
_tag = _like(r"\w+(:\w+)*", "a value such as tnc:any:tnc", empty="any")
_scaling = _like("none|common|per_oc", "common or per_oc", empty="none")

ACTIONS = {
    "help": Flag("show this help", alias="-h"),
    "version": Flag("show the version"),
    "precompile": Flag("fill the kernel cache, and do nothing else"),
}
TIMING = {
    "threads": Flag("the most to use (default: all)", _number(int, 1, parallelism.MAX_THREADS)),
    "seconds": Flag("to time each for (default: 0.5)", _number(float, 0, 3600), 0.5, "", False),
}
PROBLEM = {
    "cell": _choice(
        ("lstm", "rnn", "gru", "classic_gru", "augru", "classic_augru"), "--alg",
        vanilla_lstm="lstm", vanilla_rnn="rnn", lbr_gru="gru", vanilla_gru="classic_gru",
        lbr_augru="augru", vanilla_augru="classic_augru",
    ),
    "activation": _choice(("tanh", "relu", "sigmoid"), undef="tanh", logistic="sigmoid"),
    "peephole": Flag("give the LSTM peepholes; also =false", _truth, False, "--with-peephole"),
    "projection": Flag("project the LSTM's dhc units to sic", _truth, False, "--with-projection"),
    "direction": _choice(
        DIRECTIONS, left2right="l2r", right2left="r2l", concat="bi_concat", sum="bi_sum"
    ),
    "merge": _choice(MERGES),
    "dtype": _choice((*DTYPES, *NARROW_DTYPES), "--cfg"),
    "prop": _choice(PROP_KINDS, fwd_i=PROP_KINDS[0], fwd_d=PROP_KINDS[1], bwd_dw=PROP_KINDS[2]),
    "l": Flag("layers, in place of the problem's (0: its own)", _size, 0),
    "t": Flag("steps, likewise", _size, 0),
    "mb": Flag("batch, likewise", _size, 0),
    "fpmath": Flag(f"{', '.join(FPMATHS)} (default: strict)", _fpmath, "strict", "--attr-fpmath"),
    "tag": Flag("the layouts of x, the weights and y, as in ntc:any:ntc", _tag, "any"),
    "trivial-strides": Flag("=false pads the rows of x", _truth, True),
    "flags": Flag(
        "backward overwrites the weights' gradients (O, the default), or adds to them (empty)",
        _like("", "O or nothing", o="overwrite", empty="add", none="add", undef="add"), "overwrite",
    ),
}  # fmt: skip
IDLE = {  # benchdnn's files have these. The help says why they change nothing here
    "skip-nonlinear": Flag("the activations run, since the reference has 64 bits", _truth, False),
    "scaling": Flag("integer weights always have a scale for each column", _scaling, "none"),
    "scaling-proj": Flag("an integer projection has a scale for each column", _scaling, "none"),
    "allow-enum-tags-only": Flag("a tag that we lack is always skipped", _truth, True),
    "allow-unimpl": Flag("what we lack is always skipped", _truth, True),
}
SERIES = {
    "batch": Flag("read options and problems from this file", _path, takes_list=False),
    "reset": Flag("take back the options for problems given so far"),
}
ONNX = {
    "input": Flag(
        "X.npz, the model's inputs, or X.npy, to run one node on", _path, None, "", False
    ),
    "node": Flag("that node's name or position", _text, takes_list=False),
    "output": Flag("save that node's y in this .npy file", _path, takes_list=False),
}
EXPORT = {
    "export": Flag("write NAME.h and NAME.o into this folder", _path, takes_list=False),
    "name": Flag("NAME (default: the file's)", _text, takes_list=False),
    "isa": Flag("the instruction set, such as avx2 or neon", _text, takes_list=False),
    "target": Flag("the machine, such as aarch64-linux", _text, takes_list=False),
}
FOR_PROBLEMS = PROBLEM | IDLE | TIMING | SERIES
FLAGS = ACTIONS | FOR_PROBLEMS | ONNX | EXPORT
KEYS = {name: key for key, flag in FLAGS.items() for name in (f"--{key}", flag.alias) if name}
_USAGE = f"""\
usage: python -m rnnprims [OPTION | PROBLEM]...
       python -m rnnprims MODEL.onnx [OPTION]...
       python -m rnnprims MODEL.onnx|SAVED.npz --export FOLDER [OPTION]...

Checks and times problems, or an ONNX model beside ONNX Runtime. A problem gives
layers, steps, batch and widths in benchdnn's notation, as in {BUILT_IN_PROBLEM},
the default. An option holds for the problems after it, or for all if it comes
last. A list of values, as in --dtype float32,int8, runs each."""


def show_help() -> None:
    print(_USAGE)
    groups = {"options": ACTIONS | TIMING, "for problems": PROBLEM | SERIES}
    groups |= {"for an ONNX file": ONNX, "for a C program": EXPORT, "without effect": IDLE}
    for title, flags in groups.items():
        print(f"\n{title}:")
        for key, flag in flags.items():
            names = f"  --{key}, {flag.alias}".rstrip(", ").ljust(35)
            print(textwrap.fill(flag.help, 80, initial_indent=names, subsequent_indent=" " * 35))


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Starts the message of an error in the user's input with its place, if there is one."""
    try:
        yield
    except (MemoryError, TypeError, ValueError) as error:
        if not place:
            raise
        raise ValueError(f"{place}: {error}") from error


def read_arguments(words: Iterable[Word]) -> list[Argument]:
    """An option is `--name=value` or `--name value`. All words after `--` are subjects."""
    rest, arguments, takes_options = collections.deque(words), [], True
    while rest:
        text, place = rest.popleft()
        if not (takes_options and text.startswith("-")):
            arguments.append(Argument(SUBJECT, text, (), place))
        elif takes_options := text != "--":
            with at(place):
                arguments.append(_option(text, place, rest))
    return arguments


def _option(text: str, place: str, rest: collections.deque[Word]) -> Argument:
    """Takes its value from `rest`, if that is where it is. A switch alone means true."""
    name, has_value, value = text.partition("=")
    if name not in KEYS:
        raise ValueError(f"{name}: expected no such option (see --help)")
    flag, following = FLAGS[KEYS[name]], rest[0][0] if rest else "--"
    if (read := _cfg if name == "--cfg" else flag.read) is None:
        if has_value:
            raise ValueError(f"{name}: expected no value, found {value!r}")
        return Argument(KEYS[name], name, (), place)
    if not has_value:
        if read is _truth and following.split(",")[0].lower() not in _TRUTHS:
            value = "true"
        elif following.startswith("--"):
            raise ValueError(f"{name}: expected a value, found none")
        else:
            value = rest.popleft()[0]
    values = (read(name, part) for part in (value.split(",") if flag.takes_list else [value]))
    return Argument(KEYS[name], name, tuple(dict.fromkeys(values)), place)


def refuse_others(arguments: Iterable[Argument], keys: Collection[str], use: str) -> None:
    """An option that is not among those of this use would have no effect."""
    for key, name, _, place in arguments:
        if key != SUBJECT and key not in keys:
            with at(place):
                raise ValueError(f"{name}: expected no such option {use}")


def with_options(command_line: Sequence[Argument]) -> list[tuple[Argument, Held]]:
    """Each subject with its options. As in benchdnn, an option holds until it is set again or
    reset, also into a batch file and out of it. An option that reaches no subject warns."""
    subjects, given = [], []
    held: Held = {}
    typed: Held = {}  # on the command line: what a file's --reset goes back to
    used: dict[int, Argument] = {}
    for argument in _spliced(_last_options_first(command_line), Path(), (), collections.Counter()):
        if argument.key == SUBJECT:
            subjects.append((argument, held))
            used |= {id(option): option for option in held.values()}
        elif argument.key == "reset":
            typed = typed if argument.place else {}
            held = typed | {key: option for key, option in held.items() if key in TIMING}
        else:
            given.append(argument)
            held = held | {argument.key: argument}
            typed = typed if argument.place else typed | {argument.key: argument}
    if not subjects:
        files = ", ".join(str(each.values[0]) for each in command_line if each.key == "batch")
        raise ValueError(f"{files}: expected a problem, found none")
    reached = set(used.values())
    for _, name, values, place in dict.fromkeys(each for each in given if each not in reached):
        option = f"{place}: " * bool(place) + f"{name}={','.join(map(str, values))}"
        warnings.warn(f"{option} is replaced or unused", stacklevel=1)
    return subjects


def _last_options_first(arguments: Sequence[Argument]) -> list[Argument]:
    """Moves the options after the last subject to the front, so that they hold for all. They are
    refused where they might be meant for the last alone or, as benchdnn would take them in a file,
    for the next line."""
    found = [index for index, argument in enumerate(arguments) if argument.key in SOURCES]
    start, end = (found[0], found[-1] + 1) if found else (len(arguments), len(arguments))
    between = {argument.key for argument in arguments[start:end]}.difference(SOURCES)
    for key, name, _, place in arguments[end:]:
        if place:
            raise ValueError(
                f"{place}: {name}: expected it before the problem, or on a line of its own"
            )
        if key in between or (between and key not in TIMING):
            raise ValueError(
                f"{name}: expected it before the problems that it is for, since other options "
                "stand between problems"
            )
    return [*arguments[:start], *arguments[end:], *arguments[start:end]]


def _spliced(
    arguments: Sequence[Argument], folder: Path, open_files: tuple[object, ...],
    read: collections.Counter[str],
) -> Iterator[Argument]:  # fmt: skip
    """With the contents of each batch file in its place. Their names are relative to `folder`."""
    for argument in arguments:
        if argument.key != "batch":
            yield argument
            continue
        path = folder / argument.values[0]
        with at(f"{argument.place}: " * bool(argument.place) + "--batch"):
            try:
                with path.open("rb") as file:
                    data, status = file.read(_LIMITS["bytes in all"] + 1), os.fstat(file.fileno())
            except OSError as error:
                raise ValueError(f"cannot read {path}: {error.strerror}") from error
            if (identity := (status.st_dev, status.st_ino)) in open_files:
                raise ValueError(f"{path} includes itself")
            read.update({"files in all": 1, "bytes in all": len(data)})
            read["levels of inclusion"] = len(open_files) + 1
            for what, most in _LIMITS.items():
                if read[what] > most:
                    raise ValueError(f"expected at most {most:,} {what}, found more at {path}")
        for line in map(read_arguments, read_lines(path, data)):
            refuse_others(line, FOR_PROBLEMS, "in a batch file")
            yield from _spliced(
                _last_options_first(line), path.parent, (*open_files, identity), read
            )


def read_lines(path: Path, data: bytes) -> list[list[Word]]:
    """A backslash at the end continues a line. If it touches a word, it also continues the word."""
    try:
        texts = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().split("\n")
    except UnicodeDecodeError as error:
        number, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise ValueError(
            f"{path}:{number}: expected UTF-8 text, found the byte {byte:#04x}; save it as UTF-8"
        ) from error
    lines: list[list[Word]] = []
    last = ""  # the last piece of the line before
    for number, text in enumerate(texts, 1):
        place, pieces = f"{path}:{number}", [piece for piece in _PIECE.findall(text) if piece]
        if pieces and not last.endswith("\\"):
            lines.append([])
        for index, piece in enumerate(pieces):
            if piece.count('"') % 2:
                raise ValueError(f"{place}: expected a closing quote, found {text.strip()[:60]!r}")
            joins = not index and last.endswith("\\") and last != "\\"
            word, origin = lines[-1].pop() if joins else ("", place)
            last, is_last = piece, index == len(pieces) - 1
            word += (piece.removesuffix("\\") if is_last else piece).replace('"', "")
            if len(word) > _LONGEST_WORD:
                raise ValueError(f"{place}: expected words of at most {_LONGEST_WORD} characters")
            if word or piece.endswith('"\\'):
                lines[-1].append((word, origin))
    return lines

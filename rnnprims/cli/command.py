"""The driver's arguments, and how it reports a failure."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from rnnprims import __version__
from rnnprims.cells import Cell, Gru, Lstm, Rnn
from rnnprims.cli.precompile import precompile
from rnnprims.cli.problem import parse_problem
from rnnprims.cli.trial import FORWARD_LIMITS, run_trial
from rnnprims.conf.desc import DIRECTIONS, MERGES, RnnDesc
from rnnprims.conf.rnn import PROP_KINDS
from rnnprims.runtime import cache, options, parallelism

_BUILT_IN_PROBLEM = "l2t50mb16sic256"
_CELLS: dict[str, Cell] = {
    "rnn": Rnn(),
    "lstm": Lstm(),
    "gru": Gru(),
    "classic_gru": Gru(linear_before_reset=False),
    "augru": Gru(attention=True),
    "classic_augru": Gru(attention=True, linear_before_reset=False),
}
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
}

# The options of each use, with their defaults.
_TIMING = {"threads": None, "seconds": 0.5}
_MODEL = _TIMING | {"input": None}
_NODE = _MODEL | {"node": None, "output": None}
_PROBLEM = _TIMING | {
    "cell": "lstm",
    "peephole": False,
    "projection": False,
    "direction": "l2r",
    "merge": "each_layer",
    "dtype": "float32",
    "prop": "forward_inference",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")


def _parser() -> _Parser:
    parser = _Parser(
        prog="python -m rnnprims",
        description="Checks and times a problem, or an ONNX model beside ONNX Runtime.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add: Callable[..., object] = parser.add_argument
    add(
        "subject", nargs="?", metavar="PROBLEM | MODEL.onnx",
        help=f"layers, steps, batch and widths in benchdnn's notation (or {_BUILT_IN_PROBLEM})",
    )  # fmt: skip
    add("--version", action="version", version=f"rnnprims {__version__}")
    add("--precompile", action="store_true", help="fill the kernel cache, and do nothing else")
    add("--threads", type=int, metavar="N", help="the most to use (default: all cores)")
    add("--seconds", type=float, metavar="S", help=f"to time for (default: {_TIMING['seconds']})")

    add = parser.add_argument_group("for a problem").add_argument
    for flags, choices in (
        (["--cell", "--alg"], _CELLS),
        (["--direction"], DIRECTIONS),
        (["--merge"], MERGES),
        (["--dtype"], FORWARD_LIMITS),
        (["--prop"], PROP_KINDS),
    ):
        default = _PROBLEM[flags[0].removeprefix("--")]
        add(*flags, type=_our_spelling, choices=list(choices), help=f"(default: {default})")
    add("--peephole", action="store_true", help="give the LSTM peepholes")
    add("--projection", action="store_true", help="project the LSTM's dhc units to sic")

    add = parser.add_argument_group("for an ONNX file").add_argument
    add(
        "--input", type=Path, metavar="X.npz | X.npy",
        help="the model's inputs by name (default: made up), or an array to run one node on",
    )  # fmt: skip
    add("--node", metavar="NAME", help="that node's name or position, if there are several")
    add("--output", type=Path, metavar="Y.npy", help="save that node's y here")
    return parser


def _our_spelling(word: str) -> str:
    return _BENCHDNN_SPELLINGS.get(word, word)


def _settle(given: Mapping[str, Any], defaults: Mapping[str, Any], use: str) -> argparse.Namespace:
    """The options of one use. Any other is refused, since it would have no effect."""
    if surplus := [name for name in given if name not in defaults]:
        raise ValueError(f"--{surplus[0]}: expected no such option {use}")
    chosen = argparse.Namespace(**{**defaults, **given})
    if "seconds" in given:
        options.real("--seconds", chosen.seconds, 0, 3600)
    if "threads" in given:
        threads = options.integer("--threads", chosen.threads, 1, parallelism.MAX_THREADS)
        parallelism.set_num_threads(threads)
    return chosen


def _run_problem(text: str, given: Mapping[str, Any]) -> None:
    chosen = _settle(given, _PROBLEM, "with a problem; it is for an ONNX file")
    problem, cell = parse_problem(text, chosen.projection), _CELLS[chosen.cell]
    if chosen.peephole or chosen.projection:
        if chosen.cell != "lstm":
            flag = "--peephole" if chosen.peephole else "--projection"
            raise ValueError(f"{flag}: expected --cell lstm, found {chosen.cell}")
        cell = Lstm(peephole=chosen.peephole, proj_size=chosen.projection * problem.state_size)
    desc = RnnDesc(
        cell, problem.input_size, problem.hidden_size, problem.layers, steps=problem.steps,
        batch=problem.batch, direction=chosen.direction, merge=chosen.merge, dtype=chosen.dtype,
    )  # fmt: skip
    if problem.name:
        print(f"name     {problem.name}")
    with _announcing_compilation():
        run_trial(desc, chosen.prop, chosen.seconds)


def _run_onnx(model: Path, given: Mapping[str, Any]) -> None:
    try:
        from rnnprims.cli import onnx_file
    except ImportError as error:
        raise ImportError(f"{model}: needs the onnx extra of rnnprims ({error})") from error

    if "input" not in given or given["input"].suffix.lower() == ".npz":
        chosen = _settle(given, _MODEL, "with a whole ONNX model")
        with _announcing_compilation():
            onnx_file.survey(model, chosen.input, chosen.seconds)
        return
    chosen = _settle(given, _NODE, "with an ONNX file; it is for a problem")
    with _announcing_compilation():
        onnx_file.run_node(model, chosen.node, chosen.input, chosen.output, chosen.seconds)


@contextlib.contextmanager
def _announcing_compilation() -> Iterator[None]:
    def announce(_kernel: str) -> None:
        if cache.compilations() == before + 1:
            _say("compiling kernels; later runs will load them from the cache")

    before = cache.compilations()
    cache.listeners.append(announce)
    try:
        yield
    finally:
        cache.listeners.remove(announce)


def _say(message: object) -> None:
    """One line on the standard error, however many the message has."""
    line = "; ".join(part.strip() for part in str(message).splitlines())
    print(f"rnnprims: {line}", file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a wrong result, and 2 if there is no result."""
    try:
        given = vars(_parser().parse_args(arguments))
        precompiles, has_subject = given.pop("precompile", False), "subject" in given
        subject = given.pop("subject", _BUILT_IN_PROBLEM)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            if precompiles:
                if has_subject:
                    raise ValueError(f"--precompile: expected no problem or file, found {subject}")
                _settle(given, {}, "with --precompile")
                precompile()
            elif subject.lower().endswith(".onnx") or os.path.isfile(subject):
                _run_onnx(Path(subject), given)
            else:
                _run_problem(subject, given)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left. Without this, Python's own flush at exit would complain as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ArithmeticError, ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        _say(f"error: {str(error) or type(error).__name__}")
        return 1 if type(error) is ArithmeticError else 2
    return 0

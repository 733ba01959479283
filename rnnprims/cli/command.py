"""Chooses what the driver does with its arguments, and reports a failure."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from rnnprims import __version__
from rnnprims.cli import flags
from rnnprims.cli.arguments import SUBJECT, Argument, Word, read_arguments, refuse_others
from rnnprims.cli.cases import plan_cases
from rnnprims.cli.precompile import precompile
from rnnprims.cli.problem import BUILT_IN_PROBLEM
from rnnprims.cli.scope import SOURCES, with_options
from rnnprims.cli.series import run_alone, run_series
from rnnprims.runtime import cache, extras, parallelism


def _run(arguments: list[Argument]) -> None:
    keys = {argument.key for argument in arguments}
    subjects = [argument.text for argument in arguments if argument.key == SUBJECT]
    models = [text for text in subjects if text.lower().endswith(".onnx") or os.path.isfile(text)]
    if "help" in keys:
        print(flags.help_text(), end="")
    elif "version" in keys:
        print(f"rnnprims {__version__}")
    elif "precompile" in keys:
        if subjects:
            raise ValueError(f"--precompile: expected no problem or file, found {subjects[0]}")
        refuse_others(arguments, flags.ACTIONS, "with --precompile")
        precompile()
    elif models:
        if len(subjects) > 1:
            raise ValueError(f"{models[0]}: expected an ONNX file alone, found {subjects}")
        _run_onnx(Path(models[0]), arguments)
    else:
        _run_problems(arguments)


def _run_problems(arguments: list[Argument]) -> None:
    allowed = (*flags.TIMING, *flags.PROBLEM, *flags.IDLE, *flags.SERIES)
    refuse_others(arguments, allowed, "with a problem; it is for an ONNX file")
    keys = {argument.key for argument in arguments}
    if keys.isdisjoint(SOURCES):
        arguments = [*arguments, Argument(SUBJECT, BUILT_IN_PROBLEM)]
    cases = plan_cases(arguments)
    with _announcing_compilation():
        if len(cases) > 1 or "batch" in keys:
            run_series(cases)
        else:
            run_alone(cases[0])


def _run_onnx(model: Path, arguments: list[Argument]) -> None:
    try:
        from rnnprims.cli import onnx_file
    except ImportError as error:
        raise ImportError(extras.missing(str(model), "onnx", error)) from error

    for_model = (*flags.TIMING, flags.INPUT)
    for_node = (*for_model, *flags.NODE)
    refuse_others(arguments, for_node, "with an ONNX file; it is for a problem")
    ((_, held),) = with_options(arguments)
    chosen = {flag.key: flag.default for flag in for_node}
    for key, name, values, _ in held.values():
        if len(values) > 1:
            raise ValueError(f"{name}: expected one value with an ONNX file, found {len(values)}")
        (chosen[key],) = values
    if chosen["threads"]:
        parallelism.set_num_threads(chosen["threads"])
    source, seconds = chosen["input"], chosen["seconds"]
    with _announcing_compilation():
        if source is None or source.suffix.lower() == ".npz":
            refuse_others(arguments, for_model, "with a whole ONNX model")
            onnx_file.survey(model, source, seconds)
        else:
            if chosen["output"]:
                given = [argument.values[0] for argument in arguments if argument.key == "input"]
                onnx_file.check_target(chosen["output"], model, given)
            onnx_file.run_node(model, chosen["node"], source, chosen["output"], seconds)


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
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            _run(read_arguments(map(Word, sys.argv[1:] if arguments is None else arguments)))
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

"""Decides which options hold for which subject, through `--batch` and `--reset`."""

import collections
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from rnnprims.cli import flags
from rnnprims.cli.arguments import SUBJECT, Argument, at, read_arguments, refuse_others
from rnnprims.cli.batch_file import read_lines

Held: TypeAlias = dict[str, Argument]  # the options in force, by their keys

SOURCES = (SUBJECT, "batch")  # the keys of the arguments that bring subjects
_TIMING = {flag.key for flag in flags.TIMING}
# A file counts each time that it is included.
_LIMITS = {"levels of inclusion": 64, "files in all": 10_000, "bytes in all": 4 << 20}


def with_options(command_line: Sequence[Argument]) -> list[tuple[Argument, Held]]:
    """Each subject with its options. As in benchdnn, an option holds until it is set again or
    reset, also into a batch file and out of it. An option that reaches no subject warns."""
    subjects: list[tuple[Argument, Held]] = []
    given: list[Argument] = []
    held: Held = {}
    typed: Held = {}  # on the command line: what a file's --reset goes back to
    for argument in _spliced(_last_options_first(command_line), Path(), (), collections.Counter()):
        if argument.key == SUBJECT:
            subjects.append((argument, held))
        elif argument.key == "reset":
            typed = typed if argument.place else {}
            held = typed | {key: option for key, option in held.items() if key in _TIMING}
        else:
            given.append(argument)
            held = held | {argument.key: argument}
            typed = typed if argument.place else typed | {argument.key: argument}
    if not subjects:
        files = ", ".join(str(each.values[0]) for each in command_line if each.key == "batch")
        raise ValueError(f"{files}: expected a problem, found none")
    in_force = {id(options): options for _, options in subjects}.values()
    used = {id(option) for options in in_force for option in options.values()}
    reached = {option for option in given if id(option) in used}
    for option in dict.fromkeys(option for option in given if option not in reached):
        where = f"{option.place}: " if option.place else ""
        values = ",".join(map(str, option.values))
        warnings.warn(f"{where}{option.text}={values} is replaced or unused", stacklevel=1)
    return subjects


def _span(arguments: Sequence[Argument]) -> tuple[int, int]:
    """From the first subject or batch file to just after the last; empty at the end if none."""
    found = [index for index, argument in enumerate(arguments) if argument.key in SOURCES]
    return (found[0], found[-1] + 1) if found else (len(arguments), len(arguments))


def _last_options_first(arguments: Sequence[Argument]) -> list[Argument]:
    """Moves the options after the last subject to the front, so that they hold for all. If other
    options stand between subjects, these might be meant for the last alone, and are refused."""
    start, end = _span(arguments)
    between = {argument.key for argument in arguments[start:end]}.difference(SOURCES)
    for last in arguments[end:]:
        if last.key in between or (between and last.key not in _TIMING):
            raise ValueError(
                f"{last.text}: expected it before the problems that it is for, since other "
                "options stand between problems"
            )
    return [*arguments[:start], *arguments[end:], *arguments[start:end]]


def _spliced(
    arguments: Sequence[Argument],
    folder: Path,
    open_files: tuple[object, ...],
    read: collections.Counter[str],
) -> Iterator[Argument]:
    """With the contents of each batch file in its place. Their names are relative to `folder`."""
    for argument in arguments:
        if argument.key != "batch":
            yield argument
            continue
        path = folder / argument.values[0]
        with at(argument.place):
            try:
                with path.open("rb") as file:
                    data = file.read(_LIMITS["bytes in all"] + 1)
                    identity = (status := os.fstat(file.fileno())).st_dev, status.st_ino
            except OSError as error:
                raise ValueError(f"--batch: cannot read {path}: {error.strerror}") from error
            if identity in open_files:
                raise ValueError(f"--batch: {path} includes itself")
            read.update({"files in all": 1, "bytes in all": len(data)})
            read["levels of inclusion"] = len(open_files) + 1
            for what, most in _LIMITS.items():
                if read[what] > most:
                    raise ValueError(
                        f"--batch: expected at most {most:,} {what}, found more at {path}"
                    )
        for line in map(read_arguments, read_lines(path, data)):
            _check_line(line)
            yield from _spliced(line, path.parent, (*open_files, identity), read)


def _check_line(line: Sequence[Argument]) -> None:
    refuse_others(
        line, (*flags.TIMING, *flags.PROBLEM, *flags.IDLE, *flags.SERIES), "in a batch file"
    )
    # A command line would give such an option to this line's problems, and benchdnn to the next.
    for last in line[_span(line)[1] :]:
        raise ValueError(
            f"{last.place}: {last.text}: expected it before the problem, or on a line of its own"
        )

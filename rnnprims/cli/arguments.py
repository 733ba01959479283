"""Words, from the command line or a batch file, read as options and subjects in their order."""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from rnnprims.cli.flags import BY_NAME, TRUTHS, Flag

SUBJECT = "subject"  # the key of a problem or an ONNX file


class Word(NamedTuple):
    text: str
    place: str = ""  # "file:line", or nothing on the command line


class Argument(NamedTuple):
    key: str  # a flag's, or SUBJECT
    text: str  # the flag's name as it was typed, or the subject
    values: tuple[Any, ...] = ()
    place: str = ""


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
    rest = collections.deque(words)
    arguments: list[Argument] = []
    while rest:
        text, place = rest.popleft()
        if text == "--":
            return arguments + [Argument(SUBJECT, word.text, place=word.place) for word in rest]
        with at(place):
            argument = _option(text, rest) if text.startswith("-") else Argument(SUBJECT, text)
        arguments.append(argument._replace(place=place))
    return arguments


def _option(text: str, rest: collections.deque[Word]) -> Argument:
    """Takes its value from `rest`, if that is where it is."""
    name, has_value, value = text.partition("=")
    if (flag := BY_NAME.get(name)) is None:
        raise ValueError(f"{name}: expected no such option (see --help)")
    if flag.read is None:
        if has_value:
            raise ValueError(f"{name}: expected no value, found {value!r}")
        return Argument(flag.key, name)
    if not has_value:
        following = rest[0].text if rest else "--"
        if flag.is_switch:
            value = rest.popleft().text if following.split(",")[0].lower() in TRUTHS else "true"
        elif following.startswith("--"):
            raise ValueError(f"{name}: expected a value, found none")
        else:
            value = rest.popleft().text
    return Argument(flag.key, name, flag.read(name, value))


def refuse_others(arguments: Iterable[Argument], flags: Collection[Flag], use: str) -> None:
    """An option that is not among the `flags` of this use would have no effect."""
    keys = {SUBJECT, *(flag.key for flag in flags)}
    for argument in arguments:
        if argument.key not in keys:
            with at(argument.place):
                raise ValueError(f"{argument.text}: expected no such option {use}")

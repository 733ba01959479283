"""Splits a batch file into lines of words, with benchdnn's comments and continuations."""

import io
import re
from pathlib import Path

from rnnprims.cli.arguments import Word

# A comment, or a word. Between double quotes, a word may have spaces.
_PIECE = re.compile(r'#.*|((?:"[^"]*"|\S)+)')
_LONGEST_WORD = 4096


def read_lines(path: Path, data: bytes) -> list[list[Word]]:
    """A backslash at the end continues a line. If it touches a word, it also continues the word."""
    lines: list[list[Word]] = []
    continues_line = continues_word = False
    for number, text in enumerate(_decoded(path, data).split("\n"), 1):
        place, pieces = f"{path}:{number}", [piece for piece in _PIECE.findall(text) if piece]
        if not pieces:
            continue
        if any(piece.count('"') % 2 for piece in pieces):
            raise ValueError(f"{place}: expected a closing quote, found {text.strip()[:60]!r}")
        if not continues_line:
            lines.append([])
        words = [Word(piece.replace('"', ""), place) for piece in pieces]
        if continues_word:
            start = lines[-1].pop()
            words[0] = start._replace(text=start.text + words[0].text)
        if (length := max(len(word.text) for word in words)) > _LONGEST_WORD:
            raise ValueError(
                f"{place}: expected words of at most {_LONGEST_WORD} characters, found {length}"
            )
        continues_line = pieces[-1].endswith("\\")
        continues_word = continues_line and pieces[-1] != "\\"
        if continues_line:
            words[-1] = words[-1]._replace(text=words[-1].text[:-1])
        lines[-1] += [word for word in words if word.text or continues_word]
    return lines


def _decoded(path: Path, data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise ValueError(
            f"{path}:{line}: expected UTF-8 text, found the byte {byte:#04x}; save it as UTF-8"
        ) from error

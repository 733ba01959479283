"""Why a step cannot be fused, and at which of the user's lines."""

import linecache
import os
import sys
from collections.abc import Sequence
from types import FrameType

import torch

from rnnprims.cells import TraceError

Line = tuple[str, int]

AFTERWARDS = "Return what you need as part of y, and go on from there after scan"
BRANCH = (
    "takes the values of a tensor into Python, as a branch on data does",
    "Use torch.where in place of a branch, and put in xs what the time would index",
)
LISTED = "takes the values of tensors in a list into Python", "Use torch.stack"
MIXING = "mixes the rows of the batch", "Keep each row to itself, or use a Python loop"
HIDDEN = "Put that state in the carry, draw with PyTorch, and return results as part of y"
COMPLEX = (
    "has a complex value in the recurrence",
    "Carry the real and imaginary parts, and compute the carry from those in real arithmetic",
)
OUT_OF_RANGE = "uses an index that is out of range", "Check the indices"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Refusal(BaseException):
    """A `TraceError` on its way out. PyTorch's operators would swallow that, as any TypeError."""

    def __init__(
        self, what: str, advice: str, lines: Sequence[Line] = (), kind: type[Exception] = TraceError
    ) -> None:
        """`kind` is another error if the loop would raise that."""
        self.what, self.advice, self.lines, self.kind = what, advice, lines, kind

    def error(self) -> Exception:
        quoted = (
            f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'
            for file, number in self.lines
        )
        return self.kind(f"step: it {self.what}. {self.advice}.{''.join(quoted)}")


def is_users(file: str) -> bool:
    return not file.startswith((_OURS, _TORCH))


def users_lines(frame: FrameType | None = None) -> list[Line]:
    """Those that are running, from the step's own to the innermost."""
    lines, frame = list[Line](), frame or sys._getframe()
    while frame and frame.f_code.co_name not in ("call_step", "record_backwards"):
        if is_users(file := frame.f_code.co_filename):
            lines.insert(0, (file, frame.f_lineno))
        frame = frame.f_back
    return lines if frame else []


def lost_phase(name: str, dtype: object, lines: Sequence[Line] = ()) -> Refusal:
    what = f"takes the {name} of a number so large that {dtype} has lost its phase"
    return Refusal(what, "Keep the carry within a few periods", lines)

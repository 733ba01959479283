"""What the command line asks of a measurement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from perf.shapes import Shape
from perf.timing import Schedule


@dataclass(frozen=True)
class Options:
    shapes: Sequence[Shape]
    threads: Sequence[int]
    schedule: Schedule
    against: Path | None = None  # another checkout


def progress(shapes: Sequence[Shape], label: str) -> Iterator[Shape]:
    with tqdm(shapes, desc=label, unit="shape", leave=False) as bar:
        for shape in bar:
            bar.set_postfix_str(shape.name)
            yield shape

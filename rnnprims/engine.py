"""All that anything above asks of an engine."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.conf.ports import Convention
from rnnprims.conf.rnn import RnnConf
from rnnprims.runtime.backend import Array


class Entry(Protocol):
    """An executable, as a function of Python's. It takes the fields of `Arguments` in their order,
    raises before any kernel runs if one is wrong, and returns the `results_of` its conf. Any
    number of threads may call it at once."""

    def __call__(self, *arguments: object) -> tuple[Any, ...]: ...


class MatrixEntry(Protocol):
    """A `MatrixPass`, for every size but 0. Its caller checks and allocates all the arrays."""

    def parts(self, sizes: MatrixSizes) -> Sequence[int]:
        """Of shared gradients, along each of `TILED`."""

    def __call__(
        self, sizes: MatrixSizes, arrays: Sequence[Array], scalars: Sequence[float], reverse: bool,
        threads: int,
    ) -> None: ...  # fmt: skip


class Executable(Protocol):
    """One pass of a problem, for every T and N. Making one compiles all that it needs. A host
    gives it the arrays and the threads of each call."""

    conf: RnnConf
    convention: Convention
    checks: Checks

    def __init__(self, conf: RnnConf, convention: Convention) -> None: ...

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        """The conf for this machine. Compiles nothing."""

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        """Lines on the kernels that it would choose. Compiles nothing."""

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        """Raises a MemoryError if the engine's memory cannot hold this much."""

    @staticmethod
    def upload(packed: np.ndarray) -> Array:
        """Weights that were packed on the host, in the engine's memory."""

"""All that anything above asks of an engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.conf.ports import Convention
from rnnprims.conf.rnn import RnnConf
from rnnprims.runtime.backend import Array, ArrayBackend


class Entry(Protocol):
    """An executable, as a function of Python's. It takes the fields of `Arguments` in their order,
    raises before any kernel runs if one is wrong, and returns the `results_of` its conf. Any
    number of threads may call it at once."""

    def __call__(self, *arguments: object) -> tuple[Any, ...]: ...


class MatrixEntry(Protocol):
    """A `MatrixPass`, for every size but 0. Its caller checks and allocates all the arrays."""

    def parts(self, sizes: MatrixSizes) -> Mapping[str, int]:
        """Of shared gradients, by each letter of `TILED`."""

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


class Engine(NamedTuple):
    """With its host for Python's arrays. Only `executable` and the two that bind compile."""

    configure: Callable[[RnnDesc, str], RnnConf]  # for this machine, and for that `prop_kind`
    describe: Callable[[Any], list[str]]  # lines on the kernels that a conf would run
    require: Callable[[str, int], None]  # raises a MemoryError unless so many bytes can fit
    upload: Callable[[np.ndarray], Array]  # weights that were packed on the host
    executable: Callable[[Any, Convention], Executable]  # of a conf or, on the CPU, a `ChainConf`
    bind: Callable[..., Entry]  # an executable and, optionally, a framework
    pack: Callable[[WeightsLayout, Any], Array]  # checked plain weights
    backend_of: Callable[[object], ArrayBackend]  # that of all arrays in a call with this x
    bind_matrix: Callable[..., MatrixEntry]  # a `MatrixPass`, and an array like those of its calls

"""What a primitive asks of an engine."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.rnn import RnnConf
from rnnprims.runtime.backend import Array, ArrayBackend
from rnnprims.runtime.parallelism import Threads


class Request(NamedTuple):
    """All that is fixed about a call before its arrays are known."""

    call: Call
    threads: Threads
    converts: bool = False  # any real input will do, and y may be strided or in 16 bits
    accumulates: bool = False  # adds to the weight gradients


class Entry(Protocol):
    """The one way into an engine's kernels. It takes the fields of `Arguments` in their order,
    checks them, and raises before any kernel runs. It returns the signature's results. Any number
    of threads may call it at once."""

    def __call__(self, *arguments: object) -> tuple[Any, ...]: ...


class Engine(Protocol):
    """Runs one conf. Creating it compiles all that it needs."""

    conf: RnnConf

    def __init__(self, conf: RnnConf) -> None: ...

    def bind(self, request: Request) -> Entry:
        """For a call within the conf's capacity."""

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        """The conf for this machine. Compiles nothing."""

    @staticmethod
    def for_one_pass(conf: RnnConf) -> RnnConf:
        """For weights in PyTorch's order of axes that serve a single call, and outlive it."""

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        """Lines on the kernels that it would choose. Compiles nothing."""

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        """Raises a MemoryError if the engine's memory cannot hold this much."""

    @staticmethod
    def backend_of(x: object) -> ArrayBackend:
        """That of all arrays in a call with this x."""

    @staticmethod
    def pack(
        layout: WeightsLayout, weights: Sequence[Mapping[str, Array]], threads: Threads
    ) -> Array:
        """`weights` have the layout's shapes and dtype."""

    @staticmethod
    def upload(packed: np.ndarray) -> Array:
        """Weights that were packed on the host, in the engine's memory."""

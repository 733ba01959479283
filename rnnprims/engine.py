"""What a primitive asks of an engine. Arguments reach an engine only after they were checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.rnn import RnnConf
from rnnprims.runtime.backend import Array, Space, numpy_space

__all__: list[str] = []

States: TypeAlias = Sequence[Array]


class Trace(NamedTuple):
    """What a training forward leaves for its backward."""

    workspace: Array
    seed: int
    note: tuple[int, ...]  # the engine's own


class DataGradients(NamedTuple):
    """The arrays of a backward data pass. `dstate` may be None for zeros, and `dx` if unwanted."""

    dy: Array
    dstate: States | None
    dx: Array | None
    dstate_out: States
    dattention: Array | None


class Engine(Protocol):
    """Runs one conf. Creating it compiles all that it needs."""

    def __init__(self, conf: RnnConf) -> None: ...

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        """The conf for this machine. Compiles nothing."""

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        """Raises a MemoryError if the engine's memory cannot hold this much."""

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        """Lines on the kernels that it would choose. Compiles nothing."""

    @staticmethod
    def pack(layout: WeightsLayout, weights: Sequence[Mapping[str, Array]]) -> Array: ...

    @staticmethod
    def adopt(packed: np.ndarray) -> Array:
        """Weights that were packed on the host, in the engine's memory."""

    def forward(
        self,
        call: Call,
        weights: Array,
        x: Array,
        state: States | None,
        attention: Array | None,
        y: Array | None,
        state_out: States,
        scratchpad: Array | None,
        workspace: Array | None,
        seed: int,
    ) -> Trace | None: ...

    def backward(
        self,
        call: Call,
        weights: Array,
        x: Array,
        trace: Trace,
        data: DataGradients | None,
        gates: Array | None,
        gradients: Sequence[Mapping[str, Array]] | None,
        accumulate: bool,
        scratchpad: Array | None,
    ) -> None:
        """Runs the data pass if there is `data`, and the weights pass if there are `gradients`.
        `gates` carries the gradient rows from the one to the other when they run apart."""


ENGINES = ("cpu", "cuda")


def engine_class(name: str) -> type[Engine]:
    """Imports the engine, and with it Numba, only when it is needed."""
    if name == "cuda":
        from rnnprims.cuda import load_engine

        return load_engine()
    from rnnprims.cpu.engine import CpuEngine

    return CpuEngine


def space_picker(name: str) -> Callable[[object], Space]:
    """The function by which this engine picks a call's space from its x."""
    if name == "cuda":
        from rnnprims.cuda import load_engine

        return load_engine().space_of
    return numpy_space

"""What forward and backward primitives share."""

from __future__ import annotations

from typing import Any, ClassVar, overload

from numpy.typing import ArrayLike

from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.ports import Convention, Form, Size, sequence_forms
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import engine_named
from rnnprims.primitive.results import GateGradients, Gradients, Result
from rnnprims.runtime import options
from rnnprims.runtime.backend import Array
from rnnprims.runtime.hints import Output, StateInput
from rnnprims.weights.plain import PackedWeights, PlainWeights, fingerprint


def primitive_forms(desc: RnnDesc) -> tuple[Form, ...]:
    """The states may also be in oneDNN's shape."""
    forms, ldnc = sequence_forms(desc), (desc.num_layers, desc.num_directions, Size.N)
    return *forms, *(form._replace(state=ldnc) for form in forms)


class Primitive:
    """The compiled pass of a `PrimitiveDesc`: forward or backward, as its `prop_kind` says.

    Making one compiles its kernels, or loads them from the cache. Any number of threads may call
    it at once, each with buffers of its own.
    """

    _subclasses: ClassVar[dict[bool | None, type[Primitive]]] = {}

    def __init_subclass__(cls, is_fwd: bool | None = None) -> None:
        Primitive._subclasses[is_fwd] = cls

    def __new__(cls, pd: PrimitiveDesc) -> Primitive:
        options.instance("pd", pd, PrimitiveDesc, "a PrimitiveDesc")
        return super().__new__(Primitive._subclasses[pd.conf.is_fwd])

    def __init__(self, pd: PrimitiveDesc) -> None:
        engine_named(pd.engine).require("pd", pd.scratchpad_size + pd.workspace_size)
        self._open(pd, has_capacity=True)

    def _open(self, pd: PrimitiveDesc, has_capacity: bool) -> None:
        self._pd, self._layout = pd, pd.weights_layout
        self._backend_of = engine_named(pd.engine).backend_of
        forms = primitive_forms(pd.desc)
        self._convention = Convention(forms, has_capacity=has_capacity, converts=not has_capacity)

    @property
    def pd(self) -> PrimitiveDesc:
        """The descriptor that it was made from."""
        return self._pd

    @overload
    def __call__(
        self, packed: PackedWeights, x: Output, state: StateInput | None = None,
        lengths: ArrayLike | None = None, *, attention: Output | None = None,
        batch_sizes: ArrayLike | None = None, resets: ArrayLike | None = None,
        mask: ArrayLike | None = None, return_sequence: bool = True, seed: int | None = None,
        out: Output | None = None, state_out: StateInput | None = None,
        workspace: Output | None = None, scratchpad: Output | None = None, **side_inputs: Output,
    ) -> Result: ...  # fmt: skip

    @overload
    def __call__(
        self, packed: PackedWeights, x: Output, result: Result, dy: Output | None = None,
        dstate: StateInput | None = None, wrt: str = "both", accumulate: bool = False, *,
        gates: GateGradients | None = None, out: PlainWeights | None = None,
        scratchpad: Output | None = None,
    ) -> Gradients: ...  # fmt: skip

    def __call__(self, *arguments: object, **keywords: object) -> Result | Gradients:
        """Runs the pass. Arrays must have the descriptor's types: none is converted.

        Forward:
            primitive(packed, x, state=None, lengths=None, *, attention=None, batch_sizes=None,
                      resets=None, mask=None, return_sequence=True, seed=None, out=None,
                      state_out=None, workspace=None, scratchpad=None, **side_inputs) -> Result
        Backward:
            primitive(packed, x, result, dy=None, dstate=None, wrt="both", accumulate=False, *,
                      gates=None, out=None, scratchpad=None) -> Gradients

        Args:
            packed: what `reorder` made for `pd.weights_layout`.
            x: (T, N, C), (N, T, C) if `batch_first`, or (T, C), within the descriptor's `steps`
                and `batch`. Backward needs the x and `packed` that forward saw.
            state: h or a tuple such as (h, c), each (L * D, N, width) or (L, D, N, width). Zeros
                by default.
            lengths: (N,) integers from 0 to T.
            attention: (T, N) or (T, N, 1), for a cell that takes it.
            side_inputs: likewise, each other `step.side_input` of the cell, by its name.
            batch_sizes: (T,) integers. x is then packed as in PyTorch, (sum(batch_sizes), C), and
                so are y and the gradients of both.
            resets, mask: (T, N) booleans: where a new sequence starts, and which steps run.
            return_sequence: whether y is stored.
            seed: in training, fixes the dropout masks.
            out: forward, a C-contiguous array for y. Backward, arrays in the plain weights' shapes
                for their gradients.
            state_out: C-contiguous arrays for the final state. They may be `state` itself.
            workspace, scratchpad: contiguous arrays of at least `pd.workspace_size` and
                `pd.scratchpad_size` bytes.
            result: that of a "forward_training" primitive of the same `RnnDesc`.
            dy, dstate: the gradients of y and of the final state, in their shapes. One may be None
                for zeros.
            wrt: the gradients that are wanted: "data", "weights" or "both".
            accumulate: whether the weights' gradients are added to `out`.
            gates: with wrt="weights", the `gates` of a data pass, in place of dy and dstate.
        """
        raise NotImplementedError  # __new__ always gives a subclass

    def __reduce__(self) -> tuple[Any, ...]:
        # The engine holds addresses, which mean nothing in a copy.
        return Primitive, (self._pd,)

    def _fingerprints(self, packed: PackedWeights, x: Array) -> tuple[int | None, ...]:
        """A network needs none, since no one else can change its x or its weights."""
        return (None, None) if self._convention.converts else (packed._fingerprint, fingerprint(x))

    def _weights(self, packed: PackedWeights) -> Array:
        if type(packed) is not PackedWeights or packed.layout is not self._layout:
            options.instance("packed", packed, PackedWeights, "the result of reorder")
            if packed.layout != self._layout:
                raise ValueError(f"packed: expected {self._layout}, found {packed.layout}")
            self._layout = packed.layout  # so that the next call finds it by identity
        return packed._buffer


def for_any_size(pd: PrimitiveDesc) -> Any:
    """A network's: it converts its inputs, and `steps` and `batch` are no limit to it."""
    primitive = Primitive.__new__(Primitive, pd)
    primitive._open(pd, has_capacity=False)
    return primitive

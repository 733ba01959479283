"""A descriptor and its weights, with the primitives and packed copies that calls have needed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, TypeAlias, overload

from rnnprims.cells import BUILT_IN
from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc, programs_of, with_capacity
from rnnprims.conf.layout import lay_out_weights, round_up
from rnnprims.conf.rnn import RnnConf
from rnnprims.engine import Entry, Request
from rnnprims.primitive.backward import Backward
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.primitive.engines import engine_class
from rnnprims.primitive.forward import Forward
from rnnprims.runtime import parallelism
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.lazy import remember
from rnnprims.weights.plain import PackedWeights, PlainWeights, frozen
from rnnprims.weights.rounding import real_values, stored_form

# All that inference needs for one shape of x: the threads that it was bound for, the call, the
# entry and the packed weights. A plain tuple unpacks faster than a named one.
BoundCall: TypeAlias = tuple[parallelism.Threads, Call, Entry, Array]
UNBOUND: Any = (None,) * 4


def _capacity(size: int) -> int:
    """`size` rounded up by at most an eighth, so that similar calls share a primitive."""
    return round_up(size, 1 << max(size.bit_length() - 4, 0))


def _equations(desc: RnnDesc) -> tuple[object, ...] | None:
    """What a user's cell computed when `desc` traced it. Built-in cells cannot change."""
    return None if type(desc.cell) in BUILT_IN.values() else desc._equations


def _retraced(desc: RnnDesc, engine: str, equations: tuple[object, ...] | None) -> Primitives:
    """For a descriptor that was copied from another, and so has traced the cell again."""
    if _equations(desc) != equations:
        raise ValueError(
            f"cell: expected the equations that the network was made with, but those of "
            f"{desc.cell!r} have changed since"
        )
    return Primitives(desc, engine)


class Primitives:
    """The primitives of one descriptor, for calls of any size. Threads that race may each make one.

    `one_pass` is for PyTorch, whose weights may change between calls. Each primitive then packs
    only what it reads itself, from matrices in PyTorch's order of axes that outlive the call.
    """

    def __init__(self, desc: RnnDesc, engine: str = "cpu", one_pass: bool = False) -> None:
        self.desc, self.engine, self._one_pass = desc, engine, one_pass
        self.backend_of = engine_class(engine).backend_of
        self._by_size: dict[tuple[str, int, int], Any] = {}

    @overload
    def get(self, prop_kind: Literal["backward"], call: Call) -> Backward: ...  # type: ignore[overload-overlap]
    @overload
    def get(self, prop_kind: str, call: Call) -> Forward: ...
    def get(self, prop_kind: str, call: Call) -> Primitive:
        key = (prop_kind, _capacity(call.steps), _capacity(call.batch))
        if (primitive := self._by_size.get(key)) is None:
            pd = PrimitiveDesc(with_capacity(self.desc, *key[1:]), prop_kind, self.engine)
            if self._one_pass:
                pd._conf = self._for_one_pass(pd.conf)
            primitive = remember(self._by_size, key, Primitive(pd))
        return primitive

    def _for_one_pass(self, conf: RnnConf) -> RnnConf:
        return engine_class(self.engine).for_one_pass(conf)

    def __reduce__(self) -> tuple[Any, ...]:
        return _retraced, (self.desc, self.engine, _equations(self.desc))


class Model:
    """Immutable but for its caches, so a call in flight is not disturbed by new weights.

    `weights` are in stored form: see `weights/rounding.py`.
    """

    def __init__(
        self, desc: RnnDesc, weights: PlainWeights, primitives: Primitives | None = None
    ) -> None:
        self.desc = desc
        self.weights = weights
        self._primitives = primitives or Primitives(desc)
        self.engine = self._primitives.engine
        self.backend_of = self._primitives.backend_of
        self._packed: dict[bool, PackedWeights] = {}  # by whether it is for training
        self.bound: dict[Shape, BoundCall] = {}  # by the shape of x

    @classmethod
    def rounding(cls, primitives: Primitives, weights: PlainWeights) -> Model:
        """A model that takes over these weights, plain or stored, in its layers' dtypes."""
        desc = primitives.desc
        if desc.weights_dtype:
            weights = stored_form(weights, lay_out_weights(desc, primitives.engine, False))
        return _restore(weights, primitives)

    @property
    def takes_attention(self) -> bool:
        return programs_of(self.desc)[0].takes_attention

    def with_weights(self, weights: PlainWeights) -> Model:
        return Model.rounding(self._primitives, weights)

    def with_dtypes(
        self, dtype: str, weights_dtype: Any, input_weights_dtype: str | None = None
    ) -> Model:
        matrices = {"weights_dtype": weights_dtype, "input_weights_dtype": input_weights_dtype}
        desc = replace(self.desc, dtype=dtype, **matrices)
        if desc == self.desc:
            return self
        primitives = _retraced(desc, self.engine, _equations(self.desc))
        return Model.rounding(primitives, real_values(self.weights, dtype))

    def on_engine(self, engine: str) -> Model:
        return Model(self.desc, self.weights, Primitives(self.desc, engine))

    def packed_size(self) -> int:
        return PrimitiveDesc(self.desc, engine=self.engine).weights_layout.size

    def _pack_for(self, primitive: Forward) -> PackedWeights:
        layout = primitive._layout
        if layout.training not in self._packed:
            self._packed[layout.training] = reorder(self.weights, layout)
        return self._packed[layout.training]

    def inference(self, call: Call) -> tuple[Forward, Request, Array]:
        primitive = self._primitives.get("forward_inference", call)
        request = Request(call, parallelism.current, converts=True)
        return primitive, request, self._pack_for(primitive)._buffer

    def bind(self, call: Call) -> BoundCall:
        primitive, request, weights = self.inference(call)
        return request.threads, call, primitive._entry(request), weights

    def training(self, call: Call) -> tuple[Forward, Backward, PackedWeights]:
        forward = self._primitives.get("forward_training", call)
        return forward, self._primitives.get("backward", call), self._pack_for(forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.weights, self._primitives)


def stored_model(desc: RnnDesc, weights: PlainWeights) -> Model:
    """A model on the CPU that takes over weights in stored form."""
    return Model.rounding(Primitives(desc), weights)


def _restore(weights: PlainWeights, primitives: Primitives) -> Model:
    weights = [{key: frozen(array) for key, array in cell.items()} for cell in weights]
    return Model(primitives.desc, weights, primitives)

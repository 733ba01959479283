"""A descriptor and its weights, with the primitives and packed copies that calls have needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rnnprims.cells import BUILT_IN
from rnnprims.conf.call import Call, describe_call, padded_call, with_lengths
from rnnprims.conf.desc import RnnDesc, programs_of, with_capacity
from rnnprims.conf.layout import WeightsLayout, lay_out_weights, round_up
from rnnprims.engine import space_picker
from rnnprims.primitive.base import Backward, Forward
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.weights.plain import PackedWeights, PlainWeights, frozen
from rnnprims.weights.rounding import real_values, stored_form

__all__: list[str] = []

_KEPT = 256  # entries in each cache; one that is full starts again


def _capacity(size: int) -> int:
    """`size` rounded up by at most an eighth, so that similar calls share a primitive."""
    return round_up(size, 1 << max(size.bit_length() - 4, 0))


def _remember(cache: dict, key: object, value: Any) -> Any:
    if len(cache) >= _KEPT:
        cache.clear()
    cache[key] = value
    return value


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
    """The primitives of one descriptor, for calls of any size. Threads that race make two."""

    def __init__(self, desc: RnnDesc, engine: str = "cpu") -> None:
        self.desc = desc
        self.engine = engine
        self.space_of = space_picker(engine)
        self._by_size: dict[tuple[str, int, int], Any] = {}
        self._layouts: dict[WeightsLayout, WeightsLayout] = {}

    def get(self, prop_kind: str, call: Call) -> Any:
        key = (prop_kind, _capacity(call.steps), _capacity(call.batch))
        primitive = self._by_size.get(key)
        if primitive is None:
            pd = PrimitiveDesc(with_capacity(self.desc, *key[1:]), prop_kind, self.engine)
            primitive = (Forward if pd.conf.is_fwd else Backward)(pd)
            # Sharing one object lets a call check its weights' layout by identity.
            primitive._layout = self._layouts.setdefault(pd.weights_layout, pd.weights_layout)
            _remember(self._by_size, key, primitive)
        return primitive

    def __reduce__(self) -> tuple[Any, ...]:
        return _retraced, (self.desc, self.engine, _equations(self.desc))


class Model:
    """Immutable but for its caches, so a call in flight is not disturbed by new weights.

    `weights` are in stored form: see `quantization`.
    """

    def __init__(
        self, desc: RnnDesc, weights: PlainWeights, primitives: Primitives | None = None
    ) -> None:
        self.desc = desc
        self.weights = weights
        self._primitives = primitives or Primitives(desc)
        self.engine = self._primitives.engine
        self.space_of = self._primitives.space_of
        self._packed: dict[bool, PackedWeights] = {}  # by whether it is for training
        self._by_shape: dict[tuple[int, ...], tuple[Call, Forward, PackedWeights]] = {}
        self.shortcuts: dict[tuple[int, ...], Callable[..., Any]] = {}  # by the shape of x

    @classmethod
    def rounding(cls, primitives: Primitives, weights: PlainWeights) -> Model:
        """A model that takes over these weights, plain or stored, in its layers' dtypes."""
        desc = primitives.desc
        if desc.weights_dtype:
            weights = stored_form(weights, lay_out_weights(desc, primitives.engine, False))
        return _restore(weights, primitives)

    @property
    def takes_attention(self) -> bool:
        return programs_of(self.desc)[0].find_part("attention") is not None

    def with_weights(self, weights: PlainWeights) -> Model:
        return Model.rounding(self._primitives, weights)

    def with_dtypes(self, dtype: str, weights_dtype: Any) -> Model:
        desc = replace(self.desc, dtype=dtype, weights_dtype=weights_dtype)
        if desc == self.desc:
            return self
        primitives = _retraced(desc, self.engine, _equations(self.desc))
        return Model.rounding(primitives, real_values(self.weights, dtype))

    def add_shortcut(self, call: Call, primitive: Forward, packed: PackedWeights) -> None:
        if primitive._has_shortcut and call.rows is None and len(call.state_shapes) <= 2:
            _remember(self.shortcuts, call.x_shape, primitive._shortcut(call, packed))

    def on_engine(self, engine: str) -> Model:
        return Model(self.desc, self.weights, Primitives(self.desc, engine))

    def packed_size(self) -> int:
        return PrimitiveDesc(self.desc, engine=self.engine).weights_layout.size

    def _pack_for(self, primitive: Forward) -> PackedWeights:
        layout = primitive._layout
        if layout.training not in self._packed:
            self._packed[layout.training] = reorder(self.weights, layout)
        return self._packed[layout.training]

    def _prepare(self, call: Call) -> tuple[Call, Forward, PackedWeights]:
        primitive = self._primitives.get("forward_inference", call)
        return call, primitive, self._pack_for(primitive)

    def inference(
        self, shape: tuple[int, ...], lengths: Any = None, batch_sizes: Any = None
    ) -> tuple[Call, Forward, PackedWeights]:
        """All that a call with an x of this shape needs."""
        if batch_sizes is not None:
            return self._prepare(describe_call(self.desc, shape, lengths, batch_sizes))
        prepared = self._by_shape.get(shape) or _remember(
            self._by_shape, shape, self._prepare(padded_call(self.desc, shape))
        )
        if lengths is None:
            return prepared
        return with_lengths(prepared[0], lengths), prepared[1], prepared[2]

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

"""A descriptor and its weights, with the passes and packed copies that calls have needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rnnprims.cells import is_built_in
from rnnprims.conf.chain import ChainConf, inference_conf
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.conf.layout import lay_out_weights
from rnnprims.conf.ports import Convention, sequence_forms
from rnnprims.engine import Entry, Executable
from rnnprims.network.chain import Chain
from rnnprims.network.packing import pack_for
from rnnprims.primitive.base import for_any_size
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder
from rnnprims.primitive.engines import engine_named, new_entry
from rnnprims.primitive.results import Gradients, Result
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import lazy
from rnnprims.weights.plain import PlainWeights, frozen
from rnnprims.weights.rounding import real_values, stored_form


def equations_of(desc: RnnDesc) -> Any:
    """What a user's cell computed when `desc` traced it. Built-in cells cannot change."""
    return None if is_built_in(desc.cell) else desc._equations


def check_equations(desc: RnnDesc, found: object, expected: object) -> None:
    """For a descriptor that was copied from another, and so has traced the cell again."""
    if found != expected:
        raise ValueError(
            f"cell: expected the equations that the network was made with, but those of "
            f"{desc.cell!r} have changed since"
        )


class Passes:
    """Those of one descriptor, whatever its weights. Threads that race may each make one."""

    def __init__(self, desc: RnnDesc, engine: str = "cpu") -> None:
        self.desc, self.engine = desc, engine
        self.backend_of = engine_named(engine).backend_of
        self._entries: dict[tuple[Convention, object], Entry] = {}

    @lazy
    def conf(self) -> Any:
        """For inference: an `RnnConf`, or a `ChainConf` if the cell has an inner axis."""
        return inference_conf(self.desc, engine_named(self.engine).configure)

    @lazy
    def chain_on_gpu(self) -> Chain | None:
        """Which has no executable for its inference."""
        is_needed = self.engine != "cpu" and isinstance(self.conf, ChainConf)
        return Chain(self.desc, self.engine, training=False) if is_needed else None

    @lazy
    def on_batches(self) -> Executable:
        """For a host outside Python, whose x always has T and N."""
        convention = Convention(sequence_forms(self.desc)[:1])
        return engine_named(self.engine).executable(self.conf, convention)

    def entry(self, convention: Convention, framework: object = None) -> Entry:
        """For inference."""
        if self.chain_on_gpu:
            return self.chain_on_gpu.entry(convention)
        if (key := (convention, framework)) not in self._entries:
            self._entries[key] = new_entry(self.conf, *key)
        return self._entries[key]

    @lazy
    def training(self) -> tuple[Callable[..., Any], ...]:
        """The two primitives, and what packs their weights."""
        if programs_of(self.desc)[0].phases:
            chain = Chain(self.desc, self.engine, training=True)
            return chain.forward, chain.backward, chain.pack
        pd = PrimitiveDesc(self.desc, "forward_training", self.engine)
        pack = functools.partial(reorder, layout=pd.weights_layout)
        return for_any_size(pd), for_any_size(pd.backward()), pack


class Model:
    """Immutable but for its caches, so a call in flight is not disturbed by new weights.

    `weights` are in stored form: see `weights/rounding.py`.
    """

    def __init__(self, desc: RnnDesc, weights: PlainWeights, passes: Passes | None = None) -> None:
        self.desc = desc
        self.weights = weights
        self.passes = passes or Passes(desc)
        self.engine = self.passes.engine
        self.backend_of = self.passes.backend_of

    @classmethod
    def rounding(cls, passes: Passes, weights: PlainWeights) -> Model:
        """A model that takes over these weights, plain or stored, in its layers' dtypes."""
        desc = passes.desc
        if desc.weights_dtype:
            weights = stored_form(weights, lay_out_weights(desc, passes.engine, False))
        weights = [{key: frozen(array) for key, array in cell.items()} for cell in weights]
        return Model(desc, weights, passes)

    def with_dtypes(
        self, dtype: str, weights_dtype: Any, input_weights_dtype: str | None = None
    ) -> Model:
        matrices = {"weights_dtype": weights_dtype, "input_weights_dtype": input_weights_dtype}
        desc = replace(self.desc, dtype=dtype, **matrices)
        if desc == self.desc:
            return self
        check_equations(desc, equations_of(desc), equations_of(self.desc))
        return Model.rounding(Passes(desc, self.engine), real_values(self.weights, dtype))

    def on_engine(self, engine: str) -> Model:
        return Model(self.desc, self.weights, Passes(self.desc, engine))

    @lazy
    def packed(self) -> Array:
        """For inference."""
        chain = self.passes.chain_on_gpu
        return chain.pack(self.weights) if chain else pack_for(self.passes.conf, self.weights)

    @lazy
    def inference(self) -> tuple[Entry, Array]:
        """All that a network's call needs."""
        return self.passes.entry(Convention(sequence_forms(self.desc), converts=True)), self.packed

    @lazy
    def training(self) -> tuple[Callable[..., Result], Callable[..., Gradients], Any]:
        """The two primitives, and their packed weights."""
        forward, backward, pack = self.passes.training
        return forward, backward, pack(self.weights)


def stored_model(desc: RnnDesc, weights: PlainWeights) -> Model:
    """A model on the CPU that takes over weights in stored form."""
    return Model.rounding(Passes(desc), weights)

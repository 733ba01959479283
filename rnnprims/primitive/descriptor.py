"""The primitive descriptor: a problem bound to an engine, before anything is compiled."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.rnn import PROP_KINDS, RnnConf
from rnnprims.primitive.engines import ENGINES, engine_named
from rnnprims.runtime import options
from rnnprims.runtime.hints import WeightsInput
from rnnprims.weights.narrow import pack_stored
from rnnprims.weights.plain import PackedWeights, by_cell, check_weights, fingerprint
from rnnprims.weights.rounding import stored_form


class PrimitiveDesc:
    """How an engine will run a problem. Printing it shows the kernels and the memory map.

    Args:
        desc: the problem.
        prop_kind: "forward_inference", "forward_training" or "backward".
        engine: where it runs, "cpu" or "cuda".
    """

    def __init__(
        self, desc: RnnDesc, prop_kind: str = "forward_inference", engine: str = "cpu"
    ) -> None:
        options.instance("desc", desc, RnnDesc, "an RnnDesc")
        prop_kind = options.choice("prop_kind", prop_kind, PROP_KINDS)
        if desc.weights_dtype and prop_kind != "forward_inference":
            raise ValueError(
                f"prop_kind: expected forward_inference for {desc.weights_dtype[0]} weights, "
                f"found {prop_kind}; train in float32"
            )
        engine = options.choice("engine", engine, ENGINES)
        self._conf = engine_named(engine).configure(desc, prop_kind)

    @property
    def conf(self) -> RnnConf:
        """The leading dimensions, gate layout and memory map that the executors follow."""
        return self._conf

    @property
    def desc(self) -> RnnDesc:
        """The problem."""
        return self._conf.desc

    @property
    def prop_kind(self) -> str:
        """The pass: "forward_inference", "forward_training" or "backward"."""
        return self._conf.prop_kind

    @property
    def engine(self) -> str:
        """Where it runs: "cpu" or "cuda"."""
        return self.weights_layout.engine

    @property
    def weights_layout(self) -> WeightsLayout:
        """What `reorder` needs. Training forward and backward share theirs."""
        return self._conf.weights_layout

    @property
    def workspace_size(self) -> int:
        """The bytes that a training forward fills for its backward; 0 in inference."""
        return self._conf.workspace_bytes

    @property
    def scratchpad_size(self) -> int:
        """The bytes that a call uses and then has no more need of."""
        return self._conf.scratchpad_bytes

    def backward(self) -> PrimitiveDesc:
        """The descriptor of the backward pass that belongs to this training forward."""
        if self.prop_kind != "forward_training":
            raise ValueError(f"prop_kind: expected forward_training, found {self.prop_kind}")
        return PrimitiveDesc(self.desc, "backward", self.engine)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy is for the machine that it arrives on.
        return PrimitiveDesc, (self.desc, self.prop_kind, self.engine)

    def __repr__(self) -> str:
        return f"PrimitiveDesc({self.desc}, {self.prop_kind!r}, {self.engine!r})"

    def __str__(self) -> str:
        conf, layout = self._conf, self.weights_layout
        parts = " + ".join(f"{p.part.kind} {p.part.slots}x{p.units}" for p in layout.parts)
        merge = f" merge={conf.desc.merge}" if conf.n_dir == 2 and conf.n_layer > 1 else ""
        lines = [
            f"{self.engine} {self.prop_kind} {conf.desc.cell!r} {conf.exec_dir}{merge} "
            f"{conf.dt_conf} {conf.problem}",
            *engine_named(self.engine).describe(conf),
            f"gates    {parts}, in blocks of {layout.block} units; ld {conf.gates_ws_ld}",
            f"gemm     {conf.chunk_steps} step(s) per layer GEMM; "
            f"recurrent parts of {conf.parts_weights_iter} gates",
            f"weights  {layout.size:,} bytes packed",
        ]
        if conf.desc.fpmath != "strict":
            narrows = " and ".join(conf.narrow_products)
            products = f"{narrows} products" if narrows else "but no product is narrowed"
            lines.append(f"fpmath   {conf.desc.fpmath}, {products}")
        sizes = {"workspace": self.workspace_size, "scratchpad": self.scratchpad_size}
        for space, size in sizes.items():
            lines.append(f"{space} {size:,} bytes")
            lines += [
                f"  {r.offset:>13,} {r.size:>13,}  {name:<15} {r.shape}: {r.axes}"
                for name, r in conf.regions.items()
                if r.space == space and r.size
            ]
        return "\n".join(lines)


def reorder(
    weights: WeightsInput | Mapping[str, ArrayLike], layout: WeightsLayout
) -> PackedWeights:
    """Packs a snapshot of plain weights for the primitives that have this `weights_layout`.

    Args:
        weights: a list with a dict for each layer and direction, such as "layer" (C, G, H), "iter"
            (S, G, H) and "bias" (G, H): see `RnnDesc.weight_shapes`. Or one dict of oneDNN's whole
            arrays, such as "weights_layer" (L, D, C, G, H).
        layout: `pd.weights_layout`.
    """
    options.instance("layout", layout, WeightsLayout, "a pd.weights_layout")
    engine, cells = engine_named(layout.engine), by_cell(weights, layout.shapes)
    engine.require("weights", layout.size)
    if layout.is_narrow:
        stored = stored_form(cells, layout)
        return PackedWeights(layout, engine.upload(pack_stored(layout, stored)))
    dtype = np.dtype(layout.dtype)
    plain = check_weights("weights", cells, layout.shapes, dtype, engine.backend_of)
    known = fingerprint(*(a for cell in plain for a in cell.values())) if layout.training else None
    return PackedWeights(layout, engine.pack(layout, plain), known)

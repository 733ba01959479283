"""Fills the kernel cache, so that later processes on this kind of CPU compile only small cells."""

import os

from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.conf.desc import DTYPES, NARROW_DTYPES, RnnDesc
from rnnprims.conf.parameters import PAIRED
from rnnprims.conf.ports import Convention, sequence_forms
from rnnprims.conf.rnn import PROP_KINDS
from rnnprims.conf.static import Quantization
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import new_entry
from rnnprims.runtime import cache, forks, system
from rnnprims.weights.conventions import TorchGru

_WIDE = 256  # no cell of so many units is small


def precompile() -> None:
    """The executors, the GEMMs of every dtype, the usual built-in cells, and the ONNX operator."""
    (folder := system.cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    (probe := folder / f"probe-{os.getpid()}").touch()  # the cache would pass over this error
    probe.unlink()
    static = Lstm(), Gru(linear_before_reset=False)
    cells = Rnn(), Rnn(activations="relu"), Lstm(proj_size=_WIDE // 2), Gru(), TorchGru(), *static
    mixed = "float32", *NARROW_DTYPES
    for desc in (
        *(RnnDesc(cell, 2, _WIDE, dtype=dtype) for cell in cells for dtype in DTYPES),
        *(RnnDesc(Lstm(), 2, 2, weights_dtype=dtype) for dtype in NARROW_DTYPES),
        # With int8 or bfloat16 products, all layers may run on another instruction set.
        RnnDesc(Lstm(), 2, 2, len(mixed), weights_dtype=mixed),
        RnnDesc(Lstm(), 2, _WIDE, fpmath="bf16"),
        *(RnnDesc(cell, 2, 2, quantization=Quantization("u8u8u8u8", 1, 0, 1)) for cell in static),
    ):
        for prop_kind in PROP_KINDS[: 1 if desc.weights_dtype else None]:
            Primitive(PrimitiveDesc(desc, prop_kind))
    desc = RnnDesc(Lstm(), 2, _WIDE)
    for prop_kind in PROP_KINDS:  # as PyTorch's modules run it
        new_entry(PrimitiveDesc(desc, prop_kind).conf, Convention(sequence_forms(desc), PAIRED))
    with forks.uninterrupted():
        from rnnprims.hosts import prebuild  # which loads LLVM

    prebuild.load_executors()
    print(f"compiled {cache.compilations()} file(s) into {folder}")

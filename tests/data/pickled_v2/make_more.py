"""Wrote more_*.gz, with the package of commit 6823164. Do not run it again."""

import gzip
import importlib
import io
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import rnnprims as rp
import rnnprims.torch as rt
from rnnprims.cuda.conf import configure
from rnnprims.cuda.tiling import CudaTarget
from tests.support.user_cells import Projected

FOLDER = Path(__file__).parent
RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 3, 5), np.float32)
ATTENTION = RNG.random((4, 3), np.float32)


def more_networks():
    nets = rp.Network(Projected(), 5, 6, seed=0), rp.GRU(5, 6, attention=True, seed=0)
    return [(net, ATTENTION, net(X, attention=ATTENTION)) for net in nets]


def more_training():
    """Rows start with a reset, end with a masked one, and run no step at all."""
    x, sizes = RNG.standard_normal((7, 6, 5), np.float32), [6, 6, 5, 3, 3, 2, 1]
    resets, mask = RNG.random((2, 7, 6)) < [[[0.35]], [[0.7]]]
    resets[0, 0], resets[-1, 0], mask[-1, 0], resets[1, 4], mask[:, 4] = 1, 1, 0, 1, 0
    flags, made = {"resets": resets, "mask": mask}, {}
    gru, packed_x = rp.cells.Gru(), x.reshape(-1, 5)[: sum(sizes)]
    for name, cell, direction, given, rows in (
        ("packed", gru, "bi_concat", packed_x, {"batch_sizes": sizes, **flags}),
        ("reverse", gru, "r2l", x, {"lengths": [7, 2, 0, 5, 3, 6], **flags}),
        ("resets", gru, "bi_sum", x, {"resets": resets}),
        ("unbatched", gru, "l2r", x[:, 0], {key: value[:, 0] for key, value in flags.items()}),
        ("ldnc", gru, "l2r", X, {"state": np.ones((1, 1, 3, 6), np.float32)}),
        ("attention", Projected(), "l2r", X, {"attention": ATTENTION, "lengths": [2, 4, 3]}),
    ):
        net = rp.Network(cell, 5, 6, direction=direction, seed=0)
        pd = rp.PrimitiveDesc(replace(net.desc, steps=7, batch=6), "forward_training")
        forward, backward = rp.Primitive(pd), rp.Primitive(pd.backward())
        packed = rp.reorder(net.weights, pd.weights_layout)
        result = forward(packed, given, **rows)
        arguments = packed, given, result, result.y, result.state
        made[name] = {
            "backward": backward, "conf": backward.pd.conf, "packed": packed, "x": given,
            "result": result, "data": backward(*arguments, wrt="data"),
            "both": backward(*arguments), "dstate": result.state,
        }  # fmt: skip
    return made


def more_public_names():
    modules = [importlib.import_module(f"rnnprims{m}") for m in ("", ".cells", ".torch", ".onnx")]
    found = {f"{m.__name__}:{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def more_cuda_conf():
    target = CudaTarget(
        "sm_80", 16, (), cores=108, device_name="A100", shared_bytes=163 << 10,
        memory_bytes=40 << 30, cooperative=True,
    )  # fmt: skip
    return configure(rp.RnnDesc(rp.cells.Lstm(), 5, 6, steps=4, batch=3), target, "backward")


def more_modules():
    torch.manual_seed(0)
    module, attention = rt.Recurrent(Projected(), 5, 6), torch.from_numpy(ATTENTION)
    return module, attention, module(torch.from_numpy(X), attention=attention)[0].detach()


if __name__ == "__main__":
    for make in (more_networks, more_training, more_public_names, more_cuda_conf):
        (FOLDER / f"{make.__name__}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(make())))
    torch.save(more_modules(), file := io.BytesIO())
    (FOLDER / "more_modules.pt.gz").write_bytes(gzip.compress(file.getvalue()))

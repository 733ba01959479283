"""Wrote the files beside it, with the package of commit 1e6c4f6. Do not run it again.

Each entry holds objects, and what they computed before they were stored.
"""

import gzip
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import rnnprims as rp
import rnnprims.torch
from tests.support.user_cells import LiGru

FOLDER = Path(__file__).parent
X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
LENGTHS = [2, 4, 3]


def networks():
    state = np.full((2, 1, 6), 0.5)
    nets = {
        "lstm": rp.LSTM(5, 6, 2, peephole=True, proj_size=4, direction="bi_sum", seed=0),
        "gru": rp.GRU(5, 6, 2, dtype="float64", initial_state=state, flip_output=True, seed=1),
        "rnn": rp.RNN(5, 6, activations=rp.cells.Activation("elu", 0.5), seed=2),
        "calibrated": rp.LSTM(5, 6, 2, seed=3).quantize(X),
        "bfloat16": rp.GRU(5, 6, seed=4).astype("bfloat16"),
        "user": rp.Network(LiGru(), 5, 6, seed=5),
    }
    return {name: (net, net(X, lengths=LENGTHS)) for name, net in nets.items()}


def streams():
    made = {}
    for name, net in {"lstm": rp.LSTM(5, 6, seed=0), "int8": rp.GRU(5, 6).quantize()}.items():
        stream = net.stream(3)
        stream.step(X[:2])
        made[name] = stream, net(X)[0][2:]
    return made


def inference():
    net = rp.LSTM(5, 6, seed=0)
    scheme = rp.Quantization.from_samples([X], net.weights, "u8u8u8f32")
    made = {}
    for name, options, x in (
        ("float32", {}, X),
        ("float16", {"weights_dtype": "float16"}, X),
        ("static", {"quantization": scheme}, scheme.encode(X)),
    ):
        pd = rp.PrimitiveDesc(replace(net.desc, steps=4, batch=3, **options))
        forward, packed = rp.Primitive(pd), rp.reorder(net.weights, pd.weights_layout)
        made[name] = {
            "desc": pd.desc, "pd": pd, "conf": pd.conf, "layout": pd.weights_layout,
            "forward": forward, "weights": net.weights, "packed": packed, "x": x,
            "result": forward(packed, x),
        }  # fmt: skip
    return made


def training():
    net = rp.GRU(5, 6, 2, linear_before_reset=False, dropout=0.25, seed=0)
    pd = rp.PrimitiveDesc(replace(net.desc, steps=4, batch=3), "forward_training")
    forward, backward = rp.Primitive(pd), rp.Primitive(pd.backward())
    packed, made = rp.reorder(net.weights, pd.weights_layout), {}
    for name, x, rows in (
        ("full", X, {}),
        ("ragged", X, {"lengths": LENGTHS}),
        ("packed", X.reshape(-1, 5)[:8], {"batch_sizes": [3, 2, 2, 1]}),
    ):
        result = forward(packed, x, seed=7, **rows)
        made[name] = {
            "backward": backward, "conf": backward.pd.conf, "packed": packed, "x": x,
            "result": result, "data": backward(packed, x, result, result.y, wrt="data"),
            "both": backward(packed, x, result, result.y),
        }  # fmt: skip
    return made


def modules():
    torch.manual_seed(0)
    made = {
        "lstm": rnnprims.torch.LSTM(5, 6, 2, bidirectional=True),
        "swapped": rnnprims.torch.swap_modules(torch.nn.GRU(5, 6)),
        "recurrent": rnnprims.torch.Recurrent(rp.cells.Lstm(peephole=True), 5, 6, 2),
        "user": rnnprims.torch.Recurrent(LiGru(), 5, 6),
    }
    with torch.no_grad():
        return {name: (module, module(torch.from_numpy(X))[0]) for name, module in made.items()}


def cuda_conf():
    from rnnprims.cuda.conf import configure
    from tests.cuda.emulator.device import EmulatedDevice

    desc = rp.RnnDesc(rp.cells.Lstm(), 5, 6, steps=4, batch=3)
    return configure(desc, EmulatedDevice().target, "backward")


if __name__ == "__main__":
    for make in (networks, streams, inference, training, cuda_conf):
        (FOLDER / f"{make.__name__}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(make())))
    torch.save(modules(), FOLDER / "modules.pt")

"""Wrote the files beside it and in ../saved_v2, with the package of commit 6823164. Do not run it
again.

Each entry holds objects, and what they computed before they were stored.
"""

import gzip
import io
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from ml_dtypes import bfloat16

import rnnprims as rp
import rnnprims.torch as rt
from rnnprims import cells
from tests.support.user_cells import Leaky, LiGru

FOLDER = Path(__file__).parent
X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
LENGTHS = [2, 4, 3]
READY = {
    "layer_norm_lstm": cells.LayerNormLstm(zoneout=0.2, eps=1e-3),
    "layer_norm_gru": cells.LayerNormGru(),
    "slstm": cells.SLstm(heads=2),
    "min_gru": cells.MinGru(positive=True),
    "sru": cells.Sru(project_input=True, highway_scale=1.5),
}


def all_networks():
    lstm = rp.LSTM(5, 6, 2, peephole=True, proj_size=4, direction="bi_concat", seed=0)
    gru, uneven = rp.GRU(5, 6, 2, seed=1), rp.LSTM(5, 6, 2, seed=2)
    weights, sizes = uneven.weights, np.geomspace(1e-3, 1, 5, dtype=np.float32)
    weights[0]["layer"] = weights[0]["layer"] / sizes[:, None, None]
    uneven.weights = weights
    return {
        "float32": lstm,
        **{dtype: gru.astype(dtype) for dtype in ("float64", "float16", "bfloat16")},
        "int8": lstm.quantize(),
        "int16": gru.quantize(dtype="int16"),
        "mixed": uneven.quantize(X * sizes),
        "merged": rp.RNN(
            5, 6, activations="silu", direction="bi_concat", merge_output="mean",
            flip_output="all_steps", fpmath="tf32", initial_state=np.ones((2, 1, 6)), seed=3,
        ),
        "user": rp.Network(Leaky(0.25), 5, 6, seed=4),
        "user_int8": rp.Network(Leaky(0.25), 5, 6, seed=5).quantize(),
        **{name: rp.Network(cell, 5, 6, seed=6) for name, cell in READY.items()},
    }  # fmt: skip


def networks():
    return {name: (net, net(X, lengths=LENGTHS)) for name, net in all_networks().items()}


def streams():
    gru, made = rp.GRU(5, 6, 2, seed=0), {}
    for name, net in {
        "lstm": rp.LSTM(5, 6, seed=0),
        "int8": gru.quantize(),
        "int16": gru.quantize(dtype="int16"),
        "user": rp.Network(LiGru(), 5, 6, seed=0),
    }.items():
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
        *((dtype, {"weights_dtype": dtype}, X) for dtype in ("float16", "int8", "int16")),
        ("bfloat16_data", {"data_dtype": "bfloat16"}, X.astype(bfloat16)),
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
    flags, made = np.eye(4, 3, dtype=bool), {}
    gru = rp.GRU(5, 6, 2, linear_before_reset=False, dropout=0.25, seed=0)
    normed = rp.Network(cells.LayerNormLstm(recurrent_dropout=0.25), 5, 6, seed=0)
    for name, net, x, rows in (
        ("full", gru, X, {}),
        ("ragged", gru, X, {"lengths": LENGTHS}),
        ("packed", gru, X.reshape(-1, 5)[:8], {"batch_sizes": [3, 2, 2, 1]}),
        ("timetable", gru, X, {"resets": flags, "mask": ~flags[::-1]}),
        ("vectors", normed, X, {}),
    ):
        pd = rp.PrimitiveDesc(replace(net.desc, steps=4, batch=3), "forward_training")
        forward, backward = rp.Primitive(pd), rp.Primitive(pd.backward())
        packed = rp.reorder(net.weights, pd.weights_layout)
        result = forward(packed, x, seed=7, **rows)
        made[name] = {
            "backward": backward, "conf": backward.pd.conf, "packed": packed, "x": x,
            "result": result, "data": backward(packed, x, result, result.y, wrt="data"),
            "both": backward(packed, x, result, result.y),
        }  # fmt: skip
    return made


def recurrent(cell, **options):
    return rt.Recurrent(cell, 5, 6, **options)


def with_outputs(made):
    """A cell module reads the first step."""
    x = torch.from_numpy(X)
    with torch.no_grad():
        return {
            name: (module, module(x[0] if name.endswith("_cell") else x)[0])
            for name, module in made.items()
        }


def modules():
    return with_outputs({
        "lstm": rt.LSTM(5, 6, 2, bidirectional=True, proj_size=4),
        "rnn": rt.RNN(5, 6, nonlinearity="relu", batch_first=True),
        "lstm_cell": rt.LSTMCell(5, 6),
        "swapped": rt.swap_modules(torch.nn.GRU(5, 6, bias=False)),
        "swapped_cell": rt.swap_modules(torch.nn.GRUCell(5, 6)),
        "recurrent": recurrent(cells.Gru(), bias=False),
        "normed": recurrent(READY["layer_norm_lstm"]).eval(),
        "user": recurrent(Leaky(0.25), num_layers=2),
    })  # fmt: skip


def frozen():
    made = {
        str(dtype): (torch.nn.LSTM(5, 6, 2), dtype)
        for dtype in (None, "float16", "bfloat16", "int8", "int16")
    }
    made["int8_cell"] = torch.nn.GRUCell(5, 6), "int8"
    made["int8_user"] = recurrent(LiGru()), "int8"
    return with_outputs(
        {name: rt.swap_modules(m.eval(), True, dtype) for name, (m, dtype) in made.items()}
    )


def state_dicts():
    """Each with the code that makes its module. They load with `weights_only`."""
    codes = [
        "rt.LSTM(5, 6, 2, bidirectional=True)",
        "rt.GRU(5, 6, bias=False)",
        "rt.Recurrent(cells.Gru(), 5, 6, bias=False)",
        "rt.Recurrent(cells.Gru(), 5, 6, 2, bias=False, direction='bi_concat')",
        "rt.Recurrent(cells.Gru(linear_before_reset=False), 5, 6, bias=False)",
        "rt.Recurrent(cells.Gru(), 5, 6)",
        "rt.Recurrent(cells.Rnn(), 5, 6, bias=False)",
        "rt.Recurrent(cells.Lstm(), 5, 6, bias=False)",
        "rt.Recurrent(cells.Lstm(peephole=True, proj_size=4), 5, 6)",
        "rt.Recurrent(cells.LayerNormLstm(), 5, 6)",
        "rt.Recurrent(cells.LayerNormGru(), 5, 6, bias=False)",
        "rt.Recurrent(cells.SLstm(heads=2), 5, 6)",
        "rt.Recurrent(cells.MinGru(), 5, 6)",
        "rt.Recurrent(cells.Sru(project_input=True), 5, 6)",
        "rt.Recurrent(LiGru(), 5, 6)",
    ]
    made = with_outputs({code: eval(code).eval() for code in codes})
    return {code: (m.state_dict(), y) for code, (m, y) in made.items()}


if __name__ == "__main__":
    for make in (networks, streams, inference, training):
        (FOLDER / f"{make.__name__}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(make())))
    torch.manual_seed(0)
    for make in (modules, frozen, state_dicts):
        torch.save(make(), file := io.BytesIO())
        (FOLDER / f"{make.__name__}.pt.gz").write_bytes(gzip.compress(file.getvalue()))
    for name, net in all_networks().items():
        net.save(FOLDER.parent / f"saved_v2/{name}.npz")
    outputs = {name: y for name, (_, (y, _)) in networks().items()}
    np.savez(FOLDER.parent / "saved_v2/expected.npz", **outputs)

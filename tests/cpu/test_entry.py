"""The entry as a host runtime calls it: by its C address, on structs that the host lays out."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.call import describe_call
from rnnprims.conf.signature import Arguments
from rnnprims.cpu import engine, entry
from rnnprims.engine import Request
from rnnprims.runtime.parallelism import Threads
from tests.support.problems import assert_same_bits, leaves

T, N, C, H = 5, 3, 4, 20
FIELDS = Arguments._fields
Word = ctypes.c_int64


class Tensor(ctypes.Structure):
    _fields_ = (
        *((name, Word) for name in ("data", "dtype", "writable", "rank", "begin", "end")),
        ("axes", Word * 10),
    )


def tensor(array):
    axes = (Word * 10)(*np.ravel([array.shape, array.strides], "F").tolist())
    dtype = ord(array.dtype.kind) << 8 | array.itemsize
    return Tensor(array.ctypes.data, dtype, array.flags.writeable, array.ndim, 0, 0, axes)


class Host:
    def __init__(self):
        self.net = rp.LSTM(C, H, 2, seed=0)
        pd = rp.PrimitiveDesc(replace(self.net.desc, steps=T, batch=N))
        call, _ = describe_call(pd.desc, (T, N, C))
        self.binding = engine.CpuEngine(pd.conf).binding(Request(call, Threads(2)))
        rng = np.random.default_rng(0)
        self.given = {
            "weights": rp.reorder(self.net.weights, pd.weights_layout)._buffer,
            "x": rng.standard_normal((T, N, C), np.float32),
            "y": np.full((T, N, H), np.nan, np.float32),
            "state": tuple(rng.standard_normal((2, 2, N, H), np.float32)),
            "state_out": tuple(np.full((2, 2, N, H), np.nan, np.float32)),
            "lengths": np.array([2, 5, 0], np.int32),
            "scratchpad": np.empty(pd.scratchpad_size, np.uint8),
        }

    def execute(self, **changed):
        """The name of the argument that the entry refuses, or None. ctypes releases the GIL."""
        arrays = [leaves((self.given | changed).get(name)) for name in FIELDS]
        tables = [(Tensor * len(each))(*map(tensor, each)) for each in arrays]
        args = (Word * len(FIELDS))(*(len(table) and ctypes.addressof(table) for table in tables))
        execute = ctypes.CFUNCTYPE(*[Word] * 4)(engine.executors()[entry.execute])
        return (None, *FIELDS)[execute(self.binding.address, ctypes.addressof(args), 1)]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_host_gets_the_networks_bits_without_python(dtype):
    host = Host()
    given = host.given
    assert host.execute(lengths=given["lengths"].astype(dtype)) is None
    expected = host.net(given["x"], given["state"], given["lengths"])
    assert_same_bits((given["y"], given["state_out"]), expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("weights", lambda weights: weights[:-1]),
        ("x", lambda x: None),
        ("x", lambda x: x[1:]),
        ("x", lambda x: x[::-1]),
        ("x", lambda x: x.view(np.int32)),
        ("y", lambda y: np.broadcast_to(y, y.shape)),  # which is read-only
        ("state", lambda state: (state[0], state[1][:1])),
        ("state_out", lambda state: (state[0], state[0])),
        ("lengths", lambda lengths: lengths + 1),
        ("lengths", lambda lengths: lengths - 1),
        ("lengths", lambda lengths: lengths.astype(np.float32)),
        ("attention", lambda _: np.ones((T, N), np.float32)),
        ("scratchpad", lambda scratchpad: scratchpad[1:]),
        ("scratchpad", lambda scratchpad: None),
    ],
)
def test_compiled_code_refuses_an_argument_by_its_position_and_writes_nothing(name, change):
    host = Host()
    assert host.execute(**{name: change(host.given.get(name))}) == name
    assert np.isnan(host.given["y"]).all() and np.isnan(host.given["state_out"]).all()


def test_ordinary_calls_of_every_api_need_no_check_in_python(monkeypatch):
    torch = pytest.importorskip("torch")
    from rnnprims.torch import LSTM

    monkeypatch.delattr(engine, "Checks")
    host = Host()
    net, x, state, lengths = host.net, *map(host.given.get, ("x", "state", "lengths"))
    y, _ = net(x, state, lengths, out=host.given["y"])
    outputs, pullback = net.vjp(x, state, lengths)
    assert_same_bits(outputs[0], y)
    assert pullback(*outputs).x[0].any()
    assert_same_bits(net.stream(N).step(x, active=[True] * N), net(x)[0])
    leaf = torch.from_numpy(x).requires_grad_()
    LSTM(C, H)(leaf)[0].sum().backward()
    assert leaf.grad.all()

"""The entry as a host runtime calls it: by its C address, on structs that the host lays out."""

import ctypes
import sys
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import with_capacity
from rnnprims.conf.parameters import PAIRED
from rnnprims.conf.planner import plan_of
from rnnprims.conf.ports import Arguments, Convention, sequence_forms
from rnnprims.cpu import backward, engine, entry, grid, kernels, pack
from rnnprims.cpu.arguments import CallSizes
from rnnprims.cpu.threading.pool import POOL
from rnnprims.jit import compiler, executors
from rnnprims.primitive.forward import new_receipt
from rnnprims.runtime.records import Linked, layout_of
from tests.support import problems
from tests.support.problems import assert_same_bits, leaves

T, N, C, H = 5, 3, 4, 20
ROLES = Arguments._fields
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


def word_of(record, name):
    return layout_of(record)[0][name].offset // 8


def call_entry(binding, given):
    """The role that the entry refuses, or None; and the sizes that it found. Without a scratchpad
    the call is only admitted. ctypes releases the GIL."""
    admit, execute = (
        ctypes.CFUNCTYPE(*[Word] * 3)(f) for f in executors.load(entry.admit, entry.execute)
    )
    call = np.zeros(layout_of(entry.Call)[1] // 8, np.int64)
    tables = [(Tensor * len(each))(*map(tensor, each)) for each in map(leaves, Arguments(**given))]
    first, sizes = word_of(entry.Call, "args"), word_of(entry.Call, "sizes")
    call[first : first + len(ROLES)] = [len(table) and ctypes.addressof(table) for table in tables]
    for name, value in {"binding": binding.address, "threads": 2, "pool": POOL.ctypes.data}.items():
        call[word_of(entry.Call, name)] = value
    refusal = admit(call.ctypes.data, 1)
    room = np.empty(call[word_of(entry.Call, "tables_bytes")], np.uint8)
    call[word_of(entry.Call, "tables")] = room.ctypes.data
    if not refusal and "scratchpad" in given:
        refusal = execute(call.ctypes.data, 0)
    return (None, *ROLES)[refusal], dict(zip(layout_of(CallSizes)[0], call[sizes:], strict=False))


def executable_of(desc, prop_kind="forward_inference"):
    conf = rp.PrimitiveDesc(desc, prop_kind).conf
    return engine.CpuExecutable(conf, Convention(sequence_forms(desc)))


class Host:
    def __init__(self):
        self.net = rp.LSTM(C, H, 2, seed=0)
        pd = rp.PrimitiveDesc(replace(self.net.desc, steps=T, batch=N))
        self.binding = executable_of(self.net.desc).binding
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
        return call_entry(self.binding, self.given | changed)[0]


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
        ("x", lambda x: x[..., 1:].copy()),
        ("x", lambda x: x[::-1]),
        ("x", lambda x: x.view(np.int32)),
        ("y", lambda y: np.broadcast_to(y, y.shape)),  # which is read-only
        ("state", lambda state: (state[0], state[1][:1])),
        ("state_out", lambda state: (state[0], state[0])),
        ("lengths", lambda lengths: lengths + 1),
        ("lengths", lambda lengths: lengths - 1),
        ("lengths", lambda lengths: lengths.astype(np.float32)),
        ("batch_sizes", lambda _: np.full(T, N)),
        ("mask", lambda _: np.ones((N, T), bool)),
        ("scratchpad", lambda scratchpad: scratchpad[1:]),
    ],
)
def test_compiled_code_refuses_an_argument_by_its_role_and_writes_nothing(name, change):
    host = Host()
    assert host.execute(**{name: change(host.given.get(name))}) == name
    assert np.isnan(host.given["y"]).all() and np.isnan(host.given["state_out"]).all()


@pytest.mark.parametrize("seed", range(6))
def test_the_entry_finds_the_confs_sizes_for_any_shape(seed):
    net, rng = (
        problems.random_problem(seed, cells=[rp.cells.Lstm()], batch_first=False).net,
        np.random.default_rng(seed),
    )
    for prop_kind in ("forward_inference", "forward_training"):
        executable = executable_of(net.desc, prop_kind)
        weights = np.empty(executable.conf.weights_layout.size, np.uint8)
        for steps, batch in rng.integers(0, 130, (20, 2)).tolist():
            x = np.empty((steps, batch, net.desc.input_size), np.float32)
            given = {"x": x, "weights": weights, "receipt": new_receipt(0)}
            refused, sizes = call_entry(executable.binding, given)
            pd = rp.PrimitiveDesc(with_capacity(net.desc, steps, batch), prop_kind)
            assert (refused, sizes["scratchpad"]) == (None, pd.scratchpad_size)
            assert sizes["workspace"] == pd.workspace_size or not pd.conf.is_training


@pytest.mark.parametrize("prop_kind", ["forward_inference", "backward"])
def test_a_plan_is_the_same_bytes_for_every_size_of_call(prop_kind):
    descs = [rp.RnnDesc(rp.cells.Lstm(), 5, 40, 3, steps=t, batch=n) for t, n in [(1, 1), (70, 33)]]
    first, second = (Linked(plan_of(rp.PrimitiveDesc(d, prop_kind).conf, PAIRED)) for d in descs)
    assert first.address != second.address
    assert first.words.tobytes() == second.words.tobytes()


def test_a_plan_and_a_workspace_work_where_they_are_copied_to():
    net, rng = (
        rp.LSTM(C, H, 2, direction="bi_concat", dropout=0.3, seed=0),
        np.random.default_rng(0),
    )
    x, lengths = rng.standard_normal((T, N, C), np.float32), np.array([4, 5, 1])
    (y, state), pullback = net.vjp(x, lengths=lengths, seed=7)
    expected = pullback(y)

    def elsewhere(array, shift):
        copy = np.empty(array.nbytes + shift, np.uint8)[shift:]
        copy[:], array.view(np.uint8)[:] = array.view(np.uint8), 0xFF
        return copy

    def run(prop_kind, **given):
        executable = executable_of(net.desc, prop_kind)
        plan = Linked(plan_of(executable.conf))
        addresses = [0, *(kernels.resolve(executable.conf.target, s) for s in plan.symbols)]
        moved, table = elsewhere(plan.words, 8), np.array(addresses)
        executable.binding.words[:2] = moved.ctypes.data, table.ctypes.data
        weights = rp.reorder(net.weights, executable.conf.weights_layout)._buffer
        given |= {"x": x, "lengths": lengths, "weights": weights, "receipt": receipt}
        sizes = call_entry(executable.binding, given)[1]
        given.setdefault("workspace", np.empty(sizes["workspace"], np.uint8))
        given["scratchpad"] = np.empty(sizes["scratchpad"], np.uint8)
        assert call_entry(executable.binding, given)[0] is None
        return given["workspace"]

    receipt, outputs = new_receipt(7), problems.tree_map(np.empty_like, (y, state))
    workspace = run("forward_training", y=outputs[0], state_out=outputs[1])
    assert_same_bits(outputs, (y, state))
    dx, weights = problems.tree_map(np.empty_like, (expected.x, expected.weights))
    run("backward", workspace=elsewhere(workspace, 1000), dy=y, dx=dx, dparameters=weights)
    assert_same_bits((dx, weights), (expected.x, expected.weights))


@pytest.mark.slow
def test_a_call_on_one_thread_needs_nothing_but_the_c_library():
    functions = entry.admit, entry.execute, pack.pack, grid.forward, backward.backward
    module = compiler.build_module(functions)
    needed = {
        f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")
    }
    assert needed <= {rp.runtime.system.C_YIELD}  # for a team's barrier


def test_ordinary_calls_of_every_api_and_of_new_shapes_run_no_python_of_the_engine(monkeypatch):
    torch = pytest.importorskip("torch")
    from rnnprims.torch import LSTM

    monkeypatch.delattr(Checks, "run")
    net, module, rng = rp.LSTM(C, H, 2, seed=0), LSTM(C, H), np.random.default_rng(0)
    stream, folders = net.stream(N), set()

    def run(steps, batch):
        x, state = (
            rng.standard_normal((steps, batch, C), np.float32),
            net(np.ones((1, batch, C)))[1],
        )
        lengths, resets = rng.integers(0, steps + 1, batch), rng.random((steps, batch)) < 0.3
        y, _ = net(x, state, lengths, resets=resets, out=np.empty((steps, batch, H), np.float32))
        outputs, pullback = net.vjp(x, state, lengths, resets=resets)
        assert_same_bits(outputs[0], y)
        pullback(*outputs), stream.step(x[:, :1].repeat(N, 1), active=np.ones(N, bool))
        leaf = torch.from_numpy(x).requires_grad_()
        module(leaf)[0].sum().backward()
        assert leaf.grad.all()

    run(2, 2)
    sys.setprofile(lambda frame, *_: folders.add(frame.f_globals["__name__"]))
    try:
        run(17, 5)
    finally:
        sys.setprofile(None)
    assert "rnnprims.network.stream" in folders
    planning = "rnnprims.cpu", "rnnprims.jit", "rnnprims.conf.plan", "rnnprims.conf.init"
    assert not [name for name in folders if name.startswith(planning)]

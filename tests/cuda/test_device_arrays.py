"""Other libraries' arrays stay on the device and on their stream, and bad ones are refused."""

import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import rnnprims as rp
from rnnprims.cells import Gru, MinGru, Rnn
from tests.cuda import libraries
from tests.cuda.emulator.device import TINY, EmulatedDevice
from tests.cuda.parity import check_training, gradients_of, on_cuda, small_problem
from tests.support.clients import serve_clients
from tests.support.problems import assert_close, leaves, tree_map

NAMES = ["torch", "cupy", "numba"]


@pytest.fixture(params=NAMES)
def library(request, gpu, monkeypatch):
    return libraries.on(gpu, request.param, monkeypatch)


def training_primitives(net, steps=3, batch=3):
    pd = rp.PrimitiveDesc(replace(net.desc, steps=steps, batch=batch), "forward_training", "cuda")
    return rp.Primitive(pd), rp.Primitive(pd.backward()), pd


def test_merged_halves_are_of_the_callers_kind(library):
    net = rp.RNN(3, 3, direction="bi_concat", merge_output="product", seed=0)
    x = np.random.default_rng(0).standard_normal((2, 2, 3), np.float32)
    (expected, _), on_cpu = net.vjp(x)
    (y, _), pullback = net.to("cuda").vjp(moved := library.to_device(x))
    found = y, pullback(y).x
    assert {type(array) for array in found} == {type(moved)}
    assert_close(tree_map(library.to_host, found), (expected, on_cpu(expected).x), 1e-5)


class TwoOutputs(rp.cells.Cell):
    states = {"h": 3}  # noqa: RUF012

    def equations(self, step):
        h = rp.cells.tanh(step.dense(step.x, 3, "mix") + step.states[0])
        step.output(h, 2 * h)
        return h


def test_an_output_may_have_no_gradient(library):
    net, x = rp.Network(TwoOutputs(), 3, 3, seed=0), np.ones((2, 2, 3), np.float32)
    (expected, _), on_cpu = net.vjp(x)
    (outputs, _), pullback = net.to("cuda").vjp(library.to_device(x))
    found = library.to_host(pullback((None, outputs[1])).x)
    assert_close(found, on_cpu((None, expected[1])).x, 1e-5)


def test_results_are_of_the_callers_kind(library):
    initial = np.full((1, 1, 3), 0.5)
    problem = small_problem(Gru(attention=True), 3, flip_output=True, initial_state=initial)
    problem.state = None
    x, attention = map(library.to_device, (problem.x, problem.attention))
    moved = replace(on_cuda(problem), x=x, attention=attention)
    (expected, on_cpu), (outputs, pullback) = problem.vjp(), moved.vjp()
    out = library.to_device(np.zeros_like(expected[0]))
    assert moved.run(out=out)[0] is out
    found = out, outputs, gradients_of(pullback(outputs[0])), pullback(None, outputs[1]).x
    assert {type(array) for array in leaves(found)} == {type(x)}
    wanted = expected[0], expected, gradients_of(on_cpu(expected[0])), on_cpu(None, expected[1]).x
    assert_close(tree_map(library.to_host, found), wanted, 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_all_work_is_on_the_callers_stream_with_no_copy_or_wait(name, emulator, monkeypatch):
    to_device, to_host = libraries.emulated(name, emulator, monkeypatch)
    problem = small_problem(Rnn(), 3, ragged=False)
    forward, backward, pd = training_primitives(problem.net)
    weights, x = tree_map(to_device, problem.net.weights), to_device(problem.x)
    rp.reorder(weights, pd.weights_layout)  # the first uploads a table
    emulator.log.clear()
    packed = rp.reorder(weights, pd.weights_layout)
    result = forward(packed, x)
    backward(packed, x, result, result.y)
    assert {stream for _, stream in emulator.log} == {libraries.STREAM}
    assert not {"upload", "download", "copy", "synchronize"} & {name for name, _ in emulator.log}
    assert_close(to_host(result.y), problem.net(problem.x)[0], 1e-5)


def test_an_array_of_another_stream_is_waited_for_on_the_device(emulator, monkeypatch):
    to_device, _ = libraries.emulated("numba", emulator, monkeypatch)
    problem = on_cuda(small_problem(Rnn(), 3))
    state = libraries.DeviceArray(to_device(problem.state).host, 0x99)
    problem.net(to_device(problem.x), state)
    assert ("order", (0x99, libraries.STREAM)) in emulator.log


@pytest.mark.parametrize("flips", [False, True])
def test_the_stream_of_out_waits_for_the_last_write(flips, emulator, monkeypatch):
    to_device, _ = libraries.emulated("numba", emulator, monkeypatch)
    problem = on_cuda(small_problem(Rnn(), 3, flip_output=flips))
    out = libraries.DeviceArray(to_device(problem.x).host, 0x99)
    problem.net(to_device(problem.x), out=out)
    work = [entry for entry in emulator.log if entry[0] != "free"]
    assert work[-1] == ("order", (libraries.STREAM, 0x99))


def test_a_result_keeps_the_stream_that_it_advertises_alive(emulator, monkeypatch):
    to_device, _ = libraries.emulated("numba", emulator, monkeypatch)
    net, x = rp.RNN(3, 3, engine="cuda"), to_device(np.zeros((1, 1, 3), np.float32))
    y, owner = net(x)[0], weakref.ref(x)
    later, earlier = net(y)[0], weakref.ref(y)
    del x, y
    gc.collect()
    assert owner()
    assert not earlier()  # so a loop that feeds results back holds only its first x
    del later
    gc.collect()
    assert not owner()


@pytest.mark.parametrize("name", NAMES)
def test_strided_input_is_copied_by_its_library_or_refused(name, emulator, monkeypatch):
    to_device, to_host = libraries.emulated(name, emulator, monkeypatch)
    net = rp.RNN(3, 3, seed=0)
    x = np.random.default_rng(0).standard_normal((2, 2, 3), np.float32)
    wide = to_device(np.repeat(x, 2, axis=-1))
    strided = wide[..., ::2] if name == "torch" else type(wide)(wide.host[..., ::2])
    if name == "numba":
        with pytest.raises(ValueError, match="x: expected a C-contiguous array"):
            net.to("cuda")(strided)
    else:
        assert_close(to_host(net.to("cuda")(strided)[0]), net(x)[0], 1e-5)
        assert_close(to_host(net.to("cuda")(to_device(x.astype(float)))[0]), net(x)[0], 1e-5)


def test_16_bit_arrays_go_in_and_out_of_networks_and_streams(library):
    net = rp.RNN(3, 2, seed=0).astype("float16")
    x = np.random.default_rng(0).normal(size=(2, 1, 3)).astype(np.float16)
    given, out = map(library.to_device, (x, np.zeros((2, 1, 2), np.float16)))
    if not hasattr(given, "astype") and not isinstance(given, torch.Tensor):
        with pytest.raises(TypeError, match="x: expected dtype float32, found float16"):
            net.to("cuda")(given)
        return
    for run in (net.to("cuda"), net.to("cuda").stream().step):
        run(given, out=out)
        np.testing.assert_allclose(library.to_host(out), net(x)[0], 2**-11, 1e-6)
        out = library.to_device(np.zeros((2, 1, 2), np.float16))


def test_an_empty_batch_may_have_an_out(library):
    x, out = (library.to_device(np.zeros((3, 0, width), np.float32)) for width in (3, 2))
    assert rp.RNN(3, 2, engine="cuda")(x, out=out)[0] is out


def test_cupy_gathers_only_its_own_arrays(emulator, monkeypatch):
    cupy, other = (libraries.emulated(name, emulator, monkeypatch) for name in ("cupy", "numba"))
    net, values = rp.RNN(3, 3, seed=0), np.random.default_rng(0).standard_normal((2, 4, 3), "f4")
    on_gpu, x, state = net.to("cuda"), cupy.to_device(values)[:, ::2], other.to_device(values)
    found = on_gpu(x, state[:1, :2])
    assert_close(tree_map(cupy.to_host, found), net(values[:, ::2], values[:1, :2]), 1e-5)
    with pytest.raises(ValueError, match="state: expected a C-contiguous array"):
        on_gpu(x, state[:1, ::2])


def test_bad_arrays_are_refused_by_name(library):
    problem = small_problem(Rnn(), 3, ragged=False)
    forward, backward, pd = training_primitives(problem.net)
    packed, x = rp.reorder(problem.net.weights, pd.weights_layout), library.to_device(problem.x)

    def zeros(*shape, dtype=np.float32):
        return library.to_device(np.zeros(shape, dtype))

    for error, message, keywords in (
        (TypeError, "state: expected a.* found ndarray", {"state": problem.state}),
        (TypeError, "state: expected dtype float32", {"state": zeros(1, 3, 3, dtype=float)}),
        (TypeError, "out: expected dtype float32, found .*16", {"out": zeros(3, 3, 3, dtype="f2")}),
        (ValueError, r"state: expected shape \(1, 3, 3\)", {"state": zeros(1, 2, 3)}),
        (ValueError, "out: expected memory of its own, found an overlap with x", {"out": x}),
        (ValueError, "workspace: expected at least", {"workspace": zeros(9)}),
    ):
        with pytest.raises(error, match=message):
            forward(packed, x, **keywords)
    buffers = {"workspace": zeros(pd.workspace_size), "scratchpad": zeros(pd.scratchpad_size)}
    first, second = forward(packed, x, **buffers), forward(packed, x, **buffers)
    assert_close(library.to_host(second.y), problem.net(problem.x)[0], 1e-5)
    with pytest.raises(ValueError, match="result: expected the workspace that its forward"):
        backward(packed, x, first, first.y)


def test_a_call_that_repeats_a_good_ones_signature_is_still_checked(gpu, monkeypatch):
    to_device, to_host = libraries.on(gpu, "torch", monkeypatch)
    net, values = rp.LSTM(3, 3, seed=0), np.random.default_rng(0).normal(size=(5, 2, 3))
    on_gpu, memory = net.to("cuda"), to_device(values.astype(np.float32))
    x, h, c, out, freed = memory[:2], memory[2:3], memory[4:], memory[:2] * 0, (memory * 1)[4:]
    freed.untyped_storage().resize_(0)
    on_gpu(x, (h, c), out=out)
    for error, message, state, y in (
        (ValueError, r"state\[1\]: expected shape \(1, 2, 3\)", (h, c[:, :1]), out),
        (ValueError, "state: expected a tuple of 2", (h, c, c), out),
        (TypeError, r"state\[1\]: expected a tensor", (h, values[4:]), out),
        (RuntimeError, r"state\[1\]: expected tensors with memory", (h, freed), out),
        (ValueError, "out: expected memory of its own, found an overlap", (h, c), memory[3:]),
        (TypeError, "out: expected dtype float32", (h, c), out.double()),
    ):
        with pytest.raises(error, match=message):
            on_gpu(x, state, out=y)
    on_gpu(x.double(), (torch._neg_view(-h), memory[4:].mT.contiguous().mT), out=out)
    assert_close(to_host(out), net(values[:2], (values[2:3], values[4:]))[0], 1e-5)


def test_each_call_runs_with_the_present_values_of_its_batch_sizes(gpu, monkeypatch):
    to_device, to_host = libraries.on(gpu, "torch", monkeypatch)
    net, sizes = rp.RNN(3, 2, seed=0), np.zeros(3, np.int64)
    on_gpu, x = net.to("cuda"), np.random.default_rng(0).standard_normal((8, 3), np.float32)
    for sizes[:] in [3, 3, 1], [3, 2, 2], [3, 3, 2]:
        found = on_gpu(to_device(x[: sizes.sum()]), batch_sizes=sizes)
        assert_close(tree_map(to_host, found), net(x[: sizes.sum()], batch_sizes=sizes), 1e-5)


def test_arrays_and_weights_of_another_device_are_refused(emulator, use_device, monkeypatch):
    to_device, _ = libraries.emulated("numba", emulator, monkeypatch)
    problem = small_problem(Rnn(), 3)
    forward, _, pd = training_primitives(problem.net)
    with pytest.raises(ValueError, match="x: expected an array on cuda:0, found one elsewhere"):
        forward(
            rp.reorder(problem.net.weights, pd.weights_layout), libraries.DeviceArray(problem.x)
        )
    second = use_device(EmulatedDevice(ordinal=1))
    packed = rp.reorder(problem.net.weights, pd.weights_layout)
    with pytest.raises(
        ValueError, match="packed: expected weights on cuda:0, found them on cuda:1"
    ):
        forward(packed, problem.x)
    to_device, _ = libraries.emulated("numba", second, monkeypatch)
    with pytest.raises(ValueError, match=r"x: expected an array on cuda:0, .* on cuda:1"):
        forward(packed, to_device(problem.x))


def test_a_stream_of_steps_keeps_its_state_on_the_device(library):
    problem = small_problem(Gru(), 3, batch=1, ragged=False)
    stream = problem.net.to("cuda").stream(batch=1)
    found = [library.to_host(stream.step(library.to_device(x))) for x in problem.x]
    assert_close(np.stack(found), problem.net(problem.x)[0], 1e-5)


def test_a_stream_selects_rows_between_steps_on_the_device(library):
    problem = small_problem(Rnn(), 3, steps=2, batch=2, ragged=False)
    stream, x = problem.net.to("cuda").stream(batch=2), problem.x
    stream.step(library.to_device(x[0]))
    stream.select([1, 1])
    found = library.to_host(stream.step(library.to_device(x[1])))
    assert_close(found, problem.net(np.stack([x[0, [1, 1]], x[1]]))[0][1], 1e-5)


def test_a_stream_on_the_device_serves_clients_that_join_leave_and_move(library):
    net, rng = small_problem(Gru(), 3).net, np.random.default_rng(0)
    compare = functools.partial(assert_close, tolerance=1e-5)
    serve_clients(net.to("cuda"), net, rng, 4, compare, library.to_device, library.to_host)


def test_calls_leave_no_memory_behind(emulator):
    problem = on_cuda(small_problem(Rnn(), 2, steps=2, batch=1, ragged=False))

    def allocations_after_calls():
        problem.run()
        outputs, pullback = problem.vjp()
        pullback(*outputs)
        del pullback
        gc.collect()
        return len(emulator.memory)

    assert allocations_after_calls() == allocations_after_calls()


def test_threads_share_a_network_and_a_pickle_keeps_its_engine(gpu):
    problem = small_problem(Rnn(), 3)
    copy = replace(problem, net=pickle.loads(pickle.dumps(problem.net.to("cuda"))))
    assert copy.net.engine == "cuda"
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(lambda _: copy.run(), range(3))), [problem.run()] * 3, 1e-5)


@pytest.mark.parametrize("shift", [0, 256, -256])
def test_a_workspace_that_was_overwritten_through_another_view_is_refused(
    shift, emulator, monkeypatch
):
    to_device, _ = libraries.emulated("numba", emulator, monkeypatch)
    problem = small_problem(Rnn(), 3, ragged=False)
    forward, backward, pd = training_primitives(problem.net)
    packed, x = rp.reorder(problem.net.weights, pd.weights_layout), to_device(problem.x)
    size = pd.workspace_size
    arena = to_device(np.zeros(3 * size, np.uint8)).host
    first, beside, second = (
        forward(packed, x, workspace=libraries.DeviceArray(arena[start : start + size]))
        for start in (256, 256 + size + max(shift, 0), 256 + shift)
    )
    with pytest.raises(ValueError, match="result: expected the workspace that its forward"):
        backward(packed, x, first, first.y)
    assert_close(*(backward(packed, x, each, each.y).x.host for each in (beside, second)), 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_static_state_that_cannot_be_quantized_is_refused(library, bad):
    net, scheme = rp.LSTM(3, 3, seed=0), rp.Quantization("u8u8u8u8", 100, 128, 200)
    pd = rp.PrimitiveDesc(replace(net.desc, quantization=scheme), engine="cuda")
    forward, packed = rp.Primitive(pd), rp.reorder(net.weights, pd.weights_layout)
    x, h = (library.to_device(np.full((1, 1, 3), 128, np.uint8)) for _ in range(2))
    fine, wrong = (library.to_device(np.float32([[[0, value, 0]]])) for value in (1, bad))
    assert library.to_host(forward(packed, x, (h, fine)).y).all()
    with pytest.raises(ValueError, match=r"state\[1\]: expected finite numbers"):
        forward(packed, x, (h, wrong))


def test_weights_and_states_that_take_each_thread_several_turns(use_device):
    use_device(EmulatedDevice(replace(TINY, cores=1)))
    check_training(small_problem(MinGru(), 260, steps=1, batch=1, width=35, ragged=False))

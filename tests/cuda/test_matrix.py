"""Recurrences with an inner axis compute on CUDA what they do on the CPU."""

import numpy as np
import pytest
import torch

import rnnprims as rp
from rnnprims.cuda.codegen.compiler import compile_kernel
from rnnprims.hosts import matrix_on_device
from rnnprims.torch import Recurrent, linear_attention, matrix, scan, selective_scan
from tests.cuda import libraries
from tests.cuda.emulator.device import EmulatedDevice
from tests.support.inner_axis import Echo, Memory, memory_problem, through_vjp
from tests.support.state_space import assert_agree, attention_problem, selective_problem, trained


@pytest.fixture
def to_cuda(gpu, monkeypatch):
    """Its first use sends all later calls to CUDA. It gives the device."""

    def switch():
        if not isinstance(gpu, EmulatedDevice):
            return "cuda"
        libraries.emulated("torch", gpu, monkeypatch)
        monkeypatch.setattr(matrix, "_bind", matrix._bind.__wrapped__)
        return "cpu"

    torch.manual_seed(0)
    return switch


@pytest.mark.parametrize(
    ("function", "problem", "dtype", "tolerance"),
    [
        (selective_scan, lambda: selective_problem(2, 4, 2, 5, 2), torch.float32, 1e-5),
        (linear_attention, lambda: attention_problem(1, 5, (1, 1, 2), 2, 3), torch.float64, 1e-12),
        (linear_attention, lambda: attention_problem(1, 1, (2, 1, 1), 3, 33), torch.float16, 1e-3),
    ],
)
def test_results_and_gradients_are_the_cpus(to_cuda, function, problem, dtype, tolerance):
    expected = trained(function, given := problem(), dtype)
    assert_agree(trained(function, given, to_cuda(), dtype), expected, tolerance)


def test_a_step_in_reverse_with_lengths_and_a_state_that_has_no_units(to_cuda):
    def step(carry, x):
        S, n = 0.5 * carry[0] + x[0][:, :, None] * x[1][:, None], carry[1].tanh() + x[0]
        return (S, n), (S * n[:, :, None]).sum(1)

    def run(S, n, k, v):
        last, ys = scan(step, (S, n), (k, v), reverse=True, lengths=[3, 1])
        return ys, *last

    shapes = {"S": (2, 2, 3), "n": (2, 2), "k": (3, 2, 2), "v": (3, 2, 3)}
    expected = trained(run, given := {name: torch.randn(shape) for name, shape in shapes.items()})
    assert_agree(trained(run, given, to_cuda()), expected, 1e-5)


@pytest.mark.parametrize("library", ["numpy", "numba"])
def test_a_cell_with_an_inner_axis(gpu, monkeypatch, library):
    net, lengths = rp.Network(Memory(2, 2, 3), 2, 2, dtype="float64", seed=0), [2, 1]
    expected = through_vjp(net, *(problem := memory_problem(net, 2, 2)), lengths=lengths)
    there = back = np.asarray
    if library != "numpy":
        there, back = libraries.on(gpu, library, monkeypatch)
    moved = [tuple(map(there, each)) if type(each) is tuple else there(each) for each in problem]
    found = through_vjp(net.to("cuda"), *moved, lengths=lengths)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(back(ours), theirs, 1e-10, 1e-12, strict=True)


def test_such_a_cell_fills_each_output_that_it_is_given(gpu, monkeypatch):
    monkeypatch.setattr("rnnprims.conf.chain.SpanCutter._most_steps", lambda *_: 1)
    net, x = rp.Network(Echo(), 4, 4, dtype="float64", seed=0), np.ones((2, 1, 4))
    net.to("cuda")(x, value=x[..., 1:], out=(out := (np.zeros((2, 1, 3)), np.zeros((2, 1, 3)))))
    np.testing.assert_allclose(out, net(x, value=x[..., 1:])[0], 1e-10)


def test_a_chains_backward_is_on_the_stream_of_its_own_call(emulator, monkeypatch):
    to_device, _ = libraries.emulated("cupy", emulator, monkeypatch)
    current = {"stream": 0xA}
    interface = property(lambda array: array.host.__array_interface__ | current)
    monkeypatch.setattr(libraries.CupyArray, "__cuda_array_interface__", interface)
    x = to_device(np.ones((2, 2, 3), np.float32))
    results, pullback = rp.Network(Echo(), 3, 3, seed=0).to("cuda").vjp(x, value=x)
    pullback(*results)
    emulator.log.clear()
    current["stream"] = 0xB
    pullback(*results)
    assert {stream for name, stream in emulator.log if name != "order"} == {0xB}


def test_a_module_with_an_inner_axis(gpu, monkeypatch):
    def run(module, x, cue):
        y, state = module(x, cue=cue)
        return y, *state, *torch.autograd.grad(y.square().sum(), [*module.parameters()])

    module, given = Recurrent(Memory(2, 2, 3), 2, 2).double(), torch.randn(2, 1, 3).double()
    expected, device = run(module, given[..., :2], given[..., 2]), "cuda"
    if isinstance(gpu, EmulatedDevice):
        libraries.emulated_torch_modules(gpu, monkeypatch)
        monkeypatch.setattr(matrix, "_bind", matrix._bind.__wrapped__)
        device = "cpu"
    given = given.to(device)
    assert_agree(run(module.to(device), given[..., :2], given[..., 2]), expected, 1e-10)


def test_a_warp_takes_tile_after_tile_if_scratch_is_short(to_cuda, monkeypatch):
    monkeypatch.setattr(matrix_on_device, "_FREE_BYTES", 0)
    expected = trained(linear_attention, given := attention_problem(2, 2, (1, 1, 1), 2, 2))
    assert_agree(trained(linear_attention, given, to_cuda()), expected, 1e-5)


def test_both_passes_take_bfloat16_and_compile_without_spills(emulator, monkeypatch):
    given = attention_problem(1, 2, (1, 1, 1), 2, 2)
    expected = trained(linear_attention, given, torch.bfloat16)
    libraries.emulated("torch", emulator, monkeypatch)
    monkeypatch.setattr(matrix, "_bind", matrix._bind.__wrapped__)
    assert_agree(trained(linear_attention, given, torch.bfloat16), expected, 1e-2)
    assert len(emulator.loaded) == 2
    for kernel in emulator.loaded:
        assert " 0 bytes spill stores" in compile_kernel(kernel, "sm_90").log

"""Small kernels on the driver layer alone: the probe, and the constants of the cost model.

A constant is what one more turn of a loop costs, in the SM's own clocks, so neither the launch nor
the clock rate enters it. Each turn takes the last one's result, so turns cannot overlap. Only a
launch is timed by the host.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cuda import pathfinder

from perf.gpu.runner import emit
from rnnprims.cuda import cost
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, kernel, unrolled
from rnnprims.cuda.codegen.ptx import VECTOR, WARP
from rnnprims.cuda.kernels import int8
from rnnprims.cuda.kernels.formats import format_of
from rnnprims.cuda.kernels.on_chip import finish_copies
from rnnprims.cuda.runtime import driver
from rnnprims.cuda.runtime.memory import DEFAULT_STREAM, Buffer
from rnnprims.cuda.runtime.recording import Recording

TURNS, SAMPLES = 512, 5
REPEATS = 32  # of a short operation in one turn, so that the loop's branch counts for little
THREADS = 256  # of a typical persistent block

_real = np.float32
_SOURCE = Path(__file__).read_text()  # for the keys: the kernel cache knows only the library's
_CHAINS = 4  # independent products that each warp has in flight
_FETCHES = 8  # vectors that each thread has in flight

# Takes (value, memory, turn) and returns the next value. `memory` starts as zeros.
Turn = Callable[[Any, Any, Any], Any]


def _launch(entry: CudaKernel, blocks: int, array: np.ndarray, *arguments: int) -> np.ndarray:
    """Runs a kernel whose first parameter is a copy of `array`, and returns what it left there."""
    gpu, result = driver.current_device(), np.empty_like(array)
    buffer, recording = Buffer.holding(gpu, array), Recording(gpu)
    with gpu:
        recording.launch(entry, (1, blocks), buffer.address, *arguments)
        recording.replay((), DEFAULT_STREAM)
        gpu.download(result, buffer.address, DEFAULT_STREAM)
        gpu.synchronize(DEFAULT_STREAM)
    return result


_tanh = unrolled(lambda x: ptx.function("tanh", x))


@kernel(_SOURCE, WARP)
def tanh_in_place(values: int) -> None:
    address = values + 4 * ptx.thread_index()
    ptx.store(address, _tanh(ptx.load(_real, address)))


def probe() -> None:
    """Compiles and runs one small kernel, which takes libnvvm, libdevice and the driver."""
    target, x = driver.current_device().target, np.linspace(-2, 2, WARP, dtype=_real)
    row = {"name": target.device_name, "architecture": target.name, "SMs": target.cores}
    emit("Device", row | {"libnvvm": pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path})
    if not np.allclose(found := _launch(tanh_in_place, 1, x), np.tanh(x), 0, 1e-6):
        sys.exit(f"probe: expected tanh of {x[0]} to be {np.tanh(x[0])}, found {found[0]}")


def _loop(turn: Turn, threads: int, shared_bytes: int, cooperative: bool) -> CudaKernel:
    @kernel((_SOURCE, turn.__name__, threads, REPEATS), threads, shared_bytes, cooperative)
    def timed_loop(results: int, memory: int, turns: int) -> None:
        thread, block = ptx.thread_index(), ptx.block_index()[1]
        own = results + 8 * (ptx.grid_size()[1] + block * threads + thread)
        value, start = ptx.load(_real, own), ptx.clock()
        for index in range(turns):
            value = turn(value, memory, index)
        ptx.store(own, value)
        ptx.store(results + 8 * block, ptx.clock() - start, thread == 0)

    return timed_loop


def clocks_per_turn(
    turn: Turn, threads: int = WARP, blocks: int = 1, shared: int = 0, cluster: int = 1
) -> float:
    """The difference between loops of two lengths, in the slowest block."""
    entry, gpu = _loop(turn, threads, shared, blocks > cluster), driver.current_device()
    entry = replace(entry, key=f"{entry.key} {cluster}", cluster=cluster)

    def clocks(turns: int) -> int:
        memory = Buffer.holding(gpu, np.zeros(max(shared, VECTOR), np.uint8))
        results = np.zeros(blocks * (1 + threads), np.int64)  # the clocks, and then the values
        return int(_launch(entry, blocks, results, memory.address, turns)[:blocks].max())

    return statistics.median(clocks(2 * TURNS) - clocks(TURNS) for _ in range(SAMPLES)) / TURNS


@unrolled
def _fma(value: Any, memory: Any, turn: Any) -> Any:
    for _ in range(REPEATS):
        value = ptx.fma(value, value, _real(0.125))
    return value


@unrolled
def _shuffle(value: Any, memory: Any, turn: Any) -> Any:
    for _ in range(REPEATS):
        value = value + ptx.exchange([value], 1)[0]
    return value


def _products(value: Any, chains: int) -> Any:
    """Each chain is `REPEATS` dependent TF32 products."""
    factors = ptx.round_factors("tf32", [value] * 4)
    totals = [(value + _real(chain),) * 4 for chain in range(chains)]
    for _ in range(REPEATS):
        totals = ptx.mma("tf32", [(factors, factors[:2], total) for total in totals])
    return sum((total[0] for total in totals[1:]), totals[0][0]) * _real(0)


@unrolled
def _one_chain(value: Any, memory: Any, turn: Any) -> Any:
    return _products(value, 1)


@unrolled
def _several_chains(value: Any, memory: Any, turn: Any) -> Any:
    return _products(value, _CHAINS)


@unrolled
def _l2_load(value: Any, memory: Any, turn: Any) -> Any:
    word = 0
    for _ in range(REPEATS):
        word = ptx.arrivals(memory + word)  # an acquire, which L1 cannot serve
    return ptx.select(word > 0, _real(1), value)


@unrolled
def _hand_over(value: Any, memory: Any, turn: Any) -> Any:
    buffer, thread = (turn & 1) * 4 * THREADS, ptx.thread_index()
    ptx.store_shared(buffer + 4 * thread, value)
    ptx.sync_threads()
    return ptx.load_shared(_real, buffer + 4 * (thread ^ WARP))


@unrolled
def _lstm(value: Any, memory: Any, turn: Any) -> Any:
    i, f, g, o = (value + _real(bias) for bias in (0.1, 0.2, 0.3, 0.4))
    c = ptx.logistic(f) * value + ptx.logistic(i) * ptx.function("tanh", g)
    return ptx.logistic(o) * ptx.function("tanh", c)


@unrolled
def _quantize(value: Any, memory: Any, turn: Any) -> Any:
    values = [e for i in range(4) for e in ptx.load_shared_vector(_real, ptx.fresh(i * VECTOR))]
    largest = int8.largest_of(value, values)
    words = int8.quantize(format_of("float32", "int8"), int8.Scheme(0, 0), largest, values)
    return ptx.convert(_real, ptx.dot_bytes(words, words, np.int32(0)))


@unrolled
def _fetch(value: Any, memory: Any, turn: Any) -> Any:
    """Every block copies the same rows from L2, as a team's blocks do."""
    for index in range(_FETCHES):
        offset = (ptx.thread_index() + index * THREADS) * VECTOR
        ptx.start_copy(VECTOR, offset, memory + offset, VECTOR)
    finish_copies()
    return value


@unrolled
def _barrier(value: Any, memory: Any, turn: Any) -> Any:
    is_first = ptx.thread_index() == 0
    ptx.sync_threads()
    ptx.arrive(memory, is_first)
    ptx.spin(lambda: ptx.arrivals(memory) >= (turn + 1) * ptx.grid_size()[1], is_first)
    ptx.sync_threads()
    return value


@unrolled
def _send(value: Any, memory: Any, turn: Any) -> Any:
    """Each block of a pair sends the other a vector. Shared memory has two, and two barriers."""
    is_first, barrier = ptx.thread_index() == 0, (turn & 1) * 8 + 2 * VECTOR

    def set_up() -> tuple[()]:
        for address in (2 * VECTOR, 2 * VECTOR + 8):
            ptx.init_barrier(address, is_first)
        ptx.sync_cluster()
        return ()

    ptx.branch(turn == 0, set_up, ())
    ptx.expect_bytes(barrier, VECTOR, is_first)
    ptx.sync_threads()
    vector = ptx.round_factors("tf32", [value] * 4)
    ptx.send_vector(ptx.block_index()[1] ^ 1, (turn & 1) * VECTOR, barrier, vector, is_first)
    ptx.wait_for_bytes(barrier, turn >> 1 & 1)
    return ptx.load_shared(_real, (turn & 1) * VECTOR)


def _clocks_per_launch() -> float:
    """For empty kernels in one stream, so the host's time if that is longer than the GPU's.
    The clock rate comes from a kernel's own count over a long loop."""
    gpu, entry = driver.current_device(), _loop(_fma, WARP, 0, False)
    counted = np.zeros(1 + WARP, np.int64)
    results = Buffer.holding(gpu, counted)

    def seconds(launches: int, turns: int) -> float:
        recording, samples = Recording(gpu), []
        with gpu:
            for _ in range(launches):
                recording.launch(entry, (1,), results.address, 0, turns)
            for _ in range(SAMPLES):
                start = time.perf_counter()
                recording.replay((), DEFAULT_STREAM)
                gpu.synchronize(DEFAULT_STREAM)
                samples.append(time.perf_counter() - start)
            gpu.download(counted, results.address, DEFAULT_STREAM)
            gpu.synchronize(DEFAULT_STREAM)
        return min(samples)

    launch_seconds, loop_seconds = seconds(TURNS, 0) / TURNS, seconds(1, TURNS * TURNS)
    return launch_seconds * int(counted[0]) / loop_seconds


def measure_constants() -> None:
    """Emits each under its name in rnnprims/cuda/cost.py. The one that could hang is last."""

    def report(constant: str, measures: str, value: float) -> None:
        emit("Constants", {"constant": constant, "measures": measures, "value": value})

    cores = driver.current_device().target.cores
    for constant, measures, turn in (
        ("_FMA_LATENCY", "clocks of a dependent FMA", _fma),
        ("_SHUFFLE_LATENCY", "clocks of a shuffle and its sum", _shuffle),
        ("_MMA_LATENCY", "clocks of a dependent mma.sync", _one_chain),
        ("_LATENCY", "clocks of an acquiring load from L2", _l2_load),
    ):
        report(constant, measures, clocks_per_turn(turn) / REPEATS)
    clocks = clocks_per_turn(_several_chains, 2 * cost.SCHEDULERS * WARP) / (2 * _CHAINS * REPEATS)
    report("_MMA", "clocks between two mma.sync of one scheduler", clocks)
    clocks = clocks_per_turn(_hand_over, THREADS, shared=8 * THREADS)
    report("_BLOCK_BARRIER", "clocks of a store, a barrier and a load in shared memory", clocks)
    report("_EQUATIONS", "clocks of an LSTM's equations", clocks_per_turn(_lstm))
    # The model counts this one in instructions. Eight warps keep each of four schedulers issuing.
    clocks = clocks_per_turn(_quantize, 32 * WARP, shared=4 * VECTOR) / 8
    report("_QUANTIZATION", "issue clocks to load, quantize and multiply 16 values", clocks)
    fetched = _FETCHES * THREADS * VECTOR
    clocks = clocks_per_turn(_fetch, THREADS, cores, fetched)
    report("_L2_BYTES_PER_CLOCK", f"bytes a clock into each of {cores} SMs", fetched / clocks)
    report("_LAUNCH", "clocks of a launch, one of many in a stream", _clocks_per_launch())
    if driver.current_device().target.cluster_blocks > 1:
        clocks = clocks_per_turn(_send, THREADS, 2, 3 * VECTOR, cluster=2)
        report("_CLUSTER_BARRIER", "clocks of an exchange in a cluster", clocks)
    for blocks in sorted({min(size, cores) for size in (2, 8, 32, 64, cores)}):
        clocks = clocks_per_turn(_barrier, THREADS, blocks)
        report("_TEAM_BARRIER", f"clocks of a barrier among {blocks} blocks", clocks)

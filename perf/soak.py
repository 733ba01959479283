"""Mixed calls from many threads, with forks, for a fixed time: `python -m perf.soak --help`.

Every result is compared with the one that a single thread gave at the start, which was itself
compared with the float64 reference. Before that, new processes make their first calls beside a
3 GiB array, while another thread forks. The status is 1 after a wrong result, a hang or a leak.
"""

import argparse
import faulthandler
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
import psutil

import rnnprims as rp
from rnnprims import reference

HANG_SECONDS = 60
ALLOWED_GROWTH = 0.05  # of the resident set, from the second quarter of the run to the last
CASES_PER_NETWORK = 24

Arrays = list[np.ndarray]


@dataclass
class Case:
    name: str
    run: Callable[[], tuple[Arrays, Arrays]]  # what must keep its bits, and weight gradients
    expected: tuple[Arrays, Arrays]

    def check(self) -> None:
        (exact, summed), (expected_exact, expected_summed) = self.run(), self.expected
        same = all(map(np.array_equal, exact, expected_exact))
        if not (same and all(map(_is_close, summed, expected_summed))):
            raise AssertionError(f"wrong result: {self.name}")


def _is_close(found: np.ndarray, expected: np.ndarray, tolerance: float = 1e-4) -> bool:
    return np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=1)


def _flat(first: np.ndarray, state: np.ndarray | tuple[np.ndarray, ...]) -> Arrays:
    return [first, *(state if isinstance(state, tuple) else [state])]


def _networks() -> Iterator[rp.Network]:
    yield rp.RNN(3, 17, 3, direction="r2l", dtype="float64", seed=0)
    yield rp.LSTM(40, 256, seed=1)
    yield rp.LSTM(33, 70, 2, direction="bi_concat", peephole=True, proj_size=19, seed=2)
    yield rp.GRU(64, 130, 2, direction="bi_sum", seed=3)
    yield rp.GRU(20, 200, linear_before_reset=False, seed=4).astype("bfloat16")
    yield rp.LSTM(80, 320, 2, seed=5).quantize()


def _case(net: rp.Network, rng: np.random.Generator) -> Case:
    desc = net.desc
    kinds = ["inference", "ragged"]
    kinds += ["streaming"] * (desc.direction == "l2r") + ["training"] * (not desc.weights_dtype)
    kind, steps, batch = rng.choice(kinds), *(int(2 ** rng.uniform(0, top)) for top in (6, 5.5))
    x = rng.standard_normal((steps, batch, desc.input_size)).astype(desc.dtype)
    lengths = rng.integers(0, steps + 1, batch) if kind in ("ragged", "training") else None

    def run() -> tuple[Arrays, Arrays]:
        if kind == "streaming":
            stream = net.stream(batch)
            return _flat(np.stack([stream.step(frame) for frame in x]), stream.state), []
        if kind != "training":
            return _flat(*net(x, lengths=lengths)), []
        outputs, pullback = net.vjp(x, lengths=lengths)
        grads = pullback(*outputs)
        weights = [array for cell in grads.weights for array in cell.values()]
        return _flat(*outputs) + _flat(grads.x, grads.state), weights

    case = Case(f"{kind} of {net} on {x.shape}", run, run())
    tolerance = 0.03 if "int8" in (desc.weights_dtype or ()) else 1e-5
    exact = _flat(*reference.forward(desc, net.weights, x, lengths=lengths))
    if not all(_is_close(*pair, tolerance) for pair in zip(case.expected[0], exact, strict=False)):
        raise AssertionError(f"differs from the reference: {case.name}")
    return case


def _in_child(*checks: Callable[[], None]) -> None:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads
        child = os.fork()
    if child == 0:
        signal.alarm(HANG_SECONDS // 2)
        try:
            for check in checks:
                check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise AssertionError(f"a forked child ended with status {status}")


def first_use(seed: int) -> None:
    """For a new process. It loads four kinds of kernel, and forks at random moments meanwhile."""
    held, rng = np.empty(3 << 30, np.uint8), random.Random(seed)
    faulthandler.dump_traceback_later(3 * HANG_SECONDS, exit=True)

    def load_kernels() -> None:
        x = np.ones((3, 2, 5))
        lstm, gru = rp.LSTM(5, 7, seed=0), rp.GRU(5, 7, dtype="float64", seed=0)
        found = lstm(x)[0], gru.vjp(x)[0][0], lstm.quantize()(x)[0], gru.astype("bfloat16")(x)[0]
        for net, y in zip([lstm, gru] * 2, found, strict=True):
            if not _is_close(y, reference.forward(net.desc, net.weights, x)[0], 0.03):
                raise AssertionError(f"differs from the reference: {net}")

    with ThreadPoolExecutor(1) as executor:
        loading = executor.submit(load_kernels)
        while wait([loading], rng.uniform(0, 0.1)).not_done:
            _in_child(load_kernels)
        loading.result()
    del held


def soak(seconds: float, callers: int, seed: int) -> tuple[int, int, list[int]]:
    """The number of checked calls and of forks, and the resident bytes over time."""
    rng, most_threads = np.random.default_rng(seed), 2 * rp.get_num_threads() + 1
    rp.set_num_threads(1)
    cases = [_case(net, rng) for net in _networks() for _ in range(CASES_PER_NETWORK)]
    stop, counts, resident = threading.Event(), [0] * callers, []

    def call(caller: int) -> None:
        own = np.random.default_rng([seed, caller])
        try:
            while not stop.is_set():
                cases[own.integers(len(cases))].check()
                counts[caller] += 1
                if own.random() < 0.01:  # let workers fall asleep, and other callers have them
                    time.sleep(0.05)
        finally:
            stop.set()

    with ThreadPoolExecutor(callers) as executor:
        futures = [executor.submit(call, caller) for caller in range(callers)]
        deadline, watched = time.monotonic() + seconds, [-1] * callers
        try:
            while time.monotonic() < deadline and not stop.wait(0.05):
                if all(now > before for now, before in zip(counts, watched, strict=True)):
                    watched = counts.copy()
                    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                rp.set_num_threads(int(rng.integers(1, most_threads + 1)))
                _in_child(*(cases[index].check for index in rng.integers(len(cases), size=3)))
                resident.append(psutil.Process().memory_info().rss)
        finally:
            stop.set()
    faulthandler.cancel_dump_traceback_later()
    for future in futures:
        future.result()
    return sum(counts), len(resident), resident


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--threads", type=int, default=8, help="how many call at once")
    parser.add_argument("--starts", type=int, default=200, help="how many new processes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not (arguments.seconds > 0 and arguments.threads > 0):
        parser.error("expected positive --seconds and --threads")
    if min(arguments.seed, arguments.starts) < 0:
        parser.error("expected a --seed and --starts of 0 or more")
    faulthandler.enable()
    for seed in range(arguments.seed, arguments.seed + arguments.starts):
        code = f"from perf.soak import first_use; first_use({seed})"
        subprocess.run([sys.executable, "-c", code], check=True)
    print(f"{arguments.starts} new processes loaded their kernels", flush=True)
    calls, forks, resident = soak(arguments.seconds, arguments.threads, arguments.seed)
    print(f"{calls:,} calls and {forks:,} forks gave right results")
    if arguments.seconds < 60:
        print("memory: not judged in less than a minute, while caches still fill")
        return 0
    _, early, _, late = (statistics.median(part) for part in np.array_split(resident, 4))
    print(f"memory: {early / 1e6:.1f} MB in the second quarter, {late / 1e6:.1f} MB in the last")
    return int(late > early * (1 + ALLOWED_GROWTH))


if __name__ == "__main__":
    sys.exit(main())

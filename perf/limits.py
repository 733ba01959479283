"""What the hardware allows: its peak rate of multiply-adds, and its read bandwidth.

Both come from loops of LLVM IR that share nothing with the kernels that they judge.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from threading import Barrier

import llvmlite.binding as llvm
import numpy as np

from perf import report
from perf.report import Row, show
from perf.shapes import Shape
from perf.timing import wait_until_idle

_BLOCK = 4096  # bytes that are always read in order
_BURST_SECONDS = 0.003

# Each repeat adds a product to each of several independent sums.
_MULTIPLY_ADD = """
declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})
define void @multiply_add(ptr %data, i64 %repeats) {{
entry:
  %factor = load volatile {vector}, ptr %data
  {starts}
  br label %loop
loop:
  %done = phi i64 [0, %entry], [%done.next, %loop]
  {sums}
  {products}
  %done.next = add i64 %done, 1
  %more = icmp ult i64 %done.next, %repeats
  br i1 %more, label %loop, label %exit
exit:
  {stores}
  ret void
}}
"""

# Each repeat reads every block. With %turn_back = 1, odd repeats start from the last block.
_READ_BLOCKS = """
define void @read_blocks(ptr %data, i64 %blocks, i64 %turn_back, i64 %repeats) {{
entry:
  %last = sub i64 %blocks, 1
  br label %repeat
repeat:
  %done = phi i64 [0, %entry], [%done.next, %repeat.end]
  %parity = and i64 %done, %turn_back
  %backward = trunc i64 %parity to i1
  br label %block
block:
  %index = phi i64 [0, %repeat], [%index.next, %block]
  %mirrored = sub i64 %last, %index
  %chosen = select i1 %backward, i64 %mirrored, i64 %index
  %first = getelementptr [{block} x i8], ptr %data, i64 %chosen
  {addresses}
  {loads}
  %index.next = add i64 %index, 1
  %more.blocks = icmp ult i64 %index.next, %blocks
  br i1 %more.blocks, label %block, label %repeat.end
repeat.end:
  %done.next = add i64 %done, 1
  %more = icmp ult i64 %done.next, %repeats
  br i1 %more, label %repeat, label %exit
exit:
  ret void
}}
"""


class _Loops:
    """The two loops, compiled for this CPU. ctypes calls them without the GIL."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        self.lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
        self.sums = 24 if features.get("neon") else 12  # enough to hide the latency
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=3
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(self._source()), machine)
        self._engine.finalize_object()
        self.multiply_add = self._function("multiply_add", integers=1)
        self.read_blocks = self._function("read_blocks", integers=3)

    def _function(self, name: str, integers: int) -> Callable[..., None]:
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * integers)
        return kind(self._engine.get_function_address(name))

    def _source(self) -> str:
        v, vectors = f"<{self.lanes} x float>", _BLOCK // (4 * self.lanes)
        fma = f"call {v} @llvm.fmuladd.v{self.lanes}f32"

        def unroll(line: str, count: int = self.sums) -> str:
            return "\n".join(line.replace("#", str(i)) for i in range(count))

        return _MULTIPLY_ADD.format(
            vector=v,
            lanes=self.lanes,
            starts=unroll(f"%start# = load volatile {v}, ptr %data"),
            sums=unroll(f"%sum# = phi {v} [%start#, %entry], [%next#, %loop]"),
            products=unroll(f"%next# = {fma}({v} %factor, {v} %factor, {v} %sum#)"),
            stores=unroll(f"store volatile {v} %next#, ptr %data"),
        ) + _READ_BLOCKS.format(
            block=_BLOCK,
            addresses=unroll(f"%at# = getelementptr {v}, ptr %first, i64 #", vectors),
            loads=unroll(f"%value# = load volatile {v}, ptr %at#", vectors),
        )


_loops = cache(_Loops)


class Shares:
    """Gives rows their share of the limit: no call beats the time of its multiply-adds, or that
    of reading its weights."""

    COLUMNS = show(report.giga, "FLOP/s") | show(report.share, "of limit") | show(str, "limit")

    def __init__(self) -> None:
        self.peaks: dict[int, float] = {}  # by the number of threads
        self._noted: list[tuple[Row, float, float]] = []

    def note(self, row: Row, shape: Shape, seconds: float, training: bool = False) -> None:
        """As soon as it is timed. A shared machine is at its best only now and then, so the peak
        is sought throughout. Backward has two products for each of forward's, and one more read."""
        threads = row["threads"]
        self.peaks[threads] = max(self.peaks.get(threads, 0), fma_peak(threads))
        row["working set"] = shape.working_set
        row["bandwidth"] = read_bandwidth(shape.working_set, threads)
        flops, read = shape.flops * (1 + 2 * training), shape.bytes_read * (1 + training)
        self._noted.append((row, flops / seconds, read / seconds))

    def fill_in(self) -> None:
        for row, flops, read in self._noted:
            of_peak, of_bandwidth = flops / self.peaks[row["threads"]], read / row["bandwidth"]
            row |= {"FLOP/s": flops, "of FMA peak": of_peak, "of bandwidth": of_bandwidth}
            row["of limit"] = max(of_peak, of_bandwidth)
            is_fma = of_peak >= of_bandwidth
            row["limit"] = "FMA" if is_fma else f"{report.giga(row['bandwidth'])}B/s"


def fma_peak(threads: int) -> float:
    """Float32 operations a second over all threads; a multiply-add counts as two."""
    loops = _loops()
    zeros = [_buffer(_BLOCK) for _ in range(threads)]
    runs = [partial(loops.multiply_add, data.ctypes.data) for data in zeros]
    return 2 * loops.lanes * loops.sums * _best_rate(runs)


def read_bandwidth(working_set: int, threads: int) -> float:
    """Bytes a second when threads read their shares of `working_set` bytes again and again.

    They read in one direction or back and forth, whichever is faster. What was read last is still
    in the nearest caches, so the second way gains where a share is too large for those.
    """
    blocks = -(-working_set // (threads * _BLOCK))
    shares = [_buffer(blocks * _BLOCK) for _ in range(threads)]
    rates = (
        _best_rate([partial(_loops().read_blocks, s.ctypes.data, blocks, back) for s in shares])
        for back in (0, 1)
    )
    return blocks * _BLOCK * max(rates)


def _buffer(size: int) -> np.ndarray:
    """Aligned zeros, which are written so that no two pages share their memory."""
    raw = np.full(size + 64, 0, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


def _best_rate(runs: Sequence[Callable[[int], None]], bursts: int = 5) -> float:
    """Repeats a second, summed over one thread for each run, in the best of a few bursts."""
    barrier = Barrier(len(runs))

    def burst(run: Callable[[int], None], repeats: int) -> tuple[float, float]:
        barrier.wait()
        start = time.perf_counter()
        run(repeats)
        return start, time.perf_counter()

    wait_until_idle()
    repeats = 1
    while True:
        start = time.perf_counter()
        runs[0](repeats)
        if time.perf_counter() - start > _BURST_SECONDS:
            break
        repeats *= 2
    durations = []
    with ThreadPoolExecutor(len(runs)) as pool:
        for _ in range(bursts):
            starts, ends = zip(*pool.map(burst, runs, [repeats] * len(runs)), strict=True)
            durations.append(max(ends) - min(starts))
    return len(runs) * repeats / min(durations)

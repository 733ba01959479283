"""The emulator can tell: without any one of its barriers, a kernel fails."""

import linecache
import sys

import pytest

from rnnprims.cells import LayerNormGru, Rnn
from rnnprims.cuda import conf, tiling
from rnnprims.cuda.codegen import ptx
from tests.cuda.emulator.launch import Launch
from tests.cuda.emulator.memory import Fault
from tests.cuda.parity import check_training, on_cuda, small_problem

pytestmark = pytest.mark.usefixtures("emulator")


def problem():
    return small_problem(Rnn(), 6, width=70, steps=2, batch=3, direction="bi_sum", ragged=False)


def skip(monkeypatch, instruction, caller, nth=0):
    """Leaves out the nth use of an instruction in the function of this name."""
    twin = getattr(Launch, instruction)

    def maybe(self, *arguments):
        frame = sys._getframe(1)
        if frame.f_code.co_qualname.endswith(caller):
            source = linecache.getlines(frame.f_code.co_filename)
            earlier = source[frame.f_code.co_firstlineno : frame.f_lineno - 1]
            if sum(f"ptx.{instruction}(" in line for line in earlier) == nth:
                return sys.maxsize
        return twin(self, *arguments)

    monkeypatch.setattr(Launch, instruction, maybe)


@pytest.mark.parametrize(
    ("kernels", "instruction", "caller", "nth"),
    [
        ("grid", "arrivals", "GridTeam.wait.<locals>.<lambda>", 0),
        ("grid", "sync_threads", "GridTeam.arrive", 0),
        ("grid", "sync_threads", "GridTeam.wait", 0),
        ("grid", "sync_threads", "GridTeam.operand", 0),
        ("cluster", "sync_cluster", "ClusterTeam.set_up", 0),
        ("cluster", "sync_threads", "ClusterTeam.arrive", 0),
        ("cluster", "wait_for_bytes", "ClusterTeam.wait", 0),
        ("block", "sync_threads", "BlockTeam.set_up", 0),
        ("block", "sync_threads", "BlockTeam.arrive", 0),
        ("step", "sync_threads", "pipeline.<locals>.run", 0),
        ("step", "sync_threads", "input_gradient", 0),
        ("step", "sync_threads", "sum_columns", 0),
    ],
)
def test_a_missing_barrier_is_a_race(kernels, instruction, caller, nth, use_family, monkeypatch):
    use_family(kernels)
    if kernels == "grid":  # one team with several tiles
        choose = conf.persistent_tiling
        monkeypatch.setattr(tiling.PersistentTiling, "groups", lambda *_: 1)
        monkeypatch.setattr(conf, "persistent_tiling", lambda *a: choose(*a[:4], 1, a[5]))
    skip(monkeypatch, instruction, caller, nth)
    with pytest.raises(Fault, match="race in"):
        check_training(problem())


@pytest.mark.parametrize(
    ("kernels", "caller", "nth"),
    [
        ("block", "Warps.reduce", 0),
        ("step", "recurrent_step_gemm", 0),
        ("step", "recurrent_step_gemm", 1),
    ],
)
def test_so_is_one_on_the_tensor_cores(
    kernels, caller, nth, use_family, use_tensor_cores, monkeypatch
):
    use_family(kernels)
    skip(monkeypatch, "sync_threads", caller, nth)
    with pytest.raises(Fault, match="race in"):
        on_cuda(small_problem(Rnn(), 6, steps=2, batch=5, fpmath="tf32")).run()


@pytest.mark.parametrize("nth", [0, 1])
def test_so_is_one_in_a_mean(nth, monkeypatch):
    skip(monkeypatch, "sync_threads", "_block_sums", nth)
    with pytest.raises(Fault, match="race in"):
        on_cuda(small_problem(LayerNormGru(), 33, steps=1, batch=1, ragged=False)).run()


def test_a_block_that_never_arrives_is_a_deadlock(use_family, monkeypatch):
    use_family("grid")
    skip(monkeypatch, "arrive", "GridTeam.arrive")
    with pytest.raises(Fault, match="deadlock"):
        check_training(problem())


def test_a_block_gives_up_on_one_that_never_arrives(use_family, monkeypatch):
    use_family("grid")
    skip(monkeypatch, "arrive", "GridTeam.arrive")
    monkeypatch.setattr(ptx, "MOST_POLLS", 50)
    with pytest.raises(Fault, match="trap"):
        check_training(problem())


def test_a_copy_that_is_not_waited_for_gives_wrong_results(use_family, monkeypatch):
    use_family("grid")
    skip(monkeypatch, "wait_for_copies", "finish_copies")
    with pytest.raises(AssertionError, match="nan"):
        check_training(problem())


def test_with_all_its_barriers_the_problem_passes(family):
    check_training(problem())

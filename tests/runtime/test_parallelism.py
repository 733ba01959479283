import os

import pytest
import threadpoolctl

import rnnprims as rp
from rnnprims.runtime import parallelism
from tests.support import isolation


@pytest.mark.parametrize(
    ("setting", "threads"), [("", 12), ("1", 1), ("5", 5), (" 3 ,2", 3), ("100", 12)]
)
def test_omp_num_threads_lowers_the_default(setting, threads, monkeypatch):
    monkeypatch.setattr(parallelism, "usable_cores", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert parallelism._default() == threads


@pytest.mark.parametrize("setting", ["0", "-2", "many"])
def test_a_wrong_omp_num_threads_is_a_warning(setting, monkeypatch):
    monkeypatch.setattr(parallelism, "usable_cores", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    with pytest.warns(UserWarning, match="^OMP_NUM_THREADS: "):
        assert parallelism._default() == 12


@pytest.mark.linux
@pytest.mark.parametrize(
    ("setting", "before"),
    [("1", ""), (None, "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")],
)
def test_a_new_process_honours_its_environment_and_affinity(setting, before):
    code = f"{before}\nimport rnnprims; print(rnnprims.get_num_threads())"
    assert isolation.finish(isolation.start("-c", code, env={"OMP_NUM_THREADS": setting})) == "1\n"


def test_the_count_can_be_set_beyond_the_cores():
    rp.set_num_threads(count := min(2 * os.cpu_count(), parallelism.MAX_THREADS))
    for wrong in (0, -1, 10**6, 2.0, None, True):
        with pytest.raises((TypeError, ValueError), match=r"^count: "):
            rp.set_num_threads(wrong)
    assert rp.get_num_threads() == parallelism.LIMIT[0] == count


@isolation.isolated
def test_threadpoolctl_limits_our_threads_before_any_kernel_is_loaded():
    rp.set_num_threads(4)
    with threadpoolctl.threadpool_limits(1):
        assert "threads  1 of 1" in str(rp.PrimitiveDesc(rp.RnnDesc(rp.cells.Lstm(), 512, 512)))
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        assert rp.get_num_threads() == 4
    (ours,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "rnnprims"]
    assert ours["num_threads"] == 4

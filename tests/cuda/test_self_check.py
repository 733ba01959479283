"""A persistent kernel is compared with the per-step kernel once, when a primitive is created."""

import math
import warnings

import pytest

import rnnprims as rp
from rnnprims.cells import Rnn
from rnnprims.cuda import conf, cost, search, self_check
from rnnprims.cuda.runtime.driver import LaunchRefusedError
from tests.cuda.emulator.device import EmulatedDevice
from tests.cuda.parity import check_inference, check_training, small_problem


class SkipsTheLastStep(EmulatedDevice):
    def execute(self, kernel, grid, words):
        if kernel.name.startswith("recurrence"):
            words[1] -= 1
        super().execute(kernel, grid, words)


class Refuses(EmulatedDevice):
    error = LaunchRefusedError("engine: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    def launch(self, kernel, function, grid, *others):
        if kernel.name.startswith("recurrence") and self.objects_to(grid):
            raise self.error
        super().launch(kernel, function, grid, *others)

    def objects_to(self, grid):
        return True


class RefusesAFullGrid(Refuses):
    def objects_to(self, grid):
        return math.prod(grid) == self.target.cores


class RefusesClusters(EmulatedDevice):
    def launch(self, kernel, *others):
        if kernel.cluster > 1:
            raise LaunchRefusedError("engine: CUDA_ERROR_INVALID_CLUSTER_SIZE")
        super().launch(kernel, *others)


class Traps(Refuses):
    error = RuntimeError("engine: CUDA_ERROR_LAUNCH_FAILED")


def recurrent_kernels(device):
    return {name for name, _ in device.log if name.startswith("recurren")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prop_kind", ["forward_inference", "backward"])
@pytest.mark.parametrize("persistent", ["block", "cluster", "grid"])
def test_a_sound_kernel_is_checked_once(persistent, prop_kind, use_device, use_family):
    device = use_device(EmulatedDevice(), check=True)
    use_family(persistent)
    rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 3, 4, steps=5), prop_kind, "cuda"))
    assert len(recurrent_kernels(device)) == 2
    device.log.clear()
    rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 7, 4, 2, steps=9), prop_kind, "cuda"))
    assert not recurrent_kernels(device)


class RoundsWrongly(EmulatedDevice):
    """One of the persistent kernel's 16-bit results is a few units in the last place off."""

    is_wrong = False

    def execute(self, kernel, grid, words):
        super().execute(kernel, grid, words)
        self.is_wrong |= kernel.name.startswith("recurrence")

    def download(self, array, address, stream):
        super().download(array, address, stream)
        if self.is_wrong and array.itemsize == 2:
            array.reshape(-1).view("u2")[abs(array).argmax()] += 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_results_may_differ_only_by_their_rounding(dtype, use_device):
    def fault_on(device):
        desc = rp.RnnDesc(Rnn(), 8, 8, steps=5)
        plain = conf.configure(desc, device.target, "forward_training", "block")
        narrow = conf.for_one_pass(plain, dtype, "", dtype)
        return self_check._find_fault(narrow, "float32", narrow.kernels, use_device(device))

    assert fault_on(EmulatedDevice()) is None
    assert fault_on(RoundsWrongly()) == "gave wrong results"


@pytest.mark.parametrize(
    ("faulty", "fault"),
    [
        (SkipsTheLastStep, "gave wrong results"),
        (Refuses, "was refused"),
    ],
)
def test_a_faulty_kernel_warns_and_gives_way(faulty, fault, use_device):
    device, problem = use_device(faulty(), check=True), small_problem(Rnn(), 4)
    with pytest.warns(RuntimeWarning, match=f"persistent block kernel {fault}") as warned:
        check_training(problem)
    assert len(warned) == 2  # forward and backward
    device.log.clear()
    check_training(problem)
    assert recurrent_kernels(device) == {"recurrent_step"}


def test_a_cluster_gives_way_to_a_grid_within_the_stated_scratchpad(use_device, monkeypatch):
    clocks, ranks = cost.step_clocks, {"cluster": 0, "grid": 1e9, "block": 2e9}
    monkeypatch.setattr(cost, "step_clocks", lambda f, t, *a: clocks(f, t, *a) + ranks[t.family])
    monkeypatch.setattr(conf, "persistent_tiling", search.persistent_tiling.__wrapped__)
    device, problem = use_device(RefusesClusters(), check=True), small_problem(Rnn(), 4)
    with pytest.warns(RuntimeWarning, match="cluster kernel was refused .* the grid kernel runs"):
        check_training(problem)
    device.log.clear()
    check_training(problem)
    assert recurrent_kernels(device) == {"recurrence_on_a_grid"}

    stated = rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 3, 4, steps=5), engine="cuda").conf
    with warnings.catch_warnings(action="ignore"):
        tiling = self_check.checked(stated, device).kernels.persistent
    assert stated.regions["counters"].size >= tiling.team_bytes(device.target, 1, 1) > 0


def test_the_check_fills_the_device(use_device, use_family):
    use_device(RefusesAFullGrid(), check=True)
    use_family("grid")
    with pytest.warns(RuntimeWarning, match="grid kernel was refused with .*OUT_OF_RESOURCES"):
        rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 3, 4, steps=5), engine="cuda"))


def test_a_fault_in_the_check_says_how_to_do_without_the_kernel(use_device):
    use_device(Traps(), check=True)
    with pytest.raises(RuntimeError, match=r"LAUNCH_FAILED, in the self-check .*KERNEL=step"):
        rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 3, 4, steps=5), engine="cuda"))


@pytest.mark.parametrize("persistent", ["block", "cluster", "grid"])
def test_a_launch_that_is_refused_later_warns_and_gives_way(persistent, use_device, use_family):
    device, problem = use_device(Refuses()), small_problem(Rnn(), 3, 2)
    use_family(persistent)
    with pytest.warns(RuntimeWarning, match=f"persistent {persistent} kernel was refused"):
        check_inference(problem)
        check_training(problem)
    assert recurrent_kernels(device) == {"recurrent_step"}


def test_a_refused_launch_is_not_tried_again(use_device):
    use_device(Refuses())
    problem = small_problem(Rnn(), 3)
    net = problem.net.to("cuda")
    with pytest.warns(RuntimeWarning, match="was refused") as warned:
        for _ in range(2):
            net(problem.x)
    assert len(warned) == 1

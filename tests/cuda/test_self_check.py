"""A persistent kernel is compared with the per-step kernel once, when a primitive is created."""

import pytest

import rnnprims as rp
from rnnprims.cells import Rnn
from tests.cuda.emulator.device import EmulatedDevice
from tests.cuda.parity import check_training, small_problem


class SkipsTheLastStep(EmulatedDevice):
    def execute(self, kernel, grid, words):
        if kernel.name.startswith("recurrence"):
            words[1] -= 1
        super().execute(kernel, grid, words)


class HasNoRoom(EmulatedDevice):
    def blocks_per_core(self, kernel):
        return 0


def recurrent_kernels(device):
    return {name for name, _ in device.log if name.startswith("recurren")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prop_kind", ["forward_inference", "backward"])
@pytest.mark.parametrize("persistent", ["block", "grid"])
def test_a_sound_kernel_is_checked_once(persistent, prop_kind, use_device, use_family):
    device = use_device(EmulatedDevice(), check=True)
    use_family(persistent)
    rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 3, 4, steps=5), prop_kind, "cuda"))
    assert len(recurrent_kernels(device)) == 2
    device.log.clear()
    rp.Primitive(rp.PrimitiveDesc(rp.RnnDesc(Rnn(), 7, 4, 2, steps=9), prop_kind, "cuda"))
    assert not recurrent_kernels(device)


@pytest.mark.parametrize(
    ("faulty", "fault"), [(SkipsTheLastStep, "gave wrong results"), (HasNoRoom, "does not fit")]
)
def test_a_faulty_kernel_warns_and_gives_way(faulty, fault, use_device):
    device, problem = use_device(faulty(), check=True), small_problem(Rnn(), 4)
    with pytest.warns(RuntimeWarning, match=f"persistent block kernel {fault}") as warned:
        check_training(problem)
    assert len(warned) == 2  # forward and backward
    device.log.clear()
    check_training(problem)
    assert recurrent_kernels(device) == {"recurrent_step"}

"""The driver module, through NVIDIA's own bindings, with the emulator behind the C interface."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rnnprims.cells import Rnn
from rnnprims.cuda.runtime import driver
from rnnprims.cuda.runtime.memory import Buffer
from tests.cuda.emulator import libcuda
from tests.cuda.parity import check_training, small_problem


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a library")
def test_every_call_to_the_driver(tmp_path):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "tests.cuda.test_driver"]
    settings = os.environ | {"RNNPRIMS_CUDA_KERNEL": "grid"}
    subprocess.run([*command, tmp_path], cwd=Path(__file__).parents[2], env=settings, check=True)


def use_the_driver(folder):
    library = libcuda.start(folder)
    device = driver.current_device()
    assert device.target == library.device.target
    try:
        check_training(small_problem(Rnn(), 4, direction="bi_sum"))
        with device:
            address = device.allocate(64, None)
            assert device.owns(address) and not device.owns(address + 64)
            device.copy(address, address + 32, 32, 1 << 47)
            device.order(5, 7)
            device.free(address, None)
            with pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
                device.allocate(1 << 50, None)
            with library.device.capture():
                assert device.is_capturing(5) and device.is_capturing(0)
            assert not device.is_capturing(5)
            buffer, library.captures_apart = Buffer.allocate(device, 64, None), True
            address = buffer.address
            del buffer
            assert not device.owns(address) and library.mode == 0
            kernel = next(kernel for kernel in library.device.loaded if kernel.cooperative)
            with pytest.raises(driver.LaunchRefusedError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
                device.launch(kernel, device.load(kernel), (99, 2, 1), 0, 0)
    finally:
        assert not library.errors, library.errors
    expected = {("copy", 1 << 47), ("order", (5, 7)), ("recurrence_on_a_grid", 0)}
    assert expected <= set(library.device.log)
    assert library.depth == 0


if __name__ == "__main__":
    use_the_driver(Path(sys.argv[1]))

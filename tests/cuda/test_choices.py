"""The conf asks only for what the device has, and a call takes few launches."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.cuda.conf import configure
from tests.cuda.emulator.device import A100, H100, TINY, DryDevice, gpu
from tests.support.problems import CELLS


def family_of(cell, hidden, target=H100, steps=100, **options):
    desc = rp.RnnDesc(cell, hidden, hidden, steps=steps, **options)
    return configure(desc, target, "forward_inference").kernels.family


def test_the_family_follows_the_size_of_the_weights():
    assert family_of(Lstm(), 64) == "block"
    assert (family_of(Lstm(), 256), family_of(Lstm(), 256, A100)) == ("cluster", "grid")
    assert family_of(Lstm(), 1024) == "grid"
    assert family_of(Lstm(), 4096) == "step"
    assert family_of(Lstm(), 1024, replace(H100, cooperative=False)) == "step"
    assert family_of(Lstm(), 64, steps=1) == "step"


def test_a_cluster_fits_in_a_gpc_of_a_smaller_model():
    """An H100 SXM, an H100 PCIe, an H20, and two MIG slices."""
    sizes = [replace(H100, cores=cores).cluster_blocks for cores in (132, 114, 78, 60, 16)]
    assert sizes == [16, 14, 9, 8, 8]


def test_with_tensor_cores_a_large_batch_takes_a_gemm_for_each_step():
    assert family_of(Lstm(), 1024, batch=32, fpmath="tf32") == "grid"
    assert family_of(Lstm(), 1024, batch=512, fpmath="tf32") == "step"
    assert family_of(Lstm(), 1024, batch=512) == "grid"


@pytest.mark.parametrize("target", [A100, H100, TINY, gpu("sm_86", 1, 99, 1 << 20)])
def test_a_persistent_kernel_fits_the_device_and_covers_the_problem(target):
    rng, families = np.random.default_rng(0), Counter()
    for _ in range(90):
        hidden, batch = (int(2 ** rng.uniform(0, top)) for top in (11, 10))
        desc = rp.RnnDesc(
            rng.choice(CELLS), 8, hidden, steps=9, batch=batch,
            direction=str(rng.choice(["l2r", "bi_sum"])), dtype=rng.choice(["float32", "float64"]),
            fpmath=str(rng.choice(["strict", "tf32", "bf16"])),
        )  # fmt: skip
        kernels = configure(
            desc, target, str(rng.choice(["forward_inference", "backward"]))
        ).kernels
        families[kernels.family] += 1
        if tiling := kernels.persistent:
            teams = desc.num_directions * tiling.groups(target, desc.num_directions, batch)
            assert teams > 0 and (kernels.family != "grid" or teams * tiling.blocks <= target.cores)
            assert kernels.family != "cluster" or tiling.blocks <= target.cluster_blocks
            assert tiling.shared_bytes <= target.shared_bytes
            for phase in tiling.phases:
                assert tiling.threads // phase.lanes.size * phase.lanes.units >= phase.block_units
                assert tiling.blocks * phase.block_units >= phase.units
                assert tiling.rows * phase.block_units <= tiling.threads
                assert phase.row_bytes >= phase.k * tiling.operand_itemsize(kernels.cell.format)
    assert families["block"] and (families["grid"] or families["cluster"] or target.cores == 1)


@pytest.mark.parametrize(("steps", "batch"), [(65_537, 1), (2, 300_000)])
def test_long_and_wide_input_gets_valid_launches(steps, batch, family, use_device):
    device = use_device(DryDevice(H100))
    net = rp.RNN(1, 2, engine="cuda")
    x = np.zeros((steps, batch, 1), np.float32)
    (y, _), pullback = net.vjp(x, lengths=np.arange(batch) % steps + 1)
    assert pullback(y).x.shape == x.shape
    recurrences = sum(name.startswith("recurren") for name, _ in device.log)
    assert recurrences == (2 * steps + 1 if family == "step" else 2)


def test_scratch_for_one_direction_does_not_grow_with_the_steps():
    desc = rp.RnnDesc(Lstm(), 256, 256, 3, steps=100_000, batch=8)
    short, long = (
        configure(replace(desc, steps=steps), H100, "forward_inference") for steps in (10**4, 10**6)
    )
    table = long.regions["row_index"].size  # 8 bytes a step, for packed input
    assert long.scratchpad_size - table <= short.scratchpad_size < 2 * H100.l2_bytes


def test_a_call_takes_two_launches_a_layer_and_loads_nothing(use_device):
    device = use_device(DryDevice(H100))
    desc = rp.RnnDesc(Gru(), 16, 32, 2, direction="bi_concat", steps=50, batch=4)
    pd = rp.PrimitiveDesc(desc, engine="cuda")
    primitive = rp.Primitive(pd)
    packed = rp.reorder(
        rp.Network(Gru(), 16, 32, 2, direction="bi_concat").weights, pd.weights_layout
    )
    for steps, batch in ((50, 4), (7, 3)):
        device.log.clear()
        primitive(packed, np.zeros((steps, batch, 16), np.float32))
        staging = ("allocate", "upload", "download", "synchronize", "free")
        work = [name for name, _ in device.log if name not in staging]
        assert work == ["layer_gemm", "recurrence_on_one_block"] * 2
    assert "persistent block" in str(pd)


def test_one_layer_takes_two_launches_with_every_kernel(family, use_device):
    device = use_device(DryDevice(H100))
    net, x = rp.LSTM(16, 32, engine="cuda"), np.zeros((1 if family == "step" else 9, 4, 16), "f4")
    _, state = net(x)
    device.log.clear()
    net(x, state)
    staging = ("allocate", "upload", "download", "synchronize", "free")
    assert len([name for name, _ in device.log if name not in staging]) == 2


def test_what_cannot_run_is_refused_by_name(use_device, use_family):
    use_device(DryDevice(H100))
    desc = rp.RnnDesc(Rnn(), 4, 4096, steps=2)
    with pytest.raises(MemoryError, match=r"pd: needs .* emulated sm_90 has"):
        rp.Primitive(rp.PrimitiveDesc(replace(desc, steps=10**7), "forward_training", "cuda"))
    with pytest.raises(ValueError, match=r"steps \* batch below 2\*\*31"):
        rp.PrimitiveDesc(replace(desc, steps=2**16, batch=2**15), engine="cuda")
    for family, message in (("block", "room for these weights"), ("fast", "expected one of")):
        use_family(family)
        with pytest.raises(ValueError, match=f"RNNPRIMS_CUDA_KERNEL: .*{message}"):
            rp.PrimitiveDesc(desc, engine="cuda")

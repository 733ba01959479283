"""The jobs of `python -m perf.gpu`, on the emulator."""

import gc
import json
import shutil
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch

from perf.gpu import contenders, microbenchmarks, plan, speed
from perf.gpu.results import Results
from perf.gpu.runner import Record
from perf.shapes import Shape
from rnnprims.cuda import cost
from rnnprims.cuda.codegen import compiler
from tests.cuda.emulator import rehearsal
from tests.cuda.emulator.device import EmulatedDevice
from tests.cuda.emulator.launch import Launch
from tests.support import isolation

SHAPE = Shape("tiny", "rnn", 1, 2, 2, 2, 2, ragged=True)


@pytest.fixture
def tables(monkeypatch):
    """The rows that a job emits, by table."""
    found = defaultdict(list)

    def emit(table, row):
        found[table].append(json.loads(json.dumps(row)) | {"table": table})

    for module in (microbenchmarks, speed):
        monkeypatch.setattr(module, "emit", emit)
    return found


@pytest.mark.slow
def test_a_shape_is_timed_beside_cudnn_in_each_precision(emulator, tables, monkeypatch, tmp_path):
    rehearsal.use_cpu_tensors(emulator, monkeypatch)
    speed.measure(SHAPE, timed=True)
    for title, ours in (("Forward", ["net", "module"]), ("Training", ["module"])):
        assert [row["precision"] for row in tables[title]] == ["default", "float32", "float16"]
        for row, name in ((row, name) for row in tables[title] for name in ours):
            assert row[f"cuDNN / {name}"] == row["cuDNN"] / row[name]
            assert row[f"{name} event"] and row["cuDNN event"] and row["kernel"] == "block"
            assert (row["errors"][name] > 1e-5) == (row["precision"] != "float32")
    assert [row["precision"] for row in tables["Families"]] == ["default", "float32"]
    launches = tables["Families"][0]["launches"]
    assert (launches["step"]["recurrent_step"], launches["grid"]["recurrence_on_a_grid"]) == (2, 1)

    results = Results(tmp_path, "", None)
    results.add({"job": Record("passed", rows=[row for rows in tables.values() for row in rows])})
    ratio = f"{tables['Training'][2]['cuDNN / module']:.2f}x"
    summary = ["Training", "float16", "module", "all", "1", ratio, ratio, "tiny"]
    assert summary in map(str.split, (tmp_path / "gpu.txt").read_text().splitlines())


@pytest.mark.parametrize(
    ("kernel", "title", "message"),
    [
        ("input_gradient", "Training", "module: expected output 1 within 0.001, found nan off"),
        ("recurrence_on_a_grid", "Families", "grid: the persistent grid kernel gave wrong results"),
    ],
)
def test_a_wrong_result_fails_its_job_gets_no_ratio_and_spares_the_other_rows(
    kernel, title, message, use_device, tables, monkeypatch
):
    device = use_device(EmulatedDevice(), check=title == "Families")
    rehearsal.use_cpu_tensors(device, monkeypatch)
    rehearsal.inject_faults(device, {kernel: "wrong"})
    monkeypatch.setattr(speed, "_profile", lambda contender: [])
    only_float32 = {name: (*rest, ["float32"]) for name, (*rest, _) in speed._PASSES.items()}
    monkeypatch.setattr(speed, "_PASSES", only_float32)
    with pytest.raises(SystemExit, match="1 wrong"):
        speed.measure(SHAPE, timed=True)
    (wrong,) = tables["Wrong results"]
    assert wrong["pass"] == title and wrong["what"].startswith(message)
    assert ("cuDNN / module" in tables["Training"][0]) == (title != "Training")
    assert "cuDNN / module" in tables["Forward"][0] and tables["Families"][0]["step"]


def test_only_the_float32_rows_turn_tf32_off():
    allowed = {}
    for name, precision in contenders.PRECISIONS.items():
        with precision.setting():
            cudnn = torch.backends.cudnn
            allowed[name] = cudnn.enabled, cudnn.rnn.fp32_precision == "tf32"
    assert allowed == {"default": (True, True), "float32": (True, False), "float16": (True, True)}


def test_the_probe_notices_a_kernel_that_does_nothing(emulator, tables):
    microbenchmarks.probe()
    assert tables["Device"][0]["name"] == "emulated sm_90"
    rehearsal.inject_faults(emulator, {"tanh_in_place": "wrong"})
    with pytest.raises(SystemExit, match="probe: expected tanh"):
        microbenchmarks.probe()


def test_the_constants_are_the_clocks_of_one_operation(emulator, tables, monkeypatch):
    def four_clocks(launch, first, second, addend):
        launch._thread.clock += 4
        return first * second + addend

    rehearsal.shrink_constants(monkeypatch)
    monkeypatch.setattr(Launch, "fma", four_clocks)
    microbenchmarks.measure_constants()
    found = {row["constant"]: row["value"] for row in tables["Constants"]}
    assert (found["_FMA_LATENCY"], found["_SHUFFLE_LATENCY"], found["_LATENCY"]) == (4, 1, 1)
    assert found.keys() == {name for name in vars(cost) if name[0] == "_" and name.isupper()}
    assert (found["_MMA_LATENCY"], found["_MMA"]) == (1, 1 / 8)  # a warp's chains wait together
    assert found["_LAUNCH"] > 0
    assert found["_L2_BYTES_PER_CLOCK"] == 8 * 64 * 16
    for kernel in emulator.loaded:
        assert compiler.compile_kernel(kernel, "sm_90").ptx.count("%clock64") == 2


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a library")
@pytest.mark.slow
def test_a_rehearsal_keeps_the_rows_that_came_before_a_crash(tmp_path):
    arguments = "-m", "tests.cuda.emulator.rehearsal", "check/single", "--output", tmp_path
    process = isolation.start(*arguments, env={"REHEARSAL_FAULTS": "crash:input_gradient"})
    with pytest.raises(AssertionError, match="status 1"):
        isolation.finish(process)
    probe, check = json.loads((tmp_path / "gpu.json").read_text())["jobs"].values()
    assert (probe["outcome"], check["summary"]) == ("passed", "Segmentation fault")
    assert [(row["pass"], row["kernel"]) for row in check["rows"]] == [("Forward", "step")] * 3


def select_tests_without_greenlet():
    sys.modules["greenlet"] = None

    def collect(arguments):
        items = []
        plugin = SimpleNamespace(
            pytest_collection_finish=lambda session: items.extend(session.items)
        )
        gc.freeze()  # pytest ends with several collections
        assert pytest.main([*arguments, "--collect-only"], [plugin]) == 0
        return items

    commands = {job.name: job.command[len(plan.PYTHON) + 2 :] for job in plan.all_jobs()}
    items = collect(["tests/cuda", "--every-family"])
    every = [item.nodeid for item in items if "gpu" in item.fixturenames]
    groups = [collect(command) for name, command in commands.items() if name.startswith("tests/")]
    assert Counter(item.nodeid for group in groups for item in group) == Counter(every)
    for family in ("step", "block", "cluster", "grid"):
        chosen = {item.callspec.params["family"] for item in collect(commands[f"smoke/{family}"])}
        assert chosen == {family}

    del sys.modules["greenlet"]  # so that the emulator could stand in
    assert pytest.main([*commands["smoke/step"], "-x", "--tb=no"]) == pytest.ExitCode.TESTS_FAILED


@pytest.mark.slow
def test_the_groups_load_without_greenlet_cover_each_test_once_and_never_emulate():
    settings = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    isolation.run(select_tests_without_greenlet, env=settings)

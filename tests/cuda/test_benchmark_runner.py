"""A fault costs `python -m perf.gpu` only the job that has it. Small scripts stand in for jobs."""

import json
import os
import sys
import time
from types import SimpleNamespace

import pytest

from perf import report
from perf.gpu import plan
from perf.gpu.__main__ import main
from perf.gpu.runner import Job
from perf.gpu.toolkit import with_toolkit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs groups of processes")

ROW = """print('row: {"table": "Device", "name": "kept"}')"""
# The runner's clock is the size of a file, so its seconds pass only when a job says so.
TICK = "import os, time; time.sleep(0.02); open(os.environ['CLOCK'], 'a').write('.')"
HANG = f"while True: {TICK}"


def job(name, code="", **options):
    return Job(name, [sys.executable, "-uS", "-c", code], **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the probe and these jobs, and returns the status and the records on disk."""
    monkeypatch.setattr(report, "cores", lambda: 3)
    (clock := tmp_path / "clock").touch()
    monkeypatch.setenv("CLOCK", str(clock))
    fake = SimpleNamespace(monotonic=lambda: clock.stat().st_size, sleep=time.sleep)
    for module in ("runner", "__main__"):
        monkeypatch.setattr(f"perf.gpu.{module}.time", fake)

    def run(jobs, *arguments, probe=""):
        monkeypatch.setattr(plan, "all_jobs", lambda: [job("probe", probe, alone=True), *jobs])
        status = main([*arguments, "--output", str(tmp_path)])
        return status, json.loads((tmp_path / "gpu.json").read_text())["jobs"]

    return run


def outcomes(records):
    return [record["outcome"] for name, record in records.items() if name != "probe"]


def test_a_crash_keeps_its_rows_and_the_run_goes_on(run, tmp_path):
    crash = job("crash", f"{ROW}; print('row: {{', end=''); import os; os.kill(os.getpid(), 9)")
    status, records = run([crash, Job("absent", ["no-such-program"]), job("last", after="crash")])
    assert (status, outcomes(records)) == (1, ["failed", "failed", "passed"])
    assert records["crash"]["rows"] == [{"table": "Device", "name": "kept"}]
    assert records["crash"]["summary"] == "Killed"
    assert "no-such-program" in (tmp_path / "gpu.txt").read_text()


def test_a_hang_is_ended_with_its_children_and_is_not_tried_again(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    hang = job("hang", f"import os; kept = open('{pipe}', 'w'); os.fork()\n{HANG}", alone=True)
    slow = job("slow", f"for _ in range(15): print(); {TICK}", alone=True)
    _, records = run([hang, slow, job("again", HANG, after="hang"), job("last")], "--timeout=2")
    assert outcomes(records) == ["timed out", "passed", "skipped", "passed"]
    os.set_blocking(reader, True)
    with open(reader) as file:
        assert file.read() == ""  # which returns once neither process holds the pipe


def test_a_job_that_runs_alone_finds_the_earlier_results_on_disk(run, tmp_path):
    pause = "import time; time.sleep(0.3)"
    read = f"{pause}; import json; jobs = json.load(open('{tmp_path}/gpu.json'))['jobs']"
    alone = job("alone", f"{read}; print(*(j['outcome'] for j in jobs.values()))", alone=True)
    status, records = run([job("first", f"{pause}; {pause}"), alone, job("last")])
    assert (status, records["alone"]["summary"]) == (0, "passed passed unfinished unfinished")


def test_nothing_runs_after_a_probe_that_fails(run, capsys):
    status, records = run([job("next")], probe="raise RuntimeError('no libnvvm')")
    assert (status, outcomes(records)) == (1, ["unfinished"])
    assert "Traceback" in capsys.readouterr().out


def test_a_run_that_the_budget_ends_can_be_resumed(run, tmp_path):
    first = [job("good", ROW), job("bad", "1 / 0"), job("long", HANG, alone=True), job("last")]
    status, records = run(first, "--budget=2")
    assert (status, outcomes(records)) == (1, ["passed", "failed", "unfinished", "unfinished"])
    second = [job("good", "1 / 0"), job("bad"), job("long"), job("last")]
    status, records = run(second, "--resume", str(tmp_path / "gpu.json"))
    assert (status, outcomes(records)) == (1, ["passed", "failed", "passed", "passed"])
    assert records["good"]["rows"]


def test_jobs_keep_their_kernels_in_the_checkout_unless_told_otherwise(run, monkeypatch):
    probe = "import os; print(os.environ['RNNPRIMS_CACHE_DIR'])"
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", "chosen")
    assert run([], probe=probe)[1]["probe"]["summary"] == "chosen"
    monkeypatch.delenv("RNNPRIMS_CACHE_DIR")
    assert run([], probe=probe)[1]["probe"]["summary"] == str(report.ROOT / "build" / "kernels")


def test_a_selected_job_brings_what_it_comes_after(run):
    jobs = [job("check/a"), job("check/ab"), job("speed/a", after="check/a"), job("speed/ab")]
    assert list(run(jobs, "speed/a")[1]) == ["probe", "check/a", "speed/a"]
    assert list(run(jobs, "ab")[1]) == ["probe", "check/ab", "speed/ab"]


@pytest.mark.parametrize(
    "wrong", ["spee", "--list", "--budget=0", "--timeout=nan", "--resume=setup.cfg"]
)
def test_wrong_arguments_are_refused_before_anything_runs(wrong, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main([wrong, "--output", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_libnvvm_is_found_beside_nvcc_unless_the_environment_names_one(tmp_path):
    for home in ("first", "second"):
        (tmp_path / home / "nvvm").mkdir(parents=True)
    (tmp_path / "first/bin").mkdir()
    (tmp_path / "first/bin/nvcc").touch(0o700)
    (tmp_path / "nvcc").symlink_to(tmp_path / "first/bin/nvcc")
    for named, home in (("", "first"), ("/absent", "first"), (f"{tmp_path}/second", "second")):
        found = with_toolkit({"PATH": str(tmp_path), "CUDA_HOME": named})
        assert found["CUDA_HOME"] == found["CUDA_PATH"] == f"{tmp_path}/{home}"
        assert found["PATH"] == f"{tmp_path}:{tmp_path}/{home}/bin"
    assert with_toolkit({"PATH": ""}) == {"PATH": ""}

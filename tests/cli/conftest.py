import pytest
import threadpoolctl

import rnnprims as rp
from rnnprims.cli.command import main


@pytest.fixture(autouse=True, scope="module")
def _one_blas_thread():
    """The others would spin after each run of the reference."""
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


@pytest.fixture
def driver(capsys):
    """Runs the command in this process: (status, standard output, lines of standard error)."""
    threads = rp.get_num_threads()

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        return status, output, [line for line in errors.splitlines() if "compiling" not in line]

    yield run
    rp.set_num_threads(threads)


@pytest.fixture
def refusal(driver):
    """The one line with which the command refuses these arguments."""

    def run(*arguments):
        status, _, errors = driver(*arguments)
        assert status == 2
        (line,) = errors
        assert line.startswith("rnnprims: error: ")
        return line

    return run


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes files, from a dict of texts or bytes by path, in a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    return write

import pytest

import rnnprims as rp
from rnnprims.cli.command import main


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

"""Adds one step to the build: Numba compiles the executors, so that a first call need not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Among the sources, since a Python that is started in the checkout imports the package from there.
PREBUILT = Path("rnnprims/prebuilt")


def compile_executors() -> None:
    """Where this fails, the package still works: its first call compiles them."""
    PREBUILT.mkdir(exist_ok=True)
    current = subprocess.run(
        [sys.executable, "-B", "-m", "rnnprims.hosts.prebuild"],
        env=os.environ | {"RNNPRIMS_CACHE_DIR": str(PREBUILT.resolve())},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    ).stdout.split()
    for entry in PREBUILT.iterdir():
        if entry.name not in current:
            entry.unlink()


class BuildWithExecutors(build_py):
    def run(self) -> None:
        # A module that an earlier build left here would be installed, and change the fingerprint.
        shutil.rmtree(Path(self.build_lib, "rnnprims"), ignore_errors=True)
        super().run()
        compile_executors()
        if not self.editable_mode:
            shutil.copytree(PREBUILT, self.build_lib / PREBUILT)


setup(cmdclass={"build_py": BuildWithExecutors})

"""Adds one step to the build: Numba compiles the executors, so that a first call need not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithExecutors(build_py):
    def run(self) -> None:
        super().run()
        root = Path.cwd() if self.editable_mode else Path(self.build_lib).resolve()
        folder = root / "rnnprims" / "prebuilt"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        # Where this fails, the package still works: its first call compiles them.
        subprocess.run(
            [sys.executable, "-B", "-m", "rnnprims.hosts.prebuild"],
            cwd=root,
            env=os.environ | {"RNNPRIMS_CACHE_DIR": str(folder)},
            check=False,
        )


setup(cmdclass={"build_py": BuildWithExecutors})

"""Finds the CUDA toolkit, for a machine that has nvcc but not the `nvidia-nvvm` wheel."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

_VARIABLES = ("CUDA_PATH", "CUDA_HOME")  # libnvvm is found by the first, libdevice by the second


def with_toolkit(environment: Mapping[str, str]) -> dict[str, str]:
    """Points the variables at the first toolkit that has NVVM: their own, or that of nvcc. Its
    programs, such as compute-sanitizer, go last on the PATH."""
    path = environment.get("PATH", os.defpath)
    homes = [Path(environment[name]) for name in _VARIABLES if environment.get(name)]
    if nvcc := shutil.which("nvcc", path=path):
        homes.append(Path(nvcc).resolve().parent.parent)
    for home in homes:
        if (home / "nvvm").is_dir():
            found = dict.fromkeys(_VARIABLES, str(home))
            return {**environment, **found, "PATH": f"{path}{os.pathsep}{home / 'bin'}"}
    return dict(environment)

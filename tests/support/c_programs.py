"""Builds and runs `c_driver.c` around exported networks, of which it knows only the headers."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.problems import leaves

C99 = "-std=c99", "-pedantic"
_DRIVER = Path(__file__).with_name("c_driver.c")
_STEPS = 1, 1, 3, 0, 17, 1, 130, 16, 2


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sequences_of(folder, name):
    """The element type, and the name and the axes of each argument before the state."""
    header = (folder / f"{name}.h").read_text()
    shapes = re.findall(r"^ \*   (\w+)\[(.*)\]$", header, re.M)
    real = re.search(r"_reset\((\w+)", header)[1]
    return real, {argument: axes.split("][") for argument, axes in shapes}


def build(folder, names, *compiler):
    lines, rows = [], []
    for name in names:
        real, shapes = sequences_of(folder, name)
        arrays = ", ".join(f"({real} *)a[{index}]" for index in range(len(shapes) + 1))
        lines += [
            f'#include "{name}.h"\n#include "{name}.h"',
            f"static void reset_{name}(void *s, int64_t n) {{ {name}_reset(({real} *)s, n); }}",
            f"static int run_{name}(char **a, int64_t t, int64_t n) {{",
            f"    return {name}_run({arrays}, t, n, a[{len(shapes) + 1}]);\n}}",
        ]
        widths = ", ".join(f"{name}_{each[0].upper()}{each[1:]}_WIDTH" for each in shapes)
        rows += [
            f"{{{name}_is_supported, {name}_state_size, {name}_scratch_size, reset_{name}, "
            f"run_{name}, sizeof({real}), {sum(each[0] == 'x' for each in shapes)}, "
            f"{len(shapes)}, {{{widths}}}}},"
        ]
    lines += ["static const Network networks[] = {", *rows, "};\n"]
    (folder / "networks.h").write_text("\n".join(lines))
    objects, program = [folder / f"{name}.o" for name in names], folder / "program.exe"
    flags = "-Wall", "-Wextra", "-Werror", "-I", folder
    run(*compiler, *flags, _DRIVER, "-x", "none", *objects, "-lm", "-o", program)
    return program


def run_beside_streams(program, nets, emulator=(), env=None, skip=()):
    """Gives each `is_supported`, and for each network what C and Python have computed."""
    folder, rng, jobs, expected = program.parent, np.random.default_rng(0), [], {}
    for index, (name, net) in enumerate(nets.items()):
        if name in skip:
            continue
        _, shapes = sequences_of(folder, name)
        fixed = max((part.shape[1] for part in leaves(net.initial_state)), default=1)
        expected[name] = []
        for batch in (1, 7) if fixed == 1 else (fixed,):
            stream = net.stream(batch)
            jobs.append(
                np.int64([index, batch, max(_STEPS), 49 if fixed == 1 else fixed, len(_STEPS)])
            )
            for steps in _STEPS:
                sizes = {"steps": steps, "batch": batch}
                inputs = {
                    each.removeprefix("x_"): rng.random([int(sizes.get(a, a)) for a in axes])
                    for each, axes in shapes.items()
                    if each[0] == "x"
                }
                inputs = {key: value.astype(net.desc.dtype) for key, value in inputs.items()}
                jobs += [np.int64(steps), *inputs.values()]
                expected[name] += leaves(stream.step(**inputs))
            expected[name] += leaves(stream.state)
    (folder / "jobs").write_bytes(b"".join(each.tobytes() for each in jobs))
    supported = run(*emulator, program, "jobs", "results", cwd=folder, env=env or {})
    pairs = {}
    with (folder / "results").open("rb") as results:
        for name, arrays in expected.items():
            ours = np.concatenate([array.ravel() for array in arrays])
            pairs[name] = np.frombuffer(results.read(ours.nbytes), ours.dtype), ours
        assert not results.read()
    return dict(zip(nets, map(int, supported), strict=True)), pairs

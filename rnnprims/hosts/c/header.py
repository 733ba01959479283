"""The header of an exported network, for C99 and C++."""

import re

from rnnprims.conf.platforms import Platform
from rnnprims.conf.ports import MAX_SIZE, Port, Size
from rnnprims.cpu.codegen import c_functions
from rnnprims.cpu.codegen.c_functions import Exported, row_elements

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEYWORD = re.compile(
    "auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|"
    "inline|int|long|register|restrict|return|short|signed|sizeof|static|struct|switch|typedef|"
    "union|unsigned|void|volatile|while|_Bool|_Complex|_Imaginary"
)
_TEXT = """\
/* Written by rnnprims. Link with {name}.o, which is for {triple} with {isa}.
 * All arrays are dense, in C order, and need no special alignment. */
#ifndef RNNPRIMS_{name}_H
#define RNNPRIMS_{name}_H

#include <stddef.h>
#include <stdint.h>

{constants}

#ifdef __cplusplus
extern "C" {{
#endif

/* Whether this CPU has the instructions that {name}_run needs. Call it once before that, outside
 * a real-time thread: it may ask the system, and on Linux it obtains the permission for AMX. */
int {name}_is_supported(void);

/* In {real}s. The state holds these arrays, one after another: {states}.
 * This size and the next are 0 for arguments that {name}_run refuses. */
size_t {name}_state_size(int64_t batch);

/* In bytes, at any alignment. It also serves fewer steps and a smaller batch. */
size_t {name}_scratch_size(int64_t steps, int64_t batch);

/* Sets the state with which sequences start. */
void {name}_reset({real} *state, int64_t batch);

/* Advances the state by so many steps. It takes no lock, allocates nothing, makes no system call,
 * and restores the floating-point mode. Threads may call it at once, each with its own buffers.
 *
{shapes}
 *
 * Returns 0, or one of these errors, with nothing written:
 *   {name}_BAD_SIZE      {limits}
 *   {name}_NULL_POINTER  an array is null, and steps * batch is not 0
 *   {name}_OVERLAP       an output, the state or the scratch overlaps another array */
int {name}_run({arrays}, {real} *state, int64_t steps, int64_t batch, void *scratch);

#ifdef __cplusplus
}}
#endif

#endif
"""


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name: expected a string, found {type(name).__name__}")
    if not _IDENTIFIER.fullmatch(name) or _KEYWORD.fullmatch(name):
        raise ValueError(f"name: expected a C identifier, found {name!r}")


def _argument(port: Port) -> str:
    """A cell's own name gets a prefix, since it may be a keyword or a macro."""
    number = 1 + (port.index or 0)
    if port.role == "side_inputs":
        return f"x_{port.name}" if _IDENTIFIER.fullmatch(port.name) else f"x{number}"
    return f"y{number}" if port.role == "side_outputs" else port.role


def _shape(port: Port) -> str:
    names: dict[int, str] = {Size.T: "steps", Size.N: "batch"}
    return "".join(f"[{names.get(axis, axis)}]" for axis in port.axes)


def header_of(net: Exported, dtype: str, platform: Platform) -> str:
    real = {"float32": "float", "float64": "double"}[dtype]
    ports = {_argument(port): port for port in net.sequences}
    numbers = {f"{name[0].upper()}{name[1:]}_WIDTH": row_elements(p) for name, p in ports.items()}
    numbers["STATE_WIDTH"] = sum(map(row_elements, net.states))
    numbers |= {
        name: getattr(c_functions, name) for name in ("BAD_SIZE", "NULL_POINTER", "OVERLAP")
    }
    limits = (
        f"a size is negative or above {MAX_SIZE}, or their product above {c_functions.MOST_ROWS}"
    )
    return _TEXT.format(
        name=net.name, real=real, triple=f"{platform.architecture}-{platform.system}",
        isa=platform.target.name, states=", ".join(map(_shape, net.states)),
        constants="\n".join(f"#define {net.name}_{key} {value}" for key, value in numbers.items()),
        shapes="\n".join(f" *   {name}{_shape(port)}" for name, port in ports.items()),
        limits=limits + f", or batch is not {net.initial_rows}" * (net.initial_rows > 1),
        arrays=", ".join(f"{'const ' * (name[0] == 'x')}{real} *{name}" for name in ports),
    )  # fmt: skip

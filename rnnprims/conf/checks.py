"""Checks a call's arguments against its signature in Python, which can say what is wrong."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rnnprims.conf.call import Call, checked_lengths, join_state, split_state
from rnnprims.conf.signature import UNWANTED, Arguments, ArgumentSpec, Signature, results_of
from rnnprims.conf.usage import BUFFER, FINITE, OPAQUE, REQUIRED, RESULT, STRIDED, WRITTEN
from rnnprims.runtime.backend import Array, ArrayBackend
from rnnprims.runtime.memory import SURELY_FITS


def allocator(name: str, spec: ArgumentSpec, backend: ArrayBackend) -> Callable[[], Any]:
    dtype, shape = spec.forms[0]
    if spec.usage & BUFFER:
        return partial(backend.empty_bytes, *shape)
    empty, nbytes = partial(backend.empty, shape, dtype), math.prod(shape) * dtype.itemsize
    return empty if nbytes <= SURELY_FITS else lambda: backend.require(name, nbytes) or empty()


def run_checked(
    run: Callable[..., object], given: Arguments, signature: Signature, call: Call,
    backend: ArrayBackend, converts: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """Raises, or calls `run` and returns the results. An input that kernels do not take as it is
    is copied, and if the call `converts`, so is such a y."""
    inputs: dict[str, Array] = {}
    outputs: dict[str, Array] = {}

    def check(spec: ArgumentSpec, value: Any) -> Array:
        name, usage, forms = spec
        if converts and not usage & WRITTEN and value is not None and forms:
            value = backend.convert(name, value, forms[0][0])
        (outputs if usage & WRITTEN else inputs)[name] = value = _check_array(spec, value, backend)
        return value

    values: dict[str, Any] = given._asdict() | {"lengths": checked_lengths(call, given.lengths)}
    stages_y = converts and given.y is not None and given.y is not UNWANTED
    if stages_y := stages_y and not backend.check_out(given.y, *signature["y"][0].forms[0]):
        outputs["out"], values["y"] = given.y, None
    for field, specs in signature.items():
        value, usage = values[field], specs[0].usage if specs else 0
        if value is None and usage & RESULT:
            values[field] = join_state([allocator(field, spec, backend)() for spec in specs])
        elif value is UNWANTED or (value is None and not usage & REQUIRED):
            continue
        elif field == "diff_weights":
            values[field] = tuple(map(check, specs, value))
        elif not usage & OPAQUE:
            named = split_state(specs[0].name.partition("[")[0], value, len(specs))
            values[field] = join_state([*map(check, specs, dict(named).values())])
    # A final state may replace the initial one.
    for initial, final in zip(signature["state"], signature["state_out"], strict=True):
        pair = inputs.get(initial.name), outputs.get(final.name)
        if pair[0] is not None and pair[1] is not None and backend.is_same(*pair):
            del inputs[initial.name]
    backend.check_apart(outputs, inputs)
    run(*values.values())
    if stages_y:
        backend.assign(given.y, values["y"])
    values |= {field: value for field, value in given._asdict().items() if value is not None}
    return tuple(None if values[f] is UNWANTED else values[f] for f in results_of(signature))


def _check_array(spec: ArgumentSpec, value: Any, backend: ArrayBackend) -> Array:
    name, usage, forms = spec
    if not forms:
        raise ValueError(f"{name}: expected None, since this cell takes no {name}")
    found = getattr(value, "shape", None)
    dtype, shape = next((form for form in forms if form[1] == found), forms[0])
    if usage & BUFFER:
        return backend.check_bytes(name, value, shape[0], bool(usage & WRITTEN))
    if value is None and usage & REQUIRED:
        raise ValueError(f"{name}: expected an array of shape {shape}, found None")
    if usage & WRITTEN:
        array = backend.check(name, value, dtype, shape)
        return backend.check_writable(name, array, not usage & STRIDED)
    array = backend.readable(name, value, dtype, shape)
    # An infinite c can make a NaN too.
    if usage & FINITE and isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise ValueError(f"{name}: expected finite numbers to quantize, found NaN or infinity")
    return array

"""Checks a call's arguments against its signature in Python, which can say what is wrong."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnprims.conf.call import Call, checked_lengths, join_state, split_state
from rnnprims.conf.signature import (
    BUFFER,
    FINITE,
    OPAQUE,
    REQUIRED,
    STRIDED,
    WRITTEN,
    Arguments,
    ArgumentSpec,
    Signature,
)
from rnnprims.runtime.backend import Array, ArrayBackend


@contextlib.contextmanager
def checked(
    given: Arguments, signature: Signature, call: Call, backend: ArrayBackend, converts: bool
) -> Iterator[Arguments]:
    """Raises, or gives arguments that kernels take as they are. An input that they do not take is
    copied. If the call `converts`, a y that they do not take is filled when the block ends."""
    inputs: dict[str, Array] = {}
    outputs: dict[str, Array] = {}
    stages_y = False

    def check(parameter: ArgumentSpec, value: Any) -> Array:
        name, usage, _ = parameter
        if usage & OPAQUE or (usage & WRITTEN and given.fresh_outputs):
            return value
        if converts and not usage & WRITTEN and value is not None and parameter.forms:
            value = backend.convert(name, value, parameter.forms[0][0])
        value = _check_array(parameter, value, backend)
        (outputs if usage & WRITTEN else inputs)[name] = value
        return value

    values: dict[str, Any] = given._asdict() | {"lengths": checked_lengths(call, given.lengths)}
    if converts and given.y is not None and not given.fresh_outputs:
        dtype, shape = signature["y"][0].forms[0]
        if stages_y := not backend.check_out(given.y, dtype, shape):
            values["y"] = backend.empty(shape, dtype)
    for field, parameters in signature.items():
        if (value := values[field]) is None and not (parameters and parameters[0].usage & REQUIRED):
            continue
        if field == "diff_weights":
            values[field] = tuple(map(check, parameters, value))
        else:
            named = split_state(parameters[0].name.partition("[")[0], value, len(parameters))
            values[field] = join_state([*map(check, parameters, dict(named).values())])
    if stages_y:
        outputs["out"] = given.y
    # A final state may replace the initial one.
    for initial, final in zip(signature["state"], signature["state_out"], strict=True):
        pair = inputs.get(initial.name), outputs.get(final.name)
        if pair[0] is not None and pair[1] is not None and backend.is_same(*pair):
            del inputs[initial.name]
    backend.check_apart(outputs, inputs)
    yield Arguments(**values)
    if stages_y:
        backend.assign(given.y, values["y"])


def _check_array(parameter: ArgumentSpec, value: Any, backend: ArrayBackend) -> Array:
    name, usage, forms = parameter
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

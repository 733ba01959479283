"""Checks a call's arguments against its signature in Python, which can say what is wrong."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rnnprims.conf.call import Call, checked_lengths, join_state, split_state
from rnnprims.conf.signature import POSITION, UNWANTED, ArgumentSpec, Signature, results_of
from rnnprims.conf.usage import BUFFER, FINITE, OPAQUE, REQUIRED, RESULT, STRIDED, WRITTEN
from rnnprims.runtime.backend import Array, ArrayBackend
from rnnprims.runtime.memory import SURELY_FITS

_Y, _LENGTHS = POSITION("y"), POSITION("lengths")


def allocator(name: str, spec: ArgumentSpec, backend: ArrayBackend) -> Callable[[], Any]:
    dtype, shape = spec.forms[0]
    if spec.usage & BUFFER:
        return partial(backend.empty_bytes, *shape)
    empty, nbytes = partial(backend.empty, shape, dtype), math.prod(shape) * dtype.itemsize
    return empty if nbytes <= SURELY_FITS else lambda: backend.require(name, nbytes) or empty()


class Checks:
    """The checks for one signature, prepared once because CUDA runs them on every call."""

    def __init__(self, signature: Signature, call: Call, converts: bool) -> None:
        self._signature, self._call, self._converts = signature, call, converts
        # (position, name, specs, whether None must still be allocated or refused). No OPAQUE field
        # is a result.
        self._fields = [
            (POSITION(field), field, specs, specs[0].usage & (RESULT | REQUIRED))
            for field, specs in signature.items()
            if specs and not specs[0].usage & OPAQUE
        ]
        self._results = list(map(POSITION, results_of(signature)))

    def run(
        self, run: Callable[..., object], given: Sequence[Any], backend: ArrayBackend
    ) -> tuple[Any, ...]:
        """Raises, or calls `run` with the fields of `Arguments` and returns the results. Inputs
        that kernels cannot read are copied. If the call `converts`, an unsuitable y is too."""
        inputs: dict[str, Array] = {}
        outputs: dict[str, Array] = {}
        converts, values, y = self._converts, list(given), given[_Y]

        def check(spec: ArgumentSpec, value: Any) -> Array:
            name, usage, forms = spec
            if converts and not usage & WRITTEN and value is not None and forms:
                value = backend.convert(name, value, forms[0][0])
            value = (outputs if usage & WRITTEN else inputs)[name] = _check_array(
                spec, value, backend
            )
            return value

        values[_LENGTHS] = checked_lengths(self._call, given[_LENGTHS])
        may_copy = converts and y is not None and y is not UNWANTED
        copies_y = may_copy and not backend.check_out(y, *self._signature["y"][0].forms[0])
        if copies_y:
            outputs["out"], values[_Y] = y, None
        for position, field, specs, is_needed in self._fields:
            value = values[position]
            if (value is None and not is_needed) or value is UNWANTED:
                continue
            if value is None and specs[0].usage & RESULT:
                values[position] = join_state([allocator(field, spec, backend)() for spec in specs])
            elif field == "diff_weights":
                values[position] = tuple(map(check, specs, value))
            elif len(specs) == 1:
                values[position] = check(specs[0], value)
            else:
                named = split_state(specs[0].name.partition("[")[0], value, len(specs))
                values[position] = tuple(map(check, specs, dict(named).values()))
        if outputs:
            self._check_apart(outputs, inputs, backend)
        run(*values)
        if copies_y:
            backend.assign(y, values[_Y])
        results = [values[i] if given[i] is None else given[i] for i in self._results]
        return tuple([None if result is UNWANTED else result for result in results])

    def _check_apart(
        self, outputs: dict[str, Array], inputs: dict[str, Array], backend: ArrayBackend
    ) -> None:
        """A final state may replace the initial one."""
        for initial, final in zip(
            self._signature["state"], self._signature["state_out"], strict=True
        ):
            pair = inputs.get(initial.name), outputs.get(final.name)
            if pair[0] is not None and pair[1] is not None and backend.is_same(*pair):
                del inputs[initial.name]
        backend.check_apart(outputs, inputs)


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
    if usage & FINITE and not backend.is_finite(array):
        raise ValueError(f"{name}: expected finite numbers to quantize, found NaN or infinity")
    return array

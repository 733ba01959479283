"""Checks a call's arguments against the ports in Python, which can say what is wrong."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnprims.conf import ports as usage
from rnnprims.conf.ports import (
    MAX_SIZE,
    ON_HOST,
    POSITION,
    UNWANTED,
    Arguments,
    Convention,
    Form,
    Port,
    Ports,
    Size,
    Sizes,
    ports_of,
    results_of,
)
from rnnprims.conf.rnn import RnnConf
from rnnprims.runtime import arrays
from rnnprims.runtime.backend import NUMPY, Array, ArrayBackend, Shape

_Y = POSITION("y")
NO_REVERSED_RESETS = "resets: expected None for a cell with an inner axis in r2l"


# The ports of one argument, after its role, its position, its usage, and whether it is no tuple.
# Python unpacks a plain tuple sooner than a named one.
Role = tuple[str, int, int, bool, Ports]
Run = Callable[[Arguments, Form, Sizes], tuple[Any, ...]]


def _roles(ports: Ports) -> list[Role]:
    groups = (tuple(group) for _, group in itertools.groupby(ports, lambda port: port.role))
    return [(g[0].role, POSITION(g[0].role), g[0].usage, g[0].index is None, g) for g in groups]


def split_state(name: str, state: Any, count: int) -> list[tuple[str, Any]]:
    """Each state with its name in errors. A cell with one state takes it bare."""
    if count == 1:
        return [(name, state)]
    if not isinstance(state, tuple | list) or len(state) != count:
        raise ValueError(
            f"{name}: expected a tuple of {count} arrays{', h first' * ('state' in name)}, "
            f"found {arrays.describe(state)}"
        )
    return [(f"{name}[{index}]", value) for index, value in enumerate(state)]


def split_outputs(name: str, value: Any, count: int) -> tuple[Any, Any]:
    """y and the side outputs, from a cell's `count` outputs or their gradients."""
    if value is None or value is UNWANTED:
        return value, value
    y, *sides = (item for _, item in split_state(name, value, count))
    return y, None if all(side is None for side in sides) else tuple(sides)


def checked_batch_sizes(batch_sizes: Any) -> np.ndarray:
    sizes = arrays.integers("batch_sizes", batch_sizes, 1, MAX_SIZE)
    if sizes.ndim != 1 or not len(sizes) or (sizes[1:] > sizes[:-1]).any():
        raise ValueError(f"batch_sizes: expected a list of sizes that never rise, found {sizes}")
    return sizes


def checked_lengths(lengths: Any, sizes: Sizes, name: str = "lengths") -> np.ndarray:
    """A copy, as int64. That of a single sequence may be a bare number."""
    lengths = arrays.integers(name, lengths, 0, sizes.steps)
    if lengths.shape != (sizes.batch,) and (lengths.ndim, sizes.batch) != (0, 1):
        raise ValueError(f"{name}: expected shape ({sizes.batch},), found {lengths.shape}")
    return lengths.reshape(-1)


def find_form(
    forms: Sequence[Form], width: int, shape: Shape, batch_sizes: Any = None, state: Any = None,
    name: str = "x",
) -> tuple[Form, Sizes]:  # fmt: skip
    """Of a call whose x has this shape. `state` decides between forms that are alike in x."""
    shape, is_packed, found = tuple(shape), batch_sizes is not None, None
    rank = getattr(state[0] if isinstance(state, tuple | list) and state else state, "ndim", 0)
    for form in forms:
        if (is_packed or len(form.sequence) + 1 == len(shape)) and form.is_packed == is_packed:
            if len(form.state) + 1 == rank or not (found or rank):
                found = form
                break
            found = found or form
    if found and is_packed:
        given = checked_batch_sizes(batch_sizes)
        sizes = Sizes(len(given), int(given[0]), int(given.sum()))
        if shape != (rows := (sizes.rows, width)):
            raise ValueError(f"{name}: expected shape {rows} for these batch_sizes, found {shape}")
        return found, sizes
    if found and shape[-1] == width:
        return found, found.sizes(shape)
    forms = [form for form in forms if form.is_packed == is_packed]
    texts = (str((*(Size(a).name for a in f.sequence), width)).replace("'", "") for f in forms)
    raise ValueError(f"{name}: expected shape {' or '.join(dict.fromkeys(texts))}, found {shape}")


class Checks:
    """For one pass and one kind of caller.

    Attributes:
        forms: the ports of each form of call.
        roles: the same, by argument.
        results: the roles that an entry returns.
    """

    def __init__(
        self, conf: RnnConf, convention: Convention, ports: Callable[..., Ports] | None = None
    ) -> None:
        ports = ports or functools.partial(ports_of, conf)
        self._conf, self._convention, self.results = conf, convention, results_of(conf)
        self.forms = {form: ports(convention, form) for form in convention.forms}
        self.roles = {form: _roles(ports) for form, ports in self.forms.items()}
        self._x = self.forms[convention.forms[0]][0]

    def sizes_of(self, given: Arguments) -> tuple[Form, Sizes]:
        name, conf = self._x.name, self._conf
        if not isinstance(getattr(given.x, "shape", None), tuple):
            raise TypeError(f"{name}: expected an array, found {arrays.describe(given.x)}")
        if given.batch_sizes is not None and given.lengths is not None:
            raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
        state = given.state_out if given.state is None else given.state
        form, sizes = find_form(
            self._convention.forms, self._x.axes[-1], given.x.shape, given.batch_sizes, state, name
        )
        most = MAX_SIZE if sizes.batch else sizes.steps, MAX_SIZE  # no rows run no steps
        if self._convention.has_capacity:
            most = conf.n_iter, conf.mb
        if sizes.steps > most[0] or sizes.batch > most[1]:
            raise ValueError(
                f"{name}: expected at most steps={most[0]} and batch={most[1]}, "
                f"found {sizes.steps} and {sizes.batch}"
            )
        return form, sizes

    def run(self, run: Run, given: Arguments, backend: ArrayBackend) -> tuple[Any, ...]:
        """Raises, or returns what `run` does for arguments that kernels can take. Inputs that they
        cannot read are copied. If the convention `converts`, an unsuitable y is too."""
        converts, out, x = self._convention.converts, given.y, self._x
        if converts:
            given = Arguments(backend.convert(x.name, given.x, x.dtype), *given[1:])
        (form, sizes), values = self.sizes_of(given), list(given)
        roles, has_outputs = self.roles[form], False
        for role, position, flags, is_bare, ports in roles:
            value = values[position]
            if value is UNWANTED or (value is None and not flags & usage.REQUIRED):
                continue
            has_outputs |= flags & (usage.WRITTEN | usage.OPAQUE) == usage.WRITTEN
            checker = NUMPY if role in ON_HOST else backend
            if position == _Y and converts:
                fits = backend.check_out(out, ports[0].dtype, sizes.of(ports[0].axes))
                values[_Y] = self.check(ports[0], out, sizes, backend) if fits else None
            elif is_bare:
                values[position] = self.check(ports[0], value, sizes, checker)
            else:
                pairs = zip(ports, _items(ports, value), strict=True)
                values[position] = tuple([self.check(p, v, sizes, checker) for p, v in pairs])
        if has_outputs:
            _check_apart(roles, Arguments._make(values)._replace(y=out), backend)
        results = run(Arguments._make(values), form, sizes)
        if not has_outputs:
            return results
        if out is not None and values[_Y] is None:
            backend.assign(out, results[0])
        own = (given[POSITION(role)] for role in self.results)
        return tuple(
            [r if o is None or o is UNWANTED else o for o, r in zip(own, results, strict=True)]
        )

    def check(self, port: Port, value: Any, sizes: Sizes, backend: ArrayBackend) -> Array:
        (role, name, dtype, _, flags, _), shape = port, sizes.of(port.axes)
        if flags & usage.BUFFER:
            return backend.check_bytes(name, value, shape[0], bool(flags & usage.WRITTEN))
        if value is None:
            raise (ValueError if flags & usage.REQUIRED else TypeError)(
                f"{name}: expected an array of shape {shape}, found None"
            )
        if role == "resets" and flags & usage.ABSENT:
            raise ValueError(NO_REVERSED_RESETS)
        if role == "batch_sizes":
            return checked_batch_sizes(value)
        if flags & usage.NARROW:
            return checked_lengths(value, sizes, name)
        if role in ON_HOST:
            value = arrays.as_array(name, value)
        elif self._convention.converts and not flags & usage.WRITTEN:
            value = backend.convert(name, value, dtype)
        if flags & usage.COLUMN and getattr(value, "shape", None) == (*shape, 1):
            shape = (*shape, 1)
        if flags & usage.WRITTEN:
            array = backend.check(name, value, dtype, shape)
            return backend.check_writable(name, array, not flags & usage.STRIDED)
        array = backend.readable(name, value, dtype, shape)
        # An infinite c can make a NaN too.
        if flags & usage.FINITE and not backend.is_finite(array):
            raise ValueError(f"{name}: expected finite numbers to quantize, found NaN or infinity")
        return array


def _check_apart(roles: Sequence[Role], checked: Arguments, backend: ArrayBackend) -> None:
    inputs: dict[str, Array] = {}
    outputs: dict[str, Array] = {}
    for role, position, flags, is_bare, ports in roles:
        if (value := checked[position]) is None or value is UNWANTED or flags & usage.OPAQUE:
            continue
        for port, array in zip(ports, [value] if is_bare else value, strict=True):
            # A final state may replace the initial one.
            final = checked.state_out if role == "state" else None
            if final is None or not backend.is_same(array, final if is_bare else final[port.index]):
                (outputs if flags & usage.WRITTEN else inputs)[port.name] = array
    backend.check_apart(outputs, inputs)


def _items(group: Ports, value: Any) -> Sequence[Any]:
    """Of a role that takes a tuple. A caller's states may be anything."""
    if "state" in group[0].role:
        return [item for _, item in split_state(group[0].name.partition("[")[0], value, len(group))]
    return [None] * len(group) if value is None else value

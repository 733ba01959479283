"""Checks a call's arguments against the ports in Python, which can say what is wrong."""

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

Run = Callable[[Arguments, Ports, Sizes], tuple[Any, ...]]


def split_state(name: str, state: Any, count: int) -> list[tuple[str, Any]]:
    """Each state with its name in errors. A cell with one state takes it bare."""
    if count == 1:
        return [(name, state)]
    if not isinstance(state, tuple | list) or len(state) != count:
        raise ValueError(
            f"{name}: expected a tuple of {count} arrays, h first, found {arrays.describe(state)}"
        )
    return [(f"{name}[{index}]", value) for index, value in enumerate(state)]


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
    shape, is_packed = tuple(shape), batch_sizes is not None
    forms = [form for form in forms if form.is_packed == is_packed]
    if is_packed:
        given = checked_batch_sizes(batch_sizes)
        sizes = Sizes(len(given), int(given[0]), int(given.sum()))
        if shape != (rows := (sizes.rows, width)):
            raise ValueError(f"{name}: expected shape {rows} for these batch_sizes, found {shape}")
    elif fitting := [f for f in forms if len(f.sequence) + 1 == len(shape) and shape[-1] == width]:
        forms, found = fitting, dict(zip(fitting[0].sequence, shape, strict=False))
        sizes = Sizes(found.get(Size.T, 1), found.get(Size.N, 1), 1)
    else:
        texts = (str((*(Size(a).name for a in f.sequence), width)).replace("'", "") for f in forms)
        expected = " or ".join(dict.fromkeys(texts))
        raise ValueError(f"{name}: expected shape {expected}, found {shape}")
    rank = getattr(state[0] if isinstance(state, tuple | list) and state else state, "ndim", 0)
    return next((form for form in forms if len(form.state) + 1 == rank), forms[0]), sizes


class Checks:
    """For one pass and one kind of caller.

    Attributes:
        forms: the ports of each form of call.
        results: the roles that an entry returns.
    """

    def __init__(self, conf: RnnConf, convention: Convention, half: str = "") -> None:
        self._conf, self._convention, self.results = conf, convention, results_of(conf)
        self.forms = {form: ports_of(conf, convention, form, half) for form in convention.forms}

    def sizes_of(self, given: Arguments) -> tuple[Ports, Sizes]:
        name, conf = self.forms[self._convention.forms[0]][0].name, self._conf
        if not hasattr(given.x, "shape"):
            raise TypeError(f"{name}: expected an array, found {arrays.describe(given.x)}")
        if given.batch_sizes is not None and given.lengths is not None:
            raise ValueError("lengths: expected None, since batch_sizes gives the lengths")
        state = given.state_out if given.state is None else given.state
        form, sizes = find_form(
            self._convention.forms, conf.slc, given.x.shape, given.batch_sizes, state, name
        )
        most = (conf.n_iter, conf.mb) if self._convention.has_capacity else (MAX_SIZE, MAX_SIZE)
        if sizes.steps > most[0] or sizes.batch > most[1]:
            raise ValueError(
                f"{name}: expected at most steps={most[0]} and batch={most[1]}, "
                f"found {sizes.steps} and {sizes.batch}"
            )
        return self.forms[form], sizes

    def run(self, run: Run, given: Arguments, backend: ArrayBackend) -> tuple[Any, ...]:
        """Raises, or returns what `run` does for arguments that kernels can take. Inputs that they
        cannot read are copied. If the convention `converts`, an unsuitable y is too."""
        converts, out, first = (
            self._convention.converts,
            given.y,
            self.forms[self._convention.forms[0]][0],
        )
        if converts:
            given = given._replace(x=backend.convert(first.name, given.x, first.dtype))
        (ports, sizes), values = self.sizes_of(given), list(given)
        inputs: dict[str, Array] = {}
        outputs: dict[str, Array] = {}
        by_role: dict[str, list[Port]] = {}
        for port in ports:
            by_role.setdefault(port.role, []).append(port)
        if converts and out is not None and out is not UNWANTED:
            (port,) = by_role["y"]
            if not backend.check_out(out, port.dtype, sizes.of(port.axes)):
                outputs[port.name], values[POSITION("y")] = out, None
        for role, group in by_role.items():
            value, flags = values[POSITION(role)], group[0].usage
            if value is UNWANTED or (value is None and not flags & usage.REQUIRED):
                continue
            items = [value] if group[0].index is None else _items(group, value)
            checker = NUMPY if role in ON_HOST else backend
            checked = [
                self._check(*pair, sizes, checker) for pair in zip(group, items, strict=True)
            ]
            values[POSITION(role)] = checked[0] if group[0].index is None else tuple(checked)
            if not flags & usage.OPAQUE:
                named = zip((port.name for port in group), checked, strict=True)
                (outputs if flags & usage.WRITTEN else inputs).update(named)
        if outputs:
            states = zip(by_role.get("state", ()), by_role.get("state_out", ()), strict=True)
            for initial, final in states:  # a final state may replace the initial one
                pair = inputs.get(initial.name), outputs.get(final.name)
                if pair[0] is not None and pair[1] is not None and backend.is_same(*pair):
                    del inputs[initial.name]
            backend.check_apart(outputs, inputs)
        results = list(run(Arguments._make(values), ports, sizes))
        if out is not None and values[POSITION("y")] is None:
            backend.assign(out, results[0])
        own = (given[POSITION(role)] for role in self.results)
        return tuple(
            [r if o is None or o is UNWANTED else o for o, r in zip(own, results, strict=True)]
        )

    def _check(self, port: Port, value: Any, sizes: Sizes, backend: ArrayBackend) -> Array:
        name, dtype, shape, flags = port.name, port.dtype, sizes.of(port.axes), port.usage
        if flags & usage.BUFFER:
            return backend.check_bytes(name, value, shape[0], bool(flags & usage.WRITTEN))
        if value is None:
            raise (ValueError if flags & usage.REQUIRED else TypeError)(
                f"{name}: expected an array of shape {shape}, found None"
            )
        if port.role == "batch_sizes":
            return checked_batch_sizes(value)
        if flags & usage.NARROW:
            return checked_lengths(value, sizes, name)
        if port.role in ON_HOST:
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


def _items(group: list[Port], value: Any) -> Sequence[Any]:
    """Of a role that takes a tuple. A caller's states may be anything."""
    if "state" in group[0].role:
        return [item for _, item in split_state(group[0].name.partition("[")[0], value, len(group))]
    return [None] * len(group) if value is None else value

"""The host for Python's arrays on a GPU. It is Python, since the arrays are other libraries'.

All that follows from a call's *signature* is worked out once. A later call on tensors then only
compares them with that. The checks see any other, to say what is wrong or mend it.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np

from rnnprims.conf.checks import Role
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.ports import (
    BUFFER,
    FINITE,
    OFFSET,
    ON_HOST,
    OPAQUE,
    POSITION,
    REQUIRED,
    RESULT,
    STRIDED,
    UNWANTED,
    WRITTEN,
    Arguments,
    Form,
    Port,
)
from rnnprims.conf.target import LINE
from rnnprims.cuda.codegen.ptx import VECTOR
from rnnprims.cuda.engine import CudaExecutable, CudaPlan
from rnnprims.cuda.pack import packing
from rnnprims.cuda.runtime import stamps
from rnnprims.cuda.runtime.memory import Buffer
from rnnprims.hosts.device_arrays import Backend, TorchBackend, backend_of
from rnnprims.hosts.device_rows import compiled_fill, sorted_rows
from rnnprims.runtime.arrays import as_array
from rnnprims.runtime.backend import NUMPY, Array, Shape
from rnnprims.runtime.lazy import lazy

_WEIGHTS, _PARAMETERS, _WORKSPACE, _RECEIPT = map(
    POSITION, ("weights", "parameters", "workspace", "receipt")
)
_ROWS = [(role, POSITION(role)) for role in ON_HOST if role != "receipt"]
_KEPT_ROW_BYTES = 1 << 14  # a call with more lengths or flags is worked out anew


def _with_strides(backend: Backend, words: list[int], arrays: Sequence[Array]) -> list[int]:
    return [w for at, a in zip(words, arrays, strict=True) for w in (at, *backend.strides(a))]


class _Roles:
    """What follows from the form of a call and the types of its arguments.

    Attributes:
        given: the roles whose arrays it brings, apart from the host's and the packed weights.
        new: the ports of the results that it lacks.
        buffers: those that it lacks, the workspace first.
        order: the roles of its words.
        pick: takes the entry's results from the new arrays, the buffers, None and the arguments.
        is_usual: whether its tensors need no more checks than `locate` makes.
    """

    def __init__(self, executable: CudaExecutable, form: Form, kinds: tuple[type, ...]) -> None:
        self.given, self.new, self.unwanted = list[Role](), list[Port](), list[int]()
        self.buffers, self.on_host, places = list[str](), dict[str, Port](), dict[str, Any]()
        self.packed_bytes, self.is_usual, conf = 0, True, executable.conf
        for entry in executable.checks.roles[form]:
            role, position, usage, is_bare, ports = entry
            kind = kinds[position] if position < len(kinds) else NoneType
            if kind is type(UNWANTED):
                self.unwanted.append(position)
            elif kind is NoneType:
                self.is_usual &= not usage & REQUIRED
                if role in ("workspace", "scratchpad"):
                    self.buffers.insert(0, role)
                elif usage & RESULT:
                    start = len(self.new)
                    self.new += ports
                    places[role] = start if is_bare else slice(start, len(self.new))
            elif role in ON_HOST:
                self.on_host[role] = ports[0]
            elif role == "weights":
                self.packed_bytes = ports[0].axes[0]
                self.is_usual &= kind is Buffer
            else:
                self.given.append(entry)
                places[role] = position - len(kinds)
                self.is_usual &= not usage & (FINITE | STRIDED) and (is_bare or kind is tuple)
                self.is_usual &= not usage & BUFFER or (role == "workspace" and not conf.is_fwd)
        self.draws_seed = conf.is_fwd and conf.is_training and "seed" not in places
        places, none = {"workspace": len(self.new)} | places, len(self.new) + len(self.buffers)
        self.pick = operator.itemgetter(*[places.get(r, none) for r in executable.checks.results])
        self.order = (
            *dict.fromkeys(port.role for port in self.new), *self.buffers,
            *["weights"] * bool(self.packed_bytes), *[role for role, *_ in self.given],
            *["seed"] * self.draws_seed,
        )  # fmt: skip
        # Outputs and what they must not overlap, by their words. A state may be replaced in place.
        seen = list(enumerate(port for *_, ports in self.given for port in ports))
        self.apart = [
            (i, j, output, other, (output.role, output.index) == (f"{other.role}_out", other.index))
            for i, output in seen
            if self.is_usual and output.usage & WRITTEN
            for j, other in seen
            if j != i and not (output.usage | other.usage) & OPAQUE
        ]


class _DeviceCall:
    """What follows from a signature: x's shape, the type of each argument, and the role, dtype,
    shape and bytes of each that says which rows run."""

    backend: Any = None  # PyTorch's, once it `expect`s tensors

    def __init__(
        self, executable: CudaExecutable, roles_of: Callable[..., _Roles], shape: Shape,
        kinds: tuple[type, ...], *rows: Any,
    ) -> None:  # fmt: skip
        self._executable, checks = executable, executable.checks
        self._rows = {role: np.frombuffer(data, dtype).reshape(n) for role, dtype, n, data in rows}
        form, sizes = checks.sizes_of(Arguments(SimpleNamespace(shape=shape), **self._rows))
        self.roles, self._sizes = roles_of(form, kinds), sizes
        for role, array in self._rows.items():
            if role == "batch_sizes":  # `sizes_of` has checked it
                self._rows[role] = array.astype(np.int64, copy=False)
            else:
                self._rows[role] = checks.check(self.roles.on_host[role], array, sizes, NUMPY)
        self.new = [(sizes.of(port.axes), port.dtype) for port in self.roles.new]

    @lazy
    def plan(self) -> CudaPlan:
        """It may compile, so it waits until the arrays have passed."""
        rows = sorted_rows(self._executable.conf, self._sizes, self._rows)
        return self._executable.plan(self._sizes, rows, self.roles.order)

    def expect(self, backend: Backend) -> None:
        """Notes what `locate` needs, if such a call can do without the checks."""

        def nbytes(port: Port) -> int:
            return math.prod(self._sizes.of(port.axes)) * port.dtype.itemsize

        if self.roles.is_usual and type(backend) is TorchBackend:
            self._apart = [
                (i, j, range(1 - nbytes(other), nbytes(output)), may_replace)
                for i, j, output, other, may_replace in self.roles.apart
            ]
            converts = self._executable.convention.converts
            self._expected = [backend.expect(r, self._sizes, converts) for r in self.roles.given]
            self.backend = backend

    def locate(self, values: Sequence[Any], copies: list[Array]) -> list[int] | None:
        """The words of the given tensors, or None if the checks must see them."""
        if self.backend is None:
            return None
        for position in self.roles.unwanted:
            if values[position] is not UNWANTED:
                return None
        if words := self.backend.locate_usual(values, self._expected, copies):
            for output, other, overlapping, may_replace in self._apart:
                distance = words[other] - words[output]
                if distance in overlapping and (distance or not may_replace):
                    return None
        return words


class DeviceEntry:
    def __init__(self, executable: CudaExecutable, framework: Backend | None = None) -> None:
        """A framework gives the backend of all its calls. Otherwise x decides."""
        self._executable, self._framework = executable, framework
        roles_of = functools.lru_cache(64)(functools.partial(_Roles, executable))
        self._new_call = functools.partial(_DeviceCall, executable, roles_of)
        self._kept_call = functools.lru_cache(256)(self._new_call)
        compiled_fill()

    def _call_of(self, values: Sequence[Any]) -> _DeviceCall:
        signature: list[Any] = [values[0].shape, tuple(map(type, values))]
        nbytes = 0
        for role, position in _ROWS:
            if position < len(values) and values[position] is not None:
                array = as_array(role, values[position])
                signature.append((role, array.dtype, array.shape, array.tobytes()))
                nbytes += array.nbytes
        return (self._new_call if nbytes > _KEPT_ROW_BYTES else self._kept_call)(*signature)

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        device = self._executable.device
        copies: list[Array] = []
        try:
            call = self._call_of(values)
            if call.backend is None:
                call.expect(self._framework or backend_of(values[0], device))
            words = call.locate(values, copies)
        except (AttributeError, TypeError, ValueError, RuntimeError):  # the checks will say which
            words = None
        with device:
            if words:
                return self._run(call.backend, call, values, words)
            backend = self._framework or backend_of(values[0], device)
            run = functools.partial(self._run_checked, backend)
            return self._executable.checks.run(run, Arguments(*values), backend)

    def _run_checked(self, backend: Backend, given: Arguments, *_: object) -> tuple[Any, ...]:
        call, words = self._call_of(given), []
        for role, position, usage, is_bare, _ in call.roles.given:
            adds = role == "dparameters" and self._executable.convention.accumulates
            arrays = [given[position]] if is_bare else given[position]
            found = backend.locate(arrays, adds or not usage & WRITTEN, usage & WRITTEN != 0)
            words += _with_strides(backend, found, arrays) if usage & STRIDED else found
        return self._run(backend, call, given, words)

    def _run(
        self, backend: Backend, call: _DeviceCall, values: Sequence[Any], given: list[int]
    ) -> tuple[Any, ...]:
        """Allocates what the call lacks. `given` has the words of the other arrays."""
        (sizes, executor, at, groups), roles = call.plan, call.roles
        if roles.packed_bytes:
            if (weights := values[_WEIGHTS]).nbytes < roles.packed_bytes:
                backend.check_bytes("packed", weights, roles.packed_bytes, False)
            if weights.device is not executor.device:
                raise ValueError(
                    f"packed: expected weights on cuda:{executor.device.ordinal}, "
                    f"found them on cuda:{weights.device.ordinal}"
                )
            given.insert(0, weights.address)
        made, stream = [], backend.stream
        for shape, dtype in call.new:
            made.append(backend.empty(shape, dtype))
        if "workspace" in roles.buffers:
            made.append(workspace := backend.empty_bytes(sizes.workspace))
        elif "workspace" in at:
            workspace = values[_WORKSPACE]
            if getattr(workspace, "nbytes", 0) < sizes.workspace:
                backend.check_bytes("result.workspace", workspace, sizes.workspace, False)
        if "scratchpad" in roles.buffers:
            made.append(backend.temporary(sizes.scratchpad))
        words = backend.locate(made, False, True) + given
        copies = []
        for index in executor.conf.read_by_vectors:
            if words[at["parameters"] + index] % VECTOR:  # a view into a flat buffer, as in FSDP
                copies.append(backend.copy(values[_PARAMETERS][index]))
                (words[at["parameters"] + index],) = backend.locate(copies[-1:], True, False)
        if "workspace" in at:
            _open_workspace(call, workspace, values[_RECEIPT], words, stream)
        for run in groups:
            run(words, stream)
        backend.finish()
        return roles.pick((*made, None, *values))


def _open_workspace(
    call: _DeviceCall, array: Array, receipt: Any, words: list[int], stream: int
) -> None:
    """Moves its word to where the regions start. Forward also fills in the receipt and the seed."""
    (sizes, executor, at, _), (seed, stamp, offset, _) = call.plan, receipt.tolist()
    start = words[at["workspace"]]
    if executor.conf.is_fwd:
        receipt[OFFSET] = offset = -start % LINE
        if stamp:
            stamps.note(array, start, sizes.workspace, stamp)
        if call.roles.draws_seed:
            words += executor.seed_words(seed, seed == stamp, stream)
        else:
            words[-1:] = 0, words[-1], 0
    elif (start + offset) % VECTOR or not (0 <= offset < LINE and stamps.is_intact(array, stamp)):
        raise ValueError(
            "result: expected the workspace that its forward call filled, found another call's"
        )
    words[at["workspace"]] += offset


def pack(layout: WeightsLayout, weights: Sequence[Mapping[str, Array]]) -> Buffer:
    """Device arrays are packed on their own device and stream, and NumPy's on the current one."""
    pairs = zip(weights, layout.shapes, strict=True)
    plain = [cell[name] for cell, shapes in pairs for name, _ in shapes]
    backend = backend_of(plain[0] if plain else np.empty(0))
    with backend.device:
        packed = backend.lasting(layout.size)
        words = _with_strides(backend, backend.locate(plain, True, False), plain)
        packing(backend.device, layout).replay([packed.address, *words], backend.stream)
        backend.finish()
    return packed

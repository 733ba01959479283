"""The host for Python's arrays on a GPU. It is Python, since the arrays are other libraries'.

All that follows from a call's *signature* is worked out once. A later call on tensors then only
compares them with that. The checks see any other, to say what is wrong or mend it.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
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


class _DeviceCall:
    """What follows from a signature: x's shape, the type of each argument, and the role, dtype,
    shape and bytes of each that says which rows run.

    Attributes:
        given: the roles whose arrays it brings, apart from the host's and the packed weights.
        new: the shape and dtype of each result that it lacks, apart from the workspace.
        pick: takes the entry's results from those, the buffers, None and the arguments.
    """

    backend: Any = None  # once it is known to be PyTorch's

    def __init__(
        self, executable: CudaExecutable, shape: Shape, kinds: tuple[type, ...], *rows: Any
    ) -> None:
        self._executable, checks, conf = executable, executable.checks, executable.conf
        on_host = {role: np.frombuffer(data, dtype).reshape(n) for role, dtype, n, data in rows}
        form, self._sizes = checks.sizes_of(Arguments(SimpleNamespace(shape=shape), **on_host))
        self.given: list[Role] = []
        self.new: list[tuple[Shape, np.dtype]] = []
        self._unwanted, self._is_usual, self.n_strided = list[int](), True, 0
        self.packed_bytes, self.lacks, lacked, places = 0, [], [], dict[str, Any]()
        for entry in checks.roles[form]:
            role, position, usage, is_bare, ports = entry
            kind = kinds[position] if position < len(kinds) else NoneType
            if role in on_host:
                on_host[role] = checks.check(ports[0], on_host[role], self._sizes, NUMPY)
            elif kind is type(UNWANTED):
                self._unwanted.append(position)
            elif kind is NoneType:
                self._is_usual &= not usage & REQUIRED
                if role in ("workspace", "scratchpad"):
                    self.lacks.insert(0, role)
                elif usage & RESULT:
                    start = len(self.new)
                    self.new += [(self._sizes.of(port.axes), port.dtype) for port in ports]
                    places[role] = start if is_bare else slice(start, len(self.new))
                    self.n_strided = len(ports) if usage & STRIDED else 0  # that role is the last
                    lacked.append(role)
            elif role == "weights":
                self.packed_bytes = ports[0].axes[0]
                self._is_usual &= kind is Buffer
            elif role != "receipt":
                self.given.append(entry)
                places[role] = position - len(kinds)
                self._is_usual &= not usage & (FINITE | STRIDED) and (is_bare or kind is tuple)
                self._is_usual &= not usage & BUFFER or (role == "workspace" and not conf.is_fwd)
        self._on_host, self.draws_seed = Arguments(**on_host), "seed" not in places
        places = {"workspace": len(self.new)} | places
        none = len(self.new) + len(self.lacks)
        self.pick = operator.itemgetter(*[places.get(role, none) for role in checks.results])
        self._roles = (
            *lacked, *self.lacks, *["weights"] * bool(self.packed_bytes),
            *[role for role, *_ in self.given],
            *["seed"] * (self.draws_seed and conf.is_fwd and conf.is_training),
        )  # fmt: skip

    @lazy
    def plan(self) -> CudaPlan:
        """It may compile, so it waits until the arrays have passed."""
        rows = sorted_rows(self._executable.conf, self._on_host, self._sizes)
        return self._executable.plan(self._sizes, rows, self._roles)

    def expect(self, backend: Backend) -> None:
        """Notes what `locate` needs, if such a call can do without the checks."""
        if not (self._is_usual and type(backend) is TorchBackend):
            return
        converts, found = self._executable.convention.converts, list[tuple[Port, int]]()
        for *_, ports in self.given:
            found += [(p, math.prod(self._sizes.of(p.axes)) * p.dtype.itemsize) for p in ports]
        self._apart = [
            (
                i,
                j,
                range(1 - size, own),
                (port.role, port.index) == (f"{other.role}_out", other.index),
            )
            for i, (port, own) in enumerate(found)
            if port.usage & (WRITTEN | OPAQUE) == WRITTEN
            for j, (other, size) in enumerate(found)
            if i != j and not other.usage & OPAQUE
        ]
        self._expected = [backend.expect(role, self._sizes, converts) for role in self.given]
        self.backend = backend

    def locate(self, values: Sequence[Any], copies: list[Array]) -> list[int] | None:
        """The words of the given tensors, or None if the checks must see them."""
        if self.backend is None:
            return None
        for position in self._unwanted:
            if values[position] is not UNWANTED:
                return None
        if words := self.backend.locate_usual(values, self._expected, copies):
            for output, other, overlapping, may_replace in self._apart:
                if (gap := words[other] - words[output]) in overlapping and (
                    gap or not may_replace
                ):
                    return None
        return words


class _DeviceEntry:
    def __init__(self, executable: CudaExecutable, framework: Backend | None = None) -> None:
        """A framework gives the backend of all its calls. Otherwise x decides."""
        self._executable, self._framework = executable, framework
        self._kept_call = functools.lru_cache(256)(functools.partial(_DeviceCall, executable))
        compiled_fill()

    def _call_of(self, values: Sequence[Any]) -> _DeviceCall:
        signature, nbytes = [values[0].shape, tuple(map(type, values))], 0
        for role, position in _ROWS:
            if position < len(values) and values[position] is not None:
                array = as_array(role, values[position])
                signature.append((role, array.dtype, array.shape, array.tobytes()))
                nbytes += array.nbytes
        if nbytes > _KEPT_ROW_BYTES:
            return _DeviceCall(self._executable, *signature)
        return self._kept_call(*signature)

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        device, copies = self._executable.device, []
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
        for role, position, usage, is_bare, _ in call.given:
            adds = role == "dparameters" and self._executable.convention.accumulates
            arrays = [given[position]] if is_bare else given[position]
            found = backend.locate(arrays, adds or not usage & WRITTEN, usage & WRITTEN != 0)
            words += _with_strides(backend, found, arrays) if usage & STRIDED else found
        return self._run(backend, call, given, words)

    def _run(
        self, backend: Backend, call: _DeviceCall, values: Sequence[Any], given: list[int]
    ) -> tuple[Any, ...]:
        """Allocates what the call lacks. `given` has the words of the other arrays."""
        sizes, executor, at, groups = call.plan
        if call.packed_bytes:
            if (weights := values[_WEIGHTS]).nbytes < call.packed_bytes:
                backend.check_bytes("packed", weights, call.packed_bytes, False)
            if weights.device is not executor.device:
                raise ValueError(
                    f"packed: expected weights on cuda:{executor.device.ordinal}, "
                    f"found them on cuda:{weights.device.ordinal}"
                )
            given.insert(0, weights.address)
        made, stream = [], backend.stream
        for shape, dtype in call.new:
            made.append(backend.empty(shape, dtype))
        if "workspace" in call.lacks:
            made.append(workspace := backend.empty_bytes(sizes.workspace))
        elif "workspace" in at and getattr(workspace := values[_WORKSPACE], "nbytes", 0) < sizes[3]:
            backend.check_bytes("result.workspace", workspace, sizes.workspace, False)
        if "scratchpad" in call.lacks:
            made.append(backend.temporary(sizes.scratchpad))
        words = backend.locate(made, False, True)
        if call.n_strided:
            last = slice(len(call.new) - call.n_strided, len(call.new))
            words[last] = _with_strides(backend, words[last], made[last])
        words += given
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
        return call.pick((*made, None, *values))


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
        if call.draws_seed:
            words += executor.seed_words(seed, seed == stamp, stream)
        else:
            words[-1:] = 0, words[-1], 0
    elif (start + offset) % VECTOR or not (0 <= offset < LINE and stamps.is_intact(array, stamp)):
        raise ValueError(
            "result: expected the workspace that its forward call filled, found another call's"
        )
    words[at["workspace"]] += offset


bind = _DeviceEntry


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

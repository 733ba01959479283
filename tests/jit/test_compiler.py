"""Executors: Python functions on records and addresses, as C functions."""

import ctypes
import importlib
import inspect

import numpy as np
import pytest

from rnnprims.jit import executors, intrinsics
from rnnprims.jit.intrinsics import address_of, call, local, word
from rnnprims.runtime.records import Linked, Pointer, Record, Table, Trailing
from tests.support import isolation


class Inner(Record):
    alignment = 32

    first: int
    second: int


class Outer(Record):
    before: int
    nested: Inner
    pointer: Pointer[Inner]
    table: Table[Inner]
    numbers: int
    rest: Trailing[Inner]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """The fingerprint does not cover this file."""
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path))


@executors.jit
def digits(inner: Inner) -> int:
    return 10 * inner.first + inner.second


@executors.jit
def read_all(outer: Outer) -> int:
    copy = local(Inner, outer.table[1])
    copy.first += 1
    total = outer.before
    for inner in (outer.nested, outer.pointer, outer.table[1], copy, outer.rest[1]):
        total = 100 * total + call(address_of(digits), inner)
    return 10 * total + word(outer.numbers, 2)


@executors.jit
def may_raise(step: int) -> int:
    return len(range(0, 9, step))


def run_read_all():
    a, b, c, d = (Inner(first=2 * i + 2, second=2 * i + 3) for i in range(4))
    outer = Linked(
        Outer(before=1, nested=a, pointer=b, table=(a, c), numbers=np.arange(5, 8), rest=(a, d))
    )
    print(
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(*executors.load(read_all))(outer.address)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"NUMBA_DISABLE_JIT": 1},
        {"NUMBA_BOUNDSCHECK": 1, "NUMBA_OPT": 0, "NUMBA_CPU_NAME": "generic", "NUMBA_DEBUGINFO": 1},
    ],
)
def test_python_and_compiled_code_agree_on_records_whatever_numbas_settings(settings):
    """The second process takes the code from the cache, and has other addresses."""
    assert [isolation.run(run_read_all, env=settings) for _ in range(2)] == ["123456777897\n"] * 2


def test_an_executor_that_would_need_numba_at_run_time_is_refused():
    with pytest.raises(RuntimeError, match="may raise"):
        executors.load(may_raise)


@pytest.mark.parametrize("host", ["onnx_runtime.schema", "python", "njit"])
@isolation.isolated
def test_each_host_alone_makes_known_all_that_its_executors_call(host):
    """A warm cache would hide it, since nothing is compiled."""
    importlib.import_module(f"rnnprims.hosts.{host}")
    for executor in intrinsics.EXECUTORS:
        for name in executor.__code__.co_names:
            called = executor.__globals__.get(name)
            if inspect.isfunction(called) and called.__module__.startswith("rnnprims.conf"):
                assert called in intrinsics.EXECUTORS, (executor, name)

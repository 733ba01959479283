"""What the engine assumes of Numba and NumPy beyond their documented interfaces."""

import inspect

import numpy as np
import pytest
from numba.core import caching

from rnnprims.cpu import jit
from rnnprims.cpu.codegen.intrinsics import Record, as_array, at, word
from rnnprims.cpu.jit import Address, entry, helper
from rnnprims.runtime import cache
from tests.support import isolation
from tests.support.isolation import isolated


class Inner(Record):
    first: int
    second: int


class Outer(Record):
    before: int
    inner: Inner
    after: int


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """The fingerprint does not cover this file."""
    monkeypatch.setenv("RNNPRIMS_CACHE_DIR", str(tmp_path))


@helper
def twice(value):
    return 2 * value


def echo(address: Address, number: int) -> int:
    return address + twice(number)


def swap(address: Address) -> int:
    inner = at(Outer, address, 1).inner
    inner.first, inner.second = inner.second, inner.first
    return word(address, 7)


def test_an_address_is_an_array_a_number_or_none():
    function, array = entry(echo).compiled, np.zeros(9)
    for view in (array, array[3:], array.view(np.recarray), array[::-1]):
        assert function(view, 0) == view.ctypes.data
    assert function(2**40, 2**61) == 2**40 + 2**62
    assert function(None, -1) == -2


def test_python_and_compiled_code_agree_on_a_records_layout():
    records = as_array([Outer(after=4, inner=Inner(second=3, first=2), before=1)] * 2)
    assert entry(swap).compiled(records) == 4
    assert records.tolist() == [[1, 2, 3, 4], [1, 3, 2, 4]]


def test_numba_stores_and_loads_through_our_cache():
    assert not inspect.isabstract(jit._DiskCache)
    for name in ("load_overload", "save_overload"):
        ours, theirs = (
            inspect.signature(getattr(c, name)) for c in (jit._DiskCache, caching.Cache)
        )
        assert len(ours.parameters) == len(theirs.parameters)
    before = cache.compilations()
    assert [entry(echo).compiled(1, 2) for _ in range(3)] == [5] * 3
    assert cache.compilations() == before + 1


@isolated
def test_compiled_code_holds_no_address_of_this_process():
    """Numba's own cache refuses such code, since the address means nothing in the next one."""
    from rnnprims.cpu import pack
    from rnnprims.cpu.threading import pool as threads

    for task in (pack._pack, pack._pack_pieces, threads._worker_main, threads._openmp_main):
        assert not task._result.library.has_dynamic_globals
        assert not task._result.lifted


def call_echo():
    print(entry(echo).compiled(1, 2))


@pytest.mark.parametrize(
    "settings",
    [
        {"NUMBA_DISABLE_JIT": 1},
        {"NUMBA_BOUNDSCHECK": 1, "NUMBA_OPT": 0, "NUMBA_CPU_NAME": "generic", "NUMBA_DEBUGINFO": 1},
    ],
)
def test_numbas_settings_for_debugging_do_no_harm(settings):
    assert isolation.run(call_echo, env=settings) == "5\n"

"""Random problems with every buffer against a guard page, and poisoned where it is an output.

RNNPRIMS_TEST_SEEDS=0:10000 chooses the problems.
"""

import contextlib
import ctypes
import os
import random
import signal
from collections import deque
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.extents import PAGE
from rnnprims.conf.static import CONFIGS
from rnnprims.conf.target import LINE
from rnnprims.hosts import cpython
from rnnprims.hosts import python as python_host
from rnnprims.primitive.forward import new_receipt
from rnnprims.runtime import memory
from rnnprims.runtime.records import Linked
from tests.support import isolation, small_cells
from tests.support.guards import POISON, Guards
from tests.support.one_pass import like_weights, row_major, run_one_pass
from tests.support.pieces import with_flags
from tests.support.problems import (
    CELLS,
    TOLERANCE,
    assert_close,
    assert_same_bits,
    random_problem,
    tree_map,
)
from tests.support.research_cells import MIXED_CELLS, READY_CELLS, research_problem
from tests.support.schedules import GEOMETRIES, INTEGER_SETS, SPLITS, forced_split, geometry

FAMILIES = [
    *("float32", "float64", "bfloat16", "float16", "int8", "int16", "static"),
    *("float32 backward", "float64 backward", "float32 one_pass", "float64 one_pass"),
]
KINDS = [
    (family, name)
    for family in FAMILIES
    for name in (INTEGER_SETS if family in ("int8", "int16", "static") else GEOMETRIES)
]
KINDS += [
    (f"bf16{kind}", name)
    for kind in ("", " backward", " one_pass")
    for name in ("avx512_bf16", "avx512_amx")
]
KINDS += [("int8", "avx512_amx"), ("static", "avx512_amx")]
STATIC_CELLS = [rp.cells.Lstm(), rp.cells.Gru(linear_before_reset=False)]
RESEARCH_KINDS = [kind for kind in KINDS if kind[0] != "static"]


class Case:
    """A problem as the primitives take it."""

    def __init__(self, seed, family, research_cell=None):
        precision, _, backward = family.partition(" ")
        static, self.one_pass = precision == "static", backward == "one_pass"
        dtype = "float64" if precision == "float64" else "float32"
        if research_cell:
            problem = research_problem(research_cell, seed, dtype, sizes=(1, 5, 16, 23, 37, 48))
        else:
            fixed = {"cells": STATIC_CELLS, "skip_input": False} if static else {"cells": CELLS}
            problem = random_problem(seed, dtype, **fixed)
        self.flags = {}
        if random.Random(seed).random() < 0.3:
            problem, self.flags = with_flags(problem)
        self.problem, fpmath = problem, "bf16" if precision == "bf16" else "strict"
        rng, (steps, batch) = problem.rng, problem.sizes
        self.packed_input = rng.random() < 0.2
        self.lengths, self.batch_sizes = problem.lengths, None
        if self.packed_input:
            problem.lengths = -np.sort(-rng.integers(1, steps + 1, batch))
            problem.lengths[0] = steps
            self.lengths = None
            self.batch_sizes = (problem.lengths > np.arange(steps)[:, None]).sum(axis=1)
            problem.x = np.nan_to_num(problem.x)
        if precision in ("bfloat16", "float16"):
            problem.net = problem.net.astype(precision)
        self.backward, self.weights = bool(backward), problem.net.weights
        self.x, self.state = problem.x, problem.state
        self.desc = replace(problem.net.desc, steps=steps, batch=batch, fpmath=fpmath)
        if precision in ("int8", "int16"):
            self.desc = replace(self.desc, weights_dtype=precision)
        if static:
            self._use_static_scheme(rng.choice(CONFIGS))
        self.x = self.as_given(self.x)
        self.return_sequence = backward or rng.random() < 0.9
        self.transposed, self.passes_apart = rng.random(2) < 0.5

    def _use_static_scheme(self, config):
        x = np.nan_to_num(self.x)
        scheme = rp.Quantization.from_samples([x], self.weights, str(config))
        self.desc, self.x = replace(self.desc, quantization=scheme), scheme.encode(x)
        if self.state is not None and scheme.state_dtype == "uint8":
            lstm = isinstance(self.state, tuple)
            h = scheme.encode(self.state[0] if lstm else self.state)
            self.state = (h, self.state[1]) if lstm else h

    def as_given(self, sequence):
        if not self.packed_input:
            return sequence
        order = (1, 0) if self.desc.batch_first else (0, 1)
        return sequence.transpose(*order, 2)[self.problem.is_real.transpose(order)]

    def run(self, guards=None):
        """(y, state), and the gradients if it is a backward case."""
        problem = self.problem

        def placed(tree, transposed=False):
            return tree_map(lambda a: guards.sealed_copy(a, transposed), tree) if guards else tree

        def buffer(nbytes):
            return guards.empty_bytes(nbytes) if guards and nbytes else None

        pd = rp.PrimitiveDesc(self.desc, f"forward_{'training' if self.backward else 'inference'}")
        x, state, weights = (
            placed(self.x),
            placed(self.state),
            placed(self.weights, self.transposed),
        )
        if guards and self.one_pass:
            return self._run_one_pass(x, state, placed)
        packed, scratchpad = rp.reorder(weights, pd.weights_layout), buffer(pd.scratchpad_size)
        if guards:
            guards.seal(packed._buffer)
        result = rp.Primitive(pd)(
            packed, x, state, placed(self.lengths), batch_sizes=placed(self.batch_sizes),
            attention=placed(problem.attention), return_sequence=bool(self.return_sequence),
            seed=problem.seed if self.backward else None,
            scratchpad=scratchpad, workspace=buffer(pd.workspace_size), **placed(self.flags),
        )  # fmt: skip
        if guards:
            check_gaps(scratchpad, 0, pd.conf, "scratchpad")
        if not self.backward:
            return (result.y, result.state), None

        if guards:
            check_gaps(guards.seal(result.workspace), LINE, pd.conf, "workspace")
        pd = pd.backward()
        backward, scratchpad = rp.Primitive(pd), buffer(pd.scratchpad_size)
        dy, dstate = placed(self._cotangents((result.y, result.state)))
        wrt = "data" if self.passes_apart else "both"
        grads = backward(packed, x, result, dy, dstate, wrt, scratchpad=scratchpad)
        if self.passes_apart:
            if guards:
                scratchpad.fill(POISON)
                guards.seal(grads.gates.buffer)
            grads.weights = backward(
                packed, x, result, wrt="weights", gates=grads.gates, scratchpad=scratchpad
            ).weights
        if guards:
            check_gaps(scratchpad, 0, pd.conf, "scratchpad")
        return (result.y, result.state), (grads.x, grads.state, grads.attention, grads.weights)

    def _run_one_pass(self, x, state, placed):
        """As the PyTorch modules do: each pass packs for itself, has no more memory than the call's
        own rows need, and may spend the workspace."""
        desc, attention = self.desc, self.problem.attention
        given = {"lengths": self.lengths, "batch_sizes": self.batch_sizes, **self.flags}
        given = placed(given | {"parameters": row_major(self.weights)})
        given |= {"x": x, "receipt": new_receipt(self.problem.seed)}
        side = None if attention is None else (placed(attention),)
        *outputs, workspace = run_one_pass(
            desc, "forward_training", state=state, side_inputs=side, **given
        )
        overwrites = not self.passes_apart
        dy, dstate = placed(self._cotangents(tuple(outputs)))
        dx, dstate, dside, dparameters = run_one_pass(
            desc, "backward", overwrites, workspace=workspace, dy=dy, dstate_out=dstate, **given
        )
        weights = like_weights(dparameters, self.weights)
        return tuple(outputs), (dx, dstate, dside and dside[0], weights)

    def _cotangents(self, outputs):
        rng = np.random.default_rng(self.problem.seed)
        return tree_map(lambda a: rng.normal(size=a.shape).astype(a.dtype), outputs)


def check_gaps(buffer, header, conf, name):
    """What lies between the regions of the memory map still holds the poison."""
    base, end = header + -buffer.ctypes.data % (LINE if header else PAGE), header
    for region in conf.regions.values():
        if region.space == name:
            assert (buffer[end : base + region.offset] == POISON).all(), region
            end = base + region.offset + region.size
    assert (buffer[end:] == POISON).all()


@ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.POINTER(ctypes.c_int64), ctypes.py_object)
def new_ndarray(rank, shape, dtype):
    return python_host.NUMPY.empty(tuple(shape[:rank]), dtype)


@contextlib.contextmanager
def allocating_from(guards):
    """Also for what the library allocates: results, packed weights and the kernels' tables."""
    keep = Linked._keep

    def guarded_keep(linked, value):
        is_plan = isinstance(value, Linked) and value.symbols
        is_table = isinstance(value, np.ndarray) and value.ndim == 2  # of ports
        if is_plan or is_table:
            value = guards.sealed_copy(value.words if is_plan else value)
        return keep(linked, value)

    with (
        mock.patch.object(python_host, "NUMPY", guards),
        mock.patch.object(cpython, "NEW_NDARRAY", ctypes.cast(new_ndarray, ctypes.c_void_p).value),
        mock.patch("rnnprims.primitive.engines.NUMPY", guards),
        mock.patch.object(memory, "aligned_empty", guards.empty_bytes),
        mock.patch.object(memory, "new_scratch", guards.empty_bytes),
        mock.patch.object(memory, "spare_scratch", deque(maxlen=0)),
        mock.patch.object(Linked, "_keep", guarded_keep),
    ):
        yield


def check_guarded(seed, research):
    kinds = RESEARCH_KINDS if research else KINDS
    family, instruction_set = kinds[seed % len(kinds)]
    # Other tests compile the random cells in float64 anyway.
    cells = READY_CELLS + (MIXED_CELLS if "float64" in family else MIXED_CELLS[-1:])
    case = Case(seed, family, random.Random(~seed).choice(cells) if research else None)
    problem, dtype = case.problem, case.desc.dtype
    split = [*SPLITS, *[(1, 1, 1)] * 4][problem.rng.integers(len(SPLITS) + 4)]
    print(family, instruction_set, split, problem, [*case.flags], flush=True)
    guards = Guards(problem.rng)
    with geometry(instruction_set), forced_split(*split), allocating_from(guards):
        outputs, gradients = case.run(guards)
    guards.check_margins()

    rounds = family.startswith("bf16")  # which only some instruction sets do
    with forced_split(), geometry(instruction_set) if rounds else contextlib.nullcontext():
        plain_outputs, plain_gradients = case.run()
    assert_same_bits(outputs, plain_outputs)
    assert_close(gradients, plain_gradients, 10 * TOLERANCE[dtype])
    # Other tests check the values that the reference cannot give.
    if rounds or family in ("int8", "int16", "static") or research or case.flags:
        assert_close(outputs, outputs, 0)  # which fails on a NaN
    else:
        y, state = problem.expected(case.backward)
        y = case.as_given(y) if case.return_sequence else None
        assert_close(outputs, (y, state), TOLERANCE[dtype])


def check_all_guarded(start, stop, research):
    small_cells.thin_out()
    for seed in range(start, stop):
        check_guarded(seed, research)


@pytest.mark.parametrize(
    ("research", "count"),
    [(False, 5 * len(KINDS)), (True, 3 * len(RESEARCH_KINDS))],
    ids=["standard cells", "means, heads and input-only gates"],
)
def test_no_kernel_leaves_its_buffers_or_reads_what_it_did_not_write(research, count):
    start, stop = map(int, os.environ.get("RNNPRIMS_TEST_SEEDS", f"0:{count}").split(":"))
    output = isolation.run(
        check_all_guarded, seconds=300 + stop - start, start=start, stop=stop, research=research
    )
    assert output.count("RnnDesc") == stop - start


def overrun(offset):
    guards = Guards(np.random.default_rng(0))
    page = guards.empty_bytes(PAGE)
    print(np.lib.stride_tricks.as_strided(page, (2,), (offset,)).sum())


@pytest.mark.parametrize("offset", [-1, PAGE])
def test_the_guards_catch_one_stray_byte(offset):
    with pytest.raises(AssertionError, match=f"status -{signal.SIGSEGV:d}"):
        isolation.run(overrun, offset=offset)

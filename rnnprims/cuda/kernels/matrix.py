"""A plain kernel for a recurrence with an inner axis: see `conf.matrix`.

A block is one warp, and takes tile after tile. A lane has one unit, whose states lie in the warp's
scratch. Gradients that tiles share are added with atomics, so their order is not fixed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cells.expr import Expr
from rnnprims.cells.matrix import LETTERS, Strip
from rnnprims.cells.program import Place
from rnnprims.conf.matrix import MatrixPass
from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import CudaKernel, device, kernel, unrolled
from rnnprims.cuda.codegen.ptx import WARP
from rnnprims.cuda.kernels.equations import compute

_WORDS = 2 + len(LETTERS)  # of an array: its address, and the bytes along its slots and each axis


class MatrixLaunch(NamedTuple):
    scratch: int
    scratch_bytes: int  # of each warp
    first: int  # the time of step 0, and what each step adds to it
    onward: int
    chunk: int
    t: int
    n: int
    g: int
    h: int
    i: int
    u: int
    words: tuple[int, ...]  # of each array, and then the bits of each scalar


class _Spot(NamedTuple):
    """Where a lane is. Its unit may lie beyond the last."""

    t: int
    n: int
    g: int
    h: int
    u: int
    slot: int
    next_slot: int


@unrolled
def _spot(call: Any, tile: Any, step: Any, slot: Any, next_slot: Any) -> Any:
    blocks = (call.u + (WARP - 1)) // WARP
    head, unit = tile // blocks, tile % blocks * WARP + ptx.thread_index()
    row, group, time = head // call.h // call.g, head // call.h % call.g, step * call.onward
    return _Spot(call.first + time, row, group, head % call.h, unit, slot, next_slot)


@functools.lru_cache(256)
def matrix_kernel(plan: MatrixPass) -> CudaKernel:
    phases = plan.enter, plan.advance, plan.step, plan.leave
    enter, advance, step, leave = (_phase(_MatrixAccess(plan), strips) for strips in phases)
    is_backward = plan.is_backward

    @kernel(plan.listing, WARP, words=_WORDS * len(plan.arrays) + plan.n_scalars)
    def matrix_recurrence(call: MatrixLaunch) -> None:
        tiles = call.n * call.g * call.h * ((call.u + (WARP - 1)) // WARP)
        tile, chunk = ptx.block_index()[0], call.chunk
        while tile < tiles:
            enter(call, _spot(call, tile, 0, 0, 0))
            if is_backward:
                chunks = (call.t + chunk - 1) // chunk
                for time in range((chunks - 1) * chunk):
                    slot = (time + chunk - 1) // chunk
                    advance(call, _spot(call, tile, time, slot, time // chunk + 1))
                for slot in range(chunks - 1, -1, -1):
                    start = slot * chunk
                    count = min(call.t - start, chunk)
                    for j in range(count - 1):
                        advance(call, _spot(call, tile, start + j, slot + j, slot + j + 1))
                    for j in range(count - 1, -1, -1):
                        step(call, _spot(call, tile, start + j, slot + j, 0))
            else:
                for time in range(call.t):
                    step(call, _spot(call, tile, time, 0, 0))
            leave(call, _spot(call, tile, 0, 0, 0))
            tile += ptx.grid_size()[0]

    return matrix_recurrence


def _phase(access: "_MatrixAccess", strips: Sequence[Strip]) -> Callable[..., Any]:
    """A device function that runs these, and gives the values that they leave, after a zero."""
    if not strips:
        return unrolled(lambda call, spot: (access.real(0),))
    earlier, strip = _phase(access, strips[:-1]), strips[-1]
    known = [node for each in strips[:-1] for node in (each.sums if each.loops else each.nodes)]

    def run(call: Any, spot: Any, before: Any, inner: Any) -> dict[Expr, Any]:
        values = dict(zip(known, before[1:], strict=True))
        for node in strip.nodes:
            if node.op == "load":
                values[node] = access.load(call, spot, inner, node.payload)
            else:
                values[node] = compute(access.real, node, values)
        for place, node in strip.stores:
            access.store(call, spot, inner, place, values[node])
        return values

    @unrolled
    def once(call: Any, spot: Any, before: Any) -> Any:
        return *before, *map(run(call, spot, before, 0).__getitem__, strip.nodes)

    @unrolled
    def with_zeros(before: Any) -> Any:
        return *before, *[access.real(0)] * len(strip.sums)

    @unrolled
    def add(call: Any, spot: Any, held: Any, inner: Any) -> Any:
        before, totals = held[: 1 + len(known)], held[1 + len(known) :]
        values = run(call, spot, before, inner)
        return *before, *(t + values[n.args[0]] for t, n in zip(totals, strip.sums, strict=True))

    def straight(call: Any, spot: Any) -> Any:
        return once(call, spot, earlier(call, spot))

    def looped(call: Any, spot: Any) -> Any:
        held = with_zeros(earlier(call, spot))
        for inner in range(call.i):
            held = add(call, spot, held, inner)
        return held

    return device(looped if strip.loops else straight)


class _MatrixAccess:
    """One lane's loads and stores."""

    def __init__(self, plan: MatrixPass) -> None:
        self.plan, self.real = plan, getattr(np, plan.dtype)

    def _address(self, call: Any, spot: Any, inner: Any, place: Place) -> Any:
        if place.buffer != "array":
            block = self.plan.offset(place, call.i, (spot.slot, spot.next_slot))
            block = block + inner if self.plan.has_inner(place) else block
            start = call.scratch + call.scratch_bytes * ptx.block_index()[0]
            return start + (block * WARP + ptx.thread_index()) * np.dtype(self.real).itemsize
        address, between, *strides = call.words[_WORDS * place.number :][:_WORDS]
        address = address + between * place.slot if place.slot else address
        indices = *spot[:4], inner, ptx.select(spot.u < call.u, spot.u, call.u - 1)
        for letter, index, stride in zip(LETTERS, indices, strides, strict=True):
            if letter in self.plan.arrays[place.number].axes:
                address = address + stride * index
        return address

    def _owns(self, call: Any, spot: Any, place: Place) -> Any:
        others = sum(getattr(spot, letter) for letter in self.plan.repeats(place.number))
        return ptx.select(others < 1, spot.u, call.u) < call.u

    def load(self, call: Any, spot: Any, inner: Any, place: Place) -> Any:
        real = self.real
        if place.buffer == "scalar":
            return ptx.from_bits(real, call.words[_WORDS * len(self.plan.arrays) + place.number])
        if place.buffer == "owns":
            return ptx.select(self._owns(call, spot, place), real(1), real(0))
        address = self._address(call, spot, inner, place)
        dtype = self.plan.arrays[place.number].dtype if place.buffer == "array" else ""
        return ptx.load_half(dtype, address) if "16" in dtype else ptx.load(real, address)

    def store(self, call: Any, spot: Any, inner: Any, place: Place, value: Any) -> None:
        address = self._address(call, spot, inner, place)
        if place.buffer != "array":
            return ptx.store(address, value)
        (_, dtype, lacks), when = self.plan.arrays[place.number], self._owns(call, spot, place)
        if "u" in lacks:
            for distance in 16, 8, 4, 2, 1:
                value = value + ptx.exchange((value,), distance)[0]
            when = ptx.thread_index() == 0
        if lacks:
            ptx.atomic_add(address, value, when)
        elif "16" in dtype:
            ptx.store(address, ptx.to_half(dtype, value), when)
        else:
            ptx.store(address, value, when)

"""`scan`. JAX checks the arguments and traces the step, which is then cut in three:

    before   what does not depend on the recurrence, for all steps at once
    fused    the recurrence
    after    what only y needs, for all steps at once

Counters, random keys and sums in the carry are no part of the recurrence. They go before or after,
in a small `lax.scan` of their own.

graph.py        the step as one list of nodes
lowering.py     makes a cell of the middle part, by `rules.py` on `values.py`
cell.py         is that cell, and calls it through XLA
primitives.py   tells JAX how to lower, differentiate and batch it
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from rnnprims.cells import TraceError
from rnnprims.jax import primitives
from rnnprims.jax.cell import FusedScan, varying, varying_axes
from rnnprims.jax.graph import INPUT, STATE, Arrays, JaxprGraph, JaxprNode
from rnnprims.jax.lowering import JaxprLowering

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")

_STEP_BY_STEP = ("cond", "while", "scan", "pure_callback", "ffi_call", "rng_bit_generator")
_Plans = dict[object, "_CutStep | None"]
_plans: weakref.WeakKeyDictionary[Any, _Plans] = weakref.WeakKeyDictionary()


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, fused on the CPU. Returns the last carry, and the y of all steps, stacked.

    A step that cannot be fused raises `cells.TraceError`, which names the primitive and its line.

    Args:
        f: takes the carry and one x, and gives the new carry and a y. All are pytrees.
        init: the first carry. Leading axes that its leaves share, and that `f` keeps apart, are
            the batch. So is the axis of a `jax.vmap`.
        xs: its leaves are (T, ...).
        length: T, which `xs` may leave open.
        reverse: goes from the last step to the first. Each y stays in the place of its x.
        unroll: for a call that is left to `jax.lax.scan`.
    """

    def plain() -> tuple[Carry, Y]:
        return jax.lax.scan(f, init, xs, length, reverse, unroll)

    if jax.default_backend() != "cpu" or jax.config.jax_disable_jit:
        return plain()
    closed, shapes = jax.make_jaxpr(plain, return_shape=True)()
    graph = JaxprGraph()
    results, known = graph.inline(closed, []), graph.fixed
    for node in graph.nodes:  # the scan, and casts of its arguments
        args = [known[var] for var in node.operands]
        found = _fused(args, **node.eqn.params) if node.name == "scan" else None
        known.update(zip(node.results, found or node.apply(*args), strict=True))
    leaves = [_typed(jnp.asarray(known[var]), graph.avals[var]) for var in results]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _typed(array: Any, aval: Any) -> Any:
    """With its weak type, on which the dtypes of later operations depend."""
    if jax.typeof(array).weak_type == aval.weak_type:
        return array
    cast = core.primitives.convert_element_type_p
    return cast.bind(array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)


def _fused(
    args: list[Any], jaxpr: Any, num_consts: int, num_carry: int, length: Any, reverse: bool,
    unroll: int, **_: Any,
) -> list[Any] | None:  # fmt: skip
    """None if the call is XLA's."""
    avals, carry = [*jaxpr.in_avals, *jaxpr.out_avals], jaxpr.out_avals[:num_carry]
    is_static = all(isinstance(n, int) for aval in avals for n in (length, *aval.shape))
    if not is_static or any(any(aval.sharding.spec.partitions) for aval in avals):
        return None
    if all(map(_is_slight, carry)) or not (length and all(aval.size for aval in carry)):
        return None
    if len({aval.manual_axis_type for aval in carry if not _is_slight(aval)}) > 1:
        return None
    plans, key = _plans.setdefault(jaxpr, {}), (num_consts, num_carry, length, reverse, unroll)
    if key not in plans:
        plans[key] = None if _has_rule_for_constants(jaxpr, num_consts) else _CutStep(jaxpr, *key)
    return plan.run(args) if (plan := plans[key]) else None


def _has_rule_for_constants(jaxpr: core.ClosedJaxpr, n_constants: int) -> bool:
    """The step calls a `custom_vjp` on closed-over arrays alone. Its rule may be a clip, so it must
    see each step's gradient, and we would give it their sum."""
    graph = JaxprGraph()
    graph.inline(jaxpr, args := [*map(graph.variable, jaxpr.in_avals)])
    rules = (node for node in graph.nodes if node.name == "custom_vjp_call")
    return any({*graph.ancestors(node.operands)[1]} <= {*args[:n_constants]} for node in rules)


def _is_slight(aval: Any) -> bool:
    """Of a leaf of the carry: it is best kept out of the cell."""
    return not (aval.shape and jnp.issubdtype(aval.dtype, jnp.floating))


class _CutStep:
    def __init__(
        self, jaxpr: core.ClosedJaxpr, n_constants: int, n_carry: int, steps: int, reverse: bool,
        unroll: int,
    ) -> None:  # fmt: skip
        self._graph = graph = JaxprGraph()
        self._steps, self._loop = steps, (steps, reverse, unroll)
        self._args = [*map(graph.variable, jaxpr.in_avals)]
        results = graph.inline(jaxpr, self._args)
        for node in (node for node in graph.nodes if node.eqn.effects):
            if not all(type(each).__name__ == "NamedAxisEffect" for each in node.eqn.effects):
                raise node.refusal("has an effect, which must happen step by step")
        old, self._xs = self._args[n_constants:][:n_carry], self._args[n_constants + n_carry :]
        self._carry, self._ys = dict(zip(old, results, strict=False)), results[n_carry:]
        reads = {var: {*graph.ancestors([self._carry[var]])[1]} & {*old} for var in old}
        needed = {var for var in old if not _is_slight(graph.avals[var])}
        follows = set(needed)
        for _ in old:
            needed = needed.union(*(reads[var] for var in needed))
            follows |= {var for var in old if reads[var] & follows}
        self._early = [var for var in old if var not in follows]
        self._late = [var for var in old if var in follows - needed]
        states = {var: self._carry[var] for var in old if var in follows & needed}
        inner, _ = graph.ancestors(states.values())
        recurrent = set(states)
        for node in inner:
            recurrent.update(node.results * (not recurrent.isdisjoint(node.operands)))
        roots = [*self._ys, *(self._carry[var] for var in self._late)]
        outputs = [v for v in graph.ancestors(roots, recurrent.__contains__)[1] if v in recurrent]
        kinds = dict.fromkeys([*self._xs, *self._early], INPUT) | dict.fromkeys(states, STATE)
        self._fused = self._fuse(kinds, states, outputs)

    def _fuse(self, kinds: dict[int, int], carry: dict[int, int], outputs: list[int]) -> FusedScan:
        """Tries the most rows first. One that is wrong shows as a mixing of rows."""
        avals = [self._graph.avals[var] for var in carry]
        dtypes = {aval.dtype for aval in avals} - {np.dtype(bool)}
        if dtypes not in ({np.dtype("float32")}, {np.dtype("float64")}):
            raise TraceError(
                "init: expected a recurrence in float32 or float64, found "
                f"{' and '.join(sorted(map(str, dtypes)))}. Cast the carry, or use jax.lax.scan."
            )
        shape, (dtype,), errors = max((aval.shape for aval in avals), key=len), dtypes, []
        prefixes = (shape[:rank] for rank in reversed(range(len(shape))))
        shared = [p for p in prefixes if all(aval.shape[: len(p)] == p for aval in avals)]
        for batch, joins in itertools.product(dict.fromkeys(map(math.prod, shared)), (True, False)):
            lowering = JaxprLowering(self._graph, kinds, dtype, batch, joins)
            try:
                return FusedScan(lowering, carry, outputs, *self._loop, scan)
            except TraceError as error:
                errors += [(len(lowering.own), error)] * (not joins)
        raise max(errors, key=lambda pair: pair[0])[1]  # of the attempt that got furthest

    def run(self, args: Sequence[Any]) -> list[Any]:
        fused, given = self._fused, dict(zip(self._args, args, strict=True))
        sequences = {var: given.pop(var) for var in self._xs}
        carry = {var: given.pop(var) for var in self._carry}
        inputs = self._over_time(fused.inputs, self._early, given, carry, sequences)
        constants = self._graph.evaluate(fused.constants, given)
        operands = [*constants, *(carry[var] for var in fused.carry), *inputs]
        axes = varying_axes(operands[len(constants)])
        operands = [varying(jnp.asarray(array, fused.dtype), axes) for array in operands]
        found = primitives.forward.bind(*operands, fused=fused, saves=False)
        arrays, avals = iter(found), self._graph.avals
        for target, variables in (carry, fused.carry), (sequences, fused.outputs):
            target.update({var: next(arrays).astype(avals[var].dtype) for var in variables})
        ys = self._over_time(self._ys, self._late, given, carry, sequences)
        return [*carry.values(), *ys]

    def _over_time(
        self, roots: list[int], leaves: list[int], constants: Arrays, carry: Arrays,
        sequences: Arrays,
    ) -> list[Any]:  # fmt: skip
        """The `roots` at each step. First takes these leaves of the `carry` to their end, and adds
        them to the `sequences`."""
        evaluate = self._graph.evaluate

        def advance(old: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            new = evaluate([self._carry[var] for var in leaves], constants | old | x)
            return dict(zip(leaves, new, strict=True)), old

        if leaves:
            init = {var: carry[var] for var in leaves}
            last, each = jax.lax.scan(advance, init, sequences, *self._loop)
            carry.update(last)
            sequences.update(each)

        def one_step(x: Arrays) -> list[Any]:
            return evaluate(roots, constants | x)

        if any(map(self._resists_vmap, self._graph.ancestors(roots, sequences.__contains__)[0])):
            return jax.lax.scan(lambda _, x: (None, one_step(x)), None, sequences, self._steps)[1]
        return jax.vmap(one_step, axis_size=self._steps)(sequences)

    def _resists_vmap(self, node: JaxprNode) -> bool:
        """It would take both branches, draw other numbers, or fail."""
        keys = (str(self._graph.avals[var].dtype) for var in node.operands)
        return node.name in _STEP_BY_STEP or any("rbg" in name for name in keys)

"""A `FusedScan` under JAX's transformations. Each primitive takes its arguments first.

    forward     -> the results and, if it `saves` one, the workspace
    tangent     the workspace, the tangents that are `wanted` -> those of the results
    backward    the workspace, the gradients of the results -> those that are `wanted`

Reverse mode transposes `tangent` into `backward`, so it never runs. Each also has a *plain* form on
`lax.scan`, which needs no workspace. That is what any further derivative, any other device, an
export, and a call that does not pay get.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from rnnprims.cells import TraceError
from rnnprims.jax.cell import FusedScan
from rnnprims.jax.graph import of_some


def _cut(args: Sequence[Any], wanted: Sequence[bool]) -> tuple[Sequence[Any], Any, list[Any]]:
    return args[: len(wanted)], args[len(wanted)], list(args[len(wanted) + 1 :])


def _plain_forward(*args: Any, fused: FusedScan, saves: bool) -> list[Any]:
    unread = [jnp.zeros_like(args[0], np.uint8, (fused.workspace_bytes,))] if saves else []
    return fused.plain(*args) + unread


def _plain_tangent(*args: Any, fused: FusedScan, wanted: Sequence[bool]) -> list[Any]:
    primals, _, tangents = _cut(args, wanted)
    return jax.jvp(*of_some(fused.plain, primals, wanted), tangents)[1]


def _plain_backward(*args: Any, fused: FusedScan, wanted: Sequence[bool]) -> list[Any]:
    primals, _, slopes = _cut(args, wanted)
    function, some = of_some(fused.plain, primals, wanted)
    return list(jax.vjp(function, *some)[1](slopes))


def _result_avals(*avals: Any, fused: FusedScan, saves: bool = False, **_: Any) -> list[Any]:
    like = avals[len(fused.constants)]

    def shaped(shape: Sequence[int], dtype: Any = fused.dtype) -> Any:
        sharding = like.sharding.update(spec=jax.P())
        return like.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)

    shapes = [fused.graph.avals[var].shape for var in fused.carry]
    shapes += [(fused.steps, *fused.graph.avals[var].shape) for var in fused.outputs]
    return [*map(shaped, shapes), *([shaped((fused.workspace_bytes,), np.uint8)] if saves else [])]


def _differentiate(plain: Any, primals: Any, tangents: Any, **params: Any) -> Any:
    wanted = [type(tangent) is not ad.Zero for tangent in tangents]
    function, some = of_some(functools.partial(plain, **params), primals, wanted)
    return jax.jvp(function, some, [*itertools.compress(tangents, wanted)])


def _batch(plain: Any, args: Any, axes: Any, **params: Any) -> Any:
    found = jax.vmap(functools.partial(plain, **params), tuple(axes))(*args)
    return found, [0] * len(found)


def _one_by_one(primitive: core.Primitive, args: Sequence[Any], axes: Any, **params: Any) -> Any:
    """Calls that cannot be rows of one, since each has weights or gradients of its own."""
    moved = [a if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(args, axes, strict=True)]
    has_axis = [axis is not None for axis in axes]
    function, some = of_some(functools.partial(primitive.bind, **params), moved, has_axis)
    found = jax.lax.map(lambda each: function(*each), some)
    return found, [0] * len(found)


def _primitive(name: str, plain: Any, avals: Any, on_cpu: Any = None) -> core.Primitive:
    primitive = core.Primitive(f"rnnprims_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(avals)

    def run(*args: Any, fused: FusedScan, **params: Any) -> Any:
        bound = jax.jit(functools.partial(primitive.bind, fused=fused, **params))
        with jax.disable_jit(False):
            return fused.eager.setdefault((name, *params.values()), bound)(*args)

    def lower_on_cpu(context: Any, *args: Any, **params: Any) -> Any:
        is_ours = params["fused"].pays and not context.module_context.lowering_parameters.for_export
        return mlir.lower_fun(on_cpu if is_ours else plain)(context, *args, **params)

    primitive.def_impl(run)
    mlir.register_lowering(primitive, mlir.lower_fun(plain))
    ad.primitive_jvps[primitive] = functools.partial(_differentiate, plain)
    batching.primitive_batchers[primitive] = functools.partial(_batch, plain)
    if on_cpu:
        mlir.register_lowering(primitive, lower_on_cpu, platform="cpu")
        batching.primitive_batchers[primitive] = functools.partial(_one_by_one, primitive)
    return primitive


forward = _primitive(
    "forward", _plain_forward, _result_avals, lambda *args, fused, saves: fused.forward(args, saves)
)
_tangent = _primitive("tangent", _plain_tangent, _result_avals)
_backward = _primitive(
    "backward",
    _plain_backward,
    lambda *avals, fused, wanted: [a for a, wants in zip(avals, wanted, strict=False) if wants],
    lambda *args, fused, wanted: fused.backward(*_cut(args, wanted), wanted),
)


def _differentiate_forward(primals: Any, tangents: Any, *, fused: FusedScan, saves: bool) -> Any:
    if not fused.pays:
        return _differentiate(_plain_forward, primals, tangents, fused=fused, saves=saves)
    *results, workspace = forward.bind(*primals, fused=fused, saves=True)
    wanted = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    some = itertools.compress(tangents, wanted)
    found = _tangent.bind(*primals, workspace, *some, fused=fused, wanted=wanted)
    no_tangent = ad.Zero(jax.typeof(workspace).to_tangent_aval())
    return results + [workspace] * saves, [*found, *[no_tangent] * saves]


def _transpose(slopes: Any, *args: Any, fused: FusedScan, wanted: Sequence[bool]) -> list[Any]:
    primals, workspace, tangents = _cut(args, wanted)
    slopes = map(ad.instantiate_zeros, slopes)
    found = _backward.bind(*primals, workspace, *slopes, fused=fused, wanted=wanted)
    pairs = zip(found, tangents, strict=True)
    return [None] * (len(wanted) + 1) + [g if ad.is_undefined_primal(t) else None for g, t in pairs]


def _batch_forward(args: Any, axes: Any, *, fused: FusedScan, saves: bool) -> Any:
    """The axis joins the rows, if the weights do not have it."""
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    (constants, init, xs), (constant_axes, init_axes, x_axes) = map(fused.parts, (args, axes))
    init = [batching.bdim_at_front(*pair, size) for pair in zip(init, init_axes, strict=True)]
    xs = [x if a is None else jnp.moveaxis(x, a, 1) for x, a in zip(xs, x_axes, strict=True)]
    step = jax.vmap(fused.step, (constant_axes, 0, [a if a is None else 0 for a in x_axes]))
    if not saves:
        with contextlib.suppress(TraceError):
            step = functools.partial(step, constants)
            carry, ys = fused.scan(step, init, xs, fused.steps, fused.reverse, fused.unroll)
            return carry + ys, [0] * len(carry) + [1] * len(ys)
    fallback, each = (_one_by_one, forward) if fused.pays else (_batch, _plain_forward)
    return fallback(each, args, axes, fused=fused, saves=saves)


def _drop_workspace(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], Any]:
    """`checkpoint` first runs forward for its results alone."""
    if eqn.params["saves"] and not used[-1]:
        eqn = eqn.replace(outvars=eqn.outvars[:-1], params=eqn.params | {"saves": False})
    return [any(used)] * len(eqn.invars), eqn if any(used) else None


ad.primitive_jvps[forward] = _differentiate_forward
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[forward] = _batch_forward
partial_eval.dce_rules[forward] = _drop_workspace

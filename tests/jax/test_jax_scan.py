"""`rnnprims.jax.scan` agrees with `jax.lax.scan`. Each distinct step compiles, so there are few."""

import functools
import importlib.util
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import TraceError
from rnnprims.jax import scan
from tests.support import examples

jax.config.update("jax_num_cpu_devices", 2)
T, N, C, H = 6, 4, 3, 4  # N equals H, so that no shape tells where the rows are
RNG = np.random.default_rng(0)


def normal(*shape, rng=RNG):
    return rng.normal(0, 0.5, shape).astype(np.float32)


def assert_same(found, expected, tolerance=2e-4):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def check(make, *args, calls, tolerance=2e-4):
    """`make` takes a scan and gives a function of `args`, which is to hold so many of our calls."""
    lowered = jax.jit(make(scan)).lower(*args)
    compiled = lowered.compile()
    assert compiled.as_text().count('custom_call_target="rnnprims"') == calls
    assert_same(found := compiled(*args), jax.jit(make(jax.lax.scan))(*args), tolerance)
    return found


def total(results):
    leaves = (leaf for leaf in jax.tree.leaves(results) if jnp.issubdtype(leaf.dtype, jnp.floating))
    return sum(jnp.sin(leaf + index).sum() for index, leaf in enumerate(leaves))


def with_gradients(run):
    """Of `run(scan, *args)`: its results, and the gradients of all arguments."""

    def make(scan):
        return jax.grad(lambda args: (total(found := run(scan, *args)), found), has_aux=True)

    return lambda scan: lambda *args: make(scan)(args)


def lstm(scan, weights, init, xs, **options):
    def step(carry, x):
        gates = x @ weights["W"] + carry["h"] @ weights["U"] + weights["b"]
        i, f, g, o = jnp.split(gates, 4, -1)
        c = jax.nn.sigmoid(f) * carry["c"] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return {"h": (h := jax.nn.sigmoid(o) * jnp.tanh(c)), "c": c}, h

    return scan(step, init, xs, **options)


def lstm_arguments(steps=T, batch=(N,), hidden=H):
    weights = {"W": normal(C, 4 * hidden), "U": normal(hidden, 4 * hidden), "b": normal(4 * hidden)}
    weights["U"] /= np.sqrt(hidden)
    return weights, {name: normal(*batch, hidden) for name in "hc"}, normal(steps, *batch, C)


ARGS = lstm_arguments()


def loss(scan):
    return lambda *args: total(lstm(scan, *args))


def of_bias(scan):
    return lambda bias: loss(scan)(ARGS[0] | {"b": bias}, *ARGS[1:])


def test_values_and_gradients():
    check(with_gradients(lstm), *ARGS, calls=2)


def test_without_jit():
    assert_same(lstm(scan, *ARGS), lstm(jax.lax.scan, *ARGS))
    assert_same(*(jax.grad(of_bias(each))(ARGS[0]["b"]) for each in (scan, jax.lax.scan)))


@pytest.mark.parametrize("threads", [1, 4])
def test_a_call_that_threads_share(threads):
    rp.set_num_threads(threads)
    args, make = lstm_arguments(20, (24,), 128), with_gradients(lstm)
    found = check(make, *args, calls=2)
    with jax.enable_x64():
        exact = jax.jit(make(jax.lax.scan))(*jax.tree.map(np.float64, args))
    assert_same(found, jax.tree.map(np.float32, exact))


def test_checkpoint_saves_no_workspace_in_its_first_pass():
    def make(scan):
        return jax.value_and_grad(jax.checkpoint(loss(scan)))

    check(make, *ARGS, calls=3)
    assert (
        len(re.findall(r"@rnnprims.* -> .*xui8>", jax.jit(make(scan)).lower(*ARGS).as_text())) == 1
    )


def test_the_axes_of_vmap_become_rows():
    def run(scan, *args):
        inner = jax.vmap(functools.partial(lstm, scan), (None, 0, 1), (0, 1))
        return jax.vmap(inner, (None, None, 2))(*args)

    args = (*ARGS[:2], normal(T, N, 5, C))
    check(with_gradients(run), *args, calls=2)
    assert "while" not in jax.jit(functools.partial(run, scan)).lower(*args).as_text()


def test_each_of_a_batch_may_have_its_own_weights_or_gradients():
    weights = jax.tree.map(lambda a: np.stack([a, -a]), ARGS[0])
    check(lambda scan: jax.vmap(loss(scan), (0, None, None)), weights, *ARGS[1:], calls=1)
    check(lambda scan: jax.vmap(jax.grad(loss(scan)), (None, 0, 1)), *ARGS, calls=2)


def test_shard_map_sums_the_gradients_of_shared_weights():
    def run(scan, *args):
        rows, mesh = jax.P("rows"), jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
        specs = {"in_specs": (jax.P(), rows, jax.P(None, "rows"))}
        specs["out_specs"] = specs["in_specs"][1:]
        return jax.shard_map(functools.partial(lstm, scan), mesh=mesh, **specs)(*args)

    check(with_gradients(run), *ARGS, calls=2)


@pytest.mark.parametrize(
    "transform",
    [jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))],
    ids=["forward", "forward over reverse", "reverse twice"],
)
def test_other_derivatives(transform):
    assert_same(*(jax.jit(transform(of_bias(s)))(ARGS[0]["b"]) for s in (scan, jax.lax.scan)))


def test_an_export_and_another_device_need_nothing_of_ours():
    function = jax.jit(jax.grad(loss(scan)))
    exported = jax.export.export(function)(*ARGS)
    assert "@rnnprims" not in exported.mlir_module()
    assert_same(exported.call(*ARGS), function(*ARGS))
    assert "@rnnprims" not in function.trace(*ARGS).lower(lowering_platforms=("tpu",)).as_text()
    (steps,) = jax.export.symbolic_shape("t")
    jax.export.export(function)(*ARGS[:2], jax.ShapeDtypeStruct((steps, N, C), np.float32))


@pytest.mark.parametrize("shape", [(0, (N,)), (1, (N,)), (T, (0,)), (T, (1,), 128)])
def test_short_and_empty_calls_are_xlas(shape):
    check(with_gradients(lstm), *lstm_arguments(*shape), calls=0)


def test_equinox_cell_in_reverse():
    def run(scan, cell, init, xs):
        def one(h, x):
            return scan(lambda h, x: (cell(x, h),) * 2, h, x, reverse=True)

        return jax.vmap(one)(init, xs)

    cell = eqx.nn.GRUCell(C, H, key=jax.random.key(0))
    check(with_gradients(run), cell, normal(N, H), normal(N, T, C), calls=2)


@pytest.mark.parametrize("name", ["OptimizedLSTMCell", "GRUCell", "MGUCell"])
def test_flax_cell(name):
    cell = getattr(pytest.importorskip("flax.linen"), name)(H)
    init = cell.initialize_carry(jax.random.key(0), (2, N, C))
    variables = cell.init(jax.random.key(1), init, normal(2, N, C))

    def run(scan, variables, init, xs):
        return scan(functools.partial(cell.apply, variables), init, xs)

    check(with_gradients(run), variables, init, normal(T, 2, N, C), calls=2)


@jax.custom_vjp
def spike(v, width):
    return (v > 0).astype(v.dtype)


spike.defvjp(
    lambda v, width: (spike(v, width), (v, width)),
    lambda saved, g: (jnp.clip(g, -0.5, 0.5) / (1 + saved[1] * jnp.abs(saved[0])), None),
)


def test_a_step_with_all_that_may_surround_a_recurrence():
    tokens, done = RNG.integers(5, size=(T, N)), RNG.random((T, N)) < 0.3

    def run(scan, table, dense, gain, context, width, h):
        def step(carry, x):
            h, v, count, key, cost = carry
            key, draw = jax.random.split(key)
            old = jnp.where(x["done"][:, None], 0, h)
            sums = jnp.concatenate([table[x["token"]], old, v], -1) @ (dense / dense.std())
            sums = jax.nn.standardize(sums) * gain + context + jax.random.normal(draw, sums.shape)
            v = 0.9 * v + jax.nn.relu(sums[:, H:]) - spike(v - 0.3, width) / (count + 1)
            new = jax.nn.softplus(sums[:, :H]) - jnp.abs(old)  # which is 0 after a reset
            y = {"sorted": jnp.sort(new), "old": h.T, "fired": v > 0, "count": count}
            return (new, v, count + 1, key, cost + jnp.mean(new**2)), y

        init = h, jnp.zeros((N, 2)), 0, jax.random.key(0), 0.0
        (h, v, count, key, cost), ys = scan(step, init, {"token": tokens, "done": done})
        return h, v, count, jax.random.key_data(key), cost, ys

    shapes = (5, C), (C + H + 2, H + 2), (H + 2,), (N, H + 2)
    check(with_gradients(run), *(normal(*s) for s in shapes), 2.0, normal(N, H), calls=2)


def test_a_custom_gradient_of_weights_sees_each_step():
    clipped = jax.custom_vjp(lambda a: a)
    clipped.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def run(scan, matrix, h, xs):
        return scan(lambda h, x: (jnp.tanh(h @ clipped(matrix) + x),) * 2, h, xs)

    check(with_gradients(run), normal(H, H), normal(N, H), normal(T, N, H), calls=0)


def test_a_weak_type_stays_weak():
    def run(scan):
        return scan(lambda h, _: (0.5 * h + 1, h), jnp.full(H, 0.0), length=T)

    ours, theirs = ([*map(jax.typeof, run(each))] for each in (scan, jax.lax.scan))
    assert ours == theirs and ours[0].weak_type


def test_ties_infinities_and_a_boolean_carry():
    def run(scan, matrix, h, xs):
        def step(carry, x):
            h, fired = carry
            v = jnp.clip(jnp.maximum(h @ matrix, x), 0, 1) + jnp.minimum(h, 0)
            return (jnp.where(fired, 0, v), v > 0.5), v

        return scan(step, (h, jnp.zeros((N, H), bool)), xs, reverse=True, unroll=2)

    xs = RNG.choice(np.float32([0, 0, 1, 0.25, np.inf, -np.inf]), (T, N, H))
    xs[2, 1, 1], args = np.nan, (normal(H, H), np.zeros((N, H), np.float32))
    check(lambda scan: functools.partial(run, scan), *args, xs, calls=1)
    xs[2, 1, 1] = 0
    check(with_gradients(run), *args, xs, calls=2)


def test_concurrent_calls_with_donated_buffers():
    function = jax.jit(with_gradients(lstm)(scan), donate_argnums=(0, 1, 2))
    cases = [lstm_arguments() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda args: function(*jax.tree.map(jnp.array, args)), cases)]
    plain = jax.jit(with_gradients(lstm)(jax.lax.scan))
    assert_same(found, [plain(*args) for args in cases])


def test_heads_have_weights_of_their_own():
    def run(scan, weights, h, xs):
        def step(h, x):
            return jnp.tanh(jnp.einsum("nhk,hkj->nhj", h, weights) + x[:, None]), None

        return scan(step, h, xs)

    check(with_gradients(run), normal(2, H, H), normal(N, 2, H), normal(T, N, H), calls=2)


def test_float64_without_inputs_or_rows():
    def run(scan, matrix, h):
        return scan(lambda h, _: (jnp.tanh(matrix @ h) / (1 + h @ h), None), h, length=T)

    with jax.enable_x64():
        args = RNG.normal(size=(H, H)), RNG.normal(size=H)
        check(with_gradients(run), *args, calls=2, tolerance=1e-12)


UNARY = [
    jnp.tanh, jnp.sin, jnp.cos, jnp.abs, jnp.square, jnp.arctan, jnp.sign, jnp.floor, jnp.round,
    jnp.sinh, jnp.expm1, jnp.arcsinh, jax.lax.erf, jax.lax.stop_gradient, jax.nn.sigmoid,
    jax.nn.relu, jax.nn.relu6, jax.nn.elu, jax.nn.gelu, jax.nn.silu, jax.nn.softplus,
    jax.nn.leaky_relu, jax.nn.hard_tanh, jax.nn.soft_sign, jax.nn.log_sigmoid, jax.lax.round,
    lambda a: jax.nn.gelu(a, approximate=False), lambda a: jax.lax.clamp(0.0, a, 0.5),
    lambda a: (1 + a * a) ** -1.5, lambda a: (2 + jnp.sin(a)) ** -2, lambda a: a % 0.7,
    lambda a: jnp.roll(a, 1, -1), lambda a: a[:, ::-1], lambda a: a - a.mean(-1, keepdims=True),
    lambda a: a.reshape(N, 2, -1).swapaxes(1, 2).reshape(N, -1), lambda a: jnp.tile(a[:, :2], 2),
    lambda a: jnp.pad(a[:, 1:], ((0, 0), (1, 0))), lambda a: jnp.stack(jnp.unstack(a, axis=1)).T,
    lambda a: a * a[:, 0][:, None], lambda a: jnp.where((a > 0) & ~(a > 1), 1, 0) * a,
]  # fmt: skip
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.logaddexp]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RNNPRIMS_TEST_SEEDS", 1))))
def test_random_step(seed):
    rng = np.random.default_rng(seed)
    moves = [
        (rng.choice(UNARY), rng.choice(BINARY), *rng.integers(3 + i, size=2)) for i in range(6)
    ]

    def run(scan, weights, init, xs):
        def step(carry, x):
            values = [carry[0] @ weights[0] + x @ weights[1], carry[1], x]
            for unary, binary, first, second in moves:
                values.append(binary(unary(values[first]), values[second]))
            return (jnp.tanh(sum(values[3:6])), jnp.sin(sum(values[6:]))), values[-2:]

        return scan(step, init, xs, reverse=seed % 2 == 1)

    args = normal(2, H, H, rng=rng), (normal(N, H, rng=rng), np.zeros((N, H), np.float32))
    check(with_gradients(run), *args, normal(T, N, H, rng=rng), calls=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (jnp.sort, "`sort` both reads the carry and feeds it"),
        (lambda h: h - h.mean(0), "`reduce_sum` mixes the rows"),
        (lambda h: h.astype(jnp.bfloat16).astype(h.dtype), "`convert_element_type` .* bfloat16"),
        (lambda h: h.astype(int).astype(h.dtype), "`convert_element_type` works on int32"),
        (lambda h: (jax.debug.print("{}", h), h + 1)[1], "`debug_print` has an effect"),
    ],
)
def test_a_refusal_names_the_primitive_and_its_line(body, message):
    with pytest.raises(TraceError, match=rf"(?s){message}.*test_jax_scan.py:\d+"):
        scan(lambda h, x: (body(h + x), None), normal(16, 16), normal(T, 16, 16))


def test_wrong_arguments_raise_what_jax_raises():
    with pytest.raises(ValueError, match="disagrees with leading axis"):
        lstm(scan, *ARGS, length=T + 1)
    with pytest.raises(TypeError, match="carry input and carry output must have equal types"):
        scan(lambda h, x: (h[:1], x), normal(N, H), normal(T))
    with pytest.raises(TraceError, match=r"init: .* found bfloat16"):
        scan(lambda h, x: (h * h, x), jnp.ones(H, jnp.bfloat16), normal(T))


def test_the_handler_refuses_a_call_that_this_process_did_not_lower():
    lstm(scan, *ARGS)
    call = jax.ffi.ffi_call("rnnprims", jax.ShapeDtypeStruct((1,), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="this process has lowered"):
        call(normal(1), key=np.int64(1)).block_until_ready()


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.delitem(sys.modules, "rnnprims.jax")
    with pytest.raises(ModuleNotFoundError, match=r'^[^\n]*pip install ".\[jax\]"$'):
        importlib.import_module("rnnprims.jax")


def test_the_example_follows_the_curve_of_lax_scan():
    ours, theirs = examples.load("jax_adder").main(["--updates", "20"])
    assert ours == pytest.approx(theirs, abs=2e-4)

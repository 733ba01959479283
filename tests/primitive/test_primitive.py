import collections
import copy
import pickle
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import rnnprims as rp
from rnnprims import reference
from rnnprims.runtime import memory
from tests.support.problems import (
    assert_close,
    assert_same_bits,
    leaves,
    random_problem,
    tree_map,
)

T, N, C, H = 4, 3, 6, 6  # x and y have the same shape, so that one can be passed as the other


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


class Setup:
    def __init__(self, kind="forward_training", cell=None, steps=T, batch=N, **options):
        self.net = rp.Network(cell or rp.cells.Lstm(), C, H, 2, seed=0, **options)
        self.pd = rp.PrimitiveDesc(replace(self.net.desc, steps=steps, batch=batch), kind)
        self.packed = rp.reorder(self.net.weights, self.pd.weights_layout)
        self.forward = rp.Primitive(self.pd)
        sizes = (batch, steps) if self.net.desc.batch_first else (steps, batch)
        self.x, self.dy = floats(*sizes, C), floats(*sizes, H, seed=1)
        self.h, self.c = floats(2, 2, batch, H, seed=2)
        if kind == "forward_training":
            self.backward = rp.Primitive(self.pd.backward())
            self.result = self.forward(self.packed, self.x, seed=0)

    def gradients(self, **changed):
        given = {"packed": self.packed, "x": self.x, "result": self.result, "dy": self.dy}
        return self.backward(**given | changed)

    def zero_gradients(self):
        return tree_map(np.zeros_like, self.net.weights)

    def buffer(self, size):
        return np.zeros(getattr(self.pd, size), np.uint8)

    def large_buffer(self):
        return np.zeros(self.pd.workspace_size + self.pd.backward().scratchpad_size, np.uint8)


def values(grads):
    return grads.x, grads.state, grads.weights


def overlapping(setup, buffer_name, array_name):
    buffer = setup.large_buffer()
    return {buffer_name: buffer, array_name: np.ndarray((T, N, C), np.float32, buffer)}


# The error, the start of its message, and the arguments that differ from a right call.
WRONG_FORWARD = [
    (TypeError, "packed: ", lambda s: {"packed": s.net.weights}),
    (ValueError, "packed: ", lambda s: {"packed": Setup("forward_inference").packed}),
    (ValueError, "packed: ", lambda s: {"packed": Setup(cell=rp.cells.Gru()).packed}),
    (ValueError, "packed: ", lambda s: {"packed": Setup(bias=False).packed}),
    (TypeError, "x: ", lambda s: {"x": s.x.tolist()}),
    (TypeError, "x: expected dtype float32, found float64", lambda s: {"x": s.x.astype(float)}),
    (TypeError, "x: expected dtype", lambda s: {"x": s.x.astype(">f4")}),
    (TypeError, "x: ", lambda s: {"x": np.ma.masked_array(s.x)}),
    (ValueError, "x: expected shape (T, N, 6)", lambda s: {"x": s.x[..., 1:]}),
    (ValueError, "x: expected shape", lambda s: {"x": s.x[0, 0]}),
    (ValueError, "x: expected shape", lambda s: {"x": s.x[None]}),
    (ValueError, "x: expected at most steps=4", lambda s: {"x": floats(T + 1, 1, C)}),
    (ValueError, "x: expected at most", lambda s: {"x": floats(1, N + 1, C)}),
    (ValueError, "state: expected a tuple of 2", lambda s: {"state": s.h}),
    (TypeError, "state[1]: ", lambda s: {"state": (s.h, None)}),
    (TypeError, "state[1]: expected dtype", lambda s: {"state": (s.h, s.c.astype(float))}),
    (ValueError, "state[0]: expected shape (2, 3, 6)", lambda s: {"state": (s.h[:1], s.c)}),
    (ValueError, "lengths: expected integers from 0 to 4", lambda s: {"lengths": [1, 5, 1]}),
    (ValueError, "lengths: ", lambda s: {"lengths": [1, -1, 1]}),
    (ValueError, "lengths: ", lambda s: {"lengths": [1, 1.5, 1]}),
    (ValueError, "lengths: ", lambda s: {"lengths": [1, np.nan, 1]}),
    (ValueError, "lengths: ", lambda s: {"lengths": np.array([1, 2**64 - 1, 1], np.uint64)}),
    (ValueError, "lengths: expected shape (3,)", lambda s: {"lengths": [1, 1]}),
    (ValueError, "lengths: expected shape", lambda s: {"lengths": 1}),
    (TypeError, "lengths: ", lambda s: {"lengths": [True, True, False]}),
    (ValueError, "lengths: ", lambda s: {"x": s.x[0], "batch_sizes": [3], "lengths": [1] * 3}),
    (ValueError, "batch_sizes: ", lambda s: {"x": s.x[0], "batch_sizes": [1, 2]}),
    (ValueError, "batch_sizes: ", lambda s: {"x": s.x[0], "batch_sizes": [3, 0]}),
    (ValueError, "batch_sizes: ", lambda s: {"x": s.x[0], "batch_sizes": []}),
    (ValueError, "x: expected shape (4, 6)", lambda s: {"x": s.x[0], "batch_sizes": [2, 2]}),
    (ValueError, "x: expected at most", lambda s: {"x": s.x[:, 0], "batch_sizes": [4]}),
    (ValueError, "attention: expected None", lambda s: {"attention": floats(T, N)}),
    (TypeError, "return_sequence: ", lambda s: {"return_sequence": "no"}),
    (ValueError, "out: expected None", lambda s: {"return_sequence": False, "out": s.dy}),
    (ValueError, "seed: ", lambda s: {"seed": -1}),
    (TypeError, "seed: ", lambda s: {"seed": 1.0}),
    (ValueError, "out: expected shape", lambda s: {"out": s.dy[1:]}),
    (TypeError, "out: expected dtype", lambda s: {"out": s.dy.astype(float)}),
    (ValueError, "out: expected a writable", lambda s: {"out": read_only(s.dy)}),
    (ValueError, "out: expected a C-contiguous", lambda s: {"out": s.dy[::-1]}),
    (ValueError, "out: expected memory of its own, found an overlap", lambda s: {"out": s.x}),
    (ValueError, "state_out[1]: expected memory", lambda s: {"state_out": (s.h, s.h)}),
    (ValueError, "state_out[0]: ", lambda s: {"state": (s.h, s.c), "state_out": (s.c, s.h)}),
    (ValueError, "state_out[1]: expected shape", lambda s: {"state_out": (s.h, s.c[1:])}),
    (ValueError, "workspace: expected at", lambda s: {"workspace": s.buffer("workspace_size")[1:]}),
    (ValueError, "workspace: expected a C", lambda s: {"workspace": s.large_buffer()[::-1]}),
    (ValueError, "workspace: expected a w", lambda s: {"workspace": read_only(s.large_buffer())}),
    (TypeError, "workspace: ", lambda s: {"workspace": bytearray(s.pd.workspace_size)}),
    (TypeError, "workspace: ", lambda s: {"workspace": s.buffer("workspace_size").astype(object)}),
    (ValueError, "workspace: expected memory", lambda s: overlapping(s, "workspace", "out")),
    (ValueError, "scratchpad: ", lambda s: {"scratchpad": s.buffer("scratchpad_size")[1:]}),
    (ValueError, "scratchpad: expected memory", lambda s: overlapping(s, "scratchpad", "x")),
]  # fmt: skip
WRONG_BACKWARD = [
    (ValueError, "packed: ", lambda s: {"packed": Setup("forward_inference").packed}),
    (ValueError, "x: expected shape (4, 3, 6)", lambda s: {"x": s.x[1:]}),
    (ValueError, "result: ", lambda s: {"result": s.result.workspace}),
    (ValueError, "result: ", lambda s: {"result": rp.Result(s.dy, None, s.result.workspace)}),
    (ValueError, "result: expected a workspace for", lambda s: {"result": Setup(steps=5).result}),
    (ValueError, "result: ", lambda s: {"result": Setup(direction="r2l").result}),
    (ValueError, "result: ", lambda s: {"result": Setup(dropout=0.5).result}),
    (
        ValueError, "result.workspace: expected at least",
        lambda s: {"result": replace(s.result, workspace=s.result.workspace[:-1])},
    ),
    (ValueError, "dy: ", lambda s: {"dy": None}),
    (ValueError, "dy: expected shape", lambda s: {"dy": s.dy[-1]}),
    (TypeError, "dy: expected dtype", lambda s: {"dy": s.dy.astype(float)}),
    (ValueError, "dstate: ", lambda s: {"dstate": s.h}),
    (ValueError, "dstate[1]: expected shape", lambda s: {"dstate": (s.h, s.c[:, 1:])}),
    (ValueError, "wrt: ", lambda s: {"wrt": "x"}),
    (ValueError, "accumulate: ", lambda s: {"accumulate": True}),
    (TypeError, "accumulate: ", lambda s: {"accumulate": "yes"}),
    (ValueError, "out: expected None", lambda s: {"wrt": "data", "out": s.zero_gradients()}),
    (ValueError, "out: expected 2 dict", lambda s: {"out": s.zero_gradients()[1:]}),
    (ValueError, "out[0]['layer']: expected a writable", lambda s: {"out": s.net.weights}),
    (ValueError, "out[1]['layer']: expected memory", lambda s: {"out": s.zero_gradients()[:1] * 2}),
    (ValueError, "gates: ", lambda s: {"gates": s.gates}),
    (ValueError, "gates: ", lambda s: {"wrt": "weights", "gates": s.dy}),
    (ValueError, "gates: ", lambda s: {"wrt": "weights", "gates": s.gates, "result": s.other}),
    (ValueError, "scratchpad: expected at", lambda s: {"scratchpad": s.buffer("scratchpad_size")}),
    (ValueError, "scratchpad: expected memory", lambda s: overlapping(s, "scratchpad", "dy")),
]  # fmt: skip


@pytest.mark.parametrize(("error", "message", "changes"), WRONG_FORWARD)
def test_forward_refuses_by_name_before_any_kernel_runs(error, message, changes):
    setup = Setup()
    untouched = setup.large_buffer()
    arguments = {"packed": setup.packed, "x": setup.x, "scratchpad": untouched} | changes(setup)
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        setup.forward(**arguments)
    assert not untouched[: setup.pd.conf.regions["sorted_rows"].offset].any()


@pytest.mark.parametrize(("error", "message", "changes"), WRONG_BACKWARD)
def test_backward_refuses_by_name_before_any_kernel_runs(error, message, changes):
    setup = Setup()
    setup.gates = setup.gradients(wrt="data").gates
    setup.other = setup.forward(setup.packed, setup.x)
    untouched = setup.large_buffer()
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        setup.gradients(**{"scratchpad": untouched} | changes(setup))
    assert not untouched.any()


@pytest.mark.parametrize("option", [{"seed": 0}, {"workspace": np.zeros(9, np.uint8)}])
def test_inference_refuses_the_options_of_training(option):
    setup = Setup("forward_inference")
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: expected None"):
        setup.forward(setup.packed, setup.x, **option)


def test_lengths_in_a_narrow_float_are_compared_with_the_true_number_of_steps():
    setup = Setup("forward_inference", steps=2051, batch=1)  # float16 rounds 2051 up
    with pytest.raises(ValueError, match=r"^lengths: expected integers from 0 to 2051"):
        setup.forward(setup.packed, setup.x, lengths=np.array([2052], np.float16))


def test_attention_is_required_and_may_have_onednns_shape():
    setup = Setup("forward_inference", rp.cells.Gru(attention=True))
    attention = floats(T, N)
    for wrong in (None, attention.T):
        with pytest.raises(ValueError, match=r"^attention: expected .*\(4, 3\)"):
            setup.forward(setup.packed, setup.x, attention=wrong)
    y = setup.forward(setup.packed, setup.x, attention=attention[..., None]).y
    assert_same_bits(y, setup.net(setup.x, attention=attention)[0])


@pytest.mark.parametrize("batch_first", [False, True])
def test_steps_and_batch_are_capacities(batch_first):
    setup = Setup(steps=60, batch=9, direction="bi_concat", batch_first=batch_first)
    for shape in ((1, 1, C), (9, 2, C), (2, 9, C), (7, C)):
        x = floats(*shape)
        result = setup.forward(setup.packed, x)
        outputs, pullback = setup.net.vjp(x)
        assert_same_bits((result.y, result.state), outputs)
        grads = setup.backward(setup.packed, x, result, result.y)
        assert_close(values(grads), values(pullback(result.y)), 1e-6)


def test_packed_weights_are_a_snapshot_for_any_size():
    setup = Setup("forward_inference")
    weights = tree_map(np.copy, setup.net.weights)
    packed = rp.reorder(weights, setup.pd.weights_layout)
    tree_map(lambda array: array.fill(np.nan), weights)
    larger = Setup("forward_inference", steps=50, batch=20)
    expected, _ = reference.forward(setup.net.desc, setup.net.weights, larger.x)
    assert_close(larger.forward(packed, larger.x).y, expected, 1e-5)


@pytest.mark.parametrize("skew", [0, 1, 4095])
def test_given_buffers_may_lie_anywhere_and_hold_the_results(skew):
    setup = Setup()

    def skewed(nbytes):
        return np.full(nbytes + skew, 0xFF, np.uint8)[skew:]

    out, h, c = (
        skewed(like.nbytes).view(np.float32).reshape(like.shape)
        for like in (setup.dy, setup.h, setup.c)
    )
    workspace = skewed(setup.pd.workspace_size)
    result = setup.forward(
        setup.packed, setup.x, out=out, state_out=(h, c), workspace=workspace,
        scratchpad=skewed(setup.pd.scratchpad_size),
    )  # fmt: skip
    assert all(a is b for a, b in zip((result.y, *result.state), (out, h, c), strict=True))
    assert np.shares_memory(result.workspace, workspace)
    assert_same_bits((out, h, c), (setup.result.y, setup.result.state))
    grads = setup.gradients(result=result, scratchpad=skewed(setup.pd.backward().scratchpad_size))
    assert_same_bits(values(grads), values(setup.gradients()))


@pytest.mark.parametrize("kind", ["forward_inference", "forward_training"])
@pytest.mark.parametrize("seed", range(12))
def test_the_final_state_may_replace_the_initial_one(seed, kind):
    problem = random_problem(seed, dropout=0)
    steps, batch = problem.sizes
    pd = rp.PrimitiveDesc(replace(problem.net.desc, steps=steps, batch=batch), kind)
    problem.state = state = problem.run()[1]
    expected, packed = problem.run(), rp.reorder(problem.net.weights, pd.weights_layout)
    result = rp.Primitive(pd)(
        packed, problem.x, state, problem.lengths, attention=problem.attention, state_out=state
    )
    assert result.state is state
    assert_same_bits((result.y, state), expected)


def test_states_in_onednns_ldnc_give_states_and_gradients_in_ldnc():
    setup = Setup(direction="bi_sum")
    flat = tuple(floats(2, 4, N, H))

    def ldnc(states):
        return tuple(state.reshape(2, 2, N, H) for state in states)

    expected, found = (setup.forward(setup.packed, setup.x, state) for state in (flat, ldnc(flat)))
    assert_same_bits((found.y, found.state), (expected.y, ldnc(expected.state)))
    assert_same_bits(
        setup.gradients(result=found, dstate=ldnc(flat)).state,
        ldnc(setup.gradients(result=expected, dstate=flat).state),
    )
    assert setup.gradients(result=found).state[0].shape == (2, 2, N, H)
    with pytest.raises(ValueError, match=r"^state\[1\]: expected shape \(2, 2, 3, 6\)"):
        setup.forward(setup.packed, setup.x, (ldnc(flat)[0], flat[1]))
    with pytest.raises(ValueError, match=r"^state\[0\]: expected shape \(4, 3, 6\)"):
        setup.net(setup.x, ldnc(flat))  # a network takes PyTorch's form alone


def test_a_named_tuple_may_hold_the_final_state_of_a_training_pass():
    setup = Setup()
    named = collections.namedtuple("State", "h c")(setup.h, setup.c)
    result = setup.forward(setup.packed, setup.x, state_out=named)
    assert_same_bits(named, setup.result.state)
    assert_same_bits(values(setup.gradients(result=result)), values(setup.gradients()))


def test_a_result_has_a_tuple_of_states_and_a_workspace_of_bytes():
    setup = Setup()
    workspace = np.zeros((2, setup.pd.workspace_size))
    result = setup.forward(setup.packed, setup.x, state_out=[setup.h, setup.c], workspace=workspace)
    assert type(result.state) is tuple
    assert (result.workspace.dtype, result.workspace.shape) == (np.uint8, (workspace.nbytes,))


@pytest.mark.parametrize("weights_dtype", ["float32", "int8"])
def test_reorder_takes_onednns_whole_arrays(weights_dtype):
    net = rp.LSTM(C, H, 3, direction="bi_sum", peephole=True, proj_size=H, seed=0)
    layout = rp.PrimitiveDesc(replace(net.desc, weights_dtype=weights_dtype)).weights_layout
    whole = {
        name if name == "bias" else f"weights_{name}": np.reshape(
            [cell[name] for cell in net.weights], (3, 2, *first.shape)
        )
        for name, first in net.weights[0].items()
    }
    assert whole["weights_layer"].shape == (3, 2, C, 4, H)  # ldigo
    forward = rp.Primitive(rp.PrimitiveDesc(replace(net.desc, weights_dtype=weights_dtype)))
    x = floats(1, 1, C)
    found, expected = (forward(rp.reorder(each, layout), x).y for each in (whole, net.weights))
    assert_same_bits(found, expected)
    with pytest.raises(ValueError, match=r"^weights: .* 'bias' of shape \(2, 2, 4, 6\)"):
        rp.reorder(whole | {"bias": whole["bias"][1:]}, layout)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_nothing_is_allocated_behind_given_buffers():
    setup = Setup(steps=20, batch=2000)
    memory.spare_scratch.clear()
    bookkeeping = 20_000
    assert setup.h.nbytes > 4 * bookkeeping
    scratchpad, out = setup.large_buffer(), setup.zero_gradients()
    buffers = {"out": setup.dy.copy(), "workspace": setup.buffer("workspace_size")}
    buffers |= {"state_out": (setup.h.copy(), setup.c.copy()), "scratchpad": scratchpad}
    state = setup.h, setup.c
    assert peak_bytes(lambda: setup.forward(setup.packed, setup.x, state, **buffers)) < bookkeeping
    returned = setup.x.nbytes + 2 * setup.h.nbytes
    peak = peak_bytes(lambda: setup.gradients(out=out, scratchpad=scratchpad))
    assert returned <= peak < returned + bookkeeping


def test_backward_only_reads_the_workspace():
    setup = Setup(dropout=0.5)
    read_only(setup.result.workspace)
    before, first = setup.result.workspace.copy(), setup.gradients()
    assert_same_bits(setup.result.workspace, before)
    assert_same_bits(values(setup.gradients()), values(first))


@pytest.mark.parametrize(("steps", "batch"), [(T, N), (64, 32)])
def test_backward_takes_only_the_values_that_its_forward_saw(steps, batch):
    setup = Setup(steps=steps, batch=batch)
    layout, weights = setup.pd.weights_layout, setup.net.weights
    equal = setup.gradients(packed=rp.reorder(weights, layout), x=np.asfortranarray(setup.x))
    assert_same_bits(values(equal), values(setup.gradients()))
    with pytest.raises(ValueError, match=r"^packed: .* that forward saw"):
        setup.gradients(packed=rp.reorder(tree_map(np.negative, weights), layout))
    setup.x[:] = setup.x[:, ::-1]
    with pytest.raises(ValueError, match=r"^x: .* that forward saw"):
        setup.gradients()


def test_a_workspace_that_another_forward_has_filled_is_refused():
    setup = Setup()
    newer = setup.forward(setup.packed, setup.x, workspace=setup.result.workspace)
    with pytest.raises(ValueError, match=r"^result: .* another call has written"):
        setup.gradients()
    assert_same_bits(values(setup.gradients(result=newer)), values(Setup().gradients()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_primitives_weights_and_results_can_be_copied(duplicate):
    setup = Setup()
    forward, backward, packed, result = duplicate(
        (setup.forward, setup.backward, setup.packed, setup.result)
    )
    x, dy, expected = setup.x, setup.dy, values(setup.gradients())
    del setup
    assert_same_bits(forward(packed, x).y, result.y)
    assert_same_bits(values(backward(packed, x, result, dy)), expected)


def test_the_weights_pass_can_run_later_or_alone():
    setup = Setup(dropout=0.3, direction="bi_sum")
    both, data = setup.gradients(), setup.gradients(wrt="data")
    assert (data.weights, both.gates) == (None, None)
    assert_same_bits((data.x, data.state), (both.x, both.state))
    setup.gradients(dy=-setup.dy)  # which overwrites the scratchpad
    for later in (
        setup.gradients(wrt="weights", gates=data.gates),
        setup.gradients(wrt="weights", dy=None, gates=data.gates),
        setup.gradients(wrt="weights", dy=data.gates),
        setup.gradients(wrt="weights"),
    ):
        assert (later.x, later.state) == (None, None)
        assert_same_bits(later.weights, both.weights)


def test_a_missing_cotangent_counts_as_zeros():
    setup = Setup()
    dstate = setup.h, setup.c
    assert_same_bits(
        values(setup.gradients(dy=None, dstate=dstate)),
        values(setup.gradients(dy=np.zeros_like(setup.dy), dstate=dstate)),
    )
    zeros = tree_map(np.zeros_like, dstate)
    assert_close(values(setup.gradients()), values(setup.gradients(dstate=zeros)), 0)


@pytest.mark.parametrize(
    "arrange", [np.copy, np.asfortranarray, lambda a: np.flip(np.repeat(a, 2, -1))[..., ::2]]
)
def test_weight_gradients_overwrite_or_add_to_out_in_any_memory_order(arrange):
    setup = Setup(cell=rp.cells.Lstm(peephole=True, proj_size=H), steps=100)
    expected = setup.gradients().weights
    out = tree_map(lambda a: arrange(np.full(a.shape, np.nan, np.float32)), expected)
    returned = setup.gradients(out=out).weights
    assert all(a is b for a, b in zip(leaves(returned), leaves(out), strict=True))
    assert_same_bits(out, expected)
    setup.gradients(out=out, accumulate=True)
    assert_close(out, tree_map(lambda a: 2 * a, expected), 1e-6)


def test_packed_input_equals_padded_input():
    for seed in range(25):
        problem = random_problem(seed, "float64", batch_first=False)
        steps, batch = problem.sizes
        problem.x = np.nan_to_num(problem.x)
        problem.lengths = np.append(steps, -np.sort(-problem.rng.integers(1, steps + 1, batch - 1)))
        real = problem.is_real
        (y, state), pullback = problem.vjp()
        outputs, packed_pullback = problem.net.vjp(
            problem.x[real], problem.state, batch_sizes=real.sum(axis=1),
            attention=problem.attention, seed=seed,
        )  # fmt: skip
        assert_same_bits(outputs, (y[real], state), problem)
        padded, packed = pullback(y, state), packed_pullback(*outputs)
        assert_same_bits(
            (*values(packed), packed.attention),
            (padded.x[real], padded.state, padded.weights, padded.attention),
            problem,
        )


def test_verbose_mode_logs_each_call(monkeypatch, capsys):
    monkeypatch.setenv("RNNPRIMS_VERBOSE", "1")
    setup = Setup("forward_inference")
    setup.forward(setup.packed, setup.x[:2])
    fields = capsys.readouterr().err.splitlines()[-1].split(",")
    assert fields[:3] == ["rnnprims_verbose", "exec", "cpu"]
    assert fields[-2] == "l2t2mb3sic6slc6dhc6"
    assert float(fields[-1]) > 0

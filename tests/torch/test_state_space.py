"""`selective_scan` and `linear_attention` against float64 loops and ONNX's reference."""

import tracemalloc

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from rnnprims.runtime import cache
from rnnprims.torch import linear_attention, matrix, selective_scan
from tests.support.state_space import (
    assert_agree,
    attention_loop,
    attention_problem,
    selective_loop,
    selective_problem,
    trained,
)

SELECTIVE = selective_scan, selective_loop, selective_problem
ATTENTION = linear_attention, attention_loop, attention_problem
BOTH = pytest.mark.parametrize(
    ("function", "loop", "problem"), [SELECTIVE, ATTENTION], ids=["selective", "attention"]
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def check(function, loop, problem, tolerance=1e-5):
    assert_agree(trained(function, problem), trained(loop, problem, torch.float64), tolerance)


def without(problem, *names):
    return {name: value for name, value in problem.items() if name not in names}


@BOTH
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 15, 16, 17])
def test_every_cut_into_checkpoints_gives_the_loops_results(function, loop, problem, steps):
    check(function, loop, problem(steps=steps))


@BOTH
@pytest.mark.parametrize("rate", [1e-3, 30])
def test_a_long_sequence_with_weak_or_strong_decay(function, loop, problem, rate):
    check(function, loop, problem(steps=4096 if rate < 1 else 200, rate=rate), 1e-4)


@pytest.mark.parametrize(("width", "inner"), [(1, 1), (7, 3), (32, 16), (300, 17)])
def test_any_width(width, inner):
    check(selective_scan, selective_loop, selective_problem(3, width, inner))
    check(linear_attention, attention_loop, attention_problem(3, inner=inner, units=max(width, 17)))


@pytest.mark.parametrize("queries", [6, 24])
def test_several_queries_of_one_state(queries):
    check(linear_attention, attention_loop, problem := attention_problem(heads=(queries, 2, 2)))
    on_operators, _ = torch.func.vjp(lambda given: linear_attention(**given), problem)
    assert_agree(on_operators, linear_attention(**problem), 1e-5)


def test_selective_scan_with_groups_constant_factors_and_no_options():
    grouped = selective_problem(width=6 * 19, groups=3)
    check(selective_scan, selective_loop, grouped)
    check(selective_scan, selective_loop, grouped | {"C": torch.randn(2, 2, 5, 11)})
    bare = without(grouped, "D", "z", "delta_bias", "delta_softplus", "initial_state")
    bare |= {"delta": bare["delta"].abs(), "B": torch.randn(6 * 19, 5)}
    check(selective_scan, selective_loop, bare)
    y = selective_scan(**without(bare, "return_last_state"))
    assert_agree([y], selective_loop(**bare)[:1], 1e-5)


@pytest.mark.parametrize(
    ("rule", "heads", "by_element"),
    [
        ("linear", (2, 2, 2), False),
        ("gated", (2, 2, 6), False),
        ("delta", (2, 2, 2), False),
        ("gated_delta", (200, 2, 2), True),
    ],
)
def test_linear_attention_is_onnxs(rule, heads, by_element):
    problem = attention_problem(heads=heads)
    if by_element:
        problem |= {"decay": -torch.rand(2, 11, heads[2], 5), "beta": torch.rand(2, 11, 1)}
    problem = without(
        problem, *["decay"] * ("gated" not in rule), *["beta"] * ("delta" not in rule)
    )
    check(linear_attention, attention_loop, problem | {"scale": 0.3})
    names = [n * (n in problem) for n in ("query", "key", "value", "state", "decay", "beta")]
    node = onnx.helper.make_node(
        "LinearAttention", names, ["y", "last"], update_rule=rule, q_num_heads=heads[0],
        kv_num_heads=heads[1], v_num_heads=heads[2] * (heads[2] > heads[1]),
    )  # fmt: skip
    feeds = {n: (t if n == "state" else t.flatten(2)).numpy() for n, t in problem.items()}
    y, state = linear_attention(**problem)
    expected = ReferenceEvaluator(node).run(None, feeds)
    assert_agree([y.flatten(2), state], [*map(torch.tensor, expected)], 1e-5)


def test_a_sequence_that_is_cut_into_chunks_has_the_same_bits():
    for function, problem, name, axis, sequences in [
        (selective_scan, selective_problem(), "initial_state", -1, "u delta z B C"),
        (linear_attention, attention_problem(), "state", 1, "query key value decay beta"),
    ]:
        whole, ys = function(**problem), []
        for start, count in (0, 1), (1, 0), (1, 6), (7, 4):
            cut = {n: problem[n].narrow(axis, start, count) for n in sequences.split()}
            y, problem[name] = function(**problem | cut)
            ys.append(y)
        assert torch.cat(ys, axis).equal(whole[0]) and problem[name].equal(whole[1])


@BOTH
def test_strides_and_threads_change_no_bit(function, loop, problem):
    def strided(tensor):
        wide = torch.full([2 * size for size in tensor.shape][::-1], torch.nan)
        every_other = wide[(slice(None, None, 2),) * tensor.dim()]
        return every_other.permute([*range(tensor.dim())][::-1]).copy_(tensor)

    dense, threads = problem(batch=5, steps=150), torch.get_num_threads()
    expected = trained(function, dense)
    torch.set_num_threads(1)
    try:
        found = trained(function, {n: strided(v) if v is not True else v for n, v in dense.items()})
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("function", "loop", "problem", "dtype"),
    [(*SELECTIVE, torch.bfloat16), (*SELECTIVE, torch.float64), (*ATTENTION, torch.float16)],
)
def test_other_types_round_only_the_results(function, loop, problem, dtype):
    given = {n: v if v is True or "state" in n else v.to(dtype) for n, v in problem().items()}
    found = trained(function, given)
    assert [tensor.dtype for tensor in found[:3]] == [dtype, torch.float32, dtype]
    expected = trained(loop, given, torch.float64)
    assert_agree(found[:1], expected[:1], max(torch.finfo(dtype).eps, 1e-12))
    assert_agree(found, expected, max(torch.finfo(dtype).eps, 1e-6))
    last = function(**without(given, "state", "initial_state"))[1]
    assert last.dtype is torch.promote_types(dtype, torch.float32)


def test_float16_on_a_cpu_that_lacks_it(monkeypatch):
    monkeypatch.setenv("RNNPRIMS_ISA", "portable")
    given = {name: tensor.half() for name, tensor in attention_problem().items()}
    check(linear_attention, attention_loop, given, 1e-3)


@BOTH
def test_another_size_compiles_nothing(function, loop, problem):
    trained(function, problem())
    before = cache.compilations()
    trained(function, problem(batch=3, steps=40, inner=9))
    assert cache.compilations() == before


def test_only_some_results_and_gradients_are_used():
    problem = attention_problem()
    key = problem["key"].requires_grad_()
    for index in range(2):
        found, expected = (
            torch.autograd.grad(function(**problem)[index].sum(), key)
            for function in (linear_attention, attention_loop)
        )
        assert_agree(found, expected, 1e-5)


def test_a_decay_of_minus_infinity_forgets_the_state():
    problem = attention_problem()
    problem["decay"][:, 4] = -torch.inf
    check(linear_attention, attention_loop, problem)


def test_backward_can_be_repeated_and_sees_what_has_changed_since_forward():
    given = selective_problem()
    tensors = [value.requires_grad_() for value in given.values() if value is not True]
    loss, A, z = selective_scan(**given)[0].sum(), given["A"], given["z"]
    first, second = (torch.autograd.grad(loss, tensors, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    A.data = A.data[:1].clone()
    with pytest.raises(
        RuntimeError, match=r"^A: expected shape \(37, 5\) on cpu, as in the forward"
    ):
        loss.backward(retain_graph=True)
    z.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_nan_stays_in_its_row_and_unit():
    problem = attention_problem()
    problem["value"][0, 3, 1, -1] = torch.nan
    found = linear_attention(**problem)[0].isnan()
    assert found.sum() == 8 and found[0, 3:, 1, -1].all()


@BOTH
def test_pytorch_sees_its_own_operators_where_it_must(function, loop, problem):
    given = problem(steps=3)
    name = next(iter(given))
    x = given.pop(name).requires_grad_()

    def results(function):
        def loss(x):
            return sum(result.square().sum() for result in function(**given, **{name: x}))

        (slope,) = torch.autograd.grad(loss(x), x, create_graph=True)
        batched = torch.vmap(torch.func.grad(loss))(torch.stack([x, 2 * x]))
        return slope, *torch.autograd.grad(slope.square().sum(), x), batched

    assert_agree(results(function), results(loop), 1e-5)


@BOTH
def test_it_is_one_operator_of_a_compiled_graph(function, loop, problem, monkeypatch):
    monkeypatch.setattr(matrix, "_loop", None)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in 4, 9:
        check(compiled, loop, problem(steps=steps))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (selective_scan, lambda: selective_problem(1, 256, 16, 256)),
        (linear_attention, lambda: without(attention_problem(1, 256, (1, 1, 8), 128, 64), "beta")),
        (linear_attention, lambda: attention_problem(1, 256, (2, 2, 2), 128, 128)),
        (linear_attention, lambda: attention_problem(1, 256, (8, 1, 1), 128, 64)),
    ],
    ids=["Mamba", "Mamba-2", "gated delta rule", "grouped queries"],
)
def test_training_takes_at_most_twice_its_arrays_and_their_gradients(function, problem):
    """It counts all that is allocated, as if nothing were freed."""
    given = without(problem(), "state", "initial_state")
    tensors = [value.requires_grad_() for value in given.values() if value is not True]
    slope = torch.ones_like(y := function(**given)[0])
    torch.autograd.grad(y, tensors, slope)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # which sees the scratch
        torch.autograd.grad(function(**given)[0], tensors, slope)
        scratch = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    made = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    half = sum(tensor.nbytes for tensor in (*tensors, slope))
    assert half <= made and half + made + scratch <= 2 * (2 * half)


@BOTH
def test_nothing_to_do(function, loop, problem):
    y, state = function(**problem(batch=0))
    assert y.shape[0] == state.shape[0] == 0 and y.shape[1:] == function(**problem())[0].shape[1:]


@BOTH
def test_a_wrong_argument_is_named_before_any_kernel_runs(function, loop, problem, monkeypatch):
    monkeypatch.setattr(matrix, "_bind", None)
    good = problem()
    if "decay" in good:
        good["decay"] = -torch.rand(good["key"].shape)
    for name, tensor in good.items():
        if tensor is True:
            wrong = ["yes"]
        else:
            freed = tensor.clone()
            freed.untyped_storage().resize_(0)
            wrong = [tensor.tolist(), tensor.long(), tensor[None, None], tensor.to_sparse()]
            wrong += [freed]
            wrong += [tensor[:1], tensor.to("meta")] * (name not in ("u", "query"))
        for value in wrong:
            with pytest.raises((TypeError, ValueError, RuntimeError), match=f"^{name}: expected"):
                function(**good | {name: value})


def test_heads_that_cannot_be_grouped_are_refused():
    for heads, name in ((3, 2, 2), "query"), ((2, 2, 3), "value"), ((4, 2, 4), "value"):
        with pytest.raises(ValueError, match=f"^{name}: expected .*the key's 2 heads"):
            linear_attention(**attention_problem(heads=heads))
    with pytest.raises(ValueError, match=r"^B: expected groups that divide 37"):
        selective_scan(**selective_problem(groups=2))

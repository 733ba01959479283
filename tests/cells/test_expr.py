"""The expression graph, evaluated by PyTorch, whose own gradients check the rules."""

import operator

import pytest
import torch

from rnnprims.cells import derive, expr

OPERATIONS = {"div": operator.truediv, "less": operator.lt, "less_equal": operator.le}
OPERATIONS["sigmoid_slope"] = lambda a: a.sigmoid() * (-a).sigmoid()
A, B = expr.load("a"), expr.load("b")
# name: (ours, PyTorch's); b is positive
FUNCTIONS = {
    "add": (lambda a, b: 1 + a + b,) * 2,
    "sub": (lambda a, b: 2 - (a - b),) * 2,
    "mul": (lambda a, b: 3 * a * b,) * 2,
    "div": (lambda a, b: a / b + 2 / b,) * 2,
    "neg": (lambda a, b: -a * b,) * 2,
    "abs": (lambda a, b: abs(a) * b,) * 2,
    "power": (lambda a, b: a**5 + b**1,) * 2,
    "shared": (lambda a, b: (c := a * b) * c / (c * c + b),) * 2,
    "sqrt": (lambda a, b: a * expr.sqrt(b), lambda a, b: a * b.sqrt()),
    "tanh": (lambda a, b: expr.tanh(a * b), lambda a, b: (a * b).tanh()),
    "sigmoid": (lambda a, b: expr.sigmoid(a * b), lambda a, b: (a * b).sigmoid()),
    "exp": (lambda a, b: expr.exp(a - b), lambda a, b: (a - b).exp()),
    "expm1": (lambda a, b: expr.expm1(a - b), lambda a, b: (a - b).expm1()),
    "log1p": (lambda a, b: a * expr.log1p(b), lambda a, b: a * b.log1p()),
    "log": (lambda a, b: a * expr.log(b), lambda a, b: a * b.log()),
    "erf": (lambda a, b: expr.erf(a * b), lambda a, b: (a * b).erf()),
    "sin": (lambda a, b: expr.sin(a * b), lambda a, b: (a * b).sin()),
    "cos": (lambda a, b: expr.cos(a * b), lambda a, b: (a * b).cos()),
    "mean": (lambda a, b: b * expr.mean(a * b), lambda a, b: b * (a * b).mean()),
    "where": (lambda a, b: expr.where(a >= b, a * a, b), lambda a, b: (a * a).where(a >= b, b)),
    "maximum": (expr.maximum, torch.maximum),
    "minimum": (expr.minimum, torch.minimum),
    "clamp": (lambda a, b: expr.clamp(a, -b, b), lambda a, b: a.clamp(-b, b)),
    "relu": (lambda a, b: expr.relu(a) * b, lambda a, b: a.relu() * b),
    "stop": (lambda a, b: expr.stop_gradient(a * b) * a + b, lambda a, b: (a * b).detach() * a + b),
    "custom": (
        lambda a, b: expr.custom_gradient(a * b, (a, lambda g: g * b), (b, lambda g: -g)),
        lambda a, b: a * b.detach() + b.detach() - b,
    ),
}


def evaluate(root, **inputs):
    values = {}
    for node in expr.walk([root]):
        args = [values[arg] for arg in node.args]
        if node.op == "load":
            values[node] = torch.as_tensor(inputs[node.payload], dtype=torch.float64)
        elif node.op in ("stop", "custom", "incoming"):
            values[node] = args[0] if args else torch.nan
        elif node.op == "constant":
            values[node] = torch.tensor(node.payload, dtype=torch.float64)
        else:
            values[node] = (OPERATIONS.get(node.op) or getattr(torch, node.op))(*args)
    return values[root]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradients_match_pytorch(name):
    ours, theirs = FUNCTIONS[name]
    a, b, g = torch.randn(3, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = {"a": a.requires_grad_(), "b": (b.abs() + 0.1).requires_grad_(), "g": g}
    value, expected = ours(A, B), theirs(inputs["a"], inputs["b"])
    torch.testing.assert_close(evaluate(value, **inputs), expected)
    expected.backward(g)
    gradients = derive.gradients([(value, expr.load("g"))])
    for place in "ab":
        torch.testing.assert_close(evaluate(gradients[place], **inputs), inputs[place].grad)


def test_every_rule_is_checked():
    """The tests of general cells check a total, and those of state spaces an inner sum."""
    assert set(derive._RULES) <= {*FUNCTIONS, "total", "inner_sum"}


def test_seeds_and_loads_of_one_place_add_up():
    value, one = A * expr.load("a"), expr.as_expr(1)
    gradients = derive.gradients([(value, one), (value, one), (A, one)])
    assert evaluate(gradients["a"], a=3) == 2 * 6 + 1


def test_a_condition_has_no_gradient():
    assert list(derive.gradients([(expr.where(A > 0, B, 1), expr.as_expr(1))])) == ["b"]


@pytest.mark.parametrize("function", [expr.relu, abs])
def test_a_corner_at_zero_has_slope_zero_as_in_pytorch(function):
    assert evaluate(derive.gradients([(function(A), expr.as_expr(1))])["a"], a=0) == 0


@pytest.mark.parametrize(
    "value", [expr.relu(A), expr.maximum(A, 1), expr.minimum(A, 1), expr.clamp(A, 0, 1)]
)
def test_limits_keep_a_nan(value):
    assert evaluate(value, a=torch.nan).isnan()


def test_a_walk_visits_each_node_once_after_its_arguments():
    value = B - A
    for _ in range(3000):  # as a tree, this would have 2**3000 leaves
        value = value * value
    order = {node: index for index, node in enumerate(expr.walk([value, A]))}
    assert len(order) == 3003
    assert all(order[arg] < order[node] for node in order for arg in node.args)
    assert expr.places([value]) == ["b", "a"]


def test_listings_tell_graphs_apart():
    assert expr.listing([A * 2 - B]) == expr.listing([expr.load("a") * 2 - B])
    graphs = [[A - B], [B - A], [A + B], [A - 1], [A - 2], [A, B], [B, A]]
    assert len({expr.listing(graph) for graph in graphs}) == len(graphs)

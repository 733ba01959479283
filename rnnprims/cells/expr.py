"""A small graph of elementwise expressions.

A cell's equations build the graph once. Each engine walks it to emit code, and `derive` makes
the backward pass from it. An emitter needs to know only these operations:

    load, constant                     leaves; `payload` is the place to read, or the number
    add, sub, mul, div, neg, abs
    less, less_equal, where            comparisons are false on NaN, and feed `where` alone
    the `FUNCTIONS`
    sigmoid_slope                      the sigmoid's derivative, which only `derive` writes
    mean, total                        over the units; `sweeps` takes them out for the engines
    inner_sum                          over the inner axis; `matrix` makes loops of it

Equations may also use `stop` and `custom`, which `derive` takes out; and `cat`, `split` and
`dense`, which `pieces` does. In a `Cell`, `phases` takes out `shaped`.
"""

from __future__ import annotations

import collections
import numbers
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

from rnnprims.runtime import options

COMPARISONS = ("less", "less_equal")
ROUNDED = "rounded"  # the payload of a product that no engine may fuse with an addition
# Over a row's units. In a stage, a total has their number as a second argument.
REDUCTIONS = ("mean", "total")
ACROSS_UNITS = (*REDUCTIONS, "cat", "split", "dense", "shaped", "inner_sum")
FUNCTIONS = ("sqrt", "tanh", "sigmoid", "exp", "expm1", "log", "log1p", "erf", "sin", "cos")


class TraceError(TypeError):
    """A cell's equations did something that cannot be turned into a kernel."""


class _NoSuchAttribute(TraceError, AttributeError):
    """Keeps `hasattr`, and with it copying and pickling, at work."""


def _refuse(
    what: str,
    advice: str = "use + - * /, comparisons and the functions of rnnprims.cells",
    error: type[TraceError] = TraceError,
) -> NoReturn:
    raise error(f"{what} cannot be traced in a cell's equations: {advice}")


def _refusing(*reason: Any) -> Any:
    """A method that refuses, whatever its arguments."""
    return lambda *arguments, **keywords: _refuse(*reason)


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Value], Expr]:
    return lambda self, other: _apply(op, other, self) if swapped else _apply(op, self, other)


class Expr:
    """A vector for each row. Sets and dicts tell nodes apart by identity."""

    __slots__ = ("args", "op", "payload")

    def __init__(self, op: str, args: tuple[Expr, ...] = (), payload: Any = None) -> None:
        self.op = op
        self.args = args
        self.payload = payload

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __neg__(self) -> Expr:
        return _apply("neg", self)

    def __pos__(self) -> Expr:
        return as_expr(self)

    def __abs__(self) -> Expr:
        return _apply("abs", self)

    def __pow__(self, power: int) -> Expr:
        if not isinstance(power, int) or not 1 <= power <= 16:
            _refuse("this power", "the exponent must be an integer from 1 to 16")
        return self if power == 1 else self ** (power - 1) * self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Expr:
        # `np.float32(2) * value` arrives here, not at __rmul__.
        function = _UFUNCS.get(ufunc.__name__)
        if function is None or method != "__call__" or options:
            _refuse(f"numpy.{ufunc.__name__}")
        left, right = (as_expr(v.item() if _is_numpy_scalar(v) else v) for v in inputs)
        return function(left, right)

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        _refuse(f"numpy.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **keywords: Any) -> NoReturn:
        _refuse(f"PyTorch's {function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"the attribute .{name}", error=_NoSuchAttribute)

    __eq__ = __ne__ = _refusing("== or !=", "compare by <, <=, > or >=")
    __hash__ = object.__hash__
    __bool__ = _refusing(
        "branching on a value (if, and, or, min, max)", "use where, minimum or maximum"
    )
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refusing(
        "combining conditions by &, |, ^ or ~", "nest calls of where"
    )
    __float__ = _refusing("a function of the math module, or float()")
    __array__ = _refusing("making an array of a value")
    __int__ = __round__ = __trunc__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refusing(
        "rounding (int, round, // or %)"
    )
    __rpow__ = _refusing("a value as an exponent", "use exp")
    __getitem__ = __setitem__ = __len__ = __iter__ = _refusing(
        "indexing or unpacking a value", "equations treat all hidden units alike; see cells.split"
    )
    __matmul__ = __rmatmul__ = _refusing("a matrix product", "use step.dense or step.sums")


Value: TypeAlias = Expr | float

_UFUNCS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": Expr.__add__,
    "subtract": Expr.__sub__,
    "multiply": Expr.__mul__,
    "divide": Expr.__truediv__,
    "less": Expr.__lt__,
    "less_equal": Expr.__le__,
    "greater": Expr.__gt__,
    "greater_equal": Expr.__ge__,
}


def _is_numpy_scalar(value: object) -> bool:
    """NumPy turns the scalar of a comparison into an array without axes."""
    return getattr(value, "shape", None) == ()


def load(place: Hashable) -> Expr:
    return Expr("load", payload=place)


def as_expr(value: object) -> Expr:
    """`value` as a numeric node."""
    if isinstance(value, Expr):
        if value.op in COMPARISONS:
            _refuse("a comparison used as a number", "pass it to where")
        return value
    if isinstance(value, numbers.Real):
        return Expr("constant", payload=float(value))
    advice = "use numbers, or step.vectors for weights"
    if isinstance(value, tuple | list) and any(isinstance(each, Expr) for each in value):
        advice = "unpack it, as in (a,) = layer_norm(a), or mean(*values)"
    _refuse(f"a value of type {type(value).__name__}", advice)


def checked_size(name: str, value: object, most: int = 2**31 - 1) -> int:
    try:
        return options.integer(name, value, 1, most)
    except (TypeError, ValueError) as error:
        raise TraceError(str(error)) from None


def _apply(op: str, *args: object) -> Expr:
    return Expr(op, tuple(map(as_expr, args)))


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    """Chooses unit by unit; `condition` is a comparison by <, <=, > or >=."""
    if not isinstance(condition, Expr) or condition.op not in COMPARISONS:
        _refuse("this condition", "compare a value by <, <=, > or >=")
    return Expr("where", (condition, as_expr(if_true), as_expr(if_false)))


def tanh(x: Value) -> Expr:
    """The hyperbolic tangent; saturates at exactly -1 and 1."""
    return _apply("tanh", x)


def sigmoid(x: Value) -> Expr:
    """The logistic function, accurate relative to its value in both tails."""
    return _apply("sigmoid", x)


def exp(x: Value) -> Expr:
    """e to the power x."""
    return _apply("exp", x)


def expm1(x: Value) -> Expr:
    """exp(x) - 1, accurate near 0."""
    return _apply("expm1", x)


def log1p(x: Value) -> Expr:
    """log(1 + x), accurate near 0."""
    return _apply("log1p", x)


def log(x: Value) -> Expr:
    """The natural logarithm."""
    return _apply("log", x)


def erf(x: Value) -> Expr:
    """The error function; saturates at exactly -1 and 1."""
    return _apply("erf", x)


def sin(x: Value) -> Expr:
    """The sine of x radians."""
    return _apply("sin", x)


def cos(x: Value) -> Expr:
    """The cosine of x radians."""
    return _apply("cos", x)


def sqrt(x: Value) -> Expr:
    """The square root."""
    return _apply("sqrt", x)


def maximum(x: Value, bound: Value) -> Expr:
    """The larger value. A NaN in `x` is kept."""
    x = as_expr(x)
    return where(x < bound, bound, x)


def minimum(x: Value, bound: Value) -> Expr:
    """The smaller value. A NaN in `x` is kept."""
    x = as_expr(x)
    return where(x > bound, bound, x)


def clamp(x: Value, low: Value, high: Value) -> Expr:
    """`x` limited to [low, high]. A NaN in `x` is kept."""
    return minimum(maximum(x, low), high)


def relu(x: Value) -> Expr:
    """max(x, 0), with slope 0 at 0."""
    x = as_expr(x)
    return where(x <= 0, 0, x)


def mean(*values: Value) -> Expr:
    """One number for each row: the mean over the hidden units of all the values together."""
    if not values:
        raise TraceError("values: expected at least one to take the mean of, found none")
    first, *others = map(as_expr, values)
    average = Expr("mean", (sum(others, first),))
    return average * (1 / len(values)) if others else average


def layer_norm(*values: Value, eps: float = 1e-5) -> tuple[Expr, ...]:
    """The values with a mean of 0 and a variance of 1 over all their units together. `eps` is added
    to the variance. For a gain and a shift, see `step.vectors`."""
    average = mean(*values)
    centred = [value - average for value in values]
    factor = 1 / sqrt(mean(*(value * value for value in centred)) + options.real("eps", eps, 0))
    return tuple(value * factor for value in centred)


def total(value: Value) -> Expr:
    """One number for each row: the sum over the value's units."""
    return _apply("total", value)


def shaped(value: Value, heads: int, inner: int, units: int) -> Expr:
    """The value's `heads * inner * units` numbers on three axes, in C order. It then broadcasts
    along any that has the size 1. Whatever works across units sees it flat again."""
    sizes = map(checked_size, ("heads", "inner", "units"), (heads, inner, units))
    return Expr("shaped", (as_expr(value),), tuple(sizes))


def inner_sum(value: Value) -> Expr:
    """The sum over the inner axis, which leaves the shape (heads, 1, units)."""
    return _apply("inner_sum", value)


def cat(*values: Value) -> Expr:
    """The values side by side. It costs nothing."""
    if not values:
        raise TraceError("values: expected at least one to put side by side, found none")
    return _apply("cat", *values)


def split(value: Value, sizes: int | Sequence[int]) -> tuple[Expr, ...]:
    """The value's units in so many equal runs, or in runs of these sizes. It costs nothing."""
    if isinstance(sizes, tuple | list) and sizes:
        count = len(sizes := tuple(checked_size("sizes", size) for size in sizes))
    else:
        count = sizes = checked_size("sizes", sizes, 2**16)
    return tuple(Expr("split", (as_expr(value),), (index, sizes)) for index in range(count))


def stop_gradient(value: Value) -> Expr:
    """The same value, through which no gradient flows."""
    return _apply("stop", value)


def custom_gradient(value: Value, *rules: tuple[Expr, Callable[[Expr], Value]]) -> Expr:
    """The same value, whose gradient g goes only where the `rules` send it. Each is a pair of an
    input of that width, and a function from g to the input's gradient. It works on g unit by unit,
    and may use any other values."""
    result = stop_gradient(value)
    if not all(isinstance(r, tuple | list) and len(r) == 2 and callable(r[1]) for r in rules):
        raise TraceError("rules: expected pairs such as (input, lambda g: g * slope)")
    for source, rule in rules:
        gradient = as_expr(rule(incoming := Expr("incoming", (result,))))
        for node in following(incoming, gradient):
            if node.op in (*ACROSS_UNITS, "custom"):
                _refuse(f"{node.op} of a gradient", "a custom gradient works unit by unit")
        result = Expr("custom", (result, as_expr(source), gradient, incoming))
    return result


def following(source: Expr, root: Expr) -> dict[Expr, None]:
    """In order, the nodes under `root` that are `source` or depend on it."""
    return dependents(walk([root]), lambda node: node is source)


def has_linear_rule(custom: Expr) -> bool:
    """Whether its rule gives a multiple of the gradient, and so may take that in parts."""
    follows = following(custom.args[3], custom.args[2])
    linear = "neg g, add gg, sub gg, mul gc, mul cg, div gc, where cgg, where cg0, where c0g"
    return all(
        f"{node.op} " + "".join("g" if a in follows else "c0"[a.payload == 0] for a in node.args)
        in linear.split(", ")
        for node in [*follows][1:]
    )


def walk(roots: Iterable[Expr], is_leaf: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Every node under `roots`, once, each after its arguments."""
    order: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        args = () if is_leaf(pending[-1]) else pending[-1].args
        if missing := [arg for arg in args if arg not in order]:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
    return list(order)


def rewrite(roots: Iterable[Expr], replace: Callable[[Expr], Expr | None]) -> dict[Expr, Expr]:
    """Each node under `roots`, once `replace` has had its say. That sees a node with its new
    arguments, and gives None to keep it. What does not change is not copied."""
    copies: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple(copies[arg] for arg in node.args)
        copy = (
            node if all(map(operator.is_, args, node.args)) else Expr(node.op, args, node.payload)
        )
        copies[node] = copy if (other := replace(copy)) is None else other
    return copies


def with_rounded_products(roots: Collection[Expr]) -> tuple[Expr, ...]:
    """A framework rounds each product. Fused with an addition, one could tip a comparison, and
    z + (hard - z) would not cancel. So all are `ROUNDED` if the roots compare anything or stop a
    gradient, and otherwise those that are used twice."""
    nodes, ours = walk(roots), dict[Expr, Expr]()
    rounds_all = any(node.op in (*COMPARISONS, "stop") for node in nodes)
    uses = collections.Counter(arg for node in nodes for arg in node.args)
    for node in nodes:
        is_rounded = node.op == "mul" and (rounds_all or uses[node] > 1)
        args, payload = tuple(ours[a] for a in node.args), ROUNDED if is_rounded else node.payload
        ours[node] = Expr(node.op, args, payload) if args else node
    return tuple(ours[root] for root in roots)


def places(roots: Iterable[Expr]) -> list[Any]:
    """The distinct places that `roots` read, in order of first use."""
    return list(dict.fromkeys(node.payload for node in walk(roots) if node.op == "load"))


def without_marks(roots: Iterable[Expr]) -> dict[Expr, Expr]:
    """As `rewrite`. To an engine, a value with a stopped or a custom gradient is just the value."""
    return rewrite(roots, lambda node: node.args[0] if node.op in ("stop", "custom") else None)


def dependents(
    nodes: Iterable[Expr], is_source: Callable[[Expr], bool], *endings: str
) -> dict[Expr, None]:
    """Those of a `walk` that are sources or depend on one, but not through the `endings`."""
    found: dict[Expr, None] = {}
    for node in nodes:
        if node.op not in endings and (is_source(node) or not found.keys().isdisjoint(node.args)):
            found[node] = None
    return found


def uniform_nodes(nodes: Sequence[Expr], is_uniform: Callable[[Any], bool]) -> set[Expr]:
    """Those of a `walk` that are the same in all units of a row, given the places that are."""
    varying = dependents(nodes, lambda n: n.op == "load" and not is_uniform(n.payload), *REDUCTIONS)
    return set(nodes).difference(varying)


def inner_nodes(nodes: Sequence[Expr], has_inner: Callable[[Any], bool]) -> dict[Expr, None]:
    """Those of a `walk` that have the inner axis, given the places that do."""
    return dependents(nodes, lambda n: n.op == "load" and has_inner(n.payload), "inner_sum")


def has_reduction(roots: Iterable[Expr]) -> bool:
    return any(node.op in REDUCTIONS for node in walk(roots))


def listing(roots: Iterable[Expr]) -> str:
    """The graph as text. Equal listings compute equal values, so it serves as a cache key."""
    roots = list(roots)
    number = {node: index for index, node in enumerate(walk(roots))}
    lines = [f"{node.op} {[number[arg] for arg in node.args]} {node.payload}" for node in number]
    return "\n".join([*lines, f"return {[number[root] for root in roots]}"])

"""The rules of today's state space models, each a `MatrixProgram`."""

import functools
from collections.abc import Callable

from rnnprims.cells.activations import FORMULAS
from rnnprims.cells.expr import Expr, exp, inner_sum, load
from rnnprims.cells.matrix import MatrixPort, MatrixProgram, count_slots
from rnnprims.cells.program import Place

_Results = tuple[list[Expr], list[Expr]]  # the new states, and the outputs
_silu, _softplus = FORMULAS["silu"][0], FORMULAS["softplus"][0]


def _selective(
    initial_state: Expr, u: Expr, delta: Expr, A: Expr, B: Expr, C: Expr, D: Expr | None = None,
    z: Expr | None = None, delta_bias: Expr | None = None, softplus: bool = False,
) -> _Results:  # fmt: skip
    """Mamba's."""
    delta = delta if delta_bias is None else delta + delta_bias
    delta = _softplus(delta) if softplus else delta
    state = exp(delta * A) * initial_state + delta * u * B
    y = inner_sum(state * C) if D is None else inner_sum(state * C) + D * u
    return [state], [y if z is None else y * _silu(z)]


def _linear(
    state: Expr, key: Expr, value: Expr, decay: Expr | None = None,
    retention: Expr | None = None, beta: Expr | None = None, **queries: Expr,
) -> _Results:  # fmt: skip
    """Linear attention, with an output for each query. `retention` is exp(`decay`)."""
    if (retention := retention if decay is None else exp(decay)) is not None:
        state = retention * state
    if beta is not None:
        value = beta * (value - inner_sum(key * state))
    state = key * value + state
    scale = load(Place("scalar"))
    return [state], [scale * inner_sum(query * state) for query in queries.values()]


def _convolution(x: Expr, bias: Expr | None = None, **others: Expr) -> _Results:
    """The causal one in front of these rules, with its SiLU. The states x0, x1 and so on are the
    earlier inputs, and the weights are w0, w1 and so on."""
    window = [*(value for name, value in others.items() if name[0] == "x"), x]
    terms = [others[f"w{index}"] * value for index, value in enumerate(window)]
    return window[1:], [_silu(sum(terms, 0 if bias is None else bias))]


_RULES: dict[str, Callable[..., _Results]] = {
    "selective": _selective,
    "selective_softplus": functools.partial(_selective, softplus=True),
    "linear": _linear,
    "convolution": _convolution,
}


@functools.lru_cache(256)
def program_named(name: str) -> MatrixProgram:
    """From a text that a compiled graph can hold: the rule, the outputs' axes, and what is given,
    as in "linear, n t u, state=n i u, query=n t i"."""
    rule, axes, *ports = name.split(", ")
    given = tuple(MatrixPort(*port.split("=")) for port in ports)
    values = {
        port.name + "'" * slot: load(Place("given", index, slot))
        for index, port in enumerate(given)
        for slot in range(count_slots(port.axes))
    }
    new, results = _RULES[rule](**values)
    outputs = (axes,) * (len(results) // count_slots(axes))
    return MatrixProgram(given, outputs, (*new,), (*results,), int(rule == "linear"))

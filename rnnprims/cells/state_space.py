"""The rules of today's state space models, for `matrix_program`. Each state is (inner, units)."""

from rnnprims.cells.activations import FORMULAS
from rnnprims.cells.expr import Expr, exp, inner_sum

_Results = tuple[list[Expr], list[Expr]]


def selective(
    initial_state: Expr, u: Expr, delta: Expr, A: Expr, B: Expr, C: Expr, D: Expr | None = None,
    z: Expr | None = None, delta_bias: Expr | None = None, softplus: bool = False,
) -> _Results:  # fmt: skip
    """Mamba's."""
    delta = delta if delta_bias is None else delta + delta_bias
    delta = FORMULAS["softplus"][0](delta) if softplus else delta
    state = exp(delta * A) * initial_state + delta * u * B
    y = inner_sum(state * C) if D is None else inner_sum(state * C) + D * u
    return [state], [y if z is None else y * FORMULAS["silu"][0](z)]


def selective_with_softplus(**values: Expr) -> _Results:
    return selective(**values, softplus=True)


def linear(
    state: Expr, key: Expr, value: Expr, scale: Expr, decay: Expr | None = None,
    retention: Expr | None = None, beta: Expr | None = None, **queries: Expr,
) -> _Results:  # fmt: skip
    """Linear attention, with an output for each query. `retention` is exp(`decay`)."""
    if (retention := retention if decay is None else exp(decay)) is not None:
        state = retention * state
    if beta is not None:
        value = beta * (value - inner_sum(key * state))
    state = key * value + state
    return [state], [scale * inner_sum(query * state) for query in queries.values()]

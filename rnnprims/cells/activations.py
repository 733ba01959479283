"""The named activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rnnprims.cells.expr import (
    Expr,
    clamp,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    relu,
    sigmoid,
    tanh,
    where,
)
from rnnprims.cells.trace import Step
from rnnprims.runtime import options

# The normal distribution's tail beyond z, times exp(z^2 / 2), as a polynomial in (z - 5) / (z + 5)
# with the highest power first. It interpolates at the Chebyshev points for z from 0 to 9.
_TAIL = (
    1.9792581640481004e-08, 1.5023423987319596e-07, 2.3198330396909302e-07, -7.91053126216468e-07,
    -1.3873159722795399e-06, 6.60476735346067e-06, 9.73125864161376e-07, -6.0414634331343645e-05,
    0.00013427885414562306, 0.0002195497052620624, -0.0023788447041731605, 0.008991370572101655,
    -0.02341390047014494, 0.04785535228465296, -0.08088387726444968, 0.11606881188598772,
    -0.14345755526401066, 0.07691930497500635,
)  # fmt: skip
_FAR = 800  # exp(-_FAR) is 0 in float64. Limiting x to it keeps an infinity from meeting that 0


def _elu(x: Expr, alpha: Expr) -> Expr:
    return where(x > 0, x, alpha * expm1(minimum(x, 0)))


def _gelu(x: Expr) -> Expr:
    size = minimum(where(x <= 0, -x, x), _FAR)
    z = minimum(size, 9)  # beyond it, z times the polynomial is within 1.3% of its limit
    u = (z - 5) / (z + 5)
    polynomial = _TAIL[0] * u + _TAIL[1]
    for coefficient in _TAIL[2:]:
        polynomial = polynomial * u + coefficient
    return relu(x) - z * exp(-0.5 * size * size) * polynomial


def _softplus(x: Expr) -> Expr:
    # Both terms take the same side at 0, which makes the derived slope there 1/2.
    return relu(x) + log1p(exp(where(x <= 0, x, -x)))


# name: (formula, the default of each parameter that it takes)
_Formulas: TypeAlias = dict[str, tuple[Callable[..., Expr], tuple[float, ...]]]
ONNX_FORMULAS: _Formulas = {
    "relu": (relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leaky_relu": (lambda x, alpha: where(x > 0, x, alpha * x), (0.01,)),
    "thresholded_relu": (lambda x, alpha: where(x <= alpha, 0, x), (1.0,)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * tanh(beta * x), (1.0, 1.0)),
    "hard_sigmoid": (lambda x, alpha, beta: clamp(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (_elu, (1.0,)),
    # The clamp changes no finite result, and turns inf / inf into 1.
    "softsign": (lambda x: (z := clamp(x, -1e18, 1e18)) / (1 + abs(z)), ()),
    "softplus": (_softplus, ()),
}
FORMULAS: _Formulas = {
    **ONNX_FORMULAS,
    "selu": (
        lambda x, alpha, beta: beta * _elu(x, alpha),
        (1.6732632423543772, 1.0507009873554805),
    ),
    "hard_tanh": (clamp, (-1.0, 1.0)),
    "hard_swish": (lambda x: maximum(x, -3) * clamp(x / 6 + 0.5, 0, 1), ()),
    "silu": (lambda x: (z := maximum(x, -_FAR)) * sigmoid(z), ()),
    "mish": (lambda x: (z := maximum(x, -_FAR)) * tanh(_softplus(z)), ()),
    "gelu": (_gelu, ()),
}
_SPELLINGS = {name.replace("_", ""): name for name in FORMULAS} | {"logistic": "sigmoid"}


@dataclass(frozen=True)
class Activation:
    """An activation by name, such as "leaky_relu" or ONNX's "LeakyRelu", with its parameters.

    These take parameters, whose defaults are on the right:

        leaky_relu          x if x > 0, else alpha x                0.01
        thresholded_relu    x if x > alpha, else 0                  1
        elu                 x if x > 0, else alpha (exp(x) - 1)     1
        selu                beta times elu                          1.6733, 1.0507
        affine              alpha x + beta                          1, 0
        scaled_tanh         alpha tanh(beta x)                      1, 1
        hard_sigmoid        alpha x + beta, limited to [0, 1]       0.2, 0.5
        hard_tanh           x limited to [alpha, beta]              -1, 1

    Args:
        name: one of those, or tanh, sigmoid, relu, softsign, softplus, hard_swish, silu, mish or
            gelu, which is x (1 + erf(x / sqrt(2))) / 2.
        alpha, beta: None stands for the default. Another value compiles nothing.
    """

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        spelling = str(self.name).replace("_", "").lower()
        name = options.choice("activation", _SPELLINGS.get(spelling, self.name), FORMULAS)
        options.settle(self, name=name)
        defaults = dict(zip(("alpha", "beta"), FORMULAS[name][1], strict=False))
        for parameter, value in (("alpha", self.alpha), ("beta", self.beta)):
            if value is not None and parameter not in defaults:
                raise ValueError(f"{parameter}: {name} takes none, found {value!r}")
            value = defaults.get(parameter) if value is None else options.real(parameter, value)
            options.settle(self, **{parameter: value})

    @property
    def parameters(self) -> tuple[float, ...]:
        """Those of alpha and beta that it takes, with the defaults filled in."""
        return tuple(value for value in (self.alpha, self.beta) if value is not None)

    def __call__(self, step: Step, x: Expr) -> Expr:
        """Applies it to each unit of x, in a cell's equations."""
        return FORMULAS[self.name][0](x, *map(step.scalar, self.parameters))

    def __repr__(self) -> str:
        arguments = ", ".join(map(repr, (self.name, *self.parameters)))
        return f"Activation({arguments})" if self.parameters else arguments


Activations: TypeAlias = str | Activation | Sequence[str | Activation]

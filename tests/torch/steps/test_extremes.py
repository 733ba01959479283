"""Each rule gives PyTorch's values and gradients at the ends of its domain."""

import contextlib
import math
import operator

import pytest
import torch
from torch.nn import functional as F

from rnnprims.torch import scan
from rnnprims.torch.steps import rules
from tests.support import scans

UNARY = (
    "sqrt rsqrt reciprocal tanh sigmoid exp exp2 expm1 log log2 log10 log1p logit erf erfc sin cos "
    "tan atan asin acos atanh asinh sinh cosh neg abs sign sgn round floor ceil trunc frac relu "
    "nan_to_num isnan isinf logical_not"
)
ACTIVATIONS = (
    "leaky_relu elu celu selu gelu silu mish softplus logsigmoid hardtanh hardsigmoid hardswish "
    "hardshrink softshrink"
)
REDUCTIONS = "sum cumsum amax amin argmax argmin softmax log_softmax logsumexp"
BINARY = (
    "add sub rsub mul div pow atan2 hypot logaddexp maximum minimum clamp_min clamp_max fmod "
    "remainder floor_divide heaviside lt le gt ge eq ne logical_and logical_or logical_xor"
)
POWERS = 2, 3, -1, -3, 0.5, 1.5, -2.5, 0, 1, 11
ELEMENTWISE = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: lambda a, b, name=name: getattr(F, name)(a) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"pow {p}": lambda a, b, p=p: a**p for p in POWERS},
    "pow -0.5": lambda a, b: (a + 0) ** -0.5,  # at -0, PyTorch's slope is not that of its value
    "pow of 2": lambda a, b: 2**a,
    "gelu tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "softplus 3": lambda a, b: F.softplus(a, 3, 200),
    "logit eps": lambda a, b: a.logit(2**-10),
    "threshold": lambda a, b: F.threshold(a, 1, -2),
    "clamp": lambda a, b: a.clamp(b, torch.ones_like(b)),
    "div trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
    "lerp near": lambda a, b: a.lerp(b, 0),
    "lerp far": lambda a, b: a.lerp(b, 1),
    "addcmul": lambda a, b: torch.zeros_like(a).addcmul(a, b, value=1e-20),
    "addcdiv": lambda a, b: torch.zeros_like(a).addcdiv(a, b.detach(), value=1e-20),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -math.inf),
    "to_bool": lambda a, b: a.bool(),
    "same": lambda a, b: a.float(),
    "half": lambda a, b: a.half().to(a.dtype),
    "bfloat16": lambda a, b: a.bfloat16().to(a.dtype),
    "half sum": lambda a, b: (a.half() + b.half()).to(a.dtype),
    "half copy": lambda a, b: torch.zeros_like(a).half().copy_(a).to(a.dtype),
}
ALONG_UNITS = {
    **{name: lambda v, name=name: getattr(torch, name)(v, -1) for name in REDUCTIONS.split()},
    "max": lambda v: v.max(-1).values,
    "min": lambda v: v.min(-1).values,
    "safe_softmax": lambda v: torch._safe_softmax(v, -1),
    "half total": lambda v: v.sum(-1, dtype=torch.half).to(v.dtype),
    "var": lambda v: v.detach().tanh().var(-1, correction=3),
    "norm": lambda v: v.norm(math.inf, -1),
}
# PyTorch's own formulas for these cancel, so its error is relative to 1 and not to the result.
CANCELLING = (
    "gelu",
    "tanh",
    "sigmoid",
    "expm1",
    "logit",
    "silu",
    "mish",
    "logaddexp",
    "elu",
    "celu",
    "selu",
)
# Which of two equal zeros a maximum gives differs among PyTorch's own kernels.
EITHER_ZERO = "relu", "maximum", "minimum", "clamp", "hardtanh", "addcmul", "gelu"


def extremes(dtype):
    most = torch.finfo(dtype).max
    sizes = 0, most**-0.8, 1e-7, 0.1, 0.5, 1 - 2**-20, 1, 1.6, 2.5, 3, 9, 26, math.log(most) + 0.5
    sizes += 1e5, 2**24 + 2, most**0.55, most**0.8, most / 5, math.inf
    return torch.tensor([*sizes, *map(operator.neg, map(float, sizes)), math.nan], dtype=dtype)


def operands(name, dtype):
    a, b = torch.meshgrid(extremes(dtype), extremes(dtype), indexing="ij")
    if name in rules.PERIODIC:  # beyond this they raise
        period = b.abs() if name in ("fmod", "remainder") else 1
        a = torch.where((a.abs() > 1e6 * period) & a.isfinite() & (period != 0), 0, a)
    return a.clone().requires_grad_(), b.clone().requires_grad_()


def with_gradients(result, inputs):
    if not result.requires_grad:
        return [result, *map(torch.zeros_like, inputs)]
    options = {"retain_graph": True, "materialize_grads": True}
    return [result, *torch.autograd.grad(result.sum(), inputs, **options)]


def of_torch(function, inputs):
    try:
        return with_gradients(function(*inputs), inputs)
    except RuntimeError:  # it has no derivative
        return [function(*inputs)]


def fused(functions, inputs):
    """Each function's result is a state, so the recurrence computes it. It runs for one step."""

    def step(carry, x):
        return (carry[0], [f(*each) for f, each in zip(functions, carry[0], strict=True)]), None

    blank = [torch.zeros_like(f(*each)) for f, each in zip(functions, inputs, strict=True)]
    batch = len(blank[0])
    return scan(step, (inputs, blank), torch.empty(1, batch, 0), lengths=[1] * batch)[0][1]


def differences(name, function, inputs, result, slack):
    """Where a float32 differs from PyTorch's, it may be because it is closer to its float64."""
    dtype = inputs[0].dtype
    tolerance, tiny = (
        scans.TOLERANCES[dtype],
        1024 * torch.finfo(dtype).tiny,
    )  # kernels flush denormals
    # With strides, PyTorch takes the C library's functions in place of its own vector ones.
    wide = [torch.stack([t.detach().double()] * 2, -1)[..., 0].requires_grad_() for t in inputs]
    expected, found = of_torch(function, inputs), with_gradients(result, inputs)
    triples = zip(found, expected, of_torch(function, wide), strict=False)
    for index, (ours, theirs, better) in enumerate(triples):
        ours, theirs, better = (t.detach().to(dtype) for t in (ours, theirs, better))
        is_right = torch.isclose(ours, theirs, tolerance, slack or tiny, equal_nan=True)
        is_right |= torch.isclose(ours, better, tolerance, tiny, equal_nan=True)
        if index:  # PyTorch's 0 times an infinity is no gradient to keep, and nor is a NaN's
            is_lost = expected[0].isnan().view(*ours.shape[:2], *[-1] * (ours.dim() - 2))
            is_right |= theirs.isnan() | is_lost
        elif name in ELEMENTWISE and not name.startswith(EITHER_ZERO):
            is_right &= (ours != 0) | (theirs != 0) | (ours.signbit() == theirs.signbit())
        for place in map(tuple, (~is_right).nonzero().tolist()[:4]):
            at = [each[place[:2]].tolist() for each in inputs]
            yield f"{name} #{index} at {at}: {ours[place]} for {theirs[place]}"


def check_elementwise(names, dtype):
    functions, inputs = [ELEMENTWISE[n] for n in names], [operands(n, dtype) for n in names]
    wrong = [
        line
        for each in zip(names, functions, inputs, fused(functions, inputs), strict=True)
        for line in differences(*each, each[0].startswith(CANCELLING) * 8 * torch.finfo(dtype).eps)
    ]
    assert not wrong, "\n".join(wrong)


ENGINES = {"program": scans.without_kernels, "kernels": contextlib.nullcontext}


@pytest.mark.parametrize("group", range(12))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementwise_rules(dtype, group):
    """A quarter of the rules are compiled, in float32."""
    engine = "kernels" if dtype is torch.float32 and group % 4 == 1 else "program"
    with scans.default_dtype(dtype), ENGINES[engine]():
        check_elementwise([*ELEMENTWISE][group::12], dtype)


@pytest.mark.parametrize(
    ("engine", "dtype", "name"),
    [("program", torch.float64, name) for name in ALONG_UNITS]
    + [("kernels", torch.float32, "logsumexp")],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:var")
def test_a_group_of_units_keeps_its_infinities_and_nans_to_itself(engine, dtype, name):
    most = torch.finfo(dtype).max
    few = torch.tensor([-math.inf, -most, -2, 1, most, math.inf, math.nan], dtype=dtype)
    groups = torch.cartesian_prod(few, few / 2).view(7, 7, 2).requires_grad_()
    with scans.default_dtype(dtype), ENGINES[engine]():
        (result,) = fused([ALONG_UNITS[name]], [(groups,)])
        wrong = [*differences(name, ALONG_UNITS[name], (groups,), result, 1e-6)]
    assert not wrong, "\n".join(wrong)


def test_the_table_has_every_rule():
    """But for other names of the same, and those that only pass a value on."""
    missing = rules.elementwise(torch.float32).keys() - {name.split()[0] for name in ELEMENTWISE}
    aliases = {name for name in missing if name.startswith(("bitwise", "_"))}
    assert missing - aliases == {"detach", "rewritten"}


@pytest.mark.usefixtures("without_kernels")
def test_rules_with_slopes_of_their_own_have_second_derivatives():
    def step(h, x):
        a, b = h.tanh(), x.exp()
        sizes = a.atan2(b) + a.hypot(b) + b**a + a.sinh() * a.cosh() + a.asinh() + (4 * a).erfc()
        angles = a.asin() * a.acos() + a.atan() + a % b + a.sin() + a.expm1() + a.log1p()
        return 0.1 * (sizes + angles + a.logaddexp(x) + (a + x).amax(1, True)), None

    def penalty(run):
        (slope,) = torch.autograd.grad(run(step, init, xs)[0].sum(), init, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [init, xs])

    init, xs = (scans.leaf(*shape) * torch.tensor([0, 1, 1, 1]) for shape in ([3, 4], [2, 3, 4]))
    scans.assert_close(penalty(scan), penalty(scans.loop), 1e-9)


@pytest.mark.parametrize(
    ("engine", "dtype"), [("kernels", torch.float32), ("program", torch.float64)], ids=str
)
def test_a_table_keeps_infinite_entries_and_gradients_in_their_places(engine, dtype):
    odd = torch.tensor([1, math.inf, -math.inf, math.nan, -2], dtype=dtype)
    table = torch.stack([odd, odd.flip(0), odd.roll(1)]).requires_grad_()
    picks, slopes = torch.tensor([0, 2, 2]), torch.stack([odd.roll(2), odd, odd.flip(0)])
    with scans.default_dtype(dtype), ENGINES[engine]():
        pair = fused([lambda i: table[i]], [(picks,)])[0], table[picks]
        found, expected = ((y, torch.autograd.grad(y, table, slopes)) for y in pair)
    torch.testing.assert_close(found, expected, equal_nan=True)

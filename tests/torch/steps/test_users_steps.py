"""Other libraries' cells, and seeded random steps, agree with the Python loop on the kernels."""

import random

import pytest
import snntorch
import torch
from torch import nn
from torch.nn import functional as F

from perf import users_steps
from rnnprims.torch import scan
from tests.support.scans import check, default_dtype, leaf, loop, tensors

T, N, H = 7, 3, 13
EACH_DTYPE = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])


def check_loop(made):
    for tensor in tensors((made.init, made.xs)):
        tensor.requires_grad_()
    check(made.step, made.init, made.xs, made.module)


@EACH_DTYPE
@pytest.mark.parametrize("name", users_steps.LOOPS)
def test_the_benchmarks_steps(name, dtype):
    with default_dtype(dtype):
        check_loop(users_steps.LOOPS[name](T, N, H))


@EACH_DTYPE
@pytest.mark.parametrize("mode", ["pure", "no_gate"])
def test_the_other_modes_of_a_liquid_cell(mode, dtype):
    with default_dtype(dtype):
        check_loop(users_steps.liquid(T, N, H, mode))


@EACH_DTYPE
def test_synaptic_neurons_that_learn_their_constants(dtype):
    with default_dtype(dtype):
        net = nn.ModuleList(
            [
                nn.Linear(5, H),
                snntorch.Synaptic(0.7, torch.rand(H), learn_alpha=True, learn_beta=True),
            ]
        )

        def step(state, x):
            spikes, *state = net[1](net[0](x), *state)
            return tuple(state), spikes

        check(step, (leaf(N, H), leaf(N, H)), leaf(T, N, 5), net)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    "options",
    [
        {"reset_mechanism": "zero", "spike_grad": snntorch.surrogate.fast_sigmoid()},
        {"reset_mechanism": "none", "spike_grad": snntorch.surrogate.sigmoid(5)},
        {"reset_delay": False, "learn_threshold": True, "learn_beta": True},
        {"spike_grad": snntorch.surrogate.straight_through_estimator()},
        {"spike_grad": snntorch.surrogate.heaviside()},
        {"surrogate_disable": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_options_of_a_leaky_neuron_and_what_it_keeps(options):
    with default_dtype(torch.float32):
        neuron, init, xs = snntorch.Leaky(0.8, **options), leaf(N, H), leaf(T, N, H)

        def step(potential, x):
            return neuron(x, potential)[::-1]

        check(step, init, xs, neuron)
        kept = []
        for run in loop, scan:
            neuron.reset_mem()
            run(step, init, xs)
            kept.append((neuron.mem, neuron.reset))
        torch.testing.assert_close(*kept)


def random_step(seed):
    """States and inputs of odd widths, and a chain of layers that each take earlier values."""
    rng, net, layers = random.Random(seed), nn.ModuleList(), []
    states, inputs = (
        [rng.choice([1, 3, 7, 18, 35]) for _ in range(rng.randint(1, 2))] for _ in "sx"
    )
    widths = states + inputs

    def dense(source, width):
        net.append(layer := nn.Linear(widths[source], width, bias=rng.random() < 0.7))
        return lambda values: layer(values[source])

    def new_layer():
        a, b = len(widths) - 1, rng.randrange(len(widths))
        match rng.choice(["dense", "gate", "cat", "slice", "norm", "total", "where", "unary"]):
            case "dense":
                return dense(b, width := rng.choice([2, 9, 21])), width
            case "gate":
                gate = dense(b, widths[a])
                return lambda v: v[a] * gate(v).sigmoid(), widths[a]
            case "cat":
                return lambda v: torch.cat([v[a], v[b]], 1), widths[a] + widths[b]
            case "slice" if widths[a] > 1:
                start = rng.randrange(widths[a] - 1)
                return lambda v: v[a][:, start:-1], widths[a] - 1 - start
            case "norm" if widths[a] > 2:
                net.append(norm := nn.LayerNorm(widths[a]))
                return lambda v: norm(v[a]), widths[a]
            case "total":
                return lambda v: v[a] - 0.3 * v[b].tanh().sum(1, keepdim=True), widths[a]
            case "where":
                other = dense(b, widths[a])
                return lambda v: torch.where(
                    v[a] > 0.1, v[a].detach() * v[a].cos(), other(v)
                ), widths[a]
        function = rng.choice([torch.tanh, F.silu, F.softplus, F.elu, F.gelu, torch.sin])
        return lambda v: function(v[a]), widths[a]

    for _ in range(rng.randint(3, 7)):
        layer, width = new_layer()
        layers.append(layer)
        widths.append(width)
    heads = [dense(len(widths) - 1 - index, width) for index, width in enumerate(states)]
    shown = rng.randrange(len(widths))

    def step(carry, x):
        values = [*carry, *x]
        for layer in layers:
            values.append(layer(values))
        new = [0.5 * old + head(values).tanh() for old, head in zip(carry, heads, strict=True)]
        return new, (values[-1], values[shown])

    batch = rng.choice([1, 3, 7])
    lengths = [rng.randint(0, T) for _ in range(batch)] if rng.random() < 0.5 else None
    options = {"reverse": rng.random() < 0.5, "lengths": lengths}
    return (
        step,
        [leaf(batch, w) for w in states],
        [leaf(T, batch, w) for w in inputs],
        net,
    ), options


@pytest.mark.parametrize("seed", range(4))
def test_random_steps(seed):
    with default_dtype([torch.float32, torch.float64][seed % 2]):
        problem, options = random_step(seed)
        check(*problem, **options)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("seed", range(4, 22))
def test_the_programs_of_more_random_steps(seed):
    problem, options = random_step(seed)
    check(*problem, **options)

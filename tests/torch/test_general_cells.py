"""A `Recurrent` of a cell with widths and dense layers, by each route that a call can take."""

import copy
import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprims as rp
import rnnprims.torch as rt
from rnnprims.conf.desc import interface_of, programs_of
from rnnprims.torch import Recurrent, context
from tests.support import general_cells
from tests.support.general_cells import (
    NAMED,
    DelayLine,
    Forecaster,
    RandomGraph,
    Spiking,
    WorldModel,
    joined,
    listed,
)

LENGTHS = torch.tensor([2, 4, 1])


def module_of(cell, dtype=torch.float64, **options):
    torch.manual_seed(0)
    return Recurrent(cell, cell.input_size, cell.hidden_size, dtype=dtype, **options)


def arguments_of(module, steps=4):
    """x, the states and the side inputs."""
    desc, dtype = module._desc, next(module.parameters()).dtype

    def leaf(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    named = zip(programs_of(desc)[0].side_inputs, interface_of(desc).side_input_sizes, strict=True)
    sides = {name: leaf(steps, 3, *[width][:width]) for name, width in named}
    return leaf(steps, 3, desc.input_size), [leaf(1, 3, n) for n in desc.state_sizes], sides


def flat(result):
    return [*listed(result[0]), *listed(result[1])]


def looped(module, x, states, sides, lengths=None):
    weights = {}
    for (name, shape), parameter in zip(
        module._desc.weight_shapes(0).items(), module.parameters(), strict=True
    ):
        weights[name] = parameter.T[:, None] if len(shape) == 3 else parameter
    is_on = torch.arange(len(x))[:, None] < (
        torch.full([3], len(x)) if lengths is None else lengths
    )
    reverse = module._desc.direction == "r2l"
    outputs, finals = general_cells.loop(
        module._desc.cell, weights, x, states, sides, is_on, reverse
    )
    return outputs + finals


def gradients(outputs, leaves, **options):
    loss = sum(value.sin().sum() for value in outputs) + 0 * leaves[0].sum()
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True, **options))


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("seed", range(len(NAMED) + 24))
def test_plain_operations_agree_with_the_loop(seed, monkeypatch):
    monkeypatch.setattr(context, "route", lambda tensors: context.STANDARD)
    cell = NAMED[seed]() if seed < len(NAMED) else RandomGraph(seed)
    module = module_of(cell, direction=("l2r", "r2l")[seed % 2])
    (x, states, sides), lengths = arguments_of(module), LENGTHS if seed % 3 else None
    leaves = [x, *states, *sides.values(), *module.parameters()]
    ours = flat(module(x, joined(states), lengths, **sides))
    theirs = looped(module, x, states, sides, lengths)
    assert_close(ours + gradients(ours, leaves), theirs + gradients(theirs, leaves))


class Narrow(rp.cells.Cell):
    """It is defined only where x and h are both near 7."""

    gates = ("new",)

    def equations(self, step):
        ((new,), (gain,)) = step.sums(step.h), step.vectors("gain", 1)
        room = 1 - (step.x - 7) ** 2 - (step.h - 7) ** 2
        return 7 + 0.1 * rp.cells.tanh(new * gain * rp.cells.log(room) / (step.x - 0.5))


@pytest.mark.parametrize("route", [context.EAGER, context.STANDARD])
def test_no_number_in_the_place_of_padding_reaches_a_gradient(route, monkeypatch):
    monkeypatch.setattr(context, "route", lambda tensors: route)
    module, lengths = Recurrent(Narrow(), 3, 3, dtype=torch.float64), [2, 3, 1]
    x, h = (7 + 0.3 * torch.rand(n, 3, 3, dtype=torch.float64) for n in (4, 1))
    x[torch.arange(4)[:, None] >= torch.tensor(lengths)] = torch.nan
    leaves = [h.requires_grad_(), *module.parameters()]
    rows = [flat(module(x[:n, [row]], h[:, [row]])) for row, n in enumerate(lengths)]
    expected = gradients([each for row in rows for each in row], leaves)
    assert_close(gradients(flat(module(x, h, torch.tensor(lengths))), leaves), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("cell", [WorldModel(), Spiking()], ids=repr)
def test_second_derivatives_and_transforms_agree_with_the_loop(cell):
    module = module_of(cell)
    x, states, sides = arguments_of(module)
    leaves = [x, *states, *module.parameters()]

    def run(x):
        return flat(module(x, joined(states), **sides))

    def second(outputs):
        return gradients(gradients(outputs, leaves, create_graph=True), leaves)

    assert_close(second(run(x)), second(looped(module, x, states, sides)))
    (expected,) = gradients(looped(module, x, states, sides), [x])
    for transform in torch.func.grad, torch.func.jacfwd:
        slope = transform(lambda x: sum(value.sin().sum() for value in run(x)))
        assert_close(torch.vmap(slope)(torch.stack([x, -x]))[0], expected)


class Model(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.names = module, programs_of(module._desc)[0].side_inputs

    def forward(self, x, *sides):
        return tuple(flat(self.module(x, **dict(zip(self.names, sides, strict=True)))))


def traced(model, arguments):
    torch.jit.save(torch.jit.trace(model, arguments), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, arguments):
    return torch.export.export(model, arguments).module()


def compiled(model, arguments):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("cell", "record"),
    [(WorldModel(), traced), (Spiking(), traced), (Spiking(), exported), (WorldModel(), compiled)],
)
def test_a_recorded_graph_has_the_results_and_the_gradients(cell, record):
    model = Model(module_of(cell))
    x, _, sides = arguments_of(model.module, 2)
    found = record(model, (x, *sides.values()))(x, *sides.values())
    expected = model(x, *sides.values())
    assert_close([*found, *gradients(found, [x])], [*expected, *gradients(expected, [x])])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_onnx_runtime_runs_an_export(tmp_path):
    model = Model(module_of(WorldModel(), torch.float32)).eval()
    x, _, sides = arguments_of(model.module)
    given = {"x": x, **sides}
    torch.onnx.export(model, (*given.values(),), tmp_path / "m", input_names=[*given], dynamo=False)
    session = onnxruntime.InferenceSession(tmp_path / "m")
    found = session.run(None, {name: value.detach().numpy() for name, value in given.items()})
    assert_close([*map(torch.from_numpy, found)], [*model(*given.values())], 1e-5)


def test_an_export_may_leave_the_number_of_steps_open():
    module, x = module_of(DelayLine()), torch.randn(4, 3, 5, dtype=torch.float64)
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close(program.module()(x[1:]), module(x[1:]))


@pytest.mark.parametrize("route", [context.EAGER, context.STANDARD])
def test_every_form_of_input_gives_the_same(route, monkeypatch):
    monkeypatch.setattr(context, "route", lambda tensors: route)
    module = module_of(WorldModel())
    x, states, sides = arguments_of(module)
    expected = looped(module, x, states, sides, LENGTHS)
    y, *rest = flat(module(pack_padded_sequence(x, LENGTHS, enforce_sorted=False), states, **sides))
    found, leaves = [pad_packed_sequence(y)[0], *rest], [x, *states, *sides.values()]
    assert_close(found + gradients(found, leaves), expected + gradients(expected, leaves))
    found = module(x[:, 1], [s[:, 1] for s in states], **{k: v[:, 1] for k, v in sides.items()})
    assert_close(flat(found), [value[:, 1] for value in expected])
    module.batch_first = True
    y, *rest = flat(module(x.transpose(0, 1), states, LENGTHS, **sides))
    assert_close([y.transpose(0, 1), *rest], expected)
    nothing = module(x[:0].transpose(0, 1), states, **{k: v[:0] for k, v in sides.items()})
    assert [y.shape for y in nothing[0]] == [(3, 0, 25), (0, 3, 6), (0, 3, 1)]
    with pytest.raises(ValueError, match=r"action: expected shape \(4, 3, 3\)"):
        module(x.transpose(0, 1), **sides | {"action": sides["action"][..., :1]})


@pytest.mark.parametrize("form", ["batch", "batch first", "single", "packed"])
def test_the_compiler_foresees_the_shapes_of_every_form(form):
    module = module_of(WorldModel())
    x, states, sides = arguments_of(module)
    module.batch_first = form == "batch first"
    if form == "single":
        states, sides = [s[:, 1] for s in states], {k: v[:, 1] for k, v in sides.items()}
    packed = pack_padded_sequence(x, LENGTHS, enforce_sorted=False)
    x = {"batch": x, "batch first": x.transpose(0, 1), "single": x[:, 1], "packed": packed}[form]

    def shapes():
        y, *rest = flat(module(x, states, **sides))
        return [tensor.shape for tensor in (y.data, *rest)]

    assert compiled(shapes, ())() == shapes()


class Noisy(general_cells.Written):
    states = {"h": 6, "c": 3}  # noqa: RUF012
    input_size = 12

    def body(self, step, f):
        h, c = step.states
        kept = step.dropout(f.cat(step.x, h), 0.3)
        h = f.tanh(step.dense(f.cat(kept, step.dropout(c, 0.5, per_step=False)), 6, "mix"))
        return h, c * 0.5 + f.split(h, 2)[step.reverse]


def test_dropout_layers_and_directions_are_those_of_the_kernels(monkeypatch):
    module = module_of(Noisy(), num_layers=2, direction="bi_concat", dropout=0.2)
    x, _, _ = arguments_of(module)

    def run():
        torch.manual_seed(1)
        outputs = flat(module(x, None, LENGTHS))
        return outputs + gradients(outputs, [x, *module.parameters()])

    expected = run()
    monkeypatch.setattr(context, "route", lambda tensors: context.STANDARD)
    assert_close(run(), expected)
    module.eval()
    assert not torch.allclose(run()[0], expected[0])


class Sum(rp.cells.Cell):
    def equations(self, step):
        return step.h + step.x


def test_a_cell_may_have_no_weights():
    module, x = Recurrent(Sum(), 5, 5), torch.randn(4, 3, 5, requires_grad=True)
    found, expected = module(x)[0], x.cumsum(0)
    assert_close([found, *gradients([found], [x])], [expected, *gradients([expected], [x])], 1e-5)
    assert_close(torch.from_numpy(rp.from_torch(module)(x.detach().numpy())[0]), found)
    assert_close(rt.swap_modules(module, frozen=True, dtype="int8")(x)[0], found)
    with pytest.raises(TypeError, match="input: expected a tensor"):
        module([1.0])


def test_dense_layers_start_as_linear_ones_do():
    module = module_of(WorldModel())
    weights = (
        rp.from_torch(module).weights[0],
        rp.Network(WorldModel(), 5, 7).weights[0],
    )
    for each in weights:
        for name, fan_in in ("encoder", 14), ("gru", 30), ("head", 19), ("gain", 7):
            assert 0.8 < abs(each[name]).max() * fan_in**0.5 <= 1 + 1e-6
        assert abs(each["head_bias"]).max() <= 19**-0.5


def test_copies_files_and_frozen_modules_give_the_same():
    module = module_of(Forecaster(), torch.float32).eval()
    x, _, sides = arguments_of(module)
    expected = flat(module(x, **sides))
    torch.save(module, file := io.BytesIO())
    fresh = Recurrent(Forecaster(), 5, 7)
    fresh.load_state_dict(module.state_dict())
    frozen = rt.swap_modules(nn.Sequential(copy.deepcopy(module)), frozen=True)[0]
    for other in fresh, frozen, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_close(flat(other(x, **sides)), expected, 1e-6)
    y, _ = rp.from_torch(module)(x.detach().numpy(), pace=sides["pace"].detach().numpy())
    assert_close(torch.from_numpy(y), expected[0], 1e-6)
    for sample in None, (x, sides["pace"]):
        model = Model(copy.deepcopy(module))
        rt.swap_modules(model, frozen=True, dtype="int8", sample=sample)
        assert_close(list(model(x, sides["pace"])), expected, 0.03)


def test_graphs_and_forward_mode_refuse_a_custom_gradient_that_they_would_get_wrong():
    class Clipped(rp.cells.Cell):
        gates = ("only",)

        def equations(self, step):
            h = rp.cells.tanh(*step.sums(step.h))
            return rp.cells.custom_gradient(h, (h, lambda g: rp.cells.clamp(g, -0.1, 0.1)))

    module, x = Recurrent(Clipped(), 3, 4), torch.randn(2, 1, 3)
    with pytest.raises(TypeError, match="multiple of g"):
        torch.export.export(module, (x,))
    with pytest.raises(TypeError, match="multiple of g"):
        torch.func.jvp(module, (x,), (torch.ones_like(x),))
    with torch.no_grad():
        torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))

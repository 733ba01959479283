import numpy as np
import pytest

import rnnprims as rp
from rnnprims.conf.rnn import PROP_KINDS
from rnnprims.runtime import cache
from tests.support.isolation import isolated

DESC = rp.RnnDesc(rp.cells.Lstm(peephole=True), 3, 5, 2, steps=4, batch=2)
WEIGHTS = rp.Network(DESC.cell, 3, 5, 2, seed=0).weights


@isolated
def test_describing_a_problem_compiles_and_allocates_nothing():
    cache.fetch = None  # through which every kernel comes, compiled or stored
    desc = rp.RnnDesc(rp.cells.Gru(), 4096, 4096, 8, steps=10**6, batch=10**4)
    for kind in PROP_KINDS:
        assert "scratchpad" in str(rp.PrimitiveDesc(desc, kind))
    assert rp.PrimitiveDesc(desc, "forward_training").workspace_size > 2**50
    with pytest.raises(TypeError, match="not callable"):
        rp.Primitive(rp.PrimitiveDesc(DESC))


@pytest.mark.parametrize("kind", PROP_KINDS)
def test_printing_shows_the_kernel_and_the_memory_map(kind):
    pd = rp.PrimitiveDesc(DESC, kind)
    lines = [line.split() for line in str(pd).splitlines()]
    assert lines[0][:3] == ["cpu", kind, "Lstm(peephole=True)"]
    assert lines[1][:2] == ["kernel", f"{pd.conf.target.name},"]
    assert ["workspace", f"{pd.workspace_size:,}", "bytes"] in lines
    assert ["scratchpad", f"{pd.scratchpad_size:,}", "bytes"] in lines
    for name, region in pd.conf.regions.items():
        row = [f"{region.offset:,}", f"{region.size:,}", name]
        assert (row in [line[:3] for line in lines]) == (region.size > 0)


def test_backward_belongs_to_a_training_forward():
    forward = rp.PrimitiveDesc(DESC, "forward_training")
    backward = forward.backward()
    assert (backward.prop_kind, backward.desc, backward.engine) == ("backward", DESC, "cpu")
    assert backward.workspace_size == forward.workspace_size > 0
    assert rp.PrimitiveDesc(DESC).workspace_size == 0
    for other in (rp.PrimitiveDesc(DESC), backward):
        with pytest.raises(ValueError, match=r"^prop_kind: expected forward_training"):
            other.backward()


def test_wrong_arguments_are_refused_by_name():
    narrow = rp.RnnDesc(rp.cells.Gru(), 3, 5, weights_dtype="int8")
    layout = rp.PrimitiveDesc(DESC).weights_layout
    for error, name, function, arguments in (
        (TypeError, "desc", rp.PrimitiveDesc, [DESC.cell]),
        (ValueError, "prop_kind", rp.PrimitiveDesc, [DESC, "forward"]),
        (ValueError, "prop_kind", rp.PrimitiveDesc, [narrow, "forward_training"]),
        (ValueError, "engine", rp.PrimitiveDesc, [DESC, "backward", "gpu"]),
        (TypeError, "pd", rp.Primitive, [DESC]),
        (TypeError, "layout", rp.reorder, [WEIGHTS, DESC]),
        (ValueError, "packed", rp.PackedWeights, [layout, bytes(layout.size)]),
        (ValueError, "packed", rp.PackedWeights, [layout, memoryview(bytes(layout.size))]),
        (ValueError, "packed", rp.PackedWeights, [layout, np.broadcast_to(True, layout.size)]),
    ):
        with pytest.raises(error, match=f"^{name}: expected"):
            function(*arguments)


@pytest.mark.parametrize(
    ("error", "message", "weights"),
    [
        (TypeError, "weights: expected a list", WEIGHTS[0]),
        (ValueError, "weights: expected 2 dict", WEIGHTS[:1]),
        (ValueError, r"weights\[0\]\['layer'\]: expected shape \(3, 4, 5\)", WEIGHTS[::-1]),
        (ValueError, r"weights\[1\]: expected the keys", [WEIGHTS[0], WEIGHTS[1] | {"extra": 1}]),
        (TypeError, r"weights\[1\]\['bias'\]: .* array", [WEIGHTS[0], WEIGHTS[1] | {"bias": 0}]),
        (
            TypeError,
            r"weights\[0\]\['bias'\]: expected dtype float32, found float64",
            [WEIGHTS[0] | {"bias": np.zeros((4, 5))}, WEIGHTS[1]],
        ),
    ],
)
def test_reorder_names_the_wrong_weight(error, message, weights):
    with pytest.raises(error, match=message):
        rp.reorder(weights, rp.PrimitiveDesc(DESC).weights_layout)

import dataclasses
import functools
import math
import pickle
from collections import deque

import numpy as np
import pytest

import rnnprims as rp
from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.conf import init as conf_module
from rnnprims.conf.desc import with_capacity
from rnnprims.conf.extents import PAGE
from rnnprims.conf.init import init_conf
from rnnprims.conf.regions import placed
from rnnprims.conf.rnn import PROP_KINDS
from rnnprims.conf.target import INSTRUCTION_SETS, LINE
from rnnprims.cpu import engine
from rnnprims.runtime import memory
from tests.support.guards import POISON
from tests.support.problems import assert_same_bits, gradients, random_problem
from tests.support.schedules import forced_split, renewed

TARGET = INSTRUCTION_SETS["avx2"]
WIDTHS = [1, 16, 17, 64, 128, 241, 256, 257, 512, 1024, 1760]


def conf_of(cell, *sizes, kind="forward_inference", **options):
    return init_conf(rp.RnnDesc(cell, *sizes, **options), TARGET, kind)


@functools.cache
def random_confs():
    descs = [with_capacity(p.net.desc, *p.sizes) for p in map(random_problem, range(40))]
    return [init_conf(desc, TARGET, kind) for desc in descs for kind in PROP_KINDS]


@pytest.mark.parametrize(
    ("itemsize", "expected"),
    [
        (4, [16, 16, 32, 64, 128, 272, 272, 272, 528, 1040, 1760]),
        (1, [64, 64, 64, 64, 128, 320, 320, 320, 576, 1088, 1856]),
    ],
)
def test_leading_dimensions_are_mkl_dnns(itemsize, expected):
    assert [rp.get_good_ld(width, itemsize) for width in WIDTHS] == expected


@pytest.mark.parametrize(
    ("cell", "gates", "states", "biases", "recurrent_parts", "is_lbr"),
    [
        (Rnn(), 1, 1, 1, (1,), False),
        (Lstm(), 4, 2, 4, (4,), False),
        (Gru(linear_before_reset=False), 3, 1, 3, (2, 1), False),
        (Gru(), 3, 1, 4, (3,), True),
    ],
)
def test_gates_and_parts_are_mkl_dnns(cell, gates, states, biases, recurrent_parts, is_lbr):
    conf = conf_of(cell, 7, 5, 3, direction="bi_concat", steps=11, batch=2)
    assert (conf.n_gates, conf.n_states, conf.n_bias, conf.is_lbr) == (
        gates,
        states,
        biases,
        is_lbr,
    )
    assert (conf.parts_weights_layer, conf.parts_bias) == ((gates,), (biases,))
    assert conf.parts_weights_iter == recurrent_parts
    assert conf.n_parts_weights_iter == len(recurrent_parts)
    assert (conf.n_layer, conf.n_dir, conf.n_iter, conf.mb) == (3, 2, 11, 2)
    assert (conf.slc, conf.sic, conf.dic, conf.dlc) == (7, 5, 5, 10)
    assert (conf.gates_ld, conf.gates_nld, conf.states_nld) == (5 * gates, 2, 2)
    assert (conf.exec_dir, conf.dt_conf) == ("bi_concat", "all_f32")


def test_a_training_lstm_keeps_mkl_dnns_gate_region():
    conf = conf_of(Lstm(), 256, 256, 2, direction="bi_sum", steps=10, batch=4, kind="backward")
    assert (conf.gates_ws_ld, conf.states_ws_ld) == (1040, 272)
    assert (conf.ws_gates_offset, conf.ws_gates_size) == (0, 4 * 2 * 2 * 10 * 4 * 1040)
    assert conf.ws_states_offset == math.ceil(conf.ws_gates_size / PAGE) * PAGE
    assert conf.weights_iter_pack_size == 2 * 2 * 4 * 256 * 256 * 4
    with pytest.raises(AttributeError, match="ws_nothing_size"):
        _ = conf.ws_nothing_size


def test_regions_are_in_mkl_dnns_order_on_pages_of_their_own():
    for conf in random_confs():
        assert list(conf.regions)[:6] == [
            f"ws_{name}"
            for name in ("gates", "states", "c_states", "diff_states", "grid_comp", "cell_comp")
        ]
        ends = {"workspace": 0, "scratchpad": 0}
        for region in conf.regions.values():
            assert region.offset % PAGE == 0
            assert 0 <= region.offset - ends[region.space] < PAGE
            ends[region.space] = region.offset + region.size
        assert ends == {"workspace": conf.workspace_size, "scratchpad": conf.scratchpad_size}
        assert (conf.workspace_size > 0) == conf.is_training


def test_leading_dimensions_are_good_and_wide_enough():
    for conf in random_confs():
        for ld, width in (
            (conf.gates_ws_ld, conf.gates_ld),
            (conf.diff_gates_ws_ld, conf.gates_ld),
            (conf.states_ws_ld, conf.sic),
            (conf.layer_ws_ld, conf.dlc),
            (conf.input_ws_ld, conf.slc),
        ):
            assert ld >= width
            assert ld * 4 % LINE == 0
            assert ld % 256


def test_forward_and_backward_agree_on_the_workspace_and_the_weights():
    confs = random_confs()
    for forward, backward in zip(confs[1::3], confs[2::3], strict=True):
        kept = [
            [r for r in c.regions.values() if r.space == "workspace"] for c in (forward, backward)
        ]
        assert kept[0] == kept[1]
        assert forward.weights_layout == backward.weights_layout


def test_the_conf_is_a_pure_function_and_the_weights_layout_holds_for_any_size():
    small, again, large = (conf_of(Gru(), 9, 20, steps=n, batch=n) for n in (1, 1, 500))
    assert small == again
    assert pickle.loads(pickle.dumps(small)).regions == small.regions
    assert small.weights_layout == large.weights_layout


@pytest.mark.parametrize("batch", [1, 7, 300])
@pytest.mark.parametrize(
    ("direction", "merge", "layer_outputs"),
    [
        ("l2r", "each_layer", 0),
        ("r2l", "each_layer", 0),
        ("bi_concat", "last_layer", 0),
        ("bi_concat", "each_layer", 2),
    ],
)
def test_inference_scratch_grows_with_time_only_by_layer_outputs(
    direction, merge, layer_outputs, batch
):
    short, long = (
        conf_of(Lstm(), 40, 64, 5, direction=direction, merge=merge, steps=steps, batch=batch)
        for steps in (1024, 1024 * 101)
    )
    growth = long.scratchpad_size - short.scratchpad_size
    assert growth == layer_outputs * 1024 * 100 * batch * long.dlc * 4


@pytest.mark.parametrize("chunk", [1, 2, 3, 12, 14, 300])
def test_results_do_not_depend_on_the_chunks_of_time(chunk, monkeypatch):
    problems = [random_problem(seed) for seed in range(20)]
    expected = [problem.run() for problem in problems]
    monkeypatch.setattr("rnnprims.conf.blocking.chunk_rows", lambda *_: chunk)
    assert_same_bits([renewed(problem).run() for problem in problems], expected)


def test_the_executors_run_from_the_confs_leading_dimensions(monkeypatch):
    """With wider rows and the regions moved, results keep their bits, and the gaps their NaN."""
    problems = [random_problem(seed) for seed in range(24)]
    with forced_split():
        expected = [(problem.run(), gradients(problem)) for problem in problems]
    good_ld, configure, gap = conf_module.get_good_ld, engine.init_conf, 3 * LINE // 4
    scratchpads, checked = [], []

    def moved(*arguments):
        conf = configure(*arguments)
        first = {"first": conf.regions["ws_gates"]}
        return dataclasses.replace(conf, regions=placed(first | conf.regions))

    def poisoned(nbytes):
        scratchpads.append(np.full(nbytes, POISON, np.uint8))
        return scratchpads[-1]

    monkeypatch.setattr(conf_module, "get_good_ld", lambda *size: good_ld(*size) + gap)
    monkeypatch.setattr(engine, "init_conf", moved)
    monkeypatch.setattr(memory, "new_scratch", poisoned)
    monkeypatch.setattr(memory, "spare_scratch", deque(maxlen=0))
    monkeypatch.setattr("rnnprims.runtime.backend.NUMPY.empty_bytes", poisoned)
    for problem, (outputs, grads) in zip(map(renewed, problems), expected, strict=True):
        with forced_split():
            assert_same_bits((gradients(problem), problem.run()), (grads, outputs))
        if problem.lengths is None:  # the entry then finds just what the conf says
            desc = with_capacity(problem.net.desc, *problem.sizes)
            conf = engine.configure(desc, "forward_inference")
            scratchpad = scratchpads[-1]
            assert len(scratchpad) == conf.scratchpad_bytes
            for region in map(conf.regions.get, ("ws_gates", "ws_states", "ws_cell_comp")):
                values = scratchpad[-scratchpad.ctypes.data % PAGE + region.offset :][: region.size]
                rows = values.view(np.float32).reshape(region.shape)
                assert np.isnan(rows[..., -gap:]).all()
                checked.append(np.isfinite(rows).any())
    assert len(checked) > 20 and all(checked)

"""The search for state outside the carry leaves the rest of a program alone."""

import argparse
import collections
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import enum
import gc
import io
import itertools
import json
import math
import operator
import os
import queue
import random
import statistics
import sys
import threading
import time
import types
import weakref
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from rnnprims.cells import TraceError
from rnnprims.torch import scan
from rnnprims.torch.steps import capture
from rnnprims.torch.steps.reach import Reach
from tests.support.scans import check, leaf

pytestmark = pytest.mark.usefixtures("without_kernels")


@dataclasses.dataclass
class Config:
    scale: float = 0.5


class Agent(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.cell, self.episodes, self.frames = config, nn.GRUCell(3, 3), [], 0
        self.replay, self.gone = np.zeros(2**24), weakref.proxy(_ := Config())
        self.last, self.activation = torch.full((1,), -1), "tanh"
        self.encoder = nn.Sequential(*(nn.Identity() for _ in range(100)))

    def step(self, h, x):
        self.device, self.shape, self.sizes, self.rate = x.device, x.shape, [1, 2], np.exp(-1)
        h = getattr(torch, self.activation)(self.cell(x, h))
        return h * self.config.scale * (self.gone is not None), None


@pytest.mark.parametrize("config", [Config(), argparse.Namespace(scale=0.5)])
def test_what_the_step_does_not_name_is_not_searched_and_equal_values_are_no_state(config):
    check((agent := Agent(config)).step, leaf(2, 3), leaf(5, 2, 3))
    assert len(Reach(agent.step).namespaces) < 10


def test_a_frameworks_base_class_leads_into_little_of_it():
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.cell = nn.GRUCell(3, 3)

        def step(self, h, x):
            return self.cell(x, h) * self.config.return_dict, None

    check(step := Model().step, leaf(2, 3), leaf(5, 2, 3))
    assert 2 < len(Reach(step).namespaces) < 50


def test_a_method_that_shares_a_name_with_an_operator_is_searched_only_once_it_runs():
    class Logging(Agent):
        is_logging = False

        def log(self):
            self.replay[0] += 1

        def step(self, h, x):
            if self.is_logging:
                self.log()
            return torch.log(1 + self.cell(x, h) ** 2), None

    for _ in range(2):
        check((agent := Logging(Config())).step, leaf(2, 3), leaf(5, 2, 3))
    agent.is_logging = True
    with pytest.raises(TraceError, match="too many to search"):
        scan(agent.step, leaf(2, 3), leaf(5, 2, 3))
    assert not agent.replay[0]


def test_the_standard_library_leads_into_little_of_it():
    config = Config()

    def step(h, x):
        own = dataclasses.replace(copy.deepcopy(config), scale=statistics.fmean([0.2, 0.4]))
        with contextlib.nullcontext():
            return h * own.scale + x * json.loads("2"), None

    for _ in range(3):
        check(step, leaf(2, 3), leaf(5, 2, 3))


def installed(monkeypatch, name, source):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.__file__ = f"/site-packages/{name}.py"
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def test_state_behind_a_second_package_is_found_at_any_call(monkeypatch):
    counting = "calls = 0\ndef tick():\n global calls\n calls += 1\n return calls > 3"
    clock = installed(monkeypatch, "some_clock", counting)
    using = "import some_clock\ndef cell(h, ticks): return -h if ticks and some_clock.tick() else h"
    cells, ticks = installed(monkeypatch, "some_cells", using), False

    def step(h, x):
        return cells.cell(h + x, ticks), None

    for _ in range(2):
        check(step, leaf(2, 3), leaf(5, 2, 3))
    ticks = True
    with pytest.raises(TraceError, match="changes calls"):
        scan(step, leaf(2, 3), leaf(5, 2, 3))
    assert clock.calls == 0


def queued():
    (waiting := queue.SimpleQueue()).put(0)
    return lambda: waiting.put(count := waiting.get() + 1) or count > 20


def in_c():
    count = ctypes.c_int()
    return lambda: setattr(count, "value", count.value + 1) or count.value > 20


def in_a_file():
    file = io.StringIO("n" * 20)
    return lambda: not file.read(1)


@pytest.mark.parametrize(
    "make",
    [
        queued,
        in_c,
        in_a_file,
        lambda: lambda: os.urandom(1)[0] < 64,
        lambda: lambda: random.SystemRandom().random() < 0.25,
        lambda: lambda: np.random.default_rng().random() < 0.25,
    ],
)
def test_state_in_compiled_code_is_found_although_it_shows_late(make):
    flips, is_asking = make(), False

    def step(h, x):
        return -h if is_asking and flips() else h + x, None

    check(step, leaf(2, 3), leaf(5, 2, 3))
    is_asking = True
    with pytest.raises(TraceError, match="outside the carry"):
        scan(step, leaf(2, 3), leaf(100, 2, 3))


def test_compiled_code_that_answers_otherwise_just_once_is_found():
    answers = queue.SimpleQueue()

    def step(h, x):
        return -h if not answers.empty() and answers.get() else h + x, None

    check(step, leaf(2, 3), leaf(5, 2, 3))
    for answer in [False] * 10 + [True]:
        answers.put(answer)
    with pytest.raises(TraceError, match="outside the carry"):
        scan(step, leaf(2, 3), leaf(20, 2, 3))


def test_a_step_with_compiled_code_may_wrap_a_constant_in_some_calls():
    gain, flags = np.full(3, 0.5), {}

    def step(h, x):
        h = h + x * zlib.crc32(b"")
        return h * torch.from_numpy(gain) if flags["scales"] else h, h

    for flags["scales"] in True, False, True:
        check(step, leaf(2, 3), leaf(5, 2, 3))


def test_compiled_code_that_always_answers_alike_is_fused():
    for _ in range(2):
        check(lambda h, x: (h + x * zlib.crc32(b"") + x, None), leaf(2, 3), leaf(5, 2, 3))


def captures(step):
    """How often a later call of `scan` finds out what the step does."""
    check(step, leaf(2, 3), leaf(5, 2, 3))
    with mock.patch.object(capture, "_capture_once", wraps=capture._capture_once) as once:
        scan(step, leaf(2, 3), leaf(5, 2, 3))
    return once.call_count


def test_a_step_that_names_compiled_code_but_calls_none_is_called_once():
    net = nn.ModuleDict({"input": nn.Linear(3, 3), "open": nn.Linear(3, 3)})
    config = {"gain": 0.5, "date": datetime.date.min, "log": io.StringIO(), "times": False}

    def step(h, x):
        if config["times"]:
            time.perf_counter()
        return net.input(x) + net.open(h) * math.sqrt(config["gain"]), None

    assert captures(step) == 1
    config["times"] = True
    assert captures(step) == 5


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.seen = 0, [0]

    def forward(self, h):
        return h / 2


class CountingScript(Scripted):
    def forward(self, h):
        self.count += 1
        return h if self.count < 20 else -h


class ListingScript(Scripted):
    def forward(self, h):
        self.seen.append(0)
        return h if len(self.seen) < 20 else -h


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is")
def test_a_script_is_called_once_unless_it_keeps_state():
    module = torch.jit.script(Scripted())
    assert captures(lambda h, x: (module(h) + x, None)) == 1
    for kind in CountingScript, ListingScript:
        module = torch.jit.script(nn.Sequential(kind()))
        with pytest.raises(TraceError, match="outside the carry"):
            scan(lambda h, x, module=module: (module(h) + x, None), leaf(2, 3), leaf(30, 2, 3))


def test_computed_names_stay_out_of_the_rest_of_a_package(monkeypatch):
    parts = installed(monkeypatch, "some_parts", "gain = 0.5\n_table = [0] * 2**20")
    using = "import some_parts\ndef gain(c): return getattr(c, '_' + 'gain', some_parts.gain)"
    cells = installed(monkeypatch, "some_cells", using)
    check(lambda h, x: (h * cells.gain(Config) + x, None), leaf(2, 3), leaf(5, 2, 3))
    assert len(parts._table) == 2**20


def test_a_refusal_leaves_an_iterator_whole():
    gains = itertools.cycle(range(8))
    with pytest.raises(TraceError, match="outside the carry"):
        scan(lambda h, x: (h + x * next(gains), None), leaf(2, 3), leaf(5, 2, 3))
    assert sorted(itertools.islice(gains, 8)) == [*range(8)]
    still = iter(seen := [])
    with pytest.raises(TraceError, match="changes a list"):
        scan(lambda h, x: (h + x, still and seen.append(h)), leaf(2, 3), leaf(5, 2, 3))
    assert not seen


def test_a_global_hook_that_comes_after_a_first_call_keeps_no_stand_in():
    cell, seen = nn.GRUCell(3, 3), []
    for _ in range(2):
        check(step := lambda h, x: (cell(x, h), None), leaf(2, 3), leaf(5, 2, 3))
    with (
        nn.modules.module.register_module_forward_hook(lambda _, __, y: seen.append(y)),
        pytest.raises(TraceError, match="changes a list"),
    ):
        scan(step, leaf(2, 3), leaf(5, 2, 3))
    assert not seen


@pytest.mark.parametrize(
    ("get", "put"), [(sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)]
)
def test_a_debugger_or_a_profiler_keeps_its_hook_and_state_is_still_found(get, put):
    exec("def step(h, x):\n seen.append(0)\n return h + x, None", scope := {"seen": []})
    scope["step"].__code__ = scope["step"].__code__.replace(co_name=put.__name__)  # not yet run
    called, previous = set(), get()
    put(hook := lambda frame, *_: called.add(frame.f_code))
    try:
        with pytest.raises(TraceError, match="changes a list"):
            scan(scope["step"], leaf(2, 3), leaf(5, 2, 3))
        assert get() is hook
    finally:
        put(previous)
    assert scope["step"].__code__ in called and not scope["seen"]


@pytest.fixture
def agent_at_play():
    """Another thread writes to it all the time."""
    agent, stop = Agent(Config()), threading.Event()

    def play():
        while not stop.wait(1e-4):
            agent.episodes.append(random.random())
            agent.frames, agent.last = agent.frames + 1, agent.last + 1

    (thread := threading.Thread(target=play)).start()
    yield agent
    stop.set()
    thread.join()
    assert agent.frames == len(agent.episodes) == agent.last + 1 > 0


def test_other_threads_writes_are_neither_blamed_nor_undone(agent_at_play):
    def step(h, x):
        time.sleep(2e-3)
        (own := []).append(h)
        own[0] = x
        return agent_at_play.step(
            h * getattr(agent_at_play, "gain", len(agent_at_play.episodes) >= 0), x
        )

    for _ in range(2):
        scan(step, leaf(2, 3), leaf(5, 2, 3))


def test_another_threads_draws_are_not_blamed_on_a_step_with_a_generator(agent_at_play):
    generator = torch.Generator()

    def step(h, x):
        time.sleep(2e-3)
        parts = [h + x]
        parts.append(torch.randn(3, generator=generator))
        return sum(parts), None

    for _ in range(2):
        scan(step, leaf(2, 3), leaf(5, 2, 3))


def test_beside_a_thread_that_draws_a_step_is_refused_only_if_it_draws_too(agent_at_play):
    teaches = False

    def step(h, x):
        time.sleep(1e-3 * is_slow)
        return x if teaches and random.random() < 0.25 else h + x, None

    for is_slow in True, True, False:  # noqa: B007
        check(step, leaf(2, 3), leaf(5, 2, 3))
    teaches = True
    with pytest.raises(TraceError, match="outside the carry"):
        scan(step, leaf(2, 3), leaf(100, 2, 3))


def test_a_write_that_the_code_does_not_show_is_refused_beside_another_thread(agent_at_play):
    write, config = object.__setattr__, Config()

    def step(h, x):
        write(config, "scale", config.scale + 1)
        return h + x, None

    with pytest.raises(TraceError, match="changes scale"):
        scan(step, leaf(2, 3), leaf(5, 2, 3))
    assert config.scale == 0.5


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("clear", [operator.setitem, lambda flags, *_: flags.fill(0)])
def test_a_write_that_comes_once_and_cannot_be_undone_is_refused(clear, is_alone, request):
    is_alone or request.getfixturevalue("agent_at_play")
    flags = np.zeros(1)

    def step(h, x):
        is_first = bool(flags[0])
        clear(flags, 0, 0)
        return x if is_first else h + x, None

    for _ in range(2):
        check(step, leaf(2, 3), leaf(5, 2, 3))
    flags[0] = 1
    with pytest.raises(TraceError, match="outside the carry"):
        scan(step, leaf(2, 3), leaf(5, 2, 3))


def test_a_single_write_that_the_code_does_not_show_is_refused_beside_another_thread(agent_at_play):
    write, config = object.__setattr__, Config()

    def step(h, x):
        scale = config.scale
        write(config, "scale", 0.5)
        return h * scale + x, None

    for _ in range(2):
        check(step, leaf(2, 3), leaf(5, 2, 3))
    config.scale = 2.0
    with pytest.raises(TraceError, match="outside the carry"):
        scan(step, leaf(2, 3), leaf(5, 2, 3))


def test_a_buffer_and_a_list_are_restored_beside_another_thread(agent_at_play):
    module, seen = nn.Module(), []
    module.register_buffer("count", torch.zeros(()))
    keep = seen.append

    def counting(h, x):
        module.count = module.count + 1
        return h + x, None

    scan(counting, leaf(2, 3), leaf(0, 2, 3))
    for step in counting, lambda h, x: (h + x, keep(h)):
        with pytest.raises(TraceError, match="outside the carry"):
            scan(step, leaf(2, 3), leaf(5, 2, 3))
    assert module.count == 0 and not seen


def test_computed_names_lead_to_submodules_and_methods():
    seen = []

    class Inner(nn.Module):
        def forward(self, h):
            return h

        def counting_step(self, h):
            seen.append(None)
            return h

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.c0, self.prefix, self.kind = Inner(), "c", "counting"

        def forward(self, h, x):
            return getattr(getattr(self, self.prefix + str(0)), f"{self.kind}_step")(h + x), None

    with pytest.raises(TraceError, match="changes a list"):
        scan(Outer(), leaf(2, 3), leaf(5, 2, 3))


class Speed(enum.Enum):
    FAST = "fast"


@pytest.mark.parametrize(
    "name", [lambda: Speed.FAST.value, lambda: Speed.FAST.name.lower(), lambda: os.environ["KIND"]]
)
def test_a_submodule_is_searched_wherever_its_name_comes_from(name, monkeypatch):
    monkeypatch.setenv("KIND", "fast")
    (net := nn.Module()).add_module(name(), CountingScript())
    with pytest.raises(TraceError, match="changes count"):
        scan(lambda h, x: (getattr(net, name())(h + x), None), leaf(2, 3), leaf(5, 2, 3))


def test_a_parametrised_module_is_searched_by_name_and_not_kept():
    (module := Agent(Config())).gain = nn.Parameter(torch.ones(3))
    check(register_parametrization(module, "gain", nn.Tanh()).step, leaf(2, 3), leaf(5, 2, 3))
    kept, module = weakref.ref(module), None
    gc.collect()
    assert kept() is None


def test_a_dict_that_makes_its_values_is_left_as_it_was():
    class Factory(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    made = Factory(tanh=nn.Tanh)
    check(lambda h, x: (made["tanh"](h + x), None), leaf(2, 3), leaf(5, 2, 3))
    assert made.get("tanh") is nn.Tanh


def test_a_class_that_exec_has_made_is_searched_too():
    source = "class C(nn.Module):\n n = 0\n def forward(s, h, x):\n  s.n += 1\n  return h + x, None"
    exec(source, scope := {"nn": nn})
    with pytest.raises(TraceError, match="changes n"):
        scan(scope["C"](), torch.ones(2, 3), torch.ones(5, 2, 3))

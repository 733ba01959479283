"""The search for state outside the carry leaves the rest of a program alone."""

import argparse
import collections
import dataclasses
import gc
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from rnnprims.cells import TraceError
from rnnprims.torch import scan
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

    assert len(Reach(Model().step).namespaces) < 50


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


def test_a_write_that_the_code_does_not_show_is_refused_beside_another_thread(agent_at_play):
    write, config = object.__setattr__, Config()

    def step(h, x):
        write(config, "scale", config.scale + 1)
        return h + x, None

    with pytest.raises(TraceError, match="changes scale"):
        scan(step, leaf(2, 3), leaf(5, 2, 3))
    assert config.scale == 0.5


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


def test_a_parametrised_module_is_searched_by_name_and_not_kept():
    (module := Agent(Config())).gain = nn.Parameter(torch.ones(3))
    Reach(register_parametrization(module, "gain", nn.Tanh()).step)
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

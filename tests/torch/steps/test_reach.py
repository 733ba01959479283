"""The search for state outside the carry leaves the rest of a program alone."""

import argparse
import collections
import dataclasses
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from rnnprims.cells import TraceError
from rnnprims.torch import scan
from rnnprims.torch.steps.reach import Reach
from rnnprims.torch.steps.surroundings import Surroundings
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
        self.encoder = nn.Sequential(*(nn.Identity() for _ in range(100)))

    def step(self, h, x):
        self.device, self.shape, self.sizes, self.rate = x.device, x.shape, [1, 2], np.exp(-1)
        return self.cell(x, h) * self.config.scale * (self.gone is not None), None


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


def test_other_threads_writes_are_neither_blamed_nor_undone():
    agent, go = Agent(Config()), threading.Event()

    def play():
        go.wait()
        agent.episodes.append(random.random())
        agent.frames, agent.config.scale = 1, 0.25

    (thread := threading.Thread(target=play)).start()
    before = Surroundings(agent.step)
    go.set()
    thread.join()
    assert not before.changes()
    before.restore()
    assert (len(agent.episodes), agent.frames, agent.config.scale) == (1, 1, 0.25)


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

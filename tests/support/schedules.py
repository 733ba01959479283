"""Makes the CPU engine use a given geometry and split, whatever would be fastest."""

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import rnnprims as rp
from rnnprims.conf.target import INSTRUCTION_SETS, host_target
from rnnprims.cpu import engine, kernels
from rnnprims.cpu.job import Job
from rnnprims.cpu.threading import autotune, sharing
from rnnprims.jit import executors
from rnnprims.jit.intrinsics import local, word

# The other instruction sets differ from these in their integer and bfloat16 products alone.
GEOMETRIES = [name for name in INSTRUCTION_SETS if "_" not in name]
# A set with bfloat16 products has the integer kernels of the set that it extends.
INTEGER_SETS = [name for name, target in INSTRUCTION_SETS.items() if not target.bf16_dot]
# (directions, groups of rows, members of a team, steps in a chunk if the team is a layer pipeline)
SPLITS = [
    *((2, 1, 1), (1, 2, 1), (1, 5, 1), (1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 1, 5), (2, 2, 3)),
    *((1, 1, 2, 1), (1, 1, 3, 2), (1, 1, 5, 99), (2, 2, 2, 3)),
]


def geometry(name):
    return mock.patch.dict(os.environ, RNNPRIMS_ISA=name)


def _share_as_told(job: Job) -> None:
    """The wishes lie in the tuner, after its first word."""
    plan, split, wishes = job.plan, local(autotune.Split), job.tuner
    if not plan.grid:
        sharing.share(job)
        return
    is_pipeline = word(wishes, 4) != 0 and not plan.training
    size = min(word(wishes, 3), 2 * plan.stack_layers if is_pipeline else plan.costs.blocks)
    split.directions, split.team_size = min(word(wishes, 1), plan.costs.side_by_side), size
    split.groups = min(word(wishes, 2), max(job.live, 1)) if plan.is_forward else job.groups
    split.pipeline_steps = min(word(wishes, 4), job.extents.chunk_steps // (2 * size)) * is_pipeline
    split.threads, split.cycles = split.directions * split.groups * size, 2**40
    sharing.run_split(job, split, 1 if plan.is_forward else min(job.limit, plan.costs.cores))


# The cache's fingerprint does not cover this file.
_share_as_told.__name__ += hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
executors.jit(_share_as_told)


@contextlib.contextmanager
def forced_split(directions=1, groups=1, team=1, pipeline_steps=0):
    """For primitives that are made within it, as far as their sizes allow the split."""
    most, before, resolve = directions * groups * team, rp.get_num_threads(), kernels.resolve
    wishes = np.array([0, directions, groups, team, pipeline_steps], np.int64)

    def forced(target, symbol):
        is_shared = symbol.name == "share" and most > 1
        return executors.load(_share_as_told)[0] if is_shared else resolve(target, symbol)

    rp.set_num_threads(most)
    try:
        with (
            mock.patch.object(kernels, "resolve", forced),
            mock.patch.object(
                autotune, "new_tuner", wishes.copy if most > 1 else autotune.new_tuner
            ),
            mock.patch.object(
                engine, "host_target", lambda wants_amx: replace(host_target(wants_amx), cores=most)
            ),
        ):
            yield
    finally:
        rp.set_num_threads(before)


def renewed(problem):
    """The same problem on a network that has made no primitive yet."""
    return replace(problem, net=problem.net.to("cpu"))


def others_cpu_seconds():
    """What the other threads of this process have used."""
    return time.process_time() - time.thread_time()


def repeat_until_workers_help(call):
    """For a test with a time limit, which ends it if they never do."""
    before = others_cpu_seconds()
    while others_cpu_seconds() - before < 0.005:
        call()

"""Makes the CPU engine use a given geometry and split, whatever would be fastest."""

import contextlib
import os
import time
from dataclasses import replace
from unittest import mock

import rnnprims as rp
from rnnprims.conf.target import INSTRUCTION_SETS, host_target
from rnnprims.cpu import engine
from rnnprims.cpu.threading import schedule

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


@contextlib.contextmanager
def forced_split(directions=1, groups=1, team=1, pipeline_steps=0):
    """For primitives that are made within it, as far as their sizes allow the split."""
    most, before = directions * groups * team, rp.get_num_threads()

    def forced(conf, steps, batch, threads):
        is_pipeline = pipeline_steps and not conf.is_training
        size = min(
            team, 2 * conf.stack_layers if is_pipeline else conf.weights_layout.parts[0].blocks
        )
        in_turn = conf.is_fwd and conf.exec_dir == "bi_sum"
        split = replace(
            schedule.choose(conf, steps, batch, threads),
            directions=1 if in_turn else min(directions, conf.n_dir),
            groups=min(groups, max(batch, 1)),
            team_size=size,
            pipeline_steps=min(pipeline_steps, conf.chunk_steps // (2 * size)) * bool(is_pipeline),
            worth_waking=True,
        )
        return [replace(split, threads=split.directions * split.groups * split.team_size)]

    rp.set_num_threads(most)
    try:
        with (
            mock.patch.object(schedule, "candidates", forced),
            mock.patch.object(
                schedule, "gradient_threads", lambda conf, *_: 1 if conf.is_fwd else most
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

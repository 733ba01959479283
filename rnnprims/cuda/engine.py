"""The CUDA engine: a pass on the current device, with kernels that have passed the self-check."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple, cast

from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc, with_capacity
from rnnprims.conf.extents import PAGE
from rnnprims.conf.layout import round_up
from rnnprims.conf.ports import Convention, Sizes
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda import self_check
from rnnprims.cuda.conf import FAMILIES, CudaConf, configure, for_one_pass
from rnnprims.cuda.executor import Executor, Launches
from rnnprims.cuda.row_table import SortedRows
from rnnprims.cuda.runtime import driver, memory
from rnnprims.runtime import forks, options


def configure_here(desc: RnnDesc, prop_kind: str) -> RnnConf:
    family = os.environ.get("RNNPRIMS_CUDA_KERNEL") or "auto"
    family = options.choice("RNNPRIMS_CUDA_KERNEL", family, FAMILIES)
    return configure(desc, driver.current_device().target, prop_kind, family)


def _size_class(size: int) -> int:
    """`size` rounded up by at most an eighth. Calls of one class share kernels and a memory map."""
    return round_up(size, 1 << size.bit_length() - 4) if size > 16 else size


@forks.prepares
def _new_executor(
    conf: CudaConf, convention: Convention, device: driver.Device, steps: int, batch: int
) -> Executor:
    conf = configure(
        with_capacity(conf.desc, steps, batch), conf.target, conf.prop_kind, conf.family
    )
    memory.require(device, "x", conf.scratchpad_bytes + conf.workspace_bytes)
    if convention.parameters:
        conf = for_one_pass(conf, *convention.narrow, convention.parameters)
    return Executor(self_check.checked(conf, device), device)


class CudaPlan(NamedTuple):
    sizes: Sizes  # with those of the buffers
    executor: Executor  # the first group's
    first_words: dict[str, int]  # by role
    groups: list[Launches]  # of rows that run together


class CudaExecutable:
    """Without a capacity, it compiles a class of size at the first call of that class."""

    def __init__(self, conf: RnnConf, convention: Convention) -> None:
        self.conf, self.convention, self.device = conf, convention, driver.current_device()
        if conf.target != self.device.target:
            raise ValueError(f"pd: expected one made for {self.device.target}, found {conf.target}")
        new = functools.partial(_new_executor, cast(CudaConf, conf), convention, self.device)
        self.checks, self._by_class = Checks(conf, convention), functools.lru_cache(256)(new)
        self._own = new(conf.n_iter, conf.mb) if convention.has_capacity else None

    def plan(self, sizes: Sizes, rows: SortedRows | None, roles: tuple[str, ...]) -> CudaPlan:
        """For checked arguments, whose words have these roles. Both passes of a training call get
        the same groups."""
        conf, accumulates, workspace = self.conf, self.convention.accumulates, 0
        parts: Sequence[tuple[int, SortedRows | None]] = [(sizes.batch and sizes.steps, rows)]
        if rows and conf.is_training and not self._own:
            row = conf.n_layer * conf.n_dir * conf.gates_ws_ld * conf.weights_layout.itemsize
            parts = rows.groups(sizes.steps, row)
        executors, groups = [], []
        for index, (steps, part) in enumerate(parts):
            batch, start = len(part.order) if part else sizes.batch, round_up(workspace, PAGE)
            executor = self._own or self._by_class(_size_class(steps), _size_class(batch))
            groups.append(
                executor.prepare(sizes, steps, part, roles, accumulates, index > 0, start)
            )
            executors.append(executor)
            workspace = start + executor.workspace_bytes
        sizes = Sizes(*sizes[:3], workspace, max(each.scratchpad_bytes for each in executors))
        return CudaPlan(sizes, executors[0], executors[0].first_words(roles), groups)

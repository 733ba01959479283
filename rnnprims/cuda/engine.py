"""The CUDA engine: a pass on the current device, with kernels that have passed the self-check."""

import functools
import os
from collections.abc import Sequence
from typing import cast

import numpy as np

from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc, with_capacity
from rnnprims.conf.extents import PAGE
from rnnprims.conf.layout import round_up
from rnnprims.conf.ports import Convention, Sizes
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda import self_check
from rnnprims.cuda.conf import FAMILIES, CudaConf, configure, describe, for_one_pass
from rnnprims.cuda.executor import Executor, Words
from rnnprims.cuda.row_table import SortedRows
from rnnprims.cuda.runtime import driver, memory
from rnnprims.runtime import forks, options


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


# The rows of a call that run together: their executor, their steps, which rows unless all are as
# long as x, and where their part of the workspace starts.
Group = tuple[Executor, int, SortedRows | None, int]


class CudaExecutable:
    """Without a capacity, it compiles a class of size at the first call of that class."""

    def __init__(self, conf: RnnConf, convention: Convention) -> None:
        self.conf, self.convention, self.device = conf, convention, driver.current_device()
        if conf.target != self.device.target:
            raise ValueError(f"pd: expected one made for {self.device.target}, found {conf.target}")
        new = functools.partial(_new_executor, cast(CudaConf, conf), convention, self.device)
        self.checks, self._by_class = Checks(conf, convention), functools.lru_cache(256)(new)
        self._own = new(conf.n_iter, conf.mb) if convention.has_capacity else None

    def plan(self, sizes: Sizes, rows: SortedRows | None) -> tuple[Sizes, list[Group]]:
        """The sizes with those of the buffers, and what `execute` takes. Both passes of a training
        call get the same groups."""
        conf, groups, workspace, scratchpad = self.conf, [], 0, 0
        parts: Sequence[tuple[int, SortedRows | None]] = [(sizes.batch and sizes.steps, rows)]
        if rows and conf.is_training and not self._own:
            row = conf.n_layer * conf.n_dir * conf.gates_ws_ld * conf.weights_layout.itemsize
            parts = rows.groups(sizes.steps, row)
        for steps, part in parts:
            batch = len(part.order) if part else sizes.batch
            executor = self._own or self._by_class(_size_class(steps), _size_class(batch))
            groups.append((executor, steps, part, start := workspace + -workspace % PAGE))
            workspace = start + executor.workspace_bytes
            scratchpad = max(scratchpad, executor.scratchpad_bytes)
        return Sizes(*sizes[:3], workspace, scratchpad), groups

    def execute(self, sizes: Sizes, groups: list[Group], words: Words, stream: int) -> None:
        """For arguments that have been checked, within `with device`."""
        accumulates = self.convention.accumulates
        for index, (executor, steps, rows, start) in enumerate(groups):
            own = words | {"workspace": [words["workspace"][0] + start]} if start else words
            executor.execute(sizes, steps, rows, own, stream, accumulates, index > 0)

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        family = os.environ.get("RNNPRIMS_CUDA_KERNEL") or "auto"
        family = options.choice("RNNPRIMS_CUDA_KERNEL", family, FAMILIES)
        return configure(desc, driver.current_device().target, prop_kind, family)

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        memory.require(driver.current_device(), name, nbytes)

    @staticmethod
    def upload(packed: np.ndarray) -> memory.Buffer:
        return memory.Buffer.holding(driver.current_device(), packed)

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        return describe(cast(CudaConf, conf))

"""The CUDA engine: a pass on the current device, with kernels that have passed the self-check."""

import functools
import os
from typing import cast

import numpy as np

from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc, with_capacity
from rnnprims.conf.layout import round_up
from rnnprims.conf.ports import Convention, Sizes
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda import self_check
from rnnprims.cuda.conf import FAMILIES, CudaConf, configure, describe, for_one_pass
from rnnprims.cuda.executor import Executor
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


class CudaExecutable:
    """Without a capacity, it compiles a class of size at the first call of that class."""

    def __init__(self, conf: RnnConf, convention: Convention) -> None:
        self.conf, self.convention, self.device = conf, convention, driver.current_device()
        if conf.target != self.device.target:
            raise ValueError(f"pd: expected one made for {self.device.target}, found {conf.target}")
        new = functools.partial(_new_executor, cast(CudaConf, conf), convention, self.device)
        by_class = functools.lru_cache(256)(new)
        own = new(conf.n_iter, conf.mb) if convention.has_capacity else None

        def executor(sizes: Sizes) -> Executor:
            return own or by_class(_size_class(sizes.steps), _size_class(sizes.batch))

        self.executor = executor
        self.checks = Checks(conf, convention, lambda sizes: executor(sizes).buffer_bytes)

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

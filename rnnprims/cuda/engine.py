"""The CUDA engine: an executor for the current device, whose kernels have passed the self-check."""

import os
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.rnn import RnnConf
from rnnprims.cuda import backends, executor, pack, self_check
from rnnprims.cuda.conf import FAMILIES, CudaConf, configure, describe, for_one_pass
from rnnprims.cuda.direct import DirectCall
from rnnprims.cuda.runtime import driver, memory
from rnnprims.runtime import options
from rnnprims.runtime.backend import Array, ArrayBackend
from rnnprims.runtime.parallelism import Threads
from rnnprims.weights.plain import Holder


class CudaEngine(executor.Executor):
    def __init__(self, conf: RnnConf) -> None:
        device = driver.current_device()
        if conf.target != device.target:
            raise ValueError(f"pd: expected one made for {device.target}, found {conf.target}")
        super().__init__(self_check.checked(cast(CudaConf, conf), device), device)

    def direct(
        self, call: Call, holders: Sequence[Holder], first_state: int, stateful: bool,
        frozen: memory.Buffer | None,
    ) -> DirectCall:  # fmt: skip
        return DirectCall(self, self._device, call, holders, first_state, stateful, frozen)

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        family = os.environ.get("RNNPRIMS_CUDA_KERNEL") or "auto"
        family = options.choice("RNNPRIMS_CUDA_KERNEL", family, FAMILIES)
        return configure(desc, driver.current_device().target, prop_kind, family)

    @staticmethod
    def for_one_pass(
        conf: RnnConf, products: str = "", plain_dtype: str = "", data_dtype: str = ""
    ) -> RnnConf:
        return for_one_pass(cast(CudaConf, conf), products, plain_dtype, data_dtype)

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        memory.require(driver.current_device(), name, nbytes)

    @staticmethod
    def upload(packed: np.ndarray) -> memory.Buffer:
        return memory.Buffer.holding(driver.current_device(), packed)

    @staticmethod
    def pack(
        layout: WeightsLayout, weights: Sequence[Mapping[str, Array]], threads: Threads
    ) -> memory.Buffer:
        return pack.pack(layout, weights, None)

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        return describe(cast(CudaConf, conf))

    @staticmethod
    def backend_of(x: object) -> ArrayBackend:
        return backends.backend_of(x)

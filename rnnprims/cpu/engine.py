"""The CPU engine: a conf's plan, linked to its kernels."""

import functools
from typing import Any

import numpy as np

from rnnprims.conf.blocking import rows_on_amx
from rnnprims.conf.chain import ChainConf
from rnnprims.conf.chain_planner import chain_plan
from rnnprims.conf.checks import Checks
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.init import init_conf
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.parameters import PLAIN
from rnnprims.conf.plan import Plan
from rnnprims.conf.planner import packing_plan, plan_of
from rnnprims.conf.ports import Convention, Ports, packing_ports
from rnnprims.conf.regions import has_backward_aliases
from rnnprims.conf.rnn import RnnConf, can_use_amx
from rnnprims.conf.target import Target, host_target
from rnnprims.cpu import kernels
from rnnprims.cpu.arguments import port_table
from rnnprims.cpu.entry import Binding
from rnnprims.cpu.threading import autotune, schedule
from rnnprims.runtime import forks
from rnnprims.runtime.parallelism import get_num_threads
from rnnprims.runtime.records import Linked, blank


def link(plan: Plan, target: Target, forms: list[Ports], **fields: Any) -> Linked:
    """A `Binding`."""
    image: Any = Linked(plan)
    addresses = [0, *(kernels.resolve(target, symbol) for symbol in image.symbols)]
    binding = blank(
        Binding, plan=image, kernels=np.array(addresses, np.int64), ports=port_table(forms),
        n_ports=len(forms[0]), n_forms=len(forms), **fields,
    )  # fmt: skip
    return Linked(binding, addresses)


class CpuExecutable:
    """Attributes:
    binding: what a host gives to `entry.open_call`.
    """

    def __init__(self, conf: RnnConf | ChainConf, convention: Convention) -> None:
        if isinstance(conf, ChainConf):
            plan, self.checks = chain_plan(conf), Checks(conf.whole, convention, conf.ports)
            conf = conf.whole
        else:
            plan, self.checks = plan_of(conf, convention.parameters), Checks(conf, convention)
        self.conf, self.convention = conf, convention
        most = (conf.n_iter, conf.mb) if convention.has_capacity else (-1, -1)
        self.binding = link(
            plan, conf.target, [*self.checks.forms.values()],
            tuner=autotune.new_tuner(), most_steps=most[0], most_batch=most[1],
            accumulates=convention.accumulates,
            overwrites=convention.overwrites and has_backward_aliases(conf),
        )  # fmt: skip


def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
    return init_conf(desc, host_target(can_use_amx(desc)), prop_kind)


def describe(conf: RnnConf) -> list[str]:
    target, block = conf.target, conf.weights_layout.block
    tiles = " ".join(f"{mr}x{nr * block}" for mr, nr in enumerate(target.tiles, start=1))
    limit = get_num_threads()
    split = schedule.likely_split(conf, limit)
    return [
        f"kernel   {target.name}, {8 * target.vector_bytes}-bit vectors, tiles {tiles}",
        *_describe_amx(conf),
        f"threads  {split.threads} of {limit}: {split.directions} direction(s) x "
        f"{split.groups} group(s) of rows x {split.team_size} "
        + ("in a layer pipeline" if split.pipeline_steps else "part(s) of the units"),
    ]


@functools.lru_cache(64)
@forks.prepares
def link_packer(layout: WeightsLayout, only: tuple[tuple[int, str], ...]) -> tuple[Linked, Ports]:
    """A binding that only packs plain weights, and its ports."""
    ports, target = packing_ports(layout), host_target(wants_amx=layout.rounds)
    return link(packing_plan(layout, PLAIN, only), target, [ports], most_steps=-1), ports


def _describe_amx(conf: RnnConf) -> list[str]:
    """A line, if AMX takes the place of the vector tiles in some GEMM."""
    products = {
        f"{matrix.dtype} from {rows.start} row(s)"
        for cell in conf.weights_layout.cells
        for matrix in (cell.layer, *cell.stages)
        if matrix and (rows := rows_on_amx(conf.target, matrix, conf.has_bf16_products))
    }
    line = f"amx      tiles up to 16x64 and 32x32, for {' and '.join(sorted(products))}"
    return [line] if products else []
